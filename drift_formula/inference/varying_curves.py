"""A varying effect along the response: the main effect and what it gains there."""

import math
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import Placed
from drift_formula.engine.device import REAL, real
from drift_formula.exceptions import DataError
from drift_formula.fitted.model import FittedModel
from drift_formula.terms.term import Term
from drift_formula.terms.varying import Varying


def varying_terms(fit: FittedModel) -> dict[str, Placed[Term]]:
    return {placed.label: placed for placed in fit.layout if placed.term.varies}


def varies_over(encoder: Encoder) -> str:
    """What a varying effect's coefficient is the mean over."""
    return "thresholds" if encoder.response_levels else "events" if encoder.censored else "rows"


def curve_design(
    fit: FittedModel, encoder: Encoder, placed: Placed[Term], at: Any
) -> tuple[pd.DataFrame, Tensor, Tensor]:
    """The points, and the columns that give each coefficient there from the parameters listed.

    A point of an ordinal response is the threshold above that level.
    """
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
