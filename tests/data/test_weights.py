"""Weights count rows, and weights that do not are found out."""

import numpy as np
import pytest
import statsmodels.formula.api as smf
from numpy.testing import assert_allclose

from drift_formula import DataError, DataWarning, drift

FORMULA = "y | x + z ~ normal"


@pytest.fixture
def survey(frame):
    weights = np.random.default_rng(0).lognormal(size=len(frame))
    return frame.assign(w=weights / weights.mean(), unit=frame.index)


@pytest.mark.parametrize("formula", [FORMULA, "y | x ~ loair"])
def test_shares_are_refused(survey, formula):
    with pytest.raises(DataError, match=r"'w' add up to 1 over 60 rows.*weight_type="):
        drift(formula, survey.assign(w=survey.w / 60), weights="w")


@pytest.mark.parametrize("size", [0.1, 1, 1000])
def test_fractions_that_misstate_the_sample_size_warn(survey, size):
    with pytest.warns(DataWarning, match="'w' are not whole numbers.*weight_type=") as caught:
        results = drift(FORMULA, survey.assign(w=survey.w * size), weights="w").fit()
    assert [warning.filename for warning in caught] == [__file__]
    assert "not whole numbers" in results.summary().extra_txt.replace("\n", " ")


def test_the_advice_gives_the_errors_of_sampling_weights(survey):
    model = drift(FORMULA, survey, weights="w")
    results = model.fit(cov_type="cluster", groups="unit", use_correction=False)
    theirs = smf.wls("y ~ x + z", survey, weights=survey.w).fit(cov_type="HC0")
    assert_allclose(results.bse[:3], theirs.bse, rtol=0.01)


def test_the_type_of_weights_is_named(survey):
    assert drift(FORMULA, survey, weights="k", weight_type="frequency").fit().nobs == survey.k.sum()
    with pytest.raises(ValueError, match=r"frequency.*sampling.*precision"):
        drift(FORMULA, survey, weights="w", weight_type="analytic")
