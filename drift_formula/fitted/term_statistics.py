"""The statistics that a fitted model reports for each term."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class TermTest:
    """A term's effective degrees of freedom, and a chi-squared test that the term is zero."""

    edf: float
    statistic: float = math.nan
    df: float = math.nan
    pvalue: float = math.nan


@dataclass(frozen=True)
class Concurvity:
    """How much of a term the other terms of the same linear predictor can reproduce.

    Attributes
    ----------
    worst : float
        The largest share of variance that they reproduce of any shape that the term can take.
    observed : float
        The share that they reproduce of the fitted shape.
    adjusted : float
        The observed share, less what that many columns would explain by chance.
    closest : str
        The label of the term that reproduces most of it alone.
    """

    worst: float
    observed: float
    adjusted: float
    closest: str


@dataclass(frozen=True)
class Contribution:
    """The mean and standard deviation of a term over the training rows, in its part's units."""

    part: str
    mean: float
    sd: float
    concurvity: Concurvity | None = None
