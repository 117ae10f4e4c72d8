"""Derivatives of a function of each row's linear predictors."""

from collections.abc import Callable

import torch
from torch import Tensor

from drift_formula.engine.row_sum import Predictors

_STEP = 1e-6  # of a central difference, whose truncation and rounding errors are then near 1e-10


def row_scores(log: Callable[[Predictors], Tensor], eta: Predictors) -> tuple[Tensor, Predictors]:
    """Return each observation's log-likelihood and score, by automatic differentiation.

    Both are differentiable in turn if the linear predictors require gradients.
    """
    differentiable = torch.is_grad_enabled() and any(
        values.requires_grad for values in eta.values()
    )
    with torch.enable_grad():
        leaves = {
            name: values
            if differentiable and values.requires_grad
            else values.detach().requires_grad_()
            for name, values in eta.items()
        }
        values = log(leaves)
        slopes = torch.autograd.grad(values.sum(), [*leaves.values()], create_graph=differentiable)
    return values if differentiable else values.detach(), dict(zip(eta, slopes, strict=True))


def with_numerical_gradient(function: Callable[[Predictors], Tensor], eta: Predictors) -> Tensor:
    """Evaluate a function that scipy computes, and give autograd its central differences.

    torch cannot differentiate the incomplete beta and gamma functions in their shape parameters.
    """
    fixed = {name: values.detach() for name, values in eta.items()}
    found = function(fixed)
    for name, values in eta.items():
        if values.requires_grad and torch.is_grad_enabled():
            up, down = (function(fixed | {name: fixed[name] + step}) for step in (_STEP, -_STEP))
            moving = (values - fixed[name]) * ((up - down) / (2 * _STEP)).nan_to_num(0, 0, 0)
            found = found + moving.where(found.isfinite(), 0.0)
    return found
