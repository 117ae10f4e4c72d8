"""A forest plot: ratios on a log axis, between their names and their numbers."""

import itertools
import math
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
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
from drift_formula.data.columns import level_name
from drift_formula.data.model_matrix import LEVEL_MODES, LinearTerm
from drift_formula.formula.expressions import display, factor_source
from drift_formula.formula.spelling import listing
from drift_formula.inference.adjustment import (
    beside_curves,
    has_conditional_effects,
    network_caution,
    only_in_networks,
)
from drift_formula.inference.coefficients import critical_value, two_sided
from drift_formula.inference.fitted_model import FittedModel
from drift_formula.plots import marks, style
from drift_formula.plots.covariates import Terms, chosen_views
from drift_formula.plots.style import GREY, PALETTE, AxesLike, Panel

_MOST_ROWS = 120
_ROW_HEIGHT, _AXIS_WIDTH = 0.23, 3.0  # inches
_NOTE_WIDTH = 70  # characters
_GAP = 12.0  # points between columns
# Limits further than this factor beyond every estimate leave the axis, and end in an arrow.
_REACH = 8.0
_INDENT, _TIMES = "    ", " \N{MULTIPLICATION SIGN} "


@dataclass(frozen=True)
class _Row:
    """A heading has no ``limits``, and a reference level has limits of 1. A cause has a section."""

    name: str
    limits: tuple[float, ...] = ()
    reference: bool = False
    section: bool = False

    @property
    def drawn(self) -> bool:
        return bool(self.limits) and all(0 < value < math.inf for value in self.limits)

    def numbers(self) -> str:
        """With the decimals that tell the limits from each other and from 1, as `table` has."""
        if self.reference or not self.drawn:
            return "Reference" if self.reference else "Not estimable" * bool(self.limits)
        _, lower, upper = self.limits
        sizes = max((upper - lower) / 2, 1e-12), upper / 10
        decimals = max(2, *(-math.floor(math.log10(size)) for size in sizes))
        decimals += 1 in (round(lower, decimals), round(upper, decimals))
        forms = (f",.{decimals}f" if 0 < round(v, decimals) < 1e5 else ".2g" for v in self.limits)
        return "{} ({} to {})".format(*map(format, self.limits, forms))

    def pvalue(self, alpha: float, df: int | None) -> str:
        if self.reference or not self.drawn:
            return ""
        ratio, lower, upper = np.log(self.limits)
        value = two_sided(ratio * 2 * critical_value(alpha, df) / (upper - lower), df)
        return "<0.001" if value < 0.001 else ">0.999" if value > 0.999 else f"{value:.3f}"


@dataclass(frozen=True)
class _Words:
    """What to call the rows, from the caller's ``labels`` and ``levels``."""

    encoder: Encoder
    labels: Mapping[str, str]
    levels: Mapping[str, Mapping[Any, str]]

    def __post_init__(self) -> None:
        nested = isinstance(self.levels, Mapping) and all(
            isinstance(each, Mapping) for each in self.levels.values()
        )
        if not (nested and isinstance(self.labels, Mapping)):
            raise TypeError(
                'Write labels={"sex": "Sex"} and levels={"sex": {1: "Male", 2: "Female"}}.'
            )

    def of(self, name: str, otherwise: str | None = None) -> str:
        return str(self.labels.get(name, name if otherwise is None else otherwise))

    def _column(self, expression: str) -> str:
        """The column of which an expression is only a coding, or else the expression."""
        return display(factor_source(expression)).strip("`")

    def variable(self, expression: str) -> str:
        return self.of(display(expression), self.of(self._column(expression)))

    def level(self, expression: str, level: str) -> str:
        given = self.levels.get(self._column(expression), {})
        return str(next((text for key, text in given.items() if level_name(key) == level), level))

    def columns(self, expression: str, mode: str, alone: bool) -> list[str]:
        """A name for each column that a variable gives to a term, where they have plain ones."""
        if mode not in LEVEL_MODES:
            return ["" if mode == "number" else mode]
        coding, name = self.encoder.factors[expression], partial(self.level, expression)
        if mode == "full":
            return list(map(name, coding.levels))
        if coding.base is None:
            return []
        form = "{}" if alone else "({} vs {})"
        others = (level for level in coding.levels if level != coding.base)
        return [form.format(name(level), name(coding.base)) for level in others]


def _term_rows(term: LinearTerm, ratios: pd.DataFrame, words: _Words) -> list[_Row]:
    if not term.names or not set(term.names) <= set(ratios.index):
        return []
    items = [item for product in term.products for item in product]
    # The first variable of a product varies fastest.
    details = [
        _TIMES.join(filter(None, reversed(each)))
        for product in term.products
        for each in itertools.product(*(words.columns(*i, len(items) == 1) for i in product[::-1]))
    ]
    variables = dict.fromkeys(expression for expression, _ in items)
    heading = words.of(term.label, _TIMES.join(map(words.variable, variables)))
    limits = [tuple(ratios.loc[[name]].to_numpy()[0]) for name in term.names]
    if details == [""]:
        return [_Row(heading, limits[0])]
    plain = len(details) == len(limits)
    rows = [
        _Row(_INDENT + words.of(name, details[place] or heading if plain else name), limits[place])
        for place, name in enumerate(term.names)
    ]
    if plain and [mode for _, mode in items] == ["reduced"]:
        coding = words.encoder.factors[items[0][0]]
        reference = _Row(_INDENT + words.level(items[0][0], str(coding.base)), (1, 1, 1), True)
        rows.insert(coding.levels.index(coding.base), reference)
    return [_Row(heading), *rows]


