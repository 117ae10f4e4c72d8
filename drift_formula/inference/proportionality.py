"""Score tests of proportional hazards or odds: that a term shifts the whole latent distribution.

The alternative adds x G(y) to the flow, for each column x of the term. For an ordinal response, the
functions G give each threshold its own effect. Otherwise G makes the log hazard ratio linear in the
marginal distribution function of time, which is the default of R's ``cox.zph``. A model with a step
baseline has no flow, and gets exactly that test.
"""

from dataclasses import replace
from functools import reduce
from typing import Any, cast

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.distributions.support import Levels
from drift_formula.engine.design.matrix import CHUNK, Columns, DesignMatrix
from drift_formula.engine.device import REAL, real
from drift_formula.engine.objective import Objective
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.engine.optimise.linear_algebra import cholesky
from drift_formula.engine.row_sum import RowSum
from drift_formula.families.transformation.flow_design import row_products
from drift_formula.families.transformation.likelihood import Bounds
from drift_formula.families.varying_effects import objective_of
from drift_formula.fitted.group_effects import groupings_of
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.flows.flow import Flow
from drift_formula.formula.expressions import display
from drift_formula.formula.spelling import listing
from drift_formula.inference.schoenfeld import effect_columns, trend_scores
from drift_formula.inference.term_tests import as_known, chi_squared
from drift_formula.limits import check_coefficients
from drift_formula.terms.term import mean_and_sd

_MOST_CONTRASTS = 10  # of an ordinal response's thresholds, which bounds the test's df
# A variance below this fraction of the largest counts as zero.
_NEGLIGIBLE = 1e-9

Risks = tuple[Tensor, Tensor]


def check_proportionality(fit: FittedModel) -> pd.DataFrame:
    """Return the test of each term that does not already vary, and the global test.

    The tests allow for clusters and sampling weights.
    """
    rows, strata = fit.sample.rows.as_modelled(), fit.options.get("strata")
    dependence = Dependence.of(fit.sample, fit.cluster_columns, strata, False, None)
    family, varying = fit.family, fit.predictors["location"].varying
    by_ranks = family.support.steps or family.partial_llf is not None
    if by_ranks or (varying and family.varies_by_period(fit.encoder)):
        widths, score, covariances = trend_scores(fit, rows, dependence)
    else:
        widths, score, *covariances = _flow_scores(fit, rows, dependence)
    spans = dict(zip(widths, torch.arange(len(score)).split(list(widths.values())), strict=True))
    spans = {k: v for k, v in spans.items() if all(k != term.main.label for term in varying)}
    if not spans:
        raise ValueError("Every effect varies already. term_tests() has the tests of constancy.")
    spans["global"] = torch.cat(list(spans.values()))
    df = None if dependence.survey is None else dependence.survey.df
    table = [
        max((_test(score[at], each[at][:, at], df) for each in covariances), key=lambda t: t[-1])
        for at in spans.values()
    ]
    return pd.DataFrame(table, pd.Index(list(spans), name="term"), ["statistic", "df", "pvalue"])


def remedy(tests: pd.DataFrame, fitted: FittedModel) -> str:
    """Return advice for the terms whose proportionality is rejected at the 5% level, if any."""
    rejected = [label for label in tests.index[tests["pvalue"] < 0.05] if label != "global"]
    if not rejected and not tests["pvalue"].iloc[-1] < 0.05:
        return ""
    encoder, views = fitted.encoder, fitted.views()  # which have the pairs that a search found
    inputs = {label: [column.name for column in view.columns] for label, view in views.items()}
    inputs |= {s.label: [*map(display, s.arguments)] for s in encoder.formula.location.terms}
    worst = rejected or [tests["pvalue"].iloc[:-1].idxmin()]
    names = dict.fromkeys(name for label in worst for name in inputs[label])
    terms = " + ".join(f"varying({name})" for name in names)
    model, which = encoder.model, f"for {listing(rejected)}" if rejected else "overall"
    if model.cause:
        which += f" in cause {model.cause}"
    if model.accepts.one_cause:
        terms += ", in a hazard for each cause,"
    return (
        f"Proportionality is rejected at the 5% level {which}. Write {terms} to let an effect "
        f"change along {encoder.formula.response.measured}, or strata() for a factor whose effect "
        "is of no interest."
    )


