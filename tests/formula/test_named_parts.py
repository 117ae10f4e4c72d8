"""Parts of the formula that name the parameter which they model, as in ``zero = age``."""

import dataclasses

import pytest

from drift_formula import FormulaError
from drift_formula.formula.parser import parse
from drift_formula.formula.restrictions import model_for

INFLATED = "negbin(zero='inflated')"
LISTED = "The parameters of negbin are: location, scale, zero."


def labels(formula):
    return {name: list(part.labels) for name, part in formula.parts.items()}


@pytest.mark.parametrize(
    "parts",
    [
        "x | s | zero = z",
        "x|s|zero=z",
        "x | s |\n  zero\t=\n z",
        "x | zero = z | s",
        "zero = z | x | s",
        "x | `zero` = z | `scale`=s",
        "scale = s | x | zero = z",
        "zero = z | scale = s | location = x",
    ],
)
def test_order_spacing_and_spelling_do_not_change_the_parts(parts):
    first = parse(f"y | {parts} ~ {INFLATED}")
    assert list(labels(first).items()) == [("location", ["x"]), ("scale", ["s"]), ("zero", ["z"])]
    second = parse(f"y ~ {parts}", family=INFLATED)
    assert dataclasses.replace(first, text=second.text) == second


def test_a_parameter_without_a_part_has_only_an_intercept():
    formula = parse("y ~ zero = z", family=INFLATED)
    assert labels(formula) == {"location": [], "zero": ["z"]}
    assert formula.location.intercept
    assert formula.part("scale").terms == ()


def test_the_location_and_scale_can_be_named_without_a_model():
    assert labels(parse("y ~ scale = z | location = x")) == {"location": ["x"], "scale": ["z"]}


@pytest.mark.parametrize(
    "term",
    [
        "I(x == 1)",
        "I(x >= 1)",
        "I(g != 'zero = a | b')",
        "s(x, k=5, by=g)",
        "(1 + x | g)",
        "scale(x, center=False)",
        "zero",
        "`zero = x`",
    ],
)
def test_equals_signs_and_bars_inside_a_term_start_no_part(term):
    expected = parse(f"y ~ {term}").location
    formula = parse(f"y | {term} | zero = {term} ~ {INFLATED}")
    assert formula.parts == {"location": expected, "zero": expected}


@pytest.mark.parametrize("terms", [".", "nb(.)"])
def test_a_dot_includes_a_column_with_the_name_of_its_parameter(terms):
    columns = ["y", "x", "zero"]
    named = parse(f"y ~ 1 | zero = {terms}", INFLATED, columns).part("zero")
    assert named == parse(f"y ~ {terms}", INFLATED, columns).location


@pytest.mark.parametrize(
    ("parts", "problem", "advice"),
    [
        ("x | shape = z", "part for shape, which is not a parameter", ""),
        ("x | `my part` = z", "part for `my part`, which is not", ""),
        ("x | Zero = z", "part for Zero", "Did you mean 'zero'?"),
        ("x | zi = z", "part for zi", "Did you mean 'zero'?"),
        ("x | sigma = z", "part for sigma", "Did you mean 'scale'?"),
        ("x | zero = z | zero = w", "two parts for the parameter zero", "join their terms"),
        ("x | s | scale = w", "two parts for the parameter scale", "the second is the scale"),
        ("location = x | s", "two parts for the parameter location", "without a name"),
        ("x | s | z", "at most two parts without a name", "as in | zero = x"),
    ],
)
def test_an_unknown_or_repeated_part_lists_the_parameters(parts, problem, advice):
    for text, family in (f"y | {parts} ~ {INFLATED}", None), (f"y ~ {parts}", INFLATED):
        with pytest.raises(FormulaError) as raised:
            parse(text, family)
        assert all(phrase in str(raised.value) for phrase in (problem, LISTED, advice))


@pytest.mark.parametrize(
    ("family", "listed", "suggested"),
    [
        ("poisson", "poisson are: location", "poisson"),
        ("negbin", "negbin are: location, scale", "negbin"),
        (None, "the default models are: location, scale", "negbin"),
    ],
)
def test_a_zero_part_without_the_option_names_the_option(family, listed, suggested):
    with pytest.raises(FormulaError, match=rf'{listed}\. .* {suggested}\(zero="inflated"\)'):
        parse("y ~ x | zero = z", family)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (f"y | x + zero = z ~ {INFLATED}", r"named part starts after a \|"),
        (f"y | x, zero = z ~ {INFLATED}", r"named part starts after a \|"),
        (f"y | x | zero = z = w ~ {INFLATED}", r"named part starts after a \|"),
        (f"y | x | zero == z ~ {INFLATED}", r"comparison goes in I\(\.\.\.\)"),
        (f"y | x | zero = ~ {INFLATED}", "zero part is empty.*zero = 1"),
        (f"y | x ~ {INFLATED} | zero = z", "both sides of ~"),
        ("y ~ x | scale ~ z", r"name its part: y ~ x \| scale = z"),
        (f"y ~ {INFLATED}", "negbin is a model, not a term"),
    ],
)
def test_a_miswritten_part_is_told_how_to_write_it(text, message):
    with pytest.raises(FormulaError, match=message):
        parse(text)


def test_the_two_part_formula_of_pscl_is_told_to_name_its_zero_part():
    formula = parse("y ~ x | z", "poisson(zero='inflated')")
    with pytest.raises(FormulaError, match=r"no scale part.*\| zero = x"):
        model_for(formula, formula.model)


def test_a_zero_part_that_has_its_name_is_not_asked_for():
    formula = parse("y ~ x | s | zero = z", "poisson(zero='inflated')")
    with pytest.raises(FormulaError, match="no scale part") as raised:
        model_for(formula, formula.model)
    assert "zero" not in str(raised.value)
