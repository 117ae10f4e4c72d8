"""The additive model compared with the linear model, on automatically selected real tables.

python benchmarks/real_tables.py [--set develop|report] [--kinds ...] [--only package/item ...]

``table_selection.py`` states the rule. Choose constants on ``develop`` and quote ``report``.
A quarter of each table is held out. ``loss`` is the linear model's mean log-score there minus the
additive model's, in nats per row, so a positive one means that the additive model is worse.
To look into one table, with this folder on the path:

    from real_tables import formulas, split, tasks
    task = tasks()["MASS/VA"]
    train, test = split(task)
    additive, linear = formulas(task, train)
"""

import argparse
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from common import report, result_path
from held_out import LIMIT, additive_terms, attempt, print_messages, with_seen_levels
from table_selection import KINDS, SETS, Task, tasks

MODELS = {"continuous": "drift", "binary": "logit", "ordinal": "polr", "censored": "cox"}
TOLERATED = 0.1  # nats per row


def split(task: Task) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return the training rows, and the held-out rows that have no unseen factor level."""
    rows = task.rows()
    test, train = rows[: len(rows) // 4], rows[len(rows) // 4 :]
    train = train.loc[:, train.nunique() > 1]
    return train, with_seen_levels(train, test)


def formulas(task: Task, train: pd.DataFrame, counts: str = "negbin") -> tuple[str, str]:
    """Return the additive formula and the linear formula."""
    covariates = train.drop(columns=["y", "event"], errors="ignore")
    response = "Surv(y, event)" if task.kind == "censored" else "y"
    terms, model = additive_terms(covariates), MODELS.get(task.kind, counts)
    scale = f" | {terms}" if task.kind in ("continuous", "count") else ""
    return (
        f"{response} | {terms}{scale} ~ {model}",
        f"{response} | {' + '.join(covariates)} ~ {model}",
    )


def log_scores(test: pd.DataFrame, results: Any) -> dict[str, float]:
    results.distribution(test)  # for the warnings that a user who predicts these rows would get
    scores = results.loglikeobs(test)
    return {"log_score": results.log_score(test), "worst_row": scores.min() - scores.median()}


def run(task: Task, counts: str = "negbin", limit: float = LIMIT) -> dict[str, Any]:
    """Fit and score both models. A model that cannot be scored gets minus infinity."""
    train, test = split(task)
    additive, linear = (
        {"log_score": np.nan, "worst_row": np.nan}
        | attempt(formula, train, partial(log_scores, test), limit)
        for formula in formulas(task, train, counts)
    )
    ours, theirs = (np.fmax(fit["log_score"], -np.inf) for fit in (additive, linear))
    return {
        "kind": task.kind,
        "rows": len(train),
        "unseen": len(task.rows()) - len(train) - len(test),
        "loss": np.inf if ours == -np.inf else theirs - ours,
        **additive,
        **{f"linear_{key}": linear[key] for key in ("log_score", "converged", "error")},
    }


def summarise(rows: pd.DataFrame) -> dict[str, float]:
    scored = rows[rows["error"] == ""]
    silent, warned = (scored["loss"][(scored["warnings"] > 0) == flag] for flag in (False, True))
    return {
        "tables": len(rows),
        "converged": rows["converged"].mean(),
        # A separated table has no finite optimum for the linear model either.
        "converged where the linear model did": rows["converged"][rows["linear_converged"]].mean(),
        "errors": len(rows) - len(scored),
        "errors of the linear model": (rows["linear_error"] != "").sum(),
        "warned": len(warned),
        "median loss": scored["loss"].median(),
        f"better by {TOLERATED}": (scored["loss"] < -TOLERATED).sum(),
        f"worse by {TOLERATED}, no warning": (silent > TOLERATED).sum(),
        f"worse by {TOLERATED}, warned": (warned > TOLERATED).sum(),
        "worst loss, no warning": silent.max(),
        "worst loss, warned": warned.max(),
        "CPU seconds": rows["seconds"].sum(),
    }


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--set", choices=SETS, default="develop")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="tables of that set")
    parser.add_argument("--counts", choices=("negbin", "count"), default="negbin")
    parser.add_argument("--limit", type=float, default=LIMIT, help="seconds for one fit")
    parser.add_argument("--tag", help="added to the name of the results")
    given = parser.parse_args()
    every = tasks(given.set)
    if unknown := set(given.only or ()) - set(every):
        parser.error(f"the set {given.set} has no {', '.join(sorted(unknown))}")
    chosen = [name for name in given.only or every if every[name].kind in given.kinds]
    if not chosen:
        parser.error("none of those tables is of those kinds")

    label, found = "_".join(filter(None, ["real_tables", given.set, given.tag])), {}
    for name in chosen:
        found[name] = row = run(every[name], given.counts, given.limit)
        line = "{kind:11}converged {converged:d}  warnings {warnings}  loss {loss:9.3g}"
        print(f"{name:36}{line.format(**row)}  {row['seconds']:5.1f} s", flush=True)
        rows = pd.DataFrame.from_dict(found, orient="index")
        rows.to_csv(result_path(f"{label}.csv"), index_label="table")

    print("\nNot converged, or failed")
    print_messages(rows[~rows["converged"] | (rows["error"] != "")])
    shown = ["kind", "rows", "converged", "loss", "worst_row", "warning_kinds"]
    for warned, part in rows[rows["error"] == ""].groupby(rows["warnings"] > 0):
        print(f"\nThe worst losses {'with' if warned else 'without'} a warning")
        print(part.nlargest(8, "loss")[shown].to_string(float_format="{:.3g}".format))
    print()
    parts = {**dict(iter(rows.groupby("kind"))), "all": rows}
    report(pd.DataFrame({kind: summarise(parts[kind]) for kind in parts}), f"{label}_summary")


if __name__ == "__main__":
    main()
