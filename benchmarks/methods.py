"""The CPU time of the fit and of every public method of the results, with the worst cells first.

python benchmarks/methods.py [MODEL ...] [--calls PATTERN] [--rows N ...] [--grow WHAT] [--again]

All rows are simulated. Each call runs on one thread in a fork of the process that fitted the model,
so it finds nothing that another call has cached. A run resumes from the cells that it has saved.
"""

import argparse
import cProfile
import inspect
import json
import multiprocessing
import pstats
import re
import signal
import tempfile
import time
import warnings
from collections.abc import Callable
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import common
import matplotlib
import numpy as np
import pandas as pd
import torch

from drift_formula import DriftResults, LoairResults, drift
from drift_formula.formula.models import MODELS

TARGET = 2.0  # CPU seconds at 20,000 rows
TERMS = "nb(x) + z + g + a"


class Size(NamedTuple):
    rows: int
    levels: int = 8
    groups: int = 200
    causes: int = 2
    columns: int = 0


GROWTH = {"levels": (80, 800), "groups": (200, 2_000), "causes": (2, 4), "columns": (20, 200)}


def simulate(size: Size, seed: int = 0) -> pd.DataFrame:
    """Rows with every kind of response. Every event has a time of its own."""
    rng, n = np.random.default_rng(seed), size.rows
    x, z, noise = rng.normal(size=(3, n))
    a, g, group = (rng.integers(count, size=n) for count in (2, size.levels, size.groups))
    effect = np.sin(x) / 2 + 0.3 * (z + a) + np.cos(g) / 5 + np.cos(7 * group) / 2
    chance = 1 / (1 + np.exp(-effect))
    share = rng.beta(5 * chance, 5 * (1 - chance)).clip(1e-6, 1 - 1e-6)
    event, censoring = rng.exponential(np.exp(-effect)), rng.exponential(2, n)
    count = rng.negative_binomial(3, 3 / (3 + np.exp(effect + 1)))
    columns = {
        "x": x,
        "z": z,
        "a": a,
        "g": pd.Categorical.from_codes(g, [f"level {j}" for j in range(size.levels)]),
        "group": group,
        "matched": np.arange(n) // 4,
        "series": np.arange(n) // 100,
        "day": np.arange(n) % 100,
        "real": effect + noise * rng.uniform(0.5, 1.5, n),
        "positive": rng.gamma(3, np.exp(effect)),
        "amount": rng.gamma(count, 1),
        "count": count,
        "binary": 1 * (rng.random(n) < chance),
        "ordinal": np.digitize(effect + noise, [-1, 0, 0.5, 1.5]),
        "share": share,
        "successes": rng.binomial(10, share),
        "trials": 10,
        "time": np.minimum(event, censoring),
        "event": 1 * (event <= censoring),
        "status": (event <= censoring) * rng.integers(1, size.causes + 1, n),
    }
    return pd.DataFrame(columns | {f"c{j}": rng.normal(size=n) for j in range(size.columns)})


def formula_of(name: str) -> str:
    """The usual terms, with a response that suits a row of the table of models."""
    model = MODELS[name]
    if model.accepts.one_cause:
        return f"Causes(time, status) | {TERMS} ~ {name}(cause=1)"
    if model.accepts.new_strata:
        return f"binary | {TERMS} + strata(matched) ~ {name}"
    own = {"tweedie": "amount", "beta": "share", "multinomial": "ordinal"}
    response = own.get(name, model.outcome)
    if model.accepts.censoring and response == "positive":
        response = "Surv(time, event)"
    elif model.accepts.trials and model.distribution is not None:
        response = "Binomial(successes, trials)"
    terms = TERMS.replace("nb(x)", "x") if model.adapts_coefficients else TERMS
    return f"{response} | {terms} ~ {name}"


FORMULAS = {name: formula_of(name) for name in MODELS} | {
    "inflated": f"count | {TERMS} ~ negbin(zero='inflated')",
    "hurdle": f"amount | {TERMS} ~ gamma(zero='hurdle')",
    "scale": f"real | {TERMS} | nb(z) ~ drift",
    "strata": f"Surv(time, event) | {TERMS} + strata(series) ~ coxph",
    "varying": f"Surv(time, event) | {TERMS.removesuffix('a')}varying(a) ~ cox",
    "causes-cox": f"Causes(time, status) | {TERMS} ~ cox",
    "causes-coxph": f"Causes(time, status) | {TERMS} ~ coxph",
    "mixed-normal": f"real | {TERMS} + (1 | group) ~ normal",
    "mixed-logit": f"binary | {TERMS} + (1 | group) ~ logit",
    "mixed-negbin": f"count | {TERMS} + (1 | group) ~ negbin",
    "mixed-coxph": f"Surv(time, event) | {TERMS} + (1 | group) ~ coxph",
    "deep": "real | deep(x, z) + g + a ~ drift",
    "joint": f"real | {TERMS} + joint(x, z) ~ drift",
    "series": f"real | {TERMS} + lags(real, 7) ~ drift",
    "deep-series": "real | deep(lags(real, 7)) + z + g + a ~ drift",
}


