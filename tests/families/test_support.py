"""``support=``: a flow on a bounded range, whose bounds take the probability beyond them."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import integrate, optimize, stats

from drift_formula import DataError, DataWarning, FormulaError, drift, load, scores

NEW = pd.DataFrame({"x": [-2.0, 0.0, 1.5]})
# The latent 0.4 + 0.5 x + 0.5 e, cut off at each of these.
RANGES = [(0, None), (None, 1), (0, 1), (-0.3, 0.7)]


def tobit(support, n=1500, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=n)
    return pd.DataFrame({"x": x, "y": np.clip(0.4 + 0.5 * x + rng.normal(0, 0.5, n), *support)})


def ends(support):
    return [end if x is None else x for x, end in zip(support, (-np.inf, np.inf), strict=True)]


def tobit_logs(theta, rows, low, high):
    law = stats.norm(theta[0] + theta[1] * rows.x, theta[2])
    masses = [law.logcdf(low), law.logsf(high)]
    return np.select([rows.y == low, rows.y == high], masses, law.logpdf(rows.y))


@pytest.fixture(scope="module", params=RANGES, ids=str)
def case(request):
    rows = tobit(request.param)
    return drift(f"y | x ~ drift(support={request.param})", rows).fit(), rows, request.param


@pytest.mark.parametrize("model", ["drift", "boxcox"])
@pytest.mark.parametrize("support", RANGES, ids=str)
def test_a_tobit_is_recovered(model, support):
    rows, test, bounds = tobit(support), tobit(support, 4000, seed=1), ends(support)
    results, truth = drift(f"y | x ~ {model}(support={support})", rows).fit(), [0.4, 0.5, 0.5]
    a, b, sigma = optimize.fmin(lambda t: -tobit_logs(t, rows, *bounds).sum(), truth, disp=False)
    assert results.converged
    assert abs(results.params["x"] - b / sigma) < 0.2 * results.bse["x"]
    assert abs(results.log_score(test) - tobit_logs(truth, test, *bounds).mean()) < 0.006
    latent = a + b * NEW.x.to_numpy() + sigma * stats.norm.ppf((np.c_[:2000] + 0.5) / 2000)
    assert_allclose(results.predict(NEW), latent.clip(*bounds).mean(0), atol=0.01)


@pytest.mark.parametrize("uncertainty", [False, True])
def test_the_moments_and_quantiles_are_those_of_the_cdf(case, uncertainty):
    results, _, support = case
    law, (low, high) = results.distribution(NEW, uncertainty=uncertainty), ends(support)
    y = np.linspace(max(low, -5) + 1e-9, min(high, 5) - 1e-9, 1001)[:, None]
    atoms = [(bound, law.pdf(bound)) for bound in support if bound is not None]
    density = law.pdf(y)
    total, mean, square = (
        integrate.simpson(y**k * density, x=y, axis=0) + sum(b**k * mass for b, mass in atoms)
        for k in range(3)
    )
    assert_allclose(total, 1, atol=1e-5)
    assert_allclose(law.mean(), mean, rtol=0.01)
    assert_allclose(law.var(), square - mean**2, rtol=0.02)
    assert_allclose(law.support(), np.repeat([[low], [high]], 3, axis=1))
    levels = np.array([[0.001], [0.2], [0.5], [0.9], [0.999]])
    quantiles = law.ppf(levels)
    assert (law.cdf(quantiles) >= levels - 1e-7).all()
    assert (law.cdf(quantiles - 1e-6) < levels).all()
    assert not law.pdf([[low - 1], [high + 1]]).any()


def test_draws_fall_on_a_bound_as_often_as_they_should(case):
    law = case[0].distribution(NEW)
    draws = law.rvs((4000, 3), random_state=0)
    for bound in ends(case[2]):
        assert_allclose((draws == bound).mean(0), law.pdf(bound), atol=0.025)


def test_scores_and_residuals_allow_for_the_atoms(case):
    results, rows, support = case
    law, test = results.distribution(rows), tobit(support, 300, seed=1)
    assert_allclose(results.loglikeobs(), law.logpdf(rows.y), atol=1e-9)
    assert_allclose(scores.log_score(law, rows.y) * len(rows), results.llf)
    assert stats.kstest(results.residuals("quantile"), "norm").pvalue > 0.05
    assert_allclose(results.residuals("response"), rows.y - law.mean(), atol=1e-9)
    for kind in ("martingale", "deviance", "cox_snell", "score"):
        assert np.isfinite(results.residuals(kind)).all()
    levels = (np.c_[:1000] + 0.5) / 1000
    errors = test.y.to_numpy() - results.distribution(test).ppf(levels)
    pinball = 2 * (errors * (levels - (errors < 0))).mean()
    assert scores.crps(results.distribution(test), test.y) == pytest.approx(pinball, rel=1e-3)


def test_confidence_limits_stay_in_range_and_match_a_tobit(case):
    results, rows, support = case
    low, high = ends(support)
    far = {"x": [-40, -4, 0, 4, 40]}
    for which, at in (("mean", None), ("quantile", [0.05, 0.5, 0.95])):
        limits = results.get_prediction(far, which, at).summary_frame()[["lower", "upper"]]
        assert ((limits >= low) & (limits <= high)).all(axis=None)
    bounds = [bound for bound in support if bound is not None]
    limits = results.get_prediction(far, "density", bounds).summary_frame()[["lower", "upper"]]
    assert ((limits >= 0) & (limits <= 1)).all(axis=None)
    censored = rows.assign(lo=rows.y.where(rows.y > low), up=rows.y.where(rows.y < high))
    known = drift("Interval(lo, up) | x ~ normal", censored).fit()
    ours = results.get_prediction(NEW, "median").summary_frame()[["lower", "upper"]]
    with pytest.warns(UserWarning, match="median is not reached"):
        theirs = known.get_prediction(NEW, "median").summary_frame()[["lower", "upper"]]
    assert_allclose(ours, theirs.clip(low, high), atol=0.06)


def test_a_median_on_the_top_has_limits_below_it():
    results = drift("y | x ~ drift(support=(0, 1))", tobit((0, 1), 200)).fit()
    limits = results.get_prediction({"x": np.linspace(1, 2, 50)}, "median").summary_frame()
    assert ((limits.estimate == 1) & (limits.lower < 0.99)).any()


@pytest.mark.parametrize("model", ["drift", "colr", "cox"])
def test_skewed_values_near_a_bound_that_none_is_on(model):
    rng = np.random.default_rng(0)
    x = rng.normal(size=3000)
    noise = {"drift": stats.norm, "colr": stats.logistic, "cox": stats.gumbel_l}[model]()
    rows = pd.DataFrame({"x": x, "y": np.exp(x + noise.rvs(3000, rng))})
    results, test = drift(f"y | x ~ {model}(support=(0, None))", rows[:500]).fit(), rows[500:]
    truth = noise.logpdf(np.log(test.y) - test.x) - np.log(test.y)
    assert stats.trim_mean(results.loglikeobs(test) - truth, 0.001) > -0.03
    assert results.distribution(NEW).cdf(0).max() < 1e-3
    assert -200 < results.loglikeobs({"x": [0.0], "y": [0.0]})[0] < -7


def test_censored_rows_mix_with_rows_on_a_bound():
    rows = tobit((0, 1))
    plain = drift("y | x ~ drift(support=(0, 1))", rows).fit()
    same = drift("Interval(y, up) | x ~ drift(support=(0, 1))", rows.assign(up=rows.y)).fit()
    assert_allclose(same.llf, plain.llf)
    law, model = plain.distribution({"x": [0.0]}), "drift(support=(0, 1))"
    new = {"x": [0.0] * 4, "y": [0, -0.5, 0.5, 1], "up": [0.5, 0.5, 1, None]}
    wanted = [law.cdf(0.5), law.cdf(0.5), law.sf(0.5), law.pdf(1)]
    assert_allclose(np.exp(same.loglikeobs(new)), np.ravel(wanted))
    end = np.random.default_rng(1).uniform(0, 2, len(rows))
    rows = rows.assign(t=np.minimum(rows.y, end), e=rows.y <= end)
    timed = drift(f"Surv(t, e) | x ~ {model}", rows).fit()
    assert_allclose(
        timed.distribution({"x": [0.0]}).pdf([[0], [1]]), law.pdf([[0], [1]]), atol=0.03
    )


def test_a_saved_model_keeps_its_bounds(case, tmp_path):
    results, rows, _ = case
    results.save(tmp_path / "model.drift")
    loaded = load(tmp_path / "model.drift")
    assert_allclose(loaded.loglikeobs(rows), results.loglikeobs(), rtol=1e-12)
    assert_allclose(loaded.predict(NEW), results.predict(NEW), rtol=1e-12)
    assert "On a bound" in str(loaded.summary())


def test_forecasts_comparisons_and_plots_stay_in_range():
    rows = tobit((0, 1), 300)
    paths = drift("y | lags(y, 1) ~ drift(support=(0, 1))", rows).fit().forecast(5).paths
    assert (paths.min(axis=None), paths.max(axis=None)) == (0, 1)
    results = drift("y | x ~ drift(support=(0, 1))", rows).fit()
    table = results.compare("gam", test=tobit((0, 1), seed=1)).table
    assert np.isfinite(table[["log_score", "crps", "rmse", "concordance"]]).all(axis=None)
    assert table.log_score["drift"] > table.log_score["gam"]
    [ax] = results.plot_distribution({"x": [0.0]}).axes
    assert 0 < ax.lines[0].get_xdata().min() < ax.lines[0].get_xdata().max() < 1
    mass = results.distribution({"x": [0.0]}).cdf(0)[0]
    assert f"probability of 0: {mass:.0%}" in ax.get_xlabel()


@pytest.mark.parametrize("support", RANGES, ids=str)
def test_the_warning_of_a_point_mass_gives_the_support_that_ends_it(support):
    rows = tobit(support, 500)
    with pytest.warns(DataWarning, match="point mass") as caught:
        drift("y | x ~ colr", rows).fit()
    assert f"colr(support={support})" in str(caught[0].message)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        drift(f"y | x ~ colr(support={support})", rows).fit()


def test_values_outside_the_support_are_named():
    rows = tobit((0, 1), 100)
    results = drift("y | x ~ drift(support=(0, 1))", rows).fit()
    rows.loc[[7, 31], "y"] = -0.1, 1.2
    with pytest.raises(DataError, match=r"outside its support, 0 to 1, in .*7.*31"):
        drift("y | x ~ drift(support=(0, 1))", rows)
    with pytest.raises(DataError, match=r"outside its support.*7.*31"):
        results.loglikeobs(rows)
    with pytest.raises(DataError, match="on a bound in every row"):
        drift("y | x ~ drift(support=(0, 1))", rows.assign(y=1.0 * (rows.x > 0))).fit()


@pytest.mark.parametrize(
    "model",
    [
        *(
            f"drift(support={s})"
            for s in ("0", "(0,)", "(1, 0)", "(1, 1)", "('a', 1)", "(0, 1, 2)")
        ),
        *(f"drift(support={s})" for s in ("(np.nan, 1)", "(False, True)", "(np.inf, None)")),
        *(f"{name}(support=(0, None))" for name in ("normal", "weibull", "count", "polr", "loair")),
        "drift(flow='linear', support=(0, 1))",
        "cox(support=(-1, None))",
    ],
)
def test_a_support_that_cannot_be_honoured_is_refused(model):
    with pytest.raises(FormulaError, match="support"):
        drift(f"y | x ~ {model}", tobit((0, 1), 50))
