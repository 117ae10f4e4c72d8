"""What a curve's ``shape=`` means for its test, and when the shape may mislead."""

from collections.abc import Iterator

import torch
from torch import Tensor

from drift_formula.data import Encoder
from drift_formula.engine.linear_algebra import cholesky, solve
from drift_formula.engine.optimiser import Estimate
from drift_formula.fitting.fit import Fit
from drift_formula.formula.expressions import display
from drift_formula.formula.spec import SHAPES, TermSpec
from drift_formula.formula.spelling import listing
from drift_formula.formula.term_kinds import LINEAR
from drift_formula.inference.significance import TermTest, chi_squared

_LEVEL = 0.01
# Of the free curve's size. A spline rings by up to half of this beside a jump, which enough rows
# would make significant although the truth has the shape.
_MATERIAL = 0.1


def _squared_length(values: Tensor, covariance: Tensor, chosen: Tensor) -> float:
    """Of the chosen values, in standard errors."""
    values, factor = values[chosen], cholesky(covariance[chosen][:, chosen])[0]
    return float(values @ solve(factor, values))


def _held_back(fit: Fit, found: Estimate) -> Iterator[tuple[str, list[Tensor], Tensor]]:
    """Each shaped term's label, and the masks of the coefficients that its shape reads in each of
    its curves and of all that it has. There are none where no constraint binds."""
    for label, curves in () if found.release is None else fit.by_label().items():
        masks, own = [], torch.zeros_like(found.active)
        for placed in (placed for placed in curves if len(placed.term.constraints)):
            masks.append(torch.zeros_like(own))
            masks[-1][placed.span], own[placed.span] = placed.term.constraints.any(0), True
        if masks:
            yield label, [mask & found.active for mask in masks], own & found.active


def within_shapes(
    tests: dict[str, TermTest], fit: Fit, found: Estimate, covariance: Tensor
) -> dict[str, TermTest]:
    """The smooth test also sees effects that a shape forbids. So no p-value is left smaller than
    that of the fitted curve's own distance from 0, taken as one degree of freedom."""
    tests = dict(tests)
    for label, _, own in _held_back(fit, found):
        bound = chi_squared(tests[label].edf, _squared_length(found.theta, covariance, own), 1.0)
        if bound.pvalue > tests[label].pvalue:
            tests[label] = bound
    return tests


def contradicted_shapes(fit: Fit, found: Estimate, covariance: Tensor) -> Iterator[str]:
    """Where a curve without its shape would lie far from this one, in errors and in size."""
    free, edf = found.released().theta, 1 - found.steady.diagonal() * found.precision
    change = free - found.theta
    for label, masks, _ in () if found.failure else _held_back(fit, found):
        tests = [
            chi_squared(0, _squared_length(change, covariance, m), max(float(edf[m].sum()), 1))
            for m in masks
            if change[m].norm() > _MATERIAL * free[m].norm()
        ]
        if any(test.pvalue < _LEVEL / len(masks) for test in tests):
            yield (
                f"The data contradict the shape of {label}. The curve is the best of that shape, "
                "and its band and the predictions are wrong where the truth departs from it. Plot "
                "the term without shape= to see where."
            )


def unshaped_sums(encoder: Encoder) -> Iterator[str]:
    """Where other terms of a part read a shaped curve's variable, and could undo its shape."""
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
