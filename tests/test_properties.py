"""Random models on hard data. For a longer run, set DRIFT_EXAMPLES to the number of fits."""

import os
import warnings

import numpy as np
import pandas as pd
from hypothesis import HealthCheck, assume, event, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from drift_formula import ConvergenceWarning, DataError, DataWarning, FormulaError, drift

EXAMPLES = int(os.environ.get("DRIFT_EXAMPLES", "80"))
MODELS = {
    "y": ["drift", "boxcox", "colr", "normal", "drift(base='gumbel_max')", "normal(flow='nn')"],
    "Surv(time, event)": ["cox", "weibull", "lognormal", "loglogistic", "drift"],
    "Surv(entry, time, event)": ["cox", "weibull"],
    "Interval(lower, upper)": ["drift", "normal"],
    "grade": ["polr", "polr(base='gumbel_min')"],
    "event": ["logit", "probit"],
    "visits": ["count"],
}
TERMS = [
    "x",
    "z * g",
    "nb(x)",
    "s(z)",
    "nb2(x, z)",
    "te(x, z, k=4)",
    "re(h)",
    "nb(z, by=g)",
    "nb(x, period=2)",
]
HARDSHIPS = [
    "heavy tails",
    "ties",
    "outlier",
    "covariate outlier",
    "censoring",
    "constant",
    "strong",
]

models = st.sampled_from([(response, model) for response in MODELS for model in MODELS[response]])
locations = st.lists(st.sampled_from([*TERMS, "strata(g)", "joint(u)"]), max_size=3, unique=True)
scales = st.lists(st.sampled_from(["x", "g", "nb(x)", "s(z)"]), max_size=1)


def quick(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )


def make_rows(seed, n, hardships=()):
    rng = np.random.default_rng(seed)
    x, z, u = rng.normal(size=(3, n))
    noise = rng.standard_cauchy(n) if "heavy tails" in hardships else rng.normal(size=n)
    y = (30 if "strong" in hardships else 0.7) * np.sin(x) + noise
    y = y.round() if "ties" in hardships else y
    y[0] = 1e12 if "outlier" in hardships else y[0]
    x[-1] = 1e12 if "covariate outlier" in hardships else x[-1]
    time = np.where(y > 0, 1 + y, 1 / (1 + np.abs(y)))
    columns = {
        "x": x,
        "z": 0 * z if "constant" in hardships else z,
        "u": u,
        "g": rng.choice(["a", "b"], n),
        "h": rng.integers(6, size=n),
        "w": rng.integers(1, 3, n),
        "y": y,
        "time": time,
        "entry": time * rng.uniform(0, 0.5, n),
        "event": rng.uniform(size=n) < (0.05 if "censoring" in hardships else 0.7),
        "lower": np.floor(y),
        "upper": np.floor(y) + 1,
        "grade": np.digitize(y, [-1, 0, 1]),
        "visits": np.floor(time),
    }
    return pd.DataFrame(columns)


def write(model, location, scale):
    parts = [model[0], " + ".join(location) or "1", *scale]
    return f"{' | '.join(parts)} ~ {model[1]}"


@quick(EXAMPLES)
@given(
    models,
    locations,
    scales,
    st.integers(0, 999),
    st.sampled_from([2, 3, 5, 12, 40, 150]),
    st.sets(st.sampled_from(HARDSHIPS), max_size=2),
)
def test_a_fit_is_a_proper_distribution_or_says_what_is_wrong(
    model, location, scale, seed, n, hardships
):
    rows = make_rows(seed, n, hardships)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", DataWarning)
        warnings.simplefilter("ignore", ConvergenceWarning)
        try:
            results = drift(write(model, location, scale), rows).fit(progress=False)
        except (DataError, FormulaError):
            return event("refused")
        assert "Formula" in str(results.summary())
        if not results.converged:
            return event("warned")
        law, levels = results.distribution(rows[1:4]), np.array([[0.001], [0.3], [0.5], [0.95]])
        quantiles = law.ppf(levels)
        assert np.isfinite(results.llf)
        assert (quantiles[1:] >= quantiles[:-1]).all()
        assert_allclose(law.cdf(np.array([[-np.inf], [np.inf]])).mean(1), [0, 1])
        # A quantile is a float, which may overflow or be too coarse for a spike.
        step = 1 if law.discrete else 0
        below, above = (
            law.cdf(
                np.where(
                    np.isfinite(quantiles),
                    quantiles * (1 + side * 1e-8 * np.sign(quantiles)) + side * 1e-300,
                    quantiles,
                )
                - step * (side < 0)
            )
            for side in (-1, 1)
        )
        assert ((below <= levels + 1e-5) | np.isinf(quantiles)).all()
        assert (above >= levels - 1e-5).all()
    return event("proper")


def fitted_cdf(formula, rows, new, **options):
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        results = drift(formula, rows, **options).fit(cov_type="HC0")
    return results, results.predict(new, "cdf", [0, 1] if formula[0] in "gev" else [0.6, 1.5])


@quick(EXAMPLES // 4)
@given(
    models,
    st.lists(st.sampled_from([*TERMS[:-1], "joint(u)"]), max_size=2, unique=True),
    scales,
    st.integers(0, 999),
)
def test_units_order_and_duplicates_against_weights_change_nothing(model, location, scale, seed):
    rows = make_rows(seed, 150)
    formula = write(model, location, [] if model[0] == "event" else scale)
    weighted, expected = fitted_cdf(formula, rows, rows, weights="w")
    assume(weighted.fitted_model.joint is None)  # a network's folds are drawn by position

    def in_other_units(frame):
        return frame.assign(x=1e4 * frame.x + 1e6, z=frame.z / 1e3, u=frame.u - 50)

    repeated = rows.loc[rows.index.repeat(rows.w)].sample(frac=1, random_state=0)
    other, found = fitted_cdf(formula, in_other_units(repeated), in_other_units(rows))
    assert_allclose(found, expected, atol=1e-5)
    assert_allclose(
        [other.llf, other.bic, other.nobs], [weighted.llf, weighted.bic, weighted.nobs], rtol=1e-5
    )
    if "z * g" not in location:
        assert_allclose(other.term_tests(), weighted.term_tests(), 1e-3, 1e-4)