def fit(model: str, frame: pd.DataFrame, factor: str = " + g") -> Any:
    extra = "".join(f" + {name}" for name in frame.filter(regex=r"^c\d"))
    formula = FORMULAS[model].replace(" + g", extra + factor)
    panel = {"series": "series", "time": "day"} if "lags" in formula else {}
    return drift(formula, frame, **panel).fit(progress=False)


class Case(NamedTuple):
    """What a call needs: the results, new rows, a value of the response, and any cause."""

    model: str
    results: Any
    new: pd.DataFrame
    at: float
    cause: dict[str, int]
    restricted: Any = None

    @property
    def usual(self) -> dict[str, Any]:
        """The arguments that choose what an analyst would average."""
        if self.cause or self.model == "finegray":
            return {"which": "incidence", "at": self.at} | self.cause
        return {"which": "survival", "at": self.at} if "Surv" in FORMULAS[self.model] else {}

    def asking(self, which: str) -> dict[str, Any]:
        at = {"at": self.at} if which not in ("mean", "median") else {}
        return {"which": which} | at | (self.cause if which == "incidence" else {})


@lru_cache(1)
def case_of(model: str, size: Size) -> tuple[Case, float]:
    """Return the case and the seconds that its fit took."""
    frame, start = simulate(size), time.process_time()
    results = fit(model, frame)
    seconds, formula = time.process_time() - start, FORMULAS[model]
    cause = {"cause": 1} if model.startswith("causes") else {}
    at = 0.5 if formula.startswith("share") else 1
    return Case(model, results, simulate(size, 1), at, cause), seconds


