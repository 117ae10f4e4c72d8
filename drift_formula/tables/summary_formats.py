"""Summaries as text, HTML and LaTeX.

statsmodels' own writers escape nothing in HTML and too little in LaTeX, so these subclasses keep
its interface and write the three forms themselves.
"""

import html
import math
import textwrap
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from numbers import Real
from typing import Any

import pandas as pd
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.table import SimpleTable

from drift_formula.tables.latex import LINE, PAGE, ems, even_runs, latex, line_count, paragraph
from drift_formula.tables.spreadsheet import as_csv
from drift_formula.tables.typesetting import RULE, one_line, text_width

_P_VALUES = ("P>|z|", "P>|t|", "p-value", "pvalue")
_STATISTICS = ("z", "t", "statistic", "chi2", "F", "edf", "df", "df denom")
_WIDTH = 78
# A fact longer than this has a line to itself.
_HALF = 37
# LaTeX's ems between columns, as a rule and at the least, and the fewest that wrapped labels need.
_GAP, _TIGHT, _NARROWEST = 0.8, 0.45, 6.5


def format_number(value: float) -> str:
    """Four decimals, unless that would leave under three significant digits or over nine."""
    size = abs(value)
    if size == 0 or 0.01 <= size < 1e3:
        return f"{value:z.4f}"
    if 1e-4 <= size < 0.01:
        return f"{value:#.3g}"
    return f"{value:.2f}" if 1e3 <= size < 1e7 else f"{value:.3e}"


def _format_p_value(value: float) -> str:
    return "<0.0001" if value < 1e-4 else f"{value:.4f}"


def _format_statistic(value: float) -> str:
    return f"{value:z.2f}" if abs(value) < 1e7 else format_number(value)


def _cells(name: str, column: pd.Series) -> list[str]:
    form: Callable[[Any], str] = format_number
    if name in _P_VALUES:
        form = _format_p_value
    elif pd.api.types.is_integer_dtype(column) or pd.api.types.is_bool_dtype(column):
        form = str
    elif name in _STATISTICS:
        form = _format_statistic
    return [
        "" if pd.isna(value) else form(value) if isinstance(value, Real) else one_line(value)
        for value in column
    ]


def _decimals(cell: str) -> float:
    """How many characters run from a number's point to its end. NaN for what is no number."""
    try:
        float(cell.removeprefix("<"))
    except ValueError:
        return math.nan
    return len(cell) - cell.index(".") if "." in cell else 0


def _padding(column: Sequence[str]) -> list[int]:
    """The blanks after each cell that bring the decimal points into line."""
    tails = [_decimals(cell) for cell in column]
    longest = max((tail for tail in tails if not math.isnan(tail)), default=0)
    return [0 if math.isnan(tail) else int(longest - tail) for tail in tails]


def _html_cell(tag: str, text: str, align: str, style: str = "", span: int = 1) -> str:
    spanning = f' colspan="{span}"' if span > 1 else ""
    style = f"text-align:{align};padding:0.15em 0.6em;{style}"
    return f'<{tag}{spanning} style="{style}">{html.escape(text)}</{tag}>'


class _Table(SimpleTable):
    """What the two layouts share. ``data`` holds the cells as printed."""

    def _html_rows(self) -> str:
        raise NotImplementedError

    def _tabulars(self) -> Iterator[tuple[float, list[str], list[str]]]:
        """For each part that LaTeX prints: its width in ems, the type of each column, the rows."""
        raise NotImplementedError

    def as_html(self) -> str:
        style = "caption-side:top;text-align:left;font-weight:bold;color:inherit;padding:0.3em 0"
        caption = f'<caption style="{style}">{html.escape(self.title)}</caption>\n'
        return (
            '<table class="simpletable" style="border-collapse:collapse;margin:0 0 1.2em;'
            f'font-variant-numeric:tabular-nums;border-top:{RULE};border-bottom:{RULE}">\n'
            f"{caption if self.title else ''}{self._html_rows()}\n</table>"
        )

    def as_latex_tabular(self, center: bool = True) -> str:
        parts: list[str] = []
        for width, columns, rows in self._tabulars():
            title = f"{self.title} (continued)" if parts else self.title
            room, kind = max(width, LINE["small"] / 2), "l"
            if ems(title, bold=True) > room:
                kind, title = f"p{{{room:.1f}em}}", paragraph(title, room, bold=True)
            else:
                title = latex(title, bold=True)
            heading = rf"\multicolumn{{{len(columns)}}}{{@{{}}{kind}@{{}}}}{{{title}}} \\"
            lines = [
                rf"\begin{{center}}\small\setlength{{\tabcolsep}}{{{_GAP / 2}em}}" * center,
                rf"\begin{{tabular}}{{@{{}}{''.join(columns)}@{{}}}}",
                heading * bool(self.title),
                *(r"\toprule", *rows, r"\bottomrule", r"\end{tabular}"),
                r"\end{center}" * center,
            ]
            parts.append("\n".join(filter(None, lines)))
        return "\n\n".join(parts)

    def as_csv(self) -> str:
        return as_csv(self.data)

    def _repr_latex_(self) -> str:
        return self.as_latex_tabular()


