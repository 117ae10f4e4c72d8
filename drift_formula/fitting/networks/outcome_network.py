"""Training a network on the likelihood, jointly with the terms that the data identify."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from drift_formula.engine.row_sum import Predictors, RowSum
from drift_formula.fitting.model_design import Tick
from drift_formula.fitting.networks.cross_fitting import Folds, coarse, train
from drift_formula.fitting.networks.neighbours import Neighbours
from drift_formula.terms.deep import Deep
from drift_formula.terms.user_network import Modules

# The largest effect that is learnt afresh, in sds of the noise. A network's own error would swamp
# the noise of a larger one. Simulations did as well with 2.
REACH = 8.0
GRID = 2.0**-16  # far below a predictor's error, and far above that of its arithmetic
PACE = 2.0  # of the steps of a coefficient or of log sigma, over those of a weight
_PROBED = 2048  # rows on which the first output of a user's module is measured


def train_outcome_network(
    beside: Neighbours,
    rows: RowSum,
    folds: Folds,
    generator: torch.Generator,
    tick: Tick,
) -> tuple[Deep, int]:
    """Return the trained term, and the number of validation checks that training took.

    ``rows`` is the likelihood of the fit without the network. The network learns the whole effect
    of its inputs, in place of the terms that read only those inputs. Training on those terms'
    residuals would not do, because they have lost much of the structure that it could find.
    """
    term, part, device = beside.network.term, beside.network.part, beside.design.device
    eta = rows.eta(beside.estimate.theta.to(device))
    sigma_part, noise = rows.likelihood.log_unit(part), 1.0
    if sigma_part and sigma_part in eta:
        noise = float(coarse(eta[sigma_part].median().exp()))
    replaced = _replaced(beside)
    size = float(coarse(replaced.square().mean().sqrt()))
    if size > REACH * noise:
        replaced, size = replaced * (REACH * noise / size), REACH * noise
    eta[part] = eta[part] - replaced.to(device)
    term = replace(term, gain=(unit := math.hypot(noise, size)))
    if isinstance(term.ensemble, Modules):
        term, level = _calibrated(term, beside, rows, eta)
        eta[part] = eta[part] - level
    ensemble = term.ensemble.trainable(device)
    if not any(tensor.requires_grad for tensor in ensemble.tensors):
        return term, 0

    eta, features = _rounded(rows, eta), beside.features
    joint = _JointTerms(beside, folds.members, unit)
    # Two numbers are learnt from held-out rows alone, as the final fit will choose them: the log of
    # the factor by which the noise has narrowed, and of that by which the output should be shrunk.
    logs = torch.zeros(2, dtype=torch.float32, device=device, requires_grad=True)

    def losses(chosen: Tensor, held_out: Tensor, seed: torch.Generator | None) -> Tensor:
        output = term.gain * ensemble(features[chosen].to(device), seed)[..., 0] + joint(chosen)
        flat, (log_sigma, log_factor) = (
            chosen.expand(output.shape).flatten().to(device),
            PACE * logs,
        )
        output = output.where(~held_out, log_factor.exp() * output.detach())
        shifted = {name: values[flat] for name, values in eta.items()}
        shifted[part] = shifted[part] + output.flatten()
        if sigma_part:
            change = log_sigma.where(held_out.expand_as(output), log_sigma.detach())
            shifted[sigma_part] = shifted.get(sigma_part, 0.0) + change.flatten()
        each = rows.likelihood.map(lambda values: values[flat]).log(shifted).view_as(output)
        return -each if seed is None else joint.penalty() - each

    gradient_noise = min(unit * float(coarse(torch.tensor(beside.mean_information))) ** 0.5, 1.0)
    given = features, folds, rows.weights, losses, generator, tick
    checks = train(ensemble, term.inputs, *given, (joint.changes, logs), gradient_noise)
    return replace(term, ensemble=ensemble.map(Tensor.cpu)), checks


class _JointTerms:
    """Each member's changes to the coefficients of the identified terms.

    Their first estimates ignore the network's inputs, so they may be confounded. Were they held
    fixed, the network would learn to make up for them.
    """

    def __init__(self, beside: Neighbours, members: int, unit: float) -> None:
        device, blocks = beside.design.device, [each.block.columns for each in beside.identified]
        positions, total = beside.positions(beside.identified), beside.weights.sum()
        matrix = beside.design.matrix(blocks, beside.weights)
        self.matrix, self.penalised = matrix.to(device), bool(beside.precision[positions].any())
        self.centre, self.pace, self.start, self.precision = (
            each.to(device, torch.float32)
            for each in (
                matrix.transposed_times(beside.weights / total),
                PACE * unit * beside.estimate.active[positions],
                (beside.estimate.theta[positions] / GRID).round() * GRID,
                coarse(beside.precision[positions] / total),
            )
        )
        self.changes = self.start.new_zeros(members, len(positions), requires_grad=True)

    def __call__(self, rows: Tensor) -> Tensor | float:
        """Return what the changes add to these rows' linear predictor, (members, rows)."""
        if not self.matrix.width:
            return 0.0
        flat = rows.flatten().to(self.centre.device)
        columns = (self.matrix.take(flat).dense().float() - self.centre).unflatten(0, rows.shape)
        return ((self.pace * self.changes)[:, None] @ columns.mT)[:, 0]

    def penalty(self) -> Tensor | float:
        """Return each row's share of the terms' own penalties, (members, 1)."""
        if not self.penalised:
            return 0.0
        return (self.start + self.pace * self.changes).square() @ self.precision[:, None] / 2


def _replaced(beside: Neighbours) -> Tensor:
    """Return the centred effect of the terms that read nothing but the network's inputs."""
    terms = [term for term in beside.shared if term.spec and not term.spec.shape]
    total = beside.matrix(terms).times(beside.estimate.theta[beside.positions(terms)])
    return total - total.mean()


def _calibrated(
    term: Deep, beside: Neighbours, rows: RowSum, eta: Predictors
) -> tuple[Deep, float]:
    """Return a user's module with a gain that suits its initial outputs, and their mean.

    A pretrained module predicts in units of its own, and perhaps with the opposite sign.
    """
    chosen = slice(None, None, len(rows) // _PROBED + 1)
    outputs = replace(term, gain=1.0).outputs(beside.design.rows.take(chosen))[0]
    some = {name: values[chosen] for name, values in eta.items()}
    scores = rows.take(chosen).likelihood.derivatives(some).gradient[beside.network.part].cpu()
    mean, sd = outputs.mean(), float(outputs.std(correction=0))
    gain = math.copysign(term.gain / max(sd, 1.0), float((outputs - mean) @ scores))
    return replace(term, gain=gain), gain * float(mean)


def _rounded(objective: RowSum, eta: Predictors) -> Predictors:
    """Return the linear predictors without the last digits, which vary with the thread count.

    Training would amplify those into a different network. A row keeps them if its likelihood needs
    them, as that of a very narrow interval does.
    """
    coarse = {name: (values / GRID).round() * GRID for name, values in eta.items()}
    harmless = (objective.likelihood.log(coarse) - objective.likelihood.log(eta)).abs() < 0.1
    return {name: coarse[name].where(harmless, values) for name, values in eta.items()}
