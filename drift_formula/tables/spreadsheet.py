"""Tables as CSV and Excel files, in which no label is mistaken for a formula."""

import csv
import io
from collections.abc import Callable, Iterable
from typing import Any

import pandas as pd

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
