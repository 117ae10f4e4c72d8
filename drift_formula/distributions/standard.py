"""The base distributions of transformation models: normal, logistic and extreme value.

They have no parameters, and are computed accurately far into both tails. Those by which models are
fitted are log-concave.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

Function = Callable[[Tensor], Tensor]
# At this width, the midpoint rule and a difference of probabilities are both accurate to 1e-11.
_NARROW = 1e-5


def log1mexp(x: Tensor) -> Tensor:
    """Return log(1 - exp(x)) for x <= 0. Each branch is clamped so that its gradient is finite."""
    near_zero = torch.log(-torch.expm1(x.clamp(-0.7, 0)))
    far_from_zero = torch.log1p(-torch.exp(x.clamp(max=-0.6)))
    return torch.where(x > -0.69, near_zero, far_from_zero)


@dataclass(frozen=True)
class BaseDistribution:
    """A standard distribution, with functions named as in ``scipy.stats``.

    Attributes
    ----------
    score, curvature : callable
        The first and second derivatives of ``logpdf``.
    tail_rates : pair of float
        The exponential rates of decay of the left and right tails, or infinity for faster decay.
    """

    logpdf: Function
    score: Function
    curvature: Function
    logcdf: Function
    logsf: Function
    ppf: Function
    isf: Function
    tail_rates: tuple[float, float]
    symmetric: bool = False

    def __reduce__(self) -> tuple[Callable[[str], "BaseDistribution"], tuple[str]]:
        """Pickle it by name, because lambdas cannot be pickled."""
        return _named, (next(name for name, base in _BY_NAME.items() if base == self),)

    def log_prob_between(self, lower: Tensor, upper: Tensor) -> Tensor:
        """Return log P(lower < Z <= upper), from the tail in which the difference is precise."""
        if self.symmetric:
            log_larger, log_smaller = (
                self.logcdf(upper.minimum(-lower)),
                self.logcdf(lower.minimum(-upper)),
            )
        else:
            right = lower + upper > 0
            log_larger = torch.where(right, self.logsf(lower), self.logcdf(upper))
            log_smaller = torch.where(right, self.logsf(upper), self.logcdf(lower))
        return log_larger + log1mexp(
            (log_smaller - log_larger).nan_to_num(nan=0.0, neginf=-math.inf)
        )

    def is_narrow(self, lower: Tensor, width: Tensor) -> Tensor | None:
        """Return which intervals are narrow enough for the midpoint rule, or None if none is."""
        if not (width < _NARROW).any():
            return None
        return (width > 0) & (width * (1 + self.score(lower).abs()) < _NARROW)

    def log_prob_of_width(self, lower: Tensor, width: Tensor) -> Tensor:
        """Return log P(lower < Z <= lower + width), even if that sum would round to ``lower``."""
        if (narrow := self.is_narrow(lower, width)) is None:
            return self.log_prob_between(lower, lower + width)
        middle = (
            self.logpdf((lower + width / 2).where(narrow, 0.0)) + width.where(narrow, 1.0).log()
        )
        return middle.where(narrow, self.log_prob_between(lower, lower + width.where(~narrow, 1.0)))

    def mirrored(self) -> "BaseDistribution":
        """Return the distribution of -Z."""
        return BaseDistribution(
            logpdf=lambda z: self.logpdf(-z),
            score=lambda z: -self.score(-z),
            curvature=lambda z: self.curvature(-z),
            logcdf=lambda z: self.logsf(-z),
            logsf=lambda z: self.logcdf(-z),
            ppf=lambda p: -self.isf(p),
            isf=lambda p: -self.ppf(p),
            tail_rates=self.tail_rates[::-1],
        )


def _named(name: str) -> BaseDistribution:
    return _BY_NAME[name]


def _gumbel_logcdf(z: Tensor) -> Tensor:
    return torch.where(z < -36, z, log1mexp(-z.clamp(-37, 700).exp()))


_GUMBEL_MIN = BaseDistribution(
    logpdf=lambda z: z.clamp(max=1e300) - z.exp(),
    score=lambda z: 1 - z.exp(),
    curvature=lambda z: -z.exp(),
    logcdf=_gumbel_logcdf,
    logsf=lambda z: -z.exp(),
    ppf=lambda p: torch.log(-torch.log1p(-p)),
    isf=lambda p: torch.log(-torch.log(p)),
    tail_rates=(1.0, math.inf),
)

_NORMAL = BaseDistribution(
    logpdf=lambda z: -0.5 * (z * z + math.log(2 * math.pi)),
    score=torch.neg,
    curvature=lambda z: torch.full_like(z, -1.0),
    logcdf=torch.special.log_ndtr,
    logsf=lambda z: torch.special.log_ndtr(-z),
    ppf=torch.special.ndtri,
    isf=lambda p: -torch.special.ndtri(p),
    tail_rates=(math.inf, math.inf),
    symmetric=True,
)

# `LONG_TAILED` is normal up to a knee that one value in two million exceeds. Few samples can show
# that the tails are normal beyond it, and an estimated sigma may be far too small in some rows. The
# tails there fall as a power, whose index is the smallest whole one with a finite kurtosis.
_KNEE, _INDEX = 5.0, 5.0


def _with_pareto_tails(normal: BaseDistribution) -> BaseDistribution:
    """Return the normal distribution with generalised Pareto tails, and a continuous density."""
    mass = math.erfc(_KNEE / 2**0.5) / 2
    width = _INDEX * mass * math.sqrt(2 * math.pi) * math.exp(_KNEE**2 / 2)

    def beyond(z: Tensor) -> Tensor:
        return ((z - _KNEE).clamp(min=0) / width).log1p()

    def logcdf(z: Tensor) -> Tensor:
        logs = normal.logcdf(z.clamp(-_KNEE, _KNEE))
        if not (z.abs() > _KNEE).any():
            return logs
        upper = (-mass * (-_INDEX * beyond(z)).exp()).log1p()
        return upper.where(z > _KNEE, logs - _INDEX * beyond(-z))

    def ppf(p: Tensor) -> Tensor:
        excess = width * ((mass / p.minimum(1 - p).clamp(max=mass)) ** (1 / _INDEX) - 1)
        return normal.ppf(p.clamp(mass, 1 - mass)) + excess * (p - 0.5).sign()

    def power(z: Tensor, order: int) -> Tensor:
        return (_INDEX + 1) / (z.abs().clamp(min=_KNEE) - _KNEE + width) ** order

    return BaseDistribution(
        logpdf=lambda z: normal.logpdf(z.clamp(-_KNEE, _KNEE)) - (_INDEX + 1) * beyond(z.abs()),
        score=lambda z: (-z.sign() * power(z, 1)).where(z.abs() > _KNEE, -z),
        curvature=lambda z: power(z, 2).where(z.abs() > _KNEE, -1.0),
        logcdf=logcdf,
        logsf=lambda z: logcdf(-z),
        ppf=ppf,
        isf=lambda p: -ppf(p),
        tail_rates=(0.0, 0.0),
        symmetric=True,
    )


BASES = {
    "normal": _NORMAL,
    "logistic": BaseDistribution(
        logpdf=lambda z: 2 * logsigmoid(z.abs()) - z.abs(),
        score=lambda z: 1 - 2 * z.sigmoid(),
        curvature=lambda z: -2 * z.sigmoid() * (-z).sigmoid(),
        logcdf=logsigmoid,
        logsf=lambda z: logsigmoid(-z),
        ppf=torch.logit,
        isf=lambda p: -torch.logit(p),
        tail_rates=(1.0, 1.0),
        symmetric=True,
    ),
    "gumbel_min": _GUMBEL_MIN,
    "gumbel_max": _GUMBEL_MIN.mirrored(),
}
LONG_TAILED = _with_pareto_tails(_NORMAL)
_BY_NAME = BASES | {"long_tailed": LONG_TAILED}
