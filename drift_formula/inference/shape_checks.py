"""The tests of shape-constrained smooths, and warnings that a constraint may mislead."""

from collections.abc import Iterator

import torch
from scipy import special
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import IndexedTerm
from drift_formula.engine.optimise.constraints import project_onto_cone
from drift_formula.engine.optimise.linear_algebra import cholesky, solve
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.fitted.model import FittedModel, TermTest
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.stages.hidden_layers import working_of
from drift_formula.formula.expressions import display
from drift_formula.formula.spec import SHAPES, TermSpec
from drift_formula.formula.spelling import listing
from drift_formula.formula.term_kinds import LINEAR
from drift_formula.inference.term_tests import f_test
from drift_formula.terms.smooth import Smooth
from drift_formula.terms.term import Term

_LEVEL = 0.01  # of the test that the data contradict a shape
# The fewest bins. There are also at least three for each coefficient, so that they resolve more
# than the curve does.
_BINS = 64


def _squared_length(values: Tensor, covariance: Tensor, chosen: Tensor) -> float:
    """Return the squared Mahalanobis length of the chosen values."""
    values, factor = values[chosen], cholesky(covariance[chosen][:, chosen])[0]
    return float(values @ solve(factor, values))


def within_shapes(
    tests: dict[str, TermTest], fit: FittedModel, found: Estimate, covariance: Tensor
) -> dict[str, TermTest]:
    """Return the tests, made conservative for terms that have a shape constraint.

    The smooth test also detects effects that the constraint forbids. So no p-value is left smaller
    than that of the fitted curve's own distance from 0, on one degree of freedom.
    """
    tests = dict(tests)
    for label, curves in () if found.unconstrained_step is None else fit.by_label().items():
        if any(len(placed.term.constraints) for placed in curves):
            constrained = torch.cat([torch.arange(p.span.start, p.span.stop) for p in curves])
            distance = _squared_length(
                found.theta, covariance, constrained[found.active[constrained]]
            )
            bound = f_test(tests[label].edf, distance, 1.0, *fit.df.of_rank(1))
            if bound.pvalue > tests[label].pvalue:
                tests[label] = bound
    return tests


def contradicted_shapes(design: ModelDesign, found: Estimate, covariance: Tensor) -> Iterator[str]:
    """Yield a warning for each constraint without which its curve would change significantly."""
    if found.unconstrained_step is None or found.failure:
        return
    edf, labels = 1 - found.damped_covariance.diagonal() * found.precision, list[str]()
    for placed in design.layout:
        read = torch.arange(placed.span.start, placed.span.stop)[placed.term.constraints.any(0)]
        if not found.active[read].all():
            yield (
                f"The straight part of {placed.label} is collinear with other terms, and without "
                "it only a flat curve has that shape. Remove the term that repeats its variable."
            )
        elif len(read):
            critical = special.chdtri(max(float(edf[read].sum()), 1), _LEVEL)
            moves = _squared_length(found.unconstrained_step, covariance, read) > critical
            if moves and _seen_in_rows(design, found, placed) > critical:
                labels.append(placed.label)
    for label in dict.fromkeys(labels):
        yield (
            f"The data contradict the shape of {label}. The curve is the best of that shape, "
            "so its band and the predictions are wrong where the truth departs from it, and terms "
            "correlated with it are biased. Plot the term without shape= to see where."
        )


def _seen_in_rows(design: ModelDesign, found: Estimate, placed: IndexedTerm[Term]) -> float:
    """Return the score statistic, on binned rows, of the free spline's departure from the shape.

    Beside a jump or a kink a spline oscillates, and so violates a shape that the true curve has.
    But its residual from an isotonic or convex regression has no positive inner product with any
    true curve of that shape.
    """
    block, rows = design.derivatives(found.theta)(placed)
    term, part = block.term, placed.part
    assert isinstance(term, Smooth) and term.shape
    work = working_of(term, block, found.theta[placed.span], 0.0, rows, max(_BINS, 3 * term.width))
    x, weights = work.points[:, 0], work.information
    ridge = torch.nn.functional.pad(found.precision[placed.span], (0, len(term.lower)))
    gram = work.basis.T @ (work.basis * weights[:, None]) + torch.diag(ridge)
    free = work.basis @ solve(cholesky(gram)[0], work.score @ work.basis)
    order, sign = SHAPES[term.shape]
    slopes = torch.diag(torch.ones_like(x)).diff(dim=0) / x.diff()[:, None]
    constraints = slopes.diff(order - 1, dim=0) * sign * design.family.unit(part)
    left = free - project_onto_cone(constraints, torch.diag(1 / weights), free[None])[0][0]
    return float((left @ work.score).clamp(min=0) ** 2 / (weights @ left**2))


def unshaped_sums(encoder: Encoder) -> Iterator[str]:
    """Yield a warning where other terms use a constrained covariate, and could undo its shape."""
    for name, part in encoder.parts.items():
        for spec in (spec for spec in part.special if spec.shape):
            if others := [t.label for t in part.terms if _may_undo(encoder, t, spec)]:
                x = display(spec.arguments[0])
                yield (
                    f"{spec.label} keeps its shape, but the {name} as a whole need not be "
                    f"{spec.shape} in {x}, which is also in {listing(others)}. If it must be, "
                    f"take {x} out of the other terms."
                )


def _may_undo(encoder: Encoder, other: TermSpec, spec: TermSpec) -> bool:
    if other.traits.lagged or (other.shape, other.arguments) == (spec.shape, spec.arguments):
        return False
    straight = other.traits is LINEAR and SHAPES[str(spec.shape)][0] == 2  # a line has no bend
    inputs = [x for x in other.inputs if not (straight and x in spec.arguments)]
    return not set(encoder.reads(*inputs)).isdisjoint(encoder.reads(*spec.arguments))
