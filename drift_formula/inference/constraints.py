"""statsmodels' tests of linear constraints, on our coefficients."""

from types import SimpleNamespace
from typing import Any

import numpy as np

from drift_formula.inference.coefficients import Estimates


def _holder(
    names: list[str], values: np.ndarray, covariance: np.ndarray, df: int | None = None
) -> Any:
    from statsmodels.base.model import LikelihoodModelResults  # slow to import

    model = SimpleNamespace(data=SimpleNamespace(cov_names=names, param_names=names))
    holder = LikelihoodModelResults(model, values, covariance)
    holder.df_resid = df or np.inf
    return holder


def constrained(method: str, linear: Estimates, constraints: Any, **options: Any) -> Any:
    """The result of ``t_test`` or ``wald_test``. No constraint may use what was not estimated."""
    names, unknown = list(linear.names), np.isnan(linear.errors)
    values = np.nan_to_num(linear.values)
    try:
        with np.errstate(all="ignore"):
            probe = _holder(names, values, np.diag(1.0 * unknown)).t_test(constraints, use_t=False)
    except Exception as error:  # patsy and formulaic each have errors of their own
        raise ValueError(
            f"The constraints {constraints!r} cannot be read: {str(error).splitlines()[0]} "
            f"The coefficients are {', '.join(names[:20])}{', ...' * (len(names) > 20)}."
        ) from None
    if np.any(probe.sd):
        raise ValueError(
            "The constraints use a coefficient that has no standard error. Those are: "
            f"{', '.join(linear.names[unknown])}."
        )
    holder = _holder(names, values, np.nan_to_num(linear.covariance), linear.df)
    return getattr(holder, method)(constraints, **options)
