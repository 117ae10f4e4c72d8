"""Bias and coverage of coefficients beside a network, in simulations with a known effect.

python benchmarks/adjustment.py [NAME ...] [--runs N] [--first SEED]

A name is one of the studies in ``confounding.py``, or ``by_level``, ``curve``, ``pretrained`` or
``memory``. The script needs scikit-learn. Each fit is written to results/ when it ends, so an
interrupted run resumes. The reported figures start at seed 0, so tune on seeds from 1000.
"""

import argparse
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from common import report, resume
from confounding import STUDIES, Study, digits, nonlinear, pretrained_cnn
from scipy.special import expit
from torch import nn

from drift_formula import drift


def one_run(study: Study, seed: int) -> dict[str, float]:
    rows = study.simulate(np.random.default_rng(seed))
    torch.manual_seed(seed)
    context, start = {"cnn": study.module()} if study.module else None, time.process_time()
    fitted = drift(study.formula, rows, context=context).fit(progress=False, **study.fit)
    seconds = time.process_time() - start
    oracle = drift(study.oracle, rows).fit(progress=False, **study.fit)
    naive = drift(study.oracle.replace(" + true_effect", ""), rows).fit(progress=False)
    low, high = fitted.conf_int().loc["T"]
    return {
        "naive": naive.params["T"],
        "estimate": fitted.params["T"],
        "oracle": oracle.params["T"],
        "se": fitted.bse["T"],
        "oracle_se": oracle.bse["T"],
        "coverage": float(low <= study.truth <= high),
        "seconds": seconds,
    }


def treatment_effects(names: list[str], runs: int | None, first: int) -> pd.DataFrame:
    """Return the mean estimates, standard errors and coverage of each study.

    ``excess`` is the mean difference from the oracle's estimate on the same sample. It measures the
    bias with far less Monte Carlo error than the mean estimate does.
    """
    tasks = {
        (name, seed): partial(one_run, STUDIES[name], seed)
        for name in names
        for seed in range(first, first + (runs or STUDIES[name].runs))
    }
    rows = resume("adjustment", tasks, ["study", "seed"])
    rows["excess"] = rows["estimate"] - rows["oracle"]
    misses = (rows["oracle"] - [STUDIES[name].truth for name in rows["study"]]).abs()
    groups = rows.assign(oracle_coverage=misses < 1.96 * rows["oracle_se"]).groupby(
        "study", sort=False
    )
    shown = ["naive", "estimate", "excess", "se", "oracle_se", "coverage", "oracle_coverage"]
    means = groups[[*shown, "seconds"]].mean()
    means.insert(0, "truth", [STUDIES[name].truth for name in means.index])

    return means.assign(sd=groups["estimate"].std(), runs=groups.size())


def by_level(runs: int | None, first: int) -> pd.DataFrame:
    """Return the type I error rate, at the 5% level, for a factor that is confounded by x."""

    def rejects(term: str, seed: int) -> bool:
        rng = np.random.default_rng(seed)
        x = rng.normal(size=400)
        a = np.where(rng.binomial(1, expit(1.5 * x)), "yes", "no")
        rows = {"x": x, "a": a, "y": 2 * x + np.sin(2 * x) + rng.normal(size=400)}
        return drift(f"y | {term}(x, by=a) ~ normal", rows).fit().pvalues["a[T.yes]"] < 0.05

    seeds = range(first, first + (runs or 500))
    sizes = {term: np.mean([rejects(term, seed) for seed in seeds]) for term in ("s", "nb")}
    return pd.DataFrame({"size": sizes, "runs": len(seeds)})


