"""A formula's terms and family on the training rows, in the form that the optimiser takes."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, ClassVar

import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder
from drift_formula.distributions.parameters import WEAK, Prior
from drift_formula.engine.design.layout import FAMILY_PARAMS, IndexedTerm, Layout, written_part
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.design.quantile_scale import EXACT_ROWS
from drift_formula.engine.device import REAL, real
from drift_formula.engine.firth import Firth
from drift_formula.engine.mixed.marginal import MarginalLikelihood
from drift_formula.engine.objective import Objective
from drift_formula.engine.optimise.optimiser import Estimate, Start, smoothing_correction
from drift_formula.engine.optimise.penalty import MAX_SMOOTHING, Penalties
from drift_formula.engine.row_sum import Likelihood, Predictors, RowSum
from drift_formula.families.family import Family, Setup
from drift_formula.families.parametric.pearson import Adjustment
from drift_formula.families.varying_effects import objective_of
from drift_formula.fitted.aliasing import Alias, identified
from drift_formula.fitted.group_effects import GroupEffects, by_factor, groupings_of, with_level_df
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.mixed import at_mean_risk, marginal_of
from drift_formula.terms.linear import Intercept
from drift_formula.terms.predictor import Predictor, constraints_of
from drift_formula.terms.term import Block, Term

# These apply to the parameters that have a strong prior.
RANGE_SLACK = math.log(2)  # how far a new row's linear predictor may leave the training range

ProgressCallback = Callable[[], object]  # advances the progress bar
Derivatives = Callable[[IndexedTerm[Term]], tuple[Block, tuple[Tensor, ...]]]


@dataclass(frozen=True)
class ModelDesign:
    """The design matrices, likelihood and penalties of a model on its training rows.

    Attributes
    ----------
    in_memory : bool
        Whether ``rows`` has all the rows of the objective, and not just a subsample of them.
    setup : Setup
        The family, with its starting values.
    family_designs : dict of DesignMatrix
        The design matrices of the family's baseline.
    bare : dict of Predictor
        Each part's unit and offsets, without its terms.
    blocks : dict
        Each part's terms, with their columns.
    within : dict of Tensor
        For each part, the exact linear predictor less the binned one, if the difference matters.
    held : tuple of str
        The random terms whose variance is held at 0.
    exact_at : Tensor, optional
        The coefficients at which ``within`` was computed.
    firth : tuple of str
        The parts whose unpenalised coefficients get Firth's penalty.
    """

    in_memory: ClassVar[bool] = True
    rows: Dataset
    setup: Setup
    likelihood: Likelihood
    family_designs: dict[str, DesignMatrix]
    bare: dict[str, Predictor]
    blocks: dict[str, tuple[Block, ...]]
    device: torch.device
    within: dict[str, Tensor] = field(default_factory=dict)
    held: tuple[str, ...] = ()
    exact_at: Tensor | None = None
    firth: tuple[str, ...] = ()

    @property
    def count(self) -> int:
        """The number of rows in the objective."""
        return len(self.rows)

    @property
    def observations(self) -> float:
        """The total weight of those from which the location is estimated."""
        return float(self.family.informative(self.rows, "location").weights.sum())

    @property
    def family(self) -> Family:
        return self.setup.family

    @cached_property
    def priors(self) -> dict[str, Prior]:
        priors = {parameter.name: parameter.prior for parameter in self.family.parameters}
        return {part: priors[written_part(part)] for part in self.blocks}

    @property
    def bounded(self) -> list[str]:
        """The parameters whose predictions are kept near the range of their fitted values."""
        strong = (part for part, prior in self.priors.items() if prior.strong)
        return [part for part in strong if self.blocks[part] and len(self.penalties)]

    @cached_property
    def layout(self) -> Layout[Term]:
        return Layout(
            {part: self.predictor(part).terms for part in self.blocks}, len(self.setup.start)
        )

    def each(self) -> Iterator[tuple[IndexedTerm[Term], Block]]:
        """Iterate over the terms, giving each one's place in the layout and its block."""
        return ((placed, self.blocks[placed.part][placed.position]) for placed in self.layout)

    def with_block(self, placed: IndexedTerm[Term], block: Block) -> "ModelDesign":
        """Return a copy in which one term has another block."""
        blocks = list(self.blocks[placed.part])
        blocks[placed.position] = block
        return replace(self, blocks=self.blocks | {placed.part: tuple(blocks)})

    def predictor(self, part: str) -> Predictor:
        return replace(self.bare[part], terms=tuple(block.term for block in self.blocks[part]))

    def matrix(self, blocks: list[Columns], offset: Tensor) -> DesignMatrix:
        return DesignMatrix.of(blocks, offset, expand=len(self.rows) <= EXACT_ROWS)

    @cached_property
    def row_sum(self) -> RowSum:
        """The log-likelihood of independent rows, from which the family makes its objective."""
        designs = {
            part: self._design(part)
            for part in self.blocks
            if part == "location" or self.blocks[part] or self.bare[part].offsets
        }
        weights, transform = real(self.rows.weights), self.family.transform
        objective = RowSum(
            self.likelihood, designs | self.family_designs, weights, self.layout, transform
        )
        return objective if self.device.type == "cpu" else objective.to(self.device)

    @cached_property
    def objective(self) -> Objective:
        """The log-likelihood to be maximised, with the random terms integrated out."""
        return self.objective_without(None)

    def for_firth(self, parts: tuple[str, ...]) -> "ModelDesign":
        """Return a copy in which these parts get Firth's penalty."""
        likelihood = self.family.with_expected_information(self.likelihood)
        return replace(self, firth=parts, likelihood=likelihood)

    def with_firth(self, objective: Objective, at: Start) -> Objective:
        """Return the objective plus any penalty of Firth's, with the other parts as in ``at``."""
        if not self.firth:
            return objective
        chosen = self.firth_coefficients
        reduced, device = chosen & at.active & ~self.penalties.diagonals.any(0), self.device
        given = reduced.to(device), ~chosen.to(device), at.theta.to(device)
        return Firth(objective, self.fixed_objective, *given)

    @property
    def firth_coefficients(self) -> Tensor:
        """A mask of the coefficients of the parts in ``firth``, apart from variances."""
        chosen = torch.stack([self.layout.mask(part) for part in self.firth]).any(0)
        for placed in (p for p in self.layout if p.term.integrated):
            chosen[placed.span] = False
        return chosen

    def objective_without(self, label: str | None) -> Objective:
        """Return the objective with the random term of this label left out."""
        terms = [p for each in by_factor(self.layout, label) for p in each]
        if not terms:
            return self._given(self.row_sum)
        groupings = groupings_of(self.layout, self.rows, label)
        # A likelihood ratio needs the same approximation on both sides.
        rough = label is not None and type(self.objective) is MarginalLikelihood
        return marginal_of(self.row_sum, self._given, groupings, [p.label for p in terms], rough)

    def _given(self, independent: RowSum) -> Objective:
        varying = self.predictor("location").varying
        return objective_of(self.family, self.rows, independent, varying)

    @cached_property
    def fixed_objective(self) -> Objective:
        """The objective without any random effects."""
        return self._given(self.row_sum) if by_factor(self.layout) else self.objective

    def given_modes(self, theta: Tensor) -> RowSum:
        """Return `row_sum` with the random effects at their modes, as an offset."""
        if not isinstance(self.objective, MarginalLikelihood):
            return self.row_sum
        found = self.objective.independent(theta.to(self.device)).designs
        return replace(
            self.row_sum, designs={k: found.get(k, v) for k, v in self.row_sum.designs.items()}
        )

    def independent(self, theta: Tensor) -> RowSum:
        """Return a sum over independent rows that approximates the objective near theta."""
        return self.objective.independent(theta.to(self.device))

    def total(self, job: Callable[[RowSum, Tensor], Tensor], theta: Tensor) -> Tensor:
        """Return the sum of ``job(rows, theta)`` over all rows, given any random effects."""
        return job(self.given_modes(theta), theta.to(self.device))

    def with_likelihood(self, adjust: Adjustment, theta: Tensor) -> "ModelDesign":
        """Return a copy whose likelihood is adjusted, at the linear predictors of theta."""

        def eta() -> Predictors:
            found = self.given_modes(theta).eta(theta.to(self.device))
            return {part: values.cpu() for part, values in found.items()}

        return replace(self, likelihood=adjust(self.likelihood, eta))

    def derivatives(self, theta: Tensor) -> Derivatives:
        """Return a function that gives the working data of a smooth term at theta.

        Those are its block, and each row's weight, score and information in the term's linear
        predictor.
        """
        objective, parts = self.independent(theta), {p.part for p, b in self.each() if b.bins}
        pieces: dict[str, list[Tensor]] = {part: [] for part in parts}
        for batch in objective.batches:
            _, gradient, information, _ = batch.by_row(theta.to(self.device))
            for part in parts:
                pieces[part].append(torch.stack([gradient[part], information[part, part]]).cpu())
        rows = {
            part: (objective.weights.cpu(), *torch.cat(batches, 1))
            for part, batches in pieces.items()
        }
        return lambda placed: (self.blocks[placed.part][placed.position], rows[placed.part])

    def predictor_ranges(self, theta: Tensor) -> dict[str, tuple[float, float]]:
        """Return the range over all rows of each `bounded` linear predictor, without offsets."""
        return ranges_of(self.row_sum, theta.to(self.device), self.bounded)

    def classifies_every_row(self, theta: Tensor) -> bool:
        """Return whether every row's observed outcome has a fitted probability above a half."""
        batches = self.independent(theta).batches
        return all(classifies(batch, theta.to(self.device)) for batch in batches)

    def _design(self, part: str) -> DesignMatrix:
        offset, blocks = self.bare[part].offset(self.rows), self.blocks[part]
        offset = offset + self.within[part] if part in self.within else offset
        steady = self.matrix([block.columns for block in blocks if not block.term.varies], offset)
        apart = tuple(block.columns for block in blocks if block.term.varies)
        return replace(steady, blocks=steady.blocks + apart)

    def _shapes(self) -> list[Tensor]:
        return [*(placed.term.penalties for placed in self.layout), self.setup.penalties]

    @cached_property
    def penalties(self) -> Penalties:
        """The priors and the constraints of the coefficients.

        A model without penalised terms gets no prior at all, so its fit is by maximum likelihood,
        as in R.
        """
        rates = [
            self.priors[placed.part].rate for placed in self.layout for _ in placed.term.penalties
        ]
        family_count, shapes = len(self.setup.penalties), torch.block_diag(*self._shapes())
        outer, weak = torch.zeros(self.layout.size, dtype=torch.bool), []
        for placed in self.layout:
            if self.priors[placed.part].strong or placed.term.integrated:
                outer[placed.span] = True
                weak.append(
                    placed.term.weak_prior(self.rows) / self.priors[placed.part].linear_sd ** 2
                )
        fixed = torch.block_diag(shapes[:0, :0], *weak)
        fixed = fixed if len(shapes) else torch.zeros_like(fixed)
        max_smoothing = real([MAX_SMOOTHING] * (len(rates) + family_count))
        max_smoothing[len(rates) :][:1] = self.setup.ceiling
        rates += [WEAK.rate] * family_count
        constraints = constraints_of(self.layout, self.family.unit)
        # Near an end of a parameter's range, Fisher scoring can leap past a finite optimum.
        short_steps = ~(self.layout.mask("location") | self.layout.mask(FAMILY_PARAMS))
        return Penalties(
            shapes, real(rates), max_smoothing, outer, fixed, constraints, short_steps=short_steps
        )

    def columns_of(self, part: str) -> tuple[tuple[Block, ...], list[Columns], Dataset]:
        """Return a part's blocks, the columns absorbed beside them, and the rows that inform it."""
        constants = self.family.absorbed_columns(self.rows, part)
        return self.blocks[part], constants, self.family.informative(self.rows, part)

    def start(self) -> Start:
        """Return a start with no effects, and intercepts or a baseline that match the response."""
        layout = self.layout
        theta, active = torch.zeros(layout.size, dtype=REAL), layout.mask(FAMILY_PARAMS)
        theta[layout.span(FAMILY_PARAMS)] = self.setup.start
        variation = self.fixed_objective.aliasing_matrix(theta.to(self.device))
        for part in self.blocks:
            active[layout.span(part)] = identified(*self.columns_of(part), variation)
        for placed in layout:
            active[placed.span] &= placed.label not in self.held
            if placed.part == layout.reference and not placed.term.integrated:
                active[placed.span] = placed.term.penalties.any(0)
            if isinstance(placed.term, Intercept):
                theta[placed.span] = self.setup.intercepts.get(placed.part, 0.0)
        return Start(theta, torch.full((len(self.penalties),), torch.nan, dtype=REAL), active)

    def aliases(self, active: Tensor) -> dict[str, Alias]:
        """Return the collinearity of each linear predictor that has lost columns to it."""
        return {
            part: Alias.of(*self.columns_of(part), kept)
            for part in self.blocks
            if part != self.layout.reference and not (kept := active[self.layout.span(part)]).all()
        }

    def resume(self, before: "ModelDesign", estimate: Start) -> Start:
        """Return an earlier estimate as a start, after terms have gained columns or penalties."""
        old, new = before._shapes(), self._shapes()

        def padded(values: Tensor, axis: int, fill: float) -> Tensor:
            pieces = values.split([shape.shape[axis] for shape in old])
            pairs = zip(pieces, new, strict=True)
            pad = torch.nn.functional.pad
            return torch.cat(
                [pad(p, (0, shape.shape[axis] - len(p)), value=fill) for p, shape in pairs]
            )

        return Start(
            padded(estimate.theta, 1, 0),
            padded(estimate.smoothing, 0, 1),
            padded(estimate.active, 1, True),
        )

    def boundaries(self, estimate: Estimate) -> dict[str, str]:
        """Return the family's note on each parameter that has run to its boundary."""
        span, others = self.layout.span, list(self.blocks)[1:]
        if not (diverged := [part for part in others if estimate.separated[span(part)].any()]):
            return {}
        notes = self.family.boundaries(self.row_sum.eta(estimate.theta.to(self.device)))
        return {part: notes[part] for part in diverged if part in notes}

    def fitted(
        self, estimate: Estimate, covariance: Tensor, encoder: Encoder, options: dict[str, Any]
    ) -> FittedModel:
        """Return the fitted model. ``covariance`` is conditional on the smoothing parameters."""
        span, rows, precision = self.layout.span, self.rows, estimate.precision
        method = options["method"]
        if method != "adam" and len(self.penalties) and covariance.isfinite().all():
            curved = torch.zeros_like(estimate.active)
            for placed in self.layout:
                curved[placed.span] = placed.term.curved
            covariance = covariance + smoothing_correction(estimate.unconstrained(), curved)
        seen = self.predictor_ranges(estimate.theta) if self.bounded else {}
        ranges = {
            part: (low - RANGE_SLACK, high + RANGE_SLACK) for part, (low, high) in seen.items()
        }
        # The trace of 2F - F^2 over the terms, where F maps the unpenalised estimate to this one.
        kept = 1 - (estimate.covariance.square() @ precision) * precision
        theta, given = estimate.theta.to(self.device), self.objective
        groups, edf, separated = None, estimate.edf, estimate.separated.clone()
        boundaries = self.boundaries(estimate)
        for part in boundaries:
            separated[span(part)] |= estimate.active[span(part)]
        if isinstance(given, MarginalLikelihood):
            groups = GroupEffects.of(given, theta, self.family.support.steps)
            edf = with_level_df(given, estimate)
            rows_given = self.given_modes(theta)
            if self.family.support.steps:
                rows_given = at_mean_risk(rows_given, given.groupings, groups, theta, self.family)
            given = self._given(rows_given)
        return FittedModel(
            encoder=encoder,
            options=options,
            family=self.family.fitted(rows, given, theta),
            predictors={part: self.predictor(part) for part in self.blocks},
            aliases=self.aliases(estimate.active),
            ranges=ranges,
            theta=estimate.theta,
            covariance=covariance,
            precision=precision,
            prior_sd=precision.rsqrt(),
            edf=edf,
            active=estimate.active,
            separated=separated,
            testing_df=float(kept[estimate.active & ~self.layout.mask(FAMILY_PARAMS)].sum()),
            method=method,
            steps=estimate.steps,
            failure=estimate.failure,
            boundaries=boundaries,
            groups=groups,
        )


# Fits a new design, starting from the estimate of an old one. It takes (new, old, estimate).
Refit = Callable[[ModelDesign, ModelDesign, Start], Estimate]


def ranges_of(rows: RowSum, theta: Tensor, parts: list[str]) -> dict[str, tuple[float, float]]:
    """Return the range over these rows of each part's linear predictor, without its offset."""
    values = {part: rows.designs[part].times(theta[rows.layout.span(part)]) for part in parts}
    return {part: (float(each.min()), float(each.max())) for part, each in values.items()}


def classifies(rows: RowSum, theta: Tensor) -> bool:
    """Return whether each of these rows' outcomes has a fitted probability above a half."""
    return bool(rows.likelihood.log(rows.eta(theta)).min() > math.log(0.5))
