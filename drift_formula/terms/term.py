"""The interfaces of terms: `Term` for a linear predictor, and `FlowTerm` for a transformation."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.distributions.parameters import WEAK, Prior
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.design.quantile_scale import Bins
from drift_formula.engine.device import REAL, real
from drift_formula.engine.optimise.linear_algebra import TINY
from drift_formula.flows.response_basis import ResponseBasis
from drift_formula.formula.spec import TermSpec
from drift_formula.limits import check_coefficients


class Term:
    """Design columns that can be evaluated on new data, and a diagonal prior on their coefficients.

    Fitting and inference read these attributes, and never test the kind of a term.

    Attributes
    ----------
    label
        The term's name. With a curve per level of ``by``, several terms share one.
    test
        Its test of no effect: ``wald``, ``whole`` (a Wald test of a term that is not linear),
        ``smooth``, ``variance``, ``ratio`` (a likelihood-ratio test), or empty for none.
    parametric, random
        Whether its coefficients are reported, and whether their standard deviation is.
    curved
        Whether it is a smooth, which gives up its linear part to a linear term beside it.
    trained
        Whether it is a neural network, whose estimation error is not known.
    varies
        Whether its effect varies with the response. The family then applies it, and its columns are
        0.
    integrated
        Whether its effects are integrated out. Its coefficients then give their covariance, and its
        columns are 0.
    saved_as
        Its kind in a model file, if the formula does not give that.
    among
        The number of candidates, if a search selected it.
    """

    test: ClassVar[str] = "smooth"
    parametric: ClassVar[bool] = False
    random: ClassVar[bool] = False
    curved: ClassVar[bool] = False
    trained: ClassVar[bool] = False
    varies: ClassVar[bool] = False
    integrated: ClassVar[bool] = False
    saved_as: ClassVar[str] = ""
    label: str
    among: int = 1

    @property
    def width(self) -> int:
        return self.penalties.shape[1]

    @property
    def penalties(self) -> Tensor:
        """A row per penalty, with the prior precisions at a smoothing parameter of 1."""
        raise NotImplementedError

    @property
    def constraints(self) -> Tensor:
        """A matrix C such that C @ coefficients >= 0, for coefficients in the data's units."""
        return torch.zeros(0, self.width, dtype=REAL)

    def columns(self, rows: Dataset) -> Columns:
        raise NotImplementedError

    def effect(self, rows: Dataset, coefficients: Tensor) -> Tensor:
        """Return the columns times coefficients that have a column per draw."""
        return self.columns(rows).times(coefficients)

    def unseen(self, rows: Dataset) -> Tensor:
        """Return 1 for each observation whose level was not seen in training, and 0 otherwise."""
        return torch.zeros(len(rows), dtype=REAL)

    def weak_prior(self, rows: Dataset) -> Tensor:
        """Return a prior precision under which unpenalised effects are about 1, in any coding."""
        return torch.zeros(self.width, self.width, dtype=REAL)

    def without_rows(self) -> "Term":
        """Return the term without anything that it keeps about single training rows."""
        return self

    def on(self, rows: Dataset) -> "Block":
        return Block(self, self.columns(rows))

    def profile(self) -> tuple[dict[str, np.ndarray], Tensor] | None:
        """Return points and columns that display the effect, if a grid of covariates would not."""
        return None

    @property
    def dimensions(self) -> int:
        """The number of columns that share the lowest roughness."""
        return 1

    @property
    def searched(self) -> tuple[int, int]:
        """The number of last columns that were trained on the response, and of units among them."""
        return 0, 0

    @property
    def optimism(self) -> float:
        """The effective degrees of freedom of a trained network, or NaN if they are unknown."""
        return math.nan


@cache
def unpenalised(width: int) -> Tensor:
    """Return the empty matrix of penalties of a term with this many columns."""
    return torch.zeros(0, width, dtype=REAL)


@dataclass(frozen=True)
class Block:
    """A term, its columns on the training data, and the bins at which they were evaluated."""

    term: Term
    columns: Columns
    bins: Bins | None = None


@dataclass(frozen=True)
class TermContext:
    """What a term is learnt from: the training data, its part, and that part's other terms.

    Attributes
    ----------
    straight
        The sets of expressions whose product is a linear term.
    curved
        The expressions that have their own smooth term.
    averaged
        The labels of the terms that are to be centred at their mean.
    along
        The basis of the response for ``varying`` terms.
    integrates
        Whether random effects are integrated out, or else fitted as penalised coefficients.
    special
        The part's terms that are not linear.
    prior
        The prior of the part's parameter.
    """

    rows: Dataset
    part: str
    straight: frozenset[frozenset[str]]
    curved: frozenset[str]
    context: Mapping[str, Any] | None
    generator: torch.Generator
    averaged: frozenset[str] = frozenset()
    along: ResponseBasis | None = None
    integrates: bool = True
    special: tuple[TermSpec, ...] = ()
    prior: Prior = WEAK


def mean_and_sd(values: Tensor, weights: np.ndarray) -> tuple[Tensor, Tensor]:
    """Return each column's weighted mean and standard deviation, which is 1 if it is constant."""
    columns, total = values.numpy().T, weights.sum()
    deviations = columns - columns[..., :1]
    # Squares of 1e200 would overflow.
    size = np.maximum(deviations.max(-1), -deviations.min(-1)).clip(TINY)
    deviations /= size[..., None]
    shift = np.einsum("...i,i", deviations, weights) / total
    deviations -= shift[..., None]
    variance = np.einsum("...i,i", np.square(deviations, out=deviations), weights) / total
    mean, sd = columns[..., 0] + shift * size, size * np.sqrt(variance)
    return real(mean), real(np.where(sd <= 1e-14 * abs(mean), 1.0, sd))


class FlowTerm:
    """A term that lets the transformation of the response differ between observations.

    An observation's transformation is a convex combination of ``count`` increasing flows, and
    calling the term returns the weights. So it is increasing for any covariates, as Proposition 1
    of the DRIFT paper requires. A ``smooth`` term also penalises differences between the flows'
    intercepts.
    """

    smooth: ClassVar[bool]
    saved_as: ClassVar[str] = ""
    label: str
    names: tuple[str, ...] = ()  # of the flows, if each observation has exactly one

    @property
    def count(self) -> int:
        raise NotImplementedError

    def __call__(self, rows: Dataset) -> Tensor:
        raise NotImplementedError

    def roughness(self) -> Tensor:
        """Return the penalty matrix for differences between the flows."""
        raise NotImplementedError

    def codes(self, rows: Dataset) -> Tensor:
        """Return bin codes that group observations with nearly equal weights."""
        raise NotImplementedError


@dataclass(frozen=True)
class Intercepts(Term):
    """A flow term in a family that has no flow, where it gives an intercept per flow.

    The ``contrasts`` between the intercepts sum to zero, and have the prior precisions
    ``roughness``.
    """

    test: ClassVar[str] = ""
    label: str
    varying: FlowTerm
    contrasts: Tensor
    roughness: Tensor

    @classmethod
    def of(cls, term: FlowTerm) -> "Intercepts":
        check_coefficients(term.count - 1, term.label)
        values, vectors = torch.linalg.eigh(term.roughness())
        return cls(term.label, term, vectors[:, 1:], values[1:] * term.smooth)

    @property
    def penalties(self) -> Tensor:
        return self.roughness[None] if self.roughness.any() else unpenalised(len(self.roughness))

    def columns(self, rows: Dataset) -> Columns:
        if self.varying.smooth:
            return Columns.of(self.varying(rows) @ self.contrasts)
        return Columns.of(self.contrasts, self.varying.codes(rows))
