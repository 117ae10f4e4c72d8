"""The option ``zero=``, as classes that are mixed into the family that it modifies."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.data.columns import name_rows
from drift_formula.data.dataset import Response
from drift_formula.distributions.support import NonNegative, Support
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.row_sum import Likelihood, Predictors
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family, HiddenWeights, Setup
from drift_formula.families.parametric.family import Parametric
from drift_formula.families.reporting import FitState, Ratio
from drift_formula.families.response_storage import ResponseStorage, Ties
from drift_formula.families.transformation.family import Transformation
from drift_formula.families.zeros.distribution import Hurdle, ZeroInflated, ZeroModified
from drift_formula.families.zeros.likelihood import (
    HurdleLikelihood,
    ZeroInflatedLikelihood,
    ZeroTruncatedLikelihood,
)
from drift_formula.terms.term import FlowTerm

_NO_ZEROS = 1e-3  # the parameter zero is a probability below this in every row
# The share of its weight with which a zero's stand-in affects the bins of a positive response.
_STAND_IN_WEIGHT = 1e-9
# The dispersion at which a truncated negative binomial is a logarithmic series to four digits.
_ENDLESS_DISPERSION = 1e4


class WithZeros(Family):
    """What zero inflation and a hurdle share.

    Attributes
    ----------
    modifies : type
        The family into which it is mixed.
    predictive : type
    """

    modifies: ClassVar[type[Family]]
    predictive: ClassVar[type[ZeroModified]]

    @property
    def no_zeros(self) -> str:
        """The summary's note on a fit in which the parameter ``zero`` has gone to 0."""
        raise NotImplementedError

    @property
    def overdispersion_remedy(self) -> str:
        return f'Use negbin(zero="{self.model.zero}").'

    @cached_property
    def plain(self) -> Any:
        """The same family without the option."""
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        return self.modifies(**values | {"model": replace(self.model, zero=None)})

    @classmethod
    def intercepts(cls, encoder: Encoder) -> dict[str, bool]:
        return super().intercepts(encoder) | {"zero": True}

    def distribution(
        self, rows: Dataset, predictors: Predictors, family_params: Tensor
    ) -> PredictiveDistribution:
        return self.predictive.around(self.plain.distribution(rows, predictors, family_params))

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        found = super().boundaries(eta).items()
        notes = {name: f"Apart from the zeros: {note}" for name, note in found}
        return notes | ({} if eta["zero"].max().sigmoid() > _NO_ZEROS else {"zero": self.no_zeros})

    def notes(self, encoder: Encoder) -> Iterator[str]:
        """Add notes on formulas that may not say what was meant."""
        yield from super().notes(encoder)
        parts = encoder.formula.parts
        if "scale" in parts and "zero" not in parts:
            yield (
                "The second part of the formula models the scale, and the parameter zero is "
                "constant. To give it terms, write them after zero =."
            )
        networks = [
            any(spec.traits.takes_arrays for spec in encoder.parts[name].special)
            for name in ("location", "zero")
        ]
        if any(networks) and not all(networks):
            yield (
                "A network adjusts only the terms of its own part. If its inputs affect both the "
                "zeros and the other values, write it in both the location and the zero part."
            )

    def warnings(self, fit: FitState) -> Iterator[str]:
        """Add the reason why a factor with a level of only zeros loses a column."""
        yield from super().warnings(fit)
        rows, encoder = fit.sample.rows, fit.sample.encoder
        counted = self.informative(rows, "location").weights > 0
        for label, codes in _factors(rows, [p for p in encoder.parts if p != "zero"]).items():
            if len(empty := np.flatnonzero(~np.isin(codes, codes[counted]))):
                yield (
                    f"{encoder.formula.response.label} is 0 throughout a level of {label}, as in "
                    f"{name_rows(rows.index, rows.kept[empty])}. The positive values say nothing "
                    f"of that level, so one column of {label} is dropped from their model. If it "
                    "is the reference level, the dropped one takes its place. Merge sparse levels, "
                    "or shrink them with re()."
                )


def _factors(rows: Dataset, parts: list[str]) -> dict[str, np.ndarray]:
    """Return each row's level of the factors that are linear terms of these parts."""
    blocks = (block for part in parts for block in rows.linear[part])
    return {block.label: block.codes for block in blocks if block.codes is not None}


