"""Models side by side, as a paper prints them."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from dataclasses import replace
from numbers import Integral, Real
from typing import Any

import pandas as pd

from drift_formula.engine.device import torch_defaults
from drift_formula.formula.spelling import listing
from drift_formula.inference.coefficients import critical_value
from drift_formula.loair import LoairModel, LoairResults
from drift_formula.model import DriftModel
from drift_formula.model_table.alignment import Row, align, choose_terms, share_terms
from drift_formula.model_table.entries import ModelColumn, columns_of
from drift_formula.model_table.footnotes import abbreviations, by_model, describe
from drift_formula.pooling.results import PooledResults
from drift_formula.results import DriftResults
from drift_formula.tables.grid import Cell, Grid, Line, as_text
from drift_formula.tables.grid_latex import as_latex
from drift_formula.tables.grid_markup import as_html, as_markdown
from drift_formula.tables.spreadsheet import LABELS, TableFrame
from drift_formula.tables.term_rows import NUMBERS, Entry
from drift_formula.tables.typesetting import initials, one_line
from drift_formula.tables.wording import Labels, cell

_STATISTICS = {"llf": "Log-likelihood", "edf": "Effective df", "aic": "AIC", "bic": "BIC"}


class ModelTable:
    """What `table` returns. It prints as text, and a notebook shows it as HTML."""

    def __init__(self, grid: Grid, numbers: pd.DataFrame) -> None:
        self._grid, self._numbers = grid, numbers

    def __repr__(self) -> str:
        return as_text(self._grid)

    def _repr_html_(self) -> str:
        return self.to_html()

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes under the table."""
        return self._grid.notes

    def to_html(self) -> str:
        """The table and its notes, with their styles inline."""
        return as_html(self._grid)

    def to_markdown(self) -> str:
        """A pipe table, as GitHub and pandoc read it."""
        return as_markdown(self._grid)

    def to_latex(self, label: str | None = None, width: float = 345) -> str:
        """A ``table`` that needs the package booktabs, or past one page a ``longtable``.

        Parameters
        ----------
        label : str, optional
            The name by which the text refers to the table.
        width : float, default 345
            The length of a line in points, at a type size of 10. Labels wrap to fit it, then the
            limits move under the estimates, and then the models continue in a further table.
        """
        if not (
            label is None or (isinstance(label, str) and re.fullmatch(r"[\w:./-]+", label, re.A))
        ):
            raise ValueError(f"label may hold letters, digits and : . / - _, unlike {label!r}.")
        if not (isinstance(width, Real) and 0 < width < math.inf):
            raise ValueError(f"width must be a number of points, such as 345, not {width!r}.")
        return as_latex(self._grid, label, float(width))

    def to_frame(self, numeric: bool = False) -> pd.DataFrame:
        """The printed cells, with the rows indexed by term and level, and the columns by model.

        With ``numeric``, each model has ``estimate``, ``lower``, ``upper`` and ``pvalue`` instead,
        unrounded. A reference level's estimate is 1 or 0, and a penalised term's is NaN.
        Its ``to_csv`` and ``to_excel`` keep a label such as ``=>65`` from becoming a formula.
        """
        if numeric:
            return TableFrame(self._numbers, copy=True)
        grid, models = self._grid, self._numbers.columns.unique(0)
        headers = [
            (m, text) for m, h in zip(models, grid.headers, strict=True) for text in grid.texts([h])
        ]
        cells = [grid.texts(line.cells) for line in grid.lines if not line.title]
        columns = pd.MultiIndex.from_tuples(headers, names=self._numbers.columns.names)
        return TableFrame(cells, self._numbers.index, columns)


