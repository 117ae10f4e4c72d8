"""A formula as a scikit-learn regressor. It needs the ``sklearn`` extra."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.validation import check_is_fitted, validate_data

from drift_formula.data import as_frame, prepare
from drift_formula.exceptions import DataError, FormulaError
from drift_formula.formula.expressions import bare_name
from drift_formula.formula.parser import parse
from drift_formula.model import model_of

__all__ = ["DriftRegressor"]

_WEIGHTS = "(sample_weight)"


class DriftRegressor(RegressorMixin, BaseEstimator):
    """Fit a formula in a ``Pipeline``, ``cross_val_score`` or ``GridSearchCV``.

    The columns of an array are called ``x0``, ``x1``, ..., so ``"y ~ ."`` can follow any
    transformer.

    Parameters
    ----------
    formula : str
        Its response is filled from ``y``.
    family, context
        As for `drift_formula.drift`.
    fit_options : dict, optional
        For the model's ``fit``.

    Attributes
    ----------
    results_
        The fitted results, with their summary, plots and distributions.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> model = DriftRegressor("y | x0 ~ normal").fit([[0], [1], [2]], [0.0, 1.0, 5.0])
    >>> model.predict([[3]]).round(3).tolist()
    [7.0]
    """

    def __init__(
        self,
        formula: str,
        *,
        family: str | None = None,
        context: Mapping[str, Any] | None = None,
        fit_options: Mapping[str, Any] | None = None,
    ) -> None:
        self.formula = formula
        self.family = family
        self.context = context
        self.fit_options = fit_options

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "DriftRegressor":
        """Fit the formula.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, features)
        y : array, DataFrame or None
            The response. For ``Surv``, ``Interval`` or ``Binomial`` it is a frame or structured
            array of the columns named there. Left out, the response is read from ``X``.
        sample_weight : array, optional
            Frequency weights.
        """
        frame = self._rows(self._features(X, reset=True), y, sample_weight)
        weights = None if sample_weight is None else _WEIGHTS
        sample = prepare(self.formula, frame, self.family, weights, context=self.context)
        self._encoder = sample.encoder
        self.results_ = model_of(sample).fit(**(self.fit_options or {}))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The mean; the median if censored or ordinal; for ``Binomial`` the success probability."""
        which = "mean" if self._has_mean() else "median"
        if self._encoder.formula.response.trials:
            which = "proportion"
        return np.asarray(self.results_.predict(self._features(X), which=which))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """R-squared, or the log-score of a censored, ordinal or ``Binomial`` response."""
        has_mean, frame = self._has_mean(), self._rows(self._features(X), y, sample_weight)
        if not has_mean:
            values = self.results_.loglikeobs(frame).to_numpy()
            return float(np.average(values, weights=sample_weight))
        if y is None:
            rows = self._encoder.encode(frame, response=True)
            y = rows.spread(rows.outcomes.value)
        return float(r2_score(y, self.predict(X), sample_weight=sample_weight))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.sparse = True
        return tags

    def _has_mean(self) -> bool:
        check_is_fitted(self, "results_")
        encoder = self._encoder
        return encoder.formula.response.kind == "plain" and encoder.model.outcome != "ordinal"

    def _features(self, X: Any, reset: bool = False) -> pd.DataFrame:
        if hasattr(X, "columns"):
            frame = as_frame(X)
        else:
            X = X.toarray() if sparse.issparse(X) else np.asarray(X)
            if X.ndim != 2:
                raise DataError(f"X must have rows and columns, but has shape {X.shape}.")
            frame = pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])]).infer_objects()
        if reset or not hasattr(X, "columns"):
            # Columns with names are found by name, so only an array's width has to be checked.
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame.columns = getattr(self, "feature_names_in_", frame.columns)
        return frame

    def _rows(self, frame: pd.DataFrame, y: Any, sample_weight: Any) -> pd.DataFrame:
        """The features with the response and weights beside them, matched by position."""
        added = {} if sample_weight is None else {_WEIGHTS: sample_weight}
        if y is not None:
            added |= self._response(list(frame.columns), y)
        for name, values in added.items():
            if len(values) != len(frame):
                raise DataError(f"X has {len(frame)} rows, but {name} has {len(values)}.")
        return frame.assign(**{name: pd.Series(v).array for name, v in added.items()})

    def _response(self, columns: list[str], y: Any) -> dict[str, Any]:
        response = parse(self.formula, self.family, columns, self.context).response
        if response.kind != "plain":
            if not (hasattr(y, "columns") or getattr(getattr(y, "dtype", None), "names", None)):
                raise DataError(f"For {response.label}, y must be a frame with those columns.")
            frame = as_frame(y if hasattr(y, "columns") else pd.DataFrame(y))
            return {name: frame[name] for name in frame.columns}
        name = bare_name(response.arguments[0])
        if name is None:
            raise FormulaError(
                f"With y given, the response must be a name, not {response.label}, or predictions "
                "would not be on y's scale. Use scikit-learn's TransformedTargetRegressor."
            )
        if np.ndim(y) == 2 and np.shape(y)[1] == 1:
            return {name: pd.DataFrame(y).iloc[:, 0]}
        if np.ndim(y) != 1:
            raise DataError(f"y must be one column, but has shape {np.shape(y)}.")
        return {name: y}
