"""LoAIR on the benchmarks of "A Locally Adaptive Interpretable Regression".

    python benchmarks/loair.py --data DIR [PART ...]

A part is a data set's name, co2, epoch, coverage or memory; by default all are run. Each fold is
saved in results/loair_folds.csv when it ends, so a run resumes. Delete that file to start again.
"""

import resource
import subprocess
import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from common import folds, make_parser, read, report, result_path

from drift_formula.exceptions import ConvergenceWarning
from drift_formula.loair import loair

ARCHITECTURES = ("separate", "shared")
# The paper's Table 2 (OLS, separate, shared), then our target. Naval's is to match OLS.
FIGURES = {
    "yacht": (8.50, 1.02, 0.84, 1.10),
    "boston": (4.68, 3.11, 3.40, 3.50),
    "energy": (3.22, 0.47, 0.53, 0.58),
    "concrete": (10.7, 5.04, 5.92, 5.50),
    "wine_quality": (0.67, 0.67, 0.67, 0.67),
    "power": (4.49, 3.80, 3.82, 3.95),
    "kin8nm": (0.20, 0.14, 0.16, 0.165),
    "naval": (0.005, 0.005, 0.005, np.nan),
    "protein": (5.17, 4.26, 4.45, 4.50),
}


def rmse(errors: pd.Series) -> float:
    return float(np.sqrt(np.mean(errors.to_numpy() ** 2)))


def read_table(data: Path, name: str) -> pd.DataFrame:
    if name == "wine_quality":
        return read(data, name).rename(columns={"quality": "y"})
    return read(data, f"uci/{name}")


def score_fold(training: pd.DataFrame, test: pd.DataFrame, architecture: str) -> dict[str, float]:
    start = time.process_time()
    results = loair("y ~ .", training).fit(architecture, progress=False)
    seconds = time.process_time() - start
    design = test.assign(Intercept=1.0)[results.ols.params.index]
    limits = results.get_prediction(test).summary_frame(0.05)
    return {
        "rmse": rmse(test["y"] - results.predict(test)),
        "ols": rmse(test["y"] - results.ols.predict(design)),
        "coverage": test["y"].between(limits["lower"].array, limits["upper"].array).mean(),
        "cpu_seconds": seconds,
    }


def accuracy(data: Path, names: list[str]) -> None:
    """Mean test RMSE over the ten folds, and the coverage of 95% prediction intervals."""
    cache, keys = result_path("loair_folds.csv"), ["data", "architecture", "fold"]
    done = set(pd.read_csv(cache, index_col=keys).index) if cache.exists() else set()
    for name in names:
        frame = read_table(data, name)
        for architecture in ARCHITECTURES:
            for fold, positions in enumerate(folds(frame)):
                if (key := (name, architecture, fold)) not in done:
                    parts = (frame.iloc[part].drop(columns="fold") for part in positions)
                    row = dict(zip(keys, key, strict=True)) | score_fold(*parts, architecture)
                    pd.DataFrame([row]).to_csv(
                        cache, mode="a", header=not cache.exists(), index=False
                    )

    groups = pd.read_csv(cache).groupby(keys[:2], sort=False)
    table = groups[["ols", "rmse", "coverage", "cpu_seconds"]].mean()
    table.insert(2, "se", groups["rmse"].sem())
    table.insert(0, "folds", groups.size())
    figures = pd.DataFrame(FIGURES, ["ols", *ARCHITECTURES, "target"])
    table["paper_ols"] = [figures.at["ols", name] for name, _ in table.index]
    table["paper"] = [figures.at[architecture, name] for name, architecture in table.index]
    table["target"] = [figures.at["target", name] for name, _ in table.index]
    table["met"] = table["rmse"] <= table["target"].fillna(table["ols"])
    report(table, "loair_accuracy")


