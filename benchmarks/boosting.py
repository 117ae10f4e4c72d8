"""CatBoost's predictions for held-out rows, with each loss function that suits the outcome.

Each fit runs on one thread, has up to 1,000 trees and a learning rate of 0.06, and uses a fifth of
the training rows for early stopping.
"""

import time
from collections.abc import Iterator
from typing import NamedTuple

import catboost
import numpy as np
import pandas as pd
from scipy import special

PROBABILITIES = np.arange(1, 20) / 20
MULTI_QUANTILE = f"MultiQuantile:alpha={','.join(map(str, PROBABILITIES))}"


class Boosted(NamedTuple):
    """Predicted quantiles, probabilities or, for a censored outcome, scores that rise with time."""

    loss: str
    predictions: np.ndarray
    seconds: float


def _fit(loss: str, train: pd.DataFrame, y: np.ndarray, test: pd.DataFrame) -> Boosted:
    columns = [name for name in train if name not in ("y", "event")]
    factors = list(train[columns].select_dtypes(exclude="number"))
    train, test = (
        rows.astype(dict.fromkeys(factors, str)).fillna(dict.fromkeys(factors, "missing"))
        for rows in (train, test)
    )
    order = np.random.RandomState(0).permutation(len(train))
    judged, learnt = (
        catboost.Pool(train[columns].iloc[rows], y[rows], cat_features=factors)
        for rows in np.split(order, [len(train) // 5])
    )
    settings = {"iterations": 1000, "learning_rate": 0.06, "thread_count": 1}
    settings["allow_writing_files"] = False
    model, start = catboost.CatBoost(settings | {"loss_function": loss}), time.process_time()
    model.fit(learnt, eval_set=judged, early_stopping_rounds=50, verbose=False)
    seconds = time.process_time() - start
    return Boosted(loss.partition(":")[0], model.predict(test[columns]), seconds)


def boosted(kind: str, train: pd.DataFrame, test: pd.DataFrame) -> Iterator[Boosted]:
    """Yield a fit for each loss function. The first is the one whose time is compared with ours."""
    y = train["y"].to_numpy(float)
    if kind == "binary":
        found = _fit("Logloss", train, y, test)
        yield found._replace(predictions=special.expit(found.predictions))
    elif kind == "censored":
        found = _fit("Cox", train, np.where(train["event"], y, -y), test)
        yield found._replace(predictions=-found.predictions)
        bounds = np.stack([y, np.where(train["event"], y, -1)], 1) / np.median(y)
        yield _fit("SurvivalAft", train, np.where(bounds < 0, -1, bounds), test)
    else:
        for forward, back in [(np.asarray, np.asarray), (np.log, np.exp)][: 1 + (y.min() > 0)]:
            found = _fit(MULTI_QUANTILE, train, forward(y), test)
            yield found._replace(predictions=back(np.sort(found.predictions, 1)))
            found = _fit("RMSEWithUncertainty", train, forward(y), test)
            mean, log_sd = found.predictions.T[:, :, None]
            yield found._replace(
                predictions=back(mean + np.exp(log_sd) * special.ndtri(PROBABILITIES))
            )
