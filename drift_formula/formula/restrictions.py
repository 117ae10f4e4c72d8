"""Check which terms may be combined with each other, and with which model and response."""

import dataclasses
from collections.abc import Callable, Collection

from drift_formula.distributions.binomial import Binomial
from drift_formula.distributions.parameters import LOCATION, SCALE
from drift_formula.distributions.quasi import Quasi
from drift_formula.exceptions import FormulaError
from drift_formula.formula.models import MODELS, ModelSpec, parameters_of
from drift_formula.formula.spec import Formula, TermSpec
from drift_formula.formula.term_kinds import LINEAR

# The parameters that the parts without a name stand for, in order.
UNNAMED_PARTS = (LOCATION.name, SCALE.name)

# A function that returns the columns used by some expressions.
Reads = Callable[..., tuple[str, ...]]


def estimated_parameters(model: ModelSpec | None) -> list[str]:
    """Return the names of the parameters that can have terms."""
    return [name for name, parameter in parameters_of(model).items() if not parameter.fixed]


def list_parameters(model: ModelSpec | None) -> str:
    """Return a sentence that lists the parameters that can have terms."""
    owner = model.name if model else "the default models"
    return f"The parameters of {owner} are: {', '.join(estimated_parameters(model))}."


def named_part_hint(model: ModelSpec | None, written: Collection[str]) -> str:
    """Return a sentence on how to write a part that needs a name, unless all are ``written``."""
    others = [x for x in estimated_parameters(model) if x not in (*UNNAMED_PARTS, *written)]
    return f" Write the {others[0]} part with its name, as in | {others[0]} = x." if others else ""


def check_terms(formula: Formula, reads: Reads) -> None:
    """Reject terms that are in the wrong part, use the response, or are not identified."""
    others = {name: part for name, part in formula.parts.items() if part is not formula.location}
    for name, part in others.items():
        if not part.intercept:
            raise FormulaError(
                f"The {name} part always has an intercept. Remove its `0 +` or `- 1`."
            )
        for spec in (s for s in part.special if s.traits.varies or s.traits.reshapes):
            raise FormulaError(
                f"{spec.label} belongs in the location part, not in the {name} part."
            )
    # A term may use some of the response's columns, such as `before` in I(after - before).
    outcomes = [set(reads(argument)) for argument in formula.response.outcomes]
    for term in formula.terms:
        columns = set() if term.traits.lagged else set(reads(*term.inputs))
        if any(outcome and outcome <= columns for outcome in outcomes):
            raise FormulaError(
                f"The term {term.label} reads the response, {formula.response.label}, which "
                f"cannot be its own covariate. For its past values, write lags(y, p)."
            )
    for flow in (spec for spec in formula.special if spec.traits.reshapes):
        alike = [spec for spec in formula.location.special if spec.kind == flow.kind]
        if len(alike) > 1:
            arguments = ", ".join(argument for spec in alike for argument in spec.arguments)
            raise FormulaError(
                f"Write one {flow.kind} term with all its variables: {flow.kind}({arguments})."
            )
        if flow.traits.stratifies:
            _check_main_effects(formula, flow, reads)


