"""Simulated survival studies that are hard for a smooth baseline, for tests and for a benchmark.

The covariate ``x`` has the log hazard ratio `EFFECT`, and ``a`` has none. The levels of strata are
correlated with ``x``. About a quarter of the rows are censored.
"""

import warnings
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy import special

from drift_formula import drift

EFFECT = 0.7
TIMES = np.array([0.25, 0.5, 0.75, 1.25])  # at which curves are judged
_GRID = np.linspace(0, 3, 1201)
_MIDDLES = (_GRID[1:] + _GRID[:-1]) / 2
HAZARDS = {
    "smooth": 1.5 * _MIDDLES**0.5,
    "jump": np.where(_MIDDLES <= 0.5, 0.3, 2.4),
    "small jump": np.where(_MIDDLES <= 0.5, 0.7, 1.4),
    "drop": np.where(_MIDDLES <= 0.25, 3.0, 0.4),
    "spike": np.where((_MIDDLES > 0.5) & (_MIDDLES <= 0.55), 12.0, 0.5),
}


@dataclass(frozen=True)
class Study:
    """A design. Times are rounded up to multiples of ``visits``, and groups have ``size`` rows."""

    formula: str = "Surv(time, event) | x + a"
    hazard: str = "smooth"
    visits: float = 0.0
    size: int = 0
    rows: int = 400
    clustered: bool = False

    def survival(self, level=0.0):
        """Return the true curve at `TIMES`, for x = 0."""
        return np.exp(-np.interp(TIMES, _GRID, self._cumulative) * np.exp(level))

    @property
    def _cumulative(self):
        return np.append(0, np.cumsum(HAZARDS[self.hazard] * np.diff(_GRID)))

    def simulate(self, seed):
        rng, n = np.random.default_rng(seed), self.rows
        g = np.arange(n) // (self.size or n)
        (x, noise), (shared, other) = rng.normal(size=(2, n)), rng.normal(size=(2, g[-1] + 1))
        level = np.zeros(n)
        if self.clustered:  # a normal copula, so that the model holds marginally
            noise = 0.5 * shared[g] + 0.75**0.5 * noise
        elif self.size:
            level = 0.7 * shared[g]
            x += 0.5 * (shared if "strata" in self.formula else other)[g]
        needed = -special.log_ndtr(noise) / np.exp(EFFECT * x + level)
        time, end = np.interp(needed, self._cumulative, _GRID), rng.uniform(0.5, 2.75, n)
        if self.visits:
            time, end = (np.ceil(each / self.visits) * self.visits for each in (time, end))
        event, gap, phase = time <= end, 0.25, rng.uniform(0, 0.25, n)
        upper = phase + gap * np.ceil((time - phase) / gap)
        seen = upper <= end
        lower = np.where(seen, upper - gap, phase + gap * np.floor((end - phase) / gap))
        columns = {"time": np.minimum(time, end), "event": 1 * event, "x": x, "a": np.arange(n) % 2}
        bounds = {"lower": lower.clip(0), "upper": np.where(seen, upper, np.inf)}
        return pd.DataFrame(columns | bounds | {"g": g, "level": level})

    def fit(self, rows, model="cox"):
        options = {"cov_type": "cluster", "groups": "g"} if self.clustered else {}
        return drift(f"{self.formula} ~ {model}", rows).fit(progress=False, **options)

    def analyse(self, seed, model="cox"):
        """Return the estimate, whether intervals cover the truth, and the error of a curve."""
        rows = self.simulate(seed)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            results = self.fit(rows, model)
            new = rows[:1].assign(x=0.0, a=0)
            curve = results.get_prediction(new, "survival", TIMES).summary_frame()
        (lower, upper), truth = results.conf_int().loc["x"], self.survival(rows["level"][0])
        errors = curve.iloc[:, -3].to_numpy() - truth
        covered = (curve["lower"] <= truth) & (truth <= curve["upper"])
        return (
            {"estimate": results.params["x"], "covered": lower <= EFFECT <= upper}
            | {"rejected": results.pvalues["a"] < 0.05, "converged": results.converged}
            | {f"covered at {t}": each for t, each in zip(TIMES, covered, strict=True)}
            | {f"error at {t}": each for t, each in zip(TIMES, errors, strict=True)}
        )


_STRATA = "Surv(time, event) | x + a + strata(g)"
STUDIES = {
    "smooth": Study(),
    "strata of 5": Study(_STRATA, size=5),
    "strata of 2": Study(_STRATA, size=2),
    "strata of 25": Study(_STRATA, size=25),
    "strata of 5, ties": Study(_STRATA, size=5, visits=0.25),
    "strata of 5, intervals": Study("Interval(lower, upper) | x + a + strata(g)", size=5),
    "strata of 5, scale part": Study(f"{_STRATA} | a", size=5),
    "ties": Study(visits=0.25),
    "ties, varying effect": Study("Surv(time, event) | x + varying(a)", visits=0.25),
    "jump": Study(hazard="jump"),
    "small jump": Study(hazard="small jump"),
    "drop": Study(hazard="drop"),
    "spike": Study(hazard="spike"),
    "jump, frailty": Study("Surv(time, event) | x + a + (1 | g)", "jump", size=20),
    "clusters": Study(size=25, rows=1000, clustered=True),
}
