"""Reading a Dask frame: checking its rows, and drawing a weighted subsample of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from drift_formula import limits
from drift_formula.data import Encoder, Factor, Sample, Specification, as_frame, learn, specify
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.model_matrix import mean_state, number_columns
from drift_formula.data.notes import (
    count_kept_missing,
    count_missing,
    dropped_notes,
    missing_notes,
    warn_if_most_are_missing,
)
from drift_formula.data.table import has_column
from drift_formula.data.weights import unweighted_rows, weight_sums
from drift_formula.engine.design.quantile_scale import EXACT_ROWS
from drift_formula.engine.row_sum import BATCH
from drift_formula.exceptions import DataError, recorded_warnings
from drift_formula.formula.expansion import DOT
from drift_formula.formula.expressions import Context, display, parse_expression
from drift_formula.formula.functions import names_read
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.parser import parse
from drift_formula.partitioned import subsample
from drift_formula.partitioned.chunks import Chunk, joined, located, partitions
from drift_formula.partitioned.passes import passes
from drift_formula.partitioned.profiles import Profiler
from drift_formula.partitioned.refusals import refuse_model, require_row_by_row
from drift_formula.partitioned.subsample import Subsample, contents, inputs_of, keys_of, usable
from drift_formula.partitioned.tallies import Frequent, Tallies, Tally
from drift_formula.partitioned.transforms import given, with_states

_DISTINCT = limits.MAX_COEFFICIENTS + 1  # values of a column: a factor of more is refused
_COMPLETE = 1000  # rows, on which expressions of several columns are tried
_BOOLS = {"False": False, "True": True}


class Drawn(NamedTuple):
    """What the pass that draws the subsample finds in the rows.

    Attributes
    ----------
    dropped, gaps : dict
        The number of rows dropped for each reason, and of missing values in each column.
    weights : ndarray
        The `weight_sums`.
    kept_gaps : dict
        The number of missing values in each column, among the rows that are used.
    levels, numbers : dict
        For each expression, the weight of each level, or the weighted sums of its columns and the
        weight of the rows that have them. They are found only if something stands in for a missing
        value or a new level.
    tallies : dict of Tally
        The distribution of each variable of a surface.
    chosen : Subsample, optional
        The rows that were drawn.
    frequent : Frequent, optional
        Counts of the rows that are repeated most.
    """

    dropped: dict[str, int]
    gaps: dict[str, int]
    weights: np.ndarray
    kept_gaps: dict[str, int]
    levels: dict[str, dict[str, float]]
    numbers: dict[str, tuple[np.ndarray, float]]
    tallies: Tallies
    chosen: Subsample | None = None
    frequent: Frequent | None = None


@dataclass(frozen=True)
class Source:
    """A Dask frame that has been read for a formula.

    Attributes
    ----------
    rows : DataFrame
        The subsample.
    expansions : ndarray
        How many rows of the frame each row of the subsample represents.
    """

    frame: Any
    spec: Specification
    drawn: Drawn
    rows: pd.DataFrame
    expansions: np.ndarray

    @property
    def count(self) -> int:
        """The number of rows that the fit uses."""
        return int(self.drawn.weights[0])

    def parts(self, *others: str, most: int = BATCH) -> Any:
        """Return the `partitions` of the columns that the formula reads, and of any others."""
        return partitions(self.frame, list(dict.fromkeys([*self.spec.schema, *others])), most)

    def with_rows(self, rows: pd.DataFrame) -> "Source":
        """Return a copy with more rows in the subsample, which each represent only themselves."""
        expansions = np.append(self.expansions, np.ones(len(rows)))
        return replace(self, rows=joined(self.rows, rows), expansions=expansions)

    @cached_property
    def sample(self) -> Sample:
        """The encoded subsample, weighted to represent all rows.

        The bases and the checks depend on whether there are many rows, so a subsample of few
        distinct rows repeats them.
        """
        copies = np.full(len(self.rows), EXACT_ROWS // len(self.rows) + 1)
        copies = self.expansions.round().astype(int) if self.count <= EXACT_ROWS else copies
        index = np.repeat(np.arange(len(self.rows)), copies)
        found = learn(self.spec, located(self.rows.iloc[index]), again=True)
        weights = found.rows.weights * (self.expansions / copies)[index[found.rows.kept]]
        rows = replace(found.rows, weights=weights * (self.drawn.weights[1] / weights.sum()))
        return Sample(found.frame, self._of_all_rows(found.encoder), rows)

    def _of_all_rows(self, encoder: Encoder) -> Encoder:
        """Return the subsample's encoder, with the counts and the levels' shares of all rows."""
        drawn, factors = self.drawn, dict(encoder.factors)
        for x, coding in factors.items():
            if coding.shares is not None:
                totals = np.array([drawn.levels[x][level] for level in coding.levels])
                factors[x] = replace(coding, shares=tuple((totals / totals.sum()).tolist()))
        notes = missing_notes(encoder, drawn.dropped, drawn.gaps, drawn.kept_gaps)
        # No row of the subsample is dropped, so it has at most one such note of its own.
        notes += encoder.notes[bool(encoder.incomplete) :]
        return replace(encoder, factors=factors, notes=tuple(notes))


def columns_of(frame: Any) -> pd.DataFrame:
    """Return an empty pandas frame with the same column names and index name."""
    return as_frame(pd.DataFrame(columns=frame.columns)).rename_axis(frame.index.name)


def read(
    text: str,
    frame: Any,
    family: str | ModelSpec | None,
    weights: str | None,
    time: str | None,
    context: Context | None,
    weight_type: str,
    missing: str,
) -> Source:
    """Check every row, in one pass for the values of the columns and one for the subsample."""
    check = partial(specify, text, family=family, weights=weights, context=context)
    empty = columns_of(frame)
    known = context if isinstance(context, dict) else dict(context or {})
    formula = parse(text, family, [name for name in empty.columns if name != weights], known)
    refuse_model(formula, time, weight_type)
    inputs = [x for term in formula.terms for x in term.inputs]
    expressions = (*formula.response.arguments, *(x for x in inputs if x != DOT))
    used = [name for x in expressions for name in names_read(parse_expression(x), known)]
    used += [weights] if isinstance(weights, str) else []
    if any(not has_column(empty, name) and name not in known for name in used):
        check(empty.reindex([0]))
    names = [name for name in dict.fromkeys([*empty.columns, *used]) if name in used]
    names = [name for name in names if has_column(empty, name)]
    parts = partitions(frame, names)
    with passes("Reading", None) as session:
        found = session.total(
            parts, partial(_examples, names, weights), merge=partial(_fewer, names, weights)
        )
        examples, profiles = empty if found is None else found, None
        if DOT in inputs and len(examples):
            profiler = Profiler(weights, weight_type == "frequency", missing == "keep")
            profiles = profiler.profiles(_with_bools(located(examples)), parts, session)

        def specified(rows: pd.DataFrame) -> Specification:
            """Return the specification, checked again as only rows show if ``by=`` is numeric."""
            rows = _with_bools(located(rows)) if len(rows) else rows
            spec = check(rows, weight_type=weight_type, missing=missing, profiles=profiles)[0]
            refuse_model(spec.formula, time, weight_type, spec.dotted)
            return spec

        with recorded_warnings():
            spec = specified(examples)
        spec = with_states(spec, parts, session)
        drawn = session.total(parts, partial(_draw, spec, np.zeros(0, np.uint64)))
        if drawn.chosen is None:
            causes = " ".join(dropped_notes(drawn.dropped, drawn.gaps))
            raise DataError(f"No rows are left to fit. {causes}")
        heavy = drawn.weights[1] / subsample.SUBSAMPLE_ROWS
        missed = np.setdiff1d(drawn.frequent.candidates(heavy), drawn.chosen.hashes)
        if len(missed):
            drawn = session.total(parts, partial(_draw, spec, drawn.frequent.candidates(heavy)))
    expansions = drawn.chosen.expansions(heavy)
    rows = drawn.chosen.rows[expansions > 0]
    means = {
        mean_state(x): {"mean": tuple((sums / weight).tolist())}
        for x, (sums, weight) in drawn.numbers.items()
        if weight
    }
    spec = given(specified(joined(rows, examples)), spec.coding.states | means)
    warn_if_most_are_missing(drawn.dropped, drawn.gaps, int(drawn.weights[0]), spec.keeps_missing)
    drawn = Drawn(*drawn[:-2])  # without the rows, and the counts that chose them
    rows = rows.drop(columns=[name for name in names if name not in spec.schema])
    source = Source(frame, spec, drawn, rows, expansions[expansions > 0])
    require_row_by_row(source.sample)
    return source


def _with_bools(rows: pd.DataFrame) -> pd.DataFrame:
    """Restore Boolean columns with missing values, which Dask converts to text."""
    rows = rows.copy(deep=False)
    for name, column in rows.items():
        if isinstance(column.dtype, pd.StringDtype) and column.dropna().isin(_BOOLS).all():
            rows[name] = column.map(_BOOLS).astype("boolean")
    return rows


def _telling(names: Sequence[str], weights: str | None, frame: pd.DataFrame) -> np.ndarray:
    """Return the position of the first row with each value of each column.

    Those of some rows without missing values are added.
    """
    # Rows without weight come last, as nothing is learnt from them.
    order = np.argsort(unweighted := unweighted_rows(frame, weights), kind="stable")
    frame = frame.iloc[order] if unweighted.any() else frame
    found = [np.flatnonzero(frame[list(names)].notna().all(axis=1).to_numpy())[:_COMPLETE]]
    for name in names:
        first = np.arange(min(len(frame), _DISTINCT))
        try:
            for some in (frame[name].iloc[: 2 * _DISTINCT], frame[name]):
                if len(first := np.flatnonzero(~some.duplicated().to_numpy())) >= _DISTINCT:
                    break
        except (TypeError, NotImplementedError):  # lists or the like, which are refused later
            pass
        found.append(first[:_DISTINCT])
    return np.unique(order[np.concatenate(found)])


def _examples(names: Sequence[str], weights: str | None, chunk: Chunk) -> pd.DataFrame:
    return chunk.rows(_telling(names, weights, chunk.frame))


def _fewer(
    names: Sequence[str], weights: str | None, a: pd.DataFrame, b: pd.DataFrame
) -> pd.DataFrame:
    both = joined(a, b)
    return both.iloc[_telling(names, weights, both)]


def _draw(spec: Specification, wanted: np.ndarray, chunk: Chunk) -> Drawn:
    data, selection = usable(spec, chunk)
    counts = selection.dropped, count_missing(data.table), weight_sums(selection.weights)
    if not len(data.kept):
        return Drawn(*counts, {}, {}, {}, {})
    keys = keys_of(spec, data, selection)
    some, every = Subsample.of(chunk, data.kept, contents(data), keys, wanted)
    frequent = Frequent(every.hashes, every.weights, subsample.SUBSAMPLE_ROWS).pruned()
    tallies = Tallies()
    for pair in (term.arguments for term in spec.special if len(term.arguments) == 2):
        complete = ~data.select(data.table.missing(spec.reads(*pair)))
        for x in (x for x in pair if display(x) in keys[1]):
            tallies[pair, x] = Tally.of(keys[1][display(x)][complete], selection.weights[complete])
    gaps = count_kept_missing(data, spec.schema)
    return Drawn(*counts, gaps, *_totals(spec, data, selection.weights), tallies, some, frequent)


def _totals(spec: Specification, data: ModelFrame, weights: np.ndarray) -> tuple[Any, Any]:
    """Return the ``levels`` and the ``numbers`` of `Drawn`."""
    levels, numbers = {}, {}
    linear = {x for part in spec.parts.values() for term in part.linear for x in term}
    for x, value in inputs_of(spec, data).items() if spec.keeps_missing or spec.dotted else ():
        if isinstance(value, Factor):
            totals = np.bincount(value.codes, weights, len(value.levels))
            levels[x] = dict(zip(value.levels, totals.tolist(), strict=True))
        elif spec.keeps_missing and x in linear:
            seen, columns = ~data.missing_rows(x), number_columns(x, data)
            numbers[x] = weights[seen] @ columns[seen], weights[seen].sum()
    return levels, numbers
