"""What a fit's summary says."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import asdict

import numpy as np
import pandas as pd
from statsmodels.iolib.summary import Summary

from drift_formula.fitted.model import FittedModel, of_cause
from drift_formula.fitting.checks.data_quality import few_rows
from drift_formula.fitting.checks.fit_quality import convergence_problem
from drift_formula.formula.spelling import listing
from drift_formula.inference import coefficients as linear
from drift_formula.inference.coefficients import Estimates, missing_levels
from drift_formula.inference.contributions import MANY_TERMS, by_importance
from drift_formula.inference.effects import curve_design, varies_over, varying_terms
from drift_formula.inference.variance_components import component_notes, component_tables
from drift_formula.tables.summary_formats import format_number, make_summary
from drift_formula.tables.typesetting import initials

HIGH_CONCURVITY = 0.8  # at which an effect's variance is five times what it would be alone
_NOTABLE_SCALE = 0.1  # an sd of log sigma that moves intervals by a tenth


def summarise(
    fitted: FittedModel, estimates: Estimates, criteria: dict[str, float], alpha: float
) -> Summary:
    table = estimates.table(alpha)
    if estimates.df is not None:
        table = table.rename(columns={"z": "t", "P>|z|": "P>|t|"})
    scale = fitted.family.effect_scale(fitted.encoder, "location")
    found: dict[str, list[pd.DataFrame]] = defaultdict(list)
    notes = [
        of_cause(prefix, problem)
        for prefix, part in fitted.parts.items()
        if (problem := convergence_problem(part))
    ]
    notes += fitted.cautions
    for prefix, part in fitted.parts.items():
        own = linear.coefficients(part) if prefix else estimates
        for title, frame in _tables(part, own, table.columns[-2:], alpha):
            found[title].append(frame.add_prefix(prefix, axis=0))
        notes += _notes(part, own)
    tables = [(f"Coefficients ({scale})", table)]
    tables += [(title, pd.concat(frames)) for title, frames in found.items()]
    ratios = [pair for pair in tables if pair[0].endswith(" ratios")]
    joined = _side_by_side([tables[0], *ratios]) if ratios else None
    facts = [
        *_facts(fitted),
        *((name, format_number(v)) for name, v in criteria.items() if not math.isnan(v)),
    ]
    if fitted.encoder.by_cause:
        notes.append(
            "Each cause has its own hazard, and an effect on that is not one on its incidence."
        )
    return make_summary("DRIFT regression results", facts, tables, [*dict.fromkeys(notes)], joined)


def _tables(
    fitted: FittedModel, estimates: Estimates, limits: pd.Index, alpha: float
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Those that follow one fit's coefficients."""
    encoder, terms = fitted.encoder, fitted.by_label()
    for name, logs in linear.log_ratios(fitted, estimates, alpha).items():
        if len(logs):
            ratios = linear.as_ratios(name, logs)
            yield f"{name.capitalize()}s", ratios.set_axis([name, *limits], axis=1)
    if (cuts := linear.thresholds(fitted)) is not None:
        yield "Thresholds", cuts.table(alpha).drop(columns=["z", "P>|z|"])
    for placed in varying_terms(fitted).values() if encoder.response_levels else ():
        points, design, span = curve_design(fitted, placed, None)
        unknown = design[:, fitted.separated[span]].any(1)[:, None]
        covariance = (design @ fitted.covariance[span][:, span] @ design.T).masked_fill(
            unknown, math.nan
        )
        names = pd.Index(points.iloc[:, 0] + " at " + points.iloc[:, 1])
        by_threshold = Estimates(names, (design @ fitted.theta[span]).numpy(), covariance.numpy())
        yield "Effects by threshold", by_threshold.table(alpha)
    yield "Missing values in smooth terms", missing_levels(fitted).table(alpha)
    tests = {
        label: asdict(test)
        for label, test in fitted.tests().items()
        if terms[label][0].term.test != "wald" or terms[label][0].term.width > 1
    }
    title, known = "Terms", fitted.contributions() or {}
    if len(known) >= MANY_TERMS:
        title, sizes = (
            "Terms, by importance (the sd of the effect over the rows)",
            by_importance(known),
        )
        tests = {
            label: {"importance": sizes.get(label, math.nan), **asdict(fitted.tests()[label])}
            for label in (*sizes.index, *fitted.tests())
            if label in fitted.tests()
        }
    yield title, _whole_df(pd.DataFrame(tests).T).rename(columns={"pvalue": "p-value"})
    yield from component_tables(fitted, alpha, limits)


def _side_by_side(tables: list[tuple[str, pd.DataFrame]]) -> tuple[int, str, pd.DataFrame]:
    """The coefficients and their ratios. There is room for the limits of only the first ratio."""
    (caption, coefficients), *ratios = tables
    frames, captions = [coefficients.iloc[:, :-2]], [caption]
    for title, frame in ratios:
        name, first = frame.columns[0], len(frames) == 1
        frames.append(frame.rename(columns={name: initials(name)}).iloc[:, : 3 if first else 1])
        captions.append(f"{title} ({initials(name)}){' with limits' * first}")
    return len(tables), ". ".join(captions), pd.concat(frames, axis=1)


