"""The function `drift`, and the model that it builds from a formula and data."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from drift_formula.data import Encoder, Sample, prepare, require_rows
from drift_formula.engine.device import torch_defaults
from drift_formula.estimation import estimate
from drift_formula.exceptions import DataError
from drift_formula.fitting.options import Options
from drift_formula.formula.models import ModelSpec
from drift_formula.inference.coefficients import coefficient_names
from drift_formula.loair import LoairModel
from drift_formula.parallel import is_partitioned
from drift_formula.results import DriftResults

if TYPE_CHECKING:
    from drift_formula.partitioned import Source


class DriftModel:
    """A distributional regression model that is ready to fit. Build it with `drift`."""

    _partitions: "Source | None" = None

    def __init__(self, source: "Sample | Encoder | Source") -> None:
        if not isinstance(source, Sample | Encoder):
            self._partitions, source = source, source.sample.encoder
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
        """The formula, as it was given to `drift`."""
        return self._encoder.formula.text

    @property
    @torch_defaults
    def endog_names(self) -> str:
        """The name of the response."""
        return self._encoder.formula.response.label

    @property
    @torch_defaults
    def exog_names(self) -> list[str]:
        """The names of the linear coefficients, in the order of ``params``."""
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
        use_correction: bool = True,
        reml: bool | None = None,
        firth: bool | None = None,
        device: str = "cpu",
        progress: bool | None = None,
        method: str = "newton",
        epochs: int | None = None,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        validation_split: float | None = None,
        patience: int | None = None,
    ) -> DriftResults:
        """Fit the model by penalised maximum likelihood.

        Smoothing parameters are estimated automatically, so nothing needs tuning. On the CPU, the
        same call always gives the same numbers.

        Parameters
        ----------
        seed : int, default 0
            The seed for the initial weights and the batches of ``deep``, of terms with ``units=``
            and of Adam.
        cov_type : {"nonrobust", "HC0", "HC3", "cluster", "HAC"}, default "nonrobust"
            The covariance estimator. ``"nonrobust"`` is model-based. The others are sandwich
            estimators for observations that are independent, clustered, or correlated in time.
            ``"HC3"`` corrects ``"HC0"`` for each observation's leverage, as small samples need.
        groups : str or list of str, optional
            With ``cov_type="cluster"``, the column that identifies the clusters. Give several
            columns for multi-way clustering.
        strata : str, optional
            With sampling weights, the column of the survey's strata. ``groups`` then identifies the
            primary sampling units.
        maxlags : int, optional
            With ``cov_type="HAC"``, use the Newey-West estimator with this many lags. By default
            the serial correlation is estimated by an ARMA model, which a valid test of a trend
            needs.
        use_correction : bool, default True
            Whether clustered standard errors get a small-sample correction (CR2), with
            Satterthwaite's degrees of freedom. ``False`` matches R's ``coxph`` and ``svyglm``.
        reml : bool, optional
            Whether the variances of random effects are estimated by REML, which is the default, or
            by maximum likelihood.
        firth : bool, optional
            Whether to use Firth's bias reduction, which keeps every estimate finite and comes with
            profile-likelihood intervals and tests. By default it is used only for separated data.
        device : {"cpu", "cuda"}, default "cpu"
            The device on which to fit. The results are always on the CPU.
        progress : bool, optional
            Whether to show a progress bar. By default one appears if the fit takes long.
        method : {"newton", "adam"}, default "newton"
            Penalised Newton steps with automatic smoothing, or the minibatch training of the DRIFT
            paper.
        epochs, batch_size, learning_rate, validation_split, patience
            The settings of ``method="adam"``. The defaults are 1000, 128, 0.001, 0.1 and 50 epochs.

        Returns
        -------
        DriftResults
            The estimates, with methods for inference, prediction and plotting.
        """
        adam = {
            "epochs": epochs,
            "batch_size": batch_size,
            "learning_rate": learning_rate,
            "validation_split": validation_split,
            "patience": patience,
        }
        given = {name: value for name, value in adam.items() if value is not None}
        inference = strata, reml, firth, use_correction
        options = Options(
            method, seed, cov_type, groups, maxlags, str(device or "cpu"), given, *inference
        )
        if self._partitions is not None:
            from drift_formula.partitioned import estimate_by_sums

            return DriftResults(self, estimate_by_sums(self._partitions, options, progress))
        return DriftResults(self, estimate(self._sample, options, progress))


def model_of(sample: Sample) -> Any:
    """Return the unfitted model that a sample's formula names."""
    return {"drift": DriftModel, "loair": LoairModel}[sample.encoder.model.method](sample)


@torch_defaults
def drift(
    formula: str,
    data: Any,
    family: str | ModelSpec | None = None,
    weights: str | None = None,
    time: str | None = None,
    context: Mapping[str, Any] | None = None,
    *,
    series: str | None = None,
    weight_type: str = "frequency",
    missing: str = "drop",
) -> DriftModel:
    """Build a distributional regression model from a formula.

    Parameters
    ----------
    formula : str
        Either ``response | location [| scale] ~ model`` or ``response ~ location [| scale]``. A
        part can also name the parameter that it models, as in ``| zero = age``.
    data : DataFrame
        A pandas, Polars or Arrow table, a dict of columns, or a Dask frame, whose rows stay on its
        workers. It is never modified. For ``deep``, a column may hold an array in each row.
    family : str or a result of `family`, optional
        The model, such as ``"cox"``, for a formula of the second form. By default it is chosen from
        the type of the response.
    weights : str, optional
        The name of a column of weights.
    time : str, optional
        The name of the column that orders the observations, for ``lags`` and for HAC standard
        errors.
    context : dict, optional
        Functions, constants and torch modules that the formula may refer to by name.
    series : str, optional
        For a table of several time series, the name of the column that says which series each row
        is in. Lags, forecasts, HAC standard errors and the check for autocorrelation then stay
        within a series.
    weight_type : {"frequency", "sampling", "precision"}, default "frequency"
        A frequency weight of 2 counts the observation twice. Survey and inverse-probability weights
        are ``sampling`` weights: their overall scale does not matter, and all standard errors are
        design-based. A ``precision`` weight divides the observation's variance, as in R's ``lm``
        and ``lmer``, and is for ``normal`` and ``lognormal``.
    missing : {"drop", "keep"}, default "drop"
        With ``"keep"``, an observation with a missing covariate stays in the fit and in
        predictions, and "missing" is a level of its own in each term.

    Returns
    -------
    DriftModel
        The model, whose ``fit`` method estimates it. For the model ``loair`` it is a `LoairModel`.

    Examples
    --------
    >>> from drift_formula import drift
    >>> data = {"x": [0, 0, 1, 1], "y": [0.0, 2.0, 4.0, 6.0]}
    >>> drift("y | x ~ normal", data).fit().params[["Intercept", "x"]].round(3).tolist()
    [1.0, 4.0]
    """
    given = formula, data, family, weights, time, context, weight_type, missing
    if not is_partitioned(data):
        return model_of(prepare(*given, series))
    if series is not None:
        raise DataError("A Dask frame takes no series=, as its partitions have no order.")
    from drift_formula.partitioned import read

    return DriftModel(read(*given))
