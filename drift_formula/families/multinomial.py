"""Multinomial logistic regression, for a response whose classes have no order.

Each class has a linear predictor with its own copy of the formula's terms, and the probabilities
are their softmax. Only differences between the predictors are identified, so the unpenalised
coefficients of the first class are 0, and those of the others are contrasts against it. The first
class keeps its penalised and random terms. All classes then have the same prior, so that the fit
does not depend on which is first.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import combinations
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.data.dataset import Response
from drift_formula.distributions.support import Levels
from drift_formula.engine.design.layout import class_name
from drift_formula.engine.design.matrix import Rows
from drift_formula.engine.device import REAL, whole
from drift_formula.engine.row_sum import Likelihood, Pairs, Predictors, RowDerivatives
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family, Setup
from drift_formula.families.reporting import Ratio
from drift_formula.formula.expressions import display, factor_source
from drift_formula.storage.forms import PLAIN, Form
from drift_formula.terms.term import FlowTerm

# The trapezoid rule integrates a Gumbel or a normal density to about seven digits with this step,
# in standard units, and these ranges hold all but 1e-8 of them.
_STEP = 0.6
_GUMBEL_RANGE, _NORMAL_REACH = (-3.5, 19.0), 6.0
_LARGEST_SD = 20.0  # of a random effect, beyond which the steps lengthen to bound the memory


def _utilities(eta: Predictors, classes: tuple[str, ...]) -> Tensor:
    """Return the classes' linear predictors, stacked. That of a class without terms is 0.

    The location is common to all classes, so it cancels, and it has no terms.
    """
    return torch.stack([eta["location"] + eta.get(name, 0.0) for name in classes])


@dataclass(frozen=True)
class MultinomialLikelihood(Likelihood):
    """``y`` is the position of each row's class among the ``classes``."""

    expected: ClassVar[bool] = True
    classes: tuple[str, ...]
    y: Tensor

    def log(self, eta: Predictors) -> Tensor:
        return _utilities(eta, self.classes).log_softmax(0).gather(0, self.y[None])[0]

    def information(self, eta: Predictors) -> Pairs:
        shares = dict(zip(self.classes, _utilities(eta, self.classes).softmax(0), strict=True))
        present = [name for name in self.classes if name in eta]
        pairs = {(a, b): -shares[a] * shares[b] for a, b in combinations(present, 2)}
        pairs |= {(a, a): shares[a] * (1 - shares[a]) for a in present}
        return pairs | {("location", "location"): torch.zeros_like(eta["location"])}

    def derivatives(self, eta: Predictors) -> RowDerivatives:
        shares = _utilities(eta, self.classes).softmax(0)
        scores = {name: (self.y == k).to(REAL) - shares[k] for k, name in enumerate(self.classes)}
        scores["location"] = torch.zeros_like(eta["location"])
        gradient = {name: scores[name] for name in eta}
        return RowDerivatives(self.log(eta), gradient, self.information(eta), {})


@dataclass(frozen=True)
class Categorical(PredictiveDistribution):
    """The probabilities of unordered classes.

    ``spreads`` has the standard deviation of each class's random effects, (classes, rows), if the
    probabilities are averaged over them.
    """

    classes: tuple[str, ...]
    spreads: Tensor | None = None

    def take(self, rows: Rows) -> "Categorical":
        spreads = None if self.spreads is None else self.spreads[:, rows]
        return replace(super().take(rows), spreads=spreads)

    def marginalised(self, spreads: Predictors) -> "Categorical":
        """Return the distribution averaged over normal effects with these standard deviations."""
        absent = {"location": 0 * self.location}
        return replace(self, spreads=_utilities(absent | spreads, self.classes)[:, 0, 0])

    @property
    def width(self) -> int:
        return 2 * len(self.classes)

    @property
    def copies(self) -> int:
        return 1 if self.spreads is None else math.prod(_node_counts(self.spreads))

    def log_probabilities(self) -> Tensor:
        """Return the log probabilities as (draws, classes, rows)."""
        utilities = _utilities(self.predictors, self.classes)[:, :, 0].transpose(0, 1)
        if self.spreads is not None:
            utilities = _log_chances_of_largest(utilities[0], self.spreads)[None]
        return utilities.log_softmax(1)

    def log_densities(self, y: Tensor) -> Tensor:
        logs = self.log_probabilities()
        return logs.gather(1, y.long().expand(len(logs), -1, len(self)))

    def half_deviance(self, response: Response) -> Tensor:
        return -self.loglik(response)


