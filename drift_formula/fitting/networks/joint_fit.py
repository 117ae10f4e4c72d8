"""Training a ``joint`` term on the normal scores of the rest of the model, which stays as it is.

1. Each row's score is taken from a fit without that row, to first order. In-sample scores, like
   in-sample residuals, lie too close to 0.
2. An ensemble learns the scores' distribution by cross-fitting.
3. The ensemble gets the share of the probability that suits the held-out rows best. It is left out
   unless it clearly improves on the standard normal distribution there.
"""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder
from drift_formula.data.dataset import distinct_rows
from drift_formula.data.rounding import rounding_variances
from drift_formula.distributions.normal_mixture import NormalMixture
from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.families.reshaped import ScoreBounds, log_slopes
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.predictive import with_location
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
_CELLS = 4_000_000  # gradients that are held at once
_COPIES = 0.9  # the share of distinct rows that have a response of their own, if ties are copies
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
    fitted, rows = fitted.with_terms(lambda term: cross_fitted(term, design.rows)), design.rows
    # Other variables move the response along the flow, which stretches its modes unequally.
    read = {*encoder.reads(*spec.arguments)}
    others = (x for x in encoder.formula.location.terms if not x.traits.random)
    if any(x.lags or not {*encoder.reads(*x.expressions)} <= read for x in others):
        rows = with_location(fitted, rows)
    term = Joint.untrained(spec, rows, encoder.model, generator)
    units = SamplingUnits.of(design, dependence, encoder.sampled)
    copies = _copies(rows, term) if units.clusters is None else None
    units = units if copies is None else replace(units, clusters=copies)
    bounds, rounding = _scores(fitted, rows, units.copies)
    weights = real(rows.weights)
    if fitted.encoder.sampled:  # so that they add up to the effective sample size
        weights = weights * weights.sum() / weights.square().sum()
    if copies is not None:  # which add no evidence
        weights = weights * min((int(copies.max()) + 1) / float(weights.sum()), 1)
    folds, features = Folds.draw(units, term.ensemble.members, generator), term.inputs(rows)
    ensemble, device = term.ensemble.trainable(design.device), design.device

    def log_likelihoods(outputs: Tensor, chosen: Tensor) -> tuple[Tensor, Tensor]:
        """Return the log-likelihood of these rows, and of their surviving to any entry times."""
        fields: list[Any] = [x if x is None else x[chosen].to(device) for x in bounds]
        some = ScoreBounds(*fields)
        errors = None if rounding is None else rounding[chosen].to(device)
        mixture = components(outputs, term.widest)
        return some.log_mass(mixture, errors), some.log_at_risk(mixture)

    def losses(chosen: Tensor, held_out: Tensor, seed: torch.Generator | None) -> Tensor:
        mass, at_risk = log_likelihoods(ensemble(features[chosen].to(device)), chosen)
        return at_risk - mass if seed is None else (at_risk - mass).masked_fill(held_out, 0)

    given = features, folds, weights.to(device), losses, generator, on_progress
    train(ensemble, term.inputs, *given, noise=_SPARSITY, patience=_PATIENCE)
    term = replace(term, ensemble=ensemble.map(Tensor.cpu))
    return _with_share(
        term, components(term.outputs(rows), term.widest), bounds, rounding, folds, weights
    )


def _copies(rows: Dataset, term: Joint) -> Tensor | None:
    """Return a code for each row that its copies share, if there are any: they predict each other.

    Rows are copies if a continuous response is tied almost only where the inputs are too.
    """
    response, features = rows.outcomes, term.inputs(rows)[torch.arange(len(rows))]
    values = len(np.unique(response.lower))
    if not response.exact.any() or (values == len(rows) and rows.weights.max() < 2):
        return None
    examples, codes = distinct_rows([response.lower, *features.numpy().T], len(rows), sort=False)
    return whole(codes) if values > _COPIES * len(examples) else None


