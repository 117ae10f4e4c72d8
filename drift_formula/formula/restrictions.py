"""Which terms may stand together, and with which model."""

import dataclasses
from collections.abc import Callable, Iterator

from drift_formula.exceptions import FormulaError
from drift_formula.formula.models import MODELS, ModelSpec
from drift_formula.formula.parser import term_label
from drift_formula.formula.spec import Formula, Part, TermSpec

# The columns that an expression reads.
Reads = Callable[[str], tuple[str, ...]]


def term_expressions(spec: TermSpec) -> tuple[str, ...]:
    """A special term's arguments, and its ``by``."""
    return spec.arguments if spec.by is None else (*spec.arguments, spec.by)


def terms_of(part: Part) -> Iterator[tuple[str, str, tuple[str, ...]]]:
    """Each term's label, kind (``linear`` or that of a special term) and expressions."""
    for term in part.linear:
        yield term_label(term), "linear", term
    for spec in part.special:
        yield spec.label, spec.kind, term_expressions(spec)


def check_terms(formula: Formula, reads: Reads) -> None:
    """Refuse terms that cannot be told apart from the response or from the reference flow."""
    if not formula.scale.intercept:
        raise FormulaError("The scale always has its intercept, so it takes no `0 +` or `- 1`.")
    # A term may read some of an outcome's columns, such as `before` in I(after - before).
    outcomes = [set(reads(argument)) for argument in formula.response.outcomes]
    for part in (formula.location, formula.scale):
        for label, kind, expressions in terms_of(part):
            columns = {name for expression in expressions for name in reads(expression)}
            if kind != "lags" and any(outcome and outcome <= columns for outcome in outcomes):
                raise FormulaError(
                    f"The term {label} reads the response, {formula.response.label}, which cannot "
                    "explain itself. For its past values write lags(y, p)."
                )
    for spec in formula.scale.special:
        if spec.kind in ("strata", "joint"):
            raise FormulaError(f"{spec.label} belongs in the location part, not in the scale.")
    for kind in ("strata", "joint"):
        specs = [spec for spec in formula.location.special if spec.kind == kind]
        if len(specs) > 1:
            arguments = ", ".join(argument for spec in specs for argument in spec.arguments)
            raise FormulaError(
                f"Write one {kind} term with all its variables: {kind}({arguments})."
            )
        for spec in specs:
            _check_main_effects(formula, spec, reads)


def _check_main_effects(formula: Formula, flow: TermSpec, reads: Reads) -> None:
    inside = {name for argument in flow.arguments for name in reads(argument)}
    for part in (formula.location, formula.scale):
        effects = [(term_label(term), term[0]) for term in part.linear if len(term) == 1]
        effects += [(s.label, s.arguments[0]) for s in part.special if s.kind in ("nb", "s", "re")]
        for label, expression in effects:
            if set(reads(expression)) <= inside:
                raise FormulaError(
                    f"{', '.join(reads(expression))} is both in {flow.label} and in the main "
                    f"effect {label}. {flow.label} already lets the whole distribution change "
                    "with it, so drop one of the two."
                )


def model_for(formula: Formula, model: ModelSpec) -> ModelSpec:
    """The model as it applies to this formula's response. Refuses what it cannot honour."""
    if formula.response.trials:
        if model.outcome != "binary":
            binary = " or ".join(name for name, row in MODELS.items() if row.outcome == "binary")
            raise FormulaError(f"{formula.response.label} is for {binary}, not for {model.name}.")
        model = dataclasses.replace(model, family="binomial", outcome="count")
    if model.with_scale and formula.scale.labels:
        raise FormulaError(
            f"{model.name} takes no scale part, as its mean fixes its variance. Use "
            f"{model.with_scale}, whose dispersion may depend on {formula.scale.labels[0]}."
        )
    if not formula.location.intercept and not model.has_intercept:
        fixed = ", ".join(name for name, row in MODELS.items() if row.has_intercept)
        raise FormulaError(
            f"`0 +` and `- 1` cannot be honoured: in {model.name} the intercept is part of the "
            f"learnt flow. The models with an intercept to remove are {fixed}."
        )
    if formula.response.censored and model.outcome not in ("real", "positive"):
        raise FormulaError(
            f"{model.name} is for a discrete response, and {formula.response.label} is a censored "
            "one. Use a continuous model, such as cox, weibull or drift."
        )
    for spec in (*formula.location.special, *formula.scale.special):
        if spec.kind == "offset" and (model.outcome, model.family) == ("count", "transformation"):
            raise FormulaError(
                f"{model.name} takes no {spec.label}: a shift on its latent scale is no exposure. "
                f"Use poisson or negbin, or {spec.arguments[0]} as an ordinary term."
            )
    return model
