"""What every group of the results' methods stands on."""

from typing import Any

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.fitting.fit import Fit
from drift_formula.inference.coefficients import effect_scale
from drift_formula.inference.state import State
from drift_formula.inference.views import TermView


class Fitted:
    """``_llf`` is given for results that were loaded, which may have no rows to compute it from."""

    model: Any
    _state: State
    _llf: float | None

    def __init__(self, model: Any, state: State, llf: float | None = None) -> None:
        vars(self).update(model=model, _state=state, _llf=llf)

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
        return self.model._sample

    @property
    def _views(self) -> dict[str, TermView]:
        return self._state.views

    @property
    def _options(self) -> dict[str, Any]:
        return dict(self._state.options)

    def _effect_scale(self, part: str) -> str:
        return effect_scale(self._fit, self._encoder, part)

    def _rows(self, newdata: Any, response: bool = False) -> Dataset:
        return self._sample.rows if newdata is None else self._encoder.encode(newdata, response)
