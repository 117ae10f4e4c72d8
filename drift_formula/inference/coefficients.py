"""The linear coefficients, thresholds and ratios, in the data's own units."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import pandas as pd
import torch
from scipy import special
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.fitting.fit import PARTS, Fit, full_label
from drift_formula.fitting.model_design import intercepts
from drift_formula.flows.support import Levels
from drift_formula.terms.linear import Intercept, Linear
from drift_formula.terms.strata import Strata


def critical_value(alpha: float) -> float:
    """How many standard errors two-sided limits of level ``1 - alpha`` lie from the estimate."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha!r}.")
    return float(-special.ndtri(alpha / 2))


@dataclass(frozen=True)
class Estimates:
    """Named values with a normal sampling distribution. What cannot be estimated is NaN."""

    names: pd.Index
    values: np.ndarray
    covariance: np.ndarray

    @property
    def errors(self) -> np.ndarray:
        return np.sqrt(self.covariance.diagonal())

    def table(self, alpha: float = 0.05) -> pd.DataFrame:
        """The columns of a statsmodels coefficient table."""
        margin = critical_value(alpha) * self.errors
        with np.errstate(divide="ignore", invalid="ignore"):
            z = self.values / self.errors
        columns = {
            "coef": self.values,
            "std err": self.errors,
            "z": z,
            "P>|z|": 2 * special.ndtr(-np.abs(z)),
            f"[{alpha / 2:g}": self.values - margin,
            f"{1 - alpha / 2:g}]": self.values + margin,
        }
        return pd.DataFrame(columns, self.names)


def coefficient_names(encoder: Encoder) -> list[str]:
    constant = intercepts(encoder)
    return [
        full_label(part, name)
        for part in PARTS
        for name in ["Intercept"] * constant[part]
        + [name for term in encoder.linear[part] for name in term.names]
    ]


def origin(fit: Fit, part: str) -> tuple[float, Tensor]:
    """The constant a and the vector b for which a + b @ theta undoes a part's centring.

    It is the linear terms and the offsets at the point where the engine's columns are zero.
    """
    predictor, slopes = fit.predictors[part], torch.zeros_like(fit.estimate.theta)
    for term, span in predictor.spans(fit.span(part).start):
        if isinstance(term, Linear):
            slopes[span] = predictor.unit * term.centre / term.spread
    return predictor.offset_centre, slopes


def response_unit(fit: Fit, part: str) -> float:
    """What the standardisation of the response took from a fixed flow's location or log scale."""
    spacing = fit.reference.flow.spacing
    return {"location": spacing.centre, "scale": math.log(spacing.spread)}[
        part
    ] * fit.reference.fixed


def coefficients(fit: Fit, encoder: Encoder) -> Estimates:
    estimate, positions, factors = fit.estimate, list[int](), list[float]()
    constants: dict[int, tuple[float, Tensor]] = {}
    for placed in fit.placed():
        term, unit = placed.term, fit.predictors[placed.part].unit
        if isinstance(term, Intercept):
            centre, slopes = origin(fit, placed.part)
            constants[len(positions)] = response_unit(fit, placed.part) - centre, -slopes
        if isinstance(term, Intercept | Linear):
            positions += range(placed.span.start, placed.span.stop)
            factors += (unit / term.spread).tolist() if isinstance(term, Linear) else [unit]
    index, factor = torch.tensor(positions, dtype=torch.int64), estimate.theta.new_tensor(factors)

    def report(by_parameter: Tensor) -> Tensor:
        reported = by_parameter[index] * factor[:, None]
        for row, (_, slopes) in constants.items():
            reported[row] += slopes @ by_parameter
        return reported

    values = report(estimate.theta[:, None])[:, 0]
    for row, (constant, _) in constants.items():
        values[row] += constant
    unknown = (~estimate.active | estimate.separated)[index]
    covariance = report(report(fit.covariance).T).masked_fill(unknown | unknown[:, None], math.nan)
    values = values.masked_fill(~estimate.active[index], math.nan)
    return Estimates(pd.Index(coefficient_names(encoder)), values.numpy(), covariance.numpy())


