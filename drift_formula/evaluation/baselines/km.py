"""The Kaplan-Meier baseline, which gives every row the same curve."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from statsmodels.duration.survfunc import SurvfuncRight

from drift_formula.data import Sample
from drift_formula.data.rounding import snap_to, with_tied_times
from drift_formula.evaluation.baselines.counterparts import FittedBaseline
from drift_formula.evaluation.scoring.follow_up import FollowUp


@dataclass(frozen=True)
class SurvivalSteps:
    """``survival[i]`` holds once i of ``times`` have passed. It has no density."""

    times: np.ndarray
    survival: np.ndarray
    rows: int

    def logsf(self, time: Any) -> np.ndarray:
        passed = np.searchsorted(self.times, snap_to(time, self.times), side="right")
        return np.log(self.survival)[passed] + np.zeros(self.rows)


def fit_km(sample: Sample) -> FittedBaseline:
    times = FollowUp.of(with_tied_times(sample.rows.outcomes), sample.rows.weights)
    entry = np.maximum(times.entry, np.nextafter(times.time.min(), -np.inf))
    curve = SurvfuncRight(times.time, times.event * 1.0, entry=entry, freq_weights=times.weights)
    # Where all at risk fail, statsmodels gives 0 and then goes on from 1e-16. Keeping the curve
    # positive and falling lets it be conditioned on a later entry.
    survival = np.maximum(np.append(1.0, curve.surv_prob), np.finfo(float).tiny)
    survival = np.maximum.accumulate(survival[::-1])[::-1]
    return FittedBaseline(lambda new: SurvivalSteps(curve.surv_times, survival, len(new)), None)
