"""Each term's contribution to its linear predictor, with its importance and concurvity."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Dataset, require_rows
from drift_formula.engine.design.layout import IndexedTerm, class_name, full_label, written_part
from drift_formula.engine.design.matrix import CHUNK
from drift_formula.engine.device import REAL, real
from drift_formula.fitted.group_effects import groupings_of
from drift_formula.fitted.model import Concurvity, Contribution, FittedModel
from drift_formula.inference.coefficients import origin
from drift_formula.terms.linear import Intercept
from drift_formula.terms.term import Term

# This many rows give a term's mean to within a hundredth of its standard deviation.
_SAMPLED_ROWS = 20_000
# With this many terms or more, summaries and plots order them by importance.
MANY_TERMS = 8
# This many give a concurvity to about 0.01, at the cost of one Newton step.
_MOST_ROWS, _MOST_COLUMNS = 4000, 1000
_RIDGE = 1e-9  # keeps the inverse finite where terms are exactly collinear

Contributions = dict[str, Contribution]


def _each(fit: FittedModel, rows: Dataset) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield the part, the label and the values of each term that adds to a linear predictor.

    Those of a class are its contrasts against the reference class.
    """
    designs = {} if fit.groups is None else groupings_of(fit.layout, rows).designs

    def effect(placed: IndexedTerm[Term]) -> np.ndarray:
        if placed.term.integrated and fit.groups is not None:
            places = fit.effect_places(placed).ravel()
            return designs[placed.part][:, places] @ fit.groups.modes[places]
        return placed.term.effect(rows, fit.theta[placed.span, None])[:, 0].numpy()

    for each in (each for each in fit.by_label().values() if not each[0].term.varies):
        reference = sum(
            (effect(p) for p in each if p.part == fit.layout.reference), np.zeros(len(rows))
        )
        for part in fit.layout.classes[1:] or [each[0].part]:
            values = sum(effect(p) for p in each if p.part == part) - reference
            yield part, full_label(part, each[0].term.label), fit.predictors[part].unit * values
    for part, terms in fit.encoder.parts.items():
        for spec in (spec for spec in terms.special if spec.traits.enters == "offset"):
            yield part, full_label(part, spec.label), rows.numbers(spec.arguments[0])


def _table(fit: FittedModel, rows: Dataset) -> dict[tuple[str, str], np.ndarray]:
    """Return each term's values by its part and label, in the formula's order."""
    starts = range(0, max(len(rows), 1), CHUNK)
    chunks = [[*_each(fit, rows.take(slice(at, at + CHUNK)))] for at in starts]
    found = {
        each[0][:2]: np.concatenate([c[2] for c in each]) for each in zip(*chunks, strict=True)
    }
    typed = [
        (part, full_label(part, label))
        for part, terms in fit.encoder.reported_parts.items()
        for label in terms.labels
    ]
    return {key: found[key] for key in (*typed, *found) if key in found}


def describe_contributions(fit: FittedModel, rows: Dataset) -> Contributions:
    """Summarise each term over these rows, or over a fixed random sample if they are many."""
    rows = rows.take(np.random.default_rng(0).permutation(len(rows))[:_SAMPLED_ROWS])
    table, shares = _table(fit, rows), rows.weights / rows.weights.sum()
    found, effects = {}, {}
    for (part, label), values in table.items():
        mean = float(shares @ values)
        found[label] = Contribution(part, mean, float(np.sqrt(shares @ (values - mean) ** 2)))
        effects[label] = values - mean
    for label in fit.by_label() if (classes := fit.layout.classes[1:]) else ():
        contrasts = [effects.pop(full_label(part, label)) for part in classes]
        sd, effects[label] = _over_classes(np.array(contrasts), shares)
        found[label] = Contribution("location", 0.0, sd)
    overlaps = _concurvities(fit, rows, effects)
    return {label: replace(each, concurvity=overlaps.get(label)) for label, each in found.items()}


def _over_classes(contrasts: np.ndarray, shares: np.ndarray) -> tuple[float, np.ndarray]:
    """Return one size and one shape for a term's centred contrasts against the reference class.

    They are the root mean square of the contrasts between all pairs of classes, and their first
    principal component. Neither depends on the reference.
    """
    effects = np.pad(contrasts, ((1, 0), (0, 0)))
    effects -= effects.mean(0)
    variances, axes = np.linalg.eigh(effects * shares @ effects.T)
    return float(np.sqrt(2 * max(variances.sum(), 0) / len(contrasts))), axes[:, -1] @ effects


def centred_terms(fit: FittedModel, rows: Dataset) -> pd.DataFrame:
    """Return a column for each term, centred on its training mean, and `_constants` in attrs."""
    known = require_rows(fit.contributions())
    fit.distribution(rows)  # for its warnings about these rows
    table = _table(fit, rows).items()
    columns = {label: rows.spread(values - known[label].mean) for (_, label), values in table}
    terms = pd.DataFrame(columns, rows.index)
    terms.attrs["constant"] = _constants(fit, known)
    return terms


