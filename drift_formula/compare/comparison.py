"""A fitted model beside its classical counterparts, on the same held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.compare import score_tables
from drift_formula.compare.baselines import choose
from drift_formula.compare.folds import make_folds
from drift_formula.compare.held_out import Plan, score_folds, score_rows, warn_of_unseen
from drift_formula.compare.outcomes import ALPHA, Scorer
from drift_formula.data.table import as_frame, has_column, raw_column
from drift_formula.exceptions import DataError
from drift_formula.inference.fitted_model import FittedModel

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from statsmodels.iolib.summary import Summary

_HIGHER_IS_BETTER = ("log_score", "concordance")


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

    _fitted: FittedModel
    _plan: Plan
    _scorer: Scorer
    _folds: score_tables.Folds
    _index: pd.Index
    _clusters: np.ndarray | None
    _held_out: str

    @property
    def table(self) -> pd.DataFrame:
        """A row per model and a column per score, over all held-out rows.

        ``<score>_diff`` is a baseline's score minus the model's, and ``<score>_se`` the standard
        error of that paired difference. ``rows`` were scored and ``left_out`` had a level that
        their training rows lack. ``omits`` says what a baseline leaves out of the formula.
        """
        return score_tables.by_model(self._folds, self._clusters)

    @property
    def folds(self) -> pd.DataFrame:
        """The scores by fold and model."""
        return score_tables.by_fold(self._folds)

    @property
    def brier(self) -> pd.DataFrame:
        """Brier scores at each time and integrated up to it, Graf's and reweighted, by model."""
        self._require_survival("brier")
        return score_tables.by_time(self._folds)

    @property
    def residuals(self) -> pd.DataFrame:
        """Martingale residuals of the held-out rows, on their index, with a column per model."""
        self._require_survival("residuals")
        return score_tables.martingale(self._folds, self._index)

    def _require_survival(self, name: str) -> None:
        if self._scorer.censoring is None:
            raise AttributeError(f"Only a comparison of survival times has `{name}`.")

    def summary(self) -> "Summary":
        """The scores and their differences, as a statsmodels ``Summary``."""
        from drift_formula.display.tables import make_summary

        table, names = self.table, list(self._plan.outcome.scores)
        own, *baselines = table.index
        encoder = self._fitted.encoder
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
            (f"Paired differences, baseline minus {own}", differences),
        ]
        if self._scorer.censoring is not None:
            brier = self.brier
            frames.append(
                ("Brier scores", brier.set_axis([f"{m}, t = {t:g}" for m, t in brier.index]))
            )
        return make_summary("Held-out comparison", facts, frames, self._notes(table))

    def _notes(self, table: pd.DataFrame) -> list[str]:
        names = self._plan.outcome.scores
        lower = [name for name in names if name not in (*_HIGHER_IS_BETTER, "coverage")]
        notes = [
            f"Higher is better for {' and '.join(_HIGHER_IS_BETTER)}"
            + (f", lower for {', '.join(lower)}." if lower else ".")
        ]
        if "coverage" in names:
            notes.append(f"Coverage is that of central {1 - ALPHA:.0%} prediction intervals.")
        if "ibs" in names:
            notes.append(
                f"ibs is Graf's Brier score, averaged up to t = {self._scorer.times[-1]:g}."
            )
        notes += [f"{model} omits: {words}." for model, words in table["omits"].items() if words]
        units = "rows" if self._clusters is None else "clusters"
        notes.append(f"Standard errors take the fits as given and the {units} as independent.")
        return notes

    def plot(self, terms: str | Sequence[str] | None = None, ax: Any = None) -> "Figure":
        """The models' partial effects on one scale, their scores, and for survival their residuals.

        The effects are those of fits to all the model's rows, with pointwise 95% bands. They are on
        the first baseline's scale. Where the model's own is another, its effects are converted to
        their average consequence over the training rows, and the legend says so.

        Parameters
        ----------
        terms : str or list of str, optional
            The location terms to overlay. By default all that a baseline shares; ``[]`` for none.
        ax : Axes or sequence of Axes, optional
            One for each panel.
        """
        from drift_formula.compare.figure import draw_comparison
        from drift_formula.compare.overlay import overlay

        effects = overlay(self._fitted, self._plan.baselines, terms)
        residuals = None if self._scorer.censoring is None else self.residuals
        return draw_comparison(effects, self.folds[list(self._plan.outcome.scores)], residuals, ax)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def compare(
    fitted: FittedModel,
    baselines: Sequence[str],
    test: Any,
    cv: Any,
    n_jobs: int | None,
    progress: bool | None,
    seed: int,
    uncertainty: bool = False,
    at: Any = None,
) -> Comparison:
    """Score the results beside baselines, on ``test`` or else refitted on each fold of ``cv``."""
    results, sample, options = fitted.results, fitted.sample, fitted.options
    plan = Plan.of(sample, *choose(baselines, sample), uncertainty, at)
    groups = options.get("groups")
    if test is None:
        frame = sample.frame
        folds = make_folds(sample, cv, seed, groups)
        scored, scorer = score_folds(
            type(results.model), sample, options, folds, plan, n_jobs, progress
        )
        kind = "forward split" if sample.encoder.longest_lag else "fold"
        held_out = f"{len(scored)} {kind}{'s' * (len(scored) > 1)}"
        if len(scored) < len(folds):
            held_out += f" ({len(folds) - len(scored)} more failed)"
    else:
        if not (isinstance(cv, int) and cv == 5) and cv is not None:
            raise DataError("Give held-out rows in `test` or folds in `cv`, not both.")
        frame = as_frame(test)
        scores, scorer = score_rows(results, sample, frame, np.ones(len(frame), dtype=bool), plan)
        scored, held_out = {"test": scores}, f"{len(frame):,} test rows"
    warn_of_unseen(scored)
    clusters = None
    if groups is not None and has_column(frame, groups):
        clusters = pd.factorize(raw_column(frame, groups))[0]
    return Comparison(fitted, plan, scorer, scored, frame.index, clusters, held_out)
