"""Scaled Schoenfeld residuals over time, whose local mean is the coefficient at that time."""

from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from scipy import special

from drift_formula.fitted.base import Results
from drift_formula.inference.proportionality import check_proportionality
from drift_formula.inference.schoenfeld import has_risk_sets, scaled_residuals, time_scale
from drift_formula.plots import marks, style
from drift_formula.plots.running_mean import running_mean

_MOST_PANELS = 12
_MOST_POINTS = 2_000


def schoenfeld_panels(
    results: Results, labels: list[str] | None, tests: pd.DataFrame | None
) -> list[style.Panel]:
    """For each coefficient of these terms, or of all, if the fit is one of proportional hazards.

    Of many, each term has the one that trends most, and the smallest p-values come first.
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
    clock, params = time_scale(rows, times).numpy(), results.params
    if labels is None and len(names) > _MOST_PANELS:
        trends = ((clock - clock.mean()) @ found.table / found.table.std()).abs()
        each = {found.terms[name]: name for name in trends.sort_values(na_position="first").index}
        worst = sorted(each, key=lambda term: pvalues.get(term, 1.0))[:_MOST_PANELS]
        names = [name for name in names if name in map(each.get, worst)]
    panels = []
    for name in names:
        term, p = found.terms[name], pvalues.get(found.terms[name], np.nan)
        test = "varies" if np.isnan(p) else "p < 0.001" if p < 0.001 else f"p = {p:.2g}"
        title = f"Schoenfeld, {name}: {test}" + f" for {term}" * (term != name and term in tested)
        scale = (
            fitted.effect_scale("location") if name in params else "multiple of the fitted effect"
        )
        shown = times, clock, found.table[name].to_numpy(), found.weights, params.get(name, 1.0)
        panels.append(style.Panel(partial(_draw, *shown, (fitted.measured, scale, title))))
    return panels


def _draw(
    times: np.ndarray,
    clock: np.ndarray,
    residuals: np.ndarray,
    weights: np.ndarray,
    constant: float,
    words: tuple[str, str, str],
    ax: Axes,
) -> None:
    """Along the Kaplan-Meier scale that the test uses, on which events are evenly spread."""
    some = np.random.default_rng(0).permutation(len(times))[:_MOST_POINTS]
    marks.cloud(ax, clock[some], residuals[some])
    centres, mean, error, sd = running_mean(clock, residuals, weights)
    band = marks.band(mean, special.ndtri(0.975) * error * sd)
    marks.zero_line(ax)
    ax.axhline(constant, color=style.PALETTE[1], linestyle="--", linewidth=1.1)
    marks.curves(ax, centres, [band])
    # The residuals of a rare level lie far out, and must not flatten the curve.
    low, high = np.quantile(residuals, [0.02, 0.98])
    low, high = min(low, band.min(), 0), max(high, band.max(), 0)
    if low < high:
        ax.set_ylim(low - 0.1 * (high - low), high + 0.1 * (high - low))
    order = np.argsort(times)
    wanted = np.interp(np.linspace(0.02, 0.98, 5) * clock.max(), clock[order], times[order])
    ticks = np.unique([float(f"{time:.2g}") for time in wanted])
    ticks = ticks if len(ticks) > 3 else np.unique(wanted)
    ax.set_xticks(np.interp(ticks, times[order], clock[order]), list(map(marks.value_name, ticks)))
    style.label(ax, *words)
