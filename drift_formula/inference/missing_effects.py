"""The effects of terms where a value is missing, for ``missing="keep"``."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from drift_formula.data import Encoder
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import TermView
from drift_formula.formula.expressions import display
from drift_formula.inference.coefficients import Estimates
from drift_formula.terms.missing_level import MissingLevel


def gap_grids(view: TermView, encoder: Encoder) -> Iterator[tuple[TermView, pd.DataFrame]]:
    """For each column that training rows lacked: the view of the others, and its points."""
    for axis, column in enumerate(view.columns if view.mask is not None else ()):
        if column.name in encoder.incomplete and view.mask is not None:
            others = tuple(other for other in view.columns if other is not column)
            label = f"{view.label}: {column.name} missing"
            rest = replace(view, label=label, columns=others, mask=np.asarray(view.mask.any(axis)))
            grid = rest.grid(encoder) if others else pd.DataFrame(index=range(1))
            typical = column.restore(encoder, column.typical().repeat(len(grid)))
            yield rest, grid.assign(**{column.name: typical.mask(typical.notna())})


def grid_with_gaps(view: TermView, encoder: Encoder) -> pd.DataFrame:
    """The view's grid, and after it the points at which a value is missing."""
    gaps = (grid for _, grid in gap_grids(view, encoder))
    return pd.concat([view.grid(encoder), *gaps], ignore_index=True)


def missing_levels(fit: FittedModel, encoder: Encoder) -> Estimates:
    """Of the smooth terms, against their mean over the rows that have the value."""
    names, places, units = [], list[int](), list[float]()
    for placed in fit.layout:
        if isinstance(term := placed.term, MissingLevel):
            name = f"{placed.label}[{' and '.join(map(display, term.lacking))} missing"
            levels = encoder.factors[term.by].levels if term.by and not term.size else ()
            names += [f"{name}, {level}]" for level in levels] or [f"{name}]"]
            places += range(placed.span.start, placed.span.start + term.levels)
            units += [fit.predictors[placed.part].unit / (term.size or 1)] * term.levels
    covariance = fit.covariance[places][:, places].numpy() * np.outer(units, units)
    covariance *= math.nan if fit.separated[places].any() else 1.0
    return Estimates(pd.Index(names), fit.theta[places].numpy() * units, covariance)
