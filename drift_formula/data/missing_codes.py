"""Detect numbers such as 999 or -9 that are probably codes for missing values."""

import ast
import re
from collections.abc import Iterator

import numpy as np

from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.sample import Sample
from drift_formula.formula.expressions import parse_expression
from drift_formula.formula.spelling import listing

# The conventions of surveys and instruments: 9, 97 to 99, 996 to 999 and so on, 99.9, 777 and 888.
# Below zero also -1, -7, -8, -77 and -88.
_CODE = re.compile(r"-?(9|9[78]|9{2,}[6-9]?(\.9+)?|7{3,}|8{3,})|-(1|7+|8+)")
# The most codes at one end of a column: refused, unknown, not asked and not applicable.
_MOST_CODES = 4
# The tail of a distribution seldom ends in this many equal values.
REPEATED = 3


def missing_codes(sample: Sample, terms: bool = True) -> Iterator[str]:
    """Yield a warning that names any such codes in the untransformed numeric columns.

    It checks the columns of the response, with its entry time, and if ``terms`` the covariates.
    """
    encoder, response, found = sample.encoder, sample.encoder.formula.response, []
    covariates = [x for term in encoder.formula.terms for x in term.inputs if terms]
    outcomes = response.arguments if response.kind == "surv" else response.outcomes
    # If the formula compares a column with a value, it may already model that code.
    compared = encoder.reads(*filter(_compares, covariates))
    data = ModelFrame(encoder.table(sample.frame, {}), sample.rows.kept)
    for name in encoder.reads(*outcomes, *covariates):
        if encoder.schema[name].kind == "number" and name not in compared:
            values = data.select(np.asarray(data.table.column(name)))
            if values.ndim == 1 and (codes := codes_in(values)):
                found.append(f"{name} ({listing([f'{code:.7g}' for code in codes])})")
    if found:
        yield (
            "Values that look like codes for missing values lie far from the other values of "
            f"{listing(found, 8)}, and were fitted as numbers. If they are codes, replace them "
            "with NaN."
        )


def codes_in(values: np.ndarray) -> list[float]:
    """Return the conventional codes that lie far from the other values, at either end.

    >>> codes_in(np.array([20, 35, 41, 79, 998, 999]))
    [998.0, 999.0]
    """
    ends = np.fmin.reduce(values, initial=0), np.fmax.reduce(values, initial=0)
    if not any(map(_is_code, ends)):
        return []
    distinct, counts = np.unique(values[np.isfinite(values)].astype(float), return_counts=True)
    found: list[float] = []
    # Repeat, because once 9999 is removed, 999 may lie far from what is left.
    while codes := _outer_codes(distinct, counts) or _negative_codes(distinct, counts):
        found, left = found + codes, ~np.isin(distinct, codes)
        distinct, counts = distinct[left], counts[left]
    return sorted(found)


def _negative_codes(distinct: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return repeated codes that are the only negative values, whatever the others' range.

    A value that continues the spacing of the others, as -1 does for 0, 1 and 2, is not a code.
    """
    negative, rest = distinct[distinct < 0], distinct[distinct >= 0]
    if not len(rest) or len(negative) > _MOST_CODES or not all(map(_is_code, negative)):
        return []
    step = np.diff(rest).min() if len(rest) > 1 else max(rest[0], 1)
    codes = negative[rest[0] - negative > 3 * step]
    return codes.tolist() if counts[: len(codes)].sum() >= REPEATED else []


def _outer_codes(distinct: np.ndarray, counts: np.ndarray) -> list[float]:
    """Return codes of similar size that lie far beyond either end of the other values."""
    low, high = _leading_codes(distinct, -1), _leading_codes(distinct[::-1], 1)
    # The codes at one end must not widen the range against which those at the other are judged.
    for below, above in (low, high), (low, 0), (0, high):
        rest = distinct[below : len(distinct) - above]
        ends = (below, slice(below)), (above, slice(-above, None))
        sides = [side for count, side in ends if count]
        if sides and all(_stand_apart(distinct[s], counts[s].sum(), rest) for s in sides):
            return [code for side in sides for code in distinct[side].tolist()]
    return []


def _is_code(value: float) -> bool:
    """Return whether a value is a conventional code, to the seven digits that float32 keeps."""
    return _CODE.fullmatch(f"{value:.7g}") is not None


def _leading_codes(distinct: np.ndarray, sign: int) -> int:
    """Count the leading values that are codes of this sign, and similar in size to the first."""
    first = distinct[:_MOST_CODES].tolist()
    marks = [_is_code(value) and sign * value > sign * first[0] / 2 > 0 for value in first]
    return [*marks, False].index(False)


def _stand_apart(codes: np.ndarray, count: int, rest: np.ndarray) -> bool:
    """Return whether the gap to the other values is too wide for a long tail or a high dose.

    A tail seldom ends in three equal values after a gap of a quarter of its range. Fewer values
    need a gap four times as wide. So does the code 9, which small counts often reach.
    """
    if len(rest) < 2:
        return False
    gap, width = np.abs(np.subtract.outer(codes, rest[[0, -1]])).min(), np.ptp(rest)
    least = width / 4 * (4 if count < REPEATED else 1) * (4 if 9 in codes else 1)
    return bool(gap >= least and gap > 3 * np.median(np.diff(rest)))


def _compares(expression: str) -> bool:
    return any(isinstance(node, ast.Compare) for node in ast.walk(parse_expression(expression)))
