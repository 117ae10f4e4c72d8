"""The container of a model file: an uncompressed zip of JSON and arrays, with a checksum."""

import hashlib
import json
import math
import os
import shutil
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from drift_formula.exceptions import DataError

FORMAT = "drift_formula"
VERSION = 3
MAX_UNPACKED_BYTES = 4 * 2**30

# Booleans, numbers, dates and durations. Arrays of objects would need pickle.
ARRAY_KINDS = "biufcMm"
DIGEST_LENGTH = 64


def write_archive(path: Path, tree: Any, arrays: Sequence[np.ndarray]) -> None:
    """Replace ``path`` with a complete new file, or on failure leave it as it was."""
    text = json.dumps(tree, allow_nan=False, separators=(",", ":"))
    # The margins cover the zip and array headers, so that whatever is written can be read.
    _check_size(path, 1024 + len(text) + sum(array.nbytes + 1024 for array in arrays))
    with replacing(path) as file:
        with zipfile.ZipFile(file, "w") as archive:
            # A bare ZipInfo carries a fixed date, so the same model gives the same bytes.
            header = json.dumps({"format": FORMAT, "version": VERSION})
            archive.writestr(zipfile.ZipInfo("header.json"), header)
            archive.writestr(zipfile.ZipInfo("model.json"), text)
            for number, array in enumerate(arrays):
                with archive.open(f"arrays/{number}.npy", "w", force_zip64=True) as member:
                    npy.write_array(member, array, version=(1, 0), allow_pickle=False)
            archive.comment = bytes(DIGEST_LENGTH)
        file.write(_digest(file))


def read_archive(path: Path, file: IO[bytes]) -> tuple[int, Any, dict[int, np.ndarray]]:
    """Return the format's version, the JSON tree and the arrays. ``path`` is only for messages."""
    size = file.seek(0, os.SEEK_END)
    _check_size(path, size)
    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        unpacked = sum(member.file_size for member in members)
        _check_size(path, unpacked)
        version = _version(path, archive)
        if unpacked > size or any(member.compress_type != zipfile.ZIP_STORED for member in members):
            raise ValueError("it has been repacked, or claims to hold more than its own size")
        if _digest(file) != file.read():
            raise ValueError("its checksum does not match its contents")
        arrays = {
            number: _read_array(archive, f"arrays/{number}.npy")
            for number in range(len(members) - 2)
        }
        return version, json.loads(archive.read("model.json")), arrays


def _check_size(path: Path, size: int) -> None:
    if size > MAX_UNPACKED_BYTES:
        raise DataError(
            f"The model file {str(path)!r} takes {size:,} bytes unpacked, and the limit is "
            f"{MAX_UNPACKED_BYTES:,}. A model saved without data=True is far smaller."
        )


def _version(path: Path, archive: zipfile.ZipFile) -> int:
    """Return the format's version. It is checked first, as a later format may change the rest."""
    member = archive.getinfo("header.json")
    # zipfile bounds what one read inflates for these two methods only.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise ValueError("it has been repacked")
    with archive.open(member) as stream:
        header = json.loads(stream.read(4096))
    if header["format"] != FORMAT or header["version"] < 1:
        raise ValueError("its header names another format")
    if header["version"] > VERSION:
        raise DataError(
            f"{str(path)!r} was saved by a newer drift_formula, in format version "
            f"{header['version']}. This one reads up to version {VERSION}: upgrade it."
        )
    return header["version"]


def _digest(file: IO[bytes]) -> bytes:
    """Return the SHA-256 of all bytes before the checksum, and leave the file positioned there."""
    length, block = max(0, file.seek(0, os.SEEK_END) - DIGEST_LENGTH), 2**20
    digest = hashlib.sha256()
    file.seek(0)
    for start in range(0, length, block):
        digest.update(file.read(min(block, length - start)))
    return digest.hexdigest().encode()


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    with archive.open(name) as member:
        # numpy allocates whatever the header claims before it reads, so look at the claim first.
        if npy.read_magic(member) != (1, 0):
            raise ValueError(f"{name} has an unknown kind of header")
        shape, _, dtype = npy.read_array_header_1_0(member)
        if dtype.kind not in ARRAY_KINDS:
            raise ValueError(f"{name} holds {dtype}, not numbers")
        if math.prod(shape) * dtype.itemsize != archive.getinfo(name).file_size - member.tell():
            raise ValueError(f"{name} claims the shape {shape}, which does not match its size")
        member.seek(0)
        return npy.read_array(member, allow_pickle=False)


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a temporary file that takes the place of ``path`` once it is complete.

    ``~`` is expanded and symbolic links are followed. An earlier file's permissions are kept.
    """
    given = Path(path).expanduser()
    target = given.resolve()
    if given.exists() and not given.is_file():
        # A pipe or a device, such as /dev/stdout, is written to and must not be replaced.
        with tempfile.TemporaryFile() as file:
            yield file
            file.seek(0)
            given.write_bytes(file.read())
        return
    # Only its owner can enter the folder, so the draft is private until it has its permissions.
    with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name[:40]}.") as folder:
        draft = Path(folder, "draft")
        with draft.open("w+b") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            # Windows has no groups, and elsewhere only a member can give a file to a group.
            with suppress(AttributeError, OSError):
                os.chown(draft, -1, target.stat().st_gid)
            shutil.copymode(target, draft)
        draft.replace(target)
