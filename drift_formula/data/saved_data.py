"""How the model, the formula and the encoder are stored in a saved file."""

from dataclasses import dataclass
from typing import Any

import pandas as pd

from drift_formula.data.columns import Column
from drift_formula.data.encoder import Encoder
from drift_formula.data.history import SeriesEnd
from drift_formula.data.model_matrix import FactorCoding, LinearTerm
from drift_formula.data.response import ResponseCoding
from drift_formula.data.sample import Sample
from drift_formula.data.scaling import Scaling
from drift_formula.data.series import TimeAxis
from drift_formula.exceptions import FormulaError
from drift_formula.formula.from_torch import TorchModel
from drift_formula.formula.models import MODELS, ModelSpec, distribution_of
from drift_formula.formula.spec import Formula, Part, ResponseSpec, TermSpec
from drift_formula.storage.forms import (
    KNOWN,
    PLAIN,
    Derived,
    Each,
    Fields,
    Form,
    Known,
    look_up,
    plain,
)

_NAMED_MODEL = Fields(
    ModelSpec,
    **plain("name", "family", "base", "flow", "outcome", "sign", "order", "units", "support"),
    **plain("ties", "cause", "zero", "power"),
    # These do not affect a fitted model's predictions, so they are looked up rather than saved.
    takes=Derived(lambda known: look_up(MODELS, known["name"]).takes),
    free_flow=Derived(lambda known: MODELS[known["name"]].free_flow),
    method=Derived(lambda known: MODELS[known["name"]].method),
    distribution=Derived(
        lambda known: distribution_of(
            known["name"], known["family"], known["base"], known.get("power")
        )
    ),
    title=Derived(lambda known: MODELS[known["name"]].title),
)


class _Model(Form):
    """A row of the table of models, or only the call of `family`, which `load` must be given."""

    def write(self, value: ModelSpec, known: Known) -> Any:
        if isinstance(value, TorchModel):
            return {"made_by": repr(value)}
        return _NAMED_MODEL.write(value, known)

    def read(self, stored: Any, known: Known) -> ModelSpec:
        if "made_by" not in stored:
            return _NAMED_MODEL.read(stored, known)
        if repr(given := known.get("given_family")) != stored["made_by"]:
            other = "" if given is None else f", and not with {given!r}"
            raise FormulaError(
                f"The model was fitted with {stored['made_by']:.200}{other}. A file holds no code, "
                "so pass that to load as family=."
            )
        return known["given_family"]


MODEL = _Model()
_OPTIONS = plain("by", "period", "k", "units", "activation", "dropout", "net", "lags", "tensor")
_OPTIONS |= plain("slopes", "intercept", "correlated", "most", "shape", "numeric_by", "steps")
_TERM = Fields(TermSpec, **plain("label", "kind", "arguments"), **_OPTIONS)
_TERM.forms["lag_inputs"] = Each(_TERM)
_PART = Fields(Part, **plain("linear", "labels", "intercept"), special=Each(_TERM))
FORMULA = Fields(
    Formula,
    text=PLAIN,
    response=Fields(ResponseSpec, **plain("label", "kind", "arguments", "censoring")),
    parts=Each(_PART),
    model=KNOWN,
)

_COLUMN = Fields(Column, **plain("kind", "levels", "ordered", "zone", "shape"))
_CLOCK = Fields(
    TimeAxis, **plain("name", "unit", "step", "last", "period", "calendar"), column=_COLUMN
)
_RESPONSE = Fields(
    ResponseCoding,
    **plain("levels", "event", "zero_bound", "causes", "negative"),
    transforms=PLAIN.at("states"),
)
DATA = Fields(
    Encoder,
    model=KNOWN,
    formula=KNOWN,
    context=KNOWN,
    **plain("weights", "weight_type", "time", "variables", "references", "notes", "column_notes"),
    **plain("dotted", "missing", "incomplete", "series"),
    columns=Each(_COLUMN).at("schema"),
    response=_RESPONSE.at("coding"),
    transforms=PLAIN.at("states"),
    factors=Each(Fields(FactorCoding, **plain("levels", "contrast", "base", "shares", "closed"))),
    linear=Each(Each(Fields(LinearTerm, **plain("label", "names", "products")))),
    tail=Fields(SeriesEnd, clock=_CLOCK, **plain("values", "names", "lasts")),
    scaling=Fields(
        Scaling,
        **plain("expression", "window", "logarithmic", "counts", "centred"),
        **plain("powers", "floor", "ratio", "slopes", "terms", "precision"),
    ),
)

# The sections that every saved file starts with.
SECTIONS: dict[str, Form] = {"model": MODEL, "formula": FORMULA, "data": DATA, "rows": PLAIN}


@dataclass(frozen=True)
class Saved:
    """The sections of every saved file. ``rows`` is None unless it was saved with ``data=True``."""

    model: ModelSpec
    formula: Formula
    data: Encoder
    rows: pd.DataFrame | None

    def sample(self) -> Sample | None:
        return None if self.rows is None else Sample.restored(self.rows, self.data)
