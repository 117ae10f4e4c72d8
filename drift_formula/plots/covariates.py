"""Finding the terms and covariates that the ``terms`` argument of a plot selects."""

from collections.abc import Iterable, Iterator, Sequence

from drift_formula.fitted.base import Results, results_by_cause
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import ColumnView, TermView, describe_column
from drift_formula.formula.spelling import listing, suggest
from drift_formula.formula.term_kinds import LINEAR, TermKind

Terms = str | Sequence[str] | None


def _names(terms: str | Sequence[str]) -> Sequence[str]:
    return [terms] if isinstance(terms, str) else terms


def unknown(what: str, name: object, known: Iterable[str]) -> ValueError:
    """Return the error for a name that is not among the known ones."""
    names = list(known)
    hint = suggest(str(name), names)
    choice = f"Choose from: {listing(names, 20)}." if names else "The model has none."
    return ValueError(f"There is no {what} {name!r}.{hint} {choice}")


def by_cause(results: Results, terms: Terms) -> Iterator[tuple[str, Results, Terms]]:
    """Yield each cause's prefix, results and terms. A term without a prefix is for every cause."""
    names = None if terms is None else _names(terms)
    prefixes = tuple(filter(None, results.fitted_model.parts))
    for prefix, part in results_by_cause(results).items():
        of_cause = [
            t.removeprefix(prefix)
            for t in names or ()
            if t.startswith(prefix) or not t.startswith(prefixes)
        ]
        if of_cause or not names:
            yield prefix, part, of_cause if names else names


def chosen_varying(fitted: FittedModel, terms: Terms) -> tuple[dict[str, str], Terms]:
    """Return the chosen ``varying`` terms with their main effects, and the remaining names."""
    varying = fitted.predictors["location"].varying
    mains = {term.label: term.main.label for term in varying}
    if terms is None:
        return mains, None
    names = _names(terms)
    chosen = {label: main for label, main in mains.items() if label in names or main in names}
    return chosen, [name for name in names if name not in {*chosen, *chosen.values()}]


def chosen_slopes(fitted: FittedModel, terms: Terms) -> tuple[dict[str, str], Terms]:
    """Return the chosen random slope terms with their parameters, and the remaining names."""
    slopes = [placed for placed in fitted.layout if placed.label in fitted.encoder.slopes]
    if terms is None:
        return {placed.name: placed.part for placed in slopes}, None
    names = _names(terms)
    found = {
        n: [p for p in slopes if p.label.replace(" ", "") == n.replace(" ", "")] for n in names
    }
    return {p.name: p.part for n in names for p in found[n]}, [n for n in names if not found[n]]


def chosen_views(fitted: FittedModel, terms: Terms) -> list[TermView]:
    """Return the views of the named terms. A column's name selects every term that uses it."""
    views: list[TermView] = list(fitted.views().values())
    if terms is None:
        return views
    chosen = []
    for term in _names(terms):
        found = [view for view in views if view.label.replace(" ", "") == term.replace(" ", "")]
        found = found or [view for view in views if any(c.name == term for c in view.columns)]
        if not found:
            raise unknown("term", term, fitted.views())
        chosen += found
    return chosen


def covariates(fitted: FittedModel) -> dict[str, ColumnView]:
    """Return every data column that the linear predictors use, other than through ``lags``.

    The columns of ``offset``, ``strata`` and ``joint`` are known only with the training data.
    """
    columns: dict[str, ColumnView] = {}
    for view in fitted.views().values():
        for column in () if view.traits.lagged else view.columns:
            # A column that any term takes as a factor can only be given its training values.
            if column.name not in columns or not column.continuous:
                columns[column.name] = column
    for name, kind in without_view(fitted).items() if fitted.training is not None else ():
        if name not in columns:
            columns[name], _ = describe_column(fitted.sample, name, kind.groups)
    return columns


def without_view(fitted: FittedModel) -> dict[str, TermKind]:
    """Return the columns of terms that have no effect to plot, each with its term's kind."""
    encoder = fitted.encoder
    return {
        name: spec.traits if name in encoder.reads(*spec.expressions) else LINEAR
        for spec in encoder.special
        if spec.slopes or (spec.traits.view is None and not spec.traits.varies)
        for name in encoder.reads(*spec.inputs)
    }
