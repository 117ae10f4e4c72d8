"""A model's effects on a baseline's scale, where its own scale is another."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import logit

from drift_formula.evaluation.scoring.survival import FollowUp
from drift_formula.fitted.base import Results
from drift_formula.fitted.views import TermView

MOST_ROWS = 5_000
KNOTS = 8
POINTS = 200


@dataclass(frozen=True)
class Conversion:
    """The baseline's quantity, such as the mean, as a broken line in the model's location.

    It is fitted to the model's predictions for the training rows in ``frame``, and is exact where
    the one is linear in the other, as the log hazard is in a Weibull model's location.
    """

    frame: pd.DataFrame
    weights: np.ndarray
    location: np.ndarray
    knots: np.ndarray
    slopes: np.ndarray

    @classmethod
    def of(cls, results: Results, scale: str) -> "Conversion":
        fitted = results.fitted_model
        rows = fitted.sample.rows
        some = np.random.default_rng(0).permutation(len(rows))[:MOST_ROWS]
        kept, weights = rows.kept[some], rows.weights[some]
        target = _quantity(results, scale)[kept]
        location = results.predict(which="location").to_numpy()[kept]
        knots = np.unique(np.quantile(location, np.linspace(0, 1, KNOTS + 2), method="lower"))[1:-1]
        held = [column[some] for column in _held_fixed(results)]
        table = np.column_stack([*held, _hinges(location, knots), target])
        table = (table * np.sqrt(weights)[:, None])[np.isfinite(target)]
        bent, bent_error = _least_squares(table[:, :-1], table[:, -1])
        line, line_error = _least_squares(table[:, : len(held) + 1], table[:, -1])
        # By BIC. What else shapes the rows, such as joint(), is noise that the bends would follow.
        if bent_error * len(table) ** (len(knots) / len(table)) < line_error:
            slopes = bent[len(held) :]
        else:
            knots, slopes = knots[:0], line[-1:]
        return cls(fitted.sample.frame.iloc[kept], weights, location, knots, slopes)

    def apply(self, results: Results, view: TermView, band: np.ndarray) -> np.ndarray:
        """The mean of the quantity over the rows, were this term's effect each value in ``band``.

        The result is 0 where the effect has a reference level, and otherwise has mean 0. A varying
        coefficient is multiplied by the quantity's mean slope.
        """
        if view.coefficient is not None:
            past = self.location[:, None] > np.append(-np.inf, self.knots)
            effect, *limits = band.T * np.average(past @ self.slopes, weights=self.weights)
            return np.column_stack([effect, *np.sort(limits, axis=0)])
        own = np.zeros(len(self.frame))
        if not view.stepwise:
            effects = results.partial_effect(view.label, self.frame)
            own = effects["effect"].fillna(0).to_numpy()
        values = np.concatenate([band.ravel(), own, [0.0]])
        shifts = np.unique(np.nanquantile(values, np.linspace(0, 1, POINTS)))
        rest, shares = self.location - own, self.weights / self.weights.sum()
        means = [shares @ _hinges(rest + shift, self.knots) @ self.slopes for shift in shifts]
        has_reference = (band[:, 1] == band[:, 2]).any()
        origin = shares @ np.interp(own * (not has_reference), shifts, means)
        effect, *limits = np.interp(band, shifts, means).T - origin
        return np.column_stack([effect, *np.sort(limits, axis=0)])


@np.errstate(divide="ignore")
def _quantity(results: Results, scale: str) -> np.ndarray:
    """What a baseline's terms add up to, by the model. Odds and hazards are at the median."""
    rows, law = results.fitted_model.sample.rows, results.distribution()
    middle = float(FollowUp.of(rows.outcomes, rows.weights).quantiles(0.5))
    if scale == "log hazard":
        return np.log(-law.logsf(middle))
    if scale != "log odds":
        return law.mean() if scale == "mean" else np.log(law.mean())
    if law.levels is None:
        return logit(results.predict().to_numpy())  # of a success in one trial
    cut = law.levels[max(int(middle) - 1, 0)]
    return law.logsf(cut) - law.logcdf(cut)


def _hinges(x: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.column_stack([x, np.maximum(x[:, None] - knots, 0)])


def _least_squares(x: np.ndarray, y: np.ndarray) -> tuple[np.ndarray, float]:
    coefficients = np.linalg.lstsq(x, y, rcond=1e-10)[0]
    return coefficients, float(np.sum((y - x @ coefficients) ** 2))


def _held_fixed(results: Results) -> list[np.ndarray]:
    """A constant, the strata, and the scale unless it moves with the location's own columns."""
    fitted = results.fitted_model
    rows, views = fitted.sample.rows, fitted.views().values()
    columns = [np.ones(len(rows))]
    location = {column.name for view in views if view.part == "location" for column in view.columns}
    scale = {column.name for view in views if view.part == "scale" for column in view.columns}
    if fitted.encoder.formula.part("scale").labels and location.isdisjoint(scale):
        columns.append(np.log(results.predict(which="scale").to_numpy()[rows.kept]))
    for stratum in map(rows.factor, fitted.encoder.formula.location.strata):
        columns += [stratum.codes == level for level in range(len(stratum.levels))]
    return columns