def thresholds(fit: Fit, encoder: Encoder) -> Estimates | None:
    """The cut-points of each stratum, where the flow is a set of them."""
    reference, levels = fit.reference, encoder.response_levels
    support = reference.flow.support
    if reference.fixed or not isinstance(support, Levels):
        return None
    if not all(isinstance(flow_terms, Strata) for flow_terms in reference.flow_terms):
        return None
    table = reference.flow.shape.basis(support.cuts)[0]
    strata = [
        f"{name}: " for g in reference.flow_terms if isinstance(g, Strata) for name in g.names
    ]
    names = [f"{s}{a}|{b}" for s in strata or [""] for a, b in pairwise(levels)]
    theta, flow = fit.estimate.theta, fit.span("flow")
    table = torch.block_diag(*[table] * max(len(strata), 1))
    centre, slopes = origin(fit, "location")
    values = table @ reference.monotone.weights(theta[flow]) + centre + slopes @ theta
    jacobian = slopes.repeat(len(values), 1)
    jacobian[:, flow] = table @ reference.monotone.jacobian(theta[flow])
    covariance = jacobian @ fit.covariance @ jacobian.T
    return Estimates(pd.Index(names), values.numpy(), covariance.numpy())


def random_sd(fit: Fit) -> pd.Series:
    """The standard deviation of each random effect, in the units of its part."""
    spreads = {
        p.label: abs(fit.predictors[p.part].unit) * float(fit.estimate.precision[p.span][0]) ** -0.5
        for p in fit.placed()
        if p.term.random
    }
    # Adam keeps the strengths that it starts from, so it has no estimate.
    return pd.Series(spreads, dtype=float) * (math.nan if fit.method == "adam" else 1)


# When a ratio describes a location effect: by base distribution, support, and whether h is fixed.
_Applies = Callable[[str, str, bool], bool]
_RATIOS: dict[str, _Applies] = {
    "time ratio": lambda base, outcome, fixed: fixed and outcome == "positive",
    "hazard ratio": lambda base, outcome, fixed: base == "gumbel_min",
    "odds ratio": lambda base, outcome, fixed: base == "logistic",
}


def ratio_names(fit: Fit) -> list[str]:
    """The ratios that are the same for all rows, which rules out scale terms."""
    facts = fit.model.base, fit.model.outcome, fit.reference.fixed
    return [
        name for name, applies in _RATIOS.items() if applies(*facts) and not fit.has_scale_terms
    ]


def ratio_sign(fit: Fit, name: str) -> int:
    """Moving the response up lowers its hazard, unless effects are log hazards already."""
    return -fit.model.sign if name == "hazard ratio" else 1


def log_ratios(fit: Fit, linear: Estimates, name: str) -> Estimates:
    """The location coefficients as log ratios. Those of hazards and odds are in units of sigma."""
    constant = sum(isinstance(term, Intercept) for term in fit.predictors["location"].terms)
    count = sum(t.width for t in fit.predictors["location"].terms if isinstance(t, Linear))
    rows = slice(constant, constant + count)
    values, covariance = linear.values[rows] * ratio_sign(fit, name), linear.covariance[rows, rows]
    if name != "time ratio" and rows.stop < len(linear.values):
        sigma, cross = np.exp(linear.values[-1]), linear.covariance[rows, -1]
        mixed = np.outer(cross, linear.values[rows])
        added = np.outer(values, values) * linear.covariance[-1, -1] - mixed - mixed.T
        values, covariance = values / sigma, (covariance + added) / sigma**2
    return Estimates(linear.names[rows], values, covariance)


def ratios(fit: Fit, encoder: Encoder, linear: Estimates, alpha: float) -> dict[str, pd.DataFrame]:
    """Each kind of ratio that holds, with its limits."""
    found = {}
    for name in ratio_names(fit):
        logs = log_ratios(fit, linear, name).table(alpha).iloc[:, [0, 4, 5]]
        shown = "median ratio" if name == "time ratio" and not encoder.censored else name
        with np.errstate(over="ignore"):
            found[shown] = logs.set_axis([shown, "lower", "upper"], axis=1).apply(np.exp)
    return found


def effect_scale(fit: Fit, encoder: Encoder, part: str) -> str:
    """What a part's effects are measured in."""
    model, response = fit.model, encoder.formula.response
    if part == "scale":
        return "log scale"
    if fit.reference.fixed and model.outcome in ("real", "positive"):
        name = response.arguments[-2].strip("`") if response.kind == "surv" else response.label
        return f"effect on {'log ' * (model.outcome == 'positive')}{name}"
    if model.sign < 0:
        return "log hazard at the reference scale" if fit.has_scale_terms else "log hazard ratio"
    if model.base == "logistic" and not fit.has_scale_terms:
        return "log odds ratio"
    return "latent location"