@torch_defaults
def table(
    *results: Any,
    names: Sequence[str] | None = None,
    labels: Mapping[str, str] | None = None,
    levels: Mapping[str, Mapping[Any, str]] | None = None,
    terms: str | Sequence[str] | None = None,
    ratios: bool | str = True,
    pvalues: bool = True,
    statistics: str | Sequence[str] = (),
    digits: int | None = None,
    alpha: float = 0.05,
    caption: str = "",
    notes: str | Sequence[str] | None = None,
) -> ModelTable:
    """One table for a paper, with a column for each model.

    Parameters
    ----------
    *results
        Fitted, loaded, pooled or LoAIR results, or one list of them, or one dict by name. A fit
        of ``Causes`` has a column for each cause.
    names : list of str, optional
        A heading for each model.
    labels : dict, optional
        What to print for a column, as in ``{"age": "Age, years"}``, wherever it enters. A key may
        also be a whole term, a coefficient, the response, ``Observations`` or ``Events``.
    levels : dict, optional
        What to print for levels, as in ``{"sex": {1: "Male", 2: "Female"}}``.
    terms : list of str, optional
        The terms to show, in order. A column's name stands for all the terms that read it. A note
        says what else each model is adjusted for.
    ratios : bool or str, default True
        False shows coefficients throughout. A kind such as ``"hazard"`` chooses where a model has
        two. A model without a constant ratio always shows coefficients.
    pvalues : bool, default True
    statistics : list of {"llf", "edf", "aic", "bic"}, optional
        Rows to add under the counts.
    digits : int, optional
        The decimals of estimates and limits. By default 2, and more where a row needs them.
    alpha : float, default 0.05
    caption : str, optional
    notes : list of str, optional
        To print in place of the table's own. A fit's warnings are printed in any case.

    Returns
    -------
    ModelTable

    Examples
    --------
    >>> from drift_formula import drift, table
    >>> data = {"arm": ["a", "a", "b", "b"], "cases": [1, 3, 5, 11]}
    >>> table(drift("cases | arm ~ poisson", data).fit(), labels={"arm": "Treatment"})
    ------------------------------------------
                   RR (95% CI)               p
    ------------------------------------------
    Treatment
      a            Reference
      b            4.00 (1.34 to 11.96)  0.013
    ------------------------------------------
    Observations   4
    ------------------------------------------
    Poisson regression for cases.
    CI, confidence interval; RR, rate ratio.
    """
    fits, given = _named_fits(results, names)
    statistics = _as_list(statistics)
    _check_options(statistics, digits, ratios)
    critical_value(alpha)  # refuses one out of range
    interval = f"({100 * (1 - alpha):g}% CI)"
    models = [[*columns_of(each, ratios, alpha)] for each in fits]
    columns = [column for model in models for column in model]
    kinds = [*dict.fromkeys(column.ratio for column in columns if column.ratio)]
    if isinstance(ratios, str) and not {ratios, f"{ratios} ratio"}.intersection(kinds):
        raise ValueError(
            f"No model here has ratios={ratios!r}. They have: {listing(kinds) or 'none'}."
        )
    words, shared = Labels(labels, levels), share_terms(columns)
    shown = shared if terms is None else choose_terms(shared, columns, _as_list(terms))
    rows = [*align(shown, columns, words), *_totals(models, fits, statistics, words)]
    headings = _headings(models, given, words)
    hidden = [blocks for blocks in shared if blocks not in shown]
    described = [
        " ".join(describe(column, [b for blocks in hidden if (b := blocks[model])], words))
        for model, column in enumerate(columns)
    ]
    words.warn_of_unused()
    if notes is None:
        notes = [*by_model(headings, [[text] for text in described]), abbreviations(rows, kinds)]
        if statistics and len(columns) > len(models):
            notes.append("A likelihood's statistics, under its first cause, are of all its causes.")
    notes = [*_as_list(notes), *by_model(headings, [column.cautions for column in columns])]
    grid = Grid(
        one_line(caption or ""),
        tuple(headings),
        tuple(
            Cell(initials(c.ratio) or "Estimate", interval, "p" * bool(pvalues)) for c in columns
        ),
        tuple(_lines([row for row in rows if row.part], columns, digits, pvalues)),
        tuple(_lines([row for row in rows if not row.part], columns, digits, pvalues)),
        tuple(filter(None, map(one_line, notes))),
    )
    return ModelTable(grid, _numbers(rows, columns, [name or "Model 1" for name in headings]))


def _as_list(items: str | Iterable[str]) -> list[str]:
    return [items] if isinstance(items, str) else list(items)


def _named_fits(results: tuple[Any, ...], names: Any) -> tuple[list[Any], list[str]]:
    fits = list(results)
    if len(fits) == 1 and isinstance(fits[0], Mapping):
        keys = (", ".join(map(str, k)) if isinstance(k, tuple) else k for k in fits[0])
        fits, names = list(fits[0].values()), list(keys) if names is None else names
    elif len(fits) == 1 and isinstance(fits[0], list | tuple | Iterator | ValuesView):
        fits = list(fits[0])
    if not fits:
        raise ValueError("table needs the results of at least one model.")
    for number, each in enumerate(fits, 1):
        if not isinstance(each, DriftResults | PooledResults | LoairResults):
            kind = type(each).__name__
            raise TypeError(
                f"table takes the results of drift, loair or pool, but model {number} is a {kind}."
                + " Call its fit() first." * isinstance(each, DriftModel | LoairModel)
            )
    headings = [] if names is None else [one_line(name) for name in _as_list(names)]
    if names is not None and not len(fits) == len(headings) == len({*headings} - {""}):
        raise ValueError(
            f"names must hold {len(fits)} different name(s), not {listing(headings) or 'none'}."
        )
    return fits, headings


