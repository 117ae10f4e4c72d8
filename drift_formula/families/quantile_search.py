"""Quantiles of a predictive distribution that has no quantile function, by root finding."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.distributions.support import Support
from drift_formula.families.distribution import PredictiveDistribution, mix

_MOST_STEPS = 200  # a bracket is doubled or halved at least every other step
_ROUGH = 0.03  # the relative error of a log tail, which one more Newton step makes about 1e-3
_FEW_ROWS = 64  # which cost no more to evaluate than one


@dataclass(frozen=True)
class _Stretched(Support):
    """The real line with t = asinh((y - centre) / spread), on which a heavy tail is short."""

    centre: Tensor
    spread: Tensor

    def forward(self, y: Tensor) -> Tensor:
        return ((y - self.centre) / self.spread).asinh()

    def backward(self, t: Tensor) -> Tensor:
        return self.centre + self.spread * t.sinh()

    def log_jacobian(self, y: Tensor) -> Tensor:
        return -(y - self.centre).hypot(self.spread).log()


def _nearer_tail(distribution: PredictiveDistribution, y: Tensor, upper: Tensor) -> Tensor:
    """Return log P(Y <= y), or -log P(Y > y) where ``upper``. Both increase with y."""
    link, latent = distribution.link, distribution.latent(y)
    return torch.where(upper, -mix(link.logsf(latent)), mix(link.logcdf(latent)))


def _goal(distribution: PredictiveDistribution, z: Tensor) -> Tensor:
    """Return the value of `_nearer_tail` at the quantile whose latent value is z."""
    return torch.where(z > 0, -distribution.link.logsf(z), distribution.link.logcdf(z))


def searched_quantile(
    distribution: PredictiveDistribution,
    z: Tensor,
    start: tuple[Tensor, Tensor] | None = None,
    rough: bool = False,
) -> Tensor:
    """Return the quantile at each latent value z, searching from a rough mean and variance."""
    with torch.no_grad():
        mean, variance = start or distribution.rough_moments()
        sd = variance.clamp(max=1e300).sqrt()
        # A mixture over draws is close to the distribution at their mean, which costs far less.
        mixed = len(distribution.location) > 1
        guess = distribution.at_mean_draw().near_latent(z) if mixed else None
        if distribution.support.discrete:
            found = _count_quantile(distribution, z, mean, sd, guess)
        else:
            found = _continuous_quantile(distribution, z, mean, sd, guess, rough)
    if len(z) == 1:
        return found
    # Each search stops at a tolerance, which could leave the quantiles of a spike out of order.
    order = z.argsort(0).expand_as(found)
    return found.scatter(0, order, found.gather(0, order).cummax(0).values)


def _count_quantile(
    distribution: PredictiveDistribution, z: Tensor, mean: Tensor, sd: Tensor, guess: Tensor | None
) -> Tensor:
    """Take doubling steps away from a guess until they pass the quantile, and then bisect."""
    goal, given = _goal(distribution, z), z.nan_to_num(0.0, 0.0, 0.0)
    goal = goal - 1e-10 * goal.abs()  # so that the quantile of P(Y <= k) is k, despite rounding
    k = (mean + sd * given).clamp(min=0).floor()
    k = k if guess is None else guess.where(guess.isfinite(), k)
    step = (sd / 4 * (guess is None) + 1e-9 * k).floor() + 1
    low, high = torch.full_like(k, -1.0), k.where(k.isnan(), math.inf)
    goal, upper = goal.where(z.isfinite(), -math.inf).expand_as(k), (z > 0).expand_as(k)
    while (left := (low < k) & (k < high)).any():
        rows, more = left.any(0).nonzero()[:, 0], torch.zeros_like(left)
        tails = _nearer_tail(distribution.take(rows), k[:, rows], upper[:, rows])
        more[:, rows] = tails < goal[:, rows]
        low, high = k.where(left & more, low), k.where(left & ~more, high)
        ahead, step = k + step.where(more, -step), 2 * step
        k = ahead.where((low < ahead) & (ahead < high), (low / 2 + high / 2).floor())
    return torch.where(z == math.inf, distribution.largest, high)


def _continuous_quantile(
    distribution: PredictiveDistribution,
    z: Tensor,
    mean: Tensor,
    sd: Tensor,
    guess: Tensor | None,
    rough: bool,
) -> Tensor:
    """Use Newton's method on the support's unbounded scale, safeguarded by a bracket."""
    support, given = distribution.support, z
    if support == Support():
        support = _Stretched(mean, sd)
    z = z.nan_to_num(0.0, 0.0, 0.0)
    goal, upper = _goal(distribution, z), z > 0
    spread = sd * support.log_jacobian(mean).exp()
    t = support.forward(mean) + spread.clamp(max=1) * z
    if guess is not None:
        t = (near := support.forward(guess)).where(near.isfinite(), t)
    if support.has_mass(least := t.new_tensor([[support.limits[0]]])):
        t = t.masked_fill(_nearer_tail(distribution, least, upper) >= goal, -math.inf)
    low, high = torch.full_like(t, -math.inf), torch.full_like(t, math.inf)
    reach, done = 4 * spread.expand_as(t), ~t.isfinite()
    found, places, whole = t.clone(), torch.arange(len(distribution)), support
    for step in range(_MOST_STEPS):
        if not (left := ~done.all(0)).any():
            break
        if left.sum() < len(left) / 2 and len(left) > _FEW_ROWS:  # a few rows take the most steps
            found[:, places], kept = t, left.nonzero()[:, 0]
            state = (
                each.expand_as(t)[:, kept] for each in (t, low, high, reach, done, goal, upper)
            )
            t, low, high, reach, done, goal, upper = state
            distribution, places = distribution.take(kept), places[kept]
            if isinstance(support, _Stretched):
                support = _Stretched(mean[places], sd[places])
        y = support.backward(t)
        tail = _nearer_tail(distribution, y, upper)
        error = tail - goal
        slope = (distribution.logpdf(y) - support.log_jacobian(y) + tail.abs()).exp()
        low, high = low.where(error >= 0, t), t.where(error >= 0, high)
        ahead = t - error / slope
        taken = (low <= ahead) & (ahead <= high) & ((ahead - t).abs() <= reach)
        taken &= step < 12 or step % 2 == 0  # Newton's steps can cycle or crawl
        bracketed = (high - low).isfinite()
        otherwise = ((low + high) / 2).where(bracketed, t - error.sign() * reach)
        t, reach = t.where(done, ahead.where(taken, otherwise)), reach.where(taken, 2 * reach)
        near = _ROUGH * goal.abs() if rough else 1e-7 * goal.abs().clamp(max=1)
        done |= (taken & (error.abs() < near)) | (high - low < 1e-13 * (1 + t.abs()))
    found[:, places] = t
    return whole.backward(found.where(given.isfinite(), given))
