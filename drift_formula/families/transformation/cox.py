"""Cox regression with a smooth baseline hazard.

Where it can, the partial likelihood estimates the effects, and the baseline is fitted given them.
Otherwise the full likelihood estimates both. Either way, heavily tied times are read as intervals,
and the baseline is smooth on a time scale that takes out the hazard's jumps.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.design.quantile_scale import EXACT_ROWS, tally
from drift_formula.engine.device import REAL, real
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.engine.row_sum import Predictors
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family, Setup
from drift_formula.families.hazards.family import ProportionalHazards, risk_sets, strata_codes
from drift_formula.families.reporting import FitState
from drift_formula.families.transformation.family import Transformation
from drift_formula.families.transformation.flow_design import choose_flow, reparametrise
from drift_formula.families.transformation.hazard_jumps import find_jumps
from drift_formula.families.transformation.likelihood import Censored
from drift_formula.families.transformation.small_strata import (
    shifted,
    with_levels,
)
from drift_formula.families.transformation.tied_times import TIED_TIMES, TiedTimes
from drift_formula.families.varying_effects import periods_of
from drift_formula.flows.response_basis import ResponseBasis
from drift_formula.flows.time_change import TimeChange
from drift_formula.formula.spelling import listing, quoted
from drift_formula.limits import MAX_COEFFICIENTS
from drift_formula.storage.forms import PLAIN, Form
from drift_formula.terms.term import FlowTerm

# The largest smoothing parameter of the baseline's roughness, which leaves it about six degrees of
# freedom. The marginal likelihood often prefers a nearly Weibull baseline, which biases the curves
# and any effects that are estimated with it.
_ROUGHNESS_CEILING = 0.05
# The full likelihood inflates effects by about this many parts in the number of events for each
# stratum's baseline.
_INFLATION = 1.5
# The further strata, over the root of the number of events, at which that is about a sixth of a
# standard error for a hazard ratio of 2 per standard deviation.
_MANY_STRATA = 0.15
_EVENTS_FOR_A_SHAPE = 10  # in the average stratum; with fewer, strata share the baseline's shape
_EVENTS_FOR_A_LEVEL = 30  # likewise, for an unpenalised level that inflates effects by under 5%
# With penalised terms the partial likelihood takes twice as long. Beyond this many rows, the two
# differ by a few hundredths of a standard error.
_ROWS_OF_WIDE_MODELS = 2000
_SPLIT_SHARE = 0.02  # of the rows
_MOST_SHAPES = 200  # of 11 coefficients each, whose fit takes a time that is cubic in their number


@dataclass(frozen=True)
class SmoothCox(Transformation):
    """A proportional hazards model whose log cumulative baseline hazard is the flow.

    Attributes
    ----------
    tied : TiedTimes, optional
        The times that the likelihood reads as intervals.
    partial_llf : float, optional
        The log partial likelihood, if that estimated the effects.
    ties : str, optional
        Its method for ties.
    """

    saved: ClassVar[dict[str, Form]] = Transformation.saved | {
        "tied": TIED_TIMES,
        "partial_llf": PLAIN,
        "ties": PLAIN,
    }
    tied: TiedTimes | None = None
    partial_llf: float | None = None
    ties: str | None = None

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        def setup(jumps: TimeChange | None) -> Setup:
            if not (_many(sample, flow_terms) and _small(sample, flow_terms, _EVENTS_FOR_A_LEVEL)):
                return cls._setup(sample, flow_terms, jumps)
            return with_levels(cls._setup(sample, (), jumps), flow_terms[0], sample.rows)

        def adapted(location: Tensor) -> Setup | None:
            jumps = _jumps(sample, flow_terms, location)
            return None if jumps is None else setup(jumps)

        return replace(setup(None), adapted=adapted)

    @classmethod
    def learn_effects(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup | None:
        encoder, rows = sample.encoder, sample.rows
        family = Transformation.partial_likelihood_of(encoder.model, flow_terms, rows)
        if family is None or encoder.formula.part("scale").labels:
            return None
        if not _prefers_partial(sample, flow_terms):
            return None
        model = replace(encoder.model, ties=_ties_method(encoder))
        family = ProportionalHazards(model, flow_terms, sampled=encoder.sampled)
        return Setup(family, baseline=partial(cls._given_effects, sample, flow_terms))

    @classmethod
    def _setup(
        cls, sample: Sample, flow_terms: tuple[FlowTerm, ...], jumps: TimeChange | None = None
    ) -> Setup:
        tied, model = _tied_times(sample), sample.encoder.model
        rows = sample.rows if tied is None else tied.as_intervals(sample.rows)[0]
        flow, weights = choose_flow(replace(sample, rows=rows), flow_terms, jumps)
        monotone, penalties = reparametrise(flow.shape, flow_terms)
        setup = Setup(cls(model, flow, monotone, flow_terms, tied), monotone.parameters(weights))
        ceiling = setup.ceiling if any(t.smooth for t in flow_terms) else _ROUGHNESS_CEILING
        return replace(setup, penalties=penalties, ceiling=ceiling)

    @classmethod
    def _given_effects(
        cls, sample: Sample, flow_terms: tuple[FlowTerm, ...], location: Tensor, partial_llf: float
    ) -> Setup:
        rows, shared = sample.rows, _small(sample, flow_terms, _EVENTS_FOR_A_SHAPE)
        jumps = _jumps(sample, flow_terms, location)
        setup = cls._setup(sample, () if shared else flow_terms, jumps)
        family = setup.family
        assert isinstance(family, SmoothCox)
        # The start follows the marginal distribution, which the effects widen, and is lowered so
        # that no row's cumulative hazard is huge.
        monotone, shares = family.monotone, real(rows.weights / rows.weights.sum())
        widening = math.sqrt(1 + float(shares @ (location - shares @ location) ** 2) * 6 / np.pi**2)
        weights = monotone.weights(setup.start) * widening
        h = family.designs(rows)["first"].times(weights)
        excess = (h - location + shares.log()).logsumexp(0)
        excess -= math.log(float(shares @ real(np.isfinite(rows.outcomes.upper))))
        start = monotone.parameters(weights - excess * ~monotone.positive)
        family = replace(family, partial_llf=partial_llf, ties=_ties_method(sample.encoder))
        setup = replace(setup, family=family, start=start)
        return with_levels(setup, flow_terms[0], rows) if shared else setup

    @property
    def _shared(self) -> bool:
        """Whether the weights are those of one flow, and then a shift for each stratum."""
        flows = math.prod(term.count for term in self.flow_terms)
        return int(self.monotone.positive.sum()) < flows * (self.flow.shape.size - 1)

    @cached_property
    def _common(self) -> Transformation:
        """The model of the one flow that small strata share."""
        own, whole = slice(self.flow.shape.size), self.monotone
        monotone = WeightTransform(whole.rotation[own, own], whole.positive[own])
        return Transformation(self.model, self.flow, monotone)

    @property
    def _level_rotation(self) -> Tensor:
        """The map from the last family parameters to the levels of strata that share a flow."""
        return self.monotone.rotation[self.flow.shape.size :, self.flow.shape.size :]

    def response_basis(self, setup: Setup, rows: Dataset) -> ResponseBasis:
        periods = periods_of(rows)
        return periods if self.tied is None else self.tied.aligned(periods)

    def partial_likelihood(self, rows: Dataset) -> Family | None:
        if self.ties is None:
            return super().partial_likelihood(rows)
        return ProportionalHazards(replace(self.model, ties=self.ties), self.flow_terms)

    def as_fitted(self, rows: Dataset) -> tuple[Dataset, np.ndarray]:
        return super().as_fitted(rows) if self.tied is None else self.tied.as_intervals(rows)

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Censored:
        return super().likelihood(self.as_fitted(rows)[0], flexible, share)

    def designs(self, rows: Dataset, exact: bool = False) -> dict[str, DesignMatrix]:
        rows = self.as_fitted(rows)[0]
        if not self._shared:
            return super().designs(rows, exact)
        codes, count, found = self.flow_terms[0].codes(rows), self.flow_terms[0].count, {}
        for name, design in self._common.designs(rows, exact).items():
            shifts = Columns.dummies(codes if name in ("first", "entry") else 0 * codes - 1, count)
            found[name] = replace(design, blocks=(*design.blocks, shifts))
        return found

    def absorbed_columns(self, rows: Dataset, part: str = "location") -> list[Columns]:
        if self.partial_llf is None:
            return super().absorbed_columns(rows, part)
        return ProportionalHazards(self.model, self.flow_terms).absorbed_columns(rows)

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        if not self._shared:
            return super().distribution(rows, predictors, family_params)
        size = self.flow.shape.size
        common = self._common.distribution(rows, predictors, family_params[:, :size])
        levels = family_params[:, size:] @ self._level_rotation.T
        return shifted(common, levels[:, self.flow_terms[0].codes(rows), None])

    def perturbed(self, family_params: Tensor, steps: Tensor) -> Tensor:
        if not self._shared:
            return super().perturbed(family_params, steps)
        size, draws = self.flow.shape.size, family_params + steps
        draws[:, :size] = self._common.perturbed(family_params[:size], steps[:, :size])
        return draws

    def watched(
        self,
        distribution: PredictiveDistribution,
        rows: Dataset,
        family_params: Tensor,
        span: slice,
        tape: Tape,
    ) -> PredictiveDistribution:
        if not self._shared:
            return super().watched(distribution, rows, family_params, span, tape)
        size, nothing = self.flow.shape.size, torch.zeros(1, len(rows), 1, dtype=REAL)
        own, shifts = slice(span.start, span.start + size), slice(span.start + size, span.stop)
        common = self._common.watched(distribution, rows, family_params[:size], own, tape)
        columns = self._level_rotation[self.flow_terms[0].codes(rows)]
        return shifted(common, tape.watch(nothing, shifts, columns))

    @property
    def allows_ties(self) -> bool:
        return self.tied is not None

    def notes(self, encoder: Encoder) -> Iterator[str]:
        yield from super().notes(encoder)
        if self.partial_llf is not None:
            yield "Effects maximise the partial likelihood, and the baseline is fitted given them."
        if self._shared:
            yield "The strata's baseline hazards share one shape, and have shrunken levels."
        if self.tied is not None:
            yield "An event at a tied time is taken to have happened since the event time before."
        if isinstance(support := self.support, TimeChange):
            times = [f"{time:.4g}" for time in support.starts[1:]]
            yield f"The baseline hazard was found to jump at about {listing(times)}."

    def warnings(self, fit: FitState) -> Iterator[str]:
        yield from super().warnings(fit)
        rows = fit.sample.rows
        for term in (term for term in self.flow_terms if not (term.smooth or self._shared)):
            events = np.bincount(term.codes(rows).numpy(), np.isfinite(rows.outcomes.upper))
            if len(empty := np.flatnonzero(events == 0)):
                yield (
                    f"{term.label} has no event in {quoted([term.names[j] for j in empty], 5)}, so "
                    "the data say nothing of a baseline there. Merge strata, or use coxph."
                )


def _ties_method(encoder: Encoder) -> str:
    """Return Efron's method, in which a frequency weight counts as that many tied events."""
    return "efron" if encoder.sampled else "copies"


