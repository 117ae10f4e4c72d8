"""Warnings that a prediction or an average depends on where the response was never observed."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data.columns import level_name
from drift_formula.data.rounding import snap_to
from drift_formula.engine.device import real
from drift_formula.exceptions import DataWarning, warn
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.formula.spelling import listing

_TAIL = 0.05  # a mean rests on the extrapolated tail once censoring hides this much probability


@dataclass(frozen=True)
class Extrapolation:
    """Checks of some rows' distributions against the range of the training responses.

    ``open_ends`` says whether any training row was left-censored, and whether any was
    right-censored. The ``warn_of`` methods are for single rows. The ``of_average`` methods yield
    their messages, so that the caller can give each once for all its averages.
    """

    distribution: PredictiveDistribution
    open_ends: tuple[bool, bool]

    def warn_of_means(self, means: np.ndarray) -> None:
        """Warn of rows whose mean depends much on the tail beyond the observed range."""
        if (seen := self.distribution.seen) is None or not len(means):
            return
        low, high = seen.tolist()
        dragged = (real(means) > high) & self.distribution.support.exponential
        if not (any(self.open_ends) or dragged.any()):
            return
        tails = self._tails(low, high)
        # Either censoring hides much of the probability, or a thin tail holds most of the mean.
        resting = (real(self.open_ends) @ tails > _TAIL) | (dragged & (tails[1] < _TAIL))
        if resting.any():
            warn(self._mean_message(_in_rows(resting), self._range(low, high)), DataWarning)

    def warn_of_quantiles(self, name: str, values: np.ndarray) -> None:
        """Warn of quantiles, of shape (rows, points), that lie outside the observed range."""
        seen, support = self.distribution.seen, self.distribution.support
        if seen is None or not (any(self.open_ends) or support.steps):
            return
        low, high = seen.tolist()
        if support.steps:
            beyond = np.isinf(values)
        else:
            beyond = (self.open_ends[0] & (values < low)) | (self.open_ends[1] & (values > high))
            beyond &= ~np.isin(values, support.limits)
        if beyond.any():
            rows = _in_rows(beyond.any(1))
            warn(self._quantile_message(name, rows, self._range(low, high)), DataWarning)

    def warn_of_late_times(self, name: str, times: Tensor) -> None:
        """Warn of times, of shape (points, rows or 1), after the end of a row's follow-up."""
        if (ends := self.distribution.follow_up) is None or not len(self.distribution):
            return
        times = real(snap_to(times.numpy(), np.unique(ends.numpy())))
        times, ends = torch.broadcast_tensors(times, ends)
        if (late := (times > ends) & times.isfinite()).any():
            argument = f"{name}={float(times[late].min()):.6g}"
            warn(self._late_message(argument, self._end(float(ends[late].min()))), DataWarning)

    def of_average_mean(self, means: Tensor, shares: Tensor) -> Iterator[str]:
        """Yield the warnings for the mean of a mixture in which the rows have these shares."""
        if means.isinf().any():
            yield "The mean is infinite, because the fitted tail is too heavy. Use the median."
        observed = self._common_range()
        if observed and real(self._open_sides) @ self._tails(*observed) @ shares > _TAIL:
            yield self._mean_message("", self._range(*observed))

    def of_average_quantiles(self, name: str, values: Tensor) -> Iterator[str]:
        """Yield the warning for quantiles of a mixture."""
        bounds = () if self.distribution.support.steps else self.distribution.support.limits
        if (observed := self._common_range()) and self._beyond(values, observed, bounds).any():
            yield self._quantile_message(name, "", self._range(*observed))

    def of_average_at(self, points: Tensor, labels: pd.Index) -> Iterator[str]:
        """Yield the warning for a mixture that is evaluated at these values of the response."""
        if observed := self._common_range():
            beyond = self._beyond(points, observed, self.distribution.support.limits)
            if beyond.any():
                named = listing([level_name(value) for value in labels[beyond.numpy()]], 4)
                yield self._late_message(f"at={named}", self._range(*observed))

    @property
    def _open_sides(self) -> tuple[bool, bool]:
        """A step baseline is unknown after follow-up even if no row was censored."""
        return self.open_ends[0], self.open_ends[1] or self.distribution.support.steps

    def _common_range(self) -> tuple[float, float] | None:
        """Return the range that was observed in every row's stratum, if either side is open."""
        seen, ends = self.distribution.seen, self.distribution.follow_up
        if seen is None or ends is None or not any(self._open_sides):
            return None
        return float(seen[0]), float(ends.min())

    def _beyond(
        self, values: Tensor, observed: tuple[float, float], bounds: tuple[float, ...]
    ) -> Tensor:
        """Mark the values that pass an open side by more than rounding, except for ``bounds``."""
        (low, high), (left, right) = observed, self._open_sides
        slack = 1e-9 * max(abs(low), abs(high))
        beyond = (left & (values < low - slack)) | (right & (values > high + slack))
        return beyond & ~torch.isin(values, real(bounds))

    def _tails(self, low: float, high: float) -> Tensor:
        """Return each row's probability below ``low`` and above ``high``, as (2, rows)."""
        logs = self.distribution.logcdf(real([[low]])), self.distribution.logsf(real([[high]]))
        return torch.cat(logs).exp()

    def _end(self, high: float) -> str:
        ends = self.distribution.follow_up
        where = " in some rows' stratum" if ends is not None and ends.max() > high else ""
        return f"follow-up ends at {high:.6g}{where}"

    def _range(self, low: float, high: float) -> str:
        if self._open_sides == (False, True):
            return self._end(high)
        return f"the response was observed from {low:.6g} to {high:.6g}"

    def _mean_message(self, rows: str, observed: str) -> str:
        return (
            f"The mean rests on the extrapolated tail{rows}: {observed}, and much of the mean "
            'comes from beyond that. Prefer the median, which="rmst" or a survival probability.'
        )

    def _quantile_message(self, name: str, rows: str, observed: str) -> str:
        treatment = "given as inf" if self.distribution.support.steps else "extrapolated"
        return (
            f"The {name} is not reached within follow-up{rows}: {observed}, and a {name} beyond "
            f'that is {treatment}. Prefer which="survival" or "rmst" within that range.'
        )

    def _late_message(self, argument: str, observed: str) -> str:
        steps = self.distribution.support.steps
        return (
            f"{argument} is past follow-up: {observed}. The data say nothing about the curve "
            f"there, and it {'stays at its last value' if steps else 'is extrapolated'}."
        )


def _in_rows(marked: Tensor | np.ndarray) -> str:
    return f" in {int(marked.sum()):,} of {len(marked):,} rows"
