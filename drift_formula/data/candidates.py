"""The variables among which ``interactions(k)`` looks for pairs."""

from collections.abc import Iterator
from dataclasses import replace

from drift_formula.data.table import Table
from drift_formula.exceptions import FormulaError
from drift_formula.formula.expressions import bare_name, factor_source, quote
from drift_formula.formula.spec import Part, TermSpec
from drift_formula.formula.term_kinds import LINEAR


def with_candidates(part: Part, table: Table, dotted: bool) -> Part:
    """The part, whose search has for its arguments each variable of the other terms, once.

    One that has a ``shape`` is left out, as a pair could undo that. A ``dotted`` formula is
    written for any table, so it may leave nothing to pair.
    """
    searches = [spec for spec in part.special if spec.traits.finds]
    if not searches:
        return part
    if len(searches) > 1:
        raise FormulaError(f"A part takes one search. Keep {searches[0].label} or the other.")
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
    """As the term reads them. A linear one may make several columns, so it gives the raw ones."""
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
