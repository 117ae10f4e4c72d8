"""Control columns, which make the other terms' score orthogonal to a network's error.

A regularised network leaves some of its inputs' effect unexplained, and a correlated term takes
that up as bias. A control is the part of such a term's column that the inputs explain. With it in
the model, the term's coefficient rests on the remainder alone, and the bias is only the product of
the two errors. See "Double/debiased machine learning for treatment and structural parameters".
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from drift_formula.fitting.networks.balancing import Balancer
from drift_formula.fitting.networks.cross_fitting import coarse
from drift_formula.fitting.networks.neighbours import Neighbour, Neighbours
from drift_formula.fitting.networks.propensity_network import Targets
from drift_formula.fitting.networks.sampling_units import SamplingUnits
from drift_formula.terms.linear import Intercept

SMOOTHEST = 3  # columns of a smooth term that get controls, for each of its variables
MOST_TARGETS = 200  # columns in all, those of the narrowest terms first
# A column gets a control if either network's prediction is related to it by this many standard
# errors. A randomised treatment has none, and so loses no precision.
RELATED = 2.75
MOST_BALANCED = 4  # sets of withheld inputs, each of which costs a pass with hundreds of features
# The share of a column's variance that the inputs must leave. With less, the variance of its
# coefficient is inflated over a hundredfold.
LEAST_OVERLAP = 0.01


@dataclass(frozen=True)
class ControlColumns:
    """The control columns of one network.

    Attributes
    ----------
    values : Tensor
        The columns, (rows, controls).
    determined : tuple of str
        The terms that the network does not read, but that are nearly functions of its inputs.
    """

    values: Tensor
    determined: tuple[str, ...]


def control_columns(
    beside: Neighbours,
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
    for withheld, own in _most_confounded(targets, relation):
        size, hidden = (
            units.effective_size(values[:, own], weights),
            balancer.inputs.columns_of(withheld),
        )
        remainder = balancer.residuals((values - controls)[:, own], weights, size, hidden)
        controls[:, own], kept = _for_instrument(values[:, own], remainder, weights), kept | own
    left = weights @ (values - controls).square() / weights.sum()
    short = compress(targets.terms, (kept & (left < LEAST_OVERLAP)).tolist())
    determined = tuple(dict.fromkeys(each.placed.label for each in short if not each.shared))
    return ControlColumns(controls[:, kept], determined) if kept.any() else None


def _most_confounded(targets: Targets, relation: Tensor) -> list[tuple[tuple[str, ...], Tensor]]:
    """Return the groups of columns to balance, as their withheld arguments and a column mask.

    A smooth term that the network shares is not among them. It has been regressed on the other
    smooth terms, which has much the same effect.
    """
    wanted = {(), *compress(targets.withheld, targets.reported)}
    found = [(g, own & (relation > RELATED)) for g, own in targets.groups.items() if g in wanted]
    found.sort(key=lambda group: (bool(group[0]), -float((relation * group[1]).max())))
    return [(withheld, own) for withheld, own in found if own.any()][:MOST_BALANCED]


def _for_instrument(columns: Tensor, remainder: Tensor, weights: Tensor) -> Tensor:
    """Return the controls beside which the columns T get the estimate (V' W T)^-1 V' W y.

    That is the estimate with the remainder V as an instrument. The controls are T less its
    projection on V.
    """
    weighted = remainder.T * weights
    return columns - remainder @ torch.linalg.pinv(weighted @ remainder) @ (weighted @ columns)


def _chosen_columns(beside: Neighbours) -> Iterator[tuple[Neighbour, Tensor]]:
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


def _targets(beside: Neighbours) -> Targets | None:
    """Return the chosen columns less their regression on the other terms of the model."""
    if not (chosen := list(_chosen_columns(beside))):
        return None
    others = [each for each in beside.terms if not isinstance(each.placed.term, Intercept)]
    matrix, covariance = beside.regression(others)
    positions, columns = beside.positions(others), []
    for each, own in chosen:
        places = torch.isin(positions, beside.positions([each])).nonzero()[:, 0]
        picked, places = places[own], places[beside.estimate.active[each.placed.span]]
        # These combinations have the coefficient 1 on one of the term's columns, and 0 on its rest.
        regression = covariance[:, places] @ torch.linalg.pinv(covariance[places][:, places])
        columns.append(matrix.times(regression[:, torch.isin(places, picked)]))
    values, weights = torch.cat(columns, 1), beside.working_weights
    shares = weights / weights.sum()
    values -= shares @ values
    values /= (shares @ values.square()).sqrt().clamp(min=1e-6)
    return Targets(coarse(values), weights, tuple(each for each, own in chosen for _ in own))
