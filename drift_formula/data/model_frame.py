"""Evaluate the formula's expressions on a set of rows, by walking their syntax trees."""

import ast
import functools
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar, cast

import numpy as np
import pandas as pd

from drift_formula import limits
from drift_formula.data.columns import (
    ISO_DATE,
    describe,
    from_numbers,
    level_name,
    narrow_float,
    refuse_rows,
    to_factor,
    to_numbers,
    typed_days,
)
from drift_formula.data.dataset import Factor, distinct_rows
from drift_formula.data.table import Table, raw_column
from drift_formula.exceptions import DataError, FormulaError
from drift_formula.formula import functions
from drift_formula.formula.expressions import (
    ARITHMETIC,
    CONSTANTS,
    Context,
    as_text,
    combined,
    constant,
    function_name,
    parse_expression,
    unquote,
    walk_names,
)
from drift_formula.formula.functions import COMPARISONS, FUNCTIONS, check, from_context
from drift_formula.formula.spelling import quoted, shorten, suggest

MISSING_LEVEL = "missing"
Rows = TypeVar("Rows", bound=np.ndarray | Factor)


@dataclass(frozen=True)
class Basis:
    """The columns of a polynomial or spline basis, and the suffixes of their names."""

    values: np.ndarray
    suffixes: tuple[str, ...]


Value = np.ndarray | Factor | Basis


