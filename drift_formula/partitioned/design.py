"""The design and the objective of rows that are stored on Dask's workers."""

import operator
from collections.abc import Callable
from dataclasses import dataclass, field, fields, replace
from functools import cached_property, partial
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.design.quantile_scale import OccupiedCells
from drift_formula.engine.device import real, whole
from drift_formula.engine.objective import Expansion, Objective
from drift_formula.engine.row_sum import BATCH, DERIVATIVE_ROWS, NEGLIGIBLE_STEP, RowSum
from drift_formula.exceptions import DataError
from drift_formula.families.parametric.pearson import Adjustment
from drift_formula.fitting.build_design import is_flexible
from drift_formula.fitting.model_design import (
    Derivatives,
    ModelDesign,
    classifies,
    ranges_of,
)
from drift_formula.partitioned.chunks import Chunk, Packed
from drift_formula.partitioned.passes import Passes, add
from drift_formula.partitioned.pieces import Assembler, Key, Piece
from drift_formula.partitioned.reading import Source
from drift_formula.partitioned.summary import (
    PartitionSummariser,
    PartitionSummary,
    centred,
)
from drift_formula.partitioned.tallies import Range
from drift_formula.terms.smooth import Smooth, with_pooled
from drift_formula.terms.term import Block


@dataclass
class Store:
    """The encoded rows on the workers.

    Attributes
    ----------
    parts, pieces : Dask bag
        The partitions of the frame, and their encoded form.
    exact_at : Tensor, optional
        The coefficients at which the pieces have been corrected for binning.
    """

    session: Passes
    parts: Any
    summariser: PartitionSummariser
    pieces: Any
    summary: PartitionSummary
    exact_at: Tensor | None = None

    @classmethod
    def of(cls, source: Source, summariser: PartitionSummariser, session: Passes) -> "Store":
        most = DERIVATIVE_ROWS if summariser.binner.storage.basis_by_row else BATCH
        parts = source.parts(*filter(None, [summariser.groups]), most=most)
        pieces, summary = session.keep(parts, partial(_summarised, summariser))
        require_same(source.count, summary.count if summary else 0)
        return cls(session, parts, summariser, pieces, summary)

    @cached_property
    def occupied(self) -> dict[Key, OccupiedCells]:
        """The bins of each smooth term, over all rows."""
        found = {key: OccupiedCells.of(sums) for key, sums in self.summary.grids.items()}
        levels: dict[tuple[str, str], dict[Key, Smooth]] = {}
        for key, term in self.summariser.binner.smooths.items():
            if term.by is not None and term.by_size is None:
                levels.setdefault((key[0], term.label), {})[key] = term
        for curves in levels.values():
            quantile_scales = [
                margin.quantile_scale for margin in next(iter(curves.values())).margins
            ]
            pooled = with_pooled([found[key].bins for key in curves], quantile_scales)
            found |= {k: replace(found[k], bins=b) for k, b in zip(curves, pooled, strict=True)}
        return found

    def total(self, design: "SummedDesign", job: Callable[..., Any], merge: Any = add) -> Any:
        """Return the sum of ``job(assembler, piece)`` over all pieces.

        The rows are first encoded again if the design corrects for binning at other coefficients.
        """
        if design.exact_at is not None and design.exact_at is not self.exact_at:
            self.session.release(self.pieces)
            encode = partial(_unbinned, self.summariser, design.assembler, design.exact_at)
            self.pieces, count = self.session.keep(self.parts, encode)
            self.exact_at = design.exact_at
            require_same(self.summary.count, count or 0)
        return self.session.total(self.pieces, job, design.shared, merge=merge)


def require_same(count: int, now: int) -> None:
    """Raise an error if a pass finds another number of rows than the first pass did."""
    if now != count:
        raise DataError(
            f"The Dask frame had {count:,} usable rows, and now has {now:,}. It must give the same "
            "rows each time it is read: persist() it, or write it to Parquet first."
        )


def _summarised(
    summariser: PartitionSummariser, chunk: Chunk
) -> tuple[Packed, PartitionSummary] | None:
    if not len(rows := summariser.encoder.encode(chunk.frame, response=True)):
        return None
    piece, summary = summariser.summarise(chunk, rows)
    return Packed.of(piece), summary


def _unbinned(
    summariser: PartitionSummariser, assembler: Assembler, theta: Tensor, chunk: Chunk
) -> tuple[Packed, int] | None:
    """Return a chunk's piece with the correction for binning, which is small enough for float32."""
    if not len(rows := summariser.encoder.encode(chunk.frame, response=True)):
        return None
    piece = summariser.with_units(summariser.binner.piece(rows)[0], chunk, rows)
    span = assembler.template.layout.span
    seen, within = assembler.row_sum(piece).eta(theta), {}
    for part in {part for part, _ in piece.cells}:
        exact = assembler.predictors[part].evaluate(rows, theta[span(part), None])[:, 0]
        within[part] = (exact - seen[part]).float()
    return Packed.of(replace(piece, within=within)), len(rows)


