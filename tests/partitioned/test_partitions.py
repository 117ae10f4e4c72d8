"""Checks, refusals and lazy answers."""

import gc
import pickle
import subprocess
import sys
import weakref

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drift_formula import DataError, DataWarning, FormulaError, drift, limits, load
from drift_formula.partitioned import tallies
from drift_formula.partitioned.chunks import Packed, partitions
from drift_formula.partitioned.passes import Passes
from drift_formula.partitioned.pieces import Assembler

pytestmark = pytest.mark.usefixtures("small_sample")


@pytest.mark.parametrize("term", ["s(x)", "s(x, shape='convex')", "bs(x, df=4)", "nb(x)"])
def test_a_model_works_from_buffers_that_are_not_aligned(term):
    """Between workers, Dask sends arrays beside the pickle, and packs them end to end."""
    rows = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 2)), columns=["x", "y"])
    results, buffers = drift(f"y ~ {term}", rows).fit(), []
    text = pickle.dumps(results, 5, buffer_callback=buffers.append)
    moved = pickle.loads(text, buffers=[memoryview(bytearray(1) + b.raw())[1:] for b in buffers])
    assert moved.predict(rows).equals(results.predict(rows))


def unread(data):
    def fail(_):
        raise AssertionError("A partition was read.")

    return dd.from_map(fail, [0], meta=data[:0])


@pytest.mark.parametrize(
    ("formula", "options", "named"),
    [
        *[(f"Surv(time, event) | x ~ {m}", {}, m) for m in ("coxph", "finegray")],
        ("high | x + strata(firm) ~ clogit", {}, "clogit"),
        ("y | x ~ loair", {}, "loair"),
        ("Causes(time, grade) | x ~ cox", {}, "Causes"),
        *[
            (f"grade | x + v + {term} ~ polr", {}, term)
            for term in (
                "deep(x, z)",
                "re(firm)",
                "varying(x)",
                "joint(x)",
                "interactions(2)",
                "deep(.)",
            )
        ],
        ("y | lags(y, 2) ~ normal", {}, "lags"),
        ("y ~ x", {"time": "v"}, "time="),
        ("y ~ x", {"weights": "w", "weight_type": "sampling"}, "sampling"),
        ("y ~ x + nope", {}, "no column 'nope'"),
        ("y ~ x", {"weights": "nope"}, "no column 'nope'"),
    ],
)
def test_refusals_come_before_any_row_is_read(data, formula, options, named):
    with pytest.raises(ValueError) as caught:
        drift(formula, unread(data), **options)
    assert named in str(caught.value)
    assert "no column" in named or "Dask frame" in str(caught.value)


def test_options_are_refused_by_name(data, monkeypatch):
    model = drift(
        "y | x ~ normal", dd.from_pandas(data.assign(firm=data.firm.mask(data.index == 9)), 2)
    )
    for options, named in [
        ({"method": "adam"}, "adam"),
        ({"cov_type": "HAC"}, "HAC"),
        ({"cov_type": "cluster", "groups": ["firm", "g"]}, "several columns"),
        ({"cov_type": "cluster", "groups": "frim"}, "no column 'frim'"),
        (
            {"cov_type": "cluster", "groups": "firm"},
            r"missing in row 10 of partition 0 \(index 9\)",
        ),
    ]:
        with pytest.raises(ValueError, match=named):
            model.fit(**options)
    monkeypatch.setattr(limits, "MAX_CLUSTER_SCORES", 9)
    with pytest.raises(DataError, match="'g' has over 3 clusters"):
        model.fit(cov_type="cluster", groups="g")


@pytest.mark.parametrize(
    ("formula", "column", "value", "problem"),
    [
        ("y ~ x", "x", np.inf, "x is infinite"),
        ("y ~ log(z)", "z", -1.0, r"log\(z\) is undefined"),
        ("Surv(time, event) ~ x", "time", -1.0, "is negative"),
        ("k | x ~ poisson", "k", -2, "is not a count"),
        ("y ~ x", "w", -1, "'w' is negative"),
    ],
)
def test_a_bad_row_is_named(data, formula, column, value, problem):
    data = data.set_axis(data.index * 10)
    data.loc[230_000, column] = value
    place = r".* in row 7001 of partition 2 \(index 230000\)"
    with pytest.raises(DataError, match=problem + place):
        drift(formula, dd.from_pandas(data, 3), weights="w")


