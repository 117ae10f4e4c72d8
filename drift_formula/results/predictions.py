"""The results' methods that predict and score rows, in memory or on a Dask frame."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.data import Dataset
from drift_formula.data.columns import level_labels
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitted.predictive import student_prediction
from drift_formula.formula.spelling import listing, suggest
from drift_formula.inference.contributions import centred_terms
from drift_formula.inference.schoenfeld import scaled_residuals
from drift_formula.parallel import is_partitioned
from drift_formula.predict import residuals
from drift_formula.predict.distribution import Distribution, level_numbers
from drift_formula.predict.prediction import Prediction, predict, rows_to_predict
from drift_formula.predict.quantities import Request, place_of
from drift_formula.results.base import ResultsBase, results_method
from drift_formula.results.dask_frames import lazily

if TYPE_CHECKING:
    pass


class PredictionMethods(ResultsBase):
    @results_method
    def predict(
        self,
        newdata: Any = None,
        which: str | None = None,
        at: Any = None,
        *,
        uncertainty: bool = False,
        given: Any = None,
        cause: Any = None,
        marginal: bool = False,
    ) -> pd.Series | pd.DataFrame:
        """Predict a quantity of each observation's distribution, such as its mean.

        Parameters
        ----------
        newdata : DataFrame, optional
            The observations to predict. By default the training data. One with a missing covariate
            gives NaN. A Dask frame gives a lazy result.
        which : str, optional
            The quantity: ``mean``, ``median``, ``quantile``, ``cdf``, ``survival``, ``density``,
            ``hazard``, ``cumhazard``, ``rmst`` (the mean restricted to ``at``), ``incidence``,
            ``probabilities`` or ``proportion``. It can also be a parameter: ``location``,
            ``scale``, or another such as ``zero`` for the probability of an extra zero. The default
            is the probabilities for levels or classes, the median for a censored one, the
            proportion of successes for ``Binomial``, and otherwise the mean. ``terms`` gives a
            column for each term, with mean 0 over the training data. The terms of a parameter and
            its entry in the result's ``attrs["constant"]`` add up to its linear predictor, such as
            the location or the log scale.
        at : value or list of values, optional
            The probabilities for ``quantile``, and otherwise values or levels of the response.
        uncertainty : bool, default False
            Whether to average the distribution over the uncertainty of the estimates.
        given : value or str, optional
            Condition on the response exceeding this value, or the values in this column, such as
            the time survived so far. ``at`` and the result stay on the original time scale.
        cause : value, optional
            For a ``Causes`` response, the cause whose ``incidence``, hazard or location to predict.
            All other quantities refer to the first event of any cause.
        marginal : bool, default False
            Whether to integrate over the random effects, as is always done for a new group. The
            grouping columns are then not needed.

        Returns
        -------
        Series or DataFrame
            The predictions, with the index of ``newdata``. If ``at`` is a list, there is a column
            for each of its values.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | x ~ normal", data).fit().predict({"x": [1]}, "cdf", at=[5, 6]).round(3)
             5     6
        0  0.5  0.76
        """
        if is_partitioned(newdata := self._or_training(newdata)):
            options = {
                "uncertainty": uncertainty,
                "given": given,
                "cause": cause,
                "marginal": marginal,
            }
            return self._lazily("predict", newdata, which=which, at=at, **options)
        if which != "terms":
            request = Request.of(self.fitted_model, which, at, cause)
            return predict(
                self.fitted_model, newdata, request, uncertainty, given, marginal
            ).predicted
        if at is not None or given is not None or uncertainty:
            raise ValueError("which='terms' takes no at=, given= or uncertainty=.")
        place = place_of(self.fitted_model, "location", cause)
        fitted = list(self.fitted_model.parts.values())[place]
        return centred_terms(fitted, rows_to_predict(self.fitted_model, newdata, marginal))

    def _causes(self) -> dict[str, "PredictionMethods"]:
        parts = zip(self._encoder.causes, self.fitted_model.parts.values(), strict=True)
        return {cause: type(self)(self.model, part) for cause, part in parts}

    def _or_training(self, newdata: Any) -> Any:
        """Return ``newdata``, or in its absence the Dask frame that was fitted, if any."""
        return self.fitted_model.partitions if newdata is None else newdata

    def _lazily(self, name: str, frame: Any, **options: Any) -> Any:
        """Apply a method to each partition. The workers get the model without its rows."""
        if options.get("which") == "terms":
            fitted = self.fitted_model.with_training(None)
        else:
            fitted = self.fitted_model.for_prediction
        return lazily(getattr(type(self)(None, fitted), name), self._encoder, frame, options)

    @results_method
    def get_prediction(
        self,
        newdata: Any = None,
        which: str | None = None,
        at: Any = None,
        *,
        given: Any = None,
        cause: Any = None,
        marginal: bool = False,
    ) -> Prediction:
        """Predict as `predict` does, with confidence intervals by the delta method.

        Returns
        -------
        Prediction
            Its ``summary_frame(alpha)`` method gives the estimates and their intervals.
        """
        if which == "terms":
            raise ValueError(
                "For a term with its confidence band, use partial_effect(term, newdata)."
            )
        if networks := self.fitted_model.networks:
            warn(
                f"These confidence intervals treat the network of {listing(networks)} as known, "
                "so they are too narrow. For prediction intervals, use distribution().interval().",
                DataWarning,
            )
        if which not in self._encoder.parts:
            for message in self.fitted_model.interval_warnings:
                warn(message, DataWarning)
        request = Request.of(self.fitted_model, which, at, cause)
        return predict(self.fitted_model, newdata, request, False, given, marginal)

    def _distribution(self, rows: Dataset, uncertainty: bool) -> PredictiveDistribution:
        self.fitted_model.warn_of_new_groups(rows, uncertainty)
        return self.fitted_model.distribution(rows, uncertainty)

    @results_method
    def distribution(
        self, newdata: Any = None, uncertainty: bool = False, *, marginal: bool = False
    ) -> Distribution:
        """Return the predictive distribution of each observation.

        Parameters
        ----------
        newdata : DataFrame, optional
            The observations. By default the training data.
        uncertainty : bool, default False
            Whether to mix over draws of the estimates, which makes the distributions a little
            wider.
        marginal : bool, default False
            Whether to integrate over the random effects, as in `predict`.

        Returns
        -------
        Distribution
            One object for all observations, with the methods of a frozen scipy distribution.
        """
        self.fitted_model.family.require("cdf", "predictive distribution")
        rows = rows_to_predict(self.fitted_model, newdata, marginal)
        distribution, levels = self._distribution(rows, uncertainty), level_numbers(self._encoder)
        fitted = self.fitted_model
        exact = Lazy(student_prediction, fitted, rows, distribution) if fitted.df.exact else None
        return Distribution(
            distribution, rows.kept, len(rows.index), levels, fitted.open_ends, exact
        )

    @results_method
    def loglikeobs(self, newdata: Any = None, uncertainty: bool = False) -> pd.Series:
        """Return each observation's log-likelihood, unweighted, or NaN if it is left out."""
        if is_partitioned(newdata := self._or_training(newdata)):
            return self._lazily("loglikeobs", newdata, uncertainty=uncertainty)
        rows, values = self._log_likelihoods(newdata, uncertainty)
        return pd.Series(rows.spread(values), rows.index, name="loglike")

    def _log_likelihoods(self, newdata: Any, uncertainty: bool) -> tuple[Dataset, np.ndarray]:
        if self._encoder.by_cause:
            each = [r._log_likelihoods(newdata, uncertainty) for r in self._causes().values()]
            return each[0][0], np.sum([values for _, values in each], axis=0)
        if not self.fitted_model.family.has_likelihood:
            raise ValueError(self.fitted_model.family.refusal("log-likelihood or log score"))
        rows = self._rows(newdata, response=True)
        distribution = self._distribution(rows, uncertainty)
        return rows, residuals.log_likelihoods(self.fitted_model.family, distribution, rows)

    @results_method
    def log_score(self, newdata: Any = None, uncertainty: bool = False) -> float:
        """Return the mean of `loglikeobs`, weighted if the data have the weights column."""
        rows, values = self._log_likelihoods(newdata, uncertainty)
        if not len(rows):
            raise DataError(
                "No row can be scored: each lacks a value, or the history for its lags."
            )
        return float(np.average(values, weights=rows.weights))

    @results_method
    def residuals(self, kind: str | None = None, newdata: Any = None, *, seed: int = 0) -> Any:
        """Return the residuals of the training data or of held-out data.

        Parameters
        ----------
        kind : str, optional
            By default ``quantile``, or ``pearson`` for a model without a cdf.
            ``quantile`` residuals are standard normal under the model. They are randomised within
            the interval of a censored or discrete response, and for the training data over the
            random effects. ``martingale`` residuals are the number of events minus the cumulative
            hazard, and ``cox_snell`` residuals are that cumulative hazard. ``deviance`` residuals
            are the signed roots of the deviance. ``score`` residuals are the derivatives of the
            log-likelihood with respect to the location. ``response`` residuals are the response
            minus its prediction, and ``pearson`` residuals divide those by the standard deviation.
            ``schoenfeld`` gives the scaled Schoenfeld residuals.
        newdata : DataFrame, optional
            Held-out observations, with their responses.
        seed : int, default 0
            The seed for the randomisation.

        Returns
        -------
        Series or DataFrame
            The residuals, with the index of the data. Schoenfeld residuals have a row for each
            event, indexed by its time. For a ``Causes`` response, each kind is given for each
            cause. ``multinomial`` has response and Pearson residuals for each class, and unsigned
            deviance residuals.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | x ~ normal", data).fit().residuals("response").round(3).tolist()
        [-1.0, 1.0, -1.0, 1.0]
        """
        family = self.fitted_model.family
        kind = (*family.row_residuals, "quantile")[0] if kind is None else kind
        if self._encoder.by_cause:
            each = {c: r.residuals(kind, newdata, seed=seed) for c, r in self._causes().items()}
            if kind == "schoenfeld":
                return pd.concat(each, names=["cause"])
            return pd.DataFrame(each).rename_axis(columns="cause")
        if kind not in (kinds := [*residuals.KINDS, "schoenfeld"]):
            hint, known = suggest(str(kind), kinds), listing(kinds, 10)
            raise ValueError(f"There are no {kind!r} residuals.{hint} Choose from {known}.")
        if family.row_residuals and kind not in family.row_residuals:
            offer = f" Its residuals are {listing(family.row_residuals)}."
            raise ValueError(family.refusal(f"{kind} residuals") + offer)
        by_row = kind != "schoenfeld" and bool(
            family.has_full_distribution() or family.row_residuals
        )
        if not by_row and newdata is not None:
            raise ValueError(
                "These residuals compare the training rows with each other, and take no newdata."
            )
        if by_row and is_partitioned(newdata := self._or_training(newdata)):
            return self._lazily("residuals", newdata, kind=kind, seed=seed)
        rows = self._rows(newdata, response=True)
        if kind == "schoenfeld":
            return scaled_residuals(self.fitted_model, rows).table
        if self._encoder.classes and kind != "deviance":
            values = rows.spread(residuals.by_class(self.fitted_model, rows, kind))
            return pd.DataFrame(values, rows.index, level_labels(self._encoder.response_levels))
        if by_row:
            drawn = kind == "quantile" and newdata is None
            fit = self.fitted_model.with_drawn_groups(rows, seed) if drawn else self.fitted_model
            values = residuals.residuals(fit, rows, kind, seed)
        else:
            values = residuals.compared_residuals(self.fitted_model, rows, kind)
        return pd.Series(rows.spread(values), rows.index, name=kind)
