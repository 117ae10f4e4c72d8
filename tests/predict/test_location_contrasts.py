"""Contrasts on the scale of the coefficients, and what a bare table of ratios warns of."""

import warnings

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from drift_formula import DataError, DataWarning, drift, table

LIMITS = ["estimate", "lower", "upper"]


@pytest.fixture(scope="module")
def rows():
    rng, n = np.random.default_rng(3), 300
    rows = pd.DataFrame({"x": rng.normal(size=n), "g": rng.choice(["a", "b", "c"], n)})
    rows["t"] = 50 * rng.exponential(np.exp(0.4 * rows.x + 0.5 * (rows.g == "b")))
    return rows.assign(
        z=rng.normal(size=n),
        d=rng.integers(3, size=n),
        k=rng.negative_binomial(15, 0.8, n),
        level=pd.qcut(rows.t, 4, labels=False),
        set=np.arange(n) // 5,
        case=np.arange(n) % 5 == 0,
    )


@pytest.mark.parametrize(
    "formula",
    [
        "Surv(t, d > 0) | x + g ~ cox",
        "Surv(t, d > 0) | x + g ~ coxph",
        "Surv(t, d > 0) | x + g ~ weibull",
        "Causes(t, d) | x + g ~ finegray(cause=2)",
        "Causes(t, d) | x + g ~ coxph",
        "Causes(t, d) | x + g ~ lognormal",
        "level | x + g ~ polr(base='gumbel_min')",
        "level | x + g + (1 | set) ~ polr",
        "k | x + g ~ negbin",
        "case | x + g + strata(set) ~ clogit",
    ],
)
def test_without_interactions_they_are_the_coefficients_and_ratios(rows, formula):
    results = drift(formula, rows).fit()
    cause, prefix = (2, "2:") if "2:x" in results.params else (None, "")
    for variable, own in ("x", ["x"]), ("g", ["g[T.b]", "g[T.c]"]):
        names = [prefix + name for name in own]
        shift = results.contrast(variable, "location", cause=cause)
        assert_allclose(shift["estimate"], results.params[names], 1e-6)
        assert_allclose(shift["pvalue"], results.pvalues[names], 1e-5)
        ratio = results.contrast(variable, "location", kind="ratio", cause=cause)
        assert_allclose(ratio[LIMITS], results.ratios().loc[names], 1e-6)


def test_a_subgroups_effect_is_that_of_the_nested_model(rows):
    crossed, nested = (drift(f"t | {terms} ~ normal", rows).fit() for terms in ("g * x", "g / x"))
    found = crossed.contrast("x", "location", by="g")
    assert_allclose(found[["estimate", "se"]].T, [nested.params[3:6], nested.bse[3:6]], 1e-6)
    with pytest.raises(ValueError, match="is not a ratio"):
        crossed.contrast("x", "location", kind="ratio")


@pytest.mark.parametrize("terms", ["varying(g)", "x:g + strata(g)"])
def test_an_effect_that_is_no_shift_is_refused(rows, terms):
    with pytest.raises(ValueError, match="not a single shift"):
        drift(f"t | {terms} ~ coxph", rows).fit().contrast("g", "location")


@pytest.mark.parametrize("terms", ["g + deep(x, z)", "s(x, by=g)"])
def test_ratios_are_the_contrasts_with_all_else_held_fixed(rows, terms):
    results = drift(f"t | {terms} ~ lognormal", rows).fit()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*as known")
        contrasts = results.contrast("g", "location", kind="ratio")["estimate"]
    assert_allclose(results.ratios().iloc[:, 0], contrasts, rtol=1e-3)
    assert "not adjusted" not in str(table(results)) + str(results.summary())


def test_listed_levels_keep_their_order_and_their_reference(rows):
    results = drift(
        "k | C(g, levels=['c', 'a', 'b']) + C(d, levels=[2, 1, 0]) ~ negbin", rows
    ).fit()
    effect = results.partial_effect("g")
    assert effect["g"].tolist() == ["c", "a", "b"]
    assert_allclose(effect["effect"], [0, *results.params[1:3]], atol=1e-12)
    assert results.contrast("g")["contrast"].tolist() == ["a - c", "b - c"]
    assert results.contrast("d")["contrast"].tolist() == ["1 - 2", "0 - 2"]
    for figure in results.plot_effects("g"), results.plot_diagnostics(terms="g"):
        assert [tick.get_text() for tick in figure.axes[-1].get_yticklabels()] == ["c", "a", "b"]


def test_overdispersion_is_tested_on_its_boundary(rows):
    with pytest.warns(DataWarning, match="overdispersed"):
        tight = drift("k | x ~ poisson", rows).fit()
    statistic, pvalue, df = drift("k | x ~ negbin", rows).fit().compare_lr_test(tight)
    assert df == 1 and pvalue == pytest.approx(stats.chi2.sf(statistic, 1) / 2, abs=0)
    with pytest.raises(ValueError, match="scale is on the boundary"):
        drift("k | x | z ~ negbin", rows).fit().compare_lr_test(tight)


def test_a_plot_along_a_covariate_is_of_no_one_group(rows):
    grouped = rows.assign(level=pd.qcut(rows.x + np.sin(rows.set), 4, labels=False))
    results = drift("level | g + (1 | set) ~ polr", grouped).fit()
    for given, title in (None, "over all set"), ({"set": 2}, "at set = 2"):
        ax = results.plot_distribution(given, along="g").axes[0]
        expected = results.predict({"g": "a", "set": 2}, marginal=given is None).iloc[0]
        assert ax.get_title() == title
        assert_allclose(ax.lines[0].get_ydata(), expected)


def test_slips_of_a_new_user_are_named(rows):
    with pytest.warns(UserWarning) as caught:
        drift("k | offset(t) ~ poisson", rows).fit()
    assert any("write offset(log(t))" in str(each.message) for each in caught)
    with pytest.raises(DataError, match=r"offset\(log\(exposure\)\)"):
        drift("k / t | x ~ poisson", rows)
    with pytest.raises(DataError, match="write - g"):
        drift("t | x + g ~ normal", rows.query("g == 'a'")).fit().predict(rows)
    with pytest.warns(DataWarning, match="every group gets the same"):
        drift("case ~ 1", rows).fit().average(by="g", debias=False)
    with pytest.raises(ValueError, match="censoring hides"):
        drift("Surv(t, d > 0) | x ~ weibull", rows).fit().residuals("pearson")
