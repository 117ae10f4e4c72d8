"""What a fit's summary says."""

import math
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
import pandas as pd
from statsmodels.iolib.summary import Summary

from drift_formula.display.tables import format_number, make_summary
from drift_formula.fitting.checks import convergence_problem
from drift_formula.formula.spelling import listing
from drift_formula.inference import coefficients as linear
from drift_formula.inference.coefficients import Estimates
from drift_formula.inference.state import State

_BASES = {"gumbel_min": "minimum extreme value", "gumbel_max": "maximum extreme value"}
_FLOWS = {"nn": "monotone network", "bernstein": "Bernstein"}
_COVARIANCES = {"nonrobust": "model-based", "HC0": "robust (HC0)"}


def summarise(
    state: State, estimates: Estimates, criteria: dict[str, float], alpha: float
) -> Summary:
    fit, table = state.fit, estimates.table(alpha)
    tables = [(f"Coefficients ({linear.effect_scale(fit, state.encoder, 'location')})", table)]
    for name, ratios in linear.ratios(fit, state.encoder, estimates, alpha).items():
        tables.append(
            (f"{name.capitalize()}s", ratios.set_axis([name, *table.columns[-2:]], axis=1))
        )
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
    return make_summary("DRIFT regression results", facts, tables, list(_notes(state, estimates)))


def _whole_df(tests: pd.DataFrame) -> pd.DataFrame:
    whole = "df" in tests and (tests["df"].dropna() % 1 == 0).all()
    return tests.astype({"df": "Int64"}) if whole else tests


def _facts(state: State) -> Iterator[tuple[str, str]]:
    fit, model, counts, options = state.fit, state.fit.model, state.counts, state.options
    flow = (
        f"{_FLOWS.get(model.flow, model.flow)} flow{' of the log' * (model.outcome == 'positive')}"
    )
    yield "Formula", state.encoder.formula.text
    yield "Model", f"{model.name} ({_BASES.get(model.base, model.base)} base, {flow})"
    yield "Observations", f"{counts['Observations']:,.10g}"
    for name, count in counts.items():
        if count and name not in ("Observations", "Clusters"):
            yield name, f"{count:,.10g}"
    if state.encoder.weights:
        yield "Weights", state.encoder.weights
    clustered = f"{counts['Clusters']:,.0f} clusters of {options['groups']}"
    yield "Covariance", _COVARIANCES.get(options["cov_type"], clustered)
    steps = f"{fit.estimate.steps} {'epochs of Adam' if fit.method == 'adam' else 'Newton steps'}"
    yield "Converged", "NO" if convergence_problem(fit) else f"yes, {steps}"
    if not math.isnan(state.edf):
        yield "Effective df", f"{state.edf:.2f}"


def _notes(state: State, estimates: Estimates) -> Iterator[str]:
    fit, encoder = state.fit, state.encoder
    if problem := convergence_problem(fit):
        yield problem
    yield from encoder.notes
    if fit.model.sign < 0:
        yield "A positive effect raises the hazard, and so shortens the time."
    elif fit.predictors["location"].width:
        yield "A positive location effect moves the response up."
    if fit.has_scale_terms and not (fit.reference.fixed and encoder.model.outcome != "binary"):
        point = encoder.reference("scale") or "the mean offset"
        yield f"Location effects are in units of sigma at the scale's reference point: {point}."
    if any(name.startswith("scale:") for name in estimates.names):
        yield "Coefficients named scale: are effects on log sigma."
    aliased = [*estimates.names[np.isnan(estimates.values)]]
    aliased += [
        f"the straight part of {p.label}"
        for p in fit.placed()
        if p.term.curved and not fit.estimate.active[p.span].all()
    ]
    aliased += [p.label for p in fit.placed() if p.term.curved and not p.term.width]
    if aliased:
        names = listing(aliased, 20)
        yield f"Not estimable, being constant or collinear with earlier terms: {names}."
    if any(p.term.test == "smooth" and not fit.is_trained(p.term) for p in fit.placed()):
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
