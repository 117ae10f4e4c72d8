"""The function `table`, which puts models side by side in a table for publication."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, ValuesView
from numbers import Integral, Real
from typing import Any

import pandas as pd

from drift_formula.engine.device import torch_defaults
from drift_formula.formula.spelling import listing
from drift_formula.inference.coefficients import critical_value
from drift_formula.inference.variance_components import printed_statistic
from drift_formula.loair import LoairModel, LoairResults
from drift_formula.model import DriftModel
from drift_formula.model_table.columns import (
    ModelColumn,
    Row,
    align,
    choose_terms,
    columns_of,
    share_terms,
)
from drift_formula.model_table.footnotes import abbreviations, by_model, describe
from drift_formula.pooling.results import PooledResults
from drift_formula.results import DriftResults
from drift_formula.tables import layout
from drift_formula.tables.export import (
    LABELS,
    TableFrame,
    html_table,
    html_with_notes,
    markdown_table,
)
from drift_formula.tables.latex import latex_float
from drift_formula.tables.term_rows import NUMBERS, Cell, Entry, Labels, cell, initials, one_line

_STATISTICS = {"llf": "Log-likelihood", "edf": "Effective df", "aic": "AIC", "bic": "BIC"}


class ModelTable:
    """A table of models, as `table` returns it. It prints as text, or in a notebook as HTML."""

    def __init__(self, printed: layout.Table, notes: Iterable[str], numbers: pd.DataFrame) -> None:
        self._table, self._notes, self._numbers = printed, tuple(notes), numbers

    def __repr__(self) -> str:
        return layout.text_table(self._table, notes=self._notes)

    def _repr_html_(self) -> str:
        return self.to_html()

    @property
    def notes(self) -> tuple[str, ...]:
        """The notes under the table."""
        return self._notes

    def to_html(self) -> str:
        """Return the table and its notes as HTML with inline styles."""
        return html_with_notes([html_table(self._table)], self._notes)

    def to_markdown(self) -> str:
        """Return the table and its notes as Markdown, with a pipe table for GitHub or pandoc."""
        return markdown_table(self._table, self._notes)

    def to_latex(self, label: str | None = None, width: float = 345) -> str:
        """Return a LaTeX ``table``, which needs the booktabs package.

        A table that may not fit on one page is a ``longtable``, which also needs that package.

        Parameters
        ----------
        label : str, optional
            The key by which the document refers to the table.
        width : float, default 345
            The text width in points, at a font size of 10. To fit it, the labels wrap, then the
            confidence intervals move under the estimates, and then the models continue in a
            further table.
        """
        if not (
            label is None or (isinstance(label, str) and re.fullmatch(r"[\w:./-]+", label, re.A))
        ):
            raise ValueError(f"label may hold letters, digits and : . / - _, unlike {label!r}.")
        if not (isinstance(width, Real) and 0 < width < math.inf):
            raise ValueError(f"width must be a number of points, such as 345, not {width!r}.")
        return latex_float(self._table, self._notes, label, float(width))

    def to_frame(self, numeric: bool = False) -> pd.DataFrame:
        """Return the printed cells, with rows indexed by term and level, and columns by model.

        With ``numeric``, each model has ``estimate``, ``lower``, ``upper`` and ``pvalue`` instead,
        unrounded. A reference level's estimate is 1 or 0, and a penalised term's is NaN.
        Its ``to_csv`` and ``to_excel`` keep a label such as ``=>65`` from becoming a formula.
        """
        if numeric:
            return TableFrame(self._numbers, copy=True)
        printed, models = self._table, self._numbers.columns.unique(0)
        headers = list(zip(models.repeat(printed.group_size), printed.headers, strict=True))
        cells = [row.cells for row in printed.rows if not row.section]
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
    """Return a table for publication, with a column for each model.

    Parameters
    ----------
    *results
        Fitted, loaded, pooled or LoAIR results, or one list of them, or one dict by name. A fit
        of ``Causes`` has a column for each cause, and ``multinomial`` one for each class.
    names : list of str, optional
        A heading for each model.
    labels : dict, optional
        What to print for a column, as in ``{"age": "Age, years"}``, wherever it enters. A key may
        also be a whole term, a coefficient, the response, ``Observations`` or ``Events``.
    levels : dict, optional
        What to print for levels, as in ``{"sex": {1: "Male", 2: "Female"}}``.
    terms : list of str, optional
        The terms to show, in order. A column's name stands for all the terms that use it. A note
        says what else each model is adjusted for.
    ratios : bool or str, default True
        False shows coefficients throughout. A kind such as ``"hazard"`` chooses where a model has
        two. A model without a constant ratio always shows coefficients.
    pvalues : bool, default True
    statistics : list of {"llf", "edf", "aic", "bic"}, optional
        Rows to add under the counts. A mixed model has the marginal log-likelihood, AIC and BIC.
    digits : int, optional
        The number of decimals of estimates and confidence intervals. The default is 2, or more
        where a row needs them.
    alpha : float, default 0.05
    caption : str, optional
    notes : list of str, optional
        Footnotes that replace the automatic ones. A fit's warnings are always printed.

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
    critical_value(alpha)  # raises an error if alpha is out of range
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
            notes.append("A model's statistics cover all its columns, and appear under the first.")
    notes = [*_as_list(notes), *by_model(headings, [column.warnings for column in columns])]
    headers = list[layout.Column]()
    for column in columns:
        measure = initials(column.ratio) or "Estimate"
        headers.append(layout.Column(f"{measure} {interval}", "estimate"))
        if pvalues:
            headers.append(layout.Column("p"))
    printed = layout.Table(
        one_line(caption or ""),
        tuple(headers),
        tuple(_printed_rows([row for row in rows if row.part], columns, digits, pvalues)),
        tuple(_printed_rows([row for row in rows if not row.part], columns, digits, pvalues)),
        tuple(headings),
    )
    numbers = _numbers(rows, columns, [name or "Model 1" for name in headings])
    return ModelTable(printed, filter(None, map(one_line, notes)), numbers)