@dataclass(frozen=True)
class SummedDesign(ModelDesign):
    """A design whose objective sums over all partitions.

    Its ``rows``, `row_sum` and `independent` are those of the weighted subsample.
    """

    in_memory: ClassVar[bool] = False
    store: Store = field(kw_only=True)
    adjusted: tuple[Adjustment, Assembler, Tensor] | None = field(default=None, kw_only=True)

    @classmethod
    def of(cls, design: ModelDesign, store: Store) -> "SummedDesign":
        design = centred(design, store.summary, store.summariser, store.occupied)
        return cls(**{f.name: getattr(design, f.name) for f in fields(design)}, store=store)

    @property
    def count(self) -> int:
        return self.store.summary.count

    @property
    def observations(self) -> float:
        return self.family.informative_count(self.store.summary.kinds)

    @cached_property
    def nothing(self) -> RowSum:
        """The objective of one row of weight 0, which has all that does not depend on the rows."""
        one = self.row_sum.take(torch.zeros(1, dtype=torch.int64))
        return replace(one, weights=0 * one.weights)

    @cached_property
    def assembler(self) -> Assembler:
        predictors = {part: self.predictor(part) for part in self.blocks}
        template = replace(self.nothing, designs=dict.fromkeys(self.nothing.designs))  # type: ignore[arg-type]
        summary, ties = self.store.summary, None
        # Among more distinct values than a tally holds, the rounding error is negligible.
        if is_flexible(self.blocks) and len(summary.exact.keys) and not summary.exact.shift:
            ties = summary.exact.values, summary.exact.weights
        storage = self.store.summariser.binner.storage
        storage = storage.for_all_rows(summary.responses, template.likelihood, ties)
        return Assembler(predictors, self.store.occupied, storage, template, self.adjusted)

    @cached_property
    def shared(self) -> Any:
        return self.store.session.share(self.assembler)

    def objective_without(self, label: str | None) -> Objective:
        clusters = self.store.summary.clusters
        labels = None if clusters is None else np.sort(clusters.labels)
        return PartitionedObjective(partial(self.store.total, self), self.nothing, labels)

    def independent(self, theta: Tensor) -> RowSum:
        return self.row_sum

    def total(self, job: Callable[[RowSum, Tensor], Tensor], theta: Tensor) -> Tensor:
        return self.store.total(self, partial(_on_piece, job, (theta,)))

    def with_likelihood(self, adjust: Adjustment, theta: Tensor) -> ModelDesign:
        changed: Any = super().with_likelihood(adjust, theta)
        return replace(changed, adjusted=(adjust, replace(self.assembler, adjusted=None), theta))

    def predictor_ranges(self, theta: Tensor) -> dict[str, tuple[float, float]]:
        found = self.store.total(self, partial(_ranges, theta, self.bounded))
        return {part: (each.low, each.high) for part, each in found.items()}

    def classifies_every_row(self, theta: Tensor) -> bool:
        """The partitions are read only if the subsample has no misclassified row."""
        job = partial(_on_piece, classifies, (theta,))
        return super().classifies_every_row(theta) and self.store.total(self, job, operator.and_)

    def derivatives(self, theta: Tensor) -> Derivatives:
        sums = self.store.total(self, partial(_by_bin, theta))
        return lambda p: _stand_ins(self.blocks[p.part][p.position], real(sums[p.part, p.position]))


def _ranges(
    theta: Tensor, parts: list[str], assembler: Assembler, piece: Piece
) -> dict[str, Range]:
    found = ranges_of(assembler.row_sum(piece), theta, parts)
    return {part: Range(*ends) for part, ends in found.items()}


def _by_bin(theta: Tensor, assembler: Assembler, piece: Piece) -> dict[Key, np.ndarray]:
    """Return each bin's sums of 1, g, w, g^2, g w and w^2, for the scores g and information w."""
    rows, found = assembler.row_sum(piece), {}
    _, gradient, information, _ = rows.by_row(theta)
    for part, position in piece.cells:
        g, w = gradient[part], information[part, part].clamp(min=1e-12)
        bins = replace(
            assembler.occupied[part, position].bins, index=assembler.index(piece, (part, position))
        )
        each = [bins.total(rows.weights * v) for v in (1.0, g, w, g * g, g * w, w * w)]
        found[part, position] = torch.stack(each).numpy()
    return found


def _stand_ins(block: Block, sums: Tensor) -> tuple[Block, tuple[Tensor, ...]]:
    """Return three pseudo-rows for each bin that reproduce its sums from `_by_bin`.

    One has all the information and the part of the score that is proportional to it. The other two
    have the mean and the variance of the rest of the score.
    """
    size, g, w, gg, gw, ww = sums
    slope = gw / ww
    mean = (g - slope * w) / size
    sd = ((gg - slope * gw) / size - mean**2).clamp(min=0).sqrt()
    weights, gradient = [w * w / ww, size / 2, size / 2], [gw / w, mean - sd, mean + sd]
    rows = tuple(map(torch.cat, (weights, gradient, [ww / w, 0 * w, 0 * w])))
    assert block.bins is not None
    return replace(block, bins=replace(block.bins, index=torch.arange(len(size)).repeat(3))), rows


