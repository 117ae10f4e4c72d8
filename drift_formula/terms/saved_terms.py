"""The saved forms that several terms share. Each kind's own is ``SAVED`` in its module."""

from collections.abc import Iterable
from importlib import import_module
from typing import Any

from drift_formula.engine.design.layout import written_part
from drift_formula.engine.neural_network import Perceptron
from drift_formula.flows.flow import QUANTILE_SCALE
from drift_formula.formula.term_kinds import ALL_KINDS, LINEAR
from drift_formula.storage.forms import (
    KNOWN,
    PLAIN,
    TENSOR,
    Derived,
    Each,
    Fields,
    Form,
    Known,
    OneOf,
    look_up,
    plain,
    tensors,
)
from drift_formula.terms.basis import HiddenLayer, MarginalBasis, NetworkFeatures, Splines
from drift_formula.terms.inputs import Inputs
from drift_formula.terms.learnt_units import LearntUnits, TrainedSurface
from drift_formula.terms.linear import Intercept, Linear
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.smooth import Smooth
from drift_formula.terms.term import Intercepts

# A term's form knows the ``part`` that it stands in, and the formula's ``spec`` of it.
ARGUMENTS = Derived(lambda known: known["spec"].arguments)
ARGUMENT = Derived(lambda known: known["spec"].arguments[0])

MISSING_KIND = "missing_level"
_ORDINARY = {
    Intercept.saved_as: Fields(Intercept, label=KNOWN),
    LINEAR.name: Fields(Linear, label=KNOWN, part=KNOWN, names=PLAIN, centre=TENSOR, spread=TENSOR),
}


class Terms(Form):
    """The saved form of a part's terms.

    A flow term is saved as `Intercepts`, unless these are the terms ``of_flow``.
    """

    def __init__(self, of_flow: bool = False) -> None:
        self.of_flow = of_flow

    def form(self, kind: str) -> Form:
        if kind in _ORDINARY:
            return _ORDINARY[kind]
        if kind == MISSING_KIND:
            return import_module(f"{__package__}.{kind}").SAVED
        traits = look_up(ALL_KINDS, kind)
        form = import_module(f"{__package__}.{traits.module}").SAVED
        if traits.enters != "flow" or self.of_flow:
            return form
        return Fields(Intercepts, label=KNOWN, varying=form, **tensors("contrasts", "roughness"))

    def write(self, value: Any, known: Known) -> Any:
        specs, stored = _specs(known, (term.label for term in value)), []
        for term in value:
            kind = term.saved_as or specs[term.label].kind
            stored.append({"kind": kind, "label": term.label} | self.form(kind).write(term, known))
        return tuple(stored)

    def read(self, stored: Any, known: Known) -> Any:
        specs, terms = _specs(known, (each["label"] for each in stored)), []
        for rest in map(dict, stored):
            kind, label = rest.pop("kind"), rest.pop("label")
            given = {**known, "label": label, "spec": specs.get(label), "part": _part(known)}
            terms.append(self.form(kind).read(rest, given))
        return tuple(terms)


def _part(known: Known) -> str:
    return written_part(known.get("part", "location"))


def _specs(known: Known, labels: Iterable[str]) -> dict[str, Any]:
    parts = known["data"].parts
    shared = [spec for spec in parts["location"].terms if spec.traits.enters == "flow"]
    part = parts[_part(known)].with_selected(labels)
    return {spec.label: spec for spec in (*shared, *part.terms)}


PREDICTOR = Fields(Predictor, terms=Terms(), **plain("unit", "offsets", "offset_centre"))
INPUTS = Fields(
    Inputs, arguments=ARGUMENTS, spacings=Each(QUANTILE_SCALE).at("quantile_scales"), gaps=PLAIN
)
PERCEPTRON = Fields(Perceptron, weights=Each(TENSOR), biases=Each(TENSOR), activation=PLAIN)

_FEATURES = OneOf(
    hidden_layer=Fields(HiddenLayer, **tensors("centres", "widths", "amplitudes"), cyclic=PLAIN),
    perceptron=Fields(NetworkFeatures, network=PERCEPTRON, cyclic=PLAIN),
    splines=Fields(Splines, **plain("knots", "degree", "cyclic")),
)
_MARGINAL_BASIS = Fields(
    MarginalBasis,
    spacing=QUANTILE_SCALE.at("quantile_scale"),
    features=_FEATURES,
    **tensors("projection", "roughness", "slopes"),
)
_LEARNT = OneOf(
    units=Fields(LearntUnits, **tensors("forms", "settings", "heights"), cyclic=PLAIN),
    networks=Fields(
        TrainedSurface, networks=Each(_FEATURES), output=TENSOR, width=Derived(lambda _: 1)
    ),
)
SMOOTH = Fields(
    Smooth,
    label=KNOWN,
    arguments=ARGUMENTS,
    by=Derived(lambda known: known["spec"].by),
    shape=Derived(lambda known: known["spec"].shape),
    **plain("level", "shrink_lines", "by_size"),
    margins=Each(_MARGINAL_BASIS),
    own=TENSOR.at("kept"),
    **tensors("lower", "overlap"),
    learnt=_LEARNT,
)
