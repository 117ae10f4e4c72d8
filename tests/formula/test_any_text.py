"""Any text gives a model or one of our two errors. Formulas come from a grammar, or mutations."""

import warnings

import numpy as np
import pandas as pd
from hypothesis import example, given, settings
from hypothesis import strategies as st

from drift_formula import DataError, DataWarning, FormulaError, drift
from drift_formula.formula.functions import FUNCTIONS
from drift_formula.formula.models import MODELS

RNG, ROWS = np.random.default_rng(0), 24
FRAME = pd.DataFrame(
    {
        "y": RNG.lognormal(size=ROWS),
        "e": np.resize([1, 1, 0], ROWS),
        "o": pd.Categorical(np.resize(["lo", "hi", "mid"], ROWS), ["lo", "mid", "hi"], True),
        "x": RNG.uniform(1, 9, ROWS),
        "z": np.r_[np.nan, RNG.normal(size=ROWS - 1)],
        "k": RNG.integers(0, 4, ROWS),
        "g": RNG.choice(["a", "b", "c"], ROWS),
        "b": RNG.random(ROWS) < 0.5,
        "dose mg": RNG.random(ROWS),
        "day": pd.date_range("2024-01-01", periods=ROWS),
        "flat": 1.0,
        "empty": np.nan,
    }
)
CONTEXT = {"same": lambda v: v, "two": 2, "some": ["a", 1]}
SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=250)


def one(words):
    return st.sampled_from(words.split())


def fill(templates, *parts):
    return st.builds(str.format, st.sampled_from(templates.split(";")), *parts)


columns = one("x x z z g g k b o day flat empty") | st.just("`dose mg`")
constants = one(
    "0 1 2 3 4 -1 0.5 1e308 1j 'a' '' '2024-01-09' None True () (2,3) [1,'a'] [[1]] two some same "
    "np.inf np.nan"
)
expressions = st.recursive(
    columns | columns | constants,
    lambda inner: st.one_of(
        fill("({} {} {})", inner, one("+ - * / ** % // & | == != < >= in and or"), inner),
        fill("(-{});(~{});(not {});I({});C({});same({});center({});scale({});poly({}, 2)", inner),
        fill("{}({});{}({}, {});{}({}, {}, {})", st.sampled_from(list(FUNCTIONS)), *[inner] * 3),
    ),
    max_leaves=4,
)
values = columns | expressions
options = fill("{}={}", one("k period by units activation dropout net"), constants | columns)
transforms = fill(
    "{}({}, {}={});{}({}, df=4, {}={})",
    one("poly bs cr cc scale standardize"),
    columns,
    one("degree df knots raw center scale ddof lower_bound upper_bound extrapolation"),
    constants,
)
factors = st.one_of(
    columns,
    fill("I({})", expressions),
    fill("C({}, contr.{});C({}, contr.{}({}))", values, one("sum poly SAS treatment"), constants),
    fill("C({}, levels={});poly({}, {})", values, constants),
    transforms,
)
terms = st.one_of(
    columns,
    factors,
    fill("{}{}{}", factors, one(": * / -"), factors),
    fill("{}({})", one("nb s re deep offset strata joint"), values),
    fill("{}({}, {})", one("nb2 te deep strata joint"), values, values),
    fill("{}({}, {})", one("nb s deep"), columns, options),
    fill("s({}, by={});te({}, x, by={});lags({}, 2)", values, values),
    one("0 1 (.-empty) (x+g+k)**2"),
)
parts = st.lists(terms, min_size=1, max_size=3).map(" + ".join)
responses = st.one_of(
    one("y y e o k log(y) Surv(y,e) Surv(y/2,y,e) Interval(y,y+k)"),
    one("y Surv(y,e)"),
    fill("{};Surv(y, {});Surv({}, e);Surv({}, {}, e);Interval({}, {})", values, values),
)
formulas = fill(
    "{0} ~ {1};{0} ~ {1} | {2};{0} | {1} ~ {3}",
    responses,
    parts,
    terms,
    st.sampled_from(list(MODELS)),
)
pieces = st.sampled_from([*"()[]{}`'\"~|+-*/:^.,=%#\\ \n\0019é_", "**", "%in%", "", "_masked0"])
edits = st.tuples(st.integers(0, 200), st.integers(0, 3), pieces | st.characters())


def mutate(text, changes):
    for position, length, piece in changes:
        start = position % (len(text) + 1)
        text = text[:start] + piece + text[start + length :]
    return text


def build(text):
    """The model, or None if it is refused. A warning from a dependency is a failure too."""
    with warnings.catch_warnings(action="error"):
        warnings.simplefilter("ignore", DataWarning)
        try:
            return drift(text, FRAME, context=CONTEXT)
        except (FormulaError, DataError):
            return None


def check(text):
    """New rows get the values that they had in training, whichever rows come with them."""
    if (model := build(text)) is None:
        return
    sample = model._sample
    rows = sample.encoder.encode(FRAME.iloc[sample.rows.kept[:2]], response=True)
    for part, blocks in rows.linear.items():
        for new, fitted in zip(blocks, sample.rows.linear[part], strict=True):
            assert np.isfinite(fitted.dense()).all()
            assert fitted.dense().shape == (len(sample.rows), len(fitted.names))
            np.testing.assert_allclose(new.dense(), fitted.dense()[: len(rows)], atol=1e-9)


@SEEDED
@given(formulas)
@example("Surv(y, center(empty)) ~ 1")
def test_a_formula_from_the_grammar_gives_a_model_or_our_error(text):
    check(text)


@SEEDED
@given(st.builds(mutate, formulas, st.lists(edits, min_size=1, max_size=3)))
def test_a_mutated_formula_gives_a_model_or_our_error(text):
    check(text)


@SEEDED
@given(st.text() | st.lists(pieces | columns).map(lambda each: "y ~ " + "".join(each)))
def test_arbitrary_text_gives_a_model_or_our_error(text):
    check(text)
