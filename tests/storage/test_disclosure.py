"""Rows cannot be recovered from a file that was saved without them.

Each recovery reads only the file's description and arrays. To show that it works, it is first
tried on a file of format 2, or on the exact estimates in a file saved with ``data=True``.
"""

import itertools
import re
import runpy
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from drift_formula import DataWarning, drift, load
from drift_formula.storage import read

made = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "make_fixtures.py")))
OLD = made.FOLDERS[2]
AGES_AND_STATUS = np.array(list(itertools.product(range(30, 90), (0, 1))))


@pytest.fixture
def saved(tmp_path):
    def description(results, data=False):
        results.save(tmp_path / "file", data=data)
        return read(tmp_path / "file")

    return description


def patients(count, seed=0):
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame({"age": rng.integers(30, 90, count), "hiv": rng.integers(0, 2, count)})
    risk = 0.03 * (rows["age"] - 60) + 0.5 * rows["hiv"]
    return rows.assign(risk=risk, time=rng.exponential(np.exp(-risk)), event=1, id=range(count))


def linear_columns(fit):
    """The places of the location's linear columns among the parameters, their centres and sds."""
    terms = fit["predictors"]["location"]["terms"]
    linear = [term for term in terms if term["kind"] == "linear"]
    centre, spread = (np.concatenate([t[key] for t in linear]) for key in ("centre", "spread"))
    first = int(terms[0]["kind"] == "intercept")
    return slice(first, first + len(centre)), centre, spread


def leavers(fit):
    """At each time, the covariates of whoever left the risk set, by differences of its totals."""
    baseline, (places, centre, spread) = fit["family"]["baseline"], linear_columns(fit)
    sizes = baseline["jumps"] / baseline["variances"]
    totals = sizes[:, None] * baseline["slopes"][baseline["runs"]][:, places]
    with np.errstate(all="ignore"):
        left = np.diff(totals, axis=0, append=0) / np.diff(sizes, append=0)[:, None]
    return pd.DataFrame(centre + spread * left, baseline["times"])


@pytest.mark.parametrize("name", ["coxph", "finegray", "causes_coxph"])
def test_differences_of_a_step_baseline_give_no_covariates(name, saved):
    rows = made.training_rows(2, name).set_index("time")

    def recovered(description):
        found = leavers(description["causes"]["1"] if "causes" in description else description)
        second = "flag" if "causes" in description else "z"
        # The last bit of a simulated time differs between machines.
        nearest = np.abs(found.index.to_numpy()[:, None] - rows.index.to_numpy()).argmin(1)
        truth = rows[["x", second]].to_numpy(float)[nearest]
        return (np.abs(found.to_numpy()[:, :2] - truth).max(1) < 0.01).mean()

    assert recovered(read(OLD / f"{name}.drift")) > 0.25
    # Each guess is now a mean of many rows, near which one row may lie by chance.
    assert recovered(saved(load(OLD / f"{name}.drift"))) < 0.02
    assert recovered(saved(made.fit_case(2, name))) < 0.02


def scores_of_candidates(description):
    places, centre, spread = linear_columns(description)
    return (AGES_AND_STATUS - centre) / spread @ description["estimates"]["coefficients"][places]


def nearest_candidates(scores, candidates):
    return AGES_AND_STATUS[np.abs(scores[:, None] - candidates).argmin(1)]


@pytest.mark.parametrize("count", [100, 2000])
def test_trying_values_against_the_jumps_gives_no_covariates(count, saved):
    rows = patients(count).sort_values("time")
    results = drift("Surv(time, event) | age + hiv ~ coxph", rows).fit()

    def recovered(description):
        baseline = description["family"]["baseline"]
        left = -np.diff(np.exp(-baseline["origins"][0]) / baseline["jumps"], append=0)
        guesses = nearest_candidates(left, np.exp(-scores_of_candidates(description)))
        return (guesses == rows[["age", "hiv"]]).all(axis=1).mean()

    assert recovered(saved(results, data=True)) == 1
    assert recovered(saved(results)) < 4 / len(AGES_AND_STATUS)  # chance is 1 in 120


