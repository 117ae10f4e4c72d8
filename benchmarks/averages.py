"""Coverage of the 95% confidence intervals of average() and contrast(), and their speed.

python benchmarks/averages.py [--runs 1000] [--rows 500] [--cases drift cox ...] [--speed]

Treatment is confounded with x, whose effect is a sine, and with z. Each case fits nb(x), z and the
treatment. The true values are averages over each sample's own covariates, computed exactly.
"""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd
from common import report, resume
from scipy import integrate, optimize, special, stats

from drift_formula import DataError, drift

TERMS = "nb(x) + z + treated"
CUTS = np.array([-0.8, 0.3, 1.2, np.inf])
CLUSTER_ROWS = 5
STEP = 1e-4


def location(rows: pd.DataFrame) -> np.ndarray:
    return (0.7 * np.sin(2 * np.pi * rows.x) + 0.5 * rows.z + 0.5 * rows.treated).to_numpy()


def skewed(rows: pd.DataFrame) -> "Law":
    """y = latent + exp(latent / 2), where treatment increases the latent variance."""
    latent = stats.norm(location(rows), np.exp(0.3 * rows.treated.to_numpy()))
    mean = latent.mean() + np.exp(latent.mean() / 2 + latent.var() / 8)
    return Law(
        lambda y: latent.cdf(y - 2 * special.wrightomega(y / 2 - np.log(2))),
        lambda u: latent.ppf(u) + np.exp(latent.ppf(u) / 2),
        mean,
    )


def hazards(rows: pd.DataFrame) -> "Law":
    """Proportional hazards with a log-logistic baseline."""
    risk = np.exp(location(rows))
    return Law(
        lambda t: -np.expm1(-np.log1p(max(t, 0) ** 3) * risk),
        lambda u: np.expm1(-np.log1p(-u) / risk) ** (1 / 3),
    )


def competing(rows: pd.DataFrame) -> "Law":
    """Two causes with constant hazards. Treatment also lowers the hazard of the second."""
    first, second = 0.5 * np.exp(location(rows)), 0.4 * np.exp(-0.4 * rows.treated.to_numpy())
    time = stats.expon(scale=1 / (first + second))
    return Law(time.cdf, time.ppf, first=first / (first + second))


def graded(rows: pd.DataFrame) -> "Law":
    eta = location(rows)
    return Law(
        lambda k: special.expit(CUTS[int(k)] - eta),
        lambda u: np.digitize(eta + special.logit(u), CUTS),
    )


def frozen(law: Callable[[np.ndarray], object]) -> Callable[[pd.DataFrame], "Law"]:
    def of(rows: pd.DataFrame) -> Law:
        found = law(location(rows))
        return Law(found.cdf, found.ppf, found.mean())

    return of


@dataclass(frozen=True)
class Law:
    cdf: Callable[[float], np.ndarray]
    ppf: Callable[[np.ndarray], np.ndarray]
    mean: np.ndarray | None = None
    first: np.ndarray | None = None  # the probability that an event is of the first cause

    def average(self, which: str, at: float | None) -> float:
        if which == "mean":
            return self.mean.mean()
        if which == "quantile":
            return optimize.brentq(lambda y: self.cdf(y).mean() - at, -50, 200)
        if which == "incidence":
            return (self.first * self.cdf(at)).mean()
        if which == "rmst":
            return integrate.quad(lambda t: 1 - self.cdf(t).mean(), 0, at)[0]
        return self.cdf(at).mean() if which == "cdf" else 1 - self.cdf(at).mean()


@dataclass(frozen=True)
class Case:
    formula: str
    law: Callable[[pd.DataFrame], Law]
    quantities: tuple[tuple[str, float | None], ...]
    options: dict[str, str] = field(default_factory=dict)


BINARY = frozen(lambda eta: stats.bernoulli(special.expit(eta - 1)))
COUNTS = frozen(lambda eta: stats.nbinom(2, 2 / (2 + np.exp(eta + 0.5))))
MEAN = (("mean", None),)
TIMES = (("survival", 1.0), ("quantile", 0.5))
CASES = {
    "drift": Case(
        f"y | {TERMS} | treated ~ drift",
        skewed,
        (*MEAN, ("quantile", 0.5), ("quantile", 0.9), ("survival", 4.0)),
    ),
    "cox": Case(f"Surv(y, event) | {TERMS} ~ cox", hazards, TIMES),
    "coxph": Case(f"Surv(y, event) | {TERMS} ~ coxph", hazards, (*TIMES, ("rmst", 1.5))),
    "causes": Case(f"Causes(y, event) | {TERMS} ~ coxph", competing, (("incidence", 1.0),)),
    "polr": Case(f"y | {TERMS} ~ polr", graded, (("cdf", 1),)),
    "logit": Case(f"y | {TERMS} ~ logit", BINARY, MEAN),
    "negbin": Case(f"y | {TERMS} ~ negbin", COUNTS, (*MEAN, ("cdf", 0))),
    "poisson, HC0": Case(f"y | {TERMS} ~ poisson", COUNTS, MEAN, {"cov_type": "HC0"}),
    "logit, clusters": Case(
        f"y | {TERMS} ~ logit", BINARY, MEAN, {"cov_type": "cluster", "groups": "cluster"}
    ),
    "logit, deep": Case("y | deep(x, z) + treated ~ logit", BINARY, MEAN),
    "logit, curves and deep": Case(
        "y | nb(x) + nb(z) + deep(x, z) + treated ~ logit", BINARY, MEAN
    ),
}


