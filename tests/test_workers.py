"""Fits in other processes, under joblib's own backend and on a Dask cluster on loopback."""

import os
from functools import partial

import joblib
import numpy as np
import pandas as pd
import pytest
from distributed import Client, LocalCluster

from drift_formula import ConvergenceWarning, cross_validate, drift, fit_groups
from drift_formula.parallel import run_all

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


@pytest.fixture(scope="module")
def client(unlimited_threads):
    options = {"host": "127.0.0.1", "scheduler_port": 0, "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, processes=True, **options) as cluster,
        Client(cluster) as client,
    ):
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
        fit_groups("high ~ x", data, by="site")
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
