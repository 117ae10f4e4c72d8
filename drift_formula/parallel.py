"""Running fits through joblib, on whichever backend the caller has chosen."""

import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from drift_formula.exceptions import Warned, recorded_warnings, warn
from drift_formula.progress import abandoned, progress_bar

MAX_LISTED = 5  # keys that a message names, so that it stays one line

# The exceptions by which a fit can fail on its data. Ours and numpy's LinAlgError are ValueErrors,
# and torch's are RuntimeErrors. Any other, such as the TypeError of a wrong option, is raised at
# once.
FIT_FAILURES = (ValueError, ArithmeticError, RuntimeError, MemoryError)


def _dask_task_key() -> Any:
    """Return the key of the task that this thread runs on a Dask worker, or None."""
    module = sys.modules.get("distributed.worker")
    return None if module is None else getattr(module.thread_state, "key", None)


@contextmanager
def forwarded_warnings() -> Iterator[None]:
    """On a Dask worker, send the warnings of this block to the cluster's clients, once each."""
    if _dask_task_key() is None:
        yield
        return
    with recorded_warnings() as warned:
        yield
    for category, message in dict.fromkeys(warned):
        sys.modules["distributed"].warn(message, category)


def is_partitioned(data: object) -> bool:
    """Return whether the data are a Dask DataFrame, without importing Dask."""
    return isinstance(data, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ()))


@dataclass(frozen=True)
class _Outcome:
    value: Any
    error: Exception | None
    warned: list[Warned]


_INTERRUPTED: set[str] = set()  # calls of `run_all` that ended before their tasks did


def _is_abandoned(call: str) -> bool:
    """Return whether the caller has stopped waiting for this call's tasks.

    Neither joblib nor Dask can stop a running thread, so a fit checks this at each iteration.
    """
    if call in _INTERRUPTED:
        return True
    if (key := _dask_task_key()) is None:
        return False
    task = sys.modules["distributed"].get_worker().state.tasks.get(key)
    return getattr(task, "state", None) == "cancelled"


class _Task:
    """A task that returns its value, its error and its warnings instead of raising them.

    Dask builds a task's key from ``__name__``, which lets `_abandon` find the tasks of one call.
    """

    def __init__(self, task: Callable[[], Any], call: str) -> None:
        self.task, self.__name__, self.caller_pid = task, call, os.getpid()

    def __call__(self) -> _Outcome:
        if os.getpid() == self.caller_pid or threading.current_thread() != threading.main_thread():
            return self._run()
        # A joblib worker process runs one task at a time, so the process-wide catch_warnings is
        # safe here, and it brings back the warnings of other libraries too.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            warnings.simplefilter("always", RuntimeWarning)
            outcome = self._run()
        outcome.warned.extend((each.category, str(each.message)) for each in caught)
        return outcome

    def _run(self) -> _Outcome:
        before = abandoned.get()
        token = abandoned.set(lambda: before() or _is_abandoned(self.__name__))
        with recorded_warnings() as warned:
            try:
                return _Outcome(self.task(), None, warned)
            except FIT_FAILURES as error:
                return _Outcome(None, error, warned)
            finally:
                abandoned.reset(token)


def _abandon(call: str, backend: Any) -> None:
    """Cancel a call's tasks. joblib kills worker processes, but not threads or Dask tasks."""
    _INTERRUPTED.add(call)
    if (client := getattr(backend, "client", None)) is not None:
        from distributed import Future

        client.cancel([Future(key, client) for key in list(client.futures) if call in str(key)])


def run_all(
    tasks: Mapping[Any, Callable[[], Any]], noun: str, n_jobs: int | None, progress: bool | None
) -> tuple[dict[Any, Any], dict[Any, Exception]]:
    """Run the tasks, and return the values of those that succeed and the errors of the others.

    Both dicts have the tasks' keys. Each distinct warning is issued once here, with the keys of the
    tasks that gave it. If every task fails, the first error is raised. joblib and Dask limit the
    number of threads in each worker.
    """
    from joblib.parallel import MultiprocessingBackend, Parallel, delayed, get_active_backend

    if isinstance(backend := get_active_backend()[0], MultiprocessingBackend):
        raise ValueError(
            "joblib's 'multiprocessing' backend is not supported, as torch can hang in a forked "
            "process. Use 'loky', which is the default, 'threading' or 'dask'."
        )
    # Dask scatters a call's arguments to a worker, where they die with it. What is bound to the
    # function stays in the task graph, so that the scheduler can run it again elsewhere.
    call = f"{noun}_{uuid4().hex}"
    calls = (delayed(_Task(task, call))() for task in tasks.values())
    outcomes = {}
    with progress_bar(f"{noun.capitalize()}s", len(tasks), progress) as bar:
        try:
            parallel = Parallel(n_jobs=n_jobs, batch_size=1, return_as="generator")
            with closing(parallel(calls)) as finished:
                for key, outcome in zip(tasks, finished, strict=True):
                    outcomes[key] = outcome
                    bar.update()
        except BaseException:
            _abandon(call, backend)
            raise

    errors = {key: done.error for key, done in outcomes.items() if done.error is not None}
    if len(errors) == len(tasks):
        raise next(iter(errors.values()))
    sources: dict[Warned, list[Any]] = {}
    for key, outcome in outcomes.items():
        for warned in dict.fromkeys(outcome.warned):
            sources.setdefault(warned, []).append(key)
    for (category, message), keys in sources.items():
        warn(message if len(tasks) == 1 else f"In {listed(noun, keys)}: {message}", category)
    return {key: done.value for key, done in outcomes.items() if key not in errors}, errors


def listed(noun: str, keys: list[Any]) -> str:
    """Return a phrase such as ``folds 0, 1, 2, 3, 4 and 5 more``."""
    rest = len(keys) - MAX_LISTED
    names = ", ".join(repr(key) for key in keys[:MAX_LISTED])
    if rest > 0:
        names += f" and {rest} more"
    return f"{noun}s {names}" if len(keys) > 1 else f"{noun} {names}"
