"""The marginal log-likelihood of one grouping factor, by adaptive Gauss-Hermite quadrature.

Each level's nodes are centred on its conditional mode and scaled by its curvature. At a node, the
entries of Lambda are ordinary coefficients. So the gradient is the posterior mean of the
conditional score, and the information is the posterior mean of the conditional information minus
the posterior variance of the score (Louis's identity).
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cache
from itertools import product

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import plain, real, whole
from drift_formula.engine.mixed.given_effects import GivenRows, Modes
from drift_formula.engine.mixed.groupings import Grouping, Groupings
from drift_formula.engine.mixed.marginal import MANY_ROWS, MarginalLikelihood
from drift_formula.engine.objective import Expansion
from drift_formula.engine.row_sum import DERIVATIVE_ROWS, Pairs, Predictors

# The numbers of nodes per dimension that are tried in turn, by the number of effects per level.
# Three are exact for a normal response. With more effects, the Laplace approximation is used.
ORDERS = {1: (3, 5, 9, 15, 25, 45, 81), 2: (3, 5, 7, 11, 17), 3: (3, 5, 7)}
# A level's information is the difference of two terms that are larger by the factor of its
# relative precision. So the error of three nodes in the log-likelihood is magnified by that
# precision, or without skewness by its square. This is the tolerance for the magnified error.
_THREE_NODES = 1e-3
_NEAR = 4.0  # the squared distance in standard errors over which a large model keeps its rule
_PRECISE = 1e5  # a relative precision at which five nodes are exact, and more only add rounding
_ROUNDING = 3e-3  # a rounding error in the information at which Laplace's is more accurate


@cache
def _rule(order: int, size: int) -> tuple[Tensor, Tensor]:
    """Return a product rule's nodes, and their log weights over the standard normal density."""
    points, weights = np.polynomial.hermite_e.hermegauss(order)
    logs = np.log(weights / weights.sum()) + points**2 / 2
    nodes = np.array(list(product(range(order), repeat=size)))
    return real(points[nodes]), real(logs[nodes].sum(1))


def _level_precisions(modes: Modes, grouping: Grouping) -> np.ndarray:
    """Return the relative precision of each level's best determined effect."""
    return modes.precisions().reshape(grouping.count, -1).max(1)


@dataclass(frozen=True)
class _Nodes:
    """A batch of nodes, with a copy of the observations for each.

    ``u`` has the shape (nodes, levels, effects). ``rows`` and ``cells`` have each copy's
    observation, and its pair of a node and a level.
    """

    chosen: slice
    u: Tensor
    rows: Tensor
    cells: Tensor
    eta: Predictors


