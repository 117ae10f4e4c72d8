"""The partial effect of one term at chosen points, with its confidence band."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse
from torch import Tensor

from drift_formula.data import Encoder, as_frame
from drift_formula.data.table import has_column, raw_column
from drift_formula.engine.design.layout import IndexedTerm, full_label
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.device import REAL, real
from drift_formula.exceptions import DataError, DataWarning, FormulaError, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import TermView, grid_with_gaps, marginal_to
from drift_formula.formula.spelling import listing, suggest
from drift_formula.inference.coefficients import critical_value, profiles_of_multiples
from drift_formula.inference.multiplicity import largest_deviates
from drift_formula.terms.deep import Deep
from drift_formula.terms.linear import Intercept, Linear
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.random_effects import RandomEffects, RidgeIntercepts
from drift_formula.terms.term import Term
from drift_formula.terms.varying import Varying

# A combination of standardised columns below this is zero but for rounding error.
_NIL = 1e-6
Views = Mapping[str, TermView]


def _same_label(label: str, term: object) -> bool:
    return label.replace(" ", "") == str(term).replace(" ", "")


def _find_view(views: Views, term: str) -> TermView:
    """Return a term's view, given its label or the name of a column that only it uses."""
    found = [view for label, view in views.items() if _same_label(label, term)]
    found = found or [v for v in views.values() if [c.name for c in v.columns] == [term]]
    if len(found) != 1:
        raise FormulaError(
            f"There is no term {term!r} with an effect to show.{suggest(str(term), views)} "
            f"The terms are {listing(list(views), 20) or 'none'}."
        )
    return found[0]


def partial_effect(
    fit: FittedModel,
    term: str,
    at: Any,
    alpha: float,
    simultaneous: bool,
    reference: Any,
    combined: bool,
) -> pd.DataFrame:
    """Return the table of ``results.partial_effect``."""
    for label, placed in varying_terms(fit).items():
        if _same_label(label, term):
            if reference is not None:
                raise ValueError(f"{label} is a coefficient along the response, with no reference.")
            return _varying_effect(fit, placed, at, alpha, simultaneous)
    views, by_label = fit.views(), fit.by_label()
    if term not in views and term in by_label and by_label[term][0].term.random:
        raise FormulaError(f"{term} has slopes. Ask for random_effects({term!r}).")
    view = _find_view(views, term)
    if isinstance(by_label[view.label][0].term, RandomEffects):
        return _of_groups(fit, view, at, alpha, simultaneous, reference)
    per_unit = not combined and _asks_for_coefficient(view, at)
    view = (view.coefficient or view) if per_unit else view
    counted = [
        view,
        *_counted_beside(views, view, combined, reference is not None and not per_unit),
    ]
    groups = [by_label[each.label] for each in counted]
    first, every = groups[0][0].term, [placed for group in groups for placed in group]

    def columns(frame: pd.DataFrame) -> Tensor:
        return torch.cat([_design(fit, each, frame, per_unit) for each in groups], 1)

    if at is None and (profile := first.profile()):
        points, design = pd.DataFrame(profile[0]), profile[1].repeat(1, len(every))
    else:
        frame = grid_with_gaps(view, fit.encoder) if at is None else _points(view, at)
        points, design = _shown(view, frame), columns(frame)
    unseen = 1.0 * ~(design > 0).any(1)
    if reference is not None:
        contrast = columns(_points(view, reference))
        if len(contrast) != 1 or contrast.isnan().any():
            raise DataError(f"reference must be one complete row of the variables of {view.label}.")
        design, unseen = design - contrast, (unseen - 1.0 * ~(contrast > 0).any(1)).abs()

    span = torch.cat([torch.arange(placed.span.start, placed.span.stop) for placed in every])
    unknown = _arbitrary(fit, every, design, reference is None)
    design, covariance = design * fit.predictors[view.part].unit, fit.covariance[span][:, span]
    effect = design @ fit.theta[span]
    few = isinstance(first, RidgeIntercepts) and not design.isnan().any()
    se = ((design.to_sparse() if few else design) @ covariance * design).sum(1).clamp(min=0).sqrt()
    # A new level has the whole prior variance.
    if isinstance(first, RidgeIntercepts):
        variance = fit.predictors[view.part].unit ** 2 / fit.precision[span][0]
        se = (se.square() + variance * unseen).sqrt()
    effect[unknown] = math.nan
    trained = any(fit.is_trained(placed.term) for placed in every)
    se[effect.isnan() | design[:, fit.separated[span]].any(1) | trained] = math.nan
    return _banded(points, effect, se, design, fit, span, alpha, simultaneous)


