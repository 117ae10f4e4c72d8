"""The results' methods that describe rows."""

from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import Dataset
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.formula.spelling import listing, suggest
from drift_formula.inference.contributions import centred_terms
from drift_formula.inference.schoenfeld import scaled_residuals
from drift_formula.parallel import is_partitioned
from drift_formula.predict import residuals
from drift_formula.predict.distribution import Distribution, level_numbers
from drift_formula.predict.forecasting import simulate
from drift_formula.predict.prediction import Prediction, predict, rows_to_predict
from drift_formula.predict.quantities import Request
from drift_formula.results.base import ResultsBase, results_method
from drift_formula.results.dask_frames import lazily
from drift_formula.results.forecast import Forecast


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
        """Predict a feature of each row's distribution.

        Parameters
        ----------
        newdata : DataFrame, optional
            By default the training rows. A row with a missing covariate gives NaN. A Dask frame
            gives a lazy answer.
        which : str, optional
            ``mean``, ``median``, ``quantile``, ``cdf``, ``survival``, ``density``, ``hazard``,
            ``cumhazard``, ``rmst`` (the mean restricted to ``at``), ``incidence``,
            ``probabilities``, ``proportion``, ``location``, ``scale`` or the name of another
            parameter, such as ``zero`` for the probability of an extra zero. By default the
            probabilities of an ordinal response, the median of a censored one, the proportion of
            successes of ``Binomial``, and else the mean. ``terms`` gives a column per term, with
            mean 0 over the training rows. Those of a part add up to the location or the log scale,
            less the number in the result's ``attrs["constant"]``.
        at : value or list of values, optional
            Probabilities for ``quantile``, and otherwise values or levels of the response.
        uncertainty : bool, default False
            Whether to average the distribution over the uncertainty of the estimates.
        given : value or str, optional
            A value that each row is known to exceed, or the column of such values: the time that
            it has survived so far. ``at`` and the answer stay on the original clock.
        cause : value, optional
            For ``Causes``, the one whose ``incidence``, hazard or location is wanted. All else is
            of the first event of any cause.
        marginal : bool, default False
            Whether to average over the groups of the random terms, as is always done for a group
            that the fit did not see. Their columns are then not needed.

        Returns
        -------
        Series or DataFrame
            On the index of ``newdata``, with a column for each value if ``at`` is a list.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | x ~ normal", data).fit().predict({"x": [1]}, "cdf", at=[5, 6]).round(3)
             5      6
        0  0.5  0.841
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
        place = Request.of(self.fitted_model, "location", None, cause).cause
        fitted = list(self.fitted_model.parts.values())[place]
        return centred_terms(fitted, rows_to_predict(self.fitted_model, newdata, marginal))

    def _causes(self) -> dict[str, "PredictionMethods"]:
        parts = zip(self._encoder.causes, self.fitted_model.parts.values(), strict=True)
        return {cause: type(self)(self.model, part) for cause, part in parts}

    def _or_training(self, newdata: Any) -> Any:
        """Training rows that are in partitions stand in for None."""
        return self.fitted_model.partitions if newdata is None else newdata

    def _lazily(self, name: str, frame: Any, **options: Any) -> Any:
        """The workers get the estimates, without any training rows."""
        if options.get("which") == "terms":
            fitted = self.fitted_model.with_training(None)
        else:
            fitted = self.fitted_model.for_prediction()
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
        """As `predict`, with confidence intervals from the result's ``summary_frame(alpha)``."""
        if which == "terms":
            raise ValueError("For a term with its limits, use partial_effect(term, newdata).")
        if networks := self.fitted_model.networks:
            warn(
                f"These limits take the network of {listing(networks)} as given, so they are too "
                "narrow. For intervals of a new response, use distribution().interval().",
                DataWarning,
            )
        if which not in self._encoder.parts:
            for message in self.fitted_model.limit_cautions:
                warn(message, DataWarning)
        request = Request.of(self.fitted_model, which, at, cause)
        return predict(self.fitted_model, newdata, request, False, given, marginal)

    def _conditional(self, rows: Dataset, uncertainty: bool) -> PredictiveDistribution:
        self.fitted_model.warn_of_new_groups(rows, uncertainty)
        return self.fitted_model.conditional(rows, uncertainty)

    @results_method
    def distribution(
        self, newdata: Any = None, uncertainty: bool = False, *, marginal: bool = False
    ) -> Distribution:
        """The distribution of each row, as one object that acts like a frozen scipy distribution.

        With ``uncertainty`` it is a mixture over draws of the estimates, and so a little wider.
        With ``marginal`` it is that of a row in a new group, as in `predict`.
        """
        if not residuals.has_row_residuals(self._encoder):
            raise ValueError(
                f"{self._encoder.model.name} does not model a row's whole distribution."
            )
        rows = rows_to_predict(self.fitted_model, newdata, marginal)
        conditional, levels = self._conditional(rows, uncertainty), level_numbers(self._encoder)
        return Distribution(
            conditional, rows.kept, len(rows.index), levels, self.fitted_model.open_ends
        )

    @results_method
    def loglikeobs(self, newdata: Any = None, uncertainty: bool = False) -> pd.Series:
        """The log-likelihood of each row's response, unweighted, and NaN for a row left out."""
        if is_partitioned(newdata := self._or_training(newdata)):
            return self._lazily("loglikeobs", newdata, uncertainty=uncertainty)
        rows, values = self._log_likelihoods(newdata, uncertainty)
        return pd.Series(rows.spread(values), rows.index, name="loglike")

    def _log_likelihoods(self, newdata: Any, uncertainty: bool) -> tuple[Dataset, np.ndarray]:
        if self._encoder.by_cause:
            each = [r._log_likelihoods(newdata, uncertainty) for r in self._causes().values()]
            return each[0][0], np.sum([values for _, values in each], axis=0)
        rows = self._rows(newdata, response=True)
        return rows, residuals.log_likelihoods(self._conditional(rows, uncertainty), rows)

    @results_method
    def log_score(self, newdata: Any = None, uncertainty: bool = False) -> float:
        """The mean of `loglikeobs`, weighted if the rows have the weights column."""
        rows, values = self._log_likelihoods(newdata, uncertainty)
        if not len(rows):
            raise DataError(
                "No row can be scored: each lacks a value, or the history for its lags."
            )
        return float(np.average(values, weights=rows.weights))

    @results_method
    def residuals(self, kind: str = "quantile", newdata: Any = None, *, seed: int = 0) -> Any:
        """Residuals of the training rows or of held-out ones, on the caller's index.

        Parameters
        ----------
        kind : str
            ``quantile``: standard normal under the model, randomised within the interval of a
            censored or discrete row, and for the training rows over the random effects.
            ``martingale``: events less the cumulative hazard.
            ``cox_snell``: that cumulative hazard. ``deviance``. ``score``: the derivative of the
            row's log-likelihood by its location. ``response``: the response less its prediction.
            ``pearson``: that over the row's standard deviation.
            ``schoenfeld``: scaled, as a DataFrame with a row for each event, on its time. With
            ``Causes``, each kind is given for each cause.
        newdata : DataFrame, optional
            Rows with their responses.
        seed : int, default 0
            Of the randomisation.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | x ~ normal", data).fit().residuals("response").round(3).tolist()
        [-1.0, 1.0, -1.0, 1.0]
        """
        if self._encoder.by_cause:
            each = {c: r.residuals(kind, newdata, seed=seed) for c, r in self._causes().items()}
            if kind == "schoenfeld":
                return pd.concat(each, names=["cause"])
            return pd.DataFrame(each).rename_axis(columns="cause")
        if kind not in (kinds := [*residuals.KINDS, "schoenfeld"]):
            hint, known = suggest(str(kind), kinds), listing(kinds, 10)
            raise ValueError(f"There are no {kind!r} residuals.{hint} Choose from {known}.")
        by_row = kind != "schoenfeld" and residuals.has_row_residuals(self._encoder)
        if not by_row and newdata is not None:
            raise ValueError(
                "These residuals compare the training rows with each other, and take no newdata."
            )
        if by_row and is_partitioned(newdata := self._or_training(newdata)):
            return self._lazily("residuals", newdata, kind=kind, seed=seed)
        rows = self._rows(newdata, response=True)
        if kind == "schoenfeld":
            return scaled_residuals(self.fitted_model, rows).table
        if by_row:
            drawn = kind == "quantile" and newdata is None
            fit = self.fitted_model.with_drawn_groups(rows, seed) if drawn else self.fitted_model
            values = residuals.residuals(fit, rows, kind, seed)
        else:
            values = residuals.compared_residuals(self.fitted_model, rows, kind)
        return pd.Series(rows.spread(values), rows.index, name=kind)

    @results_method
    def forecast(
        self,
        steps: int,
        newdata: Any = None,
        *,
        paths: int = 1000,
        seed: int = 0,
        uncertainty: bool = False,
    ) -> Forecast:
        """Simulate the series onwards from its end, for a model with ``lags``.

        Parameters
        ----------
        steps : int
        newdata : DataFrame, optional
            Future values of any other covariates, a row for each step. Rows that have times, in
            the index or in the fit's time column, are matched by them.
        paths : int, default 1000
        seed : int, default 0
        uncertainty : bool, default False
            Whether each path has its own draw of the estimates.

        Returns
        -------
        Forecast
            With ``paths``, ``quantiles()`` and ``plot()``.
        """
        if self._encoder.by_cause:
            raise ValueError("This needs one fit, and Causes has one for each cause.")
        return Forecast(*simulate(self.fitted_model, steps, newdata, paths, seed, uncertainty))