def _with_share(
    term: Joint,
    each: NormalMixture,
    bounds: ScoreBounds,
    rounding: Tensor | None,
    folds: Folds,
    weights: Tensor,
) -> Joint | None:
    """Return the term with the best share for its members' mixtures, or None if it gains little.

    On tied values, the gain must hold both with and without the penalty for their rounding.
    """
    total, at_risk = float(weights.sum()), bounds.log_at_risk(each) - bounds.log_at_risk(_STANDARD)
    # The standard normal keeps a share of at least 1 / n, so no row loses more than log n.
    odds = torch.linspace(-1, 1, _SHARES, dtype=REAL) * math.log(max(total, 2))
    gains, by_piece = torch.full_like(odds, math.inf), weights[folds.rows] * folds.shares
    for errors in [None] if rounding is None else [rounding, None]:
        mass = bounds.log_mass(each, errors) - bounds.log_mass(_STANDARD, errors)
        # The logs of each member's likelihood ratios to the standard normal, (2, members, rows).
        ratios = torch.stack([mass, at_risk.expand_as(mass)])
        unseen = ratios[:, folds.member, folds.rows]
        gains = gains.minimum(torch.stack([_mixed(unseen, x) @ by_piece for x in odds]))
    gain, best = gains.max(0)
    if not gain > _EVIDENCE:
        return None
    familiar = _mixed(ratios.logsumexp(1) - math.log(folds.members), odds[best])
    optimism = float(familiar @ weights - _mixed(unseen, odds[best]) @ by_piece)
    share = float(odds[best].sigmoid())
    return replace(term, share=share, gain=float(gain) / total, edf=max(optimism, 0.0))


def _mixed(ratios: Tensor, odds: Tensor) -> Tensor:
    """Return the rows' gains in log-likelihood if the ensemble's share has these log odds."""
    mass, at_risk = (ratios + odds).logaddexp(ratios.new_zeros(()))
    return mass - at_risk


def _scores(
    fitted: FittedModel, rows: Dataset, copies: Tensor
) -> tuple[ScoreBounds, Tensor | None]:
    """Return the rows' normal scores, and the variance that any rounding of ties gives them.

    The scores lose their last digits, which vary with the number of threads. Random effects are
    drawn from their posterior, because their modes take up some of the noise.
    """
    fitted = fitted.with_drawn_groups(rows, 0)
    rows, step = fitted.family.as_fitted(rows)[0], _CELLS // (len(fitted.theta) + 1) + 1
    own, chunks = (
        real(rows.weights) / copies,
        (slice(j, j + step) for j in range(0, len(rows), step)),
    )
    found = torch.cat([_left_out(fitted, rows.take(some), own[some]) for some in chunks], 1)
    lower, upper, exact, entry, slopes = found
    lower, upper, entry = (lower / GRID).floor(), (upper / GRID).ceil(), (entry / GRID).floor()
    entered = None if rows.outcomes.entry is None else entry * GRID
    rounding = rounding_variances(rows.outcomes.lower, rows.outcomes.exact, rows.weights)
    variances = None if rounding is None else (real(rounding) * slopes.square()).nan_to_num(0, 0)
    return ScoreBounds(lower * GRID, upper * GRID, exact > 0, entered), variances


@torch.enable_grad()
def _left_out(fitted: FittedModel, rows: Dataset, weights: Tensor) -> Tensor:
    """Return the `ScoreBounds` after one Newton step towards the fit without each row.

    They are stacked, and followed by the slope of an exact score in the response.
    """
    distribution, (tape,) = fitted.recorded_distribution(rows)
    bounds = ScoreBounds.of_response(distribution, rows.outcomes)
    lower, upper, exact = (each[0, 0] for each in bounds[:3])
    logs, gradients = distribution.loglik(rows.outcomes), []
    for values in lower.where(lower.isfinite(), upper.where(upper.isfinite(), 0.0)), logs:
        values.sum().backward(retain_graph=True)
        gradients.append(tape.by_row()[0].nan_to_num(0.0, 0.0, 0.0))
    of_score, of_likelihood = gradients
    pulls = weights[:, None] * of_score @ fitted.covariance
    leverages = (pulls * of_score).sum(1).clamp(0, _MOST_LEVERAGE)
    shifts = -(pulls * of_likelihood).sum(1) / (1 - leverages)
    # A step that is longer than the score itself is beyond the reach of the approximation.
    most = 1 + lower.nan_to_num(0.0, 0.0, 0.0).abs()
    shifts = shifts.clamp(-most, most)
    entry = 0 * shifts if bounds.entry is None else bounds.entry[0, 0] + shifts
    slopes = (
        log_slopes(distribution, real(rows.outcomes.lower)[None], lower)[0, 0]
        .exp()
        .where(exact, 0.0)
    )
    return torch.stack([lower + shifts, upper + shifts, exact, entry, slopes]).detach()