def _varying_effect(
    fit: FittedModel, placed: IndexedTerm[Term], at: Any, alpha: float, simultaneous: bool
) -> pd.DataFrame:
    """Return a coefficient that varies along the response, with its confidence band."""
    points, design, span = curve_design(fit, placed, at)
    covariance = fit.covariance[span][:, span]
    se = torch.linalg.vecdot(design @ covariance, design).clamp(min=0).sqrt()
    se[design[:, fit.separated[span]].any(1)] = math.nan
    return _banded(points, design @ fit.theta[span], se, design, fit, span, alpha, simultaneous)


def _arbitrary(
    fit: FittedModel, terms: list[IndexedTerm[Term]], design: Tensor, centred: bool
) -> Tensor:
    """Mark the points whose effect depends on which of some collinear columns was dropped.

    A ``centred`` effect is identified only up to a constant. That is fixed by the training rows if
    the collinearity lies within these terms, and otherwise by the point where all their columns are
    0.
    """
    if all(fit.active[p.span].all() or not p.term.parametric for p in terms):
        return torch.zeros(len(design), dtype=torch.bool)
    alias, part = fit.aliases[terms[0].part], fit.layout.span(terms[0].part)
    null = torch.zeros_like(fit.theta)
    # Columns that are collinear only within risk sets have no such combination.
    null[part] = alias.coefficients * (~fit.active[part] | (alias.gap < _NIL))
    term_null = torch.cat([null[p.span] for p in terms])
    intercept = null[[p.span.start for p in fit.layout if isinstance(p.term, Intercept)]]
    others = null.abs().sum() - term_null.abs().sum() - intercept.abs().sum()
    if not centred:
        constant = 0.0
    elif alias.gap < _NIL and others + alias.constants[1:].abs().sum() < _NIL:
        constant = float(intercept.sum() + alias.constants[:1].sum())
    else:
        linear = ((p.term, null[p.span]) for p in terms if isinstance(p.term, Linear))
        constant = sum(float(term.centre / term.spread @ each) for term, each in linear)
    return ((design @ term_null + constant).abs() > _NIL) & design.any(1)


def _of_groups(
    fit: FittedModel,
    view: TermView,
    at: Any,
    alpha: float,
    simultaneous: bool,
    reference: Any,
) -> pd.DataFrame:
    """Return a random intercept at some levels. A new level has its sd as its standard error."""
    placed = fit.by_label()[view.label][0]
    term, encoder = placed.term, fit.encoder
    assert isinstance(term, RandomEffects) and fit.groups is not None
    places, groups = fit.effect_places(placed)[:, 0], fit.groups

    def dummies(frame: pd.DataFrame) -> tuple[sparse.csr_array, np.ndarray]:
        rows = encoder.encode_term(placed.part, term.label, frame)
        codes = rows.spread(rows.factor(term.argument).codes)
        seen = np.flatnonzero(codes >= 0)
        given = np.ones(len(seen)), (seen, places[codes[seen].astype(int)])
        unseen = np.where(np.isnan(codes), np.nan, codes < 0)
        return sparse.csr_array(given, shape=(len(frame), len(groups.modes))), unseen

    frame = grid_with_gaps(view, encoder) if at is None else _points(view, at)
    design, unseen = dummies(frame)
    if reference is not None:
        base, new = dummies(_points(view, reference))
        if len(new) != 1 or np.isnan(new).any():
            raise DataError(f"reference must be one complete row of the variables of {view.label}.")
        design, unseen = design - base[np.zeros(len(frame), dtype=int)], abs(unseen - new)
    slopes, unit = design @ groups.slopes, fit.predictors[placed.part].unit
    variance = (groups.factor.forms(design) + unseen) * float(fit.theta[placed.span]) ** 2
    variance += (slopes @ fit.covariance.numpy() * slopes).sum(1)
    # The levels' errors are nearly independent, so Sidak's correction gives a simultaneous band.
    level = 1 - (1 - alpha) ** (1 / max(len(frame), 1)) if simultaneous else alpha
    effect = real(np.where(np.isnan(unseen), np.nan, unit * (design @ groups.modes)))
    se = real(abs(unit) * np.sqrt(variance))
    critical = critical_value(level, fit.df.of(real(slopes)))
    return _with_interval(_shown(view, frame), effect, se, real(critical))


