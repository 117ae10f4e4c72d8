"""The contents of a table of models: the numbers of each model, aligned in shared rows."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import full_label
from drift_formula.exceptions import FormulaError
from drift_formula.families.catalogue import family_of
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.checks.convergence import convergence_problem
from drift_formula.formula.expressions import combined
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.spelling import listing, suggest
from drift_formula.inference.coefficients import chosen_log_ratios
from drift_formula.inference.variance_components import Components
from drift_formula.loair import LoairResults
from drift_formula.loair.model import fit_of
from drift_formula.pooling.notes import unconverged
from drift_formula.pooling.results import PooledResults, events, pooled_log_ratios
from drift_formula.results.base import fitted_model_of
from drift_formula.tables.term_rows import (
    NUMBERS,
    Block,
    Entry,
    Labels,
    Level,
    linear_entries,
    lookup_key,
    ratio_numbers,
    under,
    variable,
)

INTERCEPT = "Intercept"


@dataclass(frozen=True)
class ModelColumn:
    """Everything that a table shows of one model, or of one cause in a competing risks model.

    Attributes
    ----------
    ratio : str
        The kind of ratio that is shown for the location's terms, or empty for coefficients.
    scales : dict
        For each parameter of the distribution, what its coefficients measure.
    blocks : tuple of Block
        The rows of each term.
    totals : dict
        The counts under the terms, such as the number of observations.
    standard_errors : str
        Their type, or empty if they are model-based.
    remarks : tuple of str
        Further clauses for the note that describes the model.
    cause : str, optional
        The cause that the column is about.
    """

    encoder: Encoder
    ratio: str
    scales: dict[str, str]
    blocks: tuple[Block, ...]
    totals: dict[str, float]
    standard_errors: str = ""
    remarks: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    cause: str | None = None

    def shows_ratio(self, part: str) -> bool:
        """Return whether the rows of this parameter hold ratios, and not coefficients."""
        return bool(self.ratio) and part == "location"


def _special_block(
    encoder: Encoder, part: str, spec: TermSpec, tests: pd.DataFrame, random_sd: pd.Series
) -> Block:
    """Return the rows of a term that is not linear, such as a smooth or a random term."""
    name, traits = full_label(part, spec.label), spec.traits
    edf, pvalue = tests.reindex([name])[["edf", "pvalue"]].to_numpy()[0]
    entry, nature = Entry("edf", name, estimate=edf, pvalue=pvalue), traits.nature
    if traits.random:
        entry = replace(entry, kind="SD", estimate=random_sd.get(name, math.nan))
    elif traits.varies:
        along = "by threshold" if encoder.response_levels else "along the response"
        by_period = family_of(encoder.model).varies_by_period(encoder)
        timed = encoder.formula.response.kind == "surv" or by_period
        entry = Entry("heading", name, pvalue=pvalue)
        nature = f"change {'over time' if timed else along}"
    elif traits.lagged:
        nature = "1 lag" if len(spec.chosen_lags) == 1 else f"{len(spec.chosen_lags)} lags"
    variables = tuple(variable(x) for argument in spec.arguments for x in combined(argument))
    entries = [entry]
    if traits.random and name not in random_sd:
        of_term = random_sd[[label.startswith(f"{name}: ") for label in random_sd.index]]
        entries = [Entry("heading", name, pvalue=pvalue)]
        entries += [
            Entry("SD", label, (Level(name, label.removeprefix(f"{name}: ")),), sd)
            for label, sd in zip(of_term.index, of_term, strict=True)
        ]
    return Block(part, spec.label, variables, tuple(entries), nature, spec.by and variable(spec.by))


def _blocks(
    encoder: Encoder, numbers: pd.DataFrame, tests: pd.DataFrame, random_sd: pd.Series
) -> Iterator[Block]:
    """Yield the rows of each term of each parameter, in the order of the formula."""
    for part, typed in encoder.parts.items():
        prefix = full_label(part, "")
        written = typed.with_selected(x[len(prefix) :] for x in tests.index if x.startswith(prefix))
        constant = full_label(part, INTERCEPT)
        if constant in numbers.index and (part == "location" or written.labels):
            entry = Entry("estimate", constant, (), *numbers.loc[[constant]].to_numpy()[0])
            yield Block(part, INTERCEPT, (), (entry,))
        linear = {term.label: term for term in encoder.linear[part]}
        for spec in sorted(written.terms, key=lambda spec: written.labels.index(spec.label)):
            if spec.label in linear:
                pvalue = tests["pvalue"].get(full_label(part, spec.label), math.nan)
                entries = linear_entries(encoder, part, linear[spec.label], numbers, pvalue)
                yield Block(part, spec.label, tuple(map(variable, spec.arguments)), tuple(entries))
            elif spec.traits.enters == "columns":
                yield _special_block(encoder, part, spec, tests, random_sd)


def _numbers(results: Any, ratio: str, alpha: float) -> pd.DataFrame:
    """Return the coefficients, with those of the location replaced by any ``ratio`` to show."""
    columns = [results.params, results.conf_int(alpha), results.pvalues]
    numbers = pd.concat(columns, axis=1).set_axis(NUMBERS, axis=1)
    if ratio:
        if isinstance(results, PooledResults):
            ratios = ratio_numbers(pooled_log_ratios(results, ratio, alpha)[1])
        else:
            ratios = ratio_numbers(chosen_log_ratios(fitted_model_of(results), ratio, alpha)[1])
        numbers.loc[ratios.index] = ratios
    # An estimate without a confidence interval is infinite, wherever the optimiser stopped.
    return numbers.where(numbers["lower"].notna(), axis=0)


def _totals(results: Any, models: Sequence[FittedModel]) -> dict[str, float]:
    """Return the numbers of observations, events and trials, averaged over any imputations."""
    totals = {"Observations": results.nobs}
    others = ["Trials"]
    if models[0].encoder.model.accepts.one_cause:
        others.append("Competing events")
    counts = [{"Events": events(s)} | {name: s.counts.get(name) for name in others} for s in models]
    for name, first in counts[0].items():
        if first:
            totals[name] = float(np.mean([each[name] or 0 for each in counts]))
    return totals


def _group_counts(fitted: FittedModel) -> list[str]:
    """Return a clause with the number of groups of each grouping factor."""
    counts = {
        variable(spec.arguments[0]): Components.of(fitted, placed).levels
        for placed in fitted.layout
        for spec in fitted.encoder.special
        if placed.term.random and spec.label == placed.label
    }
    return [f"with {count:,} groups of {name}" for name, count in counts.items()]


def _loair_column(results: LoairResults, alpha: float) -> ModelColumn:
    from drift_formula.loair.summary import least_squares_table

    fit, nothing = fit_of(results), pd.DataFrame(columns=["edf", "pvalue"])
    numbers = least_squares_table(fit, alpha).iloc[:, [0, 4, 5, 3]].set_axis(NUMBERS, axis=1)
    blocks = tuple(_blocks(fit.encoder, numbers, nothing, pd.Series()))
    remark = "least-squares estimates, around which the local coefficients vary"
    return ModelColumn(
        fit.encoder, "", {}, blocks, {"Observations": results.nobs}, remarks=(remark,)
    )


def columns_of(results: Any, ratios: bool | str, alpha: float) -> Iterator[ModelColumn]:
    """Yield a model's column, or one for each cause or class.

    A model that lacks the kind of ratio that was asked for shows its own first kind.
    """
    if isinstance(results, LoairResults):
        yield _loair_column(results, alpha)
        return
    pooled = isinstance(results, PooledResults)
    fits = results.results if pooled else (results,)
    whole, *_ = wholes = [fitted_model_of(each) for each in fits]
    family, encoder = whole.family, whole.encoder
    kinds = [n for n, r in family.ratios(encoder).items() if ratios and r.part == "location"]
    wanted = [kind for kind in kinds if ratios in (kind, kind.removesuffix(" ratio"))]
    ratio = next(iter(wanted or kinds), "")
    numbers, tests = _numbers(results, ratio, alpha), results.term_tests()
    random_sd = pd.concat([each.random_sd for each in fits], axis=1).mean(axis=1, skipna=False)
    for prefix, fitted in whole.parts.items():
        remarks = _group_counts(fitted)
        if pooled:
            remarks.append(f"pooled over {len(fits)} imputations")
        models = [each.parts[prefix] for each in wholes]
        if any(each.firth for each in models):
            remarks.append("with Firth's bias reduction and profile-likelihood intervals")
        messages = [unconverged(fits) if pooled else convergence_problem(fitted)]
        messages += [text for s in models for text in (*s.warnings, *s.boundaries.values())]
        # The classes share their tests, so the prefix of a class is not among those.
        for own in [full_label(part, "") for part in encoder.classes[1:]] or [prefix]:
            shown = under(own, numbers).drop([INTERCEPT] * bool(ratio), errors="ignore")
            yield ModelColumn(
                encoder,
                ratio,
                {part: family.effect_scale(encoder, part) for part in encoder.parts},
                tuple(_blocks(encoder, shown, under(prefix, tests), under(own, random_sd))),
                _totals(results, models),
                fitted.covariance_label if fitted.covariance_label != "model-based" else "",
                tuple(remarks),
                tuple(filter(None, dict.fromkeys(messages))),
                fitted.encoder.model.cause,
            )


# The same term in each model, with None where a model does not have it.
Shared = list[Block | None]


@dataclass(frozen=True)
class Row:
    """A labelled row, with an entry for each model that has it.

    ``level`` is None in a term's own row. ``part`` is empty for the counts under the terms.
    """

    part: str
    term: str
    level: str | None
    entries: tuple[Entry | None, ...]

    @property
    def of_further_parameter(self) -> bool:
        """Whether the row belongs to a parameter after the location, such as the scale."""
        return self.part not in ("", "location")


def _first(blocks: Shared) -> tuple[int, Block]:
    """Return the position of the first model that has the term, and its rows."""
    return next((model, block) for model, block in enumerate(blocks) if block is not None)


def share_terms(columns: Sequence[ModelColumn]) -> list[Shared]:
    """Return the terms in order of first appearance, with those of the same variables together.

    Terms are matched by meaning and not by spelling: ``a:b`` shares the row of ``b:a``, and
    ``s(x)`` that of ``nb(x)``.
    """
    groups: dict[Hashable, dict[Hashable, Shared]] = {}
    for model, column in enumerate(columns):
        seen = Counter[Hashable]()
        for block in column.blocks:
            place, kind = (block.part, frozenset(block.variables)), (block.nature, block.by)
            seen[place, kind] += 1
            group = groups.setdefault(place, {})
            group.setdefault((kind, seen[place, kind]), [None] * len(columns))[model] = block
    shared = [blocks for group in groups.values() for blocks in group.values()]
    return sorted(shared, key=lambda blocks: bool(_first(blocks)[1].variables))


def choose_terms(
    shared: Sequence[Shared], columns: Sequence[ModelColumn], wanted: Sequence[str]
) -> list[Shared]:
    """Return the terms that have one of these names or use a column of that name, in order."""
    known: list[set[str]] = []
    for blocks in shared:
        known.append(set())
        for block, column in zip(blocks, columns, strict=True):
            if block is not None:
                known[-1] |= {block.label, block.entries[0].name, *block.variables}
                if block.variables:
                    known[-1] |= {*column.encoder.columns(block.part, block.label)}
    chosen: list[int] = []
    for name in wanted:
        found = [at for at, names in enumerate(known) if lookup_key(name) in map(lookup_key, names)]
        if not found:
            terms = [*dict.fromkeys(_first(blocks)[1].entries[0].name for blocks in shared)]
            raise FormulaError(
                f"No model has a term {name!r} to show.{suggest(str(name), set().union(*known))} "
                f"The terms are {listing(terms, 20) or 'none'}."
            )
        chosen += found
    return [shared[at] for at in dict.fromkeys(chosen)]


def _details(blocks: Shared) -> list[list[Entry | None]]:
    """Return a row for each level of a term that any model has.

    A level that the earlier models lack is placed before the level that follows it.
    """
    order: list[Hashable] = []
    found: dict[Hashable, list[Entry | None]] = {}
    for model, block in enumerate(blocks):
        new: list[Hashable] = []
        for entry in block.entries[1:] if block else ():
            if (key := frozenset(entry.levels)) not in found:
                new.append(key)
            elif new:
                at = order.index(key)
                order[at:at], new = new, []
            found.setdefault(key, [None] * len(blocks))[model] = entry
        order += new
    return [found[key] for key in order]


def align(
    shared: Sequence[Shared], columns: Sequence[ModelColumn], labels: Labels
) -> Iterator[Row]:
    """Yield the labelled rows of the location, followed by those of each other parameter."""
    printed, parts = set(), [part for column in columns for part in column.encoder.parts]
    for blocks in sorted(shared, key=lambda blocks: parts.index(_first(blocks)[1].part)):
        model, first = _first(blocks)
        spellings = (labels.of(b.entries[0].name, b.label) for b in blocks if b is not None)
        term = next(filter(None, spellings), labels.term(first, columns[model].encoder.schema))
        if (first.part, term) in printed:
            term += f" [{first.label}]"
        printed.add((first.part, term))
        row = Row(first.part, term, None, tuple(b.entries[0] if b else None for b in blocks))
        yield row
        for entries in _details(blocks):
            level = labels.detail([entry for entry in entries if entry is not None])
            yield replace(row, level=level, entries=tuple(entries))
