"""The length of Newton steps."""

import torch

from drift_formula.engine.objective import Expansion
from drift_formula.engine.optimise.newton import MAX_LOG_STEP, newton_step


def test_fisher_scoring_limits_only_the_steps_that_it_is_asked_to():
    theta, gradient = torch.zeros(2).double(), torch.full((2,), 1e-3, dtype=torch.float64)
    information = torch.diag(gradient**2)
    at = Expansion(theta, 0.0, gradient, information, information[:0, :0], information[:0, :0])
    free, limited = torch.tensor([True, True]), torch.tensor([False, True])
    step = newton_step(at, 0 * theta, gradient, free, limited).step
    assert abs(step[0] - 1000) < 1e-6
    assert 0.9 * MAX_LOG_STEP < step[1] < MAX_LOG_STEP
