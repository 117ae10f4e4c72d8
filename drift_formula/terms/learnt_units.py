"""The parts of a smooth term whose hidden weights are trained on the response.

`LearntUnits` are single hidden units for steps, spikes and edges. A `TrainedSurface` is a whole
network.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL
from drift_formula.terms.basis import NetworkFeatures, distance
from drift_formula.terms.smooth import LearntColumns

FLAT, STEP, BUMP = range(3)
# The numbers of candidate steps and bumps at each resolution, by the number of covariates.
_CANDIDATES = {1: {STEP: (16, 48, 128), BUMP: (12, 24, 48, 96)}, 2: {STEP: (14,), BUMP: (7, 14)}}


def _unit_factors(u: Tensor, forms: Tensor, settings: Tensor, cyclic: bool) -> Tensor:
    """Return each unit's factor in one covariate, as a difference of two logistic functions.

    For a step the two are mirror images, for a bump they are shifted, and for a constant both are
    saturated.
    """
    slopes = (2 * (-settings[:, 1]).exp()).masked_fill(forms == FLAT, 0.0)
    shifts = (slopes * settings[:, 2].exp() * (forms == BUMP)).masked_fill(forms == FLAT, 50.0)
    mirrored, before = slopes.where(forms == BUMP, -slopes), distance(settings[:, 0], u, cyclic)
    rising = torch.addcmul(shifts[:, None], before, -slopes[:, None]).sigmoid_()
    return rising.sub_(before.mul_(-mirrored[:, None]).sub_(shifts[:, None]).sigmoid_()).T


@dataclass(frozen=True)
class LearntUnits(LearntColumns):
    """Hidden units, each a product over the covariates of a constant, a tanh step or a bump.

    The columns are the units times their ``heights``, and then their Jacobian in the hidden
    weights, so that confidence bands allow for the estimated position of a step.

    Attributes
    ----------
    forms
        `FLAT`, `STEP` or `BUMP`, with the shape (units, covariates).
    settings
        The hidden weights on a third axis: the centre, the log width of an edge, and the log
        half-width of a bump.
    """

    forms: Tensor
    settings: Tensor
    heights: Tensor
    cyclic: tuple[bool, ...]

    @property
    def width(self) -> int:  # type: ignore[override]
        return len(self.forms) + int(self.free.sum())

    @property
    def units(self) -> int:
        return len(self.forms)

    @property
    def free(self) -> Tensor:
        """A mask of the hidden weights that each unit's form uses."""
        return torch.stack([self.forms != FLAT, self.forms != FLAT, self.forms == BUMP], -1)

    def values(self, u: Tensor) -> Tensor:
        parts = zip(u.T, self.forms.T, self.settings.unbind(1), self.cyclic, strict=True)
        return math.prod((_unit_factors(*part) for part in parts), start=self.heights)

    def strides(self) -> Tensor:
        """Return a change of ``settings`` by one prior standard deviation in each free weight."""
        sizes = torch.ones_like(self.settings)
        sizes[..., 0] = self.settings[..., 1].exp()
        return torch.diag(sizes.flatten())[self.free.flatten()].view(-1, *sizes.shape)

    def jacobian(self, u: Tensor) -> Tensor:
        """Return central differences over one prior standard deviation, which bands must cover."""
        owner = self.free.nonzero()[:, 0]
        stride = self.strides().sum(1) / 2
        ahead, behind = (
            LearntUnits(
                self.forms[owner], self.settings[owner] + s, self.heights[owner], self.cyclic
            )
            for s in (stride, -stride)
        )
        return ahead.values(u) - behind.values(u)

    def __call__(self, u: Tensor) -> Tensor:
        return torch.cat([self.values(u), self.jacobian(u)], 1)

    def joined(self, other: "LearntUnits") -> "LearntUnits":
        names = ("forms", "settings", "heights")
        forms, settings, heights = (torch.cat([vars(self)[n], vars(other)[n]]) for n in names)
        return LearntUnits(forms, settings, heights, self.cyclic)

    def pick(self, chosen: slice) -> "LearntUnits":
        forms, settings, heights = self.forms[chosen], self.settings[chosen], self.heights[chosen]
        return replace(self, forms=forms, settings=settings, heights=heights)


def candidates(
    quantile_scales: Sequence[QuantileScale], u: Tensor, covered: Sequence[bool]
) -> tuple[LearntUnits, Tensor]:
    """Return the candidate units of the search, and their values at u.

    No candidate depends only on a covariate that is ``covered`` by its own smooth term.
    """
    forms, settings, tables = [], [], []
    for quantile_scale, column in zip(quantile_scales, u.T, strict=True):
        kinds, weights = [torch.tensor([FLAT])], [torch.zeros(1, 3, dtype=REAL)]
        for form, counts in _CANDIDATES[len(quantile_scales)].items():
            for count in counts if form == BUMP or quantile_scale.period is None else ():
                centres, lengths = quantile_scale.place(count)
                kinds.append(torch.full((count,), form))
                weights.append(
                    torch.stack([centres, (lengths / 2).log(), (0.8 * lengths).log()], 1)
                )
        forms.append(torch.cat(kinds))
        settings.append(torch.cat(weights))
        tables.append(
            _unit_factors(column, forms[-1], settings[-1], quantile_scale.period is not None).T
        )

    def allowed(index: tuple[int, ...]) -> bool:
        used = [j for j, position in enumerate(index) if position]
        return len(used) > 1 or (len(used) == 1 and not covered[used[0]])

    index = torch.tensor(list(filter(allowed, product(*(range(len(f)) for f in forms))))).T
    units = LearntUnits(
        torch.stack([f[i] for f, i in zip(forms, index, strict=True)], 1),
        torch.stack([s[i] for s, i in zip(settings, index, strict=True)], 1),
        torch.ones(index.shape[1], dtype=REAL),
        tuple(quantile_scale.period is not None for quantile_scale in quantile_scales),
    )
    values = tables[0].index_select(0, index[0])
    for table, positions in zip(tables[1:], index[1:], strict=True):
        values *= table.index_select(0, positions)
    return units, values.T


@dataclass(frozen=True)
class TrainedSurface(LearntColumns):
    """A linear output layer on one network's last hidden layer, or on the tensor product of two."""

    networks: tuple[NetworkFeatures, ...]
    output: Tensor
    width: int = 1

    @classmethod
    def over(cls, networks: tuple[NetworkFeatures, ...]) -> "TrainedSurface":
        """Return the zero function on trainable copies of the networks.

        Each hidden layer gets a constant unit, so that the tensor product includes main effects.
        """
        sizes = [len(network.prior()) + 1 for network in networks]
        copies = tuple(replace(f, network=f.network.map(Tensor.clone)) for f in networks)
        surface = cls(copies, torch.zeros(sizes[0], math.prod(sizes[1:]), dtype=REAL))
        for tensor in surface.tensors:
            tensor.requires_grad_()
        return surface

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.output, *(t for features in self.networks for t in features.network.tensors))

    def __call__(self, u: Tensor) -> Tensor:
        first, *rest = (
            torch.nn.functional.pad(network(column), (1, 0), value=1.0)
            for network, column in zip(self.networks, u.T, strict=True)
        )
        values = first @ self.output
        return (values * rest[0]).sum(1, keepdim=True) if rest else values
