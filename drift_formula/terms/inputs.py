"""The inputs of ``deep`` and ``joint``: rescaled for our networks, unchanged for the user's."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.dataset import BATCH_VALUES, Arrays, Dataset, Factor
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.design.quantile_scale import QuantileScale, tally
from drift_formula.engine.device import REAL, real, whole
from drift_formula.engine.neural_network import NETWORK_ROWS
from drift_formula.exceptions import DataError
from drift_formula.formula.spelling import listing
from drift_formula.limits import MAX_INPUTS, check_cells

_NO_VALUES = QuantileScale.linear(0.0, 1.0, 0.0, 0.0)


def coarse_quantile_scale(values: np.ndarray, weights: np.ndarray) -> QuantileScale:
    """Return a quantile scale with seven knots. So few keep it smooth."""
    known = ~np.isnan(values)
    fine = QuantileScale.of(*tally(values[known], weights[known])) if known.any() else _NO_VALUES
    return QuantileScale(fine.centre, fine.spread, fine.at(torch.linspace(0, 1, 7, dtype=REAL)))


def positions(quantile_scale: QuantileScale, values: np.ndarray) -> Tensor:
    """Return the positions of the values on the quantile scale, from 0 to 1."""
    return quantile_scale.position(quantile_scale.standardise(real(values)))


def check_width(arguments: tuple[str, ...], rows: Dataset) -> None:
    """Raise `DataError` if there are more covariates and levels than a network accepts."""
    values = [rows.variables[name] for name in arguments]
    width = sum(len(v.levels) if isinstance(v, Factor) else 1 for v in values)
    if width > MAX_INPUTS:
        raise DataError(
            f"A network of {listing(arguments, 20)} would have {width:,} inputs, one per "
            f"number or level, and the limit is {MAX_INPUTS:,}. Use re() for a large factor."
        )
    check_cells(len(rows), width, f"A network of {listing(arguments, 20)}")


@dataclass(frozen=True)
class Inputs:
    """Maps numeric covariates to their quantile positions in [0, 1], and factors to dummies.

    A missing value gets the position 0.5, and each covariate in ``gaps`` gets a missing-value
    indicator at the end.
    """

    arguments: tuple[str, ...]
    quantile_scales: tuple[QuantileScale | None, ...]
    gaps: tuple[str, ...] = ()

    @classmethod
    def learn(cls, arguments: tuple[str, ...], rows: Dataset) -> "Inputs":
        check_width(arguments, rows)
        numbers = {
            x: rows.numbers(x) for x in arguments if not isinstance(rows.variables[x], Factor)
        }
        quantile_scales = {x: coarse_quantile_scale(v, rows.weights) for x, v in numbers.items()}
        gaps = tuple(x for x, v in numbers.items() if np.isnan(v).any())
        return cls(arguments, tuple(map(quantile_scales.get, arguments)), gaps)

    def blocks(self, rows: Dataset) -> Iterator[Tensor]:
        for name, quantile_scale in zip(self.arguments, self.quantile_scales, strict=True):
            if quantile_scale is None:
                groups = rows.factor(name)
                yield Columns.dummies(whole(groups.codes), len(groups.levels)).dense()
            else:
                yield positions(quantile_scale, rows.numbers(name)).nan_to_num(0.5)[:, None]
        yield from (real(np.isnan(rows.numbers(name)))[:, None] for name in self.gaps)

    def __call__(self, rows: Dataset) -> Tensor:
        return torch.cat([*self.blocks(rows)], 1)


_NORMAL_SPREAD = 1.28  # the spread of the `QuantileScale` of a standard normal variable
_MAX_Z = 4.0  # standard deviations, beyond which only a value's rank enters the network


@dataclass(frozen=True)
class InputMatrix:
    """The input matrix of a network, which is formed one batch of rows at a time.

    ``sources`` names the argument that each block of columns comes from. A missing array is filled
    with its argument's value in ``fills``.
    """

    blocks: tuple[Tensor | Arrays, ...]
    sources: tuple[str, ...]
    fills: dict[str, float]

    @cached_property
    def _matrix(self) -> Tensor | None:
        """The whole matrix if it has no arrays: it is then small, and faster to index at once."""
        tables = [block for block in self.blocks if isinstance(block, Tensor)]
        return torch.cat(tables, 1) if len(tables) == len(self.blocks) else None

    def __len__(self) -> int:
        return len(self.blocks[0])

    @property
    def has_arrays(self) -> bool:
        return self._matrix is None

    @property
    def widths(self) -> list[int]:
        return [b.size if isinstance(b, Arrays) else b.shape[1] for b in self.blocks]

    @property
    def width(self) -> int:
        return sum(self.widths)

    def by_column(self, by_block: list[bool] | list[float]) -> Tensor:
        """Return each block's value repeated for each of its columns."""
        return torch.tensor(by_block).repeat_interleave(torch.tensor(self.widths))

    def columns_of(self, arguments: Collection[str]) -> Tensor:
        """Return a mask of the columns that come from these arguments."""
        return self.by_column([source in arguments for source in self.sources])

    def __getitem__(self, rows: Tensor) -> Tensor:
        """Return the inputs of these rows, with the shape of ``rows`` plus an axis of columns."""
        if self._matrix is not None:
            return self._matrix[rows]
        flat, parts = rows.flatten(), []
        for block, source in zip(self.blocks, self.sources, strict=True):
            if isinstance(block, Arrays):
                stacked = block[flat.numpy()].stacked(self.fills[source])
                floats = stacked.astype(np.result_type(stacked, np.float32), copy=False)
                parts.append(torch.from_numpy(floats).flatten(1))
            else:
                parts.append(block[flat])
        return (parts[0] if len(parts) == 1 else torch.cat(parts, 1)).unflatten(0, rows.shape)

    def without(self, rows: Tensor, hidden: Tensor) -> Tensor:
        """Return the inputs of these rows, with the ``hidden`` columns set to their means."""
        return torch.where(hidden, self._means, self[rows]) if hidden.any() else self[rows]

    @cached_property
    def _means(self) -> Tensor:
        return self.moments(torch.full([len(self)], 1 / len(self), dtype=REAL))[0]

    def moments(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Return each column's mean and variance, under weights that sum to 1."""
        chunks = self.chunks(torch.arange(len(self)))
        mean, variance = torch.zeros(2, self.width, dtype=REAL)
        for rows in chunks:
            mean += shares[rows] @ self[rows].to(REAL)
        for rows in chunks:
            variance += shares[rows] @ (self[rows] - mean).square()
        return mean, variance

    def chunks(self, rows: Tensor, copies: int = 1) -> tuple[Tensor, ...]:
        """Split ``rows`` along their last axis, so that copies of a part take little memory."""
        size = min(BATCH_VALUES // self.width, NETWORK_ROWS) // math.prod(rows.shape[:-1]) // copies
        return rows.split(max(size, 1), -1)


def _array_means(arguments: tuple[str, ...], rows: Dataset) -> dict[str, float]:
    """Return the mean of all elements of each argument that holds arrays, or several lags."""
    means = {}
    for name in arguments:
        if isinstance(values := rows.variables[name], Arrays):
            total = sum(batch.sum(dtype=float) for batch in values.batches())
            means[name] = float(total / (values.size * (~values.missing()).sum()))
        elif isinstance(values, np.ndarray) and values.ndim == 2:
            means[name] = float(values.mean())
    return means


def _array_block(values: Any) -> Tensor | Arrays:
    return values if isinstance(values, Arrays) else real(values)


def _missing(values: np.ndarray | Arrays) -> np.ndarray:
    return values.missing() if isinstance(values, Arrays) else np.isnan(values)


def _with_missing(arguments: Collection[str], rows: Dataset) -> tuple[str, ...]:
    values = {name: rows.variables[name] for name in arguments}
    return tuple(x for x, v in values.items() if not isinstance(v, Factor) and _missing(v).any())


def _missing_indicators(gaps: tuple[str, ...], rows: Dataset) -> Iterator[tuple[str, Tensor]]:
    for name in gaps:
        yield name, real(_missing(rows.variables[name]))[:, None]  # type: ignore[arg-type]


def _features(blocks: list[tuple[str, Tensor | Arrays]], fills: dict[str, float]) -> InputMatrix:
    return InputMatrix(tuple(b for _, b in blocks), tuple(source for source, _ in blocks), fills)


@dataclass(frozen=True)
class ScaledInputs:
    """The inputs of the built-in network: `Inputs` at about unit variance, and then any arrays.

    With ``lines``, each numeric covariate also enters by its standardised value, from which a
    linear effect or a product is easier to learn than from a rank. It is False only in networks
    from older files, which were trained without those inputs. ``arrays`` has the mean of each
    argument that holds arrays, and ``array_gaps`` names those with missing training values.
    """

    arguments: tuple[str, ...]
    quantile_scales: tuple[QuantileScale | None, ...]
    gaps: tuple[str, ...] = ()
    lines: bool = False
    arrays: dict[str, float] = field(default_factory=dict)
    array_gaps: tuple[str, ...] = ()

    @classmethod
    def learn(cls, arguments: tuple[str, ...], rows: Dataset) -> "ScaledInputs":
        means = _array_means(arguments, rows)
        table = Inputs.learn(tuple(name for name in arguments if name not in means), rows)
        return cls(
            arguments, table.quantile_scales, table.gaps, True, means, _with_missing(means, rows)
        )

    @property
    def _table(self) -> Inputs:
        names = tuple(name for name in self.arguments if name not in self.arrays)
        return Inputs(names, self.quantile_scales, self.gaps)

    def __call__(self, rows: Dataset) -> InputMatrix:
        table, arrays = self._table, self.arrays
        pairs = zip((*table.arguments, *self.gaps), table.blocks(rows), strict=True)
        blocks: list[tuple[str, Tensor | Arrays]] = [(x, (b - 0.5) * 4) for x, b in pairs]
        for name, quantile_scale in zip(table.arguments, self.quantile_scales, strict=True):
            if quantile_scale is not None and self.lines:
                u = quantile_scale.standardise(real(rows.numbers(name))).clamp(*quantile_scale.ends)
                line = (_NORMAL_SPREAD * u).clamp(-_MAX_Z, _MAX_Z).nan_to_num()
                blocks.append((name, line[:, None]))
        blocks += [(x, (b - 0.5) * 4) for x, b in _missing_indicators(self.array_gaps, rows)]
        return _features(
            blocks + [(name, _array_block(rows.variables[name])) for name in arrays], arrays
        )

    def roles(self) -> list[str]:
        """Return the kind of each block: ``position``, ``dummies``, ``line`` or ``array``."""
        numbers = [
            "dummies" if quantile_scale is None else "position"
            for quantile_scale in self.quantile_scales
        ]
        lines = ["line"] * numbers.count("position") if self.lines else []
        arrays = ["dummies"] * len(self.array_gaps) + ["array"] * len(self.arrays)
        return numbers + ["dummies"] * len(self.gaps) + lines + arrays


@dataclass(frozen=True)
class RawInputs:
    """The inputs of the user's module: the arguments unchanged and in order, factors as dummies.

    A missing value is replaced by its argument's value in ``means``, and each argument in ``gaps``
    gets a missing-value indicator at the end. If the only argument holds arrays, ``shape`` is
    theirs.
    """

    arguments: tuple[str, ...]
    means: dict[str, float]
    gaps: tuple[str, ...]
    shape: tuple[int, ...] | None = None

    @classmethod
    def learn(cls, arguments: tuple[str, ...], rows: Dataset) -> "RawInputs":
        means = _array_means(arguments, rows)
        check_width(tuple(name for name in arguments if name not in means), rows)
        for name in arguments:
            if isinstance(values := rows.variables[name], np.ndarray):
                means[name] = float(np.nanmean(values))
        if len(arguments) == 1 and isinstance(values, Arrays):
            return cls(arguments, means, (), values.shape)
        return cls(arguments, means, _with_missing(arguments, rows))

    def __call__(self, rows: Dataset) -> InputMatrix:
        blocks = list[tuple[str, Tensor | Arrays]]()
        for name in self.arguments:
            values = rows.variables[name]
            if isinstance(values, Factor):
                dummies = Columns.dummies(whole(values.codes), len(values.levels))
                blocks.append((name, dummies.dense()))
            elif isinstance(values, np.ndarray):
                blocks.append(
                    (
                        name,
                        real(values)
                        .nan_to_num(self.means[name])
                        .reshape(len(rows), math.prod(values.shape[1:])),
                    )
                )
            else:
                blocks.append((name, values))
        return _features([*blocks, *_missing_indicators(self.gaps, rows)], self.means)


NetworkInputs = ScaledInputs | RawInputs
