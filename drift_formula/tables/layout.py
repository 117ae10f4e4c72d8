"""The description of a printed table, which every format shares, and its plain text.

Summaries and tables of models both build a `Table`. ``export.py`` renders it as HTML or Markdown,
and ``latex.py`` as LaTeX.
"""

import math
import re
import textwrap
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Literal, NamedTuple

# In characters. A terminal or a notebook shows a line of 120, which holds two or three models
# beside labels of 36.
_LINE_WIDTH, _LABEL_WIDTH = 120, 36
_NARROWEST_PROSE = 60  # so that the notes under a narrow table stay readable
_NARROWEST_GAP, _WIDEST_GAP = 2, 6  # a wider gap between columns makes a row hard to follow
_NUMBER = re.compile(r"[<>]?-?(\d+(\.\d*)?(e[-+]\d+)?|inf)")


class Column(NamedTuple):
    """A column's header, and the kind of cell that it holds, which decides the alignment.

    A ``number`` is aligned at its decimal point. An ``estimate`` is a value that may be followed by
    its confidence interval in brackets. ``text`` is aligned left, and may wrap.
    """

    header: str
    kind: Literal["number", "estimate", "text"] = "number"


@dataclass(frozen=True)
class Row:
    """A label and a cell for each column.

    A row that is ``indented`` belongs to the row above it, as a level does to its factor. A
    ``section`` row is the heading of the rows below it.
    """

    label: str
    cells: tuple[str, ...]
    indented: bool = False
    section: bool = False


@dataclass(frozen=True)
class Table:
    """A table whose numbers have been rounded and formatted, and whose text is not yet escaped.

    Attributes
    ----------
    caption : str
    columns : tuple of Column
        The columns to the right of the row labels.
    body : tuple of Row
    footer : tuple of Row
        Rows under a rule, such as the number of observations.
    groups : tuple of str
        If there are any, the columns form groups of equal size, one for each model, and these are
        their headings. The heading of a single model may be empty.
    """

    caption: str
    columns: tuple[Column, ...]
    body: tuple[Row, ...]
    footer: tuple[Row, ...] = ()
    groups: tuple[str, ...] = ()

    @property
    def rows(self) -> tuple[Row, ...]:
        return (*self.body, *self.footer)

    @property
    def headers(self) -> list[str]:
        return [column.header for column in self.columns]

    @property
    def group_size(self) -> int:
        """The number of columns in a group. In a table without groups, each stands alone."""
        return len(self.columns) // len(self.groups) if self.groups else 1

    def grouped(self, cells: Sequence[str]) -> list[Sequence[str]]:
        """Return the cells of one row, divided into their groups."""
        return [cells[at : at + self.group_size] for at in range(0, len(cells), self.group_size)]

    def decimal_padding(self) -> list[list[int]]:
        """Return for each cell of each row the blanks after it that align the decimal points."""
        columns = []
        for position, column in enumerate(self.columns):
            cells = [row.cells[position] for row in self.rows]
            tails = {
                cell: len(cell) - cell.index(".") if "." in cell else 0
                for cell in cells
                if column.kind == "number" and is_number(cell)
            }
            longest = max(tails.values(), default=0)
            columns.append([longest - tails.get(cell, longest) for cell in cells])
        return [[column[row] for column in columns] for row in range(len(self.rows))]

    def split(self, widths: Sequence[float], available: float) -> list["Table"]:
        """Return the fewest tables in which groups of these widths fit, as even as possible."""

        def runs(longest: int) -> list[tuple[int, int]]:
            starts, used = [0], 0.0
            for position, width in enumerate(widths):
                if position and (used + width > available or position - starts[-1] == longest):
                    starts, used = [*starts, position], 0.0
                used += width
            return list(pairwise([*starts, len(widths)]))

        fewest = runs(len(widths))
        even = runs(math.ceil(len(widths) / len(fewest)))
        return [self._part(start, stop) for start, stop in min(even, fewest, key=len)]

    def _part(self, start: int, stop: int) -> "Table":
        """Return some of the groups, without the rows that only the other models have."""
        chosen = slice(start * self.group_size, stop * self.group_size)

        def rows(all_rows: Sequence[Row]) -> tuple[Row, ...]:
            kept: list[Row] = []
            for row in reversed(all_rows):
                if any(row.cells[chosen]) or not self.groups or (kept and heads(row, kept[-1])):
                    kept.append(replace(row, cells=row.cells[chosen]))
            return tuple(reversed(kept))

        columns, groups = self.columns[chosen], self.groups[start:stop]
        return Table(self.caption, columns, rows(self.body), rows(self.footer), groups)


def heads(row: Row, following: Row) -> bool:
    """Return whether a row is the heading of the one that follows it."""
    return not following.section and (row.section or (following.indented and not row.indented))


def is_number(cell: str) -> bool:
    """Return whether a cell is a number, or a bound such as ``<0.001``."""
    return _NUMBER.fullmatch(cell) is not None


