"""Passes over partitions on Dask's scheduler, each reduced as a tree in a fixed order."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import torch

from drift_formula.engine.device import torch_defaults
from drift_formula.exceptions import DataError, FormulaError, recorded_warnings
from drift_formula.progress import progress_bar

FAN_IN = 8  # results that one task adds up

Merge = Callable[[Any, Any], Any]


def add(a: Any, b: Any) -> Any:
    """The sum of two results, through dicts and tuples. None is nothing, and True wins."""
    if a is None or b is None:
        return b if a is None else a
    if isinstance(a, dict):
        return {key: add(a.get(key), b.get(key)) for key in a | b}
    if isinstance(a, tuple):
        return getattr(a, "_make", tuple)(map(add, a, b))
    return a + b


@dataclass(frozen=True)
class _Refusal:
    """A fault of the data as a result, so that the first partition's is the one that is raised."""

    error: Exception


@torch_defaults
def _attempt(job: Callable[..., Any], *arguments: Any) -> Any:
    # What the rows give cause to warn of is said once, by the client.
    with torch.no_grad(), recorded_warnings():
        try:
            return job(*arguments)
        except (DataError, FormulaError) as error:
            return _Refusal(error.with_traceback(None))


def _merged(merge: Merge, results: Iterable[Any]) -> Any:
    def join(a: Any, b: Any) -> Any:
        if isinstance(a, _Refusal) or b is None:
            return a
        return b if isinstance(b, _Refusal) or a is None else merge(a, b)

    return reduce(join, results, None)


def _branch(merge: Merge, *results: Any) -> Any:
    return _attempt(_merged, merge, results)


def _folded(job: Callable[..., Any], merge: Merge, chunks: Any, *shared: Any) -> Any:
    if isinstance(chunks, _Refusal):
        return chunks
    return _merged(merge, (chunk.apply(partial(job, *shared)) for chunk in chunks))


def _mapped(job: Callable[..., Any], merge: Merge, chunks: Any) -> tuple[Any, Any]:
    kept, total = [], None
    for made, sums in filter(None, (chunk.apply(job) for chunk in chunks)):
        kept.append(made)
        total = _merged(merge, [total, sums])
    return kept, total


def _half(which: int, result: Any) -> Any:
    return result if isinstance(result, _Refusal) else result[which]


def _itself(value: Any) -> Any:
    return value


def _task(function: Callable[..., Any], *arguments: Any) -> Any:
    from dask.delayed import delayed

    return delayed(function, pure=False)(*arguments)


def _node(value: Any) -> Any:
    """A task that gives the value. Unlike scattered data, it outlives the workers that hold it."""
    return _task(partial(_itself, value))


def _tree(merge: Merge, nodes: list[Any]) -> Any:
    groups = (nodes[at : at + FAN_IN] for at in range(0, len(nodes), FAN_IN))
    branches = [_task(partial(_branch, merge), *group) for group in groups]
    return branches[0] if len(branches) == 1 else _tree(merge, branches)


def _client() -> Any:
    """The cluster's client, if Dask would send work there."""
    from dask.base import get_scheduler

    owner = getattr(get_scheduler(), "__self__", None)
    return owner if hasattr(owner, "cancel") else None


@dataclass
class Passes:
    """Runs passes, and keeps track of what the workers hold for them.

    A partition is a task that gives chunks, each of which can ``apply`` a job to itself.
    """

    tick: Callable[[], object]
    client: Any
    held: list[Any] = field(default_factory=list)

    def total(
        self, parts: Sequence[Any], job: Callable[..., Any], *shared: Any, merge: Merge = add
    ) -> Any:
        """The sum of ``job(*shared, chunk)``, where `share` gave the ``shared`` values."""
        work = _node(partial(_folded, job, merge))
        leaves = [_task(_attempt, work, part, *shared) for part in parts]
        return self._run(leaves, _tree(merge, leaves), False)[1]

    def keep(self, parts: Sequence[Any], job: Callable[..., Any]) -> tuple[list[Any], Any]:
        """Of the pairs that the job gives, the first stay on the workers and the second add up."""
        work = _node(partial(_mapped, job, add))
        both = [_task(_attempt, work, part) for part in parts]
        kept, sums = ([_task(_half, which, each) for each in both] for which in range(2))
        return self._run(kept, _tree(add, sums), True)

    def share(self, value: Any) -> Any:
        """A value that goes to each worker once, for many passes."""
        if self.client is None:
            return _node(value)
        self.held.append(node := self.client.persist(_node(value)))
        return node

    def release(self, nodes: Sequence[Any]) -> None:
        """Stop the work on these, and free their memory, whoever still refers to them."""
        keys = {node.key for node in nodes}
        if self.client is not None and nodes:
            self.client.cancel(list(nodes))
        self.held = [node for node in self.held if node.key not in keys]

    def _run(self, leaves: list[Any], root: Any, keep: bool) -> tuple[list[Any], Any]:
        run = self._locally if self.client is None else self._on_cluster
        kept, total = run(leaves, root, keep)
        if isinstance(total, _Refusal):
            raise total.error
        return kept, total

    def _locally(self, leaves: list[Any], root: Any, keep: bool) -> tuple[list[Any], Any]:
        from dask.base import compute
        from dask.callbacks import Callback

        keys = {leaf.key for leaf in leaves}
        with Callback(posttask=lambda key, *_: key in keys and self.tick()):
            total, *kept = compute(root, *leaves * keep, optimize_graph=False)
        return list(map(_node, kept)), total

    def _on_cluster(self, leaves: list[Any], root: Any, keep: bool) -> tuple[list[Any], Any]:
        from distributed import as_completed, futures_of

        root, *leaves = self.client.persist([root, *leaves], optimize_graph=False)
        self.held += [root, *leaves * keep]
        waiting, leaves = as_completed(futures_of(leaves)), leaves * keep
        try:
            # A leaf is let go as it finishes, so that its result lives only until it is added.
            for _ in waiting:
                self.tick()
            return leaves, futures_of(root)[0].result()
        except BaseException:
            self.client.cancel(list(waiting.futures))
            raise
        finally:
            self.held = [node for node in self.held if node is not root]
            self.client.cancel(root)


@contextmanager
def passes(description: str, progress: bool | None) -> Iterator[Passes]:
    """With a bar that counts partitions. However it ends, the workers are left with nothing."""
    with progress_bar(description, None, progress, " partitions") as bar:
        session = Passes(bar.update, _client())
        try:
            yield session
        finally:
            session.release(session.held)
