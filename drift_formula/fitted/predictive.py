"""The predictive distributions of a fitted model, and the posterior draws that they mix over."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from scipy import special
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.distributions.support import Levels
from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.device import REAL, real
from drift_formula.engine.mixed.groupings import Groupings
from drift_formula.engine.optimise.constraints import project_onto_cone
from drift_formula.engine.optimise.linear_algebra import cholesky, given_some
from drift_formula.engine.row_sum import Predictors
from drift_formula.engine.tape import Tape
from drift_formula.exceptions import DataWarning, warn
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.new_groups import marginalised
from drift_formula.families.rescaled import rescaled
from drift_formula.families.reshaped import Reshaped
from drift_formula.families.transformation.least_squares import StudentPrediction
from drift_formula.families.varying_effects import with_varying_effects
from drift_formula.fitted.group_effects import (
    LevelErrors,
    groupings_of,
    new_group_spreads,
    spread_slopes,
)
from drift_formula.terms.joint import LOCATION
from drift_formula.terms.predictor import constraints_of
from drift_formula.terms.varying import Varying

if TYPE_CHECKING:
    from drift_formula.fitted.model import FittedModel

DRAWS = 200  # of the posterior. A prediction with uncertainty costs this many without it.
_STREAM_OFFSET = 7  # the draws of two causes are shifted by this many, to make them unrelated
# The bound on linear predictors other than the location, which keeps exp(x) squared finite.
_LARGEST = 200
# A crossing that moves less of a row's probability than this lies far in a tail, and is ignored.
_NEGLIGIBLE_CORRECTION = 0.005


def posterior_draws(fit: "FittedModel") -> Tensor:
    """Return antithetic draws from the coefficients' approximate posterior, one in each row."""
    theta, family_span = fit.theta, fit.layout.span(FAMILY_PARAMS)
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn(DRAWS // 2, len(theta), generator=generator, dtype=REAL)
    covariance, held = fit.covariance, fit.separated
    if held.any():
        # The normal approximation fails for an infinite estimate, so the draws condition on it.
        covariance = given_some(covariance, held)
    free = fit.active & ~held
    steps = theta.new_zeros(DRAWS, len(theta))
    steps[:, free] = torch.cat([noise, -noise])[:, free] @ cholesky(covariance[free][:, free])[0].T
    if len(constraints := constraints_of(fit.layout, fit.family.unit)):
        steps = (
            project_onto_cone(constraints, covariance * free * free[:, None], theta + steps)[0]
            - theta
        )
    if fit.df.exact:  # sigma^2 is inverse chi-squared, and the location is normal given sigma
        tails = (np.arange(DRAWS // 2) + 0.5) / (DRAWS // 2)
        ratios = real(fit.df.most / special.chdtri(fit.df.most, tails)).sqrt().repeat(2)[:, None]
        steps = torch.where(fit.layout.mask("scale"), ratios.log(), steps * ratios)
    draws = theta + steps
    draws[:, family_span] = fit.family.perturbed(theta[family_span], steps[:, family_span])
    return draws


def distribution(
    fit: "FittedModel",
    rows: Dataset,
    uncertainty: bool = False,
    quiet: bool = False,
    stream: int = 0,
) -> PredictiveDistribution:
    """Return the rows' distributions, with warnings about them unless ``quiet``.

    With ``uncertainty`` they are mixtures over posterior draws. Models with different values of
    ``stream`` get unrelated draws.
    """
    theta = fit.draws.roll(stream * _STREAM_OFFSET, 0) if uncertainty else fit.theta[None]
    groupings = groupings_of(fit.layout, rows)
    predicted, spreads = (
        linear_predictors(fit, rows, theta, groupings),
        _spreads(fit, groupings, theta),
    )
    if uncertainty:
        for j, (part, values) in enumerate(predicted.items()):
            values += (
                spreads.pop(part, 0.0) * _normal_scores(j + stream * _STREAM_OFFSET)[:, None, None]
            )
    for placed, unseen in fit.new_groups(rows) if uncertainty else ():
        scores = _normal_scores(placed.span.start + stream * _STREAM_OFFSET)
        effects = scores * fit.prior_sd[placed.span][0]
        predicted[placed.part][:, 0] += effects.outer(unseen)
    family_params = theta[:, fit.layout.span(fit.family.baseline_block)]
    found = _varied(fit, fit.family.distribution(rows, predicted, family_params), rows, theta)
    found = _reshaped(fit, found, rows)
    for message in () if quiet else (*_collinear(fit, rows), *crossings(found)):
        warn(message, DataWarning)
    if uncertainty and fit.df.exact:
        return student_prediction(fit, rows, found)
    return rescaled(marginalised(found, spreads) if spreads else found, rows)


def student_prediction(
    fit: "FittedModel", rows: Dataset, found: PredictiveDistribution
) -> PredictiveDistribution:
    """Return the rows' distributions in a least-squares fit, given their estimate or draws."""
    eta = linear_predictors(fit, rows, fit.theta[None], groupings_of(fit.layout, rows))
    design, span = fit.predictors["location"].design(rows), fit.layout.span("location")
    variances = (2 * eta["scale"][0, 0]).exp() + design.row_forms(
        design, fit.covariance[span, span]
    )
    return StudentPrediction.of(found, eta["location"][0, 0], variances.sqrt(), fit.df.most)


def recorded_distribution(
    fit: "FittedModel", rows: Dataset, copies: int, summed: bool
) -> tuple[PredictiveDistribution, Tape]:
    """Return the distributions of copies of the rows, and a tape that records their gradients."""
    index, theta, span = torch.arange(len(rows)).repeat(copies), fit.theta, fit.layout.span
    tape, pairs, everything = (
        Tape(len(theta), len(index), summed),
        rows.take(index.numpy()),
        slice(None),
    )
    groupings = groupings_of(fit.layout, pairs)
    matrices = {part: predictor.design(rows) for part, predictor in fit.predictors.items()}
    once = groupings if copies == 1 else groupings_of(fit.layout, rows)
    predicted = linear_predictors(fit, rows, theta[None], once, matrices)
    for part, values in predicted.items():
        design = matrices[part] if copies == 1 else matrices[part].take(index)
        if fit.groups is not None and part in groupings.designs:
            following = real(groupings.designs[part] @ fit.groups.slopes)
            following[:, span(part)] += design.dense()
            tape.predictors[part] = tape.watch(values[..., index], everything, following)
        else:
            tape.predictors[part] = tape.watch(values[..., index], span(part), design)
    if fit.groups is not None:
        fit.groups.warn_of_standard_errors(groupings)
        root = groupings.root(theta.numpy())
        designs = {part: design @ root for part, design in groupings.designs.items()}
        tape.levels = LevelErrors(fit.groups.factor, designs)
    watched_span = span(fit.family.baseline_block)
    found = fit.family.distribution(pairs, dict(tape.predictors), theta[None, watched_span])
    found = fit.family.watched(found, pairs, theta[watched_span], watched_span, tape)
    found = _reshaped(fit, _varied(fit, found, pairs, theta[None], tape), pairs, tape)
    spreads = _spreads(fit, groupings, theta[None])
    for part, sd in spreads.items():
        slopes = spread_slopes(groupings, theta.numpy(), part, sd.flatten().numpy())
        spreads[part] = tape.watch(sd, everything, slopes)
    return rescaled(marginalised(found, spreads) if spreads else found, pairs), tape


def linear_predictors(
    fit: "FittedModel",
    rows: Dataset,
    theta: Tensor,
    groupings: Groupings,
    designs: dict[str, DesignMatrix] | None = None,
) -> Predictors:
    """Return each linear predictor as (draws, 1, rows), including the known groups' effects.

    The rows' ``designs`` are used if they are given, and are otherwise computed.
    """
    found = {}
    for part, predictor in fit.predictors.items():
        coefficients = theta[:, fit.layout.span(part)].T
        if designs is None:
            values = predictor.evaluate(rows, coefficients)
        else:
            values = designs[part].times(coefficients) + designs[part].offset[:, None]
        found[part] = values.T[:, None]
    for part, (low, high) in fit.ranges.items():
        offset = fit.predictors[part].offset(rows)
        found[part] = found[part].clamp(offset + low, offset + high)
    if fit.groups is not None:
        effects = fit.groups.modes[:, None]
        if len(theta) > 1:
            fit.groups.warn_of_standard_errors(groupings)
            effects = fit.groups.drawn(groupings, fit.theta, theta)
        for part, design in groupings.designs.items():
            found[part] += real((design @ effects).T)[:, None]
    bounded = [parameter.name for parameter in fit.family.parameters[1:]]
    return found | {part: found[part].clamp(-_LARGEST, _LARGEST) for part in bounded}


def _spreads(fit: "FittedModel", groupings: Groupings, theta: Tensor) -> dict[str, Tensor]:
    """Return the standard deviation that new groups add to each linear predictor."""
    if fit.groups is None or fit.new_groups_at_mean or not fit.family.has_absolute_risk():
        return {}
    found = new_group_spreads(groupings, theta.numpy())
    return {part: real(sd)[:, None] for part, sd in found.items()}


def _varied(
    fit: "FittedModel",
    distribution: PredictiveDistribution,
    rows: Dataset,
    theta: Tensor,
    tape: Tape | None = None,
) -> PredictiveDistribution:
    """Return the distribution with any effects that vary along the response applied to it."""
    parts = []
    for placed in fit.layout:
        if isinstance(term := placed.term, Varying):
            loadings, basis = term.loadings(rows, theta[:, placed.span]), term.basis
            if tape is not None:
                # The tape has a column's functions together, and theta a function's columns.
                order = torch.arange(term.width).view(-1, term.dimensions).T.flatten()
                jacobian = torch.eye(term.width, dtype=REAL)[order]
                loadings = tape.watch(loadings, placed.span, term.covariates(rows), jacobian)
            parts.append(loadings)
    return (
        with_varying_effects(distribution, basis, torch.stack(parts).sum(0))
        if parts
        else distribution
    )


def _reshaped(
    fit: "FittedModel",
    distribution: PredictiveDistribution,
    rows: Dataset,
    tape: Tape | None = None,
) -> PredictiveDistribution:
    """Return the distribution with the shape that any ``joint`` term has learnt."""
    if fit.joint is None:
        return distribution
    rows = with_location(fit, rows) if LOCATION in fit.joint.inputs.arguments else rows
    return Reshaped.of(distribution, fit.joint.mixture(rows, tape))


def with_location(fit: "FittedModel", rows: Dataset) -> Dataset:
    """Return the rows with their estimated location, without random effects, as a variable."""
    values = fit.predictors["location"].evaluate(rows, fit.theta[fit.layout.span("location"), None])
    return replace(rows, variables=rows.variables | {LOCATION: values[:, 0].numpy()})


def _collinear(fit: "FittedModel", rows: Dataset) -> Iterator[str]:
    """Yield a warning for rows that violate the collinearity of the training rows."""
    # Without a baseline, a location only compares rows of one stratum.
    for part, alias in fit.aliases.items() if fit.family.has_absolute_risk() else ():
        constants = fit.family.absorbed_columns(rows, part)
        if count := alias.violations(fit.predictors[part], constants, rows):
            yield (
                f"{count:,} row(s) cannot be predicted from this fit: their {part} depends on "
                "columns that were dropped as collinear, so the result there is arbitrary."
            )


def crossings(distribution: PredictiveDistribution) -> Iterator[str]:
    """Yield a warning if varying effects would have given some rows a negative probability."""
    corrections = distribution.cdf_correction
    least = 0.0 if isinstance(distribution.support, Levels) else _NEGLIGIBLE_CORRECTION
    if corrections is not None and (count := int((corrections > least).sum())):
        yield (
            f"In {count:,} of {len(corrections):,} rows the varying effects would make a "
            "probability negative, as thresholds or quantiles cross. It is set to 0, which moves "
            f"up to {float(corrections.max()):.2g} of a row's probability. Merge sparse levels, "
            "predict within the training range, or use a scale part or joint(), which cannot "
            "cross."
        )


def _normal_scores(seed: int) -> Tensor:
    """Return evenly spaced standard normal quantiles, one for each draw, in random order."""
    order = torch.randperm(DRAWS, generator=torch.Generator().manual_seed(seed))
    scores = torch.special.ndtri((order.to(REAL) + 0.5) / DRAWS)
    return scores / scores.std(correction=0)
