"""The paper's recipe: every weight trained by Adam on minibatches, with early stopping."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.adam import Adam, EarlyStopping
from drift_formula.engine.design import Columns
from drift_formula.engine.device import REAL
from drift_formula.engine.newton import Estimate
from drift_formula.engine.penalty import cholesky, inverse_root
from drift_formula.exceptions import DataError
from drift_formula.families.censored_likelihood import EXACT, log_likelihood
from drift_formula.families.flow_choice import LaidReference, parametrise
from drift_formula.fitting.deep_networks import orthogonalised
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.flows.shapes import MonotoneNetwork
from drift_formula.terms.deep import Deep
from drift_formula.terms.features import HiddenLayer, NetworkFeatures
from drift_formula.terms.smooth import Smooth
from drift_formula.terms.term import Block
from drift_formula.terms.trained_surface import Surface

# The paper's architectures: the flow, and a term's networks by its number of variables.
FLOW_UNITS = (10, 10)
TERM_UNITS = {1: (64, 64, 32), 2: (64, 64, 5)}


@dataclass(frozen=True)
class Schedule:
    epochs: int = 1000
    batch_size: int = 128
    learning_rate: float = 0.001
    validation_split: float = 0.1
    patience: int = 50

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience"):
            if not (isinstance(value := getattr(self, name), int) and value > 0):
                raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive, not {self.learning_rate!r}.")
        if not 0 <= self.validation_split < 1:
            raise ValueError(f"validation_split must lie in [0, 1), not {self.validation_split!r}.")


@dataclass(frozen=True)
class _Network:
    """A term under training: its value on chosen rows, and its block once trained."""

    tensors: tuple[Tensor, ...]
    output: Callable[[Tensor, bool], Tensor]
    finish: Callable[[], Block]


def fit_by_adam(
    assembly: ModelDesign,
    schedule: Schedule,
    generator: torch.Generator,
    tick: Callable[[], object],
) -> tuple[ModelDesign, Estimate, np.ndarray]:
    assembly, networks = _with_networks(_with_paper_flow(assembly, generator), generator)
    problem, start, reference = assembly.problem, assembly.start(), assembly.laid.reference
    flow, span = reference.flow, problem.span("flow")
    # Splines, random effects and lags keep the strengths that Newton would start from.
    smoothing = assembly.penalties.initial(problem.derivatives(start.theta)[2])
    precision = smoothing @ assembly.penalties.shapes
    precision[span] = 0
    theta = start.theta.clone().requires_grad_()
    shape, tensors = flow.shape, [theta]
    positive: tuple[Tensor, ...] = ()
    if isinstance(shape, MonotoneNetwork):
        positive = shape.weights
        tensors += [tensor.requires_grad_() for tensor in (*shape.weights, *shape.biases)]
    tensors += [tensor for network in networks.values() for tensor in network.tensors]
    points = {name: flow.standardise(y) for name, y in assembly.bounds.points.items()}
    stretch = flow.log_stretch(assembly.bounds.points["first"]).where(problem.kind == EXACT, 0.0)
    mixing = reference.mixing(assembly.rows).expand(len(problem), -1)

    def loss(rows: Tensor, training: bool) -> Tensor:
        batch = problem.take(rows)
        eta = batch.eta(theta * start.active)
        for (part, _), network in networks.items():
            eta[part] = eta[part] + network.output(rows, training)
        if positive:
            weights = mixing[rows] @ reference.monotone.weights(theta[span]).view(
                mixing.shape[1], -1
            )
            for name, u in points.items():
                values, slopes = flow.evaluate(u[None, rows], weights[None])
                eta |= {name: values[0, 0]} | ({"slope": slopes[0, 0]} if name == "first" else {})
        each = log_likelihood(batch.base, batch.censoring, eta) + stretch[rows]
        return -(each @ batch.weights) / batch.weights.sum()

    def step(rows: Tensor) -> float:
        value = loss(rows, True)
        adam.step(value + precision @ theta.square() / (2 * problem.weights.sum()))
        for weight in positive:
            weight.detach().clamp_(min=1e-6)
        return float(value.detach()) * len(rows)

    adam = Adam([tensor for tensor in tensors if tensor.requires_grad], schedule.learning_rate)
    history, stopping = _epochs(
        len(problem), schedule, tensors, step, lambda rows: loss(rows, False), generator, tick
    )
    for tensor in tensors:
        tensor.requires_grad_(False)
    failure = ""
    if not math.isfinite(stopping.best_loss):
        failure = "the loss is not finite; try a smaller learning_rate"
    elif stopping.waited < schedule.patience:
        failure = f"early stopping had not been reached after {schedule.epochs} epochs"
    return (
        *_conclude(assembly, networks, theta, smoothing, start.active, len(history), failure),
        history,
    )


def _epochs(
    count: int,
    schedule: Schedule,
    tensors: list[Tensor],
    step: Callable[[Tensor], float],
    loss: Callable[[Tensor], Tensor],
    generator: torch.Generator,
    tick: Callable[[], object],
) -> tuple[np.ndarray, EarlyStopping]:
    held = math.ceil(schedule.validation_split * count)
    if held >= count:
        raise DataError(
            f"validation_split={schedule.validation_split} leaves none of {count} rows to train on."
        )
    validation, training = torch.randperm(count, generator=generator).split([held, count - held])
    stopping, losses = EarlyStopping(tensors, schedule.patience, tolerance=1e-5), []
    with torch.enable_grad(), torch.random.fork_rng([]):
        torch.default_generator.manual_seed(int(torch.randint(2**31, (), generator=generator)))
        for _ in range(schedule.epochs):
            tick()
            shuffled = training[torch.randperm(len(training), generator=generator)]
            mean = sum(step(rows) for rows in shuffled.split(schedule.batch_size)) / len(training)
            with torch.no_grad():
                judged = (
                    sum(float(loss(rows)) * len(rows) for rows in validation.split(8192)) / held
                    if held
                    else mean
                )
            losses.append((mean, judged if held else math.nan))
            if stopping.update(judged):
                break
    stopping.restore()
    return np.array(losses), stopping


def _with_paper_flow(assembly: ModelDesign, generator: torch.Generator) -> ModelDesign:
    reference = assembly.laid.reference
    if not isinstance(reference.flow.shape, MonotoneNetwork):
        return assembly
    shape = MonotoneNetwork.random(
        reference.flow.spacing, assembly.model.units or FLOW_UNITS, generator
    )
    monotone, penalties = parametrise(shape, reference.flow_terms)
    reference = replace(reference, flow=replace(reference.flow, shape=shape), monotone=monotone)
    laid = LaidReference(reference, penalties, monotone.parameters(monotone.positive.to(REAL)))
    return replace(
        assembly, laid=laid, flow_designs=reference.designs(assembly.bounds, assembly.rows)
    )


def _with_networks(
    assembly: ModelDesign, generator: torch.Generator
) -> tuple[ModelDesign, dict[tuple[str, int], _Network]]:
    """Each network's block becomes one column of zeros, which its output replaces at the end."""
    networks, bare = {}, assembly
    zeros = Columns.of(torch.zeros(len(assembly.rows), 1, dtype=REAL))
    for part, position, block, _ in assembly.each():
        term = block.term
        if isinstance(term, Deep):
            networks[part, position] = _deep(term, assembly)
        elif isinstance(term, Smooth) and isinstance(
            term.margins[0].features, HiddenLayer | NetworkFeatures
        ):
            term, networks[part, position] = _surface(term, block, assembly, generator)
            bare = bare.with_block(part, position, Block(term, zeros))
    return bare, networks


