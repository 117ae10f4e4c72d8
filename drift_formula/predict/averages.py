"""Predictions averaged over rows, and corrected by weighted residuals.

The plain average is regression standardisation, and has any bias that the model has. The corrected
one is the augmented, or doubly robust, estimator.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import pandas as pd
import torch

from drift_formula.engine.device import real
from drift_formula.exceptions import DataWarning, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.checks.data_quality import warn_of_distant_rows
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.formula.spelling import listing
from drift_formula.inference.coefficients import critical_value, with_saved_design_df
from drift_formula.predict.average_table import AverageTable, crossed
from drift_formula.predict.correction.corrector import Corrector, is_own_correction, obstacle
from drift_formula.predict.distribution import level_numbers
from drift_formula.predict.extrapolation import Extrapolation
from drift_formula.predict.mixture import Average, Mixture, limits_of
from drift_formula.predict.population import Population, Setting, check_count, settings_of
from drift_formula.predict.quantities import (
    QUANTILE,
    QUANTITIES,
    Request,
    normal_interval,
    taken_by,
)


@dataclass(frozen=True)
class Averaging:
    """A quantity to average, with the settings that all its averages share.

    Attributes
    ----------
    alpha : float
        The confidence intervals have the level ``1 - alpha``.
    debias : bool
        Whether the averages are to be corrected.
    warnings : dict
        The distinct warnings that have been collected, in order, as its keys.
    """

    fitted: FittedModel
    request: Request
    alpha: float
    debias: bool
    warnings: dict[str, None] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        fitted: FittedModel,
        which: str | None,
        at: Any,
        cause: Any,
        alpha: float,
        debias: bool,
        pairs: bool = False,
    ) -> "Averaging":
        """Check the arguments. ``pairs`` marks a contrast, which may also be of the location."""
        location_contrast = pairs and which == "location"
        if not fitted.family.has_absolute_risk() and not location_contrast:
            raise ValueError(
                f"{fitted.encoder.model.name} conditions away each set's own risk, so its rows "
                "have no probabilities to average. Report ratios(), or fit logit with re() for the "
                "sets."
            )
        of_rows = [each.name for each in fitted.family.parameters if not each.is_share]
        if which in (*of_rows, "terms") and not location_contrast:
            raise ValueError(
                f"which={which!r} describes one row, and a mixture of rows has none. Ask for the "
                "mean, a quantile or a probability, or for a contrast() of the location."
            )
        request = Request.of(fitted, which, at, cause)
        of_cause = cause is not None and fitted.encoder.by_cause
        if of_cause and request.which not in ("incidence", "location"):
            raise ValueError(
                f"One cause's {which} in a population depends on whom the other causes remove, so "
                'it is not an average over rows. Ask for which="incidence".'
            )
        critical_value(alpha)  # raises an error if alpha is out of range
        return cls(with_saved_design_df(fitted), request, alpha, debias and not location_contrast)

    @property
    def of_quantiles(self) -> bool:
        return QUANTITIES.get(self.request.which) is QUANTILE

    @property
    def points(self) -> pd.DataFrame:
        """The column ``at``, if the quantity takes one."""
        at = self.request.at
        return pd.DataFrame({"at": at} if taken_by(self.request.which) else None, range(len(at)))

    def _mixtures(
        self, population: Population, setting: Setting, drawn: Dependence | None
    ) -> Iterator[Mixture]:
        """Yield the mixture of each group's rows, with their covariates set as given."""
        rows, levels = population.rows(setting), level_numbers(self.fitted.encoder)
        for placed, unseen in self.fitted.new_groups(rows):
            self._warning(
                f"{int(unseen.sum()):,} row(s) have a level of {placed.label} that the fit did "
                "not see. Its effect is taken as 0, which the confidence intervals do not allow "
                "for."
            )
        for chosen in population.members:
            group, weights = rows.take(chosen), population.weights[chosen]
            if self.request.which == "proportion" and group.trials is not None:
                weights = weights * group.trials
            yield Mixture(self.fitted, group, real(weights / weights.sum()), levels, drawn=drawn)

    def averages(
        self, population: Population, settings: Sequence[Sequence[Setting]]
    ) -> Iterator[list[Average]]:
        """Yield the averages for each entry of ``settings`` and each group, nested in that order.

        An entry holds one setting, or the two between which a slope is taken.
        """
        fitted, request, changed = self.fitted, self.request, [*settings[0][0]]
        by = [*population.groups] if len(population.groups) > 1 and population.is_training else []
        debias = self.debias and not is_own_correction(fitted, request, by)
        reason = obstacle(fitted, request, changed) if debias else ""
        corrector = Corrector(fitted, request, population, changed, False)
        if debias and not reason and corrector.of_random_groups:
            reason = "a group's random effects are predicted by the model"
        corrector = replace(corrector, corrects=debias and not reason)
        drawn = corrector.dependence if fitted.encoder.sampled and population.is_training else None
        checked = self.fitted.training is not None and self.request.which != "location"
        for entry in settings:
            each = zip(
                *(self._mixtures(population, setting, drawn) for setting in entry), strict=True
            )
            for group, (first, *other) in enumerate(each):
                plain = [first, *(replace(mixture, twin=first) for mixture in other)]
                corrected = corrector.applied(plain, entry[0], group) if checked else None
                why = "too few rows or events have these values" if corrector.corrects else reason
                if not corrected:
                    self._warn_of_networks([*entry[0]])
                yield [
                    replace(self._over(m), reason="" if corrected else why)
                    for m in corrected or plain
                ]
        self.warnings.update(dict.fromkeys(corrector.overlap_warnings()))

    def _over(self, mixture: Mixture) -> Average:
        """Return the quantity of this mixture, and collect any warnings about it."""
        if self.request.which == "location":
            return self._location(mixture)
        mixture.check_gradient_size(len(self.request.points))
        found = mixture.average(self.request, self.alpha)
        extrapolation = Extrapolation(mixture.distribution, self.fitted.open_ends)
        values, request = found.estimate.values, self.request
        if request.which == "mean":
            messages = extrapolation.of_average_mean(values, mixture.shares)
        elif self.of_quantiles:
            messages = extrapolation.of_average_quantiles(request.which, values)
        else:
            messages = extrapolation.of_average_at(request.points[:, 0], request.at)
        self.warnings.update(dict.fromkeys(messages))
        return found

    def _location(self, mixture: Mixture) -> Average:
        """Return the mean of the rows' locations, up to a constant."""
        cause = self.request.cause
        unit = [*self.fitted.parts.values()][cause].predictors["location"].unit
        found = mixture.of(lambda c, _: unit * c.by_cause[cause].location[0], self.request.points)
        standard_errors = found.standard_errors(mixture.fit)
        critical = found.critical_values(mixture.fit, self.alpha)
        interval = normal_interval(found.values, critical * standard_errors)
        return Average(
            found, standard_errors, interval, limits_of(found.values, -math.inf, math.inf)
        )

    def _warning(self, message: str) -> None:
        self.warnings[message] = None

    def _warn_of_networks(self, changed: list[str]) -> None:
        """Collect the warning for a plain average along a covariate that a network reads."""
        read = (s.arguments for s in self.fitted.encoder.special if s.traits.view == "profile")
        inputs = self.fitted.encoder.reads(*(x for arguments in read for x in arguments))
        if self.fitted.method == "adam" and (networks := self.fitted.networks):
            self._warning(
                f"These confidence intervals treat the network of {listing(networks)} as known, "
                "so they are too narrow. Fit by the default method for intervals that allow for it."
            )
        elif named := [name for name in changed if name in inputs]:
            self._warning(
                f"This plain average treats the network's effect of {listing(named)} as known, "
                "although it is shrunk. So the estimate may be badly biased, and its confidence "
                "interval is too narrow."
            )

    def warn(self) -> None:
        """Issue the collected warnings."""
        terms = ((fit, placed) for fit in self.fitted.parts.values() for placed in fit.layout)
        if any(fit.separated[p.span].any() and p.part not in fit.boundaries for fit, p in terms):
            self._warning(
                "An effect in this fit is infinite, and these confidence intervals treat it as "
                "known. They are too narrow for an average over rows that it applies to."
            )
        for message in (*self.fitted.interval_warnings, *self.warnings):
            warn(message, DataWarning)