def test_a_bad_row_of_parquet_is_named_by_its_own_file(data, tmp_path):
    data = data[:1200].assign(z=data.z.mask(data.index == 905, -1))
    for j in range(12):
        data[100 * j : 100 * j + 100].to_parquet(tmp_path / f"{j:02}.parquet", index=False)
    parts = dd.read_parquet(tmp_path)
    with pytest.raises(DataError, match="in row 6 of partition 9 "):
        drift("y ~ log(z)", parts.assign(y=2 * parts.y))


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.rank(),
        lambda x: x / x.max(),
        lambda x: x > x.median(),
        lambda x: x.clip(upper=x.quantile(0.6)),
        lambda x: x / (x.max() - x.min()),
    ],
)
@pytest.mark.parametrize("formula", ["y ~ f(w)", "y ~ offset(f(w))"])
def test_a_function_of_other_rows_is_refused(data, formula, function):
    with pytest.raises(FormulaError, match="depends on which other rows"):
        drift(formula, dd.from_pandas(data[:900].sort_values("w"), 1), context={"f": function})


def test_functions_of_one_row_are_taken(data):
    context = {"band": lambda x: pd.cut(x, [-9, 0, 1, 9]), "powers": lambda v: np.c_[v, v**2]}
    ours, theirs = (
        drift("y | band(x) + powers(v) ~ normal", rows, context=context).fit()
        for rows in (dd.from_pandas(data, 2), data)
    )
    pd.testing.assert_series_equal(ours.params, theirs.params, rtol=1e-6)


def test_faults_of_the_whole_frame(data):
    parts = dd.from_pandas(data, 2)
    with pytest.raises(DataError, match="has no rows"):
        drift("y ~ x", parts[parts.x > 99])
    with pytest.raises(DataError, match=r"No rows are left.*24,000 rows with missing values"):
        drift("y ~ x", parts.assign(x=np.nan))
    with pytest.raises(DataError, match="coefficients"):
        drift("y ~ C(x)", parts)
    with pytest.warns(DataWarning, match=r"Most rows were dropped.*'x'"):
        drift("y ~ x", parts.assign(x=parts.x.mask(parts.v < 0.6)))
    late = parts.assign(z=parts.z.where(parts.index.to_series() > 6000, parts.v))
    with pytest.raises(ValueError, match="by= must be a factor"):
        drift("y ~ s(x, by=round(z))", late)
    with pytest.raises(ValueError, match="by= must be a factor"):
        drift("y ~ s(x, by=z)", parts)
    rows = [data]
    model = drift("y | x ~ normal", dd.from_map(lambda _: rows[0], [0], meta=data[:0]))
    rows[0] = data[1:]
    with pytest.raises(DataError, match="same rows each time"):
        model.fit()


def test_parquet_with_dates_categories_and_a_named_index(data, tmp_path):
    data = data.assign(
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(data.firm, "D"),
        grade=pd.Categorical.from_codes(data.grade, list("edcba"), ordered=True),
        w=data.w.astype("Int32").mask(data.v < 0.01),
    ).sort_values("g")
    data = data.assign(code=data.g.map({"a": 10, "b": 2, "c": 3, "d": 1})).set_index("z")
    for j, start in enumerate(range(0, len(data), 8000)):
        data.iloc[start : start + 8000].to_parquet(tmp_path / f"{j}.parquet")
    formula, parts = "grade ~ day + w + code + log(z)", dd.read_parquet(tmp_path)
    ours = drift(formula, parts.astype({"code": "category"})).fit()
    theirs = drift(formula, data.astype({"code": "category"})).fit()
    pd.testing.assert_series_equal(ours.params, theirs.params, rtol=1e-5)
    pd.testing.assert_series_equal(ours.thresholds, theirs.thresholds, rtol=1e-5)


