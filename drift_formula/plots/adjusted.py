"""Averages over rows, drawn along the response, along a covariate, or side by side."""

import math
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drift_formula.engine.device import real
from drift_formula.exceptions import DataError
from drift_formula.fitted.model import FittedModel
from drift_formula.plots import marks, style
from drift_formula.plots.style import AxesLike, Panel
from drift_formula.predict.averages import Averaging, average
from drift_formula.predict.population import Population, column_view, settings_of, training_values
from drift_formula.predict.quantities import taken_by

_RESPONSE_POINTS, _COVARIATE_POINTS = 100, 25
_MANY_ROWS = 10_000  # whose steps are too small to see, while each point is a pass over them all
_FEWEST_ON_A_CURVE = 4
_MOST_CURVES = 12
_MOST_TICKS = 13
_SIZE = (5.2, 3.7)
_BAND = ["estimate", "lower", "upper"]
_WORDS = {
    "cdf": "cumulative probability",
    "cumhazard": "cumulative hazard",
    "incidence": "cumulative incidence",
    "probabilities": "probability",
    "rmst": "restricted mean",
}
_IN_ITS_UNITS = ("mean", "median", "quantile", "rmst")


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
    ax: AxesLike,
) -> Figure:
    encoder = fitted.encoder
    timed = encoder.censored or fitted.family.support.steps
    if which is None and timed and (along is None or at is not None):
        which = "incidence" if encoder.causes else "survival"
    if along is not None:
        chosen = {along: _across(fitted, along), **(chosen or {})}
    takes = taken_by(which)
    joined = False
    if at is None and along is None and takes and fitted.family.predicts("cumhazard"):
        at, joined = _grid(fitted, takes, chosen, newdata)
        # A restricted mean needs a horizon above 0.
        at = at[1:] if which == "rmst" and at is not None else at
        if which in ("hazard", "density") and at is not None and _is_open(fitted, at[0]):
            at = at[1:]
    causes = encoder.causes if which == "incidence" and cause is None else ()
    shown = []
    for each in causes or (cause,):
        asked = Averaging.of(fitted, which, at, each, alpha)
        if asked.of_quantiles and encoder.response_levels:
            raise ValueError('The quantiles of levels are levels. Plot "probabilities" or "cdf".')
        one = _Shown.of(average(asked, fitted, chosen, by, newdata), asked, fitted, along)
        shown.append(replace(one, steps=False) if joined else one)
    rows = min(len(shown[0].table), marks.MOST_NAMES)
    size = _SIZE if shown[0].x else (_SIZE[0], 1.2 + 0.3 * max(rows, 3))
    return style.draw([Panel(one.along if one.x else one.side_by_side) for one in shown], ax, size)


def _is_open(fitted: FittedModel, value: float) -> bool:
    """Whether this is an end of the support that has no mass, where a density is given as 0."""
    support = fitted.family.support
    return value == support.limits[0] and not bool(support.has_mass(real([value])))


def _measure(asked: Averaging, fitted: FittedModel) -> str:
    which, encoder = asked.request.which, fitted.encoder
    if which == "mean" and encoder.model.outcome == "binary" and encoder.response_levels:
        event = f"{fitted.measured} = {encoder.response_levels[1]}"
        return f"probability of {event.removesuffix(' = True')}"
    if which == "survival" and asked.fitted.family.support.discrete:
        return f"probability of a higher {fitted.measured}"
    return _WORDS.get(which, which) + f" of {fitted.measured}" * (which in _IN_ITS_UNITS)


def _is_axis(values: pd.Series, whole: bool) -> bool:
    """Whether there are enough numbers or dates for a curve. Few whole ones are shown apart."""
    fewest = 25 if whole else _FEWEST_ON_A_CURVE
    return values.dtype.kind in "iufMm" and values.nunique() >= fewest


def _across(fitted: FittedModel, name: str) -> list[Any]:
    if (view := column_view(fitted, name)) is None:
        raise DataError(f"The range of {name!r} is known only to a model saved with data=True.")
    if not view.continuous:
        return training_values(fitted, view)
    return view.restore(fitted.encoder, view.nodes(_COVARIATE_POINTS)).tolist()


