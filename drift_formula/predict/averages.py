"""Population averages, as the table that ``results.average`` returns."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import torch

from drift_formula.engine.device import real
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.checks.data_quality import warn_of_distant_rows
from drift_formula.formula.spelling import listing
from drift_formula.inference.adjustment import only_in_networks
from drift_formula.inference.coefficients import coefficients, critical_value
from drift_formula.predict.distribution import level_numbers
from drift_formula.predict.extrapolation import Extrapolation
from drift_formula.predict.intervals import normal_interval
from drift_formula.predict.lattice import causes_of
from drift_formula.predict.mixture import Average, Mixture
from drift_formula.predict.population import Population, Setting, check_count, settings_of
from drift_formula.predict.quantities import QUANTILE, QUANTITIES, Request, as_levels


@dataclass(frozen=True)
class Averaging:
    """A quantity to average, with the settings that all its averages share.

    Attributes
    ----------
    critical : float
        The critical value for the confidence intervals.
    df : int, optional
        The degrees of freedom of a survey design, for Student's t.
    warnings : dict
        The distinct warnings that have been collected, in order, as its keys.
    """

    fitted: FittedModel
    request: Request
    critical: float
    df: int | None
    warnings: dict[str, None] = field(default_factory=dict)

    @classmethod
    def of(
        cls,
        fitted: FittedModel,
        which: str | None,
        at: Any,
        cause: Any,
        alpha: float,
        pairs: bool = False,
    ) -> "Averaging":
        """Check the arguments. The location is allowed only for contrasts between ``pairs``."""
        shift = pairs and which == "location"
        if not fitted.family.has_absolute_risk() and not shift:
            raise ValueError(
                f"{fitted.encoder.model.name} conditions away each set's own risk, so its rows "
                "have no probabilities to average. Report ratios(), or fit logit with re() for the "
                "sets."
            )
        if which in (*fitted.encoder.parts, "terms") and not shift:
            raise ValueError(
                f"which={which!r} describes one row, and a mixture of rows has none. Ask for the "
                "mean, a quantile or a probability, or for a contrast() of the location."
            )
        request = Request.of(fitted, which, at, cause)
        of_cause = cause is not None and fitted.encoder.by_cause
        if of_cause and request.which not in ("incidence", "location"):
            raise ValueError(
                f"One cause's {which} in a population depends on whom the other causes remove, so "
                'it is no average of the rows\' own. Ask for which="incidence".'
            )
        df = None if fitted.design_df is None else coefficients(fitted).df
        return cls(fitted, request, critical_value(alpha, df), df)

    @property
    def of_quantiles(self) -> bool:
        return QUANTITIES.get(self.request.which) is QUANTILE

    def mixtures(self, population: Population, setting: Setting) -> Iterator[Mixture]:
        """Yield the mixture of each group's rows, with their covariates set as given."""
        rows, levels = population.rows(setting), level_numbers(self.fitted.encoder)
        for placed, unseen in self.fitted.new_groups(rows):
            self._warning(
                f"{int(unseen.sum()):,} row(s) have a level of {placed.label} that the fit did "
                "not see. Its effect is taken as 0, which the confidence intervals do not allow "
                "for."
            )
        for group, weights in population.grouped(rows):
            if self.request.which == "proportion" and group.trials is not None:
                weights = weights * group.trials
            yield Mixture(self.fitted, group, real(weights / weights.sum()), levels)

    def over(self, mixture: Mixture) -> Average:
        """Return the quantity of this mixture, and collect any warnings about it."""
        if self.request.which == "location":
            return self._location(mixture)
        mixture.require_room(len(self.request.points))
        found = mixture.average(self.request, self.critical)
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
        found = mixture.of(lambda c, _: unit * causes_of(c)[cause].location[0], self.request.points)
        errors = found.errors(mixture.fit)
        interval = normal_interval(found.values, self.critical * errors)
        return Average(found, errors, interval, np.inf)

    def _warning(self, message: str) -> None:
        self.warnings[message] = None

    def warn(self, *changed: str) -> None:
        """Issue the collected warnings. ``changed`` names the covariates that were set."""
        if any(part.separated.any() for part in self.fitted.parts.values()):
            self._warning(
                "An effect in this fit is infinite, and these confidence intervals treat it as "
                "known. They are too narrow for an average over rows that it applies to."
            )
        if networks := self.fitted.networks:
            adam = self.fitted.method == "adam"
            self._warning(
                f"These confidence intervals treat the network of {listing(networks)} as known, "
                "so they are too narrow. For intervals that allow for a neural term's shape, "
                + ("fit nb or nb2 by the default method." if adam else "use nb or nb2.")
            )
        if inputs := [name for name in changed if name in only_in_networks(self.fitted.encoder)]:
            self._warning(
                f"Only a network reads {listing(inputs)}. Early stopping shrinks its effect, so "
                "the estimate may be badly biased, and the confidence interval and any p-value "
                f"cannot be trusted. Put a term such as nb({inputs[0]}), or a factor's main "
                "effect, beside it."
            )
        for message in (*self.fitted.interval_warnings, *self.warnings):
            warn(message, DataWarning)

    def table(
        self, keys: pd.DataFrame, groups: pd.DataFrame, columns: dict[str, Any]
    ) -> pd.DataFrame:
        """Return a table with a row for each key, group and point, nested in that order."""
        at = self.request.at
        names = [*keys, *groups, "at", *columns]
        if twice := [name for name in dict.fromkeys(names) if names.count(name) > 1]:
            raise DataError(
                f"The result would have two columns named {twice[0]!r}. Copy the column under "
                "another name in newdata, and use that."
            )
        places = np.indices((len(keys), len(groups), len(at))).reshape(3, -1)
        frames = zip((keys, groups, pd.DataFrame({"at": at})), places, strict=True)
        parts = [frame.iloc[rows].reset_index(drop=True) for frame, rows in frames]
        return pd.concat([*parts, pd.DataFrame(columns)], axis="columns")