def _constants(fit: FittedModel, known: Contributions) -> dict[str, float]:
    """Return what must be added to the centred terms to give each linear predictor."""
    found = {part: fit.family.origin(part) for part in fit.predictors}
    if fit.family.absorbs_intercept:
        centre, slopes = origin(fit, "location")
        found["location"] = centre + float(slopes @ fit.theta)
    for placed in fit.layout:
        if isinstance(placed.term, Intercept):
            found[placed.part] += fit.predictors[placed.part].unit * float(fit.theta[placed.span])
    for each in known.values():
        found[each.part] += each.mean
    reported = fit.encoder.reported_parts
    return {class_name(part): found[part] - fit.predictors[part].offset_centre for part in reported}


def by_importance(known: Contributions) -> pd.Series:
    """Return the terms' standard deviations, largest first within each parameter."""
    parts = [*dict.fromkeys(each.part for each in known.values())]
    terms = (label for label, each in known.items() if each.part == written_part(each.part))
    order = sorted(terms, key=lambda label: (parts.index(known[label].part), -known[label].sd))
    return pd.Series([known[label].sd for label in order], pd.Index(order, dtype=str), float)


def _concurvities(
    fit: FittedModel, rows: Dataset, effects: dict[str, np.ndarray]
) -> dict[str, Concurvity]:
    """Return each term's concurvity, given rows in random order and the terms' ``effects``.

    Networks and integrated random terms have no columns to compare, and are left out.
    """
    rows, found = rows.take(slice(_MOST_ROWS)), dict[str, Concurvity]()
    for part in fit.encoder.parts:
        terms = {
            label: [p for p in placed if p.part == placed[-1].part]  # the classes' are alike
            for label, placed in fit.by_label().items()
            if written_part(placed[0].part) == part
            if label in effects and np.ptp(effects[label][:_MOST_ROWS])
            if not (placed[0].term.integrated or fit.is_trained(placed[0].term))
        }
        if len(terms) > 1:
            found |= _of_part(terms, rows, effects)
    return found


def _of_part(
    terms: dict[str, list[IndexedTerm[Term]]], rows: Dataset, effects: dict[str, np.ndarray]
) -> dict[str, Concurvity]:
    """Return the concurvity of the terms of one linear predictor."""
    shares = real(rows.weights / rows.weights.sum())
    count = 1 / float(shares @ shares)
    each = _widest([p.term.width for placed in terms.values() for p in placed], count)
    bases, targets = [], []
    for label, placed in terms.items():
        leading = (p.term.columns(rows).dense()[:, : each - 1] for p in placed)
        columns = torch.cat([real(effects[label][:_MOST_ROWS])[:, None], *leading], 1)
        columns = (columns - shares @ columns) * shares.sqrt()[:, None]
        columns = torch.nn.functional.normalize(columns, dim=0, eps=1e-300)
        values, vectors = torch.linalg.eigh(columns.T @ columns)
        bases.append(columns @ (vectors * values.rsqrt())[:, values > 1e-10])
        targets.append(bases[-1].T @ columns[:, 0])
    widths, joined = [basis.shape[1] for basis in bases], torch.cat(bases, 1)
    gram = joined.T @ joined
    values, vectors = torch.linalg.eigh(gram)
    root, rank = vectors * (values.clamp(min=0) + _RIDGE).rsqrt(), int((values > 1e-7).sum())
    found, labels = {}, list(terms)
    for j, (term_root, cross) in enumerate(
        zip(root.split(widths), gram.split(widths), strict=True)
    ):
        # The inverse of a diagonal block of the inverse is the term's residual covariance, given
        # the other terms.
        inverse, shapes = torch.linalg.eigh(term_root @ term_root.T)
        left = (1 / inverse).clamp(0, 1)
        unexplained = float((targets[j] @ shapes).square() @ left)
        others = rank - int((left > 1e-7).sum())
        singly = torch.stack([c.square().sum() for c in (targets[j] @ cross).split(widths)])
        singly = _adjusted(1 - singly, torch.tensor(widths, dtype=REAL), count)
        singly[j] = -torch.inf
        adjusted = float(_adjusted(real(unexplained), real(others), count).clamp(min=0))
        closest = labels[int(singly.nan_to_num(-torch.inf).argmax())]
        found[labels[j]] = Concurvity(1 - float(left.min()), 1 - unexplained, adjusted, closest)
    return found


def _widest(widths: list[int], count: float) -> int:
    """Return how many columns each term may keep, so that they total at most half the rows.

    With more, any term could be reproduced by chance.
    """
    sizes = np.arange(1, min(max(widths) + 1, _MOST_COLUMNS) + 1)
    totals = np.minimum.outer(sizes, widths).sum(1)
    return int(sizes[totals <= min(count / 2, _MOST_COLUMNS)].max(initial=1))


def _adjusted(unexplained: Tensor, columns: Tensor, count: float) -> Tensor:
    """Return the adjusted R-squared of a regression of ``count`` rows on this many columns."""
    spare = count - 1 - columns
    return (1 - unexplained * (count - 1) / spare).masked_fill(spare < 1, torch.nan)
