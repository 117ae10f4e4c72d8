"""The fitted model: everything that a fit estimated, and what is needed to report it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch import Tensor

from drift_formula.data import Dataset, Sample
from drift_formula.engine.design.layout import IndexedTerm, Layout, full_label
from drift_formula.engine.tape import Tape
from drift_formula.exceptions import DataWarning, warn
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.family import Family
from drift_formula.fitted import predictive
from drift_formula.fitted.aliasing import Alias
from drift_formula.fitted.base import BaseFittedModel
from drift_formula.fitted.bias_reduction import BiasReduction
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitted.group_effects import GroupEffects, by_factor, columns_of, groupings_of
from drift_formula.fitted.lazy import Lazy, evaluated
from drift_formula.fitted.views import viewed_terms
from drift_formula.terms.joint import Joint
from drift_formula.terms.linear import Intercept
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Term


@dataclass(frozen=True)
class TermTest:
    """A term's effective degrees of freedom, and a test that it is zero: F, or chi-squared.

    A linear term that an interaction contains also has the ``effects`` that are tested, which are
    its coefficients without that interaction, and their ``covariance``.
    """

    edf: float
    statistic: float = math.nan
    df: float = math.nan
    pvalue: float = math.nan
    df_denom: float = math.inf
    effects: np.ndarray | None = field(default=None, compare=False)
    covariance: np.ndarray | None = field(default=None, compare=False)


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


@dataclass(frozen=True, eq=False, kw_only=True)
class FittedModel(BaseFittedModel):
    """A fitted distributional regression. Its tensors have an entry per coefficient of `layout`.

    Attributes
    ----------
    family : Family
        The response distribution, with what it learnt from the training rows.
    predictors : dict of Predictor
        The terms of each parameter's linear predictor.
    theta, covariance : Tensor
        The coefficients on the engine's standardised scale, and the covariance to report.
    precision, edf : Tensor
        Each coefficient's penalty, as a prior precision, and its effective degrees of freedom.
    prior_sd : Tensor
        The standard deviation from which a penalised random term draws a new level's effect.
    active, separated : Tensor
        Whether a coefficient was estimated (is not aliased), and whether its estimate is infinite.
    aliases : dict of Alias
        For each linear predictor that lost collinear columns, the collinearity.
    ranges : dict
        For some linear predictors, the interval to which predictions are clipped.
    groups : GroupEffects, optional
        The predicted effects of the random terms that were integrated out.
    joint : Joint, optional
        The formula's ``joint`` term, unless the other terms left it nothing to learn.
    new_groups_at_mean : bool
        Whether a new group gets the effect 0, where it is otherwise integrated over.
    testing_df : float
        The expected likelihood ratio statistic of all terms, if none of them had an effect.
    method, steps, failure
        The optimiser, its number of steps, and why it stopped short, if it did.
    history : ndarray, optional
        The training and validation loss of each epoch of Adam.
    infinite_thresholds : tuple of str
        The thresholds whose estimates are infinite.
    boundaries : dict
        A note for each parameter that is on the boundary of its range in all rows.
    covariance_label : str
        The kind of standard errors, in words.
    df : DegreesOfFreedom
        The degrees of freedom of all tests and confidence intervals.
    design_df, clusters : int, optional
        A survey's degrees of freedom, only in formats 1 and 2, and the fewest clusters of a column.
    counts : dict
        The total weight of each kind of observation, such as events and right-censored ones.
    warnings, interval_warnings : tuple of str
        The warnings of the fit, and those given with confidence intervals of predictions.
    tests, contributions : Lazy dict
        Each term's test and its variation over the training rows. A model that was loaded without
        either its contributions or its rows has None for them.
    fingerprints : Lazy dict
        Checksums by which a likelihood ratio test knows that two fits had the same rows.
    llf : float, optional
        The log-likelihood, where it is stored because the training rows may be absent.
    llf_shortfall : float
        How far below its maximum the log-likelihood lies at a sigma that is estimated by REML.
    partitions : Dask frame, optional
        The training rows of a fit on Dask.
    """

    family: Family
    predictors: dict[str, Predictor]
    theta: Tensor
    covariance: Tensor
    precision: Tensor
    edf: Tensor
    prior_sd: Tensor
    active: Tensor
    separated: Tensor
    aliases: dict[str, Alias]
    ranges: dict[str, tuple[float, float]]
    groups: GroupEffects | None = None
    joint: Joint | None = None
    new_groups_at_mean: bool = False
    testing_df: float
    method: str
    steps: int
    failure: str
    history: np.ndarray | None = None
    infinite_thresholds: tuple[str, ...] = ()
    boundaries: dict[str, str] = field(default_factory=dict)
    firth: BiasReduction | None = None
    covariance_label: str = ""
    df: DegreesOfFreedom = field(default_factory=DegreesOfFreedom)
    design_df: int | None = None
    clusters: int | None = None
    counts: dict[str, float] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    interval_warnings: tuple[str, ...] = ()
    tests: Lazy[dict[str, TermTest]] = field(default_factory=lambda: Lazy(dict))
    contributions: Lazy[dict[str, Contribution] | None] = field(
        default_factory=lambda: evaluated(None)
    )
    fingerprints: Lazy[dict[str, float]] = field(default_factory=lambda: Lazy(dict))
    llf: float | None = None
    llf_shortfall: float = 0.0
    partitions: Any = None

    # The terms.

    @cached_property
    def layout(self) -> Layout[Term]:
        """Where each term's coefficients lie in ``theta``."""
        terms = {part: predictor.terms for part, predictor in self.predictors.items()}
        return Layout(terms, len(self.family.transform.positive))

    @property
    def parts(self) -> dict[str, "FittedModel"]:
        """The model of each competing cause under the prefix of its names, or else this one."""
        return {"": self}

    def by_label(self) -> dict[str, list[IndexedTerm[Term]]]:
        """Return the terms other than intercepts. One with ``by=`` has an entry for each level."""
        grouped: dict[str, list[IndexedTerm[Term]]] = {}
        for placed in self.layout:
            if not isinstance(placed.term, Intercept):
                grouped.setdefault(placed.label, []).append(placed)
        return grouped

    def is_trained(self, term: Term) -> bool:
        """Return whether the term was trained by gradient steps, and so has no standard error."""
        return term.trained or (self.method == "adam" and term.curved)

    @property
    def networks(self) -> list[str]:
        """The labels of the trained terms, which inference treats as known."""
        return [label for label, p in self.by_label().items() if self.is_trained(p[0].term)]

    @property
    def selected_terms(self) -> list[str]:
        """The labels of the terms that a search chose."""
        written = {full_label(p, x) for p, part in self.encoder.parts.items() for x in part.labels}
        return [
            label for label in viewed_terms(self.encoder, self.predictors) if label not in written
        ]

    def effect_scale(self, part: str) -> str:
        """Return in words what the effects on a parameter are measured in."""
        return self.family.effect_scale(self.encoder, part)

    # Summaries of the whole model.

    @property
    def total_edf(self) -> float:
        """The effective degrees of freedom. A network counts for its optimism, NaN after Adam."""
        total = float(self.edf.sum()) + (self.joint.edf if self.joint else 0.0)
        for placed in self.layout:
            if self.is_trained(placed.term):
                total += (placed.term.optimism - 1) * float(self.edf[placed.span.start])
        return total

    def residual_df(self, count: float) -> float:
        """Return the number of observations less the location's fixed degrees of freedom."""
        fixed = (p for p in self.layout if p.part == "location" and not p.term.integrated)
        spent = sum(float(self.edf[p.span].sum()) for p in fixed)
        return count - spent - self.family.absorbs_intercept

    @property
    def marginal_minus_conditional(self) -> float:
        """The marginal less the conditional log-likelihood, or NaN if there is no marginal one."""
        if any(p.term.random and not p.term.integrated for p in self.layout):
            return math.nan
        return sum(p.groups.marginal_minus_conditional for p in self.parts.values() if p.groups)

    @property
    def open_ends(self) -> tuple[bool, bool]:
        """Whether any training row was left-censored, and whether any was right-censored."""
        return self.counts["Left-censored"] > 0, self.counts["Right-censored"] > 0

    # Random effects.

    def new_groups(self, rows: Dataset) -> list[tuple[IndexedTerm[Term], Tensor]]:
        """Return each penalised random term that meets a new level, and a mask of those rows."""
        marked = ((placed, placed.term.unseen(rows)) for placed in self.layout)
        return [(placed, unseen) for placed, unseen in marked if unseen.any()]

    def warn_of_new_groups(self, rows: Dataset, uncertainty: bool) -> None:
        """Warn if a prediction takes the effect of a new level as 0."""
        if uncertainty:
            return
        if labels := ", ".join(p.label for p, _ in self.new_groups(rows) if p.term.random):
            warn(
                f"Some rows have a level of {labels} that the fit did not see, whose effect is "
                "taken as 0, so their spread is too small. Pass uncertainty=True to average "
                "over the effects that a new group may have.",
                DataWarning,
            )

    def effect_places(self, placed: IndexedTerm[Term]) -> np.ndarray:
        """Return the positions of a term's random effects among all, as (levels, effects)."""
        start = 0
        for terms in by_factor(self.layout):
            levels, size = terms[0].term.levels, sum(len(p.term.names) for p in terms)
            for other, term_columns in columns_of(terms):
                if other.span == placed.span:
                    places = np.arange(start, start + levels * size).reshape(levels, size)
                    return places[:, term_columns]
            start += levels * size
        raise LookupError(placed.label)

    def with_drawn_groups(self, rows: Dataset, seed: int) -> "FittedModel":
        """Return the model with one posterior draw of the random effects in place of their modes.

        The modes absorb some of the noise of their own rows. Residuals from a draw have the
        distribution that the model assumes.
        """
        if self.groups is None:
            return self
        noise = np.random.default_rng([seed, 3]).normal(size=len(self.groups.modes))
        deviations = self.groups.factor.colour(noise)
        deviations = groupings_of(self.layout, rows).root(self.theta.numpy()) @ deviations
        return replace(self, groups=replace(self.groups, modes=self.groups.modes + deviations))

    # Predictive distributions.

    @cached_property
    def draws(self) -> Tensor:
        """Draws of ``theta`` from its approximate posterior, one in each row."""
        return predictive.posterior_draws(self)

    def distribution(
        self, rows: Dataset, uncertainty: bool = False, quiet: bool = False
    ) -> PredictiveDistribution:
        """Return the rows' distributions: with ``uncertainty``, mixtures over the `draws`."""
        return predictive.distribution(self, rows, uncertainty, quiet)

    def recorded_distribution(
        self, rows: Dataset, copies: int = 1, summed: bool = False
    ) -> tuple[PredictiveDistribution, list[Tape]]:
        """Return the distributions of copies of the rows, with tapes for the delta method."""
        found, tape = predictive.recorded_distribution(self, rows, copies, summed)
        return found, [tape]

    # Copies that hold more or less.

    def with_training(self, training: Sample | None) -> "FittedModel":
        """Return the model with these training rows, or with none, and without a Dask frame."""
        fit = self if training else self.with_terms(lambda term: term.without_rows())
        return replace(fit, training=training, partitions=None)

    def with_terms(self, change: Callable[[Term], Term]) -> "FittedModel":
        """Return the model with a change to each term that leaves its coefficients' meaning."""
        each = self.predictors.items()
        changed = {part: replace(x, terms=tuple(map(change, x.terms))) for part, x in each}
        return replace(self, predictors=changed)

    @cached_property
    def for_prediction(self) -> "FittedModel":
        """The model without its training rows or anything that is computed from them."""
        return replace(
            self.with_training(None),
            views=Lazy(dict),
            tests=Lazy(dict),
            fingerprints=Lazy(dict),
            contributions=evaluated(None),
            firth=None,
        )


def of_cause(prefix: str, sentence: str) -> str:
    """Return the sentence, headed by its cause if it has the prefix of one."""
    return f"Cause {prefix} {sentence}" if prefix else sentence
