"""The partial effects of a model and of its baselines, on one scale and with one sign."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.special import ndtri

from drift_formula.compare.baselines import Baseline
from drift_formula.compare.conversion import Conversion
from drift_formula.compare.fitted import Effects
from drift_formula.compare.outcomes import ALPHA
from drift_formula.data import Encoder
from drift_formula.data.dataset import Dataset
from drift_formula.inference.fitted_model import FittedModel
from drift_formula.inference.views import TermView


@dataclass(frozen=True)
class TermOverlay:
    """Each model's ``effect`` and its ``lower`` and ``upper`` limit, at the rows of ``grid``."""

    view: TermView
    grid: pd.DataFrame
    effects: dict[str, pd.DataFrame]


@dataclass(frozen=True)
class Overlay:
    """``converted`` says that the model's own effects are on another scale than this."""

    encoder: Encoder
    scale: str = ""
    converted: bool = False
    terms: tuple[TermOverlay, ...] = ()


def overlay(
    fitted: FittedModel, baselines: Sequence[Baseline], terms: str | Sequence[str] | None
) -> Overlay:
    sample = fitted.sample
    scale = next((baseline.scale for baseline in baselines if baseline.scale), None)
    shared = {} if scale is None or sample.encoder.model.local else fitted.views
    views = {
        label: view
        for label, view in shared.items()
        if view.part == "location" and (view.mask is not None or view.stepwise)
    }
    labels = list(views) if terms is None else [terms] if isinstance(terms, str) else list(terms)
    if unknown := [label for label in labels if label not in views]:
        raise ValueError(
            f"There is no effect of {unknown[0]!r} to overlay. The terms that have one: "
            f"{', '.join(views) or 'none'}."
        )
    if scale is None or not labels:
        return Overlay(sample.encoder)
    conversion = None if scale.is_of(sample) else Conversion.of(fitted, scale)
    fits = {row.name: row.fit(sample).effects for row in baselines if row.scale is scale}
    overlays = tuple(_term(fitted, views[label], conversion, fits) for label in labels)
    return Overlay(sample.encoder, scale.name, conversion is not None, overlays)


def _term(
    fitted: FittedModel,
    view: TermView,
    conversion: Conversion | None,
    fits: dict[str, Effects | None],
) -> TermOverlay:
    own = fitted.results.partial_effect(view.label)
    if view.stepwise:
        grid, lags = own[["lag"]], len(own)
        rows = Dataset(
            own.index, np.arange(lags), np.ones(lags), {view.label: np.eye(lags)}, {}, None
        )
    else:
        grid = view.grid(fitted.encoder)
        rows = fitted.encoder.encode_term("location", view.label, grid)
    if contrast := view.wants_reference(own):
        own = fitted.results.partial_effect(view.label, reference=grid[:1])
    band = _band(own["effect"].to_numpy(), own["se"].to_numpy())
    effects = {"drift": band if conversion is None else conversion.apply(fitted, view, band)}
    for name, fit in fits.items():
        if fit is not None and any(block.label == view.label for block in fit.design.blocks):
            effects[name] = _band(*map(rows.spread, fit.of_term(view.label, rows, contrast)))
    return TermOverlay(view, grid, effects)


def _band(effect: np.ndarray, error: np.ndarray) -> pd.DataFrame:
    half = ndtri(1 - ALPHA / 2) * error
    return pd.DataFrame({"effect": effect, "lower": effect - half, "upper": effect + half})
