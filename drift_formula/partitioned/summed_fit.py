"""A Dask frame and the options of ``fit`` into a fitted model."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Encoder, Sample
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.table import has_column, not_found
from drift_formula.engine.design.quantile_scale import EXACT_ROWS
from drift_formula.estimation import Options, conclude, estimate, warned, with_checks
from drift_formula.exceptions import DataError
from drift_formula.families.family import Family
from drift_formula.fitted.aliasing import Alias
from drift_formula.fitted.base import cluster_columns
from drift_formula.fitted.lazy import Lazy, evaluated
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import describe_terms
from drift_formula.fitting.checks import fit_quality
from drift_formula.fitting.covariance.dependence import Dependence
from drift_formula.fitting.model_design import RANGE_SLACK, ModelDesign, build_design
from drift_formula.fitting.stages.newton import fit_by_newton
from drift_formula.inference.contributions import describe_contributions
from drift_formula.partitioned.chunks import Chunk, joined, located
from drift_formula.partitioned.graph import Passes, passes
from drift_formula.partitioned.pieces import Assembler, Piece
from drift_formula.partitioned.reading import Source, columns_of
from drift_formula.partitioned.refusals import refuse_options
from drift_formula.partitioned.sketch import Sketch, contents
from drift_formula.partitioned.summary import PartitionSummariser, exact_views, with_references
from drift_formula.partitioned.summed_design import Store, SummedDesign, require_same
from drift_formula.partitioned.tallies import Range
from drift_formula.predict.residuals import log_likelihoods
from drift_formula.terms.predictor import Predictor

_CPU = torch.device("cpu")


def estimate_by_sums(source: Source, options: Options, progress: bool | None) -> FittedModel:
    """Fit the model. The result has its log-likelihood, and the frame in place of rows."""
    refuse_options(options)
    groups = cluster_columns(options.groups)
    for name in groups:
        if not (isinstance(name, str) and has_column(columns_of(source.frame), name)):
            raise DataError(not_found(columns_of(source.frame), str(name)))
    with torch.no_grad(), passes("Fitting", progress) as session:
        if source.count > EXACT_ROWS:
            fitted = _estimate(source, options, next(iter(groups), None), session)
            return warned(replace(fitted, partitions=source.frame))
        # So few rows are fitted without bins, and tested with care that no sum allows.
        encoder = source.sample.encoder
        rows = session.total(source.parts(*groups), partial(_kept, encoder), merge=joined)
    require_same(source.count, 0 if rows is None else len(rows))
    sample = Sample.restored(located(rows), encoder)
    fitted = estimate(sample, options, progress)
    llf = _scores(fitted, encoder, Chunk(sample.frame, 0, 0))[0]
    return replace(fitted.with_training(None), llf=llf, partitions=source.frame)


def _kept(encoder: Encoder, chunk: Chunk) -> pd.DataFrame:
    return chunk.rows(encoder.encode(chunk.frame, response=True).kept)


def _estimate(source: Source, options: Options, groups: str | None, session: Passes) -> FittedModel:
    sample, plain, generator = _of_full_rank(source, options.seed, session)
    views = describe_terms(sample)
    store = Store.of(
        source, PartitionSummariser.of(sample, plain, views, groups, source.drawn.tallies), session
    )
    census, dependence = store.census, _dependence(store)
    design: Any = SummedDesign.of(plain, store)
    design, found = fit_by_newton(design, generator, lambda: None, design.pilot())
    separated = fit_quality.with_separation(design, found)
    if design.bounded or separated is not found:
        seen, logs = store.total(design, partial(_extremes, found.theta, design.bounded))
        found = separated if logs.low > math.log(0.5) else found
    encoder = with_references(sample, census, store.surveyor)
    fitted, _, sandwich = conclude(design, found, encoder, dependence, options, in_memory=False)
    if design.bounded:
        ranges = {part: (r.low - RANGE_SLACK, r.high + RANGE_SLACK) for part, r in seen.items()}
        fitted = replace(fitted, ranges=ranges)
    session.release(store.pieces)
    llf, misfit, count = session.total(
        store.parts, partial(_scores, fitted.for_prediction(), encoder)
    )
    require_same(source.count, count)
    totals = fit_quality.Totals(census.exact.values, census.exact.counts, misfit)
    fitted = with_checks(fitted, sample, dependence, sandwich, totals, source.drawn.weights)
    return replace(
        fitted,
        encoder=replace(encoder, notes=(*encoder.notes, *_unchecked(fitted))),
        counts=census.kinds,
        views=evaluated(exact_views(views, census)),
        fingerprints=evaluated(census.fingerprints),
        contributions=Lazy(describe_contributions, fitted, sample.rows),
        llf=llf,
    )


def _unchecked(fit: FittedModel) -> list[str]:
    linear = any(placed.term.test == "wald" for placed in fit.layout)
    note = "On a Dask frame, effects are not checked against those of Cox's partial likelihood."
    return [note] * (fit.family.smooth_baseline and linear)


def _dependence(store: Store) -> Dependence:
    clusters = {}
    if (found := store.census.clusters) is not None:
        if len(found.labels) < 2:
            raise DataError(
                f"Clustered errors need several clusters, and {found.column!r} has one."
            )
        clusters[found.column] = np.arange(len(found.labels))
    return Dependence(clusters, None, False, None, None, None)


def _of_full_rank(
    source: Source, seed: int, session: Passes
) -> tuple[Sample, ModelDesign, torch.Generator]:
    """The sample gains rows until its collinear columns are collinear in all partitions."""
    rank = -1
    while True:
        sample, generator = source.sample, torch.Generator().manual_seed(int(seed))
        design = build_design(sample, generator, _CPU)
        active, span, rows = design.start().active, design.layout.span, sample.rows
        aliases = [
            (
                design.predictor(part),
                Alias.of(design.blocks[part], design.family.constants(rows), rows, own),
            )
            for part in design.blocks
            if not (own := active[span(part)]).all()
        ]
        job = partial(_breaking, sample.encoder, design.family, aliases)
        if not aliases or rank >= (rank := int(active.sum())):
            return sample, design, generator
        if (found := session.total(source.parts(), job)) is None:
            return sample, design, generator
        source = source.with_rows(found.rows)


def _breaking(
    encoder: Encoder, family: Family, aliases: list[tuple[Predictor, Alias]], chunk: Chunk
) -> Sketch | None:
    """Rows that break the sample's collinearity, each by another amount, and so in another way."""
    if not len(rows := encoder.encode(chunk.frame, response=True)):
        return None
    constants = family.constants(rows)
    amounts = sum(
        alias.departures(terms, constants, rows).abs().numpy() for terms, alias in aliases
    )
    if not len(chosen := np.flatnonzero(amounts)):
        return None
    data = ModelFrame(encoder.table(chunk.frame, {}), rows.kept[chosen])
    numbers = {"amount": np.asarray(amounts)[chosen].astype(np.float32)}
    return Sketch.of(chunk, data.kept, contents(data), ({}, numbers), np.zeros(0, np.uint64))[0]


def _extremes(
    theta: Tensor, parts: list[str], maker: Assembler, piece: Piece
) -> tuple[dict[str, Range], Range]:
    """The ranges of these parts' terms, and of the rows' log-likelihoods."""
    rows = maker.row_sum(piece)
    eta = rows.eta(theta)
    seen = {part: Range.of((eta[part] - rows.designs[part].offset).numpy()) for part in parts}
    return seen, Range.of(rows.likelihood.log(eta).numpy())


def _scores(fit: FittedModel, encoder: Encoder, chunk: Chunk) -> Any:
    """The log-likelihood without any bins, the family's misfit, and the number of rows."""
    if not len(rows := encoder.encode(chunk.frame, response=True)):
        return None
    conditional = fit.conditional(rows, quiet=True)
    llf = float(rows.weights @ log_likelihoods(conditional, rows))
    return llf, fit.family.misfit(lambda: conditional, rows), len(rows)
