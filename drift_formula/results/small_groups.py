"""Disclosure control for random effects, in files that are saved without the training rows.

A group's precision reveals the risk scores of its rows, and the derivatives of its effect with
respect to the coefficients reveal their covariates. So a group that may be one person gets both
from an average group of the same size and effect. An exact effect could be matched by trying out
values, so a little noise is added to each.
"""

import hashlib
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import CHUNK
from drift_formula.engine.mixed.groupings import Groupings
from drift_formula.engine.mixed.sparse_cholesky import SparseCholesky, block_diagonal
from drift_formula.fitted.group_effects import GroupEffects, by_factor, columns_of, groupings_of
from drift_formula.fitted.model import FittedModel

# A mean of fewer rows, or of fewer groups, says too much about each. Statistical agencies commonly
# suppress cells below 5 to 20.
_FEWEST_ROWS, _FEWEST_GROUPS = 20, 10
# The most that the noise moves a row's linear predictor, in standard errors. An average over many
# groups then moves with a standard deviation of 0.03 of its standard error, and so also stays
# within 0.1.
_MOVE = 0.05
NOTICEABLE = 0.1  # the share by which standard errors may change without a warning
# Rows on which the change is measured: 50 lie beyond each quantile that the warning reports.
_MEASURED_ROWS = 2000
_TINY = 1e-8  # a standard deviation that changes no answer, and whose inverse keeps eight digits


@dataclass(frozen=True)
class _Factor:
    """A grouping factor.

    Attributes
    ----------
    places : ndarray
        The positions of its effects among all random effects, as (levels, effects).
    root : ndarray
        The Cholesky factor Lambda of the covariance of one level's effects.
    members : sparse array
        An indicator of its level for each training row.
    private : ndarray
        Marks the levels that may be one person.
    """

    places: np.ndarray
    root: np.ndarray
    members: sparse.csr_array
    private: np.ndarray

    @property
    def averaged(self) -> np.ndarray:
        """The levels that form the average group.

        Few private levels are left out, since they could be recovered by subtracting the others.
        """
        enough = self.private.sum() >= _FEWEST_GROUPS or self.private.all()
        return self.private if enough else ~self.private


def coarsened(fit: FittedModel, rows: Dataset | None) -> GroupEffects:
    """Return the random effects to save. Without the ``rows``, every group counts as small."""
    groups = fit.groups
    assert groups is not None
    factors = [] if groups.coarse else _factors(fit, rows)
    if not any(each.private.any() for each in factors):
        return replace(groups, coarse=True)
    root = _for_all([each.root for each in factors], factors)
    # An effect whose variance is 0 still has slopes, which a pseudo-inverse would lose.
    regular = [each.root + np.diag(_TINY * (abs(each.root.diagonal()) < _TINY)) for each in factors]
    inverse = _for_all([np.linalg.inv(each) for each in regular], factors)
    lower = groups.factor.lower()
    modes = groups.modes + root @ _noise(groups.modes, lower, factors)
    # Under a partial likelihood, the factor reveals the risk sets that any two groups shared,
    # and so the order of their times. The levels are then treated as independent.
    if rows is None or groups.factor.whole or groups.factor.axes is not None or len(factors) == 1:
        blocks = [np.linalg.inv(groups.level_covariances(each.places)) for each in factors]
        lower = _diagonal([block_diagonal(np.linalg.cholesky(each)) for each in blocks])
        sets = [[each] for each in factors]
    else:
        # An exact level's precision would give that of the private ones which share its rows.
        sets = [[replace(each, private=np.ones_like(each.private)) for each in factors]]
    standard, weighted_slopes = inverse @ modes, lower @ (lower.T @ (inverse @ groups.slopes))
    variances = [j for each in by_factor(fit.layout) for p in each for j in np.r_[p.span]]
    pooled = [_pooled(some, rows, lower, standard, weighted_slopes, variances) for some in sets]
    precision = _diagonal([each for each, _ in pooled])
    factor = SparseCholesky.of(precision, [each.places.shape for each in factors])
    assert factor is not None
    slopes = _for_all(regular, factors) @ factor.solve(np.vstack([each for _, each in pooled]))
    found = replace(groups, modes=modes, slopes=slopes, factor=factor, coarse=True)
    return replace(found, warning=_warning(fit, found, rows, root))


def _factors(fit: FittedModel, rows: Dataset | None) -> list[_Factor]:
    found, start = [], 0
    groupings = None if rows is None else groupings_of(fit.layout, rows)
    for position, terms in enumerate(by_factor(fit.layout)):
        levels, size = terms[0].term.levels, sum(len(p.term.names) for p in terms)
        places = np.arange(start, start := start + levels * size).reshape(levels, size)
        root = np.zeros((size, size))
        for placed, term_columns in columns_of(terms):
            root[*(placed.term.entries + term_columns.start).T] = fit.theta[placed.span].numpy()
        codes = np.arange(levels) if groupings is None else groupings.each[position].codes
        (seen,) = np.nonzero(codes >= 0)
        members = sparse.csr_array((np.ones(len(seen)), (seen, codes[seen])), (len(codes), levels))
        private = members.sum(0) < _FEWEST_ROWS
        if rows is not None and not private.all():
            private |= _rows_are_alike(fit, rows, members[:, ~private])
        found.append(_Factor(places, root, members, private))
    return found


