"""All that training learnt, and its replay on new rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.device import REAL
from drift_formula.engine.newton import Estimate
from drift_formula.engine.penalty import cholesky
from drift_formula.exceptions import DataWarning, warn
from drift_formula.families.conditional import Conditional
from drift_formula.families.transformation import Reference
from drift_formula.fitting.aliasing import Alias
from drift_formula.flows.bases import BASES
from drift_formula.formula.models import ModelSpec
from drift_formula.records import record
from drift_formula.terms.linear import Intercept
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Term

PARTS = ("location", "scale")
DRAWS = 200


def full_label(part: str, label: str) -> str:
    return label if part == "location" else f"scale:{label}"


@dataclass(frozen=True)
class Placed:
    """A term, and where its coefficients lie among all the parameters."""

    part: str
    term: Term
    span: slice

    @property
    def label(self) -> str:
        return full_label(self.part, self.term.label)


@record("fit")
@dataclass(frozen=True)
class Fit:
    """``robust`` replaces the estimate's covariance: a sandwich, or one widened for overfitting."""

    model: ModelSpec
    predictors: dict[str, Predictor]
    reference: Reference
    estimate: Estimate
    method: str
    aliases: dict[str, Alias]
    robust: Tensor | None = None

    def span(self, part: str) -> slice:
        """The parameters of the ``location``, ``scale`` or ``flow``."""
        location, scale = (self.predictors[name].width for name in PARTS)
        starts = {"location": 0, "scale": location, "flow": location + scale}
        ends = {"location": location, "scale": location + scale, "flow": len(self.estimate.theta)}
        return slice(starts[part], ends[part])

    def placed(self) -> Iterator[Placed]:
        for part in PARTS:
            for term, span in self.predictors[part].spans(self.span(part).start):
                yield Placed(part, term, span)

    def by_label(self) -> dict[str, list[Placed]]:
        grouped: dict[str, list[Placed]] = {}
        for placed in self.placed():
            if not isinstance(placed.term, Intercept):
                grouped.setdefault(placed.label, []).append(placed)
        return grouped

    @property
    def has_scale_terms(self) -> bool:
        scale = self.predictors["scale"]
        return bool(scale.offsets) or any(not isinstance(term, Intercept) for term in scale.terms)

    def is_trained(self, term: Term) -> bool:
        """Whether the term is a network trained by gradient steps, whose error is not known."""
        return term.trained or (self.method == "adam" and term.curved)

    @cached_property
    def covariance(self) -> Tensor:
        """Of all parameters, allowing for the choice of the penalties' strengths."""
        estimate = self.estimate
        given = estimate.covariance if self.robust is None else self.robust
        if self.method == "adam" or not given.isfinite().all():
            return given
        return given + estimate.penalties.widening(
            estimate.smoothing, estimate.theta, estimate.covariance
        )

    @cached_property
    def draws(self) -> Tensor:
        """Parameters drawn in opposite pairs from their approximate posterior, a row each."""
        theta, flow = self.estimate.theta, self.span("flow")
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(DRAWS // 2, len(theta), generator=generator, dtype=REAL)
        covariance, held = self.covariance, self.estimate.separated
        if held.any():
            # Towards infinity the normal approximation says nothing, so condition on the estimate.
            factor = cholesky(covariance[held][:, held])[0]
            shared = torch.linalg.solve_triangular(factor, covariance[held], upper=False)
            covariance = covariance - shared.T @ shared
        free = self.estimate.active & ~held
        steps = theta.new_zeros(DRAWS, len(theta))
        steps[:, free] = (
            torch.cat([noise, -noise])[:, free] @ cholesky(covariance[free][:, free])[0].T
        )
        draws = theta + steps
        draws[:, flow] = self.reference.perturbed(theta[flow], steps[:, flow])
        return draws

    def conditional(self, rows: Dataset, uncertainty: bool = False) -> Conditional:
        for part, alias in self.aliases.items():
            if count := alias.violations(
                self.predictors[part], self.reference.constants(rows), rows
            ):
                warn(
                    f"{count:,} row(s) cannot be predicted from this fit: their {part} depends on "
                    "columns that were dropped as collinear, so the result there is arbitrary.",
                    DataWarning,
                )
        theta = self.draws if uncertainty else self.estimate.theta[None]
        location, log_scale = (
            self.predictors[part].evaluate(rows, theta[:, self.span(part)].T).T[:, None]
            for part in PARTS
        )
        weights = self.reference.weights(theta[:, self.span("flow")], rows)
        log_scale = log_scale.clamp(-200, 200)
        return Conditional(
            BASES[self.model.base], self.reference.flow, location, log_scale, weights
        )
