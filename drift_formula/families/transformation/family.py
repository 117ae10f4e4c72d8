"""Transformation models: P(Y <= y) = F((h(y) - mu) / sigma).

F is a fixed base distribution, and the increasing transformation h is called the flow.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.distributions.parameters import SCALE
from drift_formula.distributions.standard import BASES, LONG_TAILED, BaseDistribution
from drift_formula.distributions.support import Levels, Support
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.design.quantile_scale import tally
from drift_formula.engine.device import REAL, real
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.engine.row_sum import Likelihood, Predictors
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family, HiddenWeights, Setup
from drift_formula.families.hazards.family import ProportionalHazards
from drift_formula.families.reporting import FitState, Ratio
from drift_formula.families.transformation.binary import Binary
from drift_formula.families.transformation.checks import (
    check_first_entry,
    check_learnt_density,
    check_offset,
    support_advice,
)
from drift_formula.families.transformation.distribution import TransformationDistribution
from drift_formula.families.transformation.flow_design import (
    choose_flow,
    flow_designs,
    flow_shares,
    reparametrise,
    rounding_variance,
)
from drift_formula.families.transformation.likelihood import EXACT, Bounds, Censored
from drift_formula.families.transformation.response_storage import (
    EstimatedFlowStorage,
    FixedFlowStorage,
)
from drift_formula.families.varying_effects import periods_of
from drift_formula.flows.flow import FLOW, MONOTONE, Flow, MonotoneNetwork
from drift_formula.flows.response_basis import FlowModes, ResponseBasis
from drift_formula.formula.models import ModelSpec
from drift_formula.storage.forms import PLAIN, Form
from drift_formula.terms.saved_terms import Terms
from drift_formula.terms.term import FlowTerm

_PAPER_UNITS = (10, 10)  # the hidden layers of the monotone network in the DRIFT paper

_BASE_NAMES = {"gumbel_min": "minimum extreme value", "gumbel_max": "maximum extreme value"}
_FLOW_NAMES = {"nn": "monotone network", "bernstein": "Bernstein"}


def _has_fixed_flow(encoder: Encoder) -> bool:
    """Return whether the flow is just the standardised response, as in normal regression."""
    varies = any(spec.traits.enters == "flow" for spec in encoder.formula.location.special)
    return encoder.model.has_intercept and not varies


def _starting_log_scale(flow: Flow, base: BaseDistribution) -> float:
    """Return 0, or a larger log sigma if that keeps the curvature at an outlier from vanishing.

    In a light tail it would underflow, and in a heavy tail it is lost to rounding from z = 36 on.
    """
    least, (low, high) = real([1e-300]), flow.quantile_scale.ends
    left, right = (min(abs(float(end(least))), 36.0) for end in (base.ppf, base.isf))
    return math.log(max(1.0, -low / left, high / right))


@dataclass(frozen=True)
class Transformation(Family):
    """A transformation model, whose family parameters determine the flow.

    There is a flow for each stratum, or for each combination of the basis functions of the
    ``flow_terms``. A fixed flow has no parameters, and the location and scale then have intercepts
    instead.

    Attributes
    ----------
    flow : Flow
        The basis of the transformation.
    monotone : Monotone
        The map from the family parameters to weights for which every flow increases.
    long_tails : bool
        Whether predictions give a normal base Pareto tails, far beyond the data.
    """

    saved: ClassVar[dict[str, Form]] = {
        "flow": FLOW,
        "flow_terms": Terms(of_flow=True),
        "monotone": MONOTONE,
        "long_tails": PLAIN,
    }
    flow: Flow
    monotone: WeightTransform
    flow_terms: tuple[FlowTerm, ...] = ()
    long_tails: bool = field(default=False, kw_only=True)

    @classmethod
    def intercepts(cls, encoder: Encoder) -> dict[str, bool]:
        # With a binary response, sigma is not identified separately from the effects.
        fixed, binary = _has_fixed_flow(encoder), encoder.model.outcome == "binary"
        location = fixed and encoder.formula.location.intercept
        return {"location": location, "scale": fixed and not binary}

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        encoder, model = sample.encoder, sample.encoder.model
        flow, weights = choose_flow(sample, flow_terms)
        if _has_fixed_flow(encoder):
            intercepts = {"scale": _starting_log_scale(flow, BASES[model.base])}
            return Setup(cls(model, flow, WeightTransform.free(0)), intercepts=intercepts)
        monotone, penalties = reparametrise(flow.shape, flow_terms)
        # On a log scale, Pareto tails would leave the response no mean.
        learnt = (model.base, model.flow) == ("normal", "nn") and not flow.support.discrete
        long_tails = learnt and not flow.support.exponential
        family = cls(model, flow, monotone, flow_terms, long_tails=long_tails)
        return Setup(family, monotone.parameters(weights), penalties)

    def for_adam(
        self, setup: Setup, rows: Dataset, seed: torch.Generator
    ) -> tuple[Setup, HiddenWeights]:
        """Replace a monotone network by that of the DRIFT paper, with all its weights trained."""
        bounds, flow = Bounds.of(self.as_fitted(rows)[0].outcomes), self.flow
        log_jacobian = flow.log_jacobian(bounds.points["first"]).where(bounds.kind == EXACT, 0.0)
        if not isinstance(flow.shape, MonotoneNetwork):
            return setup, HiddenWeights(log_jacobian)
        shape = MonotoneNetwork.random(flow.quantile_scale, self.model.units or _PAPER_UNITS, seed)
        flow = replace(flow, shape=shape)
        monotone, penalties = reparametrise(shape, self.flow_terms)
        shares = flow_shares(self.flow_terms, rows).expand(len(rows), -1)

        def predictors(family_params: Tensor, chosen: Tensor) -> Predictors:
            weights = shares[chosen] @ monotone.weights(family_params).view(-1, shape.size)

            def evaluate(y: Tensor) -> Iterator[Tensor]:
                found = flow.evaluate(flow.standardise(y[None, chosen]), weights[None])
                return (each[0, 0] for each in found)

            return bounds.predictors(evaluate)

        start = monotone.parameters(monotone.positive.to(REAL))
        setup = Setup(replace(self, flow=flow, monotone=monotone), start, penalties, setup.ceiling)
        return setup, HiddenWeights(
            log_jacobian, (*shape.weights, *shape.biases), shape.weights, predictors
        )

    def response_storage(self, subsample: Dataset) -> FixedFlowStorage:
        if self.absorbs_intercept:
            return EstimatedFlowStorage.of(self, subsample)
        return FixedFlowStorage(self)

    def response_basis(self, setup: Setup, rows: Dataset) -> ResponseBasis:
        if self.model.sign < 0:
            return periods_of(rows)
        weights = torch.tensor([0.0, 1.0], dtype=REAL)
        if self.absorbs_intercept:
            weights = self.monotone.weights(setup.start)[: self.flow.shape.size]
        bounds = Bounds.of(rows.outcomes)
        y, counts = tally(bounds.points["first"].numpy(), rows.weights)
        return FlowModes.of(self.flow, weights, real(y), real(counts))

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Censored:
        bounds = Bounds.of(rows.outcomes)
        rounding = rounding_variance(self.flow, bounds, rows) if flexible else None
        share = share if self.absorbs_intercept and not bounds.truncated.any() else 1.0
        return Censored(BASES[self.model.base], bounds.kind, bounds.truncated, rounding, share)

    def with_expected_information(self, likelihood: Likelihood) -> Likelihood:
        if self.model.outcome == "binary" and isinstance(likelihood, Censored):
            return Binary(likelihood.base, likelihood.kind, likelihood.truncated)
        return likelihood

    def partial_likelihood(self, rows: Dataset) -> Family | None:
        return self.partial_likelihood_of(self.model, self.flow_terms, rows)

    @staticmethod
    def partial_likelihood_of(
        model: ModelSpec, flow_terms: tuple[FlowTerm, ...], rows: Dataset
    ) -> Family | None:
        """Return `partial_likelihood`, before any flow has been chosen."""
        if model.sign > 0 or any(term.smooth for term in flow_terms):
            return None
        # Without an exact time, an event has a known rank only if it precedes all the others.
        response = rows.outcomes
        unplaced = np.isfinite(response.upper) & ~response.exact
        first = np.min(response.lower, where=np.isfinite(response.lower), initial=np.inf)
        if (response.upper[unplaced] > first).any():
            return None
        return ProportionalHazards(replace(model, ties="efron"), flow_terms)

    def designs(self, rows: Dataset, exact: bool = False) -> dict[str, DesignMatrix]:
        return flow_designs(self.flow, self.flow_terms, not self.absorbs_intercept, rows, exact)

    @property
    def response_flow(self) -> Flow:
        return self.flow

    @property
    def transform(self) -> WeightTransform:
        return self.monotone

    @property
    def absorbs_intercept(self) -> bool:
        return len(self.monotone.positive) > 0

    @property
    def scale_in_flow(self) -> bool:
        # A hazard model is meant to agree with the partial likelihood, which has no scale.
        return self.absorbs_intercept and not self.support.discrete and self.model.sign > 0

    def is_least_squares(self, encoder: Encoder) -> bool:
        fixed = not (self.absorbs_intercept or self.support.discrete or self.model.support)
        return fixed and self.model.base == "normal" and not encoder.censored

    def unit(self, part: str) -> float:
        if part != "location":
            return 1.0
        return float(self.model.sign) if self.absorbs_intercept else self.flow.quantile_scale.spread

    def origin(self, part: str) -> float:
        quantile_scale = self.flow.quantile_scale
        origin = quantile_scale.centre if part == "location" else math.log(quantile_scale.spread)
        return 0.0 if self.absorbs_intercept else origin

    @property
    def support(self) -> Support:
        return self.flow.support

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        weights = family_params.new_tensor([0.0, 1.0]).expand(len(family_params), 1, 2)
        if self.absorbs_intercept:
            weights = self.monotone.weights(family_params).view(
                len(family_params), -1, self.flow.shape.size
            )
            weights = flow_shares(self.flow_terms, rows) @ weights
        base = LONG_TAILED if self.long_tails else BASES[self.model.base]
        return TransformationDistribution(self.support, predictors, base, self.flow, weights)

    def perturbed(self, family_params: Tensor, steps: Tensor) -> Tensor:
        """Return draws whose flows still increase.

        A poorly determined weight is kept within 90% of its estimate on either side. Each flow's
        constant makes up the difference at the middle of the response's range.
        """
        if not self.absorbs_intercept:
            return steps
        monotone, middle = self.monotone, self.flow.shape.basis(family_params.new_zeros(()))[0]
        weights, wanted = (
            monotone.weights(family_params),
            steps @ monotone.jacobian(family_params).T,
        )
        reach = (0.9 * weights).abs().clamp(min=1e-300)
        change = torch.where(monotone.positive, reach * (wanted / reach).tanh(), wanted)
        missed = (wanted - change).view(len(steps), -1, len(middle)) @ middle
        change[:, :: len(middle)] += missed
        return monotone.parameters(weights + change)

    def watched(
        self,
        distribution: PredictiveDistribution,
        rows: Dataset,
        family_params: Tensor,
        span: slice,
        tape: Tape,
    ) -> PredictiveDistribution:
        if not self.absorbs_intercept:
            return distribution
        assert isinstance(distribution, TransformationDistribution)
        through = span, flow_shares(self.flow_terms, rows), self.monotone.jacobian(family_params)
        weights = tape.watch(distribution.weights.expand(1, len(rows), -1), *through)
        return replace(distribution, weights=weights)

    def cut_points(self, levels: tuple[str, ...]) -> tuple[list[str], Tensor] | None:
        smooth = any(term.smooth for term in self.flow_terms)
        if not (self.absorbs_intercept and isinstance(self.support, Levels)) or smooth:
            return None
        strata = [f"{name}: " for term in self.flow_terms for name in term.names] or [""]
        table = torch.block_diag(*[self.flow.shape.basis(self.support.cuts)[0]] * len(strata))
        return [f"{stratum}{a}|{b}" for stratum in strata for a, b in pairwise(levels)], table

    @property
    def description(self) -> str:
        base, flow = self.model.base, self.model.flow
        ending = " of the log" if self.model.outcome == "positive" else ""
        if self.model.support:
            ending = " from {:g} to {:g}".format(*self.model.support)
        return f"{_BASE_NAMES.get(base, base)} base, {_FLOW_NAMES.get(flow, flow)} flow{ending}"

    def location_effect(self, encoder: Encoder) -> str:
        model, response = self.model, encoder.formula.response
        scaled = encoder.formula.part("scale").labels
        if not (self.absorbs_intercept or self.support.discrete):
            name = response.arguments[-2].strip("`") if response.kind == "surv" else response.label
            return f"effect on log {name}" if model.outcome == "positive" else f"effect on {name}"
        if model.sign < 0:
            return "log hazard at the reference scale" if scaled else "log hazard ratio"
        return "log odds ratio" if model.base == "logistic" and not scaled else "latent location"

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        model, found = self.model, {}
        divisor = "scale" if self.intercepts(encoder)["scale"] else ""
        if model.outcome == "positive" and not self.absorbs_intercept:
            found["time ratio" if encoder.censored else "median ratio"] = Ratio()
        if model.base == "gumbel_min":
            # A larger response has a lower hazard, so the sign flips unless the model flips it.
            found["hazard ratio"] = Ratio(-model.sign, divisor=divisor)
        if model.base == "logistic":
            found["odds ratio"] = Ratio(divisor=divisor)
        return {} if encoder.formula.part("scale").labels else found

    def notes(self, encoder: Encoder) -> Iterator[str]:
        formula, has_intercept = encoder.formula, self.intercepts(encoder)
        has_effects = any(term.traits.enters == "columns" for term in formula.location.terms)
        if self.model.sign < 0:
            yield "A positive effect raises the hazard, and so shortens the time."
        elif has_intercept["location"] or has_effects:
            yield "A positive location effect moves the response up."
        if formula.part("scale").labels and not has_intercept["scale"]:
            yield self.unit_note(encoder)
        if has_intercept["scale"] or formula.part("scale").linear:
            yield SCALE.note

    def advice_on_ties(self, bounds: tuple[float, float] | None) -> str:
        advice = ""
        if bounds and not self.model.support:
            advice += support_advice(self.model, *bounds) + " "
        if bounds == (0, math.inf) and self.model.sign > 0:
            advice += 'For amounts with exact zeros use drift(zero="hurdle") or tweedie. '
        if self.model.sign < 0 and not self.model.learns_density:
            advice += "For hazard ratios use cox, which allows for ties. "
        return advice

    def warnings(self, fit: FitState) -> Iterator[str]:
        yield from check_learnt_density(fit)
        yield from check_offset(fit.sample.encoder)
        yield from check_first_entry(fit.predict, fit.sample.rows)
        if self.model.has_intercept and self.flow_terms and not self.support.discrete:
            yield (
                f"With {self.flow_terms[0].label}, {self.model.name} has no Intercept, and its "
                "effects and offsets are in units of sigma. To keep the response's units with a "
                "sigma for each level, write y | x + g | g."
            )
