"""The table of baselines: which response each suits, and what its effects measure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from drift_formula.data import Sample
from drift_formula.distributions.negative_binomial import NegativeBinomial
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.evaluation.baselines import gam
from drift_formula.evaluation.baselines.counterparts import Design, FittedBaseline
from drift_formula.evaluation.baselines.km import fit_km
from drift_formula.evaluation.baselines.pam import fit_pam
from drift_formula.evaluation.baselines.polr import fit_polr
from drift_formula.evaluation.outcomes import (
    BINARY,
    CONTINUOUS,
    COUNT,
    ORDINAL,
    SUCCESSES,
    SURVIVAL,
    Outcome,
    outcome_of,
)
from drift_formula.exceptions import DataError
from drift_formula.formula.spelling import suggest


@dataclass(frozen=True)
class Baseline:
    """``scale`` is what its terms add up to, in the words of a model's ``additive_in``.

    A row that names a ``distribution`` is for its models alone, and replaces its namesake.
    """

    name: str
    outcome: Outcome
    fitter: Callable[..., FittedBaseline]
    scale: str = ""
    penalised: bool = True
    default: bool = True
    distribution: ParametricDistribution | None = None

    def fit(self, sample: Sample, uncertainty: bool = False) -> FittedBaseline:
        if self.scale:
            design = Design.learn(sample, self.penalised, self.scale)
            fitted = self.fitter(sample, design)
            omits = design.omits + fitted.omits
        else:
            fitted, omits = self.fitter(sample), ("all covariates",)
        if uncertainty and fitted.predict_uncertain:
            fitted = replace(fitted, predict=fitted.predict_uncertain)
        elif uncertainty:
            omits += ("estimation uncertainty",)
        return replace(fitted, omits=tuple(dict.fromkeys(omits)))


BASELINES = (
    Baseline("ols", CONTINUOUS, gam.fit_gaussian, "mean", penalised=False, default=False),
    Baseline("gam", CONTINUOUS, gam.fit_gaussian, "mean"),
    Baseline("gam", BINARY, gam.fit_binomial, "log odds"),
    Baseline("gam", SUCCESSES, gam.fit_binomial, "log odds"),
    Baseline("gam", COUNT, gam.fit_poisson, "log mean"),
    Baseline("gam", COUNT, gam.fit_negative_binomial, "log mean", distribution=NegativeBinomial()),
    Baseline("polr", ORDINAL, fit_polr, "log odds", penalised=False),
    Baseline("polr", BINARY, fit_polr, "log odds", penalised=False, default=False),
    Baseline("pam", SURVIVAL, fit_pam, "log hazard"),
    Baseline("km", SURVIVAL, fit_km),
)


def choose(names: Sequence[str], sample: Sample) -> tuple[tuple[Baseline, ...], Outcome]:
    """The named baselines, or else the usual ones, and the kind of response to score them on."""
    if sample.encoder.causes:
        raise DataError(
            "No baseline has competing risks. Use validate(), cross_validate() or kaplan_meier()."
        )
    outcome, families = outcome_of(sample.encoder), (None, sample.encoder.model.distribution)
    suitable = {r.name: r for r in BASELINES if r.outcome == outcome and r.distribution in families}
    usual = [
        name
        for name, row in suitable.items()
        if row.default or sample.encoder.model.adapts_coefficients
    ]
    if outcome in (CONTINUOUS, SURVIVAL):
        # A positive number can be read as a time that is never censored.
        timed = {row.name: row for row in BASELINES if row.outcome == SURVIVAL}
        response = sample.rows.outcomes
        positive = np.all((response.upper > 0) & (np.nan_to_num(response.value, nan=1) > 0))
        positive &= not sample.encoder.coding.negative
        if positive:
            suitable |= timed
        elif outcome == SURVIVAL:  # only a baseline without terms needs no log of time
            steps = sample.encoder.model.accepts.any_times
            suitable = {name: row for name, row in timed.items() if steps and not row.scale}
            usual = [name for name in usual if name in suitable] or usual

    offer = (
        f"Baselines that suit it: {', '.join(map(repr, suitable))}."
        if suitable
        else "No baseline suits it, but `cross_validate` can score the model alone."
    )
    known = sorted({row.name for row in BASELINES})
    for name in names or usual:
        if not isinstance(name, str):
            raise TypeError(
                f"Baselines are named one by one, as in compare('pam', 'km'), not by a "
                f"{type(name).__name__}. Held-out rows go in `test=`."
            )
        if name not in known:
            hint = suggest(name, known)
            raise ValueError(
                f"There is no baseline {name!r}.{hint} The response is {outcome.words}. {offer}"
            )
        if name not in suitable:
            early = " with times that are not positive" * (outcome == SURVIVAL and not positive)
            raise DataError(
                f"{name!r} does not suit a response that is {outcome.words}{early}. {offer}"
            )
    chosen = tuple(suitable[name] for name in dict.fromkeys(names or usual))
    if not chosen:
        raise DataError(f"The response is {outcome.words}. {offer}")
    return chosen, SURVIVAL if any(row.outcome == SURVIVAL for row in chosen) else outcome
