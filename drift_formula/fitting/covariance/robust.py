"""Sandwich covariance estimators, for independent rows, clusters, surveys and time series (HAC).

In a time series, a smooth trend absorbs slowly varying noise, so its residuals hide the
variance that its test needs, at any number of lags. The noise is therefore modelled as an
autoregression, whose order and coefficients are estimated jointly with new smoothing parameters.
The scores are then written as sums of its innovations, which are uncorrelated but may be
heteroscedastic.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import torch
from scipy import linalg, signal
from torch import Tensor

from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.design.quantile_scale import EXACT_ROWS, QuantileScale, bin_codes, tally
from drift_formula.engine.device import real, whole
from drift_formula.engine.optimise.linear_algebra import cholesky, restrict, solve, with_ridge
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.engine.row_sum import RowSum
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.limits import check_cells
from drift_formula.terms.lags import Lags

_UNSEEN = 1e-12  # of a model-based variance: the rounding of a product of three matrices


def _totals(values: Tensor, weights: Tensor, codes: np.ndarray) -> Tensor:
    """Return the weighted sum of the rows with each code. A row of weight 2 counts as two rows."""
    totals = values.new_zeros(int(codes.max()) + 1, values.shape[1])
    return totals.index_add_(0, whole(codes).to(weights.device), values * weights[:, None]).cpu()


def _scores(design: ModelDesign, theta: Tensor, groups: Columns) -> Tensor:
    check_cells(groups.width, len(theta), "The table of the units' scores")
    return design.objective.score_totals(theta.to(design.device), groups.to(design.device)).cpu()


def unit_scores(
    design: ModelDesign, estimate: Estimate, dependence: Dependence
) -> Iterable[tuple[int, Tensor]]:
    """Return tables of the independent units' scores, whose signed cross-products sum to M."""
    if dependence.serial and dependence.periods is not None:
        return [(1, _serial(design, estimate, dependence.periods, dependence.maxlags))]
    if dependence.grouped:
        return dependence.tables(partial(_scores, design, estimate.theta))
    return [(1, design.objective.unit_scores(estimate.theta.to(design.device)).cpu())]


def null_covariances(
    design: ModelDesign, estimate: Estimate, dependence: Dependence
) -> dict[str, Tensor]:
    """Return M under the null hypothesis of each smooth term, with the other terms adjusted.

    The smoothing parameters assume independent rows, so a term follows the noise that a cluster
    shares and shrinks the cluster's score total. The term's own test must not rest on those totals.
    """
    found, information = {}, estimate.information + torch.diag(estimate.precision)
    smooths = [
        p for p in design.layout if p.term.test in ("smooth", "variance") and not p.term.trained
    ]
    for label in dict.fromkeys(p.label for p in smooths) if dependence.clusters else ():
        in_term = torch.zeros_like(estimate.active)
        for placed in (placed for placed in smooths if placed.label == label):
            in_term[placed.span] = True
        step, others = -estimate.theta * in_term, estimate.active & ~in_term
        step -= solve(
            cholesky(restrict(information.clone(), others))[0], information @ step * others
        )
        theta = design.objective.move(estimate.theta.to(design.device), step.to(design.device))
        covariance = score_covariance(design, replace(estimate, theta=theta.cpu()), dependence)
        if covariance.isfinite().all():
            found[label] = covariance
    return found


def pooled_variance_scores(design: ModelDesign, estimate: Estimate) -> Tensor | None:
    """Return the blocks of M for the scale and shape parameters, with one variance for all rows.

    These are the parameters with a strong prior. Their scores are skewed: where a spread seems
    small by chance, M is small too, so a test based on M alone is anti-conservative. The result is
    None if they have no penalised term, or if the rows are so many that this does not happen.
    """
    objective, span = design.objective, design.layout.span
    strong = (part for part, prior in design.priors.items() if prior.strong)
    parts = [part for part in strong if estimate.precision[span(part)].any()]
    if not (isinstance(objective, RowSum) and len(design.rows) <= EXACT_ROWS and parts):
        return None
    rows, weights = objective.by_row(estimate.theta.to(design.device)), objective.weights
    pooled = torch.zeros_like(estimate.covariance)
    for part in parts:
        sizes = rows.gradient[part].square(), rows.information[part, part]
        variance = max(float((weights * each).sum() / weights.sum()) for each in sizes)
        columns = objective.designs[part]
        pooled[span(part), span(part)] = columns.cross(columns, weights * variance).cpu()
    return pooled


def _beyond_scores(design: ModelDesign, estimate: Estimate, dependence: Dependence) -> Tensor:
    codes = np.arange(len(design.rows))
    if dependence.survey is not None:
        codes = dependence.survey.units
    elif dependence.clusters:
        codes = min(dependence.clusters.values(), key=np.max)
    groups = Columns.dummies(whole(codes), int(codes.max()) + 1).to(design.device)
    found = design.objective.model_based_variance(estimate.theta.to(design.device), groups)
    return torch.as_tensor(found).cpu()


