"""Contrasts of population averages: differences, ratios and average slopes."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data.columns import level_name
from drift_formula.engine.design.layout import full_label
from drift_formula.engine.device import real
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import ColumnView
from drift_formula.formula.spelling import listing
from drift_formula.inference.coefficients import two_sided
from drift_formula.predict.averages import Average, Averaging, interval_columns, population_for
from drift_formula.predict.delta import Linearised
from drift_formula.predict.population import (
    Population,
    Setting,
    checked_values,
    column_view,
    listed,
    training_values,
)
from drift_formula.predict.quantities import normal_interval

KINDS = {"difference": "-", "ratio": "/"}
# The step of a central difference, as a fraction of the covariate's range. The truncation error is
# of the order of its square, and the rounding error of an integral divided by it stays below 1e-6.
_STEP = 1e-5


@dataclass(frozen=True)
class _Contrast:
    values: Tensor
    standard_errors: Tensor
    interval: Tensor
    pvalues: Tensor


def _irregular(average: Average) -> Tensor:
    """Mark the averages that the normal approximation does not describe.

    A quantile may move in jumps, and an infinite effect gives an interval that fills the whole
    range. Their contrasts allow for any value within their intervals.
    """
    spans = average.interval.diff(dim=0)[0].abs()
    return average.standard_errors.isnan() | (spans >= 0.999999 * average.width)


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
        reshapes = spec.traits.enters == "flow" or spec.traits.stratifies or spec.traits.varies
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


def _between(
    averaging: Averaging, a: Average, b: Average, ratio: bool, per: float = 1.0
) -> _Contrast:
    """Contrast b with a. The interval and the test of a ratio are computed on the log scale."""
    if ratio and averaging.request.which == "location":
        shift, sign = _between(averaging, a, b, False, per), _ratio_sign(averaging)
        values, interval = (sign * shift.values).exp(), (sign * shift.interval).exp().sort(0).values
        return _Contrast(values, values * shift.standard_errors, interval, shift.pvalues)
    if ratio and not all(bool((each.estimate.values >= 0).all()) for each in (a, b)):
        raise DataError(
            f"The {averaging.request.which} is negative here, so it has no ratio. "
            "Use the difference."
        )
    change: Linearised = b.estimate.log() - a.estimate.log() if ratio else b.estimate - a.estimate
    change = change / per
    values, standard_errors = change.values, change.standard_errors(averaging.fitted)
    critical = change.critical_values(averaging.fitted, averaging.alpha)
    interval = normal_interval(values, critical * standard_errors)
    jumps = _irregular(a) | _irregular(b)
    ends = [each.interval.log() if ratio else each.interval for each in (a, b)]
    interval = torch.where(jumps, (ends[1] - ends[0].flip(0)) / per, interval)
    standard_errors = standard_errors.masked_fill(jumps, math.nan)
    # A sandwich may give a standard error that is only rounding error, and then there is no test.
    statistics = (values / standard_errors).where(standard_errors > 1e-12 * values.abs(), math.nan)
    pvalues = real(two_sided(statistics.numpy(), change.df(averaging.fitted).numpy()))
    if ratio:
        return _Contrast(values.exp(), values.exp() * standard_errors, interval.exp(), pvalues)
    width = real(a.width).maximum(real(b.width)) / per
    return _Contrast(values, standard_errors, interval.clamp(-width, width), pvalues)


def _levels(fitted: FittedModel, view: ColumnView) -> list[Any]:
    """Return the training values, starting with any reference level that the formula chose."""
    encoder, values = fitted.encoder, training_values(fitted, view)
    codings = (c for x, c in encoder.factors.items() if encoder.reads(x) == (view.name,))
    names = [level_name(value) for value in values]
    bases = {c.base for c in codings if set(c.levels) == set(names) and c.base != names[0]}
    return sorted(values, key=lambda value: level_name(value) not in bases)


def _nudged(population: Population, view: ColumnView, step: float) -> list[Setting]:
    """Return settings a step below and above each row's value, kept within the training range."""
    x, (low, high) = population.values(view.name), view.values
    x = np.where((low <= x) & (x <= high), x.clip(low + step, high - step), x)
    restore = population.encoder.restore
    return [{view.name: restore(view.name, x + shift).array} for shift in (-step, step)]


