"""Learn how factors and terms are coded, and build the design columns of the linear terms."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from drift_formula import limits
from drift_formula.data.columns import FEW_VALUES
from drift_formula.data.dataset import Factor, LinearBlock
from drift_formula.data.model_frame import MISSING_LEVEL, Basis, ModelFrame
from drift_formula.data.specification import Specification
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.expressions import display, factor_source, parse_expression, quote
from drift_formula.formula.functions import (
    contrast_matrix,
    contrast_names,
    full_rank_products,
    transform_width,
)
from drift_formula.formula.spec import Part, term_label
from drift_formula.formula.spelling import listing, quoted, shorten, suggest


@dataclass(frozen=True)
class FactorCoding:
    """How a factor is coded, as learnt from the training rows.

    Attributes
    ----------
    levels : tuple of str
    contrast : str
    base : str, optional
        The reference level of treatment coding.
    shares : tuple of float, optional
        Each level's weighted proportion of the rows. If given, a missing value that training did
        not see is predicted as the weighted average of the levels.
    closed : bool
        Whether a new level is an error. If not, it too is predicted as that average.
    """

    levels: tuple[str, ...]
    contrast: str = "treatment"
    base: str | None = None
    shares: tuple[float, ...] | None = None
    closed: bool = True

    def refuses(self, values: Factor) -> np.ndarray:
        """Return a mask of the rows whose level is new, and cannot be predicted."""
        known = self.levels if self.shares is None else (*self.levels, MISSING_LEVEL)
        return (values.positions(tuple(dict.fromkeys(known))) < 0) & self.closed


@dataclass(frozen=True)
class LinearTerm:
    """A linear term, whose design columns are those of its ``products`` side by side.

    A product lists expressions, each with its coding: ``number``, ``full`` (a column per level),
    ``reduced`` (contrasts) or ``missing`` (an indicator that the number is missing). A missing
    number is replaced by its training mean.
    """

    label: str
    names: tuple[str, ...]
    products: tuple[tuple[tuple[str, str], ...], ...]


Factors = Mapping[str, FactorCoding]
LEVEL_MODES = ("full", "reduced")
Product = tuple[tuple[str, str], ...]


def learn_factor(expression: str, values: Factor) -> FactorCoding:
    """Learn a factor's coding. If its reference level does not occur, the default is used."""
    levels = values.present()
    if values.contrast == "poly" and len(levels) > limits.MAX_DEGREE:
        raise DataError(
            f"{expression} has more levels than contr.poly's limit, {limits.MAX_DEGREE}. Use "
            f"another contrast, or a smooth term of its numeric scores."
        )
    if values.contrast not in ("treatment", "SAS"):
        return FactorCoding(levels, values.contrast)
    default = levels[-1 if values.contrast == "SAS" else 0]
    return FactorCoding(levels, base=values.base if values.base in levels else default)


def level_codes(expression: str, data: ModelFrame, coding: FactorCoding) -> np.ndarray:
    """Return positions in the training levels. A new level is -1, or raises if ``closed``."""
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
    """Learn the coding and column names of a part's linear terms, and add to ``factors``."""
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
                    f"{display(expression)} has a different level in each of the "
                    f"{len(data.kept):,} rows, so it would fit them exactly. If it is an "
                    f"identifier, leave it out."
                )
            if values.contrast == "poly" and data.missing_rows(expression).any():
                raise DataError(
                    f"{expression} has missing values, which have no place in the order that "
                    f"contr.poly needs. Use another contrast, or drop those rows."
                )
    terms, widths, indicated = [], {}, set[frozenset[Any]]()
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
        products += tuple(
            indicator
            for each in products
            for indicator in _missing_indicators(each, data, indicated)
        )
        for product in products:
            parts = [_column_names(item, mode, data, factors) for item, mode in product]
            widths[label] = len(names) + math.prod(map(len, parts))
            if (total := sum(widths.values())) > limits.MAX_COEFFICIENTS:
                limits.check_coefficients(total, shorten(max(widths, key=widths.__getitem__)))
            # As in formulaic, the first factor varies fastest.
            names += [":".join(reversed(each)) for each in itertools.product(*reversed(parts))]
        terms.append(LinearTerm(label, tuple(names), products))
    return tuple(terms)


def _missing_indicators(
    product: Product, data: ModelFrame, indicated: set[frozenset[Any]]
) -> Iterator[Product]:
    """Yield a missingness indicator for each subset of a product's numbers missing together.

    ``x`` and ``I(x**2)`` are missing in the same rows, so ``indicated`` records the indicators that
    already exist.
    """
    missing = {
        x: rows for x, mode in product if mode == "number" and (rows := data.missing_rows(x)).any()
    }
    for count in range(1, len(missing) + 1):
        for chosen in itertools.combinations(missing, count):
            rows = np.logical_and.reduce([missing[x] for x in chosen])
            columns = (
                name for name in data.table.reads(*chosen) if data.missing_rows(quote(name)).any()
            )
            key = frozenset([*columns, *(item for item in product if item[0] not in chosen)])
            if rows.any() and key not in indicated:
                indicated.add(key)
                yield tuple((x, "missing" if x in chosen else mode) for x, mode in product)


