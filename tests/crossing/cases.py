"""Seeded cases: a formula, its rows and the options of its fit, drawn from `MODELS` and `KINDS`."""

import itertools
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from drift_formula import drift
from drift_formula.formula.models import BASES, LEARNT, MODELS

# Ways to write each kind of term. The first is the plainest.
RECIPES = {
    "linear": ["x + g", "x", "x * g", "x + z + b", "poly(x, 2)", "x * z", "rare + x", "1"],
    "shrunk": ["s(., k=4)", "nb(.)"],
    "nb": ["nb(x)", "nb(x, by=g)", "nb(x, by=float(z))", "nb(x, shape='increasing')"],
    "nb2": ["nb2(x, z)"],
    "s": ["s(x, k=5)", "s(x, k=5, shape='convex')", "s(hour, k=5, period=24)"],
    "te": ["te(x, z, k=3)"],
    "re": ["x + (1 | h)", "x + (x | h)"],
    "pair": ["x + g + pair(x, g)"],
    "interactions": ["x + z + g + interactions(1)"],
    "deep": ["deep(x, g, units=4)"],
    "lags": ["lags(z, 2)"],
    "varying": ["varying(x)", "z + varying(g)"],
    "offset": ["x + offset(shift)"],
    "strata": ["x + strata(k)"],
    "joint": ["x + joint(u)"],
}
SCALES = ["z", "g", "x + g", "rare", "s(z, k=4)", "nb(x)", "(1 | h)", "offset(shift)"]
TIMES = ["Surv(time, event)", "Surv(entry, time, event)", "Causes(time, status)"]
RESPONSES = {
    "real": ["y", "y", "Interval(lower, upper)", "Surv(time, event)"],
    "positive": [*TIMES, "Surv(time, event)", "Interval(early, late)"],
    "ordinal": ["grade"],
    "binary": ["sick", "sick", "Binomial(successes, trials)"],
    "count": ["visits"],
}
WEIGHTS = [
    {},
    {"weights": "w"},
    {"weights": "p", "weight_type": "sampling"},
]
COVARIANCES = [
    {},
    {"cov_type": "HC0"},
    {"cov_type": "cluster", "groups": "unit"},
    {"cov_type": "cluster", "groups": ["unit", "wave"]},
    {"cov_type": "HAC"},
    {"cov_type": "HAC", "maxlags": 2},
]
HARDSHIPS = [
    "tied response",
    "tied covariates",
    "rare level",
    "heavy censoring",
    "heavy tails",
    "outlier",
    "covariate outlier",
    "strong effect",
    "constant column",
    "huge response",
    "tiny response",
    "gaps",
]
SIZES = {2: 1, 3: 1, 5: 2, 8: 3, 12: 4, 20: 6, 30: 7, 50: 7, 80: 5}  # rows, and their odds
TERMS = [term for recipes in RECIPES.values() for term in recipes]
CELLS = list(itertools.product(MODELS, TERMS))
LAPS = len(WEIGHTS) * len(COVARIANCES)


@dataclass(frozen=True)
class Case:
    """``build`` has the keywords of `drift`, and ``options`` those of ``fit``."""

    seed: int
    name: str
    formula: str
    size: int
    hardships: tuple[str, ...] = ()
    build: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    @property
    def model(self):
        return MODELS[self.name]

    def fit(self, rows):
        return drift(self.formula, rows, **self.build).fit(progress=False, **self.options)

    def rows(self):
        """Only the columns that are named, and a few more for a dot to find."""
        table = _table(np.random.default_rng([self.seed, 1]), self.size, self.hardships)
        text = f"{self.formula} {[*self.build.values(), *self.options.values()]} x g rare"
        words = "".join(c if c.isalnum() else " " for c in text.replace("k=", "")).split()
        return table[[name for name in table if name in words]]


def crossed(number):
    """A model with a term, on easy rows. Each meets every kind of weight and covariance in turn."""
    lap, cell = divmod(number, len(CELLS))
    (name, term), rng = CELLS[cell], np.random.default_rng([number, 2])
    turn = sum(divmod(cell, len(TERMS))) + 7 * lap
    covariance, weights = divmod(turn % LAPS, len(WEIGHTS))
    gaps = ("gaps",) * (rng.random() < 0.2)
    return _case(number, rng, name, term, 90, gaps, WEIGHTS[weights], COVARIANCES[covariance])


def drawn(seed):
    """Any model on hard rows. Cheap models and terms are drawn most often."""
    rng = np.random.default_rng([seed, 0])
    name = _pick(
        rng, MODELS, [0.3 if row.local or row.flow in LEARNT else 1 for row in MODELS.values()]
    )
    odds = [{"linear": 40, "deep": 0.2, "offset": 4, "strata": 3}.get(kind, 1) for kind in RECIPES]
    kinds = [_pick(rng, RECIPES, odds) for _ in range(1 + (rng.random() < 0.15))]
    terms = " + ".join(_pick(rng, RECIPES[kind]) for kind in kinds)
    hardships = tuple(rng.choice(HARDSHIPS, rng.integers(4), replace=False).tolist())
    weights, covariance = (
        _pick(rng, WEIGHTS, [3, 2, 1]),
        _pick(rng, COVARIANCES, [12, 2, 2, 1, 1, 1]),
    )
    size = _pick(rng, SIZES, [*SIZES.values()])
    return _case(seed, rng, name, terms, size, hardships, weights, covariance)


