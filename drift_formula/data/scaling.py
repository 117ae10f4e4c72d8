"""Measuring a series against its own recent values, so that one model suits every level of it.

That lets one fit serve series of any size, and follow a series beyond its training range. A
continuous response and its lags are taken from their recent mean and divided by a recent size.
Under a log link, the lags are log ratios to the recent mean, whose log is a further column.
"""

import math
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from drift_formula.data.dataset import Dataset
from drift_formula.formula.spec import TermSpec

# A size of 0, as after a stretch of equal values, is raised by this share of a small typical one.
_FLOOR = 0.1
_LEAST_CHANGE = 1e-4  # the smallest size of the changes, relative to that of the values
_ZERO_AMOUNT = 0.05  # what is added to an amount before its log, relative to the recent mean
# The powers of the recent size of the values and of their changes that are tried as a divisor.
_POWERS = ((0.0, 0.0), (1.0, 0.0), (0.0, 1.0), (0.5, 0.5), (0.5, 0.0), (0.0, 0.5))
# The log-likelihood by which a fixed mean must beat a recent one. It is half the square of the 5%
# critical value of the Dickey-Fuller test, whose null hypothesis is that there is no fixed mean.
_FIXED_MEAN = 2.86**2 / 2
_ANY_DIVISOR = 1.96**2 / 2  # and that by which a divisor must beat none
_PILOT_ROWS, _PILOT_COLUMNS = 5000, 60  # of the least-squares fits by which the scaling is chosen


def contributions(values: np.ndarray, neighbours: np.ndarray) -> np.ndarray:
    """Return what values add to the sums over a window, given their neighbours inside it.

    The sums are of the values that are present, of their sizes and of 1, and then of the sizes of
    the changes between neighbours and of 1.
    """
    changes = np.abs(values - neighbours)
    each = np.stack([values, np.abs(values), 0 * values + 1, changes, 0 * changes + 1])
    return np.where(np.isnan(each), 0.0, each)


