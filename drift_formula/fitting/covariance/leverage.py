"""Small-sample corrections of a sandwich covariance: CR2 for clusters, and HC3 for rows.

A fit follows the noise of each cluster, which shrinks that cluster's score total. Take coordinates
in which the penalised information is the identity, and let B be the information of one cluster. The
model then expects its total to have the covariance B (I - B) instead of B, so CR2 multiplies the
total by (I - B)^(-1/2). For least squares this equals the adjustment of the residuals in "Bias
reduction in standard errors for linear regression with multi-stage samples", but it needs no matrix
over a cluster's rows.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import combinations_with_replacement
from typing import Protocol, cast

import torch
from torch import Tensor
from torch.nn.functional import pad

from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.optimise.linear_algebra import cholesky, inverse, restrict
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.engine.row_sum import Predictors, RowSum
from drift_formula.engine.survival.conditional_logit import ConditionalLogit
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood
from drift_formula.fitted.cluster_df import MOST_POOLED, ClusterDegreesOfFreedom
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitting.covariance.row_information import RowInformation, row_information
from drift_formula.fitting.model_design import ModelDesign

# A leverage this close to 1 is 1: the unit is fitted exactly, as by a fixed effect of its own.
_EXACT_FIT = 1e-7
# The most clusters whose B is computed, in a model of few coefficients and in one of many, which
# has to keep them. Those with less leverage are alike enough to be represented by their mean.
_MOST_CLUSTERS, _MOST_KEPT = 1000, 200
# The most multiplications for forming the B, and for their eigenvalues: 0.1 seconds or so each.
_WORK = 100_000_000
_MOST_LEVELS = 8  # of a step baseline. Each takes up one of the directions
_FEWEST_DIRECTIONS = 12  # whose B costs no more than a step of Newton's method, for any rows
# The series for (I - B)^(-1/2) ends at a term of this relative size, or at this many terms, which
# suffice for a leverage of 0.85.
_LAST_TERM, _MOST_TERMS = 1e-3, 30


class Partitioned(Protocol):
    """The objective of rows that are not in memory."""

    def over_partitions(self, job: Callable[[RowSum, Columns], Tensor]) -> Tensor:
        """Return the sum of a function of each partition's rows and their clusters' dummies."""


@dataclass(frozen=True)
class ClusterLeverage:
    """The matrices B of one column of clusters.

    They are computed for all coefficients if that is cheap. Otherwise they are computed for those
    of the narrowest terms, with the others profiled out. That loses nothing if the others are fixed
    effects within the clusters.
    """

    design: ModelDesign
    estimate: Estimate
    groups: Columns

    @cached_property
    def _levels(self) -> Columns | None:
        """The dummies of a step baseline's levels, which have leverage as intercepts would."""
        objective = self.design.objective.by_episode()[0]
        if not isinstance(objective, PartialLikelihood):
            return None
        strata = objective.sets.strata
        count = int(strata.max()) + 1
        if count > _MOST_LEVELS:  # strata that are many lie within clusters or cross them
            strata, count = torch.zeros_like(strata), 1
        return Columns.dummies(strata, count)

    @cached_property
    def _parts(self) -> list[RowInformation]:
        design, device = self.design, self.design.device
        theta, groups = self.estimate.theta.to(device), self.groups.to(device)
        parts = row_information(design.objective, theta, groups)
        return parts if self._levels is None else [parts[0].with_columns(self._levels)]

    @cached_property
    def _prior(self) -> Tensor:
        prior = self.estimate.penalties.add_fixed(torch.diag(self.estimate.precision))
        return pad(prior, (0, self._added, 0, self._added))

    @property
    def _added(self) -> int:
        return 0 if self._levels is None else self._levels.width

    def _over_rows(self, method: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
        """Return the sum over all rows of a method of `RowInformation`."""
        if not self.design.in_memory:
            job = partial(_on_partition, method, self.estimate.theta, arguments)
            return cast(Partitioned, self.design.objective).over_partitions(job)
        moved = [each.to(self.design.device) for each in arguments]
        return reduce(torch.add, (method(part, *moved) for part in self._parts)).cpu()

    @cached_property
    def _inverse(self) -> tuple[Tensor, Tensor]:
        """The inverse of the penalised information, and a mask of the coefficients in it."""
        information = self._over_rows(RowInformation.total)
        free = pad(self.estimate.active, (0, self._added), value=True) & (
            information.diagonal() > 0
        )
        return inverse(cholesky(restrict(information + self._prior, free))[0], free), free

    @property
    def covariance(self) -> Tensor:
        return self._inverse[0]

    def traces(self) -> Tensor:
        """Return the trace of each B."""
        return self._over_rows(RowInformation.leverages, self.covariance)

    @cached_property
    def _focus(self) -> Tensor:
        """The positions of the coefficients for which B is computed."""
        widths = torch.full_like(self.estimate.theta, self.design.layout.family_params)
        for placed in self.design.layout:
            widths[placed.span] = placed.term.width
        widths = pad(widths, (0, self._added))
        free = self._inverse[1].nonzero()[:, 0]
        free = free[widths[free].argsort(stable=True)]
        by_rows = max((_WORK / self.design.count) ** (1 / 2), _FEWEST_DIRECTIONS)
        most = int(min(by_rows, (_WORK / min(self.groups.width, _MOST_KEPT)) ** (1 / 3)))
        if len(free) <= most:
            return free
        # A term that is wider than that is left out whole, and so costs nothing.
        return free[:most][widths[free[:most]] <= most]

    @property
    def _complete(self) -> bool:
        return len(self._focus) == self._inverse[1].sum()

    @cached_property
    def _root(self) -> Tensor:
        return cholesky(self.covariance[self._focus][:, self._focus])[0]

    @cached_property
    def _basis(self) -> Tensor:
        """Changes of theta, in columns, that are orthonormal in the penalised information."""
        return torch.linalg.solve_triangular(
            self._root, self.covariance[self._focus], upper=False
        ).T

    @cached_property
    def _traces(self) -> Tensor:
        return self._over_rows(RowInformation.leverages, self._basis @ self._basis.T)

    @cached_property
    def _chosen(self) -> Tensor:
        """The clusters whose B is computed."""
        pooled = self._complete and len(self._focus) <= MOST_POOLED
        most, count = _MOST_CLUSTERS if pooled else _MOST_KEPT, self.groups.width
        return torch.arange(count) if count <= most else self._traces.topk(most).indices

    @cached_property
    def _spectra(self) -> tuple[Tensor, Tensor]:
        """The eigenvalues and eigenvectors of their B."""
        blocks = self._over_rows(RowInformation.blocks, self._basis, self._chosen)
        values, vectors = torch.linalg.eigh(blocks.nan_to_num(0, 0, 0))
        return values.clamp(0, 1), vectors

    def _function(self, of_values: Tensor) -> Tensor:
        """Return the matrices with the eigenvectors of the B, and these eigenvalues."""
        vectors = self._spectra[1]
        return vectors * of_values[:, None] @ vectors.mT

    def adjusted(self, totals: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return the clusters' score totals, each multiplied by its (I - B)^(-1/2).

        With a step baseline, the second result has factors for the rows' expected events that give
        each cluster its adjusted sum of residuals.
        """
        if (levels := self._levels) is None:
            return self._adjusted(totals), 1.0
        theta, groups = self.estimate.theta.to(self.design.device), self._parts[0].groups
        rows = self.design.objective.by_episode()[0].independent(theta)
        scores = rows.weights * rows.by_row(theta).gradient["location"]
        residuals = groups.cross(levels, scores).cpu()
        expected = groups.cross(levels, self._parts[0].pairs["location", "location"]).cpu()
        found = self._adjusted(torch.cat([totals, residuals], 1))
        changes = ((found[:, len(theta) :] - residuals) / expected).nan_to_num(0, 0, 0)
        return found[:, : len(theta)], 1 + changes.to(theta.device)[groups.index, levels.index]

    def _adjusted(self, totals: Tensor) -> Tensor:
        if not len(self._focus) and self._complete:
            return totals
        if not self._complete:
            return self._by_series(totals)
        found, focus, chosen = totals.clone(), self._focus, self._chosen
        if len(chosen) < len(totals):
            found *= inflation(self._traces / len(focus), 0.5)[:, None]
        whitened = (totals[chosen] @ self._basis)[:, :, None]
        whitened = (self._function(inflation(self._spectra[0], 0.5)) @ whitened)[:, :, 0]
        found[chosen[:, None], focus] = torch.linalg.solve_triangular(
            self._root, whitened, upper=False, left=False
        )
        return found

    def _by_series(self, totals: Tensor) -> Tensor:
        """Return `adjusted` by the binomial series, each term of which is a pass over the rows."""
        covariance, found, term = self.covariance, totals.clone(), totals
        size = totals.square().sum(0) @ covariance.diagonal()
        for k in range(1, _MOST_TERMS + 1):
            term = self._over_rows(RowInformation.times, term @ covariance).mul_(1 - 0.5 / k)
            found += term
            if not term.square().sum(0) @ covariance.diagonal() > _LAST_TERM**2 * size:
                break
        return found

    def degrees_of_freedom(self) -> DegreesOfFreedom:
        """Return Satterthwaite's degrees of freedom of the sandwich from the `adjusted` totals."""
        most, basis, covariance = self.groups.width - 1.0, self._basis, self.covariance
        if not len(self._focus):
            return DegreesOfFreedom(most, wishart=True)
        values = self._spectra[0]
        factors = inflation(values, 0.5)
        own, shared = self._function(values * (factors > 0)), self._function(values * factors)
        unseen = self._function(values * (factors == 0)).sum(0)
        if others := self.groups.width - len(own):
            rest = torch.eye(len(unseen)) - own.sum(0) - unseen - basis.T @ self._prior @ basis
            own = torch.cat([own, rest[None] / others**0.5])
        found = ClusterDegreesOfFreedom(
            most,
            covariance - basis @ unseen @ basis.T,
            wishart=True,
            basis=basis,
            own=own,
            shared=shared,
            remainder=None if self._complete else (covariance - basis @ basis.T) / most**0.5,
        ).mapped(lambda matrix: matrix[: len(self.estimate.theta)])
        return found.pooled() if self._complete and len(unseen) <= MOST_POOLED else found


def _on_partition(
    method: Callable[..., Tensor],
    theta: Tensor,
    arguments: tuple[Tensor, ...],
    rows: RowSum,
    groups: Columns,
) -> Tensor:
    return method(RowInformation.of_rows(rows, theta, groups), *arguments)


def inflation(leverages: Tensor, power: float) -> Tensor:
    """Return (1 - leverage)^(-power), or 0 for a unit that is fitted exactly."""
    return (1 - leverages).pow(-power).where(leverages < 1 - _EXACT_FIT, 0.0)


def _leave_one_out(rows: RowSum, theta: Tensor, covariance: Tensor) -> Predictors:
    """Return each row's scores in its linear predictors, as they would be without it in the fit.

    They are (I - W H)^(-1) times the scores, where H is the covariance of the row's predictors.
    """
    found = RowInformation.of_rows(rows, theta, _each_row(len(rows), theta.device))
    scores, names = rows.by_row(theta).gradient, list(rows.designs)
    spread = theta.new_zeros(len(names), len(names), len(rows))
    for (i, a), (j, b) in combinations_with_replacement(enumerate(names), 2):
        spread[i, j] = spread[j, i] = found.predictor_covariance(covariance, a, b)
    pulls = found.weighted(dict(zip(names, spread / rows.weights.clamp(min=1e-300), strict=True)))
    hat = torch.stack([pulls[name] for name in names]).permute(2, 0, 1)
    left = torch.diag(theta.new_ones(len(names))) - hat
    given = torch.stack([scores[name].expand(len(rows)) for name in names], 1)[:, :, None]
    square = left @ left  # with a ridge, which leaves a score of 0 to a row that is fitted exactly
    square.diagonal(dim1=1, dim2=2).add_(_EXACT_FIT**2)
    solved = torch.linalg.solve_ex(square, left @ given)[0]
    return dict(zip(names, solved[:, :, 0].T, strict=True))


def _hc3_of_rows(theta: Tensor, covariance: Tensor, rows: RowSum, _: Columns) -> Tensor:
    first, names = _leave_one_out(rows, theta, covariance), rows.designs
    pairs = {(a, b): first[a] * first[b] for a, b in combinations_with_replacement(names, 2)}
    return rows.crossed(theta, pairs)


def hc3_covariance(design: ModelDesign, estimate: Estimate) -> Tensor:
    """Return the cross-product of `hc3_scores`, without their table if possible."""
    objective, device = design.objective, design.device
    if design.in_memory and not isinstance(objective, RowSum):
        scores = hc3_scores(design, estimate)
        return scores.T @ scores
    units = _each_row(len(design.rows), device)
    covariance = ClusterLeverage(design, estimate, units).covariance
    job = partial(_hc3_of_rows, estimate.theta.to(device), covariance.to(device))
    if isinstance(objective, RowSum):
        return reduce(torch.add, (job(batch, units) for batch in objective.batches)).cpu()
    return cast(Partitioned, objective).over_partitions(job)


def hc3_scores(design: ModelDesign, estimate: Estimate) -> Tensor:
    """Return each independent unit's scores, divided by one minus its leverage."""
    objective, theta = design.objective, estimate.theta.to(design.device)
    units, copies = _each_row(len(design.rows), design.device), design.row_sum.weights
    if isinstance(objective, ConditionalLogit):
        units = Columns.dummies(objective.roots.sets, len(objective.roots.sizes))
        copies = copies.new_ones(units.width)
    leverage = ClusterLeverage(design, estimate, units)
    if isinstance(objective, RowSum):
        first = _leave_one_out(objective, theta, leverage.covariance.to(design.device))
        return (objective.by_group(theta, units, first) / copies.sqrt()[:, None]).cpu()
    factors = inflation(leverage.traces() / copies.cpu(), 1)
    return objective.unit_scores(theta).cpu() * factors.clamp(min=1)[:, None]


def _each_row(count: int, device: torch.device) -> Columns:
    return Columns.dummies(torch.arange(count, device=device), count)