def _pick(rng, choices, odds=None):
    shares = None if odds is None else np.divide(odds, sum(odds))
    return list(choices)[rng.choice(len(choices), p=shares)]


def _case(seed, rng, name, terms, size, hardships, weights, covariance):
    model, options, build = MODELS[name], [], dict(weights)
    responses = RESPONSES[model.outcome]
    response = _pick(rng, responses[:3] if model.accepts.any_times else responses)
    if model.accepts.one_cause:
        response, options = TIMES[2], ["cause=1"]
    if model.accepts.new_strata:
        response, terms = responses[0], f"{terms} + strata(matched)"
    if model.adapts_coefficients:
        response, covariance = responses[0], {"epochs": 5, "units": (4,)}
    if "ties" in model.takes and (weights.get("weights") == "w" or rng.random() < 0.3):
        options.append("ties='breslow'")  # under Efron's, weight 2 is not the row twice
    if "base" in model.takes and rng.random() < 0.15:
        options.append(f"base='{_pick(rng, BASES)}'")
    if model.learns_density and response == "y" and rng.random() < 0.2:
        response, options = "cost", [*options, "support=(0, None)"]
    if (
        model.parameters[1].fixed == ""
        and not (model.partial or model.adapts_coefficients)
        and rng.random() < 0.15
    ):
        terms += " | " + _pick(rng, SCALES, [6, 4, 2, 2, 1, 1, 1, 1])
    if "lags" in terms or covariance.get("cov_type") == "HAC":
        build["time"] = "day"
    if "gaps" in hardships:
        build["missing"] = _pick(rng, ["keep", "drop"], [3, 1])
    written = f"{name}({', '.join(options)})" if options else name
    return Case(seed, name, f"{response} | {terms} ~ {written}", size, hardships, build, covariance)


def _table(rng, n, hardships):
    has = hardships.__contains__
    x, z, u = rng.normal(size=(3, n))
    if has("tied covariates"):
        x, z = x.round(), (2 * z).round()
    g, h, k = (rng.permutation(n) % levels for levels in (3, max(2, n // 6), 2))
    if has("rare level"):
        g, k = np.where(np.arange(n) == 0, 2, g % 2), 1 * (np.arange(n) == n - 1)
    noise = rng.standard_cauchy(n) if has("heavy tails") else rng.normal(size=n)
    y = (20 if has("strong effect") else 0.8) * np.sin(x) + 0.4 * (g == 1) + noise
    y += 0.5 * rng.normal(size=n + 2)[h] + 0.8 * x * z * (n > 50)
    y = y.round() if has("tied response") else y
    y[0] = 1e6 if has("outlier") else y[0]
    x[-1] = 1e6 if has("covariate outlier") else x[-1]
    unit = 1e9 if has("huge response") else 1e-9 if has("tiny response") else 1.0
    time = np.exp(np.arcsinh(y / 2))
    event = rng.random(n) < (0.12 if has("heavy censoring") else 0.8)
    centre, trials = 1.5 * has("heavy censoring"), rng.integers(1, 6, n)
    table = pd.DataFrame(
        {
            "x": x,
            "z": 0 * z + 2 if has("constant column") else z,
            "u": u,
            "b": rng.random(n) < 0.4,
            "hour": rng.uniform(0, 24, n),
            "shift": rng.uniform(-0.3, 0.3, n),
            "g": np.array(list("abc"))[g],
            "rare": np.array(list("pqrst"))[rng.geometric(0.6, n).clip(max=5) - 1],
            "h": h,
            "k": k,
            "matched": np.arange(n) // 5,
            "unit": rng.permutation(n) % max(2, n // 3),
            "wave": rng.permutation(n) % max(2, n // 4),
            "day": np.arange(n),
            "w": rng.integers(1, 4, n),
            "p": rng.uniform(0.5, 3, n),
            "y": unit * y,
            "cost": unit * y.clip(0),
            "lower": unit * np.where(y < -1.5, np.nan, np.floor(y)),
            "upper": unit * np.where(event, np.floor(y) + 1, np.where(y < -1.5, 0, np.nan)),
            "time": unit * time,
            "entry": unit * time * rng.uniform(-0.5, 0.6, n).clip(0),
            "early": unit * np.floor(2 * time) / 2,
            "late": unit * np.where(event | (time < 0.5), np.floor(2 * time + 1) / 2, np.inf),
            "event": event,
            "status": event * rng.integers(1, 3, n),
            "grade": np.digitize(y - centre, [-1, 0, 1]),
            "sick": y > centre,
            "trials": trials,
            "successes": rng.binomial(trials, (1 + np.tanh(y / 2 - centre)) / 2),
            "visits": rng.poisson(time * (0.15 if centre else 1e4 if unit > 1 else 2)),
        }
    )
    for name in ("x", "z", "g") * has("gaps"):
        table[name] = table[name].mask(rng.random(n) < 0.12)
    return table
