"""Dot terms and missing values on partitions that differ, against the fit in memory."""

from contextlib import nullcontext

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest

from drift_formula import DataError, FormulaError, drift
from drift_formula.partitioned import profiles, subsample

from .comparison import assert_close, both, fitted

pytestmark = pytest.mark.usefixtures("small_sample")


def assert_same_model(ours, theirs, errors=0.1):
    a, b = ours._encoder, theirs._encoder
    assert a.formula == b.formula
    assert (a.notes, a.dotted, a.incomplete) == (b.notes, b.dotted, b.incomplete)
    assert a.factors.keys() == b.factors.keys()
    for x, coding in b.factors.items():
        assert a.factors[x].levels == coding.levels
        assert a.factors[x].shares == pytest.approx(coding.shares)
    widths = ([(p.label, type(p.term)) for p in r.fitted_model.layout] for r in (ours, theirs))
    assert next(widths) == next(widths)
    assert_close(ours, theirs, errors)
    assert ours.llf == pytest.approx(theirs.llf, rel=2e-4)


def assert_same_predictions(ours, theirs, rows):
    a, b = (results.get_prediction(rows, "location").summary_frame() for results in (ours, theirs))
    widths = (b.upper - b.lower).to_numpy()
    assert (np.abs(a.iloc[:, 0] - b.iloc[:, 0]) < widths / 4).all()
    np.testing.assert_allclose(a.upper - a.lower, widths, rtol=0.2)


@pytest.fixture(scope="module")
def table(data):
    """A column of each kind that a dot tells apart. `both` sorts the rows by the first one."""
    rng, n = np.random.default_rng(3), len(data)
    rows = data[["x", "y", "v", "g"]].assign(
        constant=1.5,
        empty=np.nan,
        serial=rng.permutation(n),
        name=[f"n{j}" for j in range(n)],
        shop_id=data.firm % 15,
        inches=data.v * 2.54 - 3,
        label=data.g.str.upper(),
        late=data.x > 2,
        rare=np.where(data.x < -3.2, "few", "many"),
        steps=data.w,
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.integers(0, 900, n), "D"),
    )
    # These differ from a column before them in one row, and in the labels of one partition.
    rows["nearly"] = rows.late.mask(rows.index == 500, True)
    third = rows.x.rank() > 2 * n / 3
    rows["swapped"] = rows.steps.where(~third, 4 - rows.steps)
    return rows


@pytest.mark.parametrize("counted", [2**15, 1000])
def test_a_dot_chooses_the_terms_of_a_fit_in_memory(table, counted, monkeypatch):
    monkeypatch.setattr(profiles, "_COUNTED", counted)
    ours, theirs = both("y | nb(.) ~ normal", table)
    assert_same_model(ours, theirs)
    assert {"nearly", "swapped"} < {*ours._encoder.dotted}
    assert not {"serial", "name", "inches", "label", "constant"} & {*ours._encoder.dotted}
    with pytest.warns(UserWarning, match="did not see"):
        assert_same_predictions(ours, theirs, table[:50].assign(rare="new"))


@pytest.mark.parametrize(
    ("formula", "given"),
    [
        ("y | . - serial ~ normal", {}),
        ("y | s(.) - serial + I(v**2) | s(.) - x - v - serial ~ normal", {"weights": "steps"}),
        ("y ~ s(.) - x", {"weights": "steps", "weight_type": "precision", "family": "normal"}),
    ],
)
def test_dots_beside_other_terms_and_weights(table, formula, given):
    rows = table[["x", "y", "v", "g", "serial", "steps", "rare"]]
    rows = rows.assign(steps=rows.steps * (rows.g != "d"))
    assert_same_model(*both(formula, rows, **given))


def test_a_dot_on_few_rows(table):
    assert_same_model(*both("y | nb(.) ~ normal", table[:150]), errors=1e-4)


