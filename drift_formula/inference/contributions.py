"""What each term adds to each row, and how much that varies over the training rows."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from drift_formula.data import Dataset, Encoder
from drift_formula.engine.design.layout import full_label
from drift_formula.fitted.group_effects import groupings_of
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.term_statistics import Contribution
from drift_formula.inference.coefficients import origin
from drift_formula.inference.concurvity import concurvities
from drift_formula.terms.linear import Intercept

# They give a mean to within a hundredth of its term's sd.
SAMPLED_ROWS = 20_000
MANY_TERMS = 8  # from which a reader needs them in order
_CHUNK = 8192

Contributions = dict[str, Contribution]


def _each(
    fit: FittedModel, encoder: Encoder, rows: Dataset
) -> Iterator[tuple[str, str, np.ndarray]]:
    """The part, the label and the values of each term that moves a row's location or scale."""
    designs = {} if fit.groups is None else groupings_of(fit.layout, rows).designs
    for label, placed in fit.by_label().items():
        part, term = placed[0].part, placed[0].term
        if term.integrated and fit.groups is not None:
            own = fit.effect_places(placed[0]).ravel()
            values = designs[part][:, own] @ fit.groups.modes[own]
        elif term.varies:
            continue
        else:
            values = sum(p.term.effect(rows, fit.theta[p.span, None])[:, 0].numpy() for p in placed)
        yield part, label, fit.predictors[part].unit * values
    for part, terms in encoder.parts.items():
        for spec in (spec for spec in terms.special if spec.traits.enters == "offset"):
            yield part, full_label(part, spec.label), rows.numbers(spec.arguments[0])


def _table(fit: FittedModel, encoder: Encoder, rows: Dataset) -> dict[tuple[str, str], np.ndarray]:
    """By part and label, in the formula's order."""
    starts = range(0, max(len(rows), 1), _CHUNK)
    chunks = [[*_each(fit, encoder, rows.take(slice(at, at + _CHUNK)))] for at in starts]
    found = {
        each[0][:2]: np.concatenate([c[2] for c in each]) for each in zip(*chunks, strict=True)
    }
    typed = [
        (part, full_label(part, label))
        for part in fit.predictors
        for label in encoder.parts[part].labels
    ]
    return {key: found[key] for key in (*typed, *found) if key in found}


def describe_contributions(fit: FittedModel, rows: Dataset) -> Contributions:
    """From all of these rows, or from a fixed sample of many."""
    rows = rows.take(np.random.default_rng(0).permutation(len(rows))[:SAMPLED_ROWS])
    table, shares = _table(fit, fit.encoder, rows), rows.weights / rows.weights.sum()
    overlaps = concurvities(fit, rows, {label: values for (_, label), values in table.items()})
    found = {}
    for (part, label), values in table.items():
        mean = float(shares @ values)
        sd = float(np.sqrt(shares @ (values - mean) ** 2))
        found[label] = Contribution(part, mean, sd, overlaps.get(label))
    return found


def centred_terms(
    fit: FittedModel, encoder: Encoder, known: Contributions, rows: Dataset
) -> pd.DataFrame:
    """A column per term, on the caller's index."""
    table = _table(fit, encoder, rows).items()
    columns = {label: rows.spread(values - known[label].mean) for (_, label), values in table}
    return pd.DataFrame(columns, rows.index)


def constants(fit: FittedModel, known: Contributions) -> dict[str, float]:
    """What each part's centred terms lack to be the location, or the log of the scale."""
    found = {part: fit.family.origin(part) for part in fit.predictors}
    if fit.family.holds_intercept:
        centre, slopes = origin(fit, "location")
        found["location"] = centre + float(slopes @ fit.theta)
    for placed in fit.layout:
        if isinstance(placed.term, Intercept):
            found[placed.part] += fit.predictors[placed.part].unit * float(fit.theta[placed.span])
    for each in known.values():
        found[each.part] += each.mean
    return {part: found[part] - fit.predictors[part].offset_centre for part in fit.predictors}


def by_importance(known: Contributions) -> pd.Series:
    """The terms of each parameter in turn, with the largest sd first."""
    parts = [*dict.fromkeys(each.part for each in known.values())]
    order = sorted(known, key=lambda label: (parts.index(known[label].part), -known[label].sd))
    return pd.Series([known[label].sd for label in order], pd.Index(order, dtype=str), float)
