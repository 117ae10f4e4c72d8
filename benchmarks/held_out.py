"""Fit a formula and score it on held-out rows, recording any warnings and errors."""

import signal
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pandas as pd

from drift_formula import drift

LIMIT = 60.0  # seconds for one fit


class OutOfTime(BaseException):
    """Not an ``Exception``, so that no handler inside the fit can swallow it."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    """Stop the block after this much wall time. Windows has no such timer, and so no limit."""
    if not hasattr(signal, "setitimer"):
        yield
        return

    def stop(*_: object) -> None:
        raise OutOfTime(f"stopped after {seconds:g} s")

    previous = signal.signal(signal.SIGALRM, stop)
    signal.setitimer(signal.ITIMER_REAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)


def additive_terms(covariates: pd.DataFrame) -> str:
    """Return formula terms: ``nb()`` of each numeric column, and each factor unchanged."""
    numbers = covariates.select_dtypes("number")
    return " + ".join(f"nb({name})" if name in numbers else name for name in covariates)


def with_seen_levels(train: pd.DataFrame, test: pd.DataFrame) -> pd.DataFrame:
    """Return the test rows without unseen factor levels. The others cannot be predicted."""
    for name in train.select_dtypes(exclude="number"):
        test = test[test[name].isin(train[name])]
    return test


def attempt(
    formula: str,
    train: pd.DataFrame,
    score: Callable[[Any], dict],
    limit: float = LIMIT,
    **options: str,
) -> dict[str, Any]:
    """Return ``score`` of the fit, with its convergence, CPU seconds, warnings and any error."""
    row: dict[str, Any] = {"converged": False, "error": ""}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        start = time.process_time()
        try:
            try:
                with time_limit(limit):
                    results = drift(formula, train, **options).fit(progress=False)
            finally:
                row |= {"seconds": time.process_time() - start, "fit_warnings": len(caught)}
            row["converged"] = bool(results.converged)
            row |= score(results)
        except (Exception, OutOfTime) as error:
            row["error"] = f"{type(error).__name__}: {error}"
    return row | {
        "warnings": len(caught),
        "warning_kinds": " ".join(sorted({found.category.__name__ for found in caught})),
        "first_warning": str(caught[0].message) if caught else "",
    }


def print_messages(rows: pd.DataFrame) -> None:
    """Print each row's error and first warning, which are too long for a table."""
    for name, row in rows.iterrows():
        for message in filter(None, row[["error", "first_warning"]]):
            print(f"{name}: {message:.200}")