def _rows_are_alike(fit: FittedModel, rows: Dataset, members: sparse.csr_array) -> bool:
    """Return whether these groups' means explain most of the variance of some column.

    That suggests that each group is a person, with an attribute such as age in all their rows.
    """
    sums, squares, inside = 0.0, 0.0, members.sum(1)
    members = sparse.csr_array(sparse.hstack([members, np.ones((len(rows), 1))]))
    # The first row is subtracted, so that a constant column has a variance of exactly 0.
    first = _columns(fit, rows.take(slice(1)))
    for start in range(0, len(rows), CHUNK):
        some = slice(start, start + CHUNK)
        columns = _columns(fit, rows.take(some)) - first
        sums += members[some].T @ columns
        squares += np.stack([inside[some] @ columns**2, (columns**2).sum(0)])
    explained = np.square(sums) / members.sum(0)[:, None]
    within, total = squares - np.stack([explained[:-1].sum(0), explained[-1]])
    return bool(((within / inside.sum() < total / len(rows) / 2) & (total > 1e-9)).any())


def _columns(fit: FittedModel, rows: Dataset) -> np.ndarray:
    fixed = (each.design(rows).dense().numpy() for each in fit.predictors.values())
    return np.hstack([*fixed, *(each.columns for each in groupings_of(fit.layout, rows).each)])


def _noise(modes: np.ndarray, lower: sparse.csr_array, factors: list[_Factor]) -> np.ndarray:
    """Return noise for the standardised effects, scaled by each level's conditional variance.

    That bounds the change in any row's prediction, however correlated its effects are. All levels
    get noise, because the effects sum to 0. The seed cannot be recovered from the file. Rounding
    would not do: its step would reveal the exact precision, and the rounding errors of similar
    groups would add up in an average.
    """
    random = np.random.default_rng(int.from_bytes(hashlib.sha256(modes.tobytes()).digest()))
    found = []
    for each in factors:
        (levels, size), factor_rows = each.places.shape, lower[each.places.ravel()]
        blocks = _blocks(factor_rows, size)
        # A step baseline pins the effects' mean, which adds the same to each pair of levels.
        totals = (factor_rows @ (factor_rows.T @ np.tile(np.eye(size), (levels, 1)))).reshape(
            blocks.shape
        )
        precisions, axes = np.linalg.eigh(blocks - (totals - blocks) / max(levels - 1, 1))
        white = random.uniform(-1, 1, (levels, size)) * _MOVE / len(factors) / np.sqrt(size)
        found.append(np.einsum("gij,gj->gi", axes, white / np.sqrt(precisions.clip(1))).ravel())
    return np.concatenate(found)


def _pooled(
    factors: list[_Factor],
    rows: Dataset | None,
    lower: sparse.csr_array,
    standard: np.ndarray,
    weighted_slopes: np.ndarray,
    variances: list[int],
) -> tuple[sparse.csr_array, np.ndarray]:
    """Return the precision and weighted slopes if the private levels had only average rows.

    The weighted slopes are the precision times the derivatives of the ``standard`` effects with
    respect to the coefficients. Like the precision they are sums over rows, except that those for
    the coefficients of the ``variances`` are linear in the effects.
    """
    first, factor_rows = factors[0], [lower[each.places.ravel()] for each in factors]
    shares = _shares(factors, rows, _blocks(factor_rows[0], len(first.root)), standard)
    adding = [np.kron(each.averaged[:, None], np.eye(len(each.root))) for each in factors]
    summed = np.hstack([part.T @ each for part, each in zip(factor_rows, adding, strict=True)])
    prior = np.concatenate([each.sum(0) for each in adding])
    values, axes = np.linalg.eigh(summed.T @ summed - np.diag(prior))
    information = axes * values.clip(0) @ axes.T
    spans = np.split(np.arange(len(prior)), np.cumsum([len(each.root) for each in factors[:-1]]))
    blocks, found = [], []
    for j, each in enumerate(factors):
        weighted = each.members.multiply(shares[:, None]).T
        blocks.append(
            [
                sparse.kron(weighted @ other.members, information[np.ix_(spans[j], span)], "csr")
                for other, span in zip(factors, spans, strict=True)
            ]
        )
        kept = np.where(each.private[:, None, None], np.eye(len(each.root)), 0.0)
        kept[~each.private] = _blocks(factor_rows[j], len(each.root))[~each.private]
        blocks[j][j] += block_diagonal(kept)
        exact, effects = weighted_slopes[each.places], standard[each.places]
        pooled = (shares @ each.members)[:, None, None] * exact[each.averaged].sum(0)
        linear = np.linalg.pinv(effects, rcond=1e-6) @ exact[..., variances].reshape(len(exact), -1)
        pooled[..., variances] = (effects @ linear).reshape(*effects.shape, -1)
        found.append(np.concatenate(np.where(each.private[:, None, None], pooled, exact)))
    return sparse.csr_array(sparse.bmat(blocks)), np.vstack(found)


