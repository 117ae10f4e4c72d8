"""The notes and warnings of pooled results."""

import math
from collections.abc import Iterator, Sequence

from drift_formula.formula.spelling import listing
from drift_formula.results import DriftResults


def notes(results: Sequence[DriftResults], firth: bool, lacking: list[str]) -> Iterator[str]:
    """Yield the notes under the summary. The coefficients ``lacking`` have no pooled estimate."""
    fitted = results[0].fitted_model
    yield from filter(None, [unconverged(results)])
    yield from dict.fromkeys(text for each in results for text in each.fitted_model.warnings)
    yield "The fits are pooled by Rubin's rules, with Barnard-Rubin degrees of freedom."
    if firth:
        yield (
            "Firth's bias reduction was used, so the coefficients' tests and confidence "
            "intervals combine the fits' profile likelihoods."
        )
    sizes = sorted(each.nobs for each in results)
    if not math.isclose(sizes[0], sizes[-1]):
        yield (
            f"The fits have from {sizes[0]:,.10g} to {sizes[-1]:,.10g} observations, as when "
            "the rows are selected by an imputed column. Their mean is shown."
        )
    yield from fitted.encoder.notes
    yield from fitted.family.notes(fitted.encoder)
    for spec in (spec for spec in fitted.encoder.special if spec.traits.varies):
        yield f"{spec.label} tests that its effect is constant. The coefficient is its mean."
    if lacking:
        yield f"Not estimable in at least one fit: {listing(lacking, 20)}."
    penalised = [s.label for s in fitted.encoder.special if s.traits.enters == "columns"]
    if penalised:
        yield (
            f"The coefficients of {listing(penalised, 20)} are not pooled, as each fit has its "
            "own. The test combines the fits' p-values, and partial_effect pools the effect."
        )


def unconverged(results: Sequence[DriftResults]) -> str:
    """Return a warning that names the fits that did not converge, or an empty string."""
    failed = [number for number, each in enumerate(results, 1) if not each.converged]
    if not failed:
        return ""
    return (
        f"Of the {len(results)} fits, number {listing(failed)} did not converge, so the pooled "
        "numbers cannot be trusted either. That fit's summary has the cause."
    )
