"""Fits in other processes, under joblib's own backend and on a Dask cluster on loopback."""

import os
import platform
import signal
import threading
import time
from contextlib import contextmanager
from functools import partial

import dask.dataframe as dd
import joblib
import numpy as np
import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster

from drift_formula import ConvergenceWarning, DataWarning, cross_validate, drift, fit_groups
from drift_formula.parallel import run_all
from drift_formula.partitioned.passes import passes
from drift_formula.progress import progress_bar

FORMULA = "y | s(x, k=6) ~ normal"
RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.normal(size=240), "site": np.arange(240) % 4})
DATA["y"] = np.sin(2 * DATA.x) + RNG.normal(0, 0.5, 240)


@pytest.fixture(scope="module")
def unlimited_threads():
    """Limits that the caller has set are passed on to workers, and would hide the default."""
    with pytest.MonkeyPatch.context() as patch:
        for library in ("OMP", "MKL", "OPENBLAS"):
            patch.delenv(f"{library}_NUM_THREADS", raising=False)
        yield


@contextmanager
def two_workers():
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster) as client,
    ):
        yield client


@pytest.fixture(scope="module")
def client(unlimited_threads):
    with two_workers() as client:
        yield client


@pytest.fixture
def spare_client():
    """Dask does not always replace a worker that is killed, so no other test shares these."""
    with two_workers() as client:
        yield client


@pytest.fixture(params=["loky", "dask"])
def workers(request, unlimited_threads):
    """A context in which calls run on two worker processes without being told so."""
    if request.param == "loky":
        return partial(joblib.parallel_config, backend="loky", n_jobs=2)
    request.getfixturevalue("client")
    return partial(joblib.parallel_config, backend="dask")


def everything():
    groups = fit_groups(FORMULA, DATA, by="site")
    return (
        pd.DataFrame({site: fit.predict(DATA) for site, fit in groups.items()}),
        cross_validate(FORMULA, DATA, cv=3),
        drift(FORMULA, DATA).fit().compare("gam", cv=2).table,
    )


def test_workers_give_the_numbers_of_a_serial_run(workers):
    with workers():
        parallel = everything()
    for theirs, serial in zip(parallel, everything(), strict=True):
        pd.testing.assert_frame_equal(theirs, serial, rtol=1e-8)


def test_a_warning_in_a_worker_reaches_the_callers_line(workers):
    data = DATA.assign(high=np.where(DATA.site == 2, DATA.x > 0, DATA.y > 0))
    with workers(), pytest.warns(ConvergenceWarning, match="In group 2: ") as caught:
        fit_groups("high ~ x", data, by="site", firth=False)
    assert {w.filename for w in caught if w.category is ConvergenceWarning} == {__file__}


