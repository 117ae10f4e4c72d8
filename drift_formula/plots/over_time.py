"""The fan chart of a forecast, and the losses during training."""

from functools import partial
from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from drift_formula.plots import marks, style

# The coverage of each prediction interval, and its colour.
_FAN = {0.95: "#D3E6F2", 0.8: "#9DC8E2", 0.5: "#5CA4CD"}


def plot_forecasts(forecasts: dict[str, Any], ax: style.AxesLike = None) -> Figure:
    """Return a fan chart under each title: the last values, the median and prediction intervals."""
    each = enumerate(forecasts.items())
    panels = [style.Panel(partial(_fan, forecast, title, j == 0)) for j, (title, forecast) in each]
    return style.draw(panels, ax, size=(7.0, 3.6) if len(panels) == 1 else (4.8, 3.0))


def _fan(forecast: Any, title: str, legend: bool, ax: Axes) -> None:
    past, x = forecast.history, marks.positions(forecast.paths.index)
    # A single step would be a line and a fan of no width.
    marker, width = ("o", 8) if len(x) == 1 else ("", 0)
    ax.plot(marks.positions(past.index), past.to_numpy(), color="0.15", lw=1.1, label="observed")
    ax.plot(x, forecast.quantiles([0.5]).to_numpy(), color="#003A5C", marker=marker, label="median")
    for coverage, colour in _FAN.items():
        lower, upper = forecast.quantiles([0.5 - coverage / 2, 0.5 + coverage / 2]).to_numpy().T
        ax.fill_between(x, lower, upper, color=colour, linewidth=width, label=f"{coverage:.0%}")
    style.label(ax, marks.mark_axis(ax, "x", forecast.paths.index) or "row", past.name or "", title)
    if legend:
        place: dict[str, Any] = {"loc": "lower left", "bbox_to_anchor": (0, 1.08 if title else 1)}
        ax.legend(ncols=5, frameon=False, fontsize="small", columnspacing=1.0, **place)


def plot_history(history: pd.DataFrame, ax: style.AxesLike = None) -> Figure:
    """Return a plot of the losses in each epoch, with the lowest validation loss marked."""
    losses = history.dropna(axis="columns", how="all")
    return style.draw([style.Panel(partial(_losses, losses))], ax, size=(5.5, 3.6))


def _losses(losses: pd.DataFrame, ax: Axes) -> None:
    for name, colour, dashes in zip(losses, style.PALETTE, style.LINES, strict=False):
        ax.plot(losses[name], color=colour, linestyle=dashes, label=name)
    if "validation" in losses:
        best = losses.index[int(losses["validation"].argmin())]
        ax.axvline(best, color=style.GREY, lw=0.8, linestyle=":", label=f"best epoch, {best}")
    ax.locator_params(axis="x", integer=True)
    style.legend(ax, *ax.get_legend_handles_labels())
    style.label(ax, "epoch", "loss")
