"""The F test of nested models for the mean, on Pearson's dispersion, as in R's ``anova.glm``."""

import math

from scipy import special

from drift_formula.fitted.model import FittedModel


def compared_by_deviance(full: FittedModel, restricted: FittedModel) -> bool:
    """Return whether two fits are compared by an F test, and raise if no test applies."""
    family, others = full.family, list(full.predictors)[1:]
    if (
        not family.pearson_dispersion
        or family.model.distribution != restricted.family.model.distribution
    ):
        return False
    terms = [[each.encoder.formula.part(p).labels for p in others] for each in (full, restricted)]
    mixed = full.groups is not None or restricted.groups is not None
    if family.has_likelihood:
        return terms[0] == terms[1] and _ratio(full) is not None and not mixed
    if mixed or any(map(any, terms)):
        raise ValueError(
            f"{family.model.name} has no likelihood ratio, and its F test of the deviance needs a "
            "constant dispersion and no random terms. Use wald_test or term_tests."
        )
    return True


def _ratio(fitted: FittedModel) -> float | None:
    return getattr(fitted.family, "pearson_ratio", None)


def scaled_deviance(full: FittedModel, restricted: FittedModel, llfs: tuple[float, float]) -> float:
    """Return the fall in deviance over the full fit's dispersion, from the two log-likelihoods."""
    if full.family.has_likelihood:
        return 2 * (llfs[0] - llfs[1]) / (_ratio(full) or 1.0)
    # Each quasi-likelihood is minus half the deviance over its own fit's dispersion.
    logs = [float(each.theta[each.layout.span("scale")].sum()) for each in (full, restricted)]
    return 2 * (llfs[0] - llfs[1] * math.exp(logs[1] - logs[0]))


def f_pvalue(statistic: float, df: float, full: FittedModel) -> float:
    """Return the p-value of a scaled deviance, on the full fit's residual degrees of freedom."""
    if math.isinf(full.df.most):
        return float(special.chdtrc(df, max(statistic, 0)))
    return float(special.fdtrc(df, full.df.most, max(statistic, 0) / df))