@dataclass(frozen=True)
class Quadrature(MarginalLikelihood):
    """The marginal log-likelihood, with as many nodes as its accuracy needs.

    ``rank`` holds the position in `ORDERS` of the current rule, which only increases. It is emptied
    if rounding error spoils every rule, and the Laplace approximation is then used.
    """

    rank: list[int] = field(default_factory=lambda: [0])

    @property
    def order(self) -> int:
        return ORDERS[self.groupings.each[0].size][self.rank[0]] if self.rank else 1

    def _nodes(self, modes: Modes, order: int) -> Iterator[_Nodes]:
        grouping, device, given = self.groupings.each[0], modes.theta.device, modes.given
        assert isinstance(given, GivenRows)
        points, count = _rule(order, grouping.size)[0], len(self.rows)
        shape = grouping.count, grouping.size
        scaled = real(grouping.columns @ grouping.root(plain(modes.theta))).to(device)
        codes, step = whole(grouping.codes).to(device), max(DERIVATIVE_ROWS // count, 1)
        for start in range(0, len(points), step):
            some = points[start : start + step].numpy()
            deviations = modes.factor.colour(np.tile(some, grouping.count).T).T
            u = real(modes.u + deviations).view(-1, *shape).to(device)
            copies = torch.arange(len(u), device=device)[:, None]
            rows = torch.arange(count, device=device).repeat(len(u))
            eta = {name: values[rows] for name, values in given.fixed().items()}
            for c, part in enumerate(grouping.parts):
                eta[part] += (u[:, :, c].index_select(1, codes) * scaled[:, c]).flatten()
            cells = (copies * grouping.count + codes).flatten()
            yield _Nodes(slice(start, start + step), u, rows, cells, eta)

    def _logs(self, modes: Modes, order: int) -> Tensor:
        """Return the log of each node's term in each level's likelihood, less the determinant."""
        if order in modes.logs:
            return modes.logs[order]
        found, size = [], self.groupings.each[0].size
        for at in self._nodes(modes, order):
            values = self.rows.likelihood.map(lambda v, rows=at.rows: v[rows]).log(at.eta)  # type: ignore[misc]
            weighted = values.nan_to_num(-1e300, neginf=-1e300) * self.rows.weights[at.rows]
            totals = torch.bincount(at.cells, weighted).view(len(at.u), -1)
            found.append(totals - at.u.square().sum(2) / 2)
        modes.logs[order] = torch.cat(found) + _rule(order, size)[1].to(found[0].device)[:, None]
        return modes.logs[order]

    def _total(self, modes: Modes, logs: Tensor) -> float:
        return float(logs.logsumexp(0).sum()) - modes.factor.half_log_determinant

    def value(self, theta: Tensor) -> float:
        if (modes := self.modes(theta)) is None:
            return -math.inf
        return self._total(modes, self._logs(modes, self.order)) if self.rank else modes.value

    def _refined(self, modes: Modes) -> Tensor | None:
        """Return `_logs` by the first rule that the next confirms, or None if rounding prevails."""
        grouping, logs = self.groupings.each[0], self._logs(modes, self.order)
        if len(self.rows) > MANY_ROWS and self._distance(modes.theta, self.cache.confirmed) < _NEAR:
            return logs
        self.cache.confirmed = modes.theta
        # The gradient's error, in standard errors, is about 30 * tolerance / sqrt(levels).
        tolerance = min(max(2e-6 * grouping.count, 1e-4), 0.02)
        precisions = _level_precisions(modes, grouping)
        for order in ORDERS[grouping.size][self.rank[0] + 1 :]:
            finer = self._logs(modes, order)
            changes = plain(finer.logsumexp(0) - logs.logsumexp(0))
            errors = abs(changes) * precisions
            if self.rank[0] and np.mean(errors * (precisions > _PRECISE)) > _ROUNDING:
                return None
            enough = self.rank[0] or np.mean(errors * precisions) < _THREE_NODES
            if enough and abs(changes.sum()) < tolerance:
                break
            logs, self.rank[0] = finer, self.rank[0] + 1
        return logs

    def last_change(self, theta: Tensor) -> Tensor:
        """Return the change in the gradient between the two finest rules, if the finest is used."""
        orders, modes = ORDERS[self.groupings.each[0].size], self.final_modes(theta)
        if self.order != orders[-1]:
            return 0 * theta
        rules = self, replace(self, rank=[len(orders) - 2])
        fine, coarse = (rule._sums(modes, rule._logs(modes, rule.order))[0] for rule in rules)
        return (fine - coarse).sum(0)

    def _sums(self, modes: Modes, logs: Tensor) -> tuple[Tensor, Tensor]:
        """Return each level's score, and the observed information without `_exp_curvature`."""
        grouping, theta, rows = self.groupings.each[0], modes.theta, self.rows
        posterior, columns = logs.softmax(0), real(grouping.columns).to(theta.device)
        levels = Columns.dummies(whole(grouping.codes), grouping.count).to(theta.device)
        scores, hessian = theta.new_zeros(grouping.count, len(theta)), torch.diag(0 * theta)
        # The posterior means of each row's information, and of that times each entry's column.
        mean, entries = Pairs(), [dict[str, Tensor]() for _ in grouping.places]
        for at in self._nodes(modes, self.order):
            found = rows.likelihood.map(lambda v, chosen=at.rows: v[chosen]).derivatives(at.eta)  # type: ignore[misc]
            probabilities = posterior[at.chosen].flatten()
            shares, copies = probabilities[at.cells], len(at.u)
            slopes = [
                (
                    position,
                    grouping.parts[c],
                    at.u[:, :, e].flatten()[at.cells] * columns[at.rows, c],
                )
                for position, c, e in grouping.places
            ]
            for pairs in found.information, found.hessian_correction:
                for (a, b), values in pairs.items():
                    values = (shares * values).nan_to_num(0.0, 0.0, 0.0)
                    mean[a, b] = mean.get((a, b), 0) + values.view(copies, -1).sum(0)
                    for one, other in {(a, b), (b, a)}:
                        for (j, part, slope), sums in zip(slopes, entries, strict=True):
                            if part == one:
                                each = values * slope
                                sums[other] = sums.get(other, 0) + each.view(copies, -1).sum(0)
                                each *= rows.weights[at.rows]
                                for k, _, other_slope in (s for s in slopes if s[1] == other):
                                    hessian[j, k] += each @ other_slope
            # A node of posterior probability 0 may have no finite score.
            gradient = {k: v.where(shares > 0, 0.0) for k, v in found.gradient.items()}
            by_node = self._by_cell(theta, levels, at, gradient)
            for j, part, slope in slopes:
                by_row = gradient[part] * slope * rows.weights[at.rows]
                by_node[:, j] = torch.bincount(at.cells, by_row, len(by_node))
            hessian -= by_node.T @ (by_node * probabilities[:, None])
            scores += (by_node * probabilities[:, None]).view(copies, grouping.count, -1).sum(0)
        hessian += rows.crossed(theta, mean) + scores.T @ scores
        for position, sums in zip(grouping.places[:, 0], entries, strict=True):
            shared = rows.gradient_in_theta(
                theta, {name: sums.get(name, 0 * rows.weights) for name in rows.designs}
            )
            hessian[position] += shared
            hessian[:, position] += shared
        return scores, hessian

    def _by_cell(self, theta: Tensor, levels: Columns, at: _Nodes, gradient: Predictors) -> Tensor:
        if len(at.u) == 1:
            return self.rows.by_group(theta, levels, gradient)
        designs = {name: design.repeated(at.rows) for name, design in self.rows.designs.items()}
        copies = replace(self.rows, designs=designs, weights=self.rows.weights[at.rows])
        return copies.by_group(theta, Columns.dummies(at.cells, len(at.u) * levels.width), gradient)

    def expand(self, theta: Tensor) -> Expansion:
        if (modes := self.modes(theta)) is None:
            return self._not_finite(theta)
        if not self.rank or (logs := self._refined(modes)) is None:
            self.rank.clear()
            return super().expand(theta)
        self.cache.anchor = modes
        scores, hessian = self._sums(modes, logs)
        return self.expansion(theta, self._total(modes, logs), scores.sum(0), hessian)

    def gradient(self, theta: Tensor) -> Tensor:
        return self.expand(theta).gradient if self.rank else super().gradient(theta)

    def _scores_levels(self, groups: Columns) -> bool:
        return bool(self.rank) and self.nested_in(groups)

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        if not self._scores_levels(groups):
            return super().score_totals(theta, groups)
        assert groups.index is not None
        grouping, modes = self.groupings.each[0], self.final_modes(theta)
        within = groups.index.new_empty(grouping.count)
        within[whole(grouping.codes)] = groups.index
        scores = self._sums(modes, self._logs(modes, self.order))[0]
        return scores.new_zeros(groups.width, len(theta)).index_add_(0, within, scores)

    def model_based_variance(self, theta: Tensor, groups: Columns) -> Tensor:
        return (
            torch.diag(0 * theta)
            if self._scores_levels(groups)
            else super().model_based_variance(theta, groups)
        )


def quadrature_correction(objective: MarginalLikelihood, theta: Tensor) -> tuple[float, Tensor]:
    """Return what quadrature would add to the Laplace log-likelihood and to its gradient.

    Only the first grouping factor is integrated, with the others held at their modes.
    """
    modes, first = objective.final_modes(theta), objective.groupings.each[0]
    if type(modes.given) is not GivenRows or first.size not in ORDERS:
        return 0.0, 0 * theta
    others = modes.root @ modes.u
    others[: first.count * first.size] = 0
    rows = replace(modes.given, effects=others).independent()
    fine, coarse = (
        kind.of_rows(rows, Groupings((first,))) for kind in (Quadrature, MarginalLikelihood)
    )
    if not abs(fine.value(theta) - coarse.value(theta)) > 1e-3:
        return 0.0, 0 * theta
    if (exact := _level_precisions(fine.final_modes(theta), first) > _PRECISE).any():
        # The Laplace approximation is accurate for these levels, and their rounding error would
        # spoil the quadrature.
        kept = real(~exact[first.codes]).to(theta.device)
        rows = replace(rows, weights=rows.weights * kept)
        fine, coarse = (
            kind.of_rows(rows, Groupings((first,))) for kind in (Quadrature, MarginalLikelihood)
        )
    at = fine.expand(theta)
    return at.value - coarse.value(theta), at.gradient - coarse.gradient(theta)