@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
def test_the_origin_of_a_small_stratum_is_no_risk_score(saved):
    rows = patients(400).assign(pair=np.arange(400) // 2)
    rows["event"] = rows["time"] == rows.groupby("pair")["time"].transform("min")
    results = drift("Surv(time, event) | age + hiv + strata(pair) ~ coxph", rows).fit()

    def recovered(description):
        origins = description["family"]["baseline"]["origins"]
        guesses = nearest_candidates(origins, scores_of_candidates(description))
        return (guesses == rows.loc[rows["event"], ["age", "hiv"]]).all(axis=1).mean()

    assert recovered(saved(results, data=True)) == 1
    assert recovered(saved(results)) < 4 / len(AGES_AND_STATUS)


def visits(count, each):
    rng, people = np.random.default_rng(1), patients(count)
    rows = people.assign(own=people["risk"] + rng.normal(size=count)).loc[people.index.repeat(each)]
    return rows.assign(y=rows["own"] + rng.normal(size=len(rows)))


def group_means(description):
    """Each group's mean covariates: its slopes by them over that by the intercept."""
    places, centre, spread = linear_columns(description)
    slopes = description["estimates"]["groups"]["slopes"]
    return centre + spread * slopes[:, places] / slopes[:, :1]


@pytest.mark.parametrize("each", [np.r_[np.arange(199) % 5 + 1, 30], np.full(200, 25)])
def test_a_person_s_slopes_give_no_covariates_however_many_rows_they_have(each, saved):
    rows = visits(200, each)
    truth = rows.groupby("id")[["age", "hiv"]].first().to_numpy()
    results = drift("y | age + hiv + (1 | id) ~ normal", rows).fit()
    np.testing.assert_allclose(group_means(saved(results, data=True)), truth, atol=1e-6)
    np.testing.assert_allclose(np.ptp(group_means(saved(results)), axis=0), 0, atol=1e-6)


def test_an_age_that_rises_with_each_visit_is_hidden_too(saved):
    rows = visits(40, 20).assign(age=lambda rows: rows["age"] + np.arange(800) % 20 / 2)
    assert np.ptp(group_means(saved(drift("y | age + (1 | id) ~ normal", rows).fit()))) < 1e-6


def test_a_large_group_of_different_people_stays_exact_beside_a_small_one(saved):
    rows = patients(301).assign(site=np.arange(301) // 30)
    rows["y"] = np.log(rows["time"]) + np.sin(rows["site"])
    results = drift("y | age + hiv + (1 | site) ~ normal", rows).fit()
    found = group_means(saved(results))
    np.testing.assert_allclose(found[:-1], rows.groupby("site")[["age", "hiv"]].mean()[:-1])
    np.testing.assert_allclose(found[-1], rows[["age", "hiv"]][:-1].mean(), rtol=0.01)
    # The effects add up to 0, so exact ones would give the small group's.
    assert abs(saved(results, data=True)["estimates"]["groups"]["modes"].sum()) < 1e-6
    assert abs(saved(results)["estimates"]["groups"]["modes"].sum()) > 1e-4


@pytest.mark.parametrize(
    ("formula", "each"),
    [
        ("count | age + hiv + (1 | id) ~ poisson", 1),
        ("count | age + hiv + (1 | id) ~ poisson", 20),
        ("count | age + hiv + (1 | id) + (1 | C(id // 30)) ~ poisson", 2),
        ("y > 1 | age + hiv + (1 | id) ~ logit", 6),
    ],
)
@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
def test_a_person_s_precision_gives_no_risk_score(formula, each, saved):
    rows = visits(300, each)
    rows["count"] = np.random.default_rng(2).poisson(np.exp(rows["own"]))
    results, risk = drift(formula, rows).fit(), rows.groupby("id")["risk"].first()

    def explained(description):
        """The share of the risk's variance that the precision adds to what the effect gives."""
        groups = description["estimates"]["groups"]
        known = np.vander(groups["modes"][:300], 4)
        information = np.log(groups["factor"]["roots"].ravel() ** -2 - 1)
        both = np.column_stack([known, information])
        before, after = (np.var(risk - x @ np.linalg.lstsq(x, risk)[0]) for x in (known, both))
        return 1 - after / before

    assert explained(saved(results, data=True)) > 0.3
    assert explained(saved(results)) < 0.03


def growth(count):
    rng, rows = np.random.default_rng(3), visits(count, 6).reset_index(drop=True)
    visit, noise = np.arange(len(rows)) % 6, 0.1 * rng.normal(size=len(rows))
    rows = rows.assign(visit=visit, eye=np.arange(len(rows)) // 3, years=rows["age"] + visit)
    return rows.assign(
        sight=rows["own"] + rng.normal(size=2 * count)[rows["eye"]] + noise,
        height=rows["own"] + rng.normal(0, 0.1, count)[rows["id"]] * (rows["years"] - 60) + noise,
    )


def test_the_precision_of_a_random_slope_gives_no_age(saved):
    results = drift("height | years + (years | id) ~ normal", growth(60)).fit()

    def information(description):
        """The ratios of its entries give the person's mean age."""
        roots = description["estimates"]["groups"]["factor"]["roots"]
        return np.linalg.inv(roots.transpose(0, 2, 1) @ roots) - np.eye(2)

    exact, found = (information(saved(results, data)) for data in (True, False))
    assert np.ptp(exact[:, 0, 1] / exact[:, 1, 1]) > 0.1
    assert np.ptp(found[:, 0, 1] / found[:, 1, 1]) < 1e-9


def test_an_old_mixed_model_that_is_saved_again_does_not_give_its_groups_means(saved):
    truth = made.training_rows(2, "mixed_logit").groupby("site")["z"].mean()
    assert np.corrcoef(group_means(read(OLD / "mixed_logit.drift"))[:, 0], truth)[0, 1] > 0.8
    assert np.ptp(group_means(saved(load(OLD / "mixed_logit.drift")))) < 1e-9


def test_trying_values_against_a_single_row_s_random_effect_gives_no_covariates(saved):
    rows = visits(300, np.r_[[1] * 200, [5] * 100])
    results = drift("y > 0 | age + hiv + (1 | id) ~ logit", rows).fit()

    def recovered(description):
        """The mode is the variance times the outcome less its probability."""
        estimates = description["estimates"]
        modes, (intercept, *_, sd) = estimates["groups"]["modes"][:200], estimates["coefficients"]
        probabilities = ((modes > 0) - modes / sd**2).clip(1e-9, 1 - 1e-9)
        scores = np.log(probabilities / (1 - probabilities)) - modes - intercept
        guesses = nearest_candidates(scores, scores_of_candidates(description))
        return (guesses == rows[["age", "hiv"]][:200]).all(axis=1).mean()

    assert recovered(saved(results, data=True)) > 0.9
    # The noise differs between machines. Over its draws, the rate is 9% with an sd of 2.5 points.
    assert recovered(saved(results)) < 0.2


def compared(formula, rows, folder):
    """Of the rows' locations: the moves in standard errors, those errors' ratios, and warnings."""
    results = drift(formula, rows).fit(reml=False)  # so that widths are 3.92 standard errors
    results.save(folder / "file")
    loaded = load(folder / "file")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        exact, found = (
            each.get_prediction(rows, "location").summary_frame() for each in (results, loaded)
        )
    widths = exact["upper"] - exact["lower"]
    assert loaded.predict(rows, "location", marginal=True).equals(
        results.predict(rows, "location", marginal=True)
    )
    moves = (found["estimate"] - exact["estimate"]).abs() / widths * 3.92
    return moves, (found["upper"] - found["lower"]) / widths, [str(w.message) for w in caught]


@pytest.mark.parametrize(
    "formula",
    [
        "y | age + hiv + (1 | id) ~ normal",
        "y | age + (1 | id) + (1 | C(hiv)) ~ normal",
        "Surv(exp(-y), event) | age + (1 | id) ~ coxph",
    ],
)
@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
def test_small_groups_are_predicted_within_a_tenth_of_a_standard_error(formula, tmp_path):
    moves, ratios, _ = compared(formula, visits(100, 3), tmp_path)
    assert moves.max() < 0.1
    assert ratios.median() == pytest.approx(1, abs=0.1)


@pytest.mark.parametrize(
    ("formula", "changed"),
    [
        ("sight | visit + (1 | id) + (1 | eye) ~ normal", False),
        ("sight | (1 | id) + (1 | eye) + (1 | C(id // 20)) ~ normal", False),
        ("I(y + sin(visit)) | (1 | id) + (1 | visit) ~ normal", False),
        ("height | visit + (visit | id) ~ normal", False),
        ("sight | age + hiv + (1 | id) + (1 | eye) ~ normal", True),
        ("height | years + (years | id) ~ normal", True),
        ("Surv(exp(-y - 2 * sight), event) | visit + (1 | id) + (1 | eye) ~ coxph", True),
    ],
)
@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
def test_correlated_effects_keep_the_bound_and_changed_errors_warn(formula, changed, tmp_path):
    moves, ratios, cautions = compared(formula, growth(60), tmp_path)
    assert moves.max() < 0.1
    if not changed:
        assert not cautions
        assert (ratios - 1).abs().max() < 0.05
        return
    low, high = map(float, re.search(r"about (\S+) to (\S+) times", cautions[0]).groups())
    assert ratios.between(low - 0.01, high + 0.01).mean() > 0.94


@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
def test_the_moves_of_like_groups_do_not_add_up(saved):
    results = drift("y > 1 | 1 + (1 | id) ~ logit", visits(1000, 3)).fit()
    exact, found = (saved(results, data)["estimates"]["groups"]["modes"] for data in (True, False))
    assert abs((found - exact).mean()) < 0.1 * results.random_effects()["se"].mean() / 1000**0.5


def test_standard_errors_that_changed_noticeably_come_with_a_warning(tmp_path):
    drift("y | age + hiv + (1 | id) ~ normal", rows := visits(20, 10)).fit().save(tmp_path / "file")
    loaded = load(tmp_path / "file")
    for ask in (
        lambda: loaded.get_prediction(rows).summary_frame(),
        lambda: loaded.distribution(rows, uncertainty=True),
        loaded.random_effects,
    ):
        with pytest.warns(DataWarning, match=r"has seen are about .* times the exact.*data=True"):
            ask()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        loaded.predict(rows)
        loaded.summary()
        loaded.get_prediction(rows, marginal=True).summary_frame()


def test_a_frailty_model_does_not_tell_which_groups_were_at_risk_together(saved):
    def linked(description):
        roots = description["estimates"]["groups"]["factor"]["roots"]
        return np.count_nonzero(np.tril(roots, -1))

    assert linked(read(OLD / "coxph_frailty.drift")) > 0
    assert linked(saved(load(OLD / "coxph_frailty.drift"))) == 0


def test_the_mask_of_a_surface_is_no_scatter_plot(saved):
    rows = made.training_rows(2, "boxcox")[["x", "z"]]
    cells = np.rint(63 * (rows - rows.min()) / (rows.max() - rows.min())).astype(int)

    def located(description):
        (view,) = description["summary"]["views"].values()
        return view["mask"][cells["x"], cells["z"]].mean()

    assert located(read(OLD / "boxcox.drift")) > 0.5
    assert located(saved(load(OLD / "boxcox.drift"))) < 2 / 16  # chance, in a block of 16 cells


def test_a_smooth_term_keeps_no_quantiles(saved):
    def marks(description):
        return description["predictors"]["location"]["terms"][0]["margins"][0]["spacing"]["marks"]

    assert len(marks(read(OLD / "boxcox.drift"))) == 129
    assert len(marks(saved(load(OLD / "boxcox.drift")))) == 2


@pytest.mark.filterwarnings("ignore:LoAIR reached epochs")
def test_loair_keeps_no_row_s_exact_error_or_coefficient(saved):
    rows = made.training_rows(2, "loair")
    results = drift("y | x + z ~ loair", rows.eval("y = y + 9 * x * z")).fit(units=(8,), epochs=60)
    coefficients = results.local_coefficients()["x"].to_numpy()

    def matched(description):
        quantiles = description["loair"]["spreads"][1]["quantiles"]
        return np.isclose(quantiles[:, None], coefficients, rtol=0, atol=1e-9).any(1).mean()

    exact, rounded = saved(results, data=True), saved(results)
    assert (matched(exact), matched(rounded)) == (1, 0)
    assert len(np.unique(rounded["loair"]["spreads"][1]["points"][:, 0])) <= 16
    widening = rounded["loair"]["held_out"]["sizes"] / exact["loair"]["held_out"]["sizes"]
    assert ((widening > 1) & (widening < 1.008)).all()


def test_the_range_of_the_scale_is_no_row_s_predictor(saved):
    ends = np.array(saved(load(OLD / "normal.drift"))["estimates"]["ranges"]["scale"])
    exact = np.array(read(OLD / "normal.drift")["estimates"]["ranges"]["scale"])
    assert ((ends - exact) * [-1, 1] > 0).all()
    assert (ends * 32 % 1 == 0).all()


def test_a_note_does_not_name_rows(tmp_path):
    rows = patients(50).set_axis([f"NHS ({number})" for number in range(50)])
    rows.iloc[[7, 9], rows.columns.get_loc("time")] = 0
    results = drift("Surv(time, event) | age ~ cox(order=3)", rows).fit()
    assert "NHS" in str(results.summary())
    results.save(tmp_path / "file")
    assert b"NHS" not in (tmp_path / "file").read_bytes()
    assert "An event at time 0, in some rows, is treated" in str(load(tmp_path / "file").summary())


@pytest.mark.parametrize("name", ["coxph_strata", "causes_coxph", "mixed_scale", "pair", "loair"])
def test_saving_a_loaded_file_again_changes_nothing(name, tmp_path):
    load(OLD / f"{name}.drift").save(tmp_path / "once")
    load(tmp_path / "once").save(tmp_path / "twice")
    assert (tmp_path / "once").read_bytes() == (tmp_path / "twice").read_bytes()
