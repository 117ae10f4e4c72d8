"""The marginal log-likelihood of one grouping factor, by adaptive Gauss-Hermite quadrature.

Each level's nodes are centred on its mode and scaled by its curvature. At a node, the entries of
Lambda are ordinary coefficients, so the gradient is the posterior mean of the rows' scores, and
the information is their mean information less the variance of the levels' scores (Louis, 1982).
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
from drift_formula.engine.device import real, whole
from drift_formula.engine.mixed.given_effects import GivenRows, Modes, plain
from drift_formula.engine.mixed.groupings import Grouping, Groupings
from drift_formula.engine.mixed.marginal import Marginal
from drift_formula.engine.objective import Expansion
from drift_formula.engine.row_sum import PIECE, Pairs, Predictors

# By the effects of a level, the nodes along each that are tried in turn. Three are exact for a
# normal response. With more effects the nodes would be too many, and Laplace's one is used.
ORDERS = {1: (3, 5, 9, 15, 25, 45, 81), 2: (3, 5, 7, 11, 17), 3: (3, 5, 7)}
# A level's information is what is left of two terms that are each its precision times as large.
# Three nodes miss it by their error in the value times the precision, or without skew its square.
_THREE_NODES = 1e-3
_PRECISE = 1e5  # from which five nodes are exact, so that what more of them change is rounding
_ROUNDING = 3e-3  # of the information, from which Laplace's approximation has the better one


@cache
def _rule(order: int, size: int) -> tuple[Tensor, Tensor]:
    """The nodes, and their log weights over the standard normal density."""
    points, weights = np.polynomial.hermite_e.hermegauss(order)
    logs = np.log(weights / weights.sum()) + points**2 / 2
    nodes = np.array(list(product(range(order), repeat=size)))
    return real(points[nodes]), real(logs[nodes].sum(1))


def _by_level(modes: Modes, grouping: Grouping) -> np.ndarray:
    """The precision of each level's best known effect."""
    return modes.precisions().reshape(grouping.count, -1).max(1)


@dataclass(frozen=True)
class _Nodes:
    """Some nodes, with a copy of the rows for each. ``u`` is (nodes, levels, effects)."""

    chosen: slice
    u: Tensor
    rows: Tensor
    cells: Tensor
    eta: Predictors


