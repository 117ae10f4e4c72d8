"""Gamma and zero-inflated fits equal those of glm, mgcv and pscl."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from drift_formula import drift

REFERENCES = json.loads((Path(__file__).parent / "parametric_references.json").read_text())
DATA = pd.DataFrame(REFERENCES["data"])

pytestmark = pytest.mark.filterwarnings("ignore:The counts are overdispersed")


@pytest.mark.parametrize(
    ("formula", "expected"), REFERENCES["fits"].items(), ids=REFERENCES["fits"]
)
def test_a_fit_equals_rs(formula, expected):
    results = drift(formula, DATA).fit(reml=False)
    assert results.llf == pytest.approx(expected["llf"], abs=1e-5)
    np.testing.assert_allclose((results.params - expected["params"]) / results.bse, 0, atol=1e-3)
    np.testing.assert_allclose(results.predict(DATA.head()), expected["mean"], rtol=1e-4)
    if "bse" in expected:
        np.testing.assert_allclose(results.bse, expected["bse"], rtol=1e-3)
    if "zero" in expected:
        np.testing.assert_allclose(results.predict(DATA.head(), "zero"), expected["zero"], 1e-3)
        found = results.predict(DATA.head(), "probabilities", [0, 1, 2, 3])
        np.testing.assert_allclose(found, expected["probabilities"], rtol=1e-3)
        np.testing.assert_allclose(results.residuals("pearson")[:5], expected["pearson"], atol=1e-4)
