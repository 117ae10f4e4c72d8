"""The GPU path's bookkeeping, without a GPU: a mock that refuses to mix devices."""

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from drift_formula import drift

CUDA = torch.device("cuda")


def is_cuda(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


def marked(tensor):
    return getattr(tensor, "on_gpu", False)


class MockGPU(TorchFunctionMode):
    """Computes on the CPU, and marks the tensors that would be on the GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), function.__name__
        name = function.__self__.__name__ if name == "__get__" else name
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        on_gpu = any(map(marked, tensors))
        if on_gpu and name in ("device", "is_cpu"):
            return CUDA if name == "device" else False
        assert not (on_gpu and name in ("numpy", "__array__")), "numpy needs the CPU"
        given = (*(args[1:] if name == "to" else ()), kwargs.get("device"))
        places = [value for value in given if isinstance(value, torch.device | str)]
        places += [CUDA if marked(t) else "cpu" for t in given if isinstance(t, torch.Tensor)]
        if name == "cpu" or places:
            on_gpu = any(map(is_cuda, places))
            args = ["cpu" if is_cuda(value) else value for value in args]
            kwargs |= {"device": "cpu"} if "device" in kwargs else {}
        elif name in ("__getitem__", "__setitem__"):
            # An index may stay on the CPU, but an indexed tensor may not.
            values = [args[0], *(v for v in args[2:] if isinstance(v, torch.Tensor) and v.dim())]
            assert not on_gpu or all(map(marked, values)), name
        elif on_gpu and name not in ("copy_", "grad"):
            assert all(marked(t) or not t.dim() for t in tensors), name
        result = function(*args, **kwargs)
        if name in ("to", "cpu") and result is args[0] and marked(result) != on_gpu:
            result = result.clone()
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and name != "copy_":
                tensor.on_gpu = on_gpu
        return result


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    return MockGPU()


@pytest.mark.parametrize(
    ("formula", "copies", "options"),
    [
        ("Surv(time, event) | nb(x) + g + re(site) | nb(z) ~ cox", 1, {"cov_type": "HC0"}),
        ("grade | s(x) + strata(g) ~ polr", 1, {"cov_type": "cluster", "groups": "site"}),
        ("Surv(time, event) | x + g + strata(I(site % 4)) ~ cox", 1, {"cov_type": "HC0"}),
        ("grade | nb(z) + te(x, z, k=4) + g ~ polr", 121, {}),
        ("y | x + deep(x, z, units=(4,), dropout=0.1) ~ normal", 1, {}),
        ("y | x + z ~ loair", 1, {"units": (4,)}),
    ],
)
def test_no_step_mixes_devices_and_the_results_live_on_the_cpu(
    simulated, gpu, formula, copies, options
):
    rows = simulated.loc[simulated.index.repeat(copies)]
    model = drift(formula, rows.assign(z=rows.z + np.random.default_rng(0).normal(size=len(rows))))
    with gpu:
        results = model.fit(device="cuda", progress=False, **options)
        score = results.log_score()
        results.summary()
    assert score == pytest.approx(model.fit(progress=False, **options).log_score(), abs=1e-6)


@pytest.mark.parametrize(
    "formula",
    [
        "Surv(time, event) | z + nb(x) + strata(g) ~ coxph",
        "Surv(time, event) | z + varying(x) ~ coxph",
        "Surv(time, event) | z + varying(x) ~ cox(order=3)",
        "grade | z + varying(x) ~ polr",
        "y | z + varying(x) ~ colr(order=4)",
        "event | z + s(x, k=4) + strata(site) ~ clogit",
        "Causes(time, event * w) | z + x ~ finegray(cause=2)",
    ],
)
@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
def test_no_step_of_a_partial_likelihood_or_varying_effect_mixes_devices(simulated, gpu, formula):
    model = drift(formula, simulated.round(2))
    with gpu:
        results = model.fit(device="cuda", cov_type="HC0")
    assert results.bse["z"] == pytest.approx(model.fit(cov_type="HC0").bse["z"])


def test_the_mock_refuses_a_mixture(gpu):
    with gpu:
        there = torch.ones(3).to(CUDA) * 2
        assert there.new_zeros(3).device == torch.arange(3, device=there.device).device == CUDA
        assert (there.cpu() + torch.ones(3)).numpy().sum() == 9
        assert torch.ones(3).to(there).device == CUDA != there.to(torch.ones(3)).device
        with pytest.raises(AssertionError):
            there + torch.ones(3)
