"""What every group of the results' methods stands on."""

from dataclasses import replace
from functools import cached_property
from typing import Any

from drift_formula.data import Dataset, Encoder, Sample, require_rows
from drift_formula.fitting.fit import Fit
from drift_formula.inference.contributions import describe_contributions
from drift_formula.inference.fitted_model import FittedModel
from drift_formula.inference.state import State
from drift_formula.inference.views import TermView
from drift_formula.results.disclosure import without_quantiles, without_rows
from drift_formula.results.saved_results import describe
from drift_formula.storage.pickling import CopiedWhole


class Fitted(CopiedWhole):
    """``_llf`` is given for results that were loaded, which may have no rows to compute it from."""

    model: Any
    _state: State
    _training: Sample | None
    _llf: float | None

    def __init__(
        self, model: Any, state: State, training: Sample | None = None, llf: float | None = None
    ) -> None:
        vars(self).update(model=model, _state=state, _training=training, _llf=llf)

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError("Results cannot be changed. Fit the model again.")

    @property
    def _fit(self) -> Fit:
        return self._state.fit

    @property
    def _encoder(self) -> Encoder:
        return self._state.encoder

    @property
    def _sample(self) -> Sample:
        return require_rows(self._training)

    @cached_property
    def _described(self) -> State:
        """The state with its terms' contributions, unless an old file has no rows to give them."""
        state = self._state
        if state.contributions is not None or self._training is None:
            return state
        found = describe_contributions(state.fit, state.encoder, self._training.rows)
        return replace(state, contributions=found)

    @property
    def _views(self) -> dict[str, TermView]:
        return self._state.views

    @property
    def _fitted(self) -> FittedModel:
        encoder, options = self._encoder, dict(self._state.options)
        scales = {part: self._fit.family.effect_scale(encoder, part) for part in encoder.parts}
        return FittedModel(self, encoder, self._training, options, self._views, scales, self._fit)

    def _rows(self, newdata: Any, response: bool = False) -> Dataset:
        return self._sample.rows if newdata is None else self._encoder.encode(newdata, response)


def state_of(results: object) -> State:
    if not isinstance(results, Fitted):
        raise TypeError(f"Expected the results of drift, not {type(results).__name__}.")
    return results._state


def description_of(results: Fitted, llf: float, data: bool) -> dict[str, Any]:
    """What ``results.save`` writes."""
    if data:
        frame = results._sample.read_columns(*results._state.design_columns)
        return describe(results._described, llf, frame)
    state = without_rows(results._described, results._training)
    return without_quantiles(describe(state, llf, None))
