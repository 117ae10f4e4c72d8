"""Cox, Fine-Gray and conditional logistic regression, in which the baseline cancels."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.data.rounding import tied_ranks, tied_together
from drift_formula.distributions.support import EventTimes, Levels, Support
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import real, whole
from drift_formula.engine.objective import Objective
from drift_formula.engine.row_sum import Likelihood, Predictors, RowSum
from drift_formula.engine.survival.conditional_logit import ConditionalLogit, RootsOfUnity
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood
from drift_formula.engine.survival.risk_sets import RiskSets
from drift_formula.engine.survival.subdistribution import FEWEST_ROWS, Subdistribution
from drift_formula.engine.tape import Tape
from drift_formula.exceptions import DataError
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family, Setup
from drift_formula.families.family_params import intercept_and_dummies
from drift_formula.families.hazards import step_baseline
from drift_formula.families.hazards.distribution import (
    NO_DENSITY,
    NO_MEAN,
    StepBaselineDistribution,
)
from drift_formula.families.hazards.shared_errors import SharedGradients
from drift_formula.families.hazards.step_baseline import SAVED_BASELINE, StepBaseline, last_times
from drift_formula.families.reporting import FitState, Ratio
from drift_formula.families.varying_effects import periods_of
from drift_formula.flows.response_basis import ResponseBasis
from drift_formula.formula.spelling import quoted
from drift_formula.limits import check_cells
from drift_formula.storage.forms import PLAIN, Form
from drift_formula.terms.saved_terms import Terms
from drift_formula.terms.term import FlowTerm

# With more strata, their indicators are left out of the collinearity check, which is quadratic.
_MOST_CHECKED_STRATA = 1000


_STEP_QUANTITIES = ("median", "quantile", "cdf", "survival", "cumhazard", "rmst", "incidence")


def strata_codes(terms: tuple[FlowTerm, ...], rows: Dataset) -> Tensor:
    """Return each row's stratum, which is 0 in a model without strata."""
    return terms[0].codes(rows) if terms else torch.zeros(1, dtype=torch.int64).expand(len(rows))


def risk_sets(rows: Dataset, strata: tuple[FlowTerm, ...], ties: str) -> RiskSets:
    """Return the rows' risk sets. A left-censored event is counted at its upper bound."""
    response, codes = rows.outcomes, strata_codes(strata, rows).numpy()
    event = np.isfinite(response.upper)
    time = np.where(event, response.upper, np.nan_to_num(response.lower, neginf=0))
    times, ranks = tied_ranks(time if response.entry is None else np.append(time, response.entry))
    entered = None if response.entry is None else ranks[len(time) :]
    return RiskSets.of(times, entered, ranks[: len(time)], event, codes, rows.weights, ties)


@dataclass(frozen=True)
class Stratified(Family):
    """Base class of the partial and conditional likelihoods, which compare rows within strata.

    Each stratum's baseline cancels from the likelihood, so there is no intercept and the strata
    cost no coefficients.
    """

    saved: ClassVar[dict[str, Form]] = {"flow_terms": Terms(of_flow=True)}
    collinearity: ClassVar[str] = (
        "within each risk set or matched set, they are constant or collinear with earlier terms"
    )
    flow_terms: tuple[FlowTerm, ...] = ()

    def partial_likelihood(self, rows: Dataset) -> Family:
        return self

    @classmethod
    def intercepts(cls, encoder: Encoder) -> dict[str, bool]:
        return {"location": False, "scale": False}

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        """Return a placeholder, because no row has a likelihood of its own."""
        return Likelihood()

    def absorbed_columns(self, rows: Dataset, part: str = "location") -> list[Columns]:
        few = (term for term in self.flow_terms if term.count <= _MOST_CHECKED_STRATA)
        return intercept_and_dummies(few, rows)

    @property
    def absorbs_intercept(self) -> bool:
        return True

    def uninformative(self, marked: np.ndarray, lack: str) -> Iterator[str]:
        """Yield a warning that names the ``marked`` strata, which have the stated ``lack``."""
        if not marked.any():
            return
        for term in self.flow_terms:
            names = quoted([term.names[j] for j in np.flatnonzero(marked)], 5)
            yield (
                f"{marked.sum():,} of the {term.count:,} strata of {term.label} "
                f"{'has' if marked.sum() == 1 else 'have'} {lack}, and so no information on the "
                f"effects: {names}."
            )


