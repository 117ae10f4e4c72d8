"""Cox's model with its partial likelihood, and a step baseline for predictions."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

import numpy as np
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.data.rounding import tied_ranks
from drift_formula.distributions.support import EventTimes, Support
from drift_formula.engine.objective import Objective
from drift_formula.engine.row_sum import Predictors, RowSum
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood
from drift_formula.engine.survival.risk_sets import RiskSets
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import FitState, Ratio, Setup
from drift_formula.families.hazards.distribution import NO_DENSITY, NO_MEAN, Stepped
from drift_formula.families.hazards.step_baseline import SAVED_BASELINE, StepBaseline, last_times
from drift_formula.families.hazards.stratified import Stratified, strata_codes
from drift_formula.families.varying_effects import periods_of
from drift_formula.flows.response_basis import ResponseBasis
from drift_formula.storage.forms import PLAIN, Form
from drift_formula.terms.term import FlowTerm


def risk_sets(rows: Dataset, strata: tuple[FlowTerm, ...], ties: str) -> RiskSets:
    """An event that is known only to lie before a time counts at that time."""
    response, codes = rows.outcomes, strata_codes(strata, rows).expand(len(rows)).numpy()
    event = np.isfinite(response.upper)
    time = np.where(event, response.upper, np.nan_to_num(response.lower, neginf=0))
    times, ranks = tied_ranks(time if response.entry is None else np.append(time, response.entry))
    entered = None if response.entry is None else ranks[len(time) :]
    return RiskSets.of(times, entered, ranks[: len(time)], event, codes, rows.weights, ties)


@dataclass(frozen=True)
class ProportionalHazards(Stratified):
    """``baseline`` is None until the coefficients are known."""

    saved: ClassVar[dict[str, Form]] = Stratified.saved | {
        "baseline": SAVED_BASELINE,
        "sampled": PLAIN,
    }
    follows: ClassVar[str] = "location"
    quantities: ClassVar[tuple[str, ...] | None] = (
        *("median", "quantile", "cdf", "survival", "cumhazard", "rmst", "incidence"),
    )
    baseline: StepBaseline | None = None
    sampled: bool = False

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        return Setup(cls(sample.encoder.model, flow_terms, sampled=sample.encoder.sampled))

    def response_basis(self, setup: Setup, rows: Dataset) -> ResponseBasis:
        return periods_of(rows)

    def _sets(self, rows: Dataset) -> RiskSets:
        return risk_sets(rows, self.flow_terms, str(self.model.ties))

    def objective(self, rows: Dataset, independent: RowSum) -> Objective:
        sets = self._sets(rows).to(independent.weights.device)
        return PartialLikelihood(independent, sets)

    def fitted(self, rows: Dataset, objective: Objective, theta: Tensor) -> "ProportionalHazards":
        partial = getattr(objective, "split", objective)
        assert isinstance(partial, PartialLikelihood)
        strata = strata_codes(self.flow_terms, rows).expand(len(rows)).numpy()
        ends = last_times(strata, rows.outcomes.lower)
        return replace(self, baseline=StepBaseline.of(partial.at(theta), theta, ends, self.sampled))

    def unit(self, part: str) -> float:
        return -1.0 if part == "location" else 1.0

    @cached_property
    def _event_times(self) -> np.ndarray:
        return np.empty(0) if self.baseline is None else np.unique(self.baseline.times.numpy())

    @property
    def support(self) -> Support:
        return EventTimes(-math.inf if (self._event_times[:1] < 0).any() else 0.0)

    def conditional(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        assert self.baseline is not None
        strata = strata_codes(self.flow_terms, rows)
        hazards = self.baseline.cumulative(family_params)
        return Stepped(self.support, predictors, self.baseline, self._event_times, strata, *hazards)

    def watched(
        self,
        distribution: PredictiveDistribution,
        rows: Dataset,
        family_params: Tensor,
        span: slice,
        tape: Tape,
    ) -> PredictiveDistribution:
        assert isinstance(distribution, Stepped)
        tape.steps = self.baseline
        return replace(distribution, tape=tape)

    def refusal(self, quantity: str) -> str:
        if quantity == "mean":
            return NO_MEAN
        return NO_DENSITY if quantity in ("density", "hazard") else super().refusal(quantity)

    @property
    def description(self) -> str:
        return f"partial likelihood, {str(self.model.ties).capitalize()}'s ties"

    def location_effect(self, encoder: Encoder) -> str:
        return "log hazard ratio"

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        return {"hazard ratio": Ratio()}

    def notes(self, encoder: Encoder) -> Iterator[str]:
        yield "A positive effect raises the hazard, and so shortens the time."
        if self.sampled:
            return
        yield "The log-likelihood is the partial one, and the BIC counts events."
        if encoder.weights and self.model.ties == "efron":
            yield (
                "In Efron's ties a weighted row is one tied event, as in R. With "
                'ties="breslow", weight 2 is exactly the row twice.'
            )

    def cautions(self, fit: FitState) -> Iterator[str]:
        rows = fit.sample.rows
        codes = strata_codes(self.flow_terms, rows).expand(len(rows)).numpy()
        events = np.bincount(codes, rows.outcomes.observed)
        yield from self.uninformative(events == 0, "no event")
        yield from self.uninformative(
            (events > 0) & (np.bincount(codes, rows.weights) == 1), "one row"
        )
