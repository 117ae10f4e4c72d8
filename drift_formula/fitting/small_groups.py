"""Random effects without what they reveal of small groups' rows, for files without training rows.

The slopes of a group's effect by the coefficients are its rows' mean covariates, times its
shrinkage. So a small group is given the covariates of an average group instead. Its effect and
that effect's precision are rounded, as their exact values could be matched by trying values.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import cast

import numpy as np
from scipy import sparse

from drift_formula.data.dataset import Dataset
from drift_formula.engine.elimination import Elimination, block_diagonal
from drift_formula.engine.layout import Placed
from drift_formula.fitting.fit import Fit
from drift_formula.fitting.group_effects import GroupEffects
from drift_formula.fitting.mixed import by_factor, groupings_of
from drift_formula.storage.coarse_numbers import to_bits, to_multiple
from drift_formula.terms.term import Term

# A mean of fewer rows, or of fewer groups, says too much about each. Statistical agencies commonly
# suppress cells below 5 to 20.
FEWEST_ROWS, _FEWEST_GROUPS = 20, 10
_STEP = 0.1  # of a rounded effect, in standard errors
_LEAST_FACTOR = 0.1  # below which the rounding of a precision decides the shrinkage factor
_BITS = 5  # of a rounded Cholesky factor, which moves a standard error by at most 3%


def coarsened(fit: Fit, rows: Dataset | None) -> tuple[GroupEffects, float]:
    """The fit's random effects, and the typical share by which their standard errors changed.

    Without the training ``rows``, every group is taken to be small.
    """
    groups = fit.groups
    assert groups is not None
    factors = by_factor(fit.layout)
    shapes = [(each[0].term.levels, sum(len(p.term.names) for p in each)) for each in factors]
    small = np.concatenate([np.repeat(*each) for each in _small(fit, rows, shapes)])
    if groups.coarse or not small.any():
        return replace(groups, coarse=True), 0.0
    # Where rows are compared with each other, the dense factor holds the risk sets that each two
    # groups shared, and so the order of their times.
    dense = len(groups.factor.roots) == 1 and groups.factor.rest is None
    factor = _rounded(_independent(groups.factor, shapes) if dense else groups.factor, small)
    modes, slopes, changes = groups.modes.copy(), groups.slopes.copy(), []
    for placed in (placed for each in factors for placed in each):
        places = fit.effect_places(cast(Placed[Term], placed))
        chosen, size = small[places[:, 0]], places.shape[1]
        if not chosen.any():
            continue
        root = np.zeros((size, size))
        root[*placed.term.entries.T] = fit.theta[placed.span].numpy()
        blocks, own = _covariances(factor, places), places[chosen]
        errors = np.sqrt((root @ blocks * root).sum(2))[chosen]
        modes[own] = to_multiple(modes[own], _STEP / size * errors)
        shrinkage = root @ (np.eye(size) - blocks) @ np.linalg.pinv(root)
        # From a mean that included a few small groups, the others' slopes could be subtracted.
        pooled = chosen if chosen.sum() >= _FEWEST_GROUPS or chosen.all() else ~chosen
        mean = np.linalg.pinv(shrinkage[pooled].sum(0)) @ groups.slopes[places[pooled]].sum(0)
        slopes[own] = shrinkage[chosen] @ mean
        # The slopes by the term's own variances are about linear in its effects, shrunk or not.
        plain = modes[places] @ np.linalg.pinv(root).T
        known = np.column_stack(
            [np.ones(len(plain)), plain, np.einsum("gij,gj->gi", blocks, plain)]
        )
        exact = groups.slopes[places, placed.span]
        fitted = known @ np.linalg.lstsq(known, exact.reshape(len(known), -1), rcond=1e-6)[0]
        slopes[own, placed.span] = fitted.reshape(exact.shape)[chosen]
        lost = slopes[own] - groups.slopes[own]
        lost[..., placed.span] = 0  # what the covariates took is measured, and these have none
        variances = (lost @ fit.covariance.numpy() * lost).sum(2) / (errors**2).clip(1e-300)
        # An effect shrunk by the factor s took s x from the prediction's gradient x, and so all but
        # (1 - s)^2 of x'Vx. Without it the variance grows by (2 - s) / s times that of s x.
        factors = (1 - blocks[chosen].diagonal(axis1=1, axis2=2).min(1)).clip(_LEAST_FACTOR)
        changes.append(np.sqrt(1 + (variances.mean(1) * (2 - factors) / factors).mean()) - 1)
    return replace(groups, modes=modes, slopes=slopes, factor=factor, coarse=True), max(changes)


def _small(
    fit: Fit, rows: Dataset | None, shapes: list[tuple[int, int]]
) -> Iterator[tuple[np.ndarray, int]]:
    """For each grouping factor, which of its levels are small, and the effects that each has."""
    groupings = None if rows is None else groupings_of(fit.layout, rows).each
    for position, (levels, size) in enumerate(shapes):
        codes = np.arange(0) if groupings is None else groupings[position].codes
        yield np.bincount(codes[codes >= 0], minlength=levels) < FEWEST_ROWS, size


def _covariances(factor: Elimination, places: np.ndarray) -> np.ndarray:
    """For each row of ``places``, the covariance matrix of those standardised effects."""
    rows, columns = np.broadcast_arrays(places[:, :, None], places[:, None])
    return factor.entries(rows.ravel(), columns.ravel()).reshape(rows.shape)


def _independent(factor: Elimination, shapes: list[tuple[int, int]]) -> Elimination:
    """The factor in which each level keeps its covariance, and the levels are uncorrelated."""
    blocks, start = [], 0
    for levels, size in shapes:
        places = np.arange(start, start := start + levels * size).reshape(levels, size)
        blocks.append(block_diagonal(np.linalg.inv(_covariances(factor, places))))
    found = Elimination.of(sparse.csr_array(sparse.block_diag(blocks)), shapes)
    assert found is not None
    return found


def _rounded(factor: Elimination, small: np.ndarray) -> Elimination:
    """The factor with the entries of the ``small`` effects rounded."""
    levels, size, _ = factor.roots.shape
    own, later = small[: levels * size], small[levels * size :]
    roots = np.where(own.reshape(levels, size, 1), to_bits(factor.roots, _BITS), factor.roots)
    if factor.rest is None or factor.coupling is None:
        return Elimination(roots)
    coupling = factor.coupling.copy()
    entries = np.repeat(own, np.diff(coupling.indptr))
    coupling.data[entries] = to_bits(coupling.data[entries], _BITS)
    return Elimination(roots, coupling, _rounded(factor.rest, later))
