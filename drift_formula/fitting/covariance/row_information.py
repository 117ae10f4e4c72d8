"""The information of a fit as a sum over its rows, so that it can be divided among clusters.

Row i contributes X_i' W_i X_i, where W_i is its information about the linear predictors. X_i holds
their gradients in theta, after a step baseline, the intercepts of matched sets or random effects
have adapted to the change.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.design.matrix import CACHE_CELLS, Columns, DesignMatrix, Rows
from drift_formula.engine.device import real, whole
from drift_formula.engine.mixed.frailties import GivenRiskSets
from drift_formula.engine.mixed.given_effects import GivenColumns
from drift_formula.engine.mixed.marginal import MarginalLikelihood
from drift_formula.engine.objective import Objective
from drift_formula.engine.optimise.linear_algebra import TINY
from drift_formula.engine.row_sum import Pairs, RowSum
from drift_formula.engine.survival.conditional_logit import ConditionalLogit
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood


@dataclass(frozen=True)
class Gradients:
    """Rows of gradients in ``theta[span]``: ``factors`` times ``design @ jacobian``."""

    design: DesignMatrix
    span: slice
    jacobian: Tensor | None = None
    factors: Tensor | None = None

    def take(self, rows: Rows) -> "Gradients":
        factors = None if self.factors is None else self.factors[rows]
        return replace(self, design=self.design.take(rows), factors=factors)

    def to_design(self, by_theta: Tensor) -> Tensor:
        """Map changes of theta, one in each column, to those of the design's coefficients."""
        return by_theta[self.span] if self.jacobian is None else self.jacobian @ by_theta[self.span]

    def to_theta(self, by_design: Tensor) -> Tensor:
        """Map gradients in the design's coefficients, one in each row, to ``theta[span]``."""
        return by_design if self.jacobian is None else by_design @ self.jacobian

    def scaled(self, by_row: Tensor) -> Tensor:
        """Multiply values with the rows on their last axis by the ``factors``."""
        return by_row if self.factors is None else by_row * self.factors


