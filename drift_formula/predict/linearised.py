"""Estimates with their first-order errors, which follow them through any smooth function."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import real
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.covariance.serial import newey_west, prewhitened
from drift_formula.inference.coefficients import critical_value

# Returns all inner products of the rows of two tables, or only those of each row with its like.
Product = Callable[[Tensor, Tensor], Tensor]


def _paired(left: Tensor, right: Tensor) -> Tensor:
    return (left * right).sum(1)


def _all_pairs(left: Tensor, right: Tensor) -> Tensor:
    return left @ right.T


def covariance(fit: FittedModel, gradients: Tensor, product: Product = _all_pairs) -> Tensor:
    """Return the covariance matrix of estimates that have these rows of gradients.

    Their columns are the coefficients, followed by any independent, standardised errors.
    """
    slopes, noise = gradients.tensor_split([len(fit.covariance)], 1)
    return product(slopes @ fit.covariance, slopes) + product(noise, noise)


@dataclass(frozen=True)
class Influence:
    """The errors of weighted sums of residuals. Each table has a row for each sum.

    Attributes
    ----------
    frequencies : Tensor
        The weights of all training rows.
    rows : Tensor
        The positions of the training rows that take part, in increasing order.
    terms, weights : Tensor
        For one copy of each of those rows, its influence and the weight of its residual.
    fitted : Tensor
        The gradient of the same weighted sum of fitted values, which the correction subtracts.
    """

    dependence: Dependence
    frequencies: Tensor
    rows: Tensor
    terms: Tensor
    weights: Tensor
    fitted: Tensor

    def mapped(self, linear_map: Callable[[Tensor], Tensor]) -> "Influence":
        terms, weights, fitted = map(linear_map, (self.terms, self.weights, self.fitted))
        return replace(self, terms=terms, weights=weights, fitted=fitted)

    def over(self, rows: Tensor) -> "Influence":
        """Return the same with a column for each of these rows, which include its own."""
        if len(rows) == len(self.rows):
            return self
        places = torch.searchsorted(rows, self.rows)
        terms, weights = (
            table.new_zeros(len(table), len(rows)).index_copy_(1, places, table)
            for table in (self.terms, self.weights)
        )
        return replace(self, rows=rows, terms=terms, weights=weights)

    def _units(self) -> Iterator[tuple[int, Tensor]]:
        """Yield tables of the independent units' influences, with the signs of their products."""
        dependence, frequencies = self.dependence, self.frequencies[self.rows]
        weighted = (self.terms * frequencies).T

        def totals(codes: Tensor, count: int) -> Tensor:
            return weighted.new_zeros(count, len(self.terms)).index_add_(0, codes, weighted)

        if dependence.serial and (periods := dependence.periods) is not None:
            series = totals(torch.tensor(periods)[self.rows], periods.max() + 1).numpy()
            lags = dependence.maxlags
            yield 1, real(prewhitened(series) if lags is None else newey_west(series, lags)).T
        elif dependence.grouped:
            tables = dependence.tables(lambda units: totals(units.index[self.rows], units.width))  # type: ignore[index]
            yield from ((sign, table.T) for sign, table in tables)
        else:
            yield 1, self.terms * frequencies.sqrt()

    def covariance(self, fit: FittedModel, gradients: Tensor, product: Product) -> Tensor:
        """Return the covariance of corrected estimates, given the gradients of the plain ones.

        The error is a sum of residuals, plus the coefficients' error times the gradient that the
        correction leaves. The sandwich gives the variance of the first. The model gives its
        correlation with the second, but its size only where the sandwich does not contradict it.
        """
        tables = list(self._units())
        observed = sum(sign * _paired(table, table) for sign, table in tables)
        ratios = observed / covariance(fit, self.fitted, _paired)
        fitted = self.fitted * ratios.nan_to_num(1.0).clamp(0, 1).sqrt()[:, None]
        # A smooth trend hides slowly varying noise from its residuals, but not from the fit's HAC.
        left = gradients if self.dependence.serial else gradients - self.fitted + fitted
        sandwich = sum(sign * product(table, table) for sign, table in tables)
        return sandwich - covariance(fit, fitted, product) + covariance(fit, left, product)

    def df(self) -> Tensor:
        """Return the effective number of rows or clusters less 1, as Welch's is nearly."""
        squares, frequencies = self.weights.square(), self.frequencies[self.rows]
        if self.dependence.survey is not None:
            squares, frequencies = squares * frequencies.square(), torch.ones_like(frequencies)
        elif self.dependence.grouped:
            codes = torch.tensor(min(self.dependence.clusters.values(), key=np.max))
            frequencies, weighted = squares.new_ones(int(codes.max()) + 1), squares * frequencies
            squares = squares.new_zeros(len(squares), len(frequencies))
            squares.index_add_(1, codes[self.rows], weighted)
        squares = squares / squares.amax(1, keepdim=True)
        size = (squares @ frequencies).square() / (squares.square() @ frequencies)
        return (size - 1).nan_to_num(math.inf).clamp(min=1)


