"""Plots of the partial effect of each term, for one model or for several overlaid."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import full_label
from drift_formula.exceptions import DataError, warn
from drift_formula.fitted.base import Results
from drift_formula.fitted.classes import against_reference
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import (
    CURVE_POINTS,
    MASK_CELLS,
    ColumnView,
    TermView,
    marginal_to,
    missing_value_grids,
    within_rows,
)
from drift_formula.formula.term_kinds import LINEAR
from drift_formula.inference.contributions import MANY_TERMS
from drift_formula.plots import classes, maps, marks, style
from drift_formula.plots.covariates import (
    Terms,
    by_cause,
    chosen_slopes,
    chosen_varying,
    chosen_views,
)
from drift_formula.plots.marks import Scale
from drift_formula.plots.style import Panel

_EFFECT_BAND = ["effect", "lower", "upper"]
# Limits on the panels of a formula that selects all columns, as nb(.) and deep(.) do.
_MOST_TERMS = 24  # terms per distribution parameter: six rows of panels
_MOST_PROFILES = 4  # inputs per network: one row of panels


def plot_effects(
    results: Results,
    terms: Terms = None,
    ax: style.AxesLike = None,
    alpha: float = 0.05,
    simultaneous: bool = False,
    ratio: bool = False,
    groups: bool = False,
) -> Figure:
    """Return a figure of each term's effect, with confidence intervals at level ``1 - alpha``.

    A panel of random effects takes the room of several curves. Beside other terms it is drawn only
    if it is named, if the caller gives the axes, or with ``groups``.
    """
    panels = [
        style.of_cause(prefix, panel)
        for prefix, part, labels in by_cause(results, terms)
        for panel in _panels(part, labels, ax is None, alpha, simultaneous, ratio, groups)
    ]
    if not panels:
        raise ValueError("There is no term to plot. plot_distribution() shows the fit itself.")
    return style.draw(panels, ax)


def _scale(fitted: FittedModel, part: str, ratio: bool) -> Scale:
    """Return the axis scale for a parameter's effects: additive, or exponentiated to ratios."""
    kinds = {n: k for n, k in fitted.family.ratios(fitted.encoder).items() if k.part == part}
    if not ratio or not (kinds or part == "location"):
        return Scale(fitted.effect_scale(part))
    for name, kind in kinds.items():
        # An effect that must first be divided by an estimated sigma would need its uncertainty too.
        if kind.sign > 0 and not kind.divisor:
            return Scale(name, ratio=True)
    raise ValueError(
        "The effects of this model are not log ratios. They are on the scale "
        f"{fitted.effect_scale(part)!r}. For the outcome's own units, see plot_average."
    )


