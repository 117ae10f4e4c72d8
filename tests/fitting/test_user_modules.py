"""``deep(..., net=module)``: what the module gets, and what happens to it."""

import copy

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit
from torch import nn

from drift_formula import DataError, drift, load


@pytest.fixture(scope="module")
def rows():
    """Images whose top left corner is as bright as the confounder c."""
    rng, n = np.random.default_rng(0), 400
    c, scan = rng.normal(size=n), rng.normal(size=(n, 1, 4, 4)).astype(np.float32)
    scan[:, 0, :2, :2] = c[:, None, None]
    treated = rng.binomial(1, expit(1.5 * c))
    y = treated + 2 * c + rng.normal(0, 0.5, n)
    age, sex = rng.integers(20, 80, n), rng.choice(["f", "m"], n)
    return {"scan": scan, "c": c, "T": treated, "y": y, "age": age, "sex": sex}


def fit(terms, rows, net):
    return drift(f"y | {terms} ~ normal", rows, context={"net": net}).fit()


def spy(seen, then):
    """A frozen module that records its inputs. Copies of it share the function that does."""
    module = nn.Sequential(then)
    module.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].clone()))
    return module.requires_grad_(False)


def test_a_lone_array_arrives_unchanged_and_in_its_own_shape(rows):
    results = fit("deep(scan, net=net)", rows, spy(seen := [], nn.Conv2d(1, 1, 4)))
    results.predict({"scan": rows["scan"][:3]})
    assert torch.equal(seen[-1], torch.from_numpy(rows["scan"][:3]))


def test_several_inputs_arrive_unchanged_and_side_by_side(rows):
    results = fit("deep(age, scan, sex, net=net)", rows, spy(seen := [], nn.Linear(19, 1)))
    results.predict({"age": [61], "scan": rows["scan"][:1], "sex": ["m"]})
    assert seen[-1].tolist() == [[61, *rows["scan"][0].ravel(), 0, 1]]


def test_tokens_arrive_as_integers(rows):
    tokens = np.repeat(np.digitize(rows["c"], [-1, 0, 1])[:, None], 3, 1)
    net = nn.Sequential(nn.EmbeddingBag(4, 1)).requires_grad_(False)
    net[0].weight[:, 0] = torch.arange(4)
    results = fit("deep(tokens, net=net)", rows | {"tokens": tokens}, net)
    assert np.corrcoef(results.predict(), tokens[:, 0])[0, 1] > 0.9999


@pytest.mark.parametrize("unit", [0.01, -50])
def test_a_frozen_module_predicts_as_well_as_alone_in_any_units(rows, unit):
    net = nn.Sequential(nn.Flatten(), nn.Linear(16, 1)).requires_grad_(False)
    net[1].weight.zero_()[0, 0] = unit
    results = fit("deep(scan, net=net)", rows, net)
    assert_allclose(results.predict(), drift("y | c ~ normal", rows).fit().predict(), atol=0.02)


def test_a_module_adjusts_a_treatment_and_keeps_its_frozen_part(rows, tmp_path):
    with torch.random.fork_rng():
        torch.manual_seed(0)
        trunk = nn.Sequential(nn.Conv2d(1, 4, 2, 2), nn.BatchNorm2d(4), nn.Dropout(0.5))
        net = nn.Sequential(trunk.requires_grad_(False), nn.Flatten(), nn.Linear(16, 1))
    before, seen = copy.deepcopy(net.state_dict()), []
    trunk.register_forward_hook(lambda _, inputs, output: seen.append((inputs[0], output)))
    results = fit("T + deep(scan, net=net)", rows, net)
    assert drift("y | T ~ normal", rows).fit().params["T"] > 2.5
    assert abs(results.params["T"] - 1) < 2.5 * results.bse["T"] < 0.25

    assert net.training and trunk[1].training
    assert [p.requires_grad for p in net.parameters()] == [False] * 4 + [True] * 2
    assert all(torch.equal(value, before[name]) for name, value in net.state_dict().items())
    # In training and in prediction, the frozen part computed what it does for the user.
    for x, output in seen[::50]:
        assert torch.equal(output, trunk.eval()(x))
    results.save(tmp_path / "model")
    assert load(tmp_path / "model", {"net": net}).predict(rows).equals(results.predict(rows))


def test_a_module_that_works_in_place_does_not_change_the_data(rows):
    net, before = nn.Sequential(nn.ReLU(inplace=True), nn.Conv2d(1, 1, 4)), rows["scan"].copy()
    fit("deep(scan, net=net)", rows, net.requires_grad_(False))
    assert np.array_equal(rows["scan"], before)


@pytest.mark.parametrize(
    ("net", "message"),
    [
        (
            nn.Conv2d(3, 1, 4),
            r"scan in rows 1, 2 .*cannot take a batch of the shape \(2, 1, 4, 4\)",
        ),
        (nn.Conv2d(1, 5, 4), r"scan in rows 1, 2 .*one number for each row.*\(2, 5, 1, 1\)"),
        (nn.Sequential(nn.Flatten(), nn.LSTM(16, 1)), "scan in rows .*returned a tuple"),
    ],
)
def test_a_module_that_does_not_fit_is_refused(rows, net, message):
    with pytest.raises(DataError, match=message):
        fit("deep(scan, net=net)", rows, net)


def test_the_rows_for_which_a_module_gives_no_number_are_named(rows):
    class Log(nn.Module):
        def forward(self, x):
            return x.log()

    age = np.where(np.arange(400) == 7, -1, rows["age"])
    with pytest.raises(DataError, match=r"age in row 8 \(index 7\).*NaN or infinity"):
        fit("deep(age, net=net)", rows | {"age": age}, Log())
