"""The fits behind format_1/wide: a formula, options for `drift`, and options for `fit`."""

ADAM = {"method": "adam", "learning_rate": 0.05, "epochs": 8}
LOAIR = {"units": (4, 3), "epochs": 30}

CASES = {
    # Each model, with the options of its base and flow.
    "drift": ("y | nb(x, period=1) + g | z ~ drift(units=4)", {}, {}),
    "boxcox": ("y | te(x, z, k=(4, 3), period=(1, None)) ~ boxcox(order=4)", {}, {}),
    "colr": ("Interval(lower, upper) | s(x, by=g, k=4) ~ colr(order=4)", {}, {}),
    "normal": ("y | x + s(x, k=5) + z + offset(z) | s(z, k=4) + re(g) ~ normal", {}, {}),
    "cox": ("Surv(entry, time, event) | s(x, k=4) + z + strata(g) ~ cox(order=3)", {}, {}),
    "cox_network": (
        "Surv(time, status == 'dead') | x + g + offset(z) ~ cox(flow='nn', units=(3, 3))",
        {},
        {"cov_type": "HC0"},
    ),
    "weibull": (
        "Surv(time, one_two) | x + g + re(site) ~ weibull",
        {},
        {"cov_type": "cluster", "groups": "site"},
    ),
    "lognormal": ("Surv(time, event) | nb2(x, z, units=3) ~ lognormal", {}, {}),
    "loglogistic": ("time | doubled(x) + I(z / unit) ~ loglogistic", {"weights": "w"}, {}),
    "polr": ("grade | s(x, k=5, period=1) + g | z ~ polr", {}, {}),
    "logit": ("event ~ x + nb(flag) + g", {}, {}),
    "probit": ("status == 'dead' ~ 0 + g + x | z", {"family": "probit"}, {}),
    "count": ("visits | x + g ~ count(units=3)", {}, {}),
    "count_bernstein": ("visits | x ~ count(flow='bernstein', order=3, base='normal')", {}, {}),
    "gumbel_max": (
        "Interval(open_lower, open_upper) | x ~ drift(flow='linear', base='gumbel_max')",
        {},
        {},
    ),
    # Flows that vary.
    "polr_strata": ("rating | x + strata(flag) ~ polr(base='gumbel_min')", {}, {}),
    "linear_strata": ("Surv(time, event) | x + strata(g, flag) ~ weibull", {}, {}),
    "joint": ("y | z + joint(x, flag) ~ normal", {}, {}),
    # Transforms that learn from the rows, and codings of factors.
    "transforms": (
        "scale(y) | poly(x, 2) + center(z):g + standardize(w) + poly(visits, 2, raw=True)"
        " | scale(z) ~ normal",
        {},
        {},
    ),
    "splines": (
        "log(time) | bs(x, df=4) + cr(z, df=3, constraints='center')"
        " + cc(lower, df=3, constraints='center') ~ normal",
        {},
        {},
    ),
    "contrasts": (
        "y | C(g, contr.sum) + C(grade, contr.poly) + C(w, contr.helmert) + C(flag, contr.diff)"
        " + C(status, contr.SAS) + C(code, contr.treatment(20)):x ~ normal",
        {},
        {},
    ),
    "levels": (
        "C(g, levels=['c', 'a', 'b']) | C(status, levels=['dead', 'alive']) * x + `dose mg` ~ polr",
        {},
        {},
    ),
    # Kinds of column.
    "columns": ("y | flag + category + gappy + born_text | digits ~ normal", {}, {}),
    "dates": ("y | s(born, k=4) + seen + quarter | waited ~ normal", {}, {}),
    "calendar": ("Surv(born, ended, event) | z ~ cox(order=3)", {}, {}),
    "durations": ("Surv(ended - born, event) | z + I(born >= '2019-06-01') ~ weibull", {}, {}),
    # Series, on each kind of clock.
    "lags_zoned": ("y | lags(y, 2) + x | lags(y, 1) ~ normal", {"time": "day"}, {}),
    "lags_hours": ("y | lags(y, 1) + lags(x, 2) ~ boxcox(order=3)", {"time": "hour"}, {}),
    "lags_periods": ("visits | lags(visits, 2) ~ count(units=3)", {"time": "month"}, {}),
    "lags_month_ends": ("log(time) | lags(log(time), 1) ~ normal", {"time": "month_end"}, {}),
    "lags_numbers": ("y | lags(y, 1) ~ normal", {"time": "tick"}, {}),
    "lags_index": ("y | lags(y, 1) ~ normal", {}, {}),
    # Networks.
    "learnt_units": ("jump | z + nb(x) ~ normal", {}, {}),
    "trained_surface": ("wave | nb(x, units=(12, 6), activation='tanh') ~ normal", {}, {}),
    "nb_by": ("y | nb(x, by=flag, units=4, activation='gelu') | nb(z, units=3) ~ normal", {}, {}),
    "deep": ("y | x + deep(x, z, g, units=(4, 3), dropout=0.1) ~ normal", {}, {}),
    "deep_net": ("y | g | deep(x, z, net=network) ~ normal", {}, {}),
    "adam": (
        "y | g + nb(x, units=(4, 3)) + nb2(x, z, units=(3, 2)) + deep(z, w, units=3)"
        " | nb(z, units=3) ~ drift(units=(3, 3))",
        {},
        ADAM,
    ),
    "adam_linear": ("Surv(time, event) | x + s(z, k=4) + re(g) ~ weibull", {}, ADAM),
    # Fits at the edge.
    "aliased": ("y | z + I(2 * z) + x + I(0 * x + 1) | z + I(3 * z) ~ normal", {}, {}),
    "separated": ("rare | x + g ~ logit", {}, {}),
    "scale_offset": ("y | x | offset(log(z)) ~ colr(order=3)", {}, {}),
    "no_terms": ("y | 1 ~ normal", {}, {}),
    # Smaller models within "weibull" and "normal".
    "weibull_nested": ("Surv(time, one_two) | x ~ weibull", {}, {}),
    "normal_nested": ("y | x + z + offset(z) ~ normal", {}, {}),
    "loair": ("y | x + log(z) + g + I(2 * x) + born ~ loair", {"weights": "w"}, LOAIR),
    "loair_separate": (
        "y | 0 + x + scale(z) ~ loair",
        {},
        {**LOAIR, "architecture": "separate", "level": 0.99},
    ),
}
NESTED = {"weibull": "weibull_nested", "normal": "normal_nested"}
# Fits have 120 rows, but a step needs more before it earns a unit of its own.
ROW_COUNTS = {"learnt_units": 300}
# Cases whose rows are indexed by a column.
INDEX = {"lags_index": "workday", "columns": ["site", "hour"]}
# The columns that a dot stands for.
COLUMNS = {}
# Values of the response to predict at, where 1 and 2 are not among them.
AT = {
    "polr": ["low", "mid"],
    "polr_strata": [3, 5],
    "levels": ["c", "a"],
    "logit": [0],
    "probit": [0],
    "separated": [0],
    "calendar": ["2019-09-01", "2020-03-01"],
    "durations": [100, 300],
}
