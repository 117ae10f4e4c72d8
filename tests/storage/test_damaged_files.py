import hashlib
import io
import json
import pickle
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pytest

from drift_formula import DataError, load
from drift_formula.storage import archive, read, write

HEADER = {"format": "drift_formula", "version": 3}


def build(path, tree, *arrays, header=HEADER, compression=zipfile.ZIP_STORED):
    """A file made from docs/file-format.md alone, with a valid digest."""
    with zipfile.ZipFile(path, "w", compression) as file:
        file.writestr("header.json", json.dumps(header))
        file.writestr("model.json", tree if isinstance(tree, str) else json.dumps(tree))
        for number, content in enumerate(arrays):
            file.writestr(f"arrays/{number}.npy", content)
        file.comment = bytes(64)
    body = path.read_bytes()[:-64]
    path.write_bytes(body + hashlib.sha256(body).hexdigest().encode())
    return path


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "model.drift"
    write(path, {"estimates": np.arange(3.0)})
    return path


def test_a_file_built_from_the_documented_format_is_read(path):
    build(path, [1.5, {"$array": 0}], npy(np.arange(3)))
    number, array = read(path)
    assert (number, array.tolist()) == (1.5, [0, 1, 2])


def test_numpy_opens_the_arrays_without_pickle(path):
    with np.load(path, allow_pickle=False) as file:
        assert file["arrays/0"].tolist() == [0, 1, 2]


def test_the_same_value_gives_the_same_bytes(path):
    before = path.read_bytes()
    write(path, read(path))
    assert path.read_bytes() == before


def test_every_cut_and_every_altered_byte_is_refused(path):
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        for damaged in whole[:at], whole[:at] + bytes([byte ^ 1]) + whole[at + 1 :]:
            path.write_bytes(damaged)
            with pytest.raises(DataError, match=r"model\.drift"):
                read(path)


def test_an_edit_that_keeps_the_zip_valid_fails_the_checksum(path):
    digest = build(path, 1.5).read_bytes()[-64:]
    path.write_bytes(build(path, 2.5).read_bytes()[:-64] + digest)
    with pytest.raises(DataError, match="checksum"):
        read(path)


def test_a_newer_format_asks_for_an_upgrade(path):
    build(path, 1, header=HEADER | {"version": 4}, compression=zipfile.ZIP_DEFLATED)
    with pytest.raises(DataError, match=r"newer drift_formula, in format version 4.*upgrade"):
        load(path)


def test_other_files_are_told_apart_from_models(path):
    with pytest.raises(DataError, match="does not hold fitted results"):
        load(path)
    path.write_bytes(pickle.dumps([1]))
    with pytest.raises(DataError, match="not a drift_formula model file"):
        load(path)
    with pytest.raises(FileNotFoundError):
        load(path.with_name("absent"))


@pytest.mark.parametrize(
    ("version", "tree", "message"),
    [
        (2, {"$eval": ["1"]}, "holds 'eval', which this drift_formula does not know"),
        (2, {"model": {"name": "cox"}}, "altered"),
        (2, {"model": {"name": "pathlib.Path"}}, "holds 'pathlib.Path'"),
        (2, {"model": {}, "class": "pathlib.Path"}, "holds the entry 'class'"),
        (2, [{"$array": 0}, {"$array": 0}], "altered"),
        pytest.param(2, "[" * 100_000, "altered", id="deep nesting"),
        (1, {"record": ["pathlib.Path", {}]}, "altered"),
        (1, {"eval": ["1"]}, "altered"),
        (1, {"record": ["model", {"name": "cox"}]}, "altered"),
        (1, [1, 2], "altered"),
        (1, {"tuple": [{"array": 0}, {"array": 0}]}, "altered"),
        pytest.param(1, '{"tuple":[' * 100_000, "altered", id="deep nesting in format 1"),
    ],
)
def test_only_known_values_are_built(path, version, tree, message):
    with pytest.raises(DataError, match=message):
        load(build(path, tree, npy(np.zeros(1)), header=HEADER | {"version": version}))


def test_a_pickled_array_is_not_unpickled(path):
    marker = path.with_name("marker")

    class Touch:
        def __reduce__(self):
            return marker.touch, ()

    with pytest.raises(DataError, match="not numbers"):
        read(build(path, {"$array": 0}, npy(np.array([Touch()]))))
    assert not marker.exists()


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(path, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    before = path.read_bytes()
    monkeypatch.setattr(np.lib.format, "write_array", interrupt)
    with pytest.raises(KeyboardInterrupt):
        write(path, np.ones(5))
    assert path.read_bytes() == before
    assert list(path.parent.iterdir()) == [path]


def test_a_file_too_large_to_read_is_not_written(path):
    with pytest.raises(DataError, match="limit is 4,294,967,296"):
        write(path, np.broadcast_to(0.0, archive.MAX_UNPACKED_BYTES // 8))


CAPPED_READER = """
import resource, sys
from drift_formula import DataError, load

with open("/proc/self/statm") as file:
    cap = int(file.read().split()[0]) * resource.getpagesize() + 32 * 2**20
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
for path in sys.argv[1:]:
    try:
        load(path)
    except DataError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the memory cap is Linux's")
def test_files_that_claim_huge_contents_are_refused_under_a_memory_cap(tmp_path):
    zeros = npy(np.zeros(2**23))
    bomb = build(tmp_path / "bomb", {"$array": 0}, zeros, compression=zipfile.ZIP_DEFLATED)

    header = io.BytesIO()
    claim = {"descr": "<f8", "fortran_order": False, "shape": (10**6, 10**6)}
    np.lib.format.write_array_header_1_0(header, claim)
    shape = build(tmp_path / "shape", {"$array": 0}, header.getvalue())

    sizes = build(tmp_path / "sizes", 1)
    content = bytearray(sizes.read_bytes())
    for entry in content.index(b"PK\1\2"), content.rindex(b"PK\1\2"):
        struct.pack_into("<I", content, entry + 24, 3 * 2**30)  # the member's unpacked size
    sizes.write_bytes(content)

    command = [sys.executable, "-c", CAPPED_READER, bomb, shape, sizes]
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert "repacked" in errors[0]
    assert "claims the shape (1000000, 1000000)" in errors[1]
    assert "6,442,450,944 bytes unpacked, and the limit" in errors[2]
