"""Cross-fitting: each member of an ensemble is trained without one fold of the sampling units.

Every row then has a prediction from a member that never saw it, which carries none of its noise.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.neural_network import minimise
from drift_formula.fitted.group_effects import by_factor
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign, ProgressCallback
from drift_formula.terms.deep import Ensemble
from drift_formula.terms.inputs import InputMatrix, NetworkInputs, ScaledInputs
from drift_formula.terms.networks import Perceptrons

FEWEST_CLUSTERS = 20  # with fewer, a fold of whole clusters would be a single one or none

LEARNING_RATE = 0.01
MODULE_LEARNING_RATE = 0.005  # lower, as a user's module may be deep or pretrained
WEIGHT_DECAY = 0.05
MOST_STEPS = 6000
CHECK_EVERY = 40  # steps
PATIENCE = 8  # checks without gain
AVERAGED_STEPS = 100  # the weights that are kept are a running mean of about so many
VALIDATION_ROWS = 2048  # rows on which each member is validated
BATCH_INPUTS = 200_000  # numbers in a batch, which bounds the memory that images take
# The group lasso costs this many units of log-likelihood per unit of weight, as a prior would. On
# fewer than `FULL_ROWS` it falls as the square root of the rows, or it would remove every input.
SPARSITY, FULL_ROWS = 9.5, 1000
# A gain in the held-out rows' log-likelihood, in all and per row, that is not worth waiting for.
SMALL_GAIN, SMALL_GAIN_PER_ROW = 2.0, 2e-4

# Each member's loss for some rows, (members, rows). The arguments are the rows' positions, for all
# members or for each; a mask of those that each member is trained without; and in training a
# generator to draw from.
Losses = Callable[[Tensor, Tensor, torch.Generator | None], Tensor]


@dataclass(frozen=True)
class SamplingUnits:
    """The independent units of the data: its rows, the individuals they count, or their clusters.

    Attributes
    ----------
    clusters : Tensor, optional
        Each row's cluster, numbered from 0.
    copies : Tensor
        How many rows each one stands for, by its frequency weight.
    people : Tensor
        That number times any binomial trials.
    """

    clusters: Tensor | None
    copies: Tensor
    people: Tensor

    @classmethod
    def of(cls, design: ModelDesign, dependence: Dependence, sampled: bool) -> "SamplingUnits":
        """Return the units, by the coarsest grouping of the standard errors or random effects."""
        rows, factors = design.rows, (terms[0].term.argument for terms in by_factor(design.layout))
        groupings = [*dependence.clusters.values(), *(rows.factor(x).codes for x in factors)]
        usable = [codes for codes in groupings if codes.max() + 1 >= FEWEST_CLUSTERS]
        copies = real(np.ones(len(rows)) if sampled else np.floor(rows.weights).clip(min=1))
        people = copies if rows.trials is None else copies * real(rows.trials).clamp(min=1)
        return cls(whole(min(usable, key=np.max)) if usable else None, copies, people)

    def _totals(self, values: Tensor) -> Tensor:
        """Return sums by unit, whose squares add up to the variance of the overall sum."""
        if self.clusters is None:
            return values / self.people.sqrt()[:, None]
        totals = values.new_zeros(int(self.clusters.max()) + 1, values.shape[1])
        return totals.index_add_(0, self.clusters, values)

    def relation(self, values: Tensor, others: Tensor, weights: Tensor) -> Tensor:
        """Return the z statistic of each standardised column's covariance with that of ``others``.

        It uses the smaller of the robust variance and the variance under independence. The robust
        one is too large if a few rows have all the variation, as with a rare treatment.
        """
        contrasts = weights[:, None] * (others - weights @ others / weights.sum())
        errors = (self._totals(each).norm(dim=0) for each in (contrasts * values, contrasts))
        return ((contrasts * values).sum(0) / torch.minimum(*errors)).nan_to_num()

    def effective_size(self, values: Tensor, weights: Tensor) -> float:
        """Return Kish's effective sample size.

        It counts clusters if some standardised column varies mostly between them.
        """
        if self.clusters is not None:
            sizes, totals = (self._totals(weights[:, None] * v) for v in (values**0, values))
            if (totals.square() / sizes).nansum(0).max() > weights.sum() / 2:
                return float(weights.sum() ** 2 / sizes[:, 0].square().sum())
        return float(weights.sum() ** 2 / (weights.square() / self.people).sum())


@dataclass(frozen=True)
class Folds:
    """The assignment of rows to folds. A row with a frequency above 1 may be in several.

    Attributes
    ----------
    rows, member, shares : Tensor
        For each piece of a row: the row, the member that is trained without it, and its share of
        the row's weight.
    members : int
        The size of the ensemble.
    """

    rows: Tensor
    member: Tensor
    shares: Tensor
    members: int
    units: SamplingUnits

    @classmethod
    def draw(cls, units: SamplingUnits, members: int, generator: torch.Generator) -> "Folds":
        """Return random folds. A cluster stays in one fold, as its rows predict each other.

        The copies that a frequency weight stands for are assigned one by one, as if they were rows.
        """
        count = len(units.copies)
        if units.clusters is None and units.copies.max() > 1:
            rng = np.random.default_rng(int(torch.randint(2**31, (), generator=generator)))
            dealt = real(rng.multinomial(units.copies.long().numpy(), [1 / members] * members))
            rows, member = dealt.nonzero().T
            return cls(rows, member, dealt[rows, member] / units.copies[rows], members, units)
        codes = torch.arange(count) if units.clusters is None else units.clusters
        member = torch.randperm(int(codes.max()) + 1, generator=generator)[codes] % members
        return cls(torch.arange(count), member, torch.ones(count, dtype=REAL), members, units)

    def merged(self, members: int) -> "Folds":
        """Return these folds merged for a smaller ensemble."""
        return replace(self, member=self.member % members, members=members)

    @cached_property
    def held_out(self) -> tuple[Tensor, Tensor]:
        """Each member's held-out rows in a random order, and their shares of the weight.

        Both are padded to one length, with a share of 0.
        """
        order = torch.randperm(len(self.rows), generator=torch.Generator().manual_seed(0))
        by_member = [order[self.member[order] == member] for member in range(self.members)]
        pieces = torch.nn.utils.rnn.pad_sequence(by_member, batch_first=True, padding_value=-1)
        return self.rows[pieces], self.shares[pieces] * (pieces >= 0)

    def table(self) -> Tensor:
        """Return the share of each row that each member is trained without, as (rows, members)."""
        table = torch.zeros(len(self.units.copies), self.members, dtype=torch.float32)
        return table.index_put_((self.rows, self.member), self.shares.float(), accumulate=True)

    def by_row(self, values: Tensor) -> Tensor:
        """Return values for the rows of `held_out` as (rows, columns), in the data's order."""
        rows, shares = self.held_out
        total = values.new_zeros(len(self.units.copies), values.shape[2])
        return total.index_add_(0, rows.flatten(), (values * shares[..., None]).flatten(0, 1))