def _events(sample: Sample) -> float:
    ended = np.isfinite(sample.rows.outcomes.upper)
    return float(ended.sum() if sample.encoder.sampled else sample.rows.weights @ ended)


def _tied_times(sample: Sample) -> TiedTimes | None:
    encoder = sample.encoder  # a bound of the support is a point mass already
    return None if encoder.model.support else TiedTimes.of(sample.rows, encoder.sampled)


def _many(sample: Sample, strata: tuple[FlowTerm, ...]) -> bool:
    """Return whether a free baseline in each stratum would inflate the effects noticeably."""
    return math.prod(term.count for term in strata) - 1 > _MANY_STRATA * math.sqrt(_events(sample))


def _small(sample: Sample, flow_terms: tuple[FlowTerm, ...], events: float) -> bool:
    """Return whether there are only strata, that are too many or average fewer ``events``."""
    if len(flow_terms) != 1 or flow_terms[0].smooth or (count := flow_terms[0].count) == 1:
        return False
    return _events(sample) < events * count or count > _MOST_SHAPES


def _jumps(sample: Sample, flow_terms: tuple[FlowTerm, ...], location: Tensor) -> TimeChange | None:
    """Return the time change of the hazard's jumps, which only exact times can place."""
    model, rows = sample.encoder.model, sample.rows
    if model.support or Transformation.partial_likelihood_of(model, (), rows) is None:
        return None
    strata = strata_codes(tuple(term for term in flow_terms if not term.smooth), rows)
    return find_jumps(rows, location.numpy(), strata.numpy())


