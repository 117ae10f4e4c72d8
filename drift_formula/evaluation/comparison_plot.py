"""The plot of a comparison: partial effects on one scale, scores by fold, and residuals."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.special import logit

from drift_formula.data.dataset import Dataset
from drift_formula.engine.device import real
from drift_formula.evaluation.baselines.catalogue import Baseline
from drift_formula.evaluation.baselines.regression import Effects
from drift_formula.evaluation.outcomes import ALPHA
from drift_formula.evaluation.scoring.survival import FollowUp
from drift_formula.fitted.base import Results
from drift_formula.fitted.views import TermView
from drift_formula.inference.coefficients import critical_value
from drift_formula.plots import marks, style
from drift_formula.plots.covariates import Terms, unknown
from drift_formula.plots.effects import TermPanels, on_grid
from drift_formula.plots.marks import Scale
from drift_formula.plots.style import Panel

# How many levels of a term can be laid out, if it has 0, 1 or 2 continuous variables.
MOST_LEVELS = (marks.MOST_NAMES, 8, 1)
SCORES_SHOWN = ("log_score", "ibs", "rps", "crps", "brier", "deviance")
EFFECT_NAMES = {"log odds": "log odds ratio", "log hazard": "log hazard ratio"}
# A conversion is fitted to a sample of so many rows, has so many knots, and is interpolated between
# so many points. More would not change the plot visibly.
MOST_ROWS, KNOTS, POINTS = 5_000, 8, 200


@dataclass(frozen=True)
class Conversion:
    """A piecewise linear map from the model's location to a baseline's scale, such as the mean.

    It is fitted to the model's predictions for the training rows in ``frame``. It is exact if the
    relation is linear, as that between the log hazard and the location of a Weibull model is.
    """

    frame: pd.DataFrame
    weights: np.ndarray
    location: np.ndarray
    knots: np.ndarray
    slopes: np.ndarray

    @classmethod
    def of(cls, results: Results, scale: str) -> "Conversion":
        fitted = results.fitted_model
        rows = fitted.sample.rows
        some = np.random.default_rng(0).permutation(len(rows))[:MOST_ROWS]
        kept, weights = rows.kept[some], rows.weights[some]
        target = _quantity(results, scale)[kept]
        location = results.predict(which="location").to_numpy()[kept]
        knots = np.unique(np.quantile(location, np.linspace(0, 1, KNOTS + 2), method="lower"))[1:-1]
        held = [column[some] for column in _held_fixed(results)]
        table = np.column_stack([*held, _hinges(location, knots), target])
        table = (table * np.sqrt(weights)[:, None])[np.isfinite(target)]
        bent, bent_error = _least_squares(table[:, :-1], table[:, -1])
        line, line_error = _least_squares(table[:, : len(held) + 1], table[:, -1])
        # BIC chooses, because the knots would follow the noise from other terms, such as joint().
        if bent_error * len(table) ** (len(knots) / len(table)) < line_error:
            slopes = bent[len(held) :]
        else:
            knots, slopes = knots[:0], line[-1:]
        return cls(fitted.sample.frame.iloc[kept], weights, location, knots, slopes)

    def apply(self, results: Results, view: TermView, band: np.ndarray) -> np.ndarray:
        """Convert a term's effect and confidence band, averaging over the training rows.

        The result is 0 at any reference level, and otherwise has mean 0. A varying coefficient is
        multiplied by the average slope of the map.
        """
        if view.coefficient is not None:
            past = self.location[:, None] > np.append(-np.inf, self.knots)
            effect, *ends = band.T * np.average(past @ self.slopes, weights=self.weights)
            return np.column_stack([effect, *np.sort(ends, axis=0)])
        term_effect = np.zeros(len(self.frame))
        if not view.by_lag:
            effects = results.partial_effect(view.label, self.frame)
            term_effect = effects["effect"].fillna(0).to_numpy()
        values = np.concatenate([band.ravel(), term_effect, [0.0]])
        shifts = np.unique(np.nanquantile(values, np.linspace(0, 1, POINTS)))
        rest, shares = self.location - term_effect, self.weights / self.weights.sum()
        means = [shares @ _hinges(rest + shift, self.knots) @ self.slopes for shift in shifts]
        has_reference = (band[:, 1] == band[:, 2]).any()
        origin = shares @ np.interp(term_effect * (not has_reference), shifts, means)
        effect, *ends = np.interp(band, shifts, means).T - origin
        return np.column_stack([effect, *np.sort(ends, axis=0)])


@np.errstate(divide="ignore")
def _quantity(results: Results, scale: str) -> np.ndarray:
    """Return the model's predictions on a baseline's scale. Odds and hazards are at the median."""
    rows, distribution = results.fitted_model.sample.rows, results.distribution()
    middle = float(FollowUp.of(rows.outcomes, rows.weights).quantiles(0.5))
    if scale == "log hazard":
        return np.log(-distribution.logsf(middle))
    if scale != "log odds":
        return distribution.mean() if scale == "mean" else np.log(distribution.mean())
    if distribution.levels is None:
        return logit(results.predict().to_numpy())  # of a success in one trial
    cut = distribution.levels[max(int(middle) - 1, 0)]
    return distribution.logsf(cut) - distribution.logcdf(cut)


def _hinges(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.column_stack([x, np.maximum(x[:, None] - knots, 0)])


def _least_squares(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    coefficients = np.linalg.lstsq(x, y, rcond=1e-10)[0]
    return coefficients, float(np.sum((y - x @ coefficients) ** 2))


def _held_fixed(results: Results) -> list[np.ndarray]:
    """Return a constant, the strata, and the linear predictors of the other parameters.

    A parameter that shares a covariate with the location is left out.
    """
    fitted = results.fitted_model
    rows, views = fitted.sample.rows, fitted.views().values()

    def covariates(part: str) -> set[str]:
        return {column.name for view in views if view.part == part for column in view.columns}

    columns = [np.ones(len(rows))]
    for parameter in fitted.family.parameters[1:]:
        name = parameter.name
        if fitted.encoder.parts[name].labels and covariates(name).isdisjoint(
            covariates("location")
        ):
            values = results.predict(which=name).to_numpy()[rows.kept]
            columns.append(parameter.link.forward(real(values)).numpy())
    for stratum in map(rows.factor, fitted.encoder.formula.location.strata):
        columns += [stratum.codes == level for level in range(len(stratum.levels))]
    return columns


def draw_comparison(
    results: Results,
    baselines: Sequence[Baseline],
    terms: Terms,
    folds: pd.DataFrame,
    residuals: pd.DataFrame | None,
    ax: style.AxesLike,
) -> Figure:
    # Baselines with effects come first, so that a model has one colour in all panels.
    baselines = sorted(baselines, key=lambda baseline: not baseline.scale)
    models = [folds.index.unique("model")[0], *(baseline.name for baseline in baselines)]
    panels = _effect_panels(results, baselines, terms)
    shown = [name for name in SCORES_SHOWN if name in folds][:2]
    panels += [Panel(partial(_scores, folds[name], models)) for name in shown]
    if residuals is not None:
        panels += _against(residuals[models], "Held-out martingale residuals")
    return style.draw(panels, ax)


def _effect_panels(results: Results, baselines: Sequence[Baseline], terms: Terms) -> list[Panel]:
    """Return the panels of the effects, from fits to all rows, on the first baseline's scale."""
    fitted = results.fitted_model
    scale, model = baselines[0].scale, fitted.encoder.model
    views = {
        label: view
        for label, view in (fitted.views() if scale and not fitted.encoder.classes else {}).items()
        if view.part == "location"
        if (view.coefficient or view).mask is not None or view.by_lag
    }
    labels = list(views) if terms is None else [terms] if isinstance(terms, str) else list(terms)
    if absent := [label for label in labels if label not in views]:
        raise unknown("effect to overlay of", absent[0], views)
    if not labels:
        return []
    conversion = None if scale == model.additive_in else Conversion.of(results, scale)
    fits = {row.name: row.fit(fitted.sample).effects for row in baselines if row.scale == scale}
    name, panels = EFFECT_NAMES.get(scale, f"effect on the {scale}"), []
    for view in (views[label] for label in labels):
        grid, bands = _bands(results, view, conversion, fits)
        measure, view = view.measured_in(name), view.coefficient or view
        if view.by_lag or len(view.masks()) <= MOST_LEVELS[len(view.continuous)]:
            panels += TermPanels(view, fitted.encoder, Scale(measure)).panels(grid, bands)
        else:
            effects = pd.DataFrame({name: band[:, 0] for name, band in bands.items()})
            panels += _against(effects, f"{view.label}: {measure}")
    return panels