def _shares(
    factors: list[_Factor], rows: Dataset | None, blocks: np.ndarray, standard: np.ndarray
) -> np.ndarray:
    """Return each private row's information, as a share of that of all averaged levels.

    It is predicted from the row's weight and trials, and from its groups' stored effects: a high
    rate gives more events, and a probability near 0 or 1 gives less information. ``blocks`` are the
    precisions of the first factor's levels.
    """
    first = factors[0]
    shares = np.ones(len(blocks)) if rows is None else np.asarray(rows.weights, float)
    if rows is not None and rows.trials is not None:
        shares = shares * rows.trials
    sizes = shares @ first.members
    information = np.trace(blocks, axis1=1, axis2=2) - len(first.root)
    effects = np.hstack([each.members @ standard[each.places] for each in factors])
    known = np.column_stack([np.ones(len(shares)), effects, effects**2])
    usable = first.averaged & (information > 0) & (sizes > 0)
    if usable.sum() >= _FEWEST_GROUPS * known.shape[1]:
        means = (first.members.T @ (known * shares[:, None]))[usable] / sizes[usable, None]
        logs = np.log(information[usable] / sizes[usable])
        fitted = known @ np.linalg.lstsq(means, logs, rcond=None)[0]
        shares = shares * np.exp(fitted.clip(logs.min(), logs.max()))
    return shares * (first.members @ first.private) / (shares @ (first.members @ first.averaged))


def _warning(
    fit: FittedModel, coarse: GroupEffects, rows: Dataset | None, root: sparse.csr_array
) -> str:
    """Return a warning if the standard errors of predictions or effects changed noticeably."""
    assert fit.groups is not None
    change = "are approximate, and may be far off"
    if rows is not None:
        some = rows.take(np.random.default_rng(0).permutation(len(rows))[:_MEASURED_ROWS])
        groupings, ends = groupings_of(fit.layout, some), [1.0]
        errors = (_errors(fit, each, some, groupings, root) for each in (fit.groups, coarse))
        for before, after in zip(*errors, strict=True):
            if (usable := (before > _TINY) & np.isfinite(before)).any():
                ends += list(np.quantile(after[usable] / before[usable], [0.025, 0.975]))
        if max(1 - min(ends), max(ends) - 1) <= NOTICEABLE:
            return ""
        change = f"are about {min(ends):.2f} to {max(ends):.2f} times the exact ones"
    return (
        "This model was saved without its rows, so the standard errors for groups that it has "
        f"seen {change}. A file saved with data=True gives them exactly."
    )


def _errors(
    fit: FittedModel,
    groups: GroupEffects,
    rows: Dataset,
    groupings: Groupings,
    root: sparse.csr_array,
) -> list[np.ndarray]:
    """Return the standard errors of the rows' linear predictors, and of their groups' effects."""
    asked = []
    for part, design in groupings.designs.items():
        fixed = np.zeros((len(rows), len(fit.theta)))
        fixed[:, fit.layout.span(part)] = fit.predictors[part].design(rows).dense().numpy()
        asked.append((design, fixed))
    every = sparse.csr_array(sparse.identity(groupings.total))
    for places, _ in (each for part in groupings.designs for each in groupings.effects(part)):
        asked.append((every[np.unique(places)], np.zeros((1, 1))))
    found = []
    for design, fixed in asked:
        slopes = design @ groups.slopes + fixed
        variances = (slopes @ fit.covariance.numpy() * slopes).sum(1)
        found.append(np.sqrt(variances.clip(0) + groups.factor.forms(design @ root)))
    return found


def _blocks(lower: sparse.csr_array, size: int) -> np.ndarray:
    """Return the diagonal blocks of ``lower @ lower.T``."""
    entries = [lower[c::size].multiply(lower[e::size]).sum(1) for c, e in np.ndindex(size, size)]
    return np.column_stack(entries).reshape(-1, size, size)


def _diagonal(matrices: list[sparse.csr_array]) -> sparse.csr_array:
    return sparse.csr_array(sparse.block_diag(matrices))


def _for_all(blocks: list[np.ndarray], factors: list[_Factor]) -> sparse.csr_array:
    """Return the block diagonal matrix that repeats each factor's block for each of its levels."""
    pairs = zip(blocks, factors, strict=True)
    return _diagonal([block_diagonal(np.tile(b, (len(each.places), 1, 1))) for b, each in pairs])
