"""Learning the hidden layer of a neural term, where that raises the marginal likelihood.

With the rest of the model held fixed, fitting one term is a weighted least-squares problem on a few
hundred bins. That is small enough to search, and to judge by its exact log marginal likelihood,
which is called the evidence here.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import Bins
from drift_formula.engine.neural_network import minimise
from drift_formula.engine.optimise.linear_algebra import solve
from drift_formula.engine.optimise.penalty import MAX_SMOOTHING, Penalties
from drift_formula.engine.optimise.working_model import WorkingModel
from drift_formula.terms.basis import HiddenLayer, NetworkFeatures
from drift_formula.terms.learnt_units import LearntUnits, TrainedSurface, candidates
from drift_formula.terms.radial import Radial
from drift_formula.terms.smooth import LearntColumns, ScaledBins, Smooth
from drift_formula.terms.term import Block

MOST_UNITS = 6
# By the number of variables: the bins along each axis, and the log Bayes factor that a new unit
# needs. That threshold allows for the search, so that pure noise gets a unit in under 1% of fits.
BINS = {1: 1024, 2: 32}
THRESHOLD = {1: 11.0, 2: 12.5}
# Adding the tensor product to radial units involves no search, so it needs a Bayes factor of 20.
AXES_THRESHOLD = 3.0


@dataclass(frozen=True)
class Working:
    """The working model of one term: a quadratic approximation of the log-likelihood, by bin.

    An effect f has the log-likelihood ``score @ f - information @ f^2 / 2``.

    Attributes
    ----------
    points : Tensor
        The location of each bin.
    effect : Tensor
        The current value of f.
    moments : Tensor
        Each bin's sums of g^2, g w and w^2, for the rows' scores g and information w at that
        effect.
    basis : Tensor
        The term's fixed basis functions, and a constant.
    """

    points: Tensor
    information: Tensor
    score: Tensor
    effect: Tensor
    moments: Tensor
    basis: Tensor
    penalties: Penalties

    @cached_property
    def _gram(self) -> Tensor:
        return self.basis.T @ (self.basis * self.information[:, None])

    def solve(self, extra: Tensor, smoothing: Tensor, rounds: int = 0) -> "Solution":
        """Return the best fit with ``extra`` columns, which have a standard normal prior."""
        table = torch.cat([self.basis, extra], 1)
        diagonals = torch.nn.functional.pad(self.penalties.diagonals, (0, extra.shape[1]))
        ridge = torch.cat([torch.full_like(self.basis[0], 1e-8), torch.ones_like(extra[0])])
        added = table.T @ (extra * self.information[:, None])
        gram = torch.cat([torch.cat([self._gram, added[: len(self._gram)].T]), added], 1)
        gram.diagonal().add_(ridge)
        score = self.score @ table
        penalties = replace(self.penalties, diagonals=diagonals)
        model = WorkingModel(
            np.zeros(len(score)), score.numpy(), gram, penalties, smoothing.numpy()
        )
        spread, mode, evidence = model.maximise_evidence(model.solve(smoothing), rounds)
        coefficients = torch.from_numpy(mode)
        fit = float(score @ coefficients) / 2
        return Solution(table, coefficients, spread.factor, spread.smoothing, fit, evidence)

    def dispersion(self, direction: Tensor, fitted: Tensor) -> float:
        """Return the overdispersion of the rows along a direction, which is at least 1.

        The estimate is shrunk halfway to 1, because the residuals contain any signal too. Dividing
        the evidence by it keeps a few outliers from getting a hidden unit of their own.
        """
        change = fitted - self.effect
        squares = self.moments[0] - 2 * change * self.moments[1] + change**2 * self.moments[2]
        return max(1.0, (1 + float(squares @ direction**2 / (self.information @ direction**2))) / 2)


@dataclass(frozen=True)
class Solution:
    """A fit of the working model, with its penalised log-likelihood ``fit`` and its evidence."""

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
    """Return the block with a learnt hidden layer, or None if its present one is as good.

    ``rows`` has each row's weight, and its score and information in the term's linear predictor.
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
        if trial.evidence - plain.evidence > AXES_THRESHOLD:
            term, work, smoothing = richer, wider, trial.smoothing
    learnt: LearntColumns | None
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
    """Return the working model of a term in a fitted block's place, on ``count`` bins per axis."""
    (weights, gradient, information), bins, columns = rows, block.bins, block.columns
    assert bins is not None and isinstance(block.term, Smooth)
    if isinstance(bins, ScaledBins):  # the curve is a coefficient, which a row tells of by its size
        factors = torch.nn.functional.pad(bins.factors, (0, 1))  # for the rows that lack a value
        sizes = bins.factors if bins.index is None else factors[bins.index]
        gradient, information = gradient * sizes, information * sizes**2
        columns = block.term.on_bins(Bins(bins.points, bins.weights)).columns
    effect = columns.table @ coefficients  # type: ignore[operator]
    information = information.clamp(min=1e-12)
    coarse = bins.coarser(
        [m.quantile_scale for m in term.margins], count or BINS[len(term.margins)]
    )

    def total(values: Tensor) -> Tensor:
        return coarse.total(bins.total(weights * values))

    fine = bins.total(weights * information)
    summed = coarse.total(fine)
    effect = coarse.total(fine * effect[: len(fine)]) / summed
    moments = torch.stack(
        [total(gradient**2), total(gradient * information), total(information**2)]
    )
    fixed = replace(term, learnt=None)
    term_columns, lower = fixed.raw(coarse.points)
    diagonals = torch.nn.functional.pad(fixed.penalties, (0, lower.shape[1]))
    rates, max_smoothing = (
        torch.full_like(diagonals[:, 0], value) for value in (rate, MAX_SMOOTHING)
    )
    penalties = Penalties(diagonals, rates, max_smoothing, diagonals.sum(0) < 0, diagonals[:0, :0])
    score = total(gradient) + summed * effect
    return Working(
        coarse.points,
        summed,
        score,
        effect,
        moments,
        torch.cat([term_columns, lower], 1),
        penalties,
    )


