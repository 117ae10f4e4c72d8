"""Adjusted curves: averaged predictions along the response or a covariate, or by level."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drift_formula.engine.device import real
from drift_formula.exceptions import DataError, recorded_warnings
from drift_formula.fitted.model import FittedModel
from drift_formula.plots import marks, proportions, style
from drift_formula.plots.distributions import EXCEEDANCE, is_survival_time
from drift_formula.plots.style import AxesLike, Panel
from drift_formula.predict.averages import Averaging, average
from drift_formula.predict.population import Population, column_view, settings_of, training_values
from drift_formula.predict.quantities import taken_by

# Each value of a covariate needs the predictions of all rows anew, so it gets fewer points.
_RESPONSE_POINTS, _COVARIATE_POINTS = 100, 25
_MANY_ROWS = 10_000  # with more rows, steps are too small to see and points are slow to compute
_SAMPLED_ROWS = 500  # enough to find the range of the response, or its event times
_FEWEST_ON_A_CURVE = 4  # fewer values are drawn as separate points
_MOST_CURVES = 12  # more cannot be told apart
_MOST_TICKS = 13  # more labels would overlap
_SIZE = (5.2, 3.7)
_WORDS = {
    "cdf": "cumulative probability",
    "cumhazard": "cumulative hazard",
    "incidence": "cumulative incidence",
    "probabilities": "probability",
    "rmst": "restricted mean",
}
_IN_RESPONSE_UNITS = ("mean", "median", "quantile", "rmst")


def plot_average(
    fitted: FittedModel,
    which: str | None,
    at: Any,
    chosen: Mapping[str, Any] | None,
    by: Any,
    along: str | None,
    newdata: Any,
    cause: Any,
    alpha: float,
    debias: bool,
    ax: AxesLike,
) -> Figure:
    """Return a plot of `average`. ``chosen`` is its argument ``set``."""
    encoder = fitted.encoder
    timed = encoder.censored or fitted.family.support.steps
    if which is None and timed and (along is None or at is not None):
        which = "incidence" if encoder.causes else "survival"
    if along is not None:
        chosen = {along: _across(fitted, along), **(chosen or {})}
    if takes := taken_by(which):
        fitted.family.require(str(which))
    joined = False
    if at is None and along is None and takes and fitted.family.has_absolute_risk():
        at, joined = _grid(fitted, takes, chosen, newdata)
        # A restricted mean needs a horizon above 0.
        at = at[1:] if which == "rmst" and at is not None else at
        if which in ("hazard", "density") and at is not None and _is_open(fitted, at[0]):
            at = at[1:]
    causes = encoder.causes if which == "incidence" and cause is None else ()
    shown = []
    for each in causes or (cause,):
        asked = Averaging.of(fitted, which, at, each, alpha, debias)
        if asked.of_quantiles and encoder.response_levels:
            raise ValueError(
                "The quantiles of a categorical response are levels, and cannot be drawn. "
                'Plot "probabilities" or "cdf".'
            )
        table = average(asked, chosen, by, newdata).frame(alpha)
        one = _AveragePanel.of(table, asked, along, newdata is None)
        shown.append(replace(one, steps=False) if joined else one)
    rows = min(len(shown[0].table), marks.MOST_NAMES)
    size = _SIZE if shown[0].x else (_SIZE[0], 1.2 + 0.3 * max(rows, 3))
    return style.draw([Panel(one.along if one.x else one.side_by_side) for one in shown], ax, size)


def _is_open(fitted: FittedModel, value: float) -> bool:
    """Return whether this is an open lower end of the support, where the density is 0."""
    support = fitted.family.support
    return value == support.limits[0] and not bool(support.has_mass(real([value])))


def _measure(asked: Averaging, fitted: FittedModel) -> str:
    """Return the axis label of the averaged quantity."""
    which, encoder = asked.request.which, fitted.encoder
    if which == "mean" and encoder.model.outcome == "binary" and encoder.response_levels:
        event = f"{fitted.measured} = {encoder.response_levels[1]}"
        return f"probability of {event.removesuffix(' = True')}"
    if which == "survival" and not is_survival_time(encoder):
        return EXCEEDANCE
    name = _WORDS.get(which, which)
    return f"{name} of {fitted.measured}" if which in _IN_RESPONSE_UNITS else name


def _is_axis(values: pd.Series, whole: bool) -> bool:
    """Return whether these are enough numbers or dates for a curve. Counts need more."""
    fewest = 25 if whole else _FEWEST_ON_A_CURVE
    return values.dtype.kind in "iufMm" and values.nunique() >= fewest


def _across(fitted: FittedModel, name: str) -> list[Any]:
    """Return values across a covariate's training range, or its levels."""
    if (view := column_view(fitted, name)) is None:
        raise DataError(f"The range of {name!r} is known only to a model saved with data=True.")
    if not view.continuous:
        return training_values(fitted, view)
    return view.restore(fitted.encoder, view.nodes(_COVARIATE_POINTS)).tolist()


