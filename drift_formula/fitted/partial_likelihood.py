"""The partial likelihood of a fitted model, whether or not that is what it maximised."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.layout import FAMILY_PARAMS, Layout, Unnamed
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import real
from drift_formula.engine.objective import Objective
from drift_formula.engine.optimise.constraints import WeightTransform
from drift_formula.engine.row_sum import Likelihood, RowSum
from drift_formula.families.family import Family
from drift_formula.families.varying_effects import objective_of
from drift_formula.fitted.group_effects import groupings_of
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.predictive import linear_predictors


def partial_family(fit: FittedModel, rows: Dataset) -> Family | None:
    """Return the family whose partial likelihood has this model's effects, if there is one."""
    others = [predictor for part, predictor in fit.predictors.items() if part != "location"]
    if any(predictor.width or predictor.offsets for predictor in others):
        return None
    return fit.family.partial_likelihood(rows)


def without_baseline(fit: FittedModel) -> FittedModel:
    """Return the model of the effects alone, if its baseline was fitted after them."""
    if fit.family.partial_llf is None:
        return fit
    kept, family = slice(fit.layout.span(FAMILY_PARAMS).start), partial_family(fit, fit.sample.rows)
    names = "theta", "precision", "edf", "prior_sd", "active", "separated"
    parts: dict[str, Any] = {name: getattr(fit, name)[kept] for name in names}
    parts |= {"covariance": fit.covariance[kept, kept], "df": fit.df.mapped(lambda m: m[kept])}
    parts["family"] = family
    return replace(fit, **parts)


def fitted_location(fit: FittedModel, rows: Dataset) -> Tensor:
    """Return each row's location, with any random effects and without the varying terms."""
    fitted = linear_predictors(fit, rows, fit.theta[None], groupings_of(fit.layout, rows))
    return fitted["location"][0, 0]


def about_fit(
    fit: FittedModel, family: Family, rows: Dataset, added: Tensor | None = None
) -> tuple[Objective, Tensor]:
    """Return the family's objective with the fitted location as an offset, and its optimum.

    The coefficients there are a zero for each ``added`` column, then those of the varying terms.
    """
    predictor, theta = fit.predictors["location"], fit.theta[fit.layout.span("location")]
    location, varying = fitted_location(fit, rows), predictor.varying
    added = location.new_zeros(len(rows), 0) if added is None else added
    blocks = (*[Columns.of(added)] * bool(added.shape[1]), *(t.columns(rows) for t in varying))
    layout = Layout({"location": [Unnamed(added.shape[1]), *varying]}, 0)  # type: ignore[type-var]
    designs = {"location": DesignMatrix(blocks, location)}
    independent = RowSum(Likelihood(), designs, real(rows.weights), layout, WeightTransform.free(0))
    of_varying = theta[len(theta) - sum(term.width for term in varying) :]
    parameters = torch.nn.functional.pad(of_varying, (added.shape[1], 0))
    return objective_of(family, rows, independent, varying), parameters
