"""The one likelihood, for exact, discrete, censored and truncated responses.

A row's log-likelihood depends on a few scalars, its *channels*: ``location`` (mu), ``scale``
(log sigma), the flow h at its bounds ``first``, ``second`` and ``entry``, and the flow's ``slope``
at an exact value. With z = (h - mu) / sigma at each bound, a row contributes

    exact      log f(z1) + log(slope / sigma)
    above      log(1 - F(z1))
    below      log F(z1)
    between    log(F(z2) - F(z1))

less log(1 - F(z at entry)) if it is left-truncated. Rows run along the last axis.

Three optional channels adjust it during a fit with penalised terms. ``share`` weights log(slope),
and ``leverage`` adds itself times log sigma: see `Problem.restriction`. ``blur`` is the variance of
a tied value's rounding. Such a row loses blur * (slope / sigma)^2 / 2, so sigma cannot collapse.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.flows.bases import Base

Predictors = dict[str, Tensor]
Pairs = dict[tuple[str, str], Tensor]

BOUNDS = ("first", "second", "entry")
EXACT, ABOVE, BELOW, BETWEEN, UNKNOWN = range(5)


@dataclass(frozen=True)
class Censoring:
    """The positions of the rows of each kind."""

    exact: Tensor
    above: Tensor
    below: Tensor
    between: Tensor
    entered: Tensor

    @classmethod
    def of(cls, kind: Tensor, truncated: Tensor) -> "Censoring":
        masks = [kind == code for code in (EXACT, ABOVE, BELOW, BETWEEN)]
        return cls(*(mask.nonzero()[:, 0] for mask in (*masks, truncated)))


@dataclass(frozen=True)
class Bounds:
    """Each row's kind, and the finite points at which it needs the flow.

    A row that does not use a bound repeats its first there, so that no infinity is evaluated.
    """

    kind: Tensor
    truncated: Tensor
    points: Predictors

    @classmethod
    def of(cls, lower: Tensor, upper: Tensor, entry: Tensor | None) -> "Bounds":
        open_below, open_above = lower.isinf(), upper.isinf()
        kind = torch.full(lower.shape, BETWEEN, dtype=torch.int8)
        kind[lower == upper] = EXACT
        kind[open_above] = ABOVE
        kind[open_below] = BELOW
        kind[open_below & open_above] = UNKNOWN
        first = torch.where(open_below, upper, lower).masked_fill(kind == UNKNOWN, 1.0)
        points = {"first": first}
        if (kind == BETWEEN).any():
            points["second"] = torch.where(kind == BETWEEN, upper, first)
        truncated = torch.zeros_like(open_below) if entry is None else entry.isfinite()
        if entry is not None and truncated.any():
            points["entry"] = torch.where(truncated, entry, first)
        return cls(kind, truncated, points)

    def take(self, rows: slice) -> "Bounds":
        points = {name: values[rows] for name, values in self.points.items()}
        return Bounds(self.kind[rows], self.truncated[rows], points)

    def censoring(self) -> Censoring:
        return Censoring.of(self.kind, self.truncated)


def _latent(eta: Predictors) -> tuple[Predictors, Tensor | float]:
    precision = (-eta["scale"]).exp() if "scale" in eta else 1.0
    present = [name for name in BOUNDS if name in eta]
    return {name: (eta[name] - eta["location"]) * precision for name in present}, precision


def _pick(values: Tensor, rows: Tensor) -> Tensor:
    return values if len(rows) == values.shape[-1] else values.index_select(-1, rows)


def _log_mass(base: Base, rows: Censoring, z: Predictors) -> Tensor:
    """The part of the log-likelihood that the row's own bounds give."""
    mass = torch.zeros_like(z["first"])
    for kind, term in (
        (rows.exact, base.logpdf),
        (rows.above, base.logsf),
        (rows.below, base.logcdf),
    ):
        if len(kind):
            mass.index_copy_(-1, kind, term(_pick(z["first"], kind)))
    if len(rows.between):
        ends = (_pick(z[name], rows.between) for name in ("first", "second"))
        mass.index_copy_(-1, rows.between, base.log_between(*ends))
    return mass


def _complete(base: Base, rows: Censoring, eta: Predictors, z: Predictors, mass: Tensor) -> Tensor:
    if len(rows.exact):
        log_slope, log_scale = eta["slope"].log(), eta.get("scale", 0.0)
        term = eta.get("share", 1.0) * log_slope - log_scale
        if "rounding" in eta:
            term = term - eta["rounding"] * (2 * (log_slope - log_scale)).exp() / 2
        mass = mass.index_add(-1, rows.exact, _pick(term, rows.exact))
    if len(rows.entered):
        mass = mass.index_add(-1, rows.entered, -base.logsf(_pick(z["entry"], rows.entered)))
    return mass + eta["leverage"] * eta["scale"] if "leverage" in eta else mass