@dataclass(frozen=True)
class RowInformation:
    """The information of some rows about ``size`` coefficients.

    Attributes
    ----------
    gradients
        For each linear predictor, the parts that add up to its rows of X.
    pairs
        The entries of each row's W, times its weight.
    groups
        The dummies of each row's cluster.
    """

    size: int
    gradients: dict[str, list[Gradients]]
    pairs: Pairs
    groups: Columns

    @classmethod
    def of_rows(cls, rows: RowSum, theta: Tensor, groups: Columns) -> "RowInformation":
        family, gradients = rows.layout.span(FAMILY_PARAMS), {}
        jacobian = rows.monotone.jacobian(theta[family])
        for name, design in rows.designs.items():
            span = rows.layout.span(name)
            part = Gradients(design, span, jacobian if span == family else None)
            gradients[name] = [part] if design.width else []
        pairs = {pair: rows.weights * v for pair, v in rows.by_row(theta).information.items()}
        if not rows.likelihood.expected and (unit := rows.likelihood.log_unit("location")):
            # The observed information between the scale and the rest is a multiple of the residual,
            # on which a leverage must not depend.
            pairs = {(a, b): v for (a, b), v in pairs.items() if (a == unit) == (b == unit)}
        return cls(len(theta), gradients, pairs, groups)

    def take(self, rows: Rows) -> "RowInformation":
        gradients = {k: [part.take(rows) for part in v] for k, v in self.gradients.items()}
        pairs = {pair: values[rows] for pair, values in self.pairs.items()}
        return RowInformation(self.size, gradients, pairs, self.groups.take(rows))

    def with_columns(self, columns: Columns) -> "RowInformation":
        """Return the information with these further columns of the location, after all others."""
        size, weights = self.size + columns.width, self.pairs["location", "location"]
        added = Gradients(DesignMatrix((columns,), weights), slice(self.size, size))
        parts = [*self.gradients["location"], added]
        return replace(self, size=size, gradients=self.gradients | {"location": parts})

    @property
    def _zeros(self) -> Callable[..., Tensor]:
        return next(iter(self.pairs.values())).new_zeros

    def _parts(self) -> Iterator[tuple[str, Gradients]]:
        return ((name, part) for name, parts in self.gradients.items() for part in parts)

    def weighted(self, changes: dict[str, Tensor]) -> dict[str, Tensor]:
        """Return W times changes of the linear predictors, with the rows on the last axis."""
        found = {name: torch.zeros_like(values) for name, values in changes.items()}
        for (a, b), values in self.pairs.items():
            for left, right in {(a, b), (b, a)} if a in changes and b in changes else ():
                found[left].addcmul_(changes[right], values)
        return found

    def total(self) -> Tensor:
        """Return the information of all the rows."""
        half = self._zeros(self.size, self.size)
        for (a, b), values in self.pairs.items():
            for left, right in product(self.gradients[a], self.gradients[b]):
                block = left.design.cross(right.design, left.scaled(right.scaled(values)))
                half[left.span, right.span] += left.to_theta(right.to_theta(block).T).T / (
                    1 + (a == b)
                )
        return half + half.T

    def predictor_covariance(self, covariance: Tensor, a: str, b: str) -> Tensor:
        """Return each row's covariance of two linear predictors, given that of theta."""
        found = torch.zeros_like(next(iter(self.pairs.values())))
        for left, right in product(self.gradients[a], self.gradients[b]):
            matrix = right.to_design(left.to_design(covariance).T).T
            found += left.scaled(right.scaled(left.design.row_forms(right.design, matrix)))
        return found

    def leverages(self, covariance: Tensor) -> Tensor:
        """Return the trace of each cluster's information times the covariance."""
        by_row = torch.zeros_like(next(iter(self.pairs.values())))
        for (a, b), values in self.pairs.items():
            by_row.addcmul_(self.predictor_covariance(covariance, a, b), values, value=2 - (a == b))
        return self.groups.contract(self.groups.by_bin(by_row))

    def times(self, directions: Tensor) -> Tensor:
        """Return each cluster's information times its own row of ``directions``."""
        found, changes = torch.zeros_like(directions), dict[str, Tensor]()
        for name, part in self._parts():
            groups = DesignMatrix((self.groups,), part.design.offset)
            change = part.scaled(part.design.row_forms(groups, part.to_design(directions.T)))
            changes[name] = changes.get(name, 0) + change
        pulls = self.weighted(changes)
        for name, part in self._parts():
            found[:, part.span] += part.to_theta(
                groups.cross(part.design, part.scaled(pulls[name]))
            )
        return found

    def blocks(self, basis: Tensor, chosen: Tensor) -> Tensor:
        """Return basis' I basis for the information I of each ``chosen`` cluster."""
        assert self.groups.index is not None
        count, width = len(chosen), basis.shape[1]
        places = chosen.new_full([self.groups.bins], count, dtype=torch.int16)
        places[chosen] = torch.arange(count, device=chosen.device, dtype=torch.int16)
        codes = places[self.groups.index].cpu().numpy()
        order = np.flatnonzero(codes < count)
        order = order[np.argsort(codes[order], kind="stable")]
        found, step = self._zeros(count, width, width), max(CACHE_CELLS // max(width, 8), 1)
        for start in range(0, len(order), step):
            rows = order[start : start + step]
            some, changes = self.take(whole(rows).to(basis.device)), dict[str, Tensor]()
            for name, part in some._parts():
                change = part.scaled(part.design.times(part.to_design(basis)).T)
                changes[name] = changes[name] + change if name in changes else change
            present, sizes = (x.tolist() for x in np.unique(codes[rows], return_counts=True))
            for name, pulls in some.weighted(changes).items():
                pieces = changes[name].split(sizes, 1), pulls.T.split(sizes)
                for code, left, right in zip(present, *pieces, strict=True):
                    found[code].addmm_(left, right)
        return found


def row_information(objective: Objective, theta: Tensor, groups: Columns) -> list[RowInformation]:
    """Return the information of an objective's rows, and then that of any random effects' prior."""
    if isinstance(objective, MarginalLikelihood):
        return _marginal(objective, theta, groups)
    objective, origin = objective.by_episode()
    groups, rows = groups if origin is None else groups.take(origin), objective.independent(theta)
    found = RowInformation.of_rows(rows, theta, groups)
    if (table := _centred(objective, theta, found)) is not None:
        centred = _dense(table, rows.weights)
        found = replace(found, gradients={"location": [Gradients(centred, slice(len(theta)))]})
    return [found]


def _dense(table: Tensor, like: Tensor, index: Tensor | None = None) -> DesignMatrix:
    return DesignMatrix((Columns.of(table, index),), like)


def _centred(objective: Objective, theta: Tensor, rows: RowInformation) -> Tensor | None:
    """Return the design less its mean in the rows with which each is compared, if it is."""
    if isinstance(objective, PartialLikelihood):
        return objective.at(theta).centred
    if isinstance(objective, ConditionalLogit):
        sets = Columns.dummies(objective.roots.sets, len(objective.roots.sizes))
        weights = rows.pairs["location", "location"]
        sums = DesignMatrix((sets,), weights).cross(objective.design, weights)
        means = sums / sets.contract(sets.by_bin(weights)).clamp(min=TINY)[:, None]
        return objective.design.dense().sub_(sets.times(means))
    return None


def _marginal(
    objective: MarginalLikelihood, theta: Tensor, groups: Columns
) -> list[RowInformation]:
    """Project the random effects out of the rows. Their prior adds a row for each effect.

    That row belongs to the effect's cluster if every level lies within one, and otherwise to none.
    """
    assert groups.index is not None
    modes, groupings, everything = objective.final_modes(theta), objective.groupings, slice(None)
    following = modes.following()
    following[:, groupings.positions] = 0
    given, moves = modes.given, -real(modes.root @ following).to(theta.device)
    if isinstance(given, GivenColumns):
        effects = real(given.effects[given.order]).to(theta.device)
        rows = row_information(given.joint, torch.cat([effects, theta]), groups)[0]
        jacobian = torch.cat([moves[given.order], torch.diag(torch.ones_like(theta))])
        gradients = {
            name: [Gradients(p.design, everything, p.to_design(jacobian)) for p in parts]
            for name, parts in rows.gradients.items()
        }
    elif isinstance(given, GivenRiskSets):
        rows = row_information(given.projected(modes.root @ following), theta, groups)[0]
        gradients = rows.gradients
    else:
        rows = RowInformation.of_rows(given.independent(), theta, groups)
        gradients = {name: [*parts] for name, parts in rows.gradients.items()}
        for name in groupings.designs:
            for places, column in groupings.effects(name):
                factors = real(column).to(theta.device)
                design = _dense(moves, factors, whole(places).to(theta.device))
                gradients[name].append(Gradients(design, everything, None, factors))
    codes = groups.index.new_full([groupings.total], -1)
    for grouping, span in groupings if objective.nested_in(groups) else ():
        codes[span].view(grouping.count, -1)[whole(grouping.codes)] = groups.index[:, None]
    ones = theta.new_ones(groupings.total)
    prior = Gradients(_dense(real(following).to(theta.device), ones), everything)
    levels = Columns.dummies(codes, groups.width)
    return [
        replace(rows, size=len(theta), gradients=gradients),
        RowInformation(len(theta), {"effect": [prior]}, {("effect", "effect"): ones}, levels),
    ]