def curve(runs: int | None, first: int) -> pd.DataFrame:
    """Return the coverage of a confounded dose-response curve's band, averaged over nine doses."""
    doses = np.linspace(-2, 2, 9)

    def covers(terms: str, seed: int) -> dict[str, float]:
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(1000, 6))
        dose = 0.6 * nonlinear(x) + rng.normal(size=1000)
        y = np.tanh(dose) + nonlinear(x) + rng.normal(size=1000)
        rows = pd.DataFrame(x).add_prefix("x").assign(dose=dose, y=y)
        results = drift(f"y | {terms} ~ normal", rows).fit(progress=False)
        band = results.partial_effect("nb(dose)", doses)
        errors = (band["effect"] - np.tanh(doses) + np.tanh(dose).mean()).abs()
        return {"coverage": (errors < 1.96 * band["se"]).mean(), "error": errors.mean()}

    formulas = "nb(dose) + deep(.)", "nb(.) + deep(.)"
    seeds = range(first, first + (runs or 15))
    tasks = {(terms, seed): partial(covers, terms, seed) for terms in formulas for seed in seeds}
    rows = resume("adjusted_curve", tasks, ["terms", "seed"])
    return rows.groupby("terms")[["coverage", "error"]].mean()


def pretrained(runs: int | None, first: int) -> pd.DataFrame:
    """Return the test RMSE of a CNN trained on 900 digits, alone and as ``net=`` on 600 others."""
    torch.manual_seed(first)
    order = np.random.default_rng(first).permutation(len(digits()[0]))
    images, values = (each[order] for each in digits())
    cnn, test = pretrained_cnn(images[:900], values[:900]), {"image": images[1500:]}
    found = {"alone": cnn(torch.from_numpy(test["image"]))[:, 0].numpy()}
    for name, trained in ("frozen", cnn[:0]), ("last layer free", cnn[-1]), ("all free", cnn):
        trained.requires_grad_()
        rows = {"image": images[900:1500], "y": values[900:1500].astype(float)}
        model = drift("y | deep(image, net=cnn) ~ normal", rows, context={"cnn": cnn})
        found[name] = model.fit(progress=False).predict(test).to_numpy()
    errors = {name: np.sqrt(np.mean((p - values[1500:]) ** 2)) for name, p in found.items()}
    return pd.DataFrame({"rmse": errors})


def _resident(field: str) -> float:
    """Return one of Linux's memory statistics for this process, in MB."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _many_images(dtype: str, net: str, seed: int) -> dict[str, float]:
    torch.set_num_threads(1)
    rng = np.random.default_rng(seed)
    layers = nn.Conv2d(3, 8, 4, stride=4), nn.ReLU(), nn.AdaptiveAvgPool2d(2), nn.Flatten()
    context = {"cnn": nn.Sequential(*layers, nn.Linear(32, 1))}
    images = rng.integers(0, 128, (50_000, 3, 32, 32), dtype=np.uint8)
    images += (brightness := rng.integers(0, 128, 50_000, dtype=np.uint8))[:, None, None, None]
    images = images if dtype == "uint8" else np.divide(images, 255, dtype=dtype)
    treated = rng.binomial(1, expit(brightness / 32 - 2))
    rows = {"scan": images, "T": treated, "y": treated + brightness / 32 + rng.normal(size=50_000)}
    Path("/proc/self/clear_refs").write_text("5")  # resets the recorded peak
    before, start = _resident("VmRSS"), time.process_time()
    results = drift(f"y | T + deep(scan{net}) ~ normal", rows, context=context).fit(progress=False)
    return {
        "data_mb": images.nbytes / 2**20,
        "added_mb": _resident("VmHWM") - before,
        "seconds": time.process_time() - start,
        "estimate": results.params["T"],
    }


def memory(runs: int | None, first: int) -> pd.DataFrame:
    """Return the peak memory that a fit to 50,000 images of 3 x 32 x 32 adds to a new process."""
    cases = ("float32", ", net=cnn"), ("float32", ""), ("uint8", ", net=cnn")
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        found = {"".join(case): pool.submit(_many_images, *case, first).result() for case in cases}
    return pd.DataFrame(found).T


OTHERS: dict[str, Any] = {f.__name__: f for f in (by_level, curve, pretrained, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=[*STUDIES, *OTHERS], metavar="NAME")
    parser.add_argument("--runs", type=int, help="in place of each study's own number")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    given = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    if studies := [name for name in given.names if name not in OTHERS]:
        report(treatment_effects(studies, given.runs, given.first), "adjustment")
    for name in (name for name in given.names if name in OTHERS):
        report(OTHERS[name](given.runs, given.first), f"adjustment_{name}")


if __name__ == "__main__":
    main()
