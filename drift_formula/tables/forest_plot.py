"""A forest plot: the table of a model's ratios, drawn on a logarithmic axis."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.textpath import text_to_path
from matplotlib.ticker import LogLocator

from drift_formula.data import Encoder
from drift_formula.data.model_matrix import LinearTerm
from drift_formula.engine.design.layout import full_label
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.expressions import display
from drift_formula.formula.spelling import listing
from drift_formula.inference.adjustment import CONDITIONAL, has_conditional_effects
from drift_formula.plots import marks, style
from drift_formula.plots.covariates import Terms, chosen_views
from drift_formula.plots.style import GREY, PALETTE, AxesLike, Panel
from drift_formula.tables.term_rows import (
    Block,
    Entry,
    Labels,
    cell,
    linear_entries,
    ratio_numbers,
    under,
    variable,
)

_ROW_HEIGHT, _AXIS_WIDTH = 0.23, 3.0  # inches
_NOTE_WIDTH = 70  # characters
_GAP = 12.0  # points between columns
# A confidence interval that goes this factor beyond every estimate is cut off with an arrow.
_REACH = 8.0
_MOST_ROWS = 120  # a taller figure cannot be read
_INDENT = "    "


@dataclass(frozen=True)
class _Row:
    """One row of a forest plot.

    ``values`` holds the ratio and the ends of its confidence interval. It is empty for a heading,
    and all 1 for a reference level. A ``section`` row names the cause of the rows below it.
    """

    name: str
    values: tuple[float, ...] = ()
    numbers: str = ""
    pvalue: str = ""
    reference: bool = False
    section: bool = False

    @property
    def drawn(self) -> bool:
        return bool(self.values) and all(0 < value < math.inf for value in self.values)


def plot_ratios(
    fitted: FittedModel,
    ratio: str,
    logs: pd.DataFrame,
    terms: Terms,
    labels: Any,
    levels: Any,
    alpha: float,
    ax: AxesLike,
) -> Figure:
    """Return a forest plot of the linear terms. ``logs`` is the table of their log ratios."""
    encoder, words, numbers = fitted.encoder, Labels(labels, levels), ratio_numbers(logs)
    part = fitted.family.ratios(encoder)[ratio].part
    linear = {full_label(part, term.label): term for term in encoder.linear[part] if term.names}
    order = tuple(full_label(part, label) for label in encoder.parts[part].labels)
    if terms is not None:
        order = tuple(dict.fromkeys(view.label for view in chosen_views(fitted, terms)))
    if not (shown := [label for label in order if label in linear]):
        raise ValueError(
            "A forest plot shows linear terms and factors, and there are none here. For a smooth "
            "term use plot_effects."
        )
    rows = list[_Row]()
    sections = {p: p and (words.of(p[:-1]) or f"Cause {p[:-1]}") for p in fitted.parts}
    for prefix, title in (words.classes(encoder) or sections).items():
        if title:
            rows.append(_Row(title, section=True))
        of_cause = under(prefix, numbers)
        rows += (
            row
            for label in shown
            for row in _term_rows(encoder, part, linear[label], of_cause, words)
        )
    if len(rows) > _MOST_ROWS:
        raise ValueError(
            f"A forest plot of {len(rows):,} rows cannot be read. Choose at most {_MOST_ROWS} with "
            "terms=."
        )
    return _forest(rows, ratio, " ".join(_notes(fitted, shown, words)), alpha, ax)


def _term_rows(
    encoder: Encoder, part: str, term: LinearTerm, numbers: pd.DataFrame, words: Labels
) -> Iterator[_Row]:
    first, *details = entries = linear_entries(encoder, part, term, numbers, math.nan)
    variables = dict.fromkeys(variable(x) for product in term.products for x, _ in product)
    block = Block(part, term.label, tuple(variables), tuple(entries))
    yield _row(words.term(block, encoder.schema), first)
    yield from (_row(_INDENT + words.detail([each], bracketed=True), each) for each in details)


def _row(name: str, entry: Entry) -> _Row:
    if entry.kind == "heading":
        return _Row(name)
    printed = cell(entry, ratio=True, digits=None)
    if entry.kind == "reference":
        return _Row(name, (1, 1, 1), printed.estimate, reference=True)
    row = _Row(name, (entry.estimate, entry.lower, entry.upper), "Not estimable")
    return replace(row, numbers=printed.estimate, pvalue=printed.pvalue) if row.drawn else row


def _notes(fitted: FittedModel, shown: list[str], words: Labels) -> Iterator[str]:
    """Yield notes on the other terms, and on any ratio that is an average or is conditional."""
    encoder = fitted.encoder

    def named(*expressions: str) -> str:
        return listing([words.expression(x, encoder.schema) for x in expressions])

    varying = {spec.label: spec.arguments[0] for spec in encoder.special if spec.traits.varies}
    averaged = {label: variable(x) for label, x in varying.items() if display(x) in shown}
    terms = (full_label(name, t) for name, part in encoder.parts.items() for t in part.labels)
    if others := [term for term in terms if term not in {*shown, *averaged}]:
        yield f"Also in the model: {named(*others)}."
    if averaged:
        changing = named(*averaged.values())
        yield f"The ratio of {changing} varies along {fitted.measured}: this is its average."
    if has_conditional_effects(encoder):
        yield CONDITIONAL


def _forest(rows: list[_Row], ratio: str, note: str, alpha: float, ax: AxesLike) -> Figure:
    """Return the figure, with a size that fits the rows and their text."""
    measure = ratio.capitalize()
    heading = measure if len(measure) < 16 else "Ratio"
    columns = {
        f"{heading} ({100 * (1 - alpha):g}% CI)": [row.numbers for row in rows],
        "p": [row.pvalue for row in rows],
    }
    text = sum(_width([name, *cells]) + _GAP for name, cells in columns.items())
    width = _AXIS_WIDTH + (text + _width([_short(row.name) for row in rows]) + _GAP) / 72
    size = width, 0.95 + 0.17 * math.ceil(len(note) / _NOTE_WIDTH) + _ROW_HEIGHT * len(rows)
    return style.draw([Panel(partial(_draw, rows, columns, measure, note))], ax, size)


def _short(name: str) -> str:
    name = name.replace("\n", " ")
    return name if len(name) <= 48 else f"{name[:28]}…{name[-19:]}"


def _width(texts: Sequence[str]) -> float:
    """Return the width in points of the widest of these texts in bold."""
    font = FontProperties(size="small", weight="bold")
    return max(text_to_path.get_text_width_height_descent(text, font, False)[0] for text in texts)


def _log_axis(ax: Axes, values: np.ndarray) -> tuple[float, float]:
    """Set up the axis for these ratios and confidence intervals, and return the range shown."""
    low = min(1.0, max(values[:, 1].min(), min(values[:, 0].min(), 1) / _REACH))
    high = max(1.0, min(values[:, 2].max(), max(values[:, 0].max(), 1) * _REACH))
    margin = (high / low) ** 0.05 if high > low else 2.0
    ends = low / margin, high * margin
    ax.set_xscale("log")
    ax.set_xlim(ends)
    marks.plain_ratios(ax.xaxis)
    if 3 < ends[1] / ends[0] < 12:
        # Within about a decade, 1, 2 and 5 alone would leave two ticks.
        ax.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7)))
    return low, high


def _draw(
    rows: list[_Row], columns: dict[str, list[str]], measure: str, note: str, ax: Axes
) -> None:
    drawn = {place: row for place, row in enumerate(rows) if row.drawn}
    low, high = _log_axis(ax, np.array([(1, 1, 1), *(row.values for row in drawn.values())]))
    ax.axvline(1, color=GREY, linewidth=0.7, zorder=1)
    for place, row in drawn.items():
        (ratio, lower, upper), colour = row.values, PALETTE[0]
        ax.hlines(place, max(lower, low), min(upper, high), color=colour, linewidth=1.3)
        fill = "white" if row.reference else colour
        ax.plot(ratio, place, "s", color=colour, markersize=5, markerfacecolor=fill)
        for end, arrow, beyond in (low, "<", lower < low), (high, ">", upper > high):
            if beyond:
                ax.plot(end, place, arrow, color=colour, markersize=5)

    names = [_short(row.name) for row in rows]
    ax.set_yticks(range(len(rows)), map(style.plain, names), ha="left")
    ax.tick_params(axis="y", length=0, pad=_width(names) + _GAP / 2)
    for row, name in zip(rows, ax.get_yticklabels(), strict=True):
        name.set_fontweight("normal" if row.name.startswith(_INDENT) else "bold")
        if row.section:
            name.set(fontstyle="italic", color=PALETTE[0])
            ax.axhspan(
                name.get_position()[1] - 0.45, name.get_position()[1] + 0.45, color="0.93", lw=0
            )
    ax.set_ylim(len(rows) - 0.4, -0.6)
    ax.spines["left"].set_visible(False)
    offset = _GAP
    for heading, cells in columns.items():
        for place, text in enumerate([heading, *cells], -1):
            ax.annotate(
                text,
                (1, max(place, -0.6)),
                (offset, 2 * (place < 0)),
                xycoords=("axes fraction", "data"),
                textcoords="offset points",
                va="bottom" if place < 0 else "center_baseline",
                fontsize="small",
                fontweight="bold" if place < 0 else "normal",
                annotation_clip=False,
            )
        offset += _width([heading, *cells]) + _GAP
    ax.set_xlabel(measure, fontsize="small")
    if note:
        under: dict[str, Any] = {
            "xycoords": ax.xaxis.label,
            "textcoords": "offset points",
            "color": GREY,
        }
        text = style.plain(textwrap.fill(note, _NOTE_WIDTH))
        ax.annotate(text, (0.5, 0), (0, -5), ha="center", va="top", fontsize="x-small", **under)
