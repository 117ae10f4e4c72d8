"""A table as HTML, Markdown, CSV or Excel."""

import csv
import html
import io
import re
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import pandas as pd

from drift_formula.tables.layout import Row, Table, with_minus_signs

# Styles are inline, so that they survive a notebook, an email and a paste into Word.
_RULE = "1px solid currentColor"
_TABLE_STYLE = (
    "border-collapse:collapse;table-layout:auto;margin:0 0 1em;font-variant-numeric:tabular-nums;"
    f"border-top:{_RULE};border-bottom:{_RULE}"
)
_CAPTION_STYLE = "caption-side:top;text-align:left;font-weight:bold;color:inherit;padding:0.3em 0"
_NOTE_STYLE = "margin:0.2em 0;font-size:90%;max-width:60em"
_CELL_STYLES = {
    "number": "text-align:right;white-space:nowrap",
    "estimate": "text-align:center;white-space:nowrap",
    "text": "text-align:left",
}
# In characters. A narrow window then scrolls, instead of squeezing labels to a word per line.
_NARROWEST_LABELS = 24

# What opens markup within a line, in CommonMark or in the dialects of GitHub, pandoc and Jupyter.
_INLINE_MARKUP = re.compile(r"""[\\`*_\[\]{}|~^$@#"']|(?<=-)-|(?<=\.)\.""")
# What opens a list, a heading or a definition at the start of a line.
_BLOCK_MARKUP = re.compile(r"^(\(?\w*)([-+.):=%])")


def html_table(table: Table) -> str:
    """Return a table as an HTML ``table`` element."""
    lines = [f'<table class="simpletable" style="{_TABLE_STYLE}">']
    if table.caption:
        lines.append(f'<caption style="{_CAPTION_STYLE}">{html.escape(table.caption)}</caption>')
    if any(table.headers):
        lines += ["<thead>", *_header_rows(table), "</thead>"]
    lines.append("<tbody>")
    for position, (row, padding) in enumerate(
        zip(table.rows, table.decimal_padding(), strict=True)
    ):
        rule = f"border-top:{_RULE}" if position == len(table.body) else ""
        lines.append(_html_row(table, row, padding, rule))
    return "\n".join([*lines, "</tbody>", "</table>"])


def html_with_notes(tables: Iterable[str], notes: Iterable[str]) -> str:
    """Return one HTML element that holds these rendered tables, followed by the notes."""
    # The classes keep a notebook's MathJax from reading the text between two dollar signs.
    opening = '<div class="tex2jax_ignore mathjax_ignore" style="overflow-x:auto">'
    paragraphs = (f'<p style="{_NOTE_STYLE}">{html.escape(note)}</p>' for note in notes)
    return "\n".join([opening, *tables, *paragraphs, "</div>"])


def _cell(tag: str, text: str, *styles: str, attribute: str = "") -> str:
    style = ";".join(filter(None, ["padding:0.15em 0.6em", *styles]))
    return f'<{tag}{attribute} style="{style}">{html.escape(text)}</{tag}>'


def _header_rows(table: Table) -> list[str]:
    rows, rule = [], f"border-bottom:{_RULE}"
    if any(table.groups):
        span = f' colspan="{table.group_size}"'
        headings = (_cell("th", name, "text-align:center", attribute=span) for name in table.groups)
        rows.append(f"<tr><td></td>{''.join(headings)}</tr>")
    label_width = min(max(len(row.label) for row in table.rows), _NARROWEST_LABELS)
    corner = _cell("td", "", f"min-width:{label_width}ch", rule)
    headers = (
        _cell("th", column.header, _CELL_STYLES[column.kind], rule, attribute=' scope="col"')
        for column in table.columns
    )
    return [*rows, f"<tr>{corner}{''.join(headers)}</tr>"]


