"""The sums over all rows that centre the terms and describe the data."""

from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch

from drift_formula import limits
from drift_formula.data import Dataset, Encoder, Factor, Sample
from drift_formula.data.columns import refuse_rows, to_factor
from drift_formula.data.notes import describe_reference
from drift_formula.engine.design.layout import written_part
from drift_formula.engine.design.matrix import DesignMatrix
from drift_formula.engine.design.quantile_scale import OccupiedCells
from drift_formula.engine.device import real, whole
from drift_formula.exceptions import DataError
from drift_formula.fitted.views import TermView, occupied_cells, tally_column
from drift_formula.fitting.build_design import is_centred
from drift_formula.fitting.checks.autocorrelation import grouping_columns
from drift_formula.fitting.checks.data_quality import count_observations
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.inference.likelihood_ratio import fingerprints
from drift_formula.partitioned.chunks import Chunk, has_times
from drift_formula.partitioned.pieces import Binner, Key, Piece, terms_of
from drift_formula.partitioned.subsample import hashed
from drift_formula.partitioned.tallies import Tallies, Tally
from drift_formula.terms.linear import Linear
from drift_formula.terms.radial import Radial
from drift_formula.terms.shrunk import Shrunk
from drift_formula.terms.smooth import Smooth


@dataclass(frozen=True)
class Clusters:
    """The hashes of the distinct labels in a column of clusters, of which at ``most`` may occur."""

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
    """Sums that describe some rows, and add up over partitions.

    Attributes
    ----------
    grids, responses
        The sums of each smooth term's grid, and those of the family's `ResponseStorage`.
    moments : dict
        The weighted sums of each linear or shrunk term's columns, and of their squares.
    offsets : dict
        The weighted sum of each offset.
    nodes, masks : dict
        For each term's view, the weight at each value of its columns, and the cells that have rows.
    kinds : dict
        The result of `count_observations`.
    exact : Tally
        The uncensored values of the response.
    """

    count: int  # type: ignore[assignment]
    grids: dict[Key, np.ndarray]
    responses: np.ndarray | None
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
    """Turns a chunk into a `Piece` and its summary.

    ``groups`` is any column of clusters. Without one, and if the index holds times, ``timed`` has
    the `grouping_columns`.
    """

    encoder: Encoder
    binner: Binner
    linear: dict[Key, Linear]
    shrunk: dict[Key, Shrunk]
    views: dict[str, TermView]
    delayed_entry: bool
    groups: str | None
    timed: list[str] | None
    width: int

    @classmethod
    def of(
        cls,
        sample: Sample,
        design: ModelDesign,
        views: dict[str, TermView],
        groups: str | None,
        tallies: Tallies,
    ) -> "PartitionSummariser":
        terms = terms_of(design, Linear), terms_of(design, Shrunk)
        binner, delayed = Binner.of(design, tallies), sample.rows.outcomes.entry is not None
        timed = grouping_columns(sample) if groups is None and has_times(sample.frame) else None
        width = design.layout.size
        return cls(sample.encoder, binner, *terms, views, delayed, groups, timed, width)

    def with_units(self, piece: Piece, chunk: Chunk, rows: Dataset) -> Piece:
        """Return the piece with its rows' clusters or times, if the fit has any."""
        if self.timed is not None:
            numbers = {}
            for name in self.timed:
                values = self.encoder.column_values(chunk.frame, name)[rows.kept]
                if isinstance(values, Factor):
                    values = np.where(values.codes < 0, np.nan, values.codes)
                numbers[name] = values
            return replace(piece, times=(chunk.frame.index.asi8[rows.kept], numbers))  # type: ignore[attr-defined]
        if self.groups is None:
            return piece
        values = to_factor(chunk.frame[self.groups])[rows.kept]
        index = chunk.frame.index[rows.kept]
        refuse_rows(index, values.codes < 0, f"Column {self.groups!r} is missing")
        codes, labels = pd.factorize(hashed(values))
        return replace(piece, clusters=(labels, whole(codes)))

    def summarise(self, chunk: Chunk, rows: Dataset) -> tuple[Piece, PartitionSummary]:
        """Return the piece that the worker keeps of a chunk's encoded rows, and their summary."""
        piece, grids, responses = self.binner.piece(rows)
        piece = self.with_units(piece, chunk, rows)
        sample = Sample(chunk.frame, self.encoder, rows)
        response, weights, moments = rows.outcomes, real(rows.weights), {}
        for key, term in (self.linear | self.shrunk).items():
            columns = term.columns(rows)
            squares = replace(columns, table=None if columns.table is None else columns.table**2)
            both = DesignMatrix((columns, squares), weights).transposed_times(weights)
            moments[key] = both.view(2, -1).numpy()
        nodes, masks = dict[tuple[str, str], np.ndarray](), {}
        for label, view in self.views.items():
            found = [tally_column(sample, column) for column in view.columns]
            nodes |= {
                (label, c.name): tallied[0] for c, tallied in zip(view.columns, found, strict=True)
            }
            cells = [(c, tallied[1]) for c, tallied in zip(view.columns, found, strict=True)]
            masks[label] = None if view.mask is None else occupied_cells(cells)
        if self.delayed_entry and response.entry is None:
            rows = replace(rows, response=replace(response, entry=np.full(len(rows), -np.inf)))
        clusters = None
        if piece.clusters is not None:
            most = limits.MAX_CLUSTER_SCORES // self.width
            clusters = Clusters(piece.clusters[0], str(self.groups), most)
        return piece, PartitionSummary(
            len(rows),
            grids,
            responses,
            moments,
            {x: float(rows.weights @ rows.numbers(x)) for x in self.binner.offsets},
            nodes,
            masks,
            count_observations(sample),
            fingerprints(rows, self.binner.offsets),
            Tally.of(response.lower[response.exact], rows.weights[response.exact]),
            clusters,
        )