def _panels(
    results: Results,
    terms: Terms,
    new_axes: bool,
    alpha: float,
    simultaneous: bool,
    ratio: bool,
    groups: bool = False,
) -> list[Panel]:
    """Return one model's panels. On ``new_axes`` they may be sorted, and repeats left out."""
    fitted = results.fitted_model
    panels: list[Panel] = []
    titles = set()
    with_intervals = partial(results.partial_effect, alpha=alpha, simultaneous=simultaneous)
    random_slopes, terms = chosen_slopes(fitted, terms)
    varying, others = chosen_varying(fitted, terms)
    views, importances = chosen_views(fitted, others), dict[str, float]()
    fixed = [view for view in views if not view.traits.random]
    if fixed and terms is None and new_axes and not groups:
        views, random_slopes = fixed, {}
    if terms is None and (fitted.encoder.dotted or (new_axes and len(views) >= MANY_TERMS)):
        views, importances = _by_importance(results, views)
    for view in views:
        start = len(panels)
        if terms is None and view.label in varying.values():  # drawn with its varying term
            continue
        # Without its lower-order terms, a product or power depends on its variables' origins.
        lower_order = marginal_to(fitted.views(), view) if view.traits is LINEAR else []
        effect = partial(with_intervals, view.label, combined=bool(lower_order))
        summed = {each.label for each in (view, *lower_order)}
        title = " + ".join(label for label in fitted.views() if label in summed)
        if title in titles and new_axes:  # the powers of one column share a panel
            continue
        titles.add(title)
        if fitted.layout.classes:
            panels += _class_panels(results, view, alpha, simultaneous, ratio)
            if view.label in importances and panels[start:]:
                panels[start] = _with_importance(panels[start], importances[view.label])
            continue
        scale = _scale(fitted, view.part, ratio)
        scale, view = replace(scale, name=view.measured_in(scale.name)), view.coefficient or view
        term = TermPanels(replace(view, label=title), fitted.encoder, scale)
        if view.mask is None and not view.by_lag:
            panels += term.profiles(
                effect, _MOST_PROFILES if importances and fitted.encoder.dotted else None
            )
        else:
            panels += term.with_missing(effect)
        if view.label in importances and not lower_order:
            panels[start] = _with_importance(panels[start], importances[view.label])
    for label, part in random_slopes.items():
        effects = results.random_effects(label, alpha)
        panels += marks.caterpillars(effects, label, _scale(fitted, part, ratio))
    for label in varying:
        scale = _scale(fitted, "location", ratio or fitted.family.varies_by_period(fitted.encoder))
        panels += _varying_panels(results, label, scale, alpha, simultaneous)
    return panels


def _class_panels(
    results: Results, view: TermView, alpha: float, simultaneous: bool, ratio: bool
) -> Iterator[Panel]:
    """Yield a term's panels for an unordered response: probabilities, or effects on each class."""
    fitted = results.fitted_model
    if integrated := [p for p in fitted.by_label()[view.label] if p.term.integrated]:
        for placed in integrated:
            effects, scale = (
                results.random_effects(placed.name, alpha),
                _scale(fitted, placed.part, ratio),
            )
            yield from marks.caterpillars(effects, placed.name, scale)
    elif ratio or not classes.has_typical_row(fitted):
        make: Any = type(results)
        for part in fitted.layout.classes[1:]:
            contrast = make(results.model, against_reference(fitted, part))
            terms = [view.label] * (view.label in contrast.fitted_model.views())
            for panel in _panels(contrast, terms, False, alpha, simultaneous, ratio):
                yield style.of_cause(full_label(part, ""), panel, word="")
    else:
        for each in classes.gridded(view):
            grid, groups = classes.class_probabilities(fitted, each, alpha, simultaneous)
            for bands in groups:
                yield from TermPanels(each, fitted.encoder, classes.PROBABILITY).panels(grid, bands)


def on_grid(
    view: TermView, encoder: Encoder, effect: Callable[..., pd.DataFrame]
) -> tuple[pd.DataFrame, np.ndarray, bool]:
    """Return the points to draw, the band, and whether it is a contrast with the first point."""
    values = effect()
    grid = values[["lag"]] if view.by_lag else view.grid(encoder)
    values = values[: len(grid)]
    if contrast := view.wants_reference(values):
        values = effect(reference=grid[:1])[: len(grid)]
    return grid, values[_EFFECT_BAND].to_numpy(), contrast


