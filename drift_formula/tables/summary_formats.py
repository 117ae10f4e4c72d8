"""A statsmodels ``Summary`` that is printed by this package's renderers.

The writers of statsmodels escape nothing in HTML and too little in LaTeX, so these subclasses keep
its interface and replace the writers.
"""

from collections.abc import Callable, Sequence
from itertools import takewhile, zip_longest
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.table import SimpleTable

from drift_formula.tables.export import as_csv, html_table, html_with_notes
from drift_formula.tables.latex import latex_in_text, latex_notes
from drift_formula.tables.layout import Column, Row, Table, text_table, text_width, wrapped
from drift_formula.tables.term_rows import initials, one_line

# The headers of the columns that hold p-values, and test statistics or degrees of freedom.
_P_VALUES = ("P>|z|", "P>|t|", "p-value", "pvalue")
_STATISTICS = ("z", "t", "statistic", "chi2", "F", "edf", "df", "df denom")
_WIDTH = 78  # characters, as in the summaries of statsmodels
_GUTTER = 4  # characters between the two columns of facts


def format_number(value: float) -> str:
    """Return a number with four decimals, or otherwise with three to nine significant digits."""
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


def _format_column(name: str, column: pd.Series) -> list[str]:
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


class _SummaryTable(SimpleTable):
    """One of a summary's ``tables``, whose ``data`` holds the cells as they are printed."""

    def description(self) -> Table:
        """Return what the renderers print. The first row of ``data`` is the header."""
        (_, *headers), *rows = self.data
        body = tuple(Row(label, tuple(cells)) for label, *cells in rows)
        return Table(self.title, tuple(map(Column, headers)), body)

    def as_text(self, width: int = _WIDTH) -> str:
        return text_table(self.description(), width)

    def as_html(self) -> str:
        return html_table(self.description())

    def as_latex_tabular(self, center: bool = True) -> str:
        return latex_in_text(self.description(), center)

    def as_csv(self) -> str:
        return as_csv(self.data)

    def _repr_latex_(self) -> str:
        return self.as_latex_tabular()


