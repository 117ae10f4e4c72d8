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
from typing import NamedTuple

import torch
from torch import Tensor

from drift_formula.engine.device import REAL
from drift_formula.limits import MAX_BUILTIN_ARRAY
from drift_formula.terms.deep import Ensemble
from drift_formula.terms.inputs import InputMatrix
from drift_formula.terms.networks import Modules


class Budget(NamedTuple):
    """The most features per observation and in all, and the most rows that define them."""

    share: float
    features: int
    landmarks: int


# A share s widens a confidence interval by the factor 1 / sqrt(1 - s), so by up to 10% and 35%.
# Arrays leave a network far more directions in which to overfit.
TABLES, ARRAYS = Budget(1 / 6, 600, 1000), Budget(0.45, 900, 1800)
LINEAR_SHARE = 2 / 3  # of the features, at most, that are principal components of the inputs
_LANDMARK_VALUES = 1000 * MAX_BUILTIN_ARRAY  # in all, which bounds the memory of large images
_CHUNK = 2048
_NEGLIGIBLE = 1e-6  # a variance against the largest, where single precision ends

Transform = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Balancer:
    """Builds features of the inputs of an ensemble, given ``trained`` and ``untrained``."""

    trained: Ensemble
    untrained: Ensemble
    inputs: InputMatrix
    generator: torch.Generator

    def residuals(self, values: Tensor, weights: Tensor, size: float, hidden: Tensor) -> Tensor:
        """Return the residuals of a regression on features of the inputs that are not ``hidden``.

        ``size`` is the effective sample size of the values.
        """
        inputs = self.inputs
        budget = ARRAYS if inputs.has_arrays else TABLES
        count = min(int(size * budget.share), len(inputs) // 2, budget.features)
        most = min(3 * count + 2, budget.landmarks, _LANDMARK_VALUES // inputs.width)
        chosen = torch.randperm(len(inputs), generator=self.generator)[:most]
        features = self._features(inputs.without(chosen, hidden), count)
        chunks = [
            r for some in inputs.chunks(torch.arange(len(inputs))) for r in some.split(_CHUNK)
        ]

        def design(rows: Tensor) -> Tensor:
            x, constant = inputs.without(rows, hidden), torch.ones(len(rows), 1, dtype=REAL)
            return torch.cat([constant, features(x)], 1)

        # Two passes, as the features of all rows could take more memory than the data.
        gram = cross_product = torch.zeros((), dtype=REAL)
        for rows in chunks:
            weighted = (x := design(rows)).T * weights[rows]
            gram, cross_product = gram + weighted @ x, cross_product + weighted @ values[rows]
        sizes = gram.diagonal().sqrt().clamp(min=1e-300)[:, None]
        scaled = gram / sizes / sizes.T + _NEGLIGIBLE * torch.eye(len(sizes), dtype=REAL)
        coefficients = torch.linalg.solve(scaled, cross_product / sizes) / sizes
        residuals = values.clone()
        for rows in chunks:
            residuals[rows] -= design(rows) @ coefficients
        return residuals

    def _features(self, sample: Tensor, count: int) -> Transform:
        """Return a map to the inputs' principal components, followed by those of a Gaussian kernel.

        A user's module with frozen weights is pretrained, so its last hidden layer is added to the
        inputs. Random weights would only dilute the inputs, so they are used only if those are too
        many.
        """
        spaces = []
        if self.inputs.width <= MAX_BUILTIN_ARRAY:
            spaces.append(_scaled(sample, self.inputs.widths, self._relevance(sample)))
        if isinstance(module := self.untrained, Modules) and (module.partly_frozen or not spaces):
            units = replace(module, states=module.states[:1]).hidden_units(sample[:2])
            standardise = _scaled(found := units(sample), [found.shape[1]], torch.ones(1))
            spaces.append(lambda x: standardise(units(x)))

        def scaled(x: Tensor) -> Tensor:
            return torch.cat([space(x) for space in spaces], 1) / len(spaces) ** 0.5

        landmarks = scaled(sample)
        lines = _principal_axes(landmarks, int(LINEAR_SHARE * count))

        def gaussian(z: Tensor) -> Tensor:
            return torch.cdist(z, landmarks).square_().neg_().exp_()

        # The Nystrom method: the kernel's components among the landmarks, continued to other rows.
        curves = _leading_vectors(gaussian(landmarks), count - lines.shape[1])
        return lambda x: torch.cat([(z := scaled(x)) @ lines, gaussian(z) @ curves], 1).to(REAL)

    def _relevance(self, sample: Tensor) -> Tensor:
        """Return how much the network's output changes without each block of its inputs."""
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
    """Return a map that centres the columns, and gives their blocks these shares of variance 1."""
    mean, variances = sample.mean(0), sample.var(0, correction=0).split(widths)
    totals = torch.stack([each.sum() for each in variances]).to(REAL)
    factors = (shares / shares.sum() / totals).where(totals > 1e-20, 0.0).sqrt()
    by_column = factors.repeat_interleave(torch.tensor(widths)).to(mean.dtype)
    return lambda x: (x - mean).mul_(by_column).float()


def _leading_vectors(matrix: Tensor, most: int) -> Tensor:
    """Return the eigenvectors of the largest eigenvalues, omitting any that are rounding error."""
    values, vectors = torch.linalg.eigh(matrix)
    count = min(most, int((values > _NEGLIGIBLE * values[-1]).sum()))
    return vectors[:, len(values) - count :].clone()


def _principal_axes(points: Tensor, most: int) -> Tensor:
    """Return the principal axes of centred points, from the smaller of their two Gram matrices."""
    if points.shape[1] <= len(points):
        return _leading_vectors(points.T @ points, most)
    return points.T @ _leading_vectors(points @ points.T, most)
