"""A formula as a scikit-learn regressor or classifier. It needs the ``sklearn`` extra."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_array,
    check_consistent_length,
    check_is_fitted,
    column_or_1d,
    validate_data,
)

from drift_formula.data import Sample, as_frame, prepare
from drift_formula.data.columns import level_name, refuse_rows
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.notes import without_row_labels
from drift_formula.data.table import Table, raw_column
from drift_formula.evaluation.scoring.rules import concordant_pairs
from drift_formula.exceptions import DataError, FormulaError
from drift_formula.families.catalogue import family_of
from drift_formula.formula.expressions import bare_name
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.parser import parse
from drift_formula.formula.spec import ResponseSpec
from drift_formula.loading import as_if_saved
from drift_formula.loair import LoairResults
from drift_formula.model import model_of
from drift_formula.storage.pickling import CopiedWhole

__all__ = ["DriftClassifier", "DriftRegressor"]

_WEIGHTS = "(sample_weight)"


class _FormulaEstimator(CopiedWhole, BaseEstimator):
    """What the regressor and the classifier share: reading X and y, fitting and pickling."""

    def __init__(
        self,
        formula: str,
        *,
        family: str | ModelSpec | None = None,
        context: Mapping[str, Any] | None = None,
        fit_options: Mapping[str, Any] | None = None,
        missing: str = "drop",
    ) -> None:
        self.formula = formula
        self.family = family
        self.context = context
        self.fit_options = fit_options
        self.missing = missing

    def _fit(
        self, frame: pd.DataFrame, y: Any, sample_weight: Any, family: str | ModelSpec | None
    ) -> None:
        added = self._response(frame, y)
        shared = [name for name in added if name in frame]
        others = [name for name in shared if not _same(frame[name], added[name])]
        self._renamed = {name: _unused_name(name, frame) for name in others}
        if sample_weight is not None:
            added[_WEIGHTS] = _frequencies(sample_weight)
        frame = _with_columns(frame.rename(columns=self._renamed), added)
        weights = None if sample_weight is None else _WEIGHTS
        sample = prepare(
            self.formula, frame, family, weights, context=self.context, missing=self.missing
        )
        self._encoder = sample.encoder
        self._typical = _typical_values(sample)
        self.results_ = model_of(sample).fit(**(self.fit_options or {}))

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if "results_" in state:
            state["results_"] = as_if_saved(self.results_, self._encoder.context)
            state["_encoder"] = without_row_labels(self._encoder)
        return state

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.categorical = tags.input_tags.string = tags.input_tags.sparse = True
        tags.input_tags.allow_nan = True
        return tags

    def _imputed(self, frame: pd.DataFrame) -> pd.DataFrame:
        """Return the features with each missing covariate replaced by its typical value."""
        table, imputed = Table(frame, self._encoder.schema, self._encoder.context), {}
        for name, typical in self._typical.items():
            if name in frame and (missing := table.missing([name])).any():
                imputed[name] = frame[name].astype(object).mask(missing, typical).infer_objects()
        return frame.assign(**imputed)

    def _features(self, X: Any, reset: bool = False) -> pd.DataFrame:
        if not reset:
            check_is_fitted(self, "results_")
        if hasattr(X, "columns"):
            frame = as_frame(X)
        else:
            least = 2 if reset else 1
            X = check_array(X, True, dtype=None, ensure_all_finite=False, ensure_min_samples=least)
            X = X.toarray() if sparse.issparse(X) else X
            frame = pd.DataFrame(X, columns=[f"x{j}" for j in range(X.shape[1])]).infer_objects()
        if reset or not hasattr(X, "columns"):
            # Columns with names are found by name, so only an array's width has to be checked.
            validate_data(self, X, reset=reset, skip_check_array=True)
            frame.columns = getattr(self, "feature_names_in_", frame.columns)
        return frame if reset else frame.rename(columns=self._renamed)

    def _written_response(self, frame: pd.DataFrame) -> ResponseSpec:
        return parse(self.formula, self.family, list(frame.columns), self.context).response

    def _response(self, frame: pd.DataFrame, y: Any) -> dict[str, pd.Series]:
        """Return ``y`` as the columns that the formula's response names."""
        if y is None:
            return {}
        response = self._written_response(frame)
        y = y if hasattr(y, "shape") else np.asarray(y)
        if response.kind != "plain":
            if not (hasattr(y, "columns") or getattr(y.dtype, "names", None)):
                raise DataError(f"For {response.label}, y must be a frame with those columns.")
            table = as_frame(y if hasattr(y, "columns") else pd.DataFrame(y))
            return {name: table[name] for name in table.columns}
        name = bare_name(response.arguments[0])
        if name is None:
            raise FormulaError(
                f"With y given, the response must be a name, not {response.label}, or predictions "
                "would not be on y's scale. Use scikit-learn's TransformedTargetRegressor."
            )
        if not y.shape or y.shape[1:] not in ((), (1,)):
            raise DataError(f"y must be one column, but has shape {y.shape}.")
        if hasattr(y, "columns"):
            return {name: as_frame(y).iloc[:, 0]}
        return {name: pd.Series(column_or_1d(y, warn=True) if y.shape[1:] else y)}


