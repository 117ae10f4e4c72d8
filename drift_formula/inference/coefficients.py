"""The linear coefficients, thresholds and ratios in the data's units, and their Wald tests."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy import sparse, special
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import FAMILY_PARAMS, full_label, written_part
from drift_formula.engine.device import real, torch_defaults
from drift_formula.engine.optimise.profile import Profile
from drift_formula.families.catalogue import family_of
from drift_formula.families.reporting import Ratio
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.expressions import display
from drift_formula.terms.linear import Intercept, Linear
from drift_formula.terms.missing_level import MissingLevel
from drift_formula.terms.varying import Varying


def critical_value(alpha: float, df: Any = math.inf) -> Any:
    """Return the two-sided critical value of the normal distribution, or with ``df`` of t."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha!r}.")
    distinct, places = np.unique(df, return_inverse=True)
    found = -np.where(
        np.isinf(distinct), special.ndtri(alpha / 2), special.stdtrit(distinct, alpha / 2)
    )[places].reshape(np.shape(df))
    return found if np.ndim(found) else float(found)


def two_sided(statistics: Any, df: Any) -> Any:
    """Return the two-sided p-values of z statistics, or with ``df`` of t statistics."""
    tail = -np.abs(statistics)
    return 2 * np.where(np.isinf(df), special.ndtr(tail), special.stdtr(df, tail))


def coefficient_table(
    names: Any, values: np.ndarray, standard_errors: np.ndarray, df: Any, alpha: float, letter: str
) -> pd.DataFrame:
    """Return a coefficient table with the columns of statsmodels'.

    ``df`` is one number, or one for each coefficient. ``letter`` is z or t, for the headings.
    """
    margin = critical_value(alpha, df) * standard_errors
    with np.errstate(divide="ignore", invalid="ignore"):
        statistics = values / standard_errors
    columns = {
        "coef": values,
        "std err": standard_errors,
        letter: statistics,
        f"P>|{letter}|": two_sided(statistics, df),
        f"[{alpha / 2:g}": values - margin,
        f"{1 - alpha / 2:g}]": values + margin,
    }
    return pd.DataFrame(columns, names)


def from_profile(profile: Profile, df: float, alpha: float) -> tuple[float, float, float, float]:
    """Return the last four columns of a `coefficient_table`, from a profile likelihood."""
    z, root = -profile.root_at(0.0), critical_value(alpha, df)
    return z, float(two_sided(z, df)), profile.value_at(-root), profile.value_at(root)