def _share_of_zeros(rows: Dataset) -> float:
    return float(np.average(rows.outcomes.value == 0, weights=rows.weights))


def _starting_at(setup: Setup, probability: float) -> Setup:
    """Return the setup with this probability as the start of ``zero``, kept inside its range."""
    share = max(probability, 0.01)
    return replace(setup, intercepts=setup.intercepts | {"zero": math.log(share / (1 - share))})


@dataclass(frozen=True)
class InflatedCounts(WithZeros, Parametric):
    """A count family with extra zeros."""

    modifies: ClassVar = Parametric
    predictive: ClassVar = ZeroInflated
    no_zeros: ClassVar = (
        "The counts show no extra zeros, so this is the fit without zero inflation."
    )

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        """Start with half of the zeros as extra ones, well inside the range on either side."""
        extra = max(_share_of_zeros(sample.rows) / 2, 0.01)
        setup = _starting_at(super().learn(sample, flow_terms), extra)
        setup.intercepts["location"] -= math.log(1 - extra)
        return setup

    def informative(self, rows: Dataset, part: str) -> Dataset:
        """The zero part takes a level of only zeros for extra ones, so its counts are unknown."""
        weights, positive = rows.weights, rows.outcomes.value > 0
        for codes in () if part == "zero" else _factors(rows, ["zero"]).values():
            weights = weights * np.isin(codes, codes[positive])
        return replace(rows, weights=weights)

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        zeros = replace(rows, response=Response.uncensored(np.zeros(len(rows))))
        inner, at_zero = map(self.plain.likelihood, (rows, zeros))
        return ZeroInflatedLikelihood(inner, at_zero, _is_zero(rows))

    def parameters_at_boundary(self, restricted: Family) -> list[str] | None:
        if restricted.model.zero:
            return super().parameters_at_boundary(restricted)
        found = self.plain.parameters_at_boundary(restricted)
        return None if found is None else [*found, "zero"]

    @property
    def description(self) -> str:
        return f"zero-inflated {super().description}"


def _is_zero(rows: Dataset) -> Tensor:
    return torch.from_numpy(rows.outcomes.value == 0)


def _with_stand_ins(rows: Dataset) -> Dataset:
    """Return the rows with each zero as an unknown value, at which a density is evaluated at 1."""
    response, zero = rows.outcomes, rows.outcomes.value == 0
    upper, value = np.where(zero, np.inf, response.upper), np.where(zero, 1.0, response.value)
    weights = np.where(zero, _STAND_IN_WEIGHT * rows.weights, rows.weights)
    return replace(rows, weights=weights, response=replace(response, upper=upper, value=value))


class WithHurdle(WithZeros):
    """A logistic regression for the zeros, and the family for the positive rows alone."""

    predictive: ClassVar = Hurdle

    @property
    def no_zeros(self) -> str:
        simpler = "zero-truncated " * self.support.discrete + self.model.name
        return f"The response has no zeros, so this is the fit of {simpler}."

    @classmethod
    def learn(cls, sample: Sample, flow_terms: tuple[FlowTerm, ...]) -> Setup:
        positive = sample.rows.take(np.flatnonzero(sample.rows.outcomes.value))
        setup = super().learn(replace(sample, rows=positive), flow_terms)
        return _starting_at(setup, _share_of_zeros(sample.rows))

    def origin(self, part: str) -> float:
        return 0.0 if part == "zero" else super().origin(part)

    def informative(self, rows: Dataset, part: str) -> Dataset:
        if part == "zero":
            return rows
        return replace(rows, weights=rows.weights * (rows.outcomes.value > 0))

    def absorbed_columns(self, rows: Dataset, part: str = "location") -> list[Columns]:
        return [] if part == "zero" else super().absorbed_columns(rows)

    def likelihood(self, rows: Dataset, flexible: bool = False, share: float = 1.0) -> Likelihood:
        positive = self.plain.likelihood(_with_stand_ins(rows), flexible, share)
        if self.support.discrete:
            positive = ZeroTruncatedLikelihood(self.plain.formulas, positive)
        return HurdleLikelihood(positive, _is_zero(rows))

    @property
    def support(self) -> Support:
        return self.plain.support if self.plain.support.discrete else NonNegative()

    @property
    def description(self) -> str:
        truncated = "zero-truncated " * self.support.discrete
        return f"logistic hurdle, then {truncated}{super().description}"

    def location_effect(self, encoder: Encoder) -> str:
        where = "before truncation" if self.support.discrete else "if positive"
        return f"{super().location_effect(encoder)}, {where}"

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        of_zero = {"zero odds ratio": Ratio(part="zero")}
        return super().ratios(encoder) | (of_zero if encoder.parts["zero"].labels else {})


