"""Coverage of the 95% confidence intervals of average() and contrast(), and their speed.

python benchmarks/averages.py [--runs 100] [--rows 500] [--cases drift cox ...] [--speed]

The treatment is either randomised, or confounded with x, whose effect is a sine, and with z. Most
cases fit nb(x), z and the treatment. In those marked as wrong, the model cannot describe the data.
The true values are averages over each sample's own covariates, computed exactly. Each interval is
compared with that of the plain average, which is debias=False.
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
DESIGNS = "randomised", "confounded"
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


def crossing(rows: pd.DataFrame) -> "Law":
    """Weibull hazards that fall under treatment, and rise without it."""
    law = stats.weibull_min(
        2.2 - 1.5 * rows.treated.to_numpy(), scale=np.exp(0.3 - location(rows) / 2)
    )
    return Law(law.cdf, law.ppf)


def costs(rows: pd.DataFrame) -> "Law":
    """Treatment raises the typical cost, and makes it much less skewed."""
    shape = 0.5 + 2.5 * rows.treated.to_numpy()
    law = stats.gamma(shape, scale=np.exp(location(rows) / 2) / shape)
    return Law(law.cdf, law.ppf, law.mean())


def modified(law: Callable[[np.ndarray], object]) -> Callable[[pd.DataFrame], "Law"]:
    """The treatment reverses the effect of z."""
    return lambda rows: frozen(law)(rows.assign(z=rows.z * (1 - 2.5 * rows.treated)))


def grouped(rows: pd.DataFrame) -> "Law":
    """A logit model with a standard normal random intercept, which is integrated out."""
    nodes, weights = special.roots_hermitenorm(30)
    law = stats.bernoulli(
        special.expit(location(rows)[:, None] - 1 + nodes) @ weights / weights.sum()
    )
    return Law(
        law.cdf, lambda u: 1 * (special.logit(u) + location(rows) - 1 + rows.effect > 0), law.mean()
    )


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
    "logit, mixed": Case(f"y | {TERMS} + (1 | cluster) ~ logit", grouped, MEAN),
    "logit, deep": Case("y | deep(x, z) + treated ~ logit", BINARY, MEAN),
    "normal, all deep": Case("y | deep(x, z, treated) ~ normal", frozen(stats.norm), MEAN),
    "drift, wrong shape": Case(f"y | {TERMS} ~ drift", costs, (*MEAN, ("quantile", 0.5))),
    "lognormal, wrong shape": Case(f"y | {TERMS} ~ lognormal", costs, (*MEAN, ("survival", 1.0))),
    "probit, wrong terms": Case(
        f"y | {TERMS} ~ probit", modified(lambda eta: stats.bernoulli(special.expit(eta - 1))), MEAN
    ),
    "negbin, wrong terms": Case(
        "y | x + z + treated ~ negbin", modified(lambda eta: stats.poisson(np.exp(eta))), MEAN
    ),
    "cox, wrong hazards": Case(
        f"Surv(y, event) | {TERMS} ~ cox", crossing, (("survival", 0.5), ("rmst", 1.5))
    ),
}


def simulate(case: Case, n: int, seed: int, confounded: bool = True) -> pd.DataFrame:
    rng = np.random.default_rng([seed, n])
    latent = np.sqrt(0.5) * (rng.normal(size=(n, 3)) + rng.normal(size=(n, 1)))
    latent[:, 2] = latent[:, 2] if confounded else rng.normal(size=n)
    rows = pd.DataFrame({"x": special.ndtr(latent[:, 0]), "z": latent[:, 1]})
    rows = rows.assign(treated=1 * (latent[:, 2] > 0), cluster=np.arange(n) // CLUSTER_ROWS)
    rows["effect"], noise = rng.normal(size=n)[rows.cluster], rng.normal(size=n)
    if "groups" in case.options:
        noise = np.sqrt(0.5) * (noise + rows.effect.to_numpy())
    y = np.asarray(case.law(rows).ppf(special.ndtr(noise)))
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


def run(name: str, design: str, n: int, seed: int) -> dict[str, float]:
    case, held = CASES[name], {}
    rows = simulate(case, n, seed, design == "confounded")
    results = drift(case.formula, rows).fit(**case.options)
    for which, at in case.quantities:
        true, (quantity, asked) = partial(truth, case, which, at), asking(which, at)
        average, contrast = partial(results.average, **asked), partial(results.contrast, **asked)
        control, treated = true(rows, treated=0), true(rows, treated=1)
        found = {
            "average": (partial(average, set={"treated": 1}), treated),
            "difference": (partial(contrast, "treated"), treated - control),
        }
        if design == "confounded" and "wrong" not in name:
            change = true(rows, x=0.7) - true(rows, x=0.3)
            found["along x"] = partial(contrast, "x", values=(0.3, 0.7)), change
            # A quantile of a step function has no derivative.
            if not ("coxph" in case.formula and which == "quantile"):
                down, up = (true(rows, z=rows.z + step) for step in (-STEP, STEP))
                found["slope in z"] = partial(contrast, "z"), (up - down) / (2 * STEP)
        for label, (ask, value) in found.items():
            try:
                corrected, plain = (ask(debias=debias).iloc[0] for debias in (True, False))
            except DataError:  # a network that learnt nothing has no derivative
                continue
            held |= {
                f"{quantity}|{label}|covered": 100.0
                * (corrected.lower <= value <= corrected.upper),
                f"{quantity}|{label}|plain": 100.0 * (plain.lower <= value <= plain.upper),
                f"{quantity}|{label}|width": (corrected.upper - corrected.lower)
                / (plain.upper - plain.lower),
            }
    return held


def coverage(names: list[str], n: int, runs: int) -> pd.DataFrame:
    keys = [(name, d, n, s) for s in range(runs) for name in names for d in DESIGNS]
    found = resume("averages", {k: partial(run, *k) for k in keys}, ["case", "design", "n", "seed"])
    means = found.groupby(["case", "design"], sort=False).mean().filter(like="|")
    means.columns = pd.MultiIndex.from_tuples([name.split("|") for name in means.columns])
    return means.stack([0, 1], future_stack=True).dropna(how="all").round(2)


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
    parser.add_argument("--runs", type=int, default=100)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--speed", action="store_true")
    given = parser.parse_args()
    if given.speed:
        report(speed(given.cases), "averages_speed")
    else:
        report(coverage(given.cases, given.rows, given.runs), "averages")
