"""What results hold apart from the training rows."""

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import full_label
from drift_formula.fitting.cause_fits import CauseFits
from drift_formula.fitting.fit import Fit, Predictive
from drift_formula.inference.concurvity import Concurvity
from drift_formula.inference.significance import TermTest
from drift_formula.inference.views import TermView


def cluster_columns(groups: Any) -> tuple[Any, ...]:
    """The option ``groups`` as a tuple."""
    if isinstance(groups, list | tuple):
        return tuple(groups)
    return () if groups is None else (groups,)


@dataclass(frozen=True)
class Contribution:
    """A term's ``mean`` and ``sd`` over the training rows, in the units of its part."""

    part: str
    mean: float
    sd: float
    concurvity: Concurvity | None = None


@dataclass(frozen=True)
class State:
    """``counts`` has the weight of each kind of row, and ``history`` Adam's two losses by epoch.

    ``errors`` names the covariance. ``cautions`` are the fit's warnings, which the summary repeats.
    ``design_df`` is a survey's sampling units less its strata, and ``clusters`` the fewest that any
    column of them has. ``limit_cautions`` are for whoever asks for the limits of a distribution.
    The terms' ``contributions`` wait until they are needed.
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
    design_df: int | None = field(default=None, kw_only=True)
    clusters: int | None = field(default=None, kw_only=True)
    limit_cautions: tuple[str, ...] = field(default=(), kw_only=True)
    contributions: dict[str, Contribution] | None = field(default=None, kw_only=True)

    @property
    def open_ends(self) -> tuple[bool, bool]:
        return self.counts["Left-censored"] > 0, self.counts["Right-censored"] > 0

    @property
    def parts(self) -> dict[str, "State"]:
        """The state of each fit, under the prefix of its names."""
        return {"": self}

    @property
    def predictive(self) -> Predictive:
        return self.fit

    @property
    def integration(self) -> float:
        """The marginal log-likelihood less that given the random effects, or NaN if it has none."""
        if any(p.term.random and not p.term.integrated for p in self.fit.layout):
            return math.nan
        return sum(each.fit.groups.integration for each in self.parts.values() if each.fit.groups)

    @property
    def design_columns(self) -> tuple[str | None, ...]:
        """Those that the options of the fit name."""
        return (*cluster_columns(self.options["groups"]), self.options.get("strata"))

    @property
    def edf(self) -> float:
        """Of the whole model. A network counts for its optimism, which Adam leaves unknown."""
        fit, total = self.fit, float(self.fit.edf.sum())
        for placed in fit.layout:
            if fit.is_trained(placed.term):
                total += (placed.term.optimism - 1) * float(fit.edf[placed.span.start])
        return total

    @property
    def networks(self) -> list[str]:
        """The terms that inference takes as given."""
        return [label for label, p in self.fit.by_label().items() if self.fit.is_trained(p[0].term)]

    @property
    def found(self) -> list[str]:
        """The terms that a search chose."""
        written = {full_label(p, x) for p, part in self.encoder.parts.items() for x in part.labels}
        each = ((prefix, x) for prefix, state in self.parts.items() for x in state.views)
        return [prefix + label for prefix, label in each if label not in written]


def of_cause(prefix: str, sentence: str) -> str:
    return f"Cause {prefix} {sentence}" if prefix else sentence


@dataclass(frozen=True)
class CausesState(State):
    """Of a fit for each cause. ``fit``, ``views`` and ``history`` are the first cause's.

    ``covariance`` is that of all their parameters.
    """

    causes: dict[str, State]
    covariance: Tensor

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        causes: dict[str, State],
        covariance: Tensor,
        counts: dict[str, float],
    ) -> "CausesState":
        each = [(f"{cause}:", state) for cause, state in causes.items()]
        shared = set.intersection(*(set(state.cautions) for state in causes.values()))
        cautions = (
            c if c in shared else of_cause(p, c) for p, state in each for c in state.cautions
        )
        joined: dict[str, Any] = {
            "encoder": encoder,
            "counts": counts,
            "tests": {p + label: test for p, state in each for label, test in state.tests.items()},
            "cautions": tuple(dict.fromkeys(cautions)),
            "limit_cautions": max(state.limit_cautions for state in causes.values()),
        }
        return cls(**vars(each[0][1]) | joined, causes=causes, covariance=covariance)

    @property
    def parts(self) -> dict[str, State]:
        return {f"{cause}:": state for cause, state in self.causes.items()}

    @property
    def predictive(self) -> Predictive:
        return CauseFits(tuple(state.fit for state in self.causes.values()), self.covariance)

    @property
    def edf(self) -> float:
        return sum(state.edf for state in self.causes.values())
