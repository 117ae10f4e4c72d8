"""The predicted effects of integrated random terms, and their uncertainty."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.layout import IndexedTerm, Layout
from drift_formula.engine.device import plain, real
from drift_formula.engine.mixed.groupings import Grouping, Groupings
from drift_formula.engine.mixed.linear import GivenSums
from drift_formula.engine.mixed.marginal import MarginalLikelihood
from drift_formula.engine.mixed.quadrature import Quadrature, quadrature_correction
from drift_formula.engine.mixed.sparse_cholesky import SparseCholesky, main_part
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.exceptions import DataWarning, warn
from drift_formula.formula.expressions import factor_source
from drift_formula.terms.random_effects import RandomEffects
from drift_formula.terms.term import Term


def by_factor(
    layout: Layout[Term], omitted: str | None = None
) -> list[list[IndexedTerm[RandomEffects]]]:
    """Return the integrated terms of each grouping factor, with the largest factor first."""
    found: dict[str, list[IndexedTerm[RandomEffects]]] = {}
    for placed in layout:
        if isinstance(placed.term, RandomEffects) and placed.label != omitted:
            found.setdefault(factor_source(placed.term.argument), []).append(placed)  # type: ignore[arg-type]
    return sorted(
        found.values(), key=lambda each: -sum(p.term.levels * len(p.term.names) for p in each)
    )


def columns_of(
    terms: list[IndexedTerm[RandomEffects]],
) -> Iterator[tuple[IndexedTerm[RandomEffects], slice]]:
    """Yield each term with the slice of its columns among those of its grouping factor."""
    start = 0
    for placed in terms:
        yield placed, slice(start, start := start + len(placed.term.names))


def groupings_of(layout: Layout[Term], rows: Dataset, omitted: str | None = None) -> Groupings:
    """Return the random-effects design for these rows, without any ``omitted`` term."""
    each = []
    for terms in by_factor(layout, omitted):
        first, parts = terms[0].term, tuple(p.part for p in terms for _ in p.term.names)
        places = [
            np.column_stack(
                [np.arange(p.span.start, p.span.stop), p.term.entries + term_columns.start]
            )
            for p, term_columns in columns_of(terms)
        ]
        columns = np.hstack([placed.term.covariates(rows) for placed in terms])
        codes = rows.factor(first.argument).codes
        each.append(Grouping(codes, first.levels, columns, parts, np.vstack(places)))
    return Groupings(tuple(each))


@dataclass(frozen=True)
class GroupEffects:
    """The posterior of the random effects b = Lambda u, where u is standard normal a priori.

    Attributes
    ----------
    modes, slopes : ndarray
        The conditional modes of b, and their derivatives with respect to the coefficients.
    factor : SparseCholesky
        The Cholesky factor of the posterior precision of u, given the coefficients.
    marginal_minus_conditional : float
        The marginal log-likelihood less the log-likelihood at the modes. If the estimate is
        ``restricted``, the first is taken at its own maximum.
    nodes : int
        The number of quadrature nodes for each effect of a group, or 0 for a closed form.
    laplace_error : float
        Roughly what a finer rule would add to Laplace's approximation.
    gradient_correction : ndarray
        Roughly what a finer rule would add to the gradient of the marginal log-likelihood.
    coarse : bool
        Whether the effects were perturbed for saving. See results/small_groups.py.
    warning : str
        A warning, if that changed their standard errors noticeably.
    restricted : bool
        Whether REML moved the estimate away from the maximum of the marginal likelihood.
    spreads : ndarray, optional
        For each diagonal entry of Lambda, at its position among the coefficients: the degrees of
        freedom between the groups, and the sampling variance of one group's own estimate. They are
        NaN where many groups and a positive variance make them unnecessary.
    """

    modes: np.ndarray
    slopes: np.ndarray
    factor: SparseCholesky
    marginal_minus_conditional: float
    nodes: int
    laplace_error: float
    gradient_correction: np.ndarray
    coarse: bool = False
    warning: str = ""
    restricted: bool = False
    spreads: np.ndarray | None = None

    @classmethod
    def of(cls, objective: MarginalLikelihood, theta: Tensor, baseline: bool) -> "GroupEffects":
        """Compute the posterior at the coefficients ``theta``.

        A step ``baseline`` absorbs any common shift of all groups, so that shift gets no
        uncertainty.
        """
        found, groupings = objective.final_modes(theta), objective.groupings
        factor = found.factor
        slopes = found.root @ factor.solve(objective.score_jacobian(found))
        slopes[:, groupings.positions] += groupings.slopes(found.u)
        if baseline:
            shifts, largest = [], main_part(found.curvature).diagonal().max()
            for grouping, span in groupings:
                for c in np.flatnonzero((grouping.columns == 1).all(0)):
                    shifts.append(shift := np.zeros(groupings.total))
                    shift[span][c :: grouping.size] = (1e6 * (1 + largest) / grouping.count) ** 0.5
            columns = np.reshape(shifts, (-1, groupings.total)).T
            factor = factor.updated(found.root.T @ columns, 1) or factor
        value = objective.value(theta)
        if isinstance(found.given, GivenSums):
            nodes, laplace_error, gradient_correction = 0, 0.0, 0 * theta
        elif isinstance(objective, Quadrature) and objective.order > 1:
            nodes, laplace_error, gradient_correction = (
                objective.order,
                0.0,
                objective.last_change(theta),
            )
        else:
            nodes, (laplace_error, gradient_correction) = 1, quadrature_correction(objective, theta)
        integral = value - found.given.value, nodes, laplace_error, plain(gradient_correction)
        return cls(found.root @ found.u, slopes, factor, *integral)

    def warn_of_standard_errors(self, groupings: Groupings | None = None) -> None:
        """Issue any warning, unless all rows of these ``groupings`` are in new groups."""
        if self.warning and (
            groupings is None or any((g.codes >= 0).any() for g in groupings.each)
        ):
            warn(self.warning, DataWarning)

    def level_covariances(self, places: np.ndarray) -> np.ndarray:
        """Return the covariance matrix of the standardised effects in each row of ``places``."""
        rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None])
        return self.factor.entries(rows.ravel(), columns.ravel()).reshape(rows.shape)

    def drawn(self, groupings: Groupings, theta: Tensor, draws: Tensor) -> np.ndarray:
        """Return draws of the effects as (effects, draws), in antithetic pairs like ``draws``."""
        noise = np.random.default_rng(0).normal(size=(len(self.modes), len(draws) // 2))
        deviations = groupings.root(plain(theta)) @ self.factor.colour(np.hstack([noise, -noise]))
        return self.modes[:, None] + self.slopes @ plain(draws - theta).T + deviations


def with_level_df(objective: MarginalLikelihood, estimate: Estimate) -> Tensor:
    """Return each coefficient's edf, with that of the random effects on Lambda's diagonal."""
    modes, edf = (
        objective.final_modes(estimate.theta.to(objective.rows.weights.device)),
        estimate.edf.clone(),
    )
    following = modes.following()
    every = np.arange(len(following))
    left = modes.factor.entries(every, every) + (
        following @ plain(estimate.damped_covariance) * following
    ).sum(1)
    for position, row, column in objective.groupings.entries():
        edf[position] = max((1 - left[row]).sum(), 0) * (row == column)
    return edf


def new_group_spreads(groupings: Groupings, theta: np.ndarray) -> dict[str, np.ndarray]:
    """Return for each linear predictor the standard deviation that new groups add to each row.

    The coefficients lie along the last axis of ``theta``, and the rows along that of the result.
    """
    variances: dict[str, np.ndarray] = {}
    for grouping in (each for each in groupings.each if (each.codes < 0).any()):
        scaled = grouping.columns @ grouping.root(theta) * (grouping.codes < 0)[:, None]
        for part in dict.fromkeys(grouping.parts):
            added = np.square(scaled[..., np.equal(grouping.parts, part)]).sum(-1)
            variances[part] = variances.get(part, 0) + added
    return {part: np.sqrt(values) for part, values in variances.items()}


def new_group_draws(groupings: Groupings, theta: np.ndarray, seed: int) -> dict[str, np.ndarray]:
    """Return for each linear predictor a draw of the effects of each row's own new groups."""
    found, random = dict[str, np.ndarray](), np.random.default_rng([seed, 2])
    for grouping in groupings.each:
        effects = random.normal(size=grouping.columns.shape) @ grouping.root(theta).T
        for part, shift in zip(grouping.parts, (grouping.columns * effects).T, strict=True):
            found[part] = found.get(part, 0) + shift * (grouping.codes < 0)
    return found


