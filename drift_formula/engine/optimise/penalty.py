"""Quadratic penalties as Gaussian priors."""

from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import plain

MAX_SMOOTHING = 1e20  # a smoothing parameter that is in effect infinite
# The shape parameter of the gamma prior on each term's standard deviation. The marginal likelihood
# flattens as a smoothing parameter grows, and this prior keeps the maximum finite. A term with no
# effect keeps about this many effective degrees of freedom.
GAMMA_SHAPE = 0.04


@dataclass(frozen=True)
class Penalties:
    """All the penalties of a model. The prior precision is the diagonal ``smoothing @ diagonals``.

    Attributes
    ----------
    diagonals
        A row per penalty, with its diagonal at a smoothing parameter of 1.
    rates
        The rate of the gamma prior on each penalty's standard deviation, smoothing^(-1/2).
    max_smoothing
        An upper bound for each smoothing parameter.
    outer
        A mask of the outer coefficients. Like variances in REML, these maximise the marginal
        likelihood together with the smoothing parameters.
    fixed
        A further prior precision matrix of the outer coefficients, which is not estimated.
    constraints
        The estimate satisfies ``constraints @ theta >= 0``.
    short_steps
        A mask of further coefficients whose steps are limited, as the outer ones' are. Where their
        information vanishes faster than their score, Fisher scoring would overshoot the maximum.
    """

    diagonals: Tensor
    rates: Tensor
    max_smoothing: Tensor
    outer: Tensor
    fixed: Tensor
    constraints: Tensor = field(default_factory=lambda: torch.zeros(0, 0))
    short_steps: Tensor | None = None

    @property
    def step_limited(self) -> Tensor:
        """A mask of the coefficients whose Newton steps are limited in length."""
        return self.outer if self.short_steps is None else self.outer | self.short_steps

    def __len__(self) -> int:
        return len(self.rates)

    def to(self, device: torch.device) -> "Penalties":
        return replace(self, **{k: v.to(device) for k, v in vars(self).items() if v is not None})

    def add_fixed(self, matrix: Tensor) -> Tensor:
        """Add the fixed prior precision to the matrix in place, and return it."""
        index = self.outer.nonzero()
        matrix[index, index.T] += self.fixed
        return matrix

    def initial(self, information: Tensor) -> Tensor:
        """Return smoothing parameters at which about a fifth of the coefficients are unshrunk."""
        diagonal = information.diagonal().abs().clamp(min=1e-8)
        ratios = [diagonal[penalty > 0] / penalty[penalty > 0] for penalty in self.diagonals]
        found = diagonal.new_tensor([float(ratio.quantile(0.8)) for ratio in ratios])
        return found.minimum(self.max_smoothing)

    def log_prior(self, smoothing: np.ndarray, precision: np.ndarray) -> float:
        """Return log|S| / 2 plus the log prior density of the log smoothing parameters.

        |S| is the pseudo-determinant of the diagonal prior ``precision``.
        """
        normaliser = np.log(precision[precision > 0]).sum() - GAMMA_SHAPE * np.log(smoothing).sum()
        return float(normaliser / 2 - plain(self.rates) @ smoothing**-0.5)
