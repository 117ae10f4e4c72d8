"""The proportion of responses below their predicted quantiles, for any kind of censoring.

The probability integral transform ``F_i(Y_i)`` is uniform if the model is right. It is known to lie
in ``(lower[i], upper[i]]``, or to equal both bounds. Each function returns an estimate for each of
`LEVELS`, or None where censoring leaves too little information.
"""

import numpy as np

from drift_formula.evaluation.scoring.recalibration import EventStatus
from drift_formula.evaluation.scoring.standard_errors import Measure, RowScores
from drift_formula.evaluation.scoring.survival import Censoring, FollowUp

LEVELS = np.array([0.025, *np.arange(1, 10) / 10, 0.975])
# As a fraction of the information without censoring. With less, an estimate depends on a few
# heavily weighted rows, and neither it nor its standard error can be trusted.
_LEAST_INFORMATION = 0.1
_MOST_STEPS = 5_000  # of the EM algorithm, which converges slowly under heavy censoring

Shares = list[Measure | None]


def _below(lower: np.ndarray, upper: np.ndarray) -> np.ndarray:
    """Return the fraction of each row's interval that is below each level, as (levels, rows)."""
    with np.errstate(divide="ignore", invalid="ignore"):
        part = ((LEVELS[:, None] - lower) / (upper - lower)).clip(0, 1)
    return np.where(upper > lower, part, upper <= LEVELS[:, None])


def uncensored_shares(lower: np.ndarray, upper: np.ndarray, weights: np.ndarray) -> Shares:
    """Return the proportions, spreading a discrete value evenly over its interval."""
    return [Measure.of(RowScores.mean_of(part, weights)) for part in _below(lower, upper)]


def right_censored_shares(levels: np.ndarray, event: np.ndarray, weights: np.ndarray) -> Shares:
    """Return the proportions from the Kaplan-Meier curve of the transformed responses."""
    rows = FollowUp(np.full(len(levels), -np.inf), levels, event, weights)
    censoring = Censoring.of(rows)
    followed = censoring.uncensored[censoring.step(LEVELS)] * (censoring.breaks[1] >= LEVELS)
    return [
        EventStatus.by(rows, level).observed() if share >= _LEAST_INFORMATION else None
        for level, share in zip(LEVELS, followed, strict=True)
    ]


def interval_censored_shares(lower: np.ndarray, upper: np.ndarray, weights: np.ndarray) -> Shares:
    """Return the maximum likelihood estimates for a density that is constant between levels."""
    widths, total = np.diff(LEVELS, prepend=0, append=1), weights.sum()
    cells = np.diff(_below(lower, upper), axis=0, prepend=0, append=1).T
    ratios, masses = cells / widths, widths
    for _ in range(_MOST_STEPS):
        masses, last = masses * ((weights / (ratios @ masses)) @ ratios) / total, masses
        if np.abs(masses - last).max() < 1e-9:
            break

    def linearised(masses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows' influences on the proportions, and the variances from one row."""
        scores = ratios * masses / (ratios @ masses)[:, None] - masses
        # With the ridge, a proportion that is not identified gets a huge variance.
        information = scores.T * weights @ scores / total + 1e-10 * np.eye(len(masses))
        slopes = np.cumsum(np.diag(masses) - np.outer(masses, masses), axis=0)[:-1]
        solved = np.linalg.solve(information, slopes.T)
        return scores @ solved / total, (slopes.T * solved).sum(0)

    known = _LEAST_INFORMATION * linearised(widths)[1] <= LEVELS * (1 - LEVELS)
    found = map(Measure, np.cumsum(masses)[:-1].tolist(), linearised(masses)[0].T)
    return [measure if usable else None for measure, usable in zip(found, known, strict=True)]
