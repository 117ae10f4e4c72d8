"""Contrasts of population averages: differences, ratios and average slopes."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data.columns import level_name
from drift_formula.engine.design.layout import full_label
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import ColumnView
from drift_formula.formula.spelling import listing
from drift_formula.predict.average_table import AverageTable, crossed
from drift_formula.predict.averages import Averaging, population_for
from drift_formula.predict.linearised import Linearised
from drift_formula.predict.mixture import Average, limits_of
from drift_formula.predict.population import (
    Population,
    Setting,
    check_count,
    checked_values,
    column_view,
    listed,
    settings_of,
    training_values,
)

KINDS = {"difference": "-", "ratio": "/"}
# The step of a central difference, as a fraction of the covariate's range. The truncation error is
# of the order of its square, and the rounding error of an integral divided by it stays below 1e-6.
_STEP = 1e-5


@dataclass(frozen=True)
class Comparison:
    """The arguments of ``results.contrast`` that say what is compared. ``chosen`` is ``set``."""

    variable: str
    values: Any
    kind: str
    chosen: Mapping[str, Any] | None
    by: Any
    newdata: Any
    pairwise: bool
    interaction: bool
    simultaneous: bool


@dataclass(frozen=True)
class _Difference:
    """Averages on the scale of their contrast, or a difference of those.

    Attributes
    ----------
    bounds : Tensor
        An interval that allows for any values within the averages' confidence intervals.
    irregular : Tensor
        Where that interval is needed, because the normal approximation fails.
    limits : Tensor
        The range of possible values.
    """

    estimate: Linearised
    bounds: Tensor
    irregular: Tensor
    limits: Tensor
    reason: str

    @classmethod
    def of(cls, averaging: Averaging, average: Average, ratio: bool) -> "_Difference":
        estimate, bounds, limits = average.estimate, average.interval, average.limits
        if ratio and averaging.request.which == "location":
            sign = _ratio_sign(averaging)
            estimate, bounds = estimate / sign, (sign * bounds).sort(0).values
        elif ratio and not (estimate.values >= 0).all():
            raise DataError(
                f"The {averaging.request.which} is negative here, so it has no ratio. "
                "Use the difference."
            )
        elif ratio:
            estimate, bounds = estimate.log(), bounds.log()
            limits = limits_of(estimate.values, -math.inf, math.inf)
        return cls(estimate, bounds, _irregular(average), limits, average.reason)

    def less(self, other: "_Difference", per: float = 1.0) -> "_Difference":
        bounds, limits = self.bounds - other.bounds.flip(0), self.limits - other.limits.flip(0)
        estimate, irregular = self.estimate - other.estimate, self.irregular | other.irregular
        reason = self.reason or other.reason
        return _Difference(estimate / per, bounds / per, irregular, limits / per, reason)

    def numbers(self, fit: FittedModel) -> Tensor:
        """Return the rows of an `AverageTable`, from the values to the interval."""
        errors = self.estimate.standard_errors(fit).masked_fill(self.irregular, math.nan)
        interval = self.bounds.masked_fill(~self.irregular, math.nan)
        found = self.estimate.values, errors, self.estimate.df(fit), self.limits, interval
        return torch.vstack(found)


def _irregular(average: Average) -> Tensor:
    """Mark the averages that the normal approximation does not describe.

    A quantile may move in jumps, and an infinite effect gives an interval that fills the whole
    range. Their contrasts allow for any value within their intervals.
    """
    spans = average.interval.diff(dim=0)[0].abs()
    return average.standard_errors.isnan() | (spans >= 0.999999 * average.limits.diff(dim=0)[0])


def _ratio_sign(averaging: Averaging) -> int:
    """Return the sign that turns a shift of the location into the model's first log ratio."""
    family, encoder = averaging.fitted.family, averaging.fitted.encoder
    first = next(iter(family.ratios(encoder).values()), None)
    if first is None or first.divisor or first.part != "location":
        raise ValueError("A shift of this model's location is not a ratio. Use the difference.")
    return first.sign


def _require_pure_shift(fitted: FittedModel, variable: str) -> None:
    """Refuse a covariate that also changes the shape of the distribution."""
    for spec in fitted.encoder.special:
        reshapes = spec.traits.reshapes or spec.traits.varies
        if reshapes and variable in fitted.encoder.reads(*spec.expressions):
            raise ValueError(
                f"With {spec.label}, the effect of {variable} is not a single shift of the "
                "location. Contrast a mean, a quantile or a probability."
            )


def _require_estimated(fitted: FittedModel, variable: str) -> None:
    """Refuse a covariate all of whose columns were dropped, which would seem to have no effect."""
    encoder = fitted.encoder
    labels = [
        full_label(part, term.label)
        for part, terms in encoder.parts.items()
        for term in terms.terms
        if variable in encoder.reads(*term.inputs)
    ]
    for fit in fitted.parts.values():
        placed = fit.by_label()
        for label in labels:
            if label not in placed or any(fit.active[p.span].any() for p in placed[label]):
                return
    if labels:
        raise DataError(
            f"The effect of {variable} cannot be estimated: {listing(labels)} was dropped from the "
            "fit as constant or collinear with earlier terms. Leave out the terms that repeat it."
        )