def _grid(fitted: FittedModel, takes: str, chosen: Any, newdata: Any) -> tuple[Any, bool]:
    """Values of ``at`` across the response's range, and whether they stand for unseen steps."""
    support = fitted.family.support
    if takes != "values" or fitted.encoder.response_levels:
        return np.arange(1, 20) / 20 if takes == "probabilities" else None, False
    if support.discrete:
        largest = getattr(support, "largest", 0.0)
        return np.unique(np.linspace(0, largest, _RESPONSE_POINTS).astype(int)), False
    setting = settings_of(fitted, chosen)[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        rows = Population.of(fitted, newdata, None, setting).rows(setting)
        conditional = fitted.conditional(rows)
    assert conditional.seen is not None and conditional.follow_up is not None
    low = 0.0 if support.limits[0] == 0 else float(conditional.seen[0])
    high = float(conditional.follow_up.min())
    if not conditional.support.steps:
        return np.linspace(low, high, _RESPONSE_POINTS), False
    # Every step while they are few, and else steps that are evenly spaced in rank and in time.
    knots = conditional.take(slice(None, None, 1 + len(rows) // 500)).knots().unique().numpy()
    times = np.unique(np.append(knots.clip(low, high), [low, high]))
    if len(times) <= 2 * _RESPONSE_POINTS:
        return times, False
    smooth = len(rows) > _MANY_ROWS
    count = _COVARIATE_POINTS if smooth else _RESPONSE_POINTS
    even = np.searchsorted(times, np.linspace(low, high, count)[:-1])
    return times[np.union1d(even, np.linspace(0, len(times) - 1, count).astype(int))], smooth


@dataclass(frozen=True)
class _Shown:
    """``names`` says what to call each key of the table, of which some are ``varying``.

    One of those may be the axis ``x``, which is ``curved`` unless its values stand apart.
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

    @classmethod
    def of(
        cls, table: pd.DataFrame, asked: Averaging, fitted: FittedModel, along: str | None
    ) -> "_Shown":
        encoder, which = fitted.encoder, asked.request.which
        keys = list(table.columns)[: list(table.columns).index("at") + 1]
        varying = [key for key in keys if table[key].nunique() > 1]
        whole = asked.fitted.family.support.discrete and not asked.of_quantiles
        axes = [key for key in reversed(varying) if _is_axis(table[key], key == "at" and whole)]
        x = along if along and along in axes else next(iter(axes), "at" * ("at" in varying))
        names = {key: key for key in keys} | {
            "at": "order" if asked.of_quantiles else fitted.measured
        }
        held = [key for key in keys if key not in varying and table[key].notna().all()]
        title = [f"{names[key]} = {marks.value_name(table[key].iloc[0])}" for key in held]
        if which == "incidence":
            title.insert(0, f"cause {encoder.causes[asked.request.cause]}")
        steps = asked.fitted.family.support.steps and x == "at" and which not in _IN_ITS_UNITS
        looks = x, bool(axes), steps, _measure(asked, fitted), ", ".join(title)
        return cls(table, names, varying, *looks, which)

    def _series(self, keys: list[str]) -> tuple[list[str], list[pd.DataFrame]]:
        """The name and the rows of each combination of these keys."""
        if not keys:
            return [""], [self.table]
        parts = [part for _, part in self.table.groupby(keys, observed=True, sort=False)]
        return marks.level_names(pd.concat([part[keys].iloc[:1] for part in parts])), parts

    def _heading(self, keys: list[str]) -> str:
        return ", ".join(self.names[key] for key in keys)

    def side_by_side(self, ax: Axes) -> None:
        names, _ = self._series(self.varying)
        band = self.table[_BAND].to_numpy(dtype=float)
        if len(names) > marks.MOST_NAMES:
            marks.levels_panel(names, {"": band}, self.measure, self.title).draw(ax)
            return
        marks.intervals(ax, names, [band])
        style.label(ax, self.measure, self._heading(self.varying), self.title)

    def along(self, ax: Axes) -> None:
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
            part.drop_duplicates(x).set_index(x).reindex(values)[_BAND].to_numpy() for part in parts
        ]
        if curved:
            places = marks.positions(values)
            if self.steps:
                places, bands = places.repeat(2)[1:], [b.repeat(2, axis=0)[:-1] for b in bands]
            lines = marks.curves(ax, places, bands)
            label = marks.mark_axis(ax, "x", values.rename(self.names[x]))
            ax.margins(x=0)
        else:
            lines, label = marks.dots(ax, np.arange(len(values)), bands), self.names[x]
            step = math.ceil(len(values) / _MOST_TICKS) if values.dtype.kind in "iuf" else 1
            ticks = [style.plain(marks.value_name(v)) for v in values]
            ax.set_xticks(range(0, len(values), step), ticks[::step])
        if x == "at" and self.which not in _IN_ITS_UNITS:
            ax.set_ylim(0, 1.02 if self.which in ("survival", "cdf") else None)
        style.legend(ax, lines, names, self._heading(keys), beside=not curved)
        style.label(ax, label, self.measure, self.title)
