"""What a family of distributions owns. Nothing above this layer knows which one it has."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from operator import attrgetter
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.distributions.parameters import Parameter
from drift_formula.distributions.support import Support
from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import REAL
from drift_formula.engine.objective import Objective
from drift_formula.engine.optimise.monotone import Monotone
from drift_formula.engine.optimise.penalty import STIFFEST
from drift_formula.engine.row_sum import Likelihood, Predictors, RowSum
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.flows.response_basis import ResponseBasis
from drift_formula.formula.models import ModelSpec
from drift_formula.storage.forms import Form
from drift_formula.terms.term import FlowTerm


class Ratio(NamedTuple):
    """exp(``sign`` times a location coefficient), which is first divided by sigma if ``latent``."""

    sign: int = 1
    latent: bool = False


@dataclass(frozen=True)
class Setup:
    """A family learnt from the training rows, and what only its fit needs.

    ``start`` and ``penalties`` are those of its own parameters, whose smoothing stays under
    ``ceiling``. ``intercepts`` has a start for any part's intercept that is far from 0.
    """

    family: "Family"
    start: Tensor = field(default_factory=lambda: torch.zeros(0, dtype=REAL))
    penalties: Tensor = field(default_factory=lambda: torch.zeros(0, 0, dtype=REAL))
    ceiling: float = STIFFEST
    intercepts: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Hidden:
    """A family's hidden weights under minibatch training, of which some must stay ``positive``.

    ``predictors`` gives those that they change, from the own parameters and some rows' positions.
    ``constant`` is what each row's log-likelihood has beyond the `Likelihood`.
    """

    constant: Tensor
    tensors: tuple[Tensor, ...] = ()
    positive: tuple[Tensor, ...] = ()
    predictors: Callable[[Tensor, Tensor], Predictors] = lambda own, rows: {}


class FitState(NamedTuple):
    """What a family needs to know of a fit to check it.

    ``predict`` gives some rows' distributions. ``tied`` says that ties have been warned of.
    """

    sample: Sample
    predict: Callable[[Dataset], PredictiveDistribution]
    converged: bool
    separated: bool
    tied: bool


@dataclass(frozen=True)
class Family:
    """A likelihood in the linear predictors of its `parameters`, and any coefficients of its own.

    The defaults are those of a family that has no coefficients of its own.

    Attributes
    ----------
    saved : dict
        The form in a model file of each field that a subclass adds.
    follows : str
        Whose coefficients its distributions depend on, beside the linear predictors.
    needs_sandwich : bool
        Whether it maximises a weighted likelihood, whose curvature gives no standard errors.
    quantities : tuple of str, optional
        All that it can predict of a row, if that is less than the whole distribution.
    default_quantity : str
        What ``predict`` gives by default, unless the kind of response decides that.
    collinearity : str
        Why columns may be dropped that are not collinear over all rows, for the warning.
    strata_verb : str
        What ``strata`` does, for the footnote of a table.
    """

    saved: ClassVar[dict[str, Form]] = {}
    follows: ClassVar[str] = FAMILY_PARAMS
    needs_sandwich: ClassVar[bool] = False
    quantities: ClassVar[tuple[str, ...] | None] = None
    default_quantity: ClassVar[str] = ""
    collinearity: ClassVar[str] = ""
    strata_verb: ClassVar[str] = "stratified"
    model: ModelSpec

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        return self.model.parameters

    @classmethod
    def predicts(cls, quantity: str) -> bool:
        """Whether it can predict this of a row, such as its ``mean``, ``density`` or ``cdf``."""
        return cls.quantities is None or quantity in cls.quantities

    def refusal(self, quantity: str) -> str:
        """Why it cannot predict this, with what to ask for instead."""
        return f"{self.model.name} has no {quantity}."

    # Before the fit.

    @classmethod
    def intercepts(cls, encoder: Encoder) -> dict[str, bool]:
        """Which parameters have an intercept."""
        parts = encoder.parts
        return {p.name: p.intercept and parts[p.name].intercept for p in encoder.model.parameters}

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        raise NotImplementedError

    def for_adam(self, setup: Setup, rows: Dataset, seed: torch.Generator) -> tuple[Setup, Hidden]:
        """The family as minibatch training takes it."""
        return setup, Hidden(torch.zeros(len(rows), dtype=REAL))

    def response_basis(self, setup: Setup, rows: Dataset) -> ResponseBasis | None:
        """The functions of the response along which an effect may vary."""
        return None

    # The likelihood.

    def objective(self, rows: Dataset, independent: RowSum) -> Objective:
        """That of all rows, given their designs and each one's `likelihood`."""
        return independent

    def fitted(self, rows: Dataset, objective: Objective, theta: Tensor) -> "Family":
        """With what it can estimate only once the parameters are known."""
        return self

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        """``flexible`` says that the scale has penalised terms, and ``share`` is that of the rows
        which the location's unpenalised columns leave to estimate the own parameters."""
        raise NotImplementedError

    def partial_likelihood(self, rows: Dataset) -> "Family | None":
        """The family whose partial likelihood has the same effects at a constant scale, if any."""
        return None

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        """For each parameter on its boundary in all rows, a note naming the simpler model."""
        return {}

    def parameters_at_boundary(self, restricted: "Family") -> list[str] | None:
        """The parameters that are on their boundary where this family becomes the restricted one.

        The list is empty if the two are the same, and None if this one does not contain the other.
        """
        fields = (
            "family",
            "distribution",
            "base",
            "outcome",
            "flow",
            "order",
            "units",
            "support",
            "ties",
        )
        mine, theirs = (
            (attrgetter(*fields)(each.model), [term.label for term in each.varies_with])
            for each in (self, restricted)
        )
        return [] if mine == theirs else None

    @property
    def latent_error(self) -> bool:
        """Whether the response has an additive error on a latent scale, as a random effect is."""
        return bool(self.model.base)

    @property
    def smooth_baseline(self) -> bool:
        """Whether it smooths a baseline hazard, of which its effects ought to be independent."""
        return False

    @property
    def learns_from_events(self) -> bool:
        """Whether its effective sample size is the number of events, and not of rows."""
        return self.model.additive_in == "log hazard"

    def designs(self, rows: Dataset) -> dict[str, DesignMatrix]:
        """The design of each predictor that the own parameters give."""
        return {}

    def constants(self, rows: Dataset) -> list[Columns]:
        """The columns that the own parameters imply, for which a part has no need."""
        return []

    @property
    def transform(self) -> Monotone:
        """From the own parameters to the weights of their designs."""
        return Monotone.free(0)

    @property
    def holds_intercept(self) -> bool:
        """Whether the own parameters stand in for the intercepts."""
        return False

    @property
    def varies_with(self) -> tuple[FlowTerm, ...]:
        """The terms along which the own parameters change."""
        return ()

    def unit(self, part: str) -> float:
        """An effect in the data's units, over the engine's."""
        return 1.0

    def origin(self, part: str) -> float:
        """The part's value in the data's units, where the engine's is 0."""
        return 0.0

    # The fitted distribution.

    @property
    def support(self) -> Support:
        raise NotImplementedError

    def conditional(
        self, rows: Dataset, predictors: Predictors, own: Tensor
    ) -> PredictiveDistribution:
        """``own`` has the coefficients that it ``follows``, with a row per draw."""
        raise NotImplementedError

    def perturbed(self, own: Tensor, steps: Tensor) -> Tensor:
        """Own parameters that follow these steps to first order."""
        return own + steps

    def watched(
        self,
        conditional: PredictiveDistribution,
        rows: Dataset,
        own: Tensor,
        span: slice,
        tape: Tape,
    ) -> PredictiveDistribution:
        """The conditional, with its dependence on ``own``, which lie in this span, on the tape."""
        return conditional

    def cut_points(self, levels: tuple[str, ...]) -> tuple[list[str], Tensor] | None:
        """The names of any thresholds, and the matrix that gives them from the own weights."""
        return None

    # In words.

    @property
    def description(self) -> str:
        raise NotImplementedError

    def location_effect(self, encoder: Encoder) -> str:
        """What the location's effects are measured in."""
        raise NotImplementedError

    def effect_scale(self, encoder: Encoder, part: str) -> str:
        """What the effects on any parameter are measured in."""
        effects = {parameter.name: parameter.effect for parameter in self.parameters}
        return self.location_effect(encoder) if part == "location" else effects[part]

    def unit_note(self, encoder: Encoder) -> str:
        """For a scale that has terms but no intercept."""
        point = encoder.reference("scale") or "the mean offset"
        return f"Location effects are in units of sigma at the scale's reference point: {point}."

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        """The ratios that are the same for all rows."""
        return {}

    def notes(self, encoder: Encoder) -> Iterator[str]:
        """How to read the coefficients."""
        yield from ()

    def cautions(self, fit: FitState) -> Iterator[str]:
        """Warnings that are particular to this family."""
        yield from ()

    def advice_on_ties(self, bounds: tuple[float, float] | None) -> str:
        """What to do about tied responses, which may be heaped on these bounds."""
        return ""

    def misfit(self, fitted: Callable[[], PredictiveDistribution], rows: Dataset) -> np.ndarray:
        """Sums over the rows, for `misfit_cautions`."""
        return np.zeros(0)

    def misfit_cautions(self, sums: np.ndarray, edf: float) -> Iterator[str]:
        """Where the rows depart from what the family allows."""
        yield from ()
