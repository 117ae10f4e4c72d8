"""The checks of a fit that need to know the time or the cluster of every row."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.fitting.checks.autocorrelation import Grouped, autocorrelation
from drift_formula.fitting.checks.data_quality import (
    TermKey,
    level_terms,
    lonely_levels,
    units_by_level,
)
from drift_formula.partitioned.design import SummedDesign
from drift_formula.partitioned.pieces import Assembler, Piece

# The most times, or pairs of a time and a group, at which residuals are added up. With so many, an
# autocorrelation has a standard error of 0.002, and its warning quotes two decimals.
_CELLS = 2**18

Units = dict[TermKey, pd.DataFrame]
Sums = dict[str | None, pd.Series]  # of residuals, by time and by the values of any column


def lonely(design: SummedDesign) -> Iterator[str]:
    """Yield the warning of `lonely_levels` for all rows."""
    if terms := level_terms(design.rows):
        units = design.store.total(design, partial(_units, terms), _all_units)
        yield from lonely_levels(design.store.summariser.groups, units)


def _units(terms: dict[TermKey, float | None], _: Assembler, piece: Piece) -> Units:
    clusters = None if piece.clusters is None else piece.clusters[0][piece.clusters[1].numpy()]
    return units_by_level(terms, piece.rows, clusters)


def _all_units(a: Units, b: Units) -> Units:
    rules = {"size": "sum", "min": "min", "max": "max"}
    return {key: pd.concat([a[key], b[key]]).groupby(level=0).agg(rules) for key in a}


def autocorrelated(design: SummedDesign, theta: Tensor, encoder: Encoder) -> Iterator[str]:
    """Yield any warning of `autocorrelation` along an index of times, at its earliest times."""
    if design.store.summariser.timed is None:
        return
    sums = design.store.total(design, partial(_residuals, theta), _all_residuals)
    # A missing time is the lowest integer, and so comes first.
    if (overall := sums.pop(None)).index[0] == np.iinfo(np.int64).min:
        return
    groups = (
        Grouped(name, each.to_numpy(), *(_ranks(each.index, level) for level in range(2)))
        for name, each in sums.items()
    )
    yield from autocorrelation(overall.to_numpy(), np.arange(len(overall)), groups, encoder)


def _ranks(index: pd.Index, level: int) -> np.ndarray:
    return pd.factorize(index.get_level_values(level), sort=True)[0]


def _residuals(theta: Tensor, assembler: Assembler, piece: Piece) -> Sums:
    assert piece.times is not None
    rows, (times, columns) = assembler.row_sum(piece), piece.times
    scores = pd.Series((rows.weights * rows.by_row(theta).gradient["location"]).numpy())
    keys: dict[str | None, Any] = {name: [times, values] for name, values in columns.items()}
    keys[None] = [times]
    return {name: scores.groupby(by, dropna=False).sum().head(_CELLS) for name, by in keys.items()}


def _all_residuals(a: Sums, b: Sums) -> Sums:
    """A cell among the earliest of all rows is so in every partition, and so its sum is exact."""
    both = {name: pd.concat([a[name], b[name]]) for name in a}
    return {
        name: each.groupby(level=[*range(each.index.nlevels)], dropna=False).sum().head(_CELLS)
        for name, each in both.items()
    }
