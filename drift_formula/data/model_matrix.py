"""The design columns of formulaic's terms, from learnt levels and contrasts."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from drift_formula import limits
from drift_formula.data.dataset import Factor, LinearBlock
from drift_formula.data.evaluate import Basis, ModelFrame
from drift_formula.data.text import FEW_VALUES
from drift_formula.exceptions import DataError
from drift_formula.formula.coding import (
    contrast_matrix,
    contrast_names,
    full_rank_products,
    transform_width,
)
from drift_formula.formula.expressions import display, parse_expression
from drift_formula.formula.spec import Part, term_label
from drift_formula.formula.spelling import quoted, shorten, suggest


@dataclass(frozen=True)
class FactorCoding:
    """A factor's training levels and its contrast. ``base`` is dummy coding's reference level.

    With ``shares``, each level's share of the rows, a new level is taken as their average.
    """

    levels: tuple[str, ...]
    contrast: str = "treatment"
    base: str | None = None
    shares: tuple[float, ...] | None = None


@dataclass(frozen=True)
class LinearTerm:
    """The columns of a term are those of its ``products``, side by side.

    A product lists expressions, each with its coding: ``number``, ``full`` (a column per level) or
    ``reduced`` (contrasts).
    """

    label: str
    names: tuple[str, ...]
    products: tuple[tuple[tuple[str, str], ...], ...]


Factors = Mapping[str, FactorCoding]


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
    """Positions in the training levels. Any other level is -1, or without ``shares`` refused."""
    values = data.factor(expression)
    codes = values.positions(coding.levels)
    if coding.shares is None and codes.min(initial=0) < 0:
        unseen = values[codes < 0].present()
        data.refuse(
            codes < 0,
            f"{display(expression)} has the level {quoted(unseen, 5)}, which the fit did not see,",
            f"The fitted levels are {quoted(coding.levels)}.{suggest(unseen[0], coding.levels)}",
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
    terms, widths = [], {}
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
        for product in products:
            parts = [_names(item, mode, data, factors) for item, mode in product]
            widths[label] = len(names) + math.prod(map(len, parts))
            if (total := sum(widths.values())) > limits.MAX_COEFFICIENTS:
                limits.check_coefficients(total, shorten(max(widths, key=widths.__getitem__)))
            # As in formulaic, the first factor varies fastest.
            names += [":".join(reversed(each)) for each in itertools.product(*reversed(parts))]
        terms.append(LinearTerm(label, tuple(names), products))
    return tuple(terms)


def _names(expression: str, mode: str, data: ModelFrame, factors: Factors) -> list[str]:
    name = display(expression)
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
    numeric = any(mode == "number" for _, mode in items)
    return LinearBlock(term.label, term.names, values, None, numeric)


def _single(
    term: LinearTerm, expression: str, mode: str, data: ModelFrame, factors: Factors
) -> LinearBlock:
    names = tuple(_names(expression, mode, data, factors))
    if mode == "number":
        value = data.value(expression)
        values = value.values if isinstance(value, Basis) else data.numbers(expression)[:, None]
        return LinearBlock(term.label, names, values, None, True)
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