def _split_together(rows: Dataset) -> bool:
    """Return whether many rows enter at one time, where a covariate could stand in for a jump."""
    if (entry := rows.outcomes.entry) is None or not (late := entry > entry.min()).any():
        return False
    return bool(tally(entry[late], rows.weights[late])[1].max() > _SPLIT_SHARE * rows.weights.sum())


def _prefers_partial(sample: Sample, strata: tuple[FlowTerm, ...]) -> bool:
    """Return whether the partial likelihood is less biased than the full one, where that matters.

    The full one integrates random effects more accurately, and is faster for many rows.
    """
    encoder, rows, events = sample.encoder, sample.rows, _events(sample)
    count = math.prod(term.count for term in strata)
    random = [rows.factor(spec.arguments[0]) for spec in encoder.special if spec.traits.random]
    size = len(rows) if encoder.sampled else max(len(rows), rows.weights.sum())
    wide = any(spec.traits.enters == "columns" for spec in encoder.special)
    costly = random or size > (_ROWS_OF_WIDE_MODELS if wide else EXACT_ROWS)
    if costly and not (_many(sample, strata) or _split_together(rows)):
        return False
    if not events or sum(len(factor.levels) for factor in random) > MAX_COEFFICIENTS:
        return False
    if _tied_times(sample) is None:
        return True
    if any(spec.traits.varies for spec in encoder.special):  # whose periods must fit the intervals
        return False
    # Where a share q of a risk set has tied events, Efron's method multiplies a small effect by
    # (1 - q) log(1 - q)^2 / q^2.
    sets = risk_sets(rows, strata, "breslow")
    ended = sets.weights.numpy()
    q = (ended / sets.total(real(rows.weights)).numpy()).clip(1e-9, 1 - 1e-9)
    tied = (ended * events / ended.sum() - 1).clip(min=0)
    inflating = min(count, 1 + _MANY_STRATA * math.sqrt(events))  # more strata have shrunken levels
    return bool(tied @ (1 - (1 - q) * (np.log1p(-q) / q) ** 2) < _INFLATION * inflating)
