"""Forecasting by simulation: each step is drawn given the earlier values of its path."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from drift_formula.data import Encoder
from drift_formula.data.future import Future
from drift_formula.data.history import History, SeriesEnd, name_series
from drift_formula.data.scaling import contributions, row_sums
from drift_formula.data.table import as_frame
from drift_formula.distributions.parameters import LOG
from drift_formula.engine.device import real
from drift_formula.exceptions import DataWarning, FormulaError, warn
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.fitted.group_effects import groupings_of, new_group_draws
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.expressions import bare_name
from drift_formula.limits import MAX_SIMULATED
from drift_formula.predict.distribution import level_numbers

_SHOWN = 50  # the fewest past steps that a plot shows
_CHUNK_PATHS = 16_384  # simulated at once, so that their lags stay in the CPU cache


def check_positive_integers(**arguments: Any) -> None:
    for name, value in arguments.items():
        if not (isinstance(value, int | np.integer) and value > 0):
            raise ValueError(f"{name} must be a positive whole number, not {value!r}.")


def check_forecast(fit: FittedModel, steps: int, paths: int, series: int) -> None:
    """Raise if the model cannot be simulated, or not for so many steps and paths of each series."""
    if fit.encoder.by_cause:
        raise ValueError("A forecast needs a single model, and Causes has one for each cause.")
    check_positive_integers(steps=steps, paths=paths)
    if (count := steps * paths * series) > MAX_SIMULATED:
        product = "steps times paths" + " times series" * (series > 1)
        raise ValueError(f"{product} is {count:,}, and the limit is {MAX_SIMULATED:,}.")
    if not any(map(fit.family.predicts, ("mean", "density"))):
        raise ValueError(f"{fit.encoder.model.name} has no whole distribution to simulate from.")
    fit.family.require("quantile", "distribution from which to simulate a forecast")


def simulate(
    fit: FittedModel, future: Future, paths: int, seed: int, uncertainty: bool
) -> pd.DataFrame:
    """Return the simulated paths, with a row for each of the future rows and a column per path."""
    count, random = future.start.count, np.random.default_rng(seed)
    fit.warn_of_new_groups(future.rows, uncertainty)
    fit, size = replace(fit, new_groups_at_mean=True), max(_CHUNK_PATHS // paths, 1)
    simulated = np.full((count, len(future.rows) // count, paths), np.nan)
    for first in range(0, count, size):
        some = _Paths(fit, future, np.arange(first, min(first + size, count)), paths)
        for step in range(simulated.shape[1]):
            # Later steps would only repeat any warning about the rows.
            distribution = some.distribution(
                step, uncertainty, seed + first, quiet=first + step > 0
            )
            y = distribution.quantile(real(random.uniform(1e-300, 1, (1, len(distribution)))))[0]
            simulated[first : first + size, step] = some.append(step, y.numpy()).reshape(-1, paths)
            if some.exploded.all():
                break
    simulated[np.logical_or.accumulate(~np.isfinite(simulated).all(2), 1)] = np.nan
    table = pd.DataFrame(
        simulated.reshape(-1, paths), future.rows.index, pd.RangeIndex(paths, name="path")
    )
    if (lost := np.isnan(simulated[..., 0])).any():
        names, step = future.start.names, lost.any(0).argmax() + 1
        whose = "" if names is None else f" of {name_series(names, lost.any(1))}"
        problem = f"The paths{whose} explode, so the forecast is NaN from step {step} on."
        warn(problem + _advice_on_lags(fit), DataWarning)
    if future.simulated and distribution.seen is not None:
        _warn_if_range_is_left(fit, table, *distribution.seen.tolist())
    return table


class _Paths:
    """The paths of some series while they are simulated: all those of one series, then the next."""

    def __init__(self, fit: FittedModel, future: Future, series: np.ndarray, paths: int) -> None:
        self.fit, self.future, self.series, self.paths = fit, future, series.repeat(paths), paths
        self.steps, start = len(future.rows) // future.start.count, future.start
        self.exploded = np.zeros(len(self.series), dtype=bool)
        # Each lagged expression has a row for each past and future time, and a column per path.
        self.values = {}
        for expression in dict.fromkeys(spec.arguments[0] for spec in future.simulated):
            past = start.table(expression)[series].T
            self.values[expression] = np.empty((len(past) + self.steps, len(self.series)))
            self.values[expression][: len(past)] = past.repeat(paths, 1)
        if scaling := fit.encoder.scaling:
            self.sums = row_sums(start.table(scaling.expression)[series]).repeat(paths, 1)

    def distribution(
        self, step: int, uncertainty: bool, seed: int, quiet: bool
    ) -> PredictiveDistribution:
        """Return the distribution of each path's value at this step, given its earlier values."""
        fit, rows = self.fit, self.future.rows.take(self.series * self.steps + step)
        for spec in self.future.simulated:
            values = self.values[spec.arguments[0]]
            now = len(values) - self.steps + step
            rows.variables[spec.label] = values[now - np.array(spec.chosen_lags)].T
        if scaling := fit.encoder.scaling:
            rows = scaling.applied(rows, self.future.simulated, self.sums)
        found = fit.distribution(rows, uncertainty, quiet)
        if (draws := len(found.location)) > 1:  # a path keeps its draw of the coefficients
            found = found.at_draws(torch.arange(len(rows)) % self.paths % draws)
        if fit.groups is not None:  # and the effects of its new group
            shifts = new_group_draws(groupings_of(fit.layout, rows), fit.theta.numpy(), seed)
            found = found.moved({part: real(each) for part, each in shifts.items()})
        return found

    def append(self, step: int, y: np.ndarray) -> np.ndarray:
        """Record each path's response at this step, and return it as a number."""
        encoder, trials = self.fit.encoder, self.future.rows.trials
        levels, scaling = level_numbers(encoder), encoder.scaling
        y = y if levels is None else levels[y.astype(int)]
        self.exploded |= (~np.isfinite(y)).reshape(-1, self.paths).any(1).repeat(self.paths)
        trials = None if trials is None else trials[self.series * self.steps + step]
        for expression, values in self.values.items():
            now = len(values) - self.steps + step
            values[now] = _lagged(encoder, expression, np.where(self.exploded, 1.0, y), trials)
            if scaling and expression == scaling.expression:
                self.sums += contributions(values[now], values[now - 1])
                self.sums -= contributions(values[step], values[step + 1])
        return y