@dataclass(frozen=True)
class Estimates:
    """Named estimates and their covariance matrix. Whatever cannot be estimated is NaN.

    The matrices of ``df`` have a row for each of these estimates. ``profiles`` returns the profile
    likelihoods, by name, that take the place of Wald's tests and intervals.
    """

    names: pd.Index
    values: np.ndarray
    covariance: np.ndarray
    df: DegreesOfFreedom
    profiles: Callable[[], dict[str, Profile]] = dict

    @property
    def df_resid(self) -> np.ndarray:
        """The degrees of freedom of each estimate's t distribution, which may be infinite."""
        return self.df.of_each(len(self.values)).numpy()

    @property
    def standard_errors(self) -> np.ndarray:
        """The standard errors."""
        return np.sqrt(self.covariance.diagonal())

    def table(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return their `coefficient_table`."""
        errors, df = self.standard_errors, self.df_resid
        table = coefficient_table(self.names, self.values, errors, df, alpha, "z")
        profiles = self.profiles()
        for row in np.flatnonzero(self.names.isin(profiles)).tolist() if profiles else ():
            table.iloc[row, 2:] = from_profile(profiles[self.names[row]], df[row], alpha)
        return table

    def functions(self, names: Any, values: np.ndarray, gradients: np.ndarray) -> "Estimates":
        """Return functions of these estimates, by the delta method. Each has a row of gradients."""
        jacobian = sparse.csr_array(gradients)  # so that no NaN spreads through a zero
        df = self.df.mapped(lambda matrix: real(jacobian @ matrix.numpy()))
        return Estimates(pd.Index(names), values, jacobian @ (jacobian @ self.covariance).T, df)


def coefficient_names(encoder: Encoder) -> list[str]:
    """Return the names of the linear coefficients, in the order of ``params``."""
    if encoder.by_cause:
        names = coefficient_names(encoder.of_cause(encoder.causes[0]))
        return [f"{cause}:{name}" for cause in encoder.causes for name in names]
    constant = family_of(encoder.model).intercepts(encoder)
    return [
        full_label(part, name)
        for part in encoder.reported_parts
        for name in (["Intercept"] if constant[written_part(part)] else [])
        + [name for term in encoder.linear[written_part(part)] for name in term.names]
    ]


def origin(fit: FittedModel, part: str) -> tuple[float, Tensor]:
    """Return the a and b for which a + b @ theta undoes the centring of a linear predictor.

    It is the sum of the linear terms and offsets at the point where their centred columns are zero.
    """
    predictor, slopes = fit.predictors[part], torch.zeros_like(fit.theta)
    for placed in fit.layout:
        if placed.part == part and isinstance(term := placed.term, Linear):
            slopes[placed.span] = predictor.unit * term.centre / term.spread
    return predictor.offset_centre, slopes


def coefficients(fitted: FittedModel) -> Estimates:
    """Return the intercepts and linear coefficients, in the data's units."""
    fits = list(fitted.parts.values())
    maps, values, unknown = zip(*map(_reported, fits), strict=True)

    def report(by_parameter: Tensor) -> Tensor:
        pieces = by_parameter.split([len(fit.theta) for fit in fits])
        found = [each(piece) for each, piece in zip(maps, pieces, strict=True)]
        return found[0] if len(found) == 1 else torch.cat(found)

    covariance = report(report(fitted.covariance).T)
    blank = torch.cat(unknown) | (covariance.diagonal() == 0)
    covariance.masked_fill_(blank | blank[:, None], math.nan)
    names = pd.Index(coefficient_names(fitted.encoder))
    df = with_saved_design_df(fitted).df.mapped(report)
    profiles = partial(_profiles, fitted)
    return Estimates(names, torch.cat(values).numpy(), covariance.numpy(), df, profiles)


def _profiles(fitted: FittedModel) -> dict[str, Profile]:
    reduced = ((prefix, fit.firth) for prefix, fit in fitted.parts.items() if fit.firth)
    return {prefix + x: each for prefix, firth in reduced for x, each in firth.profiles().items()}


def profiles_of_multiples(fit: FittedModel, design: Tensor, span: Tensor) -> dict[int, Profile]:
    """Return the profile of each row of ``design @ theta[span]`` that is a multiple of a slope."""
    if not (profiles := _profiles(fit)):
        return {}
    slopes, names, found = jacobian(fit), coefficient_names(fit.encoder), {}
    involved = design.abs() > 1e-9 * design.abs().amax(1, keepdim=True)
    for row, column in (involved & (involved.sum(1, keepdim=True) == 1)).nonzero().tolist():
        for j in slopes[:, span[column]].nonzero()[:, 0].tolist():
            if names[j] in profiles and slopes[j].count_nonzero() == 1:
                factor = float(design[row, column] / slopes[j, span[column]])
                found[row] = profiles[names[j]].times(factor)
    return found


def jacobian(fit: FittedModel) -> Tensor:
    """Return the derivatives of the `coefficients` in theta."""
    return _reported(fit)[0](torch.diag(torch.ones_like(fit.theta)))


def survey_df(fitted: FittedModel, design: int, domains: bool = False) -> DegreesOfFreedom:
    """Return a survey design's degrees of freedom less one for each slope, as in R's svyglm.

    They are the design's own if that would leave none, or if the model only gives each of some
    ``domains`` its mean. Each mean is then estimated as if the others were not.
    """
    slopes = sum(
        int(fitted.active[p.span].sum()) for p in fitted.layout if isinstance(p.term, Linear)
    )
    most = design - slopes if slopes < design and not domains else design
    return DegreesOfFreedom(most, wishart=True, design=design)


def with_saved_design_df(fitted: FittedModel) -> FittedModel:
    """Return a survey model of format 1 or 2 with the df that only its estimates and means had."""
    if fitted.design_df is None:
        return fitted
    return replace(fitted, df=DegreesOfFreedom(survey_df(fitted, fitted.design_df).most))


def _reported(fit: FittedModel) -> tuple[Callable[[Tensor], Tensor], Tensor, Tensor]:
    """Return the linear map to the reported coefficients, their values, and a mask.

    The mask marks those that have no standard error.
    """
    positions, factors = list[int](), list[float]()
    constants: dict[int, tuple[float, Tensor]] = {}
    for placed in fit.layout:
        term, unit = placed.term, fit.predictors[placed.part].unit
        if isinstance(term, Intercept):
            centre, slopes = origin(fit, placed.part)
            constants[len(positions)] = fit.family.origin(placed.part) - centre, -slopes
        if isinstance(term, Intercept | Linear):
            positions += range(placed.span.start, placed.span.stop)
            factors += (unit / term.spread).tolist() if isinstance(term, Linear) else [unit]
    index, factor = torch.tensor(positions, dtype=torch.int64), fit.theta.new_tensor(factors)

    def report(by_parameter: Tensor) -> Tensor:
        reported = by_parameter[index].mul_(factor[:, None])
        for row, (_, slopes) in constants.items():
            reported[row] += slopes @ by_parameter
        return reported

    values = report(fit.theta[:, None])[:, 0]
    for row, (constant, _) in constants.items():
        values[row] += constant
    unknown = (~fit.active | fit.separated)[index]
    return report, values.masked_fill(~fit.active[index], math.nan), unknown


def thresholds(fit: FittedModel) -> Estimates | None:
    """Return the thresholds of each stratum, or None if the family has none."""
    if (found := fit.family.cut_points(fit.encoder.response_levels)) is None:
        return None
    (names, table), family_span, transform = (
        found,
        fit.layout.span(FAMILY_PARAMS),
        fit.family.transform,
    )
    centre, slopes = origin(fit, "location")
    values = table @ transform.weights(fit.theta[family_span]) + centre + slopes @ fit.theta
    jacobian = slopes.repeat(len(values), 1)
    jacobian[:, family_span] = table @ transform.jacobian(fit.theta[family_span])
    for placed in fit.layout:
        if isinstance(term := placed.term, Varying):
            # The thresholds are those where its variable is 0, and not at its mean.
            along = term.basis.functions(term.basis.points).repeat(
                len(names) // len(term.basis.points), 1
            )
            jacobian[:, placed.span] = torch.kron(
                along, (term.main.centre / term.main.spread)[None]
            )
            values += jacobian[:, placed.span] @ fit.theta[placed.span]
    covariance = jacobian @ fit.covariance @ jacobian.T
    # A varying effect at infinity takes the thresholds of an average row with it.
    lost = any(placed.term.varies and fit.separated[placed.span].any() for placed in fit.layout)
    unknown = torch.tensor([lost or name in fit.infinite_thresholds for name in names])
    covariance = covariance.masked_fill(unknown | unknown[:, None], math.nan)
    return Estimates(
        pd.Index(names), values.numpy(), covariance.numpy(), fit.df.mapped(jacobian.mm)
    )


def ratio_rows(fit: FittedModel, ratio: Ratio) -> np.ndarray:
    """Return the positions of the `coefficients` that have this ratio."""
    each = (p for p in fit.layout if p.term.parametric for _ in range(p.term.width))
    return np.flatnonzero(
        [isinstance(p.term, Linear) and written_part(p.part) == ratio.part for p in each]
    )


def divided(name: str, divisor: str) -> str:
    """Return the name of the profile of a coefficient over the parameter ``divisor``, if any."""
    return f"{name} / {divisor}" if divisor else name


def _log_ratios(fit: FittedModel, linear: Estimates, ratio: Ratio) -> Estimates:
    """Return a part's coefficients as log ratios, by the delta method if sigma divides them."""
    rows, known = ratio_rows(fit, ratio), linear.profiles()
    each = {x: known.get(divided(x, ratio.divisor)) for x in linear.names[rows] if known}
    profiles = {x: p.times(ratio.sign) for x, p in each.items() if p}
    values = linear.values[rows] * ratio.sign
    gradients = np.equal.outer(rows, np.arange(len(linear.values))) * float(ratio.sign)
    if ratio.divisor:
        at = list(linear.names).index(full_label(ratio.divisor, "Intercept"))
        sigma = np.exp(linear.values[at])
        values, gradients = values / sigma, gradients / sigma
        gradients[:, at] = -values
    return replace(linear.functions(linear.names[rows], values, gradients), profiles=profiles.copy)


def log_ratios(fit: FittedModel, linear: Estimates, alpha: float) -> dict[str, pd.DataFrame]:
    """Return the coefficient table of the log ratios, for each kind of ratio that the model has."""
    found = {}
    for name, ratio in fit.family.ratios(fit.encoder).items():
        found[name] = _log_ratios(fit, linear, ratio).table(alpha)
        # With a continuous flow, the mean of a varying effect is not the log of any ratio.
        for term in fit.predictors["location"].varying:
            if not (fit.family.varies_by_period(fit.encoder) or fit.encoder.response_levels):
                found[name].loc[list(term.main.names)] = math.nan
    return found


@torch_defaults
def chosen_log_ratios(
    fitted: FittedModel, kind: str | None, alpha: float
) -> tuple[str, pd.DataFrame]:
    """Return the name of this kind of ratio, or of the first, and its table for all causes."""
    if not (kinds := fitted.family.ratios(fitted.encoder)):
        raise ValueError("No ratio is constant here: that rules out scale terms and a normal base.")
    if not (
        names := [n for n in kinds if kind in (None, n, n.removesuffix(" ratio"), kinds[n].part)]
    ):
        raise ValueError(f"kind={kind!r} does not hold here. This model has: {', '.join(kinds)}.")
    each = (
        log_ratios(p, coefficients(p), alpha)[names[0]].add_prefix(prefix, axis=0)
        for prefix, p in fitted.parts.items()
    )
    return names[0], pd.concat(each)


def as_ratios(name: str, logs: pd.DataFrame) -> pd.DataFrame:
    """Return the ratios and their confidence intervals, given the table of their logs."""
    with np.errstate(over="ignore"):
        return logs.iloc[:, [0, 4, 5]].set_axis([name, "lower", "upper"], axis=1).apply(np.exp)


def missing_levels(fit: FittedModel) -> Estimates:
    """Return the effect of a missing value in each smooth term, under ``missing="keep"``.

    Each is relative to the term's mean over the rows in which the covariate was observed.
    """
    names, places, units = [], list[int](), list[float]()
    for placed in fit.layout:
        if isinstance(term := placed.term, MissingLevel):
            name = f"{placed.label}[{' and '.join(map(display, term.lacking))} missing"
            levels = fit.encoder.factors[term.by].levels if term.by and not term.size else ()
            names += [f"{name}, {level}]" for level in levels] or [f"{name}]"]
            places += range(placed.span.start, placed.span.start + term.levels)
            units += [fit.predictors[placed.part].unit / (term.size or 1)] * term.levels
    covariance = fit.covariance[places][:, places].numpy() * np.outer(units, units)
    covariance *= math.nan if fit.separated[places].any() else 1.0
    df = fit.df.mapped(lambda matrix: matrix[places])
    return Estimates(pd.Index(names), fit.theta[places].numpy() * units, covariance, df)
