"""Penalised fitting of a statsmodels likelihood, with smoothing chosen by REML.

statsmodels' own ``GLMGam`` searches for its penalties by refitting, and ignores the family and the
offset while it cross-validates. So the likelihood is statsmodels', and the search is made here.
"""

from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy import linalg

from drift_formula.exceptions import ConvergenceWarning, warn

MOST_STEPS = 100
# Many updates a step are fast, but can cycle; one a step is steadier.
FAST_STEPS = 15
UPDATES_A_FAST_STEP = 20
# Keeps a coefficient finite where the data push it to infinity, as for a level with no events.
FAINT_RIDGE = 1e-7


class Likelihood(Protocol):
    """A generalised linear model with unit dispersion."""

    def deviance(self, params: np.ndarray) -> float: ...

    def derivatives(self, params: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The score and the Fisher information."""


@dataclass(frozen=True)
class PenalisedFit:
    params: np.ndarray
    covariance: np.ndarray
    dispersion: float


@np.errstate(over="ignore", invalid="ignore", divide="ignore")  # a trial step may overflow
def fit_penalised(
    likelihood: Likelihood, penalties: np.ndarray, start: np.ndarray, nobs: float | None = None
) -> PenalisedFit:
    """Alternate scoring steps with Fellner-Schall updates of the penalties' weights.

    ``penalties`` has a diagonal penalty in each row. The dispersion is estimated if ``nobs`` is
    given, and is 1 otherwise.
    """
    params, deviance, dispersion = start, likelihood.deviance(start), 1.0
    score, information = likelihood.derivatives(params)
    used = penalties > 0
    typical = (used @ np.diag(information) + FAINT_RIDGE) / used.sum(axis=1)
    # REML can have several optima. Like mgcv, start where a typical coefficient is half shrunk.
    weights = typical / np.exp(np.log(np.where(used, penalties, 1)).sum(axis=1) / used.sum(axis=1))
    shares = np.zeros(len(start))
    for steps in range(MOST_STEPS):
        before = shares
        for _ in range(UPDATES_A_FAST_STEP if steps < FAST_STEPS else 1):
            ridge = weights @ penalties + FAINT_RIDGE
            inverse = _inverse(information + np.diag(ridge))
            step = inverse @ (score - ridge * params)
            last, shares = shares, 1 - ridge * np.diag(inverse)
            if nobs is not None:
                residual = deviance - 2 * score @ step + step @ information @ step
                dispersion = max(residual, 1e-12) / max(nobs - shares.sum(), 1.0)
            if np.abs(shares - last).sum() < 1e-3:
                break
            # weight *= dispersion * tr((S^-1 - (H + S)^-1) S_j) / (b' S_j b), all S diagonal
            gain = dispersion * (penalties @ (shares / ridge))
            gain /= penalties @ (params + step) ** 2 + 1e-300
            weights = np.clip(weights * np.clip(gain, 0.01, 100), 1e-12 * typical, 1e7 * typical)

        decrement = step @ (score - ridge * params) / dispersion
        objective = deviance + ridge @ params**2
        for _ in range(40):
            deviance = likelihood.deviance(params + step)
            if deviance + ridge @ (params + step) ** 2 <= objective + 1e-10 * abs(objective):
                break
            step = step / 2
        params = params + step
        if decrement < 1e-4 and np.abs(shares - before).sum() < 1e-2:
            break
        score, information = likelihood.derivatives(params)
    else:
        warn(
            f"A baseline's smoothing had not settled after {MOST_STEPS} steps, so it may score "
            "worse than it could.",
            ConvergenceWarning,
        )
    return PenalisedFit(params, dispersion * inverse, dispersion)


def _inverse(matrix: np.ndarray) -> np.ndarray:
    root = np.sqrt(np.diag(matrix))
    scale = np.outer(root, root)
    identity = np.eye(len(matrix))
    return linalg.cho_solve(linalg.cho_factor(matrix / scale + 1e-12 * identity), identity) / scale
