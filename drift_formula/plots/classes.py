"""Plots of an unordered response: the classes' probabilities by term, and their residuals."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from matplotlib.axes import Axes

from drift_formula.data import Dataset, Factor
from drift_formula.engine.device import real
from drift_formula.fitted.base import Results
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import MASK_CELLS, ColumnView, TermView
from drift_formula.inference.coefficients import two_sided
from drift_formula.inference.effects import simultaneous_critical
from drift_formula.plots import marks, style
from drift_formula.plots.chosen_rows import rows_along
from drift_formula.predict.prediction import Prediction, rows_to_predict
from drift_formula.predict.quantities import Request

PROBABILITY = marks.Scale("probability", probability=True)
_RESIDUAL = "observed less predicted share"
Bands = dict[str, marks.Band]


def has_typical_row(fitted: FittedModel) -> bool:
    """Return whether every covariate has a typical value, which arrays and lags do not."""
    encoder = fitted.encoder
    return not (encoder.longest_lag or any(c.kind == "array" for c in encoder.schema.values()))


def _in_groups(bands: Bands) -> Iterator[Bands]:
    """Split the classes into groups that are few enough for their bands to share a panel."""
    for names in np.array_split(list(bands), -(-len(bands) // marks.MOST_BANDS)):
        yield {name: bands[name] for name in names}


def gridded(view: TermView) -> list[TermView]:
    """Return the view, or one for each of its columns if they are too many for a grid."""
    if view.mask is not None:
        return [view]
    label = view.label if len(view.label) <= 40 else f"{view.label[:38]}…)"
    masks = (np.ones(MASK_CELLS if c.continuous else len(c.values), bool) for c in view.columns)
    return [
        replace(view, label=f"{label} along {column.name}", columns=(column,), mask=mask)
        for column, mask in zip(view.columns, masks, strict=True)
    ]


def class_probabilities(
    fitted: FittedModel, view: TermView, alpha: float, simultaneous: bool
) -> tuple[pd.DataFrame, list[Bands]]:
    """Return a term's grid, and the classes' probabilities and bands there, grouped by panel.

    The other covariates are typical, and random effects are averaged over. The bands are computed
    on the logit scale. A model with a network has none, as its uncertainty is not known.
    """
    grid = view.grid(fitted.encoder)
    typical = rows_along(fitted, None, view.columns[0].name, 2, counted=False)
    frame = typical.frame.iloc[np.zeros(len(grid), int)].reset_index(drop=True).assign(**grid)
    bands, rows = {}, rows_to_predict(fitted, frame, typical.marginal)
    for place, name in enumerate(fitted.encoder.response_levels):
        request = Request.of(fitted, "probabilities", name)
        found = Prediction(fitted, rows, request, fitted.distribution(rows, quiet=True))
        if fitted.networks or len(view.continuous) == 2:  # a map shows only the estimates
            bands[name] = marks.band(found.predicted.to_numpy(), np.full(len(grid), np.nan))
        else:
            level = _pointwise_alpha(fitted, rows, place, alpha) if simultaneous else alpha
            bands[name] = found.summary_frame(level)[marks.BAND_COLUMNS].to_numpy()
    return grid, [bands] if len(view.continuous) == 2 else [*_in_groups(bands)]


def _pointwise_alpha(fitted: FittedModel, rows: Dataset, place: int, alpha: float) -> float:
    """Return the alpha at which one class's intervals for these rows hold simultaneously."""
    with torch.enable_grad():
        distribution, (tape,) = fitted.recorded_distribution(rows)
        distribution.logpdf(real([[place]])).sum().backward()
    slopes = tape.by_row()[0]
    errors = torch.linalg.vecdot(slopes @ fitted.covariance, slopes).sqrt()
    critical = simultaneous_critical(slopes, fitted.covariance, errors, errors + np.inf, alpha)
    return min(alpha, float(two_sided(critical, np.inf)))


def residual_panels(
    results: Results, frame: pd.DataFrame, places: np.ndarray, columns: list[ColumnView]
) -> Iterator[style.Panel]:
    """Yield panels of each class's mean residual, by its predicted probability and by covariate.

    The rows are those of the frame at ``places``. The bands are pointwise 95% intervals.
    """
    fitted, levels = results.fitted_model, results.fitted_model.encoder.response_levels
    predicted = results.predict(frame).to_numpy()[places].T
    residuals = results.residuals("response", frame).to_numpy()[places].T
    by_class = dict(zip(levels, np.stack([residuals, predicted * (1 - predicted)], 1), strict=True))
    for some in _in_groups(by_class):
        along = [predicted[levels.index(level)] for level in some]
        yield style.Panel(partial(_running_means, fitted, None, along, some))
    for column in columns:
        values = fitted.encoder.column_values(frame.iloc[places], column.name)
        x = values.codes if isinstance(values, Factor) else values
        present = x >= 0 if isinstance(values, Factor) else np.isfinite(x)
        for some in _in_groups({level: each[:, present] for level, each in by_class.items()}):
            if column.continuous:
                along = [x[present]] * len(some)
                yield style.Panel(partial(_running_means, fitted, column, along, some))
            else:
                yield _means_by_level(fitted, column, x[present], some)


def _means_by_level(
    fitted: FittedModel, column: ColumnView, x: np.ndarray, by_class: dict[str, np.ndarray]
) -> style.Panel:
    """``by_class`` has each class's residuals and their variances."""
    levels, codes, counts = np.unique(x, return_inverse=True, return_counts=True)
    bands = {
        name: marks.band(np.bincount(codes, residuals), marks.Z_95 * np.bincount(codes, v) ** 0.5)
        / counts[:, None]
        for name, (residuals, v) in by_class.items()
    }
    names = [marks.value_name(level) for level in column.restore(fitted.encoder, levels)]
    return marks.levels_panel(names, bands, _RESIDUAL, f"Residuals by {column.name}")


def _running_means(
    fitted: FittedModel,
    column: ColumnView | None,
    along: list[np.ndarray],
    by_class: dict[str, np.ndarray],
    ax: Axes,
) -> None:
    """Draw the classes' running means along a covariate, or along their own probabilities."""
    lines, looks = [], zip(style.PALETTE, 2 * style.LINES, strict=False)
    for x, pair, (colour, dashes) in zip(along, by_class.values(), looks, strict=False):
        (centres, mean, unit_error, _), (_, variance, *_) = (
            marks.running_mean(x, each, np.ones(len(x))) for each in pair
        )
        values = pd.Series(centres, name="predicted probability")
        values = values if column is None else column.restore(fitted.encoder, centres)
        at, margin = marks.positions(values), marks.Z_95 * unit_error * np.sqrt(variance)
        ax.fill_between(at, mean - margin, mean + margin, color=colour, alpha=0.18, linewidth=0)
        lines += ax.plot(at, mean, color=colour, linestyle=dashes, linewidth=1.6)
    marks.zero_line(ax)
    style.legend(ax, lines, list(by_class))
    name = marks.mark_axis(ax, "x", values, column is not None and column.logarithmic)
    style.label(ax, name, _RESIDUAL, f"Residuals by {name}")
