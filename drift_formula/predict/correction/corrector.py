"""Whether an average is corrected, by which observed rows, and whether those resemble its own."""

from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cached_property, partial

import numpy as np
import pandas as pd

from drift_formula.data import Factor
from drift_formula.data.columns import level_name
from drift_formula.engine.design.layout import written_part
from drift_formula.engine.device import whole
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.formula.spelling import listing
from drift_formula.predict.correction.balance import (
    FEWEST_DONORS,
    Balance,
    Imbalance,
    columns_at,
    moments,
)
from drift_formula.predict.correction.donors import Donors, GroupDonors, training_distribution
from drift_formula.predict.correction.mixture import CorrectedMixture
from drift_formula.predict.correction.overlap import share_beyond
from drift_formula.predict.correction.regressors import Regressors
from drift_formula.predict.mixture import Mixture
from drift_formula.predict.population import Population, Setting, column_view
from drift_formula.predict.quantities import Request
from drift_formula.terms import deep
from drift_formula.terms.deep import Deep
from drift_formula.terms.linear import Intercept

_FEWEST_IN_A_GROUP = 3  # independent units, which leave its own variance two degrees of freedom
_MEANS = ("mean", "proportion")


def is_own_correction(fit: FittedModel, request: Request, by: Collection[str]) -> bool:
    """Return whether the fit's score equations set the correction to 0, as in lm and a logit.

    They say nothing of groups, ``by``, that the model does not know.
    """
    encoder = fit.encoder
    if not encoder.model.canonical_link or encoder.censored or fit.family.flow_terms or fit.joint:
        return False
    if not {*by} <= {*encoder.reads(*(x for term in encoder.formula.terms for x in term.inputs))}:
        return False
    terms = [p for p in fit.layout if not (p.term.random or isinstance(p.term, Intercept))]
    linear = all(p.term.parametric and written_part(p.part) == "location" for p in terms)
    return linear and (request.which in _MEANS or bool(fit.encoder.response_levels))


def obstacle(fit: FittedModel, request: Request, changed: Collection[str]) -> str:
    """Return why this quantity cannot be corrected where these columns are set, or else ""."""
    which, encoder, family = request.which, fit.encoder, fit.family
    if fit.training is None:
        return "the model does not hold its training rows"
    response = fit.sample.rows.outcomes
    censored, of_values = not response.observed.all(), which in ("density", "hazard")
    has_mass = bool(family.support.has_mass(request.points[:, 0]).all())
    penalised = encoder.model.penalised or any(len(p.term.penalties) for p in fit.layout)
    trained = (p.term for p in fit.layout if fit.is_trained(p.term))
    in_location = all(p.part == "location" for p in fit.layout if p.term.integrated)
    conditional = in_location and family.has_row_likelihood() and not censored
    offsets = (x for s in encoder.special if s.traits.enters == "offset" for x in s.inputs)
    resized = not {*encoder.reads(*offsets), *encoder.trial_columns}.isdisjoint(changed)
    reasons = {
        f"the {which} has no residuals": which in encoder.parts or (of_values and not has_mass),
        "there are competing causes": bool(encoder.causes),
        "there is delayed entry, or left or interval censoring": response.entry is not None
        or bool((~response.observed & np.isfinite(response.upper)).any()),
        "the mean depends on what follows censoring": censored and which == "mean",
        "a classical survival model is taken as given": encoder.censored and not penalised,
        "only a mean can be corrected at another exposure": resized and which not in _MEANS,
        "the data are separated": fit.firth is not None and bool(fit.firth.separated),
        "the network was not cross-fitted": not all(
            isinstance(term, Deep) and term.cross_fit for term in trained
        ),
        "these random effects have no correction": fit.groups is not None and not conditional,
    }
    return next((reason for reason, holds in reasons.items() if holds), "")


def cross_fitted(fit: FittedModel) -> FittedModel:
    """Return the model in which a training row gets the output of a network that never saw it."""
    return fit.with_terms(partial(deep.cross_fitted, rows=fit.sample.rows))


