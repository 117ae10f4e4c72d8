"""The plot of Kaplan-Meier curves with confidence bands, above the numbers at risk."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from drift_formula.data.response import find_cause
from drift_formula.nonparametric.grouped_times import GroupedTimes
from drift_formula.plots import style
from drift_formula.tables.term_rows import cause_name

MAX_DRAWN = 20  # more curves cannot be told apart
# Finer steps and closer censoring marks than this fraction of the time axis cannot be seen.
_RESOLUTION = 1 / 4000
_NAME = 28  # characters of a group's name beside its numbers

Steps = dict[str, np.ndarray]


@dataclass(frozen=True)
class Drawing:
    """What to draw. ``steps`` has the life table of each curve of each group.

    ``counter`` returns each group's numbers at risk at some times, if they are to be shown.
    """

    data: GroupedTimes
    steps: Sequence[Sequence[Steps]]
    ticks: np.ndarray | None
    counter: Callable[[np.ndarray], list[np.ndarray]] | None
    bands: bool
    censoring: bool

    @property
    def names(self) -> list[str]:
        return [", ".join(levels) or "All" for levels in self.data.groups.to_numpy()]

    def figure(self, which: str | None, cause: Any, tested: Any, ax: style.AxesLike) -> Figure:
        causes, groups = self.data.causes, len(self.steps)
        kinds = ("incidence",) if causes else ("survival", "incidence")
        if which not in (None, *kinds):
            hint = " For event-free survival, use Surv(time, status != 0)." if causes else ""
            raise ValueError(f"which must be {' or '.join(map(repr, kinds))}, not {which!r}.{hint}")
        if cause is not None and not causes:
            raise ValueError(f"cause={cause!r} needs the response Causes(time, status).")
        if groups > MAX_DRAWN:
            raise ValueError(f"A plot has room for {MAX_DRAWN} curves, and there are {groups}.")
        chosen = range(len(causes) or 1) if cause is None else [find_cause(cause, causes, "cause=")]
        captions = self._captions(tested if groups > 1 else None)
        rising = (which or kinds[0]) == "incidence"
        panels = [style.Panel(partial(self._panel, at, rising, captions[at])) for at in chosen]
        margin = 0.07 * min(max(map(len, self.names)), _NAME) if self.counter else 0
        width = (5.6 if len(panels) == 1 else 4.6) + margin + 1.5 * (groups > 7)
        return style.draw(panels, ax, (width, 3.8 + (0.3 + 0.18 * groups) * bool(self.counter)))

    def _captions(self, results: Any) -> list[str]:
        if results is None:
            return [""] * len(self.steps[0])
        name, test = "log-rank", results.logrank
        if (gray := getattr(results, "gray", None)) is not None:
            name, test = "Gray's test", gray
        elif self.data.causes:
            name = "cause-specific log-rank"
        if len(self.data.strata.columns):
            name = f"stratified {name}"
        name = name[0].upper() + name[1:]
        return [
            "" if math.isnan(p) else f"{name} p < 0.001" if p < 0.001 else f"{name} p = {p:.3f}"
            for p in np.ravel(test.pvalue)
        ]

    def _axis(self) -> tuple[np.ndarray, float, float]:
        """Return the ticks, and where the axis starts and ends."""
        start, end = self.data.origin, float(self.data.rows.time.max())
        if self.ticks is not None:
            ticks = np.unique(self.ticks)
            return ticks, min(start, ticks[0]), ticks[-1] if ticks[-1] > start else end
        end = end if end > start else start + 1
        ticks = np.array(MaxNLocator(7, steps=[1, 2, 5, 10]).tick_values(start, end))
        return ticks[(ticks >= start) & (ticks <= end)], start, end

    def _panel(self, curve: int, rising: bool, caption: str, ax: Axes) -> None:
        ticks, start, end = self._axis()
        shades, handles, top = style.colours(len(self.steps)), [], 0.0
        for group, (curves, colour) in enumerate(zip(self.steps, shades, strict=True)):
            # Dashes tell the curves apart in a journal's black and white.
            look: dict[str, Any] = {
                "color": colour,
                "linestyle": style.LINES[group % len(style.LINES)],
            }
            top = max(top, self._curve(ax, curves[curve], rising, start, end, look))
            handles.append(Line2D([], [], **look))
        top = top if rising and top else 1.0
        ax.set_xticks(ticks)
        ax.set_xlim(start - 0.02 * (end - start), end + 0.02 * (end - start))
        ax.set_ylim(-0.02 * top, top * (min(1.25, 1.02 / top) if rising else 1.02))
        title = cause_name(self.data.causes[curve]) if self.data.causes else ""
        height = "Cumulative incidence" if rising else "Survival probability"
        style.label(ax, self.data.encoder.formula.response.measured, height)
        ax.set_title(style.wrapped(title, 24), loc="left", fontsize="medium")
        ax.set_title(caption, loc="right", fontsize="small", color=style.GREY)
        if len(handles) > 1:
            style.legend(ax, handles, self.names, ", ".join(self.data.groups.columns))
        if self.counter:
            self._numbers(ax, ticks, self.counter(ticks), shades)

    def _curve(
        self, ax: Axes, steps: Steps, rising: bool, start: float, end: float, look: dict[str, Any]
    ) -> float:
        """Draw one curve up to ``end``, and return the highest point drawn."""
        competing = bool(self.data.causes)
        count = steps["time"].searchsorted(self.data.tied_to_observed(np.array([end]))[0], "right")
        times = np.append(start, steps["time"][:count])
        lines = np.array(
            [steps[n][:count] for n in ("incidence" if competing else "survival", "lower", "upper")]
        )
        lines = np.pad(lines, ((0, 0), (1, 0)), constant_values=float(not competing))
        lines = 1 - lines if rising and not competing else lines
        cells = np.floor((times - start) / ((end - start) * _RESOLUTION))
        marks = np.flatnonzero(steps["censored"][:count]) + 1
        marks = marks[np.unique(cells[marks], return_index=True)[1]]
        if self.censoring:
            ax.plot(times[marks], lines[0, marks], "|", color=look["color"], ms=5, mew=0.8)
        kept = np.diff(cells, append=np.inf) > 0
        kept[0] = True
        x = np.append(times[kept], min(end, steps["time"][-1]))
        value, lower, upper = np.c_[lines[:, kept], lines[:, -1]]
        ax.step(x, value, where="post", linewidth=1.5, **look)
        if not self.bands:
            return float(value.max())
        # Both corners of each step, so that the last step before a missing bound is drawn in full.
        corners = x.repeat(2)[1:-1], lower[:-1].repeat(2), upper[:-1].repeat(2)
        ax.fill_between(*corners, color=look["color"], alpha=0.15, linewidth=0)
        return float(np.nanmax([value, lower, upper]))

    def _numbers(
        self, ax: Axes, ticks: np.ndarray, counts: list[np.ndarray], shades: list[str]
    ) -> None:
        """Write the numbers at risk. They are anchored to the axis label, so follow any layout."""
        size = FontProperties(size="small").get_size_in_points()
        texts = [[f"{count:,.0f}" for count in row] for row in counts]
        left = -size * (0.8 + 0.33 * max(len(row[0]) for row in texts))

        def write(text: str, x: float, system: str, shift: float, line: int, **look: Any) -> None:
            offset, anchor = (shift, -size * (0.4 + 1.45 * line)), (system, ax.xaxis.label)
            look |= {"xycoords": anchor, "textcoords": "offset points", "annotation_clip": False}
            ax.annotate(text, (x, 0), offset, va="top", fontsize=size, **look)

        write("Number at risk", 0, "axes fraction", 0, 0, fontweight="bold")
        for line, (name, row, colour) in enumerate(zip(self.names, texts, shades, strict=True), 1):
            short = (
                name if len(name) <= _NAME else f"{name[: _NAME // 2 - 1]}…{name[-_NAME // 2 :]}"
            )
            write(style.plain(short), 0, "axes fraction", left, line, ha="right", color=colour)
            for tick, text in zip(ticks, row, strict=True):
                write(text, tick, "data", 0, line, ha="center")
