"""Predictions for single rows, with confidence intervals by the delta method."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder, as_frame
from drift_formula.data.columns import refuse_rows
from drift_formula.data.table import has_column, not_found, raw_column
from drift_formula.engine.device import real, torch_defaults, whole
from drift_formula.exceptions import DataError
from drift_formula.families.catalogue import family_of
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.hazards.distribution import LeftTruncated
from drift_formula.fitted.model import FittedModel
from drift_formula.fitting.checks.data_quality import warn_of_distant_rows
from drift_formula.formula.models import parameters_of
from drift_formula.inference.coefficients import critical_value, origin
from drift_formula.limits import check_predictions
from drift_formula.predict.delta import NodeGradients, RowGradients, gradient_chunks
from drift_formula.predict.distribution import integral_points, level_numbers, means_of, row_chunks
from drift_formula.predict.extrapolation import Extrapolation
from drift_formula.predict.lattice import by_lattice, lattice_of_rows
from drift_formula.predict.quantities import (
    QUANTILE,
    QUANTITIES,
    Evaluate,
    Quantity,
    Request,
    as_levels,
    band_crossings,
    bounded_interval,
    mean_of,
    quantile_link,
)
from drift_formula.predict.return_levels import curved_interval


def _uncentring(fit: FittedModel, part: str) -> tuple[float, Tensor]:
    """Return the a and b for which a + b @ theta takes a linear predictor to the data's origin.

    A learnt flow absorbs the centring of the location. Other parameters keep their reference point.
    """
    if part == "location" and fit.family.absorbs_intercept:
        return origin(fit, part)
    return fit.family.origin(part), torch.zeros_like(fit.theta)


def _predictor(fit: FittedModel, part: str) -> Quantity:
    """Return a parameter as a quantity, with intervals on the scale of its linear predictor."""
    constant, slopes = _uncentring(fit, part)
    shift, unit = constant + float(slopes @ fit.theta), fit.predictors[part].unit

    def link(distribution: PredictiveDistribution, _: Tensor) -> Tensor:
        return shift + unit * distribution.predictors[part].mean(0)

    def restore(_: PredictiveDistribution, linked: Tensor, at: Tensor) -> Tensor:
        return (
            linked
            if part == "location"
            else parameters_of(fit.family.model)[part].link.inverse(linked)
        )

    return Quantity("", lambda c, at: restore(c, link(c, at), at), link, restore)


@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Predictions with confidence intervals, as returned by ``results.get_prediction``.

    Examples
    --------
    >>> from drift_formula import drift
    >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
    >>> drift("y | x ~ normal", data).fit().get_prediction({"x": [1]}).summary_frame().round(2)
       row  at  estimate  lower  upper
    0    0 NaN       5.0    0.7    9.3
    """

    _fit: FittedModel
    _rows: Dataset
    _request: Request
    _distribution: PredictiveDistribution
    _given: Tensor | None = None

    def __repr__(self) -> str:
        return f"<Prediction of the {self._request.which} for {len(self._rows.index):,} rows>"

    @property
    def _quantity(self) -> Quantity:
        which = self._request.which
        if which == "mean":
            return mean_of(level_numbers(self._fit.encoder))
        reshaped = self._fit.joint and which in self._fit.encoder.parts
        if reshaped and parameters_of(self._fit.family.model)[which].is_share:
            return self._request.quantity
        if which in self._fit.encoder.parts:
            return _predictor(self._fit, which)
        return self._request.quantity

    @cached_property
    def _knots(self) -> int:
        """The number of points at which an integral evaluates each row's distribution."""
        which, encoder = self._request.which, self._fit.encoder
        closed = {"mean": self._distribution.closed_moments, "incidence": not encoder.by_cause}
        if closed.get(which, not self._quantity.integral):
            return 0
        return len(encoder.response_levels) or integral_points(self._distribution)

    @cached_property
    def _estimates(self) -> np.ndarray:
        """The predictions for the rows without missing values, as (rows, points)."""
        if self._request.which == "mean":
            return means_of(self._distribution, self._values).numpy()
        if self._knots:
            return by_lattice(self._distribution, self._values).numpy()
        return self._values(self._distribution).numpy()

    def _values(self, distribution: PredictiveDistribution) -> Tensor:
        points, quantity = self._request.points, self._quantity
        values = points.new_empty(len(distribution), len(points))
        inverts = quantity.takes != "values" or quantity.integral
        for rows in row_chunks(distribution, len(points) + self._knots, inverts):
            values[rows] = quantity.value(distribution.take(rows), points).T
        return values

    def _shown(self, values: np.ndarray) -> Any:
        """Return values as the user sees them: quantiles of an ordinal response as levels."""
        if self._quantity is not QUANTILE or not self._fit.encoder.response_levels:
            return values
        return as_levels(self._fit.encoder, values)

    @property
    @torch_defaults
    def predicted(self) -> pd.Series | pd.DataFrame:
        """The point predictions, as ``predict`` returns them."""
        values, request, index = self._rows.spread(self._estimates), self._request, self._rows.index
        if request.labels is None:
            return pd.Series(self._shown(values[:, 0]), index, name=request.which)
        if self._quantity is QUANTILE and self._fit.encoder.response_levels:
            frame = pd.DataFrame(dict(enumerate(map(self._shown, values.T))), index)
            return frame.set_axis(request.labels, axis="columns")
        return pd.DataFrame(values, index, request.labels)

    @torch_defaults
    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """Return the predictions with pointwise confidence intervals at the level ``1 - alpha``.

        These are intervals for the predicted quantity, and not prediction intervals for a new
        response.

        Returns
        -------
        DataFrame
            The columns are ``row`` (the label in the data's index), ``at``, ``estimate``, ``lower``
            and ``upper``. The index is that of the data, with each label repeated for each value of
            ``at``.
        """
        index, at = self._rows.index, self._request.at
        check_predictions(len(index), 6 * len(at))  # five columns and the index
        critical_value(alpha)  # raises an error if alpha is out of range
        estimates = self._estimates
        interval, left = np.empty((2, *estimates.shape)), np.ones(len(estimates), dtype=bool)
        for some, ends, sure in self._interpolated_intervals(alpha):
            interval[:, some], left[some] = ends.mT, ~sure
        others = np.flatnonzero(left)
        for some in self._chunks(len(others), self._knots):
            interval[:, others[some]] = torch.stack(self._interval(others[some], alpha)).mT
        # A decreasing link swaps the ends, and rounding must not put the estimate outside them.
        columns = {
            "estimate": estimates,
            "lower": np.minimum(interval.min(0), estimates),
            "upper": np.maximum(interval.max(0), estimates),
        }
        labels = index.repeat(len(at)) if len(at) > 1 else index
        keys = {
            "row": labels.to_flat_index(),
            "at": at.take(np.tile(np.arange(len(at)), len(index))),
        }
        shown = {name: self._shown(self._rows.spread(v).ravel()) for name, v in columns.items()}
        return pd.DataFrame(keys | shown, labels)

    def _chunks(self, count: int, knots: int) -> list[slice]:
        points = len(self._request.points)
        return gradient_chunks(self._fit, self._distribution, count, points, knots)

    def _interpolated_intervals(self, alpha: float) -> Iterator[tuple[slice, Tensor, Tensor]]:
        """Yield chunks of many rows, the intervals of their integrals, and which are accurate."""
        if not self._knots or (lattice := lattice_of_rows(self._distribution)) is None:
            return
        fit, quantity, points = self._fit, self._quantity, self._request.points
        assert quantity.bounds is not None
        bounds = quantity.bounds(self._distribution, points)
        chunks = self._chunks(len(lattice.sources), self._knots)
        nodes = NodeGradients.of(fit, self._rows, lattice, quantity.value, points, chunks)
        for some in self._chunks(len(self._rows), 0):
            gradients, sure = nodes.at_rows(some)
            _, errors, df = gradients.summary(fit, len(points))
            margins = errors * real(critical_value(alpha, df))
            values = real(self._estimates[some]).T
            low, high = (real(end).expand_as(values).flatten() for end in bounds)
            ends = bounded_interval(values.flatten(), margins.flatten(), low, high)
            yield some, ends.view(2, *values.shape), sure

    def _interval(self, chosen: np.ndarray, alpha: float) -> tuple[Tensor, Tensor]:
        """Return the two ends of the chosen rows' intervals, in either order."""
        distribution, points = self._distribution.take(whole(chosen)), self._request.points
        if distribution.support.steps and self._quantity is QUANTILE:
            return band_crossings(distribution, points, partial(self._hazard_band, chosen, alpha))
        if (
            distribution.curved_quantiles
            and self._quantity is QUANTILE
            and distribution.copies == 1
        ):
            of_point = partial(curved_interval, self._fit, self._rows.take(chosen), distribution)
            low, high = torch.cat([of_point(p[None], alpha) for p in points], 1)
            return low, high
        link = self._quantity.link
        if self._quantity is QUANTILE:
            link = partial(quantile_link, known=real(self._estimates[chosen]).T.reshape(1, -1))
        linked, margins = self._linked(chosen, alpha, link, points)
        low, high = linked - margins, linked + margins
        restore = self._quantity.restore
        return restore(distribution, low, points), restore(distribution, high, points)

    def _hazard_band(
        self, chosen: np.ndarray, alpha: float, y: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the cumulative hazard at these times, and the ends of its confidence interval."""
        quantity, distribution = QUANTITIES["cumhazard"], self._distribution.take(whole(chosen))
        linked, margins = self._linked(chosen, alpha, quantity.link, y)
        restored = partial(quantity.restore, distribution)
        return restored(linked, y), restored(linked - margins, y), restored(linked + margins, y)

    def _linked(
        self, chosen: np.ndarray, alpha: float, link: Evaluate, points: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return a quantity on its link scale and its margin of error, as (points, rows)."""
        rows = self._rows.take(chosen)
        if self._request.which == "location":
            fit = self._fit
            shift = _uncentring(fit, "location")[1] / fit.predictors["location"].unit
            found = RowGradients.of(fit, rows, 1, lambda c: c.location[0])
            found.slopes.add_(shift)
            _, standard_errors, df = found.summary(fit, 1)
            margins = standard_errors * real(critical_value(alpha, df))
            return real(self._estimates[chosen]).T, margins * abs(fit.predictors["location"].unit)

        def of_pairs(pairs: PredictiveDistribution) -> Tensor:
            if self._given is not None:
                pairs = LeftTruncated.of(pairs, self._given[:, chosen].repeat(1, len(points)))
            return link(pairs, points.expand(-1, len(rows)).reshape(1, -1))

        found = RowGradients.of(self._fit, rows, len(points), of_pairs)
        linked, standard_errors, df = found.summary(self._fit, len(points))
        margins = standard_errors * real(critical_value(alpha, df))
        # At a bound of its range the quantity is certain.
        return linked, margins.masked_fill(linked.isinf(), 0.0)


def rows_to_predict(fitted: FittedModel, newdata: Any, marginal: bool) -> Dataset:
    """Encode ``newdata``, or else return the training rows. ``marginal`` makes all groups new."""
    if newdata is None:
        sample = fitted.sample
        return fitted.encoder.in_new_groups(sample.frame) if marginal else sample.rows
    rows = fitted.encoder.in_new_groups(newdata) if marginal else fitted.encoder.encode(newdata)
    warn_of_distant_rows(fitted, rows)
    return rows


def predict(
    fitted: FittedModel,
    newdata: Any,
    request: Request,
    uncertainty: bool,
    given: Any,
    marginal: bool,
) -> Prediction:
    """Return the prediction for the arguments of ``results.predict``, and issue its warnings."""
    encoder, which, rows = fitted.encoder, request.which, rows_to_predict(fitted, newdata, marginal)
    check_predictions(len(rows.index), len(request.points))
    is_parameter, model, start = which in encoder.parts, fitted, None
    if is_parameter or (request.names_cause and which != "incidence"):
        model = list(fitted.parts.values())[request.cause]
    if is_parameter and not parameters_of(encoder.model)[which].is_share:
        model = replace(model, new_groups_at_mean=True)
    if given is not None:
        frame = fitted.sample.frame if newdata is None else as_frame(newdata)
        rows, start = _known_to_exceed(encoder, frame, rows, given, which)
    if not is_parameter and (uncertainty or which != encoder.model.additive_in):
        model.warn_of_new_groups(rows, uncertainty)
    distribution = model.distribution(rows, uncertainty and not is_parameter)
    if encoder.formula.response.kind == "surv" or distribution.support.steps:
        checks = Extrapolation(distribution, fitted.open_ends)
        if not is_parameter and which not in ("mean", "median", "quantile"):
            checks.warn_of_late_times("at", request.points)
        if start is not None:
            checks.warn_of_late_times("given", start)
    if start is not None:
        distribution = _truncated(distribution, start, rows)
    prediction = Prediction(model.for_prediction, rows, request, distribution, start)
    checks = Extrapolation(distribution, fitted.open_ends)
    if which == "mean":
        checks.warn_of_means(prediction._estimates[:, 0])
    elif which in ("median", "quantile") and not encoder.response_levels:
        checks.warn_of_quantiles(which, prediction._estimates)
    return prediction


def _known_to_exceed(
    encoder: Encoder, frame: pd.DataFrame, rows: Dataset, given: Any, which: str
) -> tuple[Dataset, Tensor]:
    """Return the rows that have a value of ``given``, and those values as (1, rows)."""
    if which in (*encoder.parts, "proportion"):
        raise ValueError(f"The {which} does not depend on given=. Leave one of them out.")
    if not family_of(encoder.model).has_full_distribution():
        if not encoder.censored:
            raise ValueError(f"given= needs a cdf, which {encoder.model.name} does not have.")
        raise ValueError(
            f"given= needs the probability of no event of any cause, which {encoder.model.name} "
            "does not model. Fit a hazard for each cause, with coxph or cox."
        )
    if isinstance(given, str) and has_column(frame, given):
        given = raw_column(frame, given)
    elif isinstance(given, str) and not encoder.response_levels:
        raise DataError(f"given= takes a number or a column. {not_found(frame, given)}")
    if isinstance(given, pd.Series) and not given.index.equals(frame.index):
        raise DataError("given= is a Series whose index is not that of the rows. Make it a column.")
    if np.ndim(given) and len(given) != len(frame):
        raise DataError(f"given= has {len(given):,} values for {len(frame):,} rows.")
    series = pd.Series(given).reset_index(drop=True)
    values, known = np.full(len(series), np.nan), series.notna().to_numpy()
    if known.any():
        values[known] = encoder.response_values(series[known], "given")
    start = np.broadcast_to(values, len(frame))[rows.kept]
    return rows.take(np.flatnonzero(~np.isnan(start))), real(start[~np.isnan(start)])[None]


def _truncated(
    distribution: PredictiveDistribution, start: Tensor, rows: Dataset
) -> PredictiveDistribution:
    """Return the distributions conditional on exceeding ``start``, which must be possible."""
    impossible = np.zeros(len(rows.index), dtype=bool)
    for chunk in row_chunks(distribution, 1):
        impossible[rows.kept[chunk]] = distribution.take(chunk).logsf(start[:, chunk])[0] < -700
    refuse_rows(rows.index, impossible, "The fit leaves no chance of exceeding given=")
    return LeftTruncated.of(distribution, start)
