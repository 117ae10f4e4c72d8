"""The table of baselines: which response each suits, and what its effects measure."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

import numpy as np
from scipy.special import logit

from drift_formula.compare.fitted import FittedBaseline
from drift_formula.compare.outcomes import (
    BINARY,
    CONTINUOUS,
    COUNT,
    ORDINAL,
    SUCCESSES,
    SURVIVAL,
    Outcome,
    outcome_of,
)
from drift_formula.data import Sample
from drift_formula.exceptions import DataError
from drift_formula.formula.spelling import suggest


@dataclass(frozen=True)
class Scale:
    """The ``quantity`` that a baseline's terms add up to, and the ``name`` of an effect on it.

    ``link`` reads that quantity off any results' training rows, given a typical response.
    """

    quantity: str
    name: str
    link: Callable[[Any, float], np.ndarray]

    def is_of(self, sample: Sample) -> bool:
        """Whether the model's own effects are on this scale."""
        return sample.encoder.model.additive_in == self.quantity


def _mean(results: Any, middle: float) -> np.ndarray:
    return results.distribution().mean()


def _log_mean(results: Any, middle: float) -> np.ndarray:
    return np.log(_mean(results, middle))


def _log_odds(results: Any, middle: float) -> np.ndarray:
    distribution = results.distribution()
    if distribution.levels is None:
        return logit(results.predict().to_numpy())  # of a success in one trial
    cut = distribution.levels[max(int(middle) - 1, 0)]
    return distribution.logsf(cut) - distribution.logcdf(cut)


def _log_cumulative_hazard(results: Any, middle: float) -> np.ndarray:
    return np.log(-results.distribution().logsf(middle))


MEAN = Scale("mean", "effect on the mean", _mean)
LOG_MEAN = Scale("log mean", "effect on the log mean", _log_mean)
LOG_ODDS = Scale("log odds", "log odds ratio", _log_odds)
LOG_HAZARD = Scale("log hazard", "log hazard ratio", _log_cumulative_hazard)


@dataclass(frozen=True)
class Baseline:
    """``fitter`` is a module of this package and a function in it, imported on first use.

    A row that names a ``family`` is for its models alone, in place of an earlier row of that name.
    """

    name: str
    outcome: Outcome
    fitter: tuple[str, str]
    scale: Scale | None
    penalised: bool = False
    default: bool = True
    family: str = ""

    def fit(self, sample: Sample, uncertainty: bool = False) -> FittedBaseline:
        from drift_formula.compare.counterparts import Counterpart

        formula = sample.encoder.formula
        counterpart = Counterpart(
            self.penalised,
            smooth_lines=sample.encoder.model.local,
            offsets=self.scale is not None and self.scale.is_of(sample),
            uncertainty=uncertainty,
        )
        module, function = self.fitter
        fitted = getattr(import_module(f"{__package__}.{module}"), function)(sample, counterpart)
        omits = list(fitted.omits)
        if fitted.effects is not None:
            omits += ["scale terms"] * bool(formula.scale.labels)
            omits += ["the zero intercept"] * (not formula.location.intercept)
        omits += ["estimation uncertainty"] * (uncertainty and self.scale is not MEAN)
        return replace(fitted, omits=tuple(dict.fromkeys(omits)))


BASELINES = (
    Baseline("ols", CONTINUOUS, ("gam", "fit_gaussian"), MEAN, default=False),
    Baseline("gam", CONTINUOUS, ("gam", "fit_gaussian"), MEAN, penalised=True),
    Baseline("gam", BINARY, ("gam", "fit_binomial"), LOG_ODDS, penalised=True),
    Baseline("gam", COUNT, ("gam", "fit_poisson"), LOG_MEAN, penalised=True),
    Baseline(
        "gam", COUNT, ("gam", "fit_negative_binomial"), LOG_MEAN, True, family="negative_binomial"
    ),
    Baseline("gam", SUCCESSES, ("gam", "fit_binomial"), LOG_ODDS, penalised=True),
    Baseline("polr", ORDINAL, ("polr", "fit_polr"), LOG_ODDS),
    Baseline("polr", BINARY, ("polr", "fit_polr"), LOG_ODDS, default=False),
    Baseline("pam", SURVIVAL, ("pam", "fit_pam"), LOG_HAZARD, penalised=True),
    Baseline("km", SURVIVAL, ("km", "fit_km"), None),
)


def choose(names: Sequence[str], sample: Sample) -> tuple[tuple[Baseline, ...], Outcome]:
    """The named baselines, or else the usual ones, and the kind of response to score them on."""
    outcome, families = outcome_of(sample.encoder), ("", sample.encoder.model.family)
    suitable = {r.name: r for r in BASELINES if r.outcome == outcome and r.family in families}
    usual = [name for name, row in suitable.items() if row.default or sample.encoder.model.local]
    if outcome in (CONTINUOUS, SURVIVAL):
        # A positive number can be read as a time that is never censored.
        timed = {row.name: row for row in BASELINES if row.outcome == SURVIVAL}
        response = sample.rows.outcomes
        positive = np.all((response.upper > 0) & (np.nan_to_num(response.value, nan=1) > 0))
        suitable = suitable | timed if positive else {} if outcome == SURVIVAL else suitable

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
            raise DataError(f"{name!r} does not suit a response that is {outcome.words}. {offer}")
    chosen = tuple(suitable[name] for name in dict.fromkeys(names or usual))
    if not chosen:
        raise DataError(f"The response is {outcome.words}. {offer}")
    return chosen, SURVIVAL if any(row.outcome == SURVIVAL for row in chosen) else outcome
