"""Writing a file so that a failure leaves any earlier file of that name whole."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO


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
