"""Our spelling of what R and other packages write differently."""

from collections.abc import Iterable

from drift_formula.formula.spelling import suggest

_NATURAL = 'cr(x, df=3, constraints="center"), a natural spline with 3 columns'
_FUNCTIONS = {
    "factor as.factor": "C(g)",
    "ordered as.ordered": 'C(g, levels=["low", "high"])',
    "relevel": 'C(g, contr.treatment("b"))',
    "as.numeric as.integer": "I(x)",
    "mean np.mean std np.std sd": "center(x) or scale(x)",
    "frailty frailty.gaussian frailty.gamma random": "re(g)",
    "pspline lo pb ps cs gp": "s(x)",
    "ns": _NATURAL,
    "rcs": f"{_NATURAL} and 4 knots",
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
_MODELS = {
    "binomial bernoulli quasibinomial logistic": "logit, with Binomial(k, n) for grouped rows",
    "gaussian ols lm": "normal",
    "gamma gammals": "gamma",
    "inverse.gaussian inversegaussian": "gamma, lognormal or drift(support=(0, None))",
    "zip zinb zeroinfl ziplss": 'poisson(zero="inflated") or negbin(zero="inflated")',
    "beta betar": "drift(support=(0, 1))",
    "quasipoisson nb glm.nb nbinom2 negative.binomial negative_binomial negativebinomial": "negbin",
    "cox.ph cph phreg": "coxph, or cox for a smooth baseline",
    "crr fgr": "finegray(cause=1), with the response Causes(time, status)",
    "exponential survreg": "weibull",
    "ordinal cumulative clm ocat": "polr",
    "tobit": "normal, with the response Interval(lower, upper)",
}


def _advice(table: dict[str, str], name: str) -> str:
    return next((f" Use {ours}." for theirs, ours in table.items() if name in theirs.split()), "")


def function_hint(name: str, known: Iterable[str]) -> str:
    """A sentence with our spelling of an unknown function, or else with the nearest name."""
    return _advice(_FUNCTIONS, name) or suggest(name, known)


def model_hint(name: str, known: Iterable[str]) -> str:
    """The same for an unknown model."""
    return _advice(_MODELS, name.casefold()) or suggest(name, known)
