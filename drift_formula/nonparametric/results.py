"""The results of ``kaplan_meier``: Kaplan-Meier or Aalen-Johansen curves, and their tests."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.data import Factor
from drift_formula.data.columns import level_labels
from drift_formula.engine.survival.kaplan_meier import AtRisk
from drift_formula.exceptions import DataWarning, warn
from drift_formula.formula.spelling import listing
from drift_formula.inference.coefficients import critical_value
from drift_formula.nonparametric.estimators import (
    INTERVAL_SCALES,
    Curves,
    LogRank,
    confidence_interval,
    estimate,
    first_time_at_level,
    gray,
    log_rank,
)
from drift_formula.nonparametric.grouped_times import GroupedTimes

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from statsmodels.iolib.summary import Summary

_TEST = ["statistic", "df", "pvalue"]


class KaplanMeier:
    """Survival or cumulative incidence curves by group, as `kaplan_meier` returns them.

    Each table starts with the grouping columns, and for ``Causes`` with ``cause``. The estimate is
    called ``survival``, or for ``Causes`` ``incidence``.
    """

    def __init__(self, data: GroupedTimes, limits: str, alpha: float) -> None:
        if limits not in INTERVAL_SCALES:
            raise ValueError(f"limits must be one of {INTERVAL_SCALES}, not {limits!r}.")
        self._data, self._conf_type, self._alpha = data, limits, alpha
        self._critical, self._rows = critical_value(alpha), data.rows.split(data.rows.group)
        self._curves = [estimate(rows, len(data.causes)) for rows in self._rows]
        self._warnings = tuple(self._empty_risk_set_warnings())
        for message in self._warnings:
            warn(message, DataWarning)

    def __repr__(self) -> str:
        count = self._data.rows.counts.sum()
        return f"<KaplanMeier {self._data.formula!r}, {count:,.10g} observations>"

    def _repr_html_(self) -> str:
        return self.summary().as_html()

    def _empty_risk_set_warnings(self) -> Iterator[str]:
        """Yield a warning for each group whose risk set empties before later rows enter."""
        for name, rows, curves in zip(self._data.names, self._rows, self._curves, strict=True):
            if not rows.delayed:
                continue
            order = np.argsort(rows.entry)
            reached = np.maximum.accumulate(rows.time[order])[:-1]
            gaps = reached[rows.entry[order][1:] > reached]
            ended = curves.times[:-1][curves.survival[:-1] == 0]
            if len(ended) or len(gaps):
                problem = "all who were at risk failed" if len(ended) else "no one was at risk just"
                when = f"at {ended[0]:g}" if len(ended) else f"after {gaps[0]:g}"
                yield (
                    f"In the curve of {name}, {problem} {when}, before later rows entered, so it "
                    "is unreliable from then on. Start the curves at a later time, with given=."
                )

    def _stack_tables(self, columns: list[list[dict[str, Any]]]) -> pd.DataFrame:
        """Stack the columns of each curve of each group into one table."""
        frames = [pd.DataFrame(each) for curves in columns for each in curves]
        curve = np.repeat(np.arange(len(frames)), [*map(len, frames)])
        group, cause = np.divmod(curve, len(columns[0]))
        frame = pd.concat(frames, ignore_index=True)
        if self._data.causes:
            frame.insert(0, "cause", Factor(cause, self._data.causes).to_series())
        # A grouping column that is called "time" or "events" is renamed.
        levels = self._data.groups.rename(columns={name: f"{name}_" for name in frame.columns})
        frame = pd.concat([levels.iloc[group].reset_index(drop=True), frame], axis=1)
        for name, column in frame.select_dtypes("category").items():
            frame[name] = column.cat.rename_categories([*level_labels([*column.cat.categories])])
        return frame

    def _estimates(self, values: np.ndarray, standard_errors: np.ndarray) -> dict[str, np.ndarray]:
        lower, upper = confidence_interval(values, standard_errors, self._conf_type, self._critical)
        name = "incidence" if self._data.causes else "survival"
        return {name: values, "se": standard_errors, "lower": lower, "upper": upper}

    def _steps(self, curves: Curves) -> list[dict[str, np.ndarray]]:
        return [
            {"time": curves.times, "at_risk": curves.at_risk, "events": events}
            | {"censored": curves.censored, **self._estimates(values, standard_errors)}
            for events, values, standard_errors in zip(
                curves.events, curves.values, curves.standard_errors, strict=True
            )
        ]

    @property
    def table(self) -> pd.DataFrame:
        """The life table, with a row for each ``time`` of an event or of censoring.

        It has the number ``at_risk`` just before that time, the ``events`` and the ``censored`` at
        it, and the estimate just after it, with its standard error (``se``) and confidence interval
        (``lower``, ``upper``).
        """
        return self._stack_tables([*map(self._steps, self._curves)])

    def _at_risk(self, times: np.ndarray) -> list[np.ndarray]:
        grid, places = np.unique(self._data.tied_to_observed(times), return_inverse=True)
        return [AtRisk.of(grid, r.entry, r.time).total(r.counts)[places] for r in self._rows]

    def at(self, times: Any) -> pd.DataFrame:
        """Return the curves at chosen times, with the number ``at_risk`` and the ``events`` so far.

        Beyond a group's follow-up the estimate is NaN, with a warning, unless no one survived.
        """
        times, columns = self._data.read_times(times), []
        read = self._data.tied_to_observed(times)
        start = np.full((len(self._data.causes) or 1, 1), float(not self._data.causes))
        for name, curves, at_risk in zip(
            self._data.names, self._curves, self._at_risk(times), strict=True
        ):
            passed, end = curves.times.searchsorted(read, "right"), curves.times[-1]
            if (late := (read > end) & (curves.survival[-1] > 0)).any():
                warn(
                    f"Follow-up of {name} ends at {end:g}, so there is no estimate at "
                    f"{listing([f'{time:g}' for time in times[late]])}.",
                    DataWarning,
                )
            events, values, standard_errors = (
                np.hstack([first, steps])[:, passed]
                for first, steps in (
                    (0 * start, curves.events.cumsum(1)),
                    (start, curves.values),
                    (0 * start, curves.standard_errors),
                )
            )
            values[:, late] = standard_errors[:, late] = np.nan
            columns.append(
                [
                    {"time": times, "at_risk": at_risk, "events": count, **self._estimates(*rest)}
                    for count, *rest in zip(events, values, standard_errors, strict=True)
                ]
            )
        return self._stack_tables(columns)

    def quantiles(self, probabilities: Any = 0.5) -> pd.DataFrame:
        """Return the ``time`` at which each ``probability`` of the event is reached.

        Its confidence interval lies between the times at which the curve's confidence bounds reach
        that probability. A time that is not reached within follow-up is NaN.
        """
        wanted = np.ravel(probabilities)
        if not (len(wanted) and wanted.dtype.kind == "f" and ((wanted > 0) & (wanted < 1)).all()):
            raise ValueError(f"probabilities must lie between 0 and 1, not {probabilities!r}.")

        def reached(steps: dict[str, np.ndarray]) -> dict[str, Any]:
            falling = (
                [1 - steps[name] for name in ("incidence", "upper", "lower")]
                if self._data.causes
                else [steps[name] for name in ("survival", "lower", "upper")]
            )
            found = (
                [first_time_at_level(steps["time"], each, 1 - p) for p in wanted]
                for each in falling
            )
            return {"probability": wanted} | dict(
                zip(("time", "lower", "upper"), found, strict=True)
            )

        return self._stack_tables([[*map(reached, self._steps(curves))] for curves in self._curves])

    @cached_property
    def _log_ranks(self) -> list[LogRank]:
        if len(self._curves) < 2:
            raise AttributeError("There is one group, so there is nothing to test.")
        causes = range(1, (len(self._data.causes) or 1) + 1)
        tests = [log_rank(self._data.rows, len(self._curves), cause) for cause in causes]
        if not any(test.df for test in tests):
            warn(
                "No event has two groups at risk in one stratum, so there is no test.", DataWarning
            )
        return tests

    @property
    def logrank(self) -> Any:
        """The log-rank test, with its ``statistic``, ``df`` and ``pvalue``.

        It also has each group's ``observed`` and ``expected`` events. For ``Causes`` it is a
        DataFrame with a row per cause, which tests that cause's hazard.
        """
        if not self._data.causes:
            return self._log_ranks[0]
        rows = [(test.statistic, test.df, test.pvalue) for test in self._log_ranks]
        return pd.DataFrame(rows, level_labels(self._data.causes).rename("cause"), _TEST)

    @property
    def gray(self) -> pd.DataFrame:
        """Gray's test of each cause's incidence: its ``statistic``, ``df`` and ``pvalue``."""
        rows, causes, groups = self._data.rows, self._data.causes, len(self._curves)
        if not causes or groups < 2:
            raise AttributeError("Gray's test needs the response Causes(...) and several groups.")
        if rows.delayed or rows.sampled:
            raise AttributeError(
                "Gray's test allows for neither entry times nor sampling weights. logrank does, "
                "and compares each cause's hazard."
            )
        tests = [gray(rows, groups, cause + 1) for cause in range(len(causes))]
        return pd.DataFrame(tests, level_labels(causes).rename("cause"), _TEST)

    def summary(self, at: Any = None) -> "Summary":
        """Return each group's counts and median, the tests, and the curves ``at`` chosen times.

        Medians have confidence intervals. For ``Causes`` there are no medians, and ``at`` defaults
        to the end of the shortest follow-up. The result is a statsmodels ``Summary``, with
        ``as_html()`` and ``as_latex()``.
        """
        from drift_formula.nonparametric.summary import summarise

        method = f"{100 * (1 - self._alpha):g}%, {self._conf_type}"
        return summarise(self, self._data, self._curves, at, method, self._warnings)

    def plot(
        self,
        which: str | None = None,
        *,
        cause: Any = None,
        at: Any = None,
        bands: bool = True,
        censoring: bool = True,
        at_risk: bool = True,
        pvalue: bool = True,
        ax: Any = None,
    ) -> "Figure":
        """Plot the curves, with the numbers at risk under the time axis.

        Parameters
        ----------
        which : {"survival", "incidence"}, optional
            The incidence of ``Surv`` is one minus its survival. ``Causes`` has only incidence.
        cause : optional
            One of ``Causes``. By default each has a panel.
        at : list, optional
            The ticks of the time axis, where the numbers at risk are shown. The last ends the plot.
        bands, censoring, at_risk, pvalue : bool, default True
            Whether to draw the pointwise confidence bands, a tick at each censored time, the
            numbers at risk, and the p-value of the log-rank test or of Gray's test.
        ax : Axes or sequence of Axes, optional

        Returns
        -------
        matplotlib.figure.Figure
        """
        from drift_formula.nonparametric.plot import Drawing

        steps = [*map(self._steps, self._curves)]
        ticks = None if at is None else self._data.read_times(at)
        counter = self._at_risk if at_risk else None
        drawing = Drawing(self._data, steps, ticks, counter, bands, censoring)
        return drawing.figure(which, cause, self if pvalue else None, ax)
