"""What the parametric families of counts share. Each gives a few formulas, in a file of its own."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from scipy import special
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.distributions.standard import BASES
from drift_formula.distributions.support import Counts, Support
from drift_formula.engine.device import real
from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, RowDerivatives
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family, Ratio, Setup
from drift_formula.families.parametric.distribution import CountDistribution, CountLaw
from drift_formula.storage.forms import PLAIN, Form
from drift_formula.terms.flow_term import FlowTerm


@dataclass(frozen=True)
class CountLikelihood(Likelihood):
    """The information is Fisher's, and autograd gives the gradient and the Hessian."""

    expected: ClassVar[bool] = True
    law: "CountFamily"
    counts: Tensor
    trials: Tensor
    constant: Tensor

    def log(self, eta: Predictors) -> Tensor:
        return self.law.kernel(self.counts, eta | {"trials": self.trials}) + self.constant

    def information(self, eta: Predictors) -> Pairs:
        pairs = self.law.fisher(eta | {"trials": self.trials})
        return {pair: values for pair, values in pairs.items() if eta.keys() >= set(pair)}

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        information, excess = self.information(eta), Pairs()
        curved = not self.law.canonical or len(eta) > 1
        with torch.enable_grad():
            leaves = [values.detach().requires_grad_() for values in eta.values()]
            values = self.log(dict(zip(eta, leaves, strict=True)))
            firsts = torch.autograd.grad(values.sum(), leaves, create_graph=curved)
            for j, a in enumerate(eta if curved else ()):
                seconds = torch.autograd.grad(firsts[j].sum(), leaves[j:], retain_graph=True)
                for b, second in zip(list(eta)[j:], seconds, strict=True):
                    excess[a, b] = -second - information.get((a, b), 0.0)
        gradient = {name: first.detach() for name, first in zip(eta, firsts, strict=True)}
        return RowDerivatives(values.detach(), gradient, information, excess)


@dataclass(frozen=True)
class CountFamily(Family, CountLaw):
    """By default the location is the log mean. ``largest`` is the largest count in training.

    The Hessian of a ``canonical`` family's location does not depend on the count. ``remedy`` is
    what to do about counts that vary more than the family allows, if they can.
    """

    canonical: ClassVar[bool] = False
    remedy: ClassVar[str] = ""
    saved: ClassVar[dict[str, Form]] = {"largest": PLAIN}
    largest: float

    def fisher(self, eta: Predictors) -> Pairs:
        """Each row's expected information."""
        raise NotImplementedError

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        rows, counts = sample.rows, sample.rows.outcomes.value
        family = cls(sample.encoder.model, float(counts.max()))
        mean, trials = (
            real([np.average(v, weights=rows.weights)]) for v in (counts, _trials(rows))
        )
        start = family.best_location(mean, {"trials": trials})
        return Setup(family, intercepts={"location": float(start)})

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        counts, trials = real(rows.outcomes.value), real(_trials(rows))
        return CountLikelihood(self, counts, trials, self.log_coefficient(counts, trials))

    @property
    def support(self) -> Support:
        return Counts(self.largest)

    def conditional(
        self, rows: Dataset, location: Tensor, log_scale: Tensor, own: Tensor
    ) -> PredictiveDistribution:
        trials = None if rows.trials is None else real(rows.trials)
        return CountDistribution(
            BASES["normal"], self.support, location, log_scale, own[:, None], self, trials
        )

    def effect_scale(self, encoder: Encoder, part: str) -> str:
        return "log rate ratio" if part == "location" else "log dispersion"

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        return {"rate ratio": Ratio()}

    def misfit(self, fitted: Callable[[], PredictiveDistribution], rows: Dataset) -> np.ndarray:
        if not self.remedy:
            return np.zeros(3)
        mean = (conditional := fitted()).moment(1)
        variance = conditional.moment(2, mean).numpy().clip(1e-300)
        squares = (rows.outcomes.value - mean.numpy()) ** 2
        # A squared Pearson residual has a variance of up to 2 + 1 / variance, so rows that expect
        # next to no events count for little.
        shares = rows.weights / (2 * variance + 1)
        return np.array([rows.weights.sum(), shares @ variance, shares @ squares])

    def misfit_cautions(self, sums: np.ndarray, edf: float) -> Iterator[str]:
        """Overdispersion that is both clear (p < 0.001) and makes errors a tenth too small."""
        total, precision, squares = sums
        if total < edf + 1:
            return
        dispersion = squares / precision * total / (total - edf)
        df = 2 * precision * (1 - edf / total)
        if dispersion > 1.2 and special.chdtrc(df, dispersion * df) < 0.001:
            yield (
                f"The counts are overdispersed: their variance is {dispersion:.3g} times what "
                f"{self.model.name} allows, so its intervals and model-based errors are too small. "
                f"{self.remedy}"
            )


def _trials(rows: Dataset) -> np.ndarray:
    return np.ones(len(rows)) if rows.trials is None else rows.trials
