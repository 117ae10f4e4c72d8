"""Locally adaptive interpretable regression (LoAIR): OLS with coefficients that vary by row."""

from collections.abc import Mapping
from typing import Any

from drift_formula.data import prepare
from drift_formula.loair.model import LoairModel, LoairResults

__all__ = ["LoairModel", "LoairResults", "loair"]


def loair(
    formula: str, data: Any, weights: str | None = None, context: Mapping[str, Any] | None = None
) -> LoairModel:
    """Build a locally adaptive interpretable regression.

    Ordinary least squares (OLS) gives each coefficient an estimate and a standard error. A neural
    network then moves each coefficient, separately for each row, within its confidence interval.

    Parameters
    ----------
    formula : str
        A numeric response and linear terms, such as ``"y ~ x1 + log(x2) + g"``.
    data : DataFrame
        A pandas, Polars or Arrow table. It is never changed.
    weights : str, optional
        A column of frequency weights.
    context : dict, optional
        Functions and constants that the formula may use.

    Returns
    -------
    LoairModel
        Call its ``fit()``.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> from drift_formula import loair
    >>> rng = np.random.default_rng(0)
    >>> data = pd.DataFrame({"x": rng.uniform(10, 12, 300)})
    >>> data["y"] = (data["x"] - 11) ** 2 + rng.normal(0, 0.1, 300)
    >>> results = loair("y ~ x", data).fit()
    >>> list(results.local_coefficients(data))
    ['Intercept', 'x']
    >>> np.sign(results.local_slopes(pd.DataFrame({"x": [10.3, 11.7]}))["x"]).tolist()
    [-1.0, 1.0]
    """
    return LoairModel(prepare(formula, data, family="loair", weights=weights, context=context))