@dataclass(frozen=True)
class Corrector:
    """The corrections of one population's averages, in which the covariates ``changed`` are set.

    Without ``corrects`` it only checks the overlap.
    """

    fit: FittedModel
    request: Request
    population: Population
    changed: Collection[str]
    corrects: bool
    _kept: dict[tuple, Donors | None] = field(default_factory=dict, init=False)
    _beyond: dict[str, float] = field(default_factory=dict, init=False)

    @cached_property
    def _held_out(self) -> FittedModel:
        return cross_fitted(self.fit)

    @cached_property
    def _levels(self) -> dict[str, np.ndarray]:
        """The training values of the changed covariates that are not continuous."""
        views = {name: column_view(self.fit, name) for name in self.changed}
        names = (name for name, view in views.items() if view is None or not view.continuous)
        return {x: self._codes(self.fit.sample.frame, x)[self.fit.sample.rows.kept] for x in names}

    @property
    def _checks_overlap(self) -> bool:
        """Whether only levels are set. All rows at one value of a number resemble no group."""
        networks = (p.term for p in self.fit.layout if isinstance(p.term, Deep))
        levels = 0 < len(self._levels) == len(self.changed) and not self.of_random_groups
        return levels and all(term.cross_fit for term in networks)

    def _codes(self, frame: object, name: str) -> np.ndarray:
        values = self.fit.encoder.column_values(frame, name)
        return values.codes if isinstance(values, Factor) else values

    @cached_property
    def _regressors(self) -> Regressors:
        numbers = [name for name in self.changed if name not in self._levels]
        return Regressors.of(self._held_out, self._levels, numbers)

    @cached_property
    def _training(self) -> Lazy[PredictiveDistribution]:
        return Lazy(training_distribution, self._held_out)

    @cached_property
    def _subjects(self) -> str | None:
        """The grouping factor whose whole groups are the donors, if they are, and are many."""
        population, sample, random = self.population, self.fit.sample, self.population.integrated
        every = {s.arguments[0] for s in self.fit.encoder.special if s.traits.random}
        if not random or every != {*random} or len(self._levels) < len(self.changed):
            return None
        factors = pd.DataFrame({name: sample.rows.factor(name).codes for name in random})
        if (counts := factors.nunique()).min() < 2 * FEWEST_DONORS:
            return None
        labels = pd.DataFrame(self._levels, factors.index)
        labels[len(labels.columns)] = population.codes if self._groups else 0
        whole_groups = (
            x for x in random if (labels.groupby(factors[x]).nunique() <= 1).all(axis=None)
        )
        return max(whole_groups, key=counts.__getitem__, default=None)

    @cached_property
    def dependence(self) -> Dependence:
        """That of the fit, or else that of any random effects which the residuals contain."""
        fit, options = self.fit, self.fit.options
        given = options.get("strata"), options.get("cov_type") == "HAC", options.get("maxlags")
        found = Dependence.of(fit.sample, fit.cluster_columns, *given)
        if found.grouped or found.serial or not (self.corrects and self._subjects):
            return found
        codes = {x: fit.sample.rows.factor(x).codes for x in self.population.integrated}
        return Dependence({name: pd.factorize(each)[0] for name, each in codes.items()})

    @cached_property
    def _groups(self) -> list[np.ndarray]:
        """The positions among the training rows of each group, if the population has groups."""
        population = self.population
        if not (population.is_training and len(population.groups) > 1):
            return []
        places = np.searchsorted(self.fit.sample.rows.kept, population.kept)
        return [places[chosen] for chosen in population.members]

    @cached_property
    def of_random_groups(self) -> bool:
        """Whether a group with random effects is named, whose prediction is meant to be shrunk."""
        encoder = self.fit.encoder
        random = encoder.reads(*(s.arguments[0] for s in encoder.special if s.traits.random))
        return not {*random}.isdisjoint([*self.changed, *self.population.groups])

    def _donors(self, setting: Setting, group: int) -> Donors | None:
        """Return the donors, which are kept for the next value of any number that is set."""
        key = *(level_name(setting[name]) for name in self._levels), group
        if len(self._levels) == len(self.changed):
            return self._matching(setting, group)
        if key not in self._kept:
            self._kept[key] = self._matching(setting, group)
        return self._kept[key]

    def _matching(self, setting: Setting, group: int) -> Donors | None:
        """Return the rows that have the set levels: those of the group, if they are enough."""
        matches = np.ones(len(self.fit.sample.rows), dtype=bool)
        for name, values in self._levels.items():
            matches &= values == self._codes({name: [setting[name]]}, name)[0]
        pools = [(np.flatnonzero(matches), len(self.changed))]
        if self._groups:
            own = self._groups[group][matches[self._groups[group]]]
            pools = [(own, len(self.changed) + 1), *pools[: bool(self.changed)]]
        for positions, conditions in pools:
            given = self._held_out, self.dependence, self._training, whole(positions)
            donors = Donors(*given)
            if self.corrects and self._subjects:
                donors = GroupDonors(*given, self.population.integrated, self._subjects)
            # Only a plain comparison of groups is worth the noise of a handful of rows.
            fewest = _FEWEST_IN_A_GROUP if conditions <= 1 else FEWEST_DONORS
            if donors.size >= fewest and donors.units >= _FEWEST_IN_A_GROUP:
                return donors if not self.corrects or self._informs(donors) else None
        return None

    def _informs(self, donors: Donors) -> bool:
        """Return whether their responses vary enough to correct the quantity."""
        encoder, which = self.fit.encoder, self.request.which
        of_mean = which in (*_MEANS, "rmst") and not (donors.censored or encoder.response_levels)
        direct = of_mean or bool(encoder.classes)
        return not donors.alike and (direct or donors.ends[0] <= donors.ends[1])

    def applied(self, mixtures: list[Mixture], setting: Setting, group: int) -> list[Mixture]:
        """Return one group's mixture corrected, or the two for its slope, or none if it is not."""
        if not (self.corrects or self._checks_overlap) or not (
            donors := self._donors(setting, group)
        ):
            return []
        shares, weights = mixtures[0].shares, donors.frequencies / donors.frequencies.sum()
        fit = self._held_out if self.population.is_training else self.fit
        tables = [shares.new_zeros(count, 0) for count in (len(weights), *[len(shares)] * 2)]
        if self.changed or not self.population.is_training:
            observed = self._regressors.training.take(donors.positions)
            averaged = [self._regressors.on(m.rows, self.population.is_training) for m in mixtures]
            means, covariance = moments(observed, weights)
            *before, after = (each.transposed_times(shares).numpy() for each in averaged)
            imbalance = Imbalance(after - (before or [means])[0], covariance, not before)
            compared = imbalance, observed, donors.units, averaged[0], shares
            if self._checks_overlap and (beyond := share_beyond(*compared)):
                named = " and ".join(f"{x} = {level_name(setting[x])}" for x in self._levels)
                self._beyond[named] = max(beyond, self._beyond.get(named, 0.0))
            chosen = imbalance.chosen(self._regressors.required, donors.size, donors.units, True)
            tables = [columns_at(matrix, chosen) for matrix in (observed, *averaged)]
        if not self.corrects:
            return []

        leverage = self.dependence.survey is None and self.fit.options.get("use_correction", True)
        found: list[Mixture] = []
        for mixture, table in zip(mixtures, tables[1:], strict=False):
            given = donors.frequencies, shares, donors.size, leverage, donors.clusters
            same = fit, mixture.rows, shares, mixture.levels
            twin, balance = next(iter(found), None), Balance(tables[0], table, *given)
            found.append(
                CorrectedMixture(
                    *same, twin=twin, drawn=mixture.drawn, donors=donors, balance=balance
                )
            )
        return found

    def overlap_warnings(self) -> list[str]:
        """Return a warning about the worst overlap so far, if any was poor."""
        if not self._beyond:
            return []
        worst, *others = sorted(self._beyond, key=self._beyond.__getitem__, reverse=True)
        likewise = f" So are many for {listing(others)}." if others else ""
        return [
            f"The groups hardly overlap: {self._beyond[worst]:.0%} of the averaged rows have "
            f"covariates unlike those of the rows with {worst}, so their result is extrapolated by "
            f"the model.{likewise} Use newdata= to average over rows whose covariates occur in "
            "every group."
        ]
