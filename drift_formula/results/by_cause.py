"""The results of ``Causes``: those of each cause's hazard, side by side under the cause's name."""

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from typing import Any, NoReturn, TypeVar

import pandas as pd

from drift_formula.data import Sample
from drift_formula.engine.device import on_cpu
from drift_formula.exceptions import FormulaError
from drift_formula.formula.spelling import listing
from drift_formula.inference.fitted_model import FittedModel
from drift_formula.inference.state import CausesState, State
from drift_formula.results import DriftResults

Table = TypeVar("Table", pd.Series, pd.DataFrame)


@on_cpu
class CausesResults(DriftResults):
    """A `DriftResults` whose coefficients and terms are named ``cause:name``."""

    _state: CausesState

    @cached_property
    def _causes(self) -> dict[str, DriftResults]:
        training, states = self._training, self._state.causes
        return {
            cause: DriftResults(self.model, state, training and training.of_cause(cause))
            for cause, state in states.items()
        }

    @cached_property
    def _described(self) -> State:
        return replace(self._state, causes={c: r._described for c, r in self._causes.items()})

    @property
    def _fit(self) -> NoReturn:
        raise ValueError("This needs one fit, and Causes has one for each cause.")

    @property
    def _fitted(self) -> FittedModel:
        causes = {cause: results._fitted for cause, results in self._causes.items()}
        first, encoder, training = next(iter(causes.values())), self._encoder, self._training
        return replace(
            first, results=self, encoder=encoder, training=training, fit=None, causes=causes
        )

    def _stacked(self, table: Callable[[DriftResults], Table]) -> Table:
        each = [
            table(results).add_prefix(f"{cause}:", axis=0)
            for cause, results in self._causes.items()
        ]
        return pd.concat(each)

    @property
    def thresholds(self) -> pd.Series:
        return self._stacked(lambda results: results.thresholds)

    @property
    def random_sd(self) -> pd.Series:
        return self._stacked(lambda results: results.random_sd)

    @cached_property
    def llf(self) -> float:
        return sum(r.llf for r in self._causes.values()) if self._llf is None else self._llf

    @property
    def converged(self) -> bool:
        return all(results.converged for results in self._causes.values())

    def check_proportionality(self) -> pd.DataFrame:
        return self._stacked(DriftResults.check_proportionality)

    def partial_effect(self, term: str, *arguments: Any, **options: Any) -> pd.DataFrame:  # type: ignore[override]
        results, own = self._of_term(term)
        return results.partial_effect(own, *arguments, **options)

    def random_cov(self, term: str | None = None) -> pd.DataFrame:
        results, own = self._of_term(term)
        return results.random_cov(own)

    def random_effects(self, term: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        results, own = self._of_term(term)
        return results.random_effects(own, alpha)

    def _of_term(self, term: str | None) -> tuple[DriftResults, str]:
        for cause, results in self._causes.items():
            if str(term).startswith(f"{cause}:"):
                return results, str(term)[len(cause) + 1 :]
        raise FormulaError(
            f"{term!r} names no cause. The terms are {listing(list(self._state.tests), 20)}."
        )

    def _log_likelihoods(self, newdata: Any, uncertainty: bool) -> tuple[Any, Any]:
        each = [r._log_likelihoods(newdata, uncertainty) for r in self._causes.values()]
        return each[0][0], sum(values for _, values in each)

    def residuals(self, kind: str = "quantile", newdata: Any = None, *, seed: int = 0) -> Any:
        each = {c: r.residuals(kind, newdata, seed=seed) for c, r in self._causes.items()}
        if kind != "schoenfeld":
            return pd.DataFrame(each).rename_axis(columns="cause")
        return pd.concat(each, names=["cause"])


def results_of(
    model: Any, state: State, training: Sample | None, llf: float | None = None
) -> DriftResults:
    kind = CausesResults if isinstance(state, CausesState) else DriftResults
    return kind(model, state, training, llf)