@dataclass(frozen=True)
class Linearised:
    """Estimates, each with a row of ``gradients``, and the ``influence`` of any correction."""

    values: Tensor
    gradients: Tensor
    influence: Influence | None = None

    def _with(self, values: Tensor, linear_map: Callable[[Tensor], Tensor]) -> "Linearised":
        influence = self.influence and self.influence.mapped(linear_map)
        return Linearised(values, linear_map(self.gradients), influence)

    @staticmethod
    def _joined(
        parts: Sequence["Linearised"], join: Callable[[list[Tensor]], Tensor]
    ) -> "Linearised":
        values, gradients = join([p.values for p in parts]), join([p.gradients for p in parts])
        if not (present := [part.influence for part in parts if part.influence]):
            return Linearised(values, gradients)
        rows = present[0].rows
        if not all(each.rows.equal(rows) for each in present):
            used = np.zeros(len(present[0].frequencies), dtype=bool)
            used[np.concatenate([each.rows.numpy() for each in present])] = True
            rows = torch.from_numpy(used.nonzero()[0])

        def of(part: Linearised) -> Influence:
            count = len(part.values)
            found = part.influence or present[0].mapped(lambda t: t.new_zeros(count, t.shape[1]))
            return found.over(rows)

        each = [of(part) for part in parts]
        tables = ([x.terms for x in each], [x.weights for x in each], [x.fitted for x in each])
        terms, weights, fitted = map(join, tables)
        influence = replace(each[0], terms=terms, weights=weights, fitted=fitted)
        return Linearised(values, gradients, influence)

    @staticmethod
    def stacked(parts: Sequence["Linearised"]) -> "Linearised":
        return Linearised._joined(parts, torch.cat)

    def __getitem__(self, chosen: Tensor | slice) -> "Linearised":
        return self._with(self.values[chosen], lambda table: table[chosen])

    def __add__(self, other: "Linearised") -> "Linearised":
        return self._joined([self, other], lambda pair: pair[0] + pair[1])

    def __sub__(self, other: "Linearised") -> "Linearised":
        return self._joined([self, other], lambda pair: pair[0] - pair[1])

    def __mul__(self, other: "Linearised") -> "Linearised":
        product = self.mapped(self.values * other.values, other.values)
        return product + other.mapped(torch.zeros_like(other.values), self.values)

    def __truediv__(self, divisor: "Linearised | float") -> "Linearised":
        if isinstance(divisor, Linearised):
            inverse = (1 / divisor.values).where(divisor.values != 0, 0.0)
            return self * divisor.mapped(inverse, -inverse.square())
        return self._with(self.values / divisor, lambda table: table / divisor)

    def combined(self, matrix: Tensor) -> "Linearised":
        """Return the linear combinations in the rows of the matrix."""
        return self._with(matrix @ self.values, matrix.matmul)

    def mapped(self, values: Tensor, slopes: Tensor) -> "Linearised":
        """Apply the chain rule for a function that has these values and slopes.

        A zero gradient stays zero, even where the slope is infinite.
        """
        return self._with(values, lambda table: (table * slopes[:, None]).where(table != 0, 0.0))

    def complement(self) -> "Linearised":
        return self._with(1 - self.values, torch.neg)

    def clamped(self, low: Tensor | float, high: Tensor | float) -> "Linearised":
        return replace(self, values=self.values.clamp(real(low), real(high)))

    def log(self) -> "Linearised":
        return self.mapped(self.values.log(), 1 / self.values)

    def exp(self) -> "Linearised":
        return self.mapped(self.values.exp(), self.values.exp())

    def covariance(self, fit: FittedModel, product: Product = _all_pairs) -> Tensor:
        if self.influence is None:
            return covariance(fit, self.gradients, product)
        return self.influence.covariance(fit, self.gradients, product)

    def standard_errors(self, fit: FittedModel) -> Tensor:
        return self.covariance(fit, _paired).clamp(min=0).sqrt()

    def df(self, fit: FittedModel) -> Tensor:
        """Return the degrees of freedom of the standard errors."""
        found = fit.df.of(self.gradients[:, : len(fit.covariance)])
        return found if self.influence is None else found.minimum(self.influence.df())

    def critical_values(self, fit: FittedModel, alpha: float) -> Tensor:
        """Return how many standard errors the intervals at the level ``1 - alpha`` extend."""
        return real(critical_value(alpha, self.df(fit)))