def split_estimate(cell: str) -> tuple[str, str]:
    """Return the value in an estimate's cell, and its interval with the brackets, if it has one."""
    value, bracket, interval = cell.partition(" (")
    return value, bracket.strip() + interval


def with_minus_signs(cell: str, column: Column) -> str:
    """Return a cell in which the hyphen of each negative number is a true minus sign."""
    if column.kind == "estimate" or is_number(cell):
        return re.sub(r"-(?=\d|inf)", "\N{MINUS SIGN}", cell)
    return cell


def text_width(text: str) -> int:
    """Return the number of columns that the longest line of a text takes in a terminal."""
    if text.isascii():
        return max(map(len, text.split("\n")))
    return max(
        len(line)
        + sum(unicodedata.east_asian_width(character) in "WF" for character in line)
        - sum(unicodedata.combining(character) > 0 for character in line)
        for line in text.split("\n")
    )


def wrapped(text: str, width: int, first: str = "", rest: str = "  ") -> list[str]:
    """Return the lines of a text, broken only at spaces. ``first`` and ``rest`` indent them."""
    return textwrap.wrap(
        text,
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


def text_table(table: Table, width: int = 0, notes: Iterable[str] = ()) -> str:
    """Return a table as plain text, spread out to ``width`` characters if it is narrower.

    In a table of models, long labels wrap, and the models that do not fit continue below.
    """
    labels = max(text_width(line) for row in table.rows for line in _label_lines(table, row))
    parts = [table]
    if table.groups:
        widths = [text_width(lines[0]) for lines in _group_lines(table, _NARROWEST_GAP)]
        parts = table.split(widths, _LINE_WIDTH - labels)
    body = "\n\n".join(_text_part(part, labels, width) for part in parts)
    prose_width = max(_NARROWEST_PROSE, text_width(body))
    lines = [*wrapped(table.caption, prose_width, rest=""), body]
    return "\n".join(lines + [line for note in notes for line in wrapped(note, prose_width)])


def _label_lines(table: Table, row: Row) -> list[str]:
    margin = "  " if row.indented else ""
    if not table.groups:
        return [margin + row.label]
    lines = textwrap.wrap(
        row.label, _LABEL_WIDTH, initial_indent=margin, subsequent_indent=margin + " "
    )
    return lines or [""]


def _text_part(table: Table, label_width: int, width: int) -> str:
    cells_width = sum(text_width(lines[0]) for lines in _group_lines(table, 0))
    gap = (width - label_width - cells_width) // max(len(table.columns), 1)
    groups = _group_lines(table, min(max(gap, _NARROWEST_GAP), _WIDEST_GAP))
    headings, header, *rows = (
        "".join(lines[at] for lines in groups) for at in range(2 + len(table.rows))
    )
    label_width = max(label_width, width - text_width(header))
    rule = "-" * (label_width + text_width(header))
    lines = [rule, " " * label_width + headings] if any(table.groups) else [rule]
    lines.append(" " * label_width + header)
    for position, (row, cells) in enumerate(zip(table.rows, rows, strict=True)):
        if position in (0, len(table.body)):
            lines.append(rule)
        elif row.section:
            lines.append("")
        label, *continuation = _label_lines(table, row)
        lines += [label + _blanks(label, label_width) + cells, *continuation]
    return "\n".join(line.rstrip() for line in [*lines, rule])


def _group_lines(table: Table, gap: int) -> list[list[str]]:
    """Return each group's heading, header and rows, all equally wide, with the gap before them."""
    padding, size, groups = table.decimal_padding(), table.group_size, []
    margin = " " * (gap + 1 if table.groups else gap)
    for start in range(0, len(table.columns), size):
        columns = (_column_lines(table, at, padding) for at in range(start, start + size))
        lines = [table.groups[start // size] if table.groups else ""]
        lines += [(" " * gap).join(cells) for cells in zip(*columns, strict=True)]
        width = max(map(text_width, lines))
        groups.append([margin + line + _blanks(line, width) for line in lines])
    return groups


def _column_lines(table: Table, position: int, padding: list[list[int]]) -> list[str]:
    """Return a column's header and cells, all equally wide. Intervals align at their brackets."""
    column = table.columns[position]
    cells = [
        row.cells[position] + " " * blanks[position]
        for row, blanks in zip(table.rows, padding, strict=True)
    ]
    if column.kind == "estimate":
        pairs = [split_estimate(cell) for cell in cells]
        indent = max((len(value) for value, interval in pairs if interval), default=0)
        cells = [
            f"{value:>{indent}} {interval}" if interval else value for value, interval in pairs
        ]
    lines = [column.header, *cells]
    width = max(map(text_width, lines))
    if column.kind == "number":
        return [_blanks(line, width) + line for line in lines]
    return [line + _blanks(line, width) for line in lines]


def _blanks(text: str, width: int) -> str:
    return " " * (width - text_width(text))