def _banded(
    points: pd.DataFrame,
    effect: Tensor,
    se: Tensor,
    design: Tensor,
    fit: FittedModel,
    span: Tensor,
    alpha: float,
    simultaneous: bool,
) -> pd.DataFrame:
    """Return the table of effects, with a band. ``span`` has the design's positions in theta."""
    df = fit.df.mapped(lambda matrix: matrix[span]).of(design)
    critical = real(critical_value(alpha, df))
    if simultaneous:
        covariance = fit.covariance[span][:, span]
        critical = critical.clamp(min=simultaneous_critical(design, covariance, se, df, alpha))
    table = _with_interval(points, effect, se, critical)
    for row, profile in profiles_of_multiples(fit, design, span).items():
        if se[row] > 0:
            table.iloc[row, -2:] = [
                profile.value_at(side * float(critical[row])) for side in (-1, 1)
            ]
    return table


def _with_interval(
    points: pd.DataFrame, effect: Tensor, se: Tensor, critical: Tensor
) -> pd.DataFrame:
    values = {
        "effect": effect,
        "se": se,
        "lower": effect - critical * se,
        "upper": effect + critical * se,
    }
    # A covariate named "effect" or "se" is renamed.
    points = points.rename(columns={name: f"{name}_" for name in values})
    return points.assign(**{name: column.numpy() for name, column in values.items()})


def _asks_for_coefficient(view: TermView, at: Any) -> bool:
    """Return whether to show a term z f(x) as f(x), as is done unless the points give z."""
    if view.coefficient is None or not (isinstance(at, Mapping) or hasattr(at, "columns")):
        return view.coefficient is not None
    frame = as_frame(at)
    return not all(has_column(frame, column.name) for column in view.columns)


def _counted_beside(views: Views, view: TermView, combined: bool, compared: bool) -> list[TermView]:
    """Return the other terms to add to this one's effect.

    Curves by level are centred separately, so levels can be compared only with their main effects.
    """
    others = [] if view.by_lag else marginal_to(views, view)
    if combined or (compared and view.by is not None):
        return others
    if compared and others:
        labels = listing([other.label for other in others])
        warn(
            f"This is the effect of {view.label} alone, without {labels} of the same variables. "
            "For the whole difference, pass combined=True.",
            DataWarning,
        )
    return []


def _shown(view: TermView, frame: pd.DataFrame) -> pd.DataFrame:
    """Return the frame's columns that the term reads."""
    columns = {column.name: raw_column(frame, column.name).array for column in view.columns}
    return pd.DataFrame(columns, frame.index)


def _points(view: TermView, at: Any) -> pd.DataFrame:
    """Return ``at`` as a frame. For a term of one covariate it may be just the values."""
    if len(view.columns) == 1 and not (isinstance(at, Mapping) or hasattr(at, "columns")):
        return pd.Series(at).to_frame(view.columns[0].name)
    return as_frame(at)