class _Facts(_Table):
    """Names and values, two to a line."""

    def __init__(self, title: str, facts: Sequence[tuple[str, str]]) -> None:
        pairs = [[one_line(name).removesuffix(":") + ":", one_line(value)] for name, value in facts]
        super().__init__(pairs or [["", ""]], title=one_line(title))

    def _layout(self) -> tuple[list[list[str]], list[list[str]]]:
        """The facts that need a whole line, and the others read down two columns."""
        long = [pair for pair in self.data if text_width(" ".join(pair)) > _HALF]
        short = [pair for pair in self.data if pair not in long]
        half = (len(short) + 1) // 2
        lines = zip_longest(short[:half], short[half:], fillvalue=["", ""])
        return long, [left + right for left, right in lines]

    def as_text(self, width: int = _WIDTH) -> str:
        long, short = self._layout()
        indent = max((len(name) for name, _ in long), default=0) + 1
        lines = [self.title.center(width).rstrip(), "=" * width]
        for name, value in long:
            lines += _wrap(value, width, name.ljust(indent), " " * indent)
        half = (width - 4) // 2
        for row in short:
            sides = [a + " " * (half - text_width(a + b)) + b for a, b in (row[:2], row[2:])]
            lines.append((" " * (width - 2 * half)).join(sides).rstrip())
        return "\n".join([*lines, "=" * width])

    def _html_rows(self) -> str:
        long, short = self._layout()
        rows = [_html_cell("th", a, "left") + _html_cell("td", b, "left", span=3) for a, b in long]
        for row in short:
            cells = zip(("th", "td") * 2, row, strict=True)
            rows.append("".join(_html_cell(tag, text, "left") for tag, text in cells))
        return "\n".join(f"<tr>{row}</tr>" for row in rows)

    def _tabulars(self) -> Iterator[tuple[float, list[str], list[str]]]:
        (long, short), line = self._layout(), LINE["small"]
        names = max(ems(name) for name, _ in self.data) + _GAP
        beside = list(zip(*short, strict=True))[1:]
        if names + sum(max(map(_cell_ems, column)) + _GAP for column in beside) > line:
            long, short = self.data, []
        wide = rf"\multicolumn{{3}}{{p{{\dimexpr\linewidth-{names + 0.1:.1f}em}}@{{}}}}"
        rows = [
            rf"{latex(name)} & {wide}{{\raggedright {latex(value, line - names)}}}"
            for name, value in long
        ]
        rows += [" & ".join(map(_latex_cell, row)) for row in short]
        yield line, ["l"] * 4, [row + r" \\" for row in rows]


