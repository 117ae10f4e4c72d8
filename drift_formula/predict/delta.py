"""The delta method, for any function of the rows' distributions that autograd can follow."""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.fitted.model import FittedModel


def row_errors(
    fit: FittedModel,
    rows: Dataset,
    copies: int,
    function: Callable[[PredictiveDistribution], Tensor],
    shift: Tensor | float = 0.0,
) -> tuple[Tensor, Tensor]:
    """A value for each row of each copy of the rows, and its standard error, each (copies, rows).

    Each copy of a row has parameters of its own, so one backward pass gives all gradients. All
    of them gain the ``shift``.
    """
    with torch.enable_grad():
        conditional, tapes = fit.taped(rows, copies)
        _backward((values := function(conditional)).sum())
    slopes, noise = zip(*(tape.by_row() for tape in tapes), strict=True)
    gradients = Columns.of((slopes[0] if len(slopes) == 1 else torch.cat(slopes, 1)).add_(shift))
    variances = gradients.row_forms(gradients, fit.covariance) + sum(noise)
    return values.detach().view(copies, -1), variances.clamp(min=0).sqrt().view(copies, -1)


def total_gradient(
    fit: FittedModel, rows: Dataset, function: Callable[[PredictiveDistribution], Iterable[Tensor]]
) -> tuple[Tensor, Tensor]:
    """The sums over rows that the function gives, and a gradient in a row for each.

    Gradients add up over chunks of rows. Their columns are the parameters, and then the errors of
    any step baseline. A function that yields its sums one by one makes each backward pass short.
    """
    values, gradients = [], []
    with torch.enable_grad():
        conditional, tapes = fit.taped(rows)
        for total in function(conditional):
            _backward(total)
            slopes, noise = zip(*(tape.in_total() for tape in tapes), strict=True)
            values.append(total.detach())
            gradients.append(torch.cat([*slopes, *noise]))
    return torch.stack(values), torch.stack(gradients)


def covariance(fit: FittedModel, gradients: Tensor) -> Tensor:
    """Of the quantities that have these rows of `total_gradient`."""
    slopes, noise = gradients.tensor_split([len(fit.covariance)], 1)
    return slopes @ fit.covariance @ slopes.T + noise @ noise.T


def _backward(total: Tensor) -> None:
    if total.requires_grad:
        total.backward(retain_graph=True)