def plot_ratios(
    fitted: FittedModel,
    ratios: pd.DataFrame,
    terms: Terms,
    labels: Mapping[str, str] | None,
    levels: Mapping[str, Mapping[Any, str]] | None,
    alpha: float,
    df: int | None,
    ax: AxesLike,
) -> Figure:
    encoder = fitted.encoder
    words = _Words(encoder, labels or {}, levels or {})
    linear = {term.label: term for term in encoder.linear["location"]}
    order = encoder.parts["location"].labels
    if terms is not None:
        order = tuple(dict.fromkeys(view.label for view in chosen_views(fitted, terms)))
    rows, shown = list[_Row](), set[str]()
    for prefix in fitted.parts:
        own = ratios[ratios.index.str.startswith(prefix)].rename(lambda name: name[len(prefix) :])  # noqa: B023
        found = {t: _term_rows(linear[t], own, words) for t in order if t in linear}
        shown |= {label for label, each in found.items() if each}
        if prefix and shown:
            rows.append(_Row(words.of(prefix[:-1], f"Cause {prefix[:-1]}"), section=True))
        rows += [row for each in found.values() for row in each]
    if not rows:
        raise ValueError(
            "A forest plot shows linear terms and factors, and there are none here. For a smooth "
            "term use plot_effects."
        )
    if len(rows) > _MOST_ROWS:
        raise ValueError(
            f"A forest plot of {len(rows):,} rows cannot be read. Choose at most {_MOST_ROWS} with "
            "terms=."
        )
    varying = {spec.label: spec.arguments[0] for spec in encoder.special if spec.traits.varies}
    averaged = {label: x for label, x in varying.items() if display(x) in shown}
    others = [words.of(t) for t in encoder.parts["location"].labels if t not in {*shown, *averaged}]
    notes = [f"Also in the model: {listing(others, 8)}."] if others else []
    if averaged:
        changing = listing([words.variable(x) for x in averaged.values()])
        notes.append(
            f"The ratio of {changing} varies along {fitted.measured}: this is its average."
        )
    note = " ".join([*notes, *_caveats(fitted, words)])
    measure = str(ratios.columns[0]).capitalize()
    heading = measure if len(measure) < 16 else "Ratio"
    columns = {
        f"{heading} ({100 * (1 - alpha):g}% CI)": [row.numbers() for row in rows],
        "p": [row.pvalue(alpha, df) for row in rows],
    }
    text = sum(_width([name, *cells]) + _GAP for name, cells in columns.items())
    width = _AXIS_WIDTH + (text + _width([_short(row.name) for row in rows]) + _GAP) / 72
    size = width, 0.95 + 0.17 * math.ceil(len(note) / _NOTE_WIDTH) + _ROW_HEIGHT * len(rows)
    return style.draw([Panel(partial(_draw, rows, columns, measure, note))], ax, size)


def _caveats(fitted: FittedModel, words: _Words) -> Iterator[str]:
    """Where a ratio is not the adjusted one that a reader would take it for."""
    if has_conditional_effects(fitted.encoder):
        yield "A main effect holds where what it interacts with is 0 or at its reference level."
    for factor, along in beside_curves(next(iter(fitted.parts.values())).views):
        yield f"{words.of(factor)} is not adjusted for {listing([*map(words.of, along)])}."
    if inputs := only_in_networks(fitted.encoder, beside_others=True):
        yield network_caution(listing([*map(words.of, inputs)], 8))


def _short(name: str) -> str:
    name = name.replace("\n", " ")
    return name if len(name) <= 48 else f"{name[:28]}…{name[-19:]}"


def _width(texts: Sequence[str]) -> float:
    """Of the widest, in points, were it bold."""
    font = FontProperties(size="small", weight="bold")
    return max(text_to_path.get_text_width_height_descent(text, font, False)[0] for text in texts)


def _log_axis(ax: Axes, limits: np.ndarray) -> tuple[float, float]:
    """Lay out an axis for these estimates and limits, and return the ends of what it shows."""
    low = min(1.0, max(limits[:, 1].min(), min(limits[:, 0].min(), 1) / _REACH))
    high = max(1.0, min(limits[:, 2].max(), max(limits[:, 0].max(), 1) * _REACH))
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
    low, high = _log_axis(ax, np.array([(1, 1, 1), *(row.limits for row in drawn.values())]))
    ax.axvline(1, color=GREY, linewidth=0.7, zorder=1)
    for place, row in drawn.items():
        (ratio, lower, upper), colour = row.limits, PALETTE[0]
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
