"""Fitting with ``method="adam"``: all weights by minibatch Adam, with early stopping.

This follows the DRIFT paper, and replaces Newton's method. Smoothing parameters are not estimated.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL
from drift_formula.engine.neural_network import TrainingResult, minimise
from drift_formula.engine.optimise.optimiser import Estimate, Start
from drift_formula.exceptions import DataError
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign, ProgressCallback
from drift_formula.fitting.networks.average_effects import AverageEffects, OtherTerms
from drift_formula.fitting.options import Schedule
from drift_formula.formula.spelling import listing
from drift_formula.terms.basis import HiddenLayer, NetworkFeatures
from drift_formula.terms.deep import Deep
from drift_formula.terms.learnt_units import TrainedSurface
from drift_formula.terms.smooth import Smooth, centring_bins
from drift_formula.terms.term import Block

# The hidden layer widths of a term of one or two variables. The paper has 64-64-31 and 64-64-31-5.
TERM_UNITS = {1: (64, 64, 32), 2: (64, 64, 5)}


@dataclass(frozen=True)
class _Network:
    """A term that is being trained.

    Attributes
    ----------
    tensors : tuple of Tensor
        Its weights.
    output : callable
        Takes the positions of some rows and whether this is a training step, and returns its
        values.
    finish : callable
        Returns its block once it is trained.
    """

    tensors: tuple[Tensor, ...]
    output: Callable[[Tensor, bool], Tensor]
    finish: Callable[[], Block]


def fit_by_adam(
    design: ModelDesign,
    encoder: Encoder,
    dependence: Dependence,
    schedule: Schedule,
    generator: torch.Generator,
    on_progress: ProgressCallback,
) -> tuple[ModelDesign, Estimate, np.ndarray]:
    """Return the design with its trained networks, the estimate, and each epoch's losses."""
    if design.objective is not design.row_sum:
        varying = [term.label for term in design.predictor("location").varying]
        raise ValueError(
            f'method="adam" cannot fit {listing(varying) or design.family.model.name}, which needs '
            "the other rows or the fitted flow for each row's likelihood. Use the default method."
        )
    if shaped := [placed.label for placed in design.layout if len(placed.term.constraints)]:
        raise ValueError(
            f'method="adam" cannot constrain the shape of {shaped[0]}. Use the default method.'
        )
    setup, hidden = design.family.for_adam(design.setup, design.rows, generator)
    design = replace(design, setup=setup, family_designs=setup.family.designs(design.rows))
    design, networks = _with_networks(design, generator)
    objective, start, family_span = (
        design.row_sum,
        design.start(),
        design.layout.span(FAMILY_PARAMS),
    )
    # Splines, random effects and lags keep the smoothing that Newton would start from.
    smoothing = design.penalties.initial(objective.expand(start.theta).information)
    precision = smoothing @ design.penalties.diagonals
    precision[family_span] = 0
    theta, parts = start.theta.clone(), [placed.part for placed in design.layout]
    tensors = [tensor.requires_grad_() for tensor in (theta, *hidden.tensors)]
    tensors += [tensor for network in networks.values() for tensor in network.tensors]

    def loss(rows: Tensor, training: bool) -> Tensor:
        batch = objective.take(rows)
        eta = batch.eta(theta * start.active) | hidden.predictors(theta[family_span], rows)
        for j, network in networks.items():
            eta[parts[j]] = eta[parts[j]] + network.output(rows, training)
        each = batch.likelihood.log(eta) + hidden.constant[rows]
        return -(each @ batch.weights) / batch.weights.sum()

    def penalty() -> Tensor:
        return precision @ theta.square() / (2 * objective.weights.sum())

    history, stop = _train(
        len(objective), schedule, tensors, hidden.positive, loss, penalty, generator, on_progress
    )
    failure = ""
    if not math.isfinite(stop.loss):
        failure = "the loss is not finite; try a smaller learning_rate"
    elif not stop.early:
        failure = f"early stopping had not been reached after {schedule.epochs} epochs"
    trained = Start(theta * start.active, smoothing, start.active)
    design = _with_trained(design, networks, trained)
    for placed in design.layout:
        if isinstance(placed.term, Deep):
            # Move the network's partial dependence on shared inputs into the other terms'
            # coefficients. Predictions do not change.
            beside = OtherTerms(design, trained, encoder, placed)  # type: ignore[arg-type]
            effects = AverageEffects.of(placed.term, beside, dependence, generator)
            trained.theta[beside.positions(beside.shared)] += effects.coefficients
            term = replace(effects.taken_from(placed.term)[0], centre=0.0)
            design = design.with_block(placed, term.on(design.rows))
    # The covariance takes the networks as given.
    at = design.objective.expand(trained.theta)
    estimate = Estimate.at(replace(at, hessian_correction=at.damping), trained, design.penalties)
    return design, replace(estimate, steps=len(history), failure=failure), history


