"""Matching the terms and levels of several models, so that each has one row in the table."""

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from drift_formula.exceptions import FormulaError
from drift_formula.formula.spelling import listing, suggest
from drift_formula.model_table.columns import ModelColumn
from drift_formula.tables.term_rows import Block, Entry
from drift_formula.tables.wording import Labels, lookup_key

# The same term in each model, with None where a model does not have it.
Shared = list[Block | None]


@dataclass(frozen=True)
class Row:
    """A labelled row, with an entry for each model that has it.

    ``level`` is None in a term's own row. ``part`` is empty for the counts under the terms.
    """

    part: str
    term: str
    level: str | None
    entries: tuple[Entry | None, ...]

    @property
    def of_further_parameter(self) -> bool:
        """Whether the row belongs to a parameter after the location, such as the scale."""
        return self.part not in ("", "location")


def _first(blocks: Shared) -> tuple[int, Block]:
    """Return the position of the first model that has the term, and its rows."""
    return next((model, block) for model, block in enumerate(blocks) if block is not None)


def share_terms(columns: Sequence[ModelColumn]) -> list[Shared]:
    """Return the terms in order of first appearance, with those of the same variables together.

    Terms are matched by meaning and not by spelling: ``a:b`` shares the row of ``b:a``, and
    ``s(x)`` that of ``nb(x)``.
    """
    groups: dict[Hashable, dict[Hashable, Shared]] = {}
    for model, column in enumerate(columns):
        seen = Counter[Hashable]()
        for block in column.blocks:
            place, kind = (block.part, frozenset(block.variables)), (block.nature, block.by)
            seen[place, kind] += 1
            group = groups.setdefault(place, {})
            group.setdefault((kind, seen[place, kind]), [None] * len(columns))[model] = block
    shared = [blocks for group in groups.values() for blocks in group.values()]
    return sorted(shared, key=lambda blocks: bool(_first(blocks)[1].variables))


def choose_terms(
    shared: Sequence[Shared], columns: Sequence[ModelColumn], wanted: Sequence[str]
) -> list[Shared]:
    """Return the terms that have one of these names or use a column of that name, in order."""
    known: list[set[str]] = []
    for blocks in shared:
        known.append(set())
        for block, column in zip(blocks, columns, strict=True):
            if block is not None:
                known[-1] |= {block.label, block.entries[0].name, *block.variables}
                if block.variables:
                    known[-1] |= {*column.encoder.columns(block.part, block.label)}
    chosen: list[int] = []
    for name in wanted:
        found = [at for at, names in enumerate(known) if lookup_key(name) in map(lookup_key, names)]
        if not found:
            terms = [*dict.fromkeys(_first(blocks)[1].entries[0].name for blocks in shared)]
            raise FormulaError(
                f"No model has a term {name!r} to show.{suggest(str(name), set().union(*known))} "
                f"The terms are {listing(terms, 20) or 'none'}."
            )
        chosen += found
    return [shared[at] for at in dict.fromkeys(chosen)]


def _details(blocks: Shared) -> list[list[Entry | None]]:
    """Return a row for each level of a term that any model has.

    A level that the earlier models lack is placed before the level that follows it.
    """
    order: list[Hashable] = []
    found: dict[Hashable, list[Entry | None]] = {}
    for model, block in enumerate(blocks):
        new: list[Hashable] = []
        for entry in block.entries[1:] if block else ():
            if (key := frozenset(entry.levels)) not in found:
                new.append(key)
            elif new:
                at = order.index(key)
                order[at:at], new = new, []
            found.setdefault(key, [None] * len(blocks))[model] = entry
        order += new
    return [found[key] for key in order]


def align(
    shared: Sequence[Shared], columns: Sequence[ModelColumn], labels: Labels
) -> Iterator[Row]:
    """Yield the labelled rows of the location, followed by those of each other parameter."""
    printed, parts = set(), [part for column in columns for part in column.encoder.parts]
    for blocks in sorted(shared, key=lambda blocks: parts.index(_first(blocks)[1].part)):
        model, first = _first(blocks)
        spellings = (labels.of(b.entries[0].name, b.label) for b in blocks if b is not None)
        term = next(filter(None, spellings), labels.term(first, columns[model].encoder.schema))
        if (first.part, term) in printed:
            term += f" [{first.label}]"
        printed.add((first.part, term))
        row = Row(first.part, term, None, tuple(b.entries[0] if b else None for b in blocks))
        yield row
        for entries in _details(blocks):
            level = labels.detail([entry for entry in entries if entry is not None])
            yield replace(row, level=level, entries=tuple(entries))