def _design(
    fit: FittedModel, placed: list[IndexedTerm[Term]], frame: pd.DataFrame, per_unit: bool
) -> Tensor:
    """Return the term's columns for every row of the frame, with NaN where a value is missing."""
    part, term = placed[0].part, placed[0].term
    rows = fit.encoder.encode_term(part, term.label, frame, per_unit)
    if isinstance(term, Deep):
        values = term.columns_given(
            rows, lambda terms, at: _held_typical(fit, part, frame, terms, at)[rows.kept]
        )
        return torch.from_numpy(rows.spread(values.numpy()))
    design = DesignMatrix(
        tuple(p.term.columns(rows) for p in placed), torch.zeros(len(rows), dtype=REAL)
    )
    return torch.from_numpy(rows.spread(design.dense().numpy()))


def _held_typical(
    fit: FittedModel, part: str, frame: pd.DataFrame, terms: Predictor, at: Tensor
) -> Tensor:
    """Return the sum of some terms ``at`` these coefficients, with absent covariates typical."""
    total = at.new_zeros(len(frame), at.shape[1])
    encoder, views = fit.encoder, fit.views()
    for term, span in terms.spans():
        view = views.get(full_label(part, term.label))
        if isinstance(term, Intercept):
            total += at[span]
        elif view is not None and not view.traits.lagged:
            absent = [column for column in view.columns if not has_column(frame, column.name)]
            held = {
                c.name: c.restore(encoder, c.typical().repeat(len(frame))).array for c in absent
            }
            rows = encoder.encode_term(part, term.label, frame.assign(**held))
            total += real(rows.spread(term.effect(rows, at[span]).numpy()))
    return total


def simultaneous_critical(
    design: Tensor, covariance: Tensor, se: Tensor, df: Tensor, alpha: float
) -> float:
    """Return the critical value of a simultaneous band, by seeded simulation of the maximum."""
    usable = se > 0
    if not usable.any():
        return 0.0
    largest = largest_deviates(design, covariance, se)
    if (typical := float(df[usable].median())) < math.inf:  # the maximum of a multivariate t
        largest /= real(np.random.default_rng(0).chisquare(typical, len(largest)) / typical).sqrt()
    return float(largest.quantile(1 - alpha))


def varying_terms(fit: FittedModel) -> dict[str, IndexedTerm[Term]]:
    """Return the terms whose coefficients vary along the response, by label."""
    return {placed.label: placed for placed in fit.layout if placed.term.varies}


def varies_over(encoder: Encoder) -> str:
    """Return in a word what the reported coefficient of a varying effect is averaged over."""
    return "thresholds" if encoder.response_levels else "events" if encoder.censored else "rows"


def curve_design(
    fit: FittedModel, placed: IndexedTerm[Term], at: Any
) -> tuple[pd.DataFrame, Tensor, Tensor]:
    """Return the points of a varying coefficient's curve, its design, and that design's columns.

    The columns are positions in ``theta``. For an ordinal response, a point is the threshold above
    that level.
    """
    encoder = fit.encoder
    term, levels = placed.term, encoder.response_levels
    assert isinstance(term, Varying)
    y = term.basis.points if at is None else real(encoder.response_values(at))
    if levels and (y == len(levels) - 1).any():
        raise DataError(f"No threshold lies above the last level, {levels[-1]}.")
    names, main = term.main.names, fit.by_label()[term.main.label][0]
    along = torch.cat([torch.ones(len(y), 1, dtype=REAL), term.basis.functions(y)], 1)
    units = torch.diag(fit.predictors["location"].unit / term.main.spread)
    design = torch.einsum("cd,mk->cmkd", units, along).reshape(len(names) * len(y), -1)
    span = torch.cat([torch.arange(p.span.start, p.span.stop) for p in (main, placed)])
    design[design[:, : len(names)][:, ~fit.active[main.span]].any(1)] = math.nan
    shown: Any = y.numpy() if at is None else np.atleast_1d(at)
    if levels:
        shown = [f"{levels[int(j)]}|{levels[int(j) + 1]}" for j in y]
    axis = "threshold" if levels else encoder.formula.response.measured
    points = {"coefficient": np.repeat(names, len(y)), axis: np.tile(shown, len(names))}
    return pd.DataFrame(points), design, span
