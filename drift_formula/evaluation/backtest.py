"""Scores of forecasts from rolling origins, beside those of the seasonal naive forecast."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from drift_formula.data import Sample
from drift_formula.data.future import Future, matched_rows, start_of
from drift_formula.data.history import History
from drift_formula.data.series import TimeAxis
from drift_formula.evaluation.held_out import score_all
from drift_formula.exceptions import DataError
from drift_formula.predict.forecasting import check_forecast, check_positive_integers, simulate

_INTERVAL = (0.1, 0.9)
_DAY = 86_400
# The natural cycles of each unit of time, in that unit and shortest first.
_CYCLES = {"second": (_DAY, 7 * _DAY), "day": (7, 364), "business day": (5, 260)}
_YEAR = (12,)  # of the units that are months
_USUAL_SEASONS = (1, 4, 7, 12, 24, 52)  # tried beside the model's lags, for times without a unit
_NAIVE_PATHS = 200  # quantiles of its past errors that stand for the naive distribution


def backtest(
    results: Any,
    steps: int,
    origins: int,
    season: int | None,
    paths: int,
    seed: int,
    n_jobs: int | None,
    progress: bool | None,
) -> pd.DataFrame:
    """Return the mean scores at each step. An origin that fails is left out, with a warning."""
    fitted = results.fitted_model
    sample, end = fitted.sample, start_of(fitted.encoder)
    check_forecast(fitted, steps, paths, end.count)
    check_positive_integers(origins=origins, season=1 if season is None else season)
    if sample.encoder.censored or sample.encoder.response_levels:
        raise ValueError(
            "backtest scores numbers. Use cross_validate for levels or censored times."
        )
    ranks = sample.encoder.time_ranks(sample.frame)
    cuts = _origins(np.unique(ranks[sample.rows.kept]), steps, origins)
    options = fitted.options | {"progress": False}
    run = _Run(type(results.model), sample, options, ranks, steps, paths, seed)
    season = season or _calendar_season(end.clock, cuts[0]) or run.best_season(cuts[0])
    tasks = {j: partial(run.scores, cut, season) for j, cut in enumerate(cuts, 1)}
    done = score_all(tasks, "origin", n_jobs, progress)
    table = pd.concat(done.values()).dropna().groupby("step").mean()
    table = table.reindex(pd.RangeIndex(1, steps + 1, name="step"))
    table.attrs["season"] = int(season)
    return table


def _origins(times: np.ndarray, steps: int, count: int) -> np.ndarray:
    """Return the rank of the last training time of each origin, given those of the usable rows."""
    last = times[-1] - steps
    room = last - times[len(times) // 3]
    if room < count - 1:
        raise DataError(
            f"{len(times):,} usable times are too few for {count} origin(s) and {steps} step(s), "
            "as a third of them must come before the first origin. Ask for fewer."
        )
    half = last - times[(len(times) - 1) // 2]
    return last - np.arange(count)[::-1] * int(np.clip(half // max(count - 1, 1), 1, steps))


def _calendar_season(clock: TimeAxis, times: int) -> int | None:
    """Return the steps in the shortest natural cycle, if so many times cover two of them."""
    cycles = _YEAR if "month" in clock.unit else _CYCLES.get(clock.unit, ())
    lengths = np.array((1.0,) if clock.unit == "number" else cycles) / clock.step
    found = (round(x) for x in lengths if 1.5 < x <= times / 2 and abs(x - round(x)) < 0.02 * x)
    return next(found, None)


@dataclass(frozen=True)
class _Run:
    """What all origins share. ``ranks`` has the rank of each row's time."""

    model_of: Any
    sample: Sample
    options: dict[str, Any]
    ranks: np.ndarray
    steps: int
    paths: int
    seed: int

    def _past(self, cut: int) -> pd.DataFrame:
        return self.sample.frame[(self.ranks >= 0) & (self.ranks <= cut)]

    def _responses(self, cut: int, reach: int) -> History:
        encoder = self.sample.encoder
        table, clock = encoder.table(self._past(cut), encoder.states), start_of(encoder).clock
        expressions = [encoder.formula.response.arguments[0], *start_of(encoder).values]
        return History.of(encoder, table, expressions, clock if encoder.time else None, reach)

    def _naive_lags(self, season: int) -> np.ndarray:
        """Return for each step how far back the value lies that the naive forecast repeats."""
        return season * (np.arange(self.steps) // season + 1)

    def best_season(self, cut: int) -> int:
        """Return the season whose naive forecast is best on the rows before the first origin."""
        lags = (spec.steps or (spec.lags or 1,) for spec in self.sample.encoder.lag_terms)
        seasons = sorted({x for x in (*_USUAL_SEASONS, *sum(lags, ())) if x <= max(cut / 2, 1)})
        y, *_ = self._responses(cut, seasons[-1] + self.steps).values.values()

        def error(season: int) -> float:
            errors = (pd.Series(y).diff(lag).abs().mean() for lag in self._naive_lags(season))
            return float(pd.Series([*errors]).mean())

        return min(seasons, key=error)

    def scores(self, cut: int, season: int) -> pd.DataFrame:
        """Return the scores of each series and step, from a fit to the rows up to ``cut``."""
        sample, steps, later = self.sample, self.steps, self.ranks > cut
        fitted = self.model_of(sample.on(self._past(cut))).fit(**self.options).fitted_model
        encoder, ahead = fitted.encoder, sample.frame[later]
        future = Future.of(encoder, start_of(encoder), ahead, steps, strict=False)
        simulated = simulate(fitted, future, self.paths, self.seed, False).to_numpy()
        observed = sample.rows.spread(sample.rows.outcomes.value)[later]
        y = np.append(observed, np.nan)[matched_rows(future.start, ahead, steps)]
        naive = self._naive(cut, season, future.start.names)
        table = pd.concat([_scores(simulated, y), _scores(naive, y).add_prefix("naive_")], axis=1)
        return table.assign(step=np.arange(len(y)) % steps + 1)

    def _naive(self, cut: int, season: int, names: pd.Index | None) -> np.ndarray:
        """Return paths for the naive forecast: its value plus the series' own errors at that lag.

        The errors are taken with either sign, so that the repeated value is the median.
        """
        lags, count = self._naive_lags(season), _NAIVE_PATHS
        history = self._responses(cut, lags[-1])
        (expression, y), *_ = history.values.items()
        end = history.end(season, self._past(cut).index, [*start_of(self.sample.encoder).values])
        timed, levels = history.places >= 0, (np.arange(count // 2) + 0.5) / (count // 2)
        places, codes, sizes = history.places[timed], history.codes[timed], {}
        for lag in np.unique(lags):
            past = pd.Series(np.abs(y[places] - y[places - lag]))
            sizes[lag] = past.groupby(codes).quantile(levels).unstack().to_numpy()
        errors = np.stack([np.hstack([-sizes[lag], sizes[lag]]) for lag in lags], 1)
        found = end.table(expression)[:, np.arange(self.steps) % season, None] + errors
        chosen = slice(None) if end.names is None or names is None else end.names.get_indexer(names)
        return found[chosen].reshape(-1, count)


def _scores(paths: np.ndarray, y: np.ndarray) -> pd.DataFrame:
    """Return the scores of each row's simulated values."""
    paths, count = np.sort(paths, 1), paths.shape[1]
    low, median, high = np.quantile(paths, [_INTERVAL[0], 0.5, _INTERVAL[1]], axis=1)
    # E|X - y| - E|X - X'| / 2, where the second is a sum over the order statistics.
    spread = paths @ (2 * np.arange(count) - count + 1) / (count * max(count - 1, 1))
    crps = np.abs(paths - y[:, None]).mean(1) - spread
    covered = (low <= y) & (y <= high)
    return pd.DataFrame({"crps": crps, "mae": np.abs(median - y), "coverage": covered * 1.0})