def _html_row(table: Table, row: Row, padding: Sequence[int], rule: str) -> str:
    style = f"text-align:left;font-weight:{'bold' if row.section else 'normal'}"
    indent = "padding-left:1.8em" if row.indented else ""
    cells = [_cell("th", row.label, style, indent, rule, attribute=' scope="row"')]
    for column, text, blanks in zip(table.columns, row.cells, padding, strict=True):
        shift = f"padding-right:calc(0.6em + {blanks}ch)" if blanks else ""
        text = with_minus_signs(text, column)
        cells.append(_cell("td", text, _CELL_STYLES[column.kind], shift, rule))
    return f"<tr>{''.join(cells)}</tr>"


def _escape_markdown(text: str) -> str:
    return _INLINE_MARKUP.sub(r"\\\g<0>", html.escape(text, quote=False))


def markdown_table(table: Table, notes: Iterable[str]) -> str:
    """Return a table of numbers and estimates as a pipe table, followed by the notes.

    A pipe table has only one header row, so each group's heading leads its first header.
    """
    headers = table.headers
    for position, name in enumerate(table.groups):
        if name:
            first = position * table.group_size
            headers[first] = f"{name}: {headers[first]}"
    rows = [["", *map(_escape_markdown, headers)]]
    for row in table.rows:
        label = _escape_markdown(row.label)
        label = f"**{label}**" if row.section else f"&emsp;{label}" if row.indented else label
        # The < of a p-value is followed by a digit, so it opens no tag.
        rows.append([label, *row.cells])
    widths = [max(3, *map(len, column)) for column in zip(*rows, strict=True)]
    alignments = [":".ljust(widths[0], "-")]
    for column, width in zip(table.columns, widths[1:], strict=True):
        left = ":" if column.kind == "estimate" else "-"
        alignments.append(left.ljust(width - 1, "-") + ":")
    rows.insert(1, alignments)
    blocks = [f"**{_escape_markdown(table.caption)}**"] if table.caption else []
    blocks.append("\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows))
    blocks += [_BLOCK_MARKUP.sub(r"\1\\\2", _escape_markdown(note)) for note in notes]
    return "\n\n".join(blocks) + "\n"


LABELS = "term", "level"  # the names of a table's row labels


def _csv_cell(value: Any) -> Any:
    """Return a value, with an apostrophe before it if it is text that starts like a formula.

    >>> [_csv_cell(text) for text in ("=>65", "+ve", "-0.5", "age")]
    ["'=>65", "'+ve", '-0.5', 'age']
    """
    if not (isinstance(value, str) and value.lstrip().startswith(("=", "+", "-", "@"))):
        return value
    try:
        float(value)
    except ValueError:
        return f"'{value}"
    return value


def _excel_cell(value: Any) -> Any:
    """Return a value, with a space before it if an Excel writer would store it as a formula."""
    return f" {value}" if isinstance(value, str) and value.startswith(("=", "{=")) else value


def as_csv(rows: Iterable[Iterable[Any]]) -> str:
    """Return the rows as comma-separated text."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)
    return text.getvalue()


class TableFrame(pd.DataFrame):
    """A DataFrame whose labels stay text when it is written for a spreadsheet."""

    @property
    def _constructor(self) -> type["TableFrame"]:
        return TableFrame

    def _as_text(self, cell: Callable[[Any], Any]) -> pd.DataFrame:
        frame = pd.DataFrame(self).rename(index=cell, columns=cell)
        for position, name in enumerate(frame.columns.get_level_values(0)):
            if name in LABELS:  # as after reset_index
                frame.isetitem(position, frame.iloc[:, position].map(cell).array)
        return frame

    def to_csv(self, *arguments: Any, **options: Any) -> Any:
        return self._as_text(_csv_cell).to_csv(*arguments, **options)

    def to_excel(self, *arguments: Any, **options: Any) -> None:  # type: ignore[misc]
        self._as_text(_excel_cell).to_excel(*arguments, **options)
