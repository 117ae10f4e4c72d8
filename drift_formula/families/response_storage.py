"""How the responses of one partition of a Dask frame are kept between the steps of a fit."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.row_sum import Likelihood

if TYPE_CHECKING:
    from drift_formula.families.family import Family

# The distinct uncensored values of the response in increasing order, and the weight of each.
Ties = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class ResponseStorage:
    """Stores the responses of a partition, and rebuilds their likelihood from what it stored.

    This default suits a family in which a row's likelihood depends on that row alone.
    """

    family: "Family"

    @property
    def basis_by_row(self) -> bool:
        """Whether `restore` may evaluate a basis for every row, which takes much memory."""
        return False

    def store(self, rows: Dataset) -> tuple[Any, np.ndarray | None]:
        """Return what a worker keeps of these rows, and any sums to add up over partitions."""
        return (self.family.likelihood(rows), self.family.designs(rows)), None

    def for_all_rows(
        self, sums: np.ndarray | None, likelihood: Likelihood, ties: Ties | None
    ) -> "ResponseStorage":
        """Return a copy that knows whatever a row's likelihood needs of the other partitions.

        ``sums`` is the total of those of `store`, and ``likelihood`` is that of the subsample.
        ``ties`` is given only if the likelihood is ``flexible``, in the sense of
        `Family.likelihood`, and the distinct values are few enough to list.
        """
        return self

    def restore(self, stored: Any) -> tuple[Likelihood, dict[str, DesignMatrix]]:
        """Return the likelihood of the stored rows, and their `FamilyParams.designs`."""
        likelihood, designs = stored
        return likelihood, designs
