"""Seeded cases: a formula, its data and the options of its fit, drawn from `MODELS` and `KINDS`."""

import re
from dataclasses import dataclass, field, replace

import numpy as np

from drift_formula import drift
from drift_formula.formula.models import MODELS

from .simulation import HARDSHIPS, simulate

# Each model as it is written in a formula. An option that adds a parameter makes another model.
VARIANTS = MODELS | {
    f"{name}(zero='{zero}')": replace(model, zero=zero)
    for name, model in MODELS.items()
    for zero in ("inflated", "hurdle")
    if "zero" in model.takes and (zero == "hurdle" or model.outcome == "count")
}
STEP_BASELINES = {"coxph", "finegray"}
PARTIAL_LIKELIHOODS = {*STEP_BASELINES, "clogit"}
QUASI = {"quasipoisson", "quasibinomial"}
ESTIMATED_FLOWS = {"drift", "boxcox", "colr", "cox", "count"}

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
TERMS = [term for recipes in RECIPES.values() for term in recipes]
# What is drawn, and with what odds, for a part that is not the subject of a case.
OTHER_PARTS = {
    "z": 6,
    "g": 4,
    "x + g": 2,
    "rare": 2,
    "s(z, k=4)": 1,
    "nb(x)": 1,
    "(1 | h)": 1,
    "offset(shift)": 1,
}
BASES = ["normal", "logistic", "gumbel_min", "gumbel_max"]
TIMES = ["Surv(time, event)", "Surv(entry, time, event)", "Causes(time, status)"]
RESPONSES = {
    "real": ["y", "y", "Interval(lower, upper)", "Surv(time, event)"],
    "positive": [*TIMES, "Surv(time, event)", "Interval(early, late)"],
    "ordinal": ["grade"],
    "nominal": ["grade"],
    "binary": ["sick", "sick", "Binomial(successes, trials)"],
    "count": ["visits"],
}
# The models for which those do not serve.
OWN_RESPONSES = {
    "tweedie": ["amount", "amount", "time"],
    "beta": ["share"],
    "betabinomial": ["Binomial(successes, trials)"],
    "quasipoisson": ["visits", "amount"],
    "quasibinomial": ["Binomial(successes, trials)", "share"],
    "student": ["y"],
    "gev": ["y"],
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
SIZES = {2: 1, 3: 1, 5: 2, 8: 3, 12: 4, 20: 6, 30: 7, 50: 7, 80: 5}  # sample sizes, and their odds
EASY_SIZE = 90


def free_parameters(variant):
    """Return the names of the parameters that may have terms, starting with the location."""
    if variant == "loair":
        return ["location"]
    return [each.name for each in VARIANTS[variant].parameters if not each.fixed]


CELLS = [
    (variant, part, term)
    for variant in VARIANTS
    for part in free_parameters(variant)
    for term in TERMS
]
LAPS = len(WEIGHTS) * len(COVARIANCES)


@dataclass(frozen=True)
class Case:
    """A model to fit, and the data to fit it to.

    Attributes
    ----------
    formula : str
        In the form ``response | terms ~ model``.
    seed, size, hardships
        The arguments of `simulate`.
    build, options : dict
        The keyword arguments of `drift`, and of ``fit``.
    """

    formula: str
    seed: int = 0
    size: int = EASY_SIZE
    hardships: tuple[str, ...] = ()
    build: dict = field(default_factory=dict)
    options: dict = field(default_factory=dict)

    @property
    def model(self):
        """The model as it is written, with its options."""
        return self.formula.rpartition(" ~ ")[2]

    @property
    def name(self):
        return self.model.partition("(")[0]

    @property
    def variant(self):
        """The model's key in `VARIANTS`."""
        zero = re.search(r"zero='\w+'", self.model)
        return f"{self.name}({zero[0]})" if zero else self.name

    @property
    def response(self):
        return self.formula.partition(" | ")[0]

    @property
    def parts(self):
        """The terms of each parameter that has a part in the formula."""
        _, *written = re.split(r" \| (?![^(]*\))", self.formula.rpartition(" ~ ")[0])
        parts = {}
        for position, text in enumerate(written):
            name, _, terms = text.rpartition(" = ")
            parts[name or MODELS[self.name].parameters[position].name] = terms
        return parts

    def has(self, *texts):
        """Whether any of these texts occurs in the terms of any part."""
        return any(text in terms for text in texts for terms in self.parts.values())

    def fit(self, rows):
        return drift(self.formula, rows, **self.build).fit(progress=False, **self.options)

    def rows(self):
        """Return the columns that the case names, and a few more for a dot to find."""
        table = simulate(self.seed, self.size, self.hardships)
        text = f"{self.formula} {[*self.build.values(), *self.options.values()]} x g rare"
        words = re.findall(r"[^\W_]+", text.replace("k=", ""))
        return table[[name for name in table if name in words]]


def responses(variant):
    """Return the responses to draw from for a model. The first is the plainest."""
    model = VARIANTS[variant]
    if variant in OWN_RESPONSES:
        return OWN_RESPONSES[variant]
    if model.name == "finegray":
        return ["Causes(time, status)"]
    if model.name == "coxph":
        return TIMES
    if model.name in ("clogit", "loair"):
        return RESPONSES[model.outcome][:1]
    if model.zero and model.outcome != "count":
        return ["amount", "amount", "amount", "time"]  # time has no zeros
    if model.outcome == "positive" and not model.accepts.censoring:
        return ["time"]
    if "zero" in free_parameters(variant):
        return ["claims", "claims", "visits"]  # visits has no extra zeros
    return RESPONSES[model.outcome]


def written(variant, parts, seed=0, response=None, model_options=(), **fields):
    """Return the case with these terms for each parameter, adding whatever the model requires."""
    name, parts = VARIANTS[variant].name, dict(parts)
    model_options = [*re.findall(r"\((.*)\)", variant), *model_options]
    if name == "finegray":
        model_options.append("cause=1")
    if name == "clogit":
        parts["location"] += " + strata(matched)"
    if name == "loair":
        fields["options"] = {"epochs": 5, "units": (4,)}
    texts = [response or responses(variant)[0], parts.pop("location")]
    if "scale" in parts and seed % 2:  # the scale may be given by position or by name
        texts.append(parts.pop("scale"))
    texts += [f"{part} = {terms}" for part, terms in parts.items()]
    model = f"{name}({', '.join(model_options)})" if model_options else name
    case = Case(f"{' | '.join(texts)} ~ {model}", seed, **fields)
    if case.has("lags") or case.options.get("cov_type") == "HAC":
        return replace(case, build=case.build | {"time": "day"})
    return case


def crossed(number):
    """Return a model with a term in one of its parts, on easy data.

    Over the `LAPS` passes through `CELLS`, each cell meets every kind of weight and covariance.
    """
    lap, cell = divmod(number, len(CELLS))
    (variant, part, term), rng = CELLS[cell], np.random.default_rng([number, 2])
    turn = sum(divmod(cell, len(TERMS))) + 7 * lap
    covariance, weights = divmod(turn % LAPS, len(WEIGHTS))
    hardships = ("gaps",) if rng.random() < 0.2 else ()
    parts = {"location": TERMS[0]} | {part: term}
    return _with_drawn_options(
        number, rng, variant, parts, EASY_SIZE, hardships, WEIGHTS[weights], COVARIANCES[covariance]
    )


def drawn(seed):
    """Return any model on hard data. Cheap models and terms are drawn most often."""
    rng = np.random.default_rng([seed, 0])
    costly = {*ESTIMATED_FLOWS, "loair"}
    variant = _pick(
        rng, VARIANTS, [0.3 if VARIANTS[each].name in costly else 1 for each in VARIANTS]
    )
    odds = [{"linear": 40, "deep": 0.2, "offset": 4, "strata": 3}.get(kind, 1) for kind in RECIPES]
    kinds = [_pick(rng, RECIPES, odds) for _ in range(2 if rng.random() < 0.15 else 1)]
    parts = {"location": " + ".join(_pick(rng, RECIPES[kind]) for kind in kinds)}
    hardships = tuple(rng.choice(HARDSHIPS, rng.integers(4), replace=False).tolist())
    weights = _pick(rng, WEIGHTS, [3, 2, 1])
    covariance = _pick(rng, COVARIANCES, [12, 2, 2, 1, 1, 1])
    size = _pick(rng, SIZES, [*SIZES.values()])
    return _with_drawn_options(seed, rng, variant, parts, size, hardships, weights, covariance)


def _pick(rng, choices, odds=None):
    shares = None if odds is None else np.divide(odds, sum(odds))
    return list(choices)[rng.choice(len(choices), p=shares)]


def _with_drawn_options(seed, rng, variant, parts, size, hardships, weights, covariance):
    """Complete a case by drawing its response, the model's options and the other parts."""
    takes, model_options, build = VARIANTS[variant].takes, [], dict(weights)
    response = _pick(rng, responses(variant))
    if "ties" in takes and (weights.get("weights") == "w" or rng.random() < 0.3):
        model_options.append("ties='breslow'")  # under Efron's, weight 2 is not the row twice
    if "base" in takes and rng.random() < 0.15:
        model_options.append(f"base='{_pick(rng, BASES)}'")
    if variant in ESTIMATED_FLOWS and response == "y" and rng.random() < 0.2:
        response = "cost"
        model_options.append("support=(0, None)")
    for part in free_parameters(variant):
        if part not in parts and rng.random() < 0.15:
            parts[part] = _pick(rng, OTHER_PARTS, [*OTHER_PARTS.values()])
    if "gaps" in hardships:
        build["missing"] = _pick(rng, ["keep", "drop"], [3, 1])
    fields = {"size": size, "hardships": hardships, "build": build, "options": covariance}
    return written(variant, parts, seed, response, model_options, **fields)
