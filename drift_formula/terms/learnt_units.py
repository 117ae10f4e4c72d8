"""Hidden units that a smooth term learns from the outcome, for steps, spikes and edges."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import torch
from torch import Tensor

from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL
from drift_formula.terms.basis import NetworkFeatures, distance
from drift_formula.terms.smooth import Learnt

FLAT, STEP, BUMP = range(3)
# By the number of variables: how many steps, and how many bumps, of each width are tried.
_TRIED = {1: {STEP: (16, 48, 128), BUMP: (12, 24, 48, 96)}, 2: {STEP: (14,), BUMP: (7, 14)}}


def _along(u: Tensor, forms: Tensor, settings: Tensor, cyclic: bool) -> Tensor:
    """Every form is a difference of two logistic functions: a step of one and its mirror image,
    and the constant of two that have long since ended."""
    slopes = (2 * (-settings[:, 1]).exp()).masked_fill(forms == FLAT, 0.0)
    shifts = (slopes * settings[:, 2].exp() * (forms == BUMP)).masked_fill(forms == FLAT, 50.0)
    mirrored, before = slopes.where(forms == BUMP, -slopes), distance(settings[:, 0], u, cyclic)
    rising = torch.addcmul(shifts[:, None], before, -slopes[:, None]).sigmoid_()
    return rising.sub_(before.mul_(-mirrored[:, None]).sub_(shifts[:, None]).sigmoid_()).T


@dataclass(frozen=True)
class Units(Learnt):
    """Each unit is a product over the variables of a constant, a tanh step or a pair of them.

    ``forms`` is (units, variables), and ``settings`` adds an axis for the hidden weights: centre,
    log width and log reach. The columns are the units times their ``heights``, then the Jacobian
    with respect to the hidden weights, so that bands allow for where a step lies.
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
        return torch.stack([self.forms != FLAT, self.forms != FLAT, self.forms == BUMP], -1)

    def values(self, u: Tensor) -> Tensor:
        parts = zip(u.T, self.forms.T, self.settings.unbind(1), self.cyclic, strict=True)
        return math.prod((_along(*part) for part in parts), start=self.heights)

    def strides(self) -> Tensor:
        """A row per free weight: a change of the settings by one prior sd of that weight."""
        sizes = torch.ones_like(self.settings)
        sizes[..., 0] = self.settings[..., 1].exp()
        return torch.diag(sizes.flatten())[self.free.flatten()].view(-1, *sizes.shape)

    def jacobian(self, u: Tensor) -> Tensor:
        """By central differences over one prior sd, the range that the bands must cover."""
        owner = self.free.nonzero()[:, 0]
        stride = self.strides().sum(1) / 2
        ahead, behind = (
            Units(self.forms[owner], self.settings[owner] + s, self.heights[owner], self.cyclic)
            for s in (stride, -stride)
        )
        return ahead.values(u) - behind.values(u)

    def __call__(self, u: Tensor) -> Tensor:
        return torch.cat([self.values(u), self.jacobian(u)], 1)

    def joined(self, other: "Units") -> "Units":
        names = ("forms", "settings", "heights")
        forms, settings, heights = (torch.cat([vars(self)[n], vars(other)[n]]) for n in names)
        return Units(forms, settings, heights, self.cyclic)

    def pick(self, chosen: slice) -> "Units":
        forms, settings, heights = self.forms[chosen], self.settings[chosen], self.heights[chosen]
        return replace(self, forms=forms, settings=settings, heights=heights)


def candidates(
    spacings: Sequence[QuantileScale], u: Tensor, covered: Sequence[bool]
) -> tuple[Units, Tensor]:
    """The units from which learning starts, and their values at u.

    None depends only on a variable that is ``covered`` by a smooth of its own.
    """
    forms, settings, tables = [], [], []
    for spacing, column in zip(spacings, u.T, strict=True):
        kinds, weights = [torch.tensor([FLAT])], [torch.zeros(1, 3, dtype=REAL)]
        for form, counts in _TRIED[len(spacings)].items():
            for count in counts if form == BUMP or spacing.period is None else ():
                centres, lengths = spacing.place(count)
                kinds.append(torch.full((count,), form))
                weights.append(
                    torch.stack([centres, (lengths / 2).log(), (0.8 * lengths).log()], 1)
                )
        forms.append(torch.cat(kinds))
        settings.append(torch.cat(weights))
        tables.append(_along(column, forms[-1], settings[-1], spacing.period is not None).T)

    def allowed(index: tuple[int, ...]) -> bool:
        used = [j for j, position in enumerate(index) if position]
        return len(used) > 1 or (len(used) == 1 and not covered[used[0]])

    index = torch.tensor(list(filter(allowed, product(*(range(len(f)) for f in forms))))).T
    units = Units(
        torch.stack([f[i] for f, i in zip(forms, index, strict=True)], 1),
        torch.stack([s[i] for s, i in zip(settings, index, strict=True)], 1),
        torch.ones(index.shape[1], dtype=REAL),
        tuple(spacing.period is not None for spacing in spacings),
    )
    values = tables[0].index_select(0, index[0])
    for table, positions in zip(tables[1:], index[1:], strict=True):
        values *= table.index_select(0, positions)
    return units, values.T


@dataclass(frozen=True)
class Surface(Learnt):
    """A linear output on one network's last layer, or on the tensor product of two."""

    networks: tuple[NetworkFeatures, ...]
    output: Tensor
    width: int = 1

    @classmethod
    def over(cls, networks: tuple[NetworkFeatures, ...]) -> "Surface":
        """A surface of zero, on trainable copies. Each layer gains a constant, for main effects."""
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
