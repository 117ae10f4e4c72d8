"""The likelihood of a transformation model, for exact, discrete, censored and truncated rows.

Its predictors are ``location`` (mu), ``scale`` (log sigma), the flow h at a row's ``first`` finite
bound and at its ``entry`` time, the flow's ``rise`` over an interval, and its ``slope`` at an exact
value. With z = (h - mu) / sigma at the first bound, a row contributes

    exact                log f(z) + log(slope / sigma)
    right-censored       log(1 - F(z))
    left-censored        log F(z)
    interval-censored    log(F(z + rise / sigma) - F(z))

minus log(1 - F(z at entry)) if it is left-truncated. A discrete value is an interval. The rise is a
predictor of its own because the second derivatives with respect to an interval's two ends grow as
the inverse square of its width, and would cancel in sums.

The derivatives are written by hand for speed, and tested against automatic differentiation.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import BASES, BaseDistribution
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, RowDerivatives

_ENDS = ("first", "entry")  # the predictors from which the location is subtracted
# The kinds of row: observed exactly, right-, left- or interval-censored, or with no finite bound.
EXACT, ABOVE, BELOW, BETWEEN, UNKNOWN = range(5)
# Over a shorter latent time at risk, a row's information is negligible and lost to rounding.
_SHORTEST_EXPOSURE = 1e-6


@dataclass(frozen=True)
class Bounds:
    """Each row's kind of censoring, and the finite values at which its likelihood needs the flow.

    ``points`` has the ``first`` finite bound and, if any row needs them, an interval's ``second``
    bound and the ``entry`` time. A row without one of these repeats its first bound there, so that
    the flow is never evaluated at infinity.
    """

    kind: Tensor
    truncated: Tensor
    points: Predictors

    @classmethod
    def of(cls, response: Response) -> "Bounds":
        lower, upper, entry = response.lower, response.upper, response.entry
        open_below, open_above = np.isinf(lower), np.isinf(upper)
        # The codes are summed, because assigning through an irregular mask is ten times as slow.
        opening = open_above + 2 * open_below.view(np.int8)
        between = (opening == 0) & (lower != upper)
        kind = BETWEEN * between.view(np.int8) + opening + (opening == 3)
        first = np.where(open_below, upper, lower) if open_below.any() else lower
        points = {"first": np.where(kind == UNKNOWN, 1.0, first) if UNKNOWN in kind else first}
        if between.any():
            points["second"] = np.where(between, upper, points["first"])
        truncated = np.zeros_like(open_below) if entry is None else np.isfinite(entry)
        if entry is not None and truncated.any():
            points["entry"] = np.where(truncated, entry, points["first"])
        tensors = {name: real(values) for name, values in points.items()}
        return cls(torch.from_numpy(kind), torch.from_numpy(truncated), tensors)

    def predictors(self, flow: Callable[[Tensor], Iterable[Tensor]]) -> Predictors:
        """Return the flow's predictors, given a function for its values and slopes at y.

        If the function gives those of the flow's basis instead, this returns design matrices.
        """
        found = Predictors()
        for name, y in self.points.items():
            found[name], slopes = flow(y)
            found.setdefault("slope", slopes)
        if "second" in found:
            found["rise"] = found.pop("second") - found["first"]
        return found


def _pick(values: Tensor, rows: Tensor) -> Tensor:
    return values if len(rows) == values.shape[-1] else values.index_select(-1, rows)


def _times(values: Tensor, factor: Tensor | float) -> Tensor:
    """Multiply by the factor, unless it is a plain number, which here is always 1."""
    return values * factor if isinstance(factor, Tensor) else values


def _total(values: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, values)


def _latent(eta: Predictors) -> tuple[Predictors, Tensor | float]:
    """Return the latent value z of each bound, and 1 / sigma."""
    precision = (-eta["scale"]).exp() if "scale" in eta else 1.0
    latent = {name: eta[name] - eta["location"] for name in _ENDS if name in eta}
    latent |= {"rise": eta["rise"]} if "rise" in eta else {}
    return {name: _times(values, precision) for name, values in latent.items()}, precision


def _density_over(base: BaseDistribution, z: Tensor, log_mass: Tensor) -> tuple[Tensor, Tensor]:
    """Return the density at z and its derivative, each divided by exp(``log_mass``)."""
    ratio = (base.logpdf(z) - log_mass).exp()
    slope_ratio = ratio * base.score(z)
    return ratio, slope_ratio if ratio.all() else torch.where(ratio == 0, ratio, slope_ratio)


def _by_interval(
    base: BaseDistribution, z: Tensor, rise: Tensor, log_mass: Tensor
) -> tuple[Predictors, Pairs]:
    """Return the gradient and the negative Hessian of an interval's log probability."""
    (at_start, before), (at_end, after) = (
        _density_over(base, end, log_mass) for end in (z, z + rise)
    )
    slope = at_end - at_start
    curvature = slope * slope - (after - before)
    if (narrow := base.is_narrow(z, rise)) is not None:
        middle = (z + rise / 2).where(narrow, 0.0)
        slope = base.score(middle).where(narrow, slope)
        curvature = curvature.where(~narrow, -base.curvature(middle))
    return {"first": slope, "rise": at_end}, {
        ("first", "first"): curvature,
        ("first", "rise"): at_end * slope - after,
        ("rise", "rise"): at_end * at_end - after,
    }


