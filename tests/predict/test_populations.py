"""Who counts in an average, and which settings and contrasts the fit can answer."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import DataError, DataWarning, drift

CLUSTERED = {"cov_type": "cluster", "groups": "id"}


@pytest.fixture(scope="module")
def people():
    rng, n = np.random.default_rng(3), 150
    x, arm = rng.normal(size=n), rng.integers(2, size=n)
    time = rng.exponential(3 * np.exp(-0.8 * x - 0.5 * arm))
    rows = {"id": np.arange(n), "clinic": np.arange(n) % 15, "x": x, "arm": arm, "start": 0.0}
    return pd.DataFrame(rows | {"stop": time.clip(max=6), "event": time < 6})


@pytest.fixture(scope="module")
def years(people):
    """The same follow-up with a row for each year, shuffled."""
    each = [
        people[people.stop > year].assign(
            start=year,
            stop=people.stop.clip(upper=year + 1),
            event=people.event & (people.stop <= year + 1),
        )
        for year in range(6)
    ]
    return pd.concat(each).sample(frac=1, random_state=0)


@pytest.mark.parametrize("model", ["coxph", "weibull"])
def test_splitting_follow_up_changes_no_average(people, years, model):
    formula = f"Surv(start, stop, event) | x + arm ~ {model}"
    whole, split = (drift(formula, rows).fit(**CLUSTERED) for rows in (people, years))
    for ask in (
        lambda r: r.average("survival", [1, 3], by="arm")["estimate"],
        lambda r: r.contrast("arm", "rmst", 4)["estimate"],
        lambda r: r.plot_average("survival", [1, 2, 3, 4]).axes[0].lines[0].get_ydata(),
    ):
        assert_allclose(ask(split), ask(whole), rtol=1e-4)


def test_a_subject_has_the_covariates_of_its_earliest_row(years):
    rows = years.assign(x=years.x + years.start / 10)
    results = drift("Surv(start, stop, event) | x ~ weibull", rows).fit(**CLUSTERED)
    expected = results.predict(rows[rows.start == 0], "survival", 2).mean()
    assert_allclose(results.average("survival", 2)["estimate"], expected)


def test_a_frailty_names_the_subjects(people, years):
    results = drift("Surv(start, stop, event) | x + (1 | id) ~ weibull", years).fit()
    expected = results.predict(people, "survival", 2, marginal=True).mean()
    assert_allclose(results.average("survival", 2)["estimate"], expected)


@pytest.mark.filterwarnings("ignore:These confidence intervals allow for the clusters")
@pytest.mark.parametrize("options", [{}, {"cov_type": "cluster", "groups": "clinic"}])
def test_start_stop_rows_of_unknown_subjects_are_refused(people, years, options):
    results = drift("Surv(start, stop, event) | x * arm ~ coxph", years).fit(**options)
    for ask in (
        lambda: results.average("survival", 2),
        lambda: results.contrast("arm", "survival", 2),
        lambda: results.contrast("arm", "location"),
        results.plot_average,
    ):
        with pytest.raises(DataError, match=r"start-stop rows.*groups=.*newdata"):
            ask()
    expected = results.predict(people, "survival", 2).mean()
    assert_allclose(results.average("survival", 2, newdata=people)["estimate"], expected)
    slopes = results.contrast("x", "location", by="arm")["estimate"]
    assert_allclose(slopes, results.params[["x", "x:arm"]].cumsum(), rtol=1e-6)


@pytest.mark.filterwarnings("ignore:.*heavy ties")
@pytest.mark.parametrize("options", [{}, {"cov_type": "cluster", "groups": "clinic"}])
def test_with_delayed_entry_every_row_counts(people, options):
    rows = people.assign(start=people.id % 4, stop=np.ceil(people.stop) + people.id % 4)
    results = drift("Surv(start, stop, event) | x ~ weibull", rows).fit(**options)
    expected = results.predict(rows, "survival", 4).mean()
    assert_allclose(results.average("survival", 4)["estimate"], expected)


def test_groups_that_newdata_lacks_are_averaged_over(simulated):
    results = drift("y > 1 | x + (1 | g) + (1 | site) ~ probit", simulated).fit()
    new = simulated[:40]
    plain = partial(results.average, debias=False)
    marginal = plain(newdata=new[["x"]])
    assert_allclose(marginal["estimate"], results.predict(new, marginal=True).mean())
    within = plain(newdata=new[["x", "g"]])
    assert_allclose(within["estimate"], results.predict(new.assign(site=-1)).mean())
    assert_allclose(
        plain(set={"g": "a"}, newdata=new[["x"]]).iloc[:, 1:],
        plain(newdata=new[["x"]].assign(g="a")),
    )
    assert results.contrast("x", newdata=new[["x"]])["estimate"].item() > 0
    with pytest.raises(ValueError, match="site"):
        results.average(by="site", newdata=new[["x"]])


def test_an_exposure_or_a_number_of_trials_is_not_extrapolated(simulated):
    rows = simulated.assign(days=100 * simulated.w, n=simulated.visits.max() + simulated.w)
    rates = drift("visits | x + offset(log(days)) ~ negbin", rows).fit()
    assert_allclose(
        rates.average(set={"days": 1}, debias=False)["estimate"],
        (rates.predict() / rows.days).mean(),
    )
    shares = drift("Binomial(event * 1, n) ~ x", rows.assign(event=rows.event & (rows.z > 0))).fit()
    assert_allclose(shares.average("mean", set={"n": 1})["estimate"], shares.predict().mean())
    both = drift("visits | days + offset(log(days)) ~ negbin", rows).fit()
    with pytest.warns(DataWarning, match="days = 1 is outside its training range"):
        both.average(set={"days": 1})


@pytest.mark.parametrize(
    ("name", "options"), [("inches", {}), ("inches", {"values": (1, 2)}), ("twin", {})]
)
def test_a_contrast_of_a_dropped_column_names_collinearity(simulated, name, options):
    rows = simulated.assign(inches=simulated.x * 39.37, twin=simulated.g.str.upper())
    results = drift("y | x + g + inches + twin ~ normal", rows).fit()
    with pytest.raises(DataError, match=f"effect of {name} cannot be estimated.*collinear"):
        results.contrast(name, **options)