def simulate(case: Case, n: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, n])
    latent = np.sqrt(0.5) * (rng.normal(size=(n, 3)) + rng.normal(size=(n, 1)))
    rows = pd.DataFrame({"x": special.ndtr(latent[:, 0]), "z": latent[:, 1]})
    rows = rows.assign(treated=1 * (latent[:, 2] > 0), cluster=np.arange(n) // CLUSTER_ROWS)
    noise = rng.normal(size=n)
    if "groups" in case.options:
        noise = np.sqrt(0.5) * (noise + rng.normal(size=n)[rows.cluster])
    y = case.law(rows).ppf(special.ndtr(noise))
    if "event" not in case.formula:
        return rows.assign(y=y)
    censoring = rng.uniform(0, 2.95, n)
    cause = 1 if (first := case.law(rows).first) is None else 1 + (rng.uniform(size=n) > first)
    return rows.assign(y=np.minimum(y, censoring), event=cause * (y <= censoring))


def truth(case: Case, which: str, at: float | None, rows: pd.DataFrame, **setting: object) -> float:
    return case.law(rows.assign(**setting)).average(which, at)


def asking(which: str, at: float | None) -> tuple[str, dict[str, object]]:
    """Return a quantity's name, and the keyword arguments that request it."""
    arguments = {"which": which, "at": at, "cause": 1 if which == "incidence" else None}
    return which if at is None else f"{which} {at:g}", arguments


def run(name: str, n: int, seed: int) -> dict[str, float]:
    case, held = CASES[name], {}
    rows = simulate(case, n, seed)
    results = drift(case.formula, rows).fit(**case.options)
    for which, at in case.quantities:
        true, (quantity, asked) = partial(truth, case, which, at), asking(which, at)
        average, contrast = partial(results.average, **asked), partial(results.contrast, **asked)
        control, treated = true(rows, treated=0), true(rows, treated=1)
        found = {
            "average": (average(set={"treated": 1}), treated),
            "by": (average(by="treated"), true(rows[rows.treated == 0])),
            "difference": (contrast("treated"), treated - control),
            "ratio": (contrast("treated", kind="ratio"), treated / control),
            "x: 0.7 - 0.3": (
                contrast("x", values=(0.3, 0.7)),
                true(rows, x=0.7) - true(rows, x=0.3),
            ),
        }
        # A quantile of a step function has no derivative.
        for column in () if "coxph" in case.formula and which == "quantile" else "zx":
            down, up = (true(rows, **{column: rows[column] + step}) for step in (-STEP, STEP))
            try:
                found[f"{column}: slope"] = contrast(column), (up - down) / (2 * STEP)
            except DataError:  # a network that learnt nothing has no derivative
                held[f"{quantity}|{column}: slope"] = 0.0
        for label, (table, value) in found.items():
            held[f"{quantity}|{label}"] = float(table.lower[0] <= value <= table.upper[0])
    return held


def coverage(names: list[str], n: int, runs: int) -> pd.DataFrame:
    tasks = {(name, n, s): partial(run, name, n, s) for s in range(runs) for name in names}
    shares = resume("averages", tasks, ["case", "n", "seed"]).groupby("case", sort=False).mean()
    shares = shares.filter(like="|")
    shares.columns = pd.MultiIndex.from_tuples([name.split("|") for name in shares.columns])
    return (100 * shares).stack(0, future_stack=True).dropna(how="all")


def speed(names: list[str], n: int = 100_000) -> pd.DataFrame:
    """Return the CPU seconds that the treatment contrast takes for each quantity."""
    seconds = {}
    for name in names:
        case = CASES[name]
        results = drift(case.formula, simulate(case, n, 0)).fit(**case.options)
        for which, at in case.quantities:
            (quantity, asked), start = asking(which, at), time.process_time()
            results.contrast("treated", **asked)
            seconds[name, quantity] = time.process_time() - start
    return pd.Series(seconds).to_frame("seconds")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--speed", action="store_true")
    given = parser.parse_args()
    if given.speed:
        report(speed(given.cases), "averages_speed")
    else:
        report(coverage(given.cases, given.rows, given.runs), "averages")
