import math

import pytest
import torch

from drift_formula.engine.adam import Adam, EarlyStopping


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adam_takes_the_steps_of_torch_adamw(dtype):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(20, 3, generator=generator, dtype=dtype)
    start = [torch.randn(shape, generator=generator, dtype=dtype) for shape in [(4, 3), (4,)]]
    ours, theirs = ([tensor.clone().requires_grad_() for tensor in start] for _ in range(2))

    def loss(weight, bias):
        # The gradients arrive transposed and expanded, so neither has its parameter's layout.
        return (x @ weight.T.contiguous()).tanh().square().mean() + bias.sum()

    adam = Adam(ours, 0.01, weight_decay=0.1)
    reference = torch.optim.AdamW(theirs, 0.01, weight_decay=0.1)
    for _ in range(25):
        adam.step(loss(*ours))
        reference.zero_grad()
        loss(*theirs).backward()
        reference.step()
    torch.testing.assert_close(ours, theirs)


def test_early_stopping_restores_the_best_epoch_and_ignores_nan():
    weight = torch.zeros(1, requires_grad=True)
    stopping = EarlyStopping([weight], patience=2, loss=5.0)
    stops = []
    for loss in [4.0, 3.0, math.nan, 3.5]:
        weight.detach().add_(1)
        stops.append(stopping.update(loss))
    stopping.restore()
    assert stops == [False, False, False, True]
    assert (stopping.best_epoch, weight.item()) == (2, 2.0)


def test_gains_below_the_tolerance_are_kept_but_do_not_renew_patience():
    stopping = EarlyStopping([torch.zeros(1)], patience=2, loss=1.0, tolerance=0.1)
    assert [stopping.update(loss) for loss in [0.99, 0.98]] == [False, True]
    assert stopping.best_loss == 0.98
