"""The values that a response can take, and their map to an unbounded scale t."""

import math
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from drift_formula.distributions.standard import log1mexp
from drift_formula.engine.device import REAL


@dataclass(frozen=True)
class Support:
    """The real line, and the base class of all supports.

    Attributes
    ----------
    discrete : bool
        Whether the values are whole numbers.
    steps : bool
        Whether all the probability lies at the event times of the training data.
    exponential : bool
        Whether the values grow exponentially with t.
    least : float
        The lower bound.
    """

    discrete: ClassVar[bool] = False
    steps: ClassVar[bool] = False
    exponential: ClassVar[bool] = False
    least: ClassVar[float] = -math.inf

    @property
    def limits(self) -> tuple[float, float]:
        """The lower and upper bounds, which may be infinite."""
        return self.least, math.inf

    def forward(self, y: Tensor) -> Tensor:
        """Return the t at which a flow gives P(Y <= y). It is infinite outside the support."""
        return y

    def backward(self, t: Tensor) -> Tensor:
        """Return the value at t: the inverse of `forward`."""
        return t

    def log_jacobian(self, y: Tensor) -> Tensor:
        """Return the log Jacobian of `forward`, log dt/dy."""
        return torch.zeros_like(y)

    def has_mass(self, y: Tensor) -> Tensor:
        """Return where a distribution has a point mass, and not a density."""
        return torch.full_like(y, self.discrete, dtype=torch.bool)

    def excludes(self, y: Tensor) -> Tensor:
        """Return where a value has neither a density nor a point mass."""
        low, high = self.limits
        outside = (y < low) | (y > high) | y.isinf() | (self.discrete & (y > y.floor()))
        return outside | (((y == low) | (y == high)) & ~self.has_mass(y))

    @property
    def below_top(self) -> float:
        """The largest value that the response can exceed."""
        return math.nextafter(self.limits[1], -math.inf)


@dataclass(frozen=True)
class Positive(Support):
    """The positive numbers, with t = log y."""

    exponential: ClassVar[bool] = True
    least: ClassVar[float] = 0.0

    def forward(self, y: Tensor) -> Tensor:
        return y.clamp(min=0).log()

    def backward(self, t: Tensor) -> Tensor:
        return t.exp()

    def log_jacobian(self, y: Tensor) -> Tensor:
        return (-y.clamp(min=0).log()).masked_fill(y <= 0, -math.inf)


@dataclass(frozen=True)
class NonNegative(Positive):
    """The positive numbers, and a point mass at 0."""

    exponential: ClassVar[bool] = False  # as integrals from 0 cannot be taken on the log scale

    def has_mass(self, y: Tensor) -> Tensor:
        return y == 0


@dataclass(frozen=True)
class UnitInterval(Support):
    """The numbers strictly between 0 and 1, with t = logit y."""

    @property
    def limits(self) -> tuple[float, float]:
        return 0.0, 1.0

    def forward(self, y: Tensor) -> Tensor:
        return y.clamp(0, 1).logit()

    def backward(self, t: Tensor) -> Tensor:
        return t.sigmoid()

    def log_jacobian(self, y: Tensor) -> Tensor:
        return (-y.log() - (-y).log1p()).masked_fill((y <= 0) | (y >= 1), -math.inf)


@dataclass(frozen=True)
class EventTimes(Support):
    """Times from ``earliest`` on, with a distribution function that jumps at each event time."""

    steps: ClassVar[bool] = True
    earliest: float

    @property
    def limits(self) -> tuple[float, float]:
        return self.earliest, math.inf


@dataclass(frozen=True)
class Bounded(Support):
    """The range from ``low`` to ``high``, one of which may be infinite.

    t is the logit of y's position between two poles, which lie ``margins`` beyond the bounds. With
    one bound, t is the log of the distance from the pole, and becomes linear past ``reach`` so that
    every moment is finite. t is finite on a bound, which is a point mass with all the probability
    beyond it.
    """

    low: float
    high: float
    margins: tuple[float, float]
    reach: float

    @property
    def limits(self) -> tuple[float, float]:
        return self.low, self.high

    def _distances(self, y: Tensor) -> tuple[Tensor, Tensor]:
        y = y.nan_to_num(math.nan).clamp(self.low, self.high)
        return y - self.low + self.margins[0], self.high - y + self.margins[1]

    def forward(self, y: Tensor) -> Tensor:
        above, below = self._distances(y)
        if math.isfinite(self.high - self.low):
            t = above.log() - below.log()
        else:
            d = above.minimum(below) / self.reach
            t = (d + log1mexp(-d)) * (1 if math.isfinite(self.low) else -1)
        t = t.masked_fill((y < self.low) | y.isneginf(), -math.inf)
        return t.masked_fill(y >= self.high, math.inf)

    def backward(self, t: Tensor) -> Tensor:
        width = self.high - self.low + sum(self.margins)
        if math.isfinite(width):
            above, below, lower = width * t.sigmoid(), width * (-t).sigmoid(), t < 0
        else:
            above, below = -self.reach * logsigmoid(-t), -self.reach * logsigmoid(t)
            lower = torch.tensor(math.isfinite(self.low))
        ends = self.low + (above - self.margins[0]), self.high - (below - self.margins[1])
        return torch.where(lower, *ends).clamp(self.low, self.high)

    def log_jacobian(self, y: Tensor) -> Tensor:
        above, below = self._distances(y)
        if math.isfinite(self.high - self.low):
            return (1 / above + 1 / below).log()
        return -log1mexp(-above.minimum(below) / self.reach) - math.log(self.reach)

    def has_mass(self, y: Tensor) -> Tensor:
        return y.isfinite() & ((y == self.low) | (y == self.high))


@dataclass(frozen=True)
class Counts(Support):
    """The counts, with t = log(1 + y) up to ``largest``.

    Beyond that t continues along its tangent, so that every moment is finite.
    """

    discrete: ClassVar[bool] = True
    least: ClassVar[float] = 0.0
    largest: float

    def forward(self, y: Tensor) -> Tensor:
        y = y.floor()
        beyond = (y - self.largest).clamp(min=0)
        return y.clamp(-1, self.largest).log1p() + beyond / (1 + self.largest)

    def backward(self, t: Tensor) -> Tensor:
        knee = math.log1p(self.largest)
        y = t.clamp(max=knee).expm1() + (t - knee).clamp(min=0) * (1 + self.largest)
        # The slack makes the quantile of P(Y <= k) be k, despite rounding.
        return (y * (1 - 1e-9) - 1e-9).ceil().clamp(min=0).abs()


@dataclass(frozen=True)
class Levels(Support):
    """The levels of an ordinal or binary response, coded 0, 1, ..., ``count`` - 1."""

    discrete: ClassVar[bool] = True
    count: int

    @property
    def limits(self) -> tuple[float, float]:
        return 0.0, self.count - 1.0

    @property
    def below_top(self) -> float:
        return self.count - 2.0

    @property
    def cuts(self) -> Tensor:
        """The codes of the levels that have a threshold above them."""
        return torch.arange(self.count - 1, dtype=REAL)

    def forward(self, y: Tensor) -> Tensor:
        return y.floor().masked_fill(y < 0, -math.inf).masked_fill(y >= self.count - 1, math.inf)

    def backward(self, t: Tensor) -> Tensor:
        return (t - 1e-9).ceil().clamp(*self.limits).abs()
