"""One model over Parquet files that are larger than the workers' memory.

    python benchmarks/partitions.py [--rows 50000000] [--workers 1 2] [--memory 2GB] [--folder PATH]

Up to 5,000,000 rows are also fitted in memory, to see how far the estimates differ.
The files are simulated in a temporary folder and deleted, or kept under --folder for later runs.
Each cluster listens on loopback only.
"""

import argparse
import pickle
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pandas as pd

FORMULA = "Surv(time, event) | nb(hour, period=24) + s(distance) + district + age ~ cox"
FILE_ROWS = 500_000
AGE = 0.02  # the true log hazard ratio


def write(folder: str, rows: int) -> None:
    districts = [f"d{j:02}" for j in range(20)]
    for j, start in enumerate(range(0, rows, FILE_ROWS)):
        rng, n = np.random.default_rng(j), min(FILE_ROWS, rows - start)
        hour, distance = rng.uniform(0, 24, n), rng.gamma(2, 2, n)
        district, age = rng.integers(20, size=n), rng.integers(18, 90, n)
        risk = (
            0.3 * np.sin(hour * np.pi / 12) - 0.5 * np.log1p(distance) + district / 40 + AGE * age
        )
        times, ends = (rng.exponential(size=n) / np.exp(risk)) ** 0.7, rng.exponential(3, n)
        columns = {"time": np.minimum(times, ends), "event": times < ends, "age": age}
        columns |= {"hour": hour, "distance": distance}
        frame = pd.DataFrame(columns | {"district": pd.Categorical.from_codes(district, districts)})
        frame.to_parquet(Path(folder) / f"{j:04}.parquet", use_dictionary=["district", "age"])


def peak_megabytes() -> float:
    """Return this process's peak memory. The figure in `resource` can be that of its parent."""
    status = Path("/proc/self/status")
    if not status.exists():
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6


def fit(folder: str, workers: int, memory: str) -> dict[str, object]:
    import dask.dataframe as dd
    from distributed import Client, LocalCluster

    from drift_formula import drift
    from drift_formula.partitioned.passes import Passes

    log, original, held = [], Passes._run, [0.0]

    def timed(self, leaves, root, keep):
        start = time.perf_counter()
        kept, total = original(self, leaves, root, keep)
        log.append((time.perf_counter() - start, len(pickle.dumps(total)), type(total)))
        print(f"{log[-1][0]:.1f}", end=" ", flush=True)
        if keep:
            held[0] = sum(client.nbytes(kept.__dask_keys__(), summary=False).values())
        return kept, total

    def received() -> float:
        """Return the bytes that the workers have sent to each other."""
        return sum(
            client.run(lambda dask_worker: dask_worker.transfer_outgoing_bytes_total).values()
        )

    Passes._run = timed
    local = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with (
        LocalCluster(
            n_workers=workers, threads_per_worker=1, memory_limit=memory, **local
        ) as cluster,
        Client(cluster) as client,
    ):
        before = set(client.run(lambda: __import__("drift_formula").__version__))
        start = time.perf_counter()
        model = drift(FORMULA, dd.read_parquet(folder))
        read = time.perf_counter()
        results = model.fit(progress=False)
        end, peaks, moved = time.perf_counter(), client.run(peak_megabytes), received()
    steps = [(seconds, size) for seconds, size, kind in log[2:-1] if kind is tuple]
    return {
        "workers": workers,
        "rows": int(results.nobs),
        "parameters": len(results.fitted_model.theta),
        "drift() s": read - start,
        "fit() s": end - read,
        "passes": len(log),
        "Newton step s": np.median([seconds for seconds, _ in steps]),
        "last pass s": log[-1][0],
        "a step's sums kB": max(size for _, size in steps) / 1e3,
        "all traffic between workers MB": moved / 1e6,
        "bytes held a row": held[0] / results.nobs,
        "client peak MB": peak_megabytes(),
        "worker peak MB": max(peaks.values()),
        "workers restarted": len(before - set(peaks)),
        "age: error in se": (results.params["age"] - AGE) / results.bse["age"],
        "log-likelihood": f"{results.llf:.3f}",
    } | (gaps(results, folder) if results.nobs <= 5_000_000 else {})


def gaps(results, folder: str) -> dict[str, float]:
    """Return the largest differences from the fit in memory, in its standard errors."""
    from drift_formula import drift

    whole = drift(FORMULA, pd.read_parquet(folder)).fit(progress=False)
    found = {"coefficients": ((results.params - whole.params) / whole.bse).abs().max()}
    for term in "nb(hour, period=24)", "s(distance)":
        theirs = whole.partial_effect(term)
        ours = results.partial_effect(term, theirs.iloc[:, :1])
        found[term] = ((ours["effect"] - theirs["effect"]) / theirs["se"]).abs().max()
    return {f"gap of {name}": gap for name, gap in found.items()}


def apart(function, *arguments):
    """Call a function in a new process, so that its peak memory is measured separately."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=50_000_000)
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--memory", default="2GB")
    parser.add_argument("--folder")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = str(Path(options.folder or temporary) / str(options.rows))
        if len([*Path(folder).glob("*.parquet")]) < options.rows / FILE_ROWS:
            Path(folder).mkdir(parents=True, exist_ok=True)
            write(folder, options.rows)
        size = sum(path.stat().st_size for path in Path(folder).iterdir())
        print(f"{FORMULA}\n{size / 1e6:,.0f} MB of Parquet")
        for count in options.workers:
            for name, value in apart(fit, folder, count, options.memory).items():
                print(
                    f"{name:>32}  {value:.4g}"
                    if isinstance(value, float)
                    else f"{name:>32}  {value}"
                )
            print(flush=True)
