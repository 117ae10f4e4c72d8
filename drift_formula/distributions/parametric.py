"""What a parametric family has to define: its parameters, log density, cdf and moments."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import combinations_with_replacement
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.distributions.parameters import Parameter
from drift_formula.distributions.support import Counts, Support
from drift_formula.engine.device import REAL
from drift_formula.engine.differentiation import row_scores
from drift_formula.engine.row_sum import Pairs, Predictors

# The expected information is integrated by the trapezoid rule in t, where the response is sinh(t)
# standard deviations from its mean. That reaches 37 standard deviations, for heavy tails. Counts
# need more nodes for an accuracy of 1%, because rounding spaces them unevenly.
_REACH = 4.3
_NODES, _COUNT_NODES = 35, 90
_NEGLIGIBLE = 30  # a node whose log weight is this far below the largest is left out


@dataclass(frozen=True)
class ParametricDistribution:
    """Formulas in the linear predictors ``eta``, which broadcast against the response ``y``.

    A subclass gives the class attributes, `log_density`, `tails` and `moments`. All derivatives
    follow from the log density by automatic differentiation.

    Attributes
    ----------
    description : str
        The distribution and its link, for the summary.
    parameters : tuple of Parameter
    outcome : str
        The kind of response: ``real``, ``positive`` or ``count``.
    support : Support
        The values that the response can take. The default is the counts.
    range_problem, range_advice : str
        What is wrong with a continuous response outside the support, and which models suit it.
    takes_trials : bool
        Whether the response is ``Binomial(successes, trials)``.
    takes_fractions : bool
        Whether those successes and trials need not be whole numbers.
    pearson_dispersion : bool
        Whether inference on the mean uses Pearson's dispersion, as R's ``glm`` does. That suits an
        exponential dispersion family, whose estimate of the mean needs only its variance function.
    width : int
        Roughly how many numbers `tails` holds for each value, from which chunk sizes follow.
    smallest_tail : float
        The smallest tail probability that `tails` gives accurately. A smaller one is computed from
        the density.
    canonical : bool
        Whether the location's observed information equals the expected one.
    curved_quantiles : bool
        Whether its outer quantiles are so nonlinear in a shape that their intervals must follow it.
    overdispersion_remedy : str
        What to do about data that vary more than the fit allows, if they can.
    limiting_cases : dict
        The models that it approaches, each with the parameter that goes to its boundary.
    """

    description: ClassVar[str]
    parameters: ClassVar[tuple[Parameter, ...]]
    outcome: ClassVar[str]
    support: ClassVar[Support] = Counts(0.0)
    range_problem: ClassVar[str] = "is outside the support"
    range_advice: ClassVar[str] = ""
    takes_trials: ClassVar[bool] = False
    takes_fractions: ClassVar[bool] = False
    pearson_dispersion: ClassVar[bool] = False
    width: ClassVar[int] = 4
    smallest_tail: ClassVar[float] = 1e-260
    canonical: ClassVar[bool] = False
    curved_quantiles: ClassVar[bool] = False
    overdispersion_remedy: ClassVar[str] = ""
    limiting_cases: ClassVar[Mapping[str, str]] = {}

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        """The log density or log probability, less `log_constant`."""
        raise NotImplementedError

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        """P(Y <= y) and P(Y > y), each accurate where it is small, for y inside the support."""
        raise NotImplementedError

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        """The mean and the variance, which may be infinite."""
        raise NotImplementedError

    # The remaining methods have defaults.

    def log_constant(self, y: Tensor, trials: Tensor) -> Tensor:
        """Any term of the log density that has no parameter in it. It is computed only once."""
        return torch.zeros_like(y)

    def log_zero(self, eta: Predictors) -> Tensor:
        """The log probability that a count is 0, for a hurdle."""
        return self.log_density(eta["location"].new_zeros(()), eta)

    def rough_moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        """Finite stand-ins for the `moments`, from which quadrature and root finding start."""
        return self.moments(eta)

    def ends_at(self, y: Tensor, eta: Callable[[], Predictors]) -> bool:
        """Return whether an estimated end of the support passes through one of these values."""
        return False

    def excludes(self, y: Tensor, eta: Predictors) -> Tensor | bool:
        """Where y is in the support, but beyond a bound that depends on the parameters."""
        return False

    def in_units(self, centre: float, spread: float) -> "ParametricDistribution":
        """The formulas for a real response with this typical value and spread."""
        return self

    def resolution(self, eta: Predictors) -> Tensor:
        """Roughly the change in location that moves the response by its own spread."""
        # A probability is most sensitive to the location at one half, and a rate at its largest.
        unbounded = eta["trials"].isinf() & math.isinf(self.support.limits[1])
        mean, variance = self.rough_moments(eta | {"location": eta["location"] * unbounded})
        return variance.sqrt() if self.outcome == "real" else (variance.sqrt() / mean).clamp(max=1)

    def information(self, eta: Predictors) -> Pairs | None:
        """The expected information in closed form, which fits faster than `derived_information`."""
        return None

    def best_location(self, y: Tensor, eta: Predictors) -> Tensor:
        """The location that maximises the density of y, or a start from which to find it."""
        return self.parameters[0].link.forward(y.clamp(min=1e-300) if self.outcome != "real" else y)

    def pearson_spread(self, eta: Predictors) -> Tensor:
        """The variance of Pearson's dispersion, relative to what it is for a normal response.

        If the variance is phi mu^p, it is 1 + p (p - 1) phi mu^(p - 2) / 2.
        """
        return torch.ones_like(eta["location"])

    def start(self, mean: float, variance: float) -> dict[str, float]:
        """Starting intercepts. The location's otherwise matches the mean, and the rest are 0."""
        return {}

    def replacements(self, eta: Predictors) -> dict[str, float]:
        """A fixed linear predictor for each parameter along which a failed fit has degenerated."""
        return {}

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        """For each parameter on its boundary in all rows, a note naming the simpler model."""
        return {}

    def warnings(self, fitted: Callable[[], Predictors]) -> Iterator[str]:
        """Warnings of data that do not suit it. ``fitted`` computes some rows' predictors."""
        yield from ()

    def largest(self, trials: Tensor | None) -> Tensor:
        """The largest possible value."""
        return torch.tensor(math.inf, dtype=REAL)

    def proportion(self, eta: Predictors) -> Tensor | None:
        """The probability of success, if the response counts successes in trials."""
        return None


