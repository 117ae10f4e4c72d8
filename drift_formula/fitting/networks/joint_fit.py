"""Training a ``joint`` term on the normal scores of the rest of the model, which stays as it is.

1. Each row's score is taken from a fit without that row, to first order. Its own fit would make it
   too small.
2. An ensemble learns the scores' distribution by cross-fitting.
3. The ensemble gets the share of the probability that suits the held-out rows best. It is left out
   unless it clearly improves on the standard normal distribution there.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder
from drift_formula.data.rounding import rounding_variances
from drift_formula.distributions.normal_mixture import NormalMixture
from drift_formula.engine.device import REAL, real
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.reshaped import ScoreBounds
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign, ProgressCallback
from drift_formula.fitting.networks.adjusted_fit import GRID
from drift_formula.fitting.networks.cross_fitting import Folds, SamplingUnits, train
from drift_formula.fitting.options import Options
from drift_formula.formula.spec import TermSpec
from drift_formula.terms.deep import cross_fitted
from drift_formula.terms.joint import Joint, components

# The gain in the log-likelihood of the held-out rows that keeps the term. A likelihood ratio of 20
# has a probability of at most 5% under the null hypothesis, by Markov's inequality.
_EVIDENCE = math.log(20)
_PATIENCE = 4  # checks without gain
_SPARSITY = 0.3  # the strength of the penalty on inputs, relative to that of `deep`
_MOST_LEVERAGE = 0.9  # a row that alone determines a coefficient has no residual to rescale
_SHARES = 41  # candidates for the ensemble's share, evenly spaced in their log odds
_STANDARD = NormalMixture(*torch.zeros(3, 1, 1, dtype=REAL, device="cpu"))


def fit_joint(
    spec: TermSpec,
    design: ModelDesign,
    estimate: Estimate,
    encoder: Encoder,
    options: Options,
    dependence: Dependence,
    generator: torch.Generator,
    on_progress: ProgressCallback,
) -> Joint | None:
    """Return the trained term, or None if the rest of the model leaves it nothing to learn."""
    if not estimate.covariance.isfinite().all():
        return None
    fitted = design.fitted(estimate, estimate.covariance, encoder, options.keywords())
    rows, term = design.rows, Joint.untrained(spec, design.rows, generator)
    units = SamplingUnits.of(design, dependence, fitted.encoder.sampled)
    distribution = _left_out(fitted, design, estimate, units)
    bounds, rounding = _scores(distribution, fitted.family.as_fitted(rows)[0])
    weights = real(rows.weights)
    if fitted.encoder.sampled:  # so that they add up to the effective sample size
        weights = weights * weights.sum() / weights.square().sum()
    folds, features = Folds.draw(units, term.ensemble.members, generator), term.inputs(rows)
    ensemble, device = term.ensemble.trainable(design.device), design.device

    def log_ratios(outputs: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-likelihood of these rows, and of their surviving to any entry times."""
        some = ScoreBounds(*(x if x is None else x[chosen].to(outputs.device) for x in bounds))  # type: ignore[arg-type]
        errors = None if rounding is None else rounding[chosen].to(outputs.device)
        mixture = components(outputs)
        return some.log_mass(mixture, errors), some.log_at_risk(mixture)

    def losses(chosen: Tensor, held_out: Tensor, seed: torch.Generator | None) -> Tensor:
        mass, at_risk = log_ratios(ensemble(features[chosen].to(device)), chosen)
        return at_risk - mass if seed is None else (at_risk - mass).masked_fill(held_out, 0)

    given = features, folds, weights.to(device), losses, generator, on_progress
    train(ensemble, term.inputs, *given, noise=_SPARSITY, patience=_PATIENCE)
    term = replace(term, ensemble=ensemble.map(Tensor.cpu))

    # The logs of each member's likelihood ratios to the standard normal, as (2, members, rows).
    mass, at_risk = log_ratios(term.outputs(rows), torch.arange(len(rows)))
    mass = mass - bounds.log_mass(_STANDARD, rounding)
    ratios = torch.stack([mass, (at_risk - bounds.log_at_risk(_STANDARD)).expand_as(mass)])
    unseen, total = ratios[:, folds.member, folds.rows], float(weights.sum())
    # The standard normal keeps a share of at least 1 / n, so no row loses more than log n.
    reach = math.log(max(total, 2))
    odds = torch.linspace(-reach, reach, _SHARES, dtype=REAL)
    gains = torch.stack([_mixed(unseen, x) @ (weights[folds.rows] * folds.shares) for x in odds])
    gain, best = gains.max(0)
    if not gain > _EVIDENCE:
        return None
    familiar = _mixed(ratios.logsumexp(1) - math.log(folds.members), odds[best]) @ weights
    edf, share = max(float(familiar - gain), 0.0), float(odds[best].sigmoid())
    return replace(term, share=share, gain=float(gain) / total, edf=edf)


def _mixed(ratios: Tensor, odds: Tensor) -> Tensor:
    """Return the rows' gains in log-likelihood if the ensemble's share has these log odds."""
    mass, at_risk = (ratios + odds).logaddexp(ratios.new_zeros(()))
    return mass - at_risk


def _left_out(
    fitted: FittedModel, design: ModelDesign, estimate: Estimate, units: SamplingUnits
) -> PredictiveDistribution:
    """Return each row's distribution after one Newton step towards the fit without that row.

    Random effects are drawn from their posterior instead, which has the same effect on residuals.
    """
    rows, theta = design.given_modes(estimate.theta), estimate.theta.to(design.device)
    covariance, span = estimate.covariance.to(design.device), design.layout.span
    derivatives, own = rows.by_row(theta), rows.weights / units.copies.to(design.device)
    shifts = {}
    for part in (part for part in design.blocks if part in rows.designs):
        matrix = rows.designs[part]
        variances = own * matrix.row_forms(matrix, covariance[span(part), span(part)])
        leverages = (variances * derivatives.information[part, part]).clamp(0, _MOST_LEVERAGE)
        # A step of more than a few standard errors is beyond the reach of the approximation.
        most, step = 3 * variances.sqrt(), -variances * derivatives.gradient[part] / (1 - leverages)
        shifts[part] = step.clamp(-most, most).nan_to_num().cpu()
    fitted = fitted.with_terms(lambda term: cross_fitted(term, design.rows))
    found = fitted.with_drawn_groups(design.rows, 0).distribution(design.rows, quiet=True)
    return found.moved(shifts)


def _scores(
    distribution: PredictiveDistribution, rows: Dataset
) -> tuple[ScoreBounds, Tensor | None]:
    """Return the rows' normal scores, and the variance that any rounding of ties gives them.

    They lose their last digits, which vary with the number of threads.
    """
    bounds, response = ScoreBounds.of_response(distribution, rows.outcomes), rows.outcomes
    lower, upper, exact, entry = (x if x is None else x[0, 0] for x in bounds)
    rounding = rounding_variances(response.lower, response.exact, rows.weights)
    if rounding is not None:
        y = real(response.lower).nan_to_num(1.0, 1.0, 1.0)[None]
        log_slopes = distribution.logpdf(y)[0] - _STANDARD.logpdf(lower)
        rounding = (real(rounding) * (2 * log_slopes).exp()).where(exact, 0.0).nan_to_num(0.0, 0.0)
    entry = entry if entry is None else (entry / GRID).floor() * GRID
    lower, upper = (lower / GRID).floor() * GRID, (upper / GRID).ceil() * GRID
    return ScoreBounds(lower, upper, exact, entry), rounding
