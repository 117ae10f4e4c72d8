"""The marginal distribution of a row, with its group's random effects integrated out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from numpy.polynomial.hermite_e import hermegauss
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import BASES, LONG_TAILED
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Predictors
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.hazards.distribution import DerivedDistribution
from drift_formula.families.multinomial import Categorical
from drift_formula.families.quantile_search import searched_quantile
from drift_formula.families.transformation.distribution import TransformationDistribution
from drift_formula.families.zeros.distribution import Hurdle, with_mean_share

_MOST_NODES = 801  # for the location, which bounds the memory when its random effects are huge
# Gauss-Hermite nodes for the random effects on each other parameter. Those on the scale are small.
_OTHER_NODES = {"scale": 9}
_DEFAULT_NODES = 21


def marginalised(
    distribution: PredictiveDistribution, spreads: Predictors
) -> PredictiveDistribution:
    """Return a distribution of one draw, averaged over normal random effects.

    ``spreads`` has the standard deviation of the random effects on each linear predictor, with the
    shape (1, 1, rows). With a normal base and effects on the location alone, the variances simply
    add.
    """
    if isinstance(distribution, Categorical):
        return distribution.marginalised(spreads)
    spreads = {"location": 0 * distribution.location} | spreads
    if "zero" in spreads:  # a distribution is linear in that probability
        distribution = with_mean_share(distribution, spreads.pop("zero"))
    location, *others = spreads.values()
    plain = distribution.inner if isinstance(distribution, Hurdle) else distribution
    if (
        isinstance(plain, TransformationDistribution)
        and plain.base in (BASES["normal"], LONG_TAILED)
        and not others
    ):
        variance = (2 * plain.log_scale).exp() + location.square()
        return distribution.with_predictors({"scale": variance.log() / 2})
    # The trapezoid rule is accurate to eight digits once its step is below the integrand's width.
    with torch.no_grad():
        narrowest = {name: -2 * sd for name, sd in spreads.items()} | {"location": 2 * location}
        width = distribution.moved(narrowest).resolution()
        ratio, largest = (float(t.nan_to_num(0.0).max()) for t in (location / width, location))
    # In standard deviations. The moments of an unbounded response depend on the far tail.
    reach = 6 + 2 * min(largest, 4) if distribution.support.limits[1] == math.inf else 6
    count = min(2 * math.ceil(reach * max(ratio / 0.6, 1 / 0.8)) + 1, _MOST_NODES)
    shifts = np.linspace(-reach, reach, count) if largest else np.zeros(1)
    rules = [(shifts, np.exp(-(shifts**2) / 2))]
    rules += [hermegauss(_OTHER_NODES.get(name, _DEFAULT_NODES)) for name in list(spreads)[1:]]
    nodes, weights = (
        real(np.reshape(np.meshgrid(*each), (len(rules), -1))) for each in zip(*rules, strict=True)
    )
    return MarginalDistribution.of(
        distribution, spreads, nodes, weights.log().sum(0).log_softmax(0)
    )


@dataclass(frozen=True)
class MarginalDistribution(DerivedDistribution):
    """The marginal distribution over random effects, computed by quadrature.

    Attributes
    ----------
    spreads : dict
        The standard deviation of each row's random effects, by parameter.
    nodes : Tensor
        The standard normal quadrature nodes, with a row for each entry of ``spreads``.
    log_weights : Tensor
        The logs of the nodes' weights, which sum to 1.
    """

    spreads: Predictors
    nodes: Tensor
    log_weights: Tensor

    @property
    def copies(self) -> int:
        return len(self.log_weights)

    @property
    def models_hazard(self) -> bool:
        return self.inner.models_hazard

    def take(self, rows: Rows) -> "MarginalDistribution":
        spreads = {name: sd[..., rows] for name, sd in self.spreads.items()}
        return MarginalDistribution.of(self.inner.take(rows), spreads, self.nodes, self.log_weights)

    def shape_parameters(self) -> list[Tensor]:
        return [*(sd[0].T for sd in self.spreads.values()), *self.inner.shape_parameters()]

    @cached_property
    def _rows(self) -> Tensor:
        return torch.arange(len(self)).repeat(self.copies)

    def _at(self, nodes: Tensor) -> PredictiveDistribution:
        """Return a copy of the rows at each node. Predictors that have no nodes are not shifted."""
        spreads = zip(nodes, self.spreads.items(), strict=False)
        shifts = {name: (node[:, None] * sd[0]).view(1, 1, -1) for node, (name, sd) in spreads}
        return self.inner.take(torch.arange(len(self)).repeat(nodes.shape[1])).moved(shifts)

    def _each(self, value: Callable[[PredictiveDistribution, Tensor], Tensor], y: Tensor) -> Tensor:
        """Return ``value`` at each quadrature node, with the shape (points, nodes, rows)."""
        found = value(self._at(self.nodes), y if y.shape[-1] == 1 else y[..., self._rows])
        return found.reshape(-1, self.copies, len(self))

    def _log_mean(
        self, value: Callable[[PredictiveDistribution, Tensor], Tensor], y: Tensor
    ) -> Tensor:
        logs = self._each(value, y)
        impossible = logs.isneginf().all(1)
        total = (logs.clamp(min=-1e300) + self.log_weights[:, None]).logsumexp(1)
        return total.masked_fill(impossible, -math.inf)

    def _mean(self, value: Callable[[PredictiveDistribution, Tensor], Tensor], y: Tensor) -> Tensor:
        return (self._each(value, y) * self.log_weights.exp()[:, None]).sum(1)

    def logcdf(self, y: Tensor) -> Tensor:
        return self._log_mean(lambda c, at: c.logcdf(at), y).clamp(max=0)

    def hazards(self, y: Tensor) -> Tensor:
        """Average whichever tail is the smaller, so as to keep its precision."""
        logs = self._each(lambda c, at: c.logsf(at), y)
        below = (-logs.expm1() * self.log_weights.exp()[:, None]).sum(1)
        above = (logs.clamp(min=-1e300) + self.log_weights[:, None]).logsumexp(1)
        found = -torch.where(below < 0.5, (-below.clamp(max=0.6)).log1p(), above)
        return found.masked_fill(logs.isneginf().all(1), math.inf)[None]

    def at_latent(self, z: Tensor) -> Tensor:
        """Search from the mean and variance if they are cheap, which takes far fewer steps."""
        if not self.inner.closed_moments:
            return super().at_latent(z)
        return searched_quantile(self, z)

    def logpdf(self, y: Tensor) -> Tensor:
        return self._log_mean(lambda c, at: c.logpdf(at), y)

    def log_hazards(self, y: Tensor) -> Tensor:
        return self.logpdf(y) + self.hazards(y)

    def log_hazard(self, y: Tensor) -> Tensor:
        logs, hazard = self.logpdf(y), self.hazards(y)[0]
        return (logs - torch.logaddexp(logs, -hazard)).where(
            self.support.has_mass(y), logs + hazard
        )

    def loglik(self, response: Response) -> Tensor:
        rows = replace(response.take(self._rows.numpy()), entry=None)
        found = self._log_mean(lambda c, _: c.loglik(rows), real([[0.0]]))[0]
        return (
            found if response.entry is None else found - self.logsf(real(response.entry)[None])[0]
        )

    def score(self, response: Response) -> Tensor:
        return self.inner.score(response)

    def half_deviance(self, response: Response) -> Tensor:
        return self.inner.half_deviance(response)

    def moment(self, order: int, about: Tensor | float = 0.0) -> Tensor:
        centre = real(about) if isinstance(about, float) else about
        return self._mean(lambda c, at: c.moment(order, at[0]), centre.reshape(1, -1))[0]

    def rough_moments(self) -> tuple[Tensor, Tensor]:
        exact, given = super().rough_moments(), self.inner.rough_moments()
        finite = exact[1].isfinite()
        return exact[0].where(finite, given[0]), exact[1].where(finite, given[1])

    def restricted_moment(
        self, limit: Tensor, order: int = 1, about: Tensor | float = 0.0
    ) -> Tensor:
        centre = about[self._rows] if isinstance(about, Tensor) and about.numel() > 1 else about
        return self._mean(lambda c, at: c.restricted_moment(at, order, centre), limit)

    def proportion(self) -> Tensor:
        return self._mean(lambda c, _: c.proportion(), real([[0.0]]))

    def knots(self) -> Tensor:
        if self.support.steps:
            return self.inner.knots()
        knots = self._at(real([[-4.0, 0.0, 4.0]])).knots()
        return knots if self.support.discrete else knots.reshape(-1, len(self)).sort(0).values
