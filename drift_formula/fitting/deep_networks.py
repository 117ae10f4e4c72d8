"""Training ``deep`` terms beside a fitted structured model.

Each member of the ensemble leaves out a fifth of the rows. The structured model is then fitted
again on each row's prediction by the member that never saw it. So sigma reflects the error on new
rows, and a network that has learnt nothing gets a coefficient near zero.
"""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from drift_formula.engine.adam import Adam, EarlyStopping
from drift_formula.engine.design import Columns, DesignMatrix
from drift_formula.engine.newton import Estimate
from drift_formula.engine.objective import Problem
from drift_formula.engine.penalty import cholesky, solve
from drift_formula.families.censored_likelihood import Censoring, Predictors, log_likelihood
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.terms.deep import MEMBERS, Deep, Ensemble
from drift_formula.terms.linear import Intercept
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Block

LEARNING_RATE = 0.01
WEIGHT_DECAY = 0.02
MOST_STEPS = 6000
CHECK_EVERY = 40  # steps, or an epoch if that is longer
PATIENCE = 5  # checks without gain, after which the learning rate falls
CUTS = 3

Refit = Callable[[ModelDesign, ModelDesign, Estimate], Estimate]


def train_networks(
    assembly: ModelDesign,
    estimate: Estimate,
    refit: Refit,
    generator: torch.Generator,
    tick: Callable[[], object],
) -> tuple[ModelDesign, Estimate]:
    """Train each deep term in turn. ``refit(new, old, estimate)`` runs the Newton engine."""
    deep = [
        (part, j, span) for part, j, block, span in assembly.each() if isinstance(block.term, Deep)
    ]
    folds = torch.randperm(len(assembly.rows), generator=generator) % MEMBERS
    for part, position, span in deep:
        term = assembly.blocks[part][position].term
        assert isinstance(term, Deep)
        eta = assembly.problem.eta(estimate.theta.to(assembly.device))
        if part == "location" and "scale" in eta:
            term = replace(term, gain=float(eta["scale"].median().exp()))
        features = term.features(assembly.rows)
        ensemble = _train(term, features, assembly.problem, eta, part, folds, generator, tick)
        term = orthogonalised(replace(term, ensemble=ensemble), assembly, estimate, part)

        outputs, projection = term.outputs(assembly.rows), term.projection(assembly.rows)
        unseen = outputs.gather(0, folds[None])[0] - projection
        trained = assembly.with_block(part, position, Block(term, Columns.of(unseen[:, None])))
        loose = (assembly.penalties.shapes[:, span] > 0).any(1)
        found = refit(
            trained,
            assembly,
            replace(estimate, smoothing=estimate.smoothing.masked_fill(loose, 1.0)),
        )
        if found.theta[span] > 0:
            seen = trained.with_block(
                part, position, Block(term, Columns.of((outputs.mean(0) - projection)[:, None]))
            )
            theta = found.theta.to(assembly.device)
            term = replace(
                term, edf=max(seen.problem.value(theta) - trained.problem.value(theta), 0.0)
            )
            assembly = trained.with_block(part, position, Block(term, Columns.of(unseen[:, None])))
            estimate = found
    return assembly, estimate


def _train(
    term: Deep,
    features: Tensor,
    problem: Problem,
    eta: Predictors,
    part: str,
    folds: Tensor,
    generator: torch.Generator,
    tick: Callable[[], object],
) -> Ensemble:
    device, count = problem.weights.device, len(problem)
    ensemble, features, folds = (
        term.ensemble.trainable(device),
        features.to(device),
        folds.to(device),
    )
    members = torch.arange(MEMBERS, device=device)[:, None]
    weights = problem.weights / problem.weights.mean()

    def loss(rows: Tensor, training: bool) -> Tensor:
        shifted = {name: values[rows].expand(MEMBERS, -1) for name, values in eta.items()}
        shifted[part] = shifted[part] + term.gain * ensemble(features[rows], training)
        censoring = Censoring.of(problem.kind[rows], problem.truncated[rows])
        counted = weights[rows] * ((folds[rows] != members) == training)
        return -(log_likelihood(problem.base, censoring, shifted) * counted).sum() / len(rows)

    size = min(max(128, count // 64), 2048)
    judged = torch.randperm(count, generator=generator)[:16384].to(device)
    adam = Adam([t for t in ensemble.tensors if t.requires_grad], LEARNING_RATE, WEIGHT_DECAY)
    with torch.no_grad():
        stopping = EarlyStopping(
            ensemble.tensors, PATIENCE, float(loss(judged, False)), tolerance=2e-4
        )
    cuts = 0
    # Dropout draws from torch's global generator, which is put back afterwards.
    with torch.enable_grad(), torch.random.fork_rng(range(torch.cuda.device_count())):
        torch.manual_seed(int(torch.randint(2**31, (), generator=generator)))
        for check in range(MOST_STEPS // CHECK_EVERY):
            tick()
            # Early checks come sooner: on few rows the best network may be only steps away.
            steps = min(CHECK_EVERY, 5 * (check + 1))
            for rows in torch.randint(count, (steps, size), generator=generator).to(device):
                adam.step(loss(rows, True))
            with torch.no_grad():
                stalled = stopping.update(float(loss(judged, False)))
            if stalled and (cuts := cuts + 1) > CUTS:
                break
            if stalled:
                stopping.restore()
                stopping.waited, adam.learning_rate = 0, adam.learning_rate / math.e
    stopping.restore()
    return ensemble.map(lambda tensor: tensor.detach().cpu())


def orthogonalised(term: Deep, assembly: ModelDesign, estimate: Estimate, part: str) -> Deep:
    """The term less its regression on the structured terms, smooth ones under their penalties."""
    rows = assembly.rows
    beside = [
        (b, span) for p, _, b, span in assembly.each() if p == part and not isinstance(b.term, Deep)
    ]
    constant = [] if assembly.laid.reference.fixed else [Intercept().columns(rows)]
    weights = assembly.problem.weights.cpu()
    design = DesignMatrix.of([*constant, *(block.columns for block, _ in beside)], weights)
    information = assembly.problem.row_derivatives(estimate.theta.to(assembly.device))[2][
        part, part
    ]
    weights = weights * (weights @ information.cpu() / weights.sum()).clamp(min=1e-12)
    precision = torch.cat(
        [weights.new_zeros(len(constant)), *(estimate.precision[s] for _, s in beside)]
    )
    active = torch.cat(
        [torch.ones(len(constant), dtype=torch.bool), *(estimate.active[s] for _, s in beside)]
    )
    gram = design.cross(design, weights) * active * active[:, None] + torch.diag(
        precision + ~active
    )
    pull = design.transposed_times(weights * term.outputs(rows).mean(0)) * active
    overlap = solve(cholesky(gram)[0], pull)
    predictor = Predictor(tuple(block.term for block, _ in beside), 1.0, (), 0.0)
    centre = float(overlap[: len(constant)].sum())
    return replace(term, beside=predictor, overlap=overlap[len(constant) :], centre=centre)
