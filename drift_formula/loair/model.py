"""The public LoAIR classes: the model, its results and their prediction intervals."""

import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import Encoder, Sample, as_frame, require_rows
from drift_formula.data.dataset import Dataset
from drift_formula.data.missing_codes import missing_codes
from drift_formula.engine.device import resolve_device, torch_defaults
from drift_formula.exceptions import DataWarning, warn
from drift_formula.fitted.base import BaseFittedModel, only_columns
from drift_formula.loair.fit import HeldOutErrors, LoairFit, check_formula, fit_loair
from drift_formula.loair.network import Settings
from drift_formula.loair.saved import describe, without_rows
from drift_formula.storage import write
from drift_formula.storage.pickling import CopiedWhole


@dataclass(frozen=True)
class LoairPrediction:
    """Predictions, with prediction intervals for a new response."""

    _estimates: pd.Series
    _errors: HeldOutErrors

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the predictions and their split-conformal prediction intervals.

        Parameters
        ----------
        alpha : float
            One minus the coverage, which holds on average over rows.

        Returns
        -------
        DataFrame
            ``row`` (the label), ``at`` (NaN), ``estimate``, ``lower`` and ``upper``, on the index
            of the data.
        """
        estimates, width = self._estimates.to_numpy(), self._errors.half_width(alpha)
        return pd.DataFrame(
            {
                "row": self._estimates.index.to_flat_index(),
                "at": np.nan,
                "estimate": estimates,
                "lower": estimates - width,
                "upper": estimates + width,
            },
            self._estimates.index,
        )


class LoairModel:
    """A LoAIR regression that is ready to fit. Build it with :func:`loair`."""

    def __init__(self, sample: Sample) -> None:
        check_formula(sample.encoder.formula)
        self._sample = sample

    def __repr__(self) -> str:
        return f"<LoairModel {self._sample.encoder.formula.text!r}, {len(self._sample.rows)} rows>"

    @torch_defaults
    def fit(
        self,
        architecture: str = "shared",
        *,
        level: float | None = None,
        units: Sequence[int] = (64, 64, 16),
        epochs: int = 5000,
        batch_size: int | None = None,
        learning_rate: float = 0.01,
        validation_split: float = 0.15,
        seed: int = 0,
        device: str = "cpu",
        progress: bool | None = None,
    ) -> "LoairResults":
        """Fit least squares, then train the network from that solution.

        The result is never worse than least squares on the validation rows.

        Parameters
        ----------
        architecture : {"shared", "separate"}
            One network with an output per coefficient, or a network for each.
        level : float, optional
            The level of the normal confidence interval that bounds each coefficient. By default
            the paper's smoothing constants set the bounds, at -4.75 and +4.29 standard errors.
        units : sequence of int
            The widths of the hidden layers.
        epochs : int
            The maximum number of epochs. Early stopping usually ends training much sooner.
        batch_size : int, optional
            By default it grows with the number of rows, from 64 to 1,024.
        learning_rate : float
            Adam's step size.
        validation_split : float
            The proportion of rows held out for early stopping and for prediction intervals.
        seed : int
            The random seed for the validation split, the initial weights and the batches.
        device : str
            Where to train: ``"cpu"`` or ``"cuda"``. The results are always on the CPU.
        progress : bool, optional
            Whether to show a progress bar. By default one appears if the fit is slow.

        Returns
        -------
        LoairResults
        """
        widths = tuple(np.ravel(units).tolist())
        settings = Settings(
            architecture, level, widths, epochs, batch_size, learning_rate, validation_split, seed
        )
        for message in missing_codes(self._sample):
            warn(message, DataWarning)
        fit = fit_loair(self._sample, settings, resolve_device(device), progress)
        return LoairResults(fit, self, device)


class LoairResults(CopiedWhole):
    """A fitted LoAIR regression. See :func:`loair` for an example.

    Every ``newdata`` defaults to the training rows. Results have the index of ``newdata``, with NaN
    for rows that have a missing value.
    """

    def __init__(self, fit: LoairFit, model: LoairModel | None, device: str = "cpu") -> None:
        self._fit = fit
        self._model = model
        self.fitted_model = BaseFittedModel(
            encoder=fit.encoder,
            options=asdict(fit.settings) | {"device": device},
            training=None if model is None else model._sample,
        )

    def __repr__(self) -> str:
        return f"<LoairResults {self._encoder.formula.text!r}, {self.nobs:g} observations>"

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    @property
    @torch_defaults
    def model(self) -> LoairModel:
        """The model that was fitted."""
        return require_rows(self._model)

    @property
    def _sample(self) -> Sample:
        return self.model._sample

    @property
    def _encoder(self) -> Encoder:
        return self._fit.encoder

    def _rows(self, newdata: Any, response: bool = False) -> Dataset:
        return self._sample.rows if newdata is None else self._encoder.encode(newdata, response)

    def _means(self, rows: Dataset) -> np.ndarray:
        return self._fit.regression.predict(self._fit.design(rows))

    def _log_densities(self, rows: Dataset) -> np.ndarray:
        from scipy.stats import norm

        return norm.logpdf(rows.outcomes.value, self._means(rows), self._fit.held_out.rmse)

    @property
    @torch_defaults
    def nobs(self) -> float:
        """The number of observations used, or the sum of their weights."""
        return self._fit.regression.ols.nobs

    @property
    @torch_defaults
    def params(self) -> pd.Series:
        """The OLS estimates, with NaN for columns that are collinear with earlier ones."""
        return self._fit.by_column(self._fit.regression.ols.estimates)

    @property
    @torch_defaults
    def bse(self) -> pd.Series:
        """The standard errors of ``params``."""
        return self._fit.by_column(self._fit.regression.ols.standard_errors)

    @cached_property
    @torch_defaults
    def ols(self) -> Any:
        """The statsmodels OLS results, without the collinear columns.

        With weights it is a Gaussian ``GLM``, since ``WLS`` has no frequency weights.
        """
        from statsmodels.genmod.generalized_linear_model import GLM
        from statsmodels.regression.linear_model import OLS

        rows, names = self._sample.rows, self._fit.names
        index, label = rows.index[rows.kept], self._encoder.formula.response.label
        response = pd.Series(rows.outcomes.value, index, name=label, copy=True)
        design = pd.DataFrame(self._fit.design(rows), index, names)
        if self._encoder.weights is not None:
            return GLM(response, design, freq_weights=rows.weights).fit(use_t=True, wls_method="qr")
        model = OLS(response, design)
        # statsmodels' numerical rank depends on the columns' units, and these are known to be of
        # full rank.
        model.df_resid, model.df_model = len(design) - len(names), len(names) - model.k_constant
        return model.fit(method="qr")

    @property
    @torch_defaults
    def history(self) -> pd.DataFrame:
        """The ``training`` and ``validation`` RMSE by epoch. Epoch 0 is least squares."""
        errors = self._fit.regression.history.copy()
        return pd.DataFrame(errors, columns=["training", "validation"]).rename_axis("epoch")

    @torch_defaults
    def summary(self, alpha: float = 0.05) -> Any:
        """Return a statsmodels ``Summary`` of the OLS fit and of the local coefficients."""
        from drift_formula.loair.summary import summarise

        return summarise(self._fit, alpha)

    @torch_defaults
    def predict(self, newdata: Any = None) -> pd.Series:
        """Return the predicted mean of the response."""
        rows = self._rows(newdata)
        return pd.Series(rows.spread(self._means(rows)), rows.index, name="mean")

    @torch_defaults
    def get_prediction(self, newdata: Any = None) -> LoairPrediction:
        """Return predictions whose ``summary_frame(alpha)`` has prediction intervals.

        These are split-conformal intervals from the validation rows, of the same width for all
        rows.
        """
        return LoairPrediction(self.predict(newdata), self._fit.held_out)

    @torch_defaults
    def local_coefficients(self, newdata: Any = None) -> pd.DataFrame:
        """Return each row's coefficients, with the column names of ``ols``.

        Their inner product with the row of the design matrix is the prediction. They are not
        slopes, because they vary with the features, and they depend on each feature's origin.
        """
        rows = self._rows(newdata)
        values = self._fit.regression.coefficients(self._fit.design(rows))
        return pd.DataFrame(rows.spread(values), rows.index, self._fit.names, copy=False)

    @torch_defaults
    def local_slopes(self, newdata: Any = None) -> pd.DataFrame:
        """Return the derivative of each prediction with respect to each numeric data column.

        ``log(x)`` or ``x + I(x**2)`` gives one column, ``x``. Dates and durations are in days.
        Factors have no derivative, and so no column.
        """
        return self._fit.slopes(self._sample.frame if newdata is None else as_frame(newdata))

    @torch_defaults
    def distribution(self, newdata: Any = None, uncertainty: bool = False) -> Any:
        """Return a frozen scipy normal distribution, with the validation RMSE as its scale.

        Validation errors already include estimation error, so ``uncertainty`` has no effect.
        """
        from scipy.stats import norm

        return norm(self.predict(newdata).to_numpy(), self._fit.held_out.rmse)

    @torch_defaults
    def loglikeobs(self, newdata: Any = None, uncertainty: bool = False) -> pd.Series:
        """Return the log density of each row's response under ``distribution``."""
        rows = self._rows(newdata, response=True)
        return pd.Series(rows.spread(self._log_densities(rows)), rows.index, name="loglike")

    @torch_defaults
    def log_score(self, newdata: Any = None, uncertainty: bool = False) -> float:
        """Return the weighted mean of ``loglikeobs``."""
        rows = self._rows(newdata, response=True)
        return float(np.average(self._log_densities(rows), weights=rows.weights))

    @torch_defaults
    def plot_effects(self, terms: str | Sequence[str] | None = None, ax: Any = None) -> Any:
        """Plot each local coefficient against its feature, with the OLS estimate and its bounds.

        Parameters
        ----------
        terms : str or sequence of str, optional
            The terms or design columns to draw, which may include ``"Intercept"``. By default, all.
        ax : Axes or sequence of Axes, optional
            Where to draw: a panel per numeric column, and one per factor.

        Returns
        -------
        matplotlib.figure.Figure
        """
        from drift_formula.loair.plot import plot_coefficients

        return plot_coefficients(self._fit, terms, ax)

    @torch_defaults
    def compare(
        self,
        *baselines: str,
        test: Any = None,
        cv: Any = 5,
        n_jobs: int | None = None,
        progress: bool | None = None,
        seed: int = 0,
    ) -> Any:
        """Score this model and classical ones on the same held-out rows.

        Parameters
        ----------
        *baselines : {"ols", "gam"}
            By default both. The GAM smooths each numeric term.
        test : DataFrame, optional
            Rows to score. Without them, every model is refitted on the folds of ``cv``.
        cv, n_jobs, progress, seed
            As in ``cross_validate``.

        Returns
        -------
        Comparison
            With ``table``, ``summary()`` and ``plot()``.
        """
        from drift_formula.evaluation.comparison import compare

        return compare(self, baselines, test, cv, n_jobs, progress, seed)

    @torch_defaults
    def save(self, path: str | os.PathLike[str], data: bool = False) -> None:
        """Save to one file for ``drift_formula.load``, with the training rows only if ``data``."""
        fit = self._fit if data else without_rows(self._fit)
        write(path, describe(fit, self._sample.read_columns() if data else None))

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle only the columns that ``save(data=True)`` would write."""
        model = self._model and LoairModel(only_columns(self._sample))
        return LoairResults, (self._fit, model, self.fitted_model.options["device"])


def fit_of(results: LoairResults) -> LoairFit:
    """Return the `LoairFit` behind public results, for use within the package."""
    return results._fit
