"""Records and their fields as a JSON tree, with the arrays set aside.

None, bools, integers, finite floats and text stand for themselves. Everything else is an object
with one key, which names its kind.
"""

import dataclasses
import datetime
import decimal
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from drift_formula.records import FROM_CONTEXT, RECORDS
from drift_formula.storage import frames
from drift_formula.storage.archive import ARRAY_KINDS


class Kind(NamedTuple):
    """``split`` takes an instance of ``cls`` to simpler values, from which ``join`` builds it."""

    cls: type
    split: Callable[[Any], Any]
    join: Callable[..., Any]


def _iso(cls: Any) -> Kind:
    return Kind(cls, lambda value: [value.isoformat()], cls.fromisoformat)


# The first match is taken, so a subclass stands before its base.
KINDS = {
    "float": Kind(float, lambda value: [repr(value)], float),
    "tuple": Kind(tuple, list, lambda *items: items),
    "list": Kind(list, list, lambda *items: list(items)),
    "tensor": Kind(torch.Tensor, lambda value: [value.numpy(force=True)], torch.from_numpy),
    "frame": Kind(pd.DataFrame, frames.split_frame, frames.join_frame),
    "series": Kind(pd.Series, frames.split_series, frames.join_series),
    "range_index": Kind(pd.RangeIndex, frames.split_range, frames.join_range),
    "multi_index": Kind(pd.MultiIndex, frames.split_multi_index, frames.join_multi_index),
    "index": Kind(pd.Index, frames.split_index, frames.join_index),
    # The rest are what columns of objects hold.
    "na": Kind(type(pd.NA), lambda _: [], lambda: pd.NA),
    "nat": Kind(type(pd.NaT), lambda _: [], lambda: pd.NaT),
    "timestamp": Kind(pd.Timestamp, frames.split_scalar, frames.join_scalar),
    "duration": Kind(pd.Timedelta, frames.split_scalar, frames.join_scalar),
    "period": Kind(pd.Period, frames.split_scalar, frames.join_scalar),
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
    "bytes": Kind(bytes, lambda value: [value.hex()], bytes.fromhex),
}


def encode(value: Any, arrays: list[np.ndarray]) -> Any:
    """The tree of ``value``. Its arrays are appended to ``arrays``, and referred to by position."""
    if isinstance(value, np.generic) and value.dtype.kind in "biufU":
        value = value.item()
    if value is None or isinstance(value, int | str):
        return value
    if isinstance(value, float) and math.isfinite(value):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in ARRAY_KINDS:
        arrays.append(value)
        return {"array": len(arrays) - 1}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {key: encode(item, arrays) for key, item in value.items()}}
    for name, kind in KINDS.items():
        if isinstance(value, kind.cls):
            return {name: [encode(part, arrays) for part in kind.split(value)]}
    for name, cls in RECORDS.items():
        if type(value) is cls:
            fields = {field: encode(getattr(value, field), arrays) for field in _fields(cls, False)}
            return {"record": [name, fields]}
    raise TypeError(f"A model file cannot hold this {type(value).__name__}: {value!r:.80}")


def decode(node: Any, arrays: dict[int, np.ndarray], context: Mapping[str, Any]) -> Any:
    """The value of a tree. Each array is handed out once, so a small file cannot multiply one."""
    if not isinstance(node, dict | list):
        return node
    if not isinstance(node, dict) or len(node) != 1:
        raise ValueError("a value does not say what kind it is")
    ((name, content),) = node.items()
    if name == "array":
        return arrays.pop(content)
    if name == "dict":
        return {key: decode(item, arrays, context) for key, item in content.items()}
    if name in KINDS:
        return KINDS[name].join(*(decode(part, arrays, context) for part in content))
    if name != "record":
        raise ValueError(f"it holds a value of the unknown kind {name!r:.80}")
    name, stored = content
    if name not in RECORDS:
        raise ValueError(f"it holds the unknown record {name!r:.80}")
    cls = RECORDS[name]
    if set(stored) != set(_fields(cls, False)):
        raise ValueError(f"the record {name!r} does not have the fields it should")
    fields = {field: decode(item, arrays, context) for field, item in stored.items()}
    return cls(**fields, **dict.fromkeys(_fields(cls, True), context))


def _fields(cls: type, from_context: bool) -> list[str]:
    fields = (field for field in dataclasses.fields(cls) if field.init)
    return [field.name for field in fields if (field.metadata == FROM_CONTEXT) == from_context]