@dataclass(frozen=True)
class TermPanels:
    """Makes the panels of one term, whose effects are measured in ``scale``."""

    view: TermView
    encoder: Encoder
    scale: Scale

    def panels(self, grid: pd.DataFrame, bands: dict[str, np.ndarray]) -> list[Panel]:
        """Return the panels for each model's band on the view's grid."""
        view, dimensions = self.view, len(self.view.continuous)
        if view.by_lag:
            return [Panel(partial(self._lags, grid["lag"].to_numpy(), bands))]
        step = (1, CURVE_POINTS, MASK_CELLS**2)[dimensions]
        levels = marks.level_names(grid.iloc[::step, dimensions:])
        if dimensions == 0:
            first = next(iter(bands.values()))[:, 0]
            ordered = any(self.encoder.schema[column.name].ordered for column in view.columns)
            ranked = view.traits.random or (view.traits.groups and not ordered)
            order = np.argsort(first) if ranked else np.arange(len(levels))
            bands = {model: band[order] for model, band in bands.items()}
            return [marks.levels_panel([levels[i] for i in order], bands, self.scale, view.label)]
        if dimensions == 2:
            titles = [self._title(level, model) for model in bands for level in levels]
            values, masks = np.vstack(list(bands.values()))[:, 0], view.masks() * len(bands)
            return maps.maps(view, self.encoder, values, masks, titles, self.scale)
        # By model, level and point. Each level is drawn over its own range.
        curves = np.reshape(list(bands.values()), (len(bands), len(levels), step, 3))
        curves[:, ~np.stack([within_rows(mask) for mask in view.masks()])] = np.nan
        draw = partial(self._curves, view.columns[0])
        if len(bands) == 1:
            factors = ", ".join(column.name for column in view.columns[1:])
            return [Panel(partial(draw, curves[0], levels, factors, view.label))]
        return [
            Panel(partial(draw, curves[:, i], list(bands), "", self._title(level)))
            for i, level in enumerate(levels)
        ]

    def with_missing(self, effect: Callable[..., pd.DataFrame]) -> list[Panel]:
        """Return the term's panels, including the effects of missing values."""
        view = self.view
        grid, band, contrast = on_grid(view, self.encoder, effect)
        missing_effects = [
            (
                rest,
                points,
                effect(points, reference=grid[:1] if contrast else None)[_EFFECT_BAND].to_numpy(),
            )
            for rest, points in missing_value_grids(view, self.encoder)
        ]
        if missing_effects and len(view.columns) == 1:
            _, point, extra = missing_effects[0]
            if view.continuous:
                curve = self.panels(grid, {"": band})[0]
                return [Panel(partial(marks.with_missing, curve, self.scale.shown(extra)))]
            return self.panels(pd.concat([grid, point]), {"": np.vstack([band, extra])})
        panels = self.panels(grid, {"": band})
        for rest, points, extra in missing_effects:
            shown = points[[column.name for column in rest.columns]]
            panels += replace(self, view=rest).panels(shown, {"": extra})
        return panels

    def profiles(
        self, effect: Callable[..., pd.DataFrame], most: int | None = None
    ) -> Iterator[Panel]:
        """Yield a panel along each input of a term that has too many for a grid.

        The other inputs are held at typical values. ``most`` keeps only that many of the steepest.
        """
        label, columns = self.view.label, self.view.columns
        grids = [self.view.profile(self.encoder, column) for column in columns]
        ends = np.cumsum([len(grid) for grid in grids])[:-1]
        bands = np.split(effect(pd.concat(grids, ignore_index=True))[_EFFECT_BAND].to_numpy(), ends)
        each = list(zip(columns, grids, bands, strict=True))
        if most is not None:
            each = sorted(each, key=lambda found: -found[2][:, 0].std())[:most]
        for column, points, band in each:
            title = label if len(label) <= 40 else f"{label[:38]}…)"
            if len(columns) > 1:
                title += f" along {column.name}, others typical"
            if column.continuous:
                yield Panel(partial(self._curves, column, band[None], [""], "", title))
            else:
                names = marks.level_names(points[[column.name]])
                yield marks.levels_panel(names, {"": band}, self.scale, title)

    def _title(self, *parts: str) -> str:
        return ": ".join(filter(None, (self.view.label, *parts)))

    def _curves(
        self, column: ColumnView, bands: np.ndarray, names: list[str], by: str, title: str, ax: Axes
    ) -> None:
        x = marks.positions(column.restore(self.encoder, column.nodes(CURVE_POINTS)))
        bands = self.scale.shown(bands)
        style.legend(ax, marks.curves(ax, x, bands), names, by)
        self.scale.mark(ax, "y")
        marks.keep_curves_legible(ax, bands)
        nodes = column.restore(self.encoder, column.nodes())
        style.label(ax, marks.mark_axis(ax, "x", nodes, column.logarithmic), self.scale.name, title)
        marks.rug(ax, marks.positions(nodes), column.shares)

    def _lags(self, lags: np.ndarray, bands: dict[str, np.ndarray], ax: Axes) -> None:
        self.scale.mark(ax, "y")
        shown = [self.scale.shown(band) for band in bands.values()]
        style.legend(ax, marks.dots(ax, lags, shown), list(bands))
        ax.set_xlim(0.3, len(lags) + 0.7)
        style.label(ax, "lag", f"{self.scale.name}, per unit", self.view.label)


