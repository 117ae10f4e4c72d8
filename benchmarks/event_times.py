"""Speed of coxph compared with R, and coverage and type I error rates of survival models.

OMP_NUM_THREADS=1 python benchmarks/event_times.py speed
OMP_NUM_THREADS=1 python benchmarks/event_times.py simulations [--runs N] [--cases finegray ...]

Times are CPU seconds on one thread, so a busy machine changes them little.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import report, resume, run_r
from scipy import integrate, special

from drift_formula import drift

N = 400
PEOPLE = pd.DataFrame({"x": [0, 1, 1], "z": [0.0, -1.0, 1.0]})
TIMES, LANDMARK = np.array([0.6, 0.9, 1.3]), 0.4
SIZES = [(rows, 1) for rows in (20_000, 200_000, 2_000_000)]
SIZES += [(200_000, strata) for strata in (10, 1_000, 100_000)]

Figures = dict[str, float]


def covariates(rng: np.random.Generator, n: int = N) -> pd.DataFrame:
    """A 0/1 x, a normal z, and a uniform u that is correlated with z and has no effect."""
    z = rng.normal(size=n)
    u = special.ndtr(0.6 * z + 0.8 * rng.normal(size=n))
    return pd.DataFrame({"x": rng.integers(2, size=n), "z": z, "u": u})


def risk(rows: pd.DataFrame) -> np.ndarray:
    return np.exp(0.5 * rows.z - 0.4 * rows.x).to_numpy()


def rival_risk(rows: pd.DataFrame) -> np.ndarray:
    return 0.4 * np.exp(0.3 * rows.x - 0.3 * rows.z).to_numpy()


def event_times(rng: np.random.Generator, risks: np.ndarray) -> np.ndarray:
    """Draw event times with a log-logistic baseline, whose hazard rises and then falls."""
    return np.sqrt(np.expm1((rng.exponential(size=len(risks)) / risks).clip(max=700)))


def survival(t: Any) -> np.ndarray:
    """Return the true survival probabilities of PEOPLE, along the last axis."""
    return (1 + np.square(t)[..., None]) ** -risk(PEOPLE)


def censor(rng: np.random.Generator, rows: pd.DataFrame, t: Any, cause: Any = 1) -> pd.DataFrame:
    end = rng.uniform(0.3, 4, len(rows))
    return rows.assign(time=np.minimum(t, end), status=cause * (t <= end))


def integrals(function: Callable[[float], np.ndarray]) -> np.ndarray:
    return np.array([integrate.quad_vec(function, 0, end)[0] for end in TIMES])


def covered(limits: pd.DataFrame, truth: Any) -> np.ndarray:
    return np.asarray((limits["lower"] <= truth) & (truth <= limits["upper"]))


def coverage(results: Any, which: str, truth: np.ndarray, **options: Any) -> float:
    """Return the coverage over PEOPLE and TIMES. ``truth`` has the shape (times, people)."""
    limits = results.get_prediction(PEOPLE, which, TIMES, **options).summary_frame()
    return covered(limits, truth.T.ravel()).mean()


def rejects(results: Any, term: str) -> bool:
    return results.term_tests().loc[term, "pvalue"] < 0.05


def holds(results: Any, name: str, truth: float) -> bool:
    lower, upper = results.conf_int().loc[name]
    return lower <= truth <= upper


def curves(model: str, rng: np.random.Generator) -> Figures:
    rows = covariates(rng)
    rows = censor(rng, rows, event_times(rng, risk(rows)))
    results = drift(f"Surv(time, status) | x + z ~ {model}", rows).fit(progress=False)
    conditional = survival(TIMES) / survival(LANDMARK)
    return {
        "survival": coverage(results, "survival", survival(TIMES)),
        "conditional survival": coverage(results, "survival", conditional, given=LANDMARK),
        "rmst": coverage(results, "rmst", integrals(survival)),
    }


def causes(model: str, rng: np.random.Generator) -> Figures:
    """A second cause has a constant hazard."""
    rows, rate = covariates(rng), rival_risk(PEOPLE)
    first, second = event_times(rng, risk(rows)), rng.exponential(1 / rival_risk(rows))
    rows = censor(rng, rows, np.minimum(first, second), 1 + (second < first))
    results = drift(f"Causes(time, status) | x + z ~ {model}", rows).fit(progress=False)

    def free(t: Any) -> np.ndarray:
        return survival(t) * np.exp(-np.multiply.outer(t, rate))

    incidence = 1 - free(TIMES) - integrals(lambda t: rate * free(t))
    return {
        "survival": coverage(results, "survival", free(TIMES)),
        "conditional survival": coverage(
            results, "survival", free(TIMES) / free(LANDMARK), given=LANDMARK
        ),
        "rmst": coverage(results, "rmst", integrals(free)),
        "incidence": coverage(results, "incidence", incidence, cause=1),
    }


def subdistribution_rows(rng: np.random.Generator) -> pd.DataFrame:
    """Cause 1 has the incidence 1 - (1 - 0.6 (1 - exp(-t))) ** risk, and cause 2 takes the rest."""
    rows = covariates(rng)
    share = (1 - rng.uniform(size=N) ** (1 / risk(rows))) / 0.6
    first = -np.log1p(-np.where(share < 1, share, 0))
    t = np.where(share < 1, first, rng.exponential(0.4 / rival_risk(rows)))
    return censor(rng, rows, t, 1 + (share >= 1))


def fine_gray(rng: np.random.Generator) -> Figures:
    rows = subdistribution_rows(rng)
    results = drift("Causes(time, status) | x + z ~ finegray(cause=1)", rows).fit(progress=False)
    truth = 1 - (1 + 0.6 * np.expm1(-TIMES))[:, None] ** risk(PEOPLE)
    return {
        "incidence": coverage(results, "incidence", truth),
        "coefficient": holds(results, "x", -0.4),
    }


def band(model: str, rng: np.random.Generator, hump: bool = False) -> Figures:
    """The log hazard ratio of x falls from 1 to -0.5, or has a hump between those values."""
    rows, grid = covariates(rng), np.linspace(0, 5, 2001)
    effect = 1.5 * np.exp(-(((grid - 0.6) / 0.35) ** 2) if hump else -1.5 * grid) - 0.5
    treated = integrate.cumulative_trapezoid(np.exp(effect), grid, initial=0)
    spent = rng.exponential(size=N) / np.exp(0.5 * rows.z)
    rows = censor(rng, rows, np.where(rows.x, np.interp(spent, treated, grid), spent))
    results = drift(f"Surv(time, status) | varying(x) + z ~ {model}", rows).fit(progress=False)
    pointwise, whole = (results.partial_effect("varying(x)", simultaneous=s) for s in (False, True))
    truth = np.interp(pointwise["time"], grid, effect)
    return {
        "band": covered(pointwise, truth).mean(),
        "simultaneous band": covered(whole, truth).all(),
        "power": rejects(results, "varying(x)"),
    }


def constancy(model: str, rng: np.random.Generator) -> Figures:
    rows, response = covariates(rng), "y"
    if model == "polr":
        rows["y"] = np.digitize(np.log(risk(rows)) + rng.logistic(size=N), [-1.5, -0.5, 0.5, 1.5])
    elif model == "drift":
        latent = np.log(risk(rows)) + rng.normal(size=N)
        rows["y"] = latent + np.exp(latent / 2)
    else:
        rows, response = censor(rng, rows, event_times(rng, risk(rows))), "Surv(time, status)"
    results = drift(f"{response} | varying(x) + z ~ {model}", rows).fit(progress=False)
    return {"rejected": rejects(results, "varying(x)")}


def noise(model: str, rng: np.random.Generator) -> Figures:
    if model == "finegray":
        rows, formula = subdistribution_rows(rng), "Causes(time, status) | {} ~ finegray(cause=1)"
    else:
        rows, formula = covariates(rng), "Surv(time, status) | {} ~ coxph"
        rows = censor(rng, rows, event_times(rng, risk(rows)))
    results = drift(formula.format("x + z + s(u)"), rows).fit(progress=False)
    return {"rejected": rejects(results, "s(u)")}


def weighted_noise(model: str, clustered: bool, rng: np.random.Generator) -> Figures:
    """Log-normal weights with an efficiency of 0.6. Clusters share part of u and of the error."""
    rows, cluster = covariates(rng), np.arange(N) // 8
    shared = rng.normal(size=(2, N // 8))[:, cluster] * clustered
    rows = rows.assign(u=rows.u + 0.3 * shared[0], cluster=cluster, w=rng.lognormal(3, 0.7, N))
    risks = risk(rows) * np.exp(0.5 * shared[1])
    if model == "coxph":
        rows, response = censor(rng, rows, event_times(rng, risks)), "Surv(time, status)"
    else:
        rows, response = rows.assign(y=np.log(risks) + rng.normal(size=N)), "y"
    options = {"cov_type": "cluster", "groups": "cluster"} if clustered else {}
    formula = f"{response} | x + z + s(u) ~ {model}"
    results = drift(formula, rows, weights="w", weight_type="sampling").fit(**options)
    return {"rejected": rejects(results, "s(u)")}


def inverse_probability(model: str, rng: np.random.Generator) -> Figures:
    """z affects both the treatment and the outcome, and the weights use the true propensity."""
    z = rng.normal(size=N)
    chance = special.expit(0.8 * z)
    x = 1 * (rng.uniform(size=N) < chance)
    rows = pd.DataFrame({"x": x, "w": 1 / np.where(x, chance, 1 - chance)})
    latent, response = 0.6 * z + 0.8 * rng.normal(size=N), "y"
    if model == "coxph":
        # The latent value is standard normal, so hazards are proportional in the population.
        t = -special.log_ndtr(latent) / np.exp(0.5 * x)
        rows, response = censor(rng, rows, t), "Surv(time, status)"
    else:
        rows["y"] = 0.5 * x + latent
    results = drift(f"{response} | x ~ {model}", rows, weights="w", weight_type="sampling").fit()
    return {"coefficient": holds(results, "x", 0.5)}


HAZARDS, WEIGHTED = ("coxph", "cox"), ("normal", "coxph")
CASES: dict[str, Callable[[np.random.Generator], Figures]] = {
    **{f"curves-{model}": partial(curves, model) for model in HAZARDS},
    **{f"causes-{model}": partial(causes, model) for model in HAZARDS},
    "finegray": fine_gray,
    **{f"band-{model}": partial(band, model) for model in HAZARDS},
    "hump-coxph": partial(band, "coxph", hump=True),
    **{f"constancy-{model}": partial(constancy, model) for model in (*HAZARDS, "polr", "drift")},
    **{f"noise-{model}": partial(noise, model) for model in ("coxph", "finegray")},
    **{f"weights-{model}": partial(weighted_noise, model, False) for model in WEIGHTED},
    **{f"clusters-{model}": partial(weighted_noise, model, True) for model in WEIGHTED},
    **{f"ipw-{model}": partial(inverse_probability, model) for model in WEIGHTED},
}
# Fewer runs where a fit is slow, or a figure is a mean over several points of each run.
RUNS = dict.fromkeys(CASES, 400) | {
    **dict.fromkeys(["curves-coxph", "curves-cox", "finegray"], 150),
    **dict.fromkeys(["band-coxph", "hump-coxph", "constancy-cox"], 150),
    **dict.fromkeys(["causes-coxph", "causes-cox", "band-cox"], 100),
}


def simulate(case: str, seed: int) -> Figures:
    figures = CASES[case](np.random.default_rng([seed, *case.encode()]))
    return {name: float(value) for name, value in figures.items()}


def simulations(cases: list[str], runs: int | None) -> None:
    keys = [(case, seed) for case in cases for seed in range(runs or RUNS[case])]
    tasks = {key: partial(simulate, *key) for key in keys}
    rows = resume("survival", tasks, ["case", "run"]).drop(columns="run")
    table = rows.melt("case").dropna().groupby(["case", "variable"], sort=False)["value"]
    report(table.agg(["mean", "sem", "count"]).loc[cases], "survival_simulations")


def timing(n: int, strata: int) -> Figures:
    """Ten normal covariates, and rounded times, so that there are ties for Efron's method."""
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(n, 10)).round(4)).add_prefix("x")
    terms = " + ".join([*rows.columns, *["strata(g)"] * (strata > 1)])
    t = rng.exponential(size=n) / np.exp(rows.to_numpy() @ np.linspace(-0.5, 0.5, 10))
    rows = censor(rng, rows, t).assign(g=np.arange(n) % strata)
    rows["time"] = np.ceil(1000 * rows["time"])
    formula, seconds = f"Surv(time, status) ~ {terms}", []
    for _ in range(3):
        start = time.process_time()
        results = drift(formula, rows, family="coxph").fit(progress=False)
        errors = results.bse
        seconds.append(time.process_time() - start)
    theirs = run_r("event_times.R", rows, formula)
    return {
        "ours": np.median(seconds),
        "R": theirs["seconds"],
        "ratio": np.median(seconds) / theirs["seconds"],
        "coefficients differ by": np.abs(results.params - theirs["params"]).max(),
        "errors differ by": np.abs(errors - theirs["bse"]).max(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=("speed", "simulations"))
    parser.add_argument("--runs", type=int, help="of each case")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    given = parser.parse_args()
    if torch.get_num_threads() > 1:
        parser.error("Set OMP_NUM_THREADS=1, which R inherits.")
    if given.part == "simulations":
        simulations(given.cases, given.runs)
    else:
        table = pd.DataFrame({size: timing(*size) for size in SIZES}).T
        report(table.rename_axis(["rows", "strata"]), "survival_speed")


if __name__ == "__main__":
    main()
