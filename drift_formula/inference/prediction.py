"""Predictions, and their confidence limits by the delta method."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from drift_formula.data import Dataset, Encoder
from drift_formula.engine.device import on_cpu
from drift_formula.engine.layout import OWN, PARTS
from drift_formula.families.conditional import Conditional
from drift_formula.fitting.fit import Fit
from drift_formula.inference.coefficients import critical_value, origin
from drift_formula.inference.distribution import level_numbers, row_chunks
from drift_formula.inference.quantities import (
    QUANTILE,
    QUANTITIES,
    Quantity,
    Request,
    level_labels,
    mean_of,
)

_CELLS = 400_000  # pairs of a row and a point or a parameter in one step


def _uncentring(fit: Fit, part: str) -> tuple[float, Tensor]:
    """A learnt flow holds the location's centring. The scale keeps its reference point."""
    if part == "location" and fit.family.holds_intercept:
        return origin(fit, part)
    return fit.family.origin(part), torch.zeros_like(fit.theta)


def _predictor(fit: Fit, part: str) -> Quantity:
    constant, slopes = _uncentring(fit, part)
    shift, unit = constant + float(slopes @ fit.theta), fit.predictors[part].unit

    def link(conditional: Conditional, _: Tensor) -> Tensor:
        values = conditional.location if part == "location" else conditional.log_scale
        return shift + unit * values.mean(0)

    def restore(_: Conditional, linked: Tensor, at: Tensor) -> Tensor:
        return linked if part == "location" else linked.exp()

    return Quantity("", lambda c, at: restore(c, link(c, at), at), link, restore)


@on_cpu
@dataclass(frozen=True, eq=False, repr=False)
class Prediction:
    """Predictions with confidence limits, as ``results.get_prediction`` returns them.

    Examples
    --------
    >>> from drift_formula import drift
    >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
    >>> drift("y | x ~ normal", data).fit().get_prediction({"x": [1]}).summary_frame().round(2)
       row  at  estimate  lower  upper
    0    0 NaN       5.0   3.61   6.39
    """

    _fit: Fit
    _encoder: Encoder
    _rows: Dataset
    _request: Request
    _conditional: Conditional

    def __repr__(self) -> str:
        return f"<Prediction of the {self._request.which} for {len(self._rows.index):,} rows>"

    @property
    def _quantity(self) -> Quantity:
        which = self._request.which
        if which == "mean":
            return mean_of(level_numbers(self._encoder))
        return _predictor(self._fit, which) if which in PARTS else QUANTITIES[which]

    @property
    def _effort(self) -> int:
        """The points at which a row's flow is evaluated."""
        return 330 if self._request.which == "mean" else len(self._request.points)

    @cached_property
    def _estimates(self) -> np.ndarray:
        """(kept rows, points)."""
        conditional, points, quantity = self._conditional, self._request.points, self._quantity
        values = np.empty((len(conditional), len(points)))
        for rows in row_chunks(conditional, self._effort, quantity.takes != "values"):
            values[rows] = quantity.value(conditional.take(rows), points).T
        return values

    def _shown(self, values: np.ndarray) -> Any:
        """A column of all the caller's rows. The quantiles of levels are levels."""
        if self._quantity is not QUANTILE or not self._encoder.response_levels:
            return values
        labels = level_labels(self._encoder)
        found = pd.Categorical.from_codes(np.nan_to_num(values, nan=-1).astype(int), labels, True)
        return np.asarray(found) if labels.dtype.kind in "iuf" else found

    @property
    def predicted(self) -> pd.Series | pd.DataFrame:
        """The estimates, as ``predict`` returns them."""
        values, request, index = self._rows.spread(self._estimates), self._request, self._rows.index
        if request.labels is None:
            return pd.Series(self._shown(values[:, 0]), index, name=request.which)
        if self._quantity is QUANTILE and self._encoder.response_levels:
            frame = pd.DataFrame(dict(enumerate(map(self._shown, values.T))), index)
            return frame.set_axis(request.labels, axis="columns")
        return pd.DataFrame(values, index, request.labels)

    def summary_frame(self, alpha: float = 0.05) -> pd.DataFrame:
        """A line for each ``row`` and value ``at``, with ``estimate``, ``lower`` and ``upper``.

        The limits are pointwise, for the predicted quantity and not for a new response.
        """
        critical, estimates = critical_value(alpha), self._estimates
        limits = np.empty((2, *estimates.shape))
        size = _CELLS // max(len(self._fit.theta), 20 * self._effort) + 1
        for start in range(0, len(estimates), size):
            rows = slice(start, start + size)
            conditional = self._conditional.take(rows)
            linked, errors = self._linked(conditional, self._rows.take(rows))
            for side, sign in enumerate((-1, 1)):
                limits[side, rows] = self._quantity.restore(
                    conditional, linked + sign * critical * errors, self._request.points
                ).T
        # A falling link swaps the limits, and rounding must not put the estimate outside them.
        columns = {
            "estimate": estimates,
            "lower": np.minimum(limits.min(0), estimates),
            "upper": np.maximum(limits.max(0), estimates),
        }
        index, at = self._rows.index.to_flat_index(), self._request.at
        keys = {
            "row": index.repeat(len(at)),
            "at": at.take(np.tile(np.arange(len(at)), len(index))),
        }
        shown = {name: self._shown(self._rows.spread(v).ravel()) for name, v in columns.items()}
        return pd.DataFrame(keys | shown)

    def _linked(self, conditional: Conditional, rows: Dataset) -> tuple[Tensor, Tensor]:
        """The quantity on its link scale and its standard error, each (points, rows)."""
        fit, points, count = self._fit, self._request.points, len(conditional)
        # Each pair of a point and a row gets its own parameters, so one pass gives all gradients.
        pairs = conditional.take(torch.arange(count).repeat(len(points)))
        leaves = [pairs.location, pairs.log_scale, pairs.weights.expand(1, len(pairs), -1)]
        with torch.enable_grad():
            leaves = [leaf.clone().requires_grad_() for leaf in leaves]
            pairs = replace(pairs, location=leaves[0], log_scale=leaves[1], weights=leaves[2])
            linked = self._quantity.link(pairs, points.repeat_interleave(count)[None])
            gradients = torch.autograd.grad(linked.sum(), leaves, materialize_grads=True)
        linked = linked.detach().view(len(points), count)
        location, scale, weights = (
            g.detach().view(len(points), count, g.numel() // linked.numel()) for g in gradients
        )

        theta, covariance, own = fit.theta, fit.covariance, fit.layout.span(OWN)
        designs = [theta.new_zeros(count, len(theta)) for _ in PARTS]
        for design, part in zip(designs, PARTS, strict=True):
            design[:, fit.layout.span(part)] = fit.predictors[part].design(rows).dense()
        if self._request.which == "location":
            designs[0] += _uncentring(fit, "location")[1] / fit.predictors["location"].unit
        by_own = fit.family.own_gradient(rows, theta[own], weights)

        variance = (by_own @ covariance[own, own] * by_own).sum(2)
        for gradient, design in zip((location, scale), designs, strict=True):
            if design.any():
                spread = design @ covariance
                variance += 2 * gradient[..., 0] * (by_own * spread[:, own]).sum(2)
                for other, beside in zip((location, scale), designs, strict=True):
                    variance += (gradient * other)[..., 0] * (spread * beside).sum(1)
        # Outside the support the answer is certain.
        return linked, variance.clamp(min=0).sqrt().masked_fill(linked.isinf(), 0.0)
