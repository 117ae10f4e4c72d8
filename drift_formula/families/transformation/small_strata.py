"""Strata that are too small for a flow each. They share one, and add a shrunken level to it."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL, real
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Setup
from drift_formula.families.transformation.distribution import TransformationDistribution
from drift_formula.families.transformation.family import Transformation
from drift_formula.limits import check_coefficients
from drift_formula.terms.term import FlowTerm, mean_and_sd


def with_levels(setup: Setup, strata: FlowTerm, rows: Dataset) -> Setup:
    """Return the setup of a model without strata, with a penalised level for each stratum.

    The levels are shrunk towards their regression on the strata's means of the linear terms.
    Otherwise a covariate that is correlated with the levels would take up what the shrinkage leaves
    of them. This is Mundlak's model of correlated random effects.
    """
    family, count = setup.family, strata.count
    assert isinstance(family, Transformation)
    check_coefficients(
        count + len(setup.start), strata.label, "use coxph, whose strata need no coefficients"
    )
    rotation, sizes, _ = torch.linalg.svd(_deviations(strata, rows))
    # With more free directions, the level of a stratum without events could run to minus infinity.
    eventful = strata.codes(rows)[np.isfinite(rows.outcomes.upper)].unique()
    free = min(int((sizes > 1e-8).sum()), len(eventful) // 2)
    rotation = torch.block_diag(family.monotone.rotation, rotation)
    monotone = WeightTransform(rotation, _padded(family.monotone.positive, count))
    return replace(
        setup,
        family=replace(family, monotone=monotone, flow_terms=(strata,)),
        start=_padded(setup.start, count),
        penalties=torch.block_diag(setup.penalties, (torch.arange(count) >= free)[None].to(REAL)),
    )


def _deviations(strata: FlowTerm, rows: Dataset) -> Tensor:
    """Return the centred means of the standardised linear columns, in a row for each stratum."""
    dummies, weights = Columns.dummies(strata.codes(rows), strata.count), real(rows.weights)
    totals = [weights.new_zeros(strata.count, 1)]
    for block in rows.linear["location"]:
        columns = real(block.dense())
        centre, spread = mean_and_sd(columns, rows.weights)
        totals.append(dummies.cross(Columns.of((columns - centre) / spread), weights))
    sizes = torch.bincount(strata.codes(rows), weights, strata.count).clamp(min=1e-300)
    means = torch.cat(totals, 1) / sizes[:, None]
    return means - means.mean(0)


def _padded(values: Tensor, count: int) -> Tensor:
    return torch.nn.functional.pad(values, (0, count))


def shifted(distribution: PredictiveDistribution, levels: Tensor) -> PredictiveDistribution:
    """Return the distribution with these values added to the constants of the rows' flows."""
    assert isinstance(distribution, TransformationDistribution)
    weights = distribution.weights
    return replace(distribution, weights=weights + _padded(levels, weights.shape[2] - 1))
