"""The function `pool`, which checks the fits to multiply imputed data and combines them."""

import math
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import pandas as pd

from drift_formula.engine.device import torch_defaults
from drift_formula.exceptions import ConvergenceWarning, DataWarning, warn
from drift_formula.formula.spelling import listing
from drift_formula.loair import LoairResults
from drift_formula.pooling.notes import unconverged
from drift_formula.pooling.poolability import require_alike
from drift_formula.pooling.results import PooledResults
from drift_formula.results import DriftResults
from drift_formula.results.estimates import total_llf


@torch_defaults
def pool(
    results: Iterable[DriftResults] | Mapping[Any, DriftResults], df_complete: float | None = None
) -> PooledResults:
    """Combine the fits of one model to multiply imputed data sets, by Rubin's rules.

    It is an error, which names the difference, if the fits differ in their response, model, terms,
    levels, weights or type of standard errors. They may use different observations, as in a
    subgroup that is selected by an imputed column.

    Parameters
    ----------
    results : list of DriftResults
        Two or more fits, with or without their data, or the result of `fit_groups` on the stacked
        data sets.
    df_complete : float, optional
        The complete-data degrees of freedom. By default each estimate has those of its own t
        tests in the fits. For z tests it is the observations minus the parameters, or for a hazard
        model the events minus the coefficients.
        ``math.inf`` gives Rubin's large-sample degrees of freedom.

    Returns
    -------
    PooledResults

    Examples
    --------
    >>> from drift_formula import drift, pool
    >>> tables = [{"x": [0, 0, 0, 1, 1, 1], "y": [0, 1, 2, 4, 5, y]} for y in (3, 6, 9)]
    >>> pooled = pool(drift("y | x ~ normal", rows).fit() for rows in tables)
    >>> round(float(pooled.params["x"]), 3)
    4.0
    """
    if failures := getattr(results, "failures", None):
        raise ValueError(
            f"The fit failed for {listing(list(failures))}. Pooling only the others may bias the "
            "result. If that is meant, pass list(results.values())."
        )
    if not isinstance(results, Iterable) or isinstance(results, str | pd.DataFrame):
        raise TypeError(f"pool takes a list of results, not a {type(results).__name__}.")
    fits = list(results.values() if isinstance(results, Mapping) else results)
    for number, each in enumerate(fits, 1):
        if isinstance(each, LoairResults):
            raise TypeError(
                "LoAIR results cannot be pooled, as local coefficients have no standard errors. "
                "For their least-squares part, pool fits of the model normal."
            )
        if not isinstance(each, DriftResults):
            raise TypeError(
                f"pool takes what drift(...).fit() returns, but item {number} is a "
                f"{type(each).__name__}."
            )
    if len(fits) < 2:
        raise ValueError(f"pool needs a fit to each of two or more imputations, not {len(fits)}.")
    if not (df_complete is None or (isinstance(df_complete, Real) and df_complete > 0)):
        raise ValueError(f"df_complete must be a positive number, not {df_complete!r}.")
    models = [each.fitted_model for each in fits]
    require_alike(models)
    if problem := unconverged(fits):
        warn(problem, ConvergenceWarning)
    llfs = [total_llf(fitted) for fitted in models]
    if all(math.isclose(each, llfs[0], rel_tol=1e-12) for each in llfs):
        warn(
            f"The {len(fits)} fits are the same, so the standard errors do not allow for "
            "imputation. Either the model uses no imputed value, or each data set was imputed "
            "with the same values.",
            DataWarning,
        )
    return PooledResults(fits, df_complete)
