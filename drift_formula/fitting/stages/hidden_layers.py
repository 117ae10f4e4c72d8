"""Learning a neural term's hidden layer, and keeping it only where the evidence improves.

With the rest of the model held at its fit, a term faces weighted least squares on a few hundred
bins. That objective is small enough to search, and to judge by its exact marginal likelihood.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import Bins
from drift_formula.engine.optimise.adam import minimise
from drift_formula.engine.optimise.linear_algebra import solve
from drift_formula.engine.optimise.penalty import STIFFEST, Penalties
from drift_formula.engine.optimise.working_model import WorkingModel
from drift_formula.terms.basis import HiddenLayer, NetworkFeatures
from drift_formula.terms.learnt_units import Surface, Units, candidates
from drift_formula.terms.radial import Radial
from drift_formula.terms.smooth import Learnt, ScaledBins, Smooth
from drift_formula.terms.term import Block

MOST_UNITS = 6
# By the number of variables: bins along each axis, and the log evidence that a unit must bring.
# The price covers the search, so that pure noise buys a unit in under 1% of fits.
BINS = {1: 1024, 2: 32}
PRICE = {1: 11.0, 2: 12.5}
# What the tensor product must bring to join radial units, with no search: a Bayes factor of 20.
AXES_PRICE = 3.0


@dataclass(frozen=True)
class Working:
    """The log-likelihood of an effect f, by bin: ``pull @ f - information @ f^2 / 2``.

    ``moments`` holds the sums of g^2, g w and w^2 over rows, for the rows' gradient g and
    information w at the current ``effect``. ``basis`` has the term's fixed columns and a constant.
    """

    points: Tensor
    information: Tensor
    pull: Tensor
    effect: Tensor
    moments: Tensor
    basis: Tensor
    penalties: Penalties

    @cached_property
    def _gram(self) -> Tensor:
        return self.basis.T @ (self.basis * self.information[:, None])

    def solve(self, extra: Tensor, smoothing: Tensor, rounds: int = 0) -> "Solution":
        """The best fit with ``extra`` columns of unit prior variance."""
        table = torch.cat([self.basis, extra], 1)
        shapes = torch.nn.functional.pad(self.penalties.shapes, (0, extra.shape[1]))
        ridge = torch.cat([torch.full_like(self.basis[0], 1e-8), torch.ones_like(extra[0])])
        added = table.T @ (extra * self.information[:, None])
        gram = torch.cat([torch.cat([self._gram, added[: len(self._gram)].T]), added], 1)
        gram.diagonal().add_(ridge)
        pull = self.pull @ table
        penalties = replace(self.penalties, shapes=shapes)
        model = WorkingModel(0 * pull, pull, gram, penalties, smoothing)
        spread, coefficients, evidence = model.climb(model.solve(smoothing), rounds)
        fit = float(pull @ coefficients) / 2
        return Solution(table, coefficients, spread.factor, spread.smoothing, fit, evidence)

    def dispersion(self, direction: Tensor, fitted: Tensor) -> float:
        """How much noisier the rows along a direction are than the model says, and at least 1.

        It is taken halfway to the model's own, since the residuals hold any signal too. Dividing
        evidence by it keeps a few surprising rows from earning a unit of their own.
        """
        change = fitted - self.effect
        squares = self.moments[0] - 2 * change * self.moments[1] + change**2 * self.moments[2]
        return max(1.0, (1 + float(squares @ direction**2 / (self.information @ direction**2))) / 2)


@dataclass(frozen=True)
class Solution:
    table: Tensor
    coefficients: Tensor
    factor: Tensor
    smoothing: Tensor
    fit: float
    evidence: float

    @property
    def fitted(self) -> Tensor:
        return self.table @ self.coefficients


def learn_hidden_layer(
    block: Block,
    coefficients: Tensor,
    smoothing: Tensor,
    rate: float,
    rows: tuple[Tensor, ...],
    generator: torch.Generator,
) -> Block | None:
    """The block with a learnt hidden layer, or None if its present one serves as well.

    ``rows`` has each row's weight, and its gradient and information in the term's part.
    """
    term, bins = block.term, block.bins
    if not isinstance(term, Smooth) or bins is None or not term.width:
        return None
    features = term.margins[0].features
    if not isinstance(features, HiddenLayer | NetworkFeatures) or not term.continuous:
        return None
    work = working_of(term, block, coefficients, rate, rows)
    smoothing = smoothing[: len(work.penalties)]
    if isinstance(term, Radial) and not term.aligned and not term.learnt:
        richer = replace(term, aligned=True)
        wider = working_of(richer, block, coefficients, rate, rows)
        start = torch.cat([smoothing, smoothing[-1].repeat(len(wider.penalties) - len(smoothing))])
        plain = work.solve(work.basis[:, :0], smoothing, rounds=20)
        trial = wider.solve(work.basis[:, :0], start, rounds=20)
        if trial.evidence - plain.evidence > AXES_PRICE:
            term, work, smoothing = richer, wider, trial.smoothing
    learnt: Learnt | None
    if isinstance(features, HiddenLayer):
        learnt = _grow_units(term, work, smoothing)
    else:
        learnt = None if term.learnt else _train_surface(term, work, smoothing, generator)
    term = replace(term, learnt=learnt) if learnt else term
    return None if term is block.term else term.on_bins(bins)


def working_of(
    term: Smooth,
    block: Block,
    coefficients: Tensor,
    rate: float,
    rows: tuple[Tensor, ...],
    count: int = 0,
) -> Working:
    """What the term would face in this fitted block's place, on ``count`` bins along each axis."""
    (weights, gradient, information), bins, columns = rows, block.bins, block.columns
    assert bins is not None and isinstance(block.term, Smooth)
    if isinstance(bins, ScaledBins):  # the curve is a coefficient, which a row tells of by its size
        factors = torch.nn.functional.pad(bins.factors, (0, 1))  # for the rows that lack a value
        sizes = bins.factors if bins.index is None else factors[bins.index]
        gradient, information = gradient * sizes, information * sizes**2
        columns = block.term.on_bins(Bins(bins.points, bins.weights)).columns
    effect = columns.table @ coefficients  # type: ignore[operator]
    information = information.clamp(min=1e-12)
    coarse = bins.coarser([m.spacing for m in term.margins], count or BINS[len(term.margins)])

    def total(values: Tensor) -> Tensor:
        return coarse.total(bins.total(weights * values))

    fine = bins.total(weights * information)
    summed = coarse.total(fine)
    effect = coarse.total(fine * effect[: len(fine)]) / summed
    moments = torch.stack(
        [total(gradient**2), total(gradient * information), total(information**2)]
    )
    fixed = replace(term, learnt=None)
    own, lower = fixed.raw(coarse.points)
    shapes = torch.nn.functional.pad(fixed.penalties, (0, lower.shape[1]))
    rates, ceilings = (torch.full_like(shapes[:, 0], value) for value in (rate, STIFFEST))
    penalties = Penalties(shapes, rates, ceilings, shapes.sum(0) < 0, shapes[:0, :0])
    pull = total(gradient) + summed * effect
    return Working(
        coarse.points, summed, pull, effect, moments, torch.cat([own, lower], 1), penalties
    )