@dataclass(frozen=True)
class ParametricHurdle(WithHurdle, Parametric):
    modifies: ClassVar = Parametric

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        found = super().boundaries(eta)
        dispersed = self.support.discrete and "scale" in eta
        if dispersed and eta["scale"].min() > math.log(_ENDLESS_DISPERSION):
            found["scale"] = (
                "The positive counts are so skewed that alpha is infinite and the Intercept is "
                "minus infinity. They then follow the logarithmic series distribution, in which "
                "only the sum of the two intercepts is estimated, and has the Intercept's standard "
                "error. The other coefficients and the predictions hold."
            )
        return found

    def lack_of_fit_sums(
        self, fitted: Callable[[], PredictiveDistribution], rows: Dataset
    ) -> np.ndarray:
        """The zeros cannot be overdispersed, and would only dilute the test."""

        def positive() -> PredictiveDistribution:
            found = fitted()
            assert isinstance(found, Hurdle)
            return found.given_positive()

        return super().lack_of_fit_sums(positive, self.informative(rows, "location"))


@dataclass(frozen=True)
class TransformationHurdle(WithHurdle, Transformation):  # type: ignore[misc]
    modifies: ClassVar = Transformation

    @property
    def response_flow(self) -> Any:
        """No effect can vary along the flow, which leaves out the zeros."""
        return None

    def designs(self, rows: Dataset, exact: bool = False) -> dict[str, DesignMatrix]:
        return super().designs(_with_stand_ins(rows), exact)

    def for_adam(
        self, setup: Setup, rows: Dataset, seed: torch.Generator
    ) -> tuple[Setup, HiddenWeights]:
        found, hidden = super().for_adam(setup, _with_stand_ins(rows), seed)
        return replace(found, intercepts=setup.intercepts), hidden

    def response_storage(self, subsample: Dataset) -> Any:
        return HurdleStorage(self, self.plain.response_storage(_with_stand_ins(subsample)))

    def watched(
        self,
        distribution: PredictiveDistribution,
        rows: Dataset,
        family_params: Tensor,
        span: slice,
        tape: Tape,
    ) -> PredictiveDistribution:
        assert isinstance(distribution, Hurdle)
        return Hurdle.around(super().watched(distribution.inner, rows, family_params, span, tape))

    def notes(self, encoder: Encoder) -> Iterator[str]:
        yield from super().notes(encoder)
        yield self.parameters[-1].note

    def advice_on_ties(self, bounds: tuple[float, float] | None) -> str:
        return ""


@dataclass(frozen=True)
class HurdleStorage(ResponseStorage):
    """Keeps which rows are zero, beside what the family stores of ``positive`` responses."""

    positive: ResponseStorage

    @property
    def basis_by_row(self) -> bool:
        return self.positive.basis_by_row

    def store(self, rows: Dataset) -> tuple[Any, np.ndarray | None]:
        stored, sums = self.positive.store(_with_stand_ins(rows))
        return (stored, _is_zero(rows)), sums

    def for_all_rows(
        self, sums: np.ndarray | None, likelihood: Likelihood, ties: Ties | None
    ) -> "HurdleStorage":
        assert isinstance(likelihood, HurdleLikelihood)
        return replace(self, positive=self.positive.for_all_rows(sums, likelihood.positive, ties))

    def restore(self, stored: Any) -> tuple[Likelihood, dict[str, DesignMatrix]]:
        likelihood, designs = self.positive.restore(stored[0])
        return HurdleLikelihood(likelihood, stored[1]), designs
