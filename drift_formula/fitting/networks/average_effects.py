"""Handing a network's average effects to the terms that read the same variables.

The data cannot divide an effect between such a term and the network. The term gets the network's
partial dependence on its variables: the change in its output when they are set to other rows'
values, with all other inputs left as they are. That is an effect adjusted for those other inputs,
which a regression of the network's output on the term would not be.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import REAL
from drift_formula.engine.optimise.linear_algebra import cholesky, inverse, restrict
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.networks.neighbours import Neighbour, Neighbours
from drift_formula.terms.deep import Deep
from drift_formula.terms.inputs import InputMatrix
from drift_formula.terms.predictor import Predictor

# Each member averages over at least so many rows, and is evaluated at about so many points, for
# each group of variables. The error that this leaves is part of the covariance.
BACKGROUND_ROWS, POINTS = 500, 2000
# The share of a curve's penalty that steadies its average effect. The fit smooths the curve again,
# so the whole penalty here would smooth it twice.
PENALTY_SHARE = 0.1


@dataclass(frozen=True)
class AverageEffects:
    """A network's partial dependence on the variables of the terms that it shares.

    Attributes
    ----------
    coefficients : Tensor
        The coefficients of those terms that reproduce it.
    covariance : Tensor
        The covariance that averaging over a sample adds, over all coefficients of the model.
    """

    beside: Neighbours
    coefficients: Tensor
    covariance: Tensor

    @classmethod
    def of(
        cls, term: Deep, beside: Neighbours, dependence: Dependence, generator: torch.Generator
    ) -> "AverageEffects":
        size, members = beside.design.layout.size, term.ensemble.members
        features = beside.features
        coefficients = torch.zeros(size, dtype=REAL)
        covariance = torch.zeros(size, size, dtype=REAL)
        for variables in _variable_groups(beside):
            terms = [each for each in beside.shared if each.reads <= variables]
            columns = features.columns_of(
                [x for x, own in beside.inputs.items() if own & variables]
            )
            own, draw = beside.positions(terms), _Draw.of(beside.weights, members, generator)
            changes = term.gain * draw.changes(term, features, columns)
            found, error = _regress(changes, coefficients[own], draw, beside, terms, dependence)
            coefficients[own] += found
            covariance[own[:, None], own] += error
        return cls(beside, coefficients[beside.positions(beside.shared)], covariance)

    def taken_from(self, term: Deep) -> tuple[Deep, Tensor]:
        """Return the term less these effects, and each member's output likewise, (members, rows).

        Differences between members that the shared terms can fit are removed too. They would be
        noise in the cross-fitted predictions, and those terms are refitted anyway.
        """
        beside, weights = self.beside, self.beside.working_weights
        outputs = term.outputs(beside.design.rows)
        matrix, covariance = beside.regression(beside.shared)
        pulls = [matrix.transposed_times(weights * own) for own in outputs - outputs.mean(0)]
        outputs -= matrix.times(covariance @ torch.stack(pulls, 1)).T
        outputs -= beside.matrix(beside.shared).times(self.coefficients)
        centre = float(outputs.mean(0) @ beside.weights / beside.weights.sum())
        predictor = Predictor(tuple(each.placed.term for each in beside.shared), 1.0, (), 0.0)
        term = replace(term, beside=predictor, overlap=self.coefficients, centre=centre)
        return term, outputs - centre


def _variable_groups(beside: Neighbours) -> list[frozenset[str]]:
    """Return the sets of data columns that are changed together, the smallest first.

    Columns that one term or one argument combines form a group. A ``pair`` contains no main
    effects, so it does not join the groups of its columns, and gets what those leave unexplained.
    """
    pairs = [
        each for each in beside.shared if each.spec and each.spec.traits.nature == "interaction"
    ]
    ties = [*beside.inputs.values(), *(each.reads for each in beside.shared if each not in pairs)]

    def closure(columns: frozenset[str]) -> frozenset[str]:
        wider = columns.union(*(tie for tie in ties if tie & columns))
        return columns if wider == columns else closure(wider)

    return sorted(dict.fromkeys(closure(each.reads) for each in beside.shared), key=len)


@dataclass(frozen=True)
class _Draw:
    """The points at which partial dependence is evaluated.

    Attributes
    ----------
    background : Tensor
        The rows over which each member averages, (members, rows).
    donors : Tensor
        For each of those, the rows from which the changed variables are taken, (draws, rows).
    """

    background: Tensor
    donors: Tensor

    @classmethod
    def of(cls, weights: Tensor, members: int, generator: torch.Generator) -> "_Draw":
        """Draw the points so that the members' rows together cover the data evenly."""
        count = len(weights)
        size = min(count, max(BACKGROUND_ROWS, -(-count // members)))
        starts = torch.arange(members)[:, None] * count // members
        background = torch.randperm(count, generator=generator)[
            (starts + torch.arange(size)) % count
        ]
        draws = max(POINTS // size, 2)
        # A systematic sample by weight, so that no rare level is missed by chance.
        steps = (torch.randperm(draws * size, generator=generator) + 0.5) / (draws * size)
        order = torch.randperm(count, generator=generator)
        totals = weights[order].cumsum(0)
        donors = order[torch.searchsorted(totals / totals[-1], steps.to(REAL))]
        return cls(background, donors.view(draws, size))

    @torch.no_grad()
    def changes(self, term: Deep, features: InputMatrix, columns: Tensor) -> Tensor:
        """Return the centred outputs with the donors' ``columns``, (draws, rows, members)."""
        pieces, start = [], 0
        for rows in features.chunks(self.background):
            x, donors = features[rows], self.donors[:, start : (start := start + rows.shape[1])]
            each = [term.ensemble(features[own].where(columns, x))[..., 0].T for own in donors]
            pieces.append(torch.stack(each))
        outputs = torch.cat(pieces, 1)
        return outputs - outputs.mean(0)


def _regress(
    changes: Tensor,
    earlier: Tensor,
    draw: _Draw,
    beside: Neighbours,
    terms: list[Neighbour],
    dependence: Dependence,
) -> tuple[Tensor, Tensor]:
    """Regress the network's changes on the terms' changes.

    Returns what must be added to the ``earlier`` coefficients, and its sandwich covariance.
    """
    (draws, size), members, own = draw.donors.shape, changes.shape[2], beside.positions(terms)
    x = beside.matrix(terms).take(draw.donors.flatten()).dense().view(draws, size, -1)
    x = x - x.mean(0)
    # The points are weighted so that together they count as much as the rows of the data.
    weight, active = float(beside.weights.sum()) / ((draws - 1) * size), beside.estimate.active[own]
    ridge = PENALTY_SHARE * beside.precision[own] / beside.mean_information
    gram = weight * x.flatten(0, 1).T @ x.flatten(0, 1) + torch.diag(ridge + 1e-9)
    solver = inverse(cholesky(restrict(gram, active))[0], active)
    relative = beside.weights[draw.background.T] / beside.weights[draw.background].mean(1)

    def pulls(coefficients: Tensor) -> Tensor:
        """Return each background row's term of the normal equations, (members, rows, columns)."""
        residuals = (changes - (x @ coefficients)[..., None]) * relative
        return (weight / members * residuals.permute(1, 2, 0) @ x.transpose(0, 1)).transpose(0, 1)

    found = solver @ (pulls(earlier).sum((0, 1)) - ridge * earlier)
    by_member = pulls(earlier + found).flatten(0, 1)
    scores = by_member.new_zeros(len(beside.weights), len(own))
    scores.index_add_(0, draw.background.flatten(), by_member)
    if dependence.grouped:
        ones, table = torch.ones_like(beside.weights), DesignMatrix((Columns.of(scores),), scores)
        meat = dependence.covariance(lambda by: DesignMatrix((by,), ones).cross(table, ones))
    else:
        meat = scores.T @ (scores / beside.weights[:, None])
    return found, solver @ meat @ solver
