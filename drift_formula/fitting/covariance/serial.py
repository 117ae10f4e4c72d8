"""The covariance of scores that are correlated in time (HAC).

In a time series, a smooth trend absorbs slowly varying noise, so its residuals hide the
variance that its test needs, at any number of lags. The noise is therefore modelled as an
autoregression, whose order and coefficients are estimated jointly with new smoothing parameters.
The scores are then written as sums of its innovations, which are uncorrelated but may be
heteroscedastic.
"""

from dataclasses import dataclass

import numpy as np
import torch
from scipy import linalg, signal
from torch import Tensor

from drift_formula.engine.device import real, whole
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.engine.row_sum import RowSum
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.terms.lags import Lags

_ROUNDS = 50  # the most EM steps
_SETTLED = 1e-3  # the change in the log of the long-run sd at which the rounds end
_PERSISTENT = 0.9  # the starting autocorrelation: a start at 0 would keep a wiggly trend


def _totals(values: Tensor, weights: Tensor, codes: np.ndarray) -> Tensor:
    """Return the weighted sum of the rows with each code. A row of weight 2 counts as two rows."""
    totals = values.new_zeros(int(codes.max()) + 1, values.shape[1])
    return totals.index_add_(0, whole(codes).to(weights.device), values * weights[:, None]).cpu()


def location_totals(objective: RowSum, estimate: Estimate, periods: np.ndarray) -> np.ndarray:
    """Return each period's weight, and its sums of the location's score and information."""
    rows = objective.by_row(estimate.theta.to(objective.weights.device))
    score, information = rows.gradient["location"], rows.information["location", "location"]
    columns = torch.stack([torch.ones_like(score), score, information.expand_as(score)], 1)
    return _totals(columns, objective.weights, periods).numpy().T


def serial_scores(
    model: ModelDesign,
    estimate: Estimate,
    scores: np.ndarray,
    periods: np.ndarray,
    maxlags: int | None,
) -> Tensor:
    """Return a table whose cross-product is the HAC covariance of the periods' ``scores``."""
    if maxlags is not None or not scores.size:
        return real(newey_west(scores, maxlags or 0))
    objective = model.independent(estimate.theta)
    sizes, residuals, information = location_totals(objective, estimate, periods)
    design, span = objective.designs["location"].dense(), objective.layout.span("location")
    # Each score is a column times the period's mean residual, and a remainder.
    columns = np.outer(sizes, residuals @ scores / max(residuals @ residuals, 1e-300))
    columns[:, span] = _totals(design, objective.weights, periods).numpy()
    means, errors = columns[:, span] / sizes[:, None], residuals / sizes
    fitted = means @ estimate.theta[span].numpy() * information.sum() / sizes.sum()
    lagged = [isinstance(p.term, Lags) for p in objective.layout for _ in range(p.term.width)]
    regressors = means[:, (estimate.precision[span] == 0).numpy() | np.array(lagged[span], bool)]
    working = WorkingRegression(
        np.column_stack([means, np.ones(len(sizes))]),
        fitted + errors,
        np.pad(estimate.penalties.diagonals[:, span].numpy(), ((0, 0), (0, 1))),
        estimate.smoothing.numpy() / information.mean(),
        regressors,
    )
    white = innovation_scores(columns, working) + prewhitened(scores - columns * errors[:, None])
    return real(white)


@dataclass(frozen=True)
class WorkingRegression:
    """The location as a penalised least-squares problem, with the penalty ``smoothing @ shapes``.

    The errors are defined to be uncorrelated with the ``regressors``. Otherwise the effect of a
    lagged response would be attributed to the noise.
    """

    design: np.ndarray
    response: np.ndarray
    diagonals: np.ndarray
    smoothing: np.ndarray
    regressors: np.ndarray


