"""Small simulated studies with a known truth, for a quick test and for a long benchmark.

The treatment ``a`` has no effect. The covariate ``x`` has the effect `EFFECT`, and is correlated
with the treatment. In grouped designs the treatment is given to whole groups of unequal size.
"""

import warnings

import numpy as np
import pandas as pd
from scipy import special, stats

from drift_formula import DataError, drift

EFFECT = 0.5
GROUP_SD = 0.6  # of the random intercepts
CORRELATION = 0.25  # within a cluster, on the normal scale


def _tweedie(mean, u):
    """With a power of 1.5: a Poisson number of exponential amounts. Later digits of u are free."""
    count = stats.poisson.ppf(u, 2 * np.sqrt(mean))
    return np.nan_to_num(stats.gamma.ppf(u * 1e4 % 1, count)) * np.sqrt(mean) / 2


# Each model's response, from its linear predictor and a uniform value.
MODELS = {
    "normal": lambda eta, u: eta + special.ndtri(u),
    "drift": lambda eta, u: np.sinh((eta + special.ndtri(u)) / 2 + 1),
    "student": lambda eta, u: eta + stats.t.ppf(u, 4),
    "gev": lambda eta, u: eta + stats.genextreme.ppf(u, -0.1),
    "tweedie": lambda eta, u: _tweedie(np.exp(eta), u),
    "poisson(zero='inflated')": lambda eta, u: (
        stats.poisson.ppf(u, 3 * np.exp(eta)) * (u * 1e4 % 1 > 0.25)
    ),
    "gamma": lambda eta, u: np.exp(eta) * stats.gamma.ppf(u, 2) / 2,
    "beta": lambda eta, u: stats.beta.ppf(u, 10 * special.expit(eta), 10 * special.expit(-eta)),
    "logit": lambda eta, u: 1 * (eta + special.logit(u) > 0),
    "polr": lambda eta, u: np.digitize(eta + special.logit(u), [-1, 0, 1]),
    "poisson": lambda eta, u: stats.poisson.ppf(u, 2 * np.exp(eta)),
    "quasipoisson": lambda eta, u: stats.nbinom.ppf(u, 2 * np.exp(eta), 1 / 3),
    "negbin": lambda eta, u: stats.nbinom.ppf(u, 2, 1 / (1 + 2 * np.exp(eta))),
    "weibull": lambda eta, u: np.exp(eta) * np.sqrt(-np.log(u)),
    "cox": lambda eta, u: np.sqrt(-np.log(u) / np.exp(eta)),
    "coxph": lambda eta, u: np.sqrt(-np.log(u) / np.exp(eta)),
}
CENSORED = {"weibull", "cox", "coxph"}
# Each design's further terms, and its options of `drift` and of ``fit``.
DESIGNS = {
    "independent": ("", {}, {}),
    "random": (" + (1 | g)", {}, {}),
    "cluster": ("", {}, {"cov_type": "cluster", "groups": "g"}),
    "survey": (
        "",
        {"weights": "w", "weight_type": "sampling"},
        {"cov_type": "cluster", "groups": "g", "strata": "stratum"},
    ),
}


def simulate(design, model, size, seed):
    """Return one sample of ``size`` rows, or of that many groups of 5 to 15 rows."""
    rng = np.random.default_rng([seed, size])
    g = np.repeat(np.arange(size), 1 if design == "independent" else rng.integers(5, 16, size))
    (x, z, noise), (between, shared) = rng.normal(size=(3, len(g))), rng.normal(size=(2, size))
    rows = pd.DataFrame({"g": g, "a": g % 2, "z": z, "stratum": g // 2 % 2})
    rows["x"] = 0.8 * x + 0.5 * between[g] + 0.5 * (rows["a"] - 0.5)
    rows["w"] = np.exp(0.3 * z + 0.5 * rows["stratum"])
    eta = EFFECT * rows["x"] + 0.2 * z
    if design == "random":
        eta += GROUP_SD * shared[g]
    elif design != "independent":  # a normal copula, so that the model holds marginally
        noise = np.sqrt(CORRELATION) * shared[g] + np.sqrt(1 - CORRELATION) * noise
    y = MODELS[model](eta.to_numpy(), special.ndtr(noise))
    end = rng.uniform(0.5, 3, len(g)) if model in CENSORED else np.inf
    return rows.assign(y=np.minimum(y, end), event=1 * (y <= end))


def analyse(design, model, rows):
    """Return the treatment's p-value, and the covariate's estimate and confidence interval."""
    terms, build, options = DESIGNS[design]
    formula = f"{'Surv(y, event)' if model in CENSORED else 'y'} | a + x + z{terms} ~ {model}"
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            results = drift(formula, rows, **build).fit(progress=False, **options)
        except DataError:  # such as a response that is constant
            return [np.nan] * 4
        return [results.pvalues["a"], results.params["x"], *results.conf_int().loc["x"]]


def rates(analyses):
    """Return the error rates of the analyses that gave an answer, and the share that gave none."""
    answered = ~np.isnan(analyses).any(1)
    pvalues, estimates, lower, upper = np.asarray(analyses)[answered].T
    # Medians and quartiles, since a nearly separated sample can give any estimate.
    spread = stats.iqr(estimates, scale="normal")
    return {
        "rejected": np.mean(pvalues < 0.05),
        "covered": np.mean((lower <= EFFECT) & (upper >= EFFECT)),
        "bias": (np.median(estimates) - EFFECT) / spread,
        "failed": 1 - answered.mean(),
    }
