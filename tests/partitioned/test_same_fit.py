"""A fit to partitions against the fit of the same rows in memory."""

import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from drift_formula import drift, load
from drift_formula.families.transformation import flow_design

from .comparison import assert_close, both, fitted

pytestmark = pytest.mark.usefixtures("small_sample")


@pytest.mark.parametrize(
    ("formula", "options", "given"),
    [
        ("y | nb(x) + s(z) + g + v | v ~ drift", {}, {}),
        ("Surv(entry, time, event) | s(x) + v + strata(firm % 4) ~ cox", {}, {}),
        ("grade | s(x) + g + v ~ polr", {"cov_type": "HC0"}, {"weights": "w"}),
        ("high | te(x, v, k=4) + g ~ logit", {}, {}),
        ("k | s(x) + g + offset(log(w)) ~ poisson", {"cov_type": "cluster", "groups": "firm"}, {}),
        ("k | s(x, by=g, k=6) + v | v ~ negbin", {}, {}),
        ("k | s(x) + v + strata(w) ~ count", {}, {}),
        ("rounded | s(x) + v | s(v) ~ colr", {}, {}),
        ("Binomial(wins, w) | s(x, shape='increasing') + v ~ logit", {}, {}),
        ("cost | s(x) + g + v | s(v) ~ gamma", {}, {}),
        ("I(cost * (visits > 0)) | s(x) + v | v | zero = s(x) + g ~ drift(zero='hurdle')", {}, {}),
        ("visits | s(x) + g + v | s(v) | zero = s(log(z)) ~ negbin(zero='inflated')", {}, {}),
    ],
)
def test_penalised_fits_agree(data, formula, options, given):
    ours, theirs = both(formula, data, options, **given)
    assert_close(ours, theirs, 0.1)
    assert ours.llf == pytest.approx(theirs.llf, rel=2e-4)  # on bases with other knots
    assert ours.edf == pytest.approx(theirs.edf, abs=1)
    assert ours.fitted_model.counts == theirs.fitted_model.counts
    columns = ["edf", "statistic"]
    np.testing.assert_allclose(ours.term_tests()[columns], theirs.term_tests()[columns], 0.1, 0.5)
    term = theirs.term_tests().filter(like="(x", axis=0).index[0]
    a, b = (results.partial_effect(term, data[:300]) for results in (ours, theirs))
    assert ((a.effect - b.effect) / b.se).abs().mean() < 0.25


def test_unordered_classes_agree(data, tmp_path):
    ours, theirs = both(
        "g | s(x) + v ~ multinomial", data.assign(g="class " + data.grade.astype(str))
    )
    assert_close(ours, theirs, 0.1)
    np.testing.assert_allclose(ours.predict(data[:300]), theirs.predict(data[:300]), atol=0.005)
    ours.save(tmp_path / "model.drift")
    saved = load(tmp_path / "model.drift")
    np.testing.assert_allclose(saved.predict(data[:300]), ours.predict(data[:300]), atol=1e-5)


def test_tied_times_are_read_as_intervals(data):
    """Some rows are intervals, and a part of the rows may have none of them."""
    ours, theirs = both("Surv(time, event) | x ~ cox", data.assign(time=np.ceil(data.time)))
    assert_close(ours, theirs, 0.1)


