"""A formula with its data, ready to fit."""

from collections.abc import Mapping, Sequence
from typing import Any

from drift_formula.data import Encoder, Sample, prepare, require_rows
from drift_formula.engine.device import torch_defaults
from drift_formula.estimation import estimate
from drift_formula.fitting.options import Options
from drift_formula.inference.coefficients import coefficient_names
from drift_formula.loair import LoairModel
from drift_formula.parallel import is_partitioned
from drift_formula.partitioned import Source, estimate_by_sums, read
from drift_formula.results import DriftResults


class DriftModel:
    """A model that is ready to fit. Build it with `drift`."""

    _partitions: Source | None = None

    def __init__(self, source: Sample | Encoder | Source) -> None:
        self._partitions = source if isinstance(source, Source) else None
        source = source.sample.encoder if isinstance(source, Source) else source
        self._training = source if isinstance(source, Sample) else None
        self._encoder = source.encoder if isinstance(source, Sample) else source

    def __repr__(self) -> str:
        return f"<DriftModel {self.formula!r}>"

    @property
    def _sample(self) -> Sample:
        return require_rows(self._training)

    @property
    @torch_defaults
    def formula(self) -> str:
        """The formula as it was given."""
        return self._encoder.formula.text

    @property
    @torch_defaults
    def endog_names(self) -> str:
        """The response."""
        return self._encoder.formula.response.label

    @property
    @torch_defaults
    def exog_names(self) -> list[str]:
        """The names of the linear coefficients."""
        return coefficient_names(self._encoder)

    @torch_defaults
    def fit(
        self,
        *,
        seed: int = 0,
        cov_type: str = "nonrobust",
        groups: str | Sequence[str] | None = None,
        strata: str | None = None,
        maxlags: int | None = None,
        device: str = "cpu",
        progress: bool | None = None,
        method: str = "newton",
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        validation_split: float | None = None,
        patience: int | None = None,
    ) -> DriftResults:
        """Fit the model. Nothing needs tuning, and on the CPU the same call gives the same numbers.

        Parameters
        ----------
        seed : int, default 0
            Of the random weights and batches of ``deep``, of ``units=`` and of Adam.
        cov_type : {"nonrobust", "HC0", "cluster", "HAC"}
            The model's own covariance, or the sandwich for rows that are independent, in clusters,
            or correlated in time.
        groups : str or list of str, optional
            The column of clusters, or several for multi-way clusters.
        strata : str, optional
            With sampling weights, the column of the survey's strata. ``groups`` are its units.
        maxlags : int, optional
            For Newey and West's HAC errors with this many lags. By default the dependence is
            estimated as an autoregression, which the test of a trend needs.
        device : {"cpu", "cuda"}
            Where the work is done. The results live on the CPU.
        progress : bool, optional
            Whether to show a progress bar. By default one appears if the fit proves long.
        method : {"newton", "adam"}
            Penalised Newton with automatic smoothing, or the DRIFT paper's minibatch training.
        epochs, batch_size, learning_rate, validation_split, patience
            For Adam only. By default 1000, 128, 0.001, 0.1 and 50 epochs.

        Returns
        -------
        DriftResults
        """
        adam = {
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "validation_split": validation_split,
            "patience": patience,
        }
        given = {name: value for name, value in adam.items() if value is not None}
        options = Options(
            method, seed, cov_type, groups, maxlags, str(device or "cpu"), given, strata
        )
        if self._partitions is not None:
            return DriftResults(self, estimate_by_sums(self._partitions, options, progress))
        return DriftResults(self, estimate(self._sample, options, progress))


def model_of(sample: Sample) -> Any:
    """The model that a sample's formula names."""
    return {"drift": DriftModel, "loair": LoairModel}[sample.encoder.model.method](sample)


def drift(
    formula: str,
    data: Any,
    family: str | None = None,
    weights: str | None = None,
    time: str | None = None,
    context: Mapping[str, Any] | None = None,
    *,
    weight_type: str = "frequency",
    missing: str = "drop",
) -> DriftModel:
    """Build a distributional regression model from a formula.

    Parameters
    ----------
    formula : str
        ``response | location [| scale] ~ model``, or ``response ~ location [| scale]``.
    data : DataFrame
        A pandas, Polars or Arrow table, or a dict of columns. It is never changed. The rows of a
        Dask frame stay on its workers. For ``deep``, a column may hold an array in each row.
    family : str, optional
        The model of the second spelling, such as ``"cox"``. By default the response chooses it.
    weights : str, optional
        A column of weights.
    time : str, optional
        The column that orders the rows for ``lags`` and for HAC errors.
    context : dict, optional
        Functions, constants and torch modules that the formula may use.
    weight_type : {"frequency", "sampling", "precision"}
        A frequency of 2 is the row twice. Survey and inverse-probability weights are ``sampling``
        weights: their size does not matter, and all errors are design-based. A ``precision`` weight
        divides its row's variance, as in R's ``lm`` and ``lmer``, for ``normal`` and ``lognormal``.
    missing : {"drop", "keep"}
        With ``keep``, a row that lacks a covariate stays, in the fit and in predictions, and
        "missing" is a level of its own in each term.

    Returns
    -------
    DriftModel
        Call its ``fit()``. For the model ``loair`` it is a `LoairModel`.

    Examples
    --------
    >>> from drift_formula import drift
    >>> data = {"x": [0, 0, 1, 1], "y": [0.0, 2.0, 4.0, 6.0]}
    >>> drift("y | x ~ normal", data).fit().params[["Intercept", "x"]].round(3).tolist()
    [1.0, 4.0]
    """
    if is_partitioned(data):
        return DriftModel(read(formula, data, family, weights, time, context, weight_type, missing))
    return model_of(prepare(formula, data, family, weights, time, context, weight_type, missing))
