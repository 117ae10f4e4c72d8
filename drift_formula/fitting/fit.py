"""All that training learnt, and its replay on new rows."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.device import REAL
from drift_formula.engine.layout import OWN, PARTS, Layout, Placed
from drift_formula.engine.linear_algebra import cholesky
from drift_formula.exceptions import DataWarning, warn
from drift_formula.families.conditional import Conditional
from drift_formula.families.family import Family
from drift_formula.fitting.aliasing import Alias
from drift_formula.terms.linear import Intercept
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Term

DRAWS = 200


@dataclass(frozen=True)
class Fit:
    """The parameters ``theta`` lie as `layout` says, and so do the other tensors.

    ``covariance`` is the one to report, and ``precision`` the penalties'. ``active`` is False for
    aliased parameters, and ``separated`` True for those whose optimum is at infinity.
    ``testing_df`` is the mean of the terms' likelihood ratio if they have no effect. Predictions
    keep the scale's terms within ``scale_range``. ``failure`` says why the steps stopped short.
    ``draws_new_groups`` is False for files of format 1, whose answers leave that variance out.
    ``runaway`` names the thresholds at infinity.
    """

    family: Family
    predictors: dict[str, Predictor]
    aliases: dict[str, Alias]
    scale_range: tuple[float, float]
    theta: Tensor
    covariance: Tensor
    precision: Tensor
    edf: Tensor
    active: Tensor
    separated: Tensor
    testing_df: float
    method: str
    steps: int
    failure: str
    draws_new_groups: bool = True
    runaway: tuple[str, ...] = ()

    @cached_property
    def layout(self) -> Layout[Term]:
        terms = {part: self.predictors[part].terms for part in PARTS}
        return Layout(terms, len(self.family.transform.positive))

    def by_label(self) -> dict[str, list[Placed[Term]]]:
        grouped: dict[str, list[Placed[Term]]] = {}
        for placed in self.layout:
            if not isinstance(placed.term, Intercept):
                grouped.setdefault(placed.label, []).append(placed)
        return grouped

    def is_trained(self, term: Term) -> bool:
        """Whether the term is a network trained by gradient steps, whose error is not known."""
        return term.trained or (self.method == "adam" and term.curved)

    @cached_property
    def draws(self) -> Tensor:
        """Parameters drawn in opposite pairs from their approximate posterior, a row each."""
        theta, own = self.theta, self.layout.span(OWN)
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(DRAWS // 2, len(theta), generator=generator, dtype=REAL)
        covariance, held = self.covariance, self.separated
        if held.any():
            # Towards infinity the normal approximation says nothing, so condition on the estimate.
            factor = cholesky(covariance[held][:, held])[0]
            shared = torch.linalg.solve_triangular(factor, covariance[held], upper=False)
            covariance = covariance - shared.T @ shared
        free = self.active & ~held
        steps = theta.new_zeros(DRAWS, len(theta))
        steps[:, free] = (
            torch.cat([noise, -noise])[:, free] @ cholesky(covariance[free][:, free])[0].T
        )
        draws = theta + steps
        draws[:, own] = self.family.perturbed(theta[own], steps[:, own])
        return draws

    def new_groups(self, rows: Dataset) -> list[tuple[Placed[Term], Tensor]]:
        """Each random term that meets a level without a coefficient, and the rows that have one."""
        marked = ((placed, placed.term.unseen(rows)) for placed in self.layout)
        return [(placed, unseen) for placed, unseen in marked if unseen.any()]

    def warn_of_new_groups(self, rows: Dataset, uncertainty: bool) -> None:
        if uncertainty and self.draws_new_groups:
            return
        if labels := ", ".join(placed.label for placed, _ in self.new_groups(rows)):
            remedy = "Pass" if self.draws_new_groups else "Fit the model again and pass"
            warn(
                f"Some rows have a level of {labels} that the fit did not see, whose effect is "
                f"taken as 0, so their spread is too small. {remedy} uncertainty=True to average "
                "over the effects that a new group may have.",
                DataWarning,
            )

    def conditional(self, rows: Dataset, uncertainty: bool = False) -> Conditional:
        for part, alias in self.aliases.items():
            if count := alias.violations(self.predictors[part], self.family.constants(rows), rows):
                warn(
                    f"{count:,} row(s) cannot be predicted from this fit: their {part} depends on "
                    "columns that were dropped as collinear, so the result there is arbitrary.",
                    DataWarning,
                )
        theta, span = self.draws if uncertainty else self.theta[None], self.layout.span
        location, log_scale = (
            self.predictors[part].evaluate(rows, theta[:, span(part)].T).T[:, None]
            for part in PARTS
        )
        for placed, unseen in (
            self.new_groups(rows) if uncertainty and self.draws_new_groups else ()
        ):
            effects = _normal_scores(placed.span.start) / self.precision[placed.span][0].sqrt()
            (location if placed.part == "location" else log_scale)[:, 0] += effects.outer(unseen)
        offset, (low, high) = self.predictors["scale"].offset(rows), self.scale_range
        log_scale = log_scale.clamp(offset + low, offset + high).clamp(-200, 200)
        return self.family.conditional(rows, location, log_scale, theta[:, span(OWN)])


def _normal_scores(seed: int) -> Tensor:
    """Evenly spaced quantiles of the standard normal distribution, one for each draw, shuffled."""
    order = torch.randperm(DRAWS, generator=torch.Generator().manual_seed(seed))
    scores = torch.special.ndtri((order.to(REAL) + 0.5) / DRAWS)
    return scores / scores.std(correction=0)
