"""The terms beside a network, and the network's average effects that are handed to them.

The data cannot divide an effect between such a term and the network. The term gets the network's
partial dependence on its variables: the change in its output when they are set to other rows'
values, with all other inputs left as they are. That is an effect adjusted for those other inputs,
which a regression of the network's output on the term would not be.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import IndexedTerm
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.device import REAL
from drift_formula.engine.optimise.linear_algebra import cholesky, inverse, restrict, with_ridge
from drift_formula.engine.optimise.optimiser import Start
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.covariance.robust import averaged_information
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.networks.cross_fitting import coarse
from drift_formula.formula.spec import TermSpec
from drift_formula.terms.deep import Deep
from drift_formula.terms.inputs import InputMatrix
from drift_formula.terms.linear import Intercept
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Block, Term

_BINS, _BIN_ROWS = 20, 100  # the most bins of predictions, and the fewest rows in one
_HEAVIEST = 20.0  # a row's information, over the mean


@dataclass(frozen=True, eq=False)
class OtherTerm:
    """A structured term in the same linear predictor as a network.

    Attributes
    ----------
    reads : frozenset of str
        The data columns that it reads.
    arguments : tuple of str
        The network's arguments that read any of those columns.
    shared : bool
        Whether the network reads all its columns. The data then cannot separate the term's effect
        from the network's. Any other term is identified by the data.
    """

    placed: IndexedTerm[Term]
    block: Block
    spec: TermSpec | None
    reads: frozenset[str]
    arguments: tuple[str, ...]
    shared: bool


@dataclass(frozen=True)
class OtherTerms:
    """All terms with columns beside one network, at one estimate of the model."""

    design: ModelDesign
    estimate: Start
    encoder: Encoder
    network: IndexedTerm[Deep]

    @cached_property
    def inputs(self) -> dict[str, frozenset[str]]:
        """The data columns that each of the network's arguments reads in the row itself."""
        lags, names = {x.label for x in self.encoder.lag_terms}, self.network.term.inputs.arguments
        return {x: frozenset(() if x in lags else self.encoder.reads(x)) for x in names}

    @cached_property
    def features(self) -> InputMatrix:
        """The network's inputs on the training rows."""
        return self.network.term.inputs(self.design.rows)

    @cached_property
    def terms(self) -> list[OtherTerm]:
        part, found = self.network.part, []
        written = self.encoder.reported_parts[part].with_selected(
            p.term.label for p in self.design.layout
        )
        specs, read = {s.label: s for s in written.terms}, frozenset().union(*self.inputs.values())
        for placed, block in self.design.each():
            term = placed.term
            if placed.part != part or placed.span == self.network.span:
                continue
            if term.width and not (term.varies or term.integrated):
                spec = specs.get(term.label)
                reads = frozenset(self.encoder.reads(*spec.expressions) if spec else ())
                arguments = tuple(x for x, sources in self.inputs.items() if sources & reads)
                # A lagged term reads other rows, and another network is fitted on its own.
                shared = bool(spec and spec.traits.view == "grid" and reads and reads <= read)
                found.append(OtherTerm(placed, block, spec, reads, arguments, shared))
        return found

    @property
    def shared(self) -> list[OtherTerm]:
        return [term for term in self.terms if term.shared]

    @property
    def identified(self) -> list[OtherTerm]:
        return [term for term in self.terms if not term.shared and term.spec is not None]

    @property
    def columns(self) -> Columns:
        """The network's columns in the design matrix."""
        return self.design.blocks[self.network.part][self.network.position].columns

    def positions(self, terms: list[OtherTerm]) -> Tensor:
        """Return the positions of these terms' coefficients among all of the model's."""
        spans = (torch.arange(each.placed.span.start, each.placed.span.stop) for each in terms)
        return torch.cat([torch.zeros(0, dtype=torch.int64), *spans])

    def matrix(self, terms: list[OtherTerm]) -> DesignMatrix:
        return DesignMatrix(tuple(each.block.columns for each in terms), self.weights)

    @cached_property
    def weights(self) -> Tensor:
        return self.design.row_sum.weights.cpu()

    @cached_property
    def information(self) -> Tensor:
        """Each row's expected information about the network's linear predictor, unweighted.

        The observed information depends on the row's own response, so it is averaged over rows with
        a similar prediction.
        """
        theta, part = self.estimate.theta.to(self.design.device), self.network.part
        rows = self.design.independent(theta)
        if rows.likelihood.expected and rows is self.design.objective:
            return rows.by_row(theta).information[part, part].cpu().expand_as(self.weights)
        eta = rows.eta(theta)[part].cpu()
        edges = eta.sort().values[:: max(len(eta) // _BINS, _BIN_ROWS)][1:-1]
        bins = torch.bucketize(eta.round(decimals=6), edges.round(decimals=6).unique())
        return averaged_information(rows, theta, part, bins)

    @cached_property
    def mean_information(self) -> float:
        return max(float(self.weights @ self.information / self.weights.sum()), 1e-12)

    @cached_property
    def working_weights(self) -> Tensor:
        """The rows' weights times their information over its mean, rounded to three digits.

        The information is capped, or a few rows would be all that a network learns from.
        """
        relative = self.information / self.mean_information
        return self.weights * coarse(relative.clamp(1e-3, _HEAVIEST))

    def regression(self, terms: list[OtherTerm], *more: Columns) -> tuple[DesignMatrix, Tensor]:
        """Return a design matrix and the inverse of its penalised, weighted Gram matrix.

        Its columns are those of these terms, any ``more``, and a constant.
        """
        positions, weights = self.positions(terms), self.working_weights
        last = [*more, Intercept().columns(self.design.rows)]
        matrix = DesignMatrix.of([*self.matrix(terms).blocks, *last], weights)
        ridge = pad(self.precision[positions] / self.mean_information, (0, len(last)))
        active = pad(self.estimate.active[positions], (0, len(last)), value=True)
        gram = restrict(with_ridge(matrix.cross(matrix, weights), ridge + 1e-9), active)
        return matrix, inverse(cholesky(gram)[0], active)

    @cached_property
    def precision(self) -> Tensor:
        """The prior precision of every coefficient of the model."""
        return self.estimate.smoothing @ self.design.penalties.diagonals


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

    beside: OtherTerms
    coefficients: Tensor
    covariance: Tensor

    @classmethod
    def of(
        cls, term: Deep, beside: OtherTerms, dependence: Dependence, generator: torch.Generator
    ) -> "AverageEffects":
        size, members = beside.design.layout.size, term.ensemble.members
        features = beside.features
        coefficients = torch.zeros(size, dtype=REAL)
        covariance = torch.zeros(size, size, dtype=REAL)
        for variables in _variable_groups(beside):
            terms = [each for each in beside.shared if each.reads <= variables]
            columns = features.columns_of(
                [x for x, places in beside.inputs.items() if places & variables]
            )
            places, draw = beside.positions(terms), _Draw.of(beside.weights, members, generator)
            changes = term.gain * draw.changes(term, features, columns)
            found, error = _regress(changes, coefficients[places], draw, beside, terms, dependence)
            coefficients[places] += found
            covariance[places[:, None], places] += error
        return cls(beside, coefficients[beside.positions(beside.shared)], covariance)

    def taken_from(self, term: Deep) -> tuple[Deep, Tensor]:
        """Return the term less these effects, and each member's output likewise, (members, rows).

        Differences between members that the shared terms can fit are removed too. They would be
        noise in the cross-fitted predictions, and those terms are refitted anyway.
        """
        beside, weights = self.beside, self.beside.working_weights
        outputs = term.outputs(beside.design.rows)
        matrix, covariance = beside.regression(beside.shared)
        cross_products = [
            matrix.transposed_times(weights * deviation) for deviation in outputs - outputs.mean(0)
        ]
        outputs -= matrix.times(covariance @ torch.stack(cross_products, 1)).T
        outputs -= beside.matrix(beside.shared).times(self.coefficients)
        centre = float(outputs.mean(0) @ beside.weights / beside.weights.sum())
        predictor = Predictor(tuple(each.placed.term for each in beside.shared), 1.0, (), 0.0)
        term = replace(term, beside=predictor, overlap=self.coefficients, centre=centre)
        return term, outputs - centre


def _variable_groups(beside: OtherTerms) -> list[frozenset[str]]:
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
            each = [
                term.ensemble(features[donor_rows].where(columns, x))[..., 0].T
                for donor_rows in donors
            ]
            pieces.append(torch.stack(each))
        outputs = torch.cat(pieces, 1)
        return outputs - outputs.mean(0)


def _regress(
    changes: Tensor,
    earlier: Tensor,
    draw: _Draw,
    beside: OtherTerms,
    terms: list[OtherTerm],
    dependence: Dependence,
) -> tuple[Tensor, Tensor]:
    """Regress the network's changes on the terms' changes.

    Returns what must be added to the ``earlier`` coefficients, and its sandwich covariance.
    """
    (draws, size), members, places = draw.donors.shape, changes.shape[2], beside.positions(terms)
    x = beside.matrix(terms).take(draw.donors.flatten()).dense().view(draws, size, -1)
    x = x - x.mean(0)
    # The points are weighted so that together they count as much as the rows of the data.
    weight, active = (
        float(beside.weights.sum()) / ((draws - 1) * size),
        beside.estimate.active[places],
    )
    ridge = PENALTY_SHARE * beside.precision[places] / beside.mean_information
    gram = weight * x.flatten(0, 1).T @ x.flatten(0, 1) + torch.diag(ridge + 1e-9)
    solver = inverse(cholesky(restrict(gram, active))[0], active)
    relative = beside.weights[draw.background.T] / beside.weights[draw.background].mean(1)

    def point_scores(coefficients: Tensor) -> Tensor:
        """Return each background row's term of the normal equations, (members, rows, columns)."""
        residuals = (changes - (x @ coefficients)[..., None]) * relative
        return (weight / members * residuals.permute(1, 2, 0) @ x.transpose(0, 1)).transpose(0, 1)

    found = solver @ (point_scores(earlier).sum((0, 1)) - ridge * earlier)
    by_member = point_scores(earlier + found).flatten(0, 1)
    scores = by_member.new_zeros(len(beside.weights), len(places))
    scores.index_add_(0, draw.background.flatten(), by_member)
    if dependence.grouped:
        ones, table = torch.ones_like(beside.weights), DesignMatrix((Columns.of(scores),), scores)
        meat = dependence.covariance(lambda by: DesignMatrix((by,), ones).cross(table, ones))
    else:
        meat = scores.T @ (scores / beside.weights[:, None])
    return found, solver @ meat @ solver
