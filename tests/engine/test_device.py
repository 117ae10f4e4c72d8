import contextlib
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import threadpoolctl
import torch
from numpy.testing import assert_allclose

from drift_formula import (
    DriftModel,
    DriftResults,
    LoairModel,
    LoairResults,
    cross_validate,
    drift,
    fit_groups,
    load,
    loair,
    pool,
    table,
)
from drift_formula.engine.device import torch_defaults
from drift_formula.evaluation.comparison import Comparison
from drift_formula.evaluation.validation import Validation
from drift_formula.pooling.results import PooledResults
from drift_formula.predict.distribution import Distribution
from drift_formula.predict.prediction import Prediction
from drift_formula.sklearn import DriftRegressor

GPU = torch.cuda.is_available()


@pytest.mark.skipif(GPU, reason="there is a GPU")
@pytest.mark.parametrize("formula", ["y | x ~ drift", "y | x ~ loair"])
def test_asking_for_a_missing_gpu_says_so(simulated, formula):
    with pytest.raises(RuntimeError, match="needs a GPU"):
        drift(formula, simulated).fit(device="cuda")


@pytest.mark.skipif(not GPU, reason="there is no GPU")
@pytest.mark.parametrize(
    ("formula", "tolerance"),
    [
        ("Surv(time, event) | nb(x) + g + re(site) | z ~ cox", 1e-5),
        ("y | x + deep(x, z) ~ normal", 0.05),
        ("y | x + z ~ loair", 0.05),
    ],
)
def test_the_gpu_agrees_with_the_cpu(simulated, formula, tolerance):
    scores = [drift(formula, simulated).fit(device=name).log_score() for name in ("cpu", "cuda")]
    assert_allclose(*scores, atol=tolerance)


def drift_answers(results, rows):
    return [
        results.bse,
        results.aic,
        results.term_tests(),
        results.partial_effect("x", simultaneous=True),
        results.get_prediction(rows, "median").summary_frame()["upper"],
        results.distribution(rows, uncertainty=True).ppf(0.3),
        results.residuals(newdata=rows),
    ]


@pytest.mark.filterwarnings("ignore:.*epochs")
@pytest.mark.filterwarnings("ignore:These confidence intervals treat the network")
@pytest.mark.parametrize(
    ("formula", "options", "answers"),
    [
        ("Surv(time, event) | nb(x) + re(site) | z ~ cox", {}, drift_answers),
        ("y | s(x) + deep(z, units=(4,)) ~ drift", {"method": "adam", "epochs": 1}, drift_answers),
        ("y | x ~ loair", {"epochs": 1}, lambda results, rows: [results.local_slopes(rows)]),
    ],
)
def test_torchs_default_device_changes_nothing(simulated, tmp_path, formula, options, answers):
    def everything():
        drift(formula, simulated).fit(**options).save(tmp_path / "model")
        return np.hstack([np.ravel(a) for a in answers(load(tmp_path / "model"), simulated[:3])])

    expected = everything()
    torch.set_default_device("meta")
    try:
        found = everything()
        assert torch.empty(0).is_meta
    finally:
        torch.set_default_device(None)
    assert_allclose(found, expected)


@contextlib.contextmanager
def default_dtype(dtype):
    torch.set_default_dtype(dtype)
    try:
        yield
        assert torch.get_default_dtype() == dtype
    finally:
        torch.set_default_dtype(torch.float32)


SETTINGS = {
    "inference_mode": torch.inference_mode,
    "no_grad": torch.no_grad,
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "float64": lambda: default_dtype(torch.float64),
}


def every_answer(rows, path):
    """Of each public entry point, with results that compute their attributes when first asked."""
    new, formula = rows[:3], "y | x + s(z, k=4) ~ normal"
    cox = drift("Surv(time, event) | x + s(z, k=4) ~ coxph", rows).fit()
    cox.save(path)
    fits = fit_groups(formula, rows, by="g")
    deep = drift("y | x + deep(z, units=(4,)) ~ normal", rows).fit(method="adam", epochs=1)
    local = loair("y ~ x + z", rows).fit(epochs=2, units=(4,))
    series = drift("y | lags(y, 1) ~ normal", rows).fit()
    answers = [
        *drift_answers(drift("y | x + s(z, k=4) ~ colr(order=3)", rows).fit(), new),
        load(path).get_prediction(new, "survival", 1).summary_frame(),
        cox.average("survival", 1),
        cox.importance(),
        cox.validate(rows, 1).table,
        fits["a"].compare("ols", cv=2).table.select_dtypes("number"),
        pool(fits).term_tests(),
        table(fits).to_frame(numeric=True),
        cross_validate(formula, rows, cv=2),
        deep.predict(new),
        local.local_slopes(new),
        series.forecast(2, paths=3, uncertainty=True).paths,
        DriftRegressor(formula).fit(rows).score(rows),
    ]
    return np.hstack(
        [pd.DataFrame(np.ravel(a)).apply(pd.to_numeric, errors="coerce")[0] for a in answers]
    )


@pytest.mark.filterwarnings("ignore::drift_formula.ConvergenceWarning")
@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
def test_torchs_modes_and_default_dtype_change_nothing(simulated, tmp_path):
    expected = every_answer(simulated[:120], tmp_path / "model")
    for name, setting in SETTINGS.items():
        with setting():
            found = every_answer(simulated[:120], tmp_path / "model")
        np.testing.assert_array_equal(found, expected, name)


def test_what_was_made_in_inference_mode_works_outside_it(simulated):
    def prediction():
        results = drift("Surv(time, event) | x ~ coxph", simulated).fit()
        return results.get_prediction(simulated[:3], "median")

    with torch.inference_mode():
        made_inside = prediction()
        assert torch.is_inference_mode_enabled()
    assert made_inside.summary_frame().equals(prediction().summary_frame())


def test_the_last_thread_to_finish_restores_the_default_dtype():
    entered, released = threading.Event(), threading.Event()

    @torch_defaults
    def slow():
        entered.set()
        released.wait()
        return torch.get_default_dtype()

    with default_dtype(torch.float64), ThreadPoolExecutor(1) as threads:
        start = torch_defaults(lambda: (threads.submit(slow), entered.wait())[0])
        running = start()
        released.set()
        assert running.result() == torch.float32


def has_torch_defaults(function):
    return function.__code__ is torch_defaults(print).__code__


@pytest.mark.parametrize(
    "owner",
    [
        DriftModel,
        DriftResults,
        LoairModel,
        LoairResults,
        PooledResults,
        Distribution,
        Prediction,
        Comparison,
        Validation,
    ],
)
def test_every_public_method_and_property_runs_under_torchs_defaults(owner):
    members = {name: member for name, member in inspect.getmembers(owner) if name[0] != "_"}
    functions = {
        name: getattr(member, "fget", None) or getattr(member, "func", member)
        for name, member in members.items()
    }
    methods = {name: each for name, each in functions.items() if inspect.isfunction(each)}
    assert methods
    assert not [name for name, method in methods.items() if not has_torch_defaults(method)]


def test_every_public_function_that_computes_runs_under_torchs_defaults():
    assert all(map(has_torch_defaults, (cross_validate, load, pool, table)))


def test_a_fit_restores_the_threads_of_numpys_blas():
    def threads():
        return [each["num_threads"] for each in threadpoolctl.threadpool_info()]

    with threadpoolctl.threadpool_limits(2, "blas"):
        before = threads()
        drift("y | x ~ normal", {"x": [0, 1, 2, 3], "y": [0.0, 2.0, 1.0, 4.0]}).fit()
        assert threads() == before
