"""The formulas of a parametric family, read from a class of ``torch.distributions``."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.distributions import Distribution

from drift_formula.distributions.parameters import (
    IDENTITY,
    LOG,
    LOGIT,
    SCALE,
    SHAPE,
    STRONG,
    WEAK,
    Parameter,
)
from drift_formula.distributions.parametric import ParametricDistribution, derived_information
from drift_formula.distributions.support import Counts, Positive, Support, UnitInterval
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Predictors

LINKS = {link.name: link for link in (IDENTITY, LOG, LOGIT)}
_PREDICTORS = {"identity": "{}", "log": "log {}", "logit": "the log odds of {}"}
_RATIOS = {"identity": "", "log": "{} ratio", "logit": "odds ratio"}
_CONTINUOUS = {
    Support(): ("real", "is infinite"),
    Positive(): ("positive", "is zero or negative"),
    UnitInterval(): ("positive", "is not strictly between 0 and 1"),
}
_MOST_STEPS = 100  # of the search for a mode, each of which doubles or halves its step


@dataclass(frozen=True)
class WholeNumbers(Support):
    """The whole numbers from ``low`` to ``high``, against which a response is checked."""

    discrete: ClassVar[bool] = True
    low: float
    high: float

    @property
    def limits(self) -> tuple[float, float]:
        return self.low, self.high


@dataclass(frozen=True)
class TorchDistribution(ParametricDistribution):
    """A torch distribution whose arguments are functions of the linear predictors.

    Attributes
    ----------
    kind : type
        The class.
    links : dict
        The name of each estimated argument's link. The first argument is the location.
    fixed : dict
        The values of the other arguments.
    values : Support
        The values that the response can take.
    units : dict
        By parameter, the origin and the unit of a linear predictor that is standardised.
    typical : pair of float
        The centre and spread of the training response on its unbounded scale.
    """

    # torch computes a cdf to about 1e-16, so a smaller tail has under four digits.
    smallest_tail: ClassVar[float] = 1e-12
    kind: type[Distribution]
    links: Mapping[str, str] = field(hash=False)
    fixed: Mapping[str, float] = field(hash=False)
    values: Support = field(default_factory=Support)
    units: Mapping[str, tuple[float, float]] = field(default_factory=dict, compare=False)
    typical: tuple[float, float] = field(default=(0.0, 1.0), compare=False)

    def __post_init__(self) -> None:
        """Set what the other distributions have as class attributes."""
        low, high = self.values.limits
        outside = f"is below {low:g}" if math.isinf(high) else f"is not from {low:g} to {high:g}"
        outcome, problem = _CONTINUOUS.get(self.values, ("count", outside))
        linked = [f"{link} link for {name}" for name, link in self.links.items()]
        vars(self).update(
            description=", ".join([*linked, *(f"{k} = {v:g}" for k, v in self.fixed.items())]),
            parameters=tuple(
                _parameter(*each, j == 0) for j, each in enumerate(self.links.items())
            ),
            outcome=outcome,
            support=self.values,
            range_problem=problem,
            range_advice=f"{self.kind.__name__} is not for such values. drift takes any number.",
        )

    @cached_property
    def _options(self) -> dict[str, bool]:
        """An optimiser's trial step may overflow, which must give NaN and not an error."""
        takes = "validate_args" in inspect.signature(self.kind).parameters
        return {"validate_args": False} if takes else {}

    def at(self, eta: Predictors, *shaped: Tensor) -> Distribution:
        """Return the torch distribution, broadcast against any tensors in ``shaped``."""
        arguments = {}
        for name, parameter in zip(self.links, self.parameters, strict=True):
            origin, unit = self.units.get(parameter.name, (0.0, 1.0))
            arguments[name] = parameter.link.inverse(origin + unit * eta[parameter.name])
        arguments |= {name: eta["location"].new_tensor(x) for name, x in self.fixed.items()}
        tensors = torch.broadcast_tensors(*arguments.values(), *shaped)
        return self.kind(**dict(zip(arguments, tensors, strict=False)), **self._options)  # type: ignore[arg-type]

    def log_density(self, y: Tensor, eta: Predictors) -> Tensor:
        distribution, below = self.at(eta, y), self.excludes(y, eta)
        y = y.masked_fill(below, self.values.limits[0]).expand(distribution.batch_shape)
        return distribution.log_prob(y).masked_fill(below, -math.inf)

    def excludes(self, y: Tensor, eta: Predictors) -> Tensor:
        return y < self.values.limits[0]

    def tails(self, y: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        distribution, below = self.at(eta, y), self.excludes(y, eta)
        y = y.masked_fill(below, self.values.limits[0]).expand(distribution.batch_shape)
        lower = distribution.cdf(y).masked_fill(below, 0.0).numpy()
        return lower.clip(0, 1), (1 - lower).clip(0, 1)

    def moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        return (distribution := self.at(eta)).mean, distribution.variance

    def largest(self, trials: Tensor | None) -> Tensor:
        return real(self.values.limits[1] if self.values.discrete else math.inf)

    @property
    def unbounded(self) -> Support:
        """A support whose map to the real line suits the whole range of the response."""
        return Counts(1e15) if self.values.discrete else self.values

    @torch.no_grad()
    def rough_moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        """Return the mode on the unbounded scale, and the variance of a normal with that peak.

        They need only the density, and are finite where the moments are not.
        """
        support, location = self.unbounded, eta["location"]

        def height(t: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            y = support.backward(t).clamp(*self.values.limits)
            logs = self.log_density(y, eta).nan_to_num(-1e300, -1e300, -1e300)
            return logs + (y.log1p() if support.discrete else -support.log_jacobian(y)), y, logs

        t, step = (torch.full_like(location, each) for each in self.typical)
        moves = location.new_tensor([0.0, -1.0, 1.0]).view(3, *[1] * location.dim())
        for _ in range(_MOST_STEPS):
            heights = height(t + moves * step)[0].nan_to_num(-1e300, -1e300, -1e300)
            peak, best = heights.max(0)
            # A normal log density falls by 1/2 within one standard deviation of its mode.
            if (found := (best == 0) & (peak - heights.amin(0) < 0.5)).all():
                break
            t, step = (
                t + moves.flatten()[best] * step,
                (2 * step).where(best > 0, step / 2).where(~found, step),
            )
        _, mode, logs = height(t)
        return mode, (-2 * logs).exp().clamp(1e-300, 1e300) / (2 * math.pi)

    @torch.no_grad()
    def resolution(self, eta: Predictors) -> Tensor:
        rows = {each.name: eta[each.name].flatten() for each in self.parameters}
        pairs = derived_information(self, self.values, rows, real(1.0))
        size = pairs["location", "location"].rsqrt().view_as(eta["location"])
        return size if self.parameters[0].link is IDENTITY else size.clamp(max=1)

    def best_location(self, y: Tensor, eta: Predictors) -> Tensor:
        """Nothing is known of what the location means, so a search starts from the fit."""
        return eta["location"].detach()


def _parameter(argument: str, link: str, first: bool) -> Parameter:
    name, predictor = "location" if first else argument, _PREDICTORS[link].format(argument)
    whose = "The first coefficients" if first else f"Coefficients named {name}:"
    return Parameter(
        name,
        LINKS[link],
        f"effect on {predictor}",
        WEAK if first else STRONG if name == SCALE.name else SHAPE,
        ratio=_RATIOS[link].format(argument),
        note=f"{whose} are effects on {predictor}.",
    )


def gives(quantity: Callable[[], Tensor]) -> bool:
    """Return whether a torch distribution implements a quantity, and it is finite."""
    try:
        return bool(quantity().isfinite().all())
    except NotImplementedError:
        return False
