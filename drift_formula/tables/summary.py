"""The facts, tables and notes in the summary of a fitted model."""

import math
from collections import defaultdict
from collections.abc import Iterator

import numpy as np
import pandas as pd
from statsmodels.iolib.summary import Summary

from drift_formula.engine.design.layout import full_label, written_part
from drift_formula.engine.device import real
from drift_formula.fitted.model import FittedModel, of_cause
from drift_formula.fitting.checks.convergence import convergence_problem
from drift_formula.formula.spelling import listing
from drift_formula.inference import coefficients as linear
from drift_formula.inference.coefficients import Estimates, missing_levels
from drift_formula.inference.contributions import MANY_TERMS, by_importance
from drift_formula.inference.effects import curve_design, varies_over, varying_terms
from drift_formula.inference.profiles import firth_note
from drift_formula.inference.term_tests import tests_table
from drift_formula.inference.variance_components import component_notes, component_tables
from drift_formula.tables.summary_formats import format_number, make_summary

HIGH_CONCURVITY = 0.8  # at this concurvity, an effect's variance is five times as large
_NOTABLE_SCALE = 0.1  # an effect on log sigma with this sd changes interval widths by a tenth


def summarise(
    fitted: FittedModel, estimates: Estimates, criteria: dict[str, float], alpha: float
) -> Summary:
    """Return the summary. ``criteria`` holds the log-likelihood and information criteria."""
    coefficients = _table(estimates, alpha)
    interval = coefficients.columns[-2:]
    notes = [
        of_cause(prefix, problem)
        for prefix, part in fitted.parts.items()
        if (problem := convergence_problem(part))
    ]
    notes += [of_cause(p, firth_note(part)) for p, part in fitted.parts.items() if part.firth]
    notes += fitted.warnings
    # Each of these tables has the rows of every cause.
    ratios: dict[str, list[pd.DataFrame]] = defaultdict(list)
    others: dict[str, list[pd.DataFrame]] = defaultdict(list)
    for prefix, part in fitted.parts.items():
        of_part = linear.coefficients(part) if prefix else estimates
        for name, logs in linear.log_ratios(part, of_part, alpha).items():
            frame = linear.as_ratios(name, logs).set_axis([name, *interval], axis=1)
            ratios[name].append(frame.add_prefix(prefix, axis=0))
        for title, frame in _other_tables(part, interval, alpha):
            others[title].append(frame.add_prefix(prefix, axis=0))
        notes += _notes(part, of_part)
    if fitted.encoder.by_cause:
        notes.append(
            "Each cause has its own hazard, and an effect on that is not one on its incidence."
        )
    facts = list(_facts(fitted))
    facts += [(name, format_number(v)) for name, v in criteria.items() if not math.isnan(v)]
    tables = [(f"Coefficients ({fitted.effect_scale('location')})", coefficients)]
    tables.append(("Constant parameters", _constant_parameters(fitted, coefficients)))
    tables += [(title, pd.concat(frames)) for title, frames in others.items()]
    ratio_tables = [pd.concat(frames) for frames in ratios.values()]
    title = "DRIFT regression results"
    return make_summary(title, facts, tables, list(dict.fromkeys(notes)), ratio_tables)


def _constant_parameters(fitted: FittedModel, coefficients: pd.DataFrame) -> pd.DataFrame:
    """Return parameters such as the Tweedie power on their own scale, with confidence intervals."""
    columns, rows = ["coef", *coefficients.columns[-2:]], {}
    for each in fitted.family.parameters:
        if each.stated and not (
            fitted.encoder.parts[each.name].labels or each.name in fitted.boundaries
        ):
            linked = coefficients[columns].loc[full_label(each.name, "Intercept")]
            rows[each.name] = each.link.inverse(real(linked.to_numpy(copy=True))).tolist()
    return pd.DataFrame.from_dict(rows, "index", columns=["estimate", *columns[1:]])


def _table(estimates: Estimates, alpha: float) -> pd.DataFrame:
    """Return a coefficient table of z or t tests, with the degrees of freedom if they differ."""
    table, df = estimates.table(alpha), _degrees_of_freedom(estimates)
    if not _nearly_equal(df):
        table.insert(2, "df", df)
    return table if np.isinf(df).all() else table.rename(columns={"z": "t", "P>|z|": "P>|t|"})


