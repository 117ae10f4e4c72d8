"""Simulated coverage of confidence intervals and bands, and type I error rate and power of tests.

python benchmarks/calibration.py [--runs 400] [--terms neural|spline] [--mgcv]

Each model has two linear terms, a sine in a, a null term in b, a weak curve in c, a null surface
in (d, e) and a surface in (f, g). The model with scale terms adds z, a curve in a and a null term
in b to log sigma. All covariates are correlated. ``--mgcv`` tests the same samples with mgcv.
"""

import argparse
from functools import partial

import numpy as np
import pandas as pd
from common import report, resume, run_r
from scipy import special

from drift_formula import drift

MODELS, SIZES = ("cox", "polr", "drift"), (300, 3000)
TERMS = {"neural": ("nb", "nb2"), "spline": ("s", "te")}
BATCH = 25  # samples in one call of R


def effects(rows: pd.DataFrame, n: int) -> dict[str, pd.Series]:
    return {
        "a": 0.7 * np.sin(2 * np.pi * rows.a),
        "c": 4 / np.sqrt(n) * np.cos(2 * np.pi * rows.c),
        "f, g": 1.5 * np.exp(-((rows.f - 0.4) ** 2 + (rows.g - 0.6) ** 2) / 0.12),
    }


def predictors(rows: pd.DataFrame, n: int) -> tuple[pd.Series, pd.Series]:
    location = 0.5 * rows.z + 0.4 * rows.treated + sum(effects(rows, n).values())
    return location, 0.2 * rows.z + 0.3 * np.cos(2 * np.pi * rows.a)


def simulate(model: str, n: int, seed: int) -> pd.DataFrame:
    rng = np.random.default_rng([seed, n, MODELS.index(model)])
    latent = np.sqrt(0.5) * (rng.normal(size=(n, 9)) + rng.normal(size=(n, 1)))
    rows = pd.DataFrame(special.ndtr(latent[:, :7]), columns=list("abcdefg"))
    rows = rows.assign(z=latent[:, 7], treated=1.0 * (latent[:, 8] > 0))
    location, log_scale = predictors(rows, n)
    if model == "cox":
        # A log-logistic baseline, with 30% of the rows censored.
        time = np.expm1(rng.exponential(size=n) / np.exp(location)) ** (1 / 3)
        censoring = rng.uniform(0, 2.95, n)
        return rows.assign(y=np.minimum(time, censoring), event=1 * (time <= censoring))
    if model == "polr":
        return rows.assign(
            y=1 + np.digitize(location + rng.logistic(size=n), [-0.8, 0.3, 1.2, 2.3])
        )
    latent = location + np.exp(log_scale) * rng.normal(size=n)
    return rows.assign(y=latent + np.exp(latent / 2), latent=latent)


def true_survival(model: str, rows: pd.DataFrame, n: int) -> tuple[np.ndarray, np.ndarray]:
    location, log_scale = (part.to_numpy()[:, None] for part in predictors(rows, n))
    if model == "cox":
        at = np.linspace(0.3, 1.5, 7)
        return at, np.exp(-np.log1p(at**3) * np.exp(location))
    if model == "polr":
        return np.arange(1, 5), special.expit(location - np.array([-0.8, 0.3, 1.2, 2.3]))
    latent = np.linspace(-1, 2.5, 7)
    return latent + np.exp(latent / 2), special.ndtr((location - latent) / np.exp(log_scale))


def run(model: str, n: int, terms: str, seed: int) -> dict[str, float]:
    rows, (curve, surface) = simulate(model, n, seed), TERMS[terms]
    names = {x: f"{surface if ',' in x else curve}({x})" for x in ("a", "b", "c", "d, e", "f, g")}
    response = "Surv(y, event)" if model == "cox" else "y"
    scale = f"| z + {curve}(a) + {curve}(b)" if model == "drift" else ""
    formula = f"{response} | z + treated + {' + '.join(names.values())} {scale} ~ {model}"
    results = drift(formula, rows).fit(progress=False)
    # Location effects are in units of sigma at the reference point.
    unit = np.exp(predictors(rows, n)[1].mean()) if scale else 1.0

    def covered(table: pd.DataFrame, truth: object) -> np.ndarray:
        return np.asarray((table["lower"] <= truth) & (truth <= table["upper"]))

    def band(label: str, truth: pd.Series, **options: bool) -> np.ndarray:
        return covered(
            results.partial_effect(label, rows[:300], **options), (truth - truth.mean())[:300]
        )

    limits, pvalues = (
        results.conf_int().set_axis(["lower", "upper"], axis=1),
        results.term_tests()["pvalue"],
    )
    truths = effects(rows, n)
    at, survival = true_survival(model, rows[:50], n)
    row = {
        "z": covered(limits.loc["z"], 0.5 / unit),
        "treated": covered(limits.loc["treated"], 0.4 / unit),
        "curve": band(names["a"], truths["a"] / unit).mean(),
        "weak curve": band(names["c"], truths["c"] / unit).mean(),
        "surface": band(names["f, g"], truths["f, g"] / unit).mean(),
        "simultaneous": band(names["a"], truths["a"] / unit, simultaneous=True).all(),
        "survival": covered(
            results.get_prediction(rows[:50], "survival", at).summary_frame(), survival.ravel()
        ).mean(),
        "null curve": pvalues[names["b"]] < 0.05,
        "null surface": pvalues[names["d, e"]] < 0.05,
        "power": pvalues[names["c"]] < 0.05,
    }
    if scale:
        row["scale z"] = covered(limits.loc["scale:z"], 0.2)
        row["scale curve"] = band(f"scale:{names['a']}", 0.3 * np.cos(2 * np.pi * rows.a)).mean()
        row["null scale"] = pvalues[f"scale:{names['b']}"] < 0.05
    else:
        checks = results.check_proportionality()["pvalue"] < 0.05
        row |= {"proportional": checks["global"], "proportional z": checks["z"]}
    return {name: float(value) for name, value in row.items()} | {"converged": results.converged}


def run_mgcv(model: str, n: int, batch: int) -> dict[str, float]:
    seeds = range(batch * BATCH, (batch + 1) * BATCH)
    samples = pd.concat(simulate(model, n, seed).assign(seed=seed) for seed in seeds)
    return (pd.DataFrame(run_r("calibration.R", samples, model)) < 0.05).mean().to_dict()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--terms", choices=TERMS, default="neural")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--sizes", nargs="+", type=int, default=SIZES)
    parser.add_argument("--mgcv", action="store_true")
    given = parser.parse_args()
    cells = [(model, n) for n in given.sizes for model in given.models]
    name, count = ("mgcv", given.runs // BATCH) if given.mgcv else (given.terms, given.runs)
    tasks = {
        (*cell, j): partial(run_mgcv, *cell, j) if given.mgcv else partial(run, *cell, name, j)
        for cell in cells
        for j in range(count)
    }
    rows = resume(f"calibration_{name}", tasks, ["model", "n", "run"])
    report(rows.drop(columns="run").groupby(["model", "n"]).mean().T, f"calibration_{name}")


if __name__ == "__main__":
    main()