@dataclass(frozen=True)
class Quadrature(Marginal):
    """``rank`` holds the place of the rule in use among `ORDERS`. It only rises, until rounding
    spoils every rule. Then it is empty, and Laplace's approximation is used."""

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
        codes, step = whole(grouping.codes).to(device), max(PIECE // count, 1)
        for start in range(0, len(points), step):
            some = points[start : start + step].numpy()
            away = modes.factor.colour(np.tile(some, grouping.count).T).T
            u = real(modes.u + away).view(-1, *shape).to(device)
            copies = torch.arange(len(u), device=device)[:, None]
            rows = torch.arange(count, device=device).repeat(len(u))
            eta = {name: values[rows] for name, values in given.fixed.items()}
            for c, part in enumerate(grouping.parts):
                eta[part] += (u[:, :, c].index_select(1, codes) * scaled[:, c]).flatten()
            cells = (copies * grouping.count + codes).flatten()
            yield _Nodes(slice(start, start + step), u, rows, cells, eta)

    def _logs(self, modes: Modes, order: int) -> Tensor:
        """Each node's part in each level's likelihood, but for the determinant."""
        found, size = [], self.groupings.each[0].size
        for at in self._nodes(modes, order):
            values = self.rows.likelihood.map(lambda v, rows=at.rows: v[rows]).log(at.eta)  # type: ignore[misc]
            weighted = values.nan_to_num(-1e300, neginf=-1e300) * self.rows.weights[at.rows]
            totals = torch.bincount(at.cells, weighted).view(len(at.u), -1)
            found.append(totals - at.u.square().sum(2) / 2)
        return torch.cat(found) + _rule(order, size)[1].to(modes.theta.device)[:, None]

    def _total(self, modes: Modes, logs: Tensor) -> float:
        return float(logs.logsumexp(0).sum()) - modes.factor.half_log_determinant

    def value(self, theta: Tensor) -> float:
        if (modes := self.modes(theta)) is None:
            return -math.inf
        return self._total(modes, self._logs(modes, self.order)) if self.rank else modes.value

    def _refined(self, modes: Modes) -> Tensor | None:
        """`_logs` by the first rule that the next one confirms, unless rounding spoils them."""
        grouping, logs = self.groupings.each[0], self._logs(modes, self.order)
        # The gradient's error, in standard errors, is about 30 times this over root levels.
        tolerance = min(max(2e-6 * grouping.count, 1e-4), 0.02)
        precisions = _by_level(modes, grouping)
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
        """What the finest rule added to the gradient, if no other could confirm it."""
        orders, modes = ORDERS[self.groupings.each[0].size], self.settled(theta)
        if self.order != orders[-1]:
            return 0 * theta
        rules = self, replace(self, rank=[len(orders) - 2])
        fine, rough = (rule._sums(modes, rule._logs(modes, rule.order))[0] for rule in rules)
        return (fine - rough).sum(0)

    def _sums(self, modes: Modes, logs: Tensor) -> tuple[Tensor, Tensor]:
        """Each level's score, and the observed information without the bend."""
        grouping, theta, rows = self.groupings.each[0], modes.theta, self.rows
        posterior, columns = logs.softmax(0), real(grouping.columns).to(theta.device)
        levels = Columns.dummies(whole(grouping.codes), grouping.count).to(theta.device)
        scores, hessian = theta.new_zeros(grouping.count, len(theta)), torch.diag(0 * theta)
        # The posterior means of each row's information, and of that times each entry's column.
        mean, entries = Pairs(), [dict[str, Tensor]() for _ in grouping.places]
        for at in self._nodes(modes, self.order):
            found = rows.likelihood.map(lambda v, chosen=at.rows: v[chosen]).derivatives(at.eta)  # type: ignore[misc]
            chances = posterior[at.chosen].flatten()
            shares, copies = chances[at.cells], len(at.u)
            slopes = [
                (
                    position,
                    grouping.parts[c],
                    at.u[:, :, e].flatten()[at.cells] * columns[at.rows, c],
                )
                for position, c, e in grouping.places
            ]
            for pairs in found.information, found.excess:
                for (a, b), values in pairs.items():
                    values = (shares * values).nan_to_num(0.0, 0.0, 0.0)
                    mean[a, b] = mean.get((a, b), 0) + values.view(copies, -1).sum(0)
                    for own, other in {(a, b), (b, a)}:
                        for (j, part, slope), sums in zip(slopes, entries, strict=True):
                            if part == own:
                                each = values * slope
                                sums[other] = sums.get(other, 0) + each.view(copies, -1).sum(0)
                                each *= rows.weights[at.rows]
                                for k, _, beside in (s for s in slopes if s[1] == other):
                                    hessian[j, k] += each @ beside
            # A node that a level cannot reach has no finite score, and no weight.
            gradient = {k: v.where(shares > 0, 0.0) for k, v in found.gradient.items()}
            by_node = self._by_cell(theta, levels, at, gradient)
            for j, part, slope in slopes:
                by_row = gradient[part] * slope * rows.weights[at.rows]
                by_node[:, j] = torch.bincount(at.cells, by_row, len(by_node))
            hessian -= by_node.T @ (by_node * chances[:, None])
            scores += (by_node * chances[:, None]).view(copies, grouping.count, -1).sum(0)
        hessian += rows.crossed(theta, mean) + scores.T @ scores
        for position, sums in zip(grouping.places[:, 0], entries, strict=True):
            shared = rows.pulled(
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
            return self._unknown(theta)
        if not self.rank or (logs := self._refined(modes)) is None:
            self.rank.clear()
            return super().expand(theta)
        self.memory.anchor = modes
        scores, hessian = self._sums(modes, logs)
        return self._expansion(theta, self._total(modes, logs), scores.sum(0), hessian)

    def gradient(self, theta: Tensor) -> Tensor:
        return self.expand(theta).gradient if self.rank else super().gradient(theta)

    def _scores_levels(self, groups: Columns) -> bool:
        return bool(self.rank) and self.nested_in(groups)

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        if not self._scores_levels(groups):
            return super().score_totals(theta, groups)
        assert groups.index is not None
        grouping, modes = self.groupings.each[0], self.settled(theta)
        within = groups.index.new_empty(grouping.count)
        within[whole(grouping.codes)] = groups.index
        scores = self._sums(modes, self._logs(modes, self.order))[0]
        return scores.new_zeros(groups.width, len(theta)).index_add_(0, within, scores)

    def beyond_scores(self, theta: Tensor, groups: Columns) -> Tensor:
        return (
            torch.diag(0 * theta)
            if self._scores_levels(groups)
            else super().beyond_scores(theta, groups)
        )


def beyond_laplace(objective: Marginal, theta: Tensor) -> tuple[float, Tensor]:
    """What quadrature adds to the value and the gradient, for the first factor given the others."""
    modes, first = objective.settled(theta), objective.groupings.each[0]
    if not isinstance(modes.given, GivenRows) or first.size not in ORDERS:
        return 0.0, 0 * theta
    others = modes.root @ modes.u
    others[: first.count * first.size] = 0
    rows = replace(modes.given, effects=others).independent()
    fine, rough = (kind.of_rows(rows, Groupings((first,))) for kind in (Quadrature, Marginal))
    if not abs(fine.value(theta) - rough.value(theta)) > 1e-3:
        return 0.0, 0 * theta
    if (exact := _by_level(fine.settled(theta), first) > _PRECISE).any():
        # Laplace's approximation suits these levels, and their rounding would spoil the nodes.
        kept = real(~exact[first.codes]).to(theta.device)
        rows = replace(rows, weights=rows.weights * kept)
        fine, rough = (kind.of_rows(rows, Groupings((first,))) for kind in (Quadrature, Marginal))
    at = fine.expand(theta)
    return at.value - rough.value(theta), at.gradient - rough.gradient(theta)