def population_for(
    averaging: Averaging, newdata: Any, by: Any, settings: list[Setting], along: str | None = None
) -> Population:
    """Return the rows to average over, after checking them against what was asked."""
    population = Population.of(averaging.fitted, newdata, by, settings[0], along)
    check_count(len(settings) * len(population.groups))
    # A contrast of the location may be the same in every row, and is checked later.
    if averaging.request.which != "location":
        population.require_one_row_per_subject()
    if newdata is not None:
        warn_of_distant_rows(averaging.fitted, population.rows(settings[0]))
    return population


def average(
    averaging: Averaging, chosen: Mapping[str, Any] | None, by: Any, newdata: Any
) -> AverageTable:
    """Return the table of ``results.average``. ``chosen`` is its argument ``set``."""
    fitted, settings = averaging.fitted, settings_of(averaging.fitted, chosen)
    population, numbers, reasons = population_for(averaging, newdata, by, settings), [], list[str]()
    for (each,) in averaging.averages(population, [[setting] for setting in settings]):
        found = each.estimate.values, each.standard_errors, each.estimate.df(fitted)
        numbers.append(torch.vstack([*found, each.limits, each.interval]))
        reasons += [each.reason] * len(each.standard_errors)
    if len(population.groups) > 1 and not (fitted.encoder.formula.terms or averaging.debias):
        warn(
            "The model has no terms, so every group gets the same average. For each group's own, "
            f"fit a model of {listing(list(population.groups))}.",
            DataWarning,
        )
    averaging.warn()
    keys = crossed(
        pd.DataFrame(settings, range(len(settings))), population.groups, averaging.points
    )
    table, of_levels = (
        torch.cat(numbers, 1),
        averaging.of_quantiles and fitted.encoder.response_levels,
    )
    given = table[0], table[1], table[2], table[3:5], table[5:], reasons
    return AverageTable(keys, *given, levels=fitted.encoder if of_levels else None)