@dataclass(frozen=True)
class ProportionalHazards(Stratified):
    """Cox regression by partial likelihood.

    Attributes
    ----------
    baseline : StepBaseline, optional
        The baseline hazard, which is None until the coefficients have been estimated.
    sampled : bool
        Whether the weights are sampling weights.
    """

    saved: ClassVar[dict[str, Form]] = Stratified.saved | {
        "baseline": SAVED_BASELINE,
        "sampled": PLAIN,
    }
    baseline_block: ClassVar[str] = "location"
    quantities: ClassVar[tuple[str, ...] | None] = _STEP_QUANTITIES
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
        partial, _ = objective.by_episode()
        assert isinstance(partial, PartialLikelihood)
        strata = strata_codes(self.flow_terms, rows).numpy()
        ends = last_times(strata, rows.outcomes.lower)
        return replace(self, baseline=StepBaseline.of(partial.at(theta), theta, ends, self.sampled))

    def coarsened(self, covariance: Tensor) -> tuple[Family, float]:
        assert self.baseline is not None
        coarse = step_baseline.coarsened(self.baseline, covariance)
        change = step_baseline.change_of_standard_errors(self.baseline, coarse, covariance)
        return replace(self, baseline=coarse), change

    def unit(self, part: str) -> float:
        return -1.0 if part == "location" else 1.0

    @cached_property
    def _event_times(self) -> np.ndarray:
        return np.empty(0) if self.baseline is None else np.unique(self.baseline.times.numpy())

    @property
    def support(self) -> Support:
        return EventTimes(-math.inf if (self._event_times[:1] < 0).any() else 0.0)

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        assert self.baseline is not None
        # One code for all rows lets them share their look-ups in the baseline.
        strata = self.flow_terms[0].codes(rows) if self.flow_terms else whole([0])
        hazards = self.baseline.cumulative(family_params)
        return StepBaselineDistribution(
            self.support, predictors, self.baseline, self._event_times, strata, *hazards
        )

    def watched(
        self,
        distribution: PredictiveDistribution,
        rows: Dataset,
        family_params: Tensor,
        span: slice,
        tape: Tape,
    ) -> PredictiveDistribution:
        assert isinstance(distribution, StepBaselineDistribution)
        tape.steps = steps = self.baseline
        if steps is not None and steps.shared is not None:
            tape.shared = SharedGradients(steps.shared, steps.strata, steps.variances)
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
        yield "The log-likelihood is partial, and the BIC uses the number of events."
        if encoder.weights and self.model.ties == "efron":
            yield (
                "With Efron's method a weighted row counts as one tied event, as in R. With "
                'ties="breslow", a weight of 2 is the same as repeating the row.'
            )

    def warnings(self, fit: FitState) -> Iterator[str]:
        rows = fit.sample.rows
        codes = strata_codes(self.flow_terms, rows).numpy()
        events = np.bincount(codes, rows.outcomes.observed)
        yield from self.uninformative(events == 0, "no event")
        yield from self.uninformative(
            (events > 0) & (np.bincount(codes, rows.weights) == 1), "one row"
        )


