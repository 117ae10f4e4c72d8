"""Parse formula text, in either spelling, into its response, its parts and its model."""

import ast
import dataclasses
import math
import re
from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from drift_formula import limits
from drift_formula.distributions.parameters import ZERO
from drift_formula.distributions.tweedie import LEAST_POWER, MOST_POWER, Tweedie
from drift_formula.exceptions import FormulaError
from drift_formula.formula.expressions import (
    Context,
    Placeholders,
    as_text,
    bind,
    bracket_depths,
    code_name,
    constant,
    display,
    function_name,
    is_number,
    layer_sizes,
    one_of,
    parse_expression,
    walk_names,
    whole_number,
)
from drift_formula.formula.functions import RESPONSES, check
from drift_formula.formula.models import (
    ALIASES,
    BASES,
    FLOWS,
    MODELS,
    TIES,
    ZEROS,
    ModelSpec,
    parameters_of,
)
from drift_formula.formula.restrictions import (
    UNNAMED_PARTS,
    estimated_parameters,
    list_parameters,
    named_part_hint,
)
from drift_formula.formula.spec import Formula, Part, ResponseSpec
from drift_formula.formula.spelling import model_hint, parameter_name, shorten, suggest
from drift_formula.formula.terms import read_part

_NAMED_PART = re.compile(r"\s*([^\W\d]\w*)\s*=(?!=)(.*)", re.DOTALL)
_SPELLINGS = "Write 'response ~ location | scale' or 'response | location | scale ~ model'."
_CHOICES = {"base": BASES, "flow": FLOWS, "ties": TIES, "zero": tuple(ZEROS)}


def parse(
    text: str,
    family: str | ModelSpec | None = None,
    columns: Sequence[str] = (),
    context: Context | None = None,
) -> Formula:
    """Parse and validate a formula. ``columns`` are those that a dot may stand for.

    What ``nb(.)`` makes of each column depends on the data: see ``data/dot_terms.py``.

    >>> formula = parse("Surv(t, e) | nb(hour, period=24) + a*b ~ cox")
    >>> formula.model.name, formula.location.labels
    ('cox', ('nb(hour, period=24)', 'a', 'b', 'a:b'))
    """
    if not isinstance(text, str):
        raise FormulaError(f"The formula must be text, not a {type(text).__name__}. {_SPELLINGS}")
    context, words = context or {}, Placeholders()
    sides = _split(words.hide(text), "~")
    if len(sides) != 2:
        hint = " To model another parameter, name its part: y ~ x | scale = z." if sides[2:] else ""
        raise FormulaError(f"A formula has exactly one ~. {_SPELLINGS}{hint}")
    first, *parts = _split(sides[0], "|")
    model = None if family is None else _model_from_family(family, context)
    if parts:
        named = _model_from_right_side(sides[1], words, context)
        if model not in (None, named):
            raise FormulaError(f"The formula and family={family!r} name different models.")
        model = named
    else:
        parts = _split(sides[1], "|")
    written = _by_parameter(parts, words, model)
    if not first.strip():
        raise FormulaError(f"The response is empty. {_SPELLINGS}")
    response = _response(first.strip(), words, context)
    used = {name for argument in response.arguments for name in check(argument, context)}
    dot = [name for name in columns if name not in used]
    read = {name: read_part(terms, words, dot, context) for name, terms in written.items()}
    return Formula(text, response, {"location": Part()} | read, model)


def _by_parameter(parts: list[str], words: Placeholders, model: ModelSpec | None) -> dict[str, str]:
    """Return the text of each parameter's terms. Unnamed parts are the location, then the scale."""
    parameters, found = parameters_of(model), dict[str, str]()
    known = list_parameters(model)
    unnamed = list(UNNAMED_PARTS)
    for part in parts:
        if not part.strip():
            raise FormulaError(
                f"A part of the formula is empty. Write 1 for a part without terms. {_SPELLINGS}"
            )
        if named := _NAMED_PART.fullmatch(part):
            name, terms = words.show(named[1]), named[2]
        elif unnamed:
            name, terms = unnamed.pop(0), part
        else:
            raise FormulaError(
                f"A formula has at most two parts without a name: the location and the scale. "
                f"{known}{named_part_hint(model, found)}"
            )
        if name not in parameters:
            raise FormulaError(
                f"The formula has a part for {shorten(name)}, which is not a parameter of the "
                f"model. {known}{_parameter_hint(name, model)}"
            )
        if name in found:
            raise FormulaError(
                f"The formula has two parts for the parameter {name}. {known} The first part "
                f"without a name is the location, and the second is the scale. To combine two "
                f"parts, join their terms with +."
            )
        if not terms.strip():
            raise FormulaError(f"The {name} part is empty. For a constant, write {name} = 1.")
        found[name] = terms
    return {name: found[name] for name in parameters if name in found}