def _require_common_shift(
    averaging: Averaging, population: Population, settings: list[Setting]
) -> None:
    """Refuse start-stop rows of unknown subjects, unless all in a group have the same shift."""
    fit, cause = averaging.fitted, averaging.request.cause
    first, *others = (
        fit.distribution(population.rows(each), quiet=True).by_cause[cause].location.flatten()
        for each in settings
    )
    for shifts in (pd.Series((other - first).numpy()) for other in others):
        groups = shifts.groupby(population.codes)
        if (groups.max() - groups.min()).max() > 1e-6 * shifts.abs().max():
            population.require_one_row_per_subject()


def _levels(fitted: FittedModel, view: ColumnView) -> list[Any]:
    """Return the training values, starting with any reference level that the formula chose."""
    encoder, values = fitted.encoder, training_values(fitted, view)
    codings = (c for x, c in encoder.factors.items() if encoder.reads(x) == (view.name,))
    names = [level_name(value) for value in values]
    bases = {c.base for c in codings if set(c.levels) == set(names) and c.base != names[0]}
    return sorted(values, key=lambda value: level_name(value) not in bases)


def _nudged(
    population: Population, view: ColumnView, step: float, others: Setting
) -> list[Setting]:
    """Return settings a step below and above each row's value, kept within the training range."""
    x, (low, high) = population.values(view.name), view.values
    x = np.where((low <= x) & (x <= high), x.clip(low + step, high - step), x)
    restore = population.encoder.restore
    return [others | {view.name: restore(view.name, x + shift).array} for shift in (-step, step)]


def _slope_step(
    averaging: Averaging, population: Population, view: ColumnView, others: Setting
) -> float:
    """Return the step for a central difference, or refuse if the model is not smooth there."""
    low, high = view.values

    def slopes(step: float) -> Tensor:
        down, up = (population.rows(setting) for setting in _nudged(population, view, step, others))
        fit, moves = averaging.fitted, list[Tensor]()
        for before, after in zip(
            *(fit.distribution(r, quiet=True).by_cause for r in (down, up)), strict=True
        ):
            each = ([*d.predictors.values(), *d.shape_parameters()] for d in (before, after))
            moves += [(new - old).flatten() for old, new in zip(*each, strict=True)]
        return torch.cat(moves) / step

    step = _STEP * (high - low)
    if view.logarithmic:
        step = min(step, 1e-3 * low)
    coarse, fine = slopes(step), slopes(step / 2)
    if (coarse - fine).abs().sum() > 0.05 * fine.abs().sum() or not fine.any():
        raise DataError(
            f"The model changes in steps along {view.name}, or is flat or infinitely steep at "
            "these rows, so it has no slope. Compare two values with values=(a, b)."
        )
    return step


def _checked(averaging: Averaging, asked: Comparison) -> ColumnView | None:
    """Refuse a contrast that has no meaning, and return the view of its variable."""
    fitted, variable, which = averaging.fitted, asked.variable, averaging.request.which
    if asked.kind not in KINDS:
        raise ValueError(f"kind must be 'difference' or 'ratio', not {asked.kind!r}.")
    view = column_view(fitted, variable)
    _require_estimated(fitted, variable)
    if which == "location":
        _require_pure_shift(fitted, variable)
    if averaging.of_quantiles and fitted.encoder.response_levels:
        raise ValueError(
            f"The {which} of {fitted.measured} is a level, and levels have no {asked.kind}. "
            'Contrast which="probabilities" or "cdf", or list the levels with average().'
        )
    if asked.values is None and view is None:
        raise DataError(
            f"The range of {variable!r} is known only to a model saved with data=True. "
            "Give values=."
        )
    return view


# Each difference, after the index of its name and that of its combination of ``set`` and ``by``.
Differences = Iterator[tuple[int, int, _Difference]]
Compared = tuple[Population, list[str], Differences]


def _slopes(
    averaging: Averaging, asked: Comparison, view: ColumnView, settings: list[Setting]
) -> Compared:
    """Return the slope along a number."""
    variable, support, ratio = view.name, averaging.fitted.family.support, asked.kind == "ratio"
    if variable in averaging.fitted.encoder.trial_columns:
        raise DataError(f"{variable} counts trials, so it has no slope. Give values=(a, b).")
    if averaging.of_quantiles and (support.discrete or support.steps):
        raise ValueError(
            "The quantiles of a count or of a step curve move in jumps, so they have no slope. "
            "Give values=(a, b)."
        )
    if asked.pairwise:
        raise ValueError(f"{variable} is a number, so pairwise=True needs values= to compare.")
    population = population_for(averaging, asked.newdata, asked.by, 2 * settings, variable)
    step = _slope_step(averaging, population, view, settings[0])
    entries = [_nudged(population, view, step, setting) for setting in settings]
    if population.split:
        _require_common_shift(averaging, population, entries[0])

    def differences() -> Differences:
        for cell, pair in enumerate(averaging.averages(population, entries)):
            down, up = (_Difference.of(averaging, each, ratio) for each in pair)
            yield 0, cell, up.less(down, 2 * step)

    name, which = "ratio per unit" if ratio else "slope", averaging.request.which
    if averaging.of_quantiles or which in ("hazard", "cumhazard"):  # not an average of the rows'
        name += f" of the population's {which}"
    return population, [name], differences()


