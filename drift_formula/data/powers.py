"""Powers of a variable far from zero, such as a year, which rounding cannot tell apart."""

import ast
import dataclasses
from collections import defaultdict

import numpy as np

from drift_formula.data.evaluate import ModelFrame
from drift_formula.data.table import Table
from drift_formula.exceptions import DataError
from drift_formula.formula.coding import read_transform_call
from drift_formula.formula.expressions import function_name, parse_expression
from drift_formula.formula.options import Context
from drift_formula.formula.spec import Part, term_label

# Just above the share of its length that a column must have of its own to stay in the fit.
LEAST_SHARE = 6e-6


def centre_powers(part: Part, table: Table) -> tuple[Part, list[str]]:
    """Write ``I(x**3)`` as ``I((x - c)**3)`` where it would be lost, with a note that says so.

    Likewise ``poly(x, 3, raw=True)``. It is the same model only if all lower powers are there too.
    """
    items = {item: _as_powers(item, table.context) for term in part.linear for item in term}
    degrees: dict[str, set[int]] = defaultdict(set)
    for base, powers in items.values():
        degrees[base] |= powers
    notes = []
    for base, powers in degrees.items():
        if max(powers) == 1 or not _has_lower_powers(part, base, table.context):
            continue
        try:
            x = np.unique(ModelFrame.complete(table, base).numbers(base))
        except DataError:  # which is raised again if those rows are not dropped
            continue
        if len(x) <= max(powers) or _own_share(x, max(powers)) > LEAST_SHARE:
            continue
        centre = round((x[0] + x[-1]) / 2, 1 - int(np.log10(x[-1] - x[0]) // 1))
        shifted = ast.unparse(parse_expression(f"({base}) - {centre:.15g}"))
        moved = {
            x: _shift(shifted, own) for x, (of, own) in items.items() if of == base and own != {1}
        }
        linear = tuple(tuple(moved.get(item, item) for item in term) for term in part.linear)
        renamed = dict(zip(map(term_label, part.linear), map(term_label, linear), strict=True))
        labels = tuple(renamed.get(label, label) for label in part.labels)
        part = dataclasses.replace(part, linear=linear, labels=labels)
        notes.append(
            f"The powers of {base} are too alike to be told apart, so they were taken of "
            f"{shifted}. The model is the same."
        )
    return part, notes


def _as_powers(expression: str, context: Context) -> tuple[str, set[int]]:
    """``x`` and {3} for ``I(x**3)``, or {1, 2, 3} for ``poly(x, 3, raw=True)``.

    Any other expression is its own first power.
    """
    node = parse_expression(expression)
    if isinstance(node, ast.Call) and function_name(node) == "poly" and "poly" not in context:
        base, options = read_transform_call(node, context)
        if options.get("raw"):
            return ast.unparse(base), set(range(1, options.get("degree", 1) + 1))
    inner = node.args[0] if isinstance(node, ast.Call) and function_name(node) == "I" else node
    name, degree = _as_power(inner, context)
    return name if degree > 1 else expression, {degree}


def _as_power(node: ast.expr, context: Context) -> tuple[str, int]:
    """The base and the degree of a power, however it is spelt."""
    function = None if function_name(node) in context else function_name(node)
    match node, (function or "").removeprefix("np."):
        case (ast.BinOp(base, ast.Pow(), ast.Constant(int(degree))), _) | (
            ast.Call(args=[base, ast.Constant(int(degree))]),
            "power",
        ) if degree > 1:
            return ast.unparse(base), degree
        case ast.Call(args=[base]), "square":
            return ast.unparse(base), 2
        case ast.BinOp(left, ast.Mult(), right), _:
            (first, a), (second, b) = _as_power(left, context), _as_power(right, context)
            if first == second:
                return first, a + b
    return ast.unparse(node), 1


def _shift(shifted: str, powers: set[int]) -> str:
    if len(powers) > 1:
        return f"poly({shifted}, {max(powers)}, raw=True)"
    return f"I(({shifted}) ** {max(powers)})"


def _has_lower_powers(part: Part, base: str, context: Context) -> bool:
    """Whether each power has all lower ones beside it, in products with the same other factors."""
    degrees: dict[frozenset[str], set[int]] = defaultdict(set)
    if part.intercept:
        degrees[frozenset()].add(0)
    for term in part.linear:
        each = {item: _as_powers(item, context) for item in term}
        own = {item: powers for item, (of, powers) in each.items() if of == base}
        if len(own) > 1:
            return False
        degrees[frozenset(term).difference(own)] |= next(iter(own.values()), {0})
    return all(max(each) < 2 or len(each) > max(each) for each in degrees.values())


def _own_share(x: np.ndarray, degree: int) -> float:
    """How much of the highest power's spread the lower ones leave unexplained."""
    powers = np.vander(x / np.abs(x).max(), degree + 1, increasing=True)
    last = np.linalg.qr(powers).R[1:, -1]
    return float(abs(last[-1]) / np.linalg.norm(last))
