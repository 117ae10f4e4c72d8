"""The fits behind format_2: a formula, options for `drift`, and options for `fit`."""

ADAM = {"method": "adam", "learning_rate": 0.05, "epochs": 8}
LOAIR = {"units": (4, 3), "epochs": 30}
SAMPLING = {"weights": "w", "weight_type": "sampling"}
KEEP = {"missing": "keep"}

CASES = {
    # Transformation models.
    "drift": ("y | nb(x, period=1) + g | z ~ drift(units=4)", {}, {}),
    "boxcox": ("y | te(x, z, k=(4, 3), period=(1, None)) ~ boxcox(order=4)", {}, {}),
    "colr": ("Interval(lower, upper) | s(x, by=g, k=4) ~ colr(order=4)", {}, {}),
    "normal": ("y | x + s(x, k=5) + z + offset(z) | s(z, k=4) ~ normal", {}, {}),
    "cox": ("Surv(entry, time, event) | s(x, k=4) + z + strata(g) ~ cox(order=3)", {}, {}),
    "weibull": ("Surv(time, event) | x + g ~ weibull", {}, {"cov_type": "HC0"}),
    "lognormal": ("Surv(time, event) | nb2(x, z, units=3) ~ lognormal", {}, {}),
    "loglogistic": ("time | doubled(x) + I(z / unit) ~ loglogistic", {"weights": "w"}, {}),
    "polr": ("grade | s(x, k=5) + g | z ~ polr", {}, {}),
    "logit": ("event ~ x + g", {}, {}),
    "probit": ("Binomial(w - 1, w + 1) | x + g ~ probit", {}, {}),
    "count": ("visits | x + g ~ count(units=3)", {}, {}),
    "support": ("maximum(y - 1, 0) | x + g ~ drift(units=3, support=(0, None))", {}, {}),
    "joint": ("y | z + joint(x, flag) ~ normal", {}, {}),
    # Counts.
    "poisson": ("visits | s(x, k=5) + strata(g) + offset(log(time)) ~ poisson", {}, {}),
    "negbin": ("visits | x + g | z ~ negbin", {}, {}),
    # Partial likelihoods and competing risks.
    "coxph": ("Surv(time, event) | x + z + g ~ coxph", {}, {}),
    "coxph_strata": ("Surv(entry, time, event) | s(x, k=4) + z + strata(flag) ~ coxph", {}, {}),
    "coxph_ties": ("Surv(ceil(time), event) | x + offset(z) ~ coxph", {"weights": "w"}, {}),
    "coxph_breslow": ("Surv(ceil(time), event) | x + z ~ coxph(ties='breslow')", SAMPLING, {}),
    "coxph_frailty": ("Surv(exp(by_site / 3), event) | x + (1 | site) ~ coxph", {}, {}),
    "coxph_no_terms": ("Surv(time, event) | 1 ~ coxph", {}, {}),
    "finegray": ("Causes(time, event * w) | x + z ~ finegray(cause=2)", {}, {}),
    "clogit": ("event | s(x, k=4) + z + strata(site) ~ clogit", {}, {}),
    "causes_coxph": ("Causes(time, event * w) | x + flag ~ coxph", {}, {}),
    "causes_weibull": (
        "Causes(time, event * w) | x + g ~ weibull",
        {},
        {"cov_type": "cluster", "groups": "site"},
    ),
    # Effects that change along the response.
    "varying_coxph": ("Surv(time, event) | varying(x) + z ~ coxph", {}, {}),
    "varying_cox": ("Surv(time, event) | varying(x) ~ cox(order=3)", {}, {}),
    "varying_polr": ("grade | varying(z) + x ~ polr", {}, {}),
    "varying_colr": ("y | varying(z) ~ colr(order=4)", {}, {}),
    # Mixed models.
    "mixed_slopes": ("by_site | x + (x | site) ~ normal", {}, {}),
    "mixed_singular": ("y | x + (x | site) ~ normal", {}, {}),
    "mixed_crossed": ("by_site | x + (1 | site) + (1 | g) ~ normal", {}, {}),
    "mixed_nested": ("visits | z + (1 | g/site) ~ poisson", {}, {}),
    "mixed_logit": ("by_site > 3 | z + (1 | site) ~ logit", {}, {}),
    "mixed_scale": ("by_site | s(x, k=4) + (x || site) | (1 | site) ~ normal", {}, {}),
    # Smooth terms.
    "s_by_number": ("y | s(x, k=4) + s(x, by=z, k=4) ~ normal", {}, {}),
    "nb_by_number": ("y | nb(x, by=center(z)) ~ normal", {}, {}),
    "nb_by_factor": ("y | nb(x, by=flag) ~ normal", {}, {}),
    "nb_units": ("y | nb(x, by=flag, units=4) | nb(z, units=(3, 3)) ~ normal", {}, {}),
    "learnt_units": ("jump | z + nb(x) ~ normal", {}, {}),
    "radial": ("y | nb2(x, z) ~ normal", {}, {}),
    "shapes": ("y | nb(z, shape='increasing') + s(x, k=5, shape='convex') ~ normal", {}, {}),
    "pair": ("y | x + g + pair(x, g) ~ normal", {}, {}),
    "interactions": ("I(y + 6 * x * flag) | s(x, k=4) + flag + interactions(1) ~ normal", {}, {}),
    "dots": ("y | s(., k=4) | s(., k=4) ~ normal", {}, {}),
    "missing": ("y | s(gappy, k=4) + x + g | gappy ~ normal", KEEP, {}),
    # Networks.
    "deep": ("y | deep(x, z, g, units=(4, 3), dropout=0.1) ~ normal", {}, {}),
    "deep_beside": ("y | z + s(x, k=5) + deep(x, z, units=4) ~ normal", {}, {}),
    "deep_default": ("y | g + deep(x, z) ~ normal", {}, {}),
    "deep_dots": ("y | s(., k=4) + deep(., units=3) ~ normal", KEEP, {}),
    "deep_net": ("y | deep(x, z, net=network) ~ normal", {}, {}),
    "deep_net_beside": ("y | z + s(x, k=5) + deep(x, z, net=network) ~ normal", {}, {}),
    "deep_net_scale": ("y | g | deep(x, z, net=network) ~ normal", {}, {}),
    "deep_coxph": ("Surv(time, event) | z + deep(x, z, units=3) ~ coxph", {}, {}),
    "adam": (
        "y | g + nb(x, units=(4, 3)) + nb2(x, z, units=(3, 2)) + deep(z, w, units=3)"
        " | nb(z, units=3) ~ drift(units=(3, 3))",
        {},
        ADAM,
    ),
    "adam_linear": ("Surv(time, event) | x + s(z, k=4) + re(g) ~ weibull", {}, ADAM),
    "adam_net": ("y | x + deep(x, z, net=network) ~ normal", {}, ADAM),
    # Rows that are not independent.
    "survey": ("y | x + g ~ normal", SAMPLING, {"cov_type": "cluster", "groups": "site"}),
    "survey_strata": ("event | x + z ~ logit", SAMPLING, {"strata": "g"}),
    "two_way_clusters": ("y | x ~ normal", {}, {"cov_type": "cluster", "groups": ["site", "g"]}),
    "lags": ("y | lags(y, 2) + x | lags(y, 1) ~ normal", {"time": "day"}, {}),
    "hac": ("y | x + z ~ normal", {"time": "hour"}, {"cov_type": "HAC"}),
    # Transforms, kinds of column and fits at the edge.
    "transforms": (
        "scale(y) | poly(x, 2) + bs(z, df=4) + cr(time, df=3, constraints='center')"
        " + C(g, contr.sum) ~ normal",
        {},
        {},
    ),
    "dates": ("y | s(born, k=4) + seen + category | waited ~ normal", {}, {}),
    "aliased": ("y | z + I(2 * z) + x ~ normal", {}, {}),
    "separated": ("rare | x + g ~ logit", {}, {}),
    "coxph_nested": ("Surv(time, event) | x ~ coxph", {}, {}),
    "loair": ("y | x + log(z) + g ~ loair", {"weights": "w"}, LOAIR),
    "loair_separate": ("y | x + z ~ loair", {}, {**LOAIR, "architecture": "separate"}),
}
NESTED = {"coxph": "coxph_nested"}
# Fits have 120 rows, but a step needs more before it earns a unit of its own.
ROW_COUNTS = {"learnt_units": 300}
# Cases whose rows are indexed by a column.
INDEX = {"dates": "workday"}
# The columns that a dot stands for.
COLUMNS = {"dots": ["y", "x", "flag", "site"], "deep_dots": ["y", "x", "gappy", "site"]}
# Values of the response to predict at, where 1 and 2 are not among them.
AT = {
    **{name: ["low", "mid"] for name in ("polr", "varying_polr")},
    **{name: [0] for name in ("logit", "mixed_logit", "survey_strata", "separated")},
}
