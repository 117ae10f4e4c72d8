"""What every term of a linear predictor can do."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.distributions.parameters import WEAK, Prior
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.design.quantile_scale import Bins
from drift_formula.engine.device import REAL, real
from drift_formula.flows.response_basis import ResponseBasis
from drift_formula.formula.spec import TermSpec
from drift_formula.limits import check_coefficients


class Term:
    """Columns that can be made again for new rows, and a diagonal prior on their coefficients.

    Several terms share a ``label`` where the formula's term has a curve per level. Fitting and
    inference read what follows, and never a term's name. ``test`` is how it is tested: ``wald``,
    ``whole`` (the same, for no linear term), ``smooth``, ``variance``, ``ratio`` or not. The
    coefficients of a ``parametric`` term are reported, and of a ``random`` one their sd. A
    ``curved`` term's line gives way to a linear term, and a ``trained`` one is a network whose
    error is not known. One that ``varies`` along the response adds nothing to a row's location:
    the family applies it. Nor does an ``integrated`` one, whose coefficients are a covariance.
    """

    test: ClassVar[str] = "smooth"
    parametric: ClassVar[bool] = False
    random: ClassVar[bool] = False
    curved: ClassVar[bool] = False
    trained: ClassVar[bool] = False
    varies: ClassVar[bool] = False
    integrated: ClassVar[bool] = False
    saved_as: ClassVar[str] = ""  # its kind in a model file, unless the formula gives that
    label: str
    among: int = 1  # candidates, if a search chose it

    @property
    def width(self) -> int:
        return self.penalties.shape[1]

    @property
    def penalties(self) -> Tensor:
        """A row per penalty: the prior precisions at a smoothing parameter of 1."""
        raise NotImplementedError

    @property
    def constraints(self) -> Tensor:
        """Rows whose products with the coefficients, in the data's units, may not be negative."""
        return torch.zeros(0, self.width, dtype=REAL)

    def columns(self, rows: Dataset) -> Columns:
        raise NotImplementedError

    def effect(self, rows: Dataset, coefficients: Tensor) -> Tensor:
        """The columns times coefficients that have a column per draw."""
        return self.columns(rows).times(coefficients)

    def unseen(self, rows: Dataset) -> Tensor:
        """1 for each row whose group has no coefficient, and 0 for the others."""
        return torch.zeros(len(rows), dtype=REAL)

    def weak_prior(self, rows: Dataset) -> Tensor:
        """The precision at which unpenalised effects are about 1, however they are coded."""
        return torch.zeros(self.width, self.width, dtype=REAL)

    def on(self, rows: Dataset) -> "Block":
        return Block(self, self.columns(rows))

    def profile(self) -> tuple[dict[str, np.ndarray], Tensor] | None:
        """Points and columns that show the effect, where a grid of its variables would not."""
        return None

    @property
    def dimensions(self) -> int:
        """How many columns share the lowest roughness."""
        return 1

    @property
    def searched(self) -> tuple[int, int]:
        """How many last columns were learnt from the outcome, and how many of them are units."""
        return 0, 0

    @property
    def optimism(self) -> float:
        """The degrees of freedom that a trained network spends, if they are known."""
        return math.nan


def unpenalised(width: int) -> Tensor:
    return torch.zeros(0, width, dtype=REAL)


@dataclass(frozen=True)
class Block:
    """A term with its columns on the training rows, and the bins at which it was evaluated."""

    term: Term
    columns: Columns
    bins: Bins | None = None


@dataclass(frozen=True)
class Setting:
    """Where a term stands: its rows, its part, and what the terms beside it already cover.

    ``straight`` holds the sets of expressions whose product is a linear term, and ``curved`` the
    expressions that have a smooth of their own. ``averaged`` terms are centred at their mean.
    ``along`` has the functions of the response by which an effect may vary. Unless the fit
    ``integrates`` them out, random effects are coefficients. ``special`` has the part's terms that
    are not linear, and ``prior`` is that of the part's parameter.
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
    """Of each column. A constant one gets its exact value and an sd of 1."""
    shares = real(weights / weights.sum())
    mean = values[0] + shares @ (values - values[0])
    deviations = values - mean
    size = deviations.abs().amax(0).clamp(min=1e-300)  # squares of 1e200 would overflow
    sd = size * (shares @ deviations.div_(size).square_()).sqrt()
    return mean, sd.masked_fill(sd <= 1e-14 * mean.abs(), 1.0)


# How the reference flow varies between rows: by stratum, or smoothly with features.
#
# Each row's flow is a mixture of increasing flows, with weights that are positive and sum to 1. It
# is therefore increasing in the response whatever the features, as the paper's Proposition 1 asks.


class FlowTerm:
    """Each row's weights on ``count`` flows. A ``smooth`` term ties their levels together too."""

    smooth: ClassVar[bool]
    saved_as: ClassVar[str] = ""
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


@dataclass(frozen=True)
class Intercepts(Term):
    """What a flow term is to a family without a flow: an intercept that changes in its way.

    The ``contrasts`` sum to zero, and have the prior precisions ``roughness``.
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
        return self.roughness[None][: int(self.roughness.any())]

    def columns(self, rows: Dataset) -> Columns:
        if self.varying.smooth:
            return Columns.of(self.varying(rows) @ self.contrasts)
        return Columns.of(self.contrasts, self.varying.codes(rows))
