"""The curvature of the marginal likelihood in the outer coefficients, such as those of log sigma.

The observed information leaves out the curvature of the log determinant. That is negligible unless
the location nearly passes through some rows. The likelihood alone is then flat or convex in their
log sigma, so Newton's step is far too long, and one by the damped information is far too short.
"""

from dataclasses import replace

import torch
from torch import Tensor

from drift_formula.engine.objective import Expansion
from drift_formula.engine.optimise.linear_algebra import cholesky
from drift_formula.engine.optimise.penalty import Penalties

# For a normal response, the determinant's curvature makes up about half of the gap between the
# observed information and 2 (1 - leverage). Where the first is 0, that is about this share of the
# damped information.
_FLOOR = 0.25


def with_outer_curvature(
    at: Expansion, precision: Tensor, active: Tensor, penalties: Penalties
) -> Expansion:
    """Return the expansion with more observed information in any outer direction that lacks it."""
    # The variances of random effects are outer too, but their information is already right.
    outer = active & penalties.outer & (penalties.short_steps is None or penalties.short_steps)
    if not (len(penalties) and outer.any()) or len(at.hessian_correction) < len(at.theta):
        return at
    chosen = outer.nonzero()[:, 0]
    order = torch.cat([(active & ~outer).nonzero()[:, 0], chosen])
    observed, damped = (at.matrix(precision, each)[order][:, order] for each in (True, False))
    if not torch.linalg.cholesky_ex(torch.add(observed, damped, alpha=-_FLOOR))[1]:
        return at
    count = len(order) - len(chosen)
    (inner, definite), (whole, _) = cholesky(observed[:count, :count]), cholesky(damped)
    if not definite:
        return at
    # The outer coefficients' information, with the inner ones profiled out.
    shared = torch.linalg.solve_triangular(inner, observed[:count, count:], upper=False)
    profile, root = observed[count:, count:] - shared.T @ shared, whole[count:, count:]
    half = torch.linalg.solve_triangular(root, profile, upper=False)
    relative = torch.linalg.solve_triangular(root, half.T, upper=False)
    if not relative.isfinite().all():
        return at
    values, vectors = torch.linalg.eigh(relative)
    raised = torch.maximum(values, _FLOOR + values.abs() / 2)
    loadings = root @ vectors * (raised - values).sqrt()
    correction = at.hessian_correction.clone()
    correction[chosen[:, None], chosen] += loadings @ loadings.T
    return replace(at, hessian_correction=correction)
