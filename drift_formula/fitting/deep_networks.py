"""Training ``deep`` terms beside a fitted structured model.

Each member of the ensemble leaves out a fifth of the rows. The structured model is then fitted
again on each row's prediction by the member that never saw it. So sigma reflects the error on new
rows, and a network that has learnt nothing gets a coefficient near zero.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

import torch
from torch import Tensor

from drift_formula.engine.adam import minimise
from drift_formula.engine.design import Columns, DesignMatrix
from drift_formula.engine.linear_algebra import cholesky, restrict, solve
from drift_formula.engine.optimiser import Estimate, Start
from drift_formula.engine.row_sum import Predictors, RowSum
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.terms.deep import MEMBERS, Deep, Ensemble
from drift_formula.terms.linear import Intercept
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Block

LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.02
MOST_STEPS = 6000
CHECK_EVERY = 40  # steps
PATIENCE = 5  # checks without gain, after which the learning rate falls
CUTS = 3
GRID = 2.0**-16  # far below a predictor's error, and far above that of its arithmetic

Refit = Callable[[ModelDesign, ModelDesign, Estimate], Estimate]


def train_networks(
    design: ModelDesign,
    estimate: Estimate,
    refit: Refit,
    generator: torch.Generator,
    tick: Callable[[], object],
) -> tuple[ModelDesign, Estimate]:
    """Train each deep term in turn. ``refit(new, old, estimate)`` runs the Newton engine."""
    folds = torch.randperm(len(design.rows), generator=generator) % MEMBERS
    for placed in design.layout:
        if not isinstance(term := placed.term, Deep):
            continue
        rows, part = design.independent(estimate.theta), placed.part
        eta = _rounded(rows, estimate.theta.to(design.device))
        if part == "location" and "scale" in eta and not design.likelihood.expected:
            term = replace(term, gain=float(eta["scale"].median().exp()))
        features = term.features(design.rows)
        ensemble = _train(term, features, rows, eta, part, folds, generator, tick)
        term = orthogonalised(replace(term, ensemble=ensemble), design, estimate, part)

        outputs, projection = term.outputs(design.rows), term.projection(design.rows)
        unseen, seen = (
            Columns.of((values - projection)[:, None])
            for values in (outputs.gather(0, folds[None])[0], outputs.mean(0))
        )
        trained = design.with_block(placed, Block(term, unseen))
        loose = design.penalties.shapes[:, placed.span].any(1)
        start = replace(estimate, smoothing=estimate.smoothing.masked_fill(loose, 1.0))
        found = refit(trained, design, start)
        if found.theta[placed.span] > 0:
            theta, familiar = (
                found.theta.to(design.device),
                design.with_block(placed, Block(term, seen)),
            )
            optimism = familiar.objective.value(theta) - trained.objective.value(theta)
            design = design.with_block(placed, Block(replace(term, edf=max(optimism, 0.0)), unseen))
            estimate = found
    return design, estimate


def _rounded(objective: RowSum, theta: Tensor) -> Predictors:
    """The predictors without their last digits, which vary with the number of threads.

    Training would amplify those into another network. A row whose likelihood needs them, as a
    very narrow interval does, keeps them.
    """
    eta = objective.eta(theta)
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
    members = torch.arange(MEMBERS, device=device)[:, None]
    weights = objective.weights / objective.weights.mean()

    def loss(rows: Tensor, training: bool) -> Tensor:
        shifted = {name: values[rows].expand(MEMBERS, -1) for name, values in eta.items()}
        output = ensemble(features[rows], generator if training else None)
        shifted[part] = shifted[part] + term.gain * output
        likelihood = objective.likelihood.map(lambda values: values[rows])
        counted = weights[rows] * ((folds[rows] != members) == training)
        return -(likelihood.log(shifted) * counted).sum() / len(rows)

    size = min(max(128, count // 64), 2048)
    judged = torch.randperm(count, generator=generator)[:16384].to(device)

    def between_checks(check: int) -> Iterator[Tensor]:
        tick()
        # Early checks come sooner: on few rows the best network may be only steps away.
        batches = torch.randint(count, (min(CHECK_EVERY, 5 * check), size), generator=generator)
        return (loss(rows, True) for rows in batches.to(device))

    @torch.no_grad()
    def validate() -> float:
        return float(loss(judged, False))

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
        cuts=CUTS,
    )
    return ensemble.map(Tensor.cpu)


def orthogonalised(term: Deep, design: ModelDesign, estimate: Start, part: str) -> Deep:
    """The term less its regression on the structured terms, smooth ones under their penalties."""
    rows, weights = design.rows, design.row_sum.weights.cpu()
    beside = [
        (p, block)
        for p, block in design.each()
        if p.part == part and not (p.term.trained or p.term.varies or p.term.integrated)
    ]
    constant = [Intercept().columns(rows)] * design.family.holds_intercept
    matrix = DesignMatrix.of([*constant, *(block.columns for _, block in beside)], weights)
    theta = estimate.theta.to(design.device)
    information = design.independent(theta).by_row(theta).information[part, part]
    weights = weights * (weights @ information.cpu() / weights.sum()).clamp(min=1e-12)

    def gathered(values: Tensor, fill: float) -> Tensor:
        return torch.cat(
            [values.new_full([len(constant)], fill), *(values[p.span] for p, _ in beside)]
        )

    precision = gathered(estimate.smoothing @ design.penalties.shapes, 0.0)
    active = gathered(estimate.active, True)
    gram = restrict(matrix.cross(matrix, weights) + torch.diag(precision), active)
    pull = matrix.transposed_times(weights * term.outputs(rows).mean(0)) * active
    overlap = solve(cholesky(gram)[0], pull)
    predictor = Predictor(tuple(placed.term for placed, _ in beside), 1.0, (), 0.0)
    centre = float(overlap[: len(constant)].sum())
    return replace(term, beside=predictor, overlap=overlap[len(constant) :], centre=centre)
