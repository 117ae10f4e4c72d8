"""The structured terms beside a network, and which of its inputs they read."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.functional import pad

from drift_formula.data import Encoder
from drift_formula.engine.design.layout import IndexedTerm
from drift_formula.engine.design.matrix import Columns, DesignMatrix
from drift_formula.engine.optimise.linear_algebra import cholesky, inverse, restrict, with_ridge
from drift_formula.engine.optimise.optimiser import Start
from drift_formula.fitting.covariance.robust import averaged_information
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.networks.cross_fitting import coarse
from drift_formula.formula.spec import TermSpec
from drift_formula.terms.deep import Deep
from drift_formula.terms.inputs import InputMatrix
from drift_formula.terms.linear import Intercept
from drift_formula.terms.term import Block, Term

_BINS, _BIN_ROWS = 20, 100  # the most bins of predictions, and the fewest rows in one
_HEAVIEST = 20.0  # a row's information, over the mean


@dataclass(frozen=True, eq=False)
class Neighbour:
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
class Neighbours:
    """All terms with columns beside one network, at one estimate of the model."""

    design: ModelDesign
    estimate: Start
    encoder: Encoder
    network: IndexedTerm[Deep]

    @cached_property
    def inputs(self) -> dict[str, frozenset[str]]:
        """The data columns that each of the network's arguments reads."""
        return {x: frozenset(self.encoder.reads(x)) for x in self.network.term.inputs.arguments}

    @cached_property
    def features(self) -> InputMatrix:
        """The network's inputs on the training rows."""
        return self.network.term.inputs(self.design.rows)

    @cached_property
    def terms(self) -> list[Neighbour]:
        part, found = self.network.part, []
        written = self.encoder.parts[part].with_found(p.term.label for p in self.design.layout)
        specs, read = {s.label: s for s in written.terms}, frozenset().union(*self.inputs.values())
        for placed, block in self.design.each():
            term = placed.term
            if placed.part != part or placed.span == self.network.span:
                continue
            if term.width and not (term.varies or term.integrated):
                spec = specs.get(term.label)
                reads = frozenset(self.encoder.reads(*spec.expressions) if spec else ())
                arguments = tuple(x for x, own in self.inputs.items() if own & reads)
                # A lagged term reads other rows, and another network is fitted on its own.
                shared = bool(spec and spec.traits.view == "grid" and reads and reads <= read)
                found.append(Neighbour(placed, block, spec, reads, arguments, shared))
        return found

    @property
    def shared(self) -> list[Neighbour]:
        return [term for term in self.terms if term.shared]

    @property
    def identified(self) -> list[Neighbour]:
        return [term for term in self.terms if not term.shared and term.spec is not None]

    @property
    def columns(self) -> Columns:
        """The network's columns in the design matrix."""
        return self.design.blocks[self.network.part][self.network.position].columns

    def positions(self, terms: list[Neighbour]) -> Tensor:
        """Return the positions of these terms' coefficients among all of the model's."""
        spans = (torch.arange(each.placed.span.start, each.placed.span.stop) for each in terms)
        return torch.cat([torch.zeros(0, dtype=torch.int64), *spans])

    def matrix(self, terms: list[Neighbour]) -> DesignMatrix:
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

    def regression(self, terms: list[Neighbour], *more: Columns) -> tuple[DesignMatrix, Tensor]:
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
        return self.estimate.smoothing @ self.design.penalties.shapes
