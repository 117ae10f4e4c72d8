"""Plots along time: a forecast's fan, and the course of training."""

from typing import Any

import pandas as pd
from matplotlib.artist import Artist
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from drift_formula.plots import marks, style

_COVERAGES = (0.95, 0.8, 0.5)


def plot_forecast(forecast: Any, ax: style.AxesLike = None) -> Figure:
    """The last values, then the median and central intervals of the simulated paths."""
    figure, (panel,) = style.panels(1, ax, size=(7.0, 3.6))
    past, x = forecast.history, marks.positions(forecast.paths.index)
    # A single step would be a line and a fan of no width.
    marker = "o" if len(x) == 1 else ""
    handles: list[Artist] = [
        *panel.plot(marks.positions(past.index), past.to_numpy(), color="0.15", linewidth=1.1),
        *panel.plot(x, forecast.quantiles([0.5]).to_numpy(), color="#003A5C", marker=marker),
    ]
    for coverage, colour in zip(_COVERAGES, ("#D3E6F2", "#9DC8E2", "#5CA4CD"), strict=True):
        lower, upper = forecast.quantiles([0.5 - coverage / 2, 0.5 + coverage / 2]).to_numpy().T
        width = 8 if marker else 0
        handles.append(panel.fill_between(x, lower, upper, color=colour, linewidth=width))
    panel.legend(
        handles,
        ["observed", "median", *(f"{coverage:.0%}" for coverage in _COVERAGES)],
        loc="lower left",
        bbox_to_anchor=(0, 1),
        ncols=len(handles),
        frameon=False,
        fontsize="small",
    )
    style.label(panel, marks.mark_axis(panel, "x", forecast.paths.index) or "row", past.name or "")
    return figure


def plot_history(history: pd.DataFrame, ax: style.AxesLike = None) -> Figure:
    """The loss at each epoch, with the best on the validation rows marked."""
    figure, (panel,) = style.panels(1, ax, size=(5.5, 3.6))
    losses = history.dropna(axis="columns", how="all")
    names = list(losses.columns)
    handles = [
        panel.plot(losses.index, losses[name], color=colour, linestyle=dashes)[0]
        for name, colour, dashes in zip(names, style.PALETTE, style.LINES, strict=False)
    ]
    if "validation" in losses:
        best = losses.index[int(losses["validation"].argmin())]
        handles.append(panel.axvline(best, color=style.GREY, linewidth=0.8, linestyle=":"))
        names.append(f"best epoch, {best}")
    panel.xaxis.set_major_locator(MaxNLocator(integer=True))
    style.legend(panel, handles, names)
    style.label(panel, "epoch", "loss")
    return figure
