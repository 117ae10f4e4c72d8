"""Conditional logistic regression, in which each stratum's intercept cancels."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NoReturn

import numpy as np
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.distributions.support import Levels, Support
from drift_formula.engine.device import real
from drift_formula.engine.objective import Objective
from drift_formula.engine.row_sum import Predictors, RowSum
from drift_formula.engine.survival.conditional_logit import ConditionalLogit, RootsOfUnity
from drift_formula.exceptions import DataError
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Setup
from drift_formula.families.hazards.proportional_hazards import Stratified, strata_codes
from drift_formula.families.reporting import FitState, Ratio
from drift_formula.limits import check_cells
from drift_formula.terms.term import FlowTerm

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
