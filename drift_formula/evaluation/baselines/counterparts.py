"""A formula's location terms as the columns and penalties of a classical model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
from scipy.linalg import block_diag

from drift_formula.data import Sample
from drift_formula.data.arrays import Arrays
from drift_formula.data.dataset import Dataset, Factor
from drift_formula.engine.optimise.linear_algebra import independent_by_gram
from drift_formula.evaluation.baselines import splines
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.spec import Part, TermSpec
from drift_formula.limits import check_coefficients

BASIS_SIZE = 10
ROWS_PER_FIXED_LEVEL = 20

Column = Callable[[Dataset], np.ndarray]


@dataclass(frozen=True)
class Block:
    """Some of a term's columns. ``penalties`` has one diagonal penalty a row.

    The effect of a ``centred`` block is shown with mean 0, as our own numeric terms' are.
    """

    label: str
    columns: Column
    penalties: np.ndarray
    centred: bool = False


@dataclass(frozen=True)
class Design:
    """Columns centred on the training rows, without an intercept and without aliased columns."""

    blocks: tuple[Block, ...]
    offsets: tuple[str, ...]
    omits: tuple[str, ...]
    centre: np.ndarray
    spread: np.ndarray
    kept: np.ndarray
    penalties: np.ndarray

    @classmethod
    def learn(cls, sample: Sample, penalised: bool, scale: str) -> "Design":
        """For a baseline whose terms add up to ``scale``. Unless ``penalised``, all are linear."""
        rows, encoder = sample.rows, sample.encoder
        reader = _Reader(encoder.formula.location, rows, encoder.model, penalised, scale)
        reader.read()
        reader.omits += [
            f"{name} terms"
            for name, part in encoder.formula.parts.items()
            if part.labels and name != "location"
        ]
        columns = _stack(reader.blocks, rows)
        penalties = block_diag(np.empty((0, 0)), *(block.penalties for block in reader.blocks))
        penalties = penalties[penalties.any(axis=1)]
        free = ~penalties.any(axis=0)
        centre = np.average(columns, axis=0, weights=rows.weights)
        spread = np.where(free, columns.std(axis=0), 1.0)
        varies = ~free | (spread > 1e-13 * np.abs(centre))
        spread[~varies] = np.inf
        kept = ~free
        standardised = (columns[:, free] - centre[free]) / spread[free]
        kept[free] = independent_by_gram(standardised.T @ standardised / len(rows))
        read = tuple(reader.blocks), tuple(reader.offsets), tuple(reader.omits)
        return cls(*read, centre, spread, kept, penalties[:, kept])

    def matrix(self, rows: Dataset) -> np.ndarray:
        return ((_stack(self.blocks, rows) - self.centre) / self.spread)[:, self.kept]

    def offset(self, rows: Dataset) -> np.ndarray:
        return sum((_values(name, rows) for name in self.offsets), np.zeros(len(rows)))

    def term_matrix(self, label: str, rows: Dataset) -> np.ndarray:
        """The columns of a term's effect, with zeros in every other term's."""
        columns, start = np.zeros((len(rows), len(self.centre))), 0
        for block in self.blocks:
            span = slice(start, start := start + block.penalties.shape[1])
            if block.label == label:
                columns[:, span] = block.columns(rows) - block.centred * self.centre[span]
        return (columns / self.spread)[:, self.kept]


@dataclass(frozen=True)
class Effects:
    """The coefficients of a design's columns, on the baseline's own scale."""

    design: Design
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
    """``predict`` gives the rows' distribution, and ``omits`` says what was left out.

    Where there is one, ``predict_uncertain`` includes the uncertainty of the estimates.
    """

    predict: Callable[[Dataset], Any]
    effects: Effects | None
    omits: tuple[str, ...] = ()
    predict_uncertain: Callable[[Dataset], Any] | None = None


def variances(matrix: np.ndarray, covariance: np.ndarray) -> np.ndarray:
    """The diagonal of ``X V X'``."""
    return np.maximum(np.sum(matrix @ covariance * matrix, axis=1), 0)


