"""Sandwich covariance estimators, for independent rows, clusters, surveys and time series (HAC)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.design.quantile_scale import EXACT_ROWS, QuantileScale, bin_codes, tally
from drift_formula.engine.device import whole
from drift_formula.engine.optimise.linear_algebra import cholesky, restrict, solve, with_ridge
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.engine.row_sum import RowSum
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitting.covariance.dependence import Dependence, SurveyDesign
from drift_formula.fitting.covariance.leverage import ClusterLeverage, hc3_covariance, hc3_scores
from drift_formula.fitting.covariance.serial import serial_scores
from drift_formula.fitting.covariance.survey_leverage import SurveyLeverage
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.options import Options
from drift_formula.limits import check_cells
from drift_formula.terms.linear import Linear

_UNSEEN = 1e-12  # of a model-based variance: the rounding of a product of three matrices


def _scores(design: ModelDesign, theta: Tensor, groups: Columns) -> Tensor:
    check_cells(groups.width, len(theta), "The table of the units' scores")
    return design.objective.score_totals(theta.to(design.device), groups.to(design.device)).cpu()


@dataclass(frozen=True)
class Sandwich:
    """The middle of a sandwich: the covariance M of the scores, with its degrees of freedom.

    ``tables`` has the scores of the independent units, with the sign with which each table's
    cross-product enters M. It is empty if the units are single rows, unless it was asked for.
    ``exposures`` has, for each table that CR2 adjusted, the same as `ClusterLeverage.adjusted`.
    """

    meat: Tensor
    df: DegreesOfFreedom
    tables: list[tuple[int, Tensor]]
    exposures: Sequence[Tensor | float] = ()

    @classmethod
    def of(
        cls,
        design: ModelDesign,
        estimate: Estimate,
        dependence: Dependence,
        options: Options,
        tabulate: bool = False,
    ) -> "Sandwich":
        df, theta, tables = DegreesOfFreedom(), estimate.theta.to(design.device), []
        exposures = []
        if dependence.serial and dependence.periods is not None:
            periods, maxlags = dependence.periods, dependence.maxlags
            scores = _scores(design, theta, Columns.dummies(whole(periods), periods.max() + 1))
            tables = [(1, serial_scores(design, estimate, scores.numpy(), periods, maxlags))]
        elif dependence.grouped and dependence.clusters and options.use_correction:
            survey = dependence.survey
            for sign, units in dependence.ways():
                given = design, estimate, units
                leverage = SurveyLeverage(*given, survey) if survey else ClusterLeverage(*given)
                table, factors = leverage.adjusted(_scores(design, theta, units))
                tables.append((sign, table))
                exposures.append(factors)
                if (survey or units.width == dependence.fewest_clusters) and not df.wishart:
                    df = leverage.degrees_of_freedom()
        elif dependence.grouped:
            tables = list(dependence.tables(partial(_scores, design, theta)))
        elif options.cov_type == "HC3":
            tables = [(1, hc3_scores(design, estimate))] if tabulate else []
            return cls(
                hc3_covariance(design, estimate) + _beyond_scores(design, estimate, dependence),
                _residual_df(design, estimate),
                tables,
            )
        elif tabulate:
            tables = [(1, design.objective.unit_scores(theta).cpu())]
        return cls(_meat(design, estimate, dependence, tables), df, tables, exposures)


def _residual_df(design: ModelDesign, estimate: Estimate) -> DegreesOfFreedom:
    """Return the number of observations less the location's effective degrees of freedom."""
    spent = float(estimate.edf[design.layout.span("location")].sum())
    count = float(design.rows.weights.sum())  # of a subsample too, whose weights stand for all rows
    return DegreesOfFreedom(max(count - spent, 1.0))


def has_only_domains(design: ModelDesign, estimate: Estimate, survey: SurveyDesign) -> bool:
    """Return whether the location has a free value in each of some domains that cut across units.

    A domain that is made of whole units has only those to estimate its variance from. The whole
    population counts as a domain.
    """
    if len(design.penalties) or not design.in_memory:
        return False
    location = design.row_sum.eta(estimate.theta.to(design.device))["location"].cpu()
    codes, values = pd.factorize(location.round(decimals=10).numpy())
    placed = (p for p in design.layout if p.part == "location" and isinstance(p.term, Linear))
    if len(values) > 1 + sum(int(estimate.active[p.span].sum()) for p in placed):
        return False
    of_unit = np.zeros(len(survey.strata), dtype=int)
    of_unit[survey.units] = codes
    return len(values) == 1 or bool((of_unit[survey.units] != codes).any())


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
        tables = dependence.tables(partial(_scores, design, theta))
        null = replace(estimate, theta=theta.cpu())
        covariance = _meat(design, null, dependence, list(tables))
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


def _meat(
    design: ModelDesign,
    estimate: Estimate,
    dependence: Dependence,
    tables: list[tuple[int, Tensor]],
) -> Tensor:
    """Return M from the tables of `Sandwich`. Rows that share any cluster may be correlated."""
    if tables:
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
    constants = design.family.absorbed_columns(rows)
    # A partial likelihood is nearly Poisson's, if its risk sets differ only by strata with columns.
    of_ranks = isinstance(design.objective, PartialLikelihood) and rows.outcomes.entry is None
    if coupled and not (of_ranks and len(constants) > len(design.family.flow_terms)):
        return estimate.information
    theta, objective = estimate.theta.to(design.device), design.independent(estimate.theta)
    eta, weights = objective.eta(theta), objective.weights.cpu()
    location = eta["location"].cpu().round(decimals=8)  # so that copies of a row are tied
    quantiles = QuantileScale.of(*tally(location.numpy(), rows.weights))
    bins = bin_codes(quantiles.standardise(location), quantiles, int(weights.sum() ** 0.5 / 3) + 1)
    information = averaged_information(objective, theta, "location", bins)
    matrix = design.matrix([*constants, *(b.columns for b in design.blocks["location"])], weights)
    gram = matrix.cross(matrix, weights * information)
    count = sum(block.width for block in constants)
    shared = torch.linalg.pinv(gram[:count, :count], hermitian=True) @ gram[:count, count:]
    return gram[count:, count:] - gram[count:, :count] @ shared