def in_folder(method: Callable[[Path], Any], name: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        method(Path(folder, name))


def future(case: Case) -> pd.DataFrame:
    return case.new[case.new["day"] < 7].assign(day=lambda rows: rows["day"] + 100)


def members(kind: Callable[[Any], bool]) -> list[str]:
    found = (each for cls in (DriftResults, LoairResults) for each in inspect.getmembers(cls, kind))
    return sorted({name for name, _ in found if not name.startswith("_")})


def read_attributes(case: Case) -> None:
    for name in members(lambda member: not inspect.isfunction(member)):
        try:
            getattr(case.results, name)
        except (AttributeError, ValueError):
            continue


def called(method: str, case: Case) -> Any:
    return getattr(case.results, method)()


def predicted(which: str, uncertainty: bool, case: Case) -> Any:
    return case.results.predict(case.new, **case.asking(which), uncertainty=uncertainty)


def intervals(which: str, case: Case) -> Any:
    return case.results.get_prediction(case.new, **case.asking(which)).summary_frame()


def residuals(kind: str, case: Case) -> Any:
    return case.results.residuals(kind)


WHICH = "mean", "median", "cdf", "hazard", "rmst", "incidence"
# A method that is not named below is called without arguments, so a new one is timed or fails.
CALLS: dict[str, Callable[[Case], Any]] = {
    name: partial(called, name) for name in members(inspect.isfunction)
} | {
    "attributes": read_attributes,
    "average": lambda c: c.results.average(**c.usual, by="g"),
    "average rmst": lambda c: c.results.average("rmst", c.at, set={"a": [0, 1]}),
    "average median": lambda c: c.results.average("median", set={"a": [0, 1]}),
    "backtest": lambda c: c.results.backtest(7, origins=1),
    "compare": lambda c: c.results.compare(test=c.new, progress=False),
    "compare_lr_test": lambda c: c.results.compare_lr_test(c.restricted),
    "contrast": lambda c: c.results.contrast("g", **c.usual),
    "contrast slope": lambda c: c.results.contrast("x", **c.usual),
    "distribution": lambda c: c.results.distribution(c.new).rvs(),
    "forecast": lambda c: c.results.forecast(7, future(c)),
    "get_prediction": lambda c: c.results.get_prediction(c.new, **c.usual).summary_frame(),
    "log_score uncertainty": lambda c: c.results.log_score(c.new, uncertainty=True),
    "partial_effect": lambda c: c.results.partial_effect("g", simultaneous=True),
    "plot_average": lambda c: c.results.plot_average(set={"a": [0, 1]}),
    "predict": lambda c: c.results.predict(c.new, **c.usual),
    "predict terms": lambda c: c.results.predict(c.new, "terms", **c.cause),
    "report": lambda c: in_folder(c.results.report, "report.html"),
    "save": lambda c: in_folder(c.results.save, "model.drift"),
    "summary": lambda c: str(c.results.summary()),
    "t_test": lambda c: c.results.t_test(np.eye(len(c.results.params))[-1:]),
    "validate": lambda c: c.results.validate(c.new, **c.cause),
    "wald_test": lambda c: c.results.wald_test(np.eye(len(c.results.params))[-2:]),
}
CALLS |= {f"predict {which}": partial(predicted, which, False) for which in WHICH[:2]}
CALLS |= {f"predict {which} uncertainty": partial(predicted, which, True) for which in WHICH}
CALLS |= {f"get_prediction {which}": partial(intervals, which) for which in WHICH}
CALLS |= {f"residuals {kind}": partial(residuals, kind) for kind in ("deviance", "schoenfeld")}
REFITTING = "fit", "backtest", "compare"


class OutOfTime(BaseException):
    """Not an `Exception`, so that nothing in the package catches it."""


def interrupt(*_: object) -> None:
    raise OutOfTime


def time_call(call: str, case: Case, limit: float, profile: bool, reply: Any) -> None:
    signal.signal(signal.SIGPROF, interrupt)
    signal.setitimer(signal.ITIMER_PROF, limit)
    profiler, outcome, start = cProfile.Profile(time.process_time), "", time.process_time()
    try:
        profiler.runcall(CALLS[call], case) if profile else CALLS[call](case)
    except OutOfTime:
        outcome = "stopped"
    except Exception as error:
        # LoAIR's methods take fewer arguments.
        fewer = TypeError if isinstance(case.results, LoairResults) else ValueError
        refused = isinstance(error, (AttributeError, ValueError, fewer))
        outcome = f"{'refused' if refused else 'failed'}: {error!r}"
    signal.setitimer(signal.ITIMER_PROF, 0)
    seconds = time.process_time() - start
    if profile:
        pstats.Stats(profiler).sort_stats("cumulative").print_stats(50)
    reply.put({"seconds": seconds, "outcome": outcome})


def measure(model: str, size: Size, call: str, limit: float, profile: bool) -> dict[str, Any]:
    case, seconds = case_of(model, size)
    if call == "fit":
        return {"seconds": seconds, "outcome": ""}
    if call != "attributes" and not hasattr(case.results, call.split()[0]):
        return {"seconds": 0.0, "outcome": "refused: it has no such method"}
    if call == "compare_lr_test":
        case = case._replace(restricted=fit(model, simulate(size), factor=""))
    context = multiprocessing.get_context("fork")
    reply = context.SimpleQueue()
    child = context.Process(target=time_call, args=(call, case, limit, profile, reply))
    child.start()
    child.join()
    return {"seconds": np.nan, "outcome": "failed: killed"} if reply.empty() else reply.get()


def warm_up() -> None:
    """Import all that is imported on first use."""
    matplotlib.use("agg")
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    case = case_of("weibull", Size(200))[0]
    for call in ("report", "validate", "contrast", "predict cdf uncertainty"):
        CALLS[call](case)


def forget(keys: list[str], cells: set[tuple]) -> None:
    path = common.result_path("methods.jsonl")
    lines = path.read_text().splitlines(keepends=True) if path.exists() else []
    path.write_text("".join(x for x in lines if tuple(map(json.loads(x).get, keys)) not in cells))


def show(table: pd.DataFrame, varied: list[str], count: int) -> None:
    """Print the slowest cells, and how many times the time grows between the last two sizes."""
    for row in table[table["outcome"].str.startswith("failed")].itertuples():
        print(row.model, row.call, row.outcome)
    table = table[table["outcome"].isin(["", "stopped"])]
    seconds = table.pivot(index=["model", "call"], columns=varied, values="seconds")
    last = seconds.iloc[:, -1]
    if seconds.shape[1] > 1:
        seconds["growth"] = last / seconds.iloc[:, -2]
    print(seconds.loc[last.nlargest(count).index].to_string(float_format="{:.2f}".format))
    plain = table[(table["rows"] == 20_000) & ~table["call"].isin(REFITTING)]
    slow, stopped = (plain["seconds"] > TARGET).sum(), (table["outcome"] == "stopped").sum()
    print(f"{slow} of {len(plain):,} calls on 20,000 rows that do not refit take over {TARGET} s.")
    print(f"{stopped} calls were stopped at the time limit.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(FORMULAS), help=", ".join(FORMULAS))
    parser.add_argument("--calls", default="", help="a regular expression that chooses calls")
    parser.add_argument("--rows", type=int, nargs="+", help="by default 200, 20000 and 200000")
    parser.add_argument(
        "--grow", choices=GROWTH, help="time two sizes of this, by default on 20,000 rows"
    )
    parser.add_argument("--limit", type=float, default=30, help="CPU seconds for each call")
    parser.add_argument("--show", type=int, default=40, help="how many cells to print")
    parser.add_argument("--again", action="store_true", help="time saved cells again")
    parser.add_argument("--profile", action="store_true", help="print profiles and save nothing")
    given = parser.parse_args()
    sizes = [Size(rows) for rows in given.rows or (200, 20_000, 200_000)]
    if given.grow:
        rows = given.rows[0] if given.rows else 20_000
        sizes = [Size(rows, **{given.grow: count}) for count in GROWTH[given.grow]]
    tasks = {
        (model, *size, call): partial(measure, model, size, call, given.limit, given.profile)
        for size in sizes
        for model in given.models
        for call in ("fit", *sorted(CALLS))
        if re.search(given.calls, call)
    }
    warm_up()
    if given.profile:
        for cell, task in tasks.items():
            print(cell, task(), flush=True)
        return
    keys = ["model", *Size._fields, "call"]
    if given.again:
        forget(keys, set(tasks))
    show(common.resume("methods", tasks, keys), [given.grow or "rows"], given.show)


if __name__ == "__main__":
    main()
