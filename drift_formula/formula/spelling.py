"""Helpers for error messages: lists of names, spelling suggestions and R's equivalents."""

import difflib
from collections.abc import Iterable, Sequence

_NATURAL_SPLINE = 'cr(x, df=3, constraints="center"), a natural spline with 3 columns'
# Each key lists names from R or other packages, and its value is what to write here.

_R_FUNCTIONS = {
    "factor as.factor": "C(g)",
    "ordered as.ordered": 'C(g, levels=["low", "high"])',
    "relevel": 'C(g, contr.treatment("b"))',
    "as.numeric as.integer": "I(x)",
    "mean np.mean std np.std sd": "center(x) or scale(x)",
    "frailty frailty.gaussian frailty.gamma random": "re(g)",
    "pspline lo pb ps cs gp": "s(x)",
    "ns": _NATURAL_SPLINE,
    "rcs": f"{_NATURAL_SPLINE} and 4 knots",
    "pol": "poly(x, 2)",
    "t2": "te(x, z)",
    "ti": "s(x) + s(z) + te(x, z)",
    "min max pmin pmax": "minimum(x, z) or maximum(x, z)",
    "cbind": "Binomial(successes, trials), which is Binomial(k, n) for cbind(k, n - k)",
    "cluster": 'fit(cov_type="cluster", groups="column")',
    "strat": "strata(g)",
    "tt tvc nominal": "varying(x)",
    "Hist Crisk Event": "Causes(time, status, censored=0)",
    "ifelse": "where(condition, a, b)",
    "lag L": "lags(x, p)",
    "Q": "backticks, as in `dose mg`",
}
_R_PARAMETERS = {
    "mu mean loc cond": "location",
    "sigma sd disp dispersion phi theta": "scale",
    "nu": "df",
    "xi": "shape",
    "p": "power",
    "zi zeros infl inflate inflation hu": "zero",
}

_R_MODELS = {
    "binomial bernoulli logistic": "logit, with Binomial(k, n) for grouped rows",
    "gaussian ols lm": "normal",
    "gamma gammals": "gamma",
    "inverse.gaussian inversegaussian": "gamma, lognormal or drift(support=(0, None))",
    "hurdle ziplss truncated_poisson": 'poisson(zero="hurdle") or negbin(zero="hurdle")',
    "zigamma": 'gamma(zero="hurdle")',
    "zip zinb zeroinfl": 'poisson(zero="inflated") or negbin(zero="inflated")',
    "beta betar betareg beta_family": "beta",
    "betabinomial betabinom beta_binomial bb": "betabinomial",
    "tweedie tw twlss": "tweedie",
    "t t_family scat studentt student_t tf rlm": "student",
    "gev gevlss fgev genextreme": "gev",
    "quasi": "quasipoisson or quasibinomial",
    "nb glm.nb nbinom2 negative.binomial negative_binomial negativebinomial": "negbin",
    "cox.ph cph phreg": "coxph, or cox for a smooth baseline",
    "crr fgr": "finegray(cause=1), with the response Causes(time, status)",
    "exponential survreg": "weibull",
    "ordinal cumulative clm ocat": "polr",
    "tobit": "normal, with the response Interval(lower, upper)",
}


def suggest(name: str, known: Iterable[str], nearness: float = 0.6) -> str:
    """Return a "Did you mean" sentence with the closest known name, or "" if none is close."""
    folded = {option.strip().casefold(): option for option in known}
    nearest = difflib.get_close_matches(name.strip().casefold()[:100], folded, 1, nearness)
    return f" Did you mean {folded[nearest[0]]!r}?" if nearest else ""


def listing(items: Sequence[object], most: int = 8) -> str:
    """Join the first ``most`` items with commas, and count the rest."""
    shown = ", ".join(shorten(str(item)) for item in items[:most])
    return shown if len(items) <= most else f"{shown} and {len(items) - most:,} more"


def quoted(names: Sequence[str], most: int = 8) -> str:
    """Return a `listing` of names or levels, each in quotes."""
    return listing([repr(name) for name in names], most)


def shorten(text: str, most: int = 80) -> str:
    """Truncate text to ``most`` characters."""
    return text if len(text) <= most else text[: most - 3] + "..."


def _equivalent(table: dict[str, str], name: str) -> str:
    return next((ours for theirs, ours in table.items() if name in theirs.split()), "")


def function_hint(name: str, known: Iterable[str]) -> str:
    """Return a sentence with the equivalent of an R function, or else the closest known name."""
    ours = _equivalent(_R_FUNCTIONS, name)
    return f" Use {ours}." if ours else suggest(name, known)


def model_hint(name: str, known: Iterable[str]) -> str:
    """Return a sentence with the equivalent of an R family, or else the closest known name."""
    ours = _equivalent(_R_MODELS, name.casefold())
    return f" Use {ours}." if ours else suggest(name, known)


def parameter_name(name: str) -> str:
    """Translate another package's name for a parameter, such as ``sigma`` or ``zi``."""
    return _equivalent(_R_PARAMETERS, name.casefold()) or name
