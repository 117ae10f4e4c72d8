"""The log-likelihood conditional on the random effects b, and its derivatives."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from itertools import product
from typing import Any

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import plain, real
from drift_formula.engine.mixed.groupings import Groupings, residualised
from drift_formula.engine.mixed.sparse_cholesky import SparseCholesky, main_part
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.row_sum import Predictors, RowDerivatives, RowSum

_STEP = 1e-4  # of a central difference, in units of one observation's standard error


class GivenEffects:
    """The conditional log-likelihood at one theta and one b. It ignores the entries of Lambda."""

    effects: np.ndarray

    @property
    def value(self) -> float:
        raise NotImplementedError

    @property
    def score(self) -> np.ndarray:
        """The gradient in b."""
        raise NotImplementedError

    def curvature(self, observed: bool = True) -> Any:
        """Return A, the information of b: the observed one, or one that is never indefinite."""
        raise NotImplementedError

    def expand(self) -> Expansion:
        """Return the expansion in theta, with b fixed."""
        raise NotImplementedError

    def cross(self) -> np.ndarray:
        """Return the observed information between b and theta."""
        raise NotImplementedError

    def trace_gradient(
        self, covariance: sparse.csr_array, loaded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the gradients of tr(covariance @ A) / 2 in theta and in b.

        If A is a `LessLowRank`, ``loaded`` is the whole covariance times its loadings.
        """
        raise NotImplementedError

    def projected_trace_gradient(self, sensitivity: np.ndarray, covariance: Tensor) -> Tensor:
        """Return the gradient of tr(covariance @ H) / 2 through the observations' weights.

        H is the information on theta if a step in it changes b by ``-sensitivity @ step``.
        """
        return torch.zeros_like(covariance[0])

    def independent(self) -> RowSum:
        raise NotImplementedError

    def score_totals(self, groups: Columns, sensitivity: np.ndarray) -> Tensor:
        """Return each group's score for theta, if a step in it moves b by -sensitivity @ step."""
        raise NotImplementedError


