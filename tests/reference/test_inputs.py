"""Inputs that have broken other packages, from the formula to R's values. The rows are made up."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import ConvergenceWarning, DataError, drift

WEIBULL = "Surv(t, e) | x ~ weibull"
COX = "Surv(t, e) | x ~ cox"
# R's values are given to seven digits.
DIGITS = {"rtol": 0, "atol": 1e-6}


@pytest.fixture
def tiny():
    return pd.read_csv(Path(__file__).with_name("tiny.csv"))


def words(results):
    return " ".join(str(results.summary()).split())


HARMLESS = {
    "clean": lambda d: d,
    "events as 1 and 2": lambda d: d.assign(e=d.e + 1),
    "events as bools": lambda d: d.assign(e=d.e == 1),
    "reordered": lambda d: d.sample(frac=1, random_state=0),
    "unused column": lambda d: d.assign(unused=np.nan),
    "shifted": lambda d: d.assign(x=d.x + 1e6),
    "duplicate labels": lambda d: d.set_axis([0] * 12),
    "narrow types": lambda d: d.astype({"x": "int8", "t": "float32"}),
    "nullable": lambda d: d.convert_dtypes(),
    "arrow": lambda d: d.convert_dtypes(dtype_backend="pyarrow"),
    "durations": lambda d: d.assign(t=pd.to_timedelta(d.t, unit="D")),
    "dates": lambda d: d.assign(x=pd.Timestamp("2020-01-01", tz="UTC") + pd.to_timedelta(d.x, "D")),
    "an empty row": lambda d: d.reindex(range(13)),
    "censored at zero": lambda d: pd.concat([d, d[:1].assign(t=0, e=0)]),
}


@pytest.mark.parametrize("change", HARMLESS.values(), ids=HARMLESS)
def test_harmless_variants_give_the_clean_fit(tiny, change):
    weibull = drift(WEIBULL, change(tiny)).fit()
    log_hazard_ratio = -weibull.params["x"] / np.exp(weibull.params["scale:Intercept"])
    assert_allclose([weibull.llf, log_hazard_ratio], [-31.693427, 0.0957655], **DIGITS)
    clean, changed = drift(COX, tiny).fit(), drift(COX, change(tiny)).fit()
    assert_allclose([changed.llf, changed.params["x"]], [clean.llf, clean.params["x"]], rtol=1e-5)


@pytest.mark.parametrize("level", ["z", 7])
def test_an_unseen_level_is_named_with_its_column(tiny, level):
    results = drift("y | x + g ~ normal", tiny).fit()
    with pytest.raises(DataError, match=rf"(?s)(?=.*\bg\b)(?=.*{level})"):
        results.predict(pd.DataFrame({"x": [1], "g": [level]}))


@pytest.mark.parametrize("index", [range(12), list("aabbccddeeff")])
def test_a_missing_value_drops_its_row_and_keeps_the_index(tiny, index):
    data = tiny.assign(x=tiny.x.mask(tiny.index == 2)).set_axis(index)
    results = drift("y | x ~ normal", data, weights="w").fit()
    assert_allclose(results.params[["Intercept", "x"]], [0.6683206, 1.1896947], **DIGITS)
    assert "1 row" in words(results)
    assert "dropped" in words(results)
    for values in (results.residuals("response"), results.predict(data)):
        assert values.index.equals(data.index)
        assert np.flatnonzero(values.isna()).tolist() == [2]


@pytest.mark.parametrize(
    "coding", [pd.Categorical.from_codes([0, 1, 2], ["low", "mid", "high"], True), [-2, -1, 10]]
)
def test_ordinal_levels_keep_their_order(tiny, coding):
    positions = tiny.o.map({"low": 0, "mid": 1, "high": 2})
    ordered = pd.Series(coding).iloc[positions].reset_index(drop=True)
    results = drift("o | x ~ polr", tiny.assign(o=ordered)).fit()
    estimates = [results.params["x"], *results.thresholds]
    assert_allclose(estimates, [0.9007098, 1.1836297, 3.0496689], **DIGITS)


def test_plain_strings_are_not_ordered_by_the_alphabet(tiny):
    with pytest.raises(DataError, match="ordered=True"):
        drift("o | x ~ polr", tiny).fit()


@pytest.mark.parametrize("events", [[0, 1, 2] * 4, ["dead", "alive"] * 6])
def test_unclear_event_codes_are_refused_with_the_remedy(tiny, events):
    with pytest.raises(DataError, match=r"Surv\(t, e == "):
        drift(WEIBULL, tiny.assign(e=events)).fit()


def test_an_event_at_time_zero_is_explained_by_cox_and_refused_by_weibull(tiny):
    data = tiny.assign(t=[0, *tiny.t[1:]]).set_axis([f"case{i}" for i in range(12)])
    results = drift(COX, data).fit()
    assert results.converged
    assert results.nobs == 12
    assert "time 0" in words(results)
    with pytest.raises(DataError, match="case0"):
        drift(WEIBULL, data).fit()


def test_separation_names_the_term_and_withholds_its_p_value(tiny):
    ordered = pd.Categorical(tiny.o, ["low", "mid", "high"], ordered=True)
    data = tiny.assign(o=ordered, top=(tiny.o == "high").astype(int))
    with pytest.warns(ConvergenceWarning, match="top"):
        results = drift("o | top ~ polr", data).fit(firth=False)
    assert np.isnan(results.pvalues["top"])
    assert drift("o | top ~ polr", data).fit().conf_int().loc["top", 0] > 0


def test_a_collinear_column_is_named_and_changes_nothing(tiny):
    alone = drift(WEIBULL, tiny).fit()
    both = drift("Surv(t, e) | x + x2 ~ weibull", tiny.assign(x2=2 * tiny.x)).fit()
    assert_allclose([both.params["x"], both.bse["x"]], [alone.params["x"], alone.bse["x"]], 1e-6)
    assert np.isnan(both.params["x2"])
    assert "x2" in both.summary().extra_txt


@pytest.mark.parametrize("dtype", ["object", "string", "string[pyarrow]", "category"])
def test_text_of_any_type_is_a_factor(tiny, dtype):
    data = tiny.assign(g=tiny.g.astype(dtype).mask(tiny.index == 1))
    params = drift("y | x + g ~ normal", data).fit().params[["Intercept", "x", "g[T.b]", "g[T.c]"]]
    assert_allclose(params, [1.1304569, 1.1137056, -0.5670051, -0.5010152], **DIGITS)


@pytest.mark.parametrize("term", ["nb(x)", "s(x)"])
def test_a_smooth_continues_linearly_with_growing_bands(tiny, term):
    results = drift(f"y | {term} ~ normal", tiny).fit()
    beyond = pd.DataFrame({"x": [5, 6, 7]})
    frame = results.get_prediction(beyond, "mean").summary_frame()
    steps = np.diff(results.predict(beyond))
    assert steps[0] > 0.5
    assert steps[1] == pytest.approx(steps[0], rel=1e-6)
    assert (np.diff(frame["upper"] - frame["lower"]) > 0).all()


def test_delayed_entry_conditions_on_survival_to_entry(tiny):
    results = drift("Surv(entry, t, e) | x ~ weibull", tiny).fit()
    survival = results.predict(pd.DataFrame({"x": [2]}), "survival", at=[10]).iloc[0, 0]
    assert_allclose([results.llf, survival], [-26.26107, 0.25970], rtol=0, atol=1e-5)


def test_entry_at_or_after_exit_names_the_rows(tiny):
    data = tiny.set_axis([f"case{i}" for i in range(12)])
    data.loc[["case3", "case5"], "entry"] = [6, 30]
    with pytest.raises(DataError, match=r"case3.*case5"):
        drift("Surv(entry, t, e) | x ~ weibull", data).fit()
