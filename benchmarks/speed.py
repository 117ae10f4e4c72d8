"""Wall time, peak memory and accuracy beside R, statsmodels and lifelines.

python benchmarks/speed.py --data DIR [CASE ...]

Each fit runs in a process of its own with every core, from data frame to standard errors, and its
time is the median of the repeats. It needs Linux, and Rscript with mgcv, survival, ordinal,
forecast and jsonlite. lifelines is skipped if it is not installed.
"""

import importlib.util
import multiprocessing
import statistics
import time
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import common
import numpy as np
import pandas as pd

from drift_formula import drift

X = [f"x{j}" for j in range(10)]
TRUTH = np.linspace(-0.5, 0.5, 10)
LARGE = "Surv(time, event) | nb(a) + nb(b) + nb(c) + nb(d) + nb2(e, f) + g ~ cox"
FORMULAS = {
    "london": "Surv(time, event) | nb(hour) + nb2(lat, lon) + district ~ cox",
    "ordinal": f"y | {' + '.join(X)} ~ polr",
    "cox": f"Surv(time, event) | {' + '.join(X)} ~ cox",
    "covid": f"new_confirmed | {common.COVID_TERMS} ~ count",
    "electricity": "kwh ~ lags(kwh, 48) | lags(kwh, 48)",
}
# The target for our time over R's, and what the accuracy column holds.
TARGETS = {
    "london": (0.5, "concordance on the fitted rows"),
    "ordinal": (0.33, "RMSE of the coefficients"),
    "cox": (1.0, "RMSE of the coefficients"),
    "covid": (1.0, "mean log-likelihood"),
    "electricity": (0.02, "held-out log-score"),
}
CLIENTS = (5, 25, 45)


def table(case: str, data: Path) -> pd.DataFrame:
    if case == "london":
        return common.read(data, "london_fire")
    if case == "covid":
        return common.covid(data)
    if case == "electricity":
        return common.electricity(data).query("client in @CLIENTS")
    rng, n = np.random.default_rng(0), 200_000
    frame = pd.DataFrame(rng.normal(size=(n, 10)), columns=X)
    shift = frame.to_numpy() @ TRUTH
    if case == "ordinal":
        return frame.assign(y=1 + np.digitize(shift + rng.logistic(size=n), [-1.5, -0.5, 0.5, 1.5]))
    return frame.assign(**survival_times(shift, rng))


def survival_times(log_hazard: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    times = np.expm1(rng.exponential(size=len(log_hazard)) / np.exp(log_hazard).clip(0.05)) ** (
        1 / 3
    )
    censoring = rng.uniform(0, 4, len(times))
    return {"time": np.minimum(times, censoring), "event": 1 * (times <= censoring)}


def timed(work: Callable[[], object], repeats: int) -> tuple[float, object]:
    seconds = []
    for _ in range(repeats):
        start, result = time.perf_counter(), None
        result = work()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds), result


def fitted(formula: str, frame: pd.DataFrame):
    results = drift(formula, frame).fit(progress=False)
    assert results.converged and results.bse.notna().all()
    return results


def peak_gb() -> float:
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x)
    return int(line.split()[1]) * 1024 / 1e9


def error(coefficients: object) -> float:
    return float(np.sqrt(np.mean((np.asarray(coefficients)[:10] - TRUTH) ** 2)))


def ours(case: str, data: Path, repeats: int) -> dict[str, float]:
    frame, formula = table(case, data), FORMULAS[case]
    if case == "electricity":
        series = [rows for _, rows in frame.groupby("client")]
        with warnings.catch_warnings(action="ignore"):
            seconds, fits = timed(lambda: [fitted(formula, rows[:240]) for rows in series], repeats)
        scores = [fit.log_score(rows[192:], True) for fit, rows in zip(fits, series, strict=True)]
        return {"seconds": seconds / len(series), "peak_gb": peak_gb(), "accuracy": np.mean(scores)}
    seconds, results = timed(lambda: fitted(formula, frame), repeats)
    row = {"seconds": seconds, "peak_gb": peak_gb()}
    if case == "london":
        risk, times = results.predict(which="location").to_numpy(), frame["time"].to_numpy()
        pairs = (times[:, None] < times) & (frame["event"].to_numpy()[:, None] == 1)
        return row | {"accuracy": ((risk[:, None] > risk) & pairs).sum() / pairs.sum()}
    return row | {"accuracy": results.log_score() if case == "covid" else error(results.params)}


