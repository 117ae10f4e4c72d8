"""Variance components with their confidence intervals, and the predicted random effects."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd
import scipy
from scipy import special

from drift_formula.engine.design.layout import IndexedTerm
from drift_formula.engine.device import real
from drift_formula.exceptions import DataWarning, FormulaError, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.expressions import combined, display, factor_source
from drift_formula.formula.spelling import listing, suggest
from drift_formula.inference.coefficients import critical_value
from drift_formula.terms.random_effects import RandomEffects, RidgeIntercepts
from drift_formula.terms.term import Term

_TINY = 1e-12
_FEW_GROUPS = 30  # with fewer, tests that take the variances as known are anti-conservative


def marginal_edf(fitted: FittedModel) -> float:
    """Return the degrees of freedom of the marginal model, where variances replace the effects."""
    terms = (
        (fit, p.span) for fit in fitted.parts.values() for p in fit.layout if p.term.integrated
    )
    return fitted.total_edf + sum(float(f.active[at].sum() - f.edf[at].sum()) for f, at in terms)


def printed_statistic(results: Any, name: str) -> Any:
    """Return a statistic such as ``aic`` for a table: the marginal one, in a mixed model.

    It is None where the results lack it, as a quasi-likelihood does the AIC.
    """
    fitted = getattr(results, "fitted_model", None)
    if isinstance(fitted, FittedModel) and name != "edf":
        if not fitted.family.has_likelihood:
            return None
        name = name if fitted.groups is None else f"marginal_{name}"
    return getattr(results, name, None)


def find_random(fit: FittedModel, term: str | None) -> IndexedTerm[Term]:
    """Return the random term with this label or grouping factor. A single one needs no name."""
    each = [placed for placed in fit.layout if placed.term.random]
    wanted = str(term).replace(" ", "").replace("`", "")
    for names in (lambda p: {p.name}), _other_names:
        found = [
            p
            for p in each
            if term is None or wanted in {n.replace(" ", "").replace("`", "") for n in names(p)}
        ]
        if len(found) == 1:
            return found[0]
    labels = [placed.name for placed in each]
    raise FormulaError(
        f"{term!r} is not one random term.{suggest(str(term), labels)} The random terms are "
        f"{listing(labels, 20) or 'none'}."
    )


def _other_names(placed: IndexedTerm[Term]) -> set[str]:
    """Return the other spellings by which a user may name a random term."""
    term = placed.term
    assert isinstance(term, RandomEffects | RidgeIntercepts)
    groups = _grouping(term)
    prefix, alone = placed.name.removesuffix(term.label), _names(term) == ("Intercept",)
    spellings = {groups, term.label.replace("(1 + ", "(", 1), term.label.strip("()")}
    return {
        prefix + name
        for name in spellings | ({f"re({groups})", f"(1|{groups})"} if alone else set())
    }


def _grouping(term: RandomEffects | RidgeIntercepts) -> str:
    return ":".join(map(display, combined(factor_source(term.argument))))


def _names(term: Term) -> tuple[str, ...]:
    return term.names if isinstance(term, RandomEffects) else ("Intercept",)


def _chi_squared_interval(mean_square: float, least: float, df: float, alpha: float) -> np.ndarray:
    """Return the interval of a mean square's expectation, which cannot be below ``least``.

    The unit is its estimate, the larger of the two. The interval has the values that the
    likelihood ratio test accepts by its exact distribution, which changes near the boundary.
    """
    floor = max(least, _TINY)

    def excess(log_value: float) -> float:
        """Return the p-value less alpha, from the mean squares that have the same deviance."""
        value = math.exp(log_value)
        deviance, boundary = max(log_value + mean_square * (1 / value - 1), _TINY), floor / value
        low, high = -special.lambertw(-math.exp(-1 - min(deviance, 700)), [0, -1]).real
        if low < boundary:  # where the deviance is linear in the mean square
            low = max(-math.log(boundary) - deviance, 0) / max(1 / boundary - 1, _TINY)
        return special.chdtr(df, df * low) + special.chdtrc(df, df * high) - alpha

    def end(farthest: float) -> float:
        return scipy.optimize.brentq(excess, 0, farthest) if excess(farthest) < 0 else farthest

    lower = end(math.log(floor))
    return np.array([math.exp(lower) if lower > math.log(floor) else floor, math.exp(end(100))])


@dataclass(frozen=True)
class Components:
    """The covariance matrix of one random term's effects.

    Attributes
    ----------
    names : tuple of str
        The names of the effects.
    levels : int
        The number of groups.
    matrix : ndarray
        The covariance matrix, in the units of the linear predictor.
    slopes : ndarray
        Its derivative with respect to each of the term's coefficients.
    coefficient_covariance : ndarray
        The covariance matrix of those coefficients.
    between : ndarray, optional
        For each effect, the degrees of freedom between the groups, the sampling variance of one
        group's own estimate, and the variance of those estimates relative to that, if the effect's
        variance is 0. They are NaN where they are not known.
    """

    names: tuple[str, ...]
    levels: int
    matrix: np.ndarray
    slopes: np.ndarray
    coefficient_covariance: np.ndarray
    between: np.ndarray | None = None

    @classmethod
    def of(cls, fit: FittedModel, placed: IndexedTerm[Term]) -> "Components":
        term, unit = placed.term, fit.predictors[placed.part].unit
        if not isinstance(term, RandomEffects):
            # Adam keeps its initial smoothing parameters, so it does not estimate this variance.
            variance = unit**2 / float(fit.precision[placed.span][0])
            matrix = np.array([[math.nan if fit.method == "adam" else variance]])
            return cls(_names(term), term.width, matrix, np.ones((1, 1, 1)), matrix * math.nan)
        units = np.zeros((term.width, len(term.names), len(term.names)))
        units[np.arange(term.width), *term.entries.T] = unit
        units = term.scaling.numpy() @ units
        root = np.tensordot(fit.theta[placed.span].numpy(), units, 1)
        slopes = units @ root.T + root @ units.transpose(0, 2, 1)
        coefficient_covariance = fit.covariance[placed.span, placed.span].numpy()
        known, between = not fit.separated[placed.span].any(), None
        if fit.groups is not None and fit.groups.spreads is not None:
            diagonal = np.equal(*term.entries.T)
            df, noise = fit.groups.spreads[placed.span][diagonal].T
            with np.errstate(divide="ignore", invalid="ignore"):
                # The curvature in a standard deviation of 0 is twice the slope in the variance.
                shown = 1 - noise / df / coefficient_covariance.diagonal()[diagonal]
            noise = (unit * term.scaling.numpy()) ** 2 @ noise
            between = np.column_stack([df, noise, shown.clip(0, 1)])
        return cls(
            term.names,
            term.levels,
            root @ root.T,
            slopes,
            coefficient_covariance if known else coefficient_covariance * math.nan,
            between,
        )

    def _error(self, slopes: np.ndarray) -> float:
        return float(np.sqrt(max(slopes @ self.coefficient_covariance @ slopes, 0)))

    def spreads(self, alpha: float) -> Iterator[tuple[str, float, float, float]]:
        """Yield each effect's name, standard deviation and confidence interval.

        With balanced groups, the variance plus the sampling variance of a group's mean is a
        multiple of a chi-squared variable. The interval is the exact one of that model, matched to
        the curvature of our likelihood, or at a variance of 0 to its slope.
        """
        for j, name in enumerate(self.names):
            df, noise, shown = np.full(3, math.nan) if self.between is None else self.between[j]
            variance, df = self.matrix[j, j], np.fmin(df, self.levels)
            if variance:
                total, shown = self._error(self.slopes[:, j, j]) * (df / 2) ** 0.5, 1.0
                # The delta method cannot see past the boundary on which a singular matrix lies.
                total = np.fmax(total, variance + noise) if self.singular else total
            else:
                total = noise
            ends = np.full(2, math.nan)
            if total > 0 and np.isfinite([total, shown]).all():
                least = 1 - variance / total
                ends = np.sqrt(total * (_chi_squared_interval(shown, least, df, alpha) - least))
            yield name, math.sqrt(variance), ends[0], ends[1]

    def correlations(self, critical: float) -> Iterator[tuple[str, float, float, float]]:
        """Yield each estimated correlation, with an interval by Fisher's z transformation."""
        for a, b in combinations(range(len(self.names)), 2):
            product = self.matrix[a, a] * self.matrix[b, b]
            if len(self.slopes) == len(self.names) or not product:
                continue
            r = float(np.clip(self.matrix[a, b] / math.sqrt(product), -1, 1))
            log_variance_slopes = sum(self.slopes[:, j, j] / self.matrix[j, j] for j in (a, b))
            error = self._error(
                self.slopes[:, a, b] / math.sqrt(product) - r * log_variance_slopes / 2
            )
            ends = np.full(2, math.nan)
            if abs(r) < 1 - 1e-9:
                ends = np.tanh(math.atanh(r) + np.array([-1, 1]) * critical * error / (1 - r * r))
            yield f"{self.names[a]}, {self.names[b]}", r, ends[0], ends[1]

    @property
    def singular(self) -> bool:
        """Whether a variance is 0, or the correlation matrix is singular."""
        sizes = np.sqrt(self.matrix.diagonal())
        if np.isnan(sizes).any():
            return False
        return not sizes.all() or np.linalg.eigvalsh(self.matrix / sizes / sizes[:, None])[0] < 1e-9


