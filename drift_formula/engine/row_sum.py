"""The log-likelihood of independent observations, as a function of their linear predictors."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cache, cached_property
from itertools import combinations_with_replacement
from operator import itemgetter
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS, VARYING, Layout
from drift_formula.engine.design.matrix import Columns, DesignMatrix, Rows
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.engine.sums_of_squares import SumsOfSquares

BATCH = 1_000_000  # the most rows per cross-product
_ROWS_PER_CELL = 4  # of a two-way table of bins, whose cells each batch pays for
DERIVATIVE_ROWS = 125_000  # rows differentiated at once, which bounds the memory
NEGLIGIBLE_STEP = 1e-5  # a step in a standardised coefficient that is not worth checking

Predictors = dict[str, Tensor]
Pairs = dict[tuple[str, str], Tensor]  # each unordered pair of predictors at most once
L = TypeVar("L", bound="Likelihood")


class RowDerivatives(NamedTuple):
    """Each observation's log-likelihood, and its derivatives in the linear predictors.

    The fields mean what those of `Expansion` do.
    """

    values: Tensor
    gradient: Predictors
    information: Pairs
    hessian_correction: Pairs


@dataclass(frozen=True)
class Likelihood:
    """The log-likelihood of each observation, given its linear predictors ``eta``.

    Tensor fields have the observations on their last axis.

    Attributes
    ----------
    expected
        Whether the information is Fisher's, which does not depend on the response.
    in_sigmas
        Whether the likelihood depends on the location through location / sigma, where log sigma is
        the linear predictor of the parameter ``scale``.
    """

    expected: ClassVar[bool] = False
    in_sigmas: ClassVar[bool] = False

    def log(self, eta: Predictors) -> Tensor:
        raise NotImplementedError

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        raise NotImplementedError

    def information(self, eta: Predictors) -> Pairs:
        """Return the information of `derivatives`, in a form that autograd can differentiate."""
        return self.derivatives(eta).information

    def is_normal(self) -> bool:
        """Return whether the response, the predictor ``first``, is normal and never censored."""
        return False

    def is_degenerate(self, eta: Callable[[], Predictors]) -> bool:
        """Return whether a density is unbounded at these predictors, which are then no maximum."""
        return False

    def log_unit(self, predictor: str) -> str | None:
        """Return the name of the linear predictor that is the log of this one's unit, if any."""
        shifts = predictor == "location" or predictor.startswith(VARYING)
        return "scale" if self.in_sigmas and shifts else None

    def map(self: L, function: Callable[[Tensor], Tensor]) -> L:
        """Return a copy with the function applied to every tensor field."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        changed: dict[str, Any] = {
            k: function(v) for k, v in values.items() if isinstance(v, Tensor)
        }
        return replace(self, **changed)


@dataclass(frozen=True)
class RowSum(Objective):
    """The weighted sum of the log-likelihoods of independent observations.

    ``designs`` has a design matrix for each linear predictor. Those that belong to the family
    multiply ``monotone.weights`` of the family's coefficients, and not the coefficients themselves.
    """

    likelihood: Likelihood
    designs: dict[str, DesignMatrix]
    weights: Tensor
    layout: Layout[Any]
    monotone: WeightTransform

    def __len__(self) -> int:
        return len(self.weights)

    @property
    def batches(self) -> tuple["RowSum", ...]:
        # Were this cached, the reference cycle would keep the rows until a garbage collection.
        return self._split or (self,)

    @cached_property
    def _split(self) -> tuple["RowSum", ...]:
        """The rows in pieces, which stay in the cache unless the design has many bins."""
        blocks = (block for design in self.designs.values() for block in design.blocks)
        sizes = sorted((b.bins for b in blocks if b.index is not None), reverse=True)
        width = max(design.width for design in self.designs.values())
        cells = max(math.prod(sizes[:2]), max(sizes, default=0) * width, width**2)
        most = min(max(DERIVATIVE_ROWS, _ROWS_PER_CELL * cells), BATCH)
        return () if len(self) <= most else tuple(map(self.take, _even_slices(len(self), most)))

    @cached_property
    def _chunk_likelihoods(self) -> list[tuple[slice, Likelihood]]:
        if len(self) <= DERIVATIVE_ROWS:
            return [(slice(None), self.likelihood)]
        return [
            (rows, self.likelihood.map(itemgetter(rows)))
            for rows in _even_slices(len(self), DERIVATIVE_ROWS)
        ]

    def _chunks(self, theta: Tensor) -> Iterator[tuple[slice, Likelihood, Predictors]]:
        eta = self.eta(theta)
        for rows, likelihood in self._chunk_likelihoods:
            yield rows, likelihood, {name: values[rows] for name, values in eta.items()}

    def take(self, rows: Rows) -> "RowSum":
        designs = {name: design.take(rows) for name, design in self.designs.items()}
        likelihood = self.likelihood.map(lambda values: values[rows])
        return RowSum(likelihood, designs, self.weights[rows], self.layout, self.monotone)

    def to(self, device: torch.device) -> "RowSum":
        designs = {name: design.to(device) for name, design in self.designs.items()}
        likelihood, weights = self.likelihood.map(lambda t: t.to(device)), self.weights.to(device)
        return RowSum(likelihood, designs, weights, self.layout, self.monotone.to(device))

    @property
    def _family_span(self) -> slice:
        return self.layout.span(FAMILY_PARAMS)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        moved = theta + step
        moved[self._family_span] = self.monotone.move(
            theta[self._family_span], step[self._family_span]
        )
        return moved

    def eta(self, theta: Tensor) -> Predictors:
        """Return the linear predictors, including their offsets."""
        linear = torch.cat(
            [theta[: self._family_span.start], self.monotone.weights(theta[self._family_span])]
        )
        return {
            name: design.times(linear[self.layout.span(name)]).add_(design.offset)
            for name, design in self.designs.items()
        }

    @cached_property
    def squares(self) -> SumsOfSquares | None:
        """The same likelihood from cross-products, for a normal response with one variance."""
        location, scale = self.designs.get("location"), self.designs.get("scale")
        if location is None or scale is None or not self.likelihood.is_normal():
            return None
        if scale.width != 1 or location.width != self.layout.size - 1 or scale.dense().ne(1).any():
            return None
        offsets = {name: design.offset for name, design in self.designs.items()}
        constant = self.weights @ self.likelihood.log(offsets | {"location": offsets["first"]})
        weights = self.weights * (-2 * scale.offset).exp() if scale.offset.any() else self.weights
        response, count = offsets["first"] - location.offset, float(self.weights.sum())
        return SumsOfSquares(location, response, weights, count, float(constant))

    def value(self, theta: Tensor) -> float:
        if self.squares:
            return self.squares.value(self.squares.at(theta))
        return sum(
            float(batch.weights[rows] @ likelihood.log(eta))
            for batch in self.batches
            for rows, likelihood, eta in batch._chunks(theta)
        )

    def by_row(self, theta: Tensor) -> RowDerivatives:
        """Return each observation's unweighted log-likelihood and derivatives."""
        if len(self) <= DERIVATIVE_ROWS:
            return self.likelihood.derivatives(self.eta(theta))
        total = RowDerivatives(self.weights.new_empty(len(self)), {}, {}, {})
        for rows, likelihood, eta in self._chunks(theta):
            chunk = likelihood.derivatives(eta)
            total.values[rows] = chunk.values
            self._fill(total.gradient, rows, chunk.gradient)
            self._fill(total.information, rows, chunk.information)
            self._fill(total.hessian_correction, rows, chunk.hessian_correction)
        return total

    def _fill(self, total: dict[Any, Tensor], rows: slice, chunk: dict[Any, Tensor]) -> None:
        for key, values in chunk.items():
            if key not in total:
                total[key] = self.weights.new_zeros(len(self))
            total[key][rows] = values

    def expand(self, theta: Tensor) -> Expansion:
        if self.squares:
            return self.squares.expand(self.squares.at(theta))
        value, gradient, family = 0.0, torch.zeros_like(theta), self._family_span
        information, hessian_correction = theta.new_zeros(len(theta), len(theta)), None
        for batch in self.batches:
            rows = batch.by_row(theta)
            value += float(batch.weights @ rows.values)
            batch.add_vector(gradient, rows.gradient)
            batch.add_matrix(information, rows.information)
            if rows.hessian_correction:
                hessian_correction = (
                    torch.zeros_like(information)
                    if hessian_correction is None
                    else hessian_correction
                )
                batch.add_matrix(hessian_correction, rows.hessian_correction)

        gradient[family] = gradient[family] @ self.monotone.jacobian(theta[family])
        curvature, damping = self.monotone.exp_curvature(gradient[family])
        if hessian_correction is not None:
            self.monotone.transform(hessian_correction, family, theta)[family, family] += curvature
        information = self.monotone.transform(information, family, theta)
        return Expansion(
            theta,
            value,
            gradient,
            information,
            curvature if hessian_correction is None else hessian_correction,
            damping,
        )

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        if squares := self.squares:
            return squares.trace_gradient(squares.at(at.theta), squares.gram, covariance)
        family, gradient = self._family_span, torch.zeros_like(at.theta)
        jacobian = self.monotone.jacobian(at.theta[family])
        weight_covariance = self.monotone.transform(covariance.clone(), family, at.theta, back=True)
        for batch in self.batches:
            if not (slopes := batch._trace_slopes(at.theta, weight_covariance)):
                break
            batch.add_vector(gradient, slopes)
        through_jacobian = self.monotone.trace_gradient(
            covariance[family] @ at.information[:, family]
        )
        gradient[family] = gradient[family] @ jacobian + through_jacobian
        return gradient

    def _trace_slopes(self, theta: Tensor, weight_covariance: Tensor) -> Predictors:
        """Return the derivative of each row's share of the trace in its linear predictors.

        The result is empty if the information does not depend on them.
        """
        designs, span, found = self.designs, self.layout.span, Predictors()

        @cache
        def variances(a: str, b: str) -> Tensor:
            return designs[a].row_forms(designs[b], weight_covariance[span(a), span(b)]) / (
                1 + (a == b)
            )

        for rows, likelihood, eta in self._chunks(theta):
            leaves = [values.requires_grad_() for values in eta.values()]
            # Summing first avoids `grad_outputs`, for which torch spends a second importing sympy.
            with torch.enable_grad():
                pairs = likelihood.information(eta).items()
                shares = [v @ variances(*pair)[rows] for pair, v in pairs if v.requires_grad]
                if not shares:
                    continue
                trace = torch.stack(shares).sum()
            slopes = torch.autograd.grad(trace, leaves, materialize_grads=True)
            by_row = (slope.nan_to_num(0.0, 0.0, 0.0) for slope in slopes)
            self._fill(found, rows, dict(zip(eta, by_row, strict=True)))
        return found

    def diverging(self, theta: Tensor, step: Tensor) -> Tensor:
        diverging = torch.zeros_like(step, dtype=torch.bool)
        for name in (name for name in self.designs if self.layout.span(name) != self._family_span):
            sizes = step[span := self.layout.span(name)].abs()
            moves = (batch._longest_move(name, theta, step[span]) for batch in self.batches)
            if sizes.gt(NEGLIGIBLE_STEP).any() and max(moves) > 0.02:
                diverging[span] |= sizes > 0.01 * sizes.max()
        return diverging

    def _longest_move(self, name: str, theta: Tensor, step: Tensor) -> float:
        """Return the largest change that the step makes in a linear predictor.

        A change under 1e-4 of the predictor itself is discounted: in a row that lies far out, it is
        only the rounding error of the coefficients.
        """
        design, coefficients = self.designs[name], theta[self.layout.span(name)]
        moves = design.times(step).abs() - 1e-4 * design.times(coefficients).abs()
        unit = self.likelihood.log_unit(name)
        if unit is not None and unit in self.designs:
            design = self.designs[unit]
            moves /= design.times(theta[self.layout.span(unit)]).add_(design.offset).exp()
        return float(moves.max())

    def outer_product(self, theta: Tensor) -> Tensor:
        total = theta.new_zeros(len(theta), len(theta))
        for batch in self.batches:
            first = batch.by_row(theta).gradient
            pairs = combinations_with_replacement(batch.designs, 2)
            batch.add_matrix(total, {(a, b): first[a] * first[b] for a, b in pairs})
        return self.monotone.transform(total, self._family_span, theta)

    def independent(self, theta: Tensor) -> "RowSum":
        return self

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        total, start = theta.new_zeros(groups.width, len(theta)), 0
        for batch in self.batches:
            batch_groups = groups.take(slice(start, start := start + len(batch)))
            total += batch.by_group(theta, batch_groups, batch.by_row(theta).gradient)
        return total

    def by_group(self, theta: Tensor, groups: Columns, by_row: Predictors) -> Tensor:
        """Return the result of `gradient_in_theta` for each group of rows."""
        total, left = theta.new_zeros(groups.width, len(theta)), DesignMatrix((groups,), theta)
        for name, design in self.designs.items():
            total[:, self.layout.span(name)] += left.cross(design, self.weights * by_row[name])
        total[:, self._family_span] = total[:, self._family_span] @ self.monotone.jacobian(
            theta[self._family_span]
        )
        return total

    def gradient_in_theta(self, theta: Tensor, by_row: Predictors) -> Tensor:
        """Return the gradient in theta of a weighted sum, from its gradient in the predictors."""
        self.add_vector(total := torch.zeros_like(theta), by_row)
        total[self._family_span] = total[self._family_span] @ self.monotone.jacobian(
            theta[self._family_span]
        )
        return total

    def crossed(self, theta: Tensor, pairs: Pairs) -> Tensor:
        """Return the information in theta, from each row's information in the predictors."""
        self.add_matrix(total := torch.diag(0 * theta), pairs)
        return self.monotone.transform(total, self._family_span, theta)

    def add_vector(self, total: Tensor, by_row: Predictors) -> None:
        """Add X' W v to the total for each linear predictor, where W holds the weights."""
        for name, design in self.designs.items():
            total[self.layout.span(name)] += design.transposed_times(self.weights * by_row[name])

    def add_matrix(self, total: Tensor, pairs: Pairs) -> None:
        """Add X' W diag(v) Z to the total for each pair of linear predictors."""
        span = self.layout.span
        for (a, b), values in pairs.items():
            if self.designs[a].width and self.designs[b].width:
                blocks = total[span(a), span(b)], total[span(b), span(a)] if a != b else None
                self.designs[a].add_cross(self.designs[b], self.weights * values, *blocks)


def _even_slices(count: int, most: int) -> list[slice]:
    """Return the fewest slices of equal length, at most ``most``, that cover ``count`` rows."""
    size = -(-count // -(-count // most))
    return [slice(at, at + size) for at in range(0, count, size)]
