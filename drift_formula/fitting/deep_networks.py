"""Training ``deep`` terms beside a fitted structured model.

A network learns the effect of its inputs afresh, in place of the terms that read only those. Their
residuals would not do, as they have lost much of what it could find. Each member of the ensemble
leaves out some of the rows. The structured model is then fitted again, with one more column:
what they miss of each row's prediction by the member that never saw it. So sigma reflects the error
on new rows, and a network that has learnt nothing more gets a coefficient near zero.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.adam import minimise
from drift_formula.engine.design import Columns
from drift_formula.engine.device import REAL
from drift_formula.engine.layout import Placed
from drift_formula.engine.optimiser import Estimate, Start
from drift_formula.engine.row_sum import Predictors, RowSum
from drift_formula.fitting.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.projection import Projection
from drift_formula.terms.deep import Deep, Ensemble
from drift_formula.terms.term import Block, Term

LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.05
MOST_STEPS = 6000
CHECK_EVERY = 40  # steps
PATIENCE = 10  # checks without gain
AVERAGED_STEPS = 100  # the weights that are kept are a running mean of about so many
JUDGED = 2048  # rows on which each member is validated
# The largest effect that is learnt afresh, in sds of the noise. A network's own error would swamp
# the noise of a larger one. Simulations did as well with 2.
REACH = 8.0
GRID = 2.0**-16  # far below a predictor's error, and far above that of its arithmetic

Refit = Callable[[ModelDesign, ModelDesign, Start], Estimate]


def train_networks(
    design: ModelDesign,
    estimate: Estimate,
    encoder: Encoder,
    dependence: Dependence,
    refit: Refit,
    generator: torch.Generator,
    tick: Callable[[], object],
) -> tuple[ModelDesign, Estimate, Tensor | None]:
    """Train each deep term in turn. ``refit(new, old, estimate)`` runs the Newton engine.

    Also what the networks add to the covariance of the other terms, if any was kept.
    """
    errors = []
    for placed in design.layout:
        if not isinstance(term := placed.term, Deep):
            continue
        rows, part = design.independent(estimate.theta), placed.part
        folds = torch.randperm(len(design.rows), generator=generator) % term.ensemble.members
        eta = rows.eta(estimate.theta.to(design.device))
        replaced = _replaced(design, estimate, encoder, placed)
        noise = 1.0
        if part == "location" and "scale" in eta and not design.likelihood.expected:
            noise = float(eta["scale"].median().exp())
        size = float(replaced.square().mean().sqrt().half())
        if size > REACH * noise:
            replaced, size = replaced * (REACH * noise / size), REACH * noise
        eta = _rounded(rows, eta | {part: eta[part] - replaced.to(design.device)})
        term = replace(term, gain=math.hypot(noise, size))
        ensemble = _train(term, term.features(design.rows), rows, eta, part, folds, generator, tick)
        projection = Projection.of(design, estimate, part)
        term, outputs = projection.taken_from(replace(term, ensemble=ensemble))

        unseen, seen = (
            Columns.of(values[:, None])
            for values in (outputs.gather(0, folds[None])[0], outputs.mean(0))
        )
        trained = design.with_block(placed, Block(term, unseen))
        loose = design.penalties.shapes[:, placed.span].any(1)
        start = replace(estimate, smoothing=estimate.smoothing.masked_fill(loose, 1.0))
        found = refit(trained, design, start)
        if found.theta[placed.span] > 0 and (estimate.failure or not found.failure):
            theta, familiar = (
                found.theta.to(design.device),
                design.with_block(placed, Block(term, seen)),
            )
            optimism = familiar.objective.value(theta) - trained.objective.value(theta)
            design = design.with_block(placed, Block(replace(term, edf=max(optimism, 0.0)), unseen))
            estimate, left = found, found.theta[placed.span] * outputs.mean(0)
            errors.append(projection.error(left, dependence))
    return design, estimate, torch.stack(errors).sum(0) if errors else None


def _replaced(design: ModelDesign, at: Start, encoder: Encoder, network: Placed[Term]) -> Tensor:
    """The centred effect of the terms that read nothing but a network's inputs."""
    inputs = set(encoder.columns(network.part, network.term.label))
    total = torch.zeros(len(design.rows), dtype=REAL)
    written = encoder.parts[network.part].with_found(p.term.label for p in design.layout)
    shown = (spec for spec in written.terms if spec.traits.view == "grid" and not spec.shape)
    labels = {spec.label for spec in shown if set(encoder.reads(*spec.inputs)) <= inputs}
    for placed, block in design.each():
        if placed.part == network.part and placed.term.label in labels:
            total += block.columns.times(at.theta[placed.span])
    return total - total.mean()


def _rounded(objective: RowSum, eta: Predictors) -> Predictors:
    """The predictors without their last digits, which vary with the number of threads.

    Training would amplify those into another network. A row whose likelihood needs them, as a
    very narrow interval does, keeps them.
    """
    coarse = {name: (values / GRID).round() * GRID for name, values in eta.items()}
    harmless = (objective.likelihood.log(coarse) - objective.likelihood.log(eta)).abs() < 0.1
    return {name: coarse[name].where(harmless, values) for name, values in eta.items()}


def _train(
    term: Deep,
    features: Tensor,
    objective: RowSum,
    eta: Predictors,
    part: str,
    folds: Tensor,
    generator: torch.Generator,
    tick: Callable[[], object],
) -> Ensemble:
    device, count = objective.weights.device, len(objective)
    ensemble = term.ensemble.trainable(device)
    features, folds = features.to(device), folds.to(device)
    members = torch.arange(ensemble.members, device=device)[:, None]
    weights = objective.weights / objective.weights.mean()

    def log_likelihoods(rows: Tensor, output: Tensor) -> Tensor:
        shifted = {name: values[rows].expand_as(output) for name, values in eta.items()}
        shifted[part] = shifted[part] + term.gain * output
        return objective.likelihood.map(lambda values: values[rows]).log(shifted) * weights[rows]

    def between_checks(check: int) -> Iterator[Tensor]:
        tick()
        # Early checks come sooner: on few rows the best network may be only steps away.
        shape = min(CHECK_EVERY, 5 * check), min(max(128, count // 64), 1024)
        for rows in torch.randint(count, shape, generator=generator).to(device):
            each = log_likelihoods(rows, ensemble(features[rows], generator))
            yield -(each * (folds[rows] != members)).sum() / len(rows)

    # Each member's own rows, and as many of each.
    order = torch.randperm(count, generator=generator).to(device)
    most = min(JUDGED, count // len(members))
    judged = torch.stack([order[folds[order] == member][:most] for member in members])
    unseen = features[judged]

    @torch.no_grad()
    def validate() -> float:
        return -float(log_likelihoods(judged.flatten(), ensemble(unseen).flatten()).mean())

    minimise(
        ensemble.tensors,
        between_checks,
        validate,
        epochs=MOST_STEPS // CHECK_EVERY,
        learning_rate=LEARNING_RATE,
        patience=PATIENCE,
        start=validate(),
        tolerance=2e-4,
        weight_decay=WEIGHT_DECAY,
        averaged_steps=AVERAGED_STEPS,
    )
    return ensemble.map(Tensor.cpu)