def python_peer(case: str, data: Path, peer: str) -> dict[str, float]:
    frame = table(case, data)
    if peer == "lifelines":
        from lifelines import CoxPHFitter

        seconds, found = timed(lambda: CoxPHFitter().fit(frame, "time", "event").params_, 1)
    else:
        from statsmodels.miscmodels.ordinal_model import OrderedModel

        def work() -> pd.Series:
            model = OrderedModel(frame["y"], frame[X], distr="logit")
            return model.fit(method="bfgs", maxiter=500, disp=False).params

        seconds, found = timed(work, 1)
    return {"seconds": seconds, "peak_gb": peak_gb(), "accuracy": error(found)}


def growth(n: int) -> dict[str, float]:
    """Four curves, a surface and 50 levels; and predictions for the same rows, up to a million."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({name: rng.uniform(size=n) for name in "abcdef"})
    levels = rng.integers(50, size=n)
    frame["g"] = pd.Categorical.from_codes(levels, [f"level {j}" for j in range(50)])
    effect = np.sin(6 * frame.a) / 2 + frame.b**2 - np.sqrt(frame.c) + np.sin(3 * frame.e * frame.f)
    frame = frame.assign(**survival_times(effect.to_numpy() + np.cos(levels) / 4, rng))
    seconds, results = timed(lambda: fitted(LARGE, frame), 3 if n < 10**6 else 1)
    row = {"seconds": seconds, "peak_gb": peak_gb()}
    if n <= 10**6:
        both = [("median", None), ("survival", 1.0)]
        row["predict"] = timed(lambda: [results.predict(frame, *asked) for asked in both], 1)[0]
    return row


def many_levels(term: str, count: int) -> dict[str, float]:
    rng, n = np.random.default_rng(0), 100_000
    frame = pd.DataFrame({"x": rng.uniform(size=n), "g": rng.integers(count, size=n)})
    frame["y"] = np.sin(6 * frame.x) + rng.normal(0, 0.5, count)[frame.g] + rng.normal(size=n)
    seconds, _ = timed(lambda: fitted(f"y | nb(x) + {term} ~ drift", frame), 1)
    return {"seconds": seconds, "peak_gb": peak_gb()}


def alone(function: Callable[..., dict], *arguments: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def side_by_side(case: str, data: Path, repeats: int) -> pd.DataFrame:
    rows = {"drift": alone(ours, case, data, repeats)}
    rows["R"] = common.run_r("speed.R", table(case, data), case, repeats)
    for peer, its_case in (("statsmodels", "ordinal"), ("lifelines", "cox")):
        if case == its_case and importlib.util.find_spec(peer):
            rows[peer] = alone(python_peer, case, data, peer)
    found = pd.DataFrame(rows).T
    found["ours / this"] = found["seconds"].iloc[0] / found["seconds"]
    found.loc["R", "target"] = TARGETS[case][0]
    return found.rename(columns={"accuracy": TARGETS[case][1]})


def main() -> None:
    cases = [*FORMULAS, "growth", "levels"]
    parser = common.make_parser(__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=cases, help=", ".join(cases))
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    for case in given.cases:
        print(f"\n{case}")
        if case == "growth":
            sizes = (5_000, 50_000, 500_000, 1_000_000, 5_000_000)
            found = pd.DataFrame({n: alone(growth, n) for n in sizes}).T
        elif case == "levels":
            terms = {"C(g)": 2000, "re(g)": 3000}
            found = pd.DataFrame(
                {f"{t}, {n}": alone(many_levels, t, n) for t, n in terms.items()}
            ).T
        else:
            found = side_by_side(case, given.data, given.repeats)
        common.report(found, f"speed_{case}")


if __name__ == "__main__":
    main()
