"""The likelihood ratio test of two nested fits, and the checks that it is valid."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import special
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.data.scaling import AUTOREGRESSION
from drift_formula.engine.design.layout import written_part
from drift_formula.engine.device import real
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.expressions import combined, display, factor_source
from drift_formula.formula.spelling import listing
from drift_formula.formula.term_kinds import LINEAR
from drift_formula.inference.deviance_test import compared_by_deviance, f_pvalue, scaled_deviance
from drift_formula.inference.term_tests import chi_bar_pvalue
from drift_formula.terms.random_effects import RandomEffects


def likelihood_ratio(
    full: FittedModel, restricted: FittedModel, llfs: tuple[float, float]
) -> tuple[float, float, float]:
    """Return the likelihood ratio statistic, its p-value and its degrees of freedom.

    ``llfs`` are the full and the restricted log-likelihood, given any random effects.
    With random effects, the test uses marginal likelihoods. Parameters on a boundary under the null
    hypothesis make the null distribution a mixture of chi-squared distributions.
    """
    _require_same_rows(full, restricted)
    ours, theirs = (x and x.notes(0) for x in (full.encoder.scaling, restricted.encoder.scaling))
    if ours != theirs:
        raise ValueError(
            "The two fits scale the series differently, as their summaries say, so neither is a "
            "special case of the other. Use term_tests or wald_test of the full model."
        )
    boundary_parameters = full.family.parameters_at_boundary(restricted.family)
    same_family = boundary_parameters is not None and full.parts.keys() == restricted.parts.keys()
    trained = (p.networks or p.joint for fit in (full, restricted) for p in fit.parts.values())
    if not same_family or any(trained):
        raise ValueError(
            "A likelihood ratio needs the same model and strata in both fits, and no network from "
            "deep() or joint(). Compare their AIC, or cross_validate them."
        )
    if modelled := [name for name in boundary_parameters or () if full.encoder.parts[name].labels]:
        raise ValueError(
            f"In the restricted model, the parameter {listing(modelled)} is on the boundary of its "
            "range, where the effects of its terms are not identified. So the likelihood ratio has "
            "no standard null distribution. Test a full model in which that parameter is constant."
        )
    if chosen := sorted({*full.selected_terms} ^ {*restricted.selected_terms}):
        raise ValueError(
            f"A search chose {listing(chosen)} on these rows, which a likelihood ratio does not "
            "allow for. The p-values of term_tests do."
        )
    if full.family.needs_sandwich or full.encoder.sampled or restricted.encoder.sampled:
        raise ValueError(
            "Sampling or censoring weights give no likelihood, and so no likelihood ratio. Use "
            "wald_test or term_tests."
        )
    df = sum(s.testing_df for s in full.parts.values())
    df -= sum(s.testing_df for s in restricted.parts.values())
    if df < 1e-6:
        raise ValueError(
            "The restricted model must have fewer degrees of freedom: call "
            "full.compare_lr_test(restricted)."
        )
    _require_nested_offsets(full, restricted)
    variances, llf_difference = 0, llfs[0] - llfs[1]
    partials = np.array(
        [[p.family.partial_llf for p in f.parts.values()] for f in (full, restricted)], float
    )
    if np.isfinite(partials).all():  # the likelihood that the effects maximise
        llf_difference = float((partials[0] - partials[1]).sum())
    for sign, model in (1, full), (-1, restricted):  # the test is of the likelihood's suprema
        llf_difference += sign * sum(p.firth.shortfall for p in model.parts.values() if p.firth)
    if by_deviance := compared_by_deviance(full, restricted):
        llf_difference = scaled_deviance(full, restricted, llfs) / 2
    if full.groups is not None or restricted.groups is not None:
        llf_difference += full.marginal_minus_conditional
        llf_difference -= restricted.marginal_minus_conditional
        if math.isnan(llf_difference):
            raise ValueError("Only one of the fits has a marginal likelihood. Fit the other again.")
        variances = min(max(_variances(full) - _variances(restricted), 0), int(df + 1e-6))
    for doubt in _validity_warnings(full, restricted, llf_difference):
        warn(doubt, DataWarning)
    df = max(round(df, 9), 1.0)
    statistic, on_boundary = 2 * llf_difference, variances + len(boundary_parameters or ())
    if by_deviance:
        return statistic, f_pvalue(statistic, df, full), df
    if not on_boundary and _depends_on_scale(full, restricted):
        # In least squares the statistic is n log(1 + F df / (n - p)), and F's test is exact.
        left = full.residual_df(count := full.family.informative_count(full.counts))
        f = math.expm1(np.clip(statistic / count, 0, 700)) * left / df
        return statistic, float(special.fdtrc(df, left, f)), df
    return statistic, chi_bar_pvalue(statistic, df, on_boundary), df


def _depends_on_scale(full: FittedModel, restricted: FittedModel) -> bool:
    """Return whether the terms that differ have t tests because a scale is estimated."""
    if full.covariance_label != "model-based" or full.groups or restricted.groups:
        return False
    has_df = full.df.most < math.inf or full.df.variation is not None
    parts = (each.encoder.formula.part for each in (full, restricted))
    ours, theirs = ([part("location").labels, part("scale").labels] for part in parts)
    return has_df and (ours != theirs or not full.family.model.accepts.zeros_apart)


def _groupings(fitted: FittedModel) -> set[str]:
    """Return the grouping factors of the integrated random terms."""
    terms = (p.term for part in fitted.parts.values() for p in part.layout)
    each = (factor_source(term.argument) for term in terms if isinstance(term, RandomEffects))
    return {":".join(sorted(map(display, combined(source)))) for source in each}


def _integration_discrepancy(full: FittedModel, restricted: FittedModel) -> float:
    """Return the discrepancy between quadrature and Laplace's method, if each fit used one."""
    both = zip(full.parts.values(), restricted.parts.values(), strict=True)
    pairs = ((a.groups, b.groups) for a, b in both)
    return sum(
        abs(a.laplace_error + b.laplace_error)
        for a, b in pairs
        if a and b and (a.nodes == 1) != (b.nodes == 1)
    )


