import math

import pytest
import torch

from drift_formula.engine.neural_network import TrainingResult, minimise


@pytest.mark.parametrize("dtypes", [[torch.float32] * 2, [torch.float64, torch.float32]])
def test_adam_takes_the_steps_of_torch_adamw(dtypes):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(20, 3, generator=generator, dtype=dtypes[0])
    start = [
        torch.randn(shape, generator=generator, dtype=dtype)
        for shape, dtype in zip([(4, 3), (4,)], dtypes, strict=True)
    ]
    ours, theirs = ([tensor.clone().requires_grad_() for tensor in start] for _ in range(2))

    def loss(weight, bias):
        # The gradients arrive transposed and expanded, so neither has its parameter's layout.
        return (x @ weight.T.contiguous()).tanh().square().mean() + bias.sum()

    minimise(
        ours,
        lambda _: (loss(*ours) for _ in range(25)),
        lambda: 0.0,
        epochs=1,
        patience=1,
        learning_rate=0.01,
        weight_decay=0.1,
    )
    reference = torch.optim.AdamW(theirs, 0.01, weight_decay=0.1)
    for _ in range(25):
        reference.zero_grad()
        loss(*theirs).backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_a_tensor_that_the_loss_does_not_use_stays_as_it_is():
    used, unused = (torch.ones(2, requires_grad=True) for _ in range(2))
    options = {"epochs": 1, "learning_rate": 0.5, "patience": 1}
    minimise([used, unused], lambda _: [used.sum()], lambda: 0.0, **options)
    assert torch.cat([used, unused]).tolist() == pytest.approx([0.5, 0.5, 1, 1])


def climb(losses, **options):
    """Under a constant gradient each step adds the learning rate. A buffer counts the epochs."""
    weight, buffer = torch.zeros(1, dtype=torch.float64, requires_grad=True), torch.zeros(1)
    seen = []

    def epoch(number):
        buffer.fill_(number)
        yield -weight.sum()

    def validate():
        seen.append(weight.item())
        return losses[len(seen) - 1]

    options = {"epochs": len(losses), "learning_rate": 1.0, "patience": 2} | options
    stop = minimise([weight, buffer], epoch, validate, **options)
    assert buffer.item() == stop.epoch and not weight.requires_grad
    assert weight.item() == [0.0, *seen][stop.epoch]
    return stop, seen


def test_early_stopping_restores_the_best_epoch_and_ignores_nan():
    stop, seen = climb([4.0, 3.0, math.nan, 3.5, 1.0], start=5.0)
    assert stop == TrainingResult(2, 3.0, True)
    assert seen == pytest.approx([1, 2, 3, 4])


def test_the_start_is_kept_if_no_epoch_beats_it():
    assert climb([2.0], start=1.0)[0] == TrainingResult(0, 1.0, False)


def test_gains_below_the_tolerance_are_kept_but_do_not_renew_patience():
    assert climb([0.99, 0.98, 0.0], start=1.0, tolerance=0.1)[0] == TrainingResult(2, 0.98, True)


def test_a_running_mean_is_validated_while_the_steps_go_on_from_the_weights():
    _, seen = climb(range(0, -100, -1), averaged_steps=3)
    assert seen[-1] == pytest.approx(100 - 2)