def _deep(term: Deep, assembly: ModelDesign) -> _Network:
    ensemble, features = (
        term.ensemble.first().trainable(assembly.device),
        term.features(assembly.rows),
    )
    term = replace(term, ensemble=ensemble, edf=math.nan)
    return _Network(
        ensemble.tensors,
        lambda rows, training: ensemble(features[rows], training)[0],
        lambda: Block(term, term.columns(assembly.rows)),
    )


def _surface(
    term: Smooth, block: Block, assembly: ModelDesign, generator: torch.Generator
) -> tuple[Smooth, _Network]:
    assert block.bins is not None
    bins, spacings = block.bins, [margin.spacing for margin in term.margins]
    features = tuple(
        margin.features
        if isinstance(margin.features, NetworkFeatures)
        else NetworkFeatures.along(margin.spacing, TERM_UNITS[len(spacings)], "relu", generator)
        for margin in term.margins
    )
    surface = Surface.over(features).map(lambda tensor: tensor.clone().requires_grad_())
    term = term.trained_as(surface)
    # Each step centres the network on a coarse summary of all rows, not on its minibatch.
    coarse = bins.coarser(spacings, 64 if len(spacings) == 1 else 12)
    points = term.points(assembly.rows)
    lower, coarse_lower = (term.raw(u)[1].detach() for u in (points, coarse.points))
    root = coarse.weights.sqrt()
    regression = torch.linalg.pinv(coarse_lower * root[:, None], rtol=1e-6) * root
    inside = term.in_level(assembly.rows, torch.ones(len(points), 1, dtype=REAL))[:, 0]

    def output(rows: Tensor, training: bool) -> Tensor:
        own, summary = surface(torch.cat([points[rows], coarse.points]))[:, 0].split(
            [len(rows), len(root)]
        )
        return (own - lower[rows] @ (regression @ summary)) * inside[rows]

    return term, _Network(surface.tensors, output, lambda: term.on_bins(bins))


