"""Mixtures of normal distributions, with other components in each row."""

from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.distributions.standard import BASES
from drift_formula.engine.design.matrix import Rows

_NORMAL = BASES["normal"]
# Values are clipped here, far beyond any probability, so that infinite ones have finite gradients.
_FARTHEST = 1e5


@dataclass(frozen=True)
class NormalMixture:
    """Each tensor has the components on its last axis, and the rows on the one before.

    The arguments of its methods have the rows on their last axis.
    """

    centres: Tensor
    log_widths: Tensor
    log_weights: Tensor

    @property
    def size(self) -> int:
        return self.centres.shape[-1]

    def take(self, rows: Rows) -> "NormalMixture":
        return NormalMixture(self.centres[rows], self.log_widths[rows], self.log_weights[rows])

    def _standardised(self, x: Tensor) -> Tensor:
        return (x.clamp(-_FARTHEST, _FARTHEST)[..., None] - self.centres) * (-self.log_widths).exp()

    def logpdf(self, x: Tensor, rounding: Tensor | None = None) -> Tensor:
        """Return the log density, less a penalty on components narrower than the ``rounding``.

        That is the variance of the rounding error of each value.
        """
        logs = _NORMAL.logpdf(self._standardised(x)) + (self.log_weights - self.log_widths)
        if rounding is not None:
            logs = logs - rounding[..., None] * (-2 * self.log_widths).exp() / 2
        return logs.logsumexp(-1)

    def logsf(self, x: Tensor) -> Tensor:
        """Return log P(X > x), which is accurate in both tails."""
        t, weights = self._standardised(x), self.log_weights.exp()
        right = x > (weights * self.centres).sum(-1)
        side = right.to(t).sub_(0.5).mul_(2**0.5)[..., None]
        tail = torch.linalg.vecdot(torch.erfc(t * side), weights / 2)
        logs = tail.clamp(min=1e-300).log().where(right, (-tail.clamp(max=1 - 1e-16)).log1p())
        if (lost := right & (tail < 1e-290)).any():  # the logs are exact, but four times as slow
            each = _NORMAL.logsf(t[lost]) + self.log_weights.expand_as(t)[lost]
            logs = logs.masked_scatter(lost, each.logsumexp(-1))
        return logs

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Return log P(lower < X <= upper)."""
        logs = _NORMAL.log_prob_between(self._standardised(lower), self._standardised(upper))
        return (logs + self.log_weights).logsumexp(-1)
