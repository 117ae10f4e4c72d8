"""What results hold apart from the training rows."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from drift_formula.data import Encoder
from drift_formula.fitting.fit import Fit
from drift_formula.inference.significance import TermTest
from drift_formula.inference.views import TermView


def cluster_columns(groups: Any) -> tuple[Any, ...]:
    """The option ``groups`` as a tuple."""
    if isinstance(groups, list | tuple):
        return tuple(groups)
    return () if groups is None else (groups,)


@dataclass(frozen=True)
class State:
    """``counts`` has the weight of each kind of row, and ``history`` Adam's two losses by epoch.

    ``errors`` names the covariance. ``cautions`` are the fit's warnings, which the summary repeats.
    """

    fit: Fit
    encoder: Encoder
    views: dict[str, TermView]
    tests: dict[str, TermTest]
    counts: dict[str, float]
    fingerprints: dict[str, float]
    options: dict[str, Any]
    errors: str
    history: np.ndarray | None
    cautions: tuple[str, ...]

    @property
    def open_ends(self) -> tuple[bool, bool]:
        return self.counts["Left-censored"] > 0, self.counts["Right-censored"] > 0

    @property
    def edf(self) -> float:
        """Of the whole model. A network counts for its optimism, which Adam leaves unknown."""
        fit, total = self.fit, float(self.fit.edf.sum())
        for placed in fit.layout:
            if fit.is_trained(placed.term):
                total += (placed.term.optimism - 1) * float(fit.edf[placed.span].sum())
        return total

    @property
    def networks(self) -> list[str]:
        """The terms that inference takes as given."""
        return [label for label, p in self.fit.by_label().items() if self.fit.is_trained(p[0].term)]
