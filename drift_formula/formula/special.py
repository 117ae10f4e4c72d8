"""Reading the terms that formulaic does not encode, and the model's name and options."""

import ast
import dataclasses
import math
from typing import Any

from drift_formula import limits
from drift_formula.exceptions import FormulaError
from drift_formula.formula.allowlist import check
from drift_formula.formula.constants import (
    Context,
    bind,
    code_name,
    constant,
    is_number,
    layer_sizes,
    one_of,
    whole_number,
)
from drift_formula.formula.expressions import as_text, function_name, unquote
from drift_formula.formula.grouping import combined, refuse_arithmetic
from drift_formula.formula.models import BASES, FLOWS, MODELS, TIES, ZEROS, ModelSpec
from drift_formula.formula.spec import SHAPES, TermSpec
from drift_formula.formula.spelling import shorten
from drift_formula.formula.term_kinds import KINDS, TermKind

ACTIVATIONS = ("relu", "tanh", "sigmoid", "softplus", "elu", "gelu", "silu")
_CHOICES = {"base": BASES, "flow": FLOWS, "ties": TIES, "zero": ZEROS}
_SHAPELESS = {
    "period": "a cycle ends where it began, so only a flat one has a shape",
    **dict.fromkeys(("units", "activation"), "a shape needs units whose slopes are known"),
}


def read_term(call: ast.Call, context: Context) -> TermSpec:
    """Check a special term's arguments and options."""
    kind, label = KINDS[str(function_name(call))], ast.unparse(call)
    given = bind(ast.Call(call.func, [], call.keywords), (), kind.options)
    if not call.args or kind.count not in (None, len(call.args)):
        raise FormulaError(
            f"{shorten(label)} has the wrong number of arguments. Write {kind.usage}."
        )
    variables, options = call.args, dict[str, Any]()
    if kind.lagged:
        variables, what = call.args[:1], f"The number of lags in {shorten(label)}"
        options["lags"] = whole_number(constant(call.args[1], context), what, 1, limits.MAX_LAGS)
    if kind.finds:
        variables, what = [], f"The number of pairs in {shorten(label)}"
        options["most"] = whole_number(constant(call.args[0], context), what, 1, limits.MAX_PAIRS)
    for name, node in given.items():
        options[name] = _option(name, node, kind, shorten(label), context)
    if "net" in options and len(options) > 1:
        raise FormulaError(f"{shorten(label)} is given a network, so it takes no other options.")
    if "shape" in options and (clash := sorted(options.keys() & _SHAPELESS)):
        raise FormulaError(
            f"{shorten(label)} cannot have both shape= and {clash[0]}=: {_SHAPELESS[clash[0]]}."
        )
    if isinstance(by := given.get("by"), ast.Call) and function_name(by) == "float":
        if len(by.args) != 1 or by.keywords:
            raise FormulaError(f"float in {shorten(label)} takes one variable, as in by=float(z).")
        options |= {"by": ast.unparse(by.args[0]), "numeric_by": True}
    spec = TermSpec(label, kind.name, tuple(map(ast.unparse, variables)), **options)
    if len(set(spec.expressions)) < len(spec.expressions):
        raise FormulaError(f"{shorten(label)} names the same variable twice.")
    for expression in spec.expressions:
        if not check(expression, context):
            raise FormulaError(
                f"{expression} in {shorten(label)} is no column. Write {kind.usage}."
            )
    for expression in spec.grouping:
        refuse_arithmetic(expression, shorten(label), context)
    if kind.random:
        return dataclasses.replace(
            spec, label=f"{kind.name}({':'.join(combined(*spec.arguments))})"
        )
    return spec


def _option(name: str, node: ast.expr, kind: TermKind, label: str, context: Context) -> Any:
    what, count = f"{name} in {label}", kind.count or 1
    if name == "by":
        return ast.unparse(node)
    if name == "net":
        key = unquote(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)
        if not (isinstance(key, str) and callable(context.get(key))):
            raise FormulaError(f"{what} must name a torch module given in context={{...}}.")
        return key
    value = constant(node, context)
    if name == "units":
        return layer_sizes(value, label, deep="net" in kind.options)
    if name == "activation":
        return one_of(value, what, ACTIVATIONS)
    if name == "shape":
        return one_of(value, what, tuple(SHAPES))
    if name == "tensor":
        if not isinstance(value, bool):
            raise FormulaError(f"{what} must be True or False.")
        return value
    if name == "dropout":
        if not (is_number(value) and 0 <= value < 1):
            raise FormulaError(f"{what} must be at least 0 and below 1.")
        return float(value)
    values = value if isinstance(value, tuple) else (value,) * (count if name == "k" else 1)
    if len(values) != count:
        example = "(8, 5)" if name == "k" else "(24, None)"
        hint = f", as in {name}={example}" if count == 2 else ""
        raise FormulaError(f"{what} needs one value for each variable{hint}.")
    if name == "k":
        return tuple(whole_number(size, what, 3, limits.MAX_BASIS) for size in values)
    if not all(period is None or (is_number(period) and period > 0) for period in values):
        raise FormulaError(f"{what} must be a positive number.")
    return tuple(None if period is None else float(period) for period in values)


def model_name(node: ast.expr) -> str:
    """The name in ``cox`` or ``cox(flow="nn")``."""
    return function_name(node) or ast.unparse(node)


def read_model(node: ast.expr, context: Context) -> ModelSpec:
    """A row of the table of models, with the options applied."""
    model = MODELS[model_name(node)]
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
    if "support" in options and not model.learns_density:
        raise FormulaError(
            f"{label} learns no flow of a continuous response, so it takes no support=. Use drift, "
            "boxcox, colr or cox. For a tobit, give normal the response Interval(lower, upper)."
        )
    return model


def _support(value: Any, what: str, least: float) -> tuple[float, float] | None:
    """The two bounds, or None if both ends are open."""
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
