"""The survival times, groups and strata that ``kaplan_meier`` reads from a formula and a table."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import Dataset, Encoder, as_frame, learn, specify
from drift_formula.data.columns import describe, name_rows
from drift_formula.data.dataset import distinct_rows
from drift_formula.data.missing_codes import missing_codes
from drift_formula.data.rounding import snap_to, with_tied_times
from drift_formula.data.table import has_column, raw_column
from drift_formula.data.weights import weight_sums, weight_warnings
from drift_formula.exceptions import DataError, DataWarning, FormulaError, warn
from drift_formula.formula.expressions import Context, bare_name, display, factor_source
from drift_formula.formula.parser import parse
from drift_formula.formula.spec import Formula
from drift_formula.formula.spelling import listing

MAX_CURVES = 100  # more suggests a continuous variable that was meant to be cut into groups
# Like a partial likelihood, the curves use the times as they are, with ties and events at 0.
_READ_AS = "coxph"
_USAGE = 'Write "Surv(time, event) ~ g", or ~ 1 for one curve.'


@dataclass(frozen=True)
class Times:
    """Rows that are at risk from just after ``entry`` to ``time``.

    ``cause`` is 0 where that time is censored, and otherwise counts the causes from 1. ``sampled``
    says that the weights are not frequencies.
    """

    entry: np.ndarray
    time: np.ndarray
    cause: np.ndarray
    weights: np.ndarray
    group: np.ndarray
    stratum: np.ndarray
    sampled: bool

    @property
    def counts(self) -> np.ndarray:
        """How many subjects each row stands for in the sample."""
        return np.ones(len(self.time)) if self.sampled else self.weights

    @property
    def delayed(self) -> bool:
        return bool(np.isfinite(self.entry).any())

    def take(self, chosen: np.ndarray) -> "Times":
        arrays = {k: v[chosen] for k, v in vars(self).items() if isinstance(v, np.ndarray)}
        return Times(**arrays, sampled=self.sampled)

    def split(self, codes: np.ndarray) -> list["Times"]:
        """The rows of each code that occurs, in the codes' order."""
        order = np.argsort(codes, kind="stable")
        return [*map(self.take, np.split(order, np.flatnonzero(np.diff(codes[order])) + 1))]


@dataclass(frozen=True)
class GroupedTimes:
    """The data of all curves. ``groups`` and ``strata`` have a row of levels for each code."""

    formula: str
    encoder: Encoder
    rows: Times
    groups: pd.DataFrame
    strata: pd.DataFrame
    given: float | None
    notes: tuple[str, ...]

    @property
    def causes(self) -> tuple[str, ...]:
        """The competing causes, which are empty for ``Surv``."""
        return self.encoder.coding.causes or ()

    @property
    def origin(self) -> float:
        """The time at which the curves begin."""
        return max(float(self.rows.entry.min()), self.earliest)

    @property
    def earliest(self) -> float:
        """The landmark, or else 0, or the first time if that is negative."""
        return min(float(self._distinct[0]), 0.0) if self.given is None else self.given

    @cached_property
    def _distinct(self) -> np.ndarray:
        times = np.unique(np.append(self.rows.entry, self.rows.time))
        return times[np.isfinite(times)]

    def tied_to_observed(self, times: np.ndarray) -> np.ndarray:
        """Return the times, with any that equals an observed time up to rounding set to it."""
        return snap_to(times, self._distinct)

    @property
    def names(self) -> list[str]:
        """Each group in words, as in ``sex = 1, arm = b``."""
        return in_words(self.groups) if len(self.groups.columns) else ["All"]

    def read_times(self, at: Any, name: str = "at") -> np.ndarray:
        """Check the times that a user gives, and return them as numbers."""
        times, start = self.encoder.response_values(at), self.earliest
        early = ~(snap_to(times, np.array([start])) >= start)
        if self.given is None and start < 0:  # such an axis has no origin
            early = np.isnan(times)
        if not len(times) or (bad := [*times[early | np.isinf(times)]]):
            found = listing([f"{time:g}" for time in bad]) if len(times) else "none"
            raise DataError(f"{name} takes finite times from {start:g} on, but has {found}.")
        return times


def in_words(levels: pd.DataFrame) -> list[str]:
    pairs = (zip(levels.columns, row, strict=True) for row in levels.to_numpy())
    return [", ".join(f"{name} = {level}" for name, level in each) for each in pairs]


