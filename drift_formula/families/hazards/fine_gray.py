"""Fine and Gray's model: proportional hazards for one cause's cumulative incidence."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from drift_formula.data import Dataset, Encoder
from drift_formula.data.rounding import tied_together
from drift_formula.engine.objective import Objective
from drift_formula.engine.row_sum import RowSum
from drift_formula.engine.survival.subdistribution import FEWEST_ROWS, Subdistribution
from drift_formula.families.family import Ratio
from drift_formula.families.hazards.proportional_hazards import ProportionalHazards


@dataclass(frozen=True)
class FineGray(ProportionalHazards):
    """Its distribution is that of the time to the cause, which is infinite after any other."""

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
            "Censoring is taken to depend on no covariate but strata, and on those only if they "
            f"average {FEWEST_ROWS} rows. The weighted partial likelihood has no AIC."
        )