def _warn_if_range_is_left(fit: FittedModel, paths: pd.DataFrame, low: float, high: float) -> None:
    """Warn if the median forecast of a classical autoregression leaves the range of its data.

    It assumes a variance that does not grow with the series, as that of a positive one usually
    does. A response that is already transformed is assumed to be on a suitable scale.
    """
    encoder = fit.encoder
    y = encoder.formula.response.arguments[0]
    if encoder.series or encoder.model.scales_series(False) or not bare_name(y) or low < 0:
        return
    medians = paths.median(axis="columns")
    if len(outside := medians.index[(medians < low) | (medians > high)]):
        warn(
            f"At {outside[0]} the forecast leaves the range that was fitted, {low:.4g} to "
            f"{high:.4g}. If the spread of {y} changes with its level, the intervals mislead: "
            "use the model drift, which allows for that.",
            DataWarning,
        )


def _advice_on_lags(fit: FittedModel) -> str:
    """Return the remedy for a model with a log link whose paths explode, or else nothing."""
    if fit.family.parameters[0].link != LOG:
        return ""
    log = "log1p" if fit.family.support.discrete else "log"
    return (
        " Under a log link the mean grows exponentially with a lag of the response itself. Lag its "
        f"log instead, as in lags({log}({fit.encoder.formula.response.label}), 1)."
    )


def _lagged(
    encoder: Encoder, expression: str, values: np.ndarray, trials: np.ndarray | None
) -> np.ndarray:
    """Return the values of a lagged expression of the response, given simulated responses."""
    response = encoder.formula.response
    known = dict(zip(map(bare_name, response.arguments), (values, trials), strict=False))
    plain = {"0", "1", "False", "True"}
    coded = encoder.model.outcome == "binary" and not plain.issuperset(encoder.response_levels)
    if response.outcomes == (expression,) and not coded:
        return values
    if response.censored or coded or not set(encoder.reads(expression)) <= set(known):
        raise FormulaError(
            f"A forecast cannot get {expression} from simulations of {response.label}. Lag the "
            "response as it is written, or make it a column and lag functions of that alone."
        )
    return encoder.evaluate(expression, known)


def recent_responses(encoder: Encoder, start: SeriesEnd, frame: Any, steps: int) -> pd.Series:
    """Return the last observed responses of each series, from any ``frame`` that has them."""
    response, count = encoder.formula.response, max(4 * steps, _SHOWN)
    values = np.empty((start.count, 0))
    if (expression := response.arguments[0]) in start.values:
        values = start.table(expression)
    numeric = not (encoder.response_levels or response.censored)
    if (
        frame is not None
        and numeric
        and (table := encoder.table(as_frame(frame), encoder.states)).has(expression)
    ):
        clock = start.clock if encoder.time else None
        history = History.of(encoder, table, [*start.values, expression], clock, count)
        values = history.end(count, table.frame.index, [*start.values]).table(expression)
    values = values[:, np.isfinite(values).any(0).argmax() if values.size else 0 :]
    index = start.index(np.arange(1 - values.shape[1], 1))
    return pd.Series(values.ravel(), index, name=response.label)