def test_workers_share_the_cores(workers):
    def threads():
        import threadpoolctl
        import torch

        pools = [pool["num_threads"] for pool in threadpoolctl.threadpool_info()]
        return os.getpid(), max(torch.get_num_threads(), *pools)

    with workers():
        found, _ = run_all(dict.fromkeys(range(4), threads), "task", None, False)
    assert os.getpid() not in dict(found.values())
    assert max(dict(found.values()).values()) <= max(joblib.cpu_count() // 2, 1)


def test_fits_leave_no_threads_behind():
    model = drift("y ~ x", DATA, family="normal")
    model.fit()
    before = threading.active_count()
    for progress in None, False, True:
        model.fit(progress=progress)
    assert threading.active_count() <= before


def test_work_lost_with_a_dask_worker_is_done_again(client, tmp_path):
    caller, marker = os.getpid(), tmp_path / "died"
    fatal = DATA.x[DATA.site == 2].iloc[0]

    def fragile(x):
        """Ends its own worker, once, in the middle of the third group's fit."""
        if os.getpid() != caller and fatal in np.asarray(x) and not marker.exists():
            marker.touch()
            os._exit(1)
        return x

    run = partial(
        fit_groups, "y | s(fragile(x), k=6) ~ normal", DATA, "site", context={"fragile": fragile}
    )
    with joblib.parallel_config(backend="dask"):
        fits = run()
    assert marker.exists()
    assert not fits.failures
    serial = run()
    assert {site: fit.llf for site, fit in fits.items()} == pytest.approx(
        {site: fit.llf for site, fit in serial.items()}, rel=1e-8
    )


def soon(condition, seconds=60):
    end = time.monotonic() + seconds
    while not (met := condition()) and time.monotonic() < end:
        time.sleep(0.02)
    return met


@pytest.fixture
def interrupt_once():
    """As a user's Ctrl-C would. A shell's background job has to be told to listen for it."""
    main = threading.main_thread().ident
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield lambda condition: threading.Thread(
        target=lambda: soon(condition) and signal.pthread_kill(main, signal.SIGINT), daemon=True
    ).start()
    signal.signal(signal.SIGINT, before)


def stops_growing(path):
    def still():
        size = path.stat().st_size
        time.sleep(0.3)
        return path.stat().st_size == size

    return soon(still, 10)


def is_idle(client):
    def tasks(dask_worker):
        return len(dask_worker.state.tasks) + len(dask_worker.data)

    return soon(lambda: not any(client.run(tasks).values()), 20)


@pytest.mark.parametrize("backend", ["loky", "threading", "dask"])
def test_an_interrupt_ends_the_fits_that_are_under_way(backend, client, tmp_path, interrupt_once):
    log = tmp_path / "steps"

    def long_fit():
        with progress_bar("Fitting", None, False) as bar:
            for _ in range(1500):
                with log.open("a") as file:
                    file.write(".")
                time.sleep(0.02)
                bar.update()

    interrupt_once(log.exists)
    with joblib.parallel_config(backend=backend), pytest.raises(KeyboardInterrupt):
        run_all(dict.fromkeys(range(6), long_fit), "fold", 2, False)
    assert stops_growing(log)
    assert is_idle(client)


MANY = pd.concat([DATA] * 100, ignore_index=True).assign(
    x=lambda d: d.x + RNG.normal(0, 0.1, len(d))
)


def test_a_partitioned_fit_survives_the_loss_of_a_worker(spare_client, monkeypatch, capsys):
    from drift_formula.partitioned.design import PartitionedObjective

    model = drift(FORMULA, dd.from_pandas(MANY, 10))
    undisturbed = model.fit(progress=True)
    assert "partitions" in capsys.readouterr().err
    assert is_idle(spare_client)
    original, lost = PartitionedObjective.trace_gradient, []

    def fatal(*arguments):
        if not lost:
            held = spare_client.run(lambda dask_worker: (len(dask_worker.data), os.getpid()))
            lost.extend(max(held.values()))
            os.kill(lost[1], signal.SIGKILL)
        return original(*arguments)

    monkeypatch.setattr(PartitionedObjective, "trace_gradient", fatal)
    results = model.fit()
    assert lost[0] >= 5
    assert results.llf == undisturbed.llf
    assert results.params.equals(undisturbed.params)


def test_an_interrupt_leaves_nothing_of_a_partitioned_fit(client, tmp_path, interrupt_once):
    slow, log = tmp_path / "slow", tmp_path / "read"

    def read(j):
        if slow.exists():
            with log.open("a") as file:
                file.write(".")
            time.sleep(0.2)
        return MANY[j::30]

    model = drift("y | x ~ normal", dd.from_map(read, range(30), meta=MANY[:0]))
    slow.touch()
    interrupt_once(lambda: log.exists() and log.stat().st_size > 4)
    with pytest.raises(KeyboardInterrupt) as caught:
        model.fit()
    assert is_idle(client), caught
    assert log.stat().st_size < 30
    slow.unlink()
    assert model.fit().llf == pytest.approx(drift("y | x ~ normal", MANY).fit().llf)


def test_a_lazy_prediction_warns_its_client(client):
    results = drift(FORMULA, DATA).fit()
    with pytest.warns(DataWarning, match="far outside") as caught:
        results.predict(dd.from_pandas(DATA.assign(x=DATA.x + 99), 1)).compute()
        soon(lambda: len(caught), 10)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc")
def test_workers_reuse_freed_memory_only_during_the_passes(client):
    def page_faults():
        """Those of filling 8 MB a hundred times."""
        before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
        for _ in range(100):
            bytearray(b"x" * 2**22)
        return resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before

    def measured():
        return client.submit(page_faults, pure=False).result()

    resource = pytest.importorskip("resource")
    with passes("Fitting", False):
        during = measured()
    assert during < measured() / 10


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="a setting of glibc")
def test_a_crowded_worker_returns_freed_memory(spare_client):
    def crowd():
        from drift_formula.partitioned import allocator

        allocator._CROWDED = 0

    def fill():
        """Free 400 MB below a block that stays, and return the memory in use before."""
        blocks = [bytearray(b"x" * 2**22) for _ in range(100)]
        return psutil.Process().memory_info().rss, os.getpid(), blocks[-1]

    spare_client.run(crowd)
    with passes("Fitting", False):
        full, process, _ = (held := spare_client.submit(fill)).result()
        assert soon(lambda: psutil.Process(process).memory_info().rss < full - 2e8), held
