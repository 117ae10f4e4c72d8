import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from drift_formula import drift, load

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
@pytest.mark.filterwarnings("ignore:These limits take the network")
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
