"""Inference that allows for the scale being estimated, as least squares does.

Maximum likelihood underestimates a scale, because the fitted location absorbs part of the noise,
and z tests then treat that estimate as known. The Cox-Reid adjusted likelihood, l - log|I| / 2 for
the location's information I, removes most of the bias. Satterthwaite's degrees of freedom allow for
the uncertainty. With normal errors these are REML and, for groups with their own scales, Welch's
test. With a constant scale too, they are the results of least squares.
"""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import EXACT_ROWS
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.linear_algebra import cholesky, inverse, restrict
from drift_formula.engine.optimise.optimiser import Estimate, Start
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.model_design import ModelDesign

_MOST_STEPS = 30
_TOLERANCE = 1e-6  # of the squared Newton step in standard errors
_DIFFERENCE = 1e-4  # the step of a finite difference, in standard errors
# Satterthwaite's approximation takes a pass over the rows and a matrix for each scale coefficient.
_MOST_VARIED, _MOST_NUMBERS = 30, 2_000_000
# With this many rows for each coefficient, the adjustment changes a standard error by 0.5%. A large
# fit then goes without it.
_AMPLE = 100


def with_estimated_scale(
    design: ModelDesign, found: Estimate, fitted: FittedModel, sandwich: bool
) -> FittedModel:
    """Return the model with the covariance and degrees of freedom for its estimated scale.

    Only least squares changes an estimate, that of sigma. With penalties or random terms the scale
    has been estimated by REML already. A ``sandwich`` covariance is left as it is.
    """
    family, layout, count = fitted.family, fitted.layout, design.observations
    if (df := fitted.residual_df(count)) < 1 or fitted.encoder.sampled:
        return fitted
    if family.scale_in_flow and not sandwich:
        # An effect on the response has n - p. A latent one is in units of the estimated noise,
        # which its standard error allows for, and so is close to normal. The tails of this t
        # distribution lie halfway between, so that one test serves both.
        return with_df(fitted, 2 * df)
    if not family.intercepts(fitted.encoder).get("scale"):
        # The share of extra zeros sets the variance, as a dispersion would.
        inflated = "zero" in fitted.predictors and not family.model.accepts.zeros_apart
        return with_df(fitted, df) if inflated and not sandwich else fitted
    plain = not (len(design.penalties) or fitted.groups or fitted.networks or found.failure)
    constant, varies = layout.mask("scale").sum() == 1, fitted.predictors["location"].varying
    if plain and constant and not varies and family.is_least_squares(fitted.encoder):
        return _least_squares(fitted, count, df, sandwich)
    if sandwich:
        return fitted
    fitted = with_df(fitted, df)
    location, scale = layout.mask("location"), layout.mask("scale")
    infinite = found.separated[location | scale].any()
    if not plain or infinite or count > max(EXACT_ROWS, _AMPLE * len(found.theta)):
        return fitted
    # A shape sets the location's information too, and is biased for the same reason as the scale.
    noise = [layout.mask(name) for name in fitted.predictors if name not in ("location", "zero")]
    free = found.active & ~found.separated
    masks = (free & mask for mask in (location, torch.stack(noise).any(0), free))
    adjusted = _CoxReid(design.objective, *(mask.to(design.device) for mask in masks))
    if (at := adjusted.maximum(found.theta.to(design.device))) is None:
        return fitted
    start = Start(at.theta, found.smoothing, found.active).to(design.device)
    covariance = Estimate.at(at, start, design.penalties.to(design.device)).covariance.cpu()
    # The estimates stay those of maximum likelihood, so their squared bias adds to their variance.
    errors = torch.cat([found.theta[None] - at.theta.cpu(), adjusted.through_weights(at).cpu()])
    widened = covariance + errors.T @ errors
    # The adjustment can send a shape to the end of its range, so that keeps its own variance.
    sizes = (fitted.covariance.diagonal() / widened.diagonal()).sqrt().nan_to_num(1.0)
    sizes = sizes.masked_fill(location | scale, 1.0)
    covariance = covariance * sizes.outer(sizes)
    fitted = replace(fitted, covariance=widened * sizes.outer(sizes))
    if (variation := adjusted.variation(at)) is None:
        return fitted
    expected, variation = adjusted.given_scale(at).cpu(), variation.cpu()
    expected += covariance * (~location).outer(~location)
    if fitted.df.variation is not None:  # beside a hurdle, the scale's own df are not a bound
        others = _affected(fitted) & ~location
        variation = torch.cat(
            [variation, (expected * others.outer(others))[None] * (2 / df) ** 0.5]
        )
    return replace(fitted, df=DegreesOfFreedom(fitted.df.most, expected, variation))


