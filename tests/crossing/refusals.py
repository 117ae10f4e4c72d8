"""What each model refuses, listed by the page of the manual. Any other refusal is a fault.

The table is written out here and not read from the package, so that a model which starts to
refuse something more, or stops refusing it, fails the tests.
"""

import re
from collections.abc import Callable, Collection
from typing import NamedTuple

from drift_formula.formula.models import MODELS

from .cases import PARTIAL_LIKELIHOODS, QUASI, RECIPES, STEP_BASELINES

ALL = set(MODELS)
BINARY = {"logit", "probit", "clogit"}
# Parametric models whose ratios hold whatever their scale, and those that have no ratios.
LOG_LINKS = {"gamma", "poisson", "negbin", "tweedie", "beta", "betabinomial", *QUASI}
IDENTITY_LINKS = {"student", "gev"}
ACCELERATED_FAILURE = {"weibull", "lognormal", "loglogistic"}
NORMAL_BASES = {"drift", "boxcox", "normal", "lognormal", "probit"}
LOCATION_ONLY = ("varying(", "strata(", "joint(")


class Refusal(NamedTuple):
    """These ``models`` refuse these ``steps`` in the cases for which ``when`` is true.

    A step is ``fit`` or the name of a check in `methods.py`. The regular expression ``message``
    must be found in the error. A refusal that is not ``certain`` depends on the estimates too.
    """

    models: Collection[str]
    steps: Collection[str]
    message: str
    when: Callable = lambda case: True
    certain: bool = True


def _has(*texts):
    return lambda case: case.has(*texts)


def _has_sampling_weights(case):
    return case.build.get("weight_type") == "sampling"


def _keeps_missing_values(case):
    return case.build.get("missing") == "keep"


def _has_nonlinear_terms(case):
    kinds = RECIPES.keys() - {"linear"}
    return case.has(*(recipe for kind in kinds for recipe in RECIPES[kind]))


def _has_flow_terms_outside_location(case):
    others = [terms for part, terms in case.parts.items() if part != "location"]
    return any(text in terms for text in LOCATION_ONLY for terms in others)


def _has_scale_terms(case):
    return case.parts.get("scale", "1") != "1"


def _has_causes(case):
    return case.response.startswith("Causes")


def _has_no_numbers_to_forecast(case):
    levels = case.name in ("polr", "logit", "probit") and "Binomial" not in case.response
    censored = case.response.startswith(("Surv", "Interval", "Causes"))
    return levels or censored or case.name in ("multinomial", *PARTIAL_LIKELIHOODS, *QUASI)


def _has_hurdle(case):
    return "hurdle" in case.model


def _has_zero_ratios(case):
    return _has_hurdle(case) and case.parts.get("zero", "1") != "1"


def _lacks_constant_ratios(case):
    """A logistic base gives odds ratios, gumbel_min hazard ratios, and log(y) time ratios."""
    if _has_zero_ratios(case):
        return False
    if case.name in ACCELERATED_FAILURE and not case.has("strata("):
        return False
    base = re.search(r"base='(\w+)'", case.model)
    return base[1] in ("normal", "gumbel_max") if base else case.name in NORMAL_BASES


