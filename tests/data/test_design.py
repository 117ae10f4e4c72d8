"""Linear terms have the columns, and the column names, that formulaic gives them."""

import itertools

import formulaic
import numpy as np
import pandas as pd
import pytest

from drift_formula import DataError, FormulaError

TERMS = """
x + z + g
x * g
g * x
x + x:g
g + x:g
x:g
x:g + x:h
x * z * g
x:z + x:z:g
g * h
g:h
g + g:h
x * g * h
g / x
g / h / x
x %in% g
(x + z + g + h)**2
(x + g + h)**3 - x:g
(x + z):(g + h)
0 + g
g + h - 1
0 + x * g
0 + g:h
0 + x:g + h
C(k)
C(k) * x
C(g, contr.treatment("b"))
C(g, contr.treatment(base="c")) * x
C(k, contr.treatment(7))
C(g, Treatment(reference="b"))
C(g, contr.SAS)
C(g, contr.sum) * x
C(g, contr.sum) * C(h, contr.sum)
0 + C(g, contr.sum)
C(g, contr.helmert)
C(g, contr.diff)
C(g, contr.poly)
C(g, levels=["c", "b", "a"])
poly(x, 3)
poly(x, degree=2) * g
poly(x, 2, raw=True)
poly(x, 2):poly(z, 2)
center(x) + scale(z)
standardize(z)
scale(log(x)) * h
bs(x, df=5)
bs(x, knots=[30, 60], degree=2)
cr(x, df=4)
cc(x, df=4)
log(x) + np.exp(z) + I(x**2) + {x / 2}
I(x > 50) + I((x > 20) & (z < 0))
`dose mg` * g
log(`dose mg`) + `a:b`
C(`site name`):x
.
. - x
. + x:g
(.)**2
""".strip().splitlines()


@pytest.fixture
def named(frame):
    extra = {"dose mg": frame["x"] % 7 + 1, "a:b": frame["z"] ** 2, "site name": frame["g"]}
    return frame.drop(columns=["t", "e"]).assign(**extra)


def assert_same(ours, theirs):
    theirs = pd.DataFrame(theirs).drop(columns="Intercept", errors="ignore")
    assert list(ours.columns) == list(theirs.columns)
    np.testing.assert_allclose(ours, theirs.to_numpy(dtype=float), atol=1e-12)


@pytest.mark.parametrize("terms", TERMS)
def test_columns_are_those_of_formulaic_on_training_and_new_rows(design, named, terms):
    theirs, new = formulaic.model_matrix(f"y ~ {terms}", named).rhs, named.iloc[[8, 2]]
    assert_same(design(f"y | {terms} ~ normal", named), theirs)
    assert_same(design(f"y | {terms} ~ normal", named, new), theirs.iloc[[8, 2]])


@pytest.mark.parametrize("intercept", ["1", "0"])
def test_any_set_of_interactions_drops_the_levels_that_formulaic_drops(design, frame, intercept):
    products = [
        ":".join(each) for size in (1, 2, 3) for each in itertools.permutations("xzgh", size)
    ]
    rng = np.random.default_rng(int(intercept))
    for size in [2, 3, 4, 6] * 6:
        terms = " + ".join([intercept, *rng.choice(products, size)])
        assert_same(design(f"y | {terms} ~ normal", frame), formulaic.model_matrix(terms, frame))


@pytest.mark.parametrize(
    ("term", "expected"),
    [
        ("sqrt(x)", lambda d: d.x**0.5),
        ("exp10(z)", lambda d: 10**d.z),
        ("I(k**30)", lambda d: d.k.astype(float) ** 30),
        ("I(k**-1)", lambda d: 1 / d.k),
        ("where(g == 'a', x, -1)", lambda d: d.x.where(d.g == "a", -1)),
        ("I(g in ['a', 'c'])", lambda d: d.g != "b"),
        ("I(k not in [2, 7])", lambda d: d.k == 10),
        ("I(20 < x <= 70 and not h == 'no')", lambda d: d.x.between(21, 70) & (d.h == "yes")),
        ("I((x > 50) + (z > 0))", lambda d: (d.x > 50) * 1 + (d.z > 0)),
        ("clip(x, 10, 20)", lambda d: d.x.clip(10, 20)),
        ("round(z, 1)", lambda d: d.z.round(1)),
        ("sin(2 * np.pi * x / 24)", lambda d: np.sin(np.pi * d.x / 12)),
    ],
)
def test_expressions_are_evaluated_in_floating_point(design, frame, term, expected):
    np.testing.assert_allclose(design(f"y ~ {term}", frame).iloc[:, 0], expected(frame), atol=1e-12)


def test_a_transform_used_twice_is_not_learnt_again_from_new_rows(design, frame):
    formula = "y ~ I(center(x) * center(x))"
    assert design(formula, frame, frame[:3]).equals(design(formula, frame)[:3])


def test_a_transform_learns_from_the_rows_that_are_kept(design, frame):
    frame.loc[0, "y"] = frame.loc[1, "x"] = np.nan
    assert design("y ~ scale(x)", frame).equals(design("y ~ scale(x)", frame[2:]))


def test_a_reference_level_may_hold_brackets(design, frame):
    frame["band"] = pd.cut(frame["x"], [0, 10, 100])
    columns = design("y ~ C(band, contr.treatment('(10, 100]'))", frame)
    assert columns.iloc[:, 0].tolist() == (frame["x"] <= 10).tolist()


def test_the_context_supplies_functions_and_constants_but_never_hides_a_column(design, frame):
    context = {"half": lambda v, by: v / by, "two": 2, "x": 0.0}
    columns = design("y ~ half(x, by=two) + I(z * two)", frame, context=context)
    np.testing.assert_allclose(columns, np.c_[frame["x"] / 2, frame["z"] * 2])


@pytest.mark.parametrize(
    ("terms", "error", "message"),
    [
        ("log(z)", DataError, r"log\(z\) is undefined in rows"),
        ("I(1 / (k - 2))", DataError, "infinite in rows 2, 3"),
        ("I(log(z) > 0)", DataError, r"log\(z\) is undefined"),
        ("log(g)", DataError, "g must be numbers, but holds 'a'"),
        ("s(g)", DataError, "needs numbers"),
        ("I(g == 'aa')", DataError, "no level 'aa'. Did you mean 'a'"),
        ("C(g, contr.treatment('d'))", DataError, "no level 'd'"),
        ("C(g, Treatment('d'))", DataError, "no level 'd'"),
        ("C(g, levels=['a', 'b'])", DataError, "'c', which levels= lacks"),
        ("I(g < 'b')", DataError, "no known order"),
        ("I(x == 'a')", DataError, "cannot be compared with 'a'"),
        ("I(x > 1 & z)", FormulaError, "not a condition"),
        ("poly(k, 3)", DataError, "at least 4 distinct"),
        ("s(z, by=float(g))", DataError, "needs numbers"),
        ("xx", FormulaError, "no column 'xx'. Did you mean 'x'"),
        ("log(y)", FormulaError, "reads the response"),
        ("g + strata(g)", FormulaError, "both in strata"),
    ],
)
def test_a_term_that_the_data_cannot_supply_names_the_cause(design, frame, terms, error, message):
    with pytest.raises(error, match=message):
        design(f"y ~ {terms}", frame)
