"""Letting Dask's workers reuse the memory that they free, for the duration of some passes.

Dask starts its workers with ``MALLOC_TRIM_THRESHOLD_``, which makes glibc map every array of over
128 kB afresh and unmap it when it is freed. The page faults then cost more than the arithmetic.
"""

import ctypes
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_TRIM = "MALLOC_TRIM_THRESHOLD_"
_GLIBC_DEFAULT = 2**17  # of each of these settings, in bytes
# Each setting's variable, its number in malloc.h, and its value during the passes. The thresholds
# are the highest that glibc chooses by itself. The padding is the size of a thread's heaps, which
# are otherwise unmapped as soon as they are empty.
_SETTINGS = (
    (_TRIM, -1, 2**26),
    ("MALLOC_TOP_PAD_", -2, 2**26),
    ("MALLOC_MMAP_THRESHOLD_", -3, 2**25),
)
# Dask spills data from this share of a worker's limit, and later pauses it. It counts freed memory
# as used, so from here on that is returned to the system.
_CROWDED = 0.6
_INTERVAL = 100  # milliseconds between checks, as for Dask's own


def _tune(reuse: bool, dask_worker: Any) -> None:
    """Let this worker keep freed memory, or restore its settings and return that memory.

    Without Dask's variable glibc adapts its thresholds, which it cannot be made to do again, so
    they are left alone.
    """
    from tornado.ioloop import PeriodicCallback

    if _TRIM not in os.environ or platform.libc_ver()[0] != "glibc":
        return
    libc, limit = ctypes.CDLL(None), dask_worker.memory_manager.memory_limit
    for variable, number, value in _SETTINGS:
        libc.mallopt(number, value if reuse else int(os.environ.get(variable, _GLIBC_DEFAULT)))
    libc.malloc_trim(0)

    def relieve() -> None:
        if dask_worker.monitor.get_process_memory() > _CROWDED * limit:
            libc.malloc_trim(0)

    if (running := dask_worker.periodic_callbacks.pop(__name__, None)) is not None:
        running.stop()
    if reuse and limit:
        dask_worker.periodic_callbacks[__name__] = watch = PeriodicCallback(relieve, _INTERVAL)
        watch.start()


@contextmanager
def reusing_memory(client: Any) -> Iterator[None]:
    """Let the workers of any client reuse freed memory within this context."""
    if client is None:
        yield
        return
    client.run(_tune, True, on_error="ignore")
    try:
        yield
    finally:
        client.run(_tune, False, on_error="ignore")