def _variances(fitted: FittedModel) -> int:
    """Return the number of variances of integrated random effects."""
    terms = (p.term for part in fitted.parts.values() for p in part.layout)
    return sum(len(term.names) for term in terms if isinstance(term, RandomEffects))


def fingerprints(rows: Dataset, offsets: Iterable[str]) -> dict[str, float]:
    """Return checksums that two fits share if their responses are the same, in any row order."""
    response = rows.outcomes
    bounds = np.nan_to_num([response.lower, response.upper], posinf=1.0, neginf=2.0)
    other_columns = {"entry times": response.entry, "trials": rows.trials}
    other_columns |= {f"offset({x})": rows.numbers(x) for x in offsets if x != AUTOREGRESSION}
    # The cosine is even, so the sine is needed to detect a response whose sign was changed.
    waves = (wave(real(bounds)).sum(0).numpy() for wave in (Tensor.cos, Tensor.sin))
    each = dict(zip(("responses or weights", "signs"), waves, strict=True)) | {
        name: np.cos(np.nan_to_num(values, neginf=0.0) + bounds.sum(0))
        for name, values in other_columns.items()
        if values is not None
    }
    return {name: float(values @ rows.weights) for name, values in each.items()}


def _require_same_rows(full: FittedModel, restricted: FittedModel) -> None:
    tolerance = 1e-9 * full.counts["Observations"]
    differences = (
        [
            f"{name.lower()} ({count:g} and {restricted.counts[name]:g})"
            for name, count in full.counts.items()
            if abs(count - restricted.counts.get(name, count)) > tolerance
        ]
        or [
            name
            for name, checksum in full.fingerprints().items()
            if abs(checksum - restricted.fingerprints().get(name, checksum)) > tolerance
            # Each fingerprint also changes with those before it, so only the first is named.
        ][:1]
    )
    if differences:
        raise DataError(
            "A likelihood ratio needs the same response and rows in both fits, and these differ "
            f"in their {listing(differences)}. Drop incomplete rows first, and write the same "
            "response in both formulas."
        )


