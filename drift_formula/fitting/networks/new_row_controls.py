"""What stands for the control columns in a prediction.

A control is made from the training rows' own values, so a new row has none. It gets the control's
regression on the network's output and on the terms that the network reads. Predictions then change
with any other term by its adjusted coefficient.

That costs some accuracy, as the term no longer stands in for what the network has missed. The cost
is large only if the inputs all but determine the term, whose adjusted coefficient is then mostly
noise. In that case the control is regressed on the term too, as far as is needed to bound the cost.
"""

from dataclasses import replace

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitting.networks.neighbours import Neighbour, Neighbours
from drift_formula.terms.deep import Controls, Deep
from drift_formula.terms.predictor import Predictor

# The log-likelihood per row that predictions may lose: the first if the adjustment may be chance,
# and the second if it is three standard errors or more. They are 0.5% and 10% of a normal sigma.
CHANCE_LOSS, CLEAR_LOSS = 0.005, 0.1


def with_controls(beside: Neighbours, controls: Tensor, fitted: Estimate) -> Deep:
    """Return the network's term with what stands in for its control columns in a prediction.

    A control is computed from a training row's own values, so a new row has none. It gets the
    control's regression on the network's output and on the terms that the network reads.
    Predictions then change with any other term by its adjusted coefficient.

    That costs some accuracy, as the term no longer stands in for what the network has missed. The
    cost is large only if the inputs nearly determine the term, whose adjusted coefficient is then
    mostly noise. In that case the control is regressed on the term too, as far as is needed to
    bound the cost.

    ``beside`` describes the fit without controls, and ``fitted`` is the estimate with them.
    """
    term, shared = beside.network.term, beside.shared
    others = [each for each in beside.identified if not each.placed.term.trained]
    (narrow, on_shared), (wide, on_all) = (
        _regression(beside, terms, controls) for terms in (shared, shared + others)
    )
    gap, weights = wide - narrow, beside.working_weights
    squares = beside.mean_information * (gap.T * weights) @ gap / (2 * weights.sum())
    own = slice(beside.network.span.stop, beside.network.span.stop + controls.shape[1])
    loss = float(fitted.theta[own] @ squares @ fitted.theta[own])
    by_chance = float((squares * fitted.covariance[own, own]).sum())
    allowed = CLEAR_LOSS if loss > 9 * by_chance else CHANCE_LOSS

    assert term.overlap is not None
    found = on_shared
    if loss + by_chance > allowed:
        kept, padding = (allowed / (loss + by_chance)) ** 0.5, len(on_all) - len(on_shared)
        zeros = on_all.new_zeros(padding, controls.shape[1])
        found = on_all.lerp(torch.cat([on_shared[:-2], zeros, on_shared[-2:]]), kept)
        terms = Predictor(tuple(each.placed.term for each in shared + others), 1.0, (), 0.0)
        term = replace(term, beside=terms, overlap=torch.cat([term.overlap, zeros[:, 0]]))
    on_terms, (on_output, constant) = found[:-2], found[-2:]
    overlap = term.overlap.outer(on_output) - on_terms  # type: ignore[union-attr]
    return replace(term, controls=Controls(on_output, term.centre * on_output - constant, overlap))


def _regression(
    beside: Neighbours, terms: list[Neighbour], controls: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the controls' fitted values, and coefficients on the terms, the network and 1."""
    (matrix, covariance), weights = beside.regression(terms, beside.columns), beside.working_weights
    found = covariance @ matrix.cross(DesignMatrix((Columns.of(controls),), weights), weights)
    return matrix.times(found), found
