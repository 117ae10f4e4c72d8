"""The tables and notes of ``KaplanMeier.summary``."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pandas as pd
from statsmodels.iolib.summary import Summary

from drift_formula.formula.spelling import listing
from drift_formula.nonparametric.estimators import Curves
from drift_formula.nonparametric.grouped_times import GroupedTimes, in_words
from drift_formula.tables.summary_formats import make_summary
from drift_formula.tables.term_rows import cause_name

_NOT_REACHED = "NR"


def _plain(values: Any) -> list[str]:
    """Format counts and times, without the trailing zeros of estimates."""
    return [
        _NOT_REACHED if math.isnan(value) else f"{value:.10g}" if value >= 1e5 else f"{value:.5g}"
        for value in values
    ]


def _groups(results: Any, data: GroupedTimes, curves: Sequence[Curves]) -> pd.DataFrame:
    events = np.array([each.events.sum(1) for each in curves]).T
    columns = {"n": _plain(np.bincount(data.rows.group, data.rows.counts))}
    if data.causes:
        censored = _plain(each.censored.sum() for each in curves)
        names = ["n", *map(cause_name, data.causes), "censored"]
        return pd.DataFrame([columns["n"], *map(_plain, events), censored], names, data.names).T
    columns["events"] = _plain(events[0])
    if len(curves) > 1 and not data.rows.sampled:
        columns["expected"] = [f"{count:.1f}" for count in results.logrank.expected]
    medians = results.quantiles(0.5).iloc[:, -3:].to_numpy().T
    columns |= dict(zip(("median", "lower", "upper"), map(_plain, medians), strict=True))
    return pd.DataFrame(columns, data.names)


def _at_times(results: Any, data: GroupedTimes, at: Any) -> Iterator[tuple[str, pd.DataFrame]]:
    found, count = results.at(at), len(data.read_times(at))
    frame = found.iloc[:, -7:].rename(columns={"at_risk": "at risk", "se": "std err"})
    frame = frame.assign(**{name: _plain(frame[name]) for name in frame.columns[:3]})
    frame.index = pd.Index(np.repeat(data.names, count * (len(data.causes) or 1)))
    if not data.causes:
        yield "Survival", frame
    for place, cause in enumerate(data.causes):
        yield (
            f"Incidence of {cause_name(cause)}",
            frame[(found["cause"].cat.codes == place).to_numpy()],
        )


def _tests(results: Any, data: GroupedTimes) -> pd.DataFrame:
    name = "Robust log-rank" if data.rows.sampled else "Log-rank"
    if not data.causes:
        test = results.logrank
        tests = pd.DataFrame([(test.statistic, test.df, test.pvalue)], [name])
    else:
        kinds = {
            "Gray, incidence": getattr(results, "gray", None),
            f"{name}, hazard": results.logrank,
        }
        tests = pd.concat(
            found.set_axis([f"{kind} of {cause_name(cause)}" for cause in data.causes])
            for kind, found in kinds.items()
            if found is not None
        )
    return tests.set_axis(["chi2", "df", "p-value"], axis=1)


def _notes(data: GroupedTimes, groups: pd.DataFrame) -> Iterator[str]:
    rows = data.rows
    yield from data.notes
    if (groups == _NOT_REACHED).to_numpy().any():
        yield f"{_NOT_REACHED}: not reached within follow-up."
    if data.given is not None:
        yield f"Only those who were free of events and still followed after {data.given:g} count."
    if rows.sampled:
        yield "Counts are unweighted. Estimates, standard errors and tests use sampling weights."
    if rows.delayed:
        yield "Rows are at risk only after their entry, so n exceeds the number at risk at first."
    if len(data.strata.columns):
        yield f"The tests are stratified by {listing([*data.strata.columns])}. The curves are not."
        pairs = np.unique(rows.stratum * len(data.groups) + rows.group) // len(data.groups)
        idle = (np.bincount(pairs) < 2) | (np.bincount(rows.stratum, rows.cause) == 0)
        if idle.any():
            names = listing([f"({name})" for name in in_words(data.strata[idle])], 5)
            yield f"These strata have one group or no event, and add nothing to the tests: {names}."


def summarise(
    results: Any,
    data: GroupedTimes,
    curves: Sequence[Curves],
    at: Any,
    intervals: str,
    warnings: Sequence[str],
) -> Summary:
    """Return the summary of ``results``, a `KaplanMeier` whose public methods are called."""
    counts, groups = data.rows.counts, _groups(results, data, curves)
    facts = [
        ("Formula", data.formula),
        ("Observations", f"{counts.sum():,.10g}"),
        ("Events", f"{counts @ (data.rows.cause > 0):,.10g}"),
        *([("Weights", data.encoder.weights)] if data.encoder.weights else []),
        ("Confidence intervals", intervals),
    ]
    if at is None and data.causes:
        at = min(each.times[-1] for each in curves)
    tables = [("Groups", groups), *(() if at is None else _at_times(results, data, at))]
    if len(curves) > 1:
        tables.append(("Tests", _tests(results, data)))
    title = "Aalen-Johansen incidence" if data.causes else "Kaplan-Meier survival"
    return make_summary(title, facts, tables, [*warnings, *_notes(data, groups)])