def _whole_df(tests: pd.DataFrame) -> pd.DataFrame:
    whole = "df" in tests and (tests["df"].dropna() % 1 == 0).all()
    return tests.astype({"df": "Int64"}) if whole else tests


def _facts(fitted: FittedModel) -> Iterator[tuple[str, str]]:
    model, counts = fitted.family.model, fitted.counts
    yield "Formula", fitted.encoder.formula.text
    yield "Model", f"{model.name} ({fitted.family.description})"
    yield "Observations", f"{counts['Observations']:,.10g}"
    for name, count in counts.items():
        if count and name != "Observations":
            yield name, f"{count:,.10g}"
    if fitted.encoder.weights:
        kind = fitted.encoder.weight_type
        yield "Weights", fitted.encoder.weights + f" ({kind})" * (kind != "frequency")
    yield "Covariance", fitted.errors
    fits = list(fitted.parts.values())
    kind = "epochs of Adam" if fitted.method == "adam" else "Newton steps"
    steps = f"{sum(each.steps for each in fits)} {kind}"
    yield "Converged", "NO" if any(map(convergence_problem, fits)) else f"yes, {steps}"
    if not math.isnan(fitted.total_edf):
        yield "Effective df", f"{fitted.total_edf:.2f}"


def _concurvity(fitted: FittedModel) -> Iterator[str]:
    """Of the penalised terms that matter. Terms of the same columns overlap by design."""
    known, terms, found = fitted.contributions() or {}, fitted.by_label(), {}
    columns = {label: {c.name for c in view.columns} for label, view in fitted.views().items()}
    for label in by_importance(known).index:
        each, own = known[label], columns.get(label, set())
        if (overlap := each.concurvity) is None or not len(terms[label][0].term.penalties):
            continue
        largest = max(other.sd for other in known.values() if other.part == each.part)
        least = largest / 10 if each.part == "location" else _NOTABLE_SCALE
        apart = own.isdisjoint(columns.get(overlap.closest, ()))
        if apart and overlap.adjusted > HIGH_CONCURVITY and each.sd > least:
            found[label] = f"{label} ({overlap.adjusted:.0%}, above all by {overlap.closest})"
    if found:
        yield (
            f"Other terms can reproduce most of {listing(list(found.values()), 4)}. How these "
            "share their effect, and so their shape and importance, is uncertain. See concurvity()."
        )


def _searches(fitted: FittedModel) -> Iterator[str]:
    for name, part in fitted.encoder.parts.items():
        for spec in (spec for spec in part.special if spec.traits.finds):
            kept = [p for p in fitted.layout if p.part == name and p.label in fitted.found]
            search = f"In the {name}, {spec.label}"
            if not kept:
                yield f"{search} found no pair with more evidence than the search explains."
                continue
            more = " There may be more." * (len(kept) == spec.most)
            yield (
                f"{search} kept {len(kept)} of {kept[0].term.among:,} pairs. Their p-values are "
                f"multiplied by that number, and their bands do not allow for the search.{more}"
            )


def _notes(fitted: FittedModel, estimates: Estimates) -> Iterator[str]:
    encoder = fitted.encoder
    yield from encoder.notes
    yield from fitted.family.notes(encoder)
    if estimates.df is not None:
        yield f"The coefficients' limits and p-values are from Student's t on {estimates.df:,} df."
    else:
        yield from few_rows(fitted, fitted.counts["Observations"])
    yield from fitted.boundaries.values()
    if (fitted.covariance.diagonal() == 0)[fitted.active & ~fitted.separated].any():
        yield "A coefficient has no robust error if the residuals show none of its noise."
    yield from _concurvity(fitted)
    yield from _searches(fitted)
    yield from component_notes(fitted)
    for term in fitted.predictors["location"].varying:
        yield (
            f"The coefficient of {term.main.label} is its mean over the {varies_over(encoder)}, "
            f"and the test of {term.label} is that it is constant."
        )
    aliased = [*estimates.names[np.isnan(estimates.values)]]
    aliased += [
        f"the straight part of {p.label}"
        for p in fitted.layout
        if p.term.curved and not fitted.active[p.span].all()
    ]
    aliased += [p.label for p in fitted.layout if p.term.curved and not p.term.width]
    if aliased:
        names = listing(aliased, 20)
        yield f"Not estimable, being constant or collinear with earlier terms: {names}."
    if any(p.term.test == "smooth" and not fitted.is_trained(p.term) for p in fitted.layout):
        yield (
            "A penalised term's statistic is chi-squared on its df smoothest components; its "
            "p-value allows for that choice of df."
        )
    if fitted.method == "adam":
        if networks := listing(fitted.networks, 20):
            yield (
                "All standard errors, tests and bands are conditional on the network of "
                f"{networks}, which has none of its own."
            )
        yield "Adam stops early, short of the optimum that the standard errors assume."
