"""Choosing the `Scaling` of a series, by quick autoregressions of each candidate."""

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np

from drift_formula.data.dataset import Dataset
from drift_formula.data.encoder import Encoder
from drift_formula.data.history import History
from drift_formula.data.scaling import NONZERO, Scaling
from drift_formula.exceptions import DataWarning, warn
from drift_formula.formula.spec import lag_terms

# The powers of the recent size of the values and of their changes that are tried as a divisor.
_POWERS = ((0.0, 0.0), (1.0, 0.0), (0.0, 1.0), (0.5, 0.5), (0.5, 0.0), (0.0, 0.5))
# The log-likelihood by which a fixed mean must beat a recent one. It is half the square of the 5%
# critical value of the Dickey-Fuller test, whose null hypothesis is that there is no fixed mean.
_FIXED_MEAN = 2.86**2 / 2
_ANY_DIVISOR = 2.58**2 / 2  # and a divisor must beat none, in a 5% test that allows for five
# The log-likelihood per row that a positive series without a fixed mean pays for a divisor that
# grows in proportion to it. That is 5% in width now, against far too little once it has grown.
_INSURANCE = 0.05
_UNEQUAL = 0.2  # a loss of log-likelihood per row, as when half the sigmas are 2.5 times the rest
# The log-likelihood per row by which a transformation of the raw values must beat a scaling. It
# cannot follow a series beyond its range, and on growing series it gains up to half as much.
_FIXED_LEVELS = 0.2
_PIECES = 8  # of that transformation, which is linear between quantiles
_ROWS, _LAGS = 5000, 60  # the most that a candidate is fitted to
_ROUNDS = 8  # of reweighting, for the chosen one


def with_scaling(
    encoder: Encoder, rows: Dataset, history: History, quiet: bool
) -> tuple[Encoder, Dataset]:
    """Return the encoder and the rows with the scaling that a lagged response needs, if any."""
    response, model, location = encoder.formula.response, encoder.model, encoder.formula.location
    way = model.scales_series(several := encoder.series is not None)
    counts = model.outcome == "count"
    scaling = Scaling(response.arguments[0], encoder.longest_window, way == "by logs", counts)
    labels = scaling.labels(lag_terms(location.special))
    # An offset, or an effect that varies along the response, is in the response's own units.
    in_units = any(s.traits.varies or s.traits.enters == "offset" for s in location.special)
    checked = several and model.outcome == "real" and len(encoder.formula.parts) == 1 and not quiet
    if response.kind != "plain" or not labels or not (way or checked):
        return encoder, rows
    if in_units and not scaling.logarithmic:
        return encoder, rows
    measured, sums = history.measured(rows, encoder.lag_terms, scaling)
    scaling = scaling.with_floor(sums)
    usable = ~history.breaks(scaling).unfolding(history.places[rows.kept])
    if not scaling.logarithmic:
        running = usable & (sums[NONZERO] > 0)
        pilot = _Pilot.of(measured, labels, sums, running)
        scaling, gain = pilot.choose(scaling)
        if not way and gain > _UNEQUAL:
            warn(
                f"The series differ greatly in their spread, and {model.name} gives them all the "
                "same. Use the model drift, which scales each by its recent values.",
                DataWarning,
            )
        if not (way and scaling.changes_anything) or (not several and pilot.rests(scaling)):
            return encoder, rows
        terms = tuple(label for label in labels if label in location.labels)
        scaling = replace(pilot.with_slopes(scaling), terms=terms)
        usable = running if any(scaling.powers) else usable  # zeros give no divisor
    if 0 < usable.sum() < len(rows):
        measured, sums = measured.take(usable), sums[:, usable]
    return replace(encoder, scaling=scaling), scaling.applied(measured, encoder.lag_terms, sums)


def _laplace(residuals: np.ndarray) -> float:
    return -len(residuals) * math.log(np.abs(residuals).mean() + 1e-300)


