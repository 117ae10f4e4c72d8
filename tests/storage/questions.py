"""What is asked of a saved model, through the public interface alone, and the form of an answer."""

from functools import partial
from operator import attrgetter

import numpy as np
import pandas as pd

ATTRIBUTES = "params bse pvalues nobs llf aic bic edf converged thresholds random_sd history"
ATTRIBUTES += " marginal_llf"
RESIDUALS = "quantile", "martingale", "cox_snell", "deviance", "score", "response"
# Long tables, such as the grid of a surface, are kept at this many evenly spread rows.
MOST_ROWS = 9


def widen(frame, start="2021-02-20"):
    """The frame with columns of every other kind, derived from its own. Series begin at `start`."""
    x, z, g, count = frame["x"], frame["z"], frame["g"], len(frame)
    days = pd.to_timedelta((400 * x).round(), unit="D")
    born = pd.Timestamp("2019-01-01") + days
    site = frame["site"].str[5:].astype(int)
    return frame.assign(
        **{"dose mg": 10 * z},
        born=born,
        born_text=born.dt.strftime("%Y-%m-%d"),
        ended=born + pd.to_timedelta((100 * frame["time"]).round() + 1, unit="D"),
        seen=(pd.Timestamp("2021-01-01", tz="UTC") + 100 * z * pd.Timedelta("1D"))
        .dt.round("s")
        .dt.tz_convert("Europe/Berlin"),
        quarter=born.dt.to_period("Q"),
        waited=pd.to_timedelta((48 * z).round(), unit="h"),
        flag=z > 1.5,
        code=g.map({"a": 10, "b": 20, "c": 30}),
        digits=z.round(3).astype(str),
        category=pd.Categorical(g, ["c", "a", "b"]),
        gappy=z.astype("Float64").mask(np.arange(count) % 20 == 3),
        status=np.where(frame["event"], "dead", "alive"),
        one_two=frame["event"] + 1,
        rating=np.digitize(frame["y"], [1, 2, 3]) * 2 + 1,
        open_lower=frame["y"].where(frame["y"] > 1).clip(upper=3),
        open_upper=frame["y"].where(frame["y"] < 3).clip(lower=1),
        rare=frame["event"] & (g != "c"),
        wave=np.sin(25 * x) + frame["y"] / 10,
        jump=frame["y"] + 6 * (x > 0.5),
        by_site=frame["y"] * np.exp(np.cos(site) / 2) + 2 * np.sin(site) + 3 * x * np.cos(2 * site),
        day=pd.date_range(start, periods=count, tz="Europe/Berlin"),
        hour=pd.date_range(start, periods=count, freq="h"),
        month=pd.period_range(start, periods=count, freq="M"),
        month_end=pd.date_range(start, periods=count, freq="ME"),
        workday=pd.bdate_range(start, periods=count),
        tick=np.arange(count) / 2,
    )


def new_rows(columns, as_frame):
    """Rows to predict, on labels of their own, and with a site that no fit has seen."""
    frame = widen(as_frame(columns), "2035-01-01")
    frame.loc[0, "site"] = "site 99"
    return frame.set_axis(frame.index + 100)


def as_answer(value):
    """A value as JSON: the labels of its rows, and its columns by name."""
    table = pd.DataFrame(value if np.ndim(value) else [value])
    if isinstance(value, pd.Series):
        table.columns = ["value"]
    length = len(table)
    table = table.iloc[np.unique(np.linspace(0, length - 1, min(length, MOST_ROWS)).astype(int))]
    columns = {str(name): _plain(column) for name, column in table.items()}
    return {"length": length, "index": [str(label) for label in table.index], "columns": columns}


def _plain(column):
    if pd.api.types.is_numeric_dtype(column):
        return [float(f"{value:.10g}") for value in column.to_numpy(float, na_value=np.nan)]
    return [str(value) for value in column]


def questions(results, rows, terms, at):
    """Calls by name. Each model answers only some, and some need the training rows.

    `terms` are the labels of the terms, and `at` values of the response.
    """
    calls = {name: partial(attrgetter(name), results) for name in ATTRIBUTES.split()}

    def ask(name, method, *arguments, then=lambda value: value, **options):
        calls[name] = lambda **more: then(getattr(results, method)(*arguments, **options, **more))

    def limits(prediction):
        return prediction.summary_frame(0.1).reset_index(drop=True)  # the labels are in `row`

    for method in "cov_params", "conf_int", "term_tests", "ratios", "check_proportionality":
        ask(method, method)
    for method in "importance", "concurvity", "random_cov", "random_effects":
        ask(method, method)
    for kind in "hazard", "odds", "time":
        ask(f"ratios {kind}", "ratios", kind)
    for term in terms:
        ask(f"effect {term}", "partial_effect", term)
    for term in terms[:1]:
        ask("effect at rows", "partial_effect", term, rows, reference=rows.iloc[[1]])
        ask("effect simultaneous", "partial_effect", term, simultaneous=True)
    for method in "predict", "loglikeobs", "log_score", "local_coefficients", "local_slopes":
        ask(method, method, rows)
        ask(f"training {method}", method)
    ask("limits", "get_prediction", rows, then=limits)
    kinds = {"location": None, "scale": None, "quantile": [0.2, 0.9], "survival": at, "hazard": at}
    for which, values in kinds.items():
        ask(f"limits {which}", "get_prediction", rows.iloc[2:5], which, values, then=limits)
    for which in "cdf", "density", "cumhazard":
        ask(f"predict {which}", "predict", rows, which, at)
    for name, cause in ("incidence", None), ("incidence of a cause", 1):
        ask(
            f"limits {name}", "get_prediction", rows[2:5], "incidence", at, cause=cause, then=limits
        )
    ask("limits rmst", "get_prediction", rows.iloc[2:5], "rmst", at[-1], then=limits)
    ask("predict given", "predict", rows, "survival", at[-1], given=at[0])
    ask("predict terms", "predict", rows, "terms")
    ask("predict marginal", "predict", rows, marginal=True)
    ask("average", "average", "cdf", at[0], newdata=rows)
    ask("uncertain cdf", "predict", rows, "cdf", at, uncertainty=True)
    ask("uncertain loglikeobs", "loglikeobs", rows, uncertainty=True)
    ask("distribution", "distribution", rows, then=_moments)
    for kind in RESIDUALS:
        ask(f"residuals {kind}", "residuals", kind, rows)
    for kind in "quantile", "martingale":
        ask(f"training residuals {kind}", "residuals", kind)
    for name, uncertainty in ("forecast", False), ("uncertain forecast", True):
        options = {"paths": 4, "uncertainty": uncertainty}
        ask(name, "forecast", 3, rows[["x", "z"]].head(3), then=attrgetter("paths"), **options)
    ask("forecast history", "forecast", 3, rows[["x", "z"]].head(3), then=_last_value)
    calls["training refit"] = lambda: results.model.fit().params
    calls["training ols"] = lambda: results.ols.bse
    return calls


def _last_value(forecast):
    """A file without rows keeps only as much history as its lags read."""
    return forecast.history.tail(1)


def _moments(law):
    return pd.DataFrame({"mean": law.mean(), "std": law.std(), "median": law.median()})