def score_covariance(design: ModelDesign, estimate: Estimate, dependence: Dependence) -> Tensor:
    """Return the covariance M of the scores. Rows that share any cluster may be correlated."""
    if dependence.serial or dependence.grouped:
        tables = unit_scores(design, estimate, dependence)
        meat = reduce(torch.add, (sign * table.T @ table for sign, table in tables))
    else:
        meat = design.objective.outer_product(estimate.theta.to(design.device)).cpu()
    meat += _beyond_scores(design, estimate, dependence)
    if len(dependence.clusters) < 2 or not meat.isfinite().all():
        return meat
    # A difference of covariances can have negative variances, which are raised to 0. On the scale
    # of the information, that does not depend on how the terms are coded.
    active = estimate.active
    factor = cholesky(restrict(with_ridge(estimate.information, estimate.precision), active))[0]
    half = torch.linalg.solve_triangular(factor, meat * active.outer(active), upper=False)
    values, vectors = torch.linalg.eigh(torch.linalg.solve_triangular(factor, half.T, upper=False))
    root = factor @ vectors * values.clamp(min=0).sqrt()
    return root @ root.T


def location_totals(objective: RowSum, estimate: Estimate, periods: np.ndarray) -> np.ndarray:
    """Return each period's weight, and its sums of the location's score and information."""
    rows = objective.by_row(estimate.theta.to(objective.weights.device))
    score, information = rows.gradient["location"], rows.information["location", "location"]
    columns = torch.stack([torch.ones_like(score), score, information.expand_as(score)], 1)
    return _totals(columns, objective.weights, periods).numpy().T


def _serial(
    model: ModelDesign, estimate: Estimate, periods: np.ndarray, maxlags: int | None
) -> Tensor:
    """Return a table whose cross-product is the HAC estimate of M."""
    scores = _scores(
        model, estimate.theta, Columns.dummies(whole(periods), periods.max() + 1)
    ).numpy()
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


def sandwich(estimate: Estimate, meat: Tensor) -> Tensor:
    """Return the sandwich covariance V (M + S) V, for the model-based V and the penalty S.

    With S in the middle, confidence bands allow for smoothing bias. A coefficient on which no
    unit's score has an effect gets a variance of exactly 0, which marks it as having no standard
    error.
    """
    middle = estimate.penalties.add_fixed(meat + torch.diag(estimate.precision))
    found = estimate.covariance @ middle @ estimate.covariance
    blind = found.diagonal() < _UNSEEN * estimate.covariance.diagonal()
    return found.masked_fill_(blind | blind[:, None], 0.0)


def averaged_information(rows: RowSum, theta: Tensor, part: str, bins: Tensor) -> Tensor:
    """Return each row's information about a linear predictor, averaged over the rows of its bin.

    This estimates the expected information where only the observed one is known. If the predictor
    is measured in units of sigma, the average is taken in those units.
    """
    eta, weights, unit = rows.eta(theta), rows.weights.cpu(), rows.likelihood.log_unit(part)
    variances = (2 * eta[unit].cpu()).exp() if unit and unit in eta else 1.0
    observed = rows.by_row(theta).information[part, part].cpu()
    means = torch.bincount(bins, weights * observed * variances) / torch.bincount(bins, weights)
    return means[bins].clamp(min=0) / variances


def expected_information(design: ModelDesign, estimate: Estimate) -> Tensor | None:
    """Return an estimate of the location's expected information, for the tests of smooth terms.

    A wiggly basis function rests on few rows, whose observed information can by chance be far too
    small. So each row's is averaged over rows with a similar location. The result is None if that
    is not needed, as with many rows.
    """
    objective, rows = design.row_sum, design.rows
    penalised = estimate.penalties.diagonals[:, objective.layout.span("location")].any()
    coupled = not isinstance(design.objective, RowSum)
    if (objective.likelihood.expected and not coupled) or len(rows) > EXACT_ROWS or not penalised:
        return None
    if not estimate.covariance.isfinite().all():
        return None
    if not isinstance(design.objective, RowSum):  # whose information is a mean over sets or nodes
        return estimate.information
    theta, objective = estimate.theta.to(design.device), design.objective
    eta, weights = objective.eta(theta), objective.weights.cpu()
    location = eta["location"].cpu().round(decimals=8)  # so that copies of a row are tied
    quantiles = QuantileScale.of(*tally(location.numpy(), rows.weights))
    bins = bin_codes(quantiles.standardise(location), quantiles, int(weights.sum() ** 0.5 / 3) + 1)
    information = averaged_information(objective, theta, "location", bins)
    constants = design.family.absorbed_columns(rows)
    matrix = design.matrix([*constants, *(b.columns for b in design.blocks["location"])], weights)
    gram = matrix.cross(matrix, weights * information)
    count = sum(block.width for block in constants)
    shared = torch.linalg.pinv(gram[:count, :count], hermitian=True) @ gram[:count, count:]
    return gram[count:, count:] - gram[count:, :count] @ shared


_ROUNDS = 50  # the most EM steps
_SETTLED = 1e-3  # the change in the log of the long-run sd at which the rounds end
_PERSISTENT = 0.9  # the starting autocorrelation: a start at 0 would keep a wiggly trend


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
