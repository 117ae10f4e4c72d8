"""The functions of the covariates that the weights of a correction may balance."""

import math
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Factor
from drift_formula.engine.design.layout import IndexedTerm, written_part
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.device import REAL, real, whole
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.spec import TermSpec
from drift_formula.terms.deep import Deep
from drift_formula.terms.inputs import coarse_quantile_scale, positions
from drift_formula.terms.term import Term

# The columns of a curve that are balanced beyond its edf. With two, contrasts along waves, bumps
# and steps have 92% to 98% coverage. More only widen the intervals and roughen the curves.
_SPARE = 2
_WIDEST = 500  # columns of one term. The levels of a larger factor are too small to balance singly
_DEGREE = 4  # of the polynomials of a network's input that is not set
_MOST_PAIRED = 12  # inputs whose products are included, which makes 66


class _Block(NamedTuple):
    """The function that gives some columns, and another for rows that were not trained on."""

    columns: Callable[[Dataset], Columns]
    required: bool
    of_new_rows: Callable[[Dataset], Columns] | None = None


@dataclass(frozen=True)
class Regressors:
    """Columns that can be evaluated on any rows, with their values on the ``training`` rows.

    The ``required`` ones are always balanced. They describe the effect of a number that is set, and
    are less smooth than the fitted effect, so that they can undo its shrinkage.
    """

    blocks: tuple[_Block, ...]
    training: DesignMatrix
    required: np.ndarray

    @classmethod
    def of(
        cls, fit: FittedModel, levels: Collection[str], numbers: Collection[str]
    ) -> "Regressors":
        """Return those of a model in which the factors ``levels`` and the ``numbers`` are set."""
        blocks = (*_of_terms(fit, {*levels}, {*numbers}), *_of_inputs(fit, {*levels}, {*numbers}))
        columns = [block.columns(fit.sample.rows) for block in blocks]
        required = np.repeat([block.required for block in blocks], [c.width for c in columns])
        return cls(blocks, _matrix(columns, len(fit.sample.rows)), required.astype(bool))

    def on(self, rows: Dataset, is_training: bool) -> DesignMatrix:
        """Return the columns of some rows, which may be training rows with changed covariates."""
        each = (b.columns if is_training else b.of_new_rows or b.columns for b in self.blocks)
        return _matrix([columns(rows) for columns in each], len(rows))


def _matrix(columns: list[Columns], count: int) -> DesignMatrix:
    return DesignMatrix.of(columns, torch.zeros(count, dtype=REAL))


def _specified_terms(fit: FittedModel) -> Iterator[tuple[IndexedTerm[Term], TermSpec]]:
    """Yield each distinct term but the intercepts, with its entry in the formula."""
    for placed in {id(p.term) if not p.term.trained else p.label: p for p in fit.layout}.values():
        part, label = fit.encoder.parts[written_part(placed.part)], placed.term.label
        yield from ((placed, s) for s in part.with_selected([label]).terms if s.label == label)


def _of_terms(fit: FittedModel, levels: set[str], numbers: set[str]) -> Iterator[_Block]:
    """Yield the columns of the model's own terms."""
    for placed, spec in _specified_terms(fit):
        term, read = placed.term, {*_read(fit, spec)}
        if isinstance(term, Deep):
            # The control of a term that is not set could be a function of what is.
            written = fit.encoder.parts[written_part(placed.part)].terms
            moved = {s.label for s in written if (levels | numbers) & {*_read(fit, s)}}
            both = term, replace(term, training_rows=None)
            own, new = (partial(_controls, each, moved) for each in both)
            yield _Block(own, True, new)
            own, new = (partial(_some_columns, t, torch.arange(term.width) == 0) for t in both)
            yield _Block(own, False, new)
            continue
        # A shape constraint is the user's own assumption, which a correction must not undo.
        shaped = bool(read & numbers and len(term.constraints))
        if term.random or term.varies or shaped or read <= levels or term.width > _WIDEST:
            continue
        kept = torch.ones(term.width, dtype=torch.bool)
        if term.curved:
            edf = fit.edf[placed.span].nan_to_num()
            count = math.ceil(float(edf.sum())) + _SPARE * term.dimensions
            kept[edf.argsort(descending=True, stable=True)[count:]] = False
        yield _Block(partial(_some_columns, term, kept), bool(read & numbers))


def _some_columns(term: Term, kept: Tensor, rows: Dataset) -> Columns:
    return term.columns(rows).select(kept)


def _read(fit: FittedModel, spec: TermSpec) -> tuple[str, ...]:
    return fit.encoder.reads(*spec.expressions)


def _controls(term: Deep, labels: set[str], rows: Dataset) -> Columns:
    return Columns.of(term.training_controls(rows, labels))


def _of_inputs(fit: FittedModel, levels: set[str], numbers: set[str]) -> Iterator[_Block]:
    """Yield polynomials of the inputs of networks and of flows, which have no columns to use."""
    encoder, rows, scales = fit.encoder, fit.sample.rows, {}
    free = (s for s in encoder.special if s.traits.view == "profile" or s.traits.reshapes)
    for name in dict.fromkeys(x for spec in free for x in spec.arguments):
        values, read = rows.variables[name], {*encoder.reads(name)}
        if isinstance(values, Factor) and len(values.levels) <= _WIDEST and not read <= levels:
            yield _Block(partial(_dummies, name), False)
        elif isinstance(values, np.ndarray) and not read <= levels:
            scales[name], moved = coarse_quantile_scale(values, rows.weights), bool(read & numbers)
            # The bias of a series is negligible if its length grows faster than n^(1/5).
            degree = math.ceil(1.3 * len(rows) ** (1 / 4)) if moved else _DEGREE
            yield _Block(partial(_polynomials, name, scales[name], min(degree, 16)), moved)
    if 1 < len(scales) <= _MOST_PAIRED:
        yield _Block(partial(_products, scales), False)


def _dummies(name: str, rows: Dataset) -> Columns:
    return Columns.dummies(whole(rows.factor(name).codes), len(rows.factor(name).levels))


def _line(name: str, scale: QuantileScale, rows: Dataset) -> Tensor:
    return scale.standardise(real(rows.numbers(name))).clamp(*scale.ends).nan_to_num()


def _polynomials(name: str, scale: QuantileScale, degree: int, rows: Dataset) -> Columns:
    """Return the standardised values, and Legendre polynomials of their quantile positions."""
    centred = 2 * positions(scale, rows.numbers(name)).nan_to_num(0.5).clamp(0, 1) - 1
    table = real(np.polynomial.legendre.legvander(centred.numpy(), degree)[:, 2:])
    return Columns.of(torch.column_stack([_line(name, scale, rows), table]))


def _products(scales: dict[str, QuantileScale], rows: Dataset) -> Columns:
    lines = (_line(name, scale, rows) for name, scale in scales.items())
    return Columns.of(torch.stack([a * b for a, b in combinations(lines, 2)]).T)