def _grow_units(term: Smooth, work: Working, smoothing: Tensor) -> Units | None:
    """Add the most promising unit, train all the added ones, and repeat while that pays."""
    spacings, u = [margin.spacing for margin in term.margins], work.points
    covered = (term.lower > 1).any(0).tolist()
    pool, table = candidates(spacings, u, covered)
    weighted = table * work.information[:, None]
    sizes = (weighted * table).sum(0)
    kept = term.learnt if isinstance(term.learnt, Units) else pool.pick(slice(0))
    # A unit is a rectangle, so on a surface that has shown no axes it must earn its price twice.
    isotropic = isinstance(term, Radial) and not term.aligned
    before, price = kept.units, PRICE[len(spacings)] * (2 if isotropic else 1)
    current = work.solve(kept.values(u), smoothing, rounds=3)

    while kept.units < MOST_UNITS:
        explained = torch.linalg.solve_triangular(
            current.factor, current.table.T @ weighted, upper=False
        )
        room = (sizes - explained.square().sum(0)).clamp(min=1e-9 * sizes + 1e-300)
        scores = (work.pull - work.information * current.fitted) @ table
        best = int((scores**2 / room).argmax())
        if scores[best] ** 2 / room[best] < 1.3 * price:
            break
        direction = table[:, best] - current.table @ solve(
            current.factor, weighted[:, best] @ current.table
        )
        added = replace(pool.pick(slice(best, best + 1)), heights=(scores / room)[best, None])
        units, trial = _train_units(kept.joined(added), term, work, current.smoothing)
        gain = (trial.evidence - current.evidence) / work.dispersion(direction, current.fitted)
        if not gain > price:
            break
        kept, current = units, trial
    return kept if kept.units > before else None


