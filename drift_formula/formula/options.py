"""Evaluate and validate the options of a call, which are literals or names in ``context``."""

import ast
import datetime
import itertools
import math
import numbers
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from drift_formula import limits
from drift_formula.exceptions import FormulaError
from drift_formula.formula.expressions import as_text, function_name, unquote
from drift_formula.formula.spelling import listing, shorten, suggest

Context = Mapping[str, Any]
ARITHMETIC: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
CONSTANTS = {"np.pi": math.pi, "np.e": math.e, "np.inf": math.inf, "np.nan": math.nan}


def constant(node: ast.expr, context: Context) -> Any:
    """Evaluate a constant: a number, string, bool, None or tuple of these.

    Arithmetic is in floating point, so that ``9**9**9`` and ``'a' * 10**10`` fail at once.
    """
    match node:
        case ast.Constant(value):
            return _plain(value, node)
        case ast.Tuple(items) | ast.List(items):
            return tuple(constant(item, context) for item in items)
        case ast.Name(name) if unquote(name) in context:
            return _plain(context[unquote(name)], node)
        case ast.Name(name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in ARITHMETIC:
            return _calculate(node, op, [constant(operand, context)])
        case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
            return _calculate(node, op, [constant(left, context), constant(right, context)])
    raise FormulaError(
        f"{as_text(node)} must be a constant: a number, text in quotes, a list, or "
        "a name given in context={...}."
    )


def _plain(value: Any, node: ast.expr) -> Any:
    if isinstance(value, datetime.date | np.datetime64):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(_plain(item, node) for item in value)
    if isinstance(value, int) and abs(value) > 1e300:
        raise FormulaError("A number in the formula is too large.")
    if value is None or isinstance(value, str | int | float):
        return value
    raise FormulaError(
        f"{as_text(node)} is a {type(value).__name__}, which a formula cannot use as "
        "a value. Values that differ by row belong in a column of the data."
    )


def _calculate(node: ast.expr, op: ast.AST, operands: list[Any]) -> float:
    if not all(isinstance(operand, numbers.Real) for operand in operands):
        raise FormulaError(f"Arithmetic needs numbers, but {as_text(node)} has other values.")
    with np.errstate(all="ignore"):
        value = float(ARITHMETIC[type(op)](*map(float, operands)))
    if not math.isfinite(value) and all(map(math.isfinite, operands)):
        raise FormulaError(f"{as_text(node)} is too large, or is not a number.")
    return value


def bind(
    call: ast.Call, positional: Sequence[str], named: Sequence[str] = ()
) -> dict[str, ast.expr]:
    """Match a call's arguments to their names. Those in ``named`` are keyword-only."""
    function = function_name(call)
    if len(call.args) > len(positional):
        usage = ", ".join([*positional, *(f"{name}=" for name in named)])
        raise FormulaError(f"{as_text(call)} has too many arguments. Write {function}({usage}).")
    bound = dict(zip(positional, call.args, strict=False))
    for option in call.keywords:
        if option.arg in bound:
            raise FormulaError(f"{as_text(call)} is given {option.arg} twice.")
        if option.arg is None or option.arg not in (*positional, *named):
            known = [name for name in (*positional, *named) if name not in bound]
            raise FormulaError(
                f"{function} has no option {option.arg}=.{suggest(option.arg or '', known)} "
                f"It takes {listing(named or known) or 'no others'}."
            )
        bound[option.arg] = option.value
    return bound


def is_number(value: Any) -> bool:
    """Return whether a constant is a finite number. A bool is not."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def whole_number(value: Any, what: str, least: int, most: int) -> int:
    """Validate an integer option. ``what`` names the option in the error message."""
    if not (is_number(value) and value == int(value) and least <= value <= most):
        raise FormulaError(
            f"{what} must be a whole number from {least} to the limit of {most:,}, "
            f"not {shorten(repr(value).removesuffix('.0'))}."
        )
    return int(value)


def one_of(value: Any, what: str, known: Sequence[str]) -> str:
    """Validate an option that must be one of the ``known`` choices."""
    if value not in known:
        raise FormulaError(
            f"{what} cannot be {shorten(repr(value))}.{suggest(str(value), known)} "
            f"The choices are {', '.join(map(repr, known))}."
        )
    return value


def code_name(value: Any, what: str) -> str:
    """Validate an option that names a value of a column, and return it as a level name."""
    if value is None or isinstance(value, tuple):
        raise FormulaError(f"{what} must be one number, or text in quotes.")
    whole = is_number(value) and value == int(value)
    return unicodedata.normalize("NFC", str(int(value) if whole else value).strip())


def layer_sizes(value: Any, where: str, deep: bool = False) -> tuple[int, ...]:
    """Validate ``units=``, which is one width or a width for each hidden layer."""
    sizes = value if isinstance(value, tuple) else (value,)
    whole_number(len(sizes), f"The number of layers in {where}", 1, limits.MAX_LAYERS)
    widest = limits.MAX_UNITS if deep else limits.MAX_BASIS
    most = limits.MAX_DEEP_WEIGHTS if deep else limits.MAX_BASIS_WEIGHTS
    sizes = tuple(whole_number(size, f"units in {where}", 1, widest) for size in sizes)
    if (weights := sum(a * b for a, b in itertools.pairwise(sizes))) > most:
        raise FormulaError(f"{where} has {weights:,} hidden weights, and the limit is {most:,}.")
    return sizes
