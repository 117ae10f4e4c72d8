"""Type II hypotheses, which test a term as if the interactions that contain it were absent.

Beside ``a:b``, the coefficients of ``a`` are its effects at the reference level of ``b``. Their
residuals from a regression on the estimates of ``a:b`` are its effects in the model without
``a:b``, which no coding changes. R's ``car::Anova`` tests the same.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design.layout import IndexedTerm, written_part
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitted.model import FittedModel
from drift_formula.terms.linear import Linear
from drift_formula.terms.term import Term


@dataclass(frozen=True)
class Interactions:
    """The interactions that contain a term. They vanish where ``rows @ theta[index]`` is 0."""

    index: Tensor
    rows: Tensor

    def _regression(self, covariance: Tensor, index: Tensor | slice) -> Tensor:
        """Return the matrix from ``theta[self.index]`` to what it predicts of ``theta[index]``."""
        shared = self.rows @ covariance[self.index]
        own = shared[:, self.index] @ self.rows.T
        sizes = own.diagonal().sqrt().clamp(min=1e-150)[:, None]
        inverse = torch.linalg.pinv(own / sizes / sizes.T, hermitian=True)
        return (shared[:, index] / sizes).T @ inverse @ (self.rows / sizes)

    def hypothesis(self, index: Tensor, covariance: Tensor) -> "Hypothesis":
        """Return the hypothesis about the term that has these coefficients.

        ``covariance`` is the model-based one. A robust covariance would make the hypothesis itself
        noisy, and with few clusters leave it undefined.
        """
        return Hypothesis(index, self.index, self._regression(covariance, index))

    def left_out_of(self, estimate: Estimate) -> Estimate:
        """Return the estimate without the interactions, by one Newton step."""
        shift = self._regression(estimate.covariance, slice(None)) @ estimate.theta[self.index]
        active = estimate.active.index_fill(0, self.index, False)
        return replace(estimate, theta=estimate.theta - shift, active=active)


@dataclass(frozen=True)
class Hypothesis:
    """A linear map of theta that is 0 if a term has no effect."""

    index: Tensor
    others: Tensor
    regression: Tensor

    def __call__(self, values: Tensor) -> Tensor:
        return values[self.index] - self.regression @ values[self.others]

    def covariance(self, of_theta: Tensor) -> Tensor:
        return self(self(of_theta).T)


def interactions_by_term(fit: FittedModel) -> dict[str, Interactions]:
    """Return the interactions that contain each term, for the terms that have any.

    A curve for each level of ``g`` contains ``x`` and ``s(x)`` through its slopes. It does not
    contain ``g``, whose effect is the mean difference between the curves in any coding.
    """
    found = {}
    for part, written in fit.encoder.parts.items():
        specs = {spec.label: spec for spec in written.terms}
        own = [
            (placed, specs[placed.term.label])
            for placed in fit.layout
            if written_part(placed.part) == part and placed.term.label in specs
        ]
        linear = set(map(frozenset, written.linear))
        curves = {frozenset(s.arguments) for s in written.special if s.traits.curve and not s.by}
        products = [
            (placed, spec, frozenset(spec.arguments))
            for placed, spec in own
            if (spec.by and not spec.numeric_by)
            or (isinstance(placed.term, Linear) and len(spec.arguments) > 1)
        ]
        for placed, spec in own if products else ():
            if spec.by or not (isinstance(placed.term, Linear) or spec.traits.curve):
                continue
            names, pieces = frozenset(spec.arguments), []
            for other, other_spec, others in products:
                if names <= others if other_spec.by else names < others:
                    # Without x, x:g has a slope for each level, and s(x) gives up its own.
                    holds_slope = not other_spec.by and others - names in curves - linear
                    gave_slope = not other_spec.by and names not in linear
                    pieces += [] if gave_slope else [_piece(fit, other, holds_slope)]
            if sum(len(rows) for _, rows in pieces):
                index, rows = zip(*pieces, strict=True)
                found[placed.label] = Interactions(torch.cat(index), torch.block_diag(*rows))
    return found


def _piece(fit: FittedModel, placed: IndexedTerm[Term], equal: bool) -> tuple[Tensor, Tensor]:
    """Return a term's free coefficients, and the constraints that they are 0, or else ``equal``."""
    term = placed.term
    free = (fit.active & ~fit.separated)[placed.span] & ~term.penalties.any(0)
    index = placed.span.start + free.nonzero()[:, 0]
    if equal and isinstance(term, Linear):
        return index, torch.diag(1 / term.spread[free]).diff(dim=0)
    return index, torch.eye(len(index), dtype=fit.theta.dtype)
