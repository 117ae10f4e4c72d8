"""The interface of a family: its coefficients, likelihood and predictive distribution.

Code outside this package asks the family what it needs to know, and never tests which one it has.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from operator import attrgetter
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.distributions.parameters import Parameter
from drift_formula.distributions.support import Counts, Support
from drift_formula.engine.device import REAL
from drift_formula.engine.objective import Objective
from drift_formula.engine.optimise.penalty import MAX_SMOOTHING
from drift_formula.engine.row_sum import Likelihood, Predictors, RowSum
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family_params import FamilyParams
from drift_formula.families.reporting import Reporting
from drift_formula.families.response_storage import ResponseStorage
from drift_formula.flows.response_basis import ResponseBasis
from drift_formula.formula.models import ModelSpec
from drift_formula.storage.forms import Form
from drift_formula.terms.term import FlowTerm

# The options of a model that must agree for two fits to have the same likelihood.
_likelihood_options = attrgetter(
    "family", "distribution", "base", "outcome", "flow", "order", "units", "support", "ties", "zero"
)


@dataclass(frozen=True)
class Setup:
    """A family that has been set up for some training data, with the starting values of its fit.

    Attributes
    ----------
    family : Family
    start : Tensor
        The starting values of the family parameters.
    penalties : Tensor
        The diagonal penalties on the family parameters, one in each row.
    ceiling : float
        The upper bound on the smoothing parameter of the first of those penalties.
    intercepts : dict
        Starting values for intercepts, by parameter. The others start at 0.
    baseline : callable, optional
        If the family estimates only the effects, the setup of the model's own family, given the
        rows' fitted locations and the log partial likelihood.
    adapted : callable, optional
        Given the rows' fitted locations, a setup whose baseline suits them better, if any does.
    """

    family: "Family"
    start: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=REAL))
    penalties: Tensor = field(default_factory=lambda: torch.zeros(0, 0, dtype=REAL))
    ceiling: float = MAX_SMOOTHING
    intercepts: dict[str, float] = field(default_factory=dict)
    baseline: Callable[[Tensor, float], "Setup"] | None = None
    adapted: Callable[[Tensor], "Setup | None"] | None = None


@dataclass(frozen=True)
class HiddenWeights:
    """The weights inside a family's baseline that Adam trains along with the coefficients.

    Attributes
    ----------
    constant : Tensor
        The part of each row's log-likelihood that the `Likelihood` leaves out.
    tensors : tuple of Tensor
        The weights.
    positive : tuple of Tensor
        Those of the weights that must stay positive.
    predictors : callable
        Takes the family parameters and the positions of a batch's rows, and returns the
        predictors that depend on the weights.
    """

    constant: Tensor
    tensors: tuple[Tensor, ...] = ()
    positive: tuple[Tensor, ...] = ()
    predictors: Callable[[Tensor, Tensor], Predictors] = lambda family_params, rows: {}


@dataclass(frozen=True)
class Family(FamilyParams, Reporting):
    """A likelihood for the response, as a function of one linear predictor for each parameter.

    A distribution with a density and a cdf needs no new family: write a `ParametricDistribution`.
    Any other family defines `learn`, `likelihood`, `support` and `distribution`, and the two
    labels that `Reporting` requires. Everything else has a default. A family with a baseline,
    such as thresholds or a baseline hazard, also overrides `FamilyParams`.

    Attributes
    ----------
    model : ModelSpec
        The model's row in the table of models, with the formula's options applied.
    saved : dict
        How each field of a subclass is written to a model file.
    needs_sandwich : bool
        Whether it maximises a pseudo-likelihood, so that only robust standard errors are valid.
    has_likelihood : bool
        False for a quasi-likelihood, which gives no log score, AIC or likelihood ratio.
    quantities : tuple of str, optional
        The quantities that it can predict, or None if it can predict all of them.
    default_quantity : str
        What ``predict`` returns by default. If it is empty, the kind of response decides.
    row_residuals : tuple of str
        For a family without a cdf, the kinds of residual that a row has, with the default first.
    """

    saved: ClassVar[dict[str, Form]] = {}
    needs_sandwich: ClassVar[bool] = False
    has_likelihood: ClassVar[bool] = True
    quantities: ClassVar[tuple[str, ...] | None] = None
    default_quantity: ClassVar[str] = ""
    row_residuals: ClassVar[tuple[str, ...]] = ()
    model: ModelSpec

    # What every family defines.

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        """Return the family for this training data, with starting values for the fit."""
        raise NotImplementedError

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        """Return the log-likelihood of each row, as a function of its linear predictors.

        Most families ignore the two options. ``flexible`` says that a parameter other than the
        location has penalised or random terms. ``share`` is (n - p) / n for the location's p
        unpenalised columns, which allows a degrees-of-freedom correction like that of REML.
        """
        raise NotImplementedError

    @property
    def support(self) -> Support:
        """The values that the response can take."""
        raise NotImplementedError

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        """Return the rows' predictive distribution, given their linear predictors.

        ``family_params`` has the coefficients on which the baseline depends, with a row per draw.
        """
        raise NotImplementedError

    # Its parameters and their units.

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The parameters that can have a part of the formula, starting with the location."""
        return self.model.parameters

    @classmethod
    def intercepts(cls, encoder: Encoder) -> dict[str, bool]:
        """Return, for each parameter, whether its linear predictor has an intercept."""
        parts = encoder.parts
        return {p.name: p.intercept and parts[p.name].intercept for p in encoder.model.parameters}

    def informative(self, rows: Dataset, part: str) -> Dataset:
        """Return the rows, with no weight on those whose likelihood lacks this parameter."""
        return rows

    def unit(self, part: str) -> float:
        """Return the factor from a linear predictor's internal units to the reported ones.

        A family may fit a standardised response, or report effects with the opposite sign.
        """
        return 1.0

    def origin(self, part: str) -> float:
        """Return the reported value of a linear predictor whose internal value is 0."""
        return 0.0

    # What it can predict.

    @classmethod
    def predicts(cls, quantity: str) -> bool:
        """Return whether it can predict a quantity, such as ``mean``, ``density`` or ``cdf``."""
        return cls.quantities is None or quantity in cls.quantities

    def refusal(self, quantity: str) -> str:
        """Return the error message for a quantity that it cannot predict."""
        return f"{self.model.name} has no {quantity}."

    def require(self, quantity: str, needed_for: str = "") -> None:
        """Raise the `refusal` unless it `predicts` the quantity, naming what that is needed for."""
        if not self.predicts(quantity):
            raise ValueError(self.refusal(needed_for or quantity))

    @classmethod
    def has_absolute_risk(cls) -> bool:
        """Return whether it predicts probabilities or means, and not only comparisons of rows."""
        return any(map(cls.predicts, ("cumhazard", "probabilities", "mean")))

    @classmethod
    def has_full_distribution(cls) -> bool:
        """Return whether it models the response's whole cdf, and not only one cause's incidence."""
        return cls.predicts("cdf")

    @classmethod
    def has_row_likelihood(cls) -> bool:
        """Return whether each row has a likelihood of its own, unlike in a partial likelihood."""
        return cls.predicts("density")

    @property
    def largest_count(self) -> float:
        """The largest training response if that is a count, and otherwise 0."""
        return self.support.largest if isinstance(self.support, Counts) else 0.0

    # For likelihoods that are not a plain sum over rows, and for special ways of fitting.

    @classmethod
    def learn_effects(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup | None:
        """Return a setup that estimates the effects without the baseline, if that is better."""
        return None

    def as_fitted(self, rows: Dataset) -> tuple[Dataset, np.ndarray]:
        """Return the rows as the likelihood reads them, and the width that each value is given."""
        return rows, np.ones(len(rows))

    def objective(self, rows: Dataset, independent: RowSum) -> Objective:
        """Return the log-likelihood of all rows together.

        ``independent`` is the sum of the rows' `likelihood`, and holds their design matrices.
        """
        return independent

    def with_expected_information(self, likelihood: Likelihood) -> Likelihood:
        """Return its likelihood with the expected information, if it has that besides another."""
        return likelihood

    def fitted(self, rows: Dataset, objective: Objective, theta: Tensor) -> "Family":
        """Return the family with whatever is estimated after the fit, such as a step baseline."""
        return self

    def coarsened(self, covariance: Tensor) -> tuple["Family", float]:
        """Return the family without what would disclose single rows, for a file that omits them.

        Also returns the relative change that this makes to the standard errors of its curves.
        """
        return self, 0.0

    def partial_likelihood(self, rows: Dataset) -> "Family | None":
        """Return the family whose partial likelihood estimates the same effects, if there is one.

        The effects are the same only if the scale is constant.
        """
        return None

    def for_adam(
        self, setup: Setup, rows: Dataset, seed: torch.Generator
    ) -> tuple[Setup, HiddenWeights]:
        """Return the setup for minibatch training, and any further weights to be trained."""
        return setup, HiddenWeights(torch.zeros(len(rows), dtype=REAL))

    def response_storage(self, subsample: Dataset) -> ResponseStorage:
        """Return how the workers of a Dask fit keep the responses of their partitions."""
        return ResponseStorage(self)

    def response_basis(self, setup: Setup, rows: Dataset) -> ResponseBasis | None:
        """Return the basis for effects that vary with time or with the response, if it has any."""
        return None

    @classmethod
    def varies_by_period(cls, encoder: Encoder) -> bool:
        """Return whether a varying effect is a log hazard ratio for each period of time."""
        return encoder.model.additive_in == "log hazard"

    # What tests and checks need to know.

    @property
    def pearson_dispersion(self) -> bool:
        """Whether inference on the mean uses Pearson's dispersion."""
        return False

    def informative_count(self, counts: dict[str, float]) -> float:
        """Return how many of the counted observations the location is estimated from."""
        return counts["Observations"] - counts.get("Zeros", 0)

    @property
    def scale_in_flow(self) -> bool:
        """Whether the slope of an estimated flow sets the size of a continuous response's noise."""
        return False

    def is_least_squares(self, encoder: Encoder) -> bool:
        """Return whether the response or its log is observed exactly, and has normal errors."""
        return False

    def replacements(self, eta: Predictors) -> dict[str, float]:
        """Return a fixed linear predictor for each parameter that made a fit fail.

        That is one along which the likelihood is unbounded. `boundaries` then has a note on it.
        """
        return {}

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        """Return a note for each parameter that is estimated at the boundary of its range.

        The note names the simpler model to which the fit has reduced.
        """
        return {}

    def parameters_at_boundary(self, restricted: "Family") -> list[str] | None:
        """Return the parameters that must be at a boundary for this family to equal another.

        The list is empty if the two are the same, and None if ``restricted`` is not nested in
        this one. It decides the null distribution of a likelihood-ratio test.
        """
        mine, theirs = (
            (_likelihood_options(each.model), [term.label for term in each.flow_terms])
            for each in (self, restricted)
        )
        return [] if mine == theirs else None

    @property
    def latent_error(self) -> bool:
        """Whether it has an additive error on a latent scale, which can mimic a random effect."""
        return bool(self.model.base)

    @property
    def confounds_row_effects(self) -> bool:
        """Whether a random intercept for each row cannot be told from the latent error.

        In a hazard model it is a frailty, which the assumed proportionality identifies.
        """
        return self.latent_error and self.model.additive_in != "log hazard"

    @property
    def assumes_proportionality(self) -> bool:
        """Whether it assumes proportional hazards, or the same effects at every threshold."""
        return self.model.additive_in == "log hazard" or self.model.outcome == "ordinal"

    @property
    def learns_from_events(self) -> bool:
        """Whether its effective sample size is the number of events, and not of rows."""
        return self.model.additive_in == "log hazard"
