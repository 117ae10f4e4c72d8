"""An event that happened or did not, and how well risks predict it.

Under censoring, a row whose status is known stands for those like it that were lost: it is weighted
by the inverse probability of being followed for so long. Errors allow for estimating those weights.
"""

from dataclasses import dataclass

import numpy as np

from drift_formula.evaluation.scoring.brier import Censoring
from drift_formula.evaluation.scoring.follow_up import FollowUp, weight_before
from drift_formula.evaluation.scoring.measures import Measure
from drift_formula.evaluation.scoring.ranks import concordant_classes
from drift_formula.evaluation.scoring.row_scores import RowScores


@dataclass(frozen=True)
class EventStatus:
    """Each row holds ``size`` trials, and counts for so many ``cases`` and ``controls``.

    ``followed`` and ``time`` are given where the status is that at a time of follow-up.
    """

    cases: np.ndarray
    controls: np.ndarray
    size: np.ndarray
    weights: np.ndarray
    followed: FollowUp | None = None
    time: float = np.inf
    counted: np.ndarray | None = None

    @classmethod
    def known(
        cls, successes: np.ndarray, weights: np.ndarray, trials: np.ndarray | None = None
    ) -> "EventStatus":
        size = np.ones(len(weights)) if trials is None else trials
        return cls(successes.astype(float), size - successes, size, weights)

    @classmethod
    def by(cls, rows: FollowUp, time: float, counted: np.ndarray | None = None) -> "EventStatus":
        """Only the ``counted`` events are cases. A row that ended in another is a control."""
        censoring = Censoring.of(rows)
        at_entry, failure, last = censoring.row_weights(rows)
        size = ((rows.entry < time) & (time <= last)).astype(float)
        failed = rows.event & (rows.time <= time)
        case = failed if counted is None else failed & counted
        alive = (~failed & (rows.time >= time)) * at_entry
        controls = (failed & ~case) * failure + alive / censoring.uncensored[censoring.step(time)]
        return cls(size * case * failure, size * controls, size, rows.weights, rows, time, counted)

    def take(self, chosen: np.ndarray) -> "EventStatus":
        """Some rows, with weights from their own censoring."""
        if self.followed is None:
            return self.known(self.cases[chosen], self.weights[chosen], self.size[chosen])
        counted = None if self.counted is None else self.counted[chosen]
        return self.by(self.followed.take(chosen), self.time, counted)

    def observed(self) -> Measure:
        """The share with the event. It is Kaplan and Meier's, or Aalen and Johansen's."""
        return self._ratio(self.cases, self.size)

    def observed_expected(self, risk: np.ndarray) -> Measure:
        return self._ratio(self.cases, self.size * risk)

    def brier(self, risk: np.ndarray) -> Measure:
        return self._ratio(self.cases * (1 - risk) ** 2 + self.controls * risk**2, self.size)

    def auc(self, risk: np.ndarray, parts: list[slice]) -> Measure:
        """The share of pairs of a case and a control, from the same part, that are in order."""
        columns = risk, self.cases, self.controls, self.weights
        pairs = [concordant_classes(*(column[part] for column in columns)) for part in parts]
        plain = Measure.of(RowScores.pooled(pairs))
        return Measure(plain.value, plain.influence + self.through_censoring(plain.influence))

    def _ratio(self, total: np.ndarray, count: np.ndarray) -> Measure:
        with np.errstate(divide="ignore", invalid="ignore"):
            plain = Measure.of(RowScores(total, count, self.weights))
            added = self.through_censoring(total / (self.weights @ count))
        return Measure(plain.value, plain.influence + added)

    def through_censoring(self, slopes: np.ndarray) -> np.ndarray:
        """Each row's influence by way of the product-limit estimate of censoring.

        ``slopes`` are a statistic's derivatives by the log of each row's inverse probability, per
        unit of its weight. That log is a sum of -log(1 - hazard) over the censoring times passed.
        """
        if (rows := self.followed) is None:
            return np.zeros(len(slopes))
        times, hazards = rows.hazards(of_events=False)
        inside = (hazards < 1) & (times < self.time)
        times, hazards = times[inside], hazards[inside]

        def passing(values: np.ndarray) -> np.ndarray:
            ended = weight_before(rows.time, values, np.nextafter(times, np.inf))
            return weight_before(rows.entry, values, times) - ended

        rates = passing(self.weights * slopes) / passing(self.weights)
        stayed = np.append(0.0, np.cumsum(rates * hazards))
        left = np.append(0.0, np.cumsum(rates * (1 - hazards)))
        before, after = (np.searchsorted(times, rows.time, side) for side in ("left", "right"))
        exposure = stayed[before] - stayed[np.searchsorted(times, rows.entry, "right")]
        return ~rows.event * (left[after] - left[before]) - exposure