def _train(
    count: int,
    schedule: Schedule,
    tensors: list[Tensor],
    positive: Sequence[Tensor],
    loss: Callable[[Tensor, bool], Tensor],
    penalty: Callable[[], Tensor],
    generator: torch.Generator,
    on_progress: ProgressCallback,
) -> tuple[np.ndarray, TrainingResult]:
    """Run Adam. Return each epoch's mean training and validation loss, and how training ended."""
    n_validation = math.ceil(schedule.validation_split * count)
    if n_validation >= count:
        raise DataError(
            f"validation_split={schedule.validation_split} leaves none of {count} rows to train on."
        )
    validation, training = torch.randperm(count, generator=generator).split(
        [n_validation, count - n_validation]
    )
    history: list[list[float]] = []

    def epoch(_: int) -> Iterator[Tensor]:
        on_progress()
        history.append([0.0, math.nan])
        shuffled = training[torch.randperm(len(training), generator=generator)]
        for rows in shuffled.split(schedule.batch_size):
            yield (value := loss(rows, True)) + penalty()
            history[-1][0] += float(value.detach()) * len(rows) / len(training)
            for weight in positive:
                weight.detach().clamp_(min=1e-6)

    def validate() -> float:
        if n_validation:
            total = sum(float(loss(rows, False)) * len(rows) for rows in validation.split(8192))
            history[-1][1] = total / n_validation
        return history[-1][bool(n_validation)]

    stop = minimise(
        tensors,
        epoch,
        validate,
        epochs=schedule.epochs,
        learning_rate=schedule.learning_rate,
        patience=schedule.patience,
        tolerance=1e-5,
    )
    return np.array(history), stop


def _with_networks(
    design: ModelDesign, generator: torch.Generator
) -> tuple[ModelDesign, dict[int, _Network]]:
    """Return the design with a column of zeros for each network, and the networks to train.

    The networks are keyed by the positions of their terms in the layout.
    """
    networks, zeros = {}, Columns.of(torch.zeros(len(design.rows), 1, dtype=REAL))
    for j, (placed, block) in enumerate(list(design.each())):
        term = placed.term
        if isinstance(term, Deep):
            networks[j] = _deep(term, design, generator)
        elif isinstance(term, Smooth) and isinstance(
            term.margins[0].features, HiddenLayer | NetworkFeatures
        ):
            term, networks[j] = _smooth_network(term, block, design, generator)
            design = design.with_block(placed, Block(term, zeros))
    return design, networks


def _deep(term: Deep, design: ModelDesign, generator: torch.Generator) -> _Network:
    ensemble, features = term.ensemble.trainable(design.device, 1), term.inputs(design.rows)
    term = replace(term, ensemble=ensemble, edf=math.nan)
    return _Network(
        ensemble.tensors,
        lambda rows, training: ensemble(features[rows], generator if training else None)[0, :, 0],
        lambda: term.on(design.rows),
    )


def _smooth_network(
    term: Smooth, block: Block, design: ModelDesign, generator: torch.Generator
) -> tuple[Smooth, _Network]:
    assert block.bins is not None
    bins, quantile_scales = block.bins, [margin.quantile_scale for margin in term.margins]
    features = tuple(
        margin.features
        if isinstance(margin.features, NetworkFeatures)
        else NetworkFeatures.along(
            margin.quantile_scale, TERM_UNITS[len(quantile_scales)], "relu", generator
        )
        for margin in term.margins
    )
    surface = TrainedSurface.over(features)
    term = term.trained_as(surface)
    # Each step centres the network on a coarse summary of all rows, not on its minibatch.
    coarse = centring_bins(bins).coarser(quantile_scales, 64 if len(quantile_scales) == 1 else 12)
    points = term.points(design.rows)
    lower_order, coarse_lower = (term.raw(u)[1].detach() for u in (points, coarse.points))
    root = coarse.weights.sqrt()
    regression = torch.linalg.pinv(coarse_lower * root[:, None], rtol=1e-6) * root
    inside = term.in_level(design.rows, torch.ones(len(points), 1, dtype=REAL))[:, 0]

    def output(rows: Tensor, training: bool) -> Tensor:
        at_rows, at_bins = surface(torch.cat([points[rows], coarse.points]))[:, 0].split(
            [len(rows), len(root)]
        )
        return (at_rows - lower_order[rows] @ (regression @ at_bins)) * inside[rows]

    return term, _Network(surface.tensors, output, lambda: term.on_bins(bins))


def _with_trained(design: ModelDesign, networks: dict[int, _Network], found: Start) -> ModelDesign:
    """Return the design with each trained network as a column.

    The coefficient and the smoothing parameter of that column are set to 1 in ``found``.
    """
    design = replace(design, family_designs=design.family.designs(design.rows))
    penalties, theta, smoothing = design.penalties, found.theta, found.smoothing
    for j, network in networks.items():
        placed = list(design.layout)[j]
        design, theta[placed.span] = design.with_block(placed, network.finish()), 1.0
        smoothing[penalties.diagonals[:, placed.span].any(1)] = 1.0
    smoothing[penalties.diagonals[:, design.layout.span(FAMILY_PARAMS)].any(1)] = 0.01
    return design
