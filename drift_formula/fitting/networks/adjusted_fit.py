"""Training each ``deep`` term and adding it, so that the other terms are adjusted.

1. The network is trained by cross-fitting, jointly with the terms whose variables it does not read.
2. The terms whose variables it does read are given its average effect of those variables.
3. The model is fitted again with the cross-fitted predictions as a column. So sigma reflects the
   error on new rows, and a network that has learnt nothing gets a coefficient near zero.
4. It is fitted once more with controls for the terms that the inputs confound. Its score is then
   orthogonal to the network's error, so the usual covariance and tests apply in every family.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.engine.row_sum import Predictors, RowSum
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign, ProgressCallback, Refit
from drift_formula.fitting.networks.average_effects import AverageEffects, OtherTerms
from drift_formula.fitting.networks.balancing import Balancer
from drift_formula.fitting.networks.controls import control_columns, predict_targets, with_controls
from drift_formula.fitting.networks.cross_fitting import Folds, SamplingUnits, coarse, train
from drift_formula.formula.spelling import listing
from drift_formula.terms.deep import Controls, CrossFit, Deep
from drift_formula.terms.networks import Modules
from drift_formula.terms.term import Block


class WithNetworks(NamedTuple):
    """A design and its estimate, with the ``covariance`` that networks add, and their warnings."""

    design: ModelDesign
    estimate: Estimate
    covariance: Tensor | None = None
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class NetworkFitter:
    """Adds the deep terms to a fit. It holds what is the same for all networks of a model."""

    encoder: Encoder
    dependence: Dependence
    refit: Refit
    generator: torch.Generator
    on_progress: ProgressCallback

    def add_all(self, design: ModelDesign, estimate: Estimate) -> WithNetworks:
        """Train each deep term in turn."""
        fit = WithNetworks(design, estimate)
        for label in dict.fromkeys(p.label for p in design.layout if isinstance(p.term, Deep)):
            units = SamplingUnits.of(design, self.dependence, self.encoder.sampled)
            untrained, *others = (each.network.term for each in self._neighbours(fit, label))
            folds = Folds.draw(units, untrained.ensemble.members, self.generator)
            fit, checks = self._add_output(fit, label, folds)
            for copy in range(1 + len(others)):
                beside = self._neighbours(fit, label)[copy]
                fit = self._add_controls(fit, beside, folds, untrained, checks)
        return fit

    def _neighbours(self, fit: WithNetworks, label: str) -> list[OtherTerms]:
        """Return the terms beside a network, in its linear predictor or in that of each class."""
        each = (placed for placed in fit.design.layout if placed.label == label)
        return [OtherTerms(fit.design, fit.estimate, self.encoder, p) for p in each]  # type: ignore[arg-type]

    def _add_output(self, fit: WithNetworks, label: str, folds: Folds) -> tuple[WithNetworks, int]:
        """Return the fit with the trained network (steps 1 to 3), and its number of checks."""
        design, estimate, each = fit.design, fit.estimate, self._neighbours(fit, label)
        # The random effects of whole held-out groups would hide what the network could learn.
        objective = design.objective if folds.units.clusters is None else design.fixed_objective
        rows = objective.independent(estimate.theta.to(design.device))
        trained, checks = train_outcome_network(each, rows, folds, self.generator, self.on_progress)
        effects = [
            AverageEffects.of(term, beside, self.dependence, self.generator)
            for term, beside in zip(trained, each, strict=True)
        ]
        terms, outputs = zip(*map(AverageEffects.taken_from, effects, trained), strict=True)
        cross_fit = CrossFit(folds.table(), torch.zeros(len(design.rows), 0))
        terms = tuple(replace(term, cross_fit=cross_fit) for term in terms)
        unseen = [folds.by_row(x.gather(1, folds.held_out[0])[..., None]) for x in outputs]

        places, added = (
            [beside.network.span.start for beside in each],
            _with_columns(each, terms, unseen),
        )
        loose = design.penalties.diagonals[:, places].any(1)
        start = replace(estimate, smoothing=estimate.smoothing.masked_fill(loose, 1.0))
        found = self.refit(added, design, start)
        if not found.theta[places].sum() > 0:  # it does not help on held-out rows, and is left out
            idle = [replace(t, gain=0.0, centre=0.0, overlap=0 * t.overlap) for t in terms]
            without = _with_columns(each, idle, [0 * column for column in unseen])
            return WithNetworks(without, estimate, fit.covariance, fit.warnings), checks
        theta, familiar = found.theta.to(design.device), [x.mean(0)[:, None] for x in outputs]
        optimism = _with_columns(each, terms, familiar).objective.value(theta)
        edf = max(optimism - added.objective.value(theta), 0.0) / len(terms)
        added = _with_columns(each, [replace(term, edf=edf) for term in terms], unseen)
        covariance = fit.covariance
        for coefficient, average in zip(found.theta[places], effects, strict=True):
            if average.beside.shared:
                error = coefficient**2 * average.covariance
                covariance = error if covariance is None else covariance + error
        return WithNetworks(added, found, covariance, fit.warnings), checks

    def _add_controls(
        self, fit: WithNetworks, beside: OtherTerms, folds: Folds, untrained: Deep, checks: int
    ) -> WithNetworks:
        """Return the fit with controls for the terms that the inputs confound (step 4)."""
        design, label = fit.design, beside.network.label
        term, rows = beside.network.term, design.rows
        given = untrained, rows, folds, checks, design.device, self.generator, self.on_progress
        balancer = Balancer(term.ensemble, untrained.ensemble, beside.features, self.generator)
        found = control_columns(beside, folds.units, lambda t: predict_targets(t, *given), balancer)
        if found is None:
            return fit
        # Until the estimate is known, the term needs only the number of its controls.
        count, columns = found.values.shape[1], torch.cat([beside.columns.dense(), found.values], 1)
        blank = replace(term, controls=Controls(*columns.new_zeros(3, count)))
        estimate = self.refit(_with_columns([beside], [blank], [columns]), design, fit.estimate)
        cross_fit = CrossFit(folds.table(), found.values.float(), found.labels)
        term = replace(with_controls(beside, found.values, estimate), cross_fit=cross_fit)
        design = _with_columns([beside], [term], [columns])
        covariance = fit.covariance
        if covariance is not None:
            old = torch.ones(design.layout.size, dtype=torch.bool)
            old[beside.network.span.stop :][:count] = False
            covariance = torch.zeros_like(estimate.covariance).masked_scatter(
                old.outer(old), covariance
            )
        warnings = [_no_overlap(label, found.determined)] if found.determined else []
        return WithNetworks(
            design, estimate, covariance, tuple(dict.fromkeys((*fit.warnings, *warnings)))
        )


def _with_columns(
    each: list[OtherTerms], terms: Sequence[Deep], columns: list[Tensor]
) -> ModelDesign:
    design = each[0].design
    for beside, term, values in zip(each, terms, columns, strict=True):
        design = design.with_block(beside.network, Block(term, Columns.of(values)))
    return design


def _no_overlap(network: str, terms: tuple[str, ...]) -> str:
    return (
        f"The inputs of {network} determine {listing(terms)} almost exactly, so the data say "
        "little about its effect with those inputs held fixed. Its standard error shows that, and "
        "predictions do not follow its estimate. Take the inputs that determine it out of the "
        "network, unless they are confounders."
    )


# The largest effect that is learnt afresh, in sds of the noise. A network's own error would swamp
# the noise of a larger one. Simulations did as well with 2.
REACH = 8.0
GRID = 2.0**-16  # far below a predictor's error, and far above that of its arithmetic
PACE = 2.0  # of the steps of a coefficient or of log sigma, over those of a weight
_PROBED = 2048  # rows on which the first output of a user's module is measured


def train_outcome_network(
    each: list[OtherTerms],
    rows: RowSum,
    folds: Folds,
    generator: torch.Generator,
    on_progress: ProgressCallback,
) -> tuple[list[Deep], int]:
    """Return the trained term of each linear predictor, and the number of validation checks.

    The classes of an unordered response share one network, up to its last layer.

    ``rows`` is the likelihood of the fit without the network. The network learns the whole effect
    of its inputs, in place of the terms that read only those inputs. Training on those terms'
    residuals would not do, because they have lost much of the structure that it could find.
    """
    beside, parts = each[0], [other.network.part for other in each]
    term, device = beside.network.term, beside.design.device
    eta = rows.eta(beside.estimate.theta.to(device))
    sigma_part, noise = rows.likelihood.log_unit(parts[0]), 1.0
    if sigma_part and sigma_part in eta:
        noise = float(coarse(eta[sigma_part].median().exp()))
    replaced = _replaced(beside, parts)
    size = float(coarse(_typical_size(replaced)))
    if size > REACH * noise:
        replaced, size = replaced * (REACH * noise / size), REACH * noise
    eta |= {
        part: eta[part] - values for part, values in zip(parts, replaced.to(device), strict=True)
    }
    term = replace(term, gain=(unit := math.hypot(noise, size)))
    ensemble, features, mixing = term.ensemble, beside.features, torch.eye(len(parts), dtype=REAL)
    if len(parts) > 1:
        # An output for every class, the reference too, so that training treats all alike.
        mixing = torch.cat([-mixing.sum(0, keepdim=True), mixing])
        ensemble = ensemble.widened(len(mixing), features[torch.zeros(2, dtype=torch.int64)])
    elif isinstance(ensemble, Modules):
        term, level = _calibrated(term, beside, rows, eta)
        eta[parts[0]] = eta[parts[0]] - level
    ensemble, mixing = ensemble.trainable(device), mixing.to(device)
    if not any(tensor.requires_grad for tensor in ensemble.tensors):
        return [term], 0

    eta = _rounded(rows, eta)
    joint = [_JointTerms(other, folds.members, unit) for other in each]
    # Two numbers are learnt from held-out rows alone, as the final fit will choose them: the log of
    # the factor by which the noise has narrowed, and of that by which the output should be shrunk.
    logs = torch.zeros(2, dtype=torch.float32, device=device, requires_grad=True)

    def losses(chosen: Tensor, held_out: Tensor, seed: torch.Generator | None) -> Tensor:
        unmixed = ensemble(features[chosen].to(device), seed)
        outputs = (unmixed @ mixing if len(parts) > 1 else unmixed).unbind(-1)
        flat = chosen.expand(outputs[0].shape).flatten().to(device)
        log_sigma, log_factor = PACE * logs
        shifted = {name: values[flat] for name, values in eta.items()}
        for part, output, changes in zip(parts, outputs, joint, strict=True):
            output = term.gain * output + changes(chosen)
            output = output.where(~held_out, log_factor.exp() * output.detach())
            shifted[part] = shifted[part] + output.flatten()
        if sigma_part:
            change = log_sigma.where(held_out.expand_as(output), log_sigma.detach())
            shifted[sigma_part] = shifted.get(sigma_part, 0.0) + change.flatten()
        fits = rows.likelihood.map(lambda values: values[flat]).log(shifted).view_as(output)
        return -fits if seed is None else sum(changes.penalty() for changes in joint) - fits

    information = sum(other.mean_information for other in each) / len(each)
    gradient_noise = min(unit * float(coarse(torch.tensor(information))) ** 0.5, 1.0)
    given = features, folds, rows.weights, losses, generator, on_progress
    others = *(changes.changes for changes in joint), logs
    checks = train(ensemble, term.inputs, *given, others, gradient_noise)
    found: list[Any] = [ensemble.map(Tensor.cpu)]
    if len(parts) > 1:
        found = [term.ensemble.narrowed(found[0], weights) for weights in mixing.cpu().T]
    return [replace(term, ensemble=one) for one in found], checks


class _JointTerms:
    """Each member's changes to the coefficients of the identified terms.

    Their first estimates ignore the network's inputs, so they may be confounded. Were they held
    fixed, the network would learn to make up for them.
    """

    def __init__(self, beside: OtherTerms, members: int, unit: float) -> None:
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


def _replaced(beside: OtherTerms, parts: list[str]) -> Tensor:
    """Return the centred effect of the terms that read nothing but the network's inputs.

    It has a row for each of these linear predictors. That of a class is against the reference.
    """
    labels = {term.placed.label for term in beside.shared if term.spec and not term.spec.shape}
    design, theta = beside.design, beside.estimate.theta
    totals = torch.zeros(len(parts), len(design.rows), dtype=REAL)
    for placed, block in (pair for pair in design.each() if pair[0].label in labels):
        if placed.part == design.layout.reference:
            totals -= block.columns.times(theta[placed.span])
        else:
            totals[parts.index(placed.part)] += block.columns.times(theta[placed.span])
    return totals - totals.mean(1, keepdim=True)


def _typical_size(effects: Tensor) -> Tensor:
    """Return the root mean square of an effect, or of the contrasts between any two classes."""
    with_reference = torch.cat([effects, 0 * effects[:1]])
    return (2 * with_reference.var(0).mean()).sqrt()


def _calibrated(
    term: Deep, beside: OtherTerms, rows: RowSum, eta: Predictors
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