@dataclass
class ModelFrame:
    """Evaluates and caches expressions on the rows ``kept`` of a table.

    Those rows are complete unless ``keeps_missing``, in which case a missing input gives NaN or the
    level "missing". With ``strict``, it is an error if the formula names a level that the data
    lacks: in the whole table that is a misspelling, though in a fold it can be chance.
    """

    table: Table
    kept: np.ndarray
    strict: bool = False
    keeps_missing: bool = False
    _values: dict[str, Value] = field(default_factory=dict)

    @classmethod
    def complete(cls, table: Table, expression: str, strict: bool = False) -> "ModelFrame":
        """Return the model frame of the rows that are complete for one expression."""
        return cls(table, np.flatnonzero(~table.missing(table.reads(expression))), strict)

    @property
    def context(self) -> Context:
        return self.table.context

    def select(self, values: Rows) -> Rows:
        """Subset values of all the table's rows to the kept rows."""
        return values if len(self.kept) == len(self.table) else cast(Rows, values[self.kept])

    def on_all_rows(self, values: np.ndarray, fill: float = np.nan) -> np.ndarray:
        """Expand values of the kept rows to all the table's rows, with ``fill`` elsewhere."""
        if len(self.kept) == len(self.table):
            return values
        full = np.full(len(self.table), fill)
        full[self.kept] = values
        return full

    def value(self, expression: str, infinite: bool = False) -> Value:
        """Evaluate an expression. ``infinite`` says whether infinite values are allowed."""
        if expression not in self._values and (missing_rows := self.missing_rows(expression)).any():
            self._values[expression] = self._with_missing_values(expression, missing_rows)
        if expression not in self._values:
            check(expression, self.context)
            with np.errstate(all="ignore"):
                value = self._visit(parse_expression(expression))
            if isinstance(value, int | float | np.generic):
                value = np.full(len(self.kept), value, dtype=np.result_type(value))
            if not isinstance(value, Value):
                raise FormulaError(f"{shorten(expression)} does not give a value for each row.")
            if not isinstance(value, Factor):
                numbers = value.values if isinstance(value, Basis) else value
                self._check_finite(numbers, expression, infinite)
            self._values[expression] = value
        return self._values[expression]

    def missing_rows(self, expression: str) -> np.ndarray:
        """Mark the kept rows with a missing input. The mask is empty unless ``keeps_missing``."""
        if not self.keeps_missing:
            return np.zeros(0, dtype=bool)
        return self.select(self.table.missing(self.table.reads(expression)))

    def _with_missing_values(self, expression: str, missing_rows: np.ndarray) -> Value:
        if len(factors := combined(expression)) > 1:
            return _interaction([self.factor(each) for each in factors])
        value = ModelFrame(self.table, self.kept[~missing_rows], self.strict).value(expression)
        if isinstance(value, Factor):
            return _with_missing_level(value, missing_rows)
        seen = value.values if isinstance(value, Basis) else value
        full = np.full((len(missing_rows), *seen.shape[1:]), np.nan)
        full[~missing_rows] = seen
        return Basis(full, value.suffixes) if isinstance(value, Basis) else full

    def numbers(self, expression: str, infinite: bool = False) -> np.ndarray:
        """Evaluate an expression as one float64 column."""
        return self._as_numbers(self.value(expression, infinite), parse_expression(expression))

    def factor(self, expression: str) -> Factor:
        """Evaluate an expression as a factor, even if it is numeric."""
        value = self.value(expression)
        if not isinstance(value, Factor) and (missing_rows := self.missing_rows(expression)).any():
            seen = ModelFrame(self.table, self.kept[~missing_rows]).factor(expression)
            return _with_missing_level(seen, missing_rows)
        return self._as_factor(value, parse_expression(expression))

    def refuse(self, marked: np.ndarray, problem: str, advice: str = "") -> None:
        """If any kept rows are marked, raise a `DataError` that names them."""
        refuse_rows(self.table.frame.index, self.on_all_rows(marked, False), problem, advice)

    def _check_finite(self, values: np.ndarray, expression: str, infinite: bool = False) -> None:
        good = ~np.isnan(values) if infinite else np.isfinite(values)
        if not good.all():
            what = "undefined" if np.isnan(values).any() else "infinite"
            advice = "Correct those rows, or set them to NaN to leave them out."
            bad = ~good.reshape(len(good), -1).all(axis=1)
            self.refuse(bad, f"{shorten(expression)} is {what}", advice)

    def _as_numbers(self, value: Any, node: ast.expr) -> Any:
        if isinstance(value, Factor):
            raise DataError(
                f"{as_text(node)} must be numbers, but holds {quoted(value.levels, 4)}."
            )
        if not isinstance(value, np.ndarray | np.generic | int | float):
            raise FormulaError(f"{as_text(node)} must be one column of numbers here.")
        return np.asarray(value, dtype=float)[()]

    def _as_factor(self, value: Any, node: ast.expr) -> Factor:
        if isinstance(value, Factor):
            return value
        if not (isinstance(value, np.ndarray) and value.ndim == 1):
            raise FormulaError(f"{as_text(node)} cannot be used as a factor.")
        self._check_finite(value, ast.unparse(node))
        limits.check_levels(len(pd.unique(value)), as_text(node))
        return to_factor(value)

    def _operand(self, node: ast.expr) -> Any:
        return self._as_numbers(self._visit(node), node)

    def _operands(self, nodes: list[ast.expr]) -> list[Any]:
        """Evaluate numeric operands. A quoted date beside a date column is converted to days."""
        values, schema = [self._visit(node) for node in nodes], self.table.schema
        if any(isinstance(value, str) for value in values):
            names = (name for node in nodes for name in walk_names(node) if name in schema)
            if date := next((name for name in names if schema[name].kind == "date"), None):
                values = [self._as_stored(v, date) if isinstance(v, str) else v for v in values]
        return list(map(self._as_numbers, values, nodes))

    def _visit(self, node: ast.expr) -> Any:
        match node:
            case ast.Name(name) if unquote(name) in self.table.schema:
                return self._column(unquote(name))
            case ast.Name(name) if unquote(name) not in self.context and name not in CONSTANTS:
                raise FormulaError(
                    f"{name} is neither a column of the fit nor a name in context={{...}}."
                )
            case ast.BinOp(left, ast.BitAnd() | ast.BitOr() as op, right):
                both = np.logical_and if isinstance(op, ast.BitAnd) else np.logical_or
                return both(self._truth(left), self._truth(right))
            case ast.BoolOp(op, values):
                both = np.logical_and if isinstance(op, ast.And) else np.logical_or
                return functools.reduce(both, map(self._truth, values))
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):
                return ~self._truth(operand)
            case ast.UnaryOp(op, operand):
                return ARITHMETIC[type(op)](self._operand(operand))
            case ast.BinOp(left, ast.Sub(), right):
                return np.subtract(*self._operands([left, right]))
            case ast.BinOp(left, op, right):
                return ARITHMETIC[type(op)](self._operand(left), self._operand(right))
            case ast.Compare(left, ops, others):
                pairs = map(self._compare, [left, *others], ops, others)
                return functools.reduce(np.logical_and, pairs)
            case ast.Call():
                return self._call(node)
        value = constant(node, self.context)
        return float(value) if type(value) is int else value

    def _column(self, name: str) -> np.ndarray | Factor:
        values: Any = self.select(self.table.column(name))
        return values.astype(bool) if self.table.schema[name].kind == "bool" else values

    def _truth(self, node: ast.expr) -> np.ndarray:
        values = self._operand(node)
        if np.ndim(values) == 0 or not np.isin(values, (0, 1)).all():
            raise FormulaError(
                f"{as_text(node)} is not a condition. Put each comparison in "
                "brackets, as in (x > 1) & (z < 2)."
            )
        return values == 1

    def _compare(self, left: ast.expr, op: ast.cmpop, right: ast.expr) -> np.ndarray:
        first = self._visit(left)
        if isinstance(op, ast.In | ast.NotIn):
            found = np.zeros(len(self.kept), dtype=bool)
            for choice in constant(right, self.context):
                found |= np.equal(*self._comparable(first, left, choice, right, False))
            return found if isinstance(op, ast.In) else ~found
        second, by_order = self._visit(right), not isinstance(op, ast.Eq | ast.NotEq)
        if isinstance(first, str | int | float) or isinstance(second, Factor):
            second, first = self._comparable(second, right, first, left, by_order)
        else:
            first, second = self._comparable(first, left, second, right, by_order)
        return COMPARISONS[type(op)](first, second)

    def _comparable(
        self, value: Any, node: ast.expr, other: Any, other_node: ast.expr, by_order: bool
    ) -> tuple[Any, Any]:
        """Return both sides of a comparison as numbers. Only ``other`` may be a literal."""
        text = as_text(node)
        if isinstance(value, Factor) and isinstance(other, Factor) and not by_order:
            return value.codes, other.positions(value.levels)
        if isinstance(value, Factor) and isinstance(other, str | int | float):
            level = level_name(other)
            if by_order and not value.ordered:
                raise DataError(
                    f"{text} has levels of no known order, so only == and != apply. Make it an "
                    f"ordered pd.Categorical to compare it with < or >."
                )
            if self.strict or by_order:
                _check_level(level, value, text)
            return value.codes, value.levels.index(level) if level in value.levels else -2
        if isinstance(node, ast.Name) and unquote(node.id) in self.table.schema:
            other = self._as_stored(other, unquote(node.id))
        return self._defined(value, node), self._defined(other, other_node)

    def _as_stored(self, value: Any, name: str) -> Any:
        """Convert a constant to the precision and units of a column, to compare the two."""
        column = self.table.schema[name]
        if column.kind == "date" and isinstance(value, str) and ISO_DATE.fullmatch(value):
            return typed_days(pd.Series([value], name=name), column)[0]
        if isinstance(value, str) or (column.kind == "date" and isinstance(value, int | float)):
            wanted = {"date": "a date such as '2024-01-31'", "duration": "a number of days"}
            raise DataError(
                f"{name} cannot be compared with {shorten(repr(value))}. "
                f"It needs {wanted.get(column.kind, 'a number')}."
            )
        narrow = narrow_float(raw_column(self.table.frame, name))
        return float(narrow(value)) if narrow and isinstance(value, float) else value

    def _defined(self, value: Any, node: ast.expr) -> Any:
        """Return numbers after checking for NaN, for which a comparison is silently False."""
        numbers = self._as_numbers(value, node)
        self._check_finite(np.broadcast_to(numbers, len(self.kept)), ast.unparse(node), True)
        return numbers

    def _call(self, call: ast.Call) -> Any:
        name = str(function_name(call))
        if from_context(name, self.context):
            return self._call_context(name, call)
        if name == "I":
            return self._visit(call.args[0])
        if name == "C":
            return self._factor(functions.read_factor_call(call, self.context))
        if name == "interaction":
            return _interaction([self._as_factor(self._visit(node), node) for node in call.args])
        if name in functions.STATEFUL:
            return self._transform(name, call)
        arguments = self._operands(call.args)
        try:
            return np.asarray(FUNCTIONS[name][0](*arguments))[()]
        except (TypeError, ValueError, OverflowError):
            raise FormulaError(f"{as_text(call)} has an invalid argument.") from None

    def _factor(self, call: functions.FactorCall) -> Factor:
        values, text = self._as_factor(self._visit(call.data), call.data), as_text(call.data)
        if call.levels is not None:
            levels = tuple(dict.fromkeys(map(level_name, call.levels)))
            if others := [level for level in values.present() if level not in levels]:
                raise DataError(
                    f"{text} has the level {quoted(others)}, which levels= lacks. Add it to the "
                    f"list, or drop those rows."
                )
            values = Factor(values.positions(levels), levels, ordered=True)
        base = None if call.base is None else level_name(call.base)
        if self.strict and base is not None:
            _check_level(base, values, text)
        return replace(values, contrast=call.contrast, base=base)

    def _transform(self, name: str, call: ast.Call) -> np.ndarray | Basis:
        node, options = functions.read_transform_call(call, self.context)
        key, x = ast.unparse(call), np.broadcast_to(self._operand(node), len(self.kept))
        self._check_finite(x, ast.unparse(node))
        limits.check_cells(len(x), functions.transform_width(call, self.context), shorten(key))
        if key not in self.table.states:
            needed = {"poly": options.get("degree", 1) + 1, "center": 1}.get(name, 2)
            if len(pd.unique(x)) < needed:
                raise DataError(f"{shorten(key)} needs at least {needed} distinct value(s).")
        try:
            values, suffixes, self.table.states[key] = functions.apply_transform(
                name, x, options, self.table.states.get(key, {})
            )
        except (ValueError, TypeError, LookupError, ArithmeticError) as error:
            raise DataError(f"{shorten(key)} cannot be computed: {error}") from None
        return Basis(values, suffixes) if suffixes else values

    def _call_context(self, name: str, call: ast.Call) -> Any:
        """Call a user's function on Series, and convert its result as a column."""
        text = as_text(call)
        arguments = [self._argument_for_user(node) for node in call.args]
        options = {
            str(option.arg): self._argument_for_user(option.value) for option in call.keywords
        }
        try:
            result = self.context[name](*arguments, **options)
        except Exception as error:
            raise DataError(f"{text} raised {type(error).__name__}: {error}") from error
        try:
            shape = np.shape(result)
            matrix = np.asarray(result, dtype=float) if len(shape) == 2 else None
        except (TypeError, ValueError):
            shape, matrix = (), None
        if shape[:1] != (len(self.kept),) or len(shape) > 2:
            raise DataError(f"{text} must return a value, or a row of numbers, for each row.")
        if matrix is not None:
            limits.check_coefficients(shape[1], text)
            return Basis(matrix, tuple(map(str, getattr(result, "columns", range(shape[1])))))
        series = pd.Series(result, name=text)
        column = describe(series, as_factor=series.dtype.kind in "OUT")[0]
        if column.kind != "factor":
            return to_numbers(series, column)
        values = to_factor(series)
        self._check_finite(np.where(values.codes < 0, np.nan, 0), text)
        return values

    def _argument_for_user(self, node: ast.expr) -> Any:
        name = unquote(node.id) if isinstance(node, ast.Name) else None
        if name is not None and name not in self.table.schema and name in self.context:
            return self.context[name]
        if isinstance(node, ast.Constant):
            return node.value
        value = self._visit(node)
        if isinstance(value, Factor):
            return value.to_series()
        if name is not None and name in self.table.schema and value.dtype != bool:
            return from_numbers(value.copy(), self.table.schema[name])
        if isinstance(value, Basis):
            return value.values
        return pd.Series(value, copy=True) if isinstance(value, np.ndarray) else value


