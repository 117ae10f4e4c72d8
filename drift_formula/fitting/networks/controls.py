"""Control columns, predicted by a second network, which make the other terms' score orthogonal.

A regularised network leaves some of its inputs' effect unexplained, and a correlated term takes
that up as bias. A control is the part of such a term's column that the inputs explain. With it in
the model, the term's coefficient rests on the remainder alone, and the bias is only the product of
the two errors. See "Double/debiased machine learning for treatment and structural parameters".

For a treatment, the control is its propensity score. The second network finds the confounders that
act strongly on the treatment and so weakly on the response that the first network misses them.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import compress

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import REAL
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitting.model_design import ProgressCallback
from drift_formula.fitting.networks.average_effects import OtherTerm, OtherTerms
from drift_formula.fitting.networks.balancing import Balancer
from drift_formula.fitting.networks.cross_fitting import Folds, SamplingUnits, coarse, train
from drift_formula.limits import MAX_BUILTIN_ARRAY
from drift_formula.terms.deep import ACTIVATION, COPIES, Controls, Deep, Ensemble, array_size
from drift_formula.terms.inputs import NetworkInputs, ScaledInputs
from drift_formula.terms.linear import Intercept
from drift_formula.terms.networks import Modules, Perceptrons
from drift_formula.terms.predictor import Predictor

# This network is smaller than the first and gives up sooner, as its error matters only in a
# product with the first one's. It trains half as long as that did at most, or 450 steps.
UNITS, PATIENCE, FEWEST_CHECKS = (32, 32), 6, 15


@dataclass(frozen=True)
class Targets:
    """The columns that the second network predicts, (rows, columns), with the rows' weights.

    Each column belongs to one of the ``terms``. If the first network reads that term's variables,
    the column is predicted without them.
    """

    values: Tensor
    weights: Tensor
    terms: tuple[OtherTerm, ...]

    @property
    def withheld(self) -> list[tuple[str, ...]]:
        """For each column, the network's arguments that its prediction may not use."""
        return [each.arguments if each.shared else () for each in self.terms]

    @property
    def reported(self) -> list[bool]:
        """For each column, whether it has a coefficient in the summary."""
        return [each.placed.term.parametric for each in self.terms]

    @property
    def groups(self) -> dict[tuple[str, ...], Tensor]:
        """For each set of withheld arguments, a mask of its columns."""
        withheld = self.withheld
        return {g: torch.tensor([each == g for each in withheld]) for g in dict.fromkeys(withheld)}

    def turns(self) -> Tensor:
        """Return a cycle through the groups, at least half of it those with reported columns."""
        groups = list(self.groups)
        first = {groups.index(each) for each in compress(self.withheld, self.reported)}
        repeats = len(groups) // max(len(first), 1)
        return torch.tensor([*range(len(groups)), *sorted(first) * repeats])


