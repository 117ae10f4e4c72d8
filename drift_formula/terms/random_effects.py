"""``(1 + x | g)`` and ``re(g)``: normally distributed random intercepts and slopes."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.layout import full_label
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL, real, whole
from drift_formula.exceptions import DataError
from drift_formula.formula.spec import TermSpec
from drift_formula.limits import MAX_GROUP_EFFECTS, check_coefficients
from drift_formula.storage.forms import KNOWN, PLAIN, Derived, Fields, OneOf, tensors
from drift_formula.terms.saved_terms import ARGUMENT
from drift_formula.terms.term import Block, Term, TermContext, mean_and_sd, unpenalised

# Larger factors are not centred. The prior keeps the mean of so many effects within a tenth of
# their standard deviation, and their dummies stay sparse.
MAX_CENTRED_LEVELS = 100


@dataclass(frozen=True)
class RandomEffects(Term):
    """Random effects that are integrated out: one for each of the ``names`` in each level.

    The term's coefficients are the entries of the Cholesky factor of their covariance matrix. That
    is the covariance for the covariates times ``scaling``, which standardises them.
    """

    random: ClassVar[bool] = True
    integrated: ClassVar[bool] = True
    test: ClassVar[str] = "ratio"
    label: str
    part: str
    argument: str
    levels: int
    names: tuple[str, ...]
    scaling: Tensor
    intercept: bool
    correlated: bool

    @property
    def entries(self) -> np.ndarray:
        """The row and the column of each coefficient in the Cholesky factor."""
        size = len(self.names)
        return np.argwhere(np.tri(size) if self.correlated else np.eye(size))

    @property
    def penalties(self) -> Tensor:
        return unpenalised(len(self.entries))

    def columns(self, rows: Dataset) -> Columns:
        return Columns.zeros(len(rows), self.width)

    def covariates(self, rows: Dataset) -> np.ndarray:
        return (
            _raw_covariates(rows, full_label(self.part, self.label), self.intercept)
            @ self.scaling.numpy()
        )


def _raw_covariates(rows: Dataset, key: str, intercept: bool) -> np.ndarray:
    columns = [block.dense() for block in rows.linear.get(key, ())]
    return np.column_stack([np.ones(len(rows)), *columns] if intercept else columns)


@dataclass(frozen=True)
class RidgeIntercepts(Term):
    """Random intercepts as ridge-penalised coefficients, as in fits by Adam and in old files.

    If ``centre`` has each level's share of the observations, the effects are deviations from their
    weighted mean.
    """

    random: ClassVar[bool] = True
    test: ClassVar[str] = "variance"
    label: str
    argument: str
    levels: int
    centre: Tensor | None = None

    @property
    def penalties(self) -> Tensor:
        return torch.ones(1, self.levels, dtype=REAL)

    def columns(self, rows: Dataset) -> Columns:
        dummies = Columns.dummies(whole(rows.factor(self.argument).codes), self.levels)
        if self.centre is None:
            return dummies
        seen = torch.eye(self.levels, dtype=REAL) - self.centre
        return Columns.of(torch.cat([seen, seen.new_zeros(1, self.levels)]), dummies.index)

    def unseen(self, rows: Dataset) -> Tensor:
        return real(rows.factor(self.argument).codes < 0)


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    (argument,), rows, key = spec.arguments, setting.rows, full_label(setting.part, spec.label)
    if not setting.integrates:
        return [ridge_intercepts(spec, setting).on(rows)]
    slopes = [name for block in rows.linear.get(key, ()) for name in block.names]
    names = ("Intercept", *slopes) if spec.intercept else tuple(slopes)
    if not 1 <= len(names) <= MAX_GROUP_EFFECTS:
        raise DataError(
            f"{spec.label} has {len(names):,} effects in each group, but must have from 1 to the "
            f"limit of {MAX_GROUP_EFFECTS}. For a factor f with many levels, write "
            "(1 | g) + (1 | g:f)."
        )
    mean, spread = mean_and_sd(real(_raw_covariates(rows, key, spec.intercept)), rows.weights)
    scaling = torch.diag(1 / spread.hypot(mean))
    if spec.intercept:
        # Only an unstructured covariance is invariant to centring the covariates.
        scaling = torch.diag(1 / spread) if spec.correlated else scaling
        scaling[0] = -mean / spread * spec.correlated
        scaling[0, 0] = 1.0
    levels = len(rows.factor(argument).levels)
    term = RandomEffects(
        spec.label, setting.part, argument, levels, names, scaling, spec.intercept, spec.correlated
    )
    return [term.on(rows)]


def ridge_intercepts(spec: TermSpec, setting: TermContext) -> RidgeIntercepts:
    rows, factor, centre = setting.rows, setting.rows.factor(spec.arguments[0]), None
    if spec.slopes:
        raise ValueError(
            f'method="adam" cannot fit {spec.label}, whose covariance needs the marginal '
            "likelihood. Use the default method."
        )
    check_coefficients(len(factor.levels), spec.label)
    if spec.label in setting.averaged and len(factor.levels) <= MAX_CENTRED_LEVELS:
        shares = real(rows.weights / rows.weights.sum())
        centre = torch.bincount(whole(factor.codes), shares, len(factor.levels))
    return RidgeIntercepts(spec.label, spec.arguments[0], len(factor.levels), centre)


_LEVELS = Derived(lambda known: len(known["data"].factors[known["argument"]].levels))
_SHARED = {"label": KNOWN, "argument": ARGUMENT, "levels": _LEVELS}
SAVED = OneOf(
    "form",
    ridge=Fields(RidgeIntercepts, **_SHARED, **tensors("centre")),
    integrated=Fields(
        RandomEffects,
        **_SHARED,
        part=KNOWN,
        names=PLAIN,
        **tensors("scaling"),
        intercept=Derived(lambda known: known["spec"].intercept),
        correlated=Derived(lambda known: known["spec"].correlated),
    ),
)
