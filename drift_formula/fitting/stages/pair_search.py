"""The search of ``interactions(k)``, on the working model of the fit without interactions.

Each round screens all pairs of variables with two matrix products. It then computes the Bayes
factors of the best few exactly, with the other terms profiled out, and keeps the best pair if its
Bayes factor passes a threshold that allows for the search.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import CHUNK, DesignMatrix
from drift_formula.engine.device import REAL, whole
from drift_formula.engine.optimise.linear_algebra import cholesky, restrict
from drift_formula.engine.optimise.optimiser import Estimate, Start
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign, ProgressCallback, Refit
from drift_formula.formula.expressions import factor_source
from drift_formula.limits import check_cells
from drift_formula.terms.interactions import PairPlaceholder
from drift_formula.terms.linear import Intercept
from drift_formula.terms.pair import Pair, PairMargin, pair_of
from drift_formula.terms.term import Block

# A Bayes factor has mean 1 under noise, so by Markov's inequality the chance that any of m passes
# m / LEVEL is at most LEVEL.
LEVEL = 0.05
SHORTLIST = 4  # pairs whose Bayes factors are computed exactly in each round
AGAIN = 0.1  # the gain in log-likelihood per row that repeats a search: sigma has lost a tenth
SCREENED = {False: 3, True: 8}  # columns of a number and of a factor
# The prior on a pair's size: even in the log of the chi-squared that it adds, from 7 to 9 million.
SIGNALS = torch.arange(2, 17, dtype=REAL).exp()
_FLAT = 1e-6  # the precision of a coefficient without a prior


@dataclass(frozen=True)
class Candidate:
    """A candidate pair, evaluated on the working model.

    Attributes
    ----------
    evidence : float
        Its log Bayes factor.
    smoothing : float
        Its most likely smoothing parameter.
    change : Tensor
        What it would add to each row's linear predictor.
    explained, information : Tensor
        Its whitened cross-products with the existing columns, and its information given those.
    """

    block: Block
    evidence: float
    smoothing: float
    change: Tensor
    explained: Tensor
    information: Tensor


@dataclass(frozen=True)
class Residuals:
    """Each row's score and information in one linear predictor, at the fit of its ``columns``.

    ``factor`` is the Cholesky factor of the penalised information of those columns.
    """

    weights: Tensor
    gradient: Tensor
    information: Tensor
    columns: DesignMatrix
    active: Tensor
    factor: Tensor
    dependence: Dependence

    @classmethod
    def of(cls, design: ModelDesign, at: Estimate, part: str, given: Dependence) -> "Residuals":
        rows, layout = design.independent(at.theta), design.layout
        found, weights = rows.by_row(at.theta.to(design.device)), rows.weights.cpu()
        information = found.information[part, part].cpu().clamp(min=0)
        # The other classes' linear terms move the reference class as well as its own would.
        shared = layout.classes[1] if (reference := part == layout.reference) else None
        terms = [
            (p, b)
            for p, b in design.each()
            if p.part == part or (p.part == shared and p.term.parametric)
        ]
        span = [j for placed, _ in terms for j in range(placed.span.start, placed.span.stop)]
        blocks = [Intercept().columns(design.rows), *(block.columns for _, block in terms)]
        columns, active = design.matrix(blocks, weights), torch.ones(1, dtype=torch.bool)
        active = torch.cat([active, at.active[span] | reference])
        ridge = torch.nn.functional.pad(at.precision[span], (1, 0)).clamp(min=_FLAT)
        gram = columns.cross(columns, weights * information) + torch.diag(ridge)
        factor = cholesky(restrict(gram, active))[0]
        return cls(weights, found.gradient[part].cpu(), information, columns, active, factor, given)

    def evaluate(self, block: Block) -> Candidate:
        """Return the Bayes factor and the effect of adding this pair."""
        candidate, sd = (
            DesignMatrix((block.columns,), self.weights),
            block.term.penalties[0].rsqrt(),
        )
        curvature = self.weights * self.information
        shared = self.columns.cross(candidate, curvature) * self.active[:, None]
        explained = torch.linalg.solve_triangular(self.factor, shared, upper=False)
        information = candidate.cross(candidate, curvature) - explained.T @ explained
        sizes, axes = torch.linalg.eigh(information * sd * sd[:, None])
        sizes = sizes.clamp(min=0)
        scores = (sd * candidate.transposed_times(self.weights * self.gradient)) @ axes
        variances = SIGNALS[:, None] / sizes.sum().clamp(min=1e-12)
        cost = (variances * sizes).log1p().sum(1) / 2
        modes = variances / (1 + variances * sizes) * scores
        best = int((modes @ scores / 2 - cost).argmax())
        step = sd * (axes @ modes[best])
        others = torch.linalg.solve_triangular(self.factor.T, explained @ step[:, None], upper=True)
        change = candidate.times(step) - self.columns.times(others[:, 0])
        # Outliers, overdispersion and clusters make scores noisier than the model says.
        noise = self._variance(self.gradient * change)
        if not (self.dependence.grouped or self.dependence.serial):
            # That estimate counts a strong pair in few rows as noise. With leave-one-out residuals,
            # two outliers would support each other. So the geometric mean of the two is used.
            root = sd[:, None] * axes * (variances / (1 + variances * sizes))[best].sqrt()
            leverage = self.information * candidate.row_forms(candidate, root @ root.T)
            left = (self.gradient - self.information * change) / (1 - leverage).clamp(min=_FLAT)
            noise = min(noise, math.sqrt(noise * self._variance(left * change)))
        dispersion = noise / max(float(curvature @ change.square()), 1e-300)
        evidence = (modes @ scores / 2 / max(1.0, dispersion) - cost).logsumexp(0)
        found = float(evidence) - math.log(len(SIGNALS)), 1 / float(variances[best])
        return Candidate(block, *found, change, explained, information)

    def _variance(self, scores: Tensor) -> float:
        """Return the variance of the scores' weighted sum. A series is cut into long blocks."""
        dependence, weighted = self.dependence, self.weights * scores
        if dependence.serial and (periods := dependence.periods) is not None:
            stretches = whole(periods // math.isqrt(periods.max() + 1))
            return float(torch.bincount(stretches, weighted).square().sum())
        if not dependence.grouped:
            return float(weighted @ scores)
        return float(dependence.covariance(lambda by: by.contract(by.by_bin(weighted))[:, None]))

    def after(self, kept: Candidate) -> "Residuals":
        """Return the residuals after a pair has been added to the columns."""
        ridge = torch.diag(kept.smoothing * kept.block.term.penalties[0])
        factor, count = (
            torch.block_diag(self.factor, cholesky(kept.information + ridge)[0]),
            len(ridge),
        )
        factor[-count:, :-count] = kept.explained.T
        return replace(
            self,
            gradient=self.gradient - self.information * kept.change,
            columns=replace(self.columns, blocks=(*self.columns.blocks, kept.block.columns)),
            active=torch.nn.functional.pad(self.active, (0, count), value=True),
            factor=factor,
        )


class Screen:
    """Computes approximate log Bayes factors of all pairs, as if their columns were orthogonal."""

    def __init__(self, sides: list[PairMargin], rows: Dataset, residuals: Residuals) -> None:
        variances = [side.variances[: SCREENED[side.quantile_scale is None]] for side in sides]
        widths = [len(each) for each in variances]
        check_cells(len(rows), sum(widths), "The search for interactions")
        self.columns = torch.cat(
            [s(rows, n).float() for s, n in zip(sides, widths, strict=True)], 1
        )
        self.owners = torch.eye(len(sides), dtype=REAL).repeat_interleave(whole(widths), 0)
        spread = residuals.weights * (residuals.information + residuals.gradient.square()) / 2
        self.information = self._products(spread, 2)
        self.prior = torch.cat(variances).outer(torch.cat(variances))

    def _products(self, values: Tensor, power: int) -> Tensor:
        total = values.new_zeros(len(self.owners), len(self.owners))
        for columns, each in zip(self.columns.split(CHUNK), values.split(CHUNK), strict=True):
            powers = columns.double() ** power
            total.addmm_(powers.T * each, powers)
        return total

    def __call__(self, residuals: Residuals) -> Tensor:
        squares = self._products(residuals.weights * residuals.gradient, 1).square()
        size = float(residuals.weights @ residuals.information)

        def evidence(signal: Tensor) -> Tensor:
            prior = self.prior * signal / size
            gain = prior * self.information
            return self.owners.T @ (squares * prior / (1 + gain) - gain.log1p()) @ self.owners / 2

        return torch.stack([evidence(signal) for signal in SIGNALS[::2]]).amax(0)


def _search(
    vacancy: PairPlaceholder,
    rows: Dataset,
    residuals: Residuals,
    on_progress: ProgressCallback,
    had: list[Pair],
    searches: int,
) -> Iterator[Candidate]:
    """Yield the pairs that pass, best first, each given the earlier ones and those it ``had``.

    The threshold allows for this many ``searches`` of the same pairs, one for each class.
    """
    spec = vacancy.spec
    sides = [side for x in spec.arguments if len((side := PairMargin.learn(x, rows)).variances)]
    open_pairs = torch.ones(len(sides), len(sides), dtype=torch.bool).triu(1)
    for settled in vacancy.settled:
        inside = torch.tensor([factor_source(side.argument) in settled for side in sides]).bool()
        open_pairs &= ~(inside & inside[:, None])
    if not (among := searches * int(open_pairs.sum())):
        return
    screen, threshold = Screen(sides, rows, residuals), math.log(among / LEVEL)
    places = {side.argument: j for j, side in enumerate(sides)}
    for left, right in (pair.sides for pair in had):
        open_pairs[places[left.argument], places[right.argument]] = False

    @cache
    def block(i: int, j: int) -> Block:
        label = spec.pair(sides[i].argument, sides[j].argument).label
        found = pair_of(label, sides[i], sides[j], rows)
        return replace(found, term=replace(found.term, among=among))  # type: ignore[type-var]

    failures = 0
    while open_pairs.any() and failures < 3:
        on_progress()
        order = screen(residuals)[open_pairs].argsort(descending=True)[:SHORTLIST]
        shortlist = open_pairs.nonzero()[order].tolist()
        candidates = {(i, j): residuals.evaluate(block(i, j)) for i, j in shortlist}
        best = max(candidates.values(), key=lambda each: each.evidence)
        for place, each in candidates.items():
            open_pairs[place] = each.evidence > threshold and each is not best
        if best.evidence > threshold:
            yield best
            residuals = residuals.after(best)
        else:
            failures += 1


def with_pairs(
    design: ModelDesign,
    estimate: Estimate,
    dependence: Dependence,
    refit: Refit,
    on_progress: ProgressCallback,
) -> tuple[ModelDesign, Estimate]:
    """Return the design with the pairs that were found, and its estimate.

    Strong pairs were most of the noise against which the others were judged, so after a large gain
    the search is repeated.
    """
    had: dict[str, list[Pair]] = {part: [] for part in design.blocks}
    while estimate.theta.isfinite().all():
        before = design.objective.value(estimate.theta.to(design.device))
        design, start = _filled(design, estimate, dependence, on_progress, had)
        if len(start.theta) == len(estimate.theta):
            break
        estimate = refit(design, design, start)
        gain = design.objective.value(estimate.theta.to(design.device)) - before
        if estimate.failure or gain < AGAIN * design.rows.weights.sum():
            break
    blocks = {
        part: tuple(block for block in each if not isinstance(block.term, PairPlaceholder))
        for part, each in design.blocks.items()
    }
    return replace(design, blocks=blocks), estimate


def _filled(
    design: ModelDesign,
    estimate: Estimate,
    dependence: Dependence,
    on_progress: ProgressCallback,
    had: dict[str, list[Pair]],
) -> tuple[ModelDesign, Start]:
    """Search once in each part, and return the design and a start. ``had`` gains the new pairs."""
    filled, smoothing, searches = design, {}, len(design.layout.classes) or 1
    for part in design.blocks:
        vacancies = [
            p for p in design.layout if p.part == part and isinstance(p.term, PairPlaceholder)
        ]
        residuals = Residuals.of(design, estimate, part, dependence) if vacancies else None
        if residuals is not None and residuals.factor.isfinite().all():
            given = design.rows, residuals, on_progress, had[part], searches
            found = _search(vacancies[0].term, *given)  # type: ignore[arg-type]
            for placed, kept in zip(vacancies, found, strict=False):
                filled = filled.with_block(placed, kept.block)
                smoothing[part, placed.position] = kept.smoothing
                had[part].append(kept.block.term)  # type: ignore[arg-type]
    start = filled.resume(design, estimate)
    for placed in filled.layout:
        if (key := (placed.part, placed.position)) in smoothing:
            start.smoothing[filled.penalties.diagonals[:, placed.span].any(1)] = smoothing[key]
    return filled, start
