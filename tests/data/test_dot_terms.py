"""nb(.), s(.) and deep(.) on what real tables hold."""

import numpy as np
import pandas as pd
import pytest

from drift_formula import DataError, DataWarning, FormulaError, cross_validate, drift, load
from drift_formula.data import prepare
from drift_formula.sklearn import DriftRegressor


@pytest.fixture(scope="module")
def table():
    rng, n = np.random.default_rng(0), 400
    town = rng.zipf(1.5, n) % 60
    data = pd.DataFrame(
        {
            "x": rng.normal(size=n),
            "dose mg": rng.integers(1, 5, n),
            "flag": rng.random(n) < 0.4,
            "g": rng.choice(list("abc"), n, p=[0.6, 0.2, 0.2]),
            "town": [f"t{each}" for each in town],
        }
    )
    effects = np.sin(2 * data["x"]) + (data["g"] == "b") + rng.normal(size=60)[town]
    return data.assign(y=effects + 0.5 * rng.normal(size=n))


@pytest.fixture(scope="module")
def fitted(table):
    return drift("y | nb(.) | nb(.) ~ normal", table).fit()


def terms(formula, data, part="location"):
    return {t.label: t for t in prepare(formula, data).encoder.parts[part].terms}


def test_each_column_gets_the_term_that_suits_it(table):
    kinds = {label: term.kind for label, term in terms("y ~ s(., k=5)", table).items()}
    assert kinds == {
        "s(x, k=5)": "s",
        "s(`dose mg`, k=5)": "s",
        "flag": "linear",
        "g": "linear",
        "town": "shrunk",
    }
    scale = terms("y ~ 1 | nb(.)", table, "scale")
    assert (scale["g"].kind, scale["nb(flag)"].kind) == ("shrunk", "nb")


def test_the_dot_is_the_model_written_out(table):
    data = table.drop(columns="town")
    short = drift("y | s(.) ~ normal", data).fit()
    long = drift("y | s(x) + s(`dose mg`) + flag + g ~ normal", data).fit()
    np.testing.assert_allclose(short.predict(), long.predict())
    pd.testing.assert_frame_equal(short.term_tests(), long.term_tests())


@pytest.mark.parametrize(
    ("part", "inputs"),
    [
        ("nb(.) + deep(.)", "x `dose mg` flag g town"),
        ("nb(x) + deep(.)", "`dose mg` flag g town"),
        ("nb(x) + deep(., x)", "x `dose mg` flag g town"),
        ("nb(.) + deep(.) - `dose mg` - nb(x)", "flag g town"),
        ("(1 | town) + strata(g) + deep(.)", "x `dose mg` flag"),
    ],
)
def test_a_dot_leaves_out_what_its_part_names(table, part, inputs):
    (network,) = (t for t in terms(f"y ~ {part}", table).values() if t.kind == "deep")
    assert " ".join(network.arguments) == inputs
    assert network.label.startswith("deep(.")


def test_an_option_is_no_column_and_strata_stay_out_of_the_scale(table):
    assert "s(k, k=4)" in terms("y ~ s(., k=4)", table.rename(columns={"x": "k"}))
    assert "g" not in terms("y ~ strata(g) | nb(.)", table, "scale")


def test_columns_that_say_nothing_new_are_left_out_with_a_note(table):
    data = table.assign(
        one=1, none=np.nan, f=32 - 1.8 * table["x"], G=table["g"].str.upper(), leak=table["y"]
    )
    data["code"] = table["g"].map({"a": 3, "b": 1, "c": 7})
    sample = prepare("y ~ nb(.)", data)
    assert sample.encoder.formula.location == prepare("y ~ nb(.)", table).encoder.formula.location
    assert (
        "Left out of the dot terms: one (constant), none (always missing), f (the same as x), "
        "G (the same as g), leak (the same as y), code (the same as g)."
    ) in sample.encoder.notes


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("name", [f"p{j}" for j in range(400)]),
        ("row", np.random.default_rng(0).permutation(2000)[:400]),
        ("customer_id", np.random.default_rng(0).integers(10**12, size=400)),
    ],
)
def test_an_identifier_is_left_out_with_a_warning(table, name, values):
    data = table.assign(**{name: values})
    with pytest.warns(DataWarning, match=f"leave out {name}.*identifier"):
        assert name not in prepare("y ~ nb(.)", data).encoder.inputs
    assert name not in prepare(f"y ~ nb(.) - {name}", data).encoder.inputs


