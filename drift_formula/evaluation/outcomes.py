"""The kinds of response, and the scores that apply to each."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drift_formula.data import Encoder
from drift_formula.data.dataset import Dataset
from drift_formula.data.rounding import with_tied_times
from drift_formula.evaluation.scoring import rules
from drift_formula.evaluation.scoring.concordance import concordant_pairs, concordant_trials
from drift_formula.evaluation.scoring.standard_errors import RowScores
from drift_formula.evaluation.scoring.survival import (
    Censoring,
    FollowUp,
    brier_rows,
    integrated_brier_rows,
)
from drift_formula.families.catalogue import family_of

ALPHA = 0.05

# One model's scores by name. Survival adds "martingale", and the Brier scores by name and time.
Scores = dict[Any, RowScores]


@dataclass(frozen=True)
class Outcome:
    """``words`` completes "this response is ..."."""

    words: str
    scores: tuple[str, ...]
    discrete: bool = False
    censored: bool = False


CONTINUOUS = Outcome("continuous", ("log_score", "crps", "rmse", "coverage", "concordance"))
COUNT = Outcome("a count", ("log_score", "crps", "rps", "rmse", "coverage", "concordance"), True)
SUCCESSES = Outcome("successes out of trials", COUNT.scores, True)
ORDINAL = Outcome("ordinal", ("log_score", "rps", "concordance"), True)
BINARY = Outcome("binary", ("log_score", "rps", "concordance"), True)
SURVIVAL = Outcome("a right-censored time", ("log_score", "ibs", "concordance"), censored=True)
BOUNDED = Outcome("known only by bounds", ("log_score", "concordance"), censored=True)

_DISCRETE = {"count": COUNT, "ordinal": ORDINAL, "binary": BINARY}


def outcome_of(encoder: Encoder) -> Outcome:
    if encoder.formula.response.trials:
        return SUCCESSES
    plain = _DISCRETE.get(encoder.model.outcome, CONTINUOUS)
    if encoder.model.accepts.any_times:
        return SURVIVAL
    if not encoder.censored:
        return plain
    return SURVIVAL if encoder.formula.response.kind == "surv" and not plain.discrete else BOUNDED


@dataclass(frozen=True)
class Scorer:
    """What is fixed once from all the held-out rows, so that every fold is scored alike.

    Censored responses are ranked by the probability of exceeding ``middle``, which unlike a mean
    or a median never rests on a tail beyond follow-up.
    """

    outcome: Outcome
    middle: float
    times: np.ndarray
    censoring: Censoring | None

    @classmethod
    def of(cls, encoder: Encoder, outcome: Outcome, scored: Dataset, at: Any) -> "Scorer":
        """``at`` are the times of the Brier scores, if the caller gave any."""
        if not family_of(encoder.model).predicts("cdf"):
            raise ValueError(
                f"{encoder.model.name} does not model a row's whole distribution, which these "
                "scores need."
            )
        response, points = scored.outcomes, None
        if "ibs" in outcome.scores:
            points = None if at is None else encoder.response_values(at)
            response = with_tied_times(response, () if points is None else points)
        rows = FollowUp.of(response, scored.weights)
        middle = float(rows.quantiles(0.5))
        if "ibs" in outcome.scores:
            times = rows.horizons(points)
            return cls(outcome, middle, np.unique(times), Censoring.of(rows))
        if at is not None:
            raise ValueError(f"`at` is for survival times, and this response is {outcome.words}.")
        return cls(outcome, middle, np.empty(0), None)

    def score(self, distribution: Any, log_score: np.ndarray, scored: Dataset) -> Scores:
        response, weights = scored.outcomes, scored.weights
        if self.censoring is not None:
            response = with_tied_times(response, np.append(self.censoring.knots, self.times))
        y, outcome = response.value, self.outcome
        by_row: dict[Any, np.ndarray] = {"log_score": log_score}
        point = distribution.logsf(self.middle) if outcome.censored else distribution.mean()
        if not outcome.censored:
            by_row["crps"] = by_row["rps"] = rules.ranked(distribution, y, outcome.discrete)
            by_row["coverage"] = rules.covered(distribution, y, ALPHA)
        if self.censoring is not None:
            rows = FollowUp.of(response, weights)
            for name, rule in (("brier", brier_rows), ("ibs", integrated_brier_rows)):
                for method, losses in rule(distribution, rows, self.censoring, self.times).items():
                    column = name if method == "graf" else f"{name}_{method}"
                    by_row |= {(column, t): row for t, row in zip(self.times, losses, strict=True)}
            by_row["ibs"] = by_row["ibs", self.times[-1]]
            exposure = rules.log_survival(distribution, response.entry)
            by_row["martingale"] = rows.event + distribution.logsf(rows.time) - exposure

        scores = {name: RowScores.mean_of(values, weights) for name, values in by_row.items()}
        if not outcome.censored:
            scores["rmse"] = RowScores.mean_of((point - y) ** 2, weights, power=0.5)
        if scored.trials is None:
            return scores | {"concordance": concordant_pairs(point, response, weights)}
        return scores | {"concordance": concordant_trials(point, y, scored.trials, weights)}
