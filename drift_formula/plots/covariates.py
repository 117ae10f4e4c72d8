"""Which terms and columns a plot is asked for."""

from collections.abc import Iterable, Sequence
from typing import Any

from drift_formula.exceptions import DataError
from drift_formula.formula.spelling import listing, suggest
from drift_formula.inference.views import WITHOUT_VIEW, ColumnView, TermView, describe_column

# Results sit above this package, which therefore cannot name their class.
Results = Any
Terms = str | Sequence[str] | None


def unknown(what: str, name: object, known: Iterable[str]) -> ValueError:
    """The error for a name that is not among the known ones."""
    names = list(known)
    hint = suggest(str(name), names)
    choice = f"Choose from: {listing(names, 20)}." if names else "The model has none."
    return ValueError(f"There is no {what} {name!r}.{hint} {choice}")


def chosen_views(results: Results, terms: Terms) -> list[TermView]:
    """The views of the named terms. A column's name stands for every term that reads it."""
    views: list[TermView] = list(results._views.values())
    if terms is None:
        return views
    chosen = []
    for term in [terms] if isinstance(terms, str) else terms:
        found = [view for view in views if view.label.replace(" ", "") == term.replace(" ", "")]
        found = found or [view for view in views if any(c.name == term for c in view.columns)]
        if not found:
            raise unknown("term", term, results._views)
        chosen += found
    return chosen


def covariates(results: Results) -> dict[str, ColumnView]:
    """Every raw column that the predictors read in the row itself, so not through ``lags``.

    Those of ``offset``, ``strata`` and ``joint`` are known only from the training rows.
    """
    columns: dict[str, ColumnView] = {}
    for view in results._views.values():
        for column in view.columns if view.kind != "lags" else ():
            # A column that any term takes as a factor can only be given its training values.
            if column.name not in columns or not column.continuous:
                columns[column.name] = column
    for name, kind in without_view(results).items() if has_rows(results) else ():
        if name not in columns:
            columns[name], _ = describe_column(results._sample, name, kind == "strata")
    return columns


def without_view(results: Results) -> dict[str, str]:
    """The raw columns of terms that have no effect to show, each with its term's kind."""
    encoder = results._encoder
    return {
        name: spec.kind
        for part in ("location", "scale")
        for spec in getattr(encoder.formula, part).special
        if spec.kind in WITHOUT_VIEW
        for name in encoder.columns(part, spec.label)
    }


def longest_lag(results: Results) -> int:
    return max((spec.lags or 0 for spec in results._encoder.special), default=0)


def has_rows(results: Results) -> bool:
    """False for a model that was saved without its data."""
    try:
        return results._sample is not None
    except DataError:
        return False
