"""Plots of scaled Schoenfeld residuals, whose local mean is the coefficient at that time."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from drift_formula.fitted.base import Results
from drift_formula.inference.proportionality import check_proportionality
from drift_formula.inference.schoenfeld import has_risk_sets, scaled_residuals, time_scale
from drift_formula.plots import marks, style

_MOST_PANELS = 12  # four rows of three


def schoenfeld_panels(
    results: Results, labels: list[str] | None, tests: pd.DataFrame | None
) -> list[style.Panel]:
    """Return a panel for each coefficient of these terms, for a proportional hazards model.

    If ``labels`` is None and the coefficients are many, only the terms with the smallest p-values
    are drawn, each by its coefficient with the strongest trend.
    """
    fitted = results.fitted_model
    rows = fitted.sample.rows
    if not has_risk_sets(fitted, rows):
        return []
    found = scaled_residuals(fitted, rows)
    varying = {term.main.label for term in fitted.predictors["location"].varying}
    tested = set(found.terms.values()) - varying
    if tests is None and tested:
        tests = check_proportionality(fitted)
    pvalues = pd.Series(dtype=float) if tests is None else tests["pvalue"]
    names = [name for name, term in found.terms.items() if labels is None or term in labels]
    times = found.table.index.to_numpy()
    km_times, params = time_scale(rows, times).numpy(), results.params
    if labels is None and len(names) > _MOST_PANELS:
        trends = ((km_times - km_times.mean()) @ found.table / found.table.std()).abs()
        each = {found.terms[name]: name for name in trends.sort_values(na_position="first").index}
        worst = sorted(each, key=lambda term: pvalues.get(term, 1.0))[:_MOST_PANELS]
        names = [name for name in names if name in map(each.get, worst)]
    panels = []
    for name in names:
        term, p = found.terms[name], pvalues.get(found.terms[name], np.nan)
        test = "varies" if np.isnan(p) else "p < 0.001" if p < 0.001 else f"p = {p:.2g}"
        title = f"Schoenfeld, {name}: {test}"
        if term != name and term in tested:
            title += f" for {term}"
        scale = (
            fitted.effect_scale("location") if name in params else "multiple of the fitted effect"
        )
        shown = times, km_times, found.table[name].to_numpy(), found.weights, params.get(name, 1.0)
        panels.append(
            style.Panel(partial(_draw, *shown, (fitted.measured, scale, title)), optional=True)
        )
    return panels


def _draw(
    times: np.ndarray,
    km_times: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    constant: float,
    words: tuple[str, str, str],
    ax: Axes,
) -> None:
    """Draw the residuals against the Kaplan-Meier transform of time, which the test also uses."""
    some = np.random.default_rng(0).permutation(len(times))[: marks.MOST_POINTS]
    marks.cloud(ax, km_times[some], residuals[some])
    centres, mean, se, sd = marks.running_mean(km_times, residuals, weights)
    band = marks.band(mean, marks.Z_95 * se * sd)
    marks.zero_line(ax)
    ax.axhline(constant, color=style.PALETTE[1], linestyle="--", linewidth=1.1)
    marks.curves(ax, centres, [band])
    # The residuals of a rare level lie far out, and must not flatten the curve.
    low, high = np.quantile(residuals, [0.02, 0.98])
    low, high = min(low, band.min(), 0), max(high, band.max(), 0)
    if low < high:
        ax.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    order = np.argsort(times)
    wanted = np.interp(np.linspace(0.02, 0.98, 5) * km_times.max(), km_times[order], times[order])
    ticks = np.unique([float(f"{time:.2g}") for time in wanted])
    ticks = ticks if len(ticks) > 3 else np.unique(wanted)
    ax.set_xticks(
        np.interp(ticks, times[order], km_times[order]), list(map(marks.value_name, ticks))
    )
    style.label(ax, *words)
