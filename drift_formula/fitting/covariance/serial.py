"""The covariance of scores that are correlated in time (HAC).

In a time series, a smooth trend absorbs slowly varying noise, so its residuals hide the variance
that its test needs, at any number of lags. The noise is therefore modelled, and estimated jointly
with new smoothing parameters. It is an autoregression, or the ARMA(1, 1) process that results when
a slow one is observed with independent error, as through counts. The scores are then written as
sums of its innovations, which are uncorrelated but may be heteroscedastic.
"""

from dataclasses import dataclass

import numpy as np
import scipy
import torch
from scipy import linalg
from torch import Tensor

from drift_formula.engine.device import real, whole
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.engine.row_sum import RowSum
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.terms.lags import Lags

_ROUNDS = 50  # the most EM steps
_SETTLED = 1e-3  # the change in the log of the long-run sd at which the rounds end
_PERSISTENT = 0.9  # the starting autocorrelation: a start at 0 would keep a wiggly trend
_MOVING = 1 - np.geomspace(0.95, 0.05, 40)  # the coefficients of the moving average that are tried
_LAGS = 200  # at which the largest of them has decayed to 4e-5


def _totals(values: Tensor, weights: Tensor, codes: np.ndarray | None) -> np.ndarray:
    """Return the weighted sum of the rows with each code. A row of weight 2 counts as two rows."""
    values = values * weights[:, None]
    if codes is not None:
        totals = values.new_zeros(int(codes.max()) + 1, values.shape[1])
        values = totals.index_add_(0, whole(codes).to(weights.device), values)
    return values.cpu().numpy()


def location_totals(
    objective: RowSum, estimate: Estimate, periods: np.ndarray | None
) -> np.ndarray:
    """Return each period's or row's weight and its sums of the location's score and information."""
    rows = objective.by_row(estimate.theta.to(objective.weights.device))
    score, information = rows.gradient["location"], rows.information["location", "location"]
    columns = torch.stack([torch.ones_like(score), score, information.expand_as(score)], 1)
    return _totals(columns, objective.weights, periods).T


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
    working = WorkingRegression.of(model, estimate, periods)
    # Each score is a column times the period's mean residual, and a remainder.
    sizes, totals = working.sizes, working.residuals * working.sizes
    columns = np.outer(sizes, totals @ scores / max(totals @ totals, 1e-300))
    columns[:, working.span] = working.columns
    reach, innovations = working.by_innovation(columns)
    remainder = prewhitened(scores - columns * working.residuals[:, None])
    return real(reach * innovations[:, None] + remainder)


def pooled_serial_scores(
    model: ModelDesign, estimate: Estimate, dependence: Dependence
) -> Tensor | None:
    """Return the location's block of the HAC covariance if all innovations have the same variance.

    A wiggly column rests on few innovations. Those of a discrete response are nearly 0 throughout a
    run of equal values, which is just where a curve seems to have an effect. The result is None if
    the noise is not modelled, or if the location has no penalised term.
    """
    periods, penalised = dependence.periods, estimate.precision[model.layout.span("location")].any()
    if periods is None or not (dependence.serial and dependence.maxlags is None and penalised):
        return None
    working = WorkingRegression.of(model, estimate, periods)
    reach, innovations = working.by_innovation(working.columns)
    found = torch.zeros_like(estimate.covariance)
    found[working.span, working.span] = real(reach.T @ reach * np.mean(innovations**2))
    return found


