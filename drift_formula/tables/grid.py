"""A table of models as it is printed, and its plain text."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass, replace

from drift_formula.tables.latex import even_runs
from drift_formula.tables.typesetting import text_width

# In characters: a line and its labels at the most, the notes at the least, and between models.
_LINE, _LABELS, _NOTES, _BETWEEN = 120, 36, 60, 3


@dataclass(frozen=True)
class Cell:
    """What one model has in one row. ``limits`` are in their brackets."""

    value: str = ""
    limits: str = ""
    pvalue: str = ""

    @property
    def estimate(self) -> str:
        return f"{self.value} {self.limits}".strip()


@dataclass(frozen=True)
class Line:
    """A ``title`` opens a section, and the ``detail`` of a term is indented under it."""

    label: str
    cells: tuple[Cell, ...]
    detail: bool = False
    title: bool = False

    @property
    def filled(self) -> bool:
        return any(cell != Cell() for cell in self.cells)


@dataclass(frozen=True)
class Grid:
    """``names`` and ``headers`` have an entry per model. A lone model's name may be empty."""

    caption: str
    names: tuple[str, ...]
    headers: tuple[Cell, ...]
    body: tuple[Line, ...]
    totals: tuple[Line, ...]
    notes: tuple[str, ...]

    @property
    def pvalues(self) -> bool:
        return bool(self.headers[0].pvalue)

    @property
    def lines(self) -> tuple[Line, ...]:
        return (*self.body, *self.totals)

    def of_models(self, run: slice) -> "Grid":
        """Some of the models, without the rows that only the others have."""
        body, totals = (
            [replace(line, cells=line.cells[run]) for line in lines]
            for lines in (self.body, self.totals)
        )
        kept: list[Line] = []
        for line in reversed(body):
            heads = bool(kept) and (line.title or (kept[-1].detail and not line.detail))
            if heads or line.filled:
                kept.append(line)
        counts = tuple(line for line in totals if line.filled)
        names, headers = self.names[run], self.headers[run]
        return replace(self, names=names, headers=headers, body=(*reversed(kept),), totals=counts)

    def column(self, model: int) -> list[Cell]:
        """A model's cells, from its header down."""
        return [self.headers[model], *(line.cells[model] for line in self.lines)]

    def texts(self, cells: Sequence[Cell]) -> list[str]:
        """A row's cells on one line: each estimate with its limits, then any p-value."""
        return [text for cell in cells for text in (cell.estimate, cell.pvalue)[: 1 + self.pvalues]]


def as_text(grid: Grid) -> str:
    """Models that do not fit on the line go on below."""
    first = max(text_width(text) for line in grid.lines for text in _wrapped(line))
    widths = [_BETWEEN + text_width(_text_column(grid, at)[0]) for at in range(len(grid.names))]
    parts = [_text_part(grid.of_models(run), first) for run in even_runs(widths, _LINE - first)]
    longest = max(_NOTES, *(part.index("\n") for part in parts))
    notes = [textwrap.fill(note, longest, subsequent_indent="  ") for note in grid.notes]
    caption = textwrap.fill(grid.caption, longest)
    return "\n".join(filter(None, [caption, "\n\n".join(parts), *notes]))


def _wrapped(line: Line) -> list[str]:
    margin = "  " * line.detail
    return textwrap.wrap(
        line.label, _LABELS, initial_indent=margin, subsequent_indent=margin + " "
    ) or [""]


def _text_part(grid: Grid, first: int) -> str:
    columns = (_text_column(grid, model) for model in range(len(grid.names)))
    names, header, *rows = (
        "".join(" " * _BETWEEN + text for text in row) for row in zip(*columns, strict=True)
    )
    rule = "-" * (first + text_width(header))
    lines = [rule, *[" " * first + names] * any(grid.names), " " * first + header]
    for position, (line, row) in enumerate(zip(grid.lines, rows, strict=True)):
        label, *rest = _wrapped(line)
        lines += [rule] if position in (0, len(grid.body)) else [""] * line.title
        lines += [_left(label, first) + row, *rest]
    return "\n".join(line.rstrip() for line in [*lines, rule])


def _left(text: str, width: int) -> str:
    return text + " " * (width - text_width(text))


def _text_column(grid: Grid, model: int) -> list[str]:
    """The model's name and then its cells, all of one width, with the brackets in line."""
    header, *cells = grid.column(model)
    indent = max((len(cell.value) for cell in cells if cell.limits), default=0)
    estimates = [header.estimate]
    estimates += [f"{c.value:>{indent}} {c.limits}" if c.limits else c.value for c in cells]
    tests = [cell.pvalue for cell in (header, *cells)]
    left, right = max(map(text_width, estimates)), (2 + max(map(len, tests))) * grid.pvalues
    rows = [_left(a, left) + b.rjust(right) for a, b in zip(estimates, tests, strict=True)]
    name = grid.names[model]
    return [_left(text, max(left + right, text_width(name))) for text in (name, *rows)]
