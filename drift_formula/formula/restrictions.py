"""Which terms may stand together, and with which model."""

import dataclasses
from collections.abc import Callable

from drift_formula.distributions.binomial import Binomial
from drift_formula.exceptions import FormulaError
from drift_formula.formula.models import MODELS, ModelSpec
from drift_formula.formula.spec import Formula, TermSpec
from drift_formula.formula.term_kinds import LINEAR

# The columns that some expressions read.
Reads = Callable[..., tuple[str, ...]]


def check_terms(formula: Formula, reads: Reads) -> None:
    """Refuse terms that cannot be told apart from the response or from the reference flow."""
    others = {name: part for name, part in formula.parts.items() if part is not formula.location}
    for name, part in others.items():
        if not part.intercept:
            raise FormulaError(
                f"The {name} always has its intercept, so it takes no `0 +` or `- 1`."
            )
        for spec in (s for s in part.special if s.traits.varies or s.traits.enters == "flow"):
            raise FormulaError(f"{spec.label} belongs in the location part, not in the {name}.")
    # A term may read some of an outcome's columns, such as `before` in I(after - before).
    outcomes = [set(reads(argument)) for argument in formula.response.outcomes]
    for term in formula.terms:
        columns = set() if term.traits.lagged else set(reads(*term.inputs))
        if any(outcome and outcome <= columns for outcome in outcomes):
            raise FormulaError(
                f"The term {term.label} reads the response, {formula.response.label}, which cannot "
                "explain itself. For its past values write lags(y, p)."
            )
    for flow in (spec for spec in formula.special if spec.traits.enters == "flow"):
        alike = [spec for spec in formula.location.special if spec.kind == flow.kind]
        if len(alike) > 1:
            arguments = ", ".join(argument for spec in alike for argument in spec.arguments)
            raise FormulaError(
                f"Write one {flow.kind} term with all its variables: {flow.kind}({arguments})."
            )
        _check_main_effects(formula, flow, reads)


def _check_main_effects(formula: Formula, flow: TermSpec, reads: Reads) -> None:
    for term in formula.terms:
        main = (
            term.traits is LINEAR or term.traits.curve or term.traits.random or term.traits.varies
        )
        columns = reads(*term.arguments)
        if (
            main
            and term.intercept
            and not term.slopes
            and len(term.arguments) == 1
            and set(columns) <= set(reads(*flow.arguments))
        ):
            raise FormulaError(
                f"{', '.join(columns)} is both in {flow.label} and in the main effect "
                f"{term.label}. {flow.label} already lets the whole distribution change with it, "
                "so drop one of the two."
            )


def model_for(formula: Formula, model: ModelSpec) -> ModelSpec:
    """The model as it applies to this formula's response. Refuses what it cannot honour."""
    if formula.response.trials:
        if not model.accepts.trials:
            binary = " or ".join(row.name for row in MODELS.values() if row.accepts.trials)
            raise FormulaError(f"{formula.response.label} is for {binary}, not for {model.name}.")
        binomial = Binomial(model.base)
        model = dataclasses.replace(
            model, family="parametric", distribution=binomial, outcome="count"
        )
    for parameter in model.parameters:
        if parameter.fixed and formula.part(parameter.name).labels:
            raise FormulaError(f"{model.name} takes no {parameter.name} part: {parameter.fixed}.")
    _check_causes(formula, model)
    if model.partial:
        _check_partial(formula, model)
    for spec in (spec for spec in formula.special if spec.traits.varies):
        _check_varying(spec, formula, model)
    if not formula.location.intercept and not model.has_intercept:
        fixed = ", ".join(name for name, row in MODELS.items() if row.has_intercept)
        raise FormulaError(
            f"`0 +` and `- 1` cannot be honoured: in {model.name} the intercept is part of the "
            f"learnt flow. The models with an intercept to remove are {fixed}."
        )
    if formula.response.censored and not model.accepts.censoring:
        kind = "an uncensored" if model.outcome in ("real", "positive") else "a discrete"
        raise FormulaError(
            f"{model.name} is for {kind} response, and {formula.response.label} is a censored "
            "one. Use a continuous model, such as cox, weibull or drift."
        )
    for spec in formula.special:
        if (
            spec.traits.enters == "offset"
            and model.outcome == "count"
            and model.distribution is None
        ):
            raise FormulaError(
                f"{model.name} takes no {spec.label}: a shift on its latent scale is no exposure. "
                f"Use poisson or negbin, or {spec.arguments[0]} as an ordinary term."
            )
    return model


def _check_causes(formula: Formula, model: ModelSpec) -> None:
    response = formula.response
    if model.accepts.one_cause and not response.competing:
        raise FormulaError(f"{model.name} needs the response Causes(time, status).")
    if model.accepts.one_cause and len(response.arguments) > 2:
        raise FormulaError(
            f"{model.name} takes no entry times, as its weights allow for censoring alone. Use a "
            "hazard for each cause, by coxph or cox."
        )
    timed = [n for n, row in MODELS.items() if row.outcome == "positive" and row.accepts.censoring]
    if response.competing and model.name not in timed:
        raise FormulaError(f"{response.label} needs a model of times: {', '.join(timed)}.")


def _check_partial(formula: Formula, model: ModelSpec) -> None:
    """A partial likelihood knows only the order of events within each stratum."""
    whole = model.full_likelihood
    if formula.response.kind == "interval" and model.accepts.any_times:
        raise FormulaError(
            f"{model.name} needs the order of the events, which intervals do not give. Use {whole}."
        )
    for spec in formula.special:
        if spec.traits.enters == "flow" and not spec.traits.stratifies:
            raise FormulaError(
                f"{model.name} has no flow for {spec.label} to change. Use strata(g), or {whole}."
            )


def _check_varying(spec: TermSpec, formula: Formula, model: ModelSpec) -> None:
    if model.accepts.one_cause:
        problem = "fixes its weights once for all times", "a hazard for each cause, by coxph"
    elif model.outcome == "binary":
        problem = "has one threshold", f"{spec.arguments[0]} as an ordinary term"
    elif model.method == "loair" or not model.base:
        problem = "has no flow along which an effect could change", "count, drift or a scale part"
    elif model.sign < 0 and formula.part("scale").labels:
        problem = "with a scale part has hazard ratios that change already", "one of the two"
    elif model.sign < 0 and formula.response.kind == "interval":
        problem = "needs the period of each event, which intervals do not give", "colr or weibull"
    else:
        return
    raise FormulaError(
        f"{spec.label} cannot be fitted: {model.name} {problem[0]}. Use {problem[1]}."
    )