def _check_options(statistics: Sequence[str], digits: Any, ratios: Any) -> None:
    if others := [name for name in statistics if name not in _STATISTICS]:
        raise ValueError(f"statistics may hold {', '.join(_STATISTICS)}, but not {others[0]!r}.")
    if not (digits is None or (isinstance(digits, Integral) and 0 <= int(digits) <= 10)):
        raise ValueError(f"digits must be a whole number from 0 to 10, not {digits!r}.")
    if not isinstance(ratios, bool | str):
        raise ValueError(f'ratios must be True, False or a kind such as "hazard", not {ratios!r}.')


def _headings(models: Sequence[list[ModelColumn]], names: list[str], words: Labels) -> list[str]:
    """By default the responses if they tell the models apart, and otherwise numbers."""

    def response(column: ModelColumn) -> str:
        encoder = column.encoder
        if column.cause is not None and not encoder.by_cause:
            return words.cause(encoder, column.cause)
        return words.expression(encoder.formula.response.label, encoder.schema)

    if not names:
        names = [response(model[0]) for model in models] if models[1:] else [""]
        if len({*names}) < len(names) or any(model[1:] for model in models if models[1:]):
            names = [f"Model {number + 1}" for number in range(len(names))]
    headings = [
        ", ".join(filter(None, [name, words.cause(c.encoder, str(c.cause)) * c.encoder.by_cause]))
        for name, model in zip(names, models, strict=True)
        for c in model
    ]
    headings = [re.sub(r"^cause (?=\d+$)", "Cause ", heading) for heading in headings]
    if len({*headings}) < len(headings):
        raise ValueError(f"The columns need different headings, not {listing(headings)}.")
    return headings


def _totals(
    models: Sequence[list[ModelColumn]],
    fits: Sequence[Any],
    statistics: Sequence[str],
    words: Labels,
) -> Iterator[Row]:
    columns = [column for model in models for column in model]
    found = {
        ("count", name): [column.totals.get(name) for column in columns]
        for column in columns
        for name in column.totals
    }
    for name in statistics:
        found["statistic", _STATISTICS[name]] = [
            None if at else getattr(results, name, None)
            for results, model in zip(fits, models, strict=True)
            for at in range(len(model))
        ]
    for (kind, name), values in found.items():
        entries = (None if value is None else Entry(kind, name, (), value) for value in values)
        yield Row("", words.of(name) or name, None, tuple(entries))


def _lines(
    rows: Sequence[Row], columns: Sequence[ModelColumn], digits: int | None, pvalues: bool
) -> Iterator[Line]:
    for at, row in enumerate(rows):
        if row.part not in ("", "location") and not (at and rows[at - 1].part == row.part):
            scales = (
                c.scales[row.part] for c in columns if c.encoder.formula.part(row.part).labels
            )
            heading = "Spread" if row.part == "scale" else row.part.capitalize()
            title = f"{heading}: {' or '.join(dict.fromkeys(scales)).replace('scale', 'sigma')}"
            yield Line(title, (Cell(),) * len(columns), title=True)
        cells = (
            cell(entry, bool(column.ratio) and row.part == "location", digits) if entry else Cell()
            for entry, column in zip(row.entries, columns, strict=True)
        )
        printed = tuple(each if pvalues else replace(each, pvalue="") for each in cells)
        yield Line(row.term if row.level is None else row.level, printed, row.level is not None)


def _numbers(
    rows: Sequence[Row], columns: Sequence[ModelColumn], names: Sequence[str]
) -> pd.DataFrame:
    def numbers(row: Row, entry: Entry | None, column: ModelColumn) -> list[float]:
        if entry is None:
            return [math.nan] * len(NUMBERS)
        none = float(bool(column.ratio) and row.part == "location")
        estimate = {"reference": none, "edf": math.nan, "SD": math.nan}.get(
            entry.kind, entry.estimate
        )
        return [estimate, entry.lower, entry.upper, entry.pvalue]

    values = [
        [x for pair in zip(row.entries, columns, strict=True) for x in numbers(row, *pair)]
        for row in rows
    ]
    labels = [
        (f"{row.part}: " * (row.part not in ("", "location")) + row.term, row.level or "")
        for row in rows
    ]
    return pd.DataFrame(
        values,
        pd.MultiIndex.from_tuples(labels, names=LABELS),
        pd.MultiIndex.from_product([names, NUMBERS], names=["model", None]),
        dtype=float,
    )