def log_likelihood(base: Base, rows: Censoring, eta: Predictors) -> Tensor:
    """The log-likelihood of each row."""
    z, _ = _latent(eta)
    return _complete(base, rows, eta, z, _log_mass(base, rows, z))


def _latent_derivatives(
    base: Base, rows: Censoring, z: Predictors, mass: Tensor
) -> tuple[Predictors, Pairs]:
    """Gradient and negative Hessian of each row with respect to its latent bounds."""
    gradient = {name: torch.zeros_like(mass) for name in z}
    information = {(name, name): torch.zeros_like(mass) for name in z}

    def bound(name: str, kind: Tensor, log_mass: Tensor, side: int, sign: int = 1) -> None:
        at = _pick(z[name], kind)
        ratio = side * (base.logpdf(at) - log_mass).exp()
        bend = torch.where(ratio == 0, ratio, ratio * (ratio - base.score(at)))
        gradient[name].index_copy_(0, kind, sign * ratio)
        information[name, name].index_copy_(0, kind, sign * bend)

    if len(rows.exact):
        at = _pick(z["first"], rows.exact)
        gradient["first"].index_copy_(0, rows.exact, base.score(at))
        information["first", "first"].index_copy_(0, rows.exact, -base.curvature(at))
    for name, kind, side in (
        ("first", rows.above, -1),
        ("first", rows.below, 1),
        ("first", rows.between, -1),
        ("second", rows.between, 1),
    ):
        if len(kind):
            bound(name, kind, _pick(mass, kind), side)
    if "second" in z:
        information["first", "second"] = gradient["first"] * gradient["second"]
    if len(rows.entered):
        bound("entry", rows.entered, base.logsf(_pick(z["entry"], rows.entered)), -1, sign=-1)
    return gradient, information


def derivatives(
    base: Base,
    rows: Censoring,
    eta: Predictors,
    observed: bool = True,
) -> tuple[Tensor, Predictors, Pairs]:
    """Each row's log-likelihood, gradient and information (negative Hessian) in its channels.

    The information holds each unordered pair of channels once. Unless ``observed``, it is the
    Gauss-Newton form, which has the same expectation and stays positive where sigma is modelled.
    """
    z, precision = _latent(eta)
    mass = _log_mass(base, rows, z)
    dz, dzz = _latent_derivatives(base, rows, z, mass)
    zero = torch.zeros_like(mass)

    def across(name: str, values: dict[str, Tensor | float]) -> Tensor:
        pairs = [(b if a == name else a, v) for (a, b), v in dzz.items() if name in (a, b)]
        return sum((v * values[other] for other, v in pairs), zero)

    squared = precision * precision
    gradient = {name: precision * value for name, value in dz.items()}
    gradient["location"] = -sum(gradient.values(), zero)
    information = {pair: squared * value for pair, value in dzz.items()}
    for name in z:
        information["location", name] = -squared * across(name, dict.fromkeys(z, 1.0))
    information["location", "location"] = -sum((information["location", b] for b in z), zero)

    jacobian = zero.index_fill(0, rows.exact, 1.0)
    if "slope" in eta:
        gradient["slope"] = jacobian * eta.get("share", 1.0) / eta["slope"]
        information["slope", "slope"] = gradient["slope"] / eta["slope"]
    if "scale" in eta:
        pull = {name: across(name, dict(z)) - (dz[name] if observed else 0) for name in z}
        gradient["scale"] = eta.get("leverage", 0.0) - sum(
            (dz[name] * z[name] for name in z), jacobian
        )
        for name in z:
            information["scale", name] = -precision * pull[name]
        information["location", "scale"] = precision * sum(pull.values(), zero)
        information["scale", "scale"] = sum((pull[name] * z[name] for name in z), zero)
        if not observed and "slope" in eta:
            information["scale", "scale"] += jacobian
            information["scale", "slope"] = -gradient["slope"]
    if "rounding" in eta and "slope" in eta:
        by_slope = eta["rounding"] * squared * eta["slope"]
        gradient["slope"] = gradient["slope"] - by_slope
        gradient["scale"] += by_slope * eta["slope"]
        information["slope", "slope"] += eta["rounding"] * squared
        information["scale", "scale"] += 2 * by_slope * eta["slope"]
        information["scale", "slope"] = information.get(("scale", "slope"), 0) - 2 * by_slope
    return _complete(base, rows, eta, z, mass), gradient, information