class _Facts(_SummaryTable):
    """The names and values at the top of a summary."""

    def __init__(self, title: str, facts: Sequence[tuple[str, str]]) -> None:
        pairs = [[one_line(name).removesuffix(":") + ":", one_line(value)] for name, value in facts]
        super().__init__(pairs or [["", ""]], title=one_line(title))

    def description(self) -> Table:
        body = tuple(Row(name, (value,)) for name, value in self.data)
        return Table(self.title, (Column("", "text"),), body)

    def as_text(self, width: int = _WIDTH) -> str:
        """Return the long facts on lines of their own, and then the others in two columns."""
        long = [pair for pair in self.data if text_width(" ".join(pair)) > (_WIDTH - _GUTTER) // 2]
        indent = max((len(name) for name, _ in long), default=0) + 1
        lines = [self.title.center(width).rstrip(), "=" * width]
        for name, value in long:
            lines += wrapped(value, width, name.ljust(indent), " " * indent)
        half = (width - _GUTTER) // 2
        short = [
            name + " " * (half - text_width(name + value)) + value
            for name, value in self.data
            if [name, value] not in long
        ]
        middle = (len(short) + 1) // 2
        for left, right in zip_longest(short[:middle], short[middle:], fillvalue=""):
            lines.append((left + " " * (width - 2 * half) + right).rstrip())
        return "\n".join([*lines, "=" * width])


class _Numbers(_SummaryTable):
    """A DataFrame, with its index as the first column."""

    def __init__(self, caption: str, frame: pd.DataFrame) -> None:
        labels = [
            ", ".join(map(one_line, label)) if isinstance(label, tuple) else one_line(label)
            for label in frame.index
        ]
        columns = [[one_line(name), *_format_column(str(name), x)] for name, x in frame.items()]
        rows = zip(["", *labels], *columns, strict=True)
        super().__init__([list(row) for row in rows], title=one_line(caption))
        self.frame = frame


class _Ratios(_Numbers):
    """Ratios with their confidence intervals, which are printed beside their coefficients."""

    def __init__(self, frame: pd.DataFrame) -> None:
        super().__init__(f"{frame.columns[0].capitalize()}s", frame)


def _side_by_side(coefficients: _Numbers, ratios: Sequence[_Ratios]) -> _Numbers:
    """Return one table, which has room for the confidence intervals of only the first ratio."""
    frames, captions = [coefficients.frame.iloc[:, :-2]], [coefficients.title]
    if len(ratios) > 1 and (rows := pd.concat(each.frame for each in ratios).index).is_unique:
        # Each kind belongs to a parameter of its own, so they can share their columns.
        names, values = zip(*((r.title, r.frame.to_numpy()) for r in ratios), strict=True)
        shared = pd.DataFrame(np.vstack(values), rows, ["ratio", *ratios[0].frame.columns[1:]])
        caption = f"{' and '.join(names).capitalize()} with confidence intervals"
        return _Numbers(f"{captions[0]}. {caption}", pd.concat([*frames, shared], axis=1))
    for table in ratios:
        name = table.frame.columns[0]
        frame = table.frame.rename(columns={name: initials(name)})
        caption = f"{table.title} ({initials(name)})"
        frames.append(frame if table is ratios[0] else frame.iloc[:, :1])
        captions.append(f"{caption} with confidence intervals" if table is ratios[0] else caption)
    return _Numbers(". ".join(captions), pd.concat(frames, axis=1))


class _Summary(Summary):
    """A statsmodels summary whose ``extra_txt`` has one note on each line."""

    def __repr__(self) -> str:
        return self.as_text()

    def _notes(self) -> list[str]:
        return (self.extra_txt or "").splitlines()

    def _printed(self) -> list[SimpleTable]:
        """Return the ``tables``, with those of ratios merged into the coefficients before them."""
        printed, rest = [], list(self.tables)
        while rest:
            table = rest.pop(0)
            ratios = list(takewhile(lambda other: isinstance(other, _Ratios), rest))
            if ratios and type(table) is _Numbers:
                table, rest = _side_by_side(table, ratios), rest[len(ratios) :]
            printed.append(table)
        return printed

    def as_text(self) -> str:
        tables = self._printed()
        width = max(text_width(table.as_text()) for table in tables)
        texts = [t.as_text(width) if isinstance(t, _SummaryTable) else t.as_text() for t in tables]
        notes = "\n".join(line for note in self._notes() for line in wrapped(note, width))
        return "\n\n".join([*texts, notes]).rstrip()

    def as_html(self) -> str:
        return html_with_notes((table.as_html() for table in self._printed()), self._notes())

    def as_latex(self) -> str:
        tables = [table.as_latex_tabular() for table in self._printed()]
        return "\n".join([*tables, *latex_notes(self._notes())])

    def as_csv(self) -> str:
        notes = as_csv([note] for note in self._notes())
        return "\n".join([*(table.as_csv() for table in self.tables), notes])


def make_summary(
    title: str,
    facts: Sequence[tuple[str, str]],
    tables: Sequence[tuple[str, pd.DataFrame]],
    notes: Sequence[str],
    ratios: Sequence[pd.DataFrame] = (),
) -> Summary:
    """Return a summary: the facts under the title, then the tables, and then the notes.

    Parameters
    ----------
    facts : list of (name, value)
    tables : list of (caption, DataFrame)
        Those without rows are left out. Integer columns are printed in full, test statistics and
        degrees of freedom with two decimals, and NaN as a blank.
    ratios : list of DataFrame
        For each kind of ratio, its values under its name, and its confidence intervals. They are
        printed in the rows of the first table, which holds the coefficients.
    """
    numbers = [_Numbers(caption, frame) for caption, frame in tables if len(frame)]
    numbers[1:1] = [_Ratios(frame) for frame in ratios if len(frame)]
    summary = _Summary()
    summary.tables = [_Facts(title, facts), *numbers]
    summary.extra_txt = "\n".join(map(one_line, notes)) or None
    return summary