def components(fit: FittedModel) -> dict[str, Components]:
    """Return the covariance of each random term, by label."""
    return {p.name: Components.of(fit, p) for p in fit.layout if p.term.random}


def random_sd(fit: FittedModel) -> pd.Series:
    """Return the standard deviation of each random effect, in its linear predictor's units."""
    spreads = {
        _row(label, found, name): math.sqrt(found.matrix[j, j])
        for label, found in components(fit).items()
        for j, name in enumerate(found.names)
    }
    return pd.Series(spreads, dtype=float)


def _row(label: str, found: Components, name: str) -> str:
    return label if len(found.names) == 1 else f"{label}: {name}"


def component_tables(
    fit: FittedModel, alpha: float, limits: pd.Index
) -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield the summary's tables of variances and correlations, with their titles."""
    critical, spreads, correlations = critical_value(alpha), {}, dict[str, list[float]]()
    for label, found in components(fit).items():
        for name, sd, *ends in found.spreads(alpha):
            spreads[_row(label, found, name)] = sd**2, sd, *ends, found.levels
        correlations |= {f"{label}: {name}": row for name, *row in found.correlations(critical)}
    columns = ["variance", "std dev", *limits, "levels"]
    yield "Random effects", pd.DataFrame.from_dict(spreads, orient="index", columns=columns)
    columns = ["correlation", *limits]
    yield (
        "Their correlations",
        pd.DataFrame.from_dict(correlations, orient="index", columns=columns),
    )


