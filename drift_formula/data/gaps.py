"""``missing="keep"``: which columns may lack a value, and what is said of those that do."""

from collections.abc import Sequence

import numpy as np

from drift_formula.data.columns import name_rows
from drift_formula.data.evaluate import ModelFrame
from drift_formula.data.specification import Specification
from drift_formula.data.table import Table
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.spelling import quoted


def has_missing_level(specification: Specification, spec: TermSpec) -> bool:
    """An offset has no coefficient to give one, and rows without a matched set are not matched."""
    if spec.traits.stratifies:
        return not specification.model.accepts.new_strata
    return spec.traits.enters == "columns"


def incomplete_columns(
    specification: Specification, data: ModelFrame, columns: Sequence[str]
) -> tuple[str, ...]:
    """Those that some training rows lack. It refuses where "missing" can be no level."""
    gaps = {name: data.select(data.table.missing([name])) for name in columns}
    for name in (name for name, marked in gaps.items() if marked.all()):
        raise DataError(f"Every value of {name!r} is missing. Leave it out.")
    for spec in (s for s in specification.special if not has_missing_level(specification, s)):
        for name in specification.reads(*spec.expressions):
            data.refuse(
                gaps[name],
                f'{spec.label} can have no level for missing="keep", and {name!r} is missing',
                "Fill those rows, or drop them.",
            )
    return tuple(name for name, marked in gaps.items() if marked.any())


def needed_columns(
    specification: Specification,
    table: Table,
    columns: Sequence[str],
    special: Sequence[TermSpec],
    incomplete: Sequence[str],
) -> tuple[str, ...]:
    """Those without which a new row has no answer. It warns of gaps that training did not have."""
    # A stratum that no training row was in has no flow, nor is there an average one.
    strict = (s for s in special if s.traits.stratifies or not has_missing_level(specification, s))
    closed = specification.reads(*(x for spec in strict for x in spec.expressions))
    new = [name for name in columns if name not in incomplete and table.missing([name]).any()]
    needed = [name for name in new if name in closed]
    for names, answer in (
        (needed, "the answer is NaN"),
        ([name for name in new if name not in needed], "those terms are taken at their average"),
    ):
        if names:
            rows = name_rows(table.frame.index, np.flatnonzero(table.missing(names)))
            warn(
                f"The fit saw no missing value in {quoted(names, 5)}, and so has no level for it. "
                f"For {rows} {answer}.",
                DataWarning,
            )
    return tuple(needed)