def test_times_and_measurements_are_no_identifiers(table):
    rng = np.random.default_rng(1)
    data = table.assign(
        year=np.arange(1600, 2000),
        day=pd.Timestamp("2020-01-01") + pd.to_timedelta(rng.permutation(400), "D"),
        income=rng.integers(10**8, size=400),
        school_id=rng.integers(30, size=400),
    )
    assert {"nb(year)", "nb(day)", "nb(income)", "C(school_id)"} <= set(terms("y ~ nb(.)", data))


def test_a_huge_factor_is_a_random_effect():
    rng = np.random.default_rng(0)
    data = {"y": rng.normal(size=3000), "g": [f"g{j}" for j in rng.integers(700, size=3000)]}
    assert list(terms("y ~ nb(.)", data)) == ["re(g)"]


def test_shrunk_levels_agree_with_the_random_effect(table):
    shrunk = drift("y | nb(.) ~ normal", table[["y", "town"]]).fit()
    random = drift("y | re(town) ~ normal", table).fit()
    np.testing.assert_allclose(shrunk.predict(), random.predict(), atol=0.03)
    assert shrunk.term_tests().loc["town", "pvalue"] < 1e-6
    assert shrunk.partial_effect("town", table)["effect"].mean() == pytest.approx(0, abs=1e-9)
    with pytest.warns(DataWarning, match="average level"):
        new = shrunk.partial_effect("town", ["new"])["se"].item()
    assert new == pytest.approx(random.random_sd.item(), rel=0.1)


def test_a_new_level_is_an_average_one(table, fitted):
    row = table.iloc[[0]]
    each = [fitted.predict(row.assign(g=level), "location").item() for level in "abc"]
    with pytest.warns(DataWarning, match=r"average level: g \('new'\)"):
        new = fitted.predict(row.assign(g="new"), "location").item()
    assert new == pytest.approx(table["g"].value_counts(normalize=True).sort_index() @ each)
    towns = row.iloc[[0] * table["town"].nunique()].assign(town=table["town"].unique())
    with pytest.warns(DataWarning, match="average level: town"):
        new = fitted.predict(row.assign(town="new"), "location").item()
    assert new == pytest.approx(fitted.predict(towns, "location").mean(), abs=0.01)


def test_a_long_list_of_columns_is_given_once():
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(60, 6))).add_prefix("measure_")
    rows = rows.assign(y=rng.normal(size=60), g=list("ab") * 30)
    encoder = prepare("y | nb(.) + deep(.) | nb(.) ~ drift", rows).encoder
    notes = " ".join(encoder.notes)
    assert notes.count("measure_5") == 1
    assert "a network of the columns of the location part's nb(.)." in notes
    assert "curves of the columns of the location part's curves; shrunk levels of g." in notes
    assert encoder.references["scale"].endswith("nb(measure_5), g at their mean effects")


def test_the_summary_says_what_the_dots_stand_for(fitted):
    assert (
        "In the location part, nb(.) stands for curves of x, dose mg; ordinary terms of flag, g; "
        "shrunk levels of town."
    ) in fitted.summary().extra_txt


def test_a_saved_model_needs_no_table(table, fitted, tmp_path):
    fitted.save(tmp_path / "model")
    loaded, new = load(tmp_path / "model"), table[:5].assign(g="z", town="z")
    with pytest.warns(DataWarning, match="average level"):
        pd.testing.assert_series_equal(loaded.predict(new), fitted.predict(new))
    assert str(loaded.summary()) == str(fitted.summary())


@pytest.mark.filterwarnings("ignore:.*average level")
def test_folds_and_scikit_learn_score_every_row(table):
    scores = cross_validate("y | nb(.) ~ normal", table, cv=3)
    assert scores["rows"].sum() == len(table)
    X, y = table.drop(columns="y"), table["y"]
    regressor = DriftRegressor("y | nb(.) + interactions(10) + deep(.) | nb(.) ~ drift")
    assert regressor.fit(X[:300], y[:300]).score(X[300:], y[300:]) > 0.6


def test_refusals_name_their_cause(table):
    for part in ("te(., x)", "log(.)", "re(.)"):
        with pytest.raises(FormulaError, match=r"only on its own and in nb\(\.\)"):
            drift(f"y ~ {part}", table)
    for part in ("nb(.):g", "nb(., period=0)", "nb(., x)"):
        with pytest.raises(FormulaError, match=r"nb\(\.[,)]"):
            drift(f"y ~ {part}", table)
    with pytest.raises(DataError, match="write - price"):
        drift("y ~ nb(.)", table.assign(price=[f"${j},50" for j in range(400)]))
