"""Regressing a column on many features of a network's inputs, to leave none of them confounded.

A cross-fitted prediction is shrunk, and what it misses of a confounder is much the same as what the
outcome's network misses. Least squares on the rows themselves shrinks nothing. Its residuals are
exactly uncorrelated with every feature, and so with any error of the network that the features can
describe. Each feature costs a degree of freedom, which the standard errors show.

The features must not be fitted to the response. The trained network's hidden units, for one, hold
each row's noise, and would pass it on to the residuals.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.device import REAL
from drift_formula.limits import MAX_BUILTIN_ARRAY
from drift_formula.terms.deep import Ensemble
from drift_formula.terms.network_inputs import Features
from drift_formula.terms.user_network import Modules

# Features per row. They widen an interval by about 10%, and by 22% for arrays, which leave a
# network far more directions in which to err.
SHARE, ARRAY_SHARE = 1 / 6, 1 / 3
MOST_FEATURES = 600
LINEAR_SHARE = 2 / 3  # of the features, at most, that are principal components of the inputs
LANDMARKS = 1000  # rows from which the components are found
_CHUNK = 2048
_NEGLIGIBLE = 1e-6  # a variance against the largest, where single precision ends

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Balancer:
    """Features of the inputs of a ``trained`` ensemble, which was once ``untrained``."""

    trained: Ensemble
    untrained: Ensemble
    inputs: Features
    generator: torch.Generator

    def residuals(self, values: Tensor, weights: Tensor, size: float, hidden: Tensor) -> Tensor:
        """Of the values' regression on features of the input columns that are not ``hidden``.

        ``size`` is how many independent observations the values amount to.
        """
        inputs = self.inputs
        share = ARRAY_SHARE if inputs.has_arrays else SHARE
        count = min(int(size * share), len(inputs) // 2, MOST_FEATURES)
        # Very large images would take too much memory for so many landmarks.
        most = min(3 * count + 2, LANDMARKS, LANDMARKS * MAX_BUILTIN_ARRAY // inputs.width)
        chosen = torch.randperm(len(inputs), generator=self.generator)[:most]
        maps = self._features(inputs.without(chosen, hidden), count)
        chunks = [
            r for some in inputs.chunks(torch.arange(len(inputs))) for r in some.split(_CHUNK)
        ]

        def design(rows: Tensor) -> Tensor:
            x, constant = inputs.without(rows, hidden), torch.ones(len(rows), 1, dtype=REAL)
            return torch.cat([constant, *(each(x).to(REAL) for each in maps)], 1)

        # Two passes, as the features of all rows could take more memory than the data.
        gram = pull = torch.zeros((), dtype=REAL)
        for rows in chunks:
            weighted = (x := design(rows)).T * weights[rows]
            gram, pull = gram + weighted @ x, pull + weighted @ values[rows]
        sizes = gram.diagonal().sqrt().clamp(min=1e-300)[:, None]
        scaled = gram / sizes / sizes.T + _NEGLIGIBLE * torch.eye(len(sizes), dtype=REAL)
        coefficients = torch.linalg.solve(scaled, pull / sizes) / sizes
        return values - torch.cat([design(rows) @ coefficients for rows in chunks])

    def _features(self, sample: Tensor, count: int) -> list[Transform]:
        """The inputs' principal components, and then those of a Gaussian kernel.

        A user's module adds its last hidden layer as it was given, which may be pretrained.
        """
        spaces = []
        if self.inputs.width <= MAX_BUILTIN_ARRAY:
            spaces.append(_scaled(sample, self.inputs.widths, self._relevance(sample)))
        if isinstance(module := self.untrained, Modules):
            units = replace(module, states=module.states[:1]).hidden_units(sample[:2])
            standardise = _scaled(found := units(sample), [found.shape[1]], torch.ones(1))
            spaces.append(lambda x: standardise(units(x)))
        landmarks = [space(sample) for space in spaces]

        def stacked(x: Tensor) -> Tensor:
            return torch.cat([space(x) for space in spaces], 1)

        def gaussian(x: Tensor) -> Tensor:
            each = (torch.cdist(f(x), own) for f, own in zip(spaces, landmarks, strict=True))
            return torch.stack([*each]).square().neg().exp().sum(0)

        _, sizes, directions = torch.linalg.svd(torch.cat(landmarks, 1), full_matrices=False)
        lines = directions[_leading(sizes.square(), int(LINEAR_SHARE * count))].T
        # The Nystrom method: the kernel's components among the landmarks, continued to other rows.
        variances, vectors = torch.linalg.eigh(gaussian(sample))
        curves = vectors[:, _leading(variances, count - lines.shape[1])]
        return [lambda x: stacked(x) @ lines, lambda x: gaussian(x) @ curves]

    def _relevance(self, sample: Tensor) -> Tensor:
        """For each block of the inputs, how far the network's output moves without its argument."""
        sources, mean, moves = self.inputs.sources, sample.mean(0), {}
        if len(set(sources)) == 1:
            return torch.ones(len(sources))
        sample = sample[: len(self.inputs.chunks(torch.arange(len(sample)))[0])]
        output = self.trained(sample).mean(0)
        for source in dict.fromkeys(sources):
            without = self.trained(mean.where(self.inputs.columns_of([source]), sample)).mean(0)
            moves[source] = float((output - without).std(correction=0).nan_to_num())
        found = torch.tensor([moves[source] / sources.count(source) for source in sources])
        return found + 0.01 * float(found.mean() or 1.0)


def _scaled(sample: Tensor, widths: list[int], shares: Tensor) -> Transform:
    """Centres the columns, and divides a total variance of 1 among their blocks in these shares."""
    mean, variances = sample.mean(0), sample.var(0, correction=0).split(widths)
    totals = torch.stack([each.sum() for each in variances]).to(REAL)
    factors = (shares / shares.sum() / totals).where(totals > 1e-20, 0.0).sqrt()
    by_column = factors.repeat_interleave(torch.tensor(widths)).to(mean.dtype)
    return lambda x: ((x - mean) * by_column).float()


def _leading(variances: Tensor, most: int) -> Tensor:
    """The positions of the largest variances that are more than rounding."""
    order = variances.argsort(descending=True)[:most]
    return order[variances[order] > _NEGLIGIBLE * variances.max()]