@dataclass(frozen=True)
class FineGray(ProportionalHazards):
    """Fine-Gray regression: proportional subdistribution hazards for one cause.

    Its distribution is that of the time to this cause, which is infinite after any competing event.
    """

    needs_sandwich: ClassVar[bool] = True
    quantities: ClassVar[tuple[str, ...] | None] = ("incidence", "cumhazard")
    default_quantity: ClassVar[str] = "incidence"

    def refusal(self, quantity: str) -> str:
        return (
            f"{self.model.name} models the incidence of cause {self.model.cause} alone, so it has "
            f'no {quantity}. Ask for which="incidence", or fit a hazard for each cause with coxph.'
        )

    def objective(self, rows: Dataset, independent: RowSum) -> Objective:
        response, sets = rows.outcomes, self._sets(rows)
        censored = np.asarray(response.cause) == 0
        return Subdistribution.of(independent, sets, tied_together(response.lower), censored)

    @property
    def description(self) -> str:
        return f"subdistribution hazard of cause {self.model.cause}"

    def location_effect(self, encoder: Encoder) -> str:
        return "log subdistribution hazard ratio"

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        return {"subdistribution hazard ratio": Ratio()}

    def notes(self, encoder: Encoder) -> Iterator[str]:
        yield f"A positive effect raises the cumulative incidence of cause {self.model.cause}."
        yield (
            "Censoring is assumed to depend on no covariate but strata, and on those only if they "
            f"average {FEWEST_ROWS} rows. The weighted partial likelihood has no AIC."
        )


_NO_PROBABILITY = (
    "A conditional likelihood leaves out each stratum's intercept, so it cannot predict "
    'probabilities. predict(which="location") gives log odds that compare observations within a '
    "stratum. For probabilities, use logit with re()."
)


class LocationOnly(PredictiveDistribution):
    """Linear predictors without a baseline. Asking them for a probability raises an error."""

    def latent(self, *given: Any, **named: Any) -> NoReturn:
        raise ValueError(_NO_PROBABILITY)

    at_latent = log_densities = moments = latent
    link = property(latent)


@dataclass(frozen=True)
class MatchedSets(Stratified):
    """Conditional logistic regression, with the exact likelihood of each matched set."""

    quantities: ClassVar[tuple[str, ...] | None] = ()
    default_quantity: ClassVar[str] = "location"
    strata_verb: ClassVar[str] = "matched"

    def refusal(self, quantity: str) -> str:
        return _NO_PROBABILITY

    @property
    def learns_from_events(self) -> bool:
        return True

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        family, rows = cls(sample.encoder.model, flow_terms), sample.rows
        if (rows.weights != rows.weights.round()).any():
            raise DataError(
                f"The weights in {sample.encoder.weights!r} are not whole numbers, and "
                f"{family.model.name} counts the rows and the cases of each stratum."
            )
        if family._concordant(rows).all():
            raise DataError(
                f"No stratum of {flow_terms[0].label} has both a case and a control, so there is "
                "nothing to compare. Check that it names the matched sets."
            )
        return Setup(family)

    def _concordant(self, rows: Dataset) -> np.ndarray:
        """Return, for each stratum, whether it has only cases or only controls."""
        codes = strata_codes(self.flow_terms, rows).numpy()
        return np.bincount(codes, rows.outcomes.value) % np.bincount(codes) == 0

    def objective(self, rows: Dataset, independent: RowSum) -> Objective:
        cases, weights = real(rows.outcomes.value).to(independent.weights), independent.weights
        sets = strata_codes(self.flow_terms, rows).to(weights.device)
        what = f"The exact likelihood of {self.model.name}"
        counts = RootsOfUnity.needed(sets, cases, weights)
        # About 20 numbers are held for each pair of a row and a root of unity.
        check_cells(len(rows), 20 * int(counts[sets].double().mean().ceil()), what)
        check_cells(int(counts.sum()), 4 * independent.layout.size, what)
        return ConditionalLogit(independent, cases, RootsOfUnity.of(sets, cases, weights))

    @property
    def support(self) -> Support:
        return Levels(2)

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        return LocationOnly(self.support, predictors)

    @property
    def description(self) -> str:
        return "exact conditional likelihood"

    def location_effect(self, encoder: Encoder) -> str:
        return "log odds ratio"

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        return {"odds ratio": Ratio()}

    def notes(self, encoder: Encoder) -> Iterator[str]:
        yield "Effects compare observations within a stratum. The log-likelihood is conditional."

    def warnings(self, fit: FitState) -> Iterator[str]:
        yield from self.uninformative(
            self._concordant(fit.sample.rows), "only cases or only controls"
        )
