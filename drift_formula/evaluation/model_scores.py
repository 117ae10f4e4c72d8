"""The scores of a model and its baselines on held-out rows, for compare and cross_validate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.data import Dataset, Encoder
from drift_formula.data.rounding import with_tied_times
from drift_formula.evaluation.held_out import Evaluated, HeldOutRows
from drift_formula.evaluation.outcomes import ALPHA, MEANS, NOMINAL, Outcome
from drift_formula.evaluation.scoring import rules
from drift_formula.evaluation.scoring.rules import concordant_pairs, concordant_trials
from drift_formula.evaluation.scoring.standard_errors import RowScores
from drift_formula.evaluation.scoring.survival import (
    Censoring,
    FollowUp,
    brier_rows,
    integrated_brier_rows,
)
from drift_formula.families.catalogue import family_of

if TYPE_CHECKING:
    from drift_formula.evaluation.baselines.catalogue import Baseline

# One model's scores by name. Survival data adds "martingale", and Brier scores by (name, time).
Scores = dict[Any, RowScores]


@dataclass(frozen=True)
class ModelScores:
    """The scores of each of the ``models``, the fitted one first, and what each baseline omits."""

    models: dict[str, Scores]
    omits: dict[str, tuple[str, ...]]


@dataclass(frozen=True)
class Scorer:
    """The settings of the scores, fixed from all held-out rows so that every fold is scored alike.

    Attributes
    ----------
    outcome : Outcome
    middle : float
        The median follow-up time. Censored responses are ranked by their predicted survival there,
        which, unlike a mean or a median, never depends on the tail beyond follow-up.
    times : ndarray
        The times of the Brier scores.
    censoring : Censoring or None
        The censoring weights of the Brier scores.
    """

    outcome: Outcome
    middle: float
    times: np.ndarray
    censoring: Censoring | None

    @classmethod
    def of(cls, encoder: Encoder, outcome: Outcome, scored: Dataset, at: Any) -> "Scorer":
        """``at`` are the times of the Brier scores, if the caller gave any."""
        lacks_cdf = outcome.has_cdf and not family_of(encoder.model).has_full_distribution()
        if lacks_cdf and outcome != NOMINAL:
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
            raise ValueError(
                f"`at` is for survival times, and this response is {outcome.description}."
            )
        return cls(outcome, middle, np.empty(0), None)

    def score(self, distribution: Any, fit: np.ndarray, scored: Dataset) -> Scores:
        """Return one model's scores. ``fit`` has the rows' log scores, or else their deviances."""
        response, weights = scored.outcomes, scored.weights
        if self.censoring is not None:
            response = with_tied_times(response, np.append(self.censoring.knots, self.times))
        y, outcome = response.value, self.outcome
        by_row: dict[Any, np.ndarray] = {outcome.scores[0]: fit}
        if outcome == NOMINAL:
            by_row |= {"brier": distribution.brier(y), "accuracy": distribution.accuracy(y)}
        if "concordance" not in outcome.scores:
            return {name: RowScores.mean_of(values, weights) for name, values in by_row.items()}
        by_mean = outcome.has_mean and not outcome.censored
        point = distribution.mean() if by_mean else distribution.logsf(self.middle)
        if outcome.has_cdf and by_mean:
            by_row["crps"] = by_row["rps"] = rules.ranked(distribution, y, outcome.discrete)
        if outcome.has_cdf and not outcome.censored:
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
        if by_mean:
            scores["rmse"] = RowScores.mean_of((point - y) ** 2, weights, power=0.5)
        if scored.trials is None:
            return scores | {"concordance": concordant_pairs(point, response, weights)}
        return scores | {"concordance": concordant_trials(point, y, scored.trials, weights)}


class _SomeRows:
    """A view of some rows of a distribution, whose other rows are only history for lags."""

    def __init__(self, distribution: Any, chosen: np.ndarray, rows: int) -> None:
        self._distribution, self._chosen, self._rows = distribution, chosen, rows

    def __getattr__(self, name: str) -> Callable[..., np.ndarray]:
        return partial(self._call, getattr(self._distribution, name))

    def _call(self, method: Callable[..., np.ndarray], *values: Any) -> np.ndarray:
        if values and np.shape(values[0])[-1:] == (len(self._chosen),):
            # The other rows are evaluated at the first chosen row's value, which is a valid one.
            source = np.zeros(self._rows, dtype=int)
            source[self._chosen] = np.arange(len(self._chosen))
            values = (values[0][..., source],)
        return np.asarray(method(*values))[..., self._chosen]


def score_models(
    scorer: Scorer,
    baselines: Sequence["Baseline"],
    uncertainty: bool,
    results: Any,
    test: HeldOutRows,
) -> ModelScores:
    """Score fitted results, and baselines that are fitted to the same training rows."""
    training, frame, rows = results.fitted_model.sample, test.frame, test.rows
    if not scorer.outcome.has_cdf:
        return _score_without_cdf(scorer, baselines, uncertainty, results, test)
    if training.encoder.response_levels:
        distribution = rules.Categorical.predicted(results, frame, uncertainty)
    else:
        distribution = results.distribution(frame, uncertainty=uncertainty)
    log_score = no_density = np.full(len(rows), np.nan)
    if family_of(training.encoder.model).has_row_likelihood():
        log_score = results.loglikeobs(frame, uncertainty=uncertainty).to_numpy()[rows.kept]
    of_model = scorer.score(_SomeRows(distribution, rows.kept, len(frame)), log_score, rows)
    scores = ModelScores({training.encoder.model.method: of_model}, {})
    for baseline in baselines:
        fitted = baseline.fit(training, uncertainty)
        distribution, log_score = fitted.predict(rows), no_density
        if hasattr(distribution, "logcdf"):
            log_score = rules.log_likelihood(distribution, rows.outcomes, scorer.outcome.discrete)
        scores.models[baseline.name] = scorer.score(distribution, log_score, rows)
        scores.omits[baseline.name] = fitted.omits
    return scores


def _score_without_cdf(
    scorer: Scorer,
    baselines: Sequence["Baseline"],
    uncertainty: bool,
    results: Any,
    test: HeldOutRows,
) -> ModelScores:
    """Return `score_models` for a family that predicts only means, densities or both."""
    fit, rows = results.fitted_model, test.rows

    def own(method: Callable[..., pd.Series], *which: str) -> np.ndarray:
        return method(test.frame, *which, uncertainty=uncertainty).to_numpy()[rows.kept]

    def score(predicted: Any) -> Scores:
        if scorer.outcome == MEANS:
            return scorer.score(predicted, fit.family.deviances(rows, predicted.mean()), rows)
        return scorer.score(predicted, predicted.logpdf(rows.outcomes.value), rows)

    mean = cache(partial(own, results.predict, "mean"))
    model = SimpleNamespace(mean=mean, logpdf=lambda _: own(results.loglikeobs))
    scores = ModelScores({fit.encoder.model.method: score(model)}, {})
    for baseline in baselines:
        fitted = baseline.fit(fit.sample, uncertainty)
        scores.models[baseline.name] = score(fitted.predict(rows))
        scores.omits[baseline.name] = fitted.omits
    return scores


def by_fold(folds: dict[Any, Evaluated[ModelScores]], outcome: Outcome) -> pd.DataFrame:
    """Return a table of scores with a row for each fold and model."""
    rows = {
        (label, model): {name: scores[name].value for name in outcome.scores}
        | {"rows": len(fold.positions), "left_out": fold.unseen}
        for label, fold in folds.items()
        for model, scores in fold.value.models.items()
    }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["fold", "model"])
