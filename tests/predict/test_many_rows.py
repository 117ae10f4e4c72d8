"""The shortcuts that predictions take, against the long way."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from drift_formula import drift
from drift_formula.predict.lattice import by_lattice

pytestmark = pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")


@pytest.fixture(scope="module")
def many():
    rng, n = np.random.default_rng(1), 6000
    columns = {"x": rng.uniform(size=n), "z": rng.normal(size=n), "g": rng.choice([*"abc"], n)}
    return pd.DataFrame(columns).assign(x=lambda rows: rows.x.mask(rows.index == 7))


@pytest.mark.parametrize(
    ("formula", "asked"),
    [
        ("y | nb(x) + g | z ~ drift", {"which": "mean"}),
        ("Surv(time, event) | x + strata(g) ~ cox", {"which": "mean"}),
        ("Surv(time, event) | x + strata(g) ~ coxph", {"which": "rmst", "at": [1, 3]}),
        ("Surv(time, event) | x + g ~ weibull", {"which": "mean", "given": "x"}),
        ("time | x | z ~ loglogistic", {"which": "mean"}),
        ("visits | x + z ~ count", {"which": "mean"}),
    ],
)
def test_a_row_has_the_same_integral_among_many_as_among_few(simulated, many, formula, asked):
    results = drift(formula, simulated).fit()
    few = many.sort_values("z").iloc[np.r_[:20, -20:0, 20:5980:100]].index.union([7])
    # The quadrature's own error is about 2e-5.
    among = results.predict(many, **asked).loc[few]
    assert_allclose(among, results.predict(many.loc[few], **asked), rtol=5e-5, atol=2e-5)


def test_an_interpolated_mean_keeps_within_its_bounds(simulated):
    data = simulated.assign(y=(simulated.y + 6 * simulated.z).clip(0, 3))
    results = drift("y | z ~ drift(support=(0, 3))", data).fit()
    means = results.predict({"z": np.linspace(-4, 4, 5000)}, "mean")
    assert means.min() >= 0 and 3 - 1e-12 < means.max() <= 3


def test_rows_beside_a_pole_are_not_interpolated(simulated, many):
    conditional = drift("y | x ~ normal", simulated).fit().distribution(many)._distribution
    conditional, asked = conditional.with_predictors({"location": 10 * conditional.location}), []

    def integrate(some):
        asked.append(len(some))
        return (1 / (some.location[0].T - 0.1)).where(some.location[0].T > 0.1, torch.inf)

    found = by_lattice(conditional, integrate)
    assert asked[0] < 500 and sum(asked) < len(conditional)
    assert_allclose(found, integrate(conditional), rtol=1e-5)


@pytest.mark.parametrize(
    "formula", ["y | x + g | z ~ drift", "Surv(time, event) | nb(x) + strata(g) ~ cox"]
)
def test_a_mixture_s_quantiles_invert_its_distribution_function(simulated, many, formula):
    law = drift(formula, simulated[:60]).fit().distribution(many[10:40], uncertainty=True)
    orders = np.array([1e-30, 1e-6, 0.1, 0.5, 0.7])[:, None]
    assert_allclose(law.cdf(law.ppf(orders)) / orders, 1, rtol=1e-9)
    assert_allclose(law.sf(law.isf(orders)) / orders, 1, rtol=1e-9)
    assert np.isposinf(law.ppf(1.0)).all() and np.isnan(law.ppf(np.nan)).all()
