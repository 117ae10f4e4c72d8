"""Measuring a series against its own recent values, so that one model suits every level of it.

That lets one fit serve series of any size, and follow a series beyond its training range. A
continuous response and its lags are taken from their recent mean and divided by a recent size.
Under a log link, the lags are log ratios to the recent mean, whose log is a further column.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from drift_formula.data.dataset import Dataset
from drift_formula.formula.spec import TermSpec

# The mean of k changes is raised by this over k, about as Student's quantiles exceed normal ones.
_FEW_CHANGES = 1.5
_LEAST_CHANGE = 1e-4  # the smallest size of the changes, relative to that of the values
# The share of the recent mean that is added to a lag before its log, beside half a count. It allows
# zeros. A larger share inflates the coefficients that zeros need, until rising paths explode.
_DAMPING = 0.1

# The sums over a window, in their order: the total and the number of the values that are present,
# of the absolute values that are not 0, and of the absolute changes that are not 0.
_TOTAL, _PRESENT, _ABSOLUTE, NONZERO, _CHANGE, _CHANGED = range(6)

# The key of the offset that takes the autoregression of the frame out of the location again.
AUTOREGRESSION = "autoregression of the frame"


def contributions(values: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Return what each value adds to the six sums over a window, given an adjacent value."""
    sizes, changes = np.abs(values), np.abs(values - neighbours)
    each = np.stack([values, 0 * values + 1, sizes, sizes > 0, changes, changes > 0])
    return np.where(np.isnan(each), 0.0, each)


def window_sums(values: np.ndarray, places: np.ndarray, window: int) -> np.ndarray:
    """Return the summed `contributions` of the ``window`` values before each of some places."""
    each, sizes = contributions(values, np.roll(values, 1)), (window,) * 4 + (window - 1,) * 2
    # A cumulative sum would lose the digits of a small series that follows a large one.
    sums = (np.convolve(row, np.ones(size)) for row, size in zip(each, sizes, strict=True))
    return np.stack([total[places - 1] for total in sums])


def row_sums(windows: np.ndarray) -> np.ndarray:
    """Return the summed `contributions` of each row of values."""
    before = np.column_stack([windows[:, :1], windows[:, :-1]])
    return contributions(windows, before).sum(2)


