"""The comparison of a fitted model with classical baselines on the same held-out data."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.data import Dataset
from drift_formula.data.table import as_frame, has_column
from drift_formula.engine.device import torch_defaults
from drift_formula.evaluation.baselines.catalogue import Baseline, choose
from drift_formula.evaluation.held_out import (
    Evaluated,
    HeldOutRows,
    all_test_rows,
    cluster_codes,
    count_folds,
    evaluate_fit,
    evaluate_folds,
    make_folds,
    unit_column,
    warn_of_unseen,
)
from drift_formula.evaluation.model_scores import ModelScores, Scorer, Scores, by_fold, score_models
from drift_formula.evaluation.outcomes import ALPHA, SURVIVAL, Outcome
from drift_formula.evaluation.scoring.standard_errors import RowScores, standard_error
from drift_formula.exceptions import DataError
from drift_formula.fitted.base import BaseFittedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from statsmodels.iolib.summary import Summary

_HIGHER_IS_BETTER = ("log_score", "concordance", "accuracy")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison:
    """Held-out scores of a model and of its baselines, as ``results.compare`` returns them.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from drift_formula import drift
    >>> rng = np.random.default_rng(0)
    >>> data = pd.DataFrame({"x": rng.uniform(-3, 3, 200)})
    >>> data["y"] = data["x"] ** 2 + rng.normal(size=200)
    >>> comparison = drift("y | s(x) ~ normal", data).fit().compare("ols", "gam", cv=2)
    >>> comparison.table["rmse"].round().to_dict()
    {'drift': 1.0, 'ols': 3.0, 'gam': 1.0}
    """

    _results: Any
    _baselines: tuple[Baseline, ...]
    _outcome: Outcome
    _folds: dict[Any, Evaluated[ModelScores]]
    _index: pd.Index
    _clusters: np.ndarray | None
    _held_out: str

    @property
    def _positions(self) -> np.ndarray:
        return np.concatenate([fold.positions for fold in self._folds.values()])

    @property
    def _pooled(self) -> dict[str, Scores]:
        """Each model's scores over the rows of all folds."""
        folds = [fold.value.models for fold in self._folds.values()]
        return {
            model: {key: RowScores.pooled([fold[model][key] for fold in folds]) for key in scores}
            for model, scores in folds[0].items()
        }

    @property
    @torch_defaults
    def table(self) -> pd.DataFrame:
        """The scores over all held-out observations, with a row per model.

        ``<score>_diff`` is a baseline's score minus the model's, and ``<score>_se`` the standard
        error of that paired difference. ``rows`` counts the observations that were scored, and
        ``left_out`` those with a level that their training data lacks. ``omits`` says what a
        baseline leaves out of the formula.
        """
        names, folds, positions = self._outcome.scores, self._folds.values(), self._positions
        clustered = self._clusters is not None
        units = positions if self._clusters is None else self._clusters[positions]
        pooled, rows = self._pooled, {}
        of_model = next(iter(pooled.values()))
        for model, scores in pooled.items():
            row: dict[str, Any] = {name: scores[name].value for name in names}
            for name in names:
                row[f"{name}_diff"] = row[f"{name}_se"] = np.nan
                if scores is not of_model:
                    with np.errstate(invalid="ignore"):
                        paired = scores[name].influence() - of_model[name].influence()
                    row[f"{name}_diff"] = row[name] - of_model[name].value
                    row[f"{name}_se"] = standard_error(
                        paired, of_model[name].weights, units, clustered
                    )
            omits = (text for fold in folds for text in fold.value.omits.get(model, ()))
            rows[model] = row | {
                "rows": len(positions),
                "left_out": sum(fold.unseen for fold in folds),
                "omits": "; ".join(dict.fromkeys(omits)),
            }
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis("model")

    @property
    @torch_defaults
    def folds(self) -> pd.DataFrame:
        """The scores by fold and model."""
        return by_fold(self._folds, self._outcome)

    @property
    @torch_defaults
    def brier(self) -> pd.DataFrame:
        """Graf's and the reweighted Brier scores, and their integrals, by model and time."""
        self._require_survival("brier")
        rows: dict[tuple[str, float], dict[str, float]] = {}
        for model, scores in self._pooled.items():
            for name, time in (key for key in scores if isinstance(key, tuple)):
                rows.setdefault((model, time), {})[name] = scores[name, time].value
        return pd.DataFrame.from_dict(rows, orient="index").rename_axis(["model", "time"])

    @property
    @torch_defaults
    def residuals(self) -> pd.DataFrame:
        """The martingale residuals of the held-out observations, with a column per model."""
        self._require_survival("residuals")
        columns = {model: scores["martingale"].total for model, scores in self._pooled.items()}
        positions = self._positions
        return pd.DataFrame(columns, self._index[positions]).iloc[positions.argsort(kind="stable")]

    def _require_survival(self, name: str) -> None:
        if self._outcome != SURVIVAL:
            raise AttributeError(f"Only a comparison of survival times has `{name}`.")

    @torch_defaults
    def summary(self) -> "Summary":
        """Return the scores and their differences as a statsmodels ``Summary``."""
        from drift_formula.tables.summary_formats import make_summary

        table, names = self.table, list(self._outcome.scores)
        model_name, *baselines = table.index
        encoder = self._results.fitted_model.encoder
        facts = [
            ("Formula", encoder.formula.text),
            ("Model", encoder.model.name),
            ("Held out", self._held_out),
            ("Rows scored", f"{table['rows'].iloc[0]:,}"),
            ("Left out (new level)", f"{table['left_out'].iloc[0]:,}"),
        ]
        differences = pd.DataFrame.from_dict(
            {
                f"{model}: {name}": table.loc[model, [f"{name}_diff", f"{name}_se"]].tolist()
                for model in baselines
                for name in names
            },
            orient="index",
            columns=["difference", "std err"],
        ).dropna(subset="difference")
        frames = [
            ("Held-out scores", table[names].rename_axis(None)),
            (f"Paired differences, baseline minus {model_name}", differences),
        ]
        if self._outcome == SURVIVAL:
            brier = self.brier
            frames.append(
                ("Brier scores", brier.set_axis([f"{m}, t = {t:g}" for m, t in brier.index]))
            )
        return make_summary("Held-out comparison", facts, frames, self._notes(table))

    def _notes(self, table: pd.DataFrame) -> list[str]:
        names = self._outcome.scores
        lower = [name for name in names if name not in (*_HIGHER_IS_BETTER, "coverage")]
        notes = [
            f"Higher is better for {' and '.join(n for n in names if n in _HIGHER_IS_BETTER)}"
            + (f", lower for {', '.join(lower)}." if lower else ".")
        ]
        if "coverage" in names:
            notes.append(f"Coverage is that of central {1 - ALPHA:.0%} prediction intervals.")
        if "ibs" in names:
            _, last = self.brier.index[-1]
            notes.append(f"ibs is Graf's Brier score, averaged up to t = {last:g}.")
        notes += [f"{model} omits: {text}." for model, text in table["omits"].items() if text]
        units = "observations" if self._clusters is None else "clusters"
        notes.append(f"Standard errors treat the fits as fixed and the {units} as independent.")
        return notes

    @torch_defaults
    def plot(self, terms: str | Sequence[str] | None = None, ax: Any = None) -> "Figure":
        """Plot the models' partial effects, their scores, and for survival data their residuals.

        The effects come from fits to all the training data, and have pointwise 95% confidence
        bands. They are on the scale of the first baseline. If the model uses another scale, its
        effects are converted and averaged over the training data, and the legend says so.

        Parameters
        ----------
        terms : str or list of str, optional
            The location terms to overlay. By default all that a baseline shares; ``[]`` for none.
        ax : Axes or sequence of Axes, optional
            One for each panel.
        """
        from drift_formula.evaluation.comparison_plot import draw_comparison

        residuals = self.residuals if self._outcome == SURVIVAL else None
        return draw_comparison(self._results, self._baselines, terms, self.folds, residuals, ax)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def compare(
    results: Any,
    baselines: Sequence[str],
    test: Any,
    cv: Any,
    n_jobs: int | None,
    progress: bool | None,
    seed: int,
    uncertainty: bool = False,
    at: Any = None,
) -> Comparison:
    """Score the results and some baselines on ``test``, or else refitted on each fold of ``cv``."""
    fitted: BaseFittedModel = results.fitted_model
    sample, options = fitted.sample, fitted.options
    chosen, outcome = choose(baselines, sample)
    groups, strata = unit_column(sample, fitted.cluster_columns), options.get("strata")

    def scoring(rows: Dataset) -> Callable[[Any, HeldOutRows], ModelScores]:
        scorer = Scorer.of(sample.encoder, outcome, rows, at)
        return partial(score_models, scorer, chosen, uncertainty)

    if test is None:
        frame, folds = sample.frame, make_folds(sample, cv, seed, groups, strata)
        model_of, score = type(results.model), scoring(all_test_rows(sample, folds))
        scored = evaluate_folds(model_of, sample, options, folds, score, n_jobs, progress)
        held_out = count_folds(len(scored), sample)
        if len(scored) < len(folds):
            held_out += f" ({len(folds) - len(scored)} more failed)"
    else:
        if not (isinstance(cv, int) and cv == 5) and cv is not None:
            raise DataError("Give held-out rows in `test` or folds in `cv`, not both.")
        frame = as_frame(test)
        usable = HeldOutRows.of(sample.encoder, frame, np.ones(len(frame), dtype=bool))
        scored = {"test": evaluate_fit(results, usable, scoring(usable.rows))}
        held_out = f"{len(frame):,} test rows"
        warn_of_unseen(scored.values())
    clusters = None
    if groups is not None and has_column(frame, groups):
        clusters = cluster_codes(frame, groups, strata)
    return Comparison(results, chosen, outcome, scored, frame.index, clusters, held_out)
