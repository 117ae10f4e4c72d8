"""predict(which="terms"), importance and concurvity."""

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from drift_formula import drift, load

R = json.loads(Path(__file__).with_name("term_references.json").read_text())
DATA = pd.DataFrame(R["data"]).assign(
    time=lambda d: np.exp(d["y"] / 3),
    status=np.arange(300) % 3,
    k=lambda d: np.exp(d["y"] / 2).round(),
    site=np.arange(300) % 31,
)


def test_terms_are_those_of_r():
    terms = drift("y | t + g + poly(x, 2) + t:g ~ normal", DATA).fit().predict(DATA[:5], "terms")
    expected = pd.DataFrame(R["terms"])
    pd.testing.assert_frame_equal(terms, expected, atol=1e-6, check_column_type=False)
    assert terms.attrs["constant"]["location"] == pytest.approx(R["constant"])


@pytest.mark.filterwarnings("ignore::drift_formula.DataWarning")
@pytest.mark.parametrize(
    "formula",
    [
        "y | nb(t) + x*g + offset(z) | s(x) + offset(z / 9) ~ normal",
        "y | 0 + x + (1 + t | site) + (1 | g) ~ normal",
        "y | s(t, by=g) + te(x, z) | z ~ drift",
        "Surv(time, status > 0) | s(t) + x + offset(z) + strata(g) ~ coxph",
        "Surv(time, status > 0) | t + varying(x) ~ cox",
        "Surv(time, status > 0) | t + g | x ~ weibull",
        "k | s(t) + offset(z) + g ~ poisson",
        "y > 2 | s(t) + g ~ logit",
        "y | t + lags(x, 2) + strata(g) ~ colr",
    ],
)
def test_the_terms_of_each_part_add_up(formula):
    results = drift(formula, DATA).fit()
    terms = results.predict(which="terms")
    np.testing.assert_allclose(terms.mean(), 0, atol=1e-9)
    scale, constant = terms.columns.str.startswith("scale:"), terms.attrs["constant"]
    total = terms.loc[:, ~scale].sum(axis=1, skipna=False) + constant["location"]
    np.testing.assert_allclose(total, results.predict(which="location"), atol=1e-8)
    if scale.any():
        total = terms.loc[:, scale].sum(axis=1) + constant["scale"]
        np.testing.assert_allclose(np.exp(total), results.predict(which="scale"))
    np.testing.assert_allclose(results.importance()[terms.columns], terms.std(ddof=0))


def test_each_cause_has_its_terms(tmp_path):
    results = drift("Causes(time, status) | t + x ~ coxph", DATA).fit()
    alone = drift("Surv(time, status == 2) | t + x ~ coxph", DATA).fit()
    results.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    pd.testing.assert_frame_equal(
        loaded.predict(DATA, "terms", cause=2), alone.predict(DATA, "terms")
    )
    assert loaded.importance()["2:t"] == pytest.approx(alone.importance()["t"])
    assert loaded.concurvity().loc["2:t", "closest"] == "2:x"


def test_terms_refuse_what_they_cannot_honour_and_keep_the_index():
    results = drift("y | t + g ~ normal", DATA).fit()
    new = DATA[7:9].assign(t=[np.nan, 0.5])
    assert results.predict(new, "terms").isna().all(axis=1).to_dict() == {7: True, 8: False}
    assert results.predict(new[:0], "terms").shape == (0, 2)
    with pytest.raises(ValueError, match="takes no at="):
        results.predict(new, "terms", at=1)
    with pytest.raises(ValueError, match="partial_effect"):
        results.get_prediction(new, "terms")


def test_concurvity_and_importance_are_near_mgcv():
    results = drift("y | s(t, k=8) + s(x, k=8) + s(z, k=8) ~ normal", DATA).fit()
    found = results.concurvity()
    np.testing.assert_allclose(found["worst"], R["worst"], atol=0.02)
    np.testing.assert_allclose(found["observed"], R["observed"], atol=0.02)
    np.testing.assert_allclose(results.importance()[found.index], R["importance"], rtol=0.03)
    assert found["closest"].tolist()[:2] == ["s(x, k=8)", "s(t, k=8)"]
    assert "above all by s(t, k=8)" in results.summary().extra_txt


def test_the_concurvity_of_lines_is_r_squared():
    from statsmodels.formula.api import ols

    found = drift("y | x + t + g ~ normal", DATA).fit().concurvity().loc["x"]
    expected = ols("x ~ t + g", DATA).fit()
    assert found["observed"] == pytest.approx(expected.rsquared, abs=1e-6)
    assert found["adjusted"] == pytest.approx(expected.rsquared_adj, abs=1e-6)


@pytest.fixture(scope="module")
def wide():
    rng = np.random.default_rng(0)
    data = pd.DataFrame(rng.normal(size=(250, 10))).add_prefix("x")
    data["y"] = data["x7"] ** 2 + 0.7 * data["x2"] + 0.3 * data["x5"] + 0.3 * rng.normal(size=250)
    return drift("y | nb(.) ~ normal", data).fit()


def test_many_columns_on_few_rows_are_no_concurvity(wide):
    assert wide.concurvity()["adjusted"].max() < 0.3
    assert "reproduce" not in wide.summary().extra_txt


def test_many_terms_are_in_order_with_or_without_their_rows(wide, tmp_path):
    wide.save(tmp_path / "model")
    first = ["nb(x7)", "nb(x2)", "nb(x5)"]
    for results in (wide, load(tmp_path / "model")):
        assert results.importance().index[:3].tolist() == first
        assert [row[0] for row in results.summary().tables[2].data[1:4]] == first
        assert results.term_tests().index[0] == "nb(x0)"
    figure = results.plot_effects()
    assert [ax.get_title() for ax in figure.axes[:3]] == first
    plt.close(figure)