def _affected(fitted: FittedModel) -> Tensor:
    """Return a mask of the coefficients but those of a hurdle, which is a model of its own."""
    if not fitted.family.model.accepts.zeros_apart:
        return torch.ones_like(fitted.active)
    return ~fitted.layout.mask("zero")


def with_df(fitted: FittedModel, df: float) -> FittedModel:
    """Return the model with these degrees of freedom for all that depends on the scale."""
    if (affected := _affected(fitted)).all():
        return replace(fitted, df=DegreesOfFreedom(df))
    variation = fitted.covariance * affected.outer(affected) * math.sqrt(2 / df)
    return replace(fitted, df=DegreesOfFreedom(math.inf, fitted.covariance, variation[None]))


def _least_squares(fitted: FittedModel, count: float, df: float, sandwich: bool) -> FittedModel:
    """Return the model with the residual sum of squares divided by n - p, in place of n."""
    ratio = count / df
    theta = fitted.theta + math.log(ratio) / 2 * fitted.layout.mask("scale").to(fitted.theta)
    shortfall = (count * math.log(ratio) - (count - df)) / 2
    fitted = replace(fitted, theta=theta, llf_shortfall=shortfall)
    if sandwich:
        return fitted
    affected = _affected(fitted)
    covariance = (fitted.covariance * ratio).where(affected[:, None], fitted.covariance)
    fitted = with_df(replace(fitted, covariance=covariance), df)
    return replace(fitted, df=replace(fitted.df, exact=bool(affected.all())))


@dataclass(frozen=True)
class _CoxReid:
    """The Cox-Reid adjusted profile likelihood of the scale and of any shape parameter.

    Attributes
    ----------
    location, scale, free : Tensor
        Masks of the location's coefficients, of those of the scale and shape, and of all that are
        estimated.
    """

    objective: Objective
    location: Tensor
    scale: Tensor
    free: Tensor

    def given_scale(self, at: Expansion) -> Tensor:
        """Return the covariance of the location's coefficients if all others were known."""
        return inverse(cholesky(restrict(at.information.clone(), self.location))[0], self.location)

    def _profile(self, at: Expansion) -> tuple[Tensor, Tensor]:
        """Return the covariance, and the move in theta per standard error of the scale."""
        for observed in True, False:
            factor, definite = cholesky(restrict(at.matrix(0 * at.theta, observed), self.free))
            if definite:
                break
        covariance = inverse(factor, self.free)
        # With the intercept last, the other moves span the same changes in any coding of the terms.
        rows = covariance[order := self.scale.nonzero()[:, 0].flip(0)]
        root = cholesky(rows[:, order])[0]
        return covariance, torch.linalg.solve_triangular(root, rows, upper=False)

    def maximum(self, theta: Tensor) -> Expansion | None:
        """Return the likelihood's expansion at the adjusted estimate, or None if there is none."""
        held = self.objective.gradient(theta)  # which is 0 unless Firth's penalty balances it
        for _ in range(_MOST_STEPS):
            at = self.objective.expand(theta)
            covariance, directions = self._profile(at)
            adjustment = directions @ self.objective.trace_gradient(at, self.given_scale(at))
            step = covariance @ (at.gradient - held) - adjustment @ directions
            lengths = (step / covariance.diagonal().sqrt())[self.free]
            if not lengths.isfinite().all():
                break
            if lengths.square().max() < _TOLERANCE:
                return at
            # Beyond a factor of e in a dispersion, the quadratic approximation says little.
            theta = theta + step / step[~self.location].abs().max().clamp(min=1)
        return None

    def through_weights(self, at: Expansion) -> Tensor:
        """Return the errors in the location that the scale's terms cause by weighting the rows.

        The inverse of the observed information has them once. As Kenward and Roger showed, it is
        also biased downwards by as much again.
        """
        return self._profile(at)[1][:-1] * self.location

    def variation(self, at: Expansion) -> Tensor | None:
        """Return how the location's covariance changes with the scale, as `DegreesOfFreedom`."""
        if (count := int(self.scale.sum())) > _MOST_VARIED:
            return None
        if count * len(at.theta) ** 2 > _MOST_NUMBERS:
            return None
        moved = (at.theta + _DIFFERENCE * each for each in self._profile(at)[1])
        found = torch.stack([self.given_scale(self.objective.expand(theta)) for theta in moved])
        return (found - self.given_scale(at)) / _DIFFERENCE
