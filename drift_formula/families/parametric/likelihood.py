"""The likelihood of a parametric distribution, with derivatives by automatic differentiation."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from drift_formula.distributions.location_scale import LocationScale
from drift_formula.distributions.parametric import ParametricDistribution, derived_information
from drift_formula.distributions.support import Support
from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, RowDerivatives


@dataclass(frozen=True)
class AutogradLikelihood(Likelihood):
    """A subclass gives `log` and the expected `information`. The other derivatives follow."""

    expected: ClassVar[bool] = True

    def is_canonical(self, eta: Predictors) -> bool:
        """Whether the observed information equals the expected one, which saves computing it."""
        return False

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        information, correction = self.information(eta), Pairs()
        curved = not self.is_canonical(eta)
        with torch.enable_grad():
            leaves = [values.detach().requires_grad_() for values in eta.values()]
            values = self.log(dict(zip(eta, leaves, strict=True)))
            firsts = torch.autograd.grad(values.sum(), leaves, create_graph=curved)
            for j, a in enumerate(eta if curved else ()):
                seconds = torch.autograd.grad(
                    firsts[j].sum(), leaves[j:], retain_graph=True, materialize_grads=True
                )
                for b, second in zip(list(eta)[j:], seconds, strict=True):
                    correction[a, b] = -second - information.get((a, b), 0.0)
        gradient = {name: first.detach() for name, first in zip(eta, firsts, strict=True)}
        return RowDerivatives(values.detach(), gradient, information, correction)


@dataclass(frozen=True)
class ParametricLikelihood(AutogradLikelihood):
    """``constant`` is the part of each row's log density that has no parameter in it."""

    formulas: ParametricDistribution
    support: Support
    y: Tensor
    trials: Tensor
    constant: Tensor

    def log(self, eta: Predictors) -> Tensor:
        return self.formulas.log_density(self.y, eta | {"trials": self.trials}) + self.constant

    def is_degenerate(self, eta: Callable[[], Predictors]) -> bool:
        return self.formulas.ends_at(self.y, eta)

    def log_unit(self, predictor: str) -> str | None:
        in_sigmas = predictor == "location" and isinstance(self.formulas, LocationScale)
        return "scale" if in_sigmas else None

    def is_canonical(self, eta: Predictors) -> bool:
        return self.formulas.canonical and len(eta) == 1

    def information(self, eta: Predictors) -> Pairs:
        pairs = self.formulas.information(eta | {"trials": self.trials})
        if pairs is None:
            return derived_information(self.formulas, self.support, eta, self.trials)
        return {pair: values for pair, values in pairs.items() if eta.keys() >= set(pair)}
