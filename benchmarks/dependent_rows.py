"""The type I error rate and coverage of robust standard errors for correlated rows.

OMP_NUM_THREADS=1 python benchmarks/dependent_rows.py [series] [panel] [curve] [--runs 400]

series: HAC tests of a trend in 300 rows of autocorrelated noise, seen through several responses.
panel: a covariate without effect in groups whose errors are autocorrelated.
curve: the survival curve of coxph in clusters of 25.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from common import report, resume
from scipy import signal, special

from drift_formula import drift

CLUSTERED = {"cov_type": "cluster", "groups": "g"}
# Each model's response, from noise of unit variance.
RESPONSES = {
    "normal": lambda noise, rng: noise,
    "logit": lambda noise, rng: 1 * (noise > 0),
    "polr": lambda noise, rng: np.digitize(noise, [-0.6, 0, 0.6]),
    "poisson": lambda noise, rng: rng.poisson(np.exp(noise / 1.8)),
}


def autoregressive(rng: np.random.Generator, rho: float, count: int, length: int) -> np.ndarray:
    """Return ``count`` AR(1) series of unit variance, one after another."""
    shocks = rng.normal(size=(count, length + 100)) * np.sqrt(1 - rho**2)
    return signal.lfilter([1], [1, -rho], shocks)[:, 100:].ravel()


def series(rng: np.random.Generator, model: str, rho: float) -> dict[str, float]:
    y = RESPONSES[model](autoregressive(rng, rho, 1, 300), rng)
    rows = pd.DataFrame({"t": range(300), "y": y})
    fits = {t: drift(f"y | {t} ~ {model}", rows).fit(cov_type="HAC") for t in ("s(t)", "t")}
    return {t: fit.term_tests().pvalue[t] < 0.05 for t, fit in fits.items()}


def panel(rng: np.random.Generator, model: str, groups: int) -> dict[str, float]:
    g, t = np.divmod(np.arange(groups * 25), 25)
    x, noise = (autoregressive(rng, rho, groups, 25) for rho in (0.8, 0.7))
    y = RESPONSES[model](noise + 0.6 * rng.normal(size=groups)[g], rng)
    rows = pd.DataFrame({"g": g, "t": t, "x": x, "y": y})
    built = drift(f"y | x + (1 | g) ~ {model}", rows, time="t")
    plain = built.fit()
    return {
        "warns": "autocorrelated" in plain.summary().extra_txt,
        "model-based": plain.pvalues["x"] < 0.05,
        "clustered": built.fit(**CLUSTERED).pvalues["x"] < 0.05,
    }


def curve(rng: np.random.Generator, model: str, groups: int) -> dict[str, float]:
    g, times = np.arange(groups * 25) // 25, np.array([0.2, 0.7, 1.5])
    x, noise = rng.normal(size=(2, len(g)))
    time = -special.log_ndtr((rng.normal(size=groups)[g] + noise) / 2**0.5) / np.exp(x / 2)
    end = rng.uniform(0.5, 4, len(g))
    rows = pd.DataFrame({"g": g, "x": x, "t": np.minimum(time, end), "e": time <= end})
    results = drift(f"Surv(t, e) | x ~ {model}", rows).fit(**CLUSTERED)
    found = results.get_prediction({"x": [0]}, "survival", times).summary_frame()
    covered = (found.lower < np.exp(-times)) & (np.exp(-times) < found.upper)
    return {f"covered at {at}": each for at, each in zip(times, covered, strict=True)}


STUDIES = {
    "series": (series, [(model, 0.8) for model in RESPONSES] + [("logit", 0.5), ("poisson", 0.5)]),
    "panel": (panel, [("normal", 6), ("normal", 12), ("logit", 12)]),
    "curve": (curve, [("coxph", 6), ("coxph", 40)]),
}


def cell(study: str, model: str, setting: float, runs: int) -> dict[str, float]:
    found = [STUDIES[study][0](np.random.default_rng(s), model, setting) for s in range(runs)]
    return pd.DataFrame(found).mean().to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", default=list(STUDIES))
    parser.add_argument("--runs", type=int, default=400)
    given = parser.parse_args()
    keys = [(study, *case, given.runs) for study in given.studies for case in STUDIES[study][1]]
    cells = {key: partial(cell, *key) for key in keys}
    table = resume("dependent_rows", cells, ["study", "model", "setting", "runs"])
    report(table.round(3), "dependent_rows")


if __name__ == "__main__":
    main()
