"""The operators and functions that a formula may use.

Every expression is checked here before it is evaluated, whether it was typed or read from a file.
"""

import ast
from collections.abc import Callable, Container, Iterator
from typing import Any

import numpy as np

from drift_formula.exceptions import FormulaError
from drift_formula.formula.coding import STATEFUL, read_factor_call, read_transform_call
from drift_formula.formula.expressions import (
    as_text,
    function_name,
    parse_expression,
    unquote,
    walk_names,
)
from drift_formula.formula.models import MODELS
from drift_formula.formula.options import ARITHMETIC, CONSTANTS, Context, constant
from drift_formula.formula.spelling import function_hint, shorten
from drift_formula.formula.term_kinds import KINDS

# The response functions and their arguments. Surv and Causes also accept an entry time.
RESPONSES = {
    "Surv": ("time", "event"),
    "Causes": ("time", "status"),
    "Interval": ("lower", "upper"),
    "Binomial": ("successes", "trials"),
}
COMPARISONS: dict[type, np.ufunc] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


def _round(x: Any, digits: float = 0) -> Any:
    return np.round(x, int(digits))


_UFUNCS = """abs sqrt cbrt square exp exp2 expm1 log log2 log10 log1p sign floor ceil sin cos tan
arcsin arccos arctan sinh cosh tanh arcsinh arctanh deg2rad rad2deg minimum maximum power hypot
arctan2 mod"""
# Each function with the numbers of arguments that it accepts. All are elementwise, so that a
# prediction never depends on which other rows are predicted with it.
_ROWWISE: dict[str, tuple[Callable[..., Any], tuple[int, ...]]] = {
    **{name: (getattr(np, name), (getattr(np, name).nin,)) for name in _UFUNCS.split()},
    "clip": (np.clip, (3,)),
    "where": (np.where, (3,)),
    "round": (_round, (1, 2)),
}
FUNCTIONS = {
    **_ROWWISE,
    **{f"np.{name}": entry for name, entry in _ROWWISE.items()},
    "exp10": (lambda x: np.power(10.0, x), (1,)),
}


def check(expression: str, context: Context) -> tuple[str, ...]:
    """Validate an expression, and return the names in it that may be columns."""
    return tuple(dict.fromkeys(names_read(parse_expression(expression), context)))


def columns_read(columns: Container[str], context: Context, *expressions: str) -> tuple[str, ...]:
    """Return the distinct ``columns`` that the expressions use."""
    names = (name for expression in expressions for name in check(expression, context))
    return tuple(name for name in dict.fromkeys(names) if name in columns)


def names_read(node: ast.expr, context: Context) -> Iterator[str]:
    """Validate a syntax tree, and yield each occurrence of a name that may be a column."""
    operands: list[ast.expr] = []
    match node:
        case ast.Name(name):
            if name not in CONSTANTS:
                yield unquote(name)
        case ast.BinOp(op=ast.BitXor()):
            raise FormulaError(f"Write a power with **, not ^, in {as_text(node)}.")
        case ast.Constant() | ast.BinOp() if not any(walk_names(node)):
            constant(node, context)
        case ast.BinOp(left, op, right) if type(op) in (*ARITHMETIC, ast.BitAnd, ast.BitOr):
            operands = [left, right]
        case ast.UnaryOp(operand=operand):
            operands = [operand]
        case ast.BoolOp(values=values):
            operands = values
        case ast.Compare(left, [ast.In() | ast.NotIn()], [choices]):
            if not isinstance(constant(choices, context), tuple):
                raise FormulaError(f"`in` needs a list, in {as_text(node)}.")
            operands = [left]
        case ast.Compare(left, ops, others) if all(type(op) in COMPARISONS for op in ops):
            operands = [left, *others]
        case ast.Call(func=ast.Name()):
            operands = _arguments(node, context)
        case _:
            raise FormulaError(
                f"{as_text(node)} is not allowed in a formula, which may hold column "
                "names, constants, arithmetic, comparisons and calls of known functions. Compute "
                "it as a column, or pass a function in context={...}."
            )
    for operand in operands:
        yield from names_read(operand, context)


def from_context(name: str | None, context: Context) -> bool:
    """Return whether ``context`` supplies a function. Terms, C and I cannot be overridden."""
    return name not in (*KINDS, "C", "I") and callable(context.get(str(name)))


def _arguments(call: ast.Call, context: Context) -> list[ast.expr]:
    name, text = str(function_name(call)), as_text(call)
    if from_context(name, context) and all(option.arg for option in call.keywords):
        given = [*call.args, *(option.value for option in call.keywords)]
        for node in given:
            if isinstance(node, ast.List | ast.Tuple):
                constant(node, context)
        return [node for node in given if not isinstance(node, ast.List | ast.Tuple)]
    if name == "C":
        return [read_factor_call(call, context).data]
    if name == "interaction":
        if call.keywords or len(call.args) < 2:
            raise FormulaError(f"{text} needs two or more factors, as in interaction(a, b).")
        return call.args
    if name in STATEFUL:
        return [read_transform_call(call, context)[0]]
    if name == "I" or name in FUNCTIONS:
        counts = (1,) if name == "I" else FUNCTIONS[name][1]
        if call.keywords or len(call.args) not in counts:
            wanted = " or ".join(map(str, counts))
            raise FormulaError(f"{name} takes {wanted} unnamed argument(s), unlike in {text}.")
        return call.args
    if name in KINDS:
        raise FormulaError(
            f"{text} is a term of its own, so it cannot be used inside an expression."
        )
    if name in RESPONSES:
        raise FormulaError(f"{text} can only be the whole response, at the start of the formula.")
    if name in MODELS:
        raise FormulaError(
            f"{name} is a model, not a term. Write y | x ~ {text}, with 1 in place of x if there "
            f"are no terms, or pass the model as family=."
        )
    known = [*FUNCTIONS, *STATEFUL, *KINDS, *RESPONSES, "C", "I", "interaction", *context]
    raise FormulaError(
        f"{shorten(name)} in {text} is not a known term or function.{function_hint(name, known)} "
        f"Pass your own functions in context={{...}}, both when fitting and when loading a model."
    )