RATIOS = ["ratios", "plot_ratios"]
REFUSALS = [
    # formulas.md
    Refusal(ALL, ["fit"], "location", _has_flow_terms_outside_location),
    Refusal({"count"}, ["fit"], "offset", lambda case: "offset(" in case.parts["location"]),
    # models.md
    Refusal(BINARY | LOG_LINKS | IDENTITY_LINKS, ["fit"], "varying", _has("varying(")),
    Refusal(IDENTITY_LINKS, RATIOS, "ratio"),
    Refusal(ALL - LOG_LINKS, RATIOS, "ratio", _lacks_constant_ratios),
    Refusal(
        ALL - LOG_LINKS, RATIOS, "ratio", lambda c: _has_scale_terms(c) and not _has_zero_ratios(c)
    ),
    Refusal(ALL, ["fit"], "varying", lambda case: _has_hurdle(case) and case.has("varying(")),
    Refusal(ALL, ["proportionality"], "flow", _has_hurdle),
    Refusal({"clogit"}, ["likelihood"], "probabilit"),
    Refusal({"clogit"}, ["distribution", "moments", "restricted_mean"], "probabilit"),
    Refusal({"clogit"}, ["forecast"], "distribution"),
    Refusal({"clogit"}, ["plot_distribution", "plot_diagnostics", "comparison"], "clogit"),
    # families.md
    Refusal(QUASI, ["distribution", "moments", "restricted_mean", "forecast"], "only a mean"),
    Refusal(QUASI, ["likelihood", "criteria"], "only a mean"),
    Refusal(QUASI, ["plot_distribution"], "only a mean|needs a covariate"),
    Refusal(QUASI, ["likelihood_ratio"], "F test", lambda c: _has_scale_terms(c) or c.has("| h)")),
    # multinomial.md
    Refusal({"multinomial"}, ["fit"], "takes no", _has(*LOCATION_ONLY, "offset(", "shape=")),
    Refusal(
        {"multinomial"}, ["distribution", "moments", "restricted_mean", "forecast"], "no order"
    ),
    Refusal({"multinomial"}, ["proportionality"], "flow"),
    Refusal({"multinomial"}, ["fit"], "maxlags", lambda case: case.options == {"cov_type": "HAC"}),
    # survival.md
    Refusal(PARTIAL_LIKELIHOODS, ["fit"], "joint", _has("joint(")),
    Refusal({"quasipoisson", "quasibinomial"}, ["fit"], "joint", _has("joint(")),
    Refusal(PARTIAL_LIKELIHOODS, ["adam"], "adam"),
    Refusal(STEP_BASELINES, ["likelihood"], "density"),
    Refusal({"coxph"}, ["moments"], "mean"),
    Refusal({"finegray"}, ["fit"], "varying", _has("varying(")),
    Refusal({"finegray"}, ["distribution", "moments", "restricted_mean", "forecast"], "finegray"),
    Refusal({"finegray"}, ["likelihood_ratio"], "likelihood.ratio"),
    Refusal(
        ALL - {"finegray"},
        ["fit"],
        "maxlags",
        lambda case: _has_causes(case) and case.options == {"cov_type": "HAC"},
    ),
    Refusal(
        {"cox"},
        ["fit"],
        "varying",
        lambda case: (
            case.has("varying(") and (_has_scale_terms(case) or "Interval" in case.response)
        ),
    ),
    # loair.md
    Refusal({"loair"}, ["fit"], "loair", _has_nonlinear_terms),
    # data.md
    Refusal({"loair"}, ["fit"], "missing", _keeps_missing_values),
    # results.md
    Refusal({"clogit", "loair"}, ["fit"], "sampling", _has_sampling_weights),
    Refusal(ALL, ["fit"], "sampl", lambda case: _has_sampling_weights(case) and case.has("| h)")),
    Refusal(ALL, ["likelihood_ratio"], "likelihood.ratio", _has_sampling_weights),
    Refusal(ALL, ["likelihood_ratio"], "likelihood.ratio", _has("deep(")),
    Refusal(ALL, ["likelihood_ratio"], "search", _has("interactions("), certain=False),
    Refusal(ALL - {"polr"}, ["thresholds"], "polr"),
    Refusal({"polr"}, ["thresholds"], "joint", _has("joint("), certain=False),
    # forecasting.md
    Refusal(ALL, ["backtest"], "", _has_no_numbers_to_forecast),
    # averages.md, validation.md and comparison.md
    Refusal({"clogit"}, ["averages", "plot_average", "validation"], "clogit"),
    Refusal(
        ALL,
        ["comparison"],
        "baseline",
        lambda case: case.response.startswith(("Causes", "Interval")),
    ),
    # The manual does not list these, in which the quantity that is asked for does not exist.
    Refusal({"coxph"}, ["forecast"], "distribution"),
    # A joint term may keep its network, or spend as many degrees of freedom as the other terms.
    Refusal(
        ALL, ["likelihood_ratio"], "likelihood.ratio|degrees of freedom", _has("joint("), False
    ),
    Refusal(
        {"polr", "logit", "probit"},
        ["restricted_mean"],
        "restricted mean",
        lambda case: "Binomial" not in case.response,
    ),
    Refusal(BINARY | LOG_LINKS | IDENTITY_LINKS, ["proportionality"], "flow|threshold"),
    Refusal(
        ALL, ["proportionality"], "term", lambda case: case.parts["location"] in ("1", "varying(x)")
    ),
    Refusal(ALL, ["plot_ratios"], "linear", _has_nonlinear_terms, certain=False),
]


def expected_refusals(step, case):
    """Return the refusals that apply to this step of a case, any of which may come first."""
    return [
        each
        for each in REFUSALS
        if step in each.steps and case.name in each.models and each.when(case)
    ]
