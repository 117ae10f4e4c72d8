"""How the reference flow varies between rows: by stratum, or smoothly with features.

Each row's flow is a mixture of increasing flows, with weights that are positive and sum to 1. It
is therefore increasing in the response whatever the features, as the paper's Proposition 1 asks.
"""

from typing import ClassVar

from torch import Tensor

from drift_formula.data.dataset import Dataset


class FlowTerm:
    """Each row's weights on ``count`` flows. A ``smooth`` term ties their levels together too."""

    smooth: ClassVar[bool]
    label: str
    names: tuple[str, ...] = ()  # of the flows, where each row has just one

    @property
    def count(self) -> int:
        raise NotImplementedError

    def __call__(self, rows: Dataset) -> Tensor:
        raise NotImplementedError

    def roughness(self) -> Tensor:
        """A penalty matrix on differences between the flows."""
        raise NotImplementedError

    def codes(self, rows: Dataset) -> Tensor:
        """Bins of rows whose weights are nearly the same."""
        raise NotImplementedError
