"""Effects that mean something only together with the other terms of their variables."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from drift_formula import DataWarning, drift

AT = pd.DataFrame({"x": [0.2, 0.9, 0.5], "g": ["c", "b", "a"], "z": 0.0})
REFERENCE = AT[2:]


@pytest.mark.parametrize(
    ("terms", "label", "options"),
    [
        ("s(x, by=g)", "s(x, by=g)", {}),
        ("nb(x) + nb(x, by=g)", "nb(x, by=g)", {}),
        ("s(x) + g + x:g", "x:g", {"combined": True}),
        ("x * g", "x:g", {"combined": True}),
    ],
)
def test_against_another_level_it_is_the_difference_of_locations(simulated, terms, label, options):
    results = drift(f"y | z + {terms} ~ normal", simulated).fit()
    effect = results.partial_effect(label, AT, reference=REFERENCE, **options).effect
    location = results.predict(AT, "location")
    assert_allclose(effect, location - location[2], atol=1e-9)


def test_the_error_of_a_combined_effect_is_that_of_its_contrast(simulated):
    ours = drift("y | x * g ~ normal", simulated).fit(cov_type="HC0")
    theirs = smf.ols("y ~ x * g", simulated).fit(cov_type="HC0")
    contrast = theirs.t_test(np.array([0, 0, 1, 0.2 - 0.5, 0, 0.2]))
    effect = ours.partial_effect("x:g", AT[:1], reference=REFERENCE, combined=True)
    assert_allclose(effect[["effect", "se"]], [[contrast.effect[0], contrast.sd[0, 0]]], 1e-6)
    with pytest.warns(DataWarning, match="x:g alone, without x, g.*combined=True"):
        ours.partial_effect("x:g", AT, reference=REFERENCE)


@pytest.mark.parametrize("model", ["normal", "boxcox"])
@pytest.mark.parametrize("reference", [None, {"x": [1.0], "g": ["b"]}])
@pytest.mark.parametrize("level", ["a", "c"])
def test_a_level_without_a_slope_has_an_effect_only_at_its_own_x(level, reference, model):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(rng.normal(size=(90, 2)), columns=["x", "y"]).assign(g=list("abc") * 30)
    rows.loc[rows.g == level, "x"] = 2.0
    at = pd.DataFrame({"x": [0.0, 1.0, 2.0] * 3, "g": list("aaabbbccc")})
    results = drift(f"y | x * g ~ {model}", rows).fit()
    effect = results.partial_effect("x:g", at, combined=True, reference=reference).effect
    known = (at.g != level) | (at.x == 2)
    assert effect.notna().equals(known)
    assert np.ptp(effect[known] - results.predict(at[known], "location")) < 1e-9