def _grid(fitted: FittedModel, takes: str, chosen: Any, newdata: Any) -> tuple[Any, bool]:
    """Return values of ``at`` across the response's range, and whether to hide the steps."""
    support = fitted.family.support
    if takes != "values" or fitted.encoder.response_levels:
        return np.arange(1, 20) / 20 if takes == "probabilities" else None, False
    if support.discrete:
        largest = fitted.family.largest_count
        return np.unique(np.linspace(0, largest, _RESPONSE_POINTS).astype(int)), False
    setting = settings_of(fitted, chosen)[0]
    with recorded_warnings():  # they are issued when the averages are computed
        rows = Population.of(fitted, newdata, None, setting).rows(setting)
        distribution = fitted.distribution(rows)
    some = distribution.take(slice(None, None, 1 + len(rows) // _SAMPLED_ROWS))
    if distribution.seen is None or distribution.follow_up is None:
        # The model keeps no observed range, so use one that holds nearly all of most rows' mass.
        lower, upper = some.quantile(real([[0.01], [0.99]]))
        low, high = float(lower.quantile(0.1)), float(upper.quantile(0.9))
    else:
        low, high = float(distribution.seen[0]), float(distribution.follow_up.min())
    low = 0.0 if support.limits[0] == 0 else low
    if not distribution.support.steps:
        return np.linspace(low, high, _RESPONSE_POINTS), False
    # Use every step if there are few, and otherwise some, evenly spaced in rank and in time.
    knots = some.knots().unique().numpy()
    times = np.unique(np.append(knots.clip(low, high), [low, high]))
    if len(times) <= 2 * _RESPONSE_POINTS:
        return times, False
    smooth = len(rows) > _MANY_ROWS
    count = _COVARIATE_POINTS if smooth else _RESPONSE_POINTS
    even = np.searchsorted(times, np.linspace(low, high, count)[:-1])
    return times[np.union1d(even, np.linspace(0, len(times) - 1, count).astype(int))], smooth


@dataclass(frozen=True)
class _AveragePanel:
    """A table of averages, and how to draw it. Its keys are its columns before ``estimate``.

    Attributes
    ----------
    names : dict
        The label of each key.
    varying : list of str
        The keys that have more than one value.
    x : str
        The key on the horizontal axis, or empty if the averages are listed down the vertical one.
    curved, steps : bool
        Whether the averages are joined by a curve, and whether that is a step function.
    measure : str
        The axis label of the averaged quantity, which is ``which``.
    observed : FittedModel, optional
        The model whose observed proportions are drawn too.
    """

    table: pd.DataFrame
    names: dict[str, str]
    varying: list[str]
    x: str
    curved: bool
    steps: bool
    measure: str
    title: str
    which: str
    logarithmic: bool
    observed: FittedModel | None

    @classmethod
    def of(
        cls, table: pd.DataFrame, asked: Averaging, along: str | None, of_training: bool
    ) -> "_AveragePanel":
        fitted = asked.fitted
        encoder, which = fitted.encoder, asked.request.which
        keys = list(table.columns)[: list(table.columns).index("estimate")]
        varying = [key for key in keys if table[key].nunique() > 1]
        whole = asked.fitted.family.support.discrete and not asked.of_quantiles
        axes = [key for key in reversed(varying) if _is_axis(table[key], key == "at" and whole)]
        x = along if along and along in axes else next(iter(axes), "at" if "at" in varying else "")
        names = {key: key for key in keys} | {
            "at": "order" if asked.of_quantiles else fitted.measured
        }
        held = [key for key in keys if key not in varying]
        title = [f"{names[key]} = {marks.value_name(table[key].iloc[0])}" for key in held]
        if which == "incidence":
            title.insert(0, f"cause {encoder.causes[asked.request.cause]}")
        steps = asked.fitted.family.support.steps and x == "at" and which not in _IN_RESPONSE_UNITS
        view = column_view(fitted, x) if x == along else None
        observed = which == ("proportion" if encoder.formula.response.trials else "mean")
        observed = observed and of_training and proportions.has_observed_proportions(fitted, x)
        words = _measure(asked, fitted), ", ".join(title + [proportions.NOTE] * observed), which
        marked = bool(view and view.logarithmic), fitted if observed else None
        return cls(table, names, varying, x, bool(axes), steps, *words, *marked)

    def _series(self, keys: list[str]) -> tuple[list[str], list[pd.DataFrame]]:
        """Return the name and the rows of each combination of these keys."""
        if not keys:
            return [""], [self.table]
        parts = [part for _, part in self.table.groupby(keys, observed=True, sort=False)]
        return marks.level_names(pd.concat([part[keys].iloc[:1] for part in parts])), parts

    def _heading(self, keys: list[str]) -> str:
        return ", ".join(self.names[key] for key in keys)

    def side_by_side(self, ax: Axes) -> None:
        """Draw each average with its confidence interval, one below another."""
        names, _ = self._series(self.varying)
        band = self.table[marks.BAND_COLUMNS].to_numpy(dtype=float)
        if len(names) > marks.MOST_NAMES:
            marks.levels_panel(names, {"": band}, self.measure, self.title).draw(ax)
            return
        marks.intervals(ax, names, [band])
        style.label(ax, self.measure, self._heading(self.varying), self.title)

    def along(self, ax: Axes) -> None:
        """Draw a series along ``x`` for each combination of the other keys."""
        x, curved = self.x, self.curved
        keys = [key for key in self.varying if key != x]
        names, parts = self._series(keys)
        if len(parts) > _MOST_CURVES:
            raise ValueError(
                f"{len(parts):,} curves cannot be told apart, and the limit is {_MOST_CURVES}. "
                "Choose fewer values in set, by or at."
            )
        values = self.table[x].drop_duplicates()
        values = values.sort_values() if curved else values
        bands = [
            part.drop_duplicates(x).set_index(x).reindex(values)[marks.BAND_COLUMNS].to_numpy()
            for part in parts
        ]
        if curved:
            places = marks.positions(values)
            if self.steps:
                places, bands = places.repeat(2)[1:], [b.repeat(2, axis=0)[:-1] for b in bands]
            lines = marks.curves(ax, places, bands)
            label = marks.mark_axis(ax, "x", values.rename(self.names[x]), self.logarithmic)
            ax.margins(x=0.02 if self.observed else 0)
            for line, part in zip(lines, parts, strict=True) if self.observed else ():
                levels = {key: part[key].iloc[0] for key in self.names if key not in (x, "at")}
                proportions.draw_proportions(ax, self.observed, x, levels, line)  # type: ignore[arg-type]
        else:
            lines, label = marks.dots(ax, np.arange(len(values)), bands), self.names[x]
            step = math.ceil(len(values) / _MOST_TICKS) if values.dtype.kind in "iuf" else 1
            ticks = [style.plain(marks.value_name(v)) for v in values]
            ax.set_xticks(range(0, len(values), step), ticks[::step])
        if x == "at" and self.which not in _IN_RESPONSE_UNITS:
            ax.set_ylim(0, 1.02 if self.which in ("survival", "cdf") else None)
        style.legend(ax, lines, names, self._heading(keys), beside=not curved)
        style.label(ax, label, self.measure, self.title)