def _unshared_offsets(full: FittedModel, restricted: FittedModel) -> Iterator[tuple[str, str]]:
    """Yield the part and expression of each offset that only one fit has.

    An offset is left out if the full model has a term for the same expression.
    """
    for part, predictor in full.predictors.items():
        free = {
            term.expressions[0]
            for term in full.encoder.parts[written_part(part)].terms
            if len(term.expressions) == 1 and (term.traits.curve or term.traits is LINEAR)
        }
        theirs = restricted.predictors[part].offsets if part in restricted.predictors else ()
        for offset in sorted({*predictor.offsets} ^ {*theirs}):
            if offset not in free:
                yield part, offset


def _require_nested_offsets(full: FittedModel, restricted: FittedModel) -> None:
    for part, offset in _unshared_offsets(full, restricted):
        columns = full.encoder.reads(offset) or restricted.encoder.reads(offset)
        if not _covariates_used(full).issuperset((part, name) for name in columns):
            raise ValueError(
                f"Only one fit has offset({offset}) in its {part}, so they are not nested. Give "
                f"it to both, or give the full model {offset} as a term."
            )


def _shape_constrained_terms(fitted: FittedModel) -> set[str]:
    return {spec.label for spec in fitted.encoder.special if spec.shape}


def _validity_warnings(
    full: FittedModel, restricted: FittedModel, llf_difference: float
) -> Iterator[str]:
    """Yield warnings of anything that may make the test invalid."""
    # A derived column, such as merged levels, can be nested all the same.
    others = sorted({name for _, name in _covariates_used(restricted) - _covariates_used(full)})
    if others := others + [f"offset({x})" for _, x in _unshared_offsets(full, restricted)]:
        yield (
            f"Only one fit has {', '.join(others)}. Unless that follows from the full model's "
            "terms, the two are not nested and this test is invalid."
        )
    elif any(
        part.failure or part.method == "adam"
        for fitted in (full, restricted)
        for part in fitted.parts.values()
    ):
        yield ("A fit stopped short of its maximum, so this likelihood ratio test is invalid.")
    elif shaped := sorted(_shape_constrained_terms(restricted) - _shape_constrained_terms(full)):
        yield (
            f"Only the restricted fit has {listing(shaped)}. A shape constraint has no fixed "
            "degrees of freedom, so this does not test it. A fit warns if its data contradict the "
            "constraint."
        )
    elif lost := sorted(_groupings(restricted) - _groupings(full)):
        yield (
            f"Only the restricted fit has random effects of {listing(lost)}, so the two are not "
            "nested and this test is invalid."
        )
    elif (gap := _integration_discrepancy(full, restricted)) > 0.1:
        yield (
            "One marginal likelihood is by quadrature and the other by Laplace's approximation, "
            f"which differ by {gap:.2f}, so this test is invalid. To test a random term, use "
            "term_tests."
        )
    elif llf_difference < -1e-3 and not full.precision.any():
        yield ("The full model fits worse, so the two are not nested and this test is invalid.")
    if full.options["cov_type"] != "nonrobust":
        yield "A likelihood ratio ignores the robust covariance. Prefer wald_test."


def _covariates_used(fitted: FittedModel) -> set[tuple[str, str]]:
    """Return each pair of a parameter and a covariate that one of its terms uses."""
    encoder = fitted.encoder
    return {
        (part, name)
        for part, terms in encoder.parts.items()
        for term in terms.terms
        if term.traits.view is not None
        for name in encoder.reads(*term.inputs)
    }
