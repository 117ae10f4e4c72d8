"""Which rows may be correlated: clusters, periods of time, and the design of a survey."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import reduce
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Sample
from drift_formula.data.columns import name_rows, to_factor
from drift_formula.data.series import TIME_INDEXES
from drift_formula.data.table import raw_column
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import real, whole
from drift_formula.exceptions import DataError
from drift_formula.formula.spelling import quoted

_FEW_CLUSTERS = 10  # the t quantile of a 95% interval is then 15% above the normal one
# With so many series, clustering by series allows for any autocorrelation without a model of it.
_MANY_SERIES = 10
_FEW_TIMES = 30  # an autocorrelation then has a standard error of 0.2


@dataclass(frozen=True)
class SurveyDesign:
    """A stratified design whose sampling units are drawn with replacement.

    A unit whose rows were all dropped was still drawn, so it counts with a total of 0.

    Attributes
    ----------
    units : ndarray
        The sampling unit of each row that is used.
    strata : ndarray
        The stratum of each unit.
    """

    units: np.ndarray
    strata: np.ndarray

    @classmethod
    def of(cls, sample: Sample, groups: str | None, strata: str | None) -> "SurveyDesign":
        """Return the design. Without ``groups`` each row is a unit.

        Units in different strata may have the same label.
        """
        size, names = len(sample.frame), tuple[str, ...]([""])
        units, layers = np.arange(size), np.zeros(size, dtype=int)
        for name in filter(None, (groups, strata)):
            sample.labels(name)  # which refuses a used row that has none
        if groups is not None:
            units = to_factor(raw_column(sample.frame, groups)).codes
        if strata is not None:
            factor = to_factor(raw_column(sample.frame, strata))
            layers, names = factor.codes, factor.levels
        drawn = (units >= 0) & np.isin(layers, layers[sample.rows.kept])
        codes = np.full(size, -1)
        codes[drawn], keys = pd.factorize((layers.astype(np.int64) * size + units)[drawn])
        levels, of_unit, counts = np.unique(keys // size, return_inverse=True, return_counts=True)
        if lonely := [names[level] for level in levels[counts == 1]]:
            raise DataError(
                f"The stratum {quoted(lonely)} of {strata!r} has one sampling unit, which gives no "
                "variance. Merge it with a similar stratum."
            )
        return cls(codes[sample.rows.kept], of_unit)

    @property
    def df(self) -> int:
        """The degrees of freedom: the units that have a used row, less the strata."""
        return max(len(np.unique(self.units)) - int(self.strata.max()) - 1, 1)

    def centred(self, totals: Tensor) -> Tensor:
        """Return the units' totals, centred by stratum and scaled for an unbiased covariance."""
        strata, counts = whole(self.strata), real(np.bincount(self.strata))[:, None]
        means = (
            totals.new_zeros(len(counts), totals.shape[1]).index_add_(0, strata, totals) / counts
        )
        return totals.sub_(means[strata]).mul_(torch.sqrt(counts / (counts - 1))[strata])


