"""What smoothing does to the covariance of the coefficients."""

import torch
from torch import Tensor

from drift_formula.engine.optimise.optimiser import Estimate

WIDEST = 400  # a penalty on more coefficients than this has a well-determined smoothing parameter


def smoothing_error(estimate: Estimate, curved: Tensor) -> Tensor:
    """What to add to the posterior covariance, where ``curved`` marks the coefficients of curves.

    That covariance is the sampling variance plus the squared bias that the prior expects. For a
    cubic spline's spectrum, 95% bands from it cover 95% of a curve as rough as the prior and 97.6%
    of a smooth one. Half of the bias gives 93.3% and 96.6%, and real curves lie between the two.
    """
    reach = estimate.covariance[:, curved] * estimate.precision[curved].sqrt()
    total = reach @ (reach.T / -2)
    for j, shape in enumerate(estimate.penalties.shapes):
        if len(own := shape.nonzero()[:, 0]) <= WIDEST:
            total.addmm_(*_integrated(estimate, j, own))
    return total


def _integrated(estimate: Estimate, j: int, own: Tensor) -> tuple[Tensor, Tensor]:
    """Two factors of what not knowing smoothing parameter j adds, by integrating it out on a grid.

    Without this, a term that the evidence shrinks to a line gets the band of a line, and the usual
    expansion about the maximum does not mend that. The prior on the term's size is exponential.
    The observed information will not do: it can vanish by chance along an axis where the score
    does not, and the evidence for less smoothing then has no bound.
    """
    smoothing, covariance = estimate.smoothing[j], estimate.steady
    precision = smoothing * estimate.penalties.shapes[j, own]
    weight = precision.sqrt()
    held, axes = torch.linalg.eigh(weight[:, None] * covariance[own][:, own] * weight)
    # Along an axis without information the data pull nowhere.
    mode = axes.T @ (weight * estimate.theta[own]) * (held < 1 - 1e-12)
    held = held.clamp(1e-12, 1)
    # The smoothing parameter times `factors` multiplies the precision along each axis by `gain`.
    factors = torch.linspace(-20, 6, 105, dtype=mode.dtype).exp()[:, None]
    gain = 1 + (factors - 1) * held
    prior = 1 + (factors - 1) * precision / estimate.precision[own]
    evidence = (mode.square() / held * (1 / gain - 1) - gain.log() + prior.log()).sum(1) / 2
    size = (smoothing * factors[:, 0]).rsqrt()
    rate = estimate.penalties.rates[j] + 1 / (3 * smoothing.rsqrt() + 2)
    posterior = (evidence + size.log() - rate * size).softmax(0)
    shifts = mode * (1 / gain - 1)
    spread = (posterior @ (held * (1 / gain - 1))).clamp(min=0)
    reach = covariance[:, own] @ (weight[:, None] * axes / held)
    return reach @ (shifts.T @ (posterior[:, None] * shifts) + torch.diag(spread)), reach.T
