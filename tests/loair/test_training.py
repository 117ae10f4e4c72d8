import numpy as np
import pandas as pd
import pytest
import torch
from scipy import special, stats

from drift_formula.exceptions import DataError
from drift_formula.loair import loair
from drift_formula.loair.network import start_at_ols


def rmse(errors):
    return np.sqrt(np.mean(errors**2))


@pytest.mark.parametrize("architecture", ["shared", "separate"])
def test_the_batched_networks_compute_the_papers_equations_one_by_one(architecture):
    generator = torch.Generator().manual_seed(0)
    network = start_at_ols((5, 4), architecture, torch.ones(3), None, generator)
    network = network.copy("cpu", torch.float64)
    inputs = torch.randn(7, 3, generator=generator, dtype=torch.float64)
    assert network(inputs).abs().max() < 1e-15

    network.weights[-1].normal_(0, 5, generator=generator)
    outputs = []
    for member in range(len(network.weights[0])):
        hidden = inputs.numpy()
        for weight, bias in zip(network.weights, network.biases, strict=True):
            linear = hidden @ weight[member].numpy() + bias[member].numpy()
            hidden = linear * special.expit(linear)
        outputs.append(linear)
    logits = 2 * np.hstack(outputs) + special.logit((1 + 1e-5) / 2 - 1e-6)
    expected = stats.norm.ppf((special.expit(logits) + 1e-6) / (1 + 1e-5))
    np.testing.assert_allclose(network(inputs), expected, atol=1e-9)


def test_both_architectures_find_a_curve_that_least_squares_misses(adapted, curved, unseen_rows):
    assert np.sqrt(adapted.ols.scale) > 0.55
    for results in adapted, loair("y ~ x + log(z) + g", curved).fit("separate"):
        assert rmse(results.predict(unseen_rows) - unseen_rows["mean"]) < 0.08


@pytest.mark.parametrize("learning_rate", [0.01, 1.0])
@pytest.mark.parametrize("seed", range(3))
def test_the_fit_starts_at_ols_and_is_never_worse_on_validation(fit_briefly, seed, learning_rate):
    frame = pd.DataFrame(np.random.default_rng(seed).normal(5, 1, (80, 3)), columns=list("xzy"))
    results = fit_briefly(loair("y ~ x + z", frame), 20, seed=seed, learning_rate=learning_rate)
    _, held_out = results._fit.settings.split(len(frame))
    of_ols = rmse(results.ols.resid.iloc[held_out])
    ours = rmse((frame["y"] - results.predict()).iloc[held_out])
    assert results.history.at[0, "validation"] == pytest.approx(of_ols, rel=1e-5)
    assert results.history["validation"].min() == pytest.approx(ours, rel=1e-5)
    assert ours <= of_ols * (1 + 1e-9)


def test_the_level_bounds_every_coefficient_even_far_from_the_data(fit_briefly, curved):
    results = fit_briefly(loair("y ~ x + z", curved), 30, level=0.5)
    far = pd.DataFrame({"x": np.linspace(-1e4, 1e4, 101), "z": 5})
    moves = (results.local_coefficients(far) - results.params) / results.bse
    assert moves.abs().max(axis=None) == pytest.approx(stats.norm.ppf(0.75))


def test_weights_steer_the_network(curved):
    # Each row has a twin with the parabola upside down, which would cancel it if it counted.
    frame = curved.iloc[:400].assign(y=(curved["x"] - 12) ** 2, w=1.0)
    twins = pd.concat([frame, frame.assign(y=4 - frame["y"], w=1e-3)])
    results = loair("y ~ x", twins, weights="w").fit()
    assert rmse(results.predict(frame) - frame["y"]) < 0.1


def test_the_seed_alone_decides_the_fit_and_global_state_is_untouched(fit_briefly, curved):
    model, state = loair("y ~ x", curved), torch.get_rng_state()
    first = fit_briefly(model).predict()
    with torch.no_grad():
        assert fit_briefly(model).predict().equals(first)
    assert not fit_briefly(model, seed=1).predict().equals(first)
    assert torch.equal(torch.get_rng_state(), state)


def test_an_interrupt_leaves_the_model_usable(fit_briefly, curved, monkeypatch):
    def interrupt(*arguments, **options):
        raise KeyboardInterrupt

    model = loair("y ~ x", curved)
    before = fit_briefly(model).predict()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(torch.autograd, "grad", interrupt)
        model.fit()
    assert fit_briefly(model).predict().equals(before)


def test_a_progress_bar_shows_when_asked_for(fit_briefly, curved, capsys):
    fit_briefly(loair("y ~ x", curved), progress=False)
    assert capsys.readouterr().err == ""
    fit_briefly(loair("y ~ x", curved), progress=True)
    assert "LoAIR" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("architecture", "multiple"),
        ("level", 95),
        ("level", 1.0),
        ("units", ()),
        ("units", (8, 0)),
        ("epochs", 0),
        ("batch_size", 2.5),
        ("learning_rate", np.nan),
        ("validation_split", 0),
        ("seed", None),
    ],
)
def test_a_bad_option_is_refused_by_name(curved, name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        loair("y ~ x", curved).fit(**{name: value})


def test_networks_too_large_to_train_are_refused(curved):
    with pytest.raises(DataError, match="limit is 50,000,000"):
        loair("y ~ x", curved).fit(units=(10**6, 10**6))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_cuda_without_a_gpu_is_a_clear_error(curved):
    with pytest.raises(RuntimeError, match="needs a GPU"):
        loair("y ~ x", curved).fit(device="cuda")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", ["shared", "separate"])
def test_a_gpu_agrees_with_the_cpu(fit_briefly, curved, architecture):
    model = loair("y ~ x + log(z) + g", curved)
    cpu, gpu = (fit_briefly(model, architecture=architecture, device=d) for d in ("cpu", "cuda"))
    np.testing.assert_allclose(gpu.predict(), cpu.predict(), atol=0.01)