class _Numbers(_Table):
    """A frame, with its index as the first column."""

    def __init__(self, caption: str, frame: pd.DataFrame) -> None:
        labels = [
            ", ".join(map(one_line, label)) if isinstance(label, tuple) else one_line(label)
            for label in frame.index
        ]
        columns = [[one_line(name), *_cells(str(name), column)] for name, column in frame.items()]
        rows = zip(["", *labels], *columns, strict=True)
        super().__init__([list(row) for row in rows], title=one_line(caption))

    def _padded(self) -> list[list[tuple[str, int]]]:
        labels, *columns = zip(*self.data, strict=True)
        padded = [zip(cells, [0, *_padding(cells[1:])], strict=True) for cells in columns]
        return [[(label, 0), *cells] for label, *cells in zip(labels, *padded, strict=True)]

    def _text_rows(self, width: int) -> list[str]:
        rows = [[text + " " * blanks for text, blanks in row] for row in self._padded()]
        first, *widths = (max(map(text_width, column)) for column in zip(*rows, strict=True))
        gap = min(max((width - first - sum(widths)) // max(len(widths), 1), 2), 6)
        first = max(first, width - sum(widths) - gap * len(widths))
        return [
            label
            + " " * (first - text_width(label))
            + "".join(
                " " * (gap + w - text_width(c)) + c for c, w in zip(cells, widths, strict=True)
            )
            for label, *cells in rows
        ]

    def as_text(self, width: int = _WIDTH) -> str:
        header, *body = self._text_rows(width)
        rule = "-" * text_width(header)
        lines = [self.title, rule, header, rule, *body, rule]
        return "\n".join(line.rstrip() for line in lines if line)

    def _html_rows(self) -> str:
        header, *body = self._padded()
        top = "".join(_html_cell("th", t, "right", f"border-bottom:{RULE}") for t, _ in header)
        rows = [
            _html_cell("th", label, "left", "font-weight:normal")
            + "".join(
                _html_cell("td", text, "right", f"padding-right:calc(0.6em + {blanks}ch)")
                for text, blanks in cells
            )
            for (label, _), *cells in body
        ]
        lines = "\n".join(f"<tr>{row}</tr>" for row in rows)
        return f"<thead><tr>{top}</tr></thead>\n<tbody>\n{lines}\n</tbody>"

    def _tabulars(self) -> Iterator[tuple[float, list[str], list[str]]]:
        """Long labels wrap, and the numbers close up. What still does not fit goes on below."""
        aligned, line, layouts = self._padded(), LINE["small"], []
        flush = [[(text, 0) for text, _ in row] for row in aligned]
        for table, gap in (aligned, _GAP), (aligned, _TIGHT), (flush, _TIGHT):
            sizes = zip(*([_cell_ems(*cell) for cell in row] for row in table), strict=True)
            labels, *widths = (max(column) + gap * bool(at) for at, column in enumerate(sizes))
            layouts.append((even_runs(widths, line - min(labels, _NARROWEST)), table, gap, widths))
        runs, (header, *body), gap, widths = min(layouts, key=lambda layout: len(layout[0]))
        for chosen in runs:
            numbers = sum(widths[chosen])
            room, first = line - numbers, rf"p{{\dimexpr\linewidth-{numbers + 0.1:.1f}em}}"
            top, *rows = (
                " & ".join(
                    [
                        paragraph(label, room) if labels > room else latex(label),
                        *(_latex_cell(*cell) for cell in cells[chosen]),
                    ]
                )
                + r" \\"
                for (label, _), *cells in (header, *body)
            )
            columns = [first if labels > room else "l"]
            columns += ["r" if gap == _GAP else rf"@{{\hspace{{{gap}em}}}}r"] * len(widths[chosen])
            heights = [line_count(label, room) for (label, _), *_ in body]
            for run in even_runs(heights, PAGE):
                yield min(labels + numbers, line), columns, [top, r"\midrule", *rows[run]]


def _cell_ems(text: str, blanks: int = 0) -> float:
    number = not math.isnan(_decimals(text))
    return ems((text.replace("-", "\N{MINUS SIGN}") if number else text) + "0" * blanks)


def _latex_cell(text: str, blanks: int = 0) -> str:
    if math.isnan(_decimals(text)):
        return latex(text)
    number = text.replace("-", "$-$").replace("<", "$<$")
    return number + (rf"\phantom{{{'0' * blanks}}}" if blanks else "")


def _wrap(text: str, width: int, first: str = "", rest: str = "  ") -> list[str]:
    return textwrap.wrap(
        text,
        width,
        initial_indent=first,
        subsequent_indent=rest,
        break_long_words=False,
        break_on_hyphens=False,
    )


class _Summary(Summary):
    """A statsmodels summary whose notes, in ``extra_txt``, are one to a line.

    Its ``parts``, which share their rows, are printed side by side as the one table ``joined``.
    """

    parts: Sequence[_Numbers] = ()
    joined: _Numbers

    def __repr__(self) -> str:
        return self.as_text()

    def _notes(self) -> list[str]:
        return (self.extra_txt or "").splitlines()

    def _printed(self) -> list[_Table]:
        end = 1 + len(self.parts)
        # The caller may have changed the list of tables.
        if not self.parts or [*map(id, self.tables[1:end])] != [*map(id, self.parts)]:
            return self.tables
        return [self.tables[0], self.joined, *self.tables[end:]]

    def as_text(self) -> str:
        tables = self._printed()
        width = max(text_width(line) for table in tables for line in table.as_text().split("\n"))
        notes = "\n".join(line for note in self._notes() for line in _wrap(note, width))
        return "\n\n".join([*(table.as_text(width) for table in tables), notes]).rstrip()

    def as_html(self) -> str:
        style = "margin:0.2em 0;font-size:90%;max-width:60em"
        # The classes keep a notebook's MathJax from reading the text between two dollar signs.
        parts = ['<div class="tex2jax_ignore mathjax_ignore">']
        parts += [table.as_html() for table in self._printed()]
        parts += [f'<p style="{style}">{html.escape(note)}</p>' for note in self._notes()]
        return "\n".join([*parts, "</div>"])

    def as_latex(self) -> str:
        parts = [table.as_latex_tabular() for table in self._printed()]
        notes = (latex(note, LINE["small"] / 2) for note in self._notes())
        parts += [rf"{{\noindent\footnotesize\raggedright {note}\par}}" for note in notes]
        return "\n".join(parts)

    def as_csv(self) -> str:
        notes = as_csv([note] for note in self._notes())
        return "\n".join([*(table.as_csv() for table in self.tables), notes])


def make_summary(
    title: str,
    facts: Sequence[tuple[str, str]],
    tables: Sequence[tuple[str, pd.DataFrame]],
    notes: Sequence[str],
    joined: tuple[int, str, pd.DataFrame] | None = None,
) -> Summary:
    """The facts under the title, each frame that has rows under its caption, then the notes.

    Integer columns are printed whole, test statistics and degrees of freedom to two decimals, and
    NaN as a blank. The LaTeX needs the booktabs package. ``joined`` has a count of the first
    tables, and the caption and frame that are printed in their place.
    """
    summary = _Summary()
    summary.tables = [_Facts(title, facts)]
    summary.tables += [_Numbers(caption, frame) for caption, frame in tables if len(frame)]
    summary.extra_txt = "\n".join(map(one_line, notes)) or None
    if joined:
        summary.parts, summary.joined = summary.tables[1 : 1 + joined[0]], _Numbers(*joined[1:])
    return summary
