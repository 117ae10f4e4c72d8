import contextlib
import dataclasses
import datetime as dt
import math
import uuid
from decimal import Decimal
from fractions import Fraction

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst

from drift_formula.data.saved_data import MODEL
from drift_formula.formula.models import MODELS
from drift_formula.storage import read, write
from drift_formula.storage.forms import KNOWN, PLAIN, TENSOR, Fields


@pytest.fixture(scope="module")
def again(tmp_path_factory):
    path = tmp_path_factory.mktemp("files") / "value.drift"

    def round_trip(value):
        write(path, value)
        return read(path)

    return round_trip


def arrow(values, kind=None):
    return pd.arrays.ArrowExtensionArray(pa.array(values, kind))


DAYS = pd.to_datetime(["2020-01-01 10:00", None, "2020-07-01 12:30"])
ODDITIES = [1, True, 1.0, "1", None, math.nan, pd.NA, pd.NaT, (1, "a"), b"\xff", Decimal("1.50")]
ODDITIES += [dt.date(2020, 1, 2), dt.time(3, 4), dt.datetime(2020, 1, 2, 3), dt.timedelta(1, 2, 3)]
ODDITIES += [DAYS[0].tz_localize("Asia/Tokyo"), pd.Timedelta(5), pd.Period("2020-03"), "\ud800"]
ODDITIES += [pd.Interval(0, 1.5), uuid.UUID(int=7), Fraction(1, 3), np.datetime64("2020-01-02")]
COLUMNS = {
    "float32": np.array([1.5, np.nan, -np.inf], dtype="float32"),
    "int8": np.array([1, -128, 127], dtype="int8"),
    "uint64": np.array([0, 1, 2**64 - 1], dtype="uint64"),
    "bool": [True, False, True],
    "text": ["é", None, "<b>"],
    "object text": pd.Series(["a", None, "a"], dtype=object),
    "oddities": pd.Series(ODDITIES, dtype=object),
    "string": pd.array(["a", None, ""], dtype="string[python]"),
    "string on arrow": pd.array(["a", None, ""], dtype="string[pyarrow]"),
    "Int64": pd.array([2**62 + 1, None, 0], dtype="Int64"),
    "Float32": pd.array([0.1, None, 0], dtype="Float32"),
    "boolean": pd.array([True, None, False]),
    "ordered": pd.Categorical(["low", None, "high"], ["low", "mid", "high"], ordered=True),
    "cut": pd.cut([1, 5, 9], 3),
    "dates": DAYS,
    "dates in seconds": DAYS.as_unit("s"),
    "zoned": DAYS.tz_localize("Europe/London"),
    "utc": DAYS.tz_localize("UTC"),
    "offset": DAYS.tz_localize("-03:30"),
    "durations": DAYS - DAYS[0],
    "periods": DAYS.to_period("M"),
    "sparse": pd.arrays.SparseArray([0, 0, 2]),
    "arrow int": arrow([1, None, 2**62 + 1]),
    "arrow float": arrow([0.1, None, 2], pa.float32()),
    "arrow bool": arrow([True, None, False]),
    "arrow string": arrow(["a", None, "b"]),
    "arrow large string": arrow(["a", None, "b"], pa.large_string()),
    "arrow date": arrow([dt.date(2020, 1, 1), None]),
    "arrow timestamp": arrow(DAYS.tz_localize("Europe/Paris").as_unit("ms")),
    "arrow duration": arrow(DAYS - DAYS[0]),
    "arrow decimal": arrow([Decimal("1.25"), None]),
    "arrow dictionary": arrow(pd.Categorical(["b", None, "a"], ["b", "c", "a"], ordered=True)),
    "arrow fixed bytes": arrow([b"ab", None], pa.binary(2)),
}
if hasattr(pa, "uuid"):
    COLUMNS["arrow uuid"] = arrow([uuid.UUID(int=7).bytes, None], pa.uuid())
with contextlib.suppress(AttributeError):  # pandas 2.2 cannot read recent dateutil's zones
    COLUMNS["dateutil"] = DAYS.tz_localize("dateutil/Europe/London")
INDEXES = {
    "range": pd.RangeIndex(10, 4, -2, name="row"),
    "repeated": pd.Index(["a", "a", "b"], name=("x", 1)),
    "objects": pd.Index([1, "a", (2, 3)], dtype=object),
    "tuples": pd.Index([(1, 2), (1, 3), (2, 2)], tupleize_cols=False),
    "hourly": pd.date_range("2020-03-29", periods=3, freq="h", tz="Europe/London"),
    "monthly": pd.period_range("2020-01", periods=3, freq="M"),
    "intervals": pd.interval_range(0, 3),
    "categories": pd.CategoricalIndex(["u", "v", "u"]),
    "levels": pd.MultiIndex.from_arrays([["a", None, "b"], DAYS], names=["site", None]),
}


