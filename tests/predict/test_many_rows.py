"""The shortcuts that predictions take, against the long way."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose

from drift_formula import drift
from drift_formula.fitted import predictive
from drift_formula.predict.lattice import by_lattice
from drift_formula.predict.prediction import Prediction
from drift_formula.predict.row_averages import RowAverages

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


def few_of(many):
    return many.sort_values("z").iloc[np.r_[:10, -10:0, 20:5980:300]].index.union([7])


INTEGRALS = [
    ("y | nb(x) + z | g ~ drift", {"which": "mean"}),
    ("time | x + z ~ gamma", {"which": "rmst", "at": [1, 3]}),
    ("visits | x + z ~ negbin(zero='inflated')", {"which": "rmst", "at": 3}),
    ("Surv(time, event) | x + z + strata(g) ~ coxph", {"which": "rmst", "at": [1, 3]}),
    ("Surv(time, event) | z + varying(g) ~ cox", {"which": "rmst", "at": 2}),
    ("Surv(time, event) | z + (1 | h) ~ weibull", {"which": "rmst", "at": 2, "marginal": True}),
    ("Causes(time, status) | x + z ~ coxph", {"which": "incidence", "at": [1, 3], "cause": 1}),
    ("Causes(time, status) | x + z ~ cox", {"which": "incidence", "at": 2, "cause": 2}),
]


def fitted(formula, simulated, **options):
    places = np.arange(len(simulated))
    rows = simulated.assign(status=simulated.event * (1 + places % 2), h=places % 30)
    return drift(formula, rows).fit(**options)


@pytest.mark.parametrize(
    ("formula", "asked", "options"),
    [(*each, {}) for each in INTEGRALS] + [(*INTEGRALS[6], {"cov_type": "cluster", "groups": "h"})],
)
def test_a_row_has_the_same_interval_among_many_as_among_few(
    simulated, many, formula, asked, options, monkeypatch
):
    results, few, direct = fitted(formula, simulated, **options), few_of(many), []
    expected = results.get_prediction(many.loc[few], **asked).summary_frame()
    interval = Prediction._interval
    monkeypatch.setattr(
        Prediction, "_interval", lambda *args: direct.append(len(args[1])) or interval(*args)
    )
    found = results.get_prediction(many, **asked).summary_frame().loc[few]
    assert sum(direct) < len(many) / 4
    for end in "lower", "upper":
        margins = [each[end] - each.estimate for each in (found, expected)]
        assert_allclose(*margins, rtol=5e-4)


@pytest.mark.parametrize(("formula", "asked"), [INTEGRALS[j] for j in (1, 3, 4, 6)])
def test_a_mixture_over_draws_has_the_same_integral_among_many_as_among_few(
    simulated, many, formula, asked, monkeypatch
):
    monkeypatch.setattr(predictive, "DRAWS", 10)
    results, few = fitted(formula, simulated), few_of(many)
    among = results.predict(many, **asked, uncertainty=True).loc[few]
    assert_allclose(among, results.predict(many.loc[few], **asked, uncertainty=True), rtol=1e-5)
    assert not np.allclose(among, results.predict(many.loc[few], **asked), 1e-4, equal_nan=True)


@pytest.mark.parametrize(("formula", "asked"), [INTEGRALS[j] for j in (1, 5, 6, 7)])
def test_an_average_over_a_lattice_is_that_over_the_rows(
    simulated, many, formula, asked, monkeypatch
):
    results, rows = fitted(formula, simulated), many.dropna()[:2000]
    given = {"at": [0.5, 1, 3], "cause": asked.get("cause"), "newdata": rows, "debias": False}
    found = results.average(asked["which"], **given)
    monkeypatch.setattr(RowAverages, "lattice", None)
    expected = results.average(asked["which"], **given)
    ends = ["estimate", "lower", "upper"]
    assert_allclose(found[ends], expected[ends], rtol=2e-6)


@pytest.mark.parametrize(
    ("formula", "asked"),
    [
        INTEGRALS[4],
        INTEGRALS[6],
        INTEGRALS[7],
        ("Causes(time, status) | z + varying(g) ~ cox", INTEGRALS[7][1]),
    ],
)
def test_an_average_curve_is_the_mean_of_the_rows_curves(simulated, many, formula, asked):
    results, rows = fitted(formula, simulated), many[10:40]
    asked = asked | {"at": np.linspace(0.05, 4, 60), "newdata": rows}
    found = results.average(**asked, debias=False).estimate
    assert_allclose(found, results.predict(**asked).mean(), atol=3e-6)


def test_a_smooth_incidence_is_the_limit_of_ever_finer_steps():
    rng, n = np.random.default_rng(0), 500
    x = rng.normal(size=n)
    first, second = 2 * rng.weibull(0.6, n) * np.exp(x / 2), rng.weibull(3, n) * np.exp(-x / 3)
    rows = {"x": x, "time": np.minimum(first, second), "status": 1 + (second < first)}
    results, new = drift("Causes(time, status) | x ~ weibull", rows).fit(), {"x": [-2, 0, 2]}
    grid = np.geomspace(1e-25, 2, 50_000)
    hazards = [results.predict(new, "cumhazard", grid, cause=j).to_numpy() for j in (1, 2)]
    total, places = sum(hazards), [-5000, -1000, -1]
    steps = -np.diff(np.exp(-total)) * np.diff(hazards[0]) / np.diff(total)
    found = results.predict(new, "incidence", grid[places], cause=1)
    assert_allclose(found, steps.cumsum(1)[:, places], atol=1e-5)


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
