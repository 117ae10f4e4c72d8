"""Shared parts of the benchmarks: arguments, data files, splits and the London Brier score."""

import argparse
import json
import subprocess
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

RESULTS = Path(__file__).parent / "results"

LONDON_TIMES = np.arange(1.0, 376.0)
WINE_FEATURES = ("fixed_acidity", "volatile_acidity", "citric_acid", "residual_sugar", "chlorides")
COVID_TERMS = (
    "nb(day) + nb(log(population)) + nb(temperature) + nb(humidity) + nb2(latitude, longitude)"
)
NEARLY_CONSTANT = (1, 3, 130, 141, 346, 347)

Split = tuple[np.ndarray, np.ndarray]


def make_parser(description: str | None) -> argparse.ArgumentParser:
    """Return a parser with the required ``--data DIR``. A script adds its own arguments."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data", type=Path, required=True, help="folder of the data files")
    return parser


def read(data: Path, name: str) -> pd.DataFrame:
    """Read a data file, given its name without the suffix, such as ``uci/concrete``."""
    return pd.read_csv(data / f"{name}.csv.gz")


def result_path(name: str) -> Path:
    """Return the path of a file in the results folder."""
    RESULTS.mkdir(exist_ok=True)
    return RESULTS / name


def report(table: pd.DataFrame, name: str) -> None:
    """Print a table and save it as ``results/<name>.csv``."""
    print(table.to_string(float_format="{:.5g}".format))
    table.to_csv(result_path(f"{name}.csv"))


def features(frame: pd.DataFrame) -> list[str]:
    """Return the names of the covariates of a UCI table."""
    return [name for name in frame.columns if name not in ("y", "fold")]


def folds(frame: pd.DataFrame) -> list[Split]:
    """Return the training and test positions of each fold, from the ``fold`` column."""
    labels = frame["fold"].to_numpy()
    return [(np.flatnonzero(labels != k), np.flatnonzero(labels == k)) for k in np.unique(labels)]


def wine(data: Path) -> tuple[pd.DataFrame, list[Split]]:
    """The red wines with ``quality`` ordered, and the paper's 20 splits, usable as ``cv=``."""
    frame = read(data, "wine_quality")
    frame["quality"] = pd.Categorical(frame["quality"], ordered=True)
    held_out = read(data, "wine_quality_test_rows").groupby("split")["row"]
    every = np.arange(len(frame))
    return frame, [(np.setdiff1d(every, rows), rows.to_numpy()) for _, rows in held_out]


def london(data: Path) -> pd.DataFrame:
    """The London fires without the four rows of the City of London."""
    frame = read(data, "london_fire")
    return frame[frame["district"] != "City of London"].reset_index(drop=True)


def covid(data: Path) -> pd.DataFrame:
    """County-days, with the ``day`` of the year and the paper's outcome ``y``."""
    frame = read(data, "covid_us")
    frame["day"] = pd.to_datetime(frame.pop("date")).dt.dayofyear
    return frame.assign(y=np.log1p(1000 * frame["new_confirmed"] / frame["population"]))


def electricity(data: Path) -> pd.DataFrame:
    """Each client's first 264 hours: 48 for lags, 192 to fit and 24 to score."""
    return read(data, "electricity").groupby("client").head(264)


def london_brier(distribution: Any, test: pd.DataFrame) -> float:
    """The Brier score averaged over t = 1, ..., 375 s.

    No call is censored before 1,000 s, so this needs neither censoring weights nor our own scores.
    """
    waiting = test["time"].to_numpy() > LONDON_TIMES[:, None]
    return float(np.mean((waiting - distribution.sf(LONDON_TIMES[:, None])) ** 2))


def resume(name: str, tasks: dict[tuple, Callable[[], dict]], keys: list[str]) -> pd.DataFrame:
    """Run the tasks that ``results/<name>.jsonl`` lacks, and return a row for each task.

    Each row is written when its task ends, so an interrupted run can be resumed.
    """
    path = result_path(f"{name}.jsonl")
    path.touch()

    def finished() -> dict[tuple, dict]:
        rows = map(json.loads, path.read_text().splitlines())
        return {tuple(row[key] for key in keys): row for row in rows}

    done = finished()
    for key, task in tasks.items():
        if key not in done:
            start = time.process_time()
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                row = task()
            row |= {"warnings": len(caught), "cpu_seconds": time.process_time() - start}
            with path.open("a") as file:
                file.write(
                    json.dumps(dict(zip(keys, key, strict=True)) | row, default=float) + "\n"
                )
    done = finished()
    return pd.DataFrame([done[key] for key in tasks])


def run_r(script: str, frame: pd.DataFrame, *arguments: object) -> Any:
    """Run one of the R scripts with a table on its standard input, and return its JSON output."""
    command = ["Rscript", str(Path(__file__).with_name(script)), *map(str, arguments)]
    table = frame.to_csv(index=False)
    return json.loads(subprocess.check_output(command, input=table, text=True))