@pytest.mark.parametrize("rows", [slice(None), slice(0)], ids=["all", "none"])
@pytest.mark.parametrize("name", COLUMNS)
def test_a_column_keeps_its_values_and_dtype(again, name, rows):
    frame = pd.DataFrame({name: COLUMNS[name]}).iloc[rows]
    loaded = again(frame)
    pd.testing.assert_frame_equal(loaded, frame, check_exact=True)
    assert list(map(type, loaded[name])) == list(map(type, frame[name]))


CELLS = npst.arrays(
    st.sampled_from(["float32", "float64", "uint8", "bool"]),
    npst.array_shapes(min_dims=1, max_dims=4, max_side=4),
)


def column_of(cells):
    return pd.DataFrame({"image": np.fromiter(cells, dtype=object)})


def exactly(cell):
    return (cell.dtype, cell.shape, cell.tobytes()) if isinstance(cell, np.ndarray) else repr(cell)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(CELLS, st.lists(st.sampled_from([None, math.nan, pd.NA]), max_size=3), st.randoms())
def test_a_column_of_arrays_comes_back_bit_for_bit(again, stacked, gaps, random):
    cells = [stacked[row, ...] for row in range(len(stacked))] + gaps
    random.shuffle(cells)
    assert list(map(exactly, again(column_of(cells))["image"])) == list(map(exactly, cells))


def test_a_column_of_images_is_stored_as_one_array(tmp_path):
    images = np.random.default_rng(0).integers(256, size=(20, 3, 32, 32), dtype="uint8")
    write(tmp_path / "file", column_of([None, *images]))
    with np.load(tmp_path / "file") as file:
        assert np.array_equal(file["arrays/1"], images)
        assert len(file.files) < len(images)


def test_arrays_of_several_shapes_or_dtypes_keep_their_own(again):
    cells = [np.zeros(2000), np.eye(1, 2000, 900)[0], np.ones(2000, "uint8"), None, np.ones((2, 2))]
    assert list(map(exactly, again(column_of(cells))["image"])) == list(map(exactly, cells))


@pytest.mark.parametrize("name", INDEXES)
def test_an_index_keeps_its_labels_and_kind(again, name):
    frame = pd.DataFrame(np.eye(3), index=INDEXES[name], columns=["x", "x", 0])
    pd.testing.assert_frame_equal(again(frame), frame, check_index_type=True)
    pd.testing.assert_frame_equal(again(frame.iloc[:, :0]), frame.iloc[:, :0])
    pd.testing.assert_series_equal(again(frame[0]), frame[0])


LEAVES = st.none() | st.booleans() | st.integers() | st.floats() | st.text()
TREES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner) | st.lists(inner).map(tuple) | st.dictionaries(st.text(), inner),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(TREES)
def test_nested_values_come_back_as_they_were(again, tree):
    assert repr(again(tree)) == repr(tree)


def test_values_that_json_lacks_come_back_as_they_were(again):
    values = (math.inf, -math.inf, math.nan, -0.0, 5e-324, 2**80, [()])
    values += ({"$array": 0}, {"$dict": {"$": 1}}, {"$a": 1, "$b": 2})
    assert repr(again(values)) == repr(values)


@settings(derandomize=True, deadline=None, max_examples=40, database=None)
@given(npst.arrays(npst.scalar_dtypes(), npst.array_shapes(min_dims=0, min_side=0)))
def test_arrays_come_back_bit_for_bit(again, array):
    loaded = again(array.T)
    assert (loaded.dtype, loaded.shape) == (array.dtype, array.T.shape)
    assert loaded.tobytes() == array.T.tobytes()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_tensors_come_back_detached_on_the_cpu(again, dtype):
    tensor = torch.arange(6, dtype=dtype).reshape(2, 3).requires_grad_().T / 7
    loaded = TENSOR.read(again(TENSOR.write(tensor, {})), {})
    torch.testing.assert_close(loaded, tensor, rtol=0, atol=0)
    assert not loaded.requires_grad


@pytest.mark.parametrize("model", MODELS.values(), ids=MODELS)
def test_models_are_rebuilt(again, model):
    assert MODEL.read(again(MODEL.write(model, {})), {}) == model


@dataclasses.dataclass(frozen=True)
class Holder:
    count: int
    context: dict
    note: str | None = None
    unit: float | None = 1.0


HOLDER = Fields(Holder, size=PLAIN.at("count"), context=KNOWN, note=PLAIN, unit=PLAIN)


def test_a_form_writes_its_keys_and_not_the_attributes_or_what_is_known():
    stored = HOLDER.write(Holder(3, {"f": print}, unit=None), {})
    assert stored == {"size": 3, "unit": None}
    assert HOLDER.read(stored, {"context": {"f": abs}}) == Holder(3, {"f": abs}, unit=None)


def test_a_field_that_its_form_lacks_is_not_lost_in_silence():
    with pytest.raises(TypeError, match="Holder does not match its fields"):
        Fields(Holder, count=PLAIN, context=KNOWN, note=PLAIN).write(Holder(3, {}), {})


@pytest.mark.parametrize("value", [Holder(1, {}), print, {1: 2}, np.array([None]), {3}])
def test_anything_else_is_refused_when_written(again, value):
    with pytest.raises(TypeError, match="cannot hold"):
        again(value)