def _slope_step(averaging: Averaging, population: Population, view: ColumnView) -> float:
    """Return the step for a central difference, or refuse if the model is not smooth there."""
    low, high = view.values

    def slopes(step: float) -> Tensor:
        down, up = (population.rows(setting) for setting in _nudged(population, view, step))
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


def contrast(
    averaging: Averaging,
    fitted: FittedModel,
    variable: str,
    values: Any,
    kind: str,
    by: Any,
    newdata: Any,
) -> pd.DataFrame:
    """Return the table of ``results.contrast``."""
    if kind not in KINDS:
        raise ValueError(f"kind must be 'difference' or 'ratio', not {kind!r}.")
    view, ratio = column_view(fitted, variable), kind == "ratio"
    _require_estimated(fitted, variable)
    if averaging.request.which == "location":
        _require_pure_shift(fitted, variable)
    if averaging.of_quantiles and fitted.encoder.response_levels:
        raise ValueError(
            f"The {averaging.request.which} of {fitted.measured} is a level, and levels have no "
            f'{kind}. Contrast which="probabilities" or "cdf", or list the levels with average().'
        )
    if values is None and view is None:
        raise DataError(
            f"The range of {variable!r} is known only to a model saved with data=True. "
            "Give values=."
        )
    if slope := values is None and view is not None and view.continuous:
        assert view is not None
        if variable in fitted.encoder.trial_columns:
            raise DataError(f"{variable} counts trials, so it has no slope. Give values=(a, b).")
        jumps = averaging.fitted.family.support.discrete or averaging.fitted.family.support.steps
        if averaging.of_quantiles and jumps:
            raise ValueError(
                "The quantiles of a count or of a step curve move in jumps, so they have no slope. "
                "Give values=(a, b)."
            )
        population = population_for(averaging, fitted, newdata, by, [{}, {}], variable)
        step = _slope_step(averaging, population, view)
        settings, per = _nudged(population, view, step), 2 * step
        names = ["ratio per unit" if ratio else "slope"]
    else:
        if values is None and view is not None:
            values = _levels(fitted, view)
        values = checked_values(fitted, variable, listed(values))
        if len(set(words := [level_name(value) for value in values])) < max(len(words), 2):
            raise DataError(
                f"A contrast needs two or more distinct values of {variable}, not {words}."
            )
        settings, per = [{variable: value} for value in values], 1.0
        population = population_for(averaging, fitted, newdata, by, settings)
        names = [f"{word} {KINDS[kind]} {words[0]}" for word in words[1:]]

    if population.split:
        _require_common_shift(averaging, population, settings)
    first = [(each, averaging.over(each)) for each in averaging.mixtures(population, settings[0])]
    found = [
        _between(averaging, a, averaging.over(replace(b, twin=twin) if slope else b), ratio, per)
        for setting in settings[1:]
        for (twin, a), b in zip(first, averaging.mixtures(population, setting), strict=True)
    ]
    columns = interval_columns(
        *zip(*((c.values, c.standard_errors, c.interval) for c in found), strict=True)
    )
    columns["pvalue"] = torch.cat([each.pvalues for each in found]).numpy()
    if not columns["se"].any() and (columns["estimate"] == ratio).all():
        warn(
            f"{variable} changes nothing here, so the contrast has no standard error. If a "
            "function of your own reads it, that must work row by row, and not centre or rank "
            "its column.",
            DataWarning,
        )
    table = averaging.table(pd.DataFrame({"contrast": names}), population.groups, columns)
    averaging.warn(variable)
    return table