@dataclass(frozen=True)
class GivenRows(GivenEffects):
    """The case of conditionally independent observations, where A is sparse.

    ``fixed`` returns the linear predictors at b = 0.
    """

    rows: RowSum
    groupings: Groupings
    theta: Tensor
    fixed: Callable[[], Predictors]
    effects: np.ndarray

    @classmethod
    def at(
        cls, rows: RowSum, groupings: Groupings, theta: Tensor, **more: Any
    ) -> Callable[[np.ndarray], "GivenRows"]:
        """Return the conditional log-likelihood at this theta, as a function of the effects b."""
        return partial(cls, rows, groupings, theta, cache(partial(rows.eta, theta)), **more)

    @cached_property
    def _shifts(self) -> Predictors:
        designs = self.groupings.designs.items()
        return {part: real(z @ self.effects).to(self.theta.device) for part, z in designs}

    @cached_property
    def eta(self) -> Predictors:
        fixed = self.fixed()
        return fixed | {part: fixed[part] + b for part, b in self._shifts.items()}

    @cached_property
    def _derivatives(self) -> RowDerivatives:
        return self.rows.likelihood.derivatives(self.eta)

    @cached_property
    def value(self) -> float:
        return float(self.rows.weights @ self._derivatives.values)

    def _to_effects(self, by_row: Predictors) -> np.ndarray:
        """Return Z' W v, summed over the linear predictors."""
        designs = self.groupings.transposed.items()
        return np.sum([z @ plain(self.rows.weights * by_row[part]) for part, z in designs], axis=0)

    @cached_property
    def score(self) -> np.ndarray:
        return self._to_effects(self._derivatives.gradient)

    def _information_with(
        self, rows: RowDerivatives, part: str, observed: bool = True
    ) -> Predictors:
        """Return each observation's information between one linear predictor and every other."""
        found = {name: torch.zeros_like(rows.values) for name in self.eta}
        for pairs in (rows.information, rows.hessian_correction)[: 1 + observed]:
            for (a, b), values in pairs.items():
                if part in (a, b):
                    found[b if a == part else a] += values
        return found

    def curvature(self, observed: bool = True) -> sparse.csr_array:
        rows, parts = self._derivatives, self.groupings.designs
        each = {part: self._information_with(rows, part, observed) for part in parts}
        return self.groupings.cross_products(lambda a, b: plain(self.rows.weights * each[a][b]))

    def independent(self) -> RowSum:
        designs = dict(self.rows.designs)
        for part, shift in self._shifts.items():
            designs[part] = replace(designs[part], offset=designs[part].offset + shift)
        return replace(self.rows, designs=designs)

    def expand(self) -> Expansion:
        return self.independent().expand(self.theta)

    def cross(self) -> np.ndarray:
        total = np.empty((self.groupings.total, len(self.theta)))
        for effects, part, levels, column in self.groupings.columns(self.theta.device):
            each = self._information_with(self._derivatives, part)
            by_row = {name: values * column for name, values in each.items()}
            total[effects] = plain(self.rows.by_group(self.theta, levels, by_row))
        return total

    def _leverages(self, covariance: sparse.csr_array) -> Iterator[tuple[str, str, Tensor]]:
        """Yield each observation's z' C z, for each pair of linear predictors."""
        for a, b in product(self.groupings.designs, repeat=2):
            pairs = product(self.groupings.effects(a), self.groupings.effects(b))
            total = sum(np.ravel(covariance[i, j]) * x * z for (i, x), (j, z) in pairs)
            yield a, b, real(total).to(self.theta.device)

    def trace_gradient(
        self, covariance: sparse.csr_array, loaded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Take third derivatives by central differences of the information.

        They are symmetric, so a step in one linear predictor gives them for all.
        """
        by_row = {name: torch.zeros_like(values) for name, values in self.eta.items()}
        for a, b, leverage in self._leverages(covariance):
            step = (
                _STEP * (1 + self._information_with(self._derivatives, b, False)[b].abs()).rsqrt()
            )
            for signed in (step, -step):
                moved = self.rows.likelihood.derivatives(self.eta | {b: self.eta[b] + signed})
                for name, values in self._information_with(moved, a).items():
                    by_row[name] += leverage * values / (4 * signed)
        return plain(self.rows.gradient_in_theta(self.theta, by_row)), self._to_effects(by_row)

    def projected_trace_gradient(self, sensitivity: np.ndarray, covariance: Tensor) -> Tensor:
        some = residualised(self.independent(), self.theta, self.groupings, sensitivity)
        zeros = torch.zeros_like(covariance)
        origin = Expansion(zeros[0], 0.0, zeros[0], zeros, zeros, zeros)
        return some.trace_gradient(origin, covariance)

    def score_totals(self, groups: Columns, sensitivity: np.ndarray) -> Tensor:
        assert groups.index is not None
        gradient, places = self._derivatives.gradient, plain(groups.index)
        shape = groups.width, len(places)
        by_effect: Any = 0
        for part, z in self.groupings.designs.items():
            given = plain(self.rows.weights * gradient[part]), (places, np.arange(len(places)))
            by_effect = by_effect + sparse.csr_array(given, shape=shape) @ z
        totals = self.rows.by_group(self.theta, groups, gradient)
        return totals - real(by_effect @ sensitivity).to(totals.device)


@dataclass(frozen=True)
class GivenColumns(GivenEffects):
    """The case of a partial likelihood, where A is dense.

    The ``joint`` objective has b, in this ``order``, as its first coefficients.
    """

    joint: Objective
    rows: RowSum
    order: np.ndarray
    theta: Tensor
    effects: np.ndarray

    @cached_property
    def _point(self) -> Tensor:
        return torch.cat([real(self.effects[self.order]).to(self.theta.device), self.theta])

    @cached_property
    def _places(self) -> np.ndarray:
        return np.argsort(self.order)

    @cached_property
    def _at(self) -> Expansion:
        return self.joint.expand(self._point)

    @cached_property
    def _observed(self) -> np.ndarray:
        return plain(self._at.matrix(0 * self._point, True))

    @cached_property
    def value(self) -> float:
        return self.joint.value(self._point)

    @cached_property
    def score(self) -> np.ndarray:
        return plain(self.joint.gradient(self._point))[self._places]

    def curvature(self, observed: bool = True) -> np.ndarray:
        matrix = self._observed if observed else plain(self._at.information)
        return matrix[self._places][:, self._places]

    def expand(self) -> Expansion:
        at, fixed = self._at, slice(len(self.order), None)
        hessian_correction = at.hessian_correction[-len(self.theta) :, -len(self.theta) :]
        return Expansion(
            self.theta,
            at.value,
            at.gradient[fixed],
            at.information[fixed, fixed],
            hessian_correction,
            at.damping,
        )

    def cross(self) -> np.ndarray:
        return self._observed[self._places, len(self.order) :]

    def trace_gradient(
        self, covariance: sparse.csr_array, loaded: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        ordered = real(covariance.toarray()[self.order][:, self.order]).to(self.theta.device)
        padded = torch.nn.functional.pad(ordered, (0, len(self.theta), 0, len(self.theta)))
        found = plain(self.joint.trace_gradient(self._at, padded))
        return found[len(self.order) :], found[self._places]

    def independent(self) -> RowSum:
        found, location = self.joint.independent(self._point), self.rows.designs["location"]
        offset = found.eta(self._point)["location"] - location.times(self.theta[: location.width])
        designs = {"location": replace(location, offset=offset)}
        return replace(self.rows, likelihood=found.likelihood, designs=designs)

    def score_totals(self, groups: Columns, sensitivity: np.ndarray) -> Tensor:
        totals = self.joint.score_totals(self._point, groups)
        by_effect = real(plain(totals)[:, self._places] @ sensitivity).to(totals.device)
        return totals[:, len(self.order) :] - by_effect


@dataclass(frozen=True)
class Modes:
    """The conditional modes u at one theta.

    ``root`` is Lambda, ``curvature`` is A, and ``factor`` factorises I + Lambda' A Lambda.
    ``logs`` keeps the terms of each quadrature rule that was evaluated here.
    """

    given: GivenEffects
    theta: Tensor
    root: sparse.csr_array
    u: np.ndarray
    curvature: Any
    factor: SparseCholesky
    logs: dict[int, Tensor] = field(default_factory=dict)

    def following(self) -> np.ndarray:
        """Return -du/dtheta, except in the columns of Lambda's entries."""
        return self.factor.solve(self.root.T @ self.given.cross())

    def precisions(self) -> np.ndarray:
        """Return each effect's precision given the others, relative to its prior precision."""
        return 1 + (self.root * (main_part(self.curvature) @ self.root)).sum(0)

    @property
    def value(self) -> float:
        """The Laplace approximation to the marginal log-likelihood."""
        return self.given.value - float(self.u @ self.u) / 2 - self.factor.half_log_determinant
