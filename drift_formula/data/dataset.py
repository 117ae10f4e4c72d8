"""The model-ready arrays that every later layer receives."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np
import pandas as pd

# The number of values that are stacked at once: 4 MB in single precision.
BATCH_VALUES = 2**20


@dataclass(frozen=True)
class Arrays:
    """A column with an array in each row, such as an image, a signal or an embedding.

    ``cells`` holds each row's array of this ``shape``, or None where it is missing. They are the
    caller's own arrays, in their own dtype. They are stacked one batch at a time, so that a column
    of images is never copied whole.
    """

    cells: np.ndarray
    shape: tuple[int, ...]

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Arrays":
        return replace(self, cells=self.cells[chosen])

    @property
    def size(self) -> int:
        """The number of values in each row's array."""
        return math.prod(self.shape)

    def missing(self) -> np.ndarray:
        return np.array([cell is None for cell in self.cells], dtype=bool)

    def stacked(self, gap: float = 0) -> np.ndarray:
        """Return one array of shape (rows, ...), with missing rows filled with ``gap``."""
        if not len(self):
            return np.zeros((0, *self.shape))
        return np.array([np.full(self.shape, gap) if c is None else c for c in self.cells])

    def batches(self) -> Iterator[np.ndarray]:
        """Yield stacked batches of rows."""
        step = max(BATCH_VALUES // self.size, 1)
        for start in range(0, len(self), step):
            yield self[start : start + step].stacked()


@dataclass(frozen=True)
class Response:
    """The response as bounds: ``lower < Y <= upper``, or ``Y == lower`` where the two are equal.

    Attributes
    ----------
    lower, upper : ndarray
        Infinite where the interval is open. A discrete value k (a count, or the position of a
        level) is the interval ``(k - 1, k]``, open below at 0 and open above at the last level.
    entry : ndarray or None
        The left truncation time, or -inf for an observation without one.
    value : ndarray
        The exact value, count, position of the level or right censoring time. It is NaN under left
        or interval censoring.
    observed : ndarray
        False for censored observations. A value on a bound of the support counts as observed,
        though its interval is open beyond that bound.
    cause : ndarray or None
        For competing risks, the position of the cause, counted from 1, or 0 if censored.
    """

    lower: np.ndarray
    upper: np.ndarray
    entry: np.ndarray | None
    value: np.ndarray
    observed: np.ndarray
    cause: np.ndarray | None = None

    @classmethod
    def uncensored(cls, values: np.ndarray) -> "Response":
        """Return the response that has exactly these values."""
        return cls(values, values, None, values, np.ones(len(values), dtype=bool))

    @property
    def exact(self) -> np.ndarray:
        return self.lower == self.upper

    def take(self, chosen: slice | np.ndarray) -> "Response":
        return replace(self, **{k: v[chosen] for k, v in vars(self).items() if v is not None})

    def scaled(self, centre: np.ndarray, unit: np.ndarray) -> "Response":
        """Return an uncensored response less a centre, and divided by a unit."""
        return Response.uncensored((self.value - centre) / unit)

    def of_cause(self, place: int) -> "Response":
        """Return the cause-specific response, in which all other causes count as censored."""
        is_cause = self.cause == place
        upper, value = (
            np.where(is_cause, self.upper, np.inf),
            np.where(is_cause, self.value, self.lower),
        )
        return replace(self, upper=upper, value=value, observed=self.observed & is_cause)


@dataclass(frozen=True)
class Factor:
    """A categorical variable.

    ``codes`` are positions in ``levels``, with -1 for a missing or unseen value. ``contrast`` and
    ``base`` are the coding and the reference level that ``C(...)`` asked for.
    """

    codes: np.ndarray
    levels: tuple[str, ...]
    ordered: bool = False
    contrast: str = "treatment"
    base: str | None = None

    def __getitem__(self, chosen: slice | np.ndarray) -> "Factor":
        return replace(self, codes=self.codes[chosen])

    def present(self) -> tuple[str, ...]:
        """Return the levels that occur."""
        seen = np.zeros(len(self.levels) + 1, dtype=bool)
        seen[self.codes] = True
        return self.levels if seen[:-1].all() else tuple(compress(self.levels, seen.tolist()))

    def positions(self, levels: Sequence[str]) -> np.ndarray:
        """Return each row's position in another list of levels, or -1 if it is not there."""
        if tuple(levels) == self.levels:
            return self.codes
        place = {level: position for position, level in enumerate(levels)}
        return np.array([*(place.get(level, -1) for level in self.levels), -1])[self.codes]

    def to_series(self) -> pd.Series:
        """Return the factor as a categorical Series."""
        return pd.Series(pd.Categorical.from_codes(self.codes, pd.Index(self.levels), self.ordered))


@dataclass(frozen=True)
class LinearBlock:
    """The design columns of one linear term, without an intercept.

    The main effect of a factor is stored compactly. Under treatment coding, ``values`` is None and
    ``codes`` is each row's column, or -1 for the reference level. Under other contrasts, ``values``
    has a row per level, which ``codes`` selects. For all other terms ``codes`` is None and
    ``values`` has a row per observation. ``numeric`` is False if the term consists only of factors.
    """

    label: str
    names: tuple[str, ...]
    values: np.ndarray | None
    codes: np.ndarray | None
    numeric: bool

    def dense(self) -> np.ndarray:
        """Return the design columns, with a row per observation."""
        if self.values is None:
            return np.equal.outer(np.asarray(self.codes), np.arange(len(self.names))).astype(float)
        return self.values if self.codes is None else self.values[self.codes]

    def take(self, chosen: slice | np.ndarray) -> "LinearBlock":
        if self.codes is not None:
            return replace(self, codes=self.codes[chosen])
        return self if self.values is None else replace(self, values=self.values[chosen])


@dataclass(frozen=True)
class Dataset:
    """The usable rows of a table, encoded for the model and in their original order.

    Attributes
    ----------
    index : Index
        The index of the caller's whole table.
    kept : ndarray
        The positions of the usable rows in that table.
    weights : ndarray
    variables : dict
        The arguments of special terms, keyed by expression. The matrix of a ``lags`` term (lag 1
        first) is keyed by the term's label.
    linear : dict
        The linear terms of each parameter, and the random slopes of each random term.
    response : Response or None
    trials : ndarray or None
        The numbers of trials of a ``Binomial`` response, if the table has them.
    frame : ndarray or None
        The centre and the unit of each row's response, as (rows, 2), if the model measures a series
        against its recent values. The lags in ``variables`` are measured so already.
    """

    index: pd.Index
    kept: np.ndarray
    weights: np.ndarray
    variables: dict[str, np.ndarray | Factor | Arrays]
    linear: dict[str, tuple[LinearBlock, ...]]
    response: Response | None
    trials: np.ndarray | None = None
    frame: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.kept)

    def numbers(self, expression: str) -> np.ndarray:
        values = self.variables[expression]
        assert isinstance(values, np.ndarray)
        return values

    def arrays(self, expression: str) -> Arrays:
        values = self.variables[expression]
        assert isinstance(values, Arrays)
        return values

    def factor(self, expression: str) -> Factor:
        values = self.variables[expression]
        assert isinstance(values, Factor)
        return values

    @property
    def outcomes(self) -> Response:
        """The response. The rows must have been encoded with it."""
        assert self.response is not None
        return self.response

    def take(self, chosen: slice | np.ndarray) -> "Dataset":
        """Return a subset of the rows."""
        variables = {name: values[chosen] for name, values in self.variables.items()}
        linear = {part: tuple(b.take(chosen) for b in each) for part, each in self.linear.items()}
        response = None if self.response is None else self.response.take(chosen)
        trials = None if self.trials is None else self.trials[chosen]
        kept, weights = self.kept[chosen], self.weights[chosen]
        frame = None if self.frame is None else self.frame[chosen]
        return Dataset(self.index, kept, weights, variables, linear, response, trials, frame)

    def as_modelled(self) -> "Dataset":
        """Return the rows with their response measured in its ``frame``, as a fit sees it."""
        if self.frame is None:
            return self
        return replace(self, response=self.outcomes.scaled(*self.frame.T), frame=None)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Expand values of the usable rows to all of the caller's rows, with NaN elsewhere."""
        full = np.full((len(self.index), *values.shape[1:]), np.nan)
        full[self.kept] = values
        return full


def distinct_rows(
    columns: Iterable[np.ndarray], count: int, sort: bool = True
) -> tuple[np.ndarray, np.ndarray]:
    """Return the position of a row with each combination of values, and each row's combination.

    The columns have ``count`` rows. Combinations are numbered in lexicographic order, or without
    ``sort``, which is faster, in order of appearance.
    """
    keys, possible = np.zeros(count, dtype=np.int64), 1
    for column in columns:
        codes, values = pd.factorize(column, sort=sort, use_na_sentinel=False)
        if possible * len(values) >= 2**63:  # the keys would overflow
            keys, possible = pd.factorize(keys, sort=sort)[0], count
        keys, possible = keys * len(values) + codes, possible * len(values)
    codes, combinations = pd.factorize(keys, sort=sort)
    examples = np.zeros(len(combinations), dtype=np.int64)
    examples[codes] = np.arange(count)
    return examples, codes
