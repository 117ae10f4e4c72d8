"""The partial effects of a model and of its baselines, on one scale and with one sign."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import ndtri

from drift_formula.compare.baselines import Baseline, Scale, is_local
from drift_formula.compare.fitted import Effects
from drift_formula.compare.outcomes import ALPHA, response_of
from drift_formula.data import Encoder
from drift_formula.data.dataset import Dataset, Factor
from drift_formula.inference.views import TermView
from drift_formula.scoring.follow_up import FollowUp


@dataclass(frozen=True)
class TermOverlay:
    """Each model's ``effect`` and its ``lower`` and ``upper`` limit, at the rows of ``grid``."""

    view: TermView
    grid: pd.DataFrame
    effects: dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Overlay:
    """``factor`` is what the model's own effects were multiplied by."""

    encoder: Encoder
    scale: str = ""
    factor: float = 1.0
    terms: tuple[TermOverlay, ...] = ()


def overlay(
    results: Any, baselines: Sequence[Baseline], terms: str | Sequence[str] | None
) -> Overlay:
    sample = results._sample
    scale = next((baseline.scale for baseline in baselines if baseline.scale), None)
    shared = {} if scale is None or is_local(sample) else results._views
    views = {
        label: view
        for label, view in shared.items()
        if view.part == "location" and (view.mask is not None or view.kind == "lags")
    }
    labels = list(views) if terms is None else [terms] if isinstance(terms, str) else list(terms)
    if unknown := [label for label in labels if label not in views]:
        raise ValueError(
            f"There is no effect of {unknown[0]!r} to overlay. The terms that have one: "
            f"{', '.join(views) or 'none'}."
        )
    if scale is None or not labels:
        return Overlay(sample.encoder)
    factor = 1.0 if scale.is_of(sample) else _conversion(results, scale)
    fits = {row.name: row.fit(sample).effects for row in baselines if row.scale is scale}
    overlays = tuple(_term(results, views[label], factor, fits) for label in labels)
    return Overlay(sample.encoder, scale.name, factor, overlays)


def _conversion(results: Any, scale: Scale) -> float:
    """The slope of the baseline's additive quantity on the model's location, over its own rows.

    It is exact where the one is linear in the other, as the log hazard is in a Weibull model's
    location. What else shapes a row's distribution, its scale and its stratum, is held fixed.
    """
    rows, formula = results._sample.rows, results._encoder.formula
    middle = float(FollowUp.of(response_of(rows), rows.weights).quantiles(0.5))
    with np.errstate(divide="ignore"):
        target = scale.link(results.distribution(), middle)[rows.kept]
    location, sigma = (
        results.predict(which=which).to_numpy()[rows.kept] for which in ("location", "scale")
    )
    columns = [location, np.ones(len(rows)), np.log(sigma / sigma[0])]
    for name in (n for t in formula.location.special if t.kind == "strata" for n in t.arguments):
        stratum = rows.variables[name]
        assert isinstance(stratum, Factor)
        columns += [stratum.codes == level for level in range(len(stratum.levels))]
    usable = np.isfinite(target)
    weighted = (np.column_stack([*columns, target]) * np.sqrt(rows.weights)[:, None])[usable]
    return float(np.linalg.lstsq(weighted[:, :-1], weighted[:, -1], rcond=1e-10)[0][0])


def _term(
    results: Any, view: TermView, factor: float, fits: dict[str, Effects | None]
) -> TermOverlay:
    own = results.partial_effect(view.label)
    if view.kind == "lags":
        grid, lags = own[["lag"]], len(own)
        rows = Dataset(
            own.index, np.arange(lags), np.ones(lags), {view.label: np.eye(lags)}, {}, None
        )
    else:
        grid = view.grid(results._encoder)
        rows = results._encoder.encode_term("location", view.label, grid)
    effects = {
        "drift": _band(factor * own["effect"].to_numpy(), abs(factor) * own["se"].to_numpy())
    }
    for name, fit in fits.items():
        if fit is not None and any(block.label == view.label for block in fit.design.blocks):
            effects[name] = _band(*map(rows.spread, fit.of_term(view.label, rows)))
    return TermOverlay(view, grid, effects)


def _band(effect: np.ndarray, error: np.ndarray) -> pd.DataFrame:
    half = ndtri(1 - ALPHA / 2) * error
    return pd.DataFrame({"effect": effect, "lower": effect - half, "upper": effect + half})