def learn_means(terms: Iterable[LinearTerm], data: ModelFrame, weights: np.ndarray) -> None:
    """Store in the table's states the weighted mean that replaces each missing number."""
    items = {item for term in terms for product in term.products for item in product}
    for expression in sorted(x for x, mode in items if mode == "number"):
        if mean_state(expression) in data.table.states:  # from all rows of a Dask frame
            continue
        seen = ~data.missing_rows(expression)
        if not seen.any():
            raise DataError(f"No row has all the columns of {expression}. Remove that term.")
        mean = np.average(number_columns(expression, data)[seen], axis=0, weights=weights[seen])
        data.table.states[mean_state(expression)] = {"mean": tuple(mean.tolist())}


def mean_state(expression: str) -> str:
    """Return the key of the state that holds a number's mean."""
    return f"mean({expression})"


def number_columns(expression: str, data: ModelFrame) -> np.ndarray:
    value = data.value(expression)
    return value.values if isinstance(value, Basis) else data.numbers(expression)[:, None]


def _column_names(expression: str, mode: str, data: ModelFrame, factors: Factors) -> list[str]:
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
    """Return a linear term's design columns for the kept rows."""
    items = [item for product in term.products for item in product]
    if len(items) == 1:
        return _single_block(term, *items[0], data, factors)
    limits.check_cells(len(data.kept), len(term.names), shorten(term.label))
    values, start = np.empty((len(data.kept), len(term.names))), 0
    for product in term.products:
        blocks = [
            _single_block(term, expression, mode, data, factors) for expression, mode in product
        ]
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


def _single_block(
    term: LinearTerm, expression: str, mode: str, data: ModelFrame, factors: Factors
) -> LinearBlock:
    alone = term.products == (((expression, mode),),)
    names = term.names if alone else tuple(_column_names(expression, mode, data, factors))
    if mode == "number":
        values = number_columns(expression, data)
        if (missing_rows := data.missing_rows(expression)).any():
            values = np.where(
                missing_rows[:, None], data.table.states[mean_state(expression)]["mean"], values
            )
        return LinearBlock(term.label, names, values, None, True)
    if mode == "missing":
        return LinearBlock(
            term.label, names, 1.0 * data.missing_rows(expression)[:, None], None, True
        )
    coding = factors[expression]
    codes = level_codes(expression, data, coding)
    if coding.shares is None or codes.min(initial=0) >= 0:
        return _factor_block(term.label, names, mode, coding, codes)
    each = _factor_block(term.label, names, mode, coding, np.arange(len(coding.levels))).dense()
    values = np.vstack([each, np.array(coding.shares) @ each])
    return LinearBlock(term.label, names, values, codes % len(values), False)


def _factor_block(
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


def learn_variables(
    specification: Specification, data: ModelFrame, factors: dict[str, FactorCoding]
) -> dict[str, str]:
    """Learn the kind of each argument of a special term, and add to ``factors``."""
    variables: dict[str, str] = {}
    for spec in (spec for spec in specification.special if not spec.lags):
        for expression in spec.expressions:
            if specification.array_column(expression):
                variables[expression] = "array"
                continue
            grouping = expression in spec.grouping
            if not grouping and not isinstance(data.value(expression), Factor):
                variables[expression] = "number"
                continue
            factors[expression] = coding = learn_factor(expression, data.factor(expression))
            has_missing_level = data.keeps_missing and coding.levels[-1] == MISSING_LEVEL
            if grouping or spec.traits.reads == "either":
                variables.setdefault(expression, "factor")
            elif spec.traits.reads == "indicators" and len(coding.levels) <= 2 + has_missing_level:
                variables[expression] = "indicator"
            else:
                raise DataError(
                    f"{spec.label} needs numbers, but {display(expression)} holds the levels "
                    f"{quoted(coding.levels, 4)}. Use a factor as an ordinary term, in re(g), or "
                    f"in by=g."
                )
    return variables


def warn_of_new_levels(expressions: Iterable[str], data: ModelFrame, factors: Factors) -> None:
    """Warn of new levels that are predicted as the average of the training levels."""
    found = {}
    for expression in dict.fromkeys(expressions):
        if (coding := factors.get(expression)) and not coding.closed:
            values = data.factor(expression)
            known = (*coding.levels, MISSING_LEVEL) if data.keeps_missing else coding.levels
            if new := values[values.positions(known) < 0].present():
                found[display(factor_source(expression))] = quoted(new, 3)
    if found:
        levels = listing([f"{name} ({new})" for name, new in found.items()], 5)
        warn(
            f"Levels that the fit did not see are predicted as an average level: {levels}.",
            DataWarning,
        )