class _Pilot(NamedTuple):
    """Some rows' responses, lags by label, other columns of the location, and window sums."""

    y: np.ndarray
    lags: dict[str, np.ndarray]
    others: np.ndarray
    sums: np.ndarray

    @classmethod
    def of(cls, rows: Dataset, labels: list[str], sums: np.ndarray, usable: np.ndarray) -> "_Pilot":
        """Sample the usable rows, without constant stretches, whose likelihood is unbounded."""
        moving = usable & (rows.numbers(labels[0])[:, :2] != rows.outcomes.value[:, None]).any(1)
        chosen = np.flatnonzero(moving | (moving.sum() < 2))
        chosen = np.random.default_rng(0).permutation(chosen)[: 4 * _ROWS]
        rows, sums = rows.take(chosen), sums[:, chosen]
        blocks = rows.linear["location"]
        linear = [block.dense() for block in blocks if block.numeric or len(block.names) <= _LAGS]
        numbers = [x for x in rows.variables.values() if isinstance(x, np.ndarray) and x.ndim == 1]
        others = np.column_stack([np.ones(len(rows)), *linear, *numbers])[:, : len(rows) // 4 + 1]
        lags = {label: rows.numbers(label) for label in labels}
        return cls(rows.outcomes.value, lags, np.nan_to_num(others), sums)

    def _regression(self, scaling: Scaling, rows: int, lags: int) -> tuple[np.ndarray, ...]:
        """Return the scaled response, its scaled lags and its divisor, in so many rows and lags."""
        sums = self.sums[:, :rows]
        frame, past = (
            np.asarray(scaling.frame(sums)),
            np.hstack([*self.lags.values()])[:rows, :lags],
        )
        scaled = scaling.scaled(np.column_stack([self.y[:rows], past]), sums, frame)
        return scaled[:, 0], scaled[:, 1:], frame[:, 1]

    def _score(self, scaling: Scaling) -> float:
        """Return the log-likelihood of a least-squares autoregression, with Laplace errors."""
        y, lags, divisor = self._regression(scaling, _ROWS, _LAGS)
        return _laplace(self._residuals(y, lags)) - np.log(divisor).sum()

    def _residuals(self, y: np.ndarray, lags: np.ndarray) -> np.ndarray:
        columns = np.hstack([lags[:, : len(self.y) // 4 + 1], self.others[:_ROWS]])
        columns /= np.abs(columns).max(0).clip(1e-300)
        return y - columns @ np.linalg.lstsq(columns, y)[0]

    def rests(self, scaling: Scaling) -> bool:
        """Return whether the series rests at fixed levels, as a machine does when it is off.

        A flow of the raw values learns those levels, and any scaling would blur them.
        """
        y, lags, _ = self._regression(replace(scaling, centred=False, powers=(0, 0)), _ROWS, _LAGS)
        knots = np.unique(np.quantile(y, np.linspace(0, 1, _PIECES + 1)))
        if len(knots) < 3:
            return False
        widths, counts = np.diff(knots), np.histogram(y, knots)[0]
        residuals = self._residuals(((y[:, None] - knots[:-1]) / widths).clip(0, 1), lags)
        products, rises = residuals.T @ residuals + 1e-12 * np.eye(len(widths)), widths / y.std()
        # Each piece's rise in turn maximises the normal likelihood, given the others.
        for piece in [*range(len(rises))] * 4 * _ROUNDS:
            own = products[piece, piece]
            rest = products[piece] @ rises - own * rises[piece]
            rises[piece] = (math.sqrt(rest**2 + 4 * own * counts[piece]) - rest) / (2 * own)
        slopes = (rises / widths).clip(1e-300)
        score = _laplace(residuals @ rises) + counts @ np.log(slopes) - len(rises)
        return bool(score - self._score(scaling) > _FIXED_LEVELS * len(y))

    def choose(self, scaling: Scaling) -> tuple[Scaling, float]:
        """Return the centring and divisor that suit the rows, and their gain per row."""
        each = [replace(scaling, centred=c, powers=p) for c, p in product((False, True), _POWERS)]
        scores, count = np.reshape([*map(self._score, each)], (2, -1)), min(len(self.y), _ROWS)
        best, degrees = scores.max(0).argmax(), np.sum(_POWERS, 1)
        centred = bool(scores[0, best] - scores[1, best] < _FIXED_MEAN)
        costs = _ANY_DIVISOR * (degrees > 0)
        if centred and self.y.min() >= 0:
            costs = (_ANY_DIVISOR + _INSURANCE * count) * (degrees < 1)
        chosen = int((scores[int(centred)] - costs).argmax())
        gain = float(scores[int(centred), chosen] - scores[0, 0]) / count
        return replace(scaling, centred=centred, powers=_POWERS[chosen]), gain

    def with_slopes(self, scaling: Scaling) -> Scaling:
        """Return the scaling with a robust ridge autoregression, by Huber's weights.

        The ridge is that of a prior under which the lags together could explain the response.
        """
        widths = [each.shape[1] for each in self.lags.values()]
        y, lags, _ = self._regression(scaling, len(self.y), sum(widths))
        others = self.others / np.abs(self.others).max(0).clip(1e-300)
        columns, weights, errors = np.hstack([lags, others]), np.ones(len(y)), y
        shares = np.where(np.arange(columns.shape[1]) < sum(widths), sum(widths), 1e-9)
        for _ in range(_ROUNDS):
            # The standard deviation of normal errors that have this mean size.
            sd = math.sqrt(math.pi / 2) * np.abs(errors - np.median(errors)).mean() + 1e-12
            weighted = columns.T * weights
            slopes = np.linalg.solve(weighted @ columns + np.diag(shares * sd**2), weighted @ y)
            errors = y - columns @ slopes
            weights = 1 / (np.abs(errors) / (1.345 * sd)).clip(min=1)
        each = np.split(slopes, np.cumsum(widths))
        return replace(scaling, slopes=dict(zip(self.lags, each, strict=False)), precision=1 / sd)
