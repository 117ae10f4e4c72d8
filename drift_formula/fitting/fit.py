"""All that training learnt, and its replay on new rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.distributions.support import Levels
from drift_formula.engine.design.layout import FAMILY_PARAMS, Layout, Placed
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.device import REAL, real
from drift_formula.engine.mixed.groupings import Groupings
from drift_formula.engine.optimise.linear_algebra import cholesky
from drift_formula.engine.optimise.monotone import onto_cone
from drift_formula.engine.row_sum import Predictors
from drift_formula.engine.tape import Tape
from drift_formula.exceptions import DataWarning, warn
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family
from drift_formula.families.new_groups import integrated
from drift_formula.families.varying_effects import varied
from drift_formula.fitting.aliasing import Alias
from drift_formula.fitting.group_effects import (
    GroupEffects,
    LevelErrors,
    new_group_spreads,
    spread_slopes,
)
from drift_formula.fitting.mixed import by_factor, columns_of, groupings_of
from drift_formula.terms.linear import Intercept
from drift_formula.terms.predictor import Predictor, constraints_of
from drift_formula.terms.term import Term
from drift_formula.terms.varying import Varying

DRAWS = 200
_TURN = 7  # draws by which the fits of two causes are out of step
_LARGEST = (
    200  # of a linear predictor other than the location, so that its square is finite after exp
)
_MENDED = 0.005  # of a row's probability: less is a bend in a tail that the row hardly reaches


class Predictive(Protocol):
    """What gives rows their distributions: a `Fit`, or one for each of several causes."""

    @property
    def covariance(self) -> Tensor: ...

    def warn_of_new_groups(self, rows: Dataset, uncertainty: bool) -> None: ...

    def conditional(
        self, rows: Dataset, uncertainty: bool = False, quiet: bool = False
    ) -> PredictiveDistribution: ...

    def taped(
        self, rows: Dataset, copies: int = 1
    ) -> tuple[PredictiveDistribution, list[Tape]]: ...


@dataclass(frozen=True)
class Fit:
    """The parameters ``theta`` lie as `layout` says, and so do the other tensors.

    ``covariance`` is the one to report, and ``precision`` the penalties'. ``active`` is False for
    aliased parameters, and ``separated`` True for those whose optimum is at infinity.
    ``testing_df`` is the mean of the terms' likelihood ratio if they have no effect. Predictions
    keep some parameters' terms within ``ranges``. ``failure`` says why the steps stopped short.
    ``draws_new_groups`` is False for files of format 1, whose answers leave that variance out.
    ``runaway`` names the thresholds at infinity, and ``boundaries`` has a note on each
    parameter that is at infinity in all rows. ``groups`` has the integrated terms' effects.
    """

    family: Family
    predictors: dict[str, Predictor]
    aliases: dict[str, Alias]
    ranges: dict[str, tuple[float, float]]
    theta: Tensor
    covariance: Tensor
    precision: Tensor
    edf: Tensor
    active: Tensor
    separated: Tensor
    testing_df: float
    method: str
    steps: int
    failure: str
    draws_new_groups: bool = True
    runaway: tuple[str, ...] = ()
    boundaries: dict[str, str] = field(default_factory=dict)
    groups: GroupEffects | None = None

    @cached_property
    def layout(self) -> Layout[Term]:
        terms = {part: predictor.terms for part, predictor in self.predictors.items()}
        return Layout(terms, len(self.family.transform.positive))

    def by_label(self) -> dict[str, list[Placed[Term]]]:
        grouped: dict[str, list[Placed[Term]]] = {}
        for placed in self.layout:
            if not isinstance(placed.term, Intercept):
                grouped.setdefault(placed.label, []).append(placed)
        return grouped

    def is_trained(self, term: Term) -> bool:
        """Whether the term is a network trained by gradient steps, whose error is not known."""
        return term.trained or (self.method == "adam" and term.curved)

    @cached_property
    def draws(self) -> Tensor:
        """Parameters drawn in opposite pairs from their approximate posterior, a row each."""
        theta, own = self.theta, self.layout.span(FAMILY_PARAMS)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(DRAWS // 2, len(theta), generator=generator, dtype=REAL)
        covariance, held = self.covariance, self.separated
        if held.any():
            # Towards infinity the normal approximation says nothing, so condition on the estimate.
            factor = cholesky(covariance[held][:, held])[0]
            shared = torch.linalg.solve_triangular(factor, covariance[held], upper=False)
            covariance = covariance - shared.T @ shared
        free = self.active & ~held
        steps = theta.new_zeros(DRAWS, len(theta))
        steps[:, free] = (
            torch.cat([noise, -noise])[:, free] @ cholesky(covariance[free][:, free])[0].T
        )
        if len(constraints := constraints_of(self.layout, self.family.unit)):
            steps = (
                onto_cone(constraints, covariance * free * free[:, None], theta + steps)[0] - theta
            )
        draws = theta + steps
        draws[:, own] = self.family.perturbed(theta[own], steps[:, own])
        return draws

    def new_groups(self, rows: Dataset) -> list[tuple[Placed[Term], Tensor]]:
        """Each random term that meets a level without a coefficient, and the rows that have one."""
        marked = ((placed, placed.term.unseen(rows)) for placed in self.layout)
        return [(placed, unseen) for placed, unseen in marked if unseen.any()]

    def warn_of_new_groups(self, rows: Dataset, uncertainty: bool) -> None:
        if uncertainty and self.draws_new_groups:
            return
        if labels := ", ".join(p.label for p, _ in self.new_groups(rows) if p.term.random):
            remedy = "Pass" if self.draws_new_groups else "Fit the model again and pass"
            warn(
                f"Some rows have a level of {labels} that the fit did not see, whose effect is "
                f"taken as 0, so their spread is too small. {remedy} uncertainty=True to average "
                "over the effects that a new group may have.",
                DataWarning,
            )

    def effect_places(self, placed: Placed[Term]) -> np.ndarray:
        """The places of an integrated term's effects among all, as (levels, effects)."""
        start = 0
        for terms in by_factor(self.layout):
            levels, size = terms[0].term.levels, sum(len(p.term.names) for p in terms)
            for other, own in columns_of(terms):
                if other.span == placed.span:
                    return np.arange(start, start + levels * size).reshape(levels, size)[:, own]
            start += levels * size
        raise LookupError(placed.label)

    def conditional(
        self, rows: Dataset, uncertainty: bool = False, quiet: bool = False, turn: int = 0
    ) -> PredictiveDistribution:
        """The rows' distributions. Fits that differ in ``turn`` have unrelated draws."""
        theta = self.draws.roll(turn * _TURN, 0) if uncertainty else self.theta[None]
        groupings = groupings_of(self.layout, rows)
        predicted, spreads = self.predicted(rows, theta, groupings), self._spreads(groupings, theta)
        if uncertainty:
            for j, (part, values) in enumerate(predicted.items()):
                values += spreads.pop(part, 0.0) * _normal_scores(j + turn * _TURN)[:, None, None]
        for placed, unseen in (
            self.new_groups(rows) if uncertainty and self.draws_new_groups else ()
        ):
            scores = _normal_scores(placed.span.start + turn * _TURN)
            effects = scores / self.precision[placed.span][0].sqrt()
            predicted[placed.part][:, 0] += effects.outer(unseen)
        own = theta[:, self.layout.span(self.family.follows)]
        found = self._varied(self.family.conditional(rows, predicted, own), rows, theta)
        for caution in () if quiet else (*self._collinear(rows), *crossings(found)):
            warn(caution, DataWarning)
        return integrated(found, spreads) if spreads else found

    def taped(self, rows: Dataset, copies: int = 1) -> tuple[PredictiveDistribution, list[Tape]]:
        """The distributions of so many copies of the rows, and the record of their parameters."""
        index, theta, span = torch.arange(len(rows)).repeat(copies), self.theta, self.layout.span
        tape, pairs, everything = (
            Tape(len(theta), len(index)),
            rows.take(index.numpy()),
            slice(None),
        )
        groupings = groupings_of(self.layout, pairs)
        matrices = {part: predictor.design(rows) for part, predictor in self.predictors.items()}
        once = groupings if copies == 1 else groupings_of(self.layout, rows)
        predicted = self.predicted(rows, theta[None], once, matrices)
        for part, values in predicted.items():
            design, own = matrices[part].dense(), span(part)
            design = design if copies == 1 else design[index]
            if self.groups is not None and part in groupings.designs:
                following = real(groupings.designs[part] @ self.groups.slopes)
                following[:, own] += design
                design, own = following, everything
            tape.predictors[part] = tape.watch(values[..., index], own, design)
        if self.groups is not None:
            self.groups.warn_of_errors(groupings)
            root = groupings.root(theta.numpy())
            designs = {part: design @ root for part, design in groupings.designs.items()}
            tape.levels = LevelErrors(self.groups.factor, designs)
        own = span(self.family.follows)
        found = self.family.conditional(pairs, dict(tape.predictors), theta[None, own])
        found = self.family.watched(found, pairs, theta[own], own, tape)
        found = self._varied(found, pairs, theta[None], tape)
        spreads = self._spreads(groupings, theta[None])
        for part, sd in spreads.items():
            slopes = spread_slopes(groupings, theta.numpy(), part, sd.flatten().numpy())
            spreads[part] = tape.watch(sd, everything, slopes)
        return integrated(found, spreads) if spreads else found, [tape]

    def predicted(
        self,
        rows: Dataset,
        theta: Tensor,
        groupings: Groupings,
        designs: dict[str, DesignMatrix] | None = None,
    ) -> Predictors:
        """The linear predictor of each parameter, as (draws, 1, rows), with known groups' effects.

        The rows' ``designs`` are used if they are at hand.
        """
        found = {}
        for part, predictor in self.predictors.items():
            coefficients = theta[:, self.layout.span(part)].T
            if designs is None:
                values = predictor.evaluate(rows, coefficients)
            else:
                values = designs[part].times(coefficients) + designs[part].offset[:, None]
            found[part] = values.T[:, None]
        for part, (low, high) in self.ranges.items():
            offset = self.predictors[part].offset(rows)
            found[part] = found[part].clamp(offset + low, offset + high)
        if self.groups is not None:
            effects = self.groups.modes[:, None]
            if len(theta) > 1:
                self.groups.warn_of_errors(groupings)
                effects = self.groups.drawn(groupings, self.theta, theta)
            for part, design in groupings.designs.items():
                found[part] += real((design @ effects).T)[:, None]
        bounded = [parameter.name for parameter in self.family.parameters[1:]]
        return found | {part: found[part].clamp(-_LARGEST, _LARGEST) for part in bounded}

    def _spreads(self, groupings: Groupings, theta: Tensor) -> dict[str, Tensor]:
        """Of the effects of groups that the fit did not see, each (draws, 1, rows)."""
        if self.groups is None or not self.family.predicts("cumhazard"):
            return {}
        found = new_group_spreads(groupings, theta.numpy())
        return {part: real(sd)[:, None] for part, sd in found.items()}

    def with_drawn_groups(self, rows: Dataset, seed: int) -> "Fit":
        """The fit with one draw from the effects' posterior in place of their modes.

        The modes follow the noise of their own rows. Given a draw, that noise is as the model says.
        """
        if self.groups is None:
            return self
        noise = np.random.default_rng([seed, 3]).normal(size=len(self.groups.modes))
        own = self.groups.factor.colour(noise)
        own = groupings_of(self.layout, rows).root(self.theta.numpy()) @ own
        return replace(self, groups=replace(self.groups, modes=self.groups.modes + own))

    def at_mean_group(self) -> "Fit":
        """The fit in which a new group has the effect 0, as predictors are reported."""
        return _AtMeanGroup(**{each.name: getattr(self, each.name) for each in fields(self)})

    def _varied(
        self,
        conditional: PredictiveDistribution,
        rows: Dataset,
        theta: Tensor,
        tape: Tape | None = None,
    ) -> PredictiveDistribution:
        parts = []
        for placed in self.layout:
            if isinstance(term := placed.term, Varying):
                loadings, basis = term.loadings(rows, theta[:, placed.span]), term.basis
                if tape is not None:
                    # The tape has a column's functions together, and theta a function's columns.
                    order = torch.arange(term.width).view(-1, term.dimensions).T.flatten()
                    jacobian = torch.eye(term.width, dtype=REAL)[order]
                    loadings = tape.watch(loadings, placed.span, term.covariates(rows), jacobian)
                parts.append(loadings)
        return varied(conditional, basis, torch.stack(parts).sum(0)) if parts else conditional

    def _collinear(self, rows: Dataset) -> Iterator[str]:
        # Without a baseline, a location only compares rows of one stratum.
        for part, alias in self.aliases.items() if self.family.predicts("cumhazard") else ():
            if count := alias.violations(self.predictors[part], self.family.constants(rows), rows):
                yield (
                    f"{count:,} row(s) cannot be predicted from this fit: their {part} depends on "
                    "columns that were dropped as collinear, so the result there is arbitrary."
                )


class _AtMeanGroup(Fit):
    def _spreads(self, groupings: Groupings, theta: Tensor) -> dict[str, Tensor]:
        return {}


def crossings(conditional: PredictiveDistribution) -> Iterator[str]:
    """A caution, where varying effects would have given rows a negative probability."""
    mended = getattr(conditional, "mended", None)
    least = 0.0 if isinstance(conditional.support, Levels) else _MENDED
    if mended is not None and (count := int((mended > least).sum())):
        yield (
            f"In {count:,} of {len(mended):,} rows the varying effects would make a probability "
            f"negative, as thresholds or quantiles cross. It is set to 0, which moves up to "
            f"{float(mended.max()):.2g} of a row's probability. Merge sparse levels, predict "
            "within the training range, or use a scale part or joint(), which cannot cross."
        )


def _normal_scores(seed: int) -> Tensor:
    """Evenly spaced quantiles of the standard normal distribution, one for each draw, shuffled."""
    order = torch.randperm(DRAWS, generator=torch.Generator().manual_seed(seed))
    scores = torch.special.ndtri((order.to(REAL) + 0.5) / DRAWS)
    return scores / scores.std(correction=0)