def _information_at_risk(
    base: BaseDistribution, eta: Predictors, z: Predictors, precision: Tensor | float, event: Tensor
) -> Pairs:
    """Return a positive semidefinite information for left-truncated rows.

    Their Hessian need not be definite. A row's Fisher information is the integral of g g' over its
    cumulative hazard H, where g is the gradient of the log hazard. With m the gradient of log H,
    this is the expectation of what is returned:

        H m m' + event (g - m) (g - m)'.
    """
    ends = z["first"], z["entry"]
    logs = [base.logsf(end) for end in ends]
    at_end, at_start = ((base.logpdf(end) - log).exp() for end, log in zip(ends, logs, strict=True))
    exposed = (ends[0] - ends[1] > _SHORTEST_EXPOSURE) & (logs[1] - logs[0] > 1e-100)
    exposure = (logs[1] - logs[0]).where(exposed, 1.0)

    def by_predictor(first: Tensor, entry: Tensor) -> Predictors:
        """Return the gradient by each predictor, given that by the two latent values."""
        return {
            "location": -precision * (first + entry),
            "scale": -first * ends[0] - entry * ends[1],
            "first": precision * first,
            "entry": precision * entry,
            "slope": torch.zeros_like(first),
        }

    mean = by_predictor(at_end / exposure, -at_start / exposure)
    gap = by_predictor(base.score(ends[0]) + at_end - at_end / exposure, at_start / exposure)
    gap["scale"] = gap["scale"] - 1
    if "slope" in eta:
        gap["slope"] = 1 / eta["slope"].where(event, 1.0)
    return {
        (a, b): (exposure * mean[a] * mean[b] + event * gap[a] * gap[b]).where(exposed, 0.0)
        for a, b in combinations_with_replacement([name for name in mean if name in eta], 2)
    }