def test_what_a_dot_cannot_take_is_named(table):
    rows = table[["y", "x"]].assign(shop=table.serial.map(lambda j: f"s{j % 600}"))
    with pytest.raises(FormulaError, match=r"re\(shop\).*Dask frame.*write - shop"):
        drift("y ~ nb(.)", dd.from_pandas(rows, 3))
    rows = table[["y", "x"]].assign(size=table.v.astype(str).mask(table.index == 15_000, "big"))
    with pytest.raises(DataError, match=r"'big' in row 7001 of partition 1.*write - size"):
        drift("y ~ nb(.)", dd.from_pandas(rows, 3))


@pytest.fixture(scope="module")
def gaps(data):
    """Sorted by x, z is missing in all of one partition, and v and g in parts of others."""
    rows, rank = data[["x", "y", "z", "v", "g", "w", "time", "event"]].copy(), data.x.rank()
    rows.loc[rank <= 8500, "z"] = np.nan
    rows.loc[(rank > 23_000) | (data.firm < 3), "v"] = np.nan
    rows.loc[rank.between(9000, 9100), "g"] = None
    rows["once"] = data.cost.mask(data.index == 77)
    rows["flag"] = (data.k > 1).astype(object).mask(data.firm == 9, None)
    return rows.assign(y=rows.y.mask(data.firm == 5))


@pytest.mark.parametrize(
    "formula",
    [
        "y | x + z * v + g + once + flag | v ~ normal",
        "y | poly(log(z), 2) + I(center(v) * z) + v:g + C(round(2 * v)) ~ normal",
    ],
)
def test_linear_terms_keep_missing_values(gaps, formula):
    ours, theirs = both(formula, gaps, missing="keep", weights="w")
    assert_same_model(ours, theirs, 5e-3)
    assert ours.llf == pytest.approx(theirs.llf, abs=0.01)
    new = gaps[:500].assign(x=np.nan) if "x +" in formula else gaps[:500]
    with pytest.warns(UserWarning) if new.x.isna().all() else nullcontext():
        np.testing.assert_allclose(ours.predict(new), theirs.predict(new), atol=1e-4)


@pytest.mark.parametrize(
    "formula",
    [
        "y | x + nb(z) + s(once) + g | s(v) ~ normal",
        "y | s(x) + te(log(z), v, k=4) + w ~ normal",
        "y | s(x) + nb2(z, v) + w ~ normal",
        "Surv(time, event) | x + s(v, by=g, k=5) + strata(flag) ~ cox",
        "y | nb(.) - time - event ~ normal",
    ],
)
def test_smooth_terms_keep_missing_values(gaps, formula):
    ours, theirs = both(formula, gaps, missing="keep")
    assert_same_model(ours, theirs, 0.15)
    assert_same_predictions(ours, theirs, gaps[:300])


def test_only_the_knots_depend_on_the_subsample(gaps, monkeypatch):
    """That z is missing is nearly a function of x, so the estimates are sensitive to its knots."""
    monkeypatch.setattr(subsample, "SUBSAMPLE_ROWS", len(gaps))
    formula = "y | s(x) + nb(z) + s(once) + g | s(v) ~ normal"
    assert_same_model(*both(formula, gaps, missing="keep"), errors=0.01)


def test_precise_data_keep_missing_values(gaps):
    noise = np.random.default_rng(0).normal(0, 1e-3, len(gaps))
    rows = gaps.assign(y=(gaps.v**3).fillna(2) + gaps.x + noise)
    assert_close(*both("y | s(v) + x ~ normal", rows, missing="keep"), 0.25)


def test_few_rows_keep_missing_values(gaps):
    assert_same_model(*both("y | s(z) + v + g ~ normal", gaps[:900], missing="keep"), errors=1e-4)


def test_missing_values_that_cannot_be_kept_are_named(gaps):
    parts = dd.from_pandas(gaps.assign(none=np.nan), 3)
    with pytest.raises(DataError, match=r"'once' is missing in row 78 of partition 0"):
        fitted("y | x + offset(once) ~ normal", parts, missing="keep")
    with pytest.raises(DataError, match="Every value of 'none' is missing"):
        fitted("y | x + none ~ normal", parts, missing="keep")
