"""Nonparametric survival and cumulative incidence curves by group."""

from collections.abc import Mapping
from typing import Any

from drift_formula.nonparametric.grouped_times import read_groups
from drift_formula.nonparametric.results import KaplanMeier

__all__ = ["KaplanMeier", "kaplan_meier"]


def kaplan_meier(
    formula: str,
    data: Any,
    weights: str | None = None,
    context: Mapping[str, Any] | None = None,
    *,
    weight_type: str = "frequency",
    given: Any = None,
    limits: str = "log",
    alpha: float = 0.05,
) -> KaplanMeier:
    """Estimate a survival curve for each group, or with ``Causes`` cumulative incidences.

    Parameters
    ----------
    formula : str
        ``Surv(time, event) ~ g``, with a curve for each combination of the values on the right, or
        ``~ 1`` for one curve. ``strata(s)`` stratifies the tests and leaves the curves as they
        are. The response may also be ``Surv(entry, time, event)`` or ``Causes(time, status)``.
    data, weights, context, weight_type
        As for `drift`.
    given : float, optional
        A landmark time. The curves and tests use only those who are still event-free then.
    limits : {"log", "log-log", "plain"}
        The scale on which the pointwise confidence intervals are symmetric. R's default is ``log``,
        and that of SAS and Stata is ``log-log``.
    alpha : float, default 0.05

    Returns
    -------
    KaplanMeier

    Examples
    --------
    >>> from drift_formula import kaplan_meier
    >>> data = {"t": [1, 2, 3, 4, 5, 6], "e": [1, 1, 0, 1, 1, 1], "arm": list("aaabbb")}
    >>> curves = kaplan_meier("Surv(t, e) ~ arm", data)
    >>> curves.quantiles(0.5)["time"].tolist(), round(curves.logrank.pvalue, 3)
    ([2.0, 5.0], 0.116)
    """
    times = read_groups(formula, data, weights, context, weight_type, given)
    return KaplanMeier(times, limits, alpha)
