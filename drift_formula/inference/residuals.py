"""Each row's log-likelihood and residuals.

All kinds are functions of the bounds, so they are defined for every kind of response. Under the
model the cumulative hazard at the response is a unit exponential, counted from the row's entry.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import special
from torch import Tensor

from drift_formula.data import Dataset, Encoder
from drift_formula.engine.device import real
from drift_formula.families.censored_likelihood import Bounds
from drift_formula.families.conditional import Conditional
from drift_formula.families.transformation import response_bounds
from drift_formula.fitting.fit import Fit
from drift_formula.flows.bases import Base
from drift_formula.inference.distribution import expectation, level_numbers, row_chunks


def log_likelihoods(conditional: Conditional, rows: Dataset) -> np.ndarray:
    bounds, values = response_bounds(rows), np.empty(len(rows))
    for chunk in row_chunks(conditional, 1):
        values[chunk] = conditional.take(chunk).loglik(bounds.take(chunk))
    return values


@dataclass(frozen=True)
class _Rows:
    """Some rows' distributions and responses. ``chance`` is a uniform value for each."""

    fit: Fit
    encoder: Encoder
    conditional: Conditional
    bounds: Bounds
    lower: Tensor
    upper: Tensor
    entry: Tensor
    observed: Tensor
    chance: Tensor

    def cumulative_hazards(self) -> tuple[Tensor, Tensor]:
        """At the lower and the upper bound."""
        entry, lower, upper = (
            -self.conditional.logsf(y[None])[0] for y in (self.entry, self.lower, self.upper)
        )
        return (lower - entry).clamp(min=0), upper - entry

    @property
    def ended(self) -> Tensor:
        """1 unless right-censored."""
        return (self.observed | self.upper.isfinite()).double()


def _martingale(rows: _Rows) -> Tensor:
    """One less the expected cumulative hazard at the response, given its bounds."""
    lower, upper = rows.cumulative_hazards()
    gap = (upper - lower).nan_to_num(0.0, 700.0).clamp(1e-300, 700)
    return gap / gap.expm1() - lower


def _cox_snell(rows: _Rows) -> Tensor:
    return rows.ended - _martingale(rows)


def _quantile(rows: _Rows) -> Tensor:
    lower, upper = rows.cumulative_hazards()
    drawn = lower - torch.log1p(
        rows.chance * (lower - upper).nan_to_num(0.0, neginf=-math.inf).expm1()
    )
    return -real(special.ndtri_exp(-drawn.numpy()))


def _score(rows: _Rows) -> Tensor:
    with torch.enable_grad():
        location = rows.conditional.location.clone().requires_grad_()
        total = replace(rows.conditional, location=location).loglik(rows.bounds).sum()
        return torch.autograd.grad(total, location)[0][0, 0] / rows.fit.predictors["location"].unit


def _deviance(rows: _Rows) -> Tensor:
    """Therneau's for survival times. Otherwise against the location that suits the row best."""
    if rows.encoder.formula.response.kind == "surv":
        martingale = _martingale(rows)
        gain = -martingale - torch.xlogy(rows.ended, rows.ended - martingale)
        return martingale.sign() * (2 * gain.clamp(min=0)).sqrt()
    base = rows.conditional.base
    lower, upper = (rows.conditional.latent(y[None])[0, 0] for y in (rows.lower, rows.upper))
    best = _likeliest(base, (upper - lower).nan_to_num(0.0, 1e3).clamp(max=1e3))
    gain = torch.where(
        lower == upper,
        base.logpdf(0 * lower) - base.logpdf(lower),
        base.log_between(*best)
        - base.log_between(lower.clamp(-1e100, 700), upper.clamp(-700, 1e100)),
    )
    side = _score(rows) * rows.fit.predictors["location"].unit
    return side.sign() * (2 * gain.clamp(min=0)).sqrt()


def _likeliest(base: Base, width: Tensor) -> tuple[Tensor, Tensor]:
    """The interval of this width with most probability, whose ends have the same density."""
    low, high = -width, torch.zeros_like(width)
    for _ in range(40):
        middle = (low + high) / 2
        rising = base.logpdf(middle + width) > base.logpdf(middle)
        low, high = middle.where(rising, low), high.where(rising, middle)
    return low, low + width


def _response(rows: _Rows) -> Tensor:
    """From the mean, or if censored the median. A censored row stands at its bound or middle."""
    conditional, levels = rows.conditional, level_numbers(rows.encoder)
    if conditional.flow.support.discrete:
        value = rows.upper.where(rows.upper.isfinite(), rows.lower + 1)
        value = value if levels is None else real(levels)[value.long()]
    else:
        points = rows.bounds.points
        value = (points["first"] + points.get("second", points["first"])) / 2
    if rows.encoder.censored:
        return value - conditional.at_latent(conditional.base.ppf(real([[0.5]])))[0]
    return value - expectation(conditional, levels)


KINDS: dict[str, Callable[[_Rows], Tensor]] = {
    "martingale": _martingale,
    "deviance": _deviance,
    "cox_snell": _cox_snell,
    "quantile": _quantile,
    "score": _score,
    "response": _response,
}


def residuals(fit: Fit, encoder: Encoder, rows: Dataset, kind: str, seed: int) -> np.ndarray:
    response, conditional, bounds = rows.response, fit.conditional(rows), response_bounds(rows)
    assert response is not None
    entry = np.full(len(rows), -np.inf) if response.entry is None else response.entry
    columns = [real(values) for values in (response.lower, response.upper, entry)]
    # The stream is not that of a plain default_rng(seed), which may have simulated these very rows.
    chance = np.random.default_rng([seed, 1]).uniform(1e-300, 1, len(rows))
    columns += [torch.tensor(response.observed), real(chance)]
    values = np.empty(len(rows))
    for chunk in row_chunks(conditional, 330 if kind == "response" else 1, kind == "response"):
        some = _Rows(
            fit, encoder, conditional.take(chunk), bounds.take(chunk), *(c[chunk] for c in columns)
        )
        values[chunk] = KINDS[kind](some)
    return values
