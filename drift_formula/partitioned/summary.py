"""The sums over all rows that centre the terms and describe the data."""

from dataclasses import dataclass, fields, replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula import limits
from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.data.columns import refuse_rows, to_factor
from drift_formula.data.dataset import Response
from drift_formula.data.notes import describe_reference
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.device import real, whole
from drift_formula.estimation import count_kinds
from drift_formula.exceptions import DataError
from drift_formula.families.transformation.family import Transformation
from drift_formula.families.transformation.flow_design import rounding_variance
from drift_formula.families.transformation.likelihood import Bounds
from drift_formula.fitted.views import TermView, occupied_cells, tally_column
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.inference.likelihood_ratio import fingerprints
from drift_formula.partitioned.chunks import Chunk
from drift_formula.partitioned.pieces import Cutter, Key, Occupied, Piece
from drift_formula.partitioned.sketch import hashed
from drift_formula.partitioned.tallies import Tally
from drift_formula.terms.linear import Linear
from drift_formula.terms.radial import Radial
from drift_formula.terms.smooth import Smooth


@dataclass(frozen=True)
class Clusters:
    """The hashes of the distinct labels of a column, of which there may be so ``most``."""

    labels: np.ndarray
    column: str
    most: int

    def __post_init__(self) -> None:
        if len(self.labels) > self.most:
            raise DataError(
                f"{self.column!r} has over {self.most:,} clusters. On a Dask frame, the limit for "
                f"clusters times coefficients is {limits.MAX_CLUSTER_SCORES:,}."
            )

    def __add__(self, other: "Clusters") -> "Clusters":
        return replace(self, labels=np.union1d(self.labels, other.labels))


class PartitionSummary(NamedTuple):
    """``moments`` has the weighted sums of a linear term's columns and of their squares, ``nodes``
    those of the views' columns, and ``exact`` the values of the response that are not censored."""

    count: int  # type: ignore[assignment]
    grids: dict[Key | str, np.ndarray]
    moments: dict[Key, np.ndarray]
    offsets: dict[str, float]
    nodes: dict[tuple[str, str], np.ndarray]
    masks: dict[str, np.ndarray | None]
    kinds: dict[str, float]
    fingerprints: dict[str, float]
    exact: Tally
    clusters: Clusters | None


@dataclass(frozen=True)
class PartitionSummariser:
    """Encodes a chunk, and takes its census. ``groups`` is the column of clusters, if any."""

    encoder: Encoder
    cutter: Cutter
    linear: dict[Key, Linear]
    views: dict[str, TermView]
    late: bool
    groups: str | None
    width: int

    @classmethod
    def of(
        cls,
        sample: Sample,
        design: ModelDesign,
        views: dict[str, TermView],
        groups: str | None,
        tallies: dict[str, Tally],
    ) -> "PartitionSummariser":
        linear = {(p.part, p.position): p.term for p in design.layout if isinstance(p.term, Linear)}
        late, width = sample.rows.outcomes.entry is not None, design.layout.size
        return cls(sample.encoder, Cutter.of(design, tallies), linear, views, late, groups, width)

    def cut(self, chunk: Chunk, rows: Dataset) -> tuple[Piece, dict[Key | str, np.ndarray]]:
        piece, sums = self.cutter.cut(rows)
        if self.groups is None:
            return piece, sums
        values = to_factor(chunk.frame[self.groups])[rows.kept]
        index = chunk.frame.index[rows.kept]
        refuse_rows(index, values.codes < 0, f"Column {self.groups!r} is missing")
        codes, labels = pd.factorize(hashed(values))
        return replace(piece, clusters=(labels, whole(codes))), sums

    def census(self, chunk: Chunk, rows: Dataset) -> tuple[Piece, PartitionSummary]:
        sample, (piece, grids) = Sample(chunk.frame, self.encoder, rows), self.cut(chunk, rows)
        response, weights, moments = rows.outcomes, real(rows.weights), {}
        for key, term in self.linear.items():
            columns = term.columns(rows)
            squares = replace(columns, table=None if columns.table is None else columns.table**2)
            both = DesignMatrix((columns, squares), weights).transposed_times(weights)
            moments[key] = both.view(2, -1).numpy()
        nodes, masks = dict[tuple[str, str], np.ndarray](), {}
        for label, view in self.views.items():
            found = [tally_column(sample, column) for column in view.columns]
            nodes |= {(label, c.name): own[0] for c, own in zip(view.columns, found, strict=True)}
            cells = [(c, own[1]) for c, own in zip(view.columns, found, strict=True)]
            masks[label] = None if view.mask is None else occupied_cells(cells)
        if self.late and response.entry is None:
            rows = replace(rows, response=replace(response, entry=np.full(len(rows), -np.inf)))
        clusters = None
        if piece.clusters is not None:
            most = limits.MAX_CLUSTER_SCORES // self.width
            clusters = Clusters(piece.clusters[0], str(self.groups), most)
        return piece, PartitionSummary(
            len(rows),
            grids,
            moments,
            {x: float(rows.weights @ rows.numbers(x)) for x in self.cutter.offsets},
            nodes,
            masks,
            count_kinds(sample),
            fingerprints(rows, self.cutter.offsets),
            Tally.of(response.lower[response.exact], rows.weights[response.exact]),
            clusters,
        )