def _flow_scores(
    fit: FittedModel, rows: Dataset, dependence: Dependence
) -> tuple[dict[str, int], Tensor, Tensor]:
    """Return each term's number of scores, the scores themselves, and their covariance."""
    family = fit.family
    if (flow := family.response_flow) is None:
        advice = " For counts, check the model count." if family.model.outcome == "count" else ""
        raise ValueError(
            f"{family.model.name} has no flow along which an effect could change.{advice}"
        )
    support = family.support
    if isinstance(support, Levels) and support.count < 3:
        raise ValueError(
            "A response with two levels has one threshold, so there is nothing to check."
        )
    covariates = effect_columns(fit, rows)
    if not covariates:
        raise ValueError("The location has no term whose proportionality could be checked.")
    x = torch.cat(list(covariates.values()), 1)
    centre, spread = mean_and_sd(x, rows.weights)
    x = x.sub_(centre).div_(spread)
    functions = min(support.count - 2, _MOST_CONTRASTS) if isinstance(support, Levels) else 1
    check_coefficients(x.shape[1] * functions, "the test of proportionality")

    # The size of a penalised effect is free under both hypotheses. Otherwise the test would detect
    # its shrinkage.
    shrunk = [
        fit.by_label()[label][0].term.test != "wald"
        for label, block in covariates.items()
        for _ in block.T
    ]
    free = torch.cat([fit.active, torch.tensor(shrunk)]).nonzero()[:, 0]
    # Under delayed entry the observed information, which cox.zph takes, can be negative.
    for definite in (False, True):
        score, covariance, valid = _efficient_score(
            fit, flow, rows, x, functions, free, definite, dependence
        )
        if valid or rows.outcomes.entry is None:
            break

    widths = {label: block.shape[1] * functions for label, block in covariates.items()}
    return widths, score, covariance


def _efficient_score(
    fit: FittedModel,
    flow: Flow,
    rows: Dataset,
    x: Tensor,
    functions: int,
    free: Tensor,
    definite: bool,
    dependence: Dependence,
) -> tuple[Tensor, Tensor, bool]:
    """Return the efficient score, its covariance, and whether that is positive semidefinite."""
    count, risks = len(fit.theta), _risks(fit, rows)
    theta = torch.nn.functional.pad(fit.theta, (0, x.shape[1] * (functions + 1)))
    gradient, information = torch.zeros_like(theta), theta.new_zeros(len(theta), len(theta))
    chunks = [slice(start, start + CHUNK) for start in range(0, len(rows), CHUNK)]

    def extended(chunk: slice) -> Objective:
        return _extended(fit, flow, rows.take(chunk), x[chunk], risks, functions, definite)

    for chunk in chunks:
        at = extended(chunk).expand(theta)
        gradient, information = gradient + at.gradient, information + at.matrix(0 * theta, False)

    gradient[:count] -= fit.precision * fit.theta
    information.diagonal()[:count] += fit.precision
    tested = slice(count + x.shape[1], None)
    nuisance = information[free][:, free]
    nuisance.diagonal().mul_(1 + 1e-9)
    factor, positive = cholesky(nuisance)
    regression = torch.cholesky_solve(information[free, tested], factor).T
    covariance = information[tested, tested] - regression @ information[free, tested]
    values = torch.linalg.eigvalsh(covariance)
    valid = positive and bool(values[0] > -_NEGLIGIBLE * values[-1])

    def totals(groups: Columns) -> Tensor:
        each = (extended(chunk).score_totals(theta, groups.take(chunk)) for chunk in chunks)
        return reduce(
            torch.add, (block[:, tested] - block[:, free] @ regression.T for block in each)
        )

    covariance = dependence.covariance(totals) if dependence.grouped else covariance
    return gradient[tested] - regression @ gradient[free], covariance, valid