def _parameter_hint(name: str, model: ModelSpec | None) -> str:
    """Return a sentence with the closest parameter, or with the option that adds this one."""
    name, estimated = parameter_name(name), estimated_parameters(model)
    with_option = [row.name for row in MODELS.values() if ZERO.name in row.takes]
    if name != ZERO.name or name in estimated:
        return suggest(name, estimated)
    if model and model.name in with_option and model.outcome != "count":
        return f' For amounts with exact zeros, use the model {model.name}(zero="hurdle").'
    chosen = model.name if model and model.name in with_option else "negbin"
    return (
        f' For counts with excess zeros, use the model {chosen}(zero="inflated") or '
        f'{chosen}(zero="hurdle"), and for amounts, drift(zero="hurdle").'
    )


def _split(masked: str, separator: str) -> list[str]:
    """Split at the separators that are outside all brackets."""
    depths = enumerate(bracket_depths(masked))
    cuts = [at for at, depth in depths if masked[at] == separator and not depth]
    return [masked[start + 1 : end] for start, end in pairwise([-1, *cuts, len(masked)])]


def _model_from_family(family: str | ModelSpec, context: Context) -> ModelSpec:
    if isinstance(family, ModelSpec):
        return family
    if isinstance(family, type) and hasattr(family, "log_prob"):
        raise FormulaError(
            f"Give {family.__name__} a link for each argument, with drift_formula.family."
        )
    if isinstance(family, str):
        node = parse_expression(family if family.strip() else repr(family))
        name = _model_name(node)
    else:  # such as a family of statsmodels, or its class
        node, name = None, getattr(family, "__name__", type(family).__name__)
    if node is None or name not in MODELS:
        raise FormulaError(
            f"family must name a model, and {shorten(name)} is not one.{model_hint(name, MODELS)} "
            f"The models are {', '.join(MODELS)}."
        )
    return _read_model(node, context)


def _model_from_right_side(masked: str, words: Placeholders, context: Context) -> ModelSpec:
    if len(_split(masked, "|")) > 1:
        raise FormulaError(
            f"The formula has a | on both sides of ~. Put all parts on one side. {_SPELLINGS}"
        )
    name = masked.partition("(")[0].strip()
    name = ALIASES.get(name, name)
    if name in MODELS and _model_name(node := words.tree(masked)) == name:
        return _read_model(node, context)
    raise FormulaError(
        f"With a | to the left of ~, the right side must name a model, and "
        f"{shorten(words.show(masked).strip())!r} is not one.{model_hint(name, MODELS)} The "
        f"models are {', '.join(MODELS)}. For strata, as in tram's y | g ~ x, write y ~ x + "
        f"strata(g)."
    )


def _response(masked: str, words: Placeholders, context: Context) -> ResponseSpec:
    braced = masked.startswith("{") and masked.endswith("}")
    node = words.tree(masked[1:-1] if braced else masked)
    label, function = ast.unparse(node), function_name(node)
    if isinstance(node, ast.Call) and function == "Causes":
        return _causes(node, context)
    if isinstance(node, ast.Call) and function in RESPONSES:
        names: tuple[str, ...] = RESPONSES[function]
        usage = f"{function}({', '.join(names)})"
        if function == "Surv":
            usage += " or Surv(entry, time, event)"
            if len(node.args) < 3 and any(option.arg == "entry" for option in node.keywords):
                names = (*names, "entry")
            elif len(node.args) + len(node.keywords) > 2:
                names = ("entry", *names)
        bound = bind(node, names)
        if len(bound) < len(names):
            raise FormulaError(f"{shorten(label)} lacks an argument. Write {usage}.")
        order = [name for name in ("entry", *RESPONSES[function]) if name in bound]
        return ResponseSpec(label, function.lower(), tuple(ast.unparse(bound[n]) for n in order))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and not braced:
        raise FormulaError(f"A model has one response. For a sum, write I({shorten(label)}).")
    return ResponseSpec(display(label), "plain", (label,))