@dataclass(frozen=True)
class Scaling:
    """How a response and its lags are measured against the values in a window before each row.

    Attributes
    ----------
    expression : str
        The response.
    window : int
        The number of earlier steps. Those without a value are skipped.
    logarithmic, counts : bool
        Whether lags enter as log ratios (the response is then unscaled), and whether it is a count.
    centred : bool
        Whether the recent mean is subtracted.
    powers : pair of float
        The divisor is the product of these powers of the mean absolute value and of the mean
        absolute change. Both leave out zeros.
    floor : float
        The mean absolute value that is assumed for a window of zeros.
    ratio : float
        The mean absolute change that is assumed for a constant window, relative to its level.
    slopes : dict of ndarray
        An autoregression on the scaled lags of each label, which is subtracted from the response
        too. The transformation then describes the errors, and need not follow the lags' own range.
    terms : tuple of str
        Those of the labels that are terms of the location. An offset takes their autoregression out
        of the location, so that their coefficients and tests are those of their whole effect.
    precision : float
        What that offset is multiplied by: 1 over the standard deviation of the errors.
    """

    expression: str
    window: int
    logarithmic: bool = False
    counts: bool = False
    centred: bool = False
    powers: tuple[float, float] = (0.0, 0.0)
    floor: float = 1.0
    ratio: float = 1.0
    slopes: dict[str, np.ndarray] = field(default_factory=dict)
    terms: tuple[str, ...] = ()
    precision: float = 1.0

    def _sizes(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean absolute value and the mean absolute change in each window."""
        # The mean of a logarithmic model includes the zeros, as the mean that it predicts does.
        level = sums[_ABSOLUTE] / sums[_PRESENT if self.logarithmic else NONZERO].clip(1)
        level = np.where((sums[NONZERO] > 0) & (level > 0), level, self.floor)
        level = level + self.floor * (sums[NONZERO] > 0) if self.counts else level
        change = np.where(
            sums[_CHANGED] > 0, sums[_CHANGE].clip(0) / sums[_CHANGED].clip(1), self.ratio * level
        )
        return level, change * (
            1 + _FEW_CHANGES / (sums[_PRESENT] - 1).clip(1)
        ) + _LEAST_CHANGE * level

    def with_floor(self, sums: np.ndarray) -> "Scaling":
        """Return the scaling with the floor and the ratio that suit these training windows."""
        if self.counts:
            return replace(self, floor=0.5 / self.window)
        level, change = self._sizes(sums)
        floor = np.quantile(level[sums[NONZERO] > 0], 0.01) if sums[NONZERO].any() else 1.0
        ratio = np.median((change / level)[sums[_CHANGED] > 0]) if sums[_CHANGED].any() else 1.0
        floor /= self.window if self.logarithmic else 1  # as if it had one such value
        return replace(self, floor=float(floor), ratio=float(ratio))

    def frame(self, sums: np.ndarray) -> np.ndarray | None:
        """Return the centre and the divisor of each row's response, as (rows, 2), if it has any."""
        if self.logarithmic:
            return None
        level, change = self._sizes(sums)
        divisor = level ** self.powers[0] * change ** self.powers[1]
        return np.column_stack([self.centred * sums[_TOTAL] / sums[_PRESENT].clip(1), divisor])

    def scaled(self, lags: np.ndarray, sums: np.ndarray, frame: np.ndarray | None) -> np.ndarray:
        """Return lags of the response, standardised by their `frame` or else as log ratios."""
        if frame is not None:
            return (lags - frame[:, :1]) / frame[:, 1:]
        level = self._sizes(sums)[0][:, None]
        least = _DAMPING * level + self.counts / 2
        ratios = np.where(sums[NONZERO, :, None] > 0, (lags.clip(0) + least) / (level + least), 1.0)
        return np.log(np.column_stack([ratios, level]))

    def labels(self, lags: list[TermSpec]) -> list[str]:
        """Return the labels of those of the lags that are of the response itself."""
        return [spec.label for spec in lags if spec.arguments[0] == self.expression]

    def applied(self, rows: Dataset, lags: list[TermSpec], sums: np.ndarray) -> Dataset:
        """Return the rows with their lags scaled, and with the frame of their response."""
        frame = self.frame(sums)
        found = {x: self.scaled(rows.numbers(x), sums, frame) for x in self.labels(lags)}
        if frame is not None:
            parts = {x: found[x] @ slopes for x, slopes in self.slopes.items() if x in found}
            frame[:, 0] += frame[:, 1] * sum(parts.values())
            restored = (self.precision * part for x, part in parts.items() if x in self.terms)
            found[AUTOREGRESSION] = -sum(restored, np.zeros(len(rows)))
        return replace(rows, variables=rows.variables | found, frame=frame)

    @property
    def changes_anything(self) -> bool:
        return self.logarithmic or self.centred or any(self.powers)

    def notes(self, left_out: int) -> tuple[str, ...]:
        """Return sentences for the summary, given the number of rows that have no recent level."""
        reason = f"Left out {left_out:,} rows in which a series stops, stands still or starts anew."
        return (self._description, reason)[: 1 + bool(left_out)]

    @property
    def _description(self) -> str:
        recent = f"over the last {self.window} steps"
        if self.logarithmic:
            return (
                f"The lags of {self.expression} enter as log ratios to its mean {recent}, beside "
                "the log of that mean."
            )
        names = "mean absolute value", "mean absolute change"
        sizes = " times its ".join(name for name, p in zip(names, self.powers, strict=True) if p)
        divisor = "the square root of " * (0.5 in self.powers) + f"its {sizes}"
        steps = ["centred at its mean"] * self.centred + [f"divided by {divisor}"] * bool(sizes)
        return (
            f"In each row, {self.expression} is {' and '.join(steps)} {recent}, and its lags "
            "likewise. Effects are on that scale, and predictions are in the original units."
        )
