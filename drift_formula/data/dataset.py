"""Clean rows, as every later layer receives them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from drift_formula.data.arrays import Arrays


@dataclass(frozen=True)
class Response:
    """Each row says ``lower < Y <= upper``, or ``Y == lower`` where the two are equal.

    Open bounds are infinite. A discrete value k (a count, or a level's position) is the interval
    ``(k - 1, k]``, open below at 0 and open above at the last level. ``entry`` is the bound of left
    truncation, -inf for a row without one. ``value`` is the number seen: the exact value, count,
    level position or time of right censoring, and NaN for other censoring. ``observed`` is False
    for censored rows. A value on a bound of the support is observed, and open beyond that bound.
    For ``Causes``, ``cause`` is each row's place among them from 1, and 0 if it is censored.
    """

    lower: np.ndarray
    upper: np.ndarray
    entry: np.ndarray | None
    value: np.ndarray
    observed: np.ndarray
    cause: np.ndarray | None = None

    @property
    def exact(self) -> np.ndarray:
        return self.lower == self.upper

    def take(self, chosen: slice | np.ndarray) -> "Response":
        return replace(self, **{k: v[chosen] for k, v in vars(self).items() if v is not None})

    def of_cause(self, place: int) -> "Response":
        """With the events of all other causes as censored."""
        own = self.cause == place
        upper, value = np.where(own, self.upper, np.inf), np.where(own, self.value, self.lower)
        return replace(self, upper=upper, value=value, observed=self.observed & own)


@dataclass(frozen=True)
class Factor:
    """Positions in ``levels``, or -1 if missing or unseen, and the coding ``C`` asked for."""

    codes: np.ndarray
    levels: tuple[str, ...]
    ordered: bool = False
    contrast: str = "treatment"
    base: str | None = None

    def __getitem__(self, chosen: slice | np.ndarray) -> "Factor":
        return replace(self, codes=self.codes[chosen])

    def present(self) -> tuple[str, ...]:
        """The levels that occur."""
        seen = np.zeros(len(self.levels) + 1, dtype=bool)
        seen[self.codes] = True
        return tuple(level for level, occurs in zip(self.levels, seen, strict=False) if occurs)

    def positions(self, levels: Sequence[str]) -> np.ndarray:
        """Each row's position in other levels, or -1."""
        if tuple(levels) == self.levels:
            return self.codes
        place = {level: position for position, level in enumerate(levels)}
        return np.array([*(place.get(level, -1) for level in self.levels), -1])[self.codes]

    def to_series(self) -> pd.Series:
        """The factor as pandas holds it."""
        return pd.Series(pd.Categorical.from_codes(self.codes, pd.Index(self.levels), self.ordered))


@dataclass(frozen=True)
class LinearBlock:
    """The design columns of one formulaic term, without an intercept.

    A lone factor is never expanded by row. With dummy coding ``values`` is None and ``codes`` is
    each row's column, or -1 for the reference level. With other contrasts ``values`` has a row per
    level and ``codes`` picks it. For other terms ``codes`` is None and ``values`` has all rows.
    ``numeric`` is False for columns that are made of factors alone.
    """

    label: str
    names: tuple[str, ...]
    values: np.ndarray | None
    codes: np.ndarray | None
    numeric: bool

    def dense(self) -> np.ndarray:
        """The columns with a row per observation."""
        if self.values is None:
            return np.equal.outer(np.asarray(self.codes), np.arange(len(self.names))).astype(float)
        return self.values if self.codes is None else self.values[self.codes]

    def take(self, chosen: slice | np.ndarray) -> "LinearBlock":
        if self.codes is not None:
            return replace(self, codes=self.codes[chosen])
        return self if self.values is None else replace(self, values=self.values[chosen])


@dataclass(frozen=True)
class Dataset:
    """The usable rows of a frame, in the frame's order.

    ``index`` is the caller's whole index and ``kept`` the positions of these rows in it.
    ``variables`` holds the arguments of special terms under their expressions, as float64 columns,
    factors or arrays, and the matrix of each ``lags`` term (lag 1 first) under the term's label.
    ``linear`` has a key for each parameter of the model, and for each random term with
    slopes. ``trials`` are those of a ``Binomial`` response, where the frame has them.
    """

    index: pd.Index
    kept: np.ndarray
    weights: np.ndarray
    variables: dict[str, np.ndarray | Factor | Arrays]
    linear: dict[str, tuple[LinearBlock, ...]]
    response: Response | None
    trials: np.ndarray | None = None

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
        """The response of rows that were encoded with it."""
        assert self.response is not None
        return self.response

    def take(self, chosen: slice | np.ndarray) -> "Dataset":
        """Some of the rows."""
        variables = {name: values[chosen] for name, values in self.variables.items()}
        linear = {part: tuple(b.take(chosen) for b in each) for part, each in self.linear.items()}
        response = None if self.response is None else self.response.take(chosen)
        trials = None if self.trials is None else self.trials[chosen]
        kept, weights = self.kept[chosen], self.weights[chosen]
        return Dataset(self.index, kept, weights, variables, linear, response, trials)

    def spread(self, values: np.ndarray) -> np.ndarray:
        """Values of the kept rows on all the caller's rows, with NaN for the others."""
        full = np.full((len(self.index), *values.shape[1:]), np.nan)
        full[self.kept] = values
        return full
