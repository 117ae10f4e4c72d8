"""What a fit by Firth's penalised likelihood keeps besides its estimates."""

from dataclasses import dataclass

from drift_formula.engine.optimise.profile import Profile
from drift_formula.fitted.lazy import Lazy


@dataclass(frozen=True)
class BiasReduction:
    """The record of Firth's bias reduction.

    Attributes
    ----------
    parts : tuple of str
        The parts whose unpenalised coefficients got the penalty.
    separated : tuple of str
        The terms that separate the data, if any do.
    shortfall : float
        How far the log-likelihood at the estimates lies below its supremum.
    profiles : Lazy dict of Profile
        The profile penalised likelihoods of the coefficients, by name.
    """

    parts: tuple[str, ...]
    separated: tuple[str, ...]
    shortfall: float
    profiles: Lazy[dict[str, Profile]]