def derived_information(
    distribution: ParametricDistribution, support: Support, eta: Predictors, trials: Tensor
) -> Pairs:
    """Each row's expected outer product of scores, by quadrature over the response.

    Autograd can differentiate the result, as the choice of smoothing parameters requires.
    """
    known = {"trials": trials}
    with torch.no_grad():
        y, log_widths = _quadrature_nodes(distribution, support, eta | known)
        # Far in a tail the formulas may overflow, and a NaN would spread through the gradients.
        logs = distribution.log_density(y, eta | known) + distribution.log_constant(y, trials)
        peak, place = (logs := (logs + log_widths).nan_to_num(-math.inf, -math.inf)).max(0, True)
        kept = logs > peak - _NEGLIGIBLE
        y, log_widths = y.where(kept, y.gather(0, place)), log_widths.where(kept, -math.inf)
    copies = {name: values.expand_as(y) for name, values in eta.items()}
    logs, slopes = row_scores(lambda at: distribution.log_density(y, at | known), copies)
    shares = (logs + distribution.log_constant(y, trials) + log_widths).softmax(0)
    scores = {name: slope.where(shares > 0, 0.0) for name, slope in slopes.items()}
    return {
        (a, b): (shares * scores[a] * scores[b]).sum(0)
        for a, b in combinations_with_replacement(eta, 2)
    }


def _quadrature_nodes(
    distribution: ParametricDistribution, support: Support, eta: Predictors
) -> tuple[Tensor, Tensor]:
    """Values of the response for each row, and the log of the width that each stands for."""
    mean, variance = distribution.rough_moments(eta)
    count = _COUNT_NODES if support.discrete else _NODES
    nodes = torch.linspace(-_REACH, _REACH, count, dtype=REAL, device=mean.device)[:, None]
    if support.discrete:
        # On the scale of log(1 + y), so that every small count is a node.
        spread = (variance.sqrt().clamp(min=1) / (1 + mean)).clamp(max=1)
        y = (mean.log1p() + spread * nodes.sinh()).expm1().round().clamp(min=0)
        y = y.minimum(distribution.largest(eta["trials"]))
        padded = torch.cat([y[:1] - 1, y, y[-1:] + 1])  # repeated nodes share their width
        return y, (padded[2:] - padded[:-2]).log()
    spread = variance.sqrt() * support.log_jacobian(mean).exp()
    y = support.backward(support.forward(mean) + spread * nodes.sinh())
    y = y.clamp(max(support.limits[0] + 1e-300, -1e150), min(support.below_top, 1e150))
    return y, nodes.cosh().log() - support.log_jacobian(y)
