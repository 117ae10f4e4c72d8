"""Held-out scores as data frames."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.compare.held_out import FoldScores
from drift_formula.scoring.row_scores import RowScores, standard_error

Folds = Mapping[Any, FoldScores]


def model_names(folds: Folds) -> list[str]:
    return list(next(iter(folds.values())).models)


def pooled(folds: Folds, model: str, field: str) -> dict[Any, RowScores]:
    """A model's ``scores``, or those ``by_time``, over the rows of all folds."""
    parts = [getattr(fold.models[model], field) for fold in folds.values()]
    return {key: RowScores.pooled([part[key] for part in parts]) for key in parts[0]}


def by_fold(folds: Folds) -> pd.DataFrame:
    rows = {
        (label, model): {name: score.value for name, score in scored.scores.items()}
        | {"rows": len(fold.positions), "left_out": fold.unseen}
        for label, fold in folds.items()
        for model, scored in fold.models.items()
    }
    return pd.DataFrame(
        list(rows.values()), pd.MultiIndex.from_tuples(list(rows), names=["fold", "model"])
    )


def by_model(folds: Folds, clusters: np.ndarray | None) -> pd.DataFrame:
    """Scores, and their paired differences from the first model's.

    ``clusters`` has a label for each position in the frame that was split.
    """
    positions = np.concatenate([fold.positions for fold in folds.values()])
    units = positions if clusters is None else clusters[positions]
    scores = {model: pooled(folds, model, "scores") for model in model_names(folds)}
    own = next(iter(scores.values()))
    rows = {}
    for model, theirs in scores.items():
        row: dict[str, Any] = {name: score.value for name, score in theirs.items()}
        for name, score in theirs.items():
            row[f"{name}_diff"] = row[f"{name}_se"] = np.nan
            if theirs is not own:
                with np.errstate(invalid="ignore"):
                    paired = score.influence() - own[name].influence()
                row[f"{name}_diff"] = score.value - own[name].value
                row[f"{name}_se"] = standard_error(
                    paired, score.weights, units, clustered=clusters is not None
                )
        omits = (words for fold in folds.values() for words in fold.omits.get(model, ()))
        rows[model] = row | {
            "rows": len(positions),
            "left_out": sum(fold.unseen for fold in folds.values()),
            "omits": "; ".join(dict.fromkeys(omits)),
        }
    return pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")


def by_time(folds: Folds) -> pd.DataFrame:
    rows: dict[tuple[str, float], dict[str, float]] = {}
    for model in model_names(folds):
        for (name, time), score in pooled(folds, model, "by_time").items():
            rows.setdefault((model, time), {})[name] = score.value
    index = pd.MultiIndex.from_tuples(list(rows), names=["model", "time"])
    return pd.DataFrame(list(rows.values()), index)


def martingale(folds: Folds, index: pd.Index) -> pd.DataFrame:
    """In the frame's order. A row that was held out several times is there as often."""
    positions = np.concatenate([fold.positions for fold in folds.values()])
    columns = {
        model: np.hstack([np.asarray(fold.models[model].martingale) for fold in folds.values()])
        for model in model_names(folds)
    }
    return pd.DataFrame(columns, index[positions]).iloc[np.argsort(positions, kind="stable")]
