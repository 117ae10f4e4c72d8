"""The table of baselines, and the choice of those that suit a model's response."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from drift_formula.data import Sample
from drift_formula.distributions.parameters import ZERO
from drift_formula.evaluation.baselines.counterparts import Counterparts
from drift_formula.evaluation.baselines.regression import (
    FittedBaseline,
    fit_least_squares,
    fit_regression,
)
from drift_formula.evaluation.baselines.survival import fit_kaplan_meier, fit_pam
from drift_formula.evaluation.outcomes import (
    BINARY,
    CONTINUOUS,
    COUNT,
    NOMINAL,
    ORDINAL,
    SUCCESSES,
    SURVIVAL,
    Outcome,
    outcome_of,
)
from drift_formula.exceptions import DataError
from drift_formula.formula.models import MODELS, ModelSpec
from drift_formula.formula.restrictions import model_for
from drift_formula.formula.spec import Part
from drift_formula.formula.spelling import suggest


@dataclass(frozen=True)
class Baseline:
    """A classical model for one kind of response.

    Attributes
    ----------
    name : str
    outcome : Outcome
    model : ModelSpec or None
        The model whose likelihood it maximises. None for the Kaplan-Meier curve.
    fitter : callable
    penalised : bool
        Whether it has smooth and random terms.
    default : bool
        Whether ``compare`` uses it when no baseline is named.
    """

    name: str
    outcome: Outcome
    model: ModelSpec | None
    fitter: Callable[[Counterparts, ModelSpec], FittedBaseline] = fit_regression
    penalised: bool = True
    default: bool = True

    @property
    def scale(self) -> str:
        """The quantity that its terms add up to, or an empty string if it has no terms."""
        if self.model is None:
            return ""
        return "log hazard" if self.outcome == SURVIVAL else self.model.additive_in

    def fit(self, sample: Sample, uncertainty: bool = False) -> FittedBaseline:
        if self.model is None:
            fitted = fit_kaplan_meier(sample)
            omits = [*fitted.omits]
        else:
            terms, formula = (
                Counterparts(sample, self.penalised, self.scale),
                sample.encoder.formula,
            )
            model = self.model
            if formula.response.trials:
                model = model_for(replace(formula, parts={"location": Part()}), model)
            fitted = self.fitter(terms, model)
            omits = [*terms.omits, *fitted.omits, *self._simplifications(sample.encoder.model)]
        if uncertainty and fitted.predict_uncertain:
            fitted = replace(fitted, predict=fitted.predict_uncertain)
        elif uncertainty:
            omits.append("estimation uncertainty")
        return replace(fitted, omits=tuple(dict.fromkeys(omits)))

    def _simplifications(self, model: ModelSpec) -> Iterator[str]:
        """Yield the features of the model's distribution that the baseline's lacks."""
        if self.outcome == COUNT and model.penalised:
            yield "overdispersion"
        if ZERO in model.parameters:
            yield "zero inflation"
        if model.accepts.zeros_apart:
            yield "hurdle"


BASELINES = (
    Baseline(
        "ols", CONTINUOUS, MODELS["normal"], fit_least_squares, penalised=False, default=False
    ),
    Baseline("gam", CONTINUOUS, MODELS["normal"], fit_least_squares),
    Baseline("gam", BINARY, MODELS["logit"]),
    Baseline("gam", SUCCESSES, MODELS["logit"]),
    Baseline("gam", COUNT, MODELS["poisson"]),
    Baseline("polr", ORDINAL, MODELS["polr"], penalised=False),
    Baseline("polr", BINARY, MODELS["logit"], penalised=False, default=False),
    Baseline("gam", NOMINAL, MODELS["multinomial"]),
    Baseline("multinom", NOMINAL, MODELS["multinomial"], penalised=False),
    Baseline("pam", SURVIVAL, MODELS["poisson"], fit_pam),
    Baseline("km", SURVIVAL, None),
)


def _suitable(sample: Sample, outcome: Outcome) -> tuple[dict[str, Baseline], str]:
    """Return the baselines that suit a response, by name, and a description of that response."""
    encoder, response = sample.encoder, sample.rows.outcomes
    suitable = {row.name: row for row in BASELINES if row.outcome == outcome}
    if (plain := MODELS.get(encoder.model.name, encoder.model)).distribution is not None:
        # A parametric model is compared with a GAM of its own distribution.
        suitable["gam"] = Baseline("gam", outcome, plain)
    if outcome == CONTINUOUS and encoder.model.accepts.zeros_apart:
        # Log scores are comparable only if both models give zeros a probability.
        suitable["gam"] = Baseline("gam", outcome, MODELS["tweedie"])
    if outcome not in (CONTINUOUS, SURVIVAL):
        return suitable, outcome.description
    positive = np.all((response.upper > 0) & (np.nan_to_num(response.value, nan=1) > 0))
    if positive and not encoder.coding.negative:
        # A positive number can be read as a time that is never censored.
        return suitable | {
            r.name: r for r in BASELINES if r.outcome == SURVIVAL
        }, outcome.description
    if outcome == CONTINUOUS:
        return suitable, outcome.description
    # The PAM needs the log of time. The Kaplan-Meier curve needs only the order of the times.
    suitable = {"km": suitable["km"]} if encoder.model.accepts.any_times else {}
    return suitable, f"{outcome.description} with times that are not positive"


def choose(names: Sequence[str], sample: Sample) -> tuple[tuple[Baseline, ...], Outcome]:
    """Return the named baselines, or else the default ones, and the kind of response to score."""
    if sample.encoder.causes:
        raise DataError(
            "No baseline has competing risks. Use validate(), cross_validate() or kaplan_meier()."
        )
    outcome = outcome_of(sample.encoder)
    suitable, response = _suitable(sample, outcome)
    offer = "No baseline suits it, but `cross_validate` can score the model alone."
    if suitable:
        offer = f"Baselines that suit it: {', '.join(map(repr, suitable))}."
    known = sorted({row.name for row in BASELINES})
    for name in names:
        if not isinstance(name, str):
            raise TypeError(
                f"Baselines are named one by one, as in compare('pam', 'km'), not by a "
                f"{type(name).__name__}. Held-out rows go in `test=`."
            )
        if name not in known:
            hint = suggest(name, known)
            raise ValueError(
                f"There is no baseline {name!r}.{hint} The response is {response}. {offer}"
            )
        if name not in suitable:
            raise DataError(f"{name!r} does not suit a response that is {response}. {offer}")
    chosen = tuple(suitable[name] for name in dict.fromkeys(names)) or tuple(
        row
        for row in suitable.values()
        if row.outcome == outcome and (row.default or sample.encoder.model.adapts_coefficients)
    )
    if not chosen:
        raise DataError(f"The response is {response}. {offer}")
    return chosen, SURVIVAL if any(row.outcome == SURVIVAL for row in chosen) else outcome