@pytest.mark.parametrize(
    ("formula", "options"),
    [
        ("y | s(x) + g ~ drift", {}),
        ("y | x + g ~ normal", {"which": "quantile", "at": [0.1, 0.9], "uncertainty": True}),
        ("y | x + g ~ normal", {"which": "terms"}),
        ("grade | x + re(firm) ~ polr", {}),
        ("Surv(time, event) | x ~ coxph", {"which": "survival", "at": 1, "given": "v"}),
        ("Causes(time, w, censored=1) | x ~ weibull", {"which": "incidence", "at": 1, "cause": 2}),
    ],
)
def test_predictions_are_lazy(data, formula, options):
    results, new = drift(formula, data[:2000]).fit(), data[:90].set_axis(np.arange(90) * 3)
    new = new.assign(x=new.x.mask(new.v < 0.1), place=np.arange(90))
    assert results.predict(unread(data), **options).npartitions == 1
    parts = dd.from_pandas(new, 3)
    lazy = results.predict(parts[parts.place >= 40], **options)
    expected = results.predict(new[40:], **options)
    assert lazy.divisions == parts.divisions
    dd.utils.assert_eq(lazy, expected)


def test_the_results_without_their_rows(data, tmp_path):
    results = drift("y | s(x) + g ~ drift", dd.from_pandas(data, 3)).fit()
    assert results.loglikeobs().sum().compute() == pytest.approx(results.llf)
    assert results.residuals().std().compute() == pytest.approx(1, abs=0.02)
    assert results.predict(which="median").index.compute().equals(data.index)
    assert len(results.plot_effects().axes) >= 2
    assert list(results.importance().index) == ["s(x)", "g"]
    results.report(tmp_path / "report.html")
    results.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    assert loaded.summary().as_text() == results.summary().as_text()
    pd.testing.assert_series_equal(loaded.predict(data[:9]), results.predict(data[:9]))
    for name in ("plot_diagnostics", "compare", "validate", "average", "check_proportionality"):
        with pytest.raises(DataError, match=rf"{name}\(\) needs the training rows.*compute"):
            getattr(results, name)()
    with pytest.raises(DataError, match="Only drift, predict"):
        results.get_prediction(unread(data))
    with pytest.raises(DataError, match=r"save\(\) needs"):
        results.save(tmp_path / "rows", data=True)
    with pytest.raises(DataError, match=r"In partition 1, .*: g has the level 'new'.*index 8"):
        results.predict(dd.from_pandas(data[:10].assign(g=[*"aaaaaaaa", "new", "a"]), 2)).compute()


def test_partitions_are_not_randomised_alike(data):
    twice = dd.from_pandas(pd.concat([data[:50]] * 2, ignore_index=True), 2)
    found = drift("high ~ x", data[:500]).fit().residuals(newdata=twice).compute().to_numpy()
    assert (found[:50] != found[50:]).all()


def test_lags_cannot_be_predicted_by_partition(data):
    with pytest.raises(DataError, match=r"lags\(y, 2\) reads the rows of other partitions"):
        drift("y | lags(y, 2) ~ normal", data[:99]).fit().predict(unread(data))


NUMBERS = st.lists(st.floats(-1e9, 1e9) | st.integers(-300, 300).map(float), max_size=40)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(NUMBERS, NUMBERS)
def test_tallies_add_up_and_packing_loses_nothing(a, b):
    def tally(values):
        return tallies.Tally.of(np.array(values), np.ones(len(values)))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tallies, "CELLS", 8)
        whole, added = tally(a + b), tally(b) + tally(a)
    assert len(whole.keys) <= 8
    assert whole.counts.tolist() == added.counts.tolist()
    assert (np.diff(whole.values) > 0).all()
    assert Packed.of({"a": (np.array(a),)}).apply(lambda found: found["a"][0].tolist()) == a


def test_results_are_merged_in_the_order_of_the_partitions(data):
    """With so many partitions the reduction has three levels, and threads finish in any order."""
    parts = partitions(dd.from_pandas(data[:210], 70), ["x"], most=2)
    ticks = []
    with dask.config.set(scheduler="threads"):
        session = Passes(lambda: ticks.append(1), client=None)
        found = session.total(parts, lambda chunk: chunk.frame["x"].tolist())
    assert found == data.x[:210].tolist()
    assert len(ticks) == 70


def test_importing_the_package_leaves_dask_out():
    code = "import sys, drift_formula; sys.exit('dask' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_the_objective_of_a_partition_is_freed_without_a_garbage_collection(data, monkeypatch):
    made, original = [], Assembler.row_sum

    def watched(*arguments):
        made.append(weakref.ref(rows := original(*arguments)))
        return rows

    monkeypatch.setattr(Assembler, "row_sum", watched)
    gc.disable()
    try:
        drift("Surv(time, event) | s(x) ~ cox", dd.from_pandas(data, 2)).fit()
        assert made and all(each() is None for each in made)
    finally:
        gc.enable()
