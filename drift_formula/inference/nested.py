"""The likelihood ratio of two nested fits."""

import math

from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.fitting.fit import Fit
from drift_formula.inference.significance import chi_squared
from drift_formula.inference.state import State


def likelihood_ratio(full: State, restricted: State, gain: float) -> tuple[float, float, float]:
    """The statistic, its p-value and its df."""
    sizes = [state.counts["Observations"] for state in (full, restricted)]
    same = math.isclose(full.fingerprint, restricted.fingerprint, abs_tol=1e-9 * sizes[0])
    if not (same and math.isclose(*sizes)):
        raise DataError(
            "A likelihood ratio needs the same response and rows in both fits, and these differ. "
            f"They have {sizes[0]:g} and {sizes[1]:g} observations. Drop incomplete rows first."
        )
    if _kind(full.fit) != _kind(restricted.fit) or full.networks or restricted.networks:
        raise ValueError(
            "A likelihood ratio needs the same model, strata and joint term in both fits, and no "
            "network trained by gradient steps. Compare their AIC, or cross_validate them."
        )
    df = full.fit.testing_df - restricted.fit.testing_df
    if df < 1e-6:
        raise ValueError(
            "The restricted model must have fewer degrees of freedom: call "
            "full.compare_lr_test(restricted)."
        )
    # A derived column, such as merged levels, can be nested all the same.
    if others := sorted({name for _, name in _reads(restricted) - _reads(full)}):
        warn(
            f"Only the restricted model has {', '.join(others)}. Unless that follows from the full "
            "model's terms, the two are not nested and this test is void.",
            DataWarning,
        )
    if full.options["cov_type"] != "nonrobust":
        warn("A likelihood ratio ignores the robust covariance. Prefer wald_test.", DataWarning)
    df = max(round(df, 9), 1.0)
    return 2 * gain, chi_squared(0, max(2 * gain, 0), df).pvalue, df


def _kind(fit: Fit) -> tuple[object, ...]:
    model, varying = fit.family.model, [term.label for term in fit.family.varies_with]
    flow = model.flow, model.order, model.units, model.support
    return model.family, model.base, model.outcome, flow, varying


def _reads(state: State) -> set[tuple[str, str]]:
    return {(view.part, column.name) for view in state.views.values() for column in view.columns}
