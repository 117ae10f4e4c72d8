"""The design columns of formulaic's terms, from learnt levels and contrasts."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from drift_formula import limits
from drift_formula.data.dataset import Factor, LinearBlock
from drift_formula.data.evaluate import MISSING_LEVEL, Basis, ModelFrame
from drift_formula.data.text import FEW_VALUES
from drift_formula.exceptions import DataError
from drift_formula.formula.coding import (
    contrast_matrix,
    contrast_names,
    full_rank_products,
    transform_width,
)
from drift_formula.formula.expressions import display, parse_expression, quote
from drift_formula.formula.spec import Part, term_label
from drift_formula.formula.spelling import quoted, shorten, suggest


@dataclass(frozen=True)
class FactorCoding:
    """A factor's training levels and its contrast. ``base`` is dummy coding's reference level.

    With ``shares``, each level's share of the rows, a missing value that training did not have is
    taken as their average, and so is any new level unless the factor is ``closed``.
    """

    levels: tuple[str, ...]
    contrast: str = "treatment"
    base: str | None = None
    shares: tuple[float, ...] | None = None
    closed: bool = True

    def refuses(self, values: Factor) -> np.ndarray:
        """Marks the rows whose level can be given no effect."""
        known = (*self.levels, *[MISSING_LEVEL] * (self.shares is not None))
        return (values.positions(tuple(dict.fromkeys(known))) < 0) & self.closed


@dataclass(frozen=True)
class LinearTerm:
    """The columns of a term are those of its ``products``, side by side.

    A product lists expressions, each with its coding: ``number``, ``full`` (a column per level) or
    ``reduced`` (contrasts). A number that may be missing is then at its mean, and ``missing``
    codes that it is.
    """

    label: str
    names: tuple[str, ...]
    products: tuple[tuple[tuple[str, str], ...], ...]


Factors = Mapping[str, FactorCoding]
LEVEL_MODES = ("full", "reduced")
Product = tuple[tuple[str, str], ...]


def learn_factor(expression: str, values: Factor) -> FactorCoding:
    """The levels that occur. A reference level that does not occur gives way to the default."""
    levels = values.present()
    if values.contrast == "poly" and len(levels) > limits.MAX_DEGREE:
        raise DataError(
            f"{expression} has more levels than contr.poly's limit, {limits.MAX_DEGREE}."
        )
    if values.contrast not in ("treatment", "SAS"):
        return FactorCoding(levels, values.contrast)
    default = levels[-1 if values.contrast == "SAS" else 0]
    return FactorCoding(levels, base=values.base if values.base in levels else default)


def level_codes(expression: str, data: ModelFrame, coding: FactorCoding) -> np.ndarray:
    """Positions in the training levels. Any other level is -1, unless it is refused."""
    values = data.factor(expression)
    codes = values.positions(coding.levels)
    if codes.min(initial=0) < 0 and (refused := coding.refuses(values)).any():
        unseen = values[refused].present()
        hint = suggest(unseen[0], coding.levels)
        if len(coding.levels) == 1:
            hint = f" With one level it has no effect to estimate: write - {display(expression)}."
        data.refuse(
            refused,
            f"{display(expression)} has the level {quoted(unseen, 5)}, which the fit did not see,",
            f"The fitted levels are {quoted(coding.levels)}.{hint}",
        )
    return codes


def learn_terms(
    part: Part, data: ModelFrame, factors: dict[str, FactorCoding]
) -> tuple[LinearTerm, ...]:
    """Each term's coding and column names. The factors met are added to ``factors``."""
    expressions = dict.fromkeys(itertools.chain(*part.linear))
    sizes = [(transform_width(parse_expression(x), data.context), x) for x in expressions]
    if sizes:
        limits.check_coefficients(sum(size for size, _ in sizes), shorten(max(sizes)[1]))
    categorical = set()
    for expression in expressions:
        if isinstance(values := data.value(expression), Factor):
            categorical.add(expression)
            factors[expression] = learn_factor(expression, values)
            count = len(factors[expression].levels)
            limits.check_coefficients(count - 1, f"{display(expression)} ({count:,} levels)")
            if len(factors[expression].levels) == len(data.kept) > FEW_VALUES:
                raise DataError(
                    f"{display(expression)} has another level in each of the {len(data.kept):,} "
                    "rows, so it would fit them exactly. If it is an identifier, leave it out."
                )
            if values.contrast == "poly" and data.lacking(expression).any():
                raise DataError(f"{expression} has missing values, which are in no order.")
    terms, widths, marked = [], {}, set[frozenset[Any]]()
    found = full_rank_products(part.linear, categorical, part.intercept)
    for term, ranked in zip(part.linear, found, strict=True):
        label, names = term_label(term), list[str]()
        products = tuple(
            tuple(
                (item, ("reduced" if reduced else "full") if item in categorical else "number")
                for item, reduced in product
            )
            for product in ranked
        )
        products += tuple(gap for each in products for gap in _gap_products(each, data, marked))
        for product in products:
            parts = [_names(item, mode, data, factors) for item, mode in product]
            widths[label] = len(names) + math.prod(map(len, parts))
            if (total := sum(widths.values())) > limits.MAX_COEFFICIENTS:
                limits.check_coefficients(total, shorten(max(widths, key=widths.__getitem__)))
            # As in formulaic, the first factor varies fastest.
            names += [":".join(reversed(each)) for each in itertools.product(*reversed(parts))]
        terms.append(LinearTerm(label, tuple(names), products))
    return tuple(terms)