def window_sums(values: np.ndarray, places: np.ndarray, window: int) -> np.ndarray:
    """Return the summed `contributions` of the ``window`` values before each of some places."""
    each, sizes = contributions(values, np.roll(values, 1)), (window,) * 3 + (window - 1,) * 2
    # A cumulative sum would lose the digits of a small series that follows a large one.
    sums = (np.convolve(row, np.ones(size)) for row, size in zip(each, sizes, strict=True))
    return np.stack([total[places - 1] for total in sums])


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
        Whether the lags become log ratios while the response stays as it is, and whether it counts.
    centred : bool
        Whether the recent mean is subtracted.
    powers : pair of float
        The divisor is the product of these powers of the mean absolute value and of the mean
        absolute change.
    floors : pair of float
        What is added to those two means.
    ratio : float
        The typical ratio of the second to the first, for a window with a single value.
    """

    expression: str
    window: int
    logarithmic: bool = False
    counts: bool = False
    centred: bool = False
    powers: tuple[float, float] = (0.0, 0.0)
    floors: tuple[float, float] = (0.0, 0.0)
    ratio: float = 1.0

    def _sizes(self, sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean absolute value and the mean absolute change in each window."""
        level = sums[1].clip(0) / sums[2].clip(1) + self.floors[0]
        change = np.where(sums[4] > 0.5, sums[3].clip(0) / sums[4].clip(1), self.ratio * level)
        return level, change + _LEAST_CHANGE * level + self.floors[1]

    def with_floors(self, sums: np.ndarray) -> "Scaling":
        """Return the scaling with the floors and the ratio that suit these training windows."""
        level, change = sums[1] / sums[2].clip(1), sums[3] / sums[4].clip(1)
        least = [np.quantile(x[x > 0], 0.01) if (x > 0).any() else 1.0 for x in (level, change)]
        floors = 0.5 / self.window if self.counts else _FLOOR * least[0], _FLOOR * least[1]
        ratio = np.median((change / (level + floors[0]))[change > 0]) if change.any() else 1.0
        return replace(self, floors=(float(floors[0]), float(floors[1])), ratio=float(ratio))

    def frame(self, sums: np.ndarray) -> np.ndarray | None:
        """Return the centre and the divisor of each row's response, as (rows, 2), if it has any."""
        if self.logarithmic:
            return None
        level, change = self._sizes(sums)
        divisor = level ** self.powers[0] * change ** self.powers[1]
        return np.column_stack([self.centred * sums[0] / sums[2].clip(1), divisor])

    def scaled(self, lags: np.ndarray, sums: np.ndarray) -> np.ndarray:
        """Return the columns that stand for these lags of the response."""
        if (frame := self.frame(sums)) is not None:
            return (lags - frame[:, :1]) / frame[:, 1:]
        level = self._sizes(sums)[0][:, None]
        least = 1.0 if self.counts else _ZERO_AMOUNT * level
        return np.log(np.column_stack([(lags.clip(0) + least) / (level + least), level]))

    def labels(self, lags: list[TermSpec]) -> list[str]:
        """Return the labels of those of the lags that are of the response itself."""
        return [spec.label for spec in lags if spec.arguments[0] == self.expression]

    def applied(self, rows: Dataset, lags: list[TermSpec], sums: np.ndarray) -> Dataset:
        """Return the rows with their lags scaled, and with the frame of their response."""
        scaled = {label: self.scaled(rows.numbers(label), sums) for label in self.labels(lags)}
        return replace(rows, variables=rows.variables | scaled, frame=self.frame(sums))

    def chosen(self, rows: Dataset, labels: list[str], sums: np.ndarray) -> tuple["Scaling", float]:
        """Return the centring and divisor that suit the rows best, and their gain per row.

        Each is judged by a least-squares fit to the lags with these ``labels`` and to the numeric
        covariates. The criterion is Laplace's log-likelihood, which a few outliers do not decide.
        """
        chosen = slice(None, None, len(rows) // _PILOT_ROWS + 1)
        rows, sums = rows.take(chosen), sums[:, chosen]
        most, y = min(_PILOT_COLUMNS, max(len(rows) // 4, 1)), rows.outcomes.value
        lags = np.column_stack([rows.numbers(label) for label in labels])[:, :most]
        others = _covariates(rows)[:, : most + 1]

        def score(scaling: Scaling) -> float:
            centre, divisor = np.asarray(scaling.frame(sums)).T
            columns, scaled = np.column_stack([scaling.scaled(lags, sums), others]), y - centre
            columns /= np.abs(columns).max(0).clip(1e-300)
            residuals = scaled / divisor - columns @ np.linalg.lstsq(columns, scaled / divisor)[0]
            return -len(y) * math.log(np.abs(residuals).mean() + 1e-300) - np.log(divisor).sum()

        each = [replace(self, centred=c, powers=p) for c, p in product((False, True), _POWERS)]
        scores = np.array([score(scaling) for scaling in each])
        priors = [_FIXED_MEAN * x.centred - _ANY_DIVISOR * any(x.powers) for x in each]
        best = int((scores + priors).argmax())
        return each[best], float(scores[best] - scores[0]) / len(y)

    @property
    def changes_anything(self) -> bool:
        return self.logarithmic or self.centred or any(self.powers)

    @property
    def note(self) -> str:
        """A sentence for the summary."""
        recent = f"over the last {self.window} steps"
        if self.logarithmic:
            return (
                f"The lags of {self.expression} enter as log ratios to its mean {recent}, beside "
                "the log of that mean."
            )
        names = "its mean absolute value", "its mean absolute change"
        factors = " times ".join(name for name, p in zip(names, self.powers, strict=True) if p)
        root = "the square root of " * (0.5 in self.powers)
        steps = ["measured from its mean"] * self.centred + [f"divided by {root}{factors}"] * bool(
            factors
        )
        return (
            f"{self.expression} is {', and '.join(steps)}, {recent}, and so are its lags. Effects "
            "are on that scale, and predictions in the original units."
        )


def _covariates(rows: Dataset) -> np.ndarray:
    """Return a constant, and the location's numeric covariates with their missing values at 0."""
    linear = [block.dense() for block in rows.linear["location"] if block.numeric]
    numbers = [x for x in rows.variables.values() if isinstance(x, np.ndarray) and x.ndim == 1]
    return np.nan_to_num(np.column_stack([np.ones(len(rows)), *linear, *numbers]))
