"""``results.validate``: the discrimination and calibration of a model on held-out data."""

from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from drift_formula.data import Encoder
from drift_formula.data.columns import level_name
from drift_formula.data.response import find_cause
from drift_formula.data.table import as_frame, has_column
from drift_formula.engine.device import torch_defaults
from drift_formula.evaluation.held_out import cluster_codes, count_folds, make_folds, unit_column
from drift_formula.evaluation.outcomes import BINARY, SUCCESSES, SURVIVAL, outcome_of
from drift_formula.evaluation.scoring.standard_errors import INTERVAL_COLUMNS, Sampling
from drift_formula.evaluation.validation_measures import MEASURES, Measures
from drift_formula.evaluation.validation_predictions import (
    Predictions,
    Targets,
    across_folds,
    on_new_rows,
)
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.families.catalogue import family_of
from drift_formula.fitted.base import Results
from drift_formula.fitted.model import FittedModel
from drift_formula.inference.calibration_curve import CalibrationCurve
from drift_formula.inference.coefficients import critical_value

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from statsmodels.iolib.summary import Summary

FOLDS = 10
_WHY_NONE = {
    "concordance": "no fold has a pair of observations that can be compared",
    "auc": "no fold has both a case and a control",
    "calibration_slope": "the predictions do not vary, or they separate the responses",
}


@dataclass(frozen=True, eq=False, repr=False)
class Validation:
    """Discrimination and calibration on held-out rows, as ``results.validate`` returns them.

    Examples
    --------
    >>> from drift_formula import drift
    >>> from drift_formula.datasets import simulate_fire_calls
    >>> calls = simulate_fire_calls(2000)
    >>> results = drift("Surv(time, event) | district ~ weibull", calls[:1000]).fit()
    >>> list(results.validate(calls[1000:]).table.index[:5])
    ['concordance', 'auc', 'brier', 'calibration_slope', 'observed_expected']
    """

    _intervals: pd.DataFrame
    _curves: list[CalibrationCurve]
    _at: Any
    _names: list[str]
    _facts: list[tuple[str, str]]
    _notes: list[str]

    @property
    @torch_defaults
    def table(self) -> pd.DataFrame:
        """The ``estimate`` and confidence interval (``lower``, ``upper``) of each measure.

        If ``at`` was a list, the index has it as a second level.
        """
        return self._intervals.drop(columns="se")

    @property
    @torch_defaults
    def bse(self) -> pd.Series:
        """The standard error of each measure."""
        return self._intervals["se"].rename(None).copy()

    @property
    @torch_defaults
    def at(self) -> Any:
        """The points at which risks were evaluated: as given, or the median follow-up time."""
        return self._at

    @property
    @torch_defaults
    def calibration(self) -> pd.DataFrame:
        """The points of `plot`: ``predicted``, ``observed``, ``lower`` and ``upper``, by panel."""
        panels = [curve.groups.assign(panel=curve.of) for curve in self._curves]
        return pd.concat(panels).set_index("panel")

    @torch_defaults
    def plot(self, ax: Any = None) -> "Figure":
        """Plot observed against predicted values, in groups and as a smooth curve.

        There is a panel for each risk, for the mean, and for the quantiles, as they apply.
        """
        from drift_formula.plots.diagnostics import plot_calibration

        return plot_calibration(self._curves, ax)

    @torch_defaults
    def summary(self) -> "Summary":
        """Return a statsmodels ``Summary`` of the measures, with standard errors and notes."""
        from drift_formula.tables.summary_formats import make_summary

        table = self._intervals.set_axis(self._names).rename(columns={"se": "std err"})
        return make_summary("Validation", self._facts, [("", table)], self._notes)

    def __repr__(self) -> str:
        return self.summary().as_text()

    def _repr_html_(self) -> str:
        return self.summary().as_html()


