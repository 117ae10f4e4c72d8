"""The kinds of response, and the scores that apply to each."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from drift_formula.data import Encoder
from drift_formula.data.dataset import Dataset, Response
from drift_formula.scoring import rules
from drift_formula.scoring.brier import Censoring, brier_rows, integrated_brier_rows
from drift_formula.scoring.follow_up import FollowUp
from drift_formula.scoring.ranks import concordant_pairs, concordant_trials
from drift_formula.scoring.row_scores import RowScores

ALPHA = 0.05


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
    if not encoder.censored:
        return plain
    return SURVIVAL if encoder.formula.response.kind == "surv" and not plain.discrete else BOUNDED


@dataclass(frozen=True)
class ModelScores:
    """One model's scores on some rows. Those ``by_time`` are keyed by name and time."""

    scores: dict[str, RowScores]
    by_time: dict[tuple[str, float], RowScores]
    martingale: np.ndarray | None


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
    def of(
        cls, outcome: Outcome, response: Response, weights: np.ndarray, at: np.ndarray | None
    ) -> "Scorer":
        rows = FollowUp.of(response, weights)
        middle = float(rows.quantiles(0.5))
        if "ibs" in outcome.scores:
            return cls(outcome, middle, np.unique(rows.horizons(at)), Censoring.of(rows))
        if at is not None:
            raise ValueError(f"`at` is for survival times, and this response is {outcome.words}.")
        return cls(outcome, middle, np.empty(0), None)

    def score(self, distribution: Any, log_score: np.ndarray, scored: Dataset) -> ModelScores:
        response, weights = scored.outcomes, scored.weights
        y, outcome = response.value, self.outcome
        scores = {"log_score": RowScores.mean_of(log_score, weights)}
        point = distribution.logsf(self.middle) if outcome.censored else distribution.mean()
        if scored.trials is None:
            scores["concordance"] = concordant_pairs(point, response, weights)
        else:
            scores["concordance"] = concordant_trials(point, y, scored.trials, weights)
        if not outcome.censored:
            ranked: Callable = (
                rules.discrete_ranked if outcome.discrete else rules.continuous_ranked
            )
            scores["crps"] = scores["rps"] = RowScores.mean_of(ranked(distribution, y), weights)
            scores["rmse"] = RowScores.mean_of((point - y) ** 2, weights, power=0.5)
            lower, upper = distribution.ppf(np.array([[ALPHA / 2], [1 - ALPHA / 2]]))
            scores["coverage"] = RowScores.mean_of(rules.covered(lower, upper, y), weights)

        by_time, martingale = {}, None
        if self.censoring is not None:
            rows = FollowUp.of(response, weights)
            by_time = {
                (name + ("" if method == "graf" else f"_{method}"), time): RowScores.mean_of(
                    values, weights
                )
                for name, rule in (("brier", brier_rows), ("ibs", integrated_brier_rows))
                for method, losses in rule(distribution, rows, self.censoring, self.times).items()
                for time, values in zip(self.times, losses, strict=True)
            }
            scores["ibs"] = by_time["ibs", self.times[-1]]
            exposure = rules.log_survival(distribution, response.entry)
            martingale = rows.event + distribution.logsf(rows.time) - exposure
        return ModelScores({name: scores[name] for name in outcome.scores}, by_time, martingale)
