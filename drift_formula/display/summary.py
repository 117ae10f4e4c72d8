"""What a fit's summary says."""

import math
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
import pandas as pd
from statsmodels.iolib.summary import Summary

from drift_formula.display.tables import format_number, make_summary
from drift_formula.fitting.checks import convergence_problem, limits_reached
from drift_formula.formula.spelling import listing
from drift_formula.inference import coefficients as linear
from drift_formula.inference.coefficients import Estimates
from drift_formula.inference.state import State
from drift_formula.inference.views import marginal_to


def summarise(
    state: State, estimates: Estimates, criteria: dict[str, float], alpha: float
) -> Summary:
    fit, table = state.fit, estimates.table(alpha)
    tables = [(f"Coefficients ({fit.family.effect_scale(state.encoder, 'location')})", table)]
    for name, ratios in linear.ratios(fit, state.encoder, estimates, alpha).items():
        if len(ratios):
            ratios = ratios.set_axis([name, *table.columns[-2:]], axis=1)
            tables.append((f"{name.capitalize()}s", ratios))
    joined = _side_by_side(tables) if len(tables) > 1 else None
    if (cuts := linear.thresholds(fit, state.encoder)) is not None:
        tables.append(("Thresholds", cuts.table(alpha).drop(columns=["z", "P>|z|"])))
    terms = fit.by_label()
    tests = {
        label: asdict(test)
        for label, test in state.tests.items()
        if terms[label][0].term.test != "wald" or terms[label][0].term.width > 1
    }
    tables.append(("Terms", _whole_df(pd.DataFrame(tests).T).rename(columns={"pvalue": "p-value"})))
    levels = {label: placed[0].term.width for label, placed in terms.items()}
    spread = linear.random_sd(fit).to_frame("std dev")
    tables.append(
        ("Random effects", spread.assign(levels=[levels[label] for label in spread.index]))
    )
    facts = [
        *_facts(state),
        *((name, format_number(v)) for name, v in criteria.items() if not math.isnan(v)),
    ]
    notes = list(_notes(state, estimates))
    return make_summary("DRIFT regression results", facts, tables, notes, joined)


def _side_by_side(tables: list[tuple[str, pd.DataFrame]]) -> tuple[int, str, pd.DataFrame]:
    """The coefficients and their ratios. There is room for the limits of only the first ratio."""
    (caption, coefficients), *ratios = tables
    frames, captions = [coefficients.iloc[:, :-2]], [caption]
    for title, frame in ratios:
        name, first = frame.columns[0], len(frames) == 1
        initials = "".join(word[0] for word in name.upper().split())
        frames.append(frame.rename(columns={name: initials}).iloc[:, : 3 if first else 1])
        captions.append(f"{title} ({initials}){' with limits' * first}")
    return len(tables), ". ".join(captions), pd.concat(frames, axis=1)


def _whole_df(tests: pd.DataFrame) -> pd.DataFrame:
    whole = "df" in tests and (tests["df"].dropna() % 1 == 0).all()
    return tests.astype({"df": "Int64"}) if whole else tests


def _facts(state: State) -> Iterator[tuple[str, str]]:
    fit, model, counts = state.fit, state.fit.family.model, state.counts
    yield "Formula", state.encoder.formula.text
    yield "Model", f"{model.name} ({fit.family.description})"
    yield "Observations", f"{counts['Observations']:,.10g}"
    for name, count in counts.items():
        if count and name != "Observations":
            yield name, f"{count:,.10g}"
    if state.encoder.weights:
        yield "Weights", state.encoder.weights
    yield "Covariance", state.errors
    steps = f"{fit.steps} {'epochs of Adam' if fit.method == 'adam' else 'Newton steps'}"
    yield "Converged", "NO" if convergence_problem(fit) else f"yes, {steps}"
    if not math.isnan(state.edf):
        yield "Effective df", f"{state.edf:.2f}"


def _unadjusted(state: State) -> Iterator[str]:
    """A curve per level is centred on that level's rows, wherever along the curve they lie."""
    for view in state.views.values():
        if view.by is None or not view.continuous:
            continue
        along = listing([column.name for column in view.continuous])
        for other in marginal_to(state.views, view):
            if not other.continuous:
                yield (
                    f"{other.label} is not adjusted for {along}: {view.label} has mean 0 in each "
                    f"level. To compare levels at the same {along}, call "
                    f"partial_effect({view.label!r}, at, reference=) with a row of each."
                )


def _notes(state: State, estimates: Estimates) -> Iterator[str]:
    fit, encoder = state.fit, state.encoder
    if problem := convergence_problem(fit):
        yield problem
    yield from state.cautions
    yield from encoder.notes
    yield from fit.family.notes(encoder)
    yield from limits_reached(fit).values()
    yield from _unadjusted(state)
    aliased = [*estimates.names[np.isnan(estimates.values)]]
    aliased += [
        f"the straight part of {p.label}"
        for p in fit.layout
        if p.term.curved and not fit.active[p.span].all()
    ]
    aliased += [p.label for p in fit.layout if p.term.curved and not p.term.width]
    if aliased:
        names = listing(aliased, 20)
        yield f"Not estimable, being constant or collinear with earlier terms: {names}."
    if any(p.term.test == "smooth" and not fit.is_trained(p.term) for p in fit.layout):
        yield (
            "A penalised term's statistic is chi-squared on its df smoothest components; its "
            "p-value allows for that choice of df."
        )
    if networks := state.networks:
        yield (
            f"All standard errors, tests and bands are conditional on the network of "
            f"{listing(networks, 20)}, which has none of its own."
        )
    if fit.method == "adam":
        yield "Adam stops early, short of the optimum that the standard errors assume."
