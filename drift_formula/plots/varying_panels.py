"""A varying effect along the response: a hazard ratio over time, or a coefficient by threshold."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from drift_formula.fitted.base import Results
from drift_formula.plots import marks, style
from drift_formula.plots.marks import Scale


def varying_panels(
    results: Results, label: str, scale: Scale, alpha: float, simultaneous: bool
) -> Iterator[style.Panel]:
    """One for each of the term's coefficients, with its mean as a dashed line."""
    effects = results.partial_effect(label, alpha=alpha, simultaneous=simultaneous)
    p, params = results.term_tests().loc[label, "pvalue"], results.params
    test = "" if np.isnan(p) else ", constancy p " + ("< 0.001" if p < 0.001 else f"= {p:.2g}")
    names = effects["coefficient"]
    for name in names.unique():
        title = label + test if label == f"varying({name})" else f"{name} in {label}{test}"
        yield style.Panel(partial(_draw, effects[names == name], params[name], scale, title))


def _threshold(name: str) -> str:
    below, _, above = name.partition("|")
    return (
        style.plain(name)
        if len(name) < 10
        else f"{style.wrapped(below, 14)} |\n{style.wrapped(above, 14)}"
    )


def _draw(effects: pd.DataFrame, mean: float, scale: Scale, title: str, ax: Axes) -> None:
    along, band = effects.iloc[:, 1], effects[["effect", "lower", "upper"]].to_numpy()
    if pd.api.types.is_numeric_dtype(along):
        marks.curves(ax, along.to_numpy(), [scale.shown(band)])
        scale.mark(ax, "y")
        marks.keep_curves_legible(ax, scale.shown(band)[None])
        marks.mark_axis(ax, "x", along)
    else:
        marks.dots(ax, np.arange(len(band)), [scale.shown(band)])
        scale.mark(ax, "y")
        ax.set_xticks(range(len(band)), [_threshold(name) for name in along])
        ax.set_xlim(-0.5, len(band) - 0.5)
    ax.axhline(
        float(scale.shown(np.array(mean))), color=style.PALETTE[1], linestyle="--", linewidth=1
    )
    style.label(ax, along.name, scale.name, title)
