"""Running fits through joblib, on whichever backend the caller has chosen."""

import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from uuid import uuid4

from drift_formula.exceptions import warn
from drift_formula.progress import abandoned, progress_bar

Warned = tuple[type[Warning], str]

NAMED_IN_A_MESSAGE = 5

# How a fit fails on its rows: our own errors are ValueErrors, as are numpy's of linear algebra,
# and torch's are RuntimeErrors. A TypeError, from a wrong option say, is the caller's at once.
FIT_FAILURES = (ValueError, ArithmeticError, RuntimeError, MemoryError)


class _WarningRecorder:
    """Keeps each thread's warnings apart, which ``catch_warnings`` cannot do alone.

    A Dask worker runs several tasks at once in threads. The first to start redirects the process's
    warnings, and the last to finish restores them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._logs: dict[int, list[list[Warned]]] = {}
        self._restore = ExitStack()

    @contextmanager
    def recording(self) -> Iterator[list[Warned]]:
        thread = threading.get_ident()
        log: list[Warned] = []
        with self._lock:
            if not self._logs:
                self._restore.enter_context(warnings.catch_warnings())
                warnings.simplefilter("always", UserWarning)
                warnings.simplefilter("always", RuntimeWarning)
                warnings.showwarning = partial(self._record, warnings.showwarning)
            self._logs.setdefault(thread, []).append(log)
        try:
            yield log
        finally:
            with self._lock:
                self._logs[thread].pop()
                if not self._logs[thread]:
                    del self._logs[thread]
                if not self._logs:
                    self._restore.close()

    def _record(self, show: Any, message: Any, category: type[Warning], *where: Any) -> None:
        if logs := self._logs.get(threading.get_ident()):
            logs[-1].append((category, str(message)))
        else:
            show(message, category, *where)


recorded_warnings = _WarningRecorder().recording


@contextmanager
def forwarded_warnings() -> Iterator[None]:
    """A warning on a worker of a Dask cluster is raised by its clients."""
    distributed = sys.modules.get("distributed")
    if distributed is None:
        yield
        return
    with recorded_warnings() as warned:
        yield
    for category, message in dict.fromkeys(warned):
        distributed.warn(message, category)


def is_partitioned(data: object) -> bool:
    """Whether it is a Dask frame, which does not take importing Dask."""
    return isinstance(data, getattr(sys.modules.get("dask.dataframe"), "DataFrame", ()))


@dataclass(frozen=True)
class _Outcome:
    value: Any
    error: Exception | None
    warned: list[Warned]


_INTERRUPTED: set[str] = set()  # the calls of this process that ended before their tasks


def _is_abandoned(call: str) -> bool:
    """Neither joblib nor Dask can stop a thread, so its fit asks at each step."""
    if call in _INTERRUPTED:
        return True
    module = sys.modules.get("distributed.worker")
    if module is None or (key := getattr(module.thread_state, "key", None)) is None:
        return False
    return getattr(module.get_worker().state.tasks.get(key), "state", None) == "cancelled"


class _Attempt:
    """A task of one call. Dask's key for it holds its name, which is that call's."""

    def __init__(self, task: Callable[[], Any], call: str) -> None:
        self.task, self.__name__ = task, call

    def __call__(self) -> _Outcome:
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
    """joblib kills its own workers, but leaves threads running and Dask's tasks queued."""
    _INTERRUPTED.add(call)
    if (client := getattr(backend, "client", None)) is not None:
        from distributed import Future

        client.cancel([Future(key, client) for key in list(client.futures) if call in str(key)])


def run_all(
    tasks: Mapping[Any, Callable[[], Any]], noun: str, n_jobs: int | None, progress: bool | None
) -> tuple[dict[Any, Any], dict[Any, Exception]]:
    """The values of the tasks that succeeded and the errors of the others, by the tasks' keys.

    Warnings are raised again here, once each, with the keys of the tasks that gave them. If every
    task fails, the first error is raised. Worker threads are limited by joblib and by Dask.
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
    calls = (delayed(_Attempt(task, call))() for task in tasks.values())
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
    """Such as ``folds 0, 1, 2, 3, 4 and 5 more``."""
    rest = len(keys) - NAMED_IN_A_MESSAGE
    names = ", ".join(repr(key) for key in keys[:NAMED_IN_A_MESSAGE])
    return f"{noun}{'s' * (len(keys) > 1)} {names}" + (f" and {rest} more" if rest > 0 else "")