class DriftRegressor(RegressorMixin, _FormulaEstimator):
    """Fit a formula in a ``Pipeline``, ``cross_val_score`` or ``GridSearchCV``.

    The columns of an array are called ``x0``, ``x1``, ..., so ``"y ~ ."`` can follow any
    transformer. A feature that has the response's name, but not its values, is called ``y_``.
    A pickled estimator holds no training rows: its results are those that ``save`` would write.

    Parameters
    ----------
    formula : str
        Its response takes its values from ``y``.
    family, context, missing
        As for `drift_formula.drift`.
    fit_options : dict, optional
        Keyword arguments for the model's ``fit``.

    Attributes
    ----------
    results_
        The fitted results, with their summary, plots and distributions.
    n_features_in_, feature_names_in_
        As in scikit-learn.

    Examples
    --------
    >>> X, y = [[0], [1], [2], [3], [4]], [2.0, 4.0, 2.0, 6.0, 6.0]
    >>> model = DriftRegressor("y | x0 ~ normal").fit(X, y)
    >>> model.predict([[5]]).round(3).tolist()
    [7.0]
    """

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> "DriftRegressor":
        """Fit the formula.

        Parameters
        ----------
        X : DataFrame or array of shape (rows, features)
        y : array, DataFrame or None
            The response. For ``Surv``, ``Interval`` or ``Binomial`` it is a frame or structured
            array of the columns named there. If None, the response is read from ``X``.
        sample_weight : array, optional
            Integers are frequency weights, so weight 2 counts a row twice. Other weights are
            rescaled to a mean of 1.
        """
        self._fit(self._features(X, reset=True), y, sample_weight, self.family)
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Return the predicted mean, or the median of a censored or ordinal response.

        For ``Binomial`` it is the probability of success. A partial likelihood, whose median may be
        infinite, gives the linear predictor: the log hazard ratio or the log odds.
        """
        return self._predicted(self._features(X))

    def _predicted(self, frame: pd.DataFrame) -> np.ndarray:
        if self._is_partial():
            return np.asarray(self.results_.predict(frame, "location"))
        if not family_of(self._encoder.model).predicts("mean"):
            return np.asarray(self.results_.predict(frame))
        if isinstance(self.results_, LoairResults) or self._encoder.formula.response.trials:
            return np.asarray(self.results_.predict(frame))
        return np.asarray(self.results_.predict(frame, "mean" if self._has_mean() else "median"))

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """Return R-squared, or the log-score of a censored, ordinal or ``Binomial`` response.

        A partial likelihood has no log-score, so it gives the concordance index. Proportions that
        were fitted with their trials as ``sample_weight`` give R-squared.

        Every row with a response is scored, so that a grid search compares its candidates on the
        same rows. Unless ``missing="keep"``, a missing covariate is imputed by its training median
        or its most common level.
        """
        frame = self._imputed(self._features(X))
        frame = _with_columns(frame, self._response(frame, y))
        weights = np.ones(len(frame)) if sample_weight is None else np.asarray(sample_weight, float)
        check_consistent_length(frame, weights)
        if _WEIGHTS in self._encoder.trial_columns:
            return self._score_proportions(frame, weights)
        rows = self._encoder.encode(frame, response=True)
        weights = weights[_require_scorable(rows.kept)]
        if self._is_partial():
            # Concordance expects larger values for later events, which is a lower hazard.
            sign = self.results_.fitted_model.family.unit("location")
            return concordant_pairs(
                sign * self._predicted(frame)[rows.kept], rows.outcomes, weights
            ).value
        if not self._has_mean():
            values = self.results_.loglikeobs(frame).to_numpy()[rows.kept]
            return float(np.average(values, weights=weights))
        observed = rows.outcomes.value if y is None else np.ravel(y)[rows.kept]
        return float(r2_score(observed, self._predicted(frame)[rows.kept], sample_weight=weights))

    def _score_proportions(self, frame: pd.DataFrame, weights: np.ndarray) -> float:
        """Return R-squared for proportions whose trials were the weights. New rows need none."""
        (proportion,) = self._written_response(frame).arguments
        data = ModelFrame.complete(
            Table(frame, self._encoder.schema, self._encoder.context), proportion
        )
        observed, predicted = data.on_all_rows(data.numbers(proportion)), self._predicted(frame)
        kept = _require_scorable(np.flatnonzero(~np.isnan(observed + predicted)))
        return float(r2_score(observed[kept], predicted[kept], sample_weight=weights[kept]))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = False
        return tags

    def _is_partial(self) -> bool:
        return not any(map(family_of(self._encoder.model).predicts, ("mean", "density")))

    def _has_mean(self) -> bool:
        response, model = self._encoder.formula.response, self._encoder.model
        plain = response.kind == "plain" and model.outcome != "ordinal"
        return plain and family_of(model).predicts("mean")


class DriftClassifier(ClassifierMixin, _FormulaEstimator):
    """Fit a formula to binary, ordinal or unordered classes, as a scikit-learn classifier.

    Unless a model is named, it is ``logit`` for two classes, ``polr`` for an ordered categorical,
    and otherwise ``multinomial``. In predictions, a missing covariate is imputed by its training
    median or its most common level, unless ``missing="keep"``.

    Parameters
    ----------
    formula, family, context, fit_options, missing
        As for `DriftRegressor`.

    Attributes
    ----------
    classes_
        The sorted labels, which are the columns of `predict_proba`.
    results_, n_features_in_, feature_names_in_
        As for `DriftRegressor`.

    Examples
    --------
    >>> X, y = [[0]] * 4 + [[1]] * 4, list("aabc") + list("abcc")
    >>> model = DriftClassifier("y ~ x0").fit(X, y)
    >>> model.predict([[1]]).tolist(), model.predict_proba([[1]]).round(2).tolist()
    (['c'], [[0.25, 0.25, 0.5]])
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> "DriftClassifier":
        """Fit the formula to the labels ``y``. ``sample_weight`` is as for the regressor."""
        labels = validate_data(self, y=y if y is None else column_or_1d(y, warn=True))
        frame = self._features(X, reset=True)  # second, as the check of y forgets their names
        check_classification_targets(labels)
        self.classes_, codes = np.unique(labels, return_inverse=True)
        names = [*map(level_name, self.classes_)]
        # Numbers, and any two classes, have an order if the model needs one.
        response = pd.Categorical.from_codes(
            codes, pd.Index(names), len(names) == 2 or labels.dtype.kind in "iuf"
        )
        default, dtype = (
            "multinomial",
            getattr(y.iloc[:, 0] if isinstance(y, pd.DataFrame) else y, "dtype", None),
        )
        if isinstance(dtype, pd.CategoricalDtype):
            default = "polr" if dtype.ordered else default
            listed = [name for name in map(level_name, dtype.categories) if name in names]
            response = response.reorder_categories(listed, bool(dtype.ordered or response.ordered))
        named = parse(self.formula, self.family, list(frame.columns), self.context).model
        family = self.family if named else "logit" if len(names) == 2 else default
        self._fit(frame, pd.Series(response), sample_weight, family)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities of `classes_`, with a row for each row of ``X``."""
        frame = self._imputed(self._features(X))
        table = self.results_.predict(frame, "probabilities").set_axis(
            self._encoder.response_levels, axis=1
        )
        # A class whose rows all had the weight 0, or were dropped, has the probability 0.
        return table.reindex(columns=[*map(level_name, self.classes_)], fill_value=0.0).to_numpy()

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row."""
        probabilities = self.predict_proba(X)
        lacking = np.isnan(probabilities).any(axis=1)
        refuse_rows(
            pd.RangeIndex(len(lacking)), lacking, "A term has no value, so there is no class"
        )
        return self.classes_[probabilities.argmax(axis=1)]


