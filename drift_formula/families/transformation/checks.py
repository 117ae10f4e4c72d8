"""Warnings about a learnt transformation."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from drift_formula.data import Dataset, Encoder
from drift_formula.data.dataset import Dataset
from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import FitState
from drift_formula.families.reporting import natural_range, spaced_rows
from drift_formula.formula.models import ModelSpec

RANGE_SHARE = 0.05  # fewer are the rows at the edge of any table, and cost the log-score little
_UNSEEN = 0.1  # of the probability: every survival probability is lower by this share
EXACT = 300  # the location's interquartile range in sigmas, at an R squared of about 0.99998


def support_advice(model: ModelSpec, *bounds: float) -> str:
    name = model.name if model.learns_density else "drift"
    written = ", ".join("None" if math.isinf(y) else f"{y:.15g}" for y in bounds)
    return f"If the response is bounded there, write {name}(support=({written}))."


def latent_offset(encoder: Encoder) -> Iterator[str]:
    """A log hazard or a threshold has units of its own. The scale of a learnt flow has none."""
    model = encoder.model
    offsets = [spec for spec in encoder.formula.location.special if spec.traits.enters == "offset"]
    if offsets and model.penalised and model.sign > 0:
        yield (
            f"{offsets[0].label} shifts the latent scale that {model.name} learns, and not the "
            "response or its log, so it is no exposure. For rates use poisson or negbin. Otherwise "
            "write it as an ordinary term."
        )


def learnt_density(fit: FitState) -> Iterator[str]:
    """A warning if the response has no noise, or if predictions leave its natural range."""
    encoder, rows = fit.sample.encoder, fit.sample.rows
    if not encoder.model.learns_density or not fit.converged or fit.tied:
        return
    label, some = encoder.formula.response.measured, spaced_rows(rows)
    predicted = fit.predict(some)
    exact = "" if fit.separated else _exact(predicted, label)
    if found := exact or _leaves_range(encoder.model, predicted, some, rows, label):
        yield found


def _exact(predicted: PredictiveDistribution, label: str) -> str:
    """Without noise a linear flow's sigma collapses, but a learnt flow's own error stops that."""
    quartiles = predicted.location.quantile(real([0.25, 0.75]))
    if not quartiles.diff() > EXACT * predicted.predictors["scale"].median().exp():
        return ""
    return (
        f"{label} is almost exactly a function of its covariates, so effects, which are in units "
        f"of the noise, and intervals mean little. Leave out any column that {label} was computed "
        "from, or that was computed from it. With few rows, use simpler terms."
    )


def _leaves_range(
    model: ModelSpec, predicted: PredictiveDistribution, some: Dataset, rows: Dataset, label: str
) -> str:
    """Whether a learnt flow predicts negative values of a positive response, or shares over 1."""
    low, high = natural_range(rows.outcomes)
    logged = re.fullmatch(r"(\w+\.)?log(2|10)?\([^()]*\)", label)  # 0 is no bound of a log
    if model.outcome != "real" or model.support or math.isinf(low) or logged:
        return ""
    outside = predicted.logcdf(real([[low]])).maximum(predicted.logsf(real([[high]]))).exp()
    affected = np.average((outside[0] > 0.025).numpy(), weights=some.weights)
    if affected <= RANGE_SHARE:
        return ""
    where = "below 0" if math.isinf(high) else "outside 0 to 1"
    return (
        f"{label} is never {where}, yet the 95% prediction interval includes such values in "
        f"{affected:.0%} of the rows. {support_advice(model, low, high)}"
    )


def before_first_entry(
    predict: Callable[[Dataset], PredictiveDistribution], rows: Dataset
) -> Iterator[str]:
    """A caution, if much of the fitted probability lies where no row is at risk."""
    entry = rows.outcomes.entry
    if entry is None or np.isinf(first := entry.min()):
        return
    unseen = np.average(
        predict(rows).logcdf(real([[first]]))[0].exp().numpy(), weights=rows.weights
    )
    if unseen > _UNSEEN:
        yield (
            f"No row is at risk before {first:.6g}, so the data cannot tell the {unseen:.0%} of "
            "the probability that the fit puts there. Medians, means and survival probabilities "
            f"rest on it: predict with given={first:.6g}, or count time from there."
        )