@dataclass(frozen=True)
class Censored(Likelihood):
    """The log-likelihood of each row under a transformation model.

    Attributes
    ----------
    base : BaseDistribution
    kind, truncated : Tensor
        Each row's kind of censoring, and whether it is left-truncated.
    rounding : Tensor, optional
        The variance of the rounding error of each tied value. Such a row is penalised by
        rounding * (slope / sigma)^2 / 2, so that sigma cannot collapse on it.
    share : float
        The weight of log(slope): a degrees-of-freedom correction like that of REML.
    definite : bool
        Whether left-truncated rows get a positive semidefinite information. If not, they keep
        the Gauss-Newton form, which can be negative for them.
    """

    in_sigmas: ClassVar[bool] = True
    base: BaseDistribution
    kind: Tensor
    truncated: Tensor
    rounding: Tensor | None = None
    share: float = 1.0
    definite: bool = True

    @cached_property
    def _rows(self) -> list[Tensor]:
        """The positions of the rows of each kind."""
        return [(self.kind == code).nonzero()[:, 0] for code in (EXACT, ABOVE, BELOW, BETWEEN)]

    @cached_property
    def _entered(self) -> Tensor:
        return self.truncated.nonzero()[:, 0]

    def is_normal(self) -> bool:
        plain = self.base is BASES["normal"] and self.rounding is None
        return plain and not ((self.kind != EXACT).any() or self.truncated.any())

    def _log_mass(self, z: Predictors) -> Tensor:
        """Return the log density or probability of each row's latent value or interval."""
        base, mass, (*others, between) = self.base, torch.zeros_like(z["first"]), self._rows
        for rows, term in zip(others, (base.logpdf, base.logsf, base.logcdf), strict=True):
            if len(rows):
                mass.index_copy_(-1, rows, term(_pick(z["first"], rows)))
        if len(between):
            interval = (_pick(z[name], between) for name in ("first", "rise"))
            mass.index_copy_(-1, between, base.log_prob_of_width(*interval))
        return mass

    def _log_likelihood(self, eta: Predictors, z: Predictors, mass: Tensor) -> Tensor:
        """Add the Jacobian of exact rows and the truncation term to their `_log_mass`."""
        if len(exact := self._rows[EXACT]):
            log_slope, log_scale = eta["slope"].log(), eta.get("scale", 0.0)
            term = self.share * log_slope
            term = term - log_scale if "scale" in eta else term
            if self.rounding is not None:
                term = term - self.rounding * (2 * (log_slope - log_scale)).exp() / 2
            mass = mass.index_add(-1, exact, _pick(term, exact))
        if len(entered := self._entered):
            mass = mass.index_add(-1, entered, -self.base.logsf(_pick(z["entry"], entered)))
        return mass

    def log(self, eta: Predictors) -> Tensor:
        z, _ = _latent(eta)
        return self._log_likelihood(eta, z, self._log_mass(z))

    def _by_latent(self, z: Predictors, mass: Tensor) -> tuple[Predictors, Pairs]:
        """Return each row's gradient and negative Hessian with respect to its latent bounds."""
        base, (exact, above, below, between) = self.base, self._rows
        gradient = {name: torch.zeros_like(mass) for name in z}
        information = {(name, name): torch.zeros_like(mass) for name in z}

        def bound(name: str, rows: Tensor, log_mass: Tensor, side: int, sign: int = 1) -> None:
            ratio, slope_ratio = _density_over(base, _pick(z[name], rows), log_mass)
            gradient[name].index_copy_(0, rows, sign * side * ratio)
            information[name, name].index_copy_(
                0, rows, sign * (ratio * ratio - side * slope_ratio)
            )

        if len(exact):
            at = _pick(z["first"], exact)
            gradient["first"].index_copy_(0, exact, base.score(at))
            information["first", "first"].index_copy_(0, exact, -base.curvature(at))
        for rows, side in (above, -1), (below, 1):
            if len(rows):
                bound("first", rows, _pick(mass, rows), side)
        if "rise" in z:  # which other rows than these may need
            information["first", "rise"] = torch.zeros_like(mass)
        if len(between):
            interval = (_pick(values, between) for values in (z["first"], z["rise"], mass))
            slopes, curvatures = _by_interval(base, *interval)
            for name, values in slopes.items():
                gradient[name].index_copy_(0, between, values)
            for pair, values in curvatures.items():
                information[pair].index_copy_(0, between, values)
        if len(entered := self._entered):
            bound("entry", entered, base.logsf(_pick(z["entry"], entered)), -1, sign=-1)
        return gradient, information

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        z, precision = _latent(eta)
        mass = self._log_mass(z)
        return RowDerivatives(
            self._log_likelihood(eta, z, mass), *self._by_predictor(eta, z, precision, mass)
        )

    def information(self, eta: Predictors) -> Pairs:
        z, precision = _latent(eta)
        return self._by_predictor(eta, z, precision, self._log_mass(z))[1]

    def _by_predictor(
        self, eta: Predictors, z: Predictors, precision: Tensor | float, mass: Tensor
    ) -> tuple[Predictors, Pairs, Pairs]:
        """Return the gradient, the information and the rest of the negative Hessian.

        The information is the Gauss-Newton form. It stays positive when sigma is modelled, and has
        the same expectation as the observed information.
        """
        dz, dzz = self._by_latent(z, mass)
        zero, squared = mass.new_zeros(()), precision * precision

        ends = {name: 1.0 for name in _ENDS if name in z}

        def across(name: str, values: Mapping[str, Tensor | float]) -> Tensor:
            pairs = [(b if a == name else a, v) for (a, b), v in dzz.items() if name in (a, b)]
            return _total(_times(v, values[other]) for other, v in pairs if other in values)

        gradient = {name: _times(value, precision) for name, value in dz.items()}
        gradient["location"] = -_total([gradient[name] for name in ends])
        information = {pair: _times(value, squared) for pair, value in dzz.items()}
        sums = {name: _times(across(name, ends), squared) for name in z}
        information |= {("location", name): -values for name, values in sums.items()}
        information["location", "location"] = _total(sums[name] for name in ends)

        exact, correction = (self.kind == EXACT).double(), Pairs()
        if "slope" in eta:
            gradient["slope"] = exact * self.share / eta["slope"]
            information["slope", "slope"] = gradient["slope"] / eta["slope"]
        if "scale" in eta:
            cross_terms = {name: across(name, z) for name in z}
            gradient["scale"] = -sum((dz[name] * z[name] for name in z), exact)
            for name in z:
                information["scale", name] = -precision * cross_terms[name]
                correction["scale", name] = gradient[name]
            information["location", "scale"] = precision * _total(
                cross_terms[name] for name in ends
            )
            information["scale", "scale"] = sum((cross_terms[name] * z[name] for name in z), exact)
            correction["location", "scale"] = gradient["location"]
            correction["scale", "scale"] = gradient["scale"]
        if "scale" in eta and "slope" in eta:
            information["scale", "slope"] = -gradient["slope"]
            correction["scale", "slope"] = gradient["slope"]
        if self.definite and len(self._entered):
            rows = self.truncated & (self.kind <= ABOVE)
            positive = _information_at_risk(self.base, eta, z, precision, self.kind == EXACT)
            for pair, values in positive.items():
                pair = pair[::-1] if pair[::-1] in information else pair
                before = information.get(pair, zero)
                information[pair] = values.where(rows, before)
                correction[pair] = correction.get(pair, zero) + before - information[pair]
        if "scale" in eta and "slope" in eta and self.rounding is not None:
            tied = self.rounding * squared * eta["slope"]
            gradient["slope"] = gradient["slope"] - tied
            gradient["scale"] = gradient["scale"] + tied * eta["slope"]
            for pair, added in (
                (("slope", "slope"), tied / eta["slope"]),
                (("scale", "scale"), tied * eta["slope"]),
                (("scale", "slope"), -tied),
            ):
                information[pair] = information[pair] + added
                if pair[0] == "scale":
                    correction[pair] = correction[pair] + added
        return gradient, information, correction
