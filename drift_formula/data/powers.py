"""Powers of a variable far from zero, such as a year, which rounding cannot tell apart."""

import ast
import dataclasses
from collections import defaultdict

import numpy as np

from drift_formula.data.evaluate import ModelFrame
from drift_formula.data.table import Table
from drift_formula.exceptions import DataError
from drift_formula.formula.expressions import function_name, parse_expression
from drift_formula.formula.spec import Part, term_label

# Just above the share of its length that a column must have of its own to stay in the fit.
LEAST_SHARE = 6e-6


def centre_powers(part: Part, table: Table) -> tuple[Part, list[str]]:
    """Write ``I(x**3)`` as ``I((x - c)**3)`` where it would be lost, with a note that says so.

    That is the same model only if every lower power is there too.
    """
    degrees: dict[str, set[int]] = defaultdict(set)
    for base, degree in (_as_power(item) for term in part.linear for item in term):
        degrees[base].add(degree)
    notes = []
    for base, powers in degrees.items():
        if max(powers) == 1 or not _has_lower_powers(part, base):
            continue
        try:
            x = np.unique(ModelFrame.complete(table, base).numbers(base))
        except DataError:  # which is raised again if those rows are not dropped
            continue
        if len(x) <= max(powers) or _own_share(x, max(powers)) > LEAST_SHARE:
            continue
        centre = round((x[0] + x[-1]) / 2, 1 - int(np.log10(x[-1] - x[0]) // 1))
        shifted = ast.unparse(parse_expression(f"({base}) - {centre:.15g}"))
        linear = tuple(tuple(_shift(item, base, shifted) for item in term) for term in part.linear)
        renamed = dict(zip(map(term_label, part.linear), map(term_label, linear), strict=True))
        labels = tuple(renamed.get(label, label) for label in part.labels)
        part = dataclasses.replace(part, linear=linear, labels=labels)
        notes.append(
            f"The powers of {base} are too alike to be told apart, so they were taken of "
            f"{shifted}. The model is the same."
        )
    return part, notes


def _as_power(expression: str) -> tuple[str, int]:
    """``x`` and 3 for ``I(x**3)``. Any other expression is its own first power."""
    node = parse_expression(expression)
    match node.args[0] if isinstance(node, ast.Call) and function_name(node) == "I" else node:
        case ast.BinOp(base, ast.Pow(), ast.Constant(int(degree))) if degree > 1:
            return ast.unparse(base), degree
    return expression, 1


def _shift(expression: str, base: str, shifted: str) -> str:
    own, degree = _as_power(expression)
    return f"I(({shifted}) ** {degree})" if own == base and degree > 1 else expression


def _has_lower_powers(part: Part, base: str) -> bool:
    """Whether each power has all lower ones beside it, in products with the same other factors."""
    degrees: dict[frozenset[str], set[int]] = defaultdict(set)
    if part.intercept:
        degrees[frozenset()].add(0)
    for term in part.linear:
        own = {item: _as_power(item)[1] for item in term if _as_power(item)[0] == base}
        if len(own) > 1:
            return False
        degrees[frozenset(term).difference(own)].add(sum(own.values()))
    return all(max(each) < 2 or len(each) > max(each) for each in degrees.values())


def _own_share(x: np.ndarray, degree: int) -> float:
    """How much of the highest power's spread the lower ones leave unexplained."""
    powers = np.vander(x / np.abs(x).max(), degree + 1, increasing=True)
    last = np.linalg.qr(powers).R[1:, -1]
    return float(abs(last[-1]) / np.linalg.norm(last))
