"""The distribution of a population, corrected by the weighted residuals of some observed rows.

Means, restricted means and probabilities are corrected directly, and all else follows from the
corrected distribution function. In a tail with too few observations to correct it, that function
keeps the model's shape, and is scaled to meet the corrected part.
"""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, cached_property

import numpy as np
import scipy
import torch
from torch import Tensor

from drift_formula.engine.device import real
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.predict.correction.balance import Balance, Weighted
from drift_formula.predict.correction.donors import Donors
from drift_formula.predict.linearised import Influence, Linearised
from drift_formula.predict.mixture import TOLERANCE, Average, Mixture
from drift_formula.predict.quantities import QUANTITIES, Evaluate, mean_of
from drift_formula.predict.row_averages import RowAverages, row_values

_SURVIVAL = QUANTITIES["survival"].value
_WINDOW_NODES = 9  # of the trapezoid rule over a window of quantiles


def _link_slopes(values: Tensor, low: Tensor | float, high: Tensor | float) -> Tensor:
    """Return the slope of the map from the real line to the range: logistic, exp or identity."""
    above, below = (
        gap.clamp(min=0).nan_to_num(posinf=1.0) for gap in (values - low, high - values)
    )
    return above * below / real(high - low).nan_to_num(posinf=1.0).clamp(min=1e-300)


