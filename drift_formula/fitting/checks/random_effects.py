"""Checks of random terms: whether their variances are identified, and whether they are 0."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import combinations

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.layout import IndexedTerm
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.device import real
from drift_formula.engine.mixed.marginal import MANY_ROWS, MarginalLikelihood
from drift_formula.engine.objective import Objective
from drift_formula.engine.optimise.linear_algebra import independent
from drift_formula.engine.optimise.newton import Newton
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.exceptions import DataError
from drift_formula.families.family import Family
from drift_formula.fitted.group_effects import by_factor
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.terms.linear import Intercept, Linear
from drift_formula.terms.random_effects import RandomEffects
from drift_formula.terms.strata import Strata

_AT_ZERO = 1e-3  # an entry's squared distance from 0, in standard errors
# The ratio of an effect's posterior precision to its prior precision. Below this, standard errors
# are within 4% of those from direct integration.
_TOO_PRECISE = 1e12


def unidentified(design: ModelDesign) -> Iterator[tuple[IndexedTerm[RandomEffects], str, bool]]:
    """Yield each faulty random term, a message, and whether its variance is unidentified."""
    rows, each = design.rows, by_factor(design.layout)
    for terms, placed in ((of_factor, placed) for of_factor in each for placed in of_factor):
        beside = [p.term for p in terms if p.part == placed.part and p is not placed]
        if found := _fault(placed.term, beside, rows, design.family):
            yield placed, f"{placed.label} {found[0]}", found[1]
        elif _absorbed(design, placed):
            message = (
                f"{placed.label} has groups that the fixed terms or the strata already tell apart, "
                "so no variance between them is left to estimate. Leave one of the two out."
            )
            yield placed, message, True
    for terms in each:
        for a, b in combinations(terms, 2):
            if a.part == b.part and set(a.term.names) & set(b.term.names):
                yield b, f"{b.label} repeats an effect of {a.label}. Give each effect once.", True
    for (a, *_), (b, *_) in combinations(each, 2):
        first, second = (rows.factor(p.term.argument).codes for p in (a, b))
        alike = (a.part, a.term.names, a.term.levels) == (b.part, b.term.names, b.term.levels)
        if alike and len(np.unique(first * b.term.levels + second)) == a.term.levels > 1:
            yield b, f"{b.label} has the same groups as {a.label}. Leave one of them out.", True


def _fault(
    term: RandomEffects, beside: list[RandomEffects], rows: Dataset, family: Family
) -> tuple[str, bool] | None:
    """Return what is wrong with one random term, and whether its variance is unidentified.

    The terms ``beside`` it have the same grouping factor.
    """
    codes, size = rows.factor(term.argument).codes, len(term.names)
    if term.levels < 2:
        return "has a single group, which gives no variance between groups. Leave it out.", True
    counts = rows.weights.clip(1) * (1 if rows.trials is None else rows.trials)
    sizes = np.bincount(codes, counts)
    has_noise = family.latent_error or any(not p.fixed for p in family.parameters[1:])
    # A count's variance follows from its mean, so that any excess can be told from one row.
    if (sizes.max() <= size and has_noise and rows.trials is None) or (
        sizes.max() < 2 and rows.trials is not None
    ):
        count = "one row" if sizes.max() < 2 else f"no more rows than its {size} effects"
        if not family.confounds_row_effects or term.part != "location" or size > 1:
            return (
                f"has {count} in each group, so its variance rests on the assumed shape of the "
                "distribution alone, and is poorly known."
            ), False
        return (
            f"has {count} in each group, which is confounded with the noise. Leave it out.",
            True,
        )
    bounds = rows.outcomes.lower, rows.outcomes.upper
    noisy = (
        (family.latent_error or not family.support.discrete)
        and term.part == "location"
        and term.intercept
    )
    if noisy and rows.trials is None and all((b == _of_a_row(b, codes)).all() for b in bounds):
        return (
            "has a response that is the same in all rows of each group, so that nothing is left "
            "to noise. Analyse one row for each group."
        ), True
    columns = term.covariates(rows)
    if not (kept := independent(columns)).all():
        name = term.names[int(np.argmin(kept))]
        return (
            f"has the slope {name}, which is constant or collinear with others. Leave it out.",
            True,
        )
    steady = _constant_within(columns, codes)
    if not steady[term.intercept :].any():
        return None
    # Such a slope lets the variance differ between groups, as between the arms of a trial.
    unknown, term_design = term.intercept and term.correlated, _variance_design(term, rows)
    design = np.column_stack([*(_variance_design(other, rows) for other in beside), term_design])
    if not unknown and independent(design)[-term_design.shape[1] :].all():
        return None
    name = np.array(term.names)[term.intercept :][steady[term.intercept :]][0]
    return (
        f"has the slope {name}, which is constant within each group, so that no group shows an "
        "effect of it. Keep it as an ordinary term only. For a variance between groups in each "
        "level of a factor x, write (0 + C(x) || g) as their only random term."
    ), unknown


def _constant_within(columns: np.ndarray, codes: np.ndarray) -> np.ndarray:
    gaps = (abs(each - _of_a_row(each, codes)) - 1e-12 * abs(each) for each in columns.T)
    return np.array([each.max() <= 1e-12 for each in gaps])


def _variance_design(term: RandomEffects, rows: Dataset) -> np.ndarray:
    """Return the design matrix of the variances of effects that are constant within groups.

    The data show only the variance of the sum of such effects, which is linear in their variances
    and covariances.
    """
    columns = term.covariates(rows)
    steady = _constant_within(columns, rows.factor(term.argument).codes)
    a, b = term.entries[steady[term.entries].all(1)].T
    return columns[:, a] * columns[:, b]


def _absorbed(design: ModelDesign, placed: IndexedTerm[RandomEffects]) -> bool:
    """Return whether the linear terms or the strata can fit any intercepts for the groups."""
    rows, term = design.rows, placed.term
    if not term.intercept:
        return False
    values = np.random.default_rng(0).normal(size=term.levels)[rows.factor(term.argument).codes]
    for strata in (each for each in design.family.flow_terms if isinstance(each, Strata)):
        same = values == _of_a_row(values, strata.codes(rows).numpy())
        if placed.part == "location" and same.all():
            return True
    linear = [b.columns for b in design.blocks[placed.part] if isinstance(b.term, Linear)]
    if sum(block.width for block in linear) + 1 < term.levels:
        return False
    target, ones = real(values), real(np.ones(len(rows)))
    matrix = DesignMatrix.of([Intercept().columns(rows), *linear], ones)
    cross_product = matrix.transposed_times(target)
    explained = (
        cross_product
        @ torch.linalg.pinv(matrix.cross(matrix, ones), hermitian=True)
        @ cross_product
    )
    return bool(explained > (1 - 1e-9) * target.square().sum())


def _of_a_row(values: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Return, for each row, the value of one representative row of its group."""
    chosen = np.empty(codes.max() + 1)
    chosen[codes] = values
    return chosen[codes]


