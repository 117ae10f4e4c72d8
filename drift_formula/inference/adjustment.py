"""Notes on what each term is adjusted for, which bears on how its effect is read."""

from collections.abc import Iterator

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import written_part
from drift_formula.fitted.model import FittedModel
from drift_formula.terms.deep import Deep

CONDITIONAL = "A main effect holds where what it interacts with is 0 or at its reference level."


def has_conditional_effects(encoder: Encoder) -> bool:
    """Return whether some effect is conditional on the reference point of an interaction."""
    dummies = all(coding.base is not None for coding in encoder.factors.values())
    parts = ([*map(set, part.linear)] for part in encoder.parts.values())
    return dummies and any(a < b for terms in parts for b in terms if len(b) > 1 for a in terms)


def adjustment_notes(fit: FittedModel, encoder: Encoder) -> Iterator[str]:
    """Yield a note for each network on how the terms beside it were adjusted for its inputs."""
    for spec in (spec for spec in encoder.special if spec.traits.enters == "residuals"):
        if fit.joint is None:
            yield f"{spec.label} did not improve the fit to held-out rows, and is left out."
        else:
            yield (
                f"{spec.label} raises the mean log-likelihood of held-out rows by "
                f"{fit.joint.gain:.2g}. It changes predictions and their contrasts. The "
                "coefficients and partial effects are those of the model without it."
            )
    for placed in () if fit.method == "adam" else fit.layout:
        if not isinstance(network := placed.term, Deep):
            continue
        part = written_part(placed.part)
        terms = (spec for spec in encoder.parts[part].terms if spec.label != network.label)
        others = [spec for spec in terms if spec.traits.enters == "columns"]
        inputs = {*encoder.columns(part, network.label)}
        if not network.gain:
            note = f"{placed.name} did not improve the fit to held-out rows, and is left out."
        else:
            note = f"{placed.label} has no test of its own."
        if others and (network.gain or network.controls):
            note += (
                f" The other terms of the {part} are adjusted for its inputs, by "
                "cross-fitting and an orthogonal score, so their standard errors allow for the "
                "network being estimated."
            )
        if network.gain and any({*encoder.reads(*s.expressions)} <= inputs for s in others):
            note += " A term whose variables it also reads shows their average effect."
        yield note