def _typical_values(sample: Sample) -> dict[str, Any]:
    """Return each covariate's median or most common level, unless missing values are kept."""
    encoder, found = sample.encoder, {}
    response = (*encoder.reads(*encoder.formula.response.arguments), encoder.weights)
    for name, column in () if encoder.keeps_missing else encoder.schema.items():
        values = raw_column(sample.frame, name).iloc[sample.rows.kept]
        if name in response:
            continue
        if column.kind in ("factor", "bool"):
            found[name] = values.value_counts().index[0]
        elif column.kind == "number" or column.in_days:
            # The median must be an observed value, because the formula may treat the number as a
            # level.
            numbers = np.asarray(encoder.column_values(sample.frame, name))[sample.rows.kept]
            found[name] = values.iloc[np.argsort(numbers)[len(values) // 2]]
    return found


def _require_scorable(kept: np.ndarray) -> np.ndarray:
    if not len(kept):
        raise DataError("No row can be scored: each lacks its response, or a lag's history.")
    return kept


def _same(first: pd.Series, second: pd.Series) -> bool:
    return pd.Index(first, dtype=object).equals(pd.Index(second, dtype=object))


def _unused_name(name: str, frame: pd.DataFrame) -> str:
    return _unused_name(f"{name}_", frame) if name in frame else name


def _frequencies(sample_weight: Any) -> pd.Series:
    """Return frequency weights. Non-integer weights are rescaled so that their mean is 1."""
    weights = check_array(sample_weight, ensure_2d=False, dtype=float, input_name="sample_weight")
    if weights.ndim != 1 or weights.min() < 0 or not weights.any():
        raise DataError("sample_weight must be one column, with none negative and not all zero.")
    return pd.Series(weights / weights[weights > 0].mean() if (weights % 1).any() else weights)


def _with_columns(frame: pd.DataFrame, columns: dict[str, pd.Series]) -> pd.DataFrame:
    """Return the features with these columns added, matched by position."""
    for name, values in columns.items():
        if len(values) != len(frame):
            raise DataError(f"X has {len(frame)} rows, but {name} has {len(values)}.")
    return frame.assign(**{name: values.array for name, values in columns.items()})
