"""Size limits. Each is well above real use, and is checked before the work that it bounds."""

from drift_formula.exceptions import DataError

MAX_FORMULA_LENGTH = 20_000  # characters
MAX_NESTING = 30  # brackets within brackets
MAX_DEPTH = 100  # operations within operations, in one expression
MAX_TERMS = 2_000  # in one part of the formula, once `.`, `*` and `**` are expanded
MAX_INTERACTION = 6  # factors in one interaction
MAX_COEFFICIENTS = 5_000
MAX_DEGREE = 50  # of poly, bs and contr.poly
MAX_BASIS = 500  # df= of a formulaic spline, k= of s and te, and a layer of nb, nb2 or a flow
MAX_ORDER = 100  # of a Bernstein flow
MAX_LAGS = 2_000
MAX_PAIRS = 50  # that interactions(k) may keep
MAX_LAYERS = 16
MAX_UNITS = 2_048  # in one layer of deep
MAX_DEEP_WEIGHTS = 10_000_000  # between the hidden layers of deep
MAX_BASIS_WEIGHTS = 100_000  # between those of nb, nb2 or a flow, fitted by Newton's method
MAX_INPUTS = 1_000  # numbers and levels that enter one deep or joint term
MAX_ARRAY = 2_000_000  # numbers in the array of one row
MAX_BUILTIN_ARRAY = 20_000  # numbers per row in all the arrays of a deep term without net=
MAX_NUMERIC_BY = 20  # distinct numbers that by= reads as levels; more are a multiplier
MAX_RANDOM_EFFECTS = 2_000_000  # levels times their effects, in all random terms
MAX_CROSSED_EFFECTS = 8_000  # random effects of factors that the largest is not nested in
MAX_GROUP_EFFECTS = 10  # of one level, in one random term
MAX_CAUSES = 20  # in Causes, each of which is a fit
MAX_CLASSES = 30  # of multinomial, whose time and memory grow with their square
MAX_SIMULATED = 50_000_000  # steps times paths of a forecast
MAX_CLUSTER_SCORES = 20_000_000  # clusters times coefficients, on a Dask frame (160 MB)
MAX_CELLS = 500_000_000  # rows times columns of one term's dense design matrix (4 GB)
MAX_PREDICTED = 500_000_000  # numbers in one table of predictions (4 GB)


def check_coefficients(
    count: int, culprit: str, remedy: str = "merge rare levels or use a smaller basis"
) -> None:
    """Raise `DataError` for too many coefficients. ``culprit`` is the term that has the most."""
    if count > MAX_COEFFICIENTS:
        raise DataError(
            f"The model would have {count:,} coefficients, and the limit is "
            f"{MAX_COEFFICIENTS:,}. The largest share comes from {culprit}. If that is an "
            f"identifier, leave it out; otherwise {remedy}."
        )


def check_levels(count: int, culprit: str) -> None:
    """Raise `DataError` for a factor with more levels than any term accepts."""
    if count > MAX_RANDOM_EFFECTS:
        raise DataError(f"{culprit} has {count:,} levels, and the limit is {MAX_RANDOM_EFFECTS:,}.")


def check_cells(rows: int, columns: int, culprit: str) -> None:
    """Raise `DataError` for a term whose design matrix would not fit in memory."""
    if rows * columns > MAX_CELLS:
        raise DataError(
            f"{culprit} needs {columns:,} columns for each of {rows:,} rows, and the limit for "
            f"one term is {MAX_CELLS:,} values."
        )


def check_predictions(rows: int, each: int) -> None:
    """Raise `DataError` if predictions of ``each`` numbers per row would not fit in memory."""
    if rows * each > MAX_PREDICTED:
        raise DataError(
            f"The result would hold {each:,} numbers for each of {rows:,} rows, which needs "
            f"{8e-9 * rows * each:,.1f} GB, and the limit is {MAX_PREDICTED:,} numbers. Ask for "
            "fewer values, such as a grid of 100 times, or pass the rows in batches."
        )