def refuse_unidentified(design: ModelDesign, sampled: bool) -> tuple[ModelDesign, list[str]]:
    """Return the design and its warnings, or raise an error for an unidentified random term.

    A term written as ``re(g)`` is always accepted. If it is unidentified, its variance is held at
    0.
    """
    for label in (placed.label for placed in design.layout if sampled and placed.term.random):
        raise DataError(
            f"{label} needs the probability that each group was sampled, which the rows' "
            "sampling weights do not give. Leave it out, and name the groups in fit(groups=)."
        )
    warnings, held = [], []
    for placed, message, unknown in unidentified(design):
        if unknown and placed.term.label.startswith("("):
            raise DataError(message)
        if unknown:
            held.append(placed.label)
            message += " Its variance is held at 0."
        warnings.append(message)
    return replace(design, held=tuple(held)) if held else design, [*dict.fromkeys(warnings)]


def with_exact_zeros(design: ModelDesign, estimate: Estimate) -> Estimate:
    """Return the estimate with negligible variances set to 0, which Newton's steps never reach."""
    if not isinstance(objective := design.objective, MarginalLikelihood) or estimate.failure:
        return estimate
    theta, distances = (
        estimate.theta.clone(),
        estimate.theta.square() / estimate.covariance.diagonal(),
    )
    for grouping in objective.groupings.each:
        for position, _, column in grouping.places:
            diagonal = next(p for p, r, c in grouping.places if r == c == column)
            if (
                distances[position] < _AT_ZERO
                and abs(theta[position]) < 0.02
                and distances[diagonal] < _AT_ZERO
            ):
                theta[position] = 0.0
    return replace(estimate, theta=theta)


def rounded_standard_errors(design: ModelDesign, estimate: Estimate) -> Iterator[str]:
    """Warn if rounding error may spoil the standard errors of effects between groups.

    Their information is a small difference of two large ones, if the groups' effects are known
    almost exactly.
    """
    if isinstance(objective := design.objective, MarginalLikelihood) and not estimate.failure:
        modes = objective.final_modes(estimate.theta.to(design.device))
        if modes.precisions().max(initial=0) > _TOO_PRECISE:
            yield (
                "Some groups' effects are known almost exactly, as with counts in the trillions. "
                "Rounding may then change the standard errors of effects between groups by a tenth "
                "or more. Analyse one row for each group, or use negbin for counts."
            )


def likelihood_ratios(design: ModelDesign, estimate: Estimate) -> dict[str, float]:
    """Return the likelihood ratio statistic of each random term, at fixed smoothing parameters."""
    if not isinstance(design.objective, MarginalLikelihood) or estimate.failure:
        return {}
    penalties, device = estimate.penalties.to(design.device), design.device
    precision, found = estimate.precision.to(device), {}
    constrained = estimate.unconstrained_step is not None

    def best(objective: Objective, theta: Tensor, free: Tensor) -> float:
        objective = design.with_firth(objective, estimate)
        newton = Newton(objective, penalties, lambda: None, theta, constrained=constrained)
        mode = newton.find_mode(newton.expand(theta), precision, free, 0.01, 30)
        penalty = float(precision @ mode.at.theta.square()) / 2
        return float("nan") if mode.failure else mode.at.value + mode.decrement / 2 - penalty

    theta, active = estimate.theta.to(device), estimate.active.to(device)
    penalised = len(penalties) or design.firth
    whole = best(design.objective, theta, active) if penalised else design.objective.value(theta)
    for placed in {p.label: p for terms in by_factor(design.layout) for p in terms}.values():
        others = torch.ones_like(active)
        for copy in (p for p in design.layout if p.label == placed.label):  # one for each class
            others[copy.span] = False
        if not theta[~others].any():
            found[placed.label] = 0.0
        elif not estimate.separated[~others.cpu()].any():
            without = design.objective_without(placed.label)
            if isinstance(without, MarginalLikelihood) and design.count > MANY_ROWS:
                without = replace(without, corrects=False)  # only its maximum is wanted
            found[placed.label] = 2 * (whole - best(without, theta * others, active & others))
    return found
