"""Complete the formula's terms with what only the data can show.

That is whether ``by=`` is a factor or a number, the main effects that ``by=`` and ``varying``
imply, the candidates of an interaction search, and the centring of raw powers.
"""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from drift_formula import limits
from drift_formula.data.dataset import Factor
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.table import Table, raw_column
from drift_formula.exceptions import DataError, FormulaError
from drift_formula.formula.expressions import (
    Context,
    bare_name,
    display,
    factor_source,
    function_name,
    parse_expression,
    quote,
)
from drift_formula.formula.functions import read_transform_call
from drift_formula.formula.spec import Formula, Part, TermSpec, term_label
from drift_formula.formula.term_kinds import LINEAR

# Just above the relative residual norm below which the fit drops a column as collinear.
_COLLINEAR = 6e-6


def complete_terms(formula: Formula, table: Table, dotted: bool) -> tuple[Formula, list[str]]:
    """Return the formula with its implied terms, and notes on any powers that were centred.

    ``dotted`` says whether some of its terms came from a dot.
    """
    parts, notes = {}, []
    for name, part in formula.parts.items():
        part, centred = _centre_powers(_with_main_effects(part, formula, table), table)
        parts[name] = _with_candidates(part, table, dotted)
        notes += centred
    return replace(formula, parts=parts), list(dict.fromkeys(notes))


def with_numeric_by(formula: Formula, table: Table) -> Formula:
    """Mark each ``by=`` variable that has too many distinct numbers to be a factor."""

    def marked(spec: TermSpec) -> TermSpec:
        if spec.by is None or spec.numeric_by:
            return spec
        name = bare_name(spec.by)
        if name is not None and name in table.schema:
            values = table.series(name)
            numeric = values.dtype.kind in "iufMm" or table.schema[name].kind != "factor"
        else:
            data = ModelFrame.complete(table, spec.by)
            numeric = not isinstance(data.value(spec.by), Factor)
            values = pd.Series(data.numbers(spec.by) if numeric else [])
        many = numeric and values.nunique() > limits.MAX_NUMERIC_BY
        return replace(spec, numeric_by=many)

    parts = {
        name: replace(part, special=tuple(map(marked, part.special)))
        for name, part in formula.parts.items()
    }
    return replace(formula, parts=parts)


def numeric_by_notes(formula: Formula, table: Table) -> Iterator[str]:
    """Yield a note for each numeric ``by=`` variable. Raise if one is a date."""
    for by in dict.fromkeys(str(spec.by) for spec in formula.special if spec.numeric_by):
        column = table.schema.get(bare_name(by) or "")
        if column and column.kind == "date":
            raise DataError(
                f"by={by} would multiply by a date, which has no natural zero. Use the days since "
                f'some date, as in by={by} - "2020-01-01", or treat it as a factor with '
                f"by=C({by})."
            )
        yield (
            f"by={by} is read as a number, so the term is its varying coefficient. If it holds "
            f"codes of levels, write by=C({by})."
        )


def _with_main_effects(part: Part, formula: Formula, table: Table) -> Part:
    """Add the main effects that ``by=`` and ``varying`` imply.

    A variable that is used both as a number and as a factor becomes ``C(x)`` in the second use, so
    that the two have different keys in ``Dataset.variables``.
    """
    uses = [(x, spec.traits) for spec in formula.special for x in spec.arguments]
    as_number = {x for x, kind in uses if not (kind.groups or kind.lagged)}
    as_number |= {str(spec.by) for spec in formula.special if spec.numeric_by}
    in_flow = {x for x, kind in uses if kind.enters == "flow"}
    linear, labels, special = list(part.linear), list(part.labels), []
    for spec in part.special:
        added = None
        by = None if spec.numeric_by else spec.by
        if by and factor_source(by) not in map(factor_source, in_flow):
            added = _main_effect(spec, linear, table)
        elif spec.traits.varies and spec.arguments not in linear:
            added = spec.arguments[0]
        if added:
            linear.insert(sum(len(term) == 1 for term in linear), (added,))
            labels.insert(labels.index(spec.label), display(added))
        changes: dict[str, Any] = {}
        if by in as_number:
            changes["by"] = f"C({spec.by})"
        if spec.traits.groups:
            changes["arguments"] = tuple(f"C({x})" if x in as_number else x for x in spec.arguments)
        special.append(replace(spec, **changes))
    return Part(tuple(linear), tuple(special), tuple(labels), part.intercept)


def _main_effect(spec: TermSpec, linear: list[tuple[str, ...]], table: Table) -> str | None:
    """Return the main effect of a term's ``by`` factor, or None if the part has it already."""
    by = str(spec.by)
    data = ModelFrame.complete(table, by)
    name, value = bare_name(by), data.value(by)
    numeric = not isinstance(value, Factor)
    if name is not None and name in table.schema:
        numeric |= raw_column(table.frame, name).dtype.kind in "iufMm"
    count = len(value.levels) if isinstance(value, Factor) else len(pd.unique(data.numbers(by)))
    main = [term[0] for term in linear if len(term) == 1]
    if any(factor_source(item) == factor_source(by) and item != by for item in main):
        return None
    if by in main and (isinstance(value, Factor) or count <= 2):
        return None
    return f"C({by})" if numeric else by


