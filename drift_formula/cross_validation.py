"""Cross-validation of a formula."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import pandas as pd

from drift_formula.data import as_frame, learn, specify
from drift_formula.engine.device import torch_defaults
from drift_formula.evaluation.held_out import all_test_rows, evaluate_folds, make_folds, unit_column
from drift_formula.evaluation.model_scores import Scorer, by_fold, score_models
from drift_formula.evaluation.outcomes import outcome_of
from drift_formula.formula.models import ModelSpec
from drift_formula.groups import hide_from_dot
from drift_formula.model import model_of


@torch_defaults
def cross_validate(
    formula: str,
    data: Any,
    cv: Any = 10,
    *,
    family: str | ModelSpec | None = None,
    weights: str | None = None,
    time: str | None = None,
    series: str | None = None,
    context: Mapping[str, Any] | None = None,
    weight_type: str = "frequency",
    missing: str = "drop",
    groups: str | None = None,
    uncertainty: bool = False,
    at: Any = None,
    seed: int = 0,
    n_jobs: int | None = None,
    progress: bool | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Fit a formula on each fold's training rows, and score it on the fold's test rows.

    Everything except the coding of the response is estimated within each fold. A test row with a
    level that its training rows lack is left out and counted, with a warning. A fold that cannot be
    fitted has NaN scores, also with a warning.

    Parameters
    ----------
    formula, data, family, weights, time, series, context, weight_type, missing
        As for `drift`.
    cv : int, str, scikit-learn splitter or iterable of (train, test) positions, default 10
        A number gives random folds, stratified by event status or response level. With ``lags``
        it gives forward splits: the second half of the series is cut into that many blocks, and
        each is predicted one step ahead by a fit to all earlier data. A str names a column of fold
        labels, which ``.`` in the formula then leaves out.
    groups : str, optional
        A column whose rows stay together in a fold, such as a patient ID. ``.`` leaves it out.
        Start-stop rows need it, unless a random term or the folds of ``cv`` identify the subjects.
    uncertainty : bool, default False
        Whether predictions include the uncertainty of the estimates.
    at : float or duration, optional
        For survival times, the horizon of ``ibs``. By default the third quartile of follow-up.
    seed : int, default 0
        The random seed of the folds and of each fit.
    n_jobs : int, optional
        As in joblib, whose ``parallel_config`` chooses the backend.
    progress : bool, optional
        By default a bar appears once the work has taken a few seconds.
    **options
        Passed to ``fit``.

    Returns
    -------
    DataFrame
        A row per fold, and a column for each function of `drift_formula.scores` that applies.
        ``rows`` counts the observations that were scored, and ``left_out`` those with a new level.

    Examples
    --------
    >>> import numpy as np, pandas as pd
    >>> rng = np.random.default_rng(0)
    >>> data = pd.DataFrame({"x": rng.normal(size=300)})
    >>> data["y"] = data["x"] + rng.normal(size=300)
    >>> cross_validate("y | x ~ normal", data, cv=3)["rmse"].round().tolist()
    [1.0, 1.0, 1.0]
    """
    frame = as_frame(data)
    labels = [name for name in (cv, groups) if isinstance(name, str)]
    specification, _ = specify(
        formula,
        hide_from_dot(frame, labels),
        family,
        weights,
        time,
        context,
        weight_type,
        missing,
        series,
    )
    sample = learn(specification, frame)
    folds = make_folds(sample, cv, seed, unit_column(sample, [] if groups is None else [groups]))
    outcome = outcome_of(sample.encoder)
    scorer = Scorer.of(sample.encoder, outcome, all_test_rows(sample, folds), at)
    score = partial(score_models, scorer, (), uncertainty)
    options["seed"] = seed
    if options.get("cov_type") == "cluster":
        options["groups"] = groups
    scored = evaluate_folds(model_of, sample, options, folds, score, n_jobs, progress)
    table = by_fold(scored, outcome).droplevel("model").reindex(list(folds))
    return table.fillna({"rows": 0, "left_out": 0}).astype({"rows": int, "left_out": int})
