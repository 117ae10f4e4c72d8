"""The results' methods that a paper needs beside its table: validation and the forest plot."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from drift_formula.inference.coefficients import chosen_log_ratios
from drift_formula.results.base import Fitted

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from drift_formula.evaluation.validated import Validation


class Publishing(Fitted):
    def validate(
        self,
        newdata: Any = None,
        at: Any = None,
        *,
        cause: Any = None,
        alpha: float = 0.05,
        cv: Any = None,
        uncertainty: bool = False,
        seed: int = 0,
        n_jobs: int | None = None,
        progress: bool | None = None,
    ) -> "Validation":
        """Measure discrimination and calibration on rows that the model was not fitted to.

        Parameters
        ----------
        newdata : DataFrame, optional
            Rows with their responses. Without them, the model is refitted on the folds of ``cv``.
        at : value or list of values, optional
            ``auc``, ``brier`` and ``observed_expected`` are then of the event that the response is
            at most this. For survival times it is by default the median follow-up.
        cause : optional
            For ``Causes``, the one whose cumulative incidence is validated.
        alpha : float, default 0.05
            Of the confidence limits. ``coverage`` is always that of 95% prediction intervals.
        cv, uncertainty, seed, n_jobs, progress
            As in `cross_validate`. There are ten folds by default, which keep clusters whole.

        Returns
        -------
        Validation
            With ``table``, ``summary()`` and ``plot()``.
        """
        from drift_formula.evaluation.validated import validate

        options = cv, uncertainty, seed, n_jobs, progress
        return validate(self._fitted, newdata, at, cause, alpha, *options)

    def plot_ratios(
        self,
        kind: str | None = None,
        terms: str | Sequence[str] | None = None,
        *,
        labels: Mapping[str, str] | None = None,
        levels: Mapping[str, Mapping[Any, str]] | None = None,
        alpha: float = 0.05,
        ax: Any = None,
    ) -> "Figure":
        """A forest plot of `ratios`, with each factor's reference level and the numbers beside it.

        Parameters
        ----------
        kind : str, optional
            As in `ratios`.
        terms : str or list of str, optional
            The terms to show, in this order. By default all linear terms and factors.
        labels, levels : dict, optional
            As in `table`: ``{"sex": "Sex"}`` and ``{"sex": {1: "Male", 2: "Female"}}``.
        """
        from drift_formula.tables.ratio_rows import plot_ratios

        ratio, logs = chosen_log_ratios(self._state, kind, alpha)
        return plot_ratios(self._fitted, ratio, logs, terms, labels, levels, alpha, ax)
