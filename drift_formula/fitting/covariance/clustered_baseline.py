"""The influence of clusters and of sampling units on a step baseline.

Given the coefficients, a unit changes the hazard's jump at an event time by its own events less its
expected events, over the total risk. See "Semiparametric regression for the mean and rate functions
of recurrent events".
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import whole
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood, RiskSetSums
from drift_formula.families.hazards.shared_errors import SharedErrors
from drift_formula.families.hazards.step_baseline import StepBaseline
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.covariance.robust import Sandwich
from drift_formula.fitting.model_design import ModelDesign

# Tables of each independent unit's influence on some estimates, each with the sign with which its
# cross-product enters the sandwich covariance.
Influences = list[tuple[int, Tensor]]

# A stratum has 128 pieces, or fewer if their tables over the rows would pass this many numbers,
# which cost about as much as a step of the fit. With 8, standard errors are within a few percent.
_CELLS, _FEWEST_PIECES, _MOST_PIECES = 2_000_000, 8, 128
_MOST_IN_ALL = 1024  # pieces of all strata, whose covariance matrix is factorised


def _pieces(baseline: StepBaseline, eligible: np.ndarray, rows: int, units: int) -> np.ndarray:
    """Return each jump's piece, or -1 if its stratum is not among the largest eligible ones.

    Half of a stratum's pieces are spaced evenly in its events. The others are spaced evenly in the
    log of the variance, which grows fast as the risk set empties.
    """
    strata = baseline.strata.numpy()
    counts = np.bincount(strata, minlength=len(eligible)) * eligible
    each = max(min(_CELLS // rows, _MOST_PIECES // max((counts > 0).sum(), 1)), _FEWEST_PIECES)
    most = min(max(4 * _CELLS // units, 2 * each), _MOST_IN_ALL)
    pieces, used = np.full(len(strata), -1), 0
    for stratum in np.sort(np.argsort(-counts, kind="stable")[: most // each]):
        start, count = np.searchsorted(strata, stratum), counts[stratum]
        within = np.arange(count)
        if count > each:
            variances = baseline.variances[start : start + count].cumsum(0).numpy()
            logs = np.log1p(variances / variances[count // 2])
            within = pd.factorize(np.ceil(each * (within / count + logs / logs[-1]) / 2))[0]
        pieces[start : start + count] = used + within
        used += within.max(initial=-1) + 1
    return pieces


def _totals(
    at: RiskSetSums, sizes: Tensor, pieces: np.ndarray, factors: Tensor | float, units: Columns
) -> Tensor:
    """Return each unit's influence on each piece's sum of jumps, whose ``sizes`` are by risk set.

    ``factors`` multiply the rows' expected events. Each row is in one stratum, so the strata share
    their columns until the last step.
    """
    assert units.index is not None
    sets, device, count = at.sets, sizes.device, int(pieces.max()) + 1
    used, codes = whole(pieces >= 0).to(device).bool(), whole(pieces).to(device)
    firsts = codes.new_full([int(sets.strata.max()) + 1], count)
    firsts.scatter_reduce_(0, sets.set_strata[used], codes[used], "amin")
    ranks = (codes - firsts[sets.set_strata]).where(used, -1)
    columns = Columns.dummies(ranks, int(ranks.max()) + 1)
    cell, keys = pd.factorize((units.index * (count + 1) + firsts[sets.strata]).cpu().numpy())
    cells = Columns.dummies(whole(cell).to(device), len(keys))

    events = sets.event_set.clamp(min=0)
    table = cells.cross(
        columns.take(events), at.events * (sizes / sets.by_set(sets.weights))[events]
    )
    by_term = (sizes / sets.by_set(at.jumps))[sets.sets] * at.jumps / at.sizes
    for sums, share in sets.exposure_factors(columns.take(sets.sets).dense() * by_term[:, None]):
        table = table - cells.cross(sums, at.risks * share * factors)
    unit, first = (whole(each)[:, None] for each in np.divmod(keys, count + 1))
    found = torch.zeros(units.width, count + columns.width, dtype=table.dtype)
    places = unit, first + torch.arange(columns.width)
    return found.index_put_(places, table.cpu(), accumulate=True)[:, :count]


def with_clustered_baseline(
    fitted: FittedModel,
    design: ModelDesign,
    dependence: Dependence,
    sandwich: Sandwich,
    influences: Influences,
) -> tuple[FittedModel, Influences]:
    """Return the model with a sandwich covariance for any step baseline.

    ``influences`` are those on the coefficients. The ones that are returned are on the pieces of
    the baseline, given the coefficients.
    """
    if not (dependence.grouped and (baseline := _baseline(fitted))):
        return fitted, []
    objective, origin = design.objective.by_episode()
    if not (isinstance(objective, PartialLikelihood) and fitted.covariance.isfinite().all()):
        return fitted, []  # with random effects, those account for the correlation
    at = objective.at(fitted.theta.to(design.device))
    ways = [units.to(design.device) for _, units in dependence.ways()]
    ways = ways if origin is None else [units.take(origin) for units in ways]
    # The residuals of a stratum add up to 0, so one within a single cluster shows no variance.
    strata, eligible = at.sets.strata.cpu().numpy(), np.ones(len(baseline.ends), dtype=bool)
    for units in ways:
        assert units.index is not None
        codes, one = units.index.cpu().numpy(), np.zeros(len(eligible), dtype=int)
        one[strata] = codes
        eligible &= np.bincount(strata, codes != one[strata], len(eligible)) > 0
    pieces = _pieces(baseline, eligible, len(strata), max(units.width for units in ways))
    if pieces.max() < 0:
        return fitted, []
    sizes, tables = baseline.jumps.to(design.device), []
    for units, factors in zip(ways, sandwich.exposures or [1.0] * len(ways), strict=True):
        table = _totals(at, sizes, pieces, factors, units)
        tables.append(table if dependence.survey is None else dependence.survey.centred(table))
    pairs = list(zip(influences, tables, strict=True))
    cross = torch.stack([sign * table.T @ other for (sign, other), table in pairs]).sum(0)
    slopes = cross @ torch.linalg.pinv(fitted.covariance, rtol=1e-10, hermitian=True)
    residuals = [(sign, table.addmm_(other, slopes.T, alpha=-1)) for (sign, other), table in pairs]
    errors = SharedErrors(whole(pieces), slopes, _root(residuals, _scales(baseline, whole(pieces))))
    return _with_errors(fitted, errors), residuals


def _baseline(fitted: FittedModel) -> StepBaseline | None:
    family: Any = fitted.family
    return family.baseline if fitted.family.support.steps else None


def _with_errors(fitted: FittedModel, errors: SharedErrors) -> FittedModel:
    family: Any = fitted.family
    return replace(fitted, family=replace(family, baseline=replace(family.baseline, shared=errors)))


def _scales(baseline: StepBaseline, pieces: Tensor) -> Tensor:
    """Return the model-based standard error of each piece."""
    return torch.bincount(pieces + 1, baseline.variances)[1:].sqrt().clamp(1e-150, 1e150)


def _root(influences: Influences, scales: Tensor) -> Tensor:
    """Return a root of the covariance, without any negative part. It hides the units' order."""
    scaled = ((sign, table / scales) for sign, table in influences)
    covariance = torch.stack([sign * table.T @ table for sign, table in scaled]).sum(0)
    values, vectors = torch.linalg.eigh(covariance.nan_to_num(0, 0, 0))
    kept = values > 1e-12
    return scales[:, None] * vectors[:, kept] * values[kept].sqrt()


