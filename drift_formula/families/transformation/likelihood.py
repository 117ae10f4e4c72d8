"""The likelihood of a transformation model, for exact, discrete, censored and truncated rows.

Its predictors are ``location`` (mu), ``scale`` (log sigma), the flow h at a row's bounds ``first``
and ``entry``, its ``rise`` over an interval, and its ``slope`` at an exact value. With
z = (h - mu) / sigma at each bound, a row contributes

    exact      log f(z1) + log(slope / sigma)
    above      log(1 - F(z1))
    below      log F(z1)
    between    log(F(z1 + rise / sigma) - F(z1))

less log(1 - F(z at entry)) if it is left-truncated. The rise is a predictor of its own because the
curvatures by an interval's two ends grow as the inverse square of its width, and cancel in sums.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import combinations_with_replacement
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Response
from drift_formula.distributions.standard import Base
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, RowDerivatives

_ENDS = ("first", "entry")  # the predictors from which the location is taken
EXACT, ABOVE, BELOW, BETWEEN, UNKNOWN = range(5)
_SHORTEST = 1e-6  # latent time at risk: below it rounding swamps m, and both terms vanish anyway


@dataclass(frozen=True)
class Bounds:
    """Each row's kind, and the finite points at which it needs the flow.

    A row that does not use a bound repeats its first there, so that no infinity is evaluated.
    """

    kind: Tensor
    truncated: Tensor
    points: Predictors

    @classmethod
    def of(cls, response: Response) -> "Bounds":
        lower, upper = real(response.lower), real(response.upper)
        entry = None if response.entry is None else real(response.entry)
        open_below, open_above = lower.isinf(), upper.isinf()
        # Sums, since assignment through a mask that follows no pattern is ten times as slow.
        closed, opening = ~(open_below | open_above), open_above + 2 * open_below.to(torch.int8)
        kind = BETWEEN * (closed & (lower != upper)).to(torch.int8) + opening + (opening == 3)
        first = torch.where(open_below, upper, lower) if open_below.any() else lower
        first = first.masked_fill(kind == UNKNOWN, 1.0)
        points = {"first": first}
        if (kind == BETWEEN).any():
            points["second"] = torch.where(kind == BETWEEN, upper, first)
        truncated = torch.zeros_like(open_below) if entry is None else entry.isfinite()
        if entry is not None and truncated.any():
            points["entry"] = torch.where(truncated, entry, first)
        return cls(kind, truncated, points)

    def predictors(self, flow: Callable[[Tensor], Iterable[Tensor]]) -> Predictors:
        """From a function of the response that gives a flow's values and slopes, or its basis'."""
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
    """The only plain number among factors is the precision of a model without a scale: 1."""
    return values * factor if isinstance(factor, Tensor) else values


def _total(values: Iterable[Tensor]) -> Tensor:
    return reduce(torch.add, values)


def _latent(eta: Predictors) -> tuple[Predictors, Tensor | float]:
    precision = (-eta["scale"]).exp() if "scale" in eta else 1.0
    latent = {name: eta[name] - eta["location"] for name in _ENDS if name in eta}
    latent |= {"rise": eta["rise"]} if "rise" in eta else {}
    return {name: _times(values, precision) for name, values in latent.items()}, precision


def _density_over(base: Base, z: Tensor, log_mass: Tensor) -> tuple[Tensor, Tensor]:
    """The density and its derivative, each divided by the mass."""
    ratio = (base.logpdf(z) - log_mass).exp()
    turn = ratio * base.score(z)
    return ratio, turn if ratio.all() else torch.where(ratio == 0, ratio, turn)


def _by_interval(base: Base, z: Tensor, rise: Tensor, log_mass: Tensor) -> tuple[Predictors, Pairs]:
    """The gradient and the negative Hessian of an interval's log mass."""
    (early, before), (late, after) = (_density_over(base, end, log_mass) for end in (z, z + rise))
    slope = late - early
    bend = slope * slope - (after - before)
    if (narrow := base.is_narrow(z, rise)) is not None:
        middle = (z + rise / 2).where(narrow, 0.0)
        slope, bend = (
            base.score(middle).where(narrow, slope),
            bend.where(~narrow, -base.curvature(middle)),
        )
    return {"first": slope, "rise": late}, {
        ("first", "first"): bend,
        ("first", "rise"): late * slope - after,
        ("rise", "rise"): late * late - after,
    }


def information_at_risk(
    base: Base, eta: Predictors, z: Predictors, precision: Tensor | float, event: Tensor
) -> Pairs:
    """For rows at risk from the latent ``entry`` to ``first``, by every pair of predictors."""
    ends = z["first"], z["entry"]
    logs = [base.logsf(end) for end in ends]
    late, early = ((base.logpdf(end) - log).exp() for end, log in zip(ends, logs, strict=True))
    exposed = (ends[0] - ends[1] > _SHORTEST) & (logs[1] - logs[0] > 1e-100)
    exposure = (logs[1] - logs[0]).where(exposed, 1.0)

    def by_predictor(first: Tensor, entry: Tensor) -> Predictors:
        """A gradient, given that by the two latent values."""
        return {
            "location": -precision * (first + entry),
            "scale": -first * ends[0] - entry * ends[1],
            "first": precision * first,
            "entry": precision * entry,
            "slope": torch.zeros_like(first),
        }

    mean = by_predictor(late / exposure, -early / exposure)
    gap = by_predictor(base.score(ends[0]) + late - late / exposure, early / exposure)
    gap["scale"] = gap["scale"] - 1
    if "slope" in eta:
        gap["slope"] = 1 / eta["slope"].where(event, 1.0)
    return {
        (a, b): (exposure * mean[a] * mean[b] + event * gap[a] * gap[b]).where(exposed, 0.0)
        for a, b in combinations_with_replacement([name for name in mean if name in eta], 2)
    }


