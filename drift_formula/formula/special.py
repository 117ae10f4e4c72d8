"""Reading the terms that formulaic does not encode, and the model's name and options."""

import ast
import dataclasses
from typing import Any

from drift_formula import limits
from drift_formula.exceptions import FormulaError
from drift_formula.formula.allowlist import check
from drift_formula.formula.constants import (
    Context,
    bind,
    constant,
    is_number,
    layer_sizes,
    one_of,
    whole_number,
)
from drift_formula.formula.expressions import function_name, unquote
from drift_formula.formula.models import BASES, FLOWS, MODELS, ModelSpec
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.spelling import shorten

ACTIVATIONS = ("relu", "tanh", "sigmoid", "softplus", "elu", "gelu", "silu")

# Each kind's number of variables (None for any), its options, and an example.
_SIGNATURES: dict[str, tuple[int | None, tuple[str, ...], str]] = {
    "nb": (1, ("period", "by", "units", "activation"), "nb(x), or nb2(x, z) for two"),
    "nb2": (2, ("period", "by", "units", "activation", "tensor"), "nb2(x, z)"),
    "s": (1, ("k", "period", "by"), "s(x, k=10), or te(x, z) for two"),
    "te": (2, ("k", "period", "by"), "te(x, z)"),
    "re": (1, (), "re(g)"),
    "deep": (None, ("units", "activation", "dropout", "net"), "deep(x1, x2)"),
    "lags": (2, (), "lags(x, 24)"),
    "offset": (1, (), "offset(log(n))"),
    "strata": (None, (), "strata(g)"),
    "joint": (None, (), "joint(x1, x2)"),
}


def read_term(call: ast.Call, context: Context) -> TermSpec:
    """Check a special term's arguments and options."""
    kind, label = str(function_name(call)), ast.unparse(call)
    count, takes, example = _SIGNATURES[kind]
    given = bind(ast.Call(call.func, [], call.keywords), (), takes)
    if not call.args or count not in (None, len(call.args)):
        raise FormulaError(f"{shorten(label)} has the wrong number of arguments. Write {example}.")
    variables, options = call.args, dict[str, Any]()
    if kind == "lags":
        variables, what = call.args[:1], f"The number of lags in {shorten(label)}"
        options["lags"] = whole_number(constant(call.args[1], context), what, 1, limits.MAX_LAGS)
    for name, node in given.items():
        options[name] = _option(name, node, kind, shorten(label), context)
    if "net" in options and len(options) > 1:
        raise FormulaError(f"{shorten(label)} is given a network, so it takes no other options.")
    arguments = tuple(map(ast.unparse, variables))
    used = [*arguments, *([options["by"]] if "by" in options else [])]
    if len(set(used)) < len(used):
        raise FormulaError(f"{shorten(label)} names the same variable twice.")
    for expression in used:
        if not check(expression, context):
            raise FormulaError(f"{expression} in {shorten(label)} is no column. Write {example}.")
    return TermSpec(label, kind, arguments, **options)


def _option(name: str, node: ast.expr, kind: str, label: str, context: Context) -> Any:
    what, count = f"{name} in {label}", _SIGNATURES[kind][0] or 1
    if name == "by":
        return ast.unparse(node)
    if name == "net":
        key = unquote(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)
        if not (isinstance(key, str) and callable(context.get(key))):
            raise FormulaError(f"{what} must name a torch module given in context={{...}}.")
        return key
    value = constant(node, context)
    if name == "units":
        return layer_sizes(value, label, deep=kind == "deep")
    if name == "activation":
        return one_of(value, what, ACTIVATIONS)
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
    label, options = shorten(ast.unparse(node)), dict[str, Any]()
    for name, given in bind(node, (), model.takes).items():
        value, what = constant(given, context), f"{name} in {label}"
        if name == "order":
            options[name] = whole_number(value, what, 1, limits.MAX_ORDER)
        elif name == "units":
            options[name] = layer_sizes(value, label)
        else:
            options[name] = one_of(value, what, BASES if name == "base" else FLOWS)
    model = dataclasses.replace(model, **options)
    for name, flow in (("order", "bernstein"), ("units", "nn")):
        if name in options and model.flow != flow:
            raise FormulaError(
                f'{name}= belongs to flow="{flow}", and {label} has flow="{model.flow}".'
            )
    return model
