"""Adding each ``deep`` term to a fitted structured model, so that its terms become adjusted.

1. The network is trained by cross-fitting, jointly with the terms whose variables it does not read.
2. The terms whose variables it does read are given its average effect of those variables.
3. The model is fitted again with the cross-fitted predictions as a column. So sigma reflects the
   error on new rows, and a network that has learnt nothing gets a coefficient near zero.
4. It is fitted once more with controls for the terms that the inputs confound. Its score is then
   orthogonal to the network's error, so the usual covariance and tests apply in every family.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import ModelDesign, Refit, Tick
from drift_formula.fitting.networks.average_effects import AverageEffects
from drift_formula.fitting.networks.balancing import Balancer
from drift_formula.fitting.networks.controls import control_columns, with_controls
from drift_formula.fitting.networks.cross_fitting import Folds, SamplingUnits
from drift_formula.fitting.networks.neighbours import Neighbours
from drift_formula.fitting.networks.outcome_network import train_outcome_network
from drift_formula.fitting.networks.propensity_network import predict_targets
from drift_formula.formula.spelling import listing
from drift_formula.terms.deep import Controls, Deep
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
    tick: Tick

    def add_all(self, design: ModelDesign, estimate: Estimate) -> WithNetworks:
        """Train each deep term in turn."""
        fit = WithNetworks(design, estimate)
        for label in [placed.label for placed in design.layout if isinstance(placed.term, Deep)]:
            units = SamplingUnits.of(design, self.dependence, self.encoder.sampled)
            untrained = self._neighbours(fit, label).network.term
            folds = Folds.draw(units, untrained.ensemble.members, self.generator)
            fit, checks = self._add_output(fit, label, folds)
            fit = self._add_controls(fit, label, folds, untrained, checks)
        return fit

    def _neighbours(self, fit: WithNetworks, label: str) -> Neighbours:
        placed = next(placed for placed in fit.design.layout if placed.label == label)
        return Neighbours(fit.design, fit.estimate, self.encoder, placed)  # type: ignore[arg-type]

    def _add_output(self, fit: WithNetworks, label: str, folds: Folds) -> tuple[WithNetworks, int]:
        """Return the fit with the trained network (steps 1 to 3), and its number of checks."""
        design, estimate, beside = fit.design, fit.estimate, self._neighbours(fit, label)
        # The random effects of whole held-out groups would hide what the network could learn.
        objective = design.objective if folds.units.clusters is None else design.fixed_objective
        rows = objective.independent(estimate.theta.to(design.device))
        term, checks = train_outcome_network(beside, rows, folds, self.generator, self.tick)
        effects = AverageEffects.of(term, beside, self.dependence, self.generator)
        term, outputs = effects.taken_from(term)
        unseen = folds.by_row(outputs.gather(1, folds.held_out[0])[..., None])

        span, trained = beside.network.span, _with_columns(beside, term, unseen)
        loose = design.penalties.shapes[:, span].any(1)
        start = replace(estimate, smoothing=estimate.smoothing.masked_fill(loose, 1.0))
        found = self.refit(trained, design, start)
        if not found.theta[span] > 0:  # it does not help on held-out rows, so it is left out
            term = replace(term, gain=0.0, centre=0.0, overlap=0 * effects.coefficients)
            without = _with_columns(beside, term, 0 * unseen)
            return WithNetworks(without, estimate, fit.covariance, fit.warnings), checks
        theta, familiar = found.theta.to(design.device), outputs.mean(0)[:, None]
        optimism = _with_columns(beside, term, familiar).objective.value(theta)
        optimism -= trained.objective.value(theta)
        trained = _with_columns(beside, replace(term, edf=max(optimism, 0.0)), unseen)
        covariance = fit.covariance
        if beside.shared:
            added = found.theta[span] ** 2 * effects.covariance
            covariance = added if covariance is None else covariance + added
        return WithNetworks(trained, found, covariance, fit.warnings), checks

    def _add_controls(
        self, fit: WithNetworks, label: str, folds: Folds, untrained: Deep, checks: int
    ) -> WithNetworks:
        """Return the fit with controls for the terms that the inputs confound (step 4)."""
        design, beside = fit.design, self._neighbours(fit, label)
        term, rows = beside.network.term, design.rows
        given = untrained, rows, folds, checks, design.device, self.generator, self.tick
        balancer = Balancer(term.ensemble, untrained.ensemble, beside.features, self.generator)
        found = control_columns(beside, folds.units, lambda t: predict_targets(t, *given), balancer)
        if found is None:
            return fit
        # Until the estimate is known, the term needs only the number of its controls.
        count, columns = found.values.shape[1], torch.cat([beside.columns.dense(), found.values], 1)
        blank = replace(term, controls=Controls(*columns.new_zeros(3, count)))
        estimate = self.refit(_with_columns(beside, blank, columns), design, fit.estimate)
        design = _with_columns(beside, with_controls(beside, found.values, estimate), columns)
        covariance = fit.covariance
        if covariance is not None:
            old = torch.ones(design.layout.size, dtype=torch.bool)
            old[beside.network.span.stop :][:count] = False
            covariance = torch.zeros_like(estimate.covariance).masked_scatter(
                old.outer(old), covariance
            )
        warnings = [_no_overlap(label, found.determined)] if found.determined else []
        return WithNetworks(design, estimate, covariance, (*fit.warnings, *warnings))


def _with_columns(beside: Neighbours, term: Deep, columns: Tensor) -> ModelDesign:
    return beside.design.with_block(beside.network, Block(term, Columns.of(columns)))


def _no_overlap(network: str, terms: tuple[str, ...]) -> str:
    return (
        f"The inputs of {network} determine {listing(terms)} almost exactly, so the data say "
        "little about its effect with those inputs held fixed. Its standard error shows that, and "
        "predictions do not follow its estimate. Take the inputs that determine it out of the "
        "network, unless they are confounders."
    )
