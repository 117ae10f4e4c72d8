"""Right-censored times, and the product-limit estimates that scores are weighted with."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drift_formula.data.dataset import Response
from drift_formula.evaluation.scoring.rules import log_survival
from drift_formula.exceptions import DataError


@dataclass(frozen=True)
class FollowUp:
    """Each row is at risk on ``(entry, time]``, and ``event`` says how that ended."""

    entry: np.ndarray
    time: np.ndarray
    event: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, response: Response, weights: np.ndarray) -> "FollowUp":
        """An event known only to an interval, as one at time 0 is, counts at the interval's end."""
        event = np.isfinite(response.upper)
        entry = np.full(len(event), -np.inf) if response.entry is None else response.entry
        return cls(entry, np.where(event, response.upper, response.lower), event, weights)

    def take(self, positions: np.ndarray) -> "FollowUp":
        columns = (self.entry, self.time, self.event, self.weights)
        return FollowUp(*(column[positions] for column in columns))

    def quantiles(self, levels: Any) -> np.ndarray:
        """Of the times at which follow-up ended, by event or by censoring."""
        return weighted_quantiles(self.time, self.weights, levels)

    def horizons(self, at: np.ndarray | None) -> np.ndarray:
        """The times to score at: those given, or else the quartiles of follow-up."""
        if at is None:
            return np.unique(self.quantiles([0.25, 0.5, 0.75]))
        start, end = self.start, self.time.max()
        if not len(at) or not np.all((start < at) & (at <= end)):
            raise DataError(
                f"`at` must hold times within follow-up, above {start:g} and up to {end:g}, "
                f"but is {at.tolist()}."
            )
        return at

    @property
    def start(self) -> float:
        """The first entry, or without one 0 or the least time before it."""
        first = float(self.entry.min())
        return first if first > -np.inf else min(float(self.time.min()), 0.0)

    def entered_before(self, times: np.ndarray) -> np.ndarray:
        return weight_before(self.entry, self.weights, times)

    def hazards(self, of_events: bool) -> tuple[np.ndarray, np.ndarray]:
        """The times of events, or of censorings, and the share of those at risk that left then.

        At a tie the events come first, so they are not at risk of being censored.
        """
        leaving = self.event == of_events
        times, codes = np.unique(self.time[leaving], return_inverse=True)
        left = np.bincount(codes, self.weights[leaving], len(times))
        after = np.nextafter(times, np.inf)
        at_risk = self.entered_before(times) - weight_before(
            self.time, self.weights, times if of_events else after
        )
        share = left / (at_risk if of_events else at_risk + left)
        return times, np.where(share > 1 - 1e-9, 1.0, share)


def weighted_quantiles(values: np.ndarray, weights: np.ndarray, levels: Any) -> np.ndarray:
    """The smallest values that have so much of the weight at or below them."""
    order = np.argsort(values)
    share = np.cumsum(weights[order]) / weights.sum()
    return values[order][np.searchsorted(share[:-1], np.asarray(levels) - 1e-12)]


def weight_before(values: np.ndarray, weights: np.ndarray, times: np.ndarray) -> np.ndarray:
    """The weight of the values strictly below each time."""
    order = np.argsort(values)
    return np.concatenate([[0.0], np.cumsum(weights[order])])[np.searchsorted(values[order], times)]


def censored_coverage(distribution: Any, rows: FollowUp, alpha: float) -> float:
    """The mass in the central interval of the Kaplan-Meier curve of ``P(Y <= y | entry)``."""
    levels = -np.expm1(distribution.logsf(rows.time) - log_survival(distribution, rows.entry))
    rows = FollowUp(np.full(len(levels), -np.inf), levels, rows.event, rows.weights)
    rows = rows.take(rows.weights > 0)
    if np.isnan(rows.time).any():
        return np.nan
    times, hazards = rows.hazards(of_events=True)
    lower, upper = (np.prod(1 - hazards[times <= end]) for end in (alpha / 2, 1 - alpha / 2))
    if upper > 0 and rows.time.max() < 1 - alpha / 2:
        raise DataError(
            "Coverage cannot be estimated: no row is followed to the upper end of its interval. "
            "A larger `alpha` gives shorter intervals."
        )
    return float(lower - upper)
