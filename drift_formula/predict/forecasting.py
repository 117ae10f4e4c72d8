"""Forecasting by simulation: each step is drawn given the earlier values of its path."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch

from drift_formula.data import Encoder, Sample
from drift_formula.distributions.parameters import LOG
from drift_formula.engine.device import real
from drift_formula.exceptions import DataWarning, FormulaError, warn
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.fitted.group_effects import groupings_of, new_group_draws
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.expressions import bare_name
from drift_formula.limits import MAX_SIMULATED
from drift_formula.predict.distribution import level_numbers


def simulate(
    fit: FittedModel,
    steps: int,
    newdata: Any,
    paths: int,
    seed: int,
    uncertainty: bool,
) -> tuple[pd.DataFrame, pd.Series]:
    """Return the simulated paths, one in each column, and the history that they continue."""
    encoder = fit.encoder
    for name, value in (("steps", steps), ("paths", paths)):
        if not (isinstance(value, int | np.integer) and value > 0):
            raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
    if steps * paths > MAX_SIMULATED:
        raise ValueError(
            f"steps times paths is {steps * paths:,}, and the limit is {MAX_SIMULATED:,}."
        )
    if not any(map(fit.family.predicts, ("mean", "density"))) and encoder.tail is not None:
        raise ValueError(f"{encoder.model.name} has no whole distribution to simulate from.")
    fit.family.require("quantile", "distribution from which to simulate a forecast")
    future, tail = encoder.encode_future(newdata, steps), encoder.tail
    assert tail is not None
    fit.warn_of_new_groups(future, uncertainty)
    simulated_lags = [
        spec for spec in encoder.special if spec.lags and spec.label not in future.variables
    ]
    recent = {
        s.arguments[0]: np.tile(tail.values[s.arguments[0]][::-1], (paths, 1))
        for s in simulated_lags
    }
    random, levels = np.random.default_rng(seed), level_numbers(encoder)
    simulated, fit = np.empty((steps, paths)), replace(fit, new_groups_at_mean=True)
    for step in range(steps):
        rows = future.take(np.full(paths, step))
        rows.variables.update(
            {s.label: recent[s.arguments[0]][:, : s.lags] for s in simulated_lags}
        )
        distribution = _one_draw_each(fit.distribution(rows, uncertainty))
        if fit.groups is not None:  # a path keeps its new group through all its steps
            shifts = new_group_draws(groupings_of(fit.layout, rows), fit.theta.numpy(), seed)
            distribution = distribution.moved({part: real(each) for part, each in shifts.items()})
        y = distribution.quantile(real(random.uniform(1e-300, 1, (1, paths))))
        simulated[step] = y[0].numpy() if levels is None else levels[y[0].long().numpy()]
        if not np.isfinite(simulated[step]).all():
            problem = f"The paths explode, so the forecast is NaN from step {step + 1} on."
            warn(problem + _advice_on_lags(fit), DataWarning)
            simulated[step:] = np.nan
            break
        for expression, past in recent.items():
            latest = _lagged(encoder, expression, simulated[step], rows.trials)
            recent[expression] = np.column_stack([latest, past[:, :-1]])
    table = pd.DataFrame(simulated, future.index, pd.RangeIndex(paths, name="path"))
    if simulated_lags and distribution.seen is not None:
        _warn_if_range_is_left(encoder, table, *distribution.seen.tolist())
    return table, _history(encoder, fit.training, steps)


def _warn_if_range_is_left(encoder: Encoder, paths: pd.DataFrame, low: float, high: float) -> None:
    """Warn if the median forecast leaves the range of the training responses.

    The variance of a growing series usually grows with it, which the training rows cannot show. A
    response that is already transformed is assumed to be on a suitable scale.
    """
    y, medians = encoder.formula.response.arguments[0], paths.median(axis="columns")
    outside = medians.index[(medians < low) | (medians > high)]
    if len(outside) and bare_name(y):
        remedy = f"log({y}) on lags(log({y}), p)" if low > 0 else f"the differences of {y}"
        warn(
            f"At {outside[0]} the forecast leaves the range that was fitted, {low:.4g} to "
            f"{high:.4g}. If the spread of {y} changes with its level, the intervals mislead: "
            f"model {remedy} instead.",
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


def _one_draw_each(distribution: PredictiveDistribution) -> PredictiveDistribution:
    """Give each path one draw of the coefficients, which it keeps through all its steps."""
    if len(distribution.location) == 1:
        return distribution
    return distribution.at_draws(torch.arange(len(distribution)) % len(distribution.location))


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


def _history(encoder: Encoder, sample: Sample | None, steps: int) -> pd.Series:
    """Return the last observed responses, on their times."""
    response, tail = encoder.formula.response, encoder.tail
    assert tail is not None
    values = tail.values.get(response.arguments[0], np.empty(0))
    if sample is not None and sample.rows.response is not None:
        order, levels = encoder.time_order(sample.frame), level_numbers(encoder)
        seen = sample.rows.response.value
        values = sample.rows.spread(seen if levels is None else levels[seen.astype(int)])[order]
        values = values[-max(4 * steps, 50) :]
    return pd.Series(values, tail.clock.times(np.arange(1 - len(values), 1)), name=response.label)