def _with_candidates(part: Part, table: Table, dotted: bool) -> Part:
    """Give the part's interaction search the variables of the other terms as its arguments.

    A variable with a shape constraint is excluded, because an interaction could violate it. A
    ``dotted`` formula is meant for any table, so it may leave nothing to pair.
    """
    searches = [spec for spec in part.special if spec.traits.finds]
    if not searches:
        return part
    if len(searches) > 1:
        raise FormulaError(
            f"A part takes one search for interactions. Keep {searches[0].label} or "
            f"{searches[1].label}."
        )
    found: dict[frozenset[str], str] = {}
    for spec in sorted(part.terms, key=lambda spec: part.labels.index(spec.label)):
        if spec.traits.enters == "columns" and not (spec.traits.lagged or spec.traits.random):
            for variable in _variables(spec, table):
                found.setdefault(frozenset(table.reads(variable)), variable)
    for spec in (spec for spec in part.special if spec.shape):
        found.pop(frozenset(table.reads(*spec.arguments)), None)
    if len(found) < (1 if dotted else 2):
        raise FormulaError(
            f"{searches[0].label} pairs the variables of the other terms in its part, and there "
            f"are fewer than two. Write nb(.) + {searches[0].label} for all columns."
        )
    search = replace(searches[0], arguments=tuple(found.values()))
    return replace(part, special=tuple(search if s.traits.finds else s for s in part.special))


def _variables(spec: TermSpec, table: Table) -> Iterator[str]:
    """Yield a term's variables. For a linear term, which may be a basis, yield its raw columns."""
    for expression in spec.expressions:
        source = factor_source(expression)
        column = table.schema.get(bare_name(source) or "")
        if column and column.kind == "array":
            continue
        if source != expression or expression in spec.grouping:
            yield source if column and column.kind == "factor" else f"C({source})"
        elif spec.traits is LINEAR:
            yield from map(quote, table.reads(expression))
        else:
            yield expression


def _centre_powers(part: Part, table: Table) -> tuple[Part, list[str]]:
    """Rewrite ``I(x**3)`` as ``I((x - c)**3)`` if it is numerically collinear with lower powers.

    This happens for a variable far from zero, such as a year, and also to ``poly(x, 3, raw=True)``.
    It is done only if all lower powers are present, since only then is the model unchanged. Return
    the part, and notes for the summary.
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
        except DataError:  # It is raised again later, unless those rows are dropped.
            continue
        if len(x) <= max(powers) or _unexplained_share(x, max(powers)) > _COLLINEAR:
            continue
        centre = round((x[0] + x[-1]) / 2, 1 - int(np.log10(x[-1] - x[0]) // 1))
        shifted = ast.unparse(parse_expression(f"({base}) - {centre:.15g}"))
        moved = {
            x: _shift(shifted, orders)
            for x, (of, orders) in items.items()
            if of == base and orders != {1}
        }
        linear = tuple(tuple(moved.get(item, item) for item in term) for term in part.linear)
        renamed = dict(zip(map(term_label, part.linear), map(term_label, linear), strict=True))
        labels = tuple(renamed.get(label, label) for label in part.labels)
        part = replace(part, linear=linear, labels=labels)
        notes.append(
            f"The powers of {base} are nearly collinear, so they were replaced by powers of "
            f"{shifted}. The model is the same."
        )
    return part, notes


def _as_powers(expression: str, context: Context) -> tuple[str, set[int]]:
    """Return the base and degrees: ``x`` and {3} for ``I(x**3)``, {1, 2, 3} for a raw cubic.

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
    """Return the base and the degree of a power, however it is written."""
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
    """Return whether each power comes with all lower ones, multiplied by the same variables."""
    degrees: dict[frozenset[str], set[int]] = defaultdict(set)
    if part.intercept:
        degrees[frozenset()].add(0)
    for term in part.linear:
        each = {item: _as_powers(item, context) for item in term}
        orders = {item: powers for item, (of, powers) in each.items() if of == base}
        if len(orders) > 1:
            return False
        degrees[frozenset(term).difference(orders)] |= next(iter(orders.values()), {0})
    return all(max(each) < 2 or len(each) > max(each) for each in degrees.values())


def _unexplained_share(x: np.ndarray, degree: int) -> float:
    """Return the relative norm of the highest power's residual on the lower powers."""
    powers = np.vander(x / np.abs(x).max(), degree + 1, increasing=True)
    last = np.linalg.qr(powers).R[1:, -1]
    return float(abs(last[-1]) / np.linalg.norm(last))
