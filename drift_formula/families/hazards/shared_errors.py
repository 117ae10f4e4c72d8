"""The errors that the jumps of a step baseline share, because clusters of rows are correlated.

Consecutive jumps are grouped in pieces. The sum of each piece has a sandwich covariance with the
others and with the coefficients. It is divided among the piece's jumps in proportion to their
model-based variances, and given that sum their errors are those of independent events.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor
from torch.nn.functional import pad

from drift_formula.engine.device import real, whole
from drift_formula.storage.forms import Fields, tensors
from drift_formula.storage.rounding import to_multiple

# In a file without data, of a piece's model-based standard error. The rounding errors of even a
# hundred loadings then add under 1% to its variance.
_ROUNDING = 0.03


@dataclass(frozen=True)
class SharedErrors:
    """The error of each piece's sum, as ``slopes @ (error of theta) + loadings @ z``.

    z is standard normal, and the same for all competing causes. ``pieces`` has the piece of each
    jump, or -1 in a stratum whose jumps are left independent.
    """

    pieces: Tensor
    slopes: Tensor
    loadings: Tensor

    def merged(
        self, intervals: np.ndarray, variances: Tensor, covariance: Tensor
    ) -> "SharedErrors":
        """Return rounded errors of fewer pieces: one for each interval in which any starts.

        ``intervals`` and ``variances`` are by jump, and ``covariance`` is that of theta.
        """
        codes, starts = np.unique(self.pieces, return_index=True)
        targets = whole(pd.factorize(intervals[starts[codes >= 0]])[0])
        pieces = pad(targets, (0, 1), value=-1)[self.pieces]
        steps = _ROUNDING * torch.bincount(pieces + 1, variances)[1:, None].sqrt()

        def rounded(table: Tensor, steps: Tensor) -> Tensor:
            sums = table.new_zeros(len(steps), table.shape[1]).index_add_(0, targets, table)
            return real(to_multiple(sums.numpy(), steps.clamp(1e-300, 1e300).numpy()))

        slopes = rounded(self.slopes, steps / covariance.diagonal().sqrt())
        return SharedErrors(pieces, slopes, rounded(self.loadings, steps))

    def rescaled(self, factors: Tensor) -> "SharedErrors":
        """Return the errors of jumps that are multiplied by these factors, one for each jump."""
        of_pieces = factors.new_ones(len(self.slopes) + 1).index_put((self.pieces + 1,), factors)
        scale = of_pieces[1:, None]
        return SharedErrors(self.pieces, self.slopes * scale, self.loadings * scale)


SAVED_ERRORS = Fields(SharedErrors, **tensors("pieces", "slopes", "loadings"))


@dataclass(frozen=True)
class SharedGradients:
    """The delta method for `SharedErrors`, given each jump's stratum and model-based variance."""

    errors: SharedErrors
    strata: Tensor
    variances: Tensor

    @cached_property
    def _sizes(self) -> Tensor:
        """The model-based variance of each jump's piece."""
        codes = self.errors.pieces + 1
        return torch.bincount(codes, self.variances).clamp(min=1e-300)[codes]

    @cached_property
    def _interpolation(self) -> tuple[sparse.csr_array, np.ndarray]:
        """A sparse matrix and a table, whose product has each place's cumulative error.

        Its columns are the coefficients, z, and the pieces' errors if events were independent.
        """
        errors, pieces = self.errors, self.errors.pieces.numpy()
        jumps = np.flatnonzero(pieces >= 0)
        codes, first = np.unique(pieces[jumps], return_index=True)
        strata = self.strata.numpy()[jumps[first]]
        ranks = codes - np.searchsorted(strata, strata)
        independent = np.zeros((len(codes), ranks.max() + 1))
        independent[codes, ranks] = self._sizes[jumps[first]].sqrt()
        steps = np.column_stack([errors.slopes, errors.loadings, independent])
        before = pd.DataFrame(steps).groupby(strata).cumsum().to_numpy() - steps
        each = pd.Series((self.variances / self._sizes).numpy()[jumps])
        shares = each.groupby(pieces[jumps]).cumsum().to_numpy()
        places = np.tile(jumps + 1, 2), np.append(pieces[jumps], pieces[jumps] + len(codes))
        given = np.append(np.ones(len(jumps)), shares), places
        matrix = sparse.csr_array(given, shape=(len(pieces) + 1, 2 * len(codes)))
        return matrix, np.vstack([before, steps])

    def by_row(self, places: Tensor, gradients: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each row's gradients in theta and in z, and the variance that those replace."""
        (matrix, table), (count, rows) = self._interpolation, places.shape
        given = gradients.T.flatten(), places.T.flatten(), np.arange(rows + 1) * count
        lookups = sparse.csr_array(tuple(map(np.asarray, given)), shape=(rows, matrix.shape[0]))
        found, width = real(lookups @ matrix @ table), self.errors.slopes.shape[1]
        slopes, shared, rest = found.tensor_split([width, width + self.errors.loadings.shape[1]], 1)
        return slopes, shared, rest.square().sum(1)

    def in_total(self, by_jump: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Split a gradient in the standardised jumps into those in theta, in z, and in the rest."""
        errors, codes, sds = self.errors, self.errors.pieces + 1, self.variances.sqrt()
        means = torch.bincount(codes, by_jump * sds / self._sizes)[1:]
        rest = by_jump - pad(means, (1, 0))[codes] * sds
        return means @ errors.slopes, means @ errors.loadings, rest