@dataclass(frozen=True)
class CorrectedMixture(Mixture):
    """A mixture with the ``donors`` whose residuals correct it, and their ``balance``."""

    donors: Donors = field(kw_only=True)
    balance: Balance = field(kw_only=True)

    @cached_property
    def plain(self) -> Mixture:
        twin = self.twin.plain if isinstance(self.twin, CorrectedMixture) else None
        return Mixture(self.fit, self.rows, self.shares, self.levels, twin=twin, drawn=self.drawn)

    @cached_property
    def distribution(self) -> PredictiveDistribution:
        return self.plain.distribution

    @property
    def stepped(self) -> bool:
        return not self.distribution.support.discrete

    def _corrected(self, plain: Linearised, found: list[Weighted], parts: "_Parts") -> Linearised:
        """Return the plain averages plus the weighted residuals, at each point."""
        donors = self.donors
        weights, inflated, errors = (torch.stack(each) for each in zip(*found, strict=True))
        shares = weights * donors.frequencies
        fitted = parts.gradients(RowAverages(donors.fit, donors.rows, shares))
        terms = inflated * errors * donors.inflation
        given = donors.dependence, donors.all_frequencies, donors.positions, terms, inflated
        values, none = (shares * parts.residuals).sum(1), torch.zeros_like(plain.gradients)
        return plain + Linearised(values, none, Influence(*given, fitted.gradients))

    def _of_share(self, residuals: Tensor, fitted: Tensor, predicted: Tensor) -> Weighted:
        """Return the weights for a probability. Its variance is given one observation more."""
        floor = 1 / self.balance.size
        slopes, targets = (p * (1 - p) + floor for p in (fitted, predicted))
        return self.balance.weighted(residuals, slopes, targets, share=True)

    def _shares(
        self, value: Evaluate, points: Tensor, residuals: Callable[[float, Tensor], Tensor]
    ) -> Linearised:
        """Return a corrected probability at each point."""
        fitted = row_values(self.donors.distribution, value, points)
        predicted = row_values(self.distribution, value, points)
        baseline = self.donors.baseline(fitted, value, points, False)
        errors = torch.stack([*map(residuals, points[:, 0].tolist(), baseline)])
        found = [*map(self._of_share, errors, fitted, predicted)]
        parts = _Parts(errors, lambda donors: donors.of(value, points))
        return self._corrected(self.plain.of(value, points), found, parts).clamped(0, 1)

    # Means.

    def mean(self) -> Linearised:
        if self.levels is None:
            return self._of_mean(self.plain.mean(), 1.0)
        places = real(np.arange(len(self.levels)))[:, None]
        return self.density(places).combined(real(self.levels)[None])

    def proportion(self) -> Linearised:
        plain = self.plain.proportion()
        if self.rows.trials is None:
            return self.mean()
        return self._of_mean(plain, real(self.rows.trials).clamp(min=1e-300))

    def _of_mean(self, plain: Linearised, per: Tensor | float) -> Linearised:
        """Return the corrected average of the rows' means over ``per``."""
        donors, value, point = self.donors, mean_of(None).value, real([[0.0]])
        low, high = self.distribution.support.limits
        integral = not self.distribution.closed_moments
        fitted = donors.means
        if not (fitted.isfinite().all() and plain.values.isfinite().all()):
            return plain
        slopes, targets = torch.ones_like(fitted), torch.ones_like(self.shares)
        if math.isfinite(low) or math.isfinite(high):
            predicted = row_values(self.distribution, value, point, integral)[0]
            slopes, targets = (
                _link_slopes(means, low, high if rows.trials is None else real(rows.trials))
                for means, rows in ((fitted, donors.rows), (predicted, self.rows))
            )
        floor = 1e-9 * slopes.mean() + 1e-300
        residuals = (
            donors.residuals.values - donors.baseline(fitted[None], value, point, integral)[0]
        )
        found = self.balance.weighted(residuals, slopes + floor, (targets + floor) / per, False)

        def gradients(each: RowAverages) -> Linearised:
            if integral:
                return replace(each, shares=each.shares[0]).integral(mean_of(None), point)
            return each.of(value, point)

        return self._corrected(plain, [found], _Parts(residuals[None], gradients))

    def restricted_mean(self, points: Tensor) -> Linearised:
        """Return it with one set of weights for all points, as it is an integral up to them."""
        donors, rmst = self.donors, QUANTITIES["rmst"]
        inner = points.clamp(max=donors.ends[1]) if donors.censored else points
        fitted = row_values(donors.distribution, rmst.value, inner, integral=True)
        fitted = donors.baseline(fitted, rmst.value, inner, True)
        errors = torch.stack([*map(donors.residuals.restricted_mean, inner[:, 0].tolist(), fitted)])
        even = torch.ones_like(errors[0]), torch.ones_like(self.shares)
        found = [self.balance.weighted(each, *even, share=False) for each in errors]
        parts = _Parts(errors, lambda d: replace(d, shares=d.shares[0]).integral(rmst, inner))
        corrected = self._corrected(plain := self.plain.restricted_mean(inner), found, parts)
        if inner.equal(points):
            return corrected
        end, first = real([[donors.ends[1]]]), torch.zeros(len(points), dtype=torch.int64)
        ratio = self.tail(end, below=False) / self.plain.tail(end, below=False)
        return corrected + (self.plain.restricted_mean(points) - plain) * ratio[first]

    # Probabilities.

    def tail(self, points: Tensor, below: bool) -> Linearised:
        inner, places = points[:, 0].clamp(*self.donors.ends).unique(return_inverse=True)
        found = self._shares(_SURVIVAL, inner[:, None], self.donors.residuals.survival)
        # Each point has its own weights, so the curve may rise a little. Sorting mends that.
        survival = replace(found, values=found.values.sort(descending=True).values)[places]
        other = self._continued(survival if below else survival.complement(), points, not below)
        return self._continued(other.complement(), points, below)

    def _continued(self, tail: Linearised, points: Tensor, below: bool) -> Linearised:
        """Return a tail probability, continued in the model's shape beyond the corrected range."""
        end = self.donors.ends[not below]
        if not (beyond := points[:, 0] < end if below else points[:, 0] > end).any():
            return tail
        plain = self.plain.tail(torch.cat([real([[end]]), points[beyond]]), below)
        ratios = plain[beyond.cumsum(0) * beyond] / plain[0 * beyond.long()]
        return tail * ratios.mapped(ratios.values.where(beyond, 1.0), real(beyond))

    def density(self, points: Tensor) -> Linearised:
        """Return the corrected probabilities of values that have one, or else the plain density."""
        if self.fit.encoder.classes:
            return self._classes()[points[:, 0].long()]
        support, count = self.distribution.support, len(points)
        if not support.has_mass(points[:, 0]).all():
            return self.plain.density(points)
        before = points - 1 if support.discrete else points.nextafter(real(-math.inf))
        cdf = self.tail(torch.cat([before, points]), below=True)
        return cdf[count:] - cdf[:count]

    def _classes(self) -> Linearised:
        """Return the probabilities of unordered classes, which are scaled to sum to 1."""
        assert self.levels is not None
        count, observed = len(self.levels), self.donors.residuals.values

        def residuals(level: float, fitted: Tensor) -> Tensor:
            return (observed == level).to(fitted) - fitted

        points, value = real(np.arange(count))[:, None], QUANTITIES["density"].value
        found, unseen = self._shares(value, points, residuals), ~torch.isin(points[:, 0], observed)
        if unseen.any():  # whose residuals would give it an interval of no width
            either = Linearised.stacked([found, self.plain.density(points)])
            found = either[torch.arange(count) + count * unseen]
        return found / found.combined(real(np.ones((count, count))))

    # Quantiles.

    @cached_property
    def _cdf(self) -> Callable[[float], float]:
        """The corrected distribution function within the ``ends``, without its gradient."""

        @cache
        def cdf(y: float) -> float:
            fitted, predicted = (
                row_values(each, _SURVIVAL, real([[y]]))[0]
                for each in (self.donors.distribution, self.distribution)
            )
            baseline = self.donors.baseline(fitted[None], _SURVIVAL, real([[y]]), False)[0]
            residuals = self.donors.residuals.survival(y, baseline)
            weights = self._of_share(residuals, fitted, predicted).weights * self.donors.frequencies
            return 1 - float(predicted @ self.shares + weights @ residuals)

        return cdf

    def _at_latent(self, z: Tensor) -> float:
        link, (low, high), cdf = self.distribution.link, self.donors.ends, self._cdf
        if z.isnan():
            return math.nan
        goal = float(link.logcdf(z).exp()) * (1 - TOLERANCE)
        if goal <= cdf(low):
            return min(self._in_tail(z, low, max(cdf(low), 1e-300), True), low)
        if goal > cdf(high):
            return max(self._in_tail(z, high, 1 - cdf(high), False), high)
        values = self.donors.jumps

        def excess(place: float) -> float:
            return cdf(float(values[round(place)])) - goal

        # Secant steps come near the crossing in far fewer evaluations than a bisection would take.
        near = round(scipy.optimize.brentq(excess, 0, len(values) - 1, xtol=1))
        start, stop = max(near - 2, 0), min(near + 2, len(values) - 1)
        place = bisect_left(range(len(values)), 0.0, start + 1, stop, key=excess)
        before, found = float(values[place - 1]), float(values[place])
        support, last = self.distribution.support, math.nextafter(found, -math.inf)
        if support.discrete or support.steps or not cdf(before) < goal < cdf(last):
            return found
        return scipy.optimize.brentq(
            lambda y: cdf(y) - goal, before, last, xtol=(found - before) / 1e4
        )

    def _in_tail(self, z: Tensor, end: float, mass: float, below: bool) -> float:
        """Return the quantile in a tail of the model's shape that has this mass beyond ``end``."""
        link, side = self.distribution.link, "logcdf" if below else "logsf"
        modelled = getattr(self.distribution, side)(real([[end]]))[0].exp() @ self.shares
        share = (getattr(link, side)(z).exp() * modelled / mass).clamp(max=1)
        return float(self.plain.at_latents((link.ppf if below else link.isf)(share)))

    def quantiles(self, probabilities: Tensor, alpha: float) -> Average:
        """Return the quantiles. Those beside a twin differ from its own by their smoothed slope.

        A sample quantile moves in jumps. The mean of those in a window does not, and changes by the
        integral of the change in the survival function, over the window's probability.
        """
        if not isinstance(twin := self.twin, CorrectedMixture):
            return super().quantiles(probabilities, alpha)
        found, link, changes = twin.quantiles(probabilities, alpha), self.distribution.link, []
        for p in probabilities.tolist():
            # The width falls as the cube root of the rows in the tail, as Hall and Sheather's does.
            tail = min(p, 1 - p)
            half = tail * min(0.8, 1.5 / max(self.balance.size * tail, 1) ** (1 / 3))
            low, high = twin.at_latents(link.ppf(real([p - half, p + half]))).tolist()
            nodes = real(np.linspace(low, high, _WINDOW_NODES))[:, None]
            rule = real(np.convolve(np.diff(nodes[:, 0]), [0.5, 0.5]))[None]
            before = twin.tail(nodes, below=False)
            moved = (self.tail(nodes, below=False) - before).combined(rule)
            changes.append(moved / (before[:1] - before[-1:]))
        return replace(found, estimate=found.estimate + Linearised.stacked(changes))


@dataclass(frozen=True)
class _Parts:
    """The donors' residuals at each point, and the function that sums their fitted values."""

    residuals: Tensor
    gradients: Callable[[RowAverages], Linearised]