@dataclass(frozen=True)
class WorkingRegression:
    """The location as penalised least squares, with the penalty ``smoothing @ diagonals``.

    It has a row for each period, with the total weight ``sizes`` and the mean score ``residuals``.
    The errors are defined to be uncorrelated with the ``regressors``. Otherwise the effect of a
    lagged response would be attributed to the noise.
    """

    design: np.ndarray
    response: np.ndarray
    diagonals: np.ndarray
    smoothing: np.ndarray
    regressors: np.ndarray
    sizes: np.ndarray
    residuals: np.ndarray
    span: slice

    @classmethod
    def of(cls, model: ModelDesign, estimate: Estimate, periods: np.ndarray) -> "WorkingRegression":
        objective = model.independent(estimate.theta)
        sizes, totals, information = location_totals(objective, estimate, periods)
        design, span = objective.designs["location"].dense(), objective.layout.span("location")
        means = _totals(design, objective.weights, periods) / sizes[:, None]
        fitted = means @ estimate.theta[span].numpy() * information.sum() / sizes.sum()
        lagged = [isinstance(p.term, Lags) for p in objective.layout for _ in range(p.term.width)]
        return cls(
            np.column_stack([means, np.ones(len(sizes))]),
            fitted + totals / sizes,
            np.pad(estimate.penalties.diagonals[:, span].numpy(), ((0, 0), (0, 1))),
            estimate.smoothing.numpy() / information.mean(),
            means[:, (estimate.precision[span] == 0).numpy() | np.array(lagged[span], bool)],
            sizes,
            totals / sizes,
            span,
        )

    @property
    def columns(self) -> np.ndarray:
        """Each period's sum of the location's columns."""
        return self.design[:, :-1] * self.sizes[:, None]

    def by_innovation(self, columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each innovation's weight in the sum of columns times errors, and its value."""
        noise, errors = _fit_noise(self)
        return noise.coloured(columns[::-1])[::-1], noise.whitened(errors)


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


@dataclass(frozen=True)
class Noise:
    """An ARMA(p, 1) process, whose innovations are the errors filtered by ``ar`` over ``ma``."""

    ar: np.ndarray
    ma: float = 0.0

    def whitened(self, values: np.ndarray) -> np.ndarray:
        return scipy.signal.lfilter(self.ar, [1, -self.ma], values, axis=0)

    def coloured(self, values: np.ndarray) -> np.ndarray:
        return scipy.signal.lfilter([1, -self.ma], self.ar, values, axis=0)

    @property
    def gain(self) -> float:
        """The long-run standard deviation, in units of the innovations'."""
        return (1 - self.ma) / self.ar.sum()

    @classmethod
    def best(cls, products: np.ndarray, count: int) -> "Noise":
        """Return the autoregression or ARMA(1, 1) with the smallest AIC, given lagged products."""
        orders = min(int(10 * np.log10(count)), count // 10)  # R's, given ten rows each
        found = [(cls(np.ones(1)), products[0])]
        for order in range(1, orders + 1):
            ar = np.append(1, -linalg.solve_toeplitz(products[:order], products[1 : order + 1]))
            found.append((cls(ar), ar @ products[: order + 1]))
        if orders > 1:
            same, lagged = (_without_ma(products, _MOVING, lag) for lag in (0, 1))
            squares = same - lagged**2 / same
            j = squares.argmin()
            found.append((cls(np.array([1, -lagged[j] / same[j]]), _MOVING[j]), squares[j]))
        aic = [count * np.log(v) + 2 * (len(each.ar) + (each.ma > 0)) for each, v in found]
        return found[np.argmin(aic)][0]

    def more_persistent(self, products: np.ndarray, count: int) -> "Noise":
        """Return the process with its `gain` raised by one standard error, as it is estimated."""
        if (order := len(self.ar) - 1) == 0:
            return self
        products = np.array([_without_ma(products, self.ma, lag) for lag in range(order + 1)])
        direction, gap = linalg.solve_toeplitz(products[:order], np.ones(order)), self.ar.sum()
        variance = direction.sum() * (self.ar @ products) / gap**2
        se = np.sqrt((variance + (self.ma > 0) * (1 + self.ma) / (1 - self.ma)) / count)
        change = np.append(0, direction / direction.sum()) * gap * se / (1 + se)
        return Noise(self.ar - change, self.ma)


def _without_ma(products: np.ndarray, ma: np.ndarray | float, lag: int) -> np.ndarray:
    """Return the lagged product of a series after the inverse of each moving average."""
    lags = np.arange(1 - len(products), len(products))
    return np.power.outer(ma, abs(lags - lag)) @ products[abs(lags)] / (1 - np.square(ma))


def _fit_noise(working: WorkingRegression) -> tuple[Noise, np.ndarray]:
    """Return the process of the errors, and the errors, by EM steps for REML."""
    x, y, diagonals = working.design, working.response, working.diagonals
    count, ridge = len(y), 1e-9 * (x**2).sum(0) + 1e-100  # for aliased columns
    noise, smoothing = Noise(np.array([1, -_PERSISTENT])), working.smoothing
    basis, size = linalg.orth(working.regressors), scipy.fft.next_fast_len(count + _LAGS, True)
    waves = scipy.fft.rfft(x, size, axis=0)
    for _ in range(_ROUNDS):
        white_x, white_y = noise.whitened(x), noise.whitened(y)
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
        errors = y - x @ theta
        errors -= basis @ (basis.T @ errors)
        spread = sum((part @ covariance * part).sum(1) for part in (waves.real, waves.imag))
        spectrum = abs(scipy.fft.rfft(errors, size)) ** 2 + variance * spread
        products = scipy.fft.irfft(spectrum, size)[: min(_LAGS, count)]
        before, noise = noise.gain, Noise.best(products, count)
        if abs(np.log(noise.gain / before)) < _SETTLED:
            break
    inflation = np.sqrt(count / max(count - edf.sum(), 1))
    return noise.more_persistent(products, count), errors * inflation