def _grow_units(term: Smooth, work: Working, smoothing: Tensor) -> LearntUnits | None:
    """Add the most promising hidden unit and train all added ones, while the evidence rises."""
    quantile_scales, u = [margin.quantile_scale for margin in term.margins], work.points
    covered = (term.lower > 1).any(0).tolist()
    pool, table = candidates(quantile_scales, u, covered)
    weighted = table * work.information[:, None]
    sizes = (weighted * table).sum(0)
    kept = term.learnt if isinstance(term.learnt, LearntUnits) else pool.pick(slice(0))
    # A unit is a rectangle, so on a surface that has shown no axes it needs twice the threshold.
    isotropic = isinstance(term, Radial) and not term.aligned
    before, threshold = kept.units, THRESHOLD[len(quantile_scales)] * (2 if isotropic else 1)
    current = work.solve(kept.values(u), smoothing, rounds=3)

    while kept.units < MOST_UNITS:
        explained = torch.linalg.solve_triangular(
            current.factor, current.table.T @ weighted, upper=False
        )
        room = (sizes - explained.square().sum(0)).clamp(min=1e-9 * sizes + 1e-300)
        scores = (work.score - work.information * current.fitted) @ table
        best = int((scores**2 / room).argmax())
        if scores[best] ** 2 / room[best] < 1.3 * threshold:
            break
        direction = table[:, best] - current.table @ solve(
            current.factor, weighted[:, best] @ current.table
        )
        added = replace(pool.pick(slice(best, best + 1)), heights=(scores / room)[best, None])
        units, trial = _train_units(kept.joined(added), term, work, current.smoothing)
        gain = (trial.evidence - current.evidence) / work.dispersion(direction, current.fitted)
        if not gain > threshold:
            break
        kept, current = units, trial
    return kept if kept.units > before else None


def _train_units(
    units: LearntUnits, term: Smooth, work: Working, smoothing: Tensor
) -> tuple[LearntUnits, Solution]:
    """Return the units after Gauss-Newton steps on their hidden weights, and their fit."""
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


def _held(units: LearntUnits, term: Smooth, u: Tensor) -> LearntUnits:
    """Return the units kept within the range of the data, and no sharper than the bins resolve."""
    settings = units.settings.clone()
    for j, margin in enumerate(term.margins):
        quantile_scale, centres = margin.quantile_scale, settings[:, j, 0]
        centres.copy_(
            centres.clamp(*quantile_scale.ends) if quantile_scale.period is None else centres % 1
        )
        at, half = quantile_scale.position(centres), 0.5 / len(u[:, j].unique())
        width_of_bin = (quantile_scale.at(at + half) - quantile_scale.at(at - half)).clamp(
            min=1e-12
        )
        widest = torch.full_like(
            width_of_bin, quantile_scale.ends[1] - quantile_scale.ends[0]
        ).log()
        settings[:, j, 1] = settings[:, j, 1].clamp((width_of_bin / 2).log(), widest)
        settings[:, j, 2] = settings[:, j, 2].clamp(
            (width_of_bin * min(3, 0.03 / half)).log(), widest
        )
    return replace(units, settings=settings)


def _train_surface(
    term: Smooth, work: Working, smoothing: Tensor, generator: torch.Generator
) -> TrainedSurface | None:
    """Train every layer of the user's network on the residuals from its initial features.

    It has too many weights for a marginal likelihood, so it is validated on a quarter of the bins.
    """
    held = torch.rand(len(work.score), generator=generator) < 0.25
    seen = replace(work, information=work.information * ~held, score=work.score * ~held)
    start = seen.solve(work.basis[:, :0], smoothing, rounds=3)
    residual = work.score / work.information - start.fitted
    size = float((work.information @ residual**2 / work.information.sum()).sqrt())
    networks = tuple(m.features for m in term.margins if isinstance(m.features, NetworkFeatures))
    surface = TrainedSurface.over(networks)

    each = residual

    @torch.enable_grad()
    def validate() -> float:
        """Return the loss on the validation bins, and keep that of each bin for the next step."""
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
    if not initial - stop.loss > THRESHOLD[1] / 3:
        return None
    return replace(surface, output=size * surface.output)