def newey_west(scores: np.ndarray, maxlags: int) -> np.ndarray:
    """Return moving sums of the scores, whose cross-product is the Newey-West estimate."""
    width = min(maxlags + 1, len(scores))
    totals = np.pad(scores, ((width, width - 1), (0, 0))).cumsum(0)
    sums = totals[width:] - totals[:-width]
    sums[width - 1] *= (maxlags + 2 - width) ** 0.5  # it stands for every window that holds all
    return sums / (maxlags + 1) ** 0.5


def prewhitened(scores: np.ndarray) -> np.ndarray:
    """Return the innovations of an AR(1) model of each column, scaled to keep the column's sum."""
    rho = (scores[1:] * scores[:-1]).sum(0) / (scores**2).sum(0).clip(1e-300)
    return np.vstack([scores[:1], scores[1:] - rho * scores[:-1]]) / (1 - rho)


def innovation_scores(columns: np.ndarray, working: WorkingRegression) -> np.ndarray:
    """Return uncorrelated rows with the same sum as the columns times the regression's errors."""
    taps, errors = _fit_noise(working)
    reach = signal.lfilter([1], taps, columns[::-1], axis=0)[::-1]
    return reach * signal.lfilter(taps, [1], errors)[:, None]


def _fit_noise(working: WorkingRegression) -> tuple[np.ndarray, np.ndarray]:
    """Return the filter that whitens the errors, and the errors, by EM steps for REML."""
    x, y, diagonals, smoothing = (
        working.design,
        working.response,
        working.diagonals,
        working.smoothing,
    )
    count, ridge = len(y), 1e-9 * (x**2).sum(0) + 1e-100  # for aliased columns
    lags = range(min(int(10 * np.log10(count)), count // 10) + 1)  # R's orders, given ten rows each
    taps, basis = np.array([1, -_PERSISTENT]), linalg.orth(working.regressors)
    for _ in range(_ROUNDS):
        white_x, white_y = (signal.lfilter(taps, [1], values, axis=0) for values in (x, y))
        precision = smoothing @ diagonals
        covariance = np.linalg.inv(white_x.T @ white_x + np.diag(precision + ridge))
        theta = covariance @ (white_x.T @ white_y)
        squares = np.sum((white_y - white_x @ theta) ** 2) + precision @ theta**2
        edf = 1 - (precision + ridge) * covariance.diagonal()
        variance = squares / max(count - edf[precision == 0].sum(), 1)
        # The step of Wood and Fasiolo, and the errors' products as expected given the data.
        free = diagonals @ ((precision > 0) * (1 / (precision + ridge) - covariance.diagonal()))
        wanted = variance * free / (diagonals @ theta**2 + 1e-300)
        smoothing = wanted.clip(smoothing / 10, smoothing * 10)
        errors, spread = y - x @ theta, variance * x @ covariance
        errors -= basis @ (basis.T @ errors)
        products = [
            errors[lag:] @ errors[: count - lag] + np.vdot(spread[lag:], x[: count - lag])
            for lag in lags
        ]
        before, taps = taps.sum(), _autoregression(np.array(products), count)
        if abs(np.log(taps.sum() / before)) < _SETTLED:
            break
    inflation = np.sqrt(count / max(count - edf.sum(), 1))
    return _more_persistent(taps, np.array(products), count), errors * inflation


def _autoregression(products: np.ndarray, count: int) -> np.ndarray:
    """Return the Yule-Walker filter whose order has the smallest AIC."""
    filters = [np.ones(1)] + [
        np.append(1, -linalg.solve_toeplitz(products[:order], products[1 : order + 1]))
        for order in range(1, len(products))
    ]
    return min(filters, key=lambda f: count * np.log(f @ products[: len(f)]) + 2 * len(f))


def _more_persistent(taps: np.ndarray, products: np.ndarray, count: int) -> np.ndarray:
    """Return the filter with its persistence raised by one standard error, as it is estimated."""
    if (order := len(taps) - 1) == 0:
        return taps
    direction = linalg.solve_toeplitz(products[:order], np.ones(order))
    gap, se = taps.sum(), np.sqrt(direction.sum() * (taps @ products[: order + 1]) / count)
    return taps - np.append(0, direction / direction.sum()) * gap * se / (gap + se)