def _causes(call: ast.Call, context: Context) -> ResponseSpec:
    label, names = ast.unparse(call), RESPONSES["Causes"]
    usage = "Write Causes(time, status, censored=0), with entry= for rows that enter late."
    bound = bind(call, (*names, "censored"), ("entry",))
    code = bound.get("censored", ast.Constant(0))
    if not bound.keys() >= set(names):
        raise FormulaError(f"{shorten(label)} lacks an argument. {usage}")
    if set(walk_names(code)) - set(context):
        raise FormulaError(
            f"censored in {shorten(label)} must be a value of the status, not a column. {usage}"
        )
    arguments = tuple(ast.unparse(bound[name]) for name in ("entry", *names) if name in bound)
    censoring = code_name(constant(code, context), f"censored in {shorten(label)}")
    return ResponseSpec(label, "surv", arguments, censoring)


def _model_name(node: ast.expr) -> str:
    """Return the name in ``cox`` or ``cox(flow="nn")``, with R's names translated."""
    name = function_name(node) or ast.unparse(node)
    return ALIASES.get(name, name)


def _read_model(node: ast.expr, context: Context) -> ModelSpec:
    """Look up a model in the table of models, and apply its options."""
    model = MODELS[_model_name(node)]
    if not isinstance(node, ast.Call):
        return model
    label, options = as_text(node), dict[str, Any]()
    for name, given in bind(node, (), model.takes).items():
        value, what = constant(given, context), f"{name} in {label}"
        if name == "order":
            options[name] = whole_number(value, what, 1, limits.MAX_ORDER)
        elif name == "units":
            options[name] = layer_sizes(value, label)
        elif name == "support":
            options[name] = _support(value, what, 0 if model.outcome == "positive" else -math.inf)
        elif name == "power":
            options |= {name: (power := _power(value, what)), "distribution": Tweedie(power)}
        elif name == "cause":
            options[name] = code_name(value, what)
        else:
            options[name] = one_of(value, what, _CHOICES[name])
    model = dataclasses.replace(model, **options)
    for name, flow in (("order", "bernstein"), ("units", "nn")):
        if name in options and model.flow != flow:
            raise FormulaError(
                f'{name}= belongs to flow="{flow}", and {label} has flow="{model.flow}".'
            )
    if model.zero and model.outcome != "count":
        return _with_hurdle(model, label)
    if "support" in options and not model.learns_density:
        raise FormulaError(
            f"{label} does not estimate a transformation of a continuous response, so it takes no "
            f"support=. Use drift, boxcox, colr or cox. For a tobit model, use normal with the "
            f"response Interval(lower, upper)."
        )
    return model


def _power(value: Any, what: str) -> float:
    if not (is_number(value) and LEAST_POWER <= value <= MOST_POWER):
        raise FormulaError(
            f"{what} must be at least {LEAST_POWER} and below 2. For the power 1 use quasipoisson, "
            "and for 2 use gamma."
        )
    return float(value)


def _with_hurdle(model: ModelSpec, label: str) -> ModelSpec:
    """Return a continuous model as one of the positive amounts beside the zeros."""
    if model.zero != "hurdle":
        raise FormulaError(
            f"{model.name} has no zeros of its own to inflate. For amounts with exact zeros, write "
            f'{model.name}(zero="hurdle").'
        )
    if model.support:
        raise FormulaError(
            f"In {label}, the hurdle already bounds the response at 0. Leave out support=, or for "
            "a response that also has an upper bound, leave out zero=."
        )
    return dataclasses.replace(model, outcome="positive")


def _support(value: Any, what: str, least: float) -> tuple[float, float] | None:
    """Validate ``support=``. Return the two bounds, or None if both are infinite."""
    pair = value if isinstance(value, tuple) and len(value) == 2 else (math.nan, math.nan)
    low, high = (end if x is None else x for x, end in zip(pair, (least, math.inf), strict=True))
    if not (all(is_number(x) or x in (-math.inf, math.inf) for x in (low, high)) and low < high):
        raise FormulaError(
            f"{what} must be a lower and a higher bound, with None for an open end, as in "
            "support=(0, None) or support=(0, 1)."
        )
    if low < least:
        raise FormulaError(f"{what} cannot start below 0, as the model is for positive values.")
    return None if math.isinf(low) and math.isinf(high) else (float(low), float(high))
