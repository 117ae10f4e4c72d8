"""Groups of several factors. In ``re`` and ``strata``, ``a/b`` and ``a:b`` are not arithmetic."""

import ast
import re

from drift_formula.exceptions import FormulaError
from drift_formula.formula.constants import Context
from drift_formula.formula.expressions import as_text, function_name, parse_expression, walk_names
from drift_formula.formula.term_kinds import KINDS

_FACTOR = r"\s*[A-Za-z_]\w*(?:\([^()]*\))?\s*"
_GROUPING = "|".join(name for name, kind in KINDS.items() if kind.groups)
_COMBINED = re.compile(rf"\b({_GROUPING})\(({_FACTOR}(?:[:/]{_FACTOR})+)\)")


def expand_nesting(masked: str) -> str:
    """Spell out the combinations of factors, which Python's syntax lacks.

    >>> expand_nesting("re(a/b) + strata(c:d)")
    '(re(a) + re(interaction(a,b))) + strata(c,d)'
    """

    def spelt_out(match: re.Match[str]) -> str:
        name, steps = match[1], match[2].replace(":", ",").split("/")
        if KINDS[name].count is None:
            return f"{name}({','.join(steps)})"
        depths = (",".join(steps[: depth + 1]) for depth in range(len(steps)))
        terms = (f"{name}(interaction({g}))" if "," in g else f"{name}({g})" for g in depths)
        return f"({' + '.join(terms)})"

    return _COMBINED.sub(spelt_out, masked)


def combined(expression: str) -> list[str]:
    """The factors of ``interaction(a, b)``, or any other expression alone."""
    node = parse_expression(expression)
    if isinstance(node, ast.Call) and function_name(node) == "interaction":
        return [ast.unparse(argument) for argument in node.args]
    return [expression]


def refuse_arithmetic(expression: str, label: str, context: Context) -> None:
    """Sums and products of two columns of codes merge groups that have nothing in common."""
    match parse_expression(expression):
        case ast.BinOp(left, ast.Add() | ast.Mult() | ast.Div(), right) as node:
            if all(set(walk_names(side)) - set(context) for side in (left, right)):
                raise FormulaError(
                    f"{label} would group rows by the number {as_text(node)}. Write re(a) + re(b) "
                    "for crossed groups, re(a/b) for nested ones, strata(a, b) or "
                    "by=interaction(a, b) for each combination, and I(...) for arithmetic."
                )