def _test(score: Tensor, covariance: Tensor, df: int | None) -> tuple[float, float, float]:
    """Return the statistic, df and p-value of a score test, by a generalised inverse."""
    values, vectors = torch.linalg.eigh(covariance)
    usable = values > _NEGLIGIBLE * values.max()
    sums = as_known(((score @ vectors).square() / values)[usable].cumsum(0).numpy(), df)
    found = chi_squared(0, float(sums[-1]) if len(sums) else 0.0, float(len(sums)))
    return found.statistic, found.df, found.pvalue


def _risks(fit: FittedModel, rows: Dataset) -> Risks:
    """Return 15 quantiles of the fitted locations, and the mean of the rows' flow weights."""
    distribution = fit.distribution(rows, quiet=True)
    order = distribution.location.flatten().argsort()
    shares = np.cumsum(rows.weights[order.numpy()]) / rows.weights.sum()
    chosen = order[np.searchsorted(shares, (np.arange(15) + 0.5) / 15)]
    weights = distribution.shape_parameters()[0].expand(len(rows), -1)
    return distribution.location.flatten()[chosen], real(
        rows.weights / rows.weights.sum()
    ) @ weights


def _trend(flow: Flow, u: Tensor, risks: Risks, functions: int) -> tuple[Tensor, Tensor]:
    """Return the functions G and their derivatives at the standardised responses u."""
    locations, weights = risks
    if isinstance(flow.support, Levels):
        angles = torch.pi * (u[:, None] + 0.5) / (flow.support.count - 1)
        values = torch.cos(angles * torch.arange(1, functions + 1))
        return values, torch.zeros_like(values)
    # The mean of 1 - S(t) up to y, weighted by the hazard, is 1 - (1 - exp(-H)) / H.
    h, slope = (table @ weights for table in flow.shape.basis(u))
    hazard = (h[:, None] - locations).clamp(-30, 30).exp()
    mean = -torch.expm1(-hazard) / hazard
    rate = (mean - (-hazard).exp()).mean(1, keepdim=True)
    return 1 - mean.mean(1, keepdim=True), rate * slope[:, None]


def _extended(
    fit: FittedModel,
    flow: Flow,
    rows: Dataset,
    x: Tensor,
    risks: Risks,
    functions: int,
    definite: bool,
) -> Objective:
    """Return the model's likelihood on these rows, with the alternative's columns in its flow."""
    family = fit.family
    bounds, added = Bounds.of(family.as_fitted(rows)[0].outcomes), x.shape[1] * (functions + 1)
    designs = {part: fit.predictors[part].design(rows) for part in fit.predictors}
    if fit.groups is not None:
        for part, groups in groupings_of(fit.layout, rows).designs.items():
            offset = designs[part].offset + real(groups @ fit.groups.modes)
            designs[part] = replace(designs[part], offset=offset)
    designs = {part: DesignMatrix.of(d.blocks, d.offset, True) for part, d in designs.items()}

    def alternative(y: Tensor) -> tuple[Tensor, Tensor]:
        values, slopes = _trend(flow, flow.standardise(y), risks, functions)
        levels = torch.cat([x, row_products(x, values)], 1)
        return levels, torch.cat([torch.zeros_like(x), row_products(x, slopes)], 1)

    columns = bounds.predictors(alternative)
    for name, design in family.designs(rows).items():
        designs[name] = replace(design, blocks=(*design.blocks, Columns.of(columns[name])))
    monotone = WeightTransform(
        torch.block_diag(family.transform.rotation, torch.eye(added, dtype=REAL)),
        torch.nn.functional.pad(family.transform.positive, (0, added)),
    )
    layout = replace(fit.layout, family_params=fit.layout.family_params + added)
    likelihood = replace(cast(Any, family.likelihood(rows)), definite=definite)
    independent = RowSum(likelihood, designs, real(rows.weights), layout, monotone)
    return objective_of(family, rows, independent, fit.predictors["location"].varying)
