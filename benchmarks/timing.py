"""Shared parts of the speed benchmarks: clocks, separate processes, and the time of each stage."""

import argparse
import multiprocessing
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import pandas as pd
from scipy import sparse
from torch.overrides import TorchFunctionMode

from drift_formula import drift, estimation
from drift_formula.fitting.stages import newton

CLOCKS = {"wall": time.perf_counter, "cpu": time.process_time}
# Products, factorisations, and sums by bin, which are products with dummies.
PRODUCTS = {"matmul", "addmm", "addmm_", "dot", "linalg_vecdot", "bincount", "scatter_add_"}
PRODUCTS |= {"linalg_cholesky_ex", "cholesky_inverse", "cholesky_solve", "linalg_solve_triangular"}
PRODUCTS |= {"linalg_eigh", "linalg_svd"}


def add_arguments(parser: argparse.ArgumentParser, usual: Iterable[str], slow: Iterable[str] = ()):
    words = ", ".join([*usual, *(f"{name} (only if named)" for name in slow)])
    parser.add_argument("cases", nargs="*", metavar="CASE", default=list(usual), help=words)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--clock", choices=CLOCKS, default="wall")


def timed(work: Callable[[], Any], repeats: int, clock: str) -> tuple[float, Any]:
    """Return the median time of the repeats, and the last result."""
    seconds = []
    for _ in range(repeats):
        result = None
        start = CLOCKS[clock]()
        with warnings.catch_warnings(action="ignore"):
            result = work()
        seconds.append(CLOCKS[clock]() - start)
    return statistics.median(seconds), result


def fitted(formula: str, frame: pd.DataFrame):
    results = drift(formula, frame).fit(progress=False)
    assert results.converged and results.bse.notna().all()
    return results


def peak_gb() -> float:
    line = next(x for x in Path("/proc/self/status").read_text().splitlines() if "VmHWM" in x)
    return int(line.split()[1]) * 1024 / 1e9


def alone(function: Callable[..., dict], *arguments: object) -> dict[str, float]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def survival_times(log_hazard: np.ndarray, rng: np.random.Generator) -> dict[str, np.ndarray]:
    hazards = rng.exponential(size=len(log_hazard)) / np.exp(log_hazard).clip(0.05)
    times, censoring = np.expm1(hazards) ** (1 / 3), rng.uniform(0, 4, len(hazards))
    return {"time": np.minimum(times, censoring), "event": 1 * (times <= censoring)}


def stages_of(formula: str, frame: pd.DataFrame, clock: str) -> dict[str, float]:
    """Return the seconds in each stage of one fit, and in the linear algebra of a second fit."""
    spent = Counter[str]()

    def counted(name: str, function: Callable) -> Callable:
        def run(*arguments: Any, **options: Any) -> Any:
            start = CLOCKS[clock]()
            result = function(*arguments, **options)
            spent[name] += CLOCKS[clock]() - start
            return result

        return run

    def watching(*places: tuple[str, Any, str]) -> ExitStack:
        stack = ExitStack()
        for name, owner, member in places:
            stack.enter_context(
                mock.patch.object(owner, member, counted(name, getattr(owner, member)))
            )
        return stack

    class Products(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            wanted = getattr(function, "__name__", "") in PRODUCTS
            return (counted("floor", function) if wanted else function)(*args, **(kwargs or {}))

    reading, model = timed(lambda: drift(formula, frame), 1, clock)
    with watching(
        ("design", estimation, "build_design"),
        ("newton", estimation, "fit_by_newton"),
        ("hidden layers", newton, "_learn"),
    ):
        total = timed(lambda: model.fit(progress=False).bse, 1, clock)[0]
    arrays = sparse.coo_array, sparse.csr_array, sparse.csc_array
    with Products(), watching(*(("floor", kind, "__matmul__") for kind in arrays)):
        timed(lambda: model.fit(progress=False), 1, clock)
    return {
        "reading": reading,
        "design": spent["design"],
        "Newton steps": spent["newton"] - spent["hidden layers"],
        "hidden layers": spent["hidden layers"],
        "tests and checks": total - spent["design"] - spent["newton"],
        "floor of products": spent["floor"],
    }
