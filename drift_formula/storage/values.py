"""The encoding of a description as a JSON tree and a list of arrays.

None, bools, integers, finite floats, text, tuples and dicts stand for themselves. Anything else is
a JSON object with one key: a dollar sign followed by its kind.
"""

import datetime
import decimal
import fractions
import math
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from drift_formula.storage import pandas_objects
from drift_formula.storage.archive import ARRAY_KINDS
from drift_formula.storage.forms import look_up
from drift_formula.storage.pandas_objects import Cells


class Kind(NamedTuple):
    """A type of value. ``split`` takes an instance to simpler values, and ``join`` rebuilds it."""

    cls: type
    split: Callable[[Any], Any]
    join: Callable[..., Any]


def _iso(cls: Any) -> Kind:
    return Kind(cls, lambda value: [value.isoformat()], cls.fromisoformat)


# The first match is taken, so a subclass stands before its base.
KINDS = {
    "float": Kind(float, lambda value: [repr(value)], float),
    "list": Kind(list, list, lambda *items: list(items)),
    "frame": Kind(pd.DataFrame, pandas_objects.split_frame, pandas_objects.join_frame),
    "series": Kind(pd.Series, pandas_objects.split_series, pandas_objects.join_series),
    "range_index": Kind(pd.RangeIndex, pandas_objects.split_range, pandas_objects.join_range),
    "multi_index": Kind(
        pd.MultiIndex, pandas_objects.split_multi_index, pandas_objects.join_multi_index
    ),
    "index": Kind(pd.Index, pandas_objects.split_index, pandas_objects.join_index),
    # The rest are what columns of objects hold.
    "na": Kind(type(pd.NA), lambda _: [], lambda: pd.NA),
    "nat": Kind(type(pd.NaT), lambda _: [], lambda: pd.NaT),
    "timestamp": Kind(pd.Timestamp, pandas_objects.split_scalar, pandas_objects.join_scalar),
    "duration": Kind(pd.Timedelta, pandas_objects.split_scalar, pandas_objects.join_scalar),
    "period": Kind(pd.Period, pandas_objects.split_scalar, pandas_objects.join_scalar),
    "interval": Kind(pd.Interval, lambda span: [span.left, span.right, span.closed], pd.Interval),
    "datetime": _iso(datetime.datetime),
    "date": _iso(datetime.date),
    "time": _iso(datetime.time),
    "timedelta": Kind(
        datetime.timedelta,
        lambda span: [span.days, span.seconds, span.microseconds],
        datetime.timedelta,
    ),
    "decimal": Kind(decimal.Decimal, lambda value: [str(value)], decimal.Decimal),
    "fraction": Kind(fractions.Fraction, fractions.Fraction.as_integer_ratio, fractions.Fraction),
    "uuid": Kind(uuid.UUID, lambda value: [value.hex], uuid.UUID),
    "bytes": Kind(bytes, lambda value: [value.hex()], bytes.fromhex),
    "numpy_scalar": Kind(np.generic, lambda value: [np.asarray(value)], lambda array: array[()]),
}


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """Return the tree of a value, which refers by index to what it appends to ``arrays``."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, Cells):
        return [_encode_cell(item, arrays) for item in value]
    if isinstance(value, tuple):
        return [encode(item, arrays) for item in value]
    if isinstance(value, np.ndarray) and value.dtype.kind in ARRAY_KINDS:
        arrays.append(value)
        return {"$array": len(arrays) - 1}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        tree = {key: encode(item, arrays) for key, item in value.items()}
        return {"$dict": tree} if _kind(tree) else tree
    for name, kind in KINDS.items():
        if isinstance(value, kind.cls):
            return {f"${name}": [encode(part, arrays) for part in kind.split(value)]}
    raise TypeError(f"A model file cannot hold this {type(value).__name__}: {value!r:.80}")


def _encode_cell(value: Any, arrays: list[np.ndarray]) -> Any:
    """Encode an object in a column. An unknown class is stored as text, as models read it."""
    try:
        return encode(value, arrays)
    except TypeError:
        return str(value)


def decode(node: Any, arrays: dict[int, np.ndarray]) -> Any:
    """Return the value of a tree. An array is used once, so a small file cannot multiply it."""
    if isinstance(node, list):
        return tuple(decode(item, arrays) for item in node)
    if not isinstance(node, dict):
        return node
    kind = _kind(node)
    if kind == "$array":
        return arrays.pop(node[kind])
    content = node[kind] if kind else node
    if kind in ("", "$dict"):
        return {key: decode(item, arrays) for key, item in content.items()}
    return look_up(KINDS, kind[1:]).join(*decode(content, arrays))


def _kind(node: dict[str, Any]) -> str:
    """Return the key that names a node's kind, or an empty string for a plain dict."""
    key = next(iter(node), "")
    return key if len(node) == 1 and key.startswith("$") else ""
