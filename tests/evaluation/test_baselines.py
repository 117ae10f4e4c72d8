"""Each baseline, fitted from one of our formulas, against R's or statsmodels' fit of the same."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from scipy import integrate
from statsmodels.genmod.families import Gamma, links

from drift_formula import drift
from drift_formula.data import prepare
from drift_formula.evaluation.baselines.catalogue import choose
from drift_formula.evaluation.baselines.survival import split
from drift_formula.evaluation.scoring.survival import FollowUp
from drift_formula.exceptions import DataError

R = json.loads(Path(__file__).with_name("baselines.json").read_text())
ROWS = pd.DataFrame(R["rows"])
FIRST = ROWS.head(20)


def fit(name, formula, data=ROWS, uncertainty=False, **options):
    sample = prepare(formula, data, **options)
    (baseline,), _ = choose([name], sample)
    fitted = baseline.fit(sample, uncertainty)
    return fitted, lambda new=FIRST: fitted.predict(sample.encoder.encode(new)), sample.encoder


def slope_of_z(fitted, encoder):
    rows = encoder.encode_term("location", "z", pd.DataFrame({"z": [0.0, 1.0]}))
    return np.array(fitted.effects.of_term("z", rows, contrast=True))[:, 1]


@pytest.mark.parametrize(
    ("case", "formula", "weights", "tolerance"),
    [
        ("gaussian", "y | nb(x) + s(z) + g ~ drift", None, 0.002),
        ("weighted", "y | nb(x) + g ~ normal", "w", 0.002),
        ("by", "y | nb(x, by=g) ~ normal", None, 0.002),
        ("random", "y | nb(x) + re(g) ~ normal", None, 0.002),
        ("tensor", "y | nb2(x, z) ~ normal", None, 0.06),
        ("poisson", "count | nb(x) + z + g ~ count", None, 0.02),
        ("binomial", "yes | nb(x) + g + offset(z) ~ logit", None, 0.005),
    ],
)
def test_gam_matches_mgcv(case, formula, weights, tolerance):
    law = fit("gam", formula, weights=weights)[1]()
    np.testing.assert_allclose(law.mean(), R[case]["mean"], atol=tolerance)
    if case not in ("poisson", "binomial"):
        np.testing.assert_allclose(law.std(), R[case]["sd"], atol=tolerance / 5)


def test_a_poisson_gam_keeps_the_exposure_and_omits_nothing():
    fitted, predict, _ = fit("gam", "spread | nb(x) + g + offset(log(exposure)) ~ poisson")
    np.testing.assert_allclose(predict().mean(), R["rate"]["mean"], rtol=0.005)
    assert not fitted.omits


def test_a_weighted_negative_binomial_gam_matches_mgcv():
    law = fit("gam", "spread | nb(x) + z + g + offset(log(exposure)) ~ negbin", weights="w")[1]()
    np.testing.assert_allclose(law.mean(), R["negbin"]["mean"], rtol=0.005)
    theta = law.mean() ** 2 / (law.var() - law.mean())
    np.testing.assert_allclose(theta, R["negbin"]["theta"], rtol=0.005)


def test_a_negative_binomial_gam_of_underdispersed_counts_is_the_poisson_one():
    negbin, poisson = (fit("gam", f"grade | nb(x) ~ {name}")[1]() for name in ("negbin", "poisson"))
    np.testing.assert_allclose(negbin.pmf(2), poisson.pmf(2), rtol=1e-3)


@pytest.mark.parametrize("model", ["logit", "probit"])
def test_a_weighted_gam_of_successes_matches_mgcv(model):
    law = fit("gam", f"Binomial(hits, trials) | nb(x) + z + g ~ {model}", weights="w")[1]()
    np.testing.assert_allclose(law.mean() / FIRST.trials, R["grouped"]["mean"], atol=0.001)


def test_ols_matches_statsmodels_with_and_without_uncertainty():
    expected = smf.ols("y ~ x * g + z", ROWS).fit()
    formula = "y | nb(x, by=g) + s(z) + I(2 * z) ~ normal"
    law = fit("ols", formula)[1]()
    np.testing.assert_allclose(law.mean(), expected.predict(FIRST), rtol=1e-6)
    np.testing.assert_allclose(law.var(), expected.scale, rtol=1e-6)
    wider = fit("ols", formula, uncertainty=True)[1]()
    np.testing.assert_allclose(wider.std(), expected.get_prediction(FIRST).se_obs, rtol=1e-6)


def test_weighted_polr_matches_mass():
    fitted, predict, encoder = fit("polr", "grade | nb(x) + z + g ~ polr", weights="w")
    np.testing.assert_allclose(predict().probabilities, R["polr"]["probabilities"], atol=1e-5)
    expected = R["polr"]["slope"], R["polr"]["error"]
    np.testing.assert_allclose(slope_of_z(fitted, encoder), expected, rtol=1e-4)


@pytest.mark.parametrize("response", ["grade", "yes"])
def test_polr_without_covariates_gives_the_shares(response):
    shares = ROWS.groupby(response)["w"].sum() / ROWS["w"].sum()
    law = fit("polr", f"{response} | 1 ~ polr", weights="w")[1]()
    np.testing.assert_allclose(law.probabilities[0], shares, atol=1e-6)


def test_kaplan_meier_with_entry_and_weights_matches_survfit():
    law = fit("km", "Surv(entry, time, event) | x ~ cox", weights="w")[1]()
    np.testing.assert_allclose(
        np.exp(law.logsf(np.c_[R["at"]]))[:, 0], R["kaplan_meier"], rtol=1e-7
    )


def test_pam_weights_are_copies_of_rows():
    formula = "Surv(entry, time, event) | nb(x) + offset(z) + strata(g) ~ cox"
    weighted = fit("pam", formula, weights="w")[1]()
    copied = fit("pam", formula, ROWS.loc[ROWS.index.repeat(ROWS.w)])[1]()
    np.testing.assert_allclose(weighted.logsf(1.0), copied.logsf(1.0), rtol=1e-3)


def test_stratified_pam_with_entry_matches_mgcv():
    fitted, _, encoder = fit("pam", "Surv(entry, time, event) | x + z + strata(g) ~ cox")
    slope, error = slope_of_z(fitted, encoder)
    assert slope == pytest.approx(R["pam"]["slope"], abs=0.01 * R["pam"]["error"])
    assert error == pytest.approx(R["pam"]["error"], rel=0.005)


def test_pam_density_integrates_to_its_cdf_beyond_follow_up_too():
    law = fit("pam", "Surv(entry, time, event) | nb(x) + g ~ cox")[1]()
    grid = np.linspace(0, 6, 60_001)[:, None]
    mass = integrate.trapezoid(np.exp(law.logpdf(grid)), grid, axis=0)
    np.testing.assert_allclose(mass, np.exp(law.logcdf(6.0)), rtol=1e-3)


def test_splitting_keeps_each_rows_time_at_risk_and_event():
    rows = FollowUp(*(ROWS[name].to_numpy() for name in ("entry", "time", "event", "w")))
    rows = FollowUp(rows.entry, rows.time, rows.event == 1, rows.weights)
    cuts = np.array([0, 0.2, 0.5, 1, 4])
    row, interval, pieces = split(rows, cuts)
    np.testing.assert_allclose(np.bincount(row, pieces.time - pieces.entry), rows.time - rows.entry)
    np.testing.assert_array_equal(np.bincount(row, pieces.event), rows.event)
    assert np.all((cuts[interval] <= pieces.entry) & (pieces.time <= cuts[interval + 1]))


def test_a_gamma_model_is_compared_with_a_gamma_regression():
    expected = smf.glm("time ~ x + g", ROWS, family=Gamma(links.Log())).fit()
    law = fit("gam", "time | x + g ~ gamma")[1]()
    np.testing.assert_allclose(law.mean(), expected.predict(FIRST), rtol=1e-4)
    assert np.ptp(law.std() / law.mean()) < 1e-8


def test_a_periodic_term_repeats_and_a_plain_one_continues_linearly():
    new = pd.DataFrame({"x": [0.3, 1.3, 2.3, 3.3]})
    assert np.ptp(fit("gam", "y | nb(x, period=1) ~ normal")[1](new).mean()) < 1e-10
    steps = np.diff(fit("gam", "y | nb(x) ~ normal")[1](new).mean())
    assert steps[1] == pytest.approx(steps[2])


def test_overlapping_terms_stay_identified():
    fitted, predict, encoder = fit("gam", "y | z + nb(z) + nb(x) + nb2(x, z) + g ~ normal")
    slope, error = slope_of_z(fitted, encoder)
    assert slope == pytest.approx(1, abs=2 * error)
    assert error < 0.15
    np.testing.assert_allclose(predict().mean(), R["gaussian"]["mean"], atol=0.15)


def test_units_and_row_order_do_not_matter():
    changed = ROWS.assign(x=1e6 * ROWS.x + 1e9, y=1e-6 * ROWS.y)
    law = fit("gam", "y | nb(x) + s(z) + g ~ drift", changed[::-1])[1](changed.head(20))
    np.testing.assert_allclose(1e6 * law.mean(), R["gaussian"]["mean"], atol=0.002)


@pytest.mark.parametrize(
    ("name", "formula", "omits"),
    [
        ("gam", "y | nb(x) + offset(z) ~ normal", ()),
        (
            "gam",
            "y | nb(x) + offset(z) | z ~ drift",
            ("offset(z) (coefficient estimated)", "scale terms"),
        ),
        ("gam", "y | deep(x, z, g) ~ drift", ("deep(x, z, g) (made additive)",)),
        ("gam", "y | x + strata(g) ~ drift", ("strata(g) (made a factor)",)),
        (
            "polr",
            "grade | nb(x) + re(g) ~ polr",
            ("smooth effects (made linear)", "re(g) (made fixed effects)"),
        ),
        ("gam", 'spread | x ~ negbin(zero="inflated")', ("zero inflation",)),
        ("km", "Surv(time, event) | x | x ~ weibull", ("all covariates",)),
    ],
)
def test_what_a_baseline_leaves_out_is_stated(name, formula, omits):
    assert fit(name, formula)[0].omits == omits


@pytest.mark.parametrize(
    ("name", "formula", "message"),
    [
        ("polr", "Surv(time, event) | x ~ cox", "'pam', 'km'"),
        ("gam", "grade | x ~ polr", "'polr'"),
        ("pam", "y | x ~ drift", "'ols', 'gam'"),
        ("gam", "Interval(entry, time) | x ~ normal", "No baseline suits"),
    ],
)
def test_an_unsuitable_baseline_is_refused_naming_those_that_suit(name, formula, message):
    with pytest.raises(DataError, match=message):
        fit(name, formula)


def test_a_misspelt_baseline_gets_a_suggestion():
    with pytest.raises(ValueError, match="Did you mean 'gam'"):
        fit("gamm", "y | x ~ normal")


@pytest.mark.parametrize("formula", ["y > 0 | s(x) + (1 | g) ~ logit", "y | x + (1 | g) ~ normal"])
def test_many_groups_integrated_out_score_as_their_ridge_coefficients_do(formula, monkeypatch):
    rng = np.random.default_rng(0)
    x, g = rng.normal(size=4000), rng.integers(450, size=4000)
    y = np.sin(x) + rng.normal(size=450)[g] + rng.normal(size=4000)
    frame = pd.DataFrame({"x": x, "g": g, "y": y})
    results = drift(formula, frame[:3000]).fit()
    integrated = results.compare(test=frame[3000:]).table
    monkeypatch.setattr("drift_formula.evaluation.baselines.regression._MANY_GROUPS", 1000)
    dense = results.compare(test=frame[3000:]).table
    assert not integrated.equals(dense)
    np.testing.assert_allclose(integrated["log_score"], dense["log_score"], atol=0.003)
