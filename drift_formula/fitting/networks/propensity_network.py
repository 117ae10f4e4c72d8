"""A second network, which predicts the other terms' columns from the first one's inputs.

For a treatment, that is its propensity score. It finds the confounders that act strongly on the
treatment and so weakly on the response that the first network misses them.
"""

from dataclasses import dataclass
from itertools import compress

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.device import REAL
from drift_formula.fitting.model_design import Tick
from drift_formula.fitting.networks.cross_fitting import Folds, train
from drift_formula.fitting.networks.neighbours import Neighbour
from drift_formula.limits import MAX_BUILTIN_ARRAY
from drift_formula.terms.builtin_network import Perceptrons
from drift_formula.terms.deep import ACTIVATION, COPIES, Deep, Ensemble, array_size
from drift_formula.terms.inputs import NetworkInputs, ScaledInputs
from drift_formula.terms.user_network import Modules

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
    terms: tuple[Neighbour, ...]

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
        return {g: torch.tensor([own == g for own in withheld]) for g in dict.fromkeys(withheld)}

    def turns(self) -> Tensor:
        """Return a cycle through the groups, at least half of it those with reported columns."""
        groups = list(self.groups)
        first = {groups.index(own) for own in compress(self.withheld, self.reported)}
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
    tick: Tick,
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
    given = features, folds, targets.weights.to(device), losses, generator, tick
    train(ensemble, inputs, *given, (), noise, PATIENCE, max(most_checks // 2, FEWEST_CHECKS))
    for group, own in enumerate(groups.values()):
        found = [outputs(some, group, None).cpu() for some in features.chunks(folds.held_out[0])]
        predictions[:, own] = folds.by_row(torch.cat([each[..., own] for each in found], 1))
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
