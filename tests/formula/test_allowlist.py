"""A formula reads columns, a fixed table of functions and its context, and runs nothing else."""

import ast
import builtins
import dataclasses
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import drift_formula
from drift_formula import FormulaError
from drift_formula.data import prepare
from drift_formula.formula.functions import FUNCTIONS

DATA = {"y": [1.5, 2.0, 4.0, 3.0], "x": [1.0, 2.0, 3.0, 5.0], "g": list("abab")}
FORBIDDEN = [
    "__import__('math')",
    "eval('x')",
    "x.__class__",
    "x.mean()",
    "(x + 1).real",
    "np.random.rand(x)",
    "x[0]",
    "(lambda: x)()",
    "[v for v in x]",
    "(v := x)",
    "f'{x}'",
    "(x if x else x)",
    "{x: x}",
    "log(*x)",
    "log(**x)",
    "log(x, out=x)",
    "log(x)(x)",
    "(x @ x)",
    "(x is x)",
]
INSIDE = ["I({})", "log({})", "I(x + {})", "I(x > {})", "C({})", "poly({}, 2)", "mine(x, by={})"]
PLACES = [
    "y ~ I({})",
    "I(y + {}) ~ 1",
    "Surv(y, {}) ~ 1",
    "y ~ 1 | s({})",
    "y ~ s(x, by={})",
    "y ~ s(x, k={})",
    "y ~ C(g, contr.treatment({}))",
    "y ~ I(x in [{}])",
    "y | x ~ boxcox(order={})",
]


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(
    st.sampled_from(FORBIDDEN),
    st.lists(st.sampled_from(INSIDE), max_size=2),
    st.sampled_from(PLACES),
)
def test_anything_else_is_refused_wherever_it_stands_before_any_call(expression, wrappers, place):
    calls = []
    for wrapper in wrappers:
        expression = wrapper.format(expression)
    with pytest.raises(FormulaError):
        prepare(place.format(expression), DATA, context={"mine": lambda *a, **k: calls.append(a)})
    assert not calls


def test_no_function_of_python_or_numpy_is_in_reach_but_those_listed():
    for name in {*dir(builtins), *(f"np.{name}" for name in dir(np))} - set(FUNCTIONS):
        with pytest.raises(FormulaError):
            prepare(f"y ~ {name}(x)", DATA)


def test_the_callers_variables_are_not_read():
    cut = 2
    with pytest.raises(FormulaError, match="no column 'cut'"):
        prepare("y ~ I(x > cut)", DATA)
    assert prepare("y ~ I(x > cut)", DATA, context=locals()).encoder.context == {"cut": cut}


def test_a_stored_expression_is_checked_again_before_it_is_evaluated():
    encoder = prepare("y ~ x", DATA).encoder
    term = dataclasses.replace(encoder.linear["location"][0], products=((("x[0]", "number"),),))
    altered = dataclasses.replace(encoder, linear={"location": (term,), "scale": ()})
    with pytest.raises(FormulaError, match="not allowed"):
        altered.encode(DATA)


def test_the_package_never_hands_text_to_the_interpreter():
    for path in Path(drift_formula.__file__).parent.rglob("*.py"):
        nodes = ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        assert not {"eval", "exec"} & {node.id for node in nodes if isinstance(node, ast.Name)}