def _interaction(factors: list[Factor]) -> Factor:
    """Return a factor with a level such as ``a:x`` for each combination that occurs."""
    first, codes = distinct_rows((factor.codes for factor in factors), len(factors[0].codes))
    seen = np.column_stack([factor.codes[first] for factor in factors]).tolist()
    # A colon within a level is escaped, so that no two combinations share a name.
    names = [[level.replace(":", "\\:") for level in factor.levels] for factor in factors]
    levels = (":".join(named[code] for named, code in zip(names, row, strict=True)) for row in seen)
    return Factor(codes, tuple(levels))


def _with_missing_level(seen: Factor, missing_rows: np.ndarray) -> Factor:
    """Add the level "missing". It comes last, and is never the reference level."""
    levels = tuple(dict.fromkeys((*seen.levels, MISSING_LEVEL)))
    codes = np.full(len(missing_rows), levels.index(MISSING_LEVEL))
    codes[~missing_rows] = seen.codes
    last = seen.present()[-1:] if seen.contrast == "SAS" else ()
    return replace(seen, codes=codes, levels=levels, base=seen.base or next(iter(last), None))


def _check_level(level: str, values: Factor, text: str) -> None:
    if level not in values.levels:
        raise DataError(
            f"{text} has no level {shorten(level)!r}.{suggest(level, values.levels)} "
            f"Its levels are {quoted(values.levels)}."
        )