@dataclass(frozen=True)
class PartitionedObjective(Objective):
    """The log-likelihood of all partitions. Each worker evaluates a `RowSum` of its own rows.

    Attributes
    ----------
    total : callable
        Takes a function of an `Assembler` and a `Piece`, and returns its sum over all pieces.
    nothing : RowSum
        The objective of a row of weight 0, which has all that does not depend on the rows.
    labels : ndarray, optional
        The sorted labels of the clusters.
    """

    total: Callable[..., Any]
    nothing: RowSum
    labels: np.ndarray | None
    _last: list[Expansion] = field(default_factory=list)

    def _sum(self, method: Callable[..., Any], *arguments: Any) -> Any:
        return self.total(partial(_on_piece, method, arguments))

    def value(self, theta: Tensor) -> float:
        """Return the value. A trial point is nearly always accepted, so its expansion is kept."""
        self._last[:] = [self.expand(theta)]
        return self._last[0].value

    def expand(self, theta: Tensor) -> Expansion:
        if self._last and (last := self._last.pop()).theta.equal(theta):
            return last
        value, gradient, information, corrections = self._sum(_expansion, theta)
        correction = torch.zeros(max(corrections), max(corrections), dtype=theta.dtype)
        for size, each in sorted(corrections.items()):
            correction[len(correction) - size :, len(correction) - size :] += each
        damping = self.nothing.monotone.exp_curvature(
            gradient[self.nothing.layout.span(FAMILY_PARAMS)]
        )[1]
        return Expansion(theta, value, gradient, information, correction, damping)

    def trace_gradient(self, at: Expansion, covariance: Tensor) -> Tensor:
        rows = self._sum(_trace_gradient, at.theta, covariance)
        return rows + self.nothing.trace_gradient(at, covariance)

    def move(self, theta: Tensor, step: Tensor) -> Tensor:
        return self.nothing.move(theta, step)

    def diverging(self, theta: Tensor, step: Tensor) -> Tensor:
        if (
            not step[: self.nothing.layout.span(FAMILY_PARAMS).start]
            .abs()
            .gt(NEGLIGIBLE_STEP)
            .any()
        ):
            return torch.zeros_like(step, dtype=torch.bool)
        return self._sum(RowSum.diverging, theta, step)

    def outer_product(self, theta: Tensor) -> Tensor:
        return self._sum(RowSum.outer_product, theta)

    def score_totals(self, theta: Tensor, groups: Columns) -> Tensor:
        """Return the scores summed by the pieces' own clusters. ``groups`` is not needed."""
        totals = self.total(partial(_cluster_scores, theta), merge=_by_label)
        return real(totals.sort_index().to_numpy())

    def over_partitions(self, job: Callable[[RowSum, Columns], Tensor]) -> Tensor:
        """Return the sum of a function of each partition's rows and their clusters' dummies."""
        return self.total(partial(_with_clusters, job, self.labels))


def _with_clusters(
    job: Callable[..., Tensor], labels: np.ndarray | None, assembler: Assembler, piece: Piece
) -> Tensor:
    rows = assembler.row_sum(piece)
    if labels is None or piece.clusters is None:
        return job(rows, Columns.zeros(len(rows), 1))
    own, codes = piece.clusters
    return job(rows, Columns.dummies(whole(np.searchsorted(labels, own))[codes], len(labels)))


def _on_piece(
    method: Callable[..., Any], arguments: Any, assembler: Assembler, piece: Piece
) -> Any:
    return method(assembler.row_sum(piece), *arguments)


def _expansion(rows: RowSum, theta: Tensor) -> tuple[Any, ...]:
    at = rows.expand(theta)
    return (
        at.value,
        at.gradient,
        at.information,
        {len(at.hessian_correction): at.hessian_correction},
    )


def _trace_gradient(rows: RowSum, theta: Tensor, covariance: Tensor) -> Tensor:
    zero = torch.zeros_like(covariance)
    return rows.trace_gradient(Expansion(theta, 0.0, theta, zero, zero, zero), covariance)


def _cluster_scores(theta: Tensor, assembler: Assembler, piece: Piece) -> pd.DataFrame:
    assert piece.clusters is not None
    labels, codes = piece.clusters
    totals = assembler.row_sum(piece).score_totals(theta, Columns.dummies(codes, len(labels)))
    return pd.DataFrame(totals.numpy(), labels)


def _by_label(a: pd.DataFrame, b: pd.DataFrame) -> pd.DataFrame:
    return a.add(b, fill_value=0.0)
