"""What a family says about a fit: the labels of its effects, its notes and its warnings."""

import math
from collections.abc import Callable, Iterator
from typing import ClassVar, NamedTuple

import numpy as np

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.data.dataset import Response
from drift_formula.families.distribution import PredictiveDistribution

CHECKED_ROWS = 2000  # enough to estimate a proportion to within one or two percentage points


class Ratio(NamedTuple):
    """How a coefficient b of the parameter ``part`` becomes a ratio, such as a hazard ratio.

    The ratio is exp(``sign`` * b). If ``divisor`` names a parameter, b is first divided by sigma,
    where log sigma is that parameter's intercept.
    """

    sign: int = 1
    divisor: str = ""
    part: str = "location"


class FitState(NamedTuple):
    """What a family needs to know about a fit in order to check it.

    Attributes
    ----------
    sample : Sample
        The training data.
    predict : callable
        Returns the fitted distributions of the rows that it is given.
    converged : bool
    separated : bool
        Whether separation has sent a coefficient to infinity.
    tied : bool
        Whether the user has already been warned about tied responses.
    """

    sample: Sample
    predict: Callable[[Dataset], PredictiveDistribution]
    converged: bool
    separated: bool
    tied: bool


class Reporting:
    """The part of `Family` that produces text. Nothing here affects an estimate.

    A family must define `description` and `location_effect`. The rest is optional.

    Attributes
    ----------
    collinearity : str
        For a likelihood that compares rows, the explanation of why it can drop columns that are
        not collinear in the data as a whole.
    strata_verb : str
        What ``strata()`` does to the model, for the footnote of a table.
    partial_llf : float, optional
        The log partial likelihood, if that estimated the effects of a full likelihood.
    """

    collinearity: ClassVar[str] = ""
    strata_verb: ClassVar[str] = "stratified"
    partial_llf: float | None = None

    # Labels and notes.

    @property
    def description(self) -> str:
        """The phrase that follows the model's name in the summary."""
        raise NotImplementedError

    def location_effect(self, encoder: Encoder) -> str:
        """Return what the location's coefficients measure, such as "log hazard ratio"."""
        raise NotImplementedError

    def effect_scale(self, encoder: Encoder, part: str) -> str:
        """Return what the coefficients of the parameter named ``part`` measure."""
        if part == "location":
            return self.location_effect(encoder)
        if part in encoder.classes:
            return "effect on the class's linear predictor"
        return {parameter.name: parameter.effect for parameter in encoder.model.parameters}[part]

    def ratios(self, encoder: Encoder) -> dict[str, Ratio]:
        """Return the ratios that the coefficients give for every row, by name."""
        return {}

    def notes(self, encoder: Encoder) -> Iterator[str]:
        """Yield the notes under the summary that explain how to read the coefficients."""
        yield from ()

    def unit_note(self, encoder: Encoder) -> str:
        """Return the note for a model whose scale has terms but no intercept."""
        point = encoder.references["scale"] or "the mean offset"
        return f"Location effects are in units of sigma at the scale's reference point: {point}."

    # Warnings.

    def warnings(self, fit: FitState) -> Iterator[str]:
        """Yield the warnings about a fit that are specific to this family."""
        yield from ()

    @property
    def allows_ties(self) -> bool:
        """Whether it reads tied values as intervals, so that they need no warning."""
        return False

    def advice_on_ties(self, bounds: tuple[float, float] | None) -> str:
        """Return advice to add to the warning about tied responses.

        ``bounds`` is the response's natural range, if the ties are heaped at its ends.
        """
        return ""

    def lack_of_fit_sums(
        self, fitted: Callable[[], PredictiveDistribution], rows: Dataset
    ) -> np.ndarray:
        """Return the sums over these rows that a goodness-of-fit test needs.

        The caller adds them up over partitions and passes them to `lack_of_fit_warnings`.
        ``fitted`` returns the rows' distributions, which are computed only if it is called.
        """
        return np.zeros(0)

    def lack_of_fit_warnings(self, sums: np.ndarray, edf: float) -> Iterator[str]:
        """Yield warnings of lack of fit, given the `lack_of_fit_sums` and the model's edf."""
        yield from ()


def spaced_rows(rows: Dataset) -> Dataset:
    """Return at most `CHECKED_ROWS` evenly spaced rows, for a check that need not see all."""
    return rows.take(slice(None, None, math.ceil(len(rows) / CHECKED_ROWS)))


def natural_range(response: Response) -> tuple[float, float]:
    """Return the narrowest of [0, 1], [0, inf) and the real line that holds the response."""
    if response.lower.min() < 0:
        return -math.inf, math.inf
    return 0.0, 1.0 if response.upper.max() <= 1 else math.inf