def centred(
    design: ModelDesign,
    summary: PartitionSummary,
    summariser: PartitionSummariser,
    occupied: dict[Key, OccupiedCells],
) -> ModelDesign:
    """Return the design of the subsample, with its terms and offsets centred over all rows."""
    rows, total, binner = design.rows, summary.kinds["Observations"], summariser.binner
    centres = partial(is_centred, design.family, summariser.encoder)
    parts = [part for part in design.blocks if centres(written_part(part))]
    for placed in design.layout:
        key, term = (placed.part, placed.position), placed.term
        if isinstance(term, Smooth):
            if isinstance(term, Radial):
                term = _placed_anew(term, occupied[key])
            index = occupied[key].of_cell[binner.cells(key, rows)[0]]
            bins = replace(occupied[key].bins, index=index)
            design = design.with_block(placed, term.on_bins(bins))
        elif isinstance(term, Linear):
            mean, square = real(summary.moments[key]) / total
            numeric = next(b.numeric for b in rows.linear[term.part] if b.label == term.label)
            if term.centre.any() or (numeric and placed.part in parts):
                sd = (square - mean**2).sqrt().nan_to_num()
                spread = term.spread * sd.where((sd > 1e-7) & numeric, 1.0)
                term = replace(term, centre=term.centre + term.spread * mean, spread=spread)
                design = design.with_block(placed, term.on(rows))
        elif isinstance(term, Shrunk) and term.centre is not None:
            centre = term.centre + real(summary.moments[key][0]) / total
            design = design.with_block(placed, replace(term, centre=centre).on(rows))
    bare = dict(design.bare)
    for part in parts:
        offset = sum(summary.offsets[x] for x in bare[part].offsets)
        bare[part] = replace(bare[part], offset_centre=offset / total)
    return replace(design, bare=bare)


def _placed_anew(term: Radial, occupied: OccupiedCells) -> Smooth:
    """Return the surface with its radial units placed among all rows, as in a fit in memory."""
    shared = {field.name: getattr(term, field.name) for field in fields(Smooth)}
    tensor = replace(Smooth(**shared), kept=torch.cat([term.kept, term.axial]))
    return Radial.of(tensor, occupied.bins)


def with_references(
    sample: Sample, summary: PartitionSummary, summariser: PartitionSummariser
) -> Encoder:
    """Return the encoder, with the means of all rows in its descriptions of reference points."""
    linear = {part: list(blocks) for part, blocks in sample.rows.linear.items()}
    for key, term in summariser.linear.items():
        mean = (
            term.centre
            + term.spread * real(summary.moments[key][0]) / summary.kinds["Observations"]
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


def exact_views(views: dict[str, TermView], summary: PartitionSummary) -> dict[str, TermView]:
    """Return the subsample's term views, with the distribution of the covariates in all rows."""

    def shares(label: str, name: str) -> Any:
        return (summary.nodes[label, name] / summary.nodes[label, name].sum()).astype(np.float32)

    return {
        label: replace(
            view,
            columns=tuple(replace(c, shares=shares(label, c.name)) for c in view.columns),
            mask=summary.masks[label],
        )
        for label, view in views.items()
    }
