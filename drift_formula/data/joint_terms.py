"""The terms that ``joint`` implies, so that the other terms are adjusted for its variables.

``joint`` itself learns only from residuals, and so would leave every coefficient confounded.
"""

from dataclasses import replace

from drift_formula.data.dataset import Factor
from drift_formula.data.dot_terms import ColumnProfile
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.table import Table
from drift_formula.distributions.parameters import WEAK
from drift_formula.formula.expansion import DOT
from drift_formula.formula.expressions import display
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.spec import Formula, Part, TermSpec
from drift_formula.formula.spelling import listing
from drift_formula.formula.term_kinds import KINDS, LINEAR, SMOOTH_STRATA

_CURVE = next(kind.name for kind in KINDS.values() if kind.curve)
_DOT_TERM = TermSpec(f"{_CURVE}({DOT})", _CURVE, (DOT,))


def with_joint_effects(
    formula: Formula, model: ModelSpec, table: Table
) -> tuple[Formula, list[str]]:
    """Return the formula with a location term for each variable of ``joint``, and a note on them.

    A variable that has none gets the term that ``nb(.)`` would give it. An odds or hazard ratio is
    also biased if the baseline's shape depends on that variable, so beside such ratios the baseline
    changes smoothly with it.
    """
    part = formula.location
    joint = next((spec for spec in part.special if spec.traits.enters == "residuals"), None)
    if joint is None:
        return formula, []
    others = [spec for spec in part.terms if spec is not joint and spec.traits.enters != "offset"]
    read = set(table.reads(*(x for spec in others for x in spec.expressions)))
    lacking = [x for x in joint.arguments if not set(table.reads(x)) <= read]
    effects = [term for x in lacking if (term := _main_effect(x, table))]
    if not effects:
        return formula, []

    at, labels = part.labels.index(joint.label), [term.label for term in effects]
    linear = [*part.linear, *(term.arguments for term in effects if term.traits is LINEAR)]
    special = [*part.special, *(term for term in effects if term.traits is not LINEAR)]
    note = f"{joint.label} adds {listing(labels, 20)} to the location"
    if model.has_baseline_ratios and any(spec.traits.enters == "columns" for spec in others):
        names = listing([display(x) for x in lacking], 20)
        labels.append(f"smooth strata of {names}")
        special.append(TermSpec(labels[-1], SMOOTH_STRATA.name, tuple(lacking)))
        note += f", and lets the baseline change smoothly with {names}"
    shown = (*part.labels[:at], *labels, *part.labels[at:])
    part = Part(tuple(sorted(linear, key=len)), tuple(special), shown, part.intercept)
    return replace(formula, parts=formula.parts | {"location": part}), [f"{note}."]


def _main_effect(expression: str, table: Table) -> TermSpec | None:
    """Return the term for a variable, or None if it is constant."""
    data = ModelFrame.complete(table, expression)
    values = data.value(expression)
    values = values if isinstance(values, Factor) else data.numbers(expression)
    profile = ColumnProfile.of_values(expression, values)
    return profile.term(_DOT_TERM, WEAK) if profile.distinct > 1 else None
