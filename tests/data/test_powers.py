"""Powers of a variable far from zero all stay in the model."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from drift_formula import drift
from drift_formula.data import prepare

CUBIC = "year + I(year**2) + I(year**3)"


@pytest.fixture
def years(frame):
    year = np.random.default_rng(1).integers(2010, 2021, len(frame))
    cube = (year - 2015) ** 3 / 30
    return frame.assign(year=year, z=frame.z + cube, y=frame.y + 2 * cube)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (CUBIC, "year + I(u**2) + I(u**3)"),
        (f"{CUBIC} + {{year**4}}", "year + I(u**2) + I(u**3) + I(u**4)"),
        (f"h * ({CUBIC})", "h * (year + I(u**2) + I(u**3))"),
    ],
)
def test_the_fit_is_that_of_centred_powers(years, ours, theirs):
    results = drift(f"y | z + {ours} ~ normal", years).fit()
    expected = smf.ols(f"y ~ z + {theirs}", years.assign(u=years.year - 2015)).fit()
    assert_allclose(results.predict(years[:5]), expected.fittedvalues[:5], atol=1e-6)
    names = ["z", "year", "I((year - 2015) ** 3)"]
    assert_allclose(results.params[names], expected.params[["z", "year", "I(u ** 3)"]], rtol=1e-5)
    assert "powers of year - 2015" in " ".join(results.summary().extra_txt.split())


@pytest.mark.parametrize(
    "terms", ["year + I(year**2)", "year + I(year**3)", f"0 + {CUBIC}", f"{CUBIC} + h:I(year**3)"]
)
def test_powers_stay_as_typed_where_centring_is_needless_or_changes_the_model(years, terms):
    labels = prepare(f"y | {terms} ~ normal", years).encoder.formula.location.labels
    assert "2015" not in " ".join(labels)