@dataclass(frozen=True)
class Censored(Likelihood):
    """``share`` weights log(slope). ``rounding`` is the variance of a tied value's rounding: such
    a row loses rounding * (slope / sigma)^2 / 2, so that sigma cannot collapse on it. Without
    ``definite``, a row that enters late has its own Gauss-Newton form, which can be negative."""

    in_sigmas: ClassVar[bool] = True
    base: Base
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
    def _exact(self) -> Tensor:
        return (self.kind == EXACT).double()

    @cached_property
    def _entered(self) -> Tensor:
        return self.truncated.nonzero()[:, 0]

    def _log_mass(self, z: Predictors) -> Tensor:
        """The part of the log-likelihood that the row's own bounds give."""
        base, mass, (*others, between) = self.base, torch.zeros_like(z["first"]), self._rows
        for rows, term in zip(others, (base.logpdf, base.logsf, base.logcdf), strict=True):
            if len(rows):
                mass.index_copy_(-1, rows, term(_pick(z["first"], rows)))
        if len(between):
            interval = (_pick(z[name], between) for name in ("first", "rise"))
            mass.index_copy_(-1, between, base.log_over(*interval))
        return mass

    def _complete(self, eta: Predictors, z: Predictors, mass: Tensor) -> Tensor:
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
        return self._complete(eta, z, self._log_mass(z))

    def _by_latent(self, z: Predictors, mass: Tensor) -> tuple[Predictors, Pairs]:
        """Gradient and negative Hessian of each row with respect to its latent bounds."""
        base, (exact, above, below, between) = self.base, self._rows
        gradient = {name: torch.zeros_like(mass) for name in z}
        information = {(name, name): torch.zeros_like(mass) for name in z}

        def bound(name: str, rows: Tensor, log_mass: Tensor, side: int, sign: int = 1) -> None:
            ratio, turn = _density_over(base, _pick(z[name], rows), log_mass)
            gradient[name].index_copy_(0, rows, sign * side * ratio)
            information[name, name].index_copy_(0, rows, sign * (ratio * ratio - side * turn))

        if len(exact):
            at = _pick(z["first"], exact)
            gradient["first"].index_copy_(0, exact, base.score(at))
            information["first", "first"].index_copy_(0, exact, -base.curvature(at))
        for rows, side in (above, -1), (below, 1):
            if len(rows):
                bound("first", rows, _pick(mass, rows), side)
        if len(between):
            information["first", "rise"] = torch.zeros_like(mass)
            interval = (_pick(values, between) for values in (z["first"], z["rise"], mass))
            slopes, bends = _by_interval(base, *interval)
            for name, values in slopes.items():
                gradient[name].index_copy_(0, between, values)
            for pair, values in bends.items():
                information[pair].index_copy_(0, between, values)
        if len(entered := self._entered):
            bound("entry", entered, base.logsf(_pick(z["entry"], entered)), -1, sign=-1)
        return gradient, information

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        z, precision = _latent(eta)
        mass = self._log_mass(z)
        return RowDerivatives(self._complete(eta, z, mass), *self._slopes(eta, z, precision, mass))

    def information(self, eta: Predictors) -> Pairs:
        z, precision = _latent(eta)
        return self._slopes(eta, z, precision, self._log_mass(z))[1]

    def _slopes(
        self, eta: Predictors, z: Predictors, precision: Tensor | float, mass: Tensor
    ) -> tuple[Predictors, Pairs, Pairs]:
        """The information is the Gauss-Newton form, which stays positive where sigma is modelled
        and has the expectation of the observed one."""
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

        exact, excess = self._exact, Pairs()
        if "slope" in eta:
            gradient["slope"] = exact * self.share / eta["slope"]
            information["slope", "slope"] = gradient["slope"] / eta["slope"]
        if "scale" in eta:
            pull = {name: across(name, z) for name in z}
            gradient["scale"] = -sum((dz[name] * z[name] for name in z), exact)
            for name in z:
                information["scale", name] = -precision * pull[name]
                excess["scale", name] = gradient[name]
            information["location", "scale"] = precision * _total(pull[name] for name in ends)
            information["scale", "scale"] = sum((pull[name] * z[name] for name in z), exact)
            excess["location", "scale"] = gradient["location"]
            excess["scale", "scale"] = gradient["scale"]
        if "scale" in eta and "slope" in eta:
            information["scale", "slope"] = -gradient["slope"]
            excess["scale", "slope"] = gradient["slope"]
        if self.definite and len(self._entered):
            rows = self.truncated & (self.kind <= ABOVE)
            positive = information_at_risk(self.base, eta, z, precision, self.kind == EXACT)
            for pair, values in positive.items():
                pair = pair[::-1] if pair[::-1] in information else pair
                before = information.get(pair, zero)
                information[pair] = values.where(rows, before)
                excess[pair] = excess.get(pair, zero) + before - information[pair]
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
                    excess[pair] = excess[pair] + added
        return gradient, information, excess