def spread_slopes(groupings: Groupings, theta: np.ndarray, part: str, sd: np.ndarray) -> Tensor:
    """Return each row's gradient of `new_group_spreads` with respect to the coefficients."""
    found = np.zeros((len(sd), len(theta)))
    for grouping in groupings.each:
        scaled = grouping.columns @ grouping.root(theta) * (grouping.codes < 0)[:, None]
        for position, row, column in grouping.places:
            if grouping.parts[row] == part:
                found[:, position] = grouping.columns[:, row] * scaled[:, column]
    return real(found / sd.clip(1e-300)[:, None])


@dataclass(frozen=True)
class LevelErrors:
    """The part of a delta-method variance that is due to the groups' own uncertainty.

    ``designs`` has Z Lambda for each linear predictor.
    """

    factor: SparseCholesky
    designs: dict[str, sparse.csr_array]

    def _combined(self, gradients: dict[str, Tensor]) -> sparse.csr_array:
        parts = (z.multiply(plain(gradients[part])[:, None]) for part, z in self.designs.items())
        return sparse.csr_array(sum(parts))

    def by_row(self, gradients: dict[str, Tensor]) -> Tensor:
        finite = {part: values.nan_to_num(0.0, 0.0, 0.0) for part, values in gradients.items()}
        return real(self.factor.forms(self._combined(finite)))

    def in_total(self, gradients: dict[str, Tensor]) -> Tensor:
        total = sum(plain(gradients[part]) @ z for part, z in self.designs.items())
        return torch.from_numpy(self.factor.whiten(np.asarray(total)))