def _joined(influences: Iterable[Influences]) -> Influences:
    """Return the units' influences on several sets of estimates, side by side."""
    ways = zip(*influences, strict=False)
    return [(way[0][0], torch.cat([table for _, table in way], 1)) for way in ways]


def joint_covariance(causes: dict[str, FittedModel], influences: Iterable[Influences]) -> Tensor:
    """Return the covariance of all causes' coefficients, which share their units."""
    by_cause = [fitted.covariance for fitted in causes.values()]
    covariance = torch.block_diag(*by_cause)
    apart = torch.block_diag(*map(torch.ones_like, by_cause)) == 0
    for sign, table in _joined(influences):
        covariance += sign * table.T @ table * apart
    return covariance


def with_joint_baselines(
    causes: dict[str, FittedModel], influences: dict[str, Influences]
) -> dict[str, FittedModel]:
    """Return the models of competing causes, with the covariance between their baselines."""
    baselines = {c: b for c, m in causes.items() if (b := _baseline(m))}
    shared = {c: b.shared for c, b in baselines.items() if b.shared}
    if not shared:
        return causes
    scales = [_scales(baselines[c], errors.pieces) for c, errors in shared.items()]
    joint = _joined(influences[c] for c in shared)
    roots = _root(joint, torch.cat(scales)).split(list(map(len, scales)))
    return causes | {
        c: _with_errors(causes[c], replace(errors, loadings=root))
        for (c, errors), root in zip(shared.items(), roots, strict=True)
    }