def validate(
    results: Results,
    newdata: Any,
    at: Any,
    cause: Any,
    alpha: float,
    cv: Any,
    uncertainty: bool,
    seed: int,
    n_jobs: int | None,
    progress: bool | None,
) -> Validation:
    """Validate the results on ``newdata``, or else refitted on each fold of ``cv``."""
    fitted = results.fitted_model
    encoder, critical = fitted.encoder, critical_value(alpha)
    if not family_of(encoder.model).has_absolute_risk():
        raise ValueError(
            f"{encoder.model.name} conditions on the events in each set, so it predicts no "
            "probability that could be validated."
        )
    if not outcome_of(encoder).has_mean:
        fitted.family.require("mean", "means to validate")
    if at is not None and not outcome_of(encoder).has_cdf:
        fitted.family.require("cdf", "probabilities to validate with at=")
    if at is not None and outcome_of(encoder) in (BINARY, SUCCESSES):
        raise ValueError("A binary response has one event, so validate takes no at=.")
    targets_of = partial(
        Targets.of, encoder, at=at, uncertainty=uncertainty, cause=_cause(encoder, cause)
    )
    groups = next(iter(fitted.cluster_columns), None)
    if newdata is None:
        frame = fitted.sample.frame
        groups = unit_column(fitted.sample, fitted.cluster_columns)
        folds = make_folds(
            fitted.sample,
            FOLDS if cv is None else cv,
            seed,
            groups,
            fitted.options.get("strata"),
        )
        held = across_folds(results, folds, targets_of, n_jobs, progress)
        source = count_folds(len(held.folds), fitted.sample)
    elif cv is not None:
        raise DataError("Give held-out rows in newdata or folds in cv, not both.")
    else:
        frame = as_frame(newdata)
        held = on_new_rows(results, frame, targets_of)
        source = "new data"

    if at is None and len(held.targets.points):
        at = float(held.targets.points[0])
    given = [] if at is None else list(at) if np.ndim(at) else [at]
    labels = [f"{v:g}" if isinstance(v, float) else level_name(v) for v in given]
    sampling, units = _sampling(fitted, frame, held, groups, critical)
    counted = None
    if held.targets.cause is not None:
        place = (encoder.coding.causes or ()).index(held.targets.cause) + 1
        counted = np.asarray(held.rows.outcomes.cause) == place
    found = Measures(held, sampling, type(results.model), fitted.measured, labels, counted)
    found.gather(encoder.model.parameters[0].link.name)
    keys = sorted(found.rows, key=lambda key: (MEASURES.index(key[0]), key[1]))
    for name in dict.fromkeys(key[0] for key in keys if np.isnan(found.rows[key][0])):
        found.notes.append(f"There is no {name}: {_WHY_NONE.get(name, 'a prediction is NaN')}.")
        warn(found.notes[-1], DataWarning)

    index = pd.Index([name for name, _ in keys], name="measure")
    if np.ndim(at) or index.has_duplicates:
        points = [given[point] if point >= 0 else np.nan for _, point in keys]
        index = pd.MultiIndex.from_arrays([index, points], names=["measure", "at"])
    rows = held.rows.take(np.unique(held.rows.kept, return_index=True)[1])
    facts = [
        ("Formula", encoder.formula.text),
        ("Held out", source),
        ("Rows scored", f"{len(rows):,}"),
        ("Rows left out", f"{held.left_out:,}"),
    ]
    if found.counted is not None:
        name, events = f"Events of cause {held.targets.cause}", held.rows.kept[found.counted]
        facts.append((name, f"{len(np.unique(events)):,}"))
    elif held.targets.outcome == SURVIVAL:
        facts.append(("Events", f"{np.count_nonzero(np.isfinite(rows.outcomes.upper)):,}"))
    level = (
        f"The {100 * (1 - alpha):g}% confidence intervals treat the fitted model as fixed and "
        f"{units} as independent."
    )
    return Validation(
        pd.DataFrame([found.rows[key] for key in keys], index, INTERVAL_COLUMNS),
        found.curves,
        at,
        [f"{name} at {labels[point]}" if point >= 0 else name for name, point in keys],
        facts,
        [*found.notes, level],
    )


def _cause(encoder: Encoder, cause: Any) -> str | None:
    if encoder.causes:
        return encoder.causes[find_cause(cause, encoder.causes, "cause=")]
    if cause is not None:
        raise ValueError("Only the response Causes(time, status) has a cause= to validate.")
    return None


def _sampling(
    fitted: FittedModel, frame: pd.DataFrame, held: Predictions, groups: str | None, critical: float
) -> tuple[Sampling, str]:
    """Return the independent sampling units, and a description of them."""
    rows = held.rows
    if groups is None or not has_column(frame, groups):
        # A sampled row is one unit, whatever its weight.
        return Sampling(
            rows.weights, rows.kept, fitted.encoder.sampled, critical
        ), "the observations"
    clusters = cluster_codes(frame, groups, fitted.options.get("strata"))[rows.kept]
    if missing := np.count_nonzero(clusters < 0):
        raise DataError(f"The cluster column {groups!r} is missing in {missing:,} held-out row(s).")
    return Sampling(rows.weights, clusters, True, critical), f"the clusters of {groups}"
