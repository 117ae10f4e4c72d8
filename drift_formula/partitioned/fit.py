"""The rows of a Dask frame as `TrainingRows`, and the fit to them."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any, cast

import numpy as np
import pandas as pd
import torch

from drift_formula.data import Encoder, Sample
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.table import has_column, not_found
from drift_formula.engine.design.quantile_scale import EXACT_ROWS
from drift_formula.engine.optimise.optimiser import Estimate
from drift_formula.estimation import estimate, fit_rows, warned
from drift_formula.exceptions import DataError
from drift_formula.families.family import Family
from drift_formula.fitted.aliasing import Alias
from drift_formula.fitted.base import cluster_columns
from drift_formula.fitted.lazy import evaluated
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.views import describe_terms
from drift_formula.fitting.build_design import build_design
from drift_formula.fitting.checks.fit_quality import Totals
from drift_formula.fitting.covariance.dependence import Dependence, require_several
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.fitting.options import Options
from drift_formula.fitting.stages.newton import fit_by_newton
from drift_formula.partitioned import checks
from drift_formula.partitioned.chunks import Chunk, has_times, joined, located
from drift_formula.partitioned.design import Store, SummedDesign, require_same
from drift_formula.partitioned.passes import Passes, passes
from drift_formula.partitioned.reading import Source, columns_of
from drift_formula.partitioned.refusals import refuse_options
from drift_formula.partitioned.subsample import Subsample, contents
from drift_formula.partitioned.summary import PartitionSummariser, exact_views, with_references
from drift_formula.predict.residuals import log_likelihoods
from drift_formula.terms.predictor import Predictor


def estimate_by_sums(source: Source, options: Options, progress: bool | None) -> FittedModel:
    """Fit the model, and return it with its log-likelihood and the frame in place of its rows."""
    refuse_options(options)
    groups = cluster_columns(options.groups)
    for name in groups:
        if not (isinstance(name, str) and has_column(columns_of(source.frame), name)):
            raise DataError(not_found(columns_of(source.frame), str(name)))
    with torch.no_grad(), passes("Fitting", progress) as session:
        if source.count > EXACT_ROWS:
            # The progress bar counts partitions, so the steps of the fit do not advance it.
            partitioned = PartitionedRows(source, options, session)
            return warned(fit_rows(partitioned, options, on_progress=lambda: None)[0])
        # So few rows are fitted without bins, and their tests have small-sample corrections that
        # need the rows themselves. They are collected and fitted in memory.
        encoder = source.sample.encoder
        rows = session.total(source.parts(*groups), partial(_kept, encoder), merge=joined)
    require_same(source.count, 0 if rows is None else len(rows))
    rows = located(rows)
    sample = Sample.restored(rows.droplevel([0, 1]) if has_times(rows) else rows, encoder)
    fitted = estimate(sample, options, progress)
    llf = _fit_sums(fitted, encoder, Chunk(sample.frame, 0, 0))[0] + fitted.llf_shortfall
    return replace(fitted.with_training(None), llf=llf, partitions=source.frame)


def _kept(encoder: Encoder, chunk: Chunk) -> pd.DataFrame:
    return chunk.rows(encoder.encode(chunk.frame, response=True).kept)


class PartitionedRows:
    """The `TrainingRows` of a Dask frame. Creating them encodes the rows on the workers."""

    def __init__(self, source: Source, options: Options, session: Passes) -> None:
        sample, design, self._generator = _of_full_rank(source, options, session)
        if design.setup.adapted is not None:  # a baseline's jumps are found in the subsample
            setup = fit_by_newton(design, options.generator(), lambda: None)[0].setup
            design = replace(design, setup=setup, family_designs=setup.family.designs(sample.rows))
        groups = next(iter(cluster_columns(options.groups)), None)
        summariser = PartitionSummariser.of(
            sample, design, describe_terms(sample), groups, source.drawn.tallies
        )
        self._source, self._store = source, Store.of(source, summariser, session)
        summary = self._store.summary
        self._design = SummedDesign.of(design, self._store)
        self.sample = replace(sample, encoder=with_references(sample, summary, summariser))
        # Only the number of clusters is needed here. The workers know which rows are in each.
        found = summary.clusters
        clusters = {} if found is None else {found.column: np.arange(len(found.labels))}
        require_several(clusters)
        self.dependence = Dependence(clusters)

    def design(self) -> tuple[ModelDesign, torch.Generator]:
        return self._design, self._generator

    def autocorrelated(self, design: ModelDesign, found: Estimate) -> Iterator[str]:
        return checks.autocorrelated(cast(SummedDesign, design), found.theta, self.sample.encoder)

    def lonely(self, design: ModelDesign) -> Iterator[str]:
        return checks.lonely(cast(SummedDesign, design))

    def totals(self, fitted: FittedModel, design: ModelDesign) -> Totals:
        store, exact = self._store, self._store.summary.exact
        store.session.release(store.pieces)
        job = partial(_fit_sums, fitted.for_prediction, self.sample.encoder)
        llf, lack_of_fit, count = store.session.total(store.parts, job)
        require_same(self._source.count, count)
        llf += fitted.llf_shortfall
        return Totals(exact.values, exact.counts, lack_of_fit, self._source.drawn.weights, llf)

    def described(self, fitted: FittedModel) -> FittedModel:
        summary = self._store.summary
        return replace(
            fitted,
            counts=summary.kinds,
            views=evaluated(exact_views(self._store.summariser.views, summary)),
            fingerprints=evaluated(summary.fingerprints),
            partitions=self._source.frame,
        )


def _of_full_rank(
    source: Source, options: Options, session: Passes
) -> tuple[Sample, ModelDesign, torch.Generator]:
    """Return the subsample, its design, and the generator after building that design.

    The subsample gains rows until its collinear columns are collinear in all partitions too.
    """
    rank = -1
    while True:
        sample, generator = source.sample, options.generator()
        design = build_design(
            sample, generator, torch.device("cpu"), reml=options.reml is not False
        )
        active = design.start().active
        aliases = [(part, design.predictor(part), a) for part, a in design.aliases(active).items()]
        job = partial(_breaking, sample.encoder, design.family, aliases)
        if not aliases or rank >= (rank := int(active.sum())):
            return sample, design, generator
        if (found := session.total(source.parts(), job)) is None:
            return sample, design, generator
        source = source.with_rows(found.rows)


def _breaking(
    encoder: Encoder, family: Family, aliases: list[tuple[str, Predictor, Alias]], chunk: Chunk
) -> Subsample | None:
    """Return some rows that break the subsample's collinearity.

    They are chosen to do so by varied amounts, and hence in varied ways.
    """
    if not len(rows := encoder.encode(chunk.frame, response=True)):
        return None
    amounts = sum(
        alias.departures(terms, family.absorbed_columns(rows, part), rows).abs().numpy()
        * (family.informative(rows, part).weights > 0)
        for part, terms, alias in aliases
    )
    if not len(chosen := np.flatnonzero(amounts)):
        return None
    data = ModelFrame(encoder.table(chunk.frame, {}), rows.kept[chosen])
    numbers = {"amount": np.asarray(amounts)[chosen].astype(np.float32)}
    return Subsample.of(chunk, data.kept, contents(data), ({}, numbers), np.zeros(0, np.uint64))[0]


def _fit_sums(fit: FittedModel, encoder: Encoder, chunk: Chunk) -> Any:
    """Return a chunk's exact log-likelihood, the family's lack-of-fit sums, and its row count."""
    if not len(rows := encoder.encode(chunk.frame, response=True)):
        return None
    distribution = fit.distribution(rows, quiet=True)
    llf = float(rows.weights @ log_likelihoods(fit.family, distribution, rows))
    return llf, fit.family.lack_of_fit_sums(lambda: distribution, rows), len(rows)
