"""Tasks give the same values, errors and warnings on every joblib backend."""

import threading
import warnings
from functools import partial

import joblib
import pytest

from drift_formula.exceptions import ConvergenceWarning, recorded_warnings, warn
from drift_formula.parallel import run_all


def test_a_warning_is_raised_once_with_the_tasks_that_gave_it():
    tasks = {key: partial(warn, "flat", ConvergenceWarning) for key in "abcdefg"} | {"h": int}
    with pytest.warns(ConvergenceWarning) as caught:
        run_all(tasks, "group", None, False)
    assert [str(w.message) for w in caught] == [
        "In groups 'a', 'b', 'c', 'd', 'e' and 2 more: flat"
    ]
    assert caught[0].filename == __file__


def test_threads_that_overlap_keep_their_own_warnings():
    both_running = threading.Barrier(2, timeout=30)

    def task(text):
        both_running.wait()
        warn(text, ConvergenceWarning)
        both_running.wait()

    with pytest.warns(ConvergenceWarning) as caught, joblib.parallel_config(backend="threading"):
        before = list(warnings.filters), warnings.showwarning
        run_all({0: partial(task, "a"), 1: partial(task, "b")}, "fold", 2, False)
        assert (warnings.filters, warnings.showwarning) == before
    assert [str(w.message) for w in caught] == ["In fold 0: a", "In fold 1: b"]


def test_a_task_runs_under_the_callers_warning_settings():
    def settings():
        return list(warnings.filters), warnings.showwarning

    assert run_all({0: settings}, "fold", None, False)[0] == {0: settings()}


def test_recording_leaves_the_warnings_of_other_threads_alone():
    other = threading.Thread(target=warn, args=("theirs", ConvergenceWarning))
    with pytest.warns(ConvergenceWarning, match="theirs"), recorded_warnings() as recorded:
        warn("mine", ConvergenceWarning)
        other.start()
        other.join()
    assert recorded == [(ConvergenceWarning, "mine")]


def test_another_librarys_warning_comes_back_from_a_worker_process():
    tasks = dict.fromkeys("ab", partial(warnings.warn, "overflow", RuntimeWarning))
    with pytest.warns(RuntimeWarning) as caught:
        run_all(tasks, "group", 2, False)
    assert [str(w.message) for w in caught] == ["In groups 'a', 'b': overflow"]


def test_a_failed_task_does_not_lose_the_others():
    values, errors = run_all({1: partial(int, "x"), 2: partial(int, "7")}, "fold", None, False)
    assert values == {2: 7}
    assert list(errors) == [1]


def test_the_error_is_raised_when_every_task_fails():
    with pytest.raises(ValueError, match="'x'"):
        run_all({1: partial(int, "x"), 2: partial(int, "y")}, "fold", None, False)


def test_progress_is_shown_only_when_asked_for_or_long(capsys):
    run_all({0: int}, "fold", None, None)
    assert not capsys.readouterr().err
    run_all({0: int}, "fold", None, True)
    assert "Folds" in capsys.readouterr().err


def test_the_forking_backend_is_refused_by_name():
    refusal = pytest.raises(ValueError, match=r"'multiprocessing' backend.*Use 'loky'")
    with refusal, joblib.parallel_config(backend="multiprocessing"):
        run_all({0: int}, "fold", 2, False)
