"""``fit_groups``: the same formula fitted separately to each group of rows."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from types import MappingProxyType
from typing import Any

import pandas as pd

from drift_formula.data import Specification, as_frame, learn, specify
from drift_formula.data.table import single_values
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.models import ModelSpec
from drift_formula.model import model_of
from drift_formula.parallel import listed, run_all
from drift_formula.storage.pickling import rebuilt


class GroupResults(Mapping[Any, Any]):
    """The results of each group that could be fitted, as `fit_groups` returns them."""

    def __init__(self, results: dict[Any, Any], failures: dict[Any, Exception]) -> None:
        self._results, self._failures = results, failures

    @property
    def failures(self) -> Mapping[Any, Exception]:
        """The exception raised by each group that could not be fitted."""
        return MappingProxyType(self._failures)

    def __getitem__(self, group: Any) -> Any:
        if group in self._failures:
            raise KeyError(f"Group {group!r} failed: {self._failures[group]}")
        return self._results[group]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def __repr__(self) -> str:
        failed = f"; {listed('group', list(self._failures))} failed" if self._failures else ""
        return f"<Results of {listed('group', list(self))}{failed}>"


def fit_groups(
    formula: str,
    data: Any,
    by: str | Sequence[str],
    *,
    family: str | ModelSpec | None = None,
    weights: str | None = None,
    time: str | None = None,
    series: str | None = None,
    context: Mapping[str, Any] | None = None,
    weight_type: str = "frequency",
    missing: str = "drop",
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> GroupResults:
    """Fit a formula to each group's rows.

    The model and the coding of the response are chosen once, from all rows. Everything else is
    estimated within the group. A group that fails is named in a warning, and the others are kept.

    Parameters
    ----------
    formula, data, family, weights, time, series, context, weight_type, missing
        As for `drift`. Times need only be distinct within a group.
    by : str or list of str
        The columns that define the groups, which ``.`` in the formula leaves out.
    n_jobs : int, optional
        As in joblib, whose ``parallel_config`` chooses the backend.
    progress : bool, optional
        By default a bar appears once the work has taken a few seconds.
    **options
        Passed to ``fit``.

    Returns
    -------
    mapping
        The results of each group, under its value or tuple of values, in sorted order. Its
        ``failures`` maps each group that failed to the exception.

    Examples
    --------
    >>> data = {"g": list("aaaaabbbbb"), "x": [0, 1, 2, 3, 4] * 2}
    >>> data["y"] = [0, 2, 1, 4, 4, 1, 2, 7, 10, 12]
    >>> fits = fit_groups("y | x ~ normal", data, by="g")
    >>> {group: round(float(fit.params["x"]), 3) for group, fit in fits.items()}
    {'a': 1.0, 'b': 3.0}
    """
    names = [by] if isinstance(by, str) else by
    if not (isinstance(names, list | tuple) and names and all(isinstance(n, str) for n in names)):
        raise DataError("by= takes the name of a column, or a list of names.")
    frame = as_frame(data)
    keys = pd.DataFrame({name: single_values(frame, name).array for name in names})
    specification, _ = specify(
        formula,
        hide_from_dot(frame, names),
        family,
        weights,
        time,
        context,
        weight_type,
        missing,
        series,
    )
    if ungrouped := int(keys.isna().any(axis=1).sum()):
        if ungrouped == len(keys):
            raise DataError(f"Every row has a missing value in by={by!r}.")
        warn(f"{ungrouped:,} row(s) with a missing {by!r} are in no group.", DataWarning)

    options["progress"] = False
    tasks = {
        values[0] if isinstance(by, str) else values: partial(
            _fit_group, specification, frame.iloc[rows.index], options
        )
        for values, rows in keys.groupby(list(keys), observed=True)
    }
    results, failures = run_all(tasks, "group", n_jobs, progress)
    if failures:
        warn(
            f"The fit failed in {listed('group', list(failures))}; the errors are in `.failures`. "
            f"The first was: {next(iter(failures.values()))}",
            DataWarning,
        )
    return GroupResults({group: rebuilt(*parts) for group, parts in results.items()}, failures)


def _fit_group(specification: Specification, frame: pd.DataFrame, options: dict[str, Any]) -> Any:
    """Return the results' class and attributes. Pickling the results would drop unused columns."""
    results = model_of(learn(specification, frame)).fit(**options)
    return type(results), vars(results)


def hide_from_dot(frame: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """Move columns to the index, where a formula can name them but ``.`` leaves them out."""
    columns = [name for name in dict.fromkeys(names) if name in frame.columns]
    if not columns:
        return frame
    levels = [None if name in columns else name for name in frame.index.names]
    return frame.set_axis(frame.index.set_names(levels)).set_index(columns, append=True)
