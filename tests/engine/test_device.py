import pytest
import torch
from numpy.testing import assert_allclose

from drift_formula import drift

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
