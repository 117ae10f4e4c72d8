from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
import torch
from numpy.testing import assert_allclose

from drift_formula import DataError, DriftResults, drift

NEW = pd.DataFrame({"x": [0.2, None, 1.3], "z": [0, 0, -2.0], "g": ["a", "b", "c"]}, list("pqr"))
RANGES = {
    "cdf": (0, 1),
    "survival": (0, 1),
    "density": (0, np.inf),
    "hazard": (0, np.inf),
    "cumhazard": (0, np.inf),
    "scale": (0, np.inf),
}


@pytest.mark.filterwarnings("ignore:The mean rests", "ignore:The quantile is not reached")
@pytest.mark.filterwarnings("ignore:at=50 is past follow-up")
def test_limits_surround_the_prediction_and_stay_in_range(any_fit):
    values = None if any_fit.distribution(NEW).discrete else [-1, 0, 1, 50]
    asked = dict.fromkeys(RANGES, values) | {
        "scale": None,
        "mean": None,
        "location": None,
        "quantile": [0.1, 0.9],
    }
    for which, at in asked.items():
        long = any_fit.get_prediction(NEW, which, at).summary_frame()
        assert list(long) == ["row", "at", "estimate", "lower", "upper"]
        assert (
            long.estimate.astype(object).dropna().tolist()
            == pd.DataFrame(any_fit.predict(NEW, which, at)).dropna().to_numpy().ravel().tolist()
        )
        limits = long[["lower", "estimate", "upper"]]
        assert ((long.row == "q") == limits.isna().T).all(axis=None), which
        limits = limits.dropna()
        assert ((limits.lower <= limits.estimate) & (limits.estimate <= limits.upper)).all(), which
        if which in RANGES:
            assert RANGES[which][0] <= limits.lower.min() <= limits.upper.max() <= RANGES[which][1]


@pytest.mark.filterwarnings("ignore:The mean rests")
def test_standard_errors_are_those_of_numerical_derivatives(any_fit):
    fitted, rows = any_fit.fitted_model, NEW[:1]
    values, vectors = torch.linalg.eigh(fitted.covariance)
    law = any_fit.distribution(rows)
    at = None if law.discrete else law.median()

    def moved(step, own=0):
        fit = replace(fitted, theta=fitted.theta + step)
        if groups := fit.groups:
            modes = groups.modes + groups.slopes @ step.numpy() + own
            fit = replace(fit, groups=replace(groups, modes=modes))
        return DriftResults(any_fit.model, fit)

    neighbours = [moved(1e-5 * step) for step in (vectors * values.clamp(min=0).sqrt()).T]
    if groups := fitted.groups:  # each level also has an error of its own
        sd = any_fit.random_sd.iloc[0] / fitted.predictors["location"].unit
        errors = sd * groups.factor.colour(np.eye(len(groups.modes)))
        neighbours += [moved(0 * values, 1e-5 * own) for own in errors.T]
    joint, members = fitted.joint, []
    for m in range(joint.ensemble.members if joint else 0):
        alone = replace(
            joint, ensemble=joint.ensemble.map(lambda t, m=m: t[m : m + 1] if t.dim() == 3 else t)
        )
        members.append(DriftResults(any_fit.model, replace(fitted, joint=alone)))
    for which, points in ("cdf", at), ("density", at), ("mean", None), ("location", None):
        first = [np.ravel(fit.predict(rows, which, points))[0] for fit in (any_fit, *neighbours)]
        # Limits this narrow are linear in the standard error, whatever the link.
        limits = any_fit.get_prediction(rows, which, points).summary_frame(
            1 - 2e-4 / np.sqrt(2 * np.pi)
        )
        se = np.linalg.norm(np.array(first[1:]) - first[0]) / 1e-5
        if members:  # the jackknife of a joint term's network
            each = [np.ravel(fit.predict(rows, which, points))[0] for fit in members]
            se = np.hypot(se, np.std(each) * (len(each) - 1) ** 0.5)
        assert (limits.upper - limits.lower).iloc[0] / 2e-4 == pytest.approx(se, rel=0.02), which


def test_limits_of_a_probability_are_those_of_statsmodels(simulated):
    rows, new = simulated.assign(high=1 * (simulated.y > 1)), NEW.dropna()
    ours = drift("high ~ x + g", rows).fit().get_prediction(new).summary_frame(0.1)
    theirs = smf.logit("high ~ x + g", rows).fit(disp=False).get_prediction(new).summary_frame(0.1)
    assert_allclose(ours[["estimate", "lower", "upper"]], theirs.drop(columns="se"), rtol=1e-4)


def test_the_default_suits_the_response(simulated):
    assert drift("y ~ x", simulated).fit().predict().name == "mean"
    assert drift("Surv(time, event) ~ x", simulated).fit().predict().name == "median"
    ordinal = drift("grade ~ x", simulated).fit()
    assert list(ordinal.predict(NEW)) == list("dcba")
    assert ordinal.predict({"x": [-9, 9]}, "median").tolist() == ["d", "a"]


def test_cox_is_on_the_log_hazard_scale_throughout(simulated):
    results = drift("Surv(time, event) | x + offset(z / 9) ~ cox", simulated).fit()
    new = NEW.dropna()
    location = results.predict(new, "location")
    assert results.params["x"] < 0
    assert_allclose(location, results.params["x"] * new.x + new.z / 9)
    assert_allclose(np.diff(np.log(results.predict(new, "hazard", 2))), np.diff(location))


@pytest.mark.parametrize(
    ("which", "at", "message"),
    [
        ("survivl", 1, "survival"),
        ("cdf", None, "needs at="),
        ("mean", 1, "takes no at="),
        ("quantile", 50, "between 0 and 1"),
        ("probabilities", None, "continuous"),
    ],
)
def test_a_wrong_request_says_what_to_ask(simulated, which, at, message):
    with pytest.raises(ValueError, match=message):
        drift("y | x ~ normal", simulated).fit().predict(NEW, which, at)


def test_rows_that_are_all_missing_give_nan_and_no_score(any_fit, simulated):
    empty = simulated[:2].assign(x=np.nan)
    assert any_fit.predict(empty).isna().all(axis=None)
    assert any_fit.get_prediction(empty).summary_frame()["upper"].isna().all()
    assert any_fit.residuals("deviance", empty).isna().all()
    assert any_fit.predict(simulated[:0]).empty
    with pytest.raises(DataError, match="No row"):
        any_fit.log_score(empty)