def _node_counts(spreads: Tensor) -> tuple[int, int]:
    """Return the numbers of nodes for the largest utility, and for a random effect."""
    sd = min(float(spreads.detach().nan_to_num(0.0).max()), _LARGEST_SD) if spreads.numel() else 0
    length = _GUMBEL_RANGE[1] - _GUMBEL_RANGE[0] + 2 * _NORMAL_REACH * sd
    return math.ceil(length / _STEP), math.ceil(2 * _NORMAL_REACH * max(sd, 0.7) / _STEP)


def _log_chances_of_largest(means: Tensor, spreads: Tensor) -> Tensor:
    """Return the classes' marginal log probabilities up to a constant, as (classes, rows).

    The class is that whose utility is largest: its mean, plus its normal random effect, plus a
    Gumbel error. The utilities are independent, so class k has the probability
    int f_k(t) prod_{j != k} F_j(t) dt. That is a double integral for any number of classes.
    """
    levels, effects = _node_counts(spreads)
    with torch.no_grad():
        low = (means - _NORMAL_REACH * spreads).amax(0) + _GUMBEL_RANGE[0]
        high = (means + _NORMAL_REACH * spreads).amax(0) + _GUMBEL_RANGE[1]
    t = low.lerp(high, torch.linspace(0, 1, levels, dtype=REAL)[:, None, None])
    z = torch.linspace(-_NORMAL_REACH, _NORMAL_REACH, effects, dtype=REAL)[:, None, None, None]
    log_hazards = (means + z * spreads - t).clamp(max=20)
    terms = (-z.square() / 2).log_softmax(0) - log_hazards.exp()
    log_cdfs, log_densities = terms.logsumexp(0), (terms + log_hazards).logsumexp(0)
    return (log_densities - log_cdfs + log_cdfs.sum(1, keepdim=True)).logsumexp(0)


@dataclass(frozen=True)
class Multinomial(Family):
    """``classes`` names the linear predictor of each class, starting with the reference."""

    saved: ClassVar[dict[str, Form]] = {"classes": PLAIN}
    quantities: ClassVar[tuple[str, ...]] = ("probabilities", "density")
    default_quantity: ClassVar[str] = "probabilities"
    row_residuals: ClassVar[tuple[str, ...]] = ("pearson", "response", "deviance")
    classes: tuple[str, ...]

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        encoder, rows = sample.encoder, sample.rows
        logs = np.log(np.bincount(rows.outcomes.value.astype(int), rows.weights))
        intercepts = dict(zip(encoder.classes, (logs - logs[0]).tolist(), strict=True))
        return Setup(cls(encoder.model, encoder.classes), intercepts=intercepts)

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        return MultinomialLikelihood(self.classes, whole(rows.outcomes.value.astype(int)))

    @property
    def support(self) -> Levels:
        return Levels(len(self.classes))

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        return Categorical(self.support, predictors, self.classes)

    @property
    def latent_error(self) -> bool:
        return True

    def refusal(self, quantity: str) -> str:
        if quantity in ("location", "scale"):
            return (
                f"{self.model.name} has a linear predictor for each class, and no one {quantity}. "
                'Ask for which="probabilities", or for a term\'s partial_effect.'
            )
        return (
            f"{self.model.name} has no {quantity}, because its classes have no order. It predicts "
            'which="probabilities". For ordered levels use polr.'
        )

    @property
    def description(self) -> str:
        return f"{len(self.classes)} unordered classes, logit link"

    def location_effect(self, encoder: Encoder) -> str:
        return f"log odds against {class_name(self.classes[0])}"

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        return {"relative risk ratio": Ratio()}

    def notes(self, encoder: Encoder) -> Iterator[str]:
        reference, second, *_ = levels = encoder.response_levels
        response = display(factor_source(encoder.formula.response.arguments[0]))
        yield (
            f"A coefficient named {second}: is an effect on the log of P({second}) / "
            f"P({reference}). Each term is tested over all classes jointly."
        )
        if len(levels) > 2 and any(spec.traits.random for spec in encoder.special):
            yield (
                f"Every class has its own independent random effects, {reference} too. The "
                "variance of the log odds between two classes is the sum of theirs."
            )
        if encoder.formula.model is None:
            column = f"data[{response!r}]"
            yield (
                f"The {len(levels)} levels of {response} are taken as unordered. If they have an "
                f"order, list them from lowest to highest to get polr: {column} = "
                f"pd.Categorical({column}, categories=[...], ordered=True)."
            )