def _check_main_effects(formula: Formula, flow: TermSpec, reads: Reads) -> None:
    """Reject a main effect of a variable on which the transformation already depends."""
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
    """Return the model for this formula's response, after checking that it supports the formula."""
    if formula.response.trials:
        if not model.accepts.trials:
            binary = " or ".join(row.name for row in MODELS.values() if row.accepts.trials)
            raise FormulaError(f"{formula.response.label} is for {binary}, not for {model.name}.")
        binomial = model.distribution or Binomial(model.base)
        family = model.family if model.distribution else "parametric"
        model = dataclasses.replace(model, family=family, distribution=binomial, outcome="count")
    elif model.accepts.trials and model.outcome == "count":
        raise FormulaError(
            f"{model.name} needs the response Binomial(successes, trials). For a share without "
            "trials use beta or quasibinomial, and for a response of 0 or 1 use logit."
        )
    for parameter in model.parameters:
        if parameter.fixed and formula.part(parameter.name).labels:
            raise FormulaError(
                f"{model.name} takes no {parameter.name} part: "
                f"{parameter.fixed}.{named_part_hint(model, formula.parts)}"
            )
    _check_causes(formula, model)
    if model.partial:
        _check_partial(formula, model)
    if model.outcome == "nominal":
        _check_unordered(formula, model)
    for spec in (spec for spec in formula.special if spec.traits.enters == "residuals"):
        if isinstance(model.distribution, Quasi):
            raise FormulaError(
                f"{model.name} has no distribution for {spec.label} to change. Use "
                f"{model.distribution.alternatives}."
            )
    for spec in (spec for spec in formula.special if spec.traits.varies):
        _check_varying(spec, formula, model)
    if not formula.location.intercept and not model.has_intercept:
        fixed = ", ".join(name for name, row in MODELS.items() if row.has_intercept)
        raise FormulaError(
            f"The intercept of {model.name} cannot be removed with `0 +` or `- 1`, because it is "
            f"part of the estimated transformation or baseline hazard. It can be removed in "
            f"{fixed}."
        )
    if formula.response.censored and model.accepts.zeros_apart:
        raise FormulaError(
            f"A hurdle needs to know which rows are zero, so it takes no censored response such as "
            f"{formula.response.label}. For censored amounts use drift(support=(0, None))."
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
                f"{model.name} takes no {spec.label}, because a shift on its latent scale does "
                f"not act as an exposure. Use poisson or negbin, or {spec.arguments[0]} as an "
                f"ordinary term."
            )
    return model


def _check_causes(formula: Formula, model: ModelSpec) -> None:
    response = formula.response
    if model.accepts.one_cause and not response.competing:
        raise FormulaError(f"{model.name} needs the response Causes(time, status).")
    if model.accepts.one_cause and len(response.arguments) > 2:
        raise FormulaError(
            f"{model.name} takes no entry times, because its weights correct for censoring but "
            f"not for left truncation. Fit cause-specific hazards with coxph or cox."
        )
    timed = [n for n, row in MODELS.items() if row.outcome == "positive" and row.accepts.censoring]
    if response.competing and model.name not in timed:
        raise FormulaError(f"{response.label} needs a survival model: {', '.join(timed)}.")


def _check_partial(formula: Formula, model: ModelSpec) -> None:
    """Check a partial likelihood, which uses only the order of events within each stratum."""
    whole = model.full_likelihood
    if formula.response.kind == "interval" and model.accepts.any_times:
        raise FormulaError(
            f"{model.name} needs the order of the events, which intervals do not give. Use {whole}."
        )
    for spec in formula.special:
        if spec.traits.enters == "residuals":
            raise FormulaError(
                f"{model.name} has no distribution for {spec.label} to change. Use strata(g), "
                f"or {whole}."
            )


def _check_unordered(formula: Formula, model: ModelSpec) -> None:
    """Reject the terms that have no meaning if every class gets a copy of them."""
    for spec in formula.special:
        if spec.shape:
            reason = "a curve that rises against one class falls against another. Leave out shape="
        elif spec.traits.enters == "offset":
            reason = "an offset that all classes share cancels. Write it as an ordinary term"
        elif spec.traits.reshapes or spec.traits.varies:
            reason = "an ordinary term already has its own effect on each class. Write it as one"
        else:
            continue
        raise FormulaError(f"{model.name} takes no {spec.label}: {reason}.")


def _check_varying(spec: TermSpec, formula: Formula, model: ModelSpec) -> None:
    """Check that the model can let an effect vary with time, or between thresholds."""
    if model.accepts.one_cause:
        reason = "computes its censoring weights once, for all times"
        remedy = "cause-specific hazards, with coxph"
    elif model.outcome == "binary":
        reason, remedy = "has one threshold", f"{spec.arguments[0]} as an ordinary term"
    elif model.adapts_coefficients or not model.base:
        reason = "has no transformation of the response along which an effect could vary"
        remedy = "count, drift or a scale part"
    elif model.zero:
        reason, remedy = "with a hurdle has no varying effects", "joint() or a scale part"
    elif model.sign < 0 and formula.part(SCALE.name).labels:
        reason = "with a scale part already has time-varying hazard ratios"
        remedy = "one of the two"
    elif model.sign < 0 and formula.response.kind == "interval":
        reason = "needs the period of each event, which intervals do not give"
        remedy = "colr or weibull"
    else:
        return
    raise FormulaError(f"{spec.label} cannot be fitted: {model.name} {reason}. Use {remedy}.")