def centred(
    design: ModelDesign,
    census: PartitionSummary,
    surveyor: PartitionSummariser,
    occupied: dict[Key | str, Occupied],
) -> ModelDesign:
    """The sample's design, with its terms and offsets centred over all rows."""
    rows, total, family = design.rows, census.kinds["Observations"], design.family
    cells, constant = surveyor.cutter.cut(rows)[0].cells, family.intercepts(surveyor.encoder)
    moves = {
        part: constant[part] or family.holds_intercept or part != "location" for part in constant
    }
    for placed in design.layout:
        key, term = (placed.part, placed.position), placed.term
        if key in cells:
            if isinstance(term, Radial):
                term = _placed_anew(term, occupied[key])
            design = design.with_block(placed, occupied[key].block(term, cells[key]))  # type: ignore[arg-type]
        elif isinstance(term, Linear):
            mean, square = real(census.moments[key]) / total
            numeric = next(b.numeric for b in rows.linear[placed.part] if b.label == term.label)
            if term.centre.any() or (numeric and moves[placed.part]):
                sd = (square - mean**2).sqrt().nan_to_num()
                spread = term.spread * sd.where((sd > 1e-7) & numeric, 1.0)
                term = replace(term, centre=term.centre + term.spread * mean, spread=spread)
                design = design.with_block(placed, term.on(rows))
    bare = {
        part: replace(
            each, offset_centre=sum(census.offsets[x] for x in each.offsets) / total * moves[part]
        )
        for part, each in design.bare.items()
    }
    return replace(design, bare=bare)


def _placed_anew(term: Radial, occupied: Occupied) -> Smooth:
    """The surface with its units placed among all rows, as those of a fit in memory are."""
    shared = {field.name: getattr(term, field.name) for field in fields(Smooth)}
    tensor = replace(Smooth(**shared), own=torch.cat([term.own, term.axial]))
    return Radial.of(tensor, occupied.bins)


def with_references(
    sample: Sample, census: PartitionSummary, surveyor: PartitionSummariser
) -> Encoder:
    """The encoder, whose words for where the terms are centred have the means of all rows."""
    linear = {part: list(blocks) for part, blocks in sample.rows.linear.items()}
    for key, term in surveyor.linear.items():
        mean = (
            term.centre + term.spread * real(census.moments[key][0]) / census.kinds["Observations"]
        )
        linear[term.part] = [
            replace(b, values=np.broadcast_to(mean.numpy(), (len(sample.rows), len(mean))))
            if b.numeric and b.label == term.label
            else b
            for b in linear[term.part]
        ]
    rows = replace(sample.rows, linear={part: tuple(blocks) for part, blocks in linear.items()})
    words = {part: describe_reference(sample.encoder, rows, part) for part in sample.encoder.parts}
    return replace(sample.encoder, references=words)


def exact_views(views: dict[str, TermView], census: PartitionSummary) -> dict[str, TermView]:
    def shares(label: str, name: str) -> Any:
        return (census.nodes[label, name] / census.nodes[label, name].sum()).astype(np.float32)

    return {
        label: replace(
            view,
            columns=tuple(replace(c, shares=shares(label, c.name)) for c in view.columns),
            mask=census.masks[label],
        )
        for label, view in views.items()
    }


def rounding_of(design: ModelDesign, exact: Tally) -> tuple[Tensor, Tensor] | None:
    """`rounding_variance` by value. Among more values than a tally holds, the gaps are nothing."""
    flexible = any(len(block.term.penalties) for block in design.blocks.get("scale", ()))
    if exact.shift or not (
        flexible and len(exact.keys) and isinstance(design.family, Transformation)
    ):
        return None
    y, flow = exact.values, design.family.flow
    response = Response(y, y, None, y, np.ones(len(y), dtype=bool))
    rows = Dataset(pd.RangeIndex(0), np.arange(len(y)), exact.weights, {}, {}, response)
    variances = rounding_variance(flow, Bounds.of(response), rows)
    return None if variances is None else (flow.standardise(torch.from_numpy(y)), variances)