def co2(data: Path) -> None:
    """The paper's Tables 3 and 4 and Figures 3 and 4, with GDP per head in place of GNP."""
    frame = read(data, "co2_gnp").dropna(subset=["co2_per_capita", "gdp_per_capita"])
    frame = frame[frame["co2_per_capita"] > 0]
    frame = frame.assign(log_co2=np.log(frame.co2_per_capita), log_gdp=np.log(frame.gdp_per_capita))
    training, test = frame[frame["year"] <= 2015], frame[frame["year"] == 2016]
    design = test.assign(**{"Intercept": 1.0, "I(log_gdp ** 2)": test["log_gdp"] ** 2})
    rows = {}
    for name, terms, paper in [
        ("linear", "log_gdp", {"ols": 0.607, "loair": 0.591}),
        ("quadratic", "log_gdp + I(log_gdp**2)", {"ols": 0.593, "loair": 0.598}),
    ]:
        results = loair(f"log_co2 ~ {terms}", training).fit(progress=False)
        print(results.summary())
        results.plot_effects().savefig(result_path(f"loair_co2_{name}.png"), dpi=130)
        at = pd.DataFrame({"log_gdp": np.arange(7.0, 12.0)})
        print(at.assign(local_slope=results.local_slopes(at)["log_gdp"]).to_string(index=False))
        ols = results.ols.predict(design[results.params.index])
        for model, predictions in {"ols": ols, "loair": results.predict(test)}.items():
            errors = test["log_co2"] - predictions
            rows[name, model] = {
                "rmse": rmse(errors),
                "mae": errors.abs().mean(),
                "r2": 1 - rmse(errors) ** 2 / test["log_co2"].var(ddof=0),
                "paper_rmse": paper[model],
            }
    report(pd.DataFrame(rows).T, "loair_co2")


def epoch(data: Path) -> None:
    """Wall time per epoch on concrete: from fits of 5 and 45 epochs, as a median of seven runs."""
    model = loair("y ~ .", read_table(data, "concrete").drop(columns="fold"))

    def timed(architecture: str, epochs: int) -> float:
        start = time.perf_counter()
        results = model.fit(architecture, epochs=epochs, progress=False)
        assert len(results.history) == epochs + 1
        return time.perf_counter() - start

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        runs = [
            {name: 1000 * (timed(name, 45) - timed(name, 5)) / 40 for name in ARCHITECTURES}
            for _ in range(7)
        ]
    table = pd.DataFrame(runs).median().to_frame("milliseconds")
    report(table.assign(ratio=table / table.loc["shared"]), "loair_epoch")


def simulate(count: int, features: int, rng: np.random.Generator) -> pd.DataFrame:
    """Covariates with mean 3, an interaction, a sine, and skewed errors with variance 1."""
    x = rng.normal(3, 1, (features, count)).T
    frame = pd.DataFrame(x, columns=[f"x{j}" for j in range(features)], copy=False)
    signal = x @ np.linspace(-1, 1, features) + x[:, 0] * x[:, 1] / 2 + np.sin(2 * x[:, 2])
    frame["y"] = signal + rng.gamma(4, 0.5, count)
    return frame


def coverage(data: Path) -> None:
    """Report the coverage of 90% prediction intervals, over 30 simulated samples."""
    rng, rows = np.random.default_rng(0), {}
    for count, features in [(200, 3), (200, 20), (1000, 3)]:
        shares = []
        for _ in range(30):
            training, test = simulate(count, features, rng), simulate(2000, features, rng)
            results = loair("y ~ .", training).fit(progress=False)
            limits = results.get_prediction(test).summary_frame(0.1)
            shares.append(test["y"].between(limits["lower"].array, limits["upper"].array).mean())
        rows[count, features] = pd.Series(shares).agg(["mean", "sem"])
    report(pd.DataFrame(rows).T.rename_axis(["rows", "features"]), "loair_coverage")


def memory(data: Path) -> None:
    """The peak memory of a whole process that simulates and fits 500,000 rows by 90 features."""
    code = "import loair; loair.large_fit()"
    subprocess.run([sys.executable, "-c", code], cwd=Path(__file__).parent, check=True)


def large_fit() -> None:
    rng = np.random.default_rng(0)
    training, test = simulate(500_000, 90, rng), simulate(20_000, 90, rng)
    start, cpu = time.perf_counter(), time.process_time()
    results = loair("y ~ .", training).fit(progress=False)
    figures = {"seconds": time.perf_counter() - start, "cpu_seconds": time.process_time() - cpu}
    ols = test.assign(Intercept=1.0)[results.params.index] @ results.params
    figures |= {
        "epochs": len(results.history) - 1,
        "ols_rmse": rmse(test["y"] - ols),
        "rmse": rmse(test["y"] - results.predict(test)),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }
    report(pd.DataFrame([figures], ["500,000 x 90"]), "loair_memory")


def main() -> None:
    others = {part.__name__: part for part in (co2, epoch, coverage, memory)}
    parser = make_parser(__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", default=[*FIGURES, *others])
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - {*FIGURES, *others}:
        parser.error(f"unknown parts {sorted(unknown)}; choose from {[*FIGURES, *others]}")
    if names := [name for name in arguments.parts if name in FIGURES]:
        accuracy(arguments.data, names)
    for name in arguments.parts:
        if name in others:
            others[name](arguments.data)


if __name__ == "__main__":
    main()