def _conclude(
    assembly: ModelDesign,
    networks: dict[tuple[str, int], _Network],
    theta: Tensor,
    smoothing: Tensor,
    active: Tensor,
    epochs: int,
    failure: str,
) -> tuple[ModelDesign, Estimate]:
    """The trained weights as an estimate, with a covariance that takes the networks as given."""
    theta, reference = theta * active, assembly.laid.reference
    assembly = replace(assembly, flow_designs=reference.designs(assembly.bounds, assembly.rows))
    spans = {(part, position): span for part, position, _, span in assembly.each()}
    penalties, smoothing = assembly.penalties, smoothing.clone()
    for key, network in networks.items():
        assembly, theta[spans[key]] = assembly.with_block(*key, network.finish()), 1.0
        smoothing[penalties.shapes[:, spans[key]].any(1)] = 1.0
    smoothing[penalties.shapes[:, assembly.problem.span("flow")].any(1)] = 0.01
    estimate = Estimate(
        theta, theta.new_zeros(0), penalties, smoothing, active, ~active & active, epochs, failure
    )
    for key in networks:
        term = assembly.blocks[key[0]][key[1]].term
        if isinstance(term, Deep):
            assembly = _move_overlap(assembly, estimate, key, term)
    information = assembly.problem.derivatives(theta)[2] * active * active[:, None]
    root = (
        inverse_root(cholesky(information + torch.diag(estimate.precision + ~active))[0])
        * active[:, None]
    )
    return assembly, replace(estimate, covariance=root @ root.T, information=information)


def _move_overlap(
    assembly: ModelDesign, estimate: Estimate, key: tuple[str, int], term: Deep
) -> ModelDesign:
    """Hand the structured terms their share of a deep network, which changes no prediction."""
    part, position = key
    term = orthogonalised(term, assembly, estimate, part)
    assert term.overlap is not None
    spans = [s for p, _, b, s in assembly.each() if p == part and not isinstance(b.term, Deep)]
    for span, share in zip(
        spans, term.overlap.split([s.stop - s.start for s in spans]), strict=True
    ):
        estimate.theta[span] += share
    term = replace(term, centre=0.0)
    return assembly.with_block(part, position, Block(term, term.columns(assembly.rows)))
