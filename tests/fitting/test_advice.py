"""A warning never advises what the user has done already."""

import numpy as np
import pandas as pd
import pytest
from scipy import signal

from drift_formula import DataWarning, drift


@pytest.fixture(scope="module")
def series():
    x, noise = np.random.default_rng(6).normal(size=(2, 400))
    return pd.DataFrame({"t": range(400), "x": x, "y": signal.lfilter([1], [1, -1.4, 0.6], noise)})


def test_lags_are_advised_only_to_a_model_without_lags_of_the_response(series):
    def model(terms):
        return drift(f"y | {terms} ~ normal", series, time="t")

    with pytest.warns(DataWarning, match=r"autocorrelated.*add lags\(\) of the response"):
        model("lags(x, 2)").fit()
    with pytest.warns(DataWarning, match=r'autocorrelated.*Use fit\(cov_type="HAC"\)\.$'):
        model("x + lags(y, 1)").fit()
    assert model("x + lags(y, 1)").fit(cov_type="HAC").converged
    assert model("lags(x, 2) + lags(y, 2)").fit().converged
    assert model("lags(y, 1)").fit().converged


@pytest.mark.parametrize("formula", ["k | x ~ poisson", "Binomial(k, n) | x ~ logit"])
@pytest.mark.parametrize("options", [{"cov_type": "HC0"}, {"cov_type": "cluster", "groups": "g"}])
def test_robust_standard_errors_answer_the_warning_of_overdispersion(series, formula, options):
    rng = np.random.default_rng(7)
    rows = series.assign(k=rng.binomial(30, rng.beta(1, 3, 400)), n=30, g=series.t % 40)
    with pytest.warns(DataWarning, match="overdispersed"):
        drift(formula, rows).fit()
    assert "overdispersed" not in str(drift(formula, rows).fit(**options).summary())


@pytest.mark.filterwarnings("ignore:The fit did not converge")
def test_a_network_under_adam_is_told_of_the_default_method(series):
    results = drift("y | nb(x) ~ normal", series).fit(method="adam", epochs=2)
    with pytest.warns(DataWarning, match="by the default method"):
        results.average()
