"""What the term tests need of a fit's design, and when they are computed."""

import torch

from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitted.model import FittedModel, TermTest
from drift_formula.fitted.views import viewed_terms
from drift_formula.fitting.checks.random_effects import likelihood_ratios
from drift_formula.fitting.covariance import robust
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.covariance.serial import pooled_serial_scores
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.restricted import unrestricted
from drift_formula.inference.shape_checks import within_shapes
from drift_formula.inference.term_tests import ScoreSpreads, examine_terms

# Term tests that are computed on demand keep their inputs alive: the design, and several square
# matrices over the coefficients. Beyond this many numbers (16 MB), they are computed at once.
_MOST_KEPT = 2_000_000


def lazy_term_tests(
    fitted: FittedModel,
    design: ModelDesign,
    found: Estimate,
    dependence: Dependence,
    covariance: torch.Tensor,
    meat: torch.Tensor | None,
    added: torch.Tensor | None,
) -> Lazy[dict[str, TermTest]]:
    """Return the tests of all terms, with as much left for later as costs little memory."""
    evidence = Lazy(_test_evidence, design, found, dependence, meat, added)
    tests = Lazy(_term_tests, fitted, found, covariance, evidence)
    # Without penalised or random terms the evidence is free, and the design need not be kept.
    # With penalties alone it costs little, so that only a tenth of the memory is worth it.
    width, random = len(found.theta), any(placed.term.random for placed in fitted.layout)
    most = _MOST_KEPT if random else _MOST_KEPT // 10 if len(design.penalties) else 0
    on_cpu = design.in_memory and design.device.type == "cpu"
    if not (on_cpu and 0 < design.count * width <= most):
        evidence()
    if 4 * width**2 > _MOST_KEPT:
        tests()
    return tests


def _test_evidence(
    design: ModelDesign,
    found: Estimate,
    dependence: Dependence,
    meat: torch.Tensor | None,
    added: torch.Tensor | None,
) -> tuple[ScoreSpreads, dict[str, float]]:
    """Return what the term tests need of the design: score covariances and likelihood ratios."""
    spreads = _score_spreads(design, found, dependence, meat)
    spreads = spreads if added is None else spreads.widened(added)
    if design.family.needs_sandwich:
        return spreads, {}
    return spreads, likelihood_ratios(design, unrestricted(found))


def _term_tests(
    fitted: FittedModel,
    found: Estimate,
    covariance: torch.Tensor,
    evidence: Lazy[tuple[ScoreSpreads, dict[str, float]]],
) -> dict[str, TermTest]:
    """Return the tests in the formula's order. ``covariance`` takes the smoothing as given."""
    tests = within_shapes(examine_terms(fitted, *evidence()), fitted, found, covariance)
    written = viewed_terms(fitted.encoder, fitted.predictors)
    return {label: tests[label] for label in (*written, *tests) if label in tests}


def _inflation(design: ModelDesign, found: Estimate) -> float:
    """Return the factor by which a Cox model's information understates the variance of its scores.

    The fitted terms absorb some noise, as they do in least squares, where the residual variance is
    corrected for it. Here the correction is 1 + edf / events.
    """
    if not isinstance(design.objective, PartialLikelihood):
        return 1.0
    edf = sum(float(found.edf[p.span].sum()) for p in design.layout if not p.term.random)
    return 1 + edf / float(design.objective.sets.weights.sum())


def _score_spreads(
    design: ModelDesign, found: Estimate, dependence: Dependence, meat: torch.Tensor | None
) -> ScoreSpreads:
    expected = robust.expected_information(design, found)
    if meat is None:
        inflation = _inflation(design, found)
        return ScoreSpreads(found.unconstrained(), expected, None, inflation=inflation)
    null = robust.null_covariances(design, found, dependence)
    if dependence.serial:
        pooled = pooled_serial_scores(design, found, dependence)
    else:
        pooled = None if dependence.grouped else robust.pooled_variance_scores(design, found)
    return ScoreSpreads(found.unconstrained(), expected, meat, null, pooled)
