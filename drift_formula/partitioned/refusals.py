"""The models and options that cannot be fitted from sums over partitions."""

from collections.abc import Iterator

import numpy as np

from drift_formula.data import Dataset, Factor, Sample
from drift_formula.exceptions import DataError, FormulaError, recorded_warnings
from drift_formula.fitted.base import cluster_columns
from drift_formula.fitting.options import Options
from drift_formula.formula.expressions import display, factor_source, unquote
from drift_formula.formula.spec import Formula

IN_MEMORY = "Fit rows that fit in memory, such as data.sample(frac=0.01).compute()"


def refuse_model(
    formula: Formula, time: str | None, weight_type: str, dotted: tuple[str, ...] = ()
) -> None:
    """Raise an error for the first obstacle. ``dotted`` has the columns that dot terms chose."""
    for what, why in _obstacles(formula, time, weight_type, dotted):
        raise FormulaError(f"{what} cannot be fitted to a Dask frame: {why}. {IN_MEMORY}.")


def _obstacles(
    formula: Formula, time: str | None, weight_type: str, dotted: tuple[str, ...]
) -> Iterator[tuple[str, str]]:
    if (model := formula.model) is not None and model.accepts.partitions_refusal:
        yield model.name, model.accepts.partitions_refusal
    if formula.response.competing:
        yield formula.response.label, "fit each cause by itself, as Surv(time, status == 1)"
    for spec in formula.special:
        if not spec.traits.sums:
            why = "it needs more of the rows than their sums"
            if spec.traits.random and unquote(name := factor_source(spec.arguments[0])) in dotted:
                why += f". A dot term chose it for its many levels. To leave it out, write - {name}"
            yield spec.label, why
        if spec.numeric_by:
            yield spec.label, "by= must be a factor there"
    if time is not None:
        yield "time=", "partitions have no order"
    if weight_type == "sampling":
        yield 'weight_type="sampling"', 'for a sandwich, use frequencies and cov_type="HC0"'


def refuse_options(options: Options) -> None:
    given = {
        'method="adam"': options.method == "adam",
        'cov_type="HAC"': options.cov_type == "HAC",
        "groups= of several columns": len(cluster_columns(options.groups)) > 1,
        "strata=": options.strata is not None,
        f"device={options.device!r}": options.device != "cpu",
    }
    for what in (what for what, asked in given.items() if asked):
        raise ValueError(f"{what} cannot be used with a Dask frame. {IN_MEMORY}, or leave it out.")


def require_row_by_row(sample: Sample) -> None:
    """Raise an error if a function in the formula depends on other rows, as a rank does.

    It would see one partition at a time. The test evaluates it again on a third of the rows. Those
    can have the same maximum or median as all rows, so each column's two extreme rows are also
    tried, each with only a copy of itself.
    """
    encoder, rows = sample.encoder, sample.rows
    if not any(map(callable, encoder.context.values())):
        return
    columns = (_numbers(encoder.column_values(sample.frame, name)) for name in encoder.schema)
    ends = {end(values[rows.kept]) for values in columns for end in (np.nanargmin, np.nanargmax)}
    for some in np.arange(0, len(rows), 3), *(np.full(2, end) for end in sorted(ends)):
        try:
            with recorded_warnings():
                alone = encoder.encode(sample.frame.iloc[rows.kept[some]], response=True)
        except DataError as error:
            raise _by_other_rows("A function in context=") from error
        for (name, a), (_, b) in zip(_values(alone), _values(rows.take(some)), strict=True):
            if a.shape != b.shape or not np.allclose(a, b, 1e-9, 1e-12, equal_nan=True):
                raise _by_other_rows(name)


def _by_other_rows(what: str) -> FormulaError:
    return FormulaError(
        f"{what} depends on which other rows there are, so it cannot be computed one partition at "
        "a time. Add it to the Dask frame as a column."
    )


def _numbers(values: np.ndarray | Factor) -> np.ndarray:
    return values.codes if isinstance(values, Factor) else values


def _values(rows: Dataset) -> Iterator[tuple[str, np.ndarray]]:
    response, none = rows.outcomes, np.full(len(rows), -np.inf)
    others = (none if each is None else each for each in (response.entry, rows.trials))
    yield "The response", np.stack([response.lower, response.upper, *others])
    for name, values in rows.variables.items():
        yield display(name), _numbers(values if isinstance(values, Factor) else rows.numbers(name))
    for block in (block for blocks in rows.linear.values() for block in blocks):
        yield block.label, np.asarray(block.values if block.codes is None else block.codes)