@dataclass(frozen=True)
class Dependence:
    """The dependence between rows that the options of a fit describe.

    Attributes
    ----------
    clusters : dict of ndarray
        Each row's cluster code, for each column of clusters.
    periods : ndarray, optional
        The rank of each row's time. Each of several series has ranks of its own.
    serial : bool
        Whether the standard errors allow for autocorrelation.
    maxlags : int, optional
        The number of lags of the Newey-West estimator, if that is used.
    survey : SurveyDesign, optional
        The design of a survey, whose sampling units then serve as the clusters.
    strata : str, optional
        The column that holds the survey's strata.
    """

    clusters: dict[str, np.ndarray]
    periods: np.ndarray | None = None
    serial: bool = False
    maxlags: int | None = None
    survey: SurveyDesign | None = None
    strata: str | None = None

    @classmethod
    def of(
        cls,
        sample: Sample,
        groups: Sequence[str],
        strata: str | None,
        serial: bool,
        maxlags: int | None,
    ) -> "Dependence":
        clusters, survey = {name: sample.labels(name) for name in groups}, None
        if not strata:
            require_several(clusters)
        if strata is not None and not sample.encoder.sampled:
            raise ValueError(
                'strata= names the strata of a survey, and needs weight_type="sampling". For a '
                "baseline in each stratum, write strata(g) in the formula."
            )
        if strata is not None and (serial or len(groups) > 1):
            raise ValueError(
                "strata= goes with one column of groups, the first-stage units, or none."
            )
        if sample.encoder.sampled and not serial and len(groups) < 2:
            survey = SurveyDesign.of(sample, next(iter(groups), None), strata)
        periods, name = _periods(sample, serial), sample.encoder.series
        if name is None or periods is None:
            return cls(clusters, periods, serial, maxlags, survey, strata)
        codes = sample.labels(name)
        if serial and maxlags is None and codes.max() + 1 >= _MANY_SERIES:
            return cls.of(sample, [name], None, False, None)
        # The series are put end to end, with empty periods between them that no product spans.
        places = np.unique(codes * (periods.max() + 1) + periods, return_inverse=True)[1]
        periods = places + codes * ((maxlags or 0) if serial else 1)
        return cls(clusters, periods, serial, maxlags, survey, strata)

    @property
    def grouped(self) -> bool:
        """Whether the standard errors come from the score totals of clusters or sampling units."""
        return not self.serial and bool(self.clusters or self.survey)

    @property
    def fewest_clusters(self) -> int | None:
        return min((int(codes.max()) + 1 for codes in self.clusters.values()), default=None)

    def tables(self, totals: Callable[[Columns], Tensor]) -> Iterator[tuple[int, Tensor]]:
        """Yield tables of score totals, whose signed cross-products sum to the scores' covariance.

        ``totals`` takes the indicator columns of some units, and returns the sum of the scores in
        each. Several columns of clusters are combined by inclusion and exclusion.
        """
        for sign, units in self.ways():
            table = totals(units)
            yield sign, table if self.survey is None else self.survey.centred(table)

    def ways(self) -> Iterator[tuple[int, Columns]]:
        """Yield the sign of each of the `tables`, and the dummies of its units."""
        if (survey := self.survey) is not None:
            yield 1, Columns.dummies(whole(survey.units), len(survey.strata))
            return
        for size in range(1, len(self.clusters) + 1):
            for ways in combinations(self.clusters.values(), size):
                cells = reduce(lambda a, b: pd.factorize(a * (b.max() + 1) + b)[0], ways)
                yield -((-1) ** size), Columns.dummies(whole(cells), int(cells.max()) + 1)

    def covariance(self, totals: Callable[[Columns], Tensor]) -> Tensor:
        """Return the covariance of the scores, for ``totals`` as in `tables`."""
        return reduce(torch.add, (sign * table.T @ table for sign, table in self.tables(totals)))

    def warnings(self, corrected: bool) -> Iterator[str]:
        """Yield a warning if there are too few clusters or periods for robust standard errors."""
        for column, codes in () if corrected or self.survey else self.clusters.items():
            if (count := codes.max() + 1) < _FEW_CLUSTERS:
                yield (
                    f"With only {count} clusters in {column!r}, clustered standard errors are too "
                    "small without their correction. Leave out use_correction=False."
                )
        if self.periods is None or not self.serial:
            return
        if (count := self.periods.max() + 1) < _FEW_TIMES:
            yield f"With only {count} distinct times, HAC standard errors are too small."
        elif 1.5 * count < _FEW_CLUSTERS * (self.maxlags or 0):  # the df of Bartlett's window
            yield (
                f"With {self.maxlags} lags of {count} times, HAC standard errors are too small. "
                "Use fewer."
            )

    @property
    def description(self) -> str:
        """The dependence in words, or "" if the rows are independent."""
        if self.serial:
            return "HAC" if self.maxlags is None else f"HAC, {self.maxlags} lags"
        if self.survey is None:
            return ", ".join(
                f"{c.max() + 1:,} clusters of {name}" for name, c in self.clusters.items()
            )
        units, layers = len(self.survey.strata), self.survey.strata.max() + 1
        parts = [f"{units:,} clusters of {name}" for name in self.clusters]
        if self.strata is not None:
            parts.append(f"{layers:,} strata of {self.strata}")
        return ", ".join(["design-based", *parts])


def require_several(clusters: dict[str, np.ndarray]) -> None:
    """Raise an error if some column of cluster codes has only one cluster."""
    for name, codes in clusters.items():
        if not codes.max():
            raise DataError(
                f"Clustered standard errors need several clusters, and {name!r} has one."
            )


def _periods(sample: Sample, needed: bool) -> np.ndarray | None:
    """Return each row's rank in time: by ``time=``, by a time index, or if needed by position."""
    encoder, index, kept = sample.encoder, sample.frame.index, sample.rows.kept
    times: Any = kept
    if encoder.time is not None:
        times = encoder.column_values(sample.frame, encoder.time)[kept]
    elif isinstance(index, TIME_INDEXES):
        times = index[kept]
    elif not (needed or encoder.series):
        return None
    periods = pd.factorize(times, sort=True)[0]
    if needed and (periods.min() < 0 or periods.max() < 2):
        fault = f"{name_rows(index, kept[periods < 0])} have none" if periods.min() < 0 else ""
        raise DataError(
            f"HAC standard errors need a time for each row, and in {encoder.time or 'the index'} "
            f"{fault or 'there are fewer than three times'}."
        )
    return periods if periods.min() == 0 else None