def _bands(
    results: Results,
    view: TermView,
    conversion: Conversion | None,
    fits: dict[str, Effects | None],
) -> tuple[pd.DataFrame, dict[str, np.ndarray]]:
    """Return a term's grid, and there the effect and band of each model that has the term."""
    fitted = results.fitted_model
    alone = partial(results.partial_effect, view.label)
    grid, model_band, contrast = on_grid(view.coefficient or view, fitted.encoder, alone)
    if view.by_lag:
        each = np.eye(len(grid))
        rows = Dataset(grid.index, np.arange(len(grid)), each.sum(1), {view.label: each}, {}, None)
    else:
        rows = fitted.encoder.encode_term("location", view.label, grid, per_unit=True)
    bands = {"drift": model_band}
    if conversion is not None:
        bands = {"drift, converted": conversion.apply(results, view, model_band)}
    for name, fit in fits.items():
        if fit is not None and fit.has_term(view.label):
            effect, error = map(rows.spread, fit.of_term(view.label, rows, contrast))
            bands[name] = marks.band(effect, critical_value(ALPHA) * error)
    return grid, bands


def _against(table: pd.DataFrame, title: str) -> list[Panel]:
    """Return scatter plots of the first column against each of the others."""
    first, *others = table.columns

    def draw(model: str, colour: str, ax: Axes) -> None:
        ax.scatter(table[model], table[first], s=6, color=colour, alpha=0.4, lw=0, rasterized=True)
        ax.axline((0, 0), slope=1, color=style.GREY, lw=0.8)
        style.label(ax, model, first, title)

    return [Panel(partial(draw, *pair)) for pair in zip(others, style.PALETTE[1:], strict=False)]


def _scores(scores: pd.Series, models: list[Any], ax: Axes) -> None:
    """Plot the scores, joining those of each fold by a line to show the paired differences."""
    table = scores.unstack("model")[models].dropna(axis=1, how="all")
    places = np.arange(table.shape[1])
    ax.plot(places, table.T.to_numpy(), color=style.GREY, lw=0.6, alpha=0.5)
    for place, model in enumerate(table.columns):
        rank = models.index(model)
        ax.plot([place] * len(table), table[model], style.MARKERS[rank], color=style.PALETTE[rank])
    ax.set_xticks(places, table.columns)
    ax.set_xlim(-0.5, len(places) - 0.5)
    ax.ticklabel_format(axis="y", useOffset=False)
    better = "higher" if scores.name == "log_score" else "lower"
    title = "Held-out score by fold" if len(table) > 1 else "Held-out score"
    style.label(ax, y=f"{scores.name} ({better} is better)", title=title)