def test_regions_beside_a_surface_have_the_effects_of_a_fit_in_memory(data):
    """The two are nearly collinear, so the effects depend on where the surface has its units."""
    rows = data.assign(region=(data.x > 0) + 2 * (data.v * 4 // 1))
    rows["y"] = np.random.default_rng(0).normal(2 * np.sin(2 * rows.x + 7 * rows.v))
    assert_close(*both("y | nb2(x, v) + C(region) ~ normal", rows), 0.05)


@pytest.mark.parametrize(
    "formula",
    [
        "y | poly(x, 3) + scale(z) + center(v):g + poly(standardize(w), 2) ~ normal",
        "Surv(entry, time, event) | bs(x, df=5) + g * v | g + z ~ weibull",
        "Interval(low, low + 1) | x + offset(v) + C(w, contr.sum) ~ normal",
        "grade | x + g + I(2 * x) + offset(z / 10) | v ~ polr",
    ],
)
def test_parametric_fits_are_the_same(data, formula):
    ours, theirs = both(formula, data)
    assert_close(ours, theirs, 5e-3)
    assert ours.llf == pytest.approx(theirs.llf, abs=0.01)
    if "scale(" not in formula:  # whose mean is printed with its rounding error
        assert ours._encoder.references == theirs._encoder.references
    assert ours.fitted_model.fingerprints() == pytest.approx(theirs.fitted_model.fingerprints())
    assert ours.fitted_model.ranges == theirs.fitted_model.ranges


def test_the_summary_and_the_rugs_are_those_of_all_rows(data):
    data = data.assign(x=data.x.mask(data.v < 0.1), w=data.w.mask(data.v > 0.95, 0))
    ours, theirs = both("y | x * g + log(z) | v ~ normal", data, weights="w")
    a, b = (re.sub(r"\d Newton", "", each.summary().as_text()) for each in (ours, theirs))
    assert a == b
    for label, view in theirs.fitted_model.views().items():
        own = ours.fitted_model.views()[label]
        assert np.array_equal(own.mask, view.mask)
        for a, b in zip(own.columns, view.columns, strict=True):
            assert np.array_equal(a.values, b.values)
            np.testing.assert_allclose(a.shares, b.shares, rtol=1e-6)


def test_order_and_partitions_change_nothing(data):
    def fit(parts):
        return fitted("Surv(time, event) | nb(x) + g | v ~ drift", parts)[0]

    first = fit(dd.from_pandas(data, 1))
    by_level = data.sort_values(["g", "time"]).reset_index(drop=True)
    cuts = [0, 0, 1, 9000, 9000, 23_990, len(data)]
    second = fit(dd.from_map(lambda j: by_level[cuts[j] : cuts[j + 1]], range(6), meta=data[:0]))
    np.testing.assert_allclose(first.params, second.params, rtol=1e-7)
    np.testing.assert_allclose(first.predict(data[:50]), second.predict(data[:50]), rtol=1e-7)
    assert first.llf == pytest.approx(second.llf, rel=1e-10)


def test_columns_that_differ_in_a_few_rows_are_not_taken_for_collinear(data):
    near = data.x.copy()
    near[data.index[data.x.abs() < 0.5][[5, 4000]]] += 0.01
    ours, theirs = both("y | x + near + I(2 * near) ~ normal", data.assign(near=near))
    assert ours.params.isna().tolist() == [False, False, False, True, False]
    assert_close(ours, theirs, 1e-3)


def test_a_level_of_one_row_and_an_outlier_are_seen(data):
    data = data.copy()
    data.loc[777, "g"], data.loc[12_345, "x"] = "rare", 40.0
    ours, theirs = both("y | g + s(x) + I(g == 'rare'):v ~ normal", data)
    assert_close(ours, theirs, 0.1)
    assert ours.partial_effect("s(x)").x.max() == 40


def test_separation_is_judged_on_all_rows(data):
    data = data.assign(high=data.high & (data.g != "c"))
    assert "separated by g" in str(both("high | g + x ~ logit", data)[0].summary())
    data.loc[data.index[data.g == "c"][-1], "high"] = True
    results = both("high | g + x ~ logit", data)[0]
    assert results.converged and "Firth" not in str(results.summary())


def test_much_repeated_rows_have_their_weight_in_the_sample(data):
    few, data = data[["g", "w", "high"]], data[["x", "k"]]
    data = data.assign(x=data.x.where(data.index % 10 > 6, 0.5))
    ours, theirs = both("k | s(x) ~ negbin", data)
    assert_close(ours, theirs, 0.25)
    rulers = [
        r.fitted_model.predictors["location"].terms[1].margins[0].quantile_scale
        for r in (ours, theirs)
    ]
    assert rulers[0].centre == pytest.approx(0.5, abs=0.05)
    assert rulers[0].spread == pytest.approx(rulers[1].spread, rel=0.1)
    assert_close(*both("high | g + C(w) ~ logit", few), 1e-4)


def test_the_sample_follows_uneven_weights(data):
    data = data.assign(w=np.ceil(np.random.default_rng(8).pareto(0.9, len(data))))
    rows = drift("high ~ s(x)", dd.from_pandas(data, 3), weights="w")._partitions.sample.rows
    cuts, shares = np.linspace(-2, 2, 41)[:, None], data.w.to_numpy() / data.w.sum()
    below = (rows.numbers("x") < cuts) @ rows.weights / data.w.sum()
    np.testing.assert_allclose(below, (data.x.to_numpy() < cuts) @ shares, atol=0.005)


def test_short_times_at_risk_are_not_rounded_to_bins(data, monkeypatch):
    rng = np.random.default_rng(0)
    at_risk = 0.002 * data.time * rng.random(len(data))
    event = rng.random(len(data)) < 60 * at_risk * np.exp(data.x / 2)
    data = data.assign(entry=data.time - at_risk, event=event)
    formula = "Surv(entry, time, event) | x + v ~ cox(order=4)"
    ours, theirs = (fitted(formula, rows)[0] for rows in (dd.from_pandas(data, 3), data))
    monkeypatch.setattr(flow_design, "EXACT_ROWS", len(data))
    exact = fitted(formula, data)[0]
    assert_close(ours, exact, 0.02)
    assert_close(theirs, exact, 1e-4)


def test_precise_data_are_not_rounded_to_bins(data):
    noise = np.random.default_rng(0).normal(0, 1e-3, len(data))
    data = data.assign(y=data.x**3 + data.v + noise)
    ours, theirs = both("y | s(x) + v ~ normal", data)
    assert_close(ours, theirs, 0.25)
    assert np.exp(ours.params["scale:Intercept"]) < 2e-3


def test_few_rows_give_the_fit_in_memory(data):
    options = {"cov_type": "cluster", "groups": ["firm"]}
    ours, theirs = both("y | nb(x) + g + scale(z) ~ drift", data[:1500], options)
    assert_close(ours, theirs, 1e-5)
    pd.testing.assert_frame_equal(ours.term_tests(), theirs.term_tests(), rtol=1e-5)