def component_notes(fit: FittedModel) -> Iterator[str]:
    """Yield the summary's notes on the random terms."""
    for label, found in components(fit).items():
        zero = [name for j, name in enumerate(found.names) if found.matrix[j, j] == 0]
        if zero:
            which = f"{listing(zero)} in {label}" if len(found.names) > 1 else label
            yield f"The variance of {which} is estimated at zero: chance explains the groups."
        elif found.singular:
            yield (
                f"The covariance of {label} is singular, as with a correlation of 1 or -1: the "
                "data do not tell all its effects apart. Try || or fewer slopes."
            )
        if found.levels < _FEW_GROUPS and fit.df.variation is None:
            yield (
                f"{label} has only {found.levels} groups, so its variance is imprecise, and "
                "confidence intervals for terms that do not vary within groups are too narrow. "
                "A new fit with the default options allows for that."
            )
    if fit.groups is not None:
        rule = "Laplace's approximation" if fit.groups.nodes else "exact integration"
        if fit.groups.nodes > 1 and fit.groups.gradient_correction.any():
            rule = f"adaptive quadrature with the most nodes, {fit.groups.nodes} an effect"
        elif fit.groups.nodes > 1:
            rule = f"adaptive quadrature, for which {fit.groups.nodes} nodes an effect were enough"
        penalised = fit.precision.any() and fit.options.get("reml") is not False
        reml = fit.groups.restricted or penalised
        at = "at its maximum" if fit.groups.restricted else "at the estimates"
        likelihood = f"The log-likelihood, AIC and BIC are those of the marginal likelihood {at},"
        if not fit.family.has_likelihood:
            likelihood = "The quasi-likelihood is integrated"
        method = "REML" if reml else "maximum likelihood"
        yield f"Variances are by {method}. {likelihood} by {rule}."


def level_effects(fit: FittedModel, placed: IndexedTerm[Term], alpha: float) -> pd.DataFrame:
    """Return each group's effects. The standard errors allow for the other estimates."""
    term = placed.term
    assert isinstance(term, RandomEffects | RidgeIntercepts)
    levels, names = fit.encoder.factors[term.argument].levels, _names(term)
    if isinstance(term, RidgeIntercepts):
        centring = np.eye(term.width) - (0 if term.centre is None else term.centre.numpy())
        estimates, df = centring @ fit.theta[placed.span].numpy(), np.array(math.inf)
        variances = np.diag(
            centring @ fit.covariance[placed.span, placed.span].numpy() @ centring.T
        )
    else:
        estimates, variances, df = _integrated_effects(fit, placed, term)
        if Components.of(fit, placed).singular:
            warn(
                f"{placed.name} has a variance at zero or a correlation of 1 or -1. The "
                "intervals for its effects treat that as known, and so are too narrow.",
                DataWarning,
            )
    unit = fit.predictors[placed.part].unit
    estimates = unit * estimates.T.ravel()
    standard_errors = abs(unit) * np.sqrt(variances.T.ravel().clip(0))
    margin = critical_value(alpha, df.T.ravel()) * standard_errors
    columns = {
        "estimate": estimates,
        "se": standard_errors,
        "lower": estimates - margin,
        "upper": estimates + margin,
    }
    index = pd.Index(levels * len(names), name=_grouping(term))
    return pd.DataFrame({"effect": np.repeat(names, len(levels))} | columns, index)


def _integrated_effects(
    fit: FittedModel, placed: IndexedTerm[Term], term: RandomEffects
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the unscaled columns' effects, their variances and df, as (levels, effects)."""
    groups = fit.groups
    assert groups is not None
    groups.warn_of_standard_errors()
    places, scaling = fit.effect_places(placed), term.scaling.numpy()
    root = np.zeros_like(scaling)
    root[*term.entries.T] = fit.theta[placed.span].numpy()
    level_covariances = groups.level_covariances(places)
    slopes = scaling @ groups.slopes[places]
    variances = (scaling @ root @ level_covariances * (scaling @ root)).sum(2)
    variances += (slopes @ fit.covariance.numpy() * slopes).sum(2)
    df = fit.df.of(real(slopes).flatten(0, 1)).numpy().reshape(variances.shape)
    return groups.modes[places] @ scaling.T, variances, df
