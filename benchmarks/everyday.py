"""Formulas that need no tuning, compared with CatBoost on everyday tables.

python benchmarks/everyday.py --data DIR [--set named|report|develop|further] [--only ames ...]

``named`` is the eight tables of DIR/tables, scored on their ``is_test`` rows. The other sets are
those of the rules ``LARGE`` and ``FURTHER`` in ``table_selection.py``, with a quarter of the rows
held out. Choose constants on ``develop``. The script needs ``pip install catboost``, and resumes
if interrupted.

Lower scores are better: the CRPS, as twice the mean pinball loss at 0.05, 0.10, ..., 0.95, the
log loss of a binary outcome, and one minus the concordance of a censored one. CatBoost is scored
with its best loss function. ``worst_row`` is the lowest log-score of a test row minus the median.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from boosting import PROBABILITIES, boosted
from common import make_parser, read, report, resume
from held_out import attempt
from scipy import stats
from table_selection import EVERYDAY, FURTHER, LARGE, SETS, tasks

from drift_formula.scores import concordance

TERMS = {
    "additive": "nb(.)",
    "joint": "nb(.) + joint(.)",
    "full": "nb(.) + interactions(10) + deep(.)",
    "all": "nb(.) + interactions(10) + deep(.) + joint(.)",
}
FORMULAS = {
    "continuous": "y | {} | nb(.) ~ drift",
    "binary": "y | {} ~ logit",
    "censored": "Surv(y, event) | {} ~ cox",
}
LIMIT = 1800.0  # seconds for one fit


def score(kind: str, test: pd.DataFrame, predictions: np.ndarray) -> float:
    y = test["y"].to_numpy()
    if kind == "binary":
        return -np.log(np.where(y, predictions, 1 - predictions)).mean()
    if kind == "censored":
        return 1 - concordance(predictions, y, test["event"])
    errors = y[:, None] - predictions
    return 2 * np.mean(errors * (PROBABILITIES - (errors < 0)))


def scores(kind: str, test: pd.DataFrame, results: Any) -> dict[str, float]:
    log_scores = np.asarray(results.loglikeobs(test))
    found = {
        "worst_row": log_scores.min() - np.median(log_scores),
        "pairs": results.term_tests().index.str.startswith("pair(").sum(),
    }
    if kind == "continuous":
        predictions = results.predict(test, "quantile", list(PROBABILITIES)).to_numpy()
        found["coverage"] = test["y"].between(predictions[:, 0], predictions[:, -1]).mean()
    elif kind == "binary":
        predictions = results.predict(test, "mean").to_numpy()
    else:
        predictions = -results.predict(test, "location").to_numpy()
    return found | {"score": score(kind, test, predictions)}


def run(method: str, kind: str, train: pd.DataFrame, test: pd.DataFrame) -> dict[str, Any]:
    if method in TERMS:
        formula = FORMULAS[kind].format(TERMS[method])
        return attempt(formula, train, partial(scores, kind, test), LIMIT, missing="keep")
    fits = list(boosted(kind, train, test))
    best = min(score(kind, test, fit.predictions) for fit in fits)
    return {"score": best, "seconds": fits[0].seconds}


def splits(data: Path, chosen: str) -> Iterator[tuple[str, str, pd.DataFrame, pd.DataFrame]]:
    """Yield each table's name, its kind of outcome, its training rows and its test rows."""
    if chosen != "named":
        selected = tasks(chosen, LARGE) if chosen in SETS else tasks(rule=FURTHER)
        for name, task in selected.items():
            rows = task.rows()  # text columns are factors, even if most levels look numeric
            rows = rows.astype(dict.fromkeys(rows.select_dtypes(exclude="number"), "category"))
            yield name, task.kind, rows[len(rows) // 4 :], rows[: len(rows) // 4]
        return
    for name in (each.split("/")[1] for each in EVERYDAY):
        rows = read(data, f"tables/{name}")
        held_out = rows.pop("is_test") == 1
        yield name, "continuous", rows[~held_out], rows[held_out]


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--set", choices=("named", *SETS, FURTHER.name), default="named")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="tables of that set")
    given = parser.parse_args()
    torch.set_num_threads(1)
    work = {
        (name, method): partial(run, method, *rest)
        for name, *rest in splits(given.data, given.set)
        for method in ("catboost", *TERMS)
        if name in (given.only or [name])
    }
    rows = resume(f"everyday_{given.set}", work, ["table", "method"]).set_index(["method", "table"])
    trees = rows.loc["catboost"]
    report(trees[["score", "seconds"]], f"everyday_{given.set}_catboost")
    for method in TERMS:
        own = rows.loc[method]
        own = own.assign(
            ratio=own["score"] / trees["score"], time=own["seconds"] / trees["seconds"]
        )
        shown = ["ratio", "coverage", "worst_row", "pairs", "seconds", "time", "converged", "error"]
        print(f"\n{TERMS[method]}")
        report(own.reindex(columns=shown), f"everyday_{given.set}_{method}")
        print(f"Geometric mean of the ratios: {stats.gmean(own['ratio']):.4g}")


if __name__ == "__main__":
    main()