def _by_importance(
    results: Results, views: list[TermView]
) -> tuple[list[TermView], dict[str, float]]:
    """Return the views to draw, with the most important first, and the importance of each."""
    fitted = results.fitted_model
    try:
        importances = results.importance().to_dict()
    except DataError:  # a loaded model may have neither the importances nor the rows
        return views, {}
    views = sorted(views, key=lambda view: -importances.get(view.label, 0))
    most = _MOST_TERMS if fitted.encoder.dotted else None
    shown = [
        view
        for part in fitted.encoder.parts
        for view in [v for v in views if v.part == part][:most]
    ]
    if len(shown) < len(views):
        warn(
            f"The {len(shown)} most important of {len(views)} terms are drawn. For others, name "
            "them, as in plot_effects(list(results.importance().index)).",
            UserWarning,
        )
    return shown, importances


def _with_importance(panel: Panel, size: float) -> Panel:
    """Return the panel with its importance under the title, since each has its own axis range."""

    def draw(ax: Axes) -> None:
        panel.draw(ax)
        ax.set_title(ax.get_title(), fontsize="medium", pad=14)
        place = 0.5, 1.01, f"importance {size:.3g}"
        ax.text(*place, transform=ax.transAxes, ha="center", fontsize="x-small", color=style.GREY)

    return replace(panel, draw=draw)


def _varying_panels(
    results: Results, label: str, scale: Scale, alpha: float, simultaneous: bool
) -> Iterator[style.Panel]:
    """Yield a panel for each coefficient of a ``varying`` term, with its mean as a dashed line."""
    effects = results.partial_effect(label, alpha=alpha, simultaneous=simultaneous)
    p, params = results.term_tests().loc[label, "pvalue"], results.params
    test = "" if np.isnan(p) else ", constancy p " + ("< 0.001" if p < 0.001 else f"= {p:.2g}")
    names = effects["coefficient"]
    for name in names.unique():
        title = label + test if label == f"varying({name})" else f"{name} in {label}{test}"
        yield style.Panel(
            partial(_draw_varying, effects[names == name], params[name], scale, title)
        )


def _threshold_label(name: str) -> str:
    below, _, above = name.partition("|")
    return (
        style.plain(name)
        if len(name) < 10
        else f"{style.wrapped(below, 14)} |\n{style.wrapped(above, 14)}"
    )


def _draw_varying(effects: pd.DataFrame, mean: float, scale: Scale, title: str, ax: Axes) -> None:
    along, band = effects.iloc[:, 1], effects[_EFFECT_BAND].to_numpy()
    if pd.api.types.is_numeric_dtype(along):
        marks.curves(ax, along.to_numpy(), [scale.shown(band)])
        scale.mark(ax, "y")
        marks.keep_curves_legible(ax, scale.shown(band)[None])
        marks.mark_axis(ax, "x", along)
    else:
        marks.dots(ax, np.arange(len(band)), [scale.shown(band)])
        scale.mark(ax, "y")
        ax.set_xticks(range(len(band)), [_threshold_label(name) for name in along])
        ax.set_xlim(-0.5, len(band) - 0.5)
    ax.axhline(
        float(scale.shown(np.array(mean))), color=style.PALETTE[1], linestyle="--", linewidth=1
    )
    style.label(ax, along.name, scale.name, title)
