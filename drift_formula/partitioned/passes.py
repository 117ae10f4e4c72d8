"""Passes over the partitions on Dask's scheduler.

Results are added in a fixed order, so they do not depend on the order in which workers finish.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch

from drift_formula.engine.device import torch_defaults
from drift_formula.exceptions import DataError, FormulaError, recorded_warnings
from drift_formula.partitioned.allocator import reusing_memory
from drift_formula.progress import progress_bar

FAN_IN = 8  # results that one task adds up, and so holds in memory at once

Merge = Callable[[Any, Any], Any]


def add(a: Any, b: Any) -> Any:
    """Return the sum of two results, through dicts and tuples. None adds nothing."""
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, dict):
        return {key: add(a.get(key), b.get(key)) for key in a | b}
    if isinstance(a, tuple):
        return getattr(a, "_make", tuple)(map(add, a, b))
    return a + b


@dataclass(frozen=True)
class _Refusal:
    """An error in the data, passed on as a result so that the first partition's is raised."""

    error: Exception


@torch_defaults
def _attempt(job: Callable[..., Any], *arguments: Any) -> Any:
    """Return the job's result, or a `_Refusal` if it finds an error in the data."""
    # Warnings about the rows are issued once, by the client.
    with torch.no_grad(), recorded_warnings():
        try:
            return job(*arguments)
        except (DataError, FormulaError) as error:
            return _Refusal(error.with_traceback(None))


def _on_partition(chunks: Any, work: Callable[..., Any], *shared: Any) -> Any:
    return chunks if isinstance(chunks, _Refusal) else _attempt(work, chunks, *shared)


def _merged(merge: Merge, results: Iterable[Any]) -> Any:
    """Return the results merged from left to right, or the first refusal among them."""

    def join(a: Any, b: Any) -> Any:
        if isinstance(a, _Refusal) or b is None:
            return a
        return b if isinstance(b, _Refusal) or a is None else merge(a, b)

    return reduce(join, results, None)


def _folded(job: Callable[..., Any], merge: Merge, chunks: Any, *shared: Any) -> Any:
    """Return the merged results of a job on each chunk of a partition."""
    return _merged(merge, (chunk.apply(partial(job, *shared)) for chunk in chunks))


def _mapped(job: Callable[..., Any], chunks: Any) -> tuple[Any, Any]:
    """Return the new chunks that a job makes of a partition's, and the total of its sums."""
    kept, total = [], None
    for made, sums in filter(None, (chunk.apply(job) for chunk in chunks)):
        kept.append(made)
        total = add(total, sums)
    return kept, total


def _item(which: int, pair: Any) -> Any:
    return pair if isinstance(pair, _Refusal) else pair[which]


def _itself(value: Any) -> Any:
    return value


def _task(value: Any) -> Any:
    """Return a task that gives the value. Unlike scattered data, it survives a worker's loss."""
    from dask.delayed import delayed

    return delayed(partial(_itself, value), pure=False)()


def _reduced(results: Any, merge: Merge) -> Any:
    """Return a task that merges a bag of results, always in the order of their partitions."""
    combine = partial(_attempt, _merged, merge)
    # A reduction starts with a task for each partition. Grouping the results first saves most.
    groups = results.repartition(math.ceil(results.npartitions / FAN_IN))
    return groups.reduction(combine, combine, FAN_IN, name="merge").to_delayed(False)


def _client() -> Any:
    """Return the cluster's client if Dask would send work there, or else None."""
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "cancel") else None


@dataclass
class Passes:
    """Runs passes over the partitions, and keeps track of what the workers hold for them.

    The partitions are a Dask bag with one item each. An item is an iterable of chunks, and a chunk
    can ``apply`` a job to itself.
    """

    on_progress: Callable[[], object]
    client: Any
    held: list[Any] = field(default_factory=list)

    def total(self, parts: Any, job: Callable[..., Any], *shared: Any, merge: Merge = add) -> Any:
        """Return the sum of ``job(*shared, chunk)``. The ``shared`` values come from `share`."""
        results = parts.map(_on_partition, _task(partial(_folded, job, merge)), *shared)
        return self._run(results, _reduced(results, merge), False)[1]

    def keep(self, parts: Any, job: Callable[..., Any]) -> tuple[Any, Any]:
        """Run a job that turns a chunk into a new chunk and some sums.

        Returns the new partitions, which stay on the workers, and the total of the sums.
        """
        pairs = parts.map(_on_partition, _task(partial(_mapped, job)))
        kept, sums = (pairs.map(partial(_item, which)) for which in range(2))
        return self._run(kept, _reduced(sums, add), True)

    def share(self, value: Any) -> Any:
        """Return a task for a value that is sent to each worker once, and used in many passes."""
        if self.client is None:
            return _task(value)
        self.held.append(task := self.client.persist(_task(value)))
        return task

    def release(self, collection: Any) -> None:
        """Stop the work on a collection and free its memory, whoever still refers to it."""
        if self.client is not None:
            self.client.cancel(collection)
        self.held = [each for each in self.held if each is not collection]

    def _run(self, leaves: Any, root: Any, keep: bool) -> tuple[Any, Any]:
        """Return the bag of ``leaves`` if it is to be kept, and the value of the ``root``."""
        run = self._locally if self.client is None else self._on_cluster
        kept, total = run(leaves, root, keep)
        if isinstance(total, _Refusal):
            raise total.error
        return kept, total

    def _locally(self, leaves: Any, root: Any, keep: bool) -> tuple[Any, Any]:
        from dask.base import get_scheduler, persist
        from dask.callbacks import Callback

        # A bag would by default use processes, and so copy the rows in every pass.
        options = {"scheduler": get_scheduler(collections=[root]), "optimize_graph": False}
        keys = set(leaves.__dask_keys__())
        with Callback(posttask=lambda key, *_: key in keys and self.on_progress()):
            if not keep:
                return None, root.compute(**options)
            root, leaves = persist(root, leaves, **options)
        return leaves, root.compute(**options)

    def _on_cluster(self, leaves: Any, root: Any, keep: bool) -> tuple[Any, Any]:
        from distributed import as_completed, futures_of

        root, leaves = self.client.persist([root, leaves], optimize_graph=False)
        waiting = as_completed(futures_of(leaves))
        if keep:
            self.held.append(leaves)
        else:
            # Each result is then dropped as soon as it has been added, which bounds the memory.
            leaves = None
        try:
            for _ in waiting:
                self.on_progress()
            return leaves, futures_of(root)[0].result()
        except BaseException:
            self.client.cancel(list(waiting.futures))
            raise
        finally:
            self.client.cancel(root)


@contextmanager
def passes(description: str, progress: bool | None) -> Iterator[Passes]:
    """Open a series of passes with a progress bar, and free the workers' memory at its end."""
    client = _client()
    with progress_bar(description, None, progress, " partitions") as bar, reusing_memory(client):
        session = Passes(bar.update, client)
        try:
            yield session
        finally:
            for collection in session.held:
                session.release(collection)