def _gap_products(
    product: Product, data: ModelFrame, marked: set[frozenset[Any]]
) -> Iterator[Product]:
    """The product for each set of its numbers that some rows lack together.

    ``x`` and ``I(x**2)`` lack the same rows, so those that are ``marked`` get no second column.
    """
    gaps = {x: rows for x, mode in product if mode == "number" and (rows := data.lacking(x)).any()}
    for count in range(1, len(gaps) + 1):
        for chosen in itertools.combinations(gaps, count):
            rows = np.logical_and.reduce([gaps[x] for x in chosen])
            columns = (
                name for name in data.table.reads(*chosen) if data.lacking(quote(name)).any()
            )
            key = frozenset([*columns, *(item for item in product if item[0] not in chosen)])
            if rows.any() and key not in marked:
                marked.add(key)
                yield tuple((x, "missing" if x in chosen else mode) for x, mode in product)


def learn_means(terms: Iterable[LinearTerm], data: ModelFrame, weights: np.ndarray) -> None:
    """Add to the table's states the mean at which each number stands where it is missing."""
    items = {item for term in terms for product in term.products for item in product}
    for expression in sorted(x for x, mode in items if mode == "number"):
        seen = ~data.lacking(expression)
        if not seen.any():
            raise DataError(f"No row has all the columns of {expression}.")
        mean = np.average(_numbers(expression, data)[seen], axis=0, weights=weights[seen])
        data.table.states[f"mean({expression})"] = {"mean": tuple(mean.tolist())}


def _numbers(expression: str, data: ModelFrame) -> np.ndarray:
    value = data.value(expression)
    return value.values if isinstance(value, Basis) else data.numbers(expression)[:, None]


def _names(expression: str, mode: str, data: ModelFrame, factors: Factors) -> list[str]:
    name = display(expression)
    if mode == "missing":
        return [f"{name}[{MISSING_LEVEL}]"]
    if mode == "number":
        value = data.value(expression)
        return [f"{name}[{end}]" for end in value.suffixes] if isinstance(value, Basis) else [name]
    coding = factors[expression]
    if mode == "full":
        return [f"{name}[{level}]" for level in coding.levels]
    return contrast_names(name, coding.contrast, coding.levels, coding.base)


def encode_block(term: LinearTerm, data: ModelFrame, factors: Factors) -> LinearBlock:
    """A term's columns on the kept rows."""
    items = [item for product in term.products for item in product]
    if len(items) == 1:
        return _single(term, *items[0], data, factors)
    limits.check_cells(len(data.kept), len(term.names), shorten(term.label))
    values, start = np.empty((len(data.kept), len(term.names))), 0
    for product in term.products:
        blocks = [_single(term, expression, mode, data, factors) for expression, mode in product]
        width = math.prod(len(block.names) for block in blocks)
        if width:
            columns = blocks[0].dense()
            for block in blocks[1:]:
                outer = block.dense()[:, :, None] * columns[:, None, :]
                columns = outer.reshape(len(outer), outer.shape[1] * outer.shape[2])
            values[:, start : start + width] = columns
        start += width
    numeric = any(mode not in LEVEL_MODES for _, mode in items)
    return LinearBlock(term.label, term.names, values, None, numeric)


def _single(
    term: LinearTerm, expression: str, mode: str, data: ModelFrame, factors: Factors
) -> LinearBlock:
    names = tuple(_names(expression, mode, data, factors))
    if mode == "number":
        values = _numbers(expression, data)
        if (lacking := data.lacking(expression)).any():
            values = np.where(
                lacking[:, None], data.table.states[f"mean({expression})"]["mean"], values
            )
        return LinearBlock(term.label, names, values, None, True)
    if mode == "missing":
        return LinearBlock(term.label, names, 1.0 * data.lacking(expression)[:, None], None, True)
    coding = factors[expression]
    codes = level_codes(expression, data, coding)
    if coding.shares is None or codes.min(initial=0) >= 0:
        return _of_levels(term.label, names, mode, coding, codes)
    each = _of_levels(term.label, names, mode, coding, np.arange(len(coding.levels))).dense()
    values = np.vstack([each, np.array(coding.shares) @ each])
    return LinearBlock(term.label, names, values, codes % len(values), False)


def _of_levels(
    label: str, names: tuple[str, ...], mode: str, coding: FactorCoding, codes: np.ndarray
) -> LinearBlock:
    if mode == "full":
        return LinearBlock(label, names, None, codes, False)
    if coding.base is None:
        matrix = contrast_matrix(coding.contrast, len(coding.levels))
        return LinearBlock(label, names, matrix, codes, False)
    base, positions = coding.levels.index(coding.base), np.arange(len(coding.levels))
    column = np.where(positions == base, -1, positions - (positions > base))
    return LinearBlock(label, names, None, column[codes], False)
