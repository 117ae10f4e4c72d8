"""Schoenfeld residuals, and Grambsch and Therneau's test that they have no trend in time."""

from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import real
from drift_formula.engine.optimise.linear_algebra import cholesky
from drift_formula.engine.survival.kaplan_meier import ProductLimit
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood, RiskSetSums
from drift_formula.families.hazards.family import risk_sets
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.partial_likelihood import about_fit, partial_family
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.terms.linear import Linear


def effect_columns(fit: FittedModel, rows: Dataset) -> dict[str, Tensor]:
    """Return a linear term's columns, and any other fixed location term's fitted effect."""
    found = {}
    for label, placed in fit.by_label().items():
        term, span = placed[0].term, placed[0].span
        if placed[0].part != "location" or term.random:
            continue
        if term.test == "wald":
            block = term.columns(rows).dense()[:, (fit.active & ~fit.separated)[span]]
        else:
            effects = [p.term.effect(rows, fit.theta[p.span, None]) for p in placed]
            block = torch.stack(effects).sum(0)
        if block.any():
            found[label] = block
    return found


def has_risk_sets(fit: FittedModel, rows: Dataset) -> bool:
    """Return whether the model has effects on a hazard, and events that can be ordered."""
    effects = any(not (t.random or t.varies) and t.width for t in fit.predictors["location"].terms)
    known = effects and bool((fit.active & ~fit.separated)[fit.layout.span("location")].any())
    return known and fit.family.has_absolute_risk() and partial_family(fit, rows) is not None


@dataclass(frozen=True)
class _Events:
    """The risk sets at the estimates. Their columns are the ``effects``, then the varying terms."""

    at: RiskSetSums
    effects: dict[str, Tensor]
    theta: Tensor
    precision: Tensor
    free: Tensor
    origin: Tensor | None

    @classmethod
    def of(cls, fit: FittedModel, rows: Dataset) -> "_Events":
        family, effects = partial_family(fit, rows), effect_columns(fit, rows)
        if family is None or not family.has_absolute_risk():
            raise ValueError(
                "Schoenfeld residuals need proportional hazards and the order of the events: use "
                "coxph, or cox without a scale part, joint() or Interval."
            )
        if not effects:
            raise ValueError("The location has no term whose proportionality could be checked.")
        columns = torch.cat(list(effects.values()), 1)
        objective, theta = about_fit(fit, family, rows, columns)
        partial, origin = objective.by_episode()
        assert isinstance(partial, PartialLikelihood)
        stop, count = fit.layout.span("location").stop, columns.shape[1]
        varying = slice(stop - len(theta) + count, stop)
        precision = torch.nn.functional.pad(fit.precision[varying], (count, 0))
        free = torch.nn.functional.pad(fit.active[varying], (count, 0), value=True)
        return cls(partial.at(theta), effects, theta, precision, free, origin)

    @property
    def count(self) -> int:
        return sum(block.shape[1] for block in self.effects.values())

    def information(self, factors: Tensor | None = None) -> Tensor:
        return torch.sub(*self.at.spread(factors))

    def scores(self) -> tuple[Tensor, Tensor]:
        """Return the rows that had an event, in the order of their risk sets, and their scores."""
        event_set = self.at.sets.event_set
        ended = event_set.argsort(stable=True)[int((event_set < 0).sum()) :]
        return ended, self.at.risk_set_means.take(ended).dense() - self.at.design.take(
            ended
        ).dense()


def time_scale(rows: Dataset, times: Tensor | np.ndarray) -> Tensor:
    """Return one minus the Kaplan-Meier curve of all rows, just before each of these times."""
    sets = risk_sets(rows, (), "breslow")
    at_risk = sets.total(real(rows.weights)).numpy()
    curve = ProductLimit(sets.times.numpy(), at_risk, (sets.weights.numpy() / at_risk).clip(max=1))
    return real(1 - curve.before(np.asarray(times)))


class Scaled(NamedTuple):
    """Scaled Schoenfeld residuals, with the term of each column and the weight of each event."""

    table: pd.DataFrame
    terms: dict[str, str]
    weights: np.ndarray


def scaled_residuals(fit: FittedModel, rows: Dataset) -> Scaled:
    """Return the scaled Schoenfeld residuals, which estimate the coefficients at each event time.

    For a term that is not linear, they estimate a multiplier of its fitted effect.
    """
    events, by_label = _Events.of(fit, rows), fit.by_label()
    (ended, scores), count = events.scores(), events.count
    times, weights = events.at.sets.times[events.at.sets.event_set[ended]], events.at.weights[ended]
    factor = cholesky(events.information()[:count, :count])[0]
    steps = torch.cholesky_solve(scores[:, :count].T, factor).T * weights.sum()
    widths, columns = [block.shape[1] for block in events.effects.values()], {}
    terms, curves = dict[str, str](), {t.main.label: t for t in fit.predictors["location"].varying}
    for label, step in zip(events.effects, steps.split(widths, 1), strict=True):
        term, span = by_label[label][0].term, by_label[label][0].span
        if not isinstance(term, Linear):
            columns[label], terms[label] = 1 + step[:, 0], label
            continue
        theta, kept = fit.theta[span].expand(len(times), -1), (fit.active & ~fit.separated)[span]
        if label in curves:
            changes = fit.theta[by_label[curves[label].label][0].span].view(-1, term.width)
            theta = theta + curves[label].basis.functions(times) @ changes
        values = (theta[:, kept] + step) * fit.predictors["location"].unit / term.spread[kept]
        names = list(compress(term.names, kept))
        columns |= dict(zip(names, values.T, strict=True))
        terms |= dict.fromkeys(names, label)
    table = {name: values.numpy() for name, values in columns.items()}
    return Scaled(pd.DataFrame(table, pd.Index(times.numpy(), name="time")), terms, weights.numpy())


def trend_scores(
    fit: FittedModel, rows: Dataset, dependence: Dependence
) -> tuple[dict[str, int], Tensor, list[Tensor]]:
    """Return each effect's width, the scores of its product with time, and their covariances.

    Under a few hundred events, the information is too small where the scores are large. So unless
    the test is to be that of ``cox.zph``, the events' own products are a second estimate.
    """
    events = _Events.of(fit, rows)
    sets, count, free = events.at.sets, events.count, events.free
    clock = time_scale(rows, sets.times)
    clock -= clock[sets.sets] @ sets.weights / sets.weights.sum()
    ended, scores = events.scores()
    scores *= events.at.weights[ended, None]
    level = (scores.sum(0) - events.precision * events.theta)[free]
    nuisance = (events.information() + torch.diag(events.precision))[free][:, free]
    shared = events.information(clock[sets.sets])[free, :count]
    regression = torch.cholesky_solve(shared, cholesky(nuisance)[0]).T
    covariance = events.information(clock[sets.sets].square())[:count, :count]
    widths = {label: block.shape[1] for label, block in events.effects.items()}
    trends = clock[sets.event_set[ended], None] * scores[:, :count]

    def totals(groups: Columns) -> Tensor:
        groups = groups if events.origin is None else groups.take(events.origin)
        plain, timed = (events.at.score_totals(groups, f) for f in (torch.ones_like(clock), clock))
        return timed[:, :count] - plain[:, free] @ regression.T

    found = [
        dependence.covariance(totals) if dependence.grouped else covariance - regression @ shared
    ]
    if not (dependence.grouped or fit.family.support.steps):
        own = trends - scores[:, free] @ regression.T
        found.append((own / events.at.weights[ended, None]).T @ own)
    return widths, trends.sum(0) - regression @ level, found