def train(
    ensemble: Ensemble,
    inputs: NetworkInputs,
    features: InputMatrix,
    folds: Folds,
    weights: Tensor,
    losses: Losses,
    generator: torch.Generator,
    on_progress: ProgressCallback,
    others: Sequence[Tensor] = (),
    noise: float = 1.0,
    patience: int = PATIENCE,
    most_checks: int = MOST_STEPS // CHECK_EVERY,
) -> int:
    """Train the ensemble and the ``others`` in place, until the held-out loss stops falling.

    ``noise`` is the standard deviation of a row's score with respect to the ensemble's output.
    Returns roughly the number of validation checks that were made.
    """
    count, device, members = len(folds.rows), weights.device, torch.arange(folds.members)[:, None]
    size = min(max(128, count // 64), 1024, max(BATCH_INPUTS // features.width, 16))
    effective = float(weights.sum() ** 2 / (weights.square() / folds.units.copies.to(device)).sum())
    by_piece = weights[folds.rows] * folds.shares.to(device)
    by_piece, built_in = by_piece / by_piece.mean(), isinstance(ensemble, Perceptrons)
    penalty, strength = None, SPARSITY * noise * min(effective / FULL_ROWS, 1) ** 0.5 / effective
    if isinstance(ensemble, Perceptrons) and isinstance(inputs, ScaledInputs):
        penalty = ensemble.input_penalty(features, inputs.roles())

    def between_checks(check: int) -> Iterator[Tensor]:
        on_progress()
        # Early checks come sooner: on few rows the best network may be only steps away.
        for pieces in torch.randint(
            count, (min(CHECK_EVERY, 5 * check), size), generator=generator
        ):
            held_out = (folds.member[pieces] == members).to(device)
            loss = (losses(folds.rows[pieces], held_out, generator) @ by_piece[pieces]).sum() / size
            yield loss if penalty is None else loss + strength * penalty()

    judged, shares = (each[:, :VALIDATION_ROWS] for each in folds.held_out)
    shares = weights[judged] * shares.to(device)
    shares /= shares.sum()

    @torch.no_grad()
    def validate() -> float:
        every = torch.ones((), dtype=torch.bool, device=device)
        each = torch.cat([losses(rows, every, None) for rows in features.chunks(judged)], 1)
        return float((each * shares).sum())

    stop = minimise(
        [*ensemble.tensors, *others],
        between_checks,
        validate,
        epochs=most_checks,
        learning_rate=LEARNING_RATE if built_in else MODULE_LEARNING_RATE,
        patience=patience,
        start=validate(),
        tolerance=max(SMALL_GAIN / effective, SMALL_GAIN_PER_ROW),
        weight_decay=WEIGHT_DECAY * built_in,
        averaged_steps=AVERAGED_STEPS,
    )
    return stop.epoch + patience


def coarse(values: Tensor) -> Tensor:
    """Return the values rounded to three significant digits.

    Their last digits vary with the number of threads, and training would amplify that into a
    different network.
    """
    mantissas, exponents = torch.frexp(values)
    return (mantissas * 1024).round() / 1024 * torch.exp2(exponents.to(values.dtype))
