"""Warnings that are specific to transformation models."""

import math
import re
from collections.abc import Callable, Iterator

import numpy as np

from drift_formula.data import Dataset, Encoder
from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.reporting import FitState, natural_range, spaced_rows
from drift_formula.formula.models import ModelSpec

# The proportion of rows whose prediction intervals may leave the response's range. So few occur at
# the edge of any data set, and cost little log-score.
_OUT_OF_RANGE = 0.05
# The probability that may precede the first entry. It lowers all survival by the same proportion.
_UNSEEN = 0.1
_NO_NOISE = 300  # the location's interquartile range in sigmas, at an R squared of about 0.99998


def support_advice(model: ModelSpec, *bounds: float) -> str:
    """Return the sentence that tells the user how to declare these bounds."""
    name = model.name if model.learns_density else "drift"
    written = ", ".join("None" if math.isinf(y) else f"{y:.15g}" for y in bounds)
    return f"If the response is bounded there, write {name}(support=({written}))."


def check_offset(encoder: Encoder) -> Iterator[str]:
    """Yield a warning if an offset is on a learnt latent scale, which has no natural units.

    A log hazard or an ordinal threshold does have such units.
    """
    model = encoder.model
    offsets = [spec for spec in encoder.formula.location.special if spec.traits.enters == "offset"]
    if offsets and model.penalised and model.sign > 0:
        yield (
            f"{offsets[0].label} shifts the latent scale that {model.name} learns, and not the "
            "response or its log, so it does not act as an exposure. For rates use poisson or "
            "negbin. Otherwise write it as an ordinary term."
        )


def check_learnt_density(fit: FitState) -> Iterator[str]:
    """Yield a warning if the response has no noise, or predictions leave its natural range."""
    encoder, rows = fit.sample.encoder, fit.sample.rows
    if not encoder.model.learns_density or not fit.converged or fit.tied:
        return
    label, checked = encoder.formula.response.measured, spaced_rows(rows)
    predicted = fit.predict(checked)
    noiseless = "" if fit.separated else _no_noise(predicted, label)
    if found := noiseless or _leaves_range(encoder.model, predicted, checked, rows, label):
        yield found


def _no_noise(predicted: PredictiveDistribution, label: str) -> str:
    """Return a warning if the covariates determine the response almost exactly.

    With a linear flow sigma would collapse to 0. A learnt flow's approximation error prevents that,
    so the fit appears to have converged.
    """
    quartiles = predicted.location.quantile(real([0.25, 0.75]))
    if not quartiles.diff() > _NO_NOISE * predicted.predictors["scale"].median().exp():
        return ""
    return (
        f"{label} is almost exactly a function of its covariates, so the effects, which are in "
        "units of the residual noise, and their confidence intervals mean little. Leave out any "
        f"column that {label} was computed from, or that was computed from it. With few "
        "observations, use simpler terms."
    )


def _leaves_range(
    model: ModelSpec, predicted: PredictiveDistribution, checked: Dataset, rows: Dataset, label: str
) -> str:
    """Return a warning if predictions are often negative for an amount, or over 1 for a share."""
    low, high = natural_range(rows.outcomes)
    logged = re.fullmatch(r"(\w+\.)?log(2|10)?\([^()]*\)", label)  # a log may be negative
    if model.outcome != "real" or model.support or math.isinf(low) or logged:
        return ""
    outside = predicted.logcdf(real([[low]])).maximum(predicted.logsf(real([[high]]))).exp()
    affected = np.average((outside[0] > 0.025).numpy(), weights=checked.weights)
    if affected <= _OUT_OF_RANGE:
        return ""
    where = "below 0" if math.isinf(high) else "outside 0 to 1"
    return (
        f"{label} is never {where}, yet the 95% prediction interval includes such values in "
        f"{affected:.0%} of the rows. {support_advice(model, low, high)}"
    )


def check_first_entry(
    predict: Callable[[Dataset], PredictiveDistribution], rows: Dataset
) -> Iterator[str]:
    """Yield a warning if much of the fitted probability lies before any row is at risk."""
    entry = rows.outcomes.entry
    if entry is None or np.isinf(first := entry.min()):
        return
    unseen = np.average(
        predict(rows).logcdf(real([[first]]))[0].exp().numpy(), weights=rows.weights
    )
    if unseen > _UNSEEN:
        yield (
            f"No row is at risk before {first:.6g}, so the {unseen:.0%} of the probability that "
            "the fit puts there is an extrapolation. Medians, means and survival probabilities "
            f"depend on it: predict with given={first:.6g}, or count time from there."
        )