def _degrees_of_freedom(estimates: Estimates) -> pd.Series:
    """Return those of the estimates that have a standard error, to the digits that are shown."""
    df = pd.Series(estimates.df_resid, estimates.names)
    return df[np.isfinite(estimates.standard_errors)].round(2)


def _nearly_equal(df: pd.Series) -> bool:
    """Return whether the choice among these df changes a 95% interval's width by under 1%."""
    widths = linear.critical_value(0.05, df.to_numpy())
    return len(df) < 2 or widths.max() < 1.01 * widths.min()


def _other_tables(
    fitted: FittedModel, interval: pd.Index, alpha: float
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the titled tables that follow the coefficients. ``interval`` has the CI's headers."""
    if (thresholds := linear.thresholds(fitted)) is not None:
        yield "Thresholds", thresholds.table(alpha).drop(columns=["z", "P>|z|"])
    for placed in varying_terms(fitted).values() if fitted.encoder.response_levels else ():
        points, design, span = curve_design(fitted, placed, None)
        infinite = design[:, fitted.separated[span]].any(1)[:, None]
        covariance = design @ fitted.covariance[span][:, span] @ design.T
        covariance = covariance.masked_fill(infinite, math.nan)
        names = pd.Index(points.iloc[:, 0] + " at " + points.iloc[:, 1])
        df = fitted.df.mapped(lambda matrix: design @ matrix[span])  # noqa: B023
        values = (design @ fitted.theta[span]).numpy()
        yield (
            "Effects by threshold",
            _table(Estimates(names, values, covariance.numpy(), df), alpha),
        )
    yield "Missing values in smooth terms", _table(missing_levels(fitted), alpha)
    yield _term_tests(fitted)
    yield from component_tables(fitted, alpha, interval)


def _term_tests(fitted: FittedModel) -> tuple[str, pd.DataFrame]:
    """Return the title and table of the terms' tests. Many terms are sorted by importance."""
    tests, contributions = fitted.tests(), fitted.contributions() or {}
    if len(importance := by_importance(contributions)) >= MANY_TERMS:
        title = "Terms, by importance (the standard deviation of the partial effect)"
        table = tests_table({x: tests[x] for x in (*importance.index, *tests) if x in tests})
        table.insert(0, "importance", importance)
    else:
        # The Wald test of a single coefficient is already in the table of coefficients.
        title, terms = "Terms", fitted.by_label().items()
        single = {
            x for x, each in terms if [(p.term.test, p.term.width) for p in each] == [("wald", 1)]
        }
        single -= {x for x, test in tests.items() if test.effects is not None}
        table = tests_table({x: test for x, test in tests.items() if x not in single})
    names = {"pvalue": "p-value", "df_denom": "df denom"}
    if "df_denom" in table and not np.isinf(table["df_denom"]).any():
        names["statistic"] = "F"
    table = table.rename(columns=names).rename_axis(None).replace({"df denom": math.inf}, math.nan)
    for name in table.columns.intersection(["df", "df denom"]):
        if (table[name].dropna() % 1 == 0).all():
            table = table.astype({name: "Int64"})
    return title, table


def _facts(fitted: FittedModel) -> Iterator[tuple[str, str]]:
    """Yield the names and values at the top of the summary."""
    model, counts = fitted.family.model, fitted.counts
    yield "Formula", fitted.encoder.formula.text
    yield "Model", f"{model.name} ({fitted.family.description})"
    yield "Observations", f"{counts['Observations']:,.10g}"
    for name, count in counts.items():
        if count and name != "Observations":
            yield name, f"{count:,.10g}"
    if weights := fitted.encoder.weights:
        kind = fitted.encoder.weight_type
        yield "Weights", weights if kind == "frequency" else f"{weights} ({kind})"
    fits = list(fitted.parts.values())
    if any(each.firth for each in fits):
        yield "Estimates", "Firth's bias reduction"
    yield "Covariance", fitted.covariance_label
    kind = "epochs of Adam" if fitted.method == "adam" else "Newton steps"
    steps = f"{sum(each.steps for each in fits)} {kind}"
    yield "Converged", "NO" if any(map(convergence_problem, fits)) else f"yes, {steps}"
    if not math.isnan(fitted.total_edf):
        yield "Effective df", f"{fitted.total_edf:.2f}"


def _concurvity(fitted: FittedModel) -> Iterator[str]:
    """Yield a note on the important penalised terms that other terms can reproduce.

    Terms that share a covariate overlap by design, and are left out.
    """
    known, terms, found = fitted.contributions() or {}, fitted.by_label(), {}
    columns = {label: {c.name for c in view.columns} for label, view in fitted.views().items()}
    for label in by_importance(known).index:
        each, term_columns = known[label], columns.get(label, set())
        if (overlap := each.concurvity) is None or not len(terms[label][0].term.penalties):
            continue
        largest = max(other.sd for other in known.values() if other.part == each.part)
        least = largest / 10 if each.part == "location" else _NOTABLE_SCALE
        apart = term_columns.isdisjoint(columns.get(overlap.closest, ()))
        if apart and overlap.adjusted > HIGH_CONCURVITY and each.sd > least:
            found[label] = f"{label} ({overlap.adjusted:.0%}, above all by {overlap.closest})"
    if found:
        yield (
            f"Other terms can reproduce most of {listing(list(found.values()), 4)}. How these "
            "share their effect, and so their shape and importance, is uncertain. See concurvity()."
        )


def _searches(fitted: FittedModel) -> Iterator[str]:
    """Yield a note on the result of each search for interactions."""
    for name, part in fitted.encoder.parts.items():
        for spec in (spec for spec in part.special if spec.traits.finds):
            found = (fitted.by_label()[label][0] for label in fitted.selected_terms)
            kept = [placed for placed in found if written_part(placed.part) == name]
            search = f"In the {name}, {spec.label}"
            if not kept:
                yield f"{search} found no pair with more evidence than the search explains."
                continue
            more = " There may be more." if len(kept) >= (spec.most or 0) else ""
            pairs = "pairs, counted once for each class" if fitted.layout.classes else "pairs"
            yield (
                f"{search} kept {len(kept)} of {kept[0].term.among:,} {pairs}. Their p-values are "
                "multiplied by that number, and their confidence bands do not allow for the "
                f"search.{more}"
            )


def _notes(fitted: FittedModel, estimates: Estimates) -> Iterator[str]:
    """Yield the notes on how to read the summary."""
    encoder = fitted.encoder
    yield from encoder.notes
    yield from fitted.family.notes(encoder)
    if _nearly_equal(df := _degrees_of_freedom(estimates)) and df.min() < math.inf:
        low, high = df.min(), df.max()
        count = f"{low:,.10g}" if low == high else f"{math.floor(low):,} or more"
        yield (
            "The coefficients' confidence intervals and p-values are from Student's t on "
            f"{count} df."
        )
    yield from fitted.boundaries.values()
    if (fitted.covariance.diagonal() == 0)[fitted.active & ~fitted.separated].any():
        yield (
            "A coefficient has no robust standard error if the residuals show none of its sampling "
            "variation."
        )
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
        f"the linear part of {p.label}"
        for p in fitted.layout
        if p.term.curved and p.part != fitted.layout.reference and not fitted.active[p.span].all()
    ]
    aliased += [p.label for p in fitted.layout if p.term.curved and not p.term.width]
    if aliased:
        names = listing([*dict.fromkeys(aliased)], 20)
        yield f"Not estimable, being constant or collinear with earlier terms: {names}."
    if contained := [x for x, test in fitted.tests().items() if test.effects is not None]:
        yield (
            f"The term tests of {listing(contained, 4)} are of type II: each ignores the "
            "interactions that contain it, and so differs from the tests of its coefficients."
        )
    if any(p.term.test == "smooth" and not fitted.is_trained(p.term) for p in fitted.layout):
        kind = "F" if "df_denom" in tests_table(fitted.tests()) else "chi-squared"
        yield (
            f"A penalised term's statistic is {kind} on its df smoothest components; its "
            "p-value allows for that choice of df."
        )
    if fitted.method == "adam":
        if networks := listing(fitted.networks, 20):
            yield (
                "All standard errors, tests and bands are conditional on the network of "
                f"{networks}, which has none of its own."
            )
        yield "Adam stops early, short of the optimum that the standard errors assume."