def limit_columns(values: Any, errors: Any, interval: Any) -> dict[str, np.ndarray]:
    """Return the columns of estimates and intervals. Rounding never puts an estimate outside."""
    estimate, (lower, upper) = torch.cat(values).numpy(), torch.cat(interval, dim=1).numpy()
    return {
        "estimate": estimate,
        "se": torch.cat(errors).numpy(),
        "lower": np.minimum(lower, estimate),
        "upper": np.maximum(upper, estimate),
    }


def population_for(
    asked: Averaging,
    fitted: FittedModel,
    newdata: Any,
    by: Any,
    settings: list[Setting],
    along: str | None = None,
) -> Population:
    """Return the rows to average over, after checking them against what was asked."""
    population = Population.of(fitted, newdata, by, settings[0], along)
    check_count(len(settings) * len(population.groups))
    # A contrast of the location may be the same in every row, and is checked later.
    if asked.request.which != "location":
        population.require_subjects()
    if newdata is not None:
        warn_of_distant_rows(asked.fitted, population.rows(settings[0]))
    return population


def average(
    asked: Averaging, fitted: FittedModel, chosen: Mapping[str, Any] | None, by: Any, newdata: Any
) -> pd.DataFrame:
    """Return the table of ``results.average``. ``chosen`` is its argument ``set``."""
    settings = settings_of(fitted, chosen)
    population = population_for(asked, fitted, newdata, by, settings)
    found = [
        asked.over(each) for setting in settings for each in asked.mixtures(population, setting)
    ]
    columns: dict[str, Any] = limit_columns(
        *zip(*((each.estimate.values, each.errors, each.interval) for each in found), strict=True)
    )
    if asked.of_quantiles and fitted.encoder.response_levels:
        for name in "estimate", "lower", "upper":
            columns[name] = as_levels(fitted.encoder, columns[name])
    table = asked.table(pd.DataFrame(settings, range(len(settings))), population.groups, columns)
    if len(population.groups) > 1 and not fitted.encoder.formula.terms:
        warn(
            "The model has no terms, so every group gets the same average. For each group's own, "
            f"fit a model of {listing(list(population.groups))}.",
            DataWarning,
        )
    asked.warn(*settings[0])
    return table
