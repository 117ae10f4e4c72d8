"""A fitted baseline, as the comparison sees it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from drift_formula.data.dataset import Dataset

if TYPE_CHECKING:
    from drift_formula.compare.counterparts import Design


@dataclass(frozen=True)
class Effects:
    """The coefficients of a design's columns, on the baseline's own scale."""

    design: "Design"
    params: np.ndarray
    covariance: np.ndarray

    def predictor(self, rows: Dataset) -> np.ndarray:
        return self.design.matrix(rows) @ self.params + self.design.offset(rows)

    def of_term(self, label: str, rows: Dataset, contrast: bool) -> tuple[np.ndarray, np.ndarray]:
        """A term's effect and its standard error, with ``contrast`` against the first row's."""
        matrix = self.design.term_matrix(label, rows)
        matrix = matrix - matrix[0] if contrast else matrix
        return matrix @ self.params, np.sqrt(variances(matrix, self.covariance))


@dataclass(frozen=True)
class FittedBaseline:
    """``predict`` gives the rows' distribution, and ``omits`` says what was left out."""

    predict: Callable[[Dataset], Any]
    effects: Effects | None
    omits: tuple[str, ...]


def variances(matrix: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The diagonal of ``X V X'``."""
    return np.maximum(np.sum(matrix @ covariance * matrix, axis=1), 0)


def with_intercept(matrix: np.ndarray, value: float = 1.0) -> np.ndarray:
    return np.hstack([np.full((len(matrix), 1), value), matrix])
