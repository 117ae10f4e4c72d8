"""Calibration slopes of censored responses, from a small model fitted to the held-out rows."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import Sample, prepare
from drift_formula.evaluation.held_out_predictions import HeldOut
from drift_formula.evaluation.scoring.standard_errors import Sampling
from drift_formula.evaluation.scoring.survival import FollowUp
from drift_formula.exceptions import DataError

_FARTHEST = 30.0  # normal score, which keeps a row that the model rules out finite

ModelOf = Callable[[Sample], Any]


def _slope(
    model_of: ModelOf, formula: str, rows: pd.DataFrame, sampling: Sampling, errors: str
) -> tuple[float, float]:
    """The coefficient of ``index`` and its error. ``rows`` is indexed by the held-out rows."""
    # A row that several folds hold out still counts once.
    codes = np.unique(sampling.units, return_inverse=True)[1]
    repeats = 1 if sampling.clustered else np.bincount(codes)[codes]
    rows = rows.assign(weight=(sampling.weights / repeats)[rows.index], unit=codes[rows.index])
    options = {"cov_type": errors}
    if sampling.clustered:
        options = {"cov_type": "cluster", "groups": "unit"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            found = model_of(prepare(formula, rows, weights="weight")).fit(
                **options, progress=False
            )
        except DataError:
            return math.nan, math.nan
    if not found.converged:
        return math.nan, math.nan
    return found.params["index"], found.bse["index"]


def hazard_slope(model_of: ModelOf, held: HeldOut, sampling: Sampling) -> tuple[float, float]:
    """Cox's coefficient of the predicted log hazard, with a baseline for each fold.

    That hazard is taken period by period, so the slope is 1 for any true model. Under proportional
    hazards the periods change nothing, and it is the coefficient of the prognostic index.
    """
    rows, pieces = FollowUp.of(held.rows.outcomes, held.rows.weights), []
    for fold, part in enumerate(held.parts):
        places = np.arange(part.start, part.stop)
        for start, end, hazard in _periods(
            held.questions.periods, held.columns["cumhazard"][:, part]
        ):
            piece = {
                "start": rows.entry[part].clip(start),
                "stop": rows.time[part].clip(max=end),
                "event": rows.event[part] & (rows.time[part] <= end),
                "index": hazard,
                "fold": fold,
            }
            pieces.append(pd.DataFrame(piece, places).query("start < stop"))
    frame = pd.concat(pieces)
    frame = frame[np.isfinite(frame["index"])]
    # The partial likelihood reads only the order of the times.
    times = frame[["start", "stop"]].to_numpy()
    frame[["start", "stop"]] = np.unique(times, return_inverse=True)[1].reshape(times.shape)
    strata = " + strata(fold)" * (len(held.parts) > 1)
    formula = f"Surv(start, stop, event) | index{strata} ~ coxph"
    return _slope(model_of, formula, frame, sampling, "nonrobust")


def _periods(ends: np.ndarray, cumhazard: np.ndarray) -> list[tuple[float, float, np.ndarray]]:
    """Each period's start, its end, and its log hazards less their mean.

    One in which a step baseline gives some row no hazard is joined to the next, and so is one whose
    hazard ratios are the next one's.
    """
    starts, logs = list[float](), list[np.ndarray]()
    start, passed = -math.inf, np.zeros(cumhazard.shape[1])
    # A row that has no hazard in all its follow-up has no log of it.
    usable = (cumhazard[-1] > 0) & np.isfinite(cumhazard[-1])
    for end, reached in zip(ends, cumhazard, strict=True):
        if usable.any() and (rises := reached[usable] - passed[usable]).min() > 0:
            centred = np.full(len(usable), np.nan)
            centred[usable] = np.log(rises) - np.log(rises).mean()
            if not (logs and np.allclose(centred, logs[-1], 0, 1e-7, equal_nan=True)):
                starts.append(start)
                logs.append(centred)
            start, passed = end, reached
    if not logs:
        return [(-math.inf, math.inf, np.zeros(len(usable)))]
    return list(zip(starts, [*starts[1:], math.inf], logs, strict=True))


def latent_slope(model_of: ModelOf, held: HeldOut, sampling: Sampling) -> tuple[float, float]:
    """Of the response on its prediction, both as normal scores, by interval regression.

    A row's prediction is how far its distribution lies above the middle, and its response is that
    plus its quantile residual. For a normal model these are the mean and the response, over sigma.
    """
    index = -held.normal_scores("order").clip(-_FARTHEST, _FARTHEST)
    response, frame = held.rows.outcomes, pd.DataFrame({"index": index})
    for name, bound in ("lower", response.lower), ("upper", response.upper):
        scores = held.normal_scores(name).clip(-_FARTHEST, _FARTHEST)
        frame[name] = np.where(np.isfinite(bound), index + scores, np.nan)
    return _slope(model_of, "Interval(lower, upper) | index ~ normal", frame, sampling, "HC0")