def predict_targets(
    targets: Targets,
    untrained: Deep,
    rows: Dataset,
    folds: Folds,
    most_checks: int,
    device: torch.device,
    generator: torch.Generator,
    on_progress: ProgressCallback,
) -> Tensor:
    """Return each row's prediction by a member that was trained without it, (rows, columns)."""
    predictions = torch.zeros_like(targets.values)
    if (network := _network(untrained, rows, len(targets.terms), generator)) is None:
        return predictions
    inputs, ensemble = network[0], network[1].trainable(device)
    folds, features = folds.merged(COPIES), inputs(rows)
    groups, turns, values = targets.groups, targets.turns(), targets.values.to(device)
    hidden = torch.stack([features.columns_of(group) for group in groups])
    asked = torch.stack([*groups.values()]).to(device, REAL)

    def outputs(chosen: Tensor, group: Tensor | int, seed: torch.Generator | None) -> Tensor:
        return ensemble(features.without(chosen, hidden[group]).to(device), seed)

    def losses(chosen: Tensor, held_out: Tensor, seed: torch.Generator | None) -> Tensor:
        """Return the squared errors. Each row predicts the columns of just one group."""
        turn = chosen if seed is None else torch.randint(len(turns), chosen.shape, generator=seed)
        group = turns[turn % len(turns)]
        errors = outputs(chosen, group, seed) - values[chosen.to(device)]
        each = (errors.square() * asked[group.to(device)]).sum(-1) / 2
        return each if seed is None else each * ~held_out

    shares = torch.bincount(turns).to(REAL) / len(turns)
    noise = float(shares.square() @ asked.sum(1).cpu()) ** 0.5
    given = features, folds, targets.weights.to(device), losses, generator, on_progress
    train(ensemble, inputs, *given, (), noise, PATIENCE, max(most_checks // 2, FEWEST_CHECKS))
    for group, in_group in enumerate(groups.values()):
        found = [outputs(some, group, None).cpu() for some in features.chunks(folds.held_out[0])]
        predictions[:, in_group] = folds.by_row(
            torch.cat([each[..., in_group] for each in found], 1)
        )
    return predictions.nan_to_num(0.0, 0.0, 0.0)


def _network(
    untrained: Deep, rows: Dataset, outputs: int, generator: torch.Generator
) -> tuple[NetworkInputs, Ensemble] | None:
    """Return the user's module with a new head if it reads an array, or else a built-in network."""
    module, arguments = untrained.ensemble, untrained.inputs.arguments
    if isinstance(module, Modules) and module.shape:
        example = untrained.inputs(rows)[torch.zeros(2, dtype=torch.int64)]
        if wider := module.with_head(lambda width: torch.zeros(outputs, width), example):
            return untrained.inputs, wider
    if array_size(arguments, rows) > MAX_BUILTIN_ARRAY:
        return None
    inputs = ScaledInputs.learn(arguments, rows)
    return inputs, Perceptrons.random(
        inputs,
        rows,
        generator,
        members=COPIES,
        units=UNITS,
        activation=ACTIVATION,
        outputs=outputs,
        waves=0,
    )


SMOOTHEST = 3  # columns of a smooth term that get controls, for each of its variables
MOST_TARGETS = 200  # columns in all, those of the narrowest terms first
# A column gets a control if either network's prediction is related to it by this many standard
# errors. A randomised treatment has none, and so loses no precision.
RELATED = 2.75
MOST_BALANCED = 4  # sets of withheld inputs, each of which costs a pass with hundreds of features
# The share of a column's variance that the inputs must leave. With less, the variance of its
# coefficient is inflated over a hundredfold.
LEAST_OVERLAP = 0.01

# The log-likelihood per row that predictions may lose: the first if the adjustment may be chance,
# and the second if it is three standard errors or more. They are 0.5% and 10% of a normal sigma.
CHANCE_LOSS, CLEAR_LOSS = 0.005, 0.1


@dataclass(frozen=True)
class ControlColumns:
    """The control columns of one network.

    Attributes
    ----------
    values : Tensor
        The columns, (rows, controls).
    labels : tuple of str
        The term to which each belongs.
    determined : tuple of str
        The terms that the network does not read, but that are nearly functions of its inputs.
    """

    values: Tensor
    labels: tuple[str, ...]
    determined: tuple[str, ...]


def control_columns(
    beside: OtherTerms,
    units: SamplingUnits,
    predict: Callable[[Targets], Tensor],
    balancer: Balancer,
) -> ControlColumns | None:
    """Return the controls that the terms beside a network need, or None if they need none.

    ``predict`` returns cross-fitted predictions of some targets from the network's inputs.
    """
    if (targets := _targets(beside)) is None:
        return None
    values, weights, predictions = targets.values, targets.weights, predict(targets)
    by_propensity = units.relation(values, predictions, weights)
    relation = by_propensity.maximum(units.relation(values, beside.columns.dense(), weights).abs())
    kept = by_propensity > RELATED
    slopes = weights @ (predictions * values) / (weights @ predictions.square())
    controls = (predictions * slopes).where(kept, 0.0)
    for withheld, in_group in _most_confounded(targets, relation):
        size, hidden = (
            units.effective_size(values[:, in_group], weights),
            balancer.inputs.columns_of(withheld),
        )
        remainder = balancer.residuals((values - controls)[:, in_group], weights, size, hidden)
        controls[:, in_group], kept = (
            _for_instrument(values[:, in_group], remainder, weights),
            kept | in_group,
        )
    left = weights @ (values - controls).square() / weights.sum()
    short = compress(targets.terms, (kept & (left < LEAST_OVERLAP)).tolist())
    determined = tuple(dict.fromkeys(each.placed.label for each in short if not each.shared))
    labels = tuple(each.placed.term.label for each in compress(targets.terms, kept.tolist()))
    return ControlColumns(controls[:, kept], labels, determined) if kept.any() else None


def _most_confounded(targets: Targets, relation: Tensor) -> list[tuple[tuple[str, ...], Tensor]]:
    """Return the groups of columns to balance, as their withheld arguments and a column mask.

    A smooth term that the network shares is not among them. It has been regressed on the other
    smooth terms, which has much the same effect.
    """
    wanted = {(), *compress(targets.withheld, targets.reported)}
    found = [
        (g, in_group & (relation > RELATED))
        for g, in_group in targets.groups.items()
        if g in wanted
    ]
    found.sort(key=lambda group: (bool(group[0]), -float((relation * group[1]).max())))
    return [(withheld, in_group) for withheld, in_group in found if in_group.any()][:MOST_BALANCED]


def _for_instrument(columns: Tensor, remainder: Tensor, weights: Tensor) -> Tensor:
    """Return the controls beside which the columns T get the estimate (V' W T)^-1 V' W y.

    That is the estimate with the remainder V as an instrument. The controls are T less its
    projection on V.
    """
    weighted = remainder.T * weights
    return columns - remainder @ torch.linalg.pinv(weighted @ remainder) @ (weighted @ columns)


def _chosen_columns(beside: OtherTerms) -> Iterator[tuple[OtherTerm, Tensor]]:
    """Yield each term with its unpenalised columns, and the smoothest of a curve or surface."""
    room = MOST_TARGETS
    for each in sorted(beside.terms, key=lambda each: each.placed.term.width):
        term = each.placed.term
        all_inputs = each.shared and len(each.arguments) == len(beside.inputs)
        if each.spec is None or term.trained or all_inputs:
            continue
        chosen = ~term.penalties.any(0)
        chosen[: SMOOTHEST * term.dimensions] |= term.curved
        columns = (chosen & beside.estimate.active[each.placed.span]).nonzero()[:room, 0]
        if len(columns):
            room -= len(columns)
            yield each, columns


def _targets(beside: OtherTerms) -> Targets | None:
    """Return the chosen columns less their regression on the other terms of the model."""
    if not (chosen := list(_chosen_columns(beside))):
        return None
    others = [each for each in beside.terms if not isinstance(each.placed.term, Intercept)]
    matrix, covariance = beside.regression(others)
    positions, columns = beside.positions(others), []
    for each, indices in chosen:
        places = torch.isin(positions, beside.positions([each])).nonzero()[:, 0]
        picked, places = places[indices], places[beside.estimate.active[each.placed.span]]
        # These combinations have the coefficient 1 on one of the term's columns, and 0 on its rest.
        regression = covariance[:, places] @ torch.linalg.pinv(covariance[places][:, places])
        columns.append(matrix.times(regression[:, torch.isin(places, picked)]))
    values, weights = torch.cat(columns, 1), beside.working_weights
    shares = weights / weights.sum()
    values -= shares @ values
    values /= (shares @ values.square()).sqrt().clamp(min=1e-6)
    return Targets(
        coarse(values), weights, tuple(each for each, indices in chosen for _ in indices)
    )


def with_controls(beside: OtherTerms, controls: Tensor, fitted: Estimate) -> Deep:
    """Return the network's term with what stands in for its control columns in a prediction.

    A control is computed from a training row's own values, so a new row has none. It gets the
    control's regression on the network's output and on the terms that the network reads.
    Predictions then change with any other term by its adjusted coefficient.

    That costs some accuracy, as the term no longer stands in for what the network has missed. The
    cost is large only if the inputs nearly determine the term, whose adjusted coefficient is then
    mostly noise. In that case the control is regressed on the term too, as far as is needed to
    bound the cost.

    ``beside`` describes the fit without controls, and ``fitted`` is the estimate with them.
    """
    term, shared = beside.network.term, beside.shared
    others = [each for each in beside.identified if not each.placed.term.trained]
    (narrow, on_shared), (wide, on_all) = (
        _regression(beside, terms, controls) for terms in (shared, shared + others)
    )
    gap, weights = wide - narrow, beside.working_weights
    squares = beside.mean_information * (gap.T * weights) @ gap / (2 * weights.sum())
    control_span = slice(beside.network.span.stop, beside.network.span.stop + controls.shape[1])
    loss = float(fitted.theta[control_span] @ squares @ fitted.theta[control_span])
    by_chance = float((squares * fitted.covariance[control_span, control_span]).sum())
    allowed = CLEAR_LOSS if loss > 9 * by_chance else CHANCE_LOSS

    assert term.overlap is not None
    found = on_shared
    if loss + by_chance > allowed:
        kept, padding = (allowed / (loss + by_chance)) ** 0.5, len(on_all) - len(on_shared)
        zeros = on_all.new_zeros(padding, controls.shape[1])
        found = on_all.lerp(torch.cat([on_shared[:-2], zeros, on_shared[-2:]]), kept)
        terms = Predictor(tuple(each.placed.term for each in shared + others), 1.0, (), 0.0)
        term = replace(term, beside=terms, overlap=torch.cat([term.overlap, zeros[:, 0]]))
    on_terms, (on_output, constant) = found[:-2], found[-2:]
    overlap = term.overlap.outer(on_output) - on_terms  # type: ignore[union-attr]
    return replace(term, controls=Controls(on_output, term.centre * on_output - constant, overlap))


def _regression(
    beside: OtherTerms, terms: list[OtherTerm], controls: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the controls' fitted values, and coefficients on the terms, the network and 1."""
    (matrix, covariance), weights = beside.regression(terms, beside.columns), beside.working_weights
    found = covariance @ matrix.cross(DesignMatrix((Columns.of(controls),), weights), weights)
    return matrix.times(found), found