def _as_list(items: str | Iterable[str]) -> list[str]:
    return [items] if isinstance(items, str) else list(items)


def _named_fits(results: tuple[Any, ...], names: Any) -> tuple[list[Any], list[str]]:
    """Return the results as a list, and any names that were given for them."""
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
            advice = " Call its fit() first." if isinstance(each, DriftModel | LoairModel) else ""
            raise TypeError(
                f"table takes the results of drift, loair or pool, but model {number} is a "
                f"{type(each).__name__}.{advice}"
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
    """Return each column's heading: by default its response if these differ, or else a number."""

    def response(column: ModelColumn) -> str:
        encoder = column.encoder
        if column.cause is not None and not encoder.by_cause:
            return words.cause(encoder, column.cause)
        return words.expression(encoder.formula.response.label, encoder.schema)

    if not names:
        names = [response(model[0]) for model in models] if models[1:] else [""]
        if len({*names}) < len(names) or any(model[1:] for model in models if models[1:]):
            names = [f"Model {number + 1}" for number in range(len(names))]
    headings = []
    for name, model in zip(names, models, strict=True):
        encoder = model[0].encoder
        each = [words.cause(encoder, str(c.cause)) if encoder.by_cause else "" for c in model]
        for part in words.classes(encoder).values() or each:
            headings.append(", ".join(filter(None, [name, part])))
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
    """Yield the rows of counts, and then those of the statistics that were asked for."""
    columns = [column for model in models for column in model]
    found = {
        ("count", name): [column.totals.get(name) for column in columns]
        for column in columns
        for name in column.totals
    }
    for name in statistics:
        found["statistic", _STATISTICS[name]] = [
            None if at else printed_statistic(results, name)
            for results, model in zip(fits, models, strict=True)
            for at in range(len(model))
        ]
    for (kind, name), values in found.items():
        entries = (None if value is None else Entry(kind, name, (), value) for value in values)
        yield Row("", words.of(name) or name, None, tuple(entries))


def _printed_rows(
    rows: Sequence[Row], columns: Sequence[ModelColumn], digits: int | None, pvalues: bool
) -> Iterator[layout.Row]:
    """Yield the rounded rows. Each parameter after the location starts with a heading."""
    per_model = 2 if pvalues else 1
    for at, row in enumerate(rows):
        if row.of_further_parameter and not (at and rows[at - 1].part == row.part):
            scales = dict.fromkeys(
                c.scales[row.part] for c in columns if any(b.part == row.part for b in c.blocks)
            )
            title = f"{row.part.capitalize()}: {' or '.join(scales)}"
            yield layout.Row(title, ("",) * per_model * len(columns), section=True)
        cells = (
            cell(entry, column.shows_ratio(row.part), digits) if entry else Cell()
            for entry, column in zip(row.entries, columns, strict=True)
        )
        texts = tuple(text for each in cells for text in each[:per_model])
        label = row.term if row.level is None else row.level
        yield layout.Row(label, texts, indented=row.level is not None)


def _numbers(
    rows: Sequence[Row], columns: Sequence[ModelColumn], names: Sequence[str]
) -> pd.DataFrame:
    """Return the unrounded numbers of each model in each row."""

    def numbers(row: Row, entry: Entry | None, column: ModelColumn) -> list[float]:
        if entry is None:
            return [math.nan] * len(NUMBERS)
        null_value = 1.0 if column.shows_ratio(row.part) else 0.0
        replaced = {"reference": null_value, "edf": math.nan, "SD": math.nan}
        estimate = replaced.get(entry.kind, entry.estimate)
        return [estimate, entry.lower, entry.upper, entry.pvalue]

    values = [
        [x for pair in zip(row.entries, columns, strict=True) for x in numbers(row, *pair)]
        for row in rows
    ]
    labels = [
        (f"{row.part}: {row.term}" if row.of_further_parameter else row.term, row.level or "")
        for row in rows
    ]
    return pd.DataFrame(
        values,
        pd.MultiIndex.from_tuples(labels, names=LABELS),
        pd.MultiIndex.from_product([names, NUMBERS], names=["model", None]),
        dtype=float,
    )