def _train_units(
    units: Units, term: Smooth, work: Working, smoothing: Tensor
) -> tuple[Units, Solution]:
    """Gauss-Newton steps on the hidden weights, through the network's Jacobian."""
    u, count, fixed = work.points, len(units.forms), work.basis.shape[1]
    current = work.solve(units.values(u), smoothing, rounds=5)
    for _ in range(12):
        linearised = work.solve(units(u), current.smoothing)
        step = torch.tensordot(
            linearised.coefficients[fixed + count :].clamp(-2, 2), units.strides(), 1
        )
        for length in (1.0, 0.4, 0.1):
            moved = _held(replace(units, settings=units.settings + length * step), term, u)
            trial = work.solve(moved.values(u), current.smoothing)
            if trial.fit > current.fit:
                break
        else:
            break
        gain = trial.fit - current.fit
        heights = moved.heights * trial.coefficients[fixed:]
        units = replace(moved, heights=heights.where(heights != 0, moved.heights))
        current = work.solve(units.values(u), current.smoothing, rounds=2)
        if gain < 0.1:
            break
    return units, current


def _held(units: Units, term: Smooth, u: Tensor) -> Units:
    """Units kept within the data, and no sharper than the bins can show."""
    settings = units.settings.clone()
    for j, margin in enumerate(term.margins):
        spacing, centres = margin.spacing, settings[:, j, 0]
        centres.copy_(centres.clamp(*spacing.ends) if spacing.period is None else centres % 1)
        at, half = spacing.position(centres), 0.5 / len(u[:, j].unique())
        width_of_bin = (spacing.at(at + half) - spacing.at(at - half)).clamp(min=1e-12)
        widest = torch.full_like(width_of_bin, spacing.ends[1] - spacing.ends[0]).log()
        settings[:, j, 1] = settings[:, j, 1].clamp((width_of_bin / 2).log(), widest)
        settings[:, j, 2] = settings[:, j, 2].clamp(
            (width_of_bin * min(3, 0.03 / half)).log(), widest
        )
    return replace(units, settings=settings)


def _train_surface(
    term: Smooth, work: Working, smoothing: Tensor, generator: torch.Generator
) -> Surface | None:
    """Train every layer of the user's network on what its first features miss.

    Its weights are too many for an evidence, so a quarter of the bins judge it instead.
    """
    held = torch.rand(len(work.pull), generator=generator) < 0.25
    seen = replace(work, information=work.information * ~held, pull=work.pull * ~held)
    start = seen.solve(work.basis[:, :0], smoothing, rounds=3)
    residual = work.pull / work.information - start.fitted
    size = float((work.information @ residual**2 / work.information.sum()).sqrt())
    networks = tuple(m.features for m in term.margins if isinstance(m.features, NetworkFeatures))
    surface = Surface.over(networks)

    each = residual

    @torch.enable_grad()
    def validate() -> float:
        """The loss of the held bins. That of the others is kept for the next step."""
        nonlocal each
        values = size * surface(work.points)[:, 0]
        # The fixed columns take whatever they can of the network's output.
        values = values - start.table @ solve(
            start.factor, (seen.information * values) @ start.table
        )
        each = work.information * (residual - values) ** 2 / 2
        return float(each.detach()[held].sum())

    initial = validate()
    stop = minimise(
        surface.tensors,
        lambda _: [each[~held].sum() / initial],
        validate,
        epochs=600,
        learning_rate=0.02,
        patience=100,
        start=initial,
    )
    if not initial - stop.loss > PRICE[1] / 3:
        return None
    return replace(surface, output=size * surface.output)