def _stack(blocks: Sequence[Block], rows: Dataset) -> np.ndarray:
    return np.hstack([np.empty((len(rows), 0)), *(block.columns(rows) for block in blocks)])


def _values(name: str, rows: Dataset) -> np.ndarray:
    """A special term's variable: its numbers, or a dummy for each level."""
    values = rows.variables[name]
    if isinstance(values, Factor):
        return np.equal.outer(values.codes, np.arange(len(values.levels))).astype(float)
    return rows.numbers(name)


def _as_matrix(name: str, rows: Dataset) -> np.ndarray:
    return _values(name, rows).reshape(len(rows), -1)


def _linear(label: str, rows: Dataset) -> np.ndarray:
    return next(block for block in rows.linear["location"] if block.label == label).dense()


@dataclass
class _Reader:
    """Collects each term's counterpart, and in words what the counterpart leaves out."""

    part: Part
    rows: Dataset
    model: ModelSpec
    penalised: bool
    scale: str
    blocks: list[Block] = field(default_factory=list)
    offsets: list[str] = field(default_factory=list)
    omits: list[str] = field(default_factory=list)

    def read(self) -> None:
        smooth_lines = self.penalised and self.model.adapts_coefficients  # LoAIR's lines bend too
        for block in self.rows.linear["location"]:
            columns = partial(_linear, block.label)
            if smooth_lines and block.numeric and len(block.names) == 1:
                self.add_spline(TermSpec(block.label, "s", (block.label,)), [columns])
            else:
                self.add_columns(block.label, columns, centred=block.numeric)
        for term in self.part.special:
            getattr(self, term.traits.counterpart)(term)
        self.omits += ["the zero intercept"] * (not self.part.intercept)

    def add_columns(
        self, label: str, columns: Column, ridge: bool = False, centred: bool = False
    ) -> None:
        width = columns(self.rows).shape[1]
        self.blocks.append(Block(label, columns, np.ones((int(ridge), width)), centred))

    def add_spline(self, term: TermSpec, inputs: Sequence[Column]) -> None:
        """A spline or tensor product, for each level of ``by``, or their straight-line part."""
        count = len(inputs)
        sizes = term.k or (BASIS_SIZE,) * count
        margins = [
            splines.cyclic(period, size)
            if period and self.penalised
            else splines.thin_plate(column(self.rows)[:, 0], size if self.penalised else 2)
            for column, period, size in zip(
                inputs, term.period or (None,) * count, sizes, strict=True
            )
        ]
        by = None if term.by is None else self.rows.variables[term.by]
        for level in range(len(by.levels) if isinstance(by, Factor) else 1):
            self.blocks.append(self._spline(term, inputs, margins, level))

    def _spline(
        self, term: TermSpec, inputs: Sequence[Column], margins: list[splines.Margin], level: int
    ) -> Block:
        def tensor(rows: Dataset) -> np.ndarray:
            basis = splines.tensor_columns(margins, [column(rows)[:, 0] for column in inputs])
            return (
                basis
                if term.by is None
                else basis * np.nan_to_num(_as_matrix(term.by, rows)[:, [level]])
            )

        positions = splines.tensor_positions(margins)
        penalties = np.stack([m.penalty[at] for m, at in zip(margins, positions, strict=True)])
        order = np.count_nonzero(positions, axis=0)
        lower = order == 0
        if term.numeric_by:  # the constant is the effect of `by`, unless another term holds that
            first = next(t for t in self.part.special if t.numeric_by and t.by == term.by)
            lower &= term != first or (term.by,) in self.part.linear or self._has_curve(term.by)
        for name, at, penalty in zip(term.arguments, positions, penalties, strict=True):
            main = (order == 1) & (at > 0) & (term.by is None)
            if len(margins) > 1 and self._has_curve(name):
                lower |= main
            elif term in self.part.special and (name,) in self.part.linear:
                lower |= main & (penalty == 0)
        own = ~lower & (self.penalised | (order < 2))

        # As in our own models, a smooth is orthogonal to the lower-order terms listed beside it.
        weighted = tensor(self.rows) * np.sqrt(self.rows.weights)[:, None]
        change = np.eye(len(order))[:, own]
        change[lower] = -np.linalg.lstsq(weighted[:, lower], weighted[:, own], rcond=1e-8)[0]
        return Block(term.label, lambda rows: tensor(rows) @ change, penalties[:, own])

    def _has_curve(self, name: str | None) -> bool:
        return any(
            term.traits.curve and term.arguments == (name,) and term.by is None
            for term in self.part.special
        )

    def number(self, label: str, name: str) -> Column:
        """At its mean where it is missing, which a column of its own then marks."""
        values = self.rows.numbers(name)
        if not (seen := ~np.isnan(values)).all():
            self.add_columns(label, lambda rows: 1.0 * np.isnan(_as_matrix(name, rows)))
        mean = np.average(values[seen], weights=self.rows.weights[seen])
        return lambda rows: np.nan_to_num(_as_matrix(name, rows), nan=mean)

    def smooth(self, term: TermSpec) -> None:
        self.add_spline(term, [self.number(term.label, name) for name in term.arguments])
        if not self.penalised:
            self.omits.append("smooth effects (made linear)")
        self.omits += ["the shapes of curves"] * bool(term.shape)

    def additive(self, term: TermSpec) -> None:
        for name in term.arguments:
            column = partial(_as_matrix, name)
            if isinstance(self.rows.variables[name], Arrays):
                self.omits.append(f"the arrays of {name}")
            elif isinstance(self.rows.variables[name], Factor):
                self.add_columns(term.label, column)
            elif not self._has_curve(name):
                self.add_spline(TermSpec(term.label, "s", (name,)), [self.number(term.label, name)])
        how = "additive" if self.penalised else "linear"
        self.omits.append(f"{term.label} (made {how})")

    def omitted(self, term: TermSpec) -> None:
        self.omits.append(term.label)

    def random(self, term: TermSpec) -> None:
        dummies = partial(_as_matrix, term.arguments[0])
        self.omits += [f"the slopes of {term.label}"] * bool(term.slopes)
        if not term.intercept:
            return None
        check_coefficients(
            len(self.rows.factor(term.arguments[0]).levels), f"{term.label} in the baseline"
        )
        if self.penalised:
            return self.add_columns(term.label, dummies, ridge=True)
        shares = np.average(dummies(self.rows), axis=0, weights=self.rows.weights)
        if self.rows.weights.sum() < ROWS_PER_FIXED_LEVEL * len(shares):
            self.omits[:] = [each for each in self.omits if not each.endswith(term.label)]
            return self.omits.append(f"{term.label} (too few rows a level for fixed effects)")

        def average_if_unseen(rows: Dataset) -> np.ndarray:
            columns = dummies(rows)
            return np.where(columns.any(axis=1, keepdims=True), columns - shares, 0)

        self.add_columns(term.label, average_if_unseen)
        return self.omits.append(f"{term.label} (made fixed effects)")

    def ridge(self, term: TermSpec) -> None:
        self.add_columns(term.label, partial(_as_matrix, term.label), self.penalised)

    def shift(self, term: TermSpec) -> None:
        if self.model.additive_in == self.scale:
            self.offsets.append(term.arguments[0])
        else:
            self.add_columns(term.label, partial(_as_matrix, term.arguments[0]))
            self.omits.append(f"{term.label} (coefficient estimated)")

    def constant(self, term: TermSpec) -> None:
        self.omits.append(f"{term.label} (made constant)")

    def factors(self, term: TermSpec) -> None:
        if self.scale != "log hazard":  # where each stratum has a baseline hazard instead
            for name in term.arguments:
                self.add_columns(term.label, partial(_as_matrix, name))
            self.omits.append(f"{term.label} (made a factor)")
