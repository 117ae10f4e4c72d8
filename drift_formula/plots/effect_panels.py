"""A panel for each term's partial effect, as one model has it or as several do."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drift_formula.data import Encoder
from drift_formula.fitted.base import Results
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import (
    CURVE_POINTS,
    MASK_CELLS,
    ColumnView,
    TermView,
    gap_grids,
    marginal_to,
    within_rows,
)
from drift_formula.formula.term_kinds import LINEAR
from drift_formula.inference.contributions import MANY_TERMS
from drift_formula.plots import maps, marks, style
from drift_formula.plots.caterpillar import caterpillars
from drift_formula.plots.covariates import (
    Terms,
    by_cause,
    chosen_slopes,
    chosen_varying,
    chosen_views,
)
from drift_formula.plots.importance import MOST_PROFILES, by_size, with_importance
from drift_formula.plots.marks import Scale
from drift_formula.plots.style import Panel
from drift_formula.plots.varying_panels import varying_panels

LIMITS = ["effect", "lower", "upper"]


def plot_effects(
    results: Results,
    terms: Terms = None,
    ax: style.AxesLike = None,
    alpha: float = 0.05,
    simultaneous: bool = False,
    ratio: bool = False,
) -> Figure:
    """Draw each term over its training range, with limits at level ``1 - alpha``."""
    panels = [
        style.of_cause(prefix, panel)
        for prefix, part, own in by_cause(results, terms)
        for panel in _panels(part, own, ax is None, alpha, simultaneous, ratio)
    ]
    if not panels:
        raise ValueError("There is no term to plot. plot_distribution() shows the fit itself.")
    return style.draw(panels, ax)


def _scale(fitted: FittedModel, part: str, ratio: bool) -> Scale:
    if not ratio or part != "location":
        return Scale(fitted.effect_scale(part))
    family = fitted.family
    # A ratio that must first be divided by an estimated sigma would need that error too.
    unit = not family.intercepts(fitted.encoder).get("scale")
    for name, kind in family.ratios(fitted.encoder).items():
        if kind.sign > 0 and (unit or not kind.latent):
            return Scale(name, ratio=True)
    raise ValueError(
        f"The effects of this model are no log ratios, but on the scale "
        f"{fitted.effect_scale(part)!r}. For the outcome's own units, see plot_average."
    )


def _panels(
    results: Results, terms: Terms, free: bool, alpha: float, simultaneous: bool, ratio: bool
) -> list[Panel]:
    """A ``free`` layout is ours, and not that of the caller's axes."""
    fitted = results.fitted_model
    panels: list[Panel] = []
    titles = set()
    limits = partial(results.partial_effect, alpha=alpha, simultaneous=simultaneous)
    sloped, terms = chosen_slopes(fitted, terms)
    varying, others = chosen_varying(fitted, terms)
    views, sizes = chosen_views(fitted, others), dict[str, float]()
    if terms is None and (fitted.encoder.dotted or (free and len(views) >= MANY_TERMS)):
        views, sizes = by_size(results, views)
    for view in views:
        start = len(panels)
        if terms is None and view.label in varying.values():  # the mean of a curve that follows
            continue
        # Alone, a product or a power depends on where its variables have their zeros.
        beside = marginal_to(fitted.views(), view) if view.traits is LINEAR else []
        effect = partial(limits, view.label, combined=bool(beside))
        summed = {each.label for each in (view, *beside)}
        title = " + ".join(label for label in fitted.views() if label in summed)
        if title in titles and free:  # the powers of one column share a panel
            continue
        titles.add(title)
        scale = _scale(fitted, view.part, ratio)
        scale, view = replace(scale, name=view.measured_in(scale.name)), view.coefficient or view
        term = TermPanels(replace(view, label=title), fitted.encoder, scale)
        if view.mask is None and not view.stepwise:
            panels += term.profiles(
                effect, MOST_PROFILES if sizes and fitted.encoder.dotted else None
            )
        else:
            panels += term.with_gaps(effect)
        if view.label in sizes and not beside:
            panels[start] = with_importance(panels[start], sizes[view.label])
    for label, part in sloped.items():
        effects = results.random_effects(label, alpha)
        panels += caterpillars(effects, label, _scale(fitted, part, ratio))
    for label in varying:
        scale = _scale(
            fitted, "location", ratio or fitted.encoder.model.additive_in == "log hazard"
        )
        panels += varying_panels(results, label, scale, alpha, simultaneous)
    return panels


def on_grid(
    view: TermView, encoder: Encoder, effect: Callable[..., pd.DataFrame]
) -> tuple[pd.DataFrame, np.ndarray, bool]:
    """The points to draw, the band there, and whether it is a contrast with the first point."""
    values = effect()
    grid = values[["lag"]] if view.stepwise else view.grid(encoder)
    values = values[: len(grid)]
    if contrast := view.wants_reference(values):
        values = effect(reference=grid[:1])[: len(grid)]
    return grid, values[LIMITS].to_numpy(), contrast


@dataclass(frozen=True)
class TermPanels:
    """Lays out one term's effects, which are measured in ``scale``."""

    view: TermView
    encoder: Encoder
    scale: Scale

    def panels(self, grid: pd.DataFrame, bands: dict[str, np.ndarray]) -> list[Panel]:
        """Of each model's band on the view's grid."""
        view, dimensions = self.view, len(self.view.continuous)
        if view.stepwise:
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

    def with_gaps(self, effect: Callable[..., pd.DataFrame]) -> list[Panel]:
        """The term's panels, with what it is where a value is missing."""
        view = self.view
        grid, band, contrast = on_grid(view, self.encoder, effect)
        gaps = [
            (
                rest,
                points,
                effect(points, reference=grid[:1] if contrast else None)[LIMITS].to_numpy(),
            )
            for rest, points in gap_grids(view, self.encoder)
        ]
        if gaps and len(view.columns) == 1:
            _, point, extra = gaps[0]
            if view.continuous:
                curve = self.panels(grid, {"": band})[0]
                return [Panel(partial(marks.with_missing, curve, self.scale.shown(extra)))]
            return self.panels(pd.concat([grid, point]), {"": np.vstack([band, extra])})
        panels = self.panels(grid, {"": band})
        for rest, points, extra in gaps:
            shown = points[[column.name for column in rest.columns]]
            panels += replace(self, view=rest).panels(shown, {"": extra})
        return panels

    def profiles(
        self, effect: Callable[..., pd.DataFrame], most: int | None = None
    ) -> Iterator[Panel]:
        """Along each column in turn, for a term of too many to cross, or the ``most`` steep."""
        label, columns = self.view.label, self.view.columns
        grids = [self.view.profile(self.encoder, column) for column in columns]
        ends = np.cumsum([len(grid) for grid in grids])[:-1]
        bands = np.split(effect(pd.concat(grids, ignore_index=True))[LIMITS].to_numpy(), ends)
        each = list(zip(columns, grids, bands, strict=True))
        if most is not None:
            each = sorted(each, key=lambda found: -found[2][:, 0].std())[:most]
        for column, points, band in each:
            title = label if len(label) <= 40 else f"{label[:38]}…)"
            title += f" along {column.name}, others typical" * (len(columns) > 1)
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