def _factors(formula: Formula) -> tuple[list[str], list[str]]:
    """Return the expressions that define the groups, and those that stratify the tests."""
    if formula.response.kind != "surv":
        raise FormulaError(
            f"kaplan_meier needs Surv(...) or Causes(...), not {formula.response.label}. {_USAGE}"
        )
    if formula.model is not None or any(
        formula.part(name).labels for name in formula.parts if name != "location"
    ):
        raise FormulaError(f"kaplan_meier has no model and no scale part. {_USAGE}")
    for spec in formula.location.special:
        if not spec.traits.stratifies:
            raise FormulaError(
                f"kaplan_meier takes groups and strata(), and {spec.label} is neither. For curves "
                "that are adjusted for a covariate, fit a model and call its plot_average."
            )
    groups = [*dict.fromkeys(x for term in formula.location.linear for x in term)]
    strata = [*formula.location.strata]
    if both := [x for x in groups if factor_source(x) in map(factor_source, strata)]:
        raise FormulaError(f"{display(both[0])} cannot be both a group and a stratum.")
    return (groups, strata) if groups else (strata, [])


def _combinations(rows: Dataset, expressions: list[str]) -> tuple[np.ndarray, pd.DataFrame]:
    """Return each row's code for its combination of levels, and the levels of each code."""
    first, codes = distinct_rows((rows.factor(x).codes for x in expressions), len(rows))
    levels = {display(factor_source(x)): rows.factor(x)[first].to_series() for x in expressions}
    return codes, pd.DataFrame(levels, index=range(len(first)))


def _at_risk(rows: Dataset, label: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the entry and exit times, of rows whose nearly equal times have been tied."""
    response, time = rows.outcomes, rows.outcomes.lower
    entry = np.full(len(rows), -np.inf) if response.entry is None else response.entry.copy()
    if (empty := entry >= np.nextafter(time, -np.inf)).any():
        raise DataError(
            f"{label} has an entry time that differs from its time only by rounding, in "
            f"{name_rows(rows.index, rows.kept[empty])}."
        )
    return entry, time


def read_groups(
    text: str, data: Any, weights: str | None, context: Context | None, weight_type: str, given: Any
) -> GroupedTimes:
    if not isinstance(text, str) or "~" not in text:
        raise FormulaError(f"kaplan_meier takes a formula and then the data. {_USAGE}")
    frame = as_frame(data)
    formula = parse(text, None, [name for name in frame.columns if name != weights], context)
    groups, strata = _factors(formula)
    # As strata, the columns are read as levels whatever they hold.
    right = f"strata({', '.join(dict.fromkeys(groups + strata))})" if groups else "1"
    written = f"{formula.response.label} ~ {right}"
    for name in map(bare_name, formula.response.arguments[:-1]):
        if (
            name
            and has_column(frame, name)
            and describe(raw_column(frame, name), False)[0].kind == "date"
        ):
            raise DataError(
                f"{name!r} is a date, and a curve needs the time since each row's own start, as "
                "in Surv(end - start, event)."
            )
    if weight_type == "precision":
        raise ValueError("kaplan_meier has no variance for precision weights to divide.")
    specification, _ = specify(written, frame, _READ_AS, weights, None, context, weight_type)
    named = replace(specification.model, name="kaplan_meier")
    sample = learn(replace(specification, model=named), frame)
    rows, encoder, notes = sample.rows, sample.encoder, sample.encoder.notes
    landmark = None if given is None else _landmark(encoder, rows, given)
    rows = replace(
        rows, response=with_tied_times(rows.outcomes, [] if landmark is None else [landmark])
    )
    if landmark is not None:
        (codes, everyone), left = _combinations(rows, groups), rows.outcomes.lower > landmark
        if (gone := np.bincount(codes, left) == 0).any():
            names = listing(in_words(everyone[gone]))
            warn(f"No one is left after {landmark:g} in {names}, which has no curve.", DataWarning)
        rows = rows.take(left)
    (group, levels), (stratum, layers) = _combinations(rows, groups), _combinations(rows, strata)
    if len(levels) > MAX_CURVES:
        widest = max(levels.columns, key=lambda name: levels[name].nunique())
        raise DataError(
            f"There would be {len(levels):,} curves, and the limit is {MAX_CURVES}. Most come from "
            f"{widest}. Cut a number into groups first, as with I(x > 60) or pd.qcut."
        )
    entry, time = _at_risk(rows, formula.response.label)
    if landmark is not None:
        entry[entry <= landmark] = -np.inf
    cause = rows.outcomes.observed * 1 if rows.outcomes.cause is None else rows.outcomes.cause
    messages = list(missing_codes(sample, terms=False))
    if not encoder.sampled:
        messages += weight_warnings(weight_sums(rows.weights), weights, False)
    for message in messages:
        warn(message, DataWarning)
        notes += (message,)
    times = Times(entry, time, cause, rows.weights, group, stratum, encoder.sampled)
    return GroupedTimes(text, encoder, times, levels, layers, landmark, notes)


def _landmark(encoder: Encoder, rows: Dataset, given: Any) -> float:
    times, end = encoder.response_values(given), rows.outcomes.lower.max()
    least = -np.inf if encoder.coding.negative else 0
    if len(times) != 1 or not least <= snap_to(times, np.array([end]))[0] < end:
        raise DataError(f"given must be one time before follow-up ends at {end:g}, not {given!r}.")
    return float(times[0])
