"""The translation of a formula's location terms into those of a classical regression model.

That model is a baseline: a reference model, such as a GLM or GAM, that ``compare`` fits.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Sample
from drift_formula.data.dataset import Arrays, Dataset, Factor
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import real
from drift_formula.evaluation.baselines import thin_plate
from drift_formula.formula.spec import Part, TermSpec
from drift_formula.limits import check_coefficients
from drift_formula.terms import strata
from drift_formula.terms.missing_level import learn_with_missing
from drift_formula.terms.term import Block, Term, TermContext, mean_and_sd, unpenalised

# With fewer observations per level, fixed effects for the groups would mostly fit noise.
ROWS_PER_FIXED_LEVEL = 20

# Returns some columns of a design matrix for any rows, with NaN for a missing value.
Reader = Callable[[Dataset], np.ndarray]


@dataclass(frozen=True)
class LinearStandIn(Term):
    """Standardised, unpenalised columns that replace a term that is not linear.

    A missing value is replaced by its column's mean. With ``by``, the columns are multiplied by
    that number, or by the indicator of each of its levels.
    """

    label: str
    read: Reader
    centre: Tensor
    spread: Tensor
    by: str | None
    by_columns: int

    @classmethod
    def learn(cls, label: str, read: Reader, rows: Dataset, by: str | None) -> "LinearStandIn":
        values = read(rows)
        complete = ~np.isnan(values).any(axis=1)
        centre, spread = mean_and_sd(real(values[complete]), rows.weights[complete])
        return cls(label, read, centre, spread, by, _values(by, rows).shape[1] if by else 1)

    @property
    def penalties(self) -> Tensor:
        return unpenalised(len(self.centre) * self.by_columns)

    def columns(self, rows: Dataset) -> Columns:
        values = (real(self.read(rows)) - self.centre) / self.spread
        if self.by is not None:
            values = (values[:, :, None] * real(_values(self.by, rows))[:, None]).flatten(1)
        return Columns.of(values.nan_to_num())


@dataclass(frozen=True)
class ByMainEffect(Term):
    """The numeric ``by`` of a smooth that was made linear: the constant part of its coefficient."""

    label: str
    by: str
    max_abs: float

    @property
    def penalties(self) -> Tensor:
        return unpenalised(1)

    def columns(self, rows: Dataset) -> Columns:
        return Columns.of(real(_values(self.by, rows)).nan_to_num() / self.max_abs)


def _values(name: str, rows: Dataset) -> np.ndarray:
    """Return a variable as a matrix: its numbers, or an indicator of each level (NaN if new)."""
    values = rows.variables[name]
    if not isinstance(values, Factor):
        return rows.numbers(name).reshape(len(rows), -1)
    codes = values.codes[:, None]
    return np.where(codes < 0, np.nan, codes == np.arange(len(values.levels)))


def _is_missing(name: str, rows: Dataset) -> np.ndarray:
    return np.isnan(_values(name, rows)).astype(float)


def with_linear_variables(rows: Dataset) -> Dataset:
    """Return the rows with each one-column numeric term also as a variable, for smooths to read."""
    blocks = (b for b in rows.linear["location"] if b.numeric and len(b.names) == 1)
    return replace(rows, variables={b.label: b.dense()[:, 0] for b in blocks} | rows.variables)


@dataclass
class Counterparts:
    """The classical terms that stand in for a model's location terms.

    Each kind of term names, as its ``counterpart``, the method of this class that translates it.
    Linear terms stay as they are.

    Attributes
    ----------
    sample : Sample
    penalised : bool
        Whether the baseline has smooth and random terms. If not, every term is made linear.
    scale : str
        The quantity that the baseline's terms add up to, such as the ``log mean``.
    kept : list of TermSpec
        The terms that the baseline fits as our own models do.
    smooths : list of TermSpec
        The terms that become thin plate regression splines.
    linear : list of Term
        The terms that were made linear.
    omits : list of str
        A description of each thing that the baseline leaves out or simplifies.
    """

    sample: Sample
    penalised: bool
    scale: str
    kept: list[TermSpec] = field(default_factory=list)
    smooths: list[TermSpec] = field(default_factory=list)
    linear: list[Term] = field(default_factory=list)
    omits: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        encoder = self.sample.encoder
        for term in self.part.special:
            getattr(self, term.traits.counterpart)(term)
        # LoAIR's coefficients vary by row, so its linear terms are compared with smooths.
        if self.penalised and encoder.model.adapts_coefficients:
            numbers = with_linear_variables(replace(self.sample.rows, variables={})).variables
            self.smooths += [TermSpec(name, "s", (name,)) for name in numbers]
        if not self.part.intercept:
            self.omits.append("the zero intercept")
        for name, part in encoder.formula.parts.items():
            if part.labels and name != "location":
                self.omits.append(f"{name} terms")

    @property
    def part(self) -> Part:
        return self.sample.encoder.formula.location

    def blocks(self) -> list[Block]:
        """Return the linear stand-ins and the splines, evaluated on the training rows."""
        rows = with_linear_variables(self.sample.rows)
        straight = frozenset(map(frozenset, self.part.linear))
        curved = frozenset(s.arguments[0] for s in self.smooths if s.traits.curve and s.by is None)
        generator, smooths = torch.Generator(), tuple(self.smooths)
        setting = TermContext(rows, "location", straight, curved, None, generator, special=smooths)
        splines = (
            b for spec in smooths for b in learn_with_missing(thin_plate.learn, spec, setting)
        )
        return [*(term.on(rows) for term in self.linear), *splines]

    def _add_columns(self, label: str, read: Reader, by: str | None = None) -> None:
        self.linear.append(LinearStandIn.learn(label, read, self.sample.rows, by))

    def _add_variable(self, label: str, name: str, by: str | None = None) -> None:
        """Add a variable as a linear term, with an indicator of any missing values."""
        self._add_columns(label, partial(_values, name), by)
        if _is_missing(name, self.sample.rows).any():
            self._add_columns(label, partial(_is_missing, name))

    def smooth(self, term: TermSpec) -> None:
        """Translate a curve or a surface into a spline, or else into its linear part."""
        if self.penalised:
            self.smooths.append(replace(term, shape=None))
        else:
            if term.by is not None and term.numeric_by:
                size = np.nanmax(np.abs(self.sample.rows.numbers(term.by)))
                self.linear.append(ByMainEffect(term.label, term.by, float(size) or 1.0))
            for name in term.arguments:
                self._add_variable(term.label, name, term.by)
            self.omits.append("smooth effects (made linear)")
        if term.shape:
            self.omits.append("shape constraints")

    def additive(self, term: TermSpec) -> None:
        """Translate a network into a term for each of its inputs."""
        curves = (s for s in (*self.part.special, *self.smooths) if s.traits.curve and not s.by)
        covered = {spec.arguments[0] for spec in curves}
        for name in (name for name in term.arguments if name not in covered):
            values = self.sample.rows.variables[name]
            if isinstance(values, Arrays):
                self.omits.append(f"the arrays of {name}")
            elif isinstance(values, Factor) or not self.penalised:
                self._add_variable(term.label, name)
            else:
                self.smooths.append(TermSpec(term.label, "s", (name,)))
        for lags in (x for x in term.lag_inputs if x not in (*self.part.special, *self.kept)):
            self.ridge(lags)
        self.omits.append(f"{term.label} (made {'additive' if self.penalised else 'linear'})")

    def random(self, term: TermSpec) -> None:
        """Translate random effects into random intercepts, or else into fixed effects."""
        rows, (group,) = self.sample.rows, term.arguments
        levels = len(rows.factor(group).levels)
        if term.intercept and not self.penalised:
            check_coefficients(levels, f"{term.label} in the baseline")
            if rows.weights.sum() < ROWS_PER_FIXED_LEVEL * levels:
                self.omits.append(f"{term.label} (too few rows per level for fixed effects)")
                return
        if term.slopes:
            self.omits.append(f"the slopes of {term.label}")
        if term.intercept and self.penalised:
            label = f"intercepts of {term.label}" if term.slopes else term.label
            self.kept.append(replace(term, slopes=(), label=label))
        elif term.intercept:
            self._add_variable(term.label, group)
            self.omits.append(f"{term.label} (made fixed effects)")

    def ridge(self, term: TermSpec) -> None:
        """Keep a term whose columns share a ridge penalty, or else drop that penalty."""
        if self.penalised:
            self.kept.append(term)
        else:
            self._add_variable(term.label, term.label)

    def offset(self, term: TermSpec) -> None:
        """Keep an offset if it is on the baseline's scale, or else estimate its coefficient."""
        if self.sample.encoder.model.additive_in == self.scale:
            self.kept.append(term)
        else:
            self._add_variable(term.label, term.arguments[0])
            self.omits.append(f"{term.label} (coefficient estimated)")

    def stratum_intercepts(self, term: TermSpec) -> None:
        """Translate strata into an intercept for each stratum."""
        indicators = strata.learn(replace(term, arguments=self.part.strata), self.sample.rows)
        self._add_columns(term.label, lambda rows: indicators(rows).numpy())
        if self.scale != "log hazard":  # where each stratum also gets its own baseline hazard
            self.omits.append(f"{term.label} (made a factor)")

    def constant_effect(self, term: TermSpec) -> None:
        """Replace a ``varying`` effect by its constant part, which is already a linear term."""
        self.omits.append(f"{term.label} (made constant)")

    def omitted(self, term: TermSpec) -> None:
        """Drop a term that has no classical counterpart."""
        self.omits.append(term.label)
