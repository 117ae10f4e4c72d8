"""The status column of ``Causes``: which codes are events, and each row's."""

from collections.abc import Sequence

import numpy as np

from drift_formula import limits
from drift_formula.data.columns import level_name
from drift_formula.data.evaluate import ModelFrame
from drift_formula.data.table import Table
from drift_formula.exceptions import DataError, DataWarning, FormulaError, warn
from drift_formula.formula.expressions import display
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.spec import ResponseSpec
from drift_formula.formula.spelling import listing, quoted, suggest


def _censors(code: str, spec: ResponseSpec) -> bool:
    return code == spec.censoring or (code, spec.censoring) == ("False", "0")


def learn_causes(spec: ResponseSpec, table: Table, model: ModelSpec) -> tuple[str, ...]:
    """The codes that are events, in the column's order."""
    status = spec.arguments[-1]
    values = ModelFrame.complete(table, status).factor(status)
    codes = values.present()
    causes = tuple(code for code in codes if not _censors(code, spec))
    if len(causes) > limits.MAX_CAUSES:
        raise DataError(
            f"{display(status)} has {len(causes):,} causes, and the limit is {limits.MAX_CAUSES}. "
            "Merge rare ones, and check that the time comes first in Causes(time, status)."
        )
    if not causes:
        raise DataError(f"{spec.label} has no events: every row is censored.")
    # A categorical may declare the level of censoring, though no row has it.
    if not any(_censors(level, spec) for level in values.levels):
        problem = f"No row of {display(status)} has the code {spec.censoring} of censoring"
        advice = f"Name the right one of {quoted(codes)} with censored=."
        if not (str(spec.censoring).isdigit() and all(map(str.isdigit, codes))):
            raise DataError(
                f"{problem}. {advice} If no row is censored, make the column a pd.Categorical "
                f"whose categories include {spec.censoring!r}."
            )
        warn(f"{problem}, so every row is an event. {advice}", DataWarning)
    if model.accepts.one_cause:
        find_cause(model.cause, causes, f"{model.name}(cause=)")
    return causes


def require_each_cause(causes: Sequence[str], places: np.ndarray) -> None:
    if absent := [cause for j, cause in enumerate(causes, 1) if not (places == j).any()]:
        raise DataError(
            f"No usable row has the cause {quoted(absent)}. Merge it, or drop its rows."
        )


def find_cause(cause: object, causes: Sequence[str], where: str) -> int:
    """The position of a cause as a user names it. Of only one, it need not be named."""
    if cause is None and len(causes) > 1:
        raise FormulaError(f"{where} must name one of the causes, {listing(causes, 20)}.")
    if (name := causes[0] if cause is None else level_name(cause)) not in causes:
        raise DataError(
            f"There is no cause {name!r}.{suggest(name, causes)} {where} takes "
            f"{listing(causes, 20)}."
        )
    return causes.index(name)


def read_causes(spec: ResponseSpec, table: Table, causes: tuple[str, ...]) -> np.ndarray:
    """Each row's place among the causes from 1, with 0 if censored and NaN if missing."""
    status = spec.arguments[-1]
    data = ModelFrame.complete(table, status)
    values = data.factor(status)
    censored = np.array([_censors(code, spec) for code in values.levels], bool)[values.codes]
    places = values.positions(causes) + 1
    unknown = (places == 0) & ~censored
    for code in values[unknown].present():
        problem = f"{spec.label} has a cause that the fit did not see, such as {code!r},"
        data.refuse(unknown, problem, f"The fitted causes are {listing(causes, 20)}.")
    return data.with_gaps(places.astype(float))