def _between_values(
    averaging: Averaging, asked: Comparison, values: Any, settings: list[Setting]
) -> Compared:
    """Return each value against the first, or all pairs of values."""
    variable, ratio = asked.variable, asked.kind == "ratio"
    values = checked_values(averaging.fitted, variable, listed(values))
    if len(set(words := [level_name(value) for value in values])) < max(len(words), 2):
        raise DataError(f"A contrast needs two or more distinct values of {variable}, not {words}.")
    each = [setting | {variable: value} for value in values for setting in settings]
    population = population_for(averaging, asked.newdata, asked.by, each)
    if population.split:
        _require_common_shift(averaging, population, each[:: len(settings)])
    cells, firsts = len(settings) * len(population.groups), len(values) if asked.pairwise else 1
    check_count(math.comb(firsts, 2) * cells)
    pairs = {p: j for j, p in enumerate(combinations(range(len(values)), 2) if firsts > 1 else ())}
    pairs = pairs or {(0, b): b - 1 for b in range(1, len(values))}

    def differences() -> Differences:
        kept = dict[tuple[int, int], _Difference]()
        for place, (average,) in enumerate(averaging.averages(population, [[x] for x in each])):
            (b, cell), found = divmod(place, cells), _Difference.of(averaging, average, ratio)
            yield from (
                (pairs[a, b], cell, found.less(kept[a, cell])) for a in range(min(b, firsts))
            )
            if b < firsts:
                kept[b, cell] = found

    names = [f"{words[b]} {KINDS[asked.kind]} {words[a]}" for a, b in pairs]
    return population, names, differences()


def _interactions(
    cells: pd.DataFrame, differences: Differences, sign: str
) -> tuple[pd.DataFrame, Differences]:
    """Return the contrasts of each later combination of ``set`` and ``by``, less the first's."""
    if len(cells) < 2:
        raise ValueError(
            "interaction=True compares the contrasts of two or more groups. Name them with by=, or "
            "give several values in set=."
        )

    def labels(column: pd.Series) -> Any:
        first, *others = map(level_name, column)
        return [x if x == first else f"{x} {sign} {first}" for x in others]

    def between() -> Differences:
        firsts = dict[int, _Difference]()
        for name, cell, found in differences:
            if cell:
                yield name, cell - 1, found.less(firsts[name])
            else:
                firsts[name] = found

    return pd.DataFrame([labels(column) for _, column in cells.items()], cells.columns).T, between()


def contrast(averaging: Averaging, asked: Comparison) -> AverageTable:
    """Return the table of ``results.contrast``."""
    fitted, view = averaging.fitted, _checked(averaging, asked)
    settings, values = settings_of(fitted, asked.chosen), asked.values
    if asked.variable in settings[0]:
        raise ValueError(
            f"{asked.variable} is contrasted, so give its values in values=, not set=."
        )
    if values is None and view is not None and view.continuous:
        population, names, differences = _slopes(averaging, asked, view, settings)
    else:
        values = listed(_levels(fitted, view) if values is None and view is not None else values)
        population, names, differences = _between_values(averaging, asked, values, settings)
    cells = crossed(pd.DataFrame(settings, range(len(settings))), population.groups)
    if asked.interaction:
        cells, differences = _interactions(cells, differences, KINDS[asked.kind])
    keys = crossed(pd.DataFrame({"contrast": names}), cells, averaging.points)
    if asked.simultaneous:
        check_count(len(keys))

    # The influences of all the contrasts are kept only if their covariance is needed.
    found = {
        (name, cell): (each.numbers(fitted), each.reason, asked.simultaneous and each.estimate)
        for name, cell, each in differences
    }
    numbers, reasons, estimates = zip(*map(found.get, sorted(found)), strict=True)
    table = torch.cat(numbers, 1)
    if not table[:2].any():
        warn(
            f"{asked.variable} changes nothing here, so the contrast has no standard error. If a "
            "function of your own reads it, that must work row by row, and not centre or rank "
            "its column.",
            DataWarning,
        )
    averaging.warn()
    reasons_by_row = [reason for reason in reasons for _ in averaging.request.at]
    given = table[0], table[1], table[2], table[3:5], table[5:], reasons_by_row, asked.kind
    covariance = Linearised.stacked(estimates).covariance(fitted) if asked.simultaneous else None
    return AverageTable(keys, *given, pairs=asked.pairwise and len(values), covariance=covariance)
