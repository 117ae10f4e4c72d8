"""Nested groups, and groups that the fit did not see."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy import special, stats

from drift_formula import DataWarning, drift, load

NEW = {"school": [99], "room": [1]}


@pytest.fixture(scope="module")
def pupils():
    rng, rooms = np.random.default_rng(0), np.arange(600) // 5
    effect = rng.normal(0, 2, 30)[rooms // 4] + rng.normal(size=120)[rooms]
    columns = {"school": rooms // 4 + 1, "room": rooms % 4 + 1, "label": rooms}
    return pd.DataFrame(columns).assign(y=effect + rng.normal(size=600))


@pytest.fixture(scope="module")
def nested(pupils):
    return drift("y | re(school/room) ~ normal", pupils).fit()


@pytest.fixture(scope="module")
def by_adam(pupils):
    return drift("y | re(school) ~ normal", pupils).fit(method="adam", learning_rate=0.1)


def test_nested_codes_give_the_fit_of_distinct_labels(pupils, nested, tmp_path):
    labelled = drift("y | re(school) + re(label) ~ normal", pupils).fit()
    assert list(nested.random_sd.index) == ["re(school)", "re(school:room)"]
    assert_allclose(nested.random_sd, labelled.random_sd)
    nested.save(tmp_path / "model", data=True)
    assert_allclose(load(tmp_path / "model").predict(pupils[7:9]), labelled.predict()[7:9])


def test_each_nested_group_is_shown_though_its_code_is_also_a_number(pupils):
    results = drift("y | school + re(school/label) ~ normal", pupils).fit()
    shown = results.partial_effect("re(school:label)")
    assert len(shown) == 120 and shown["effect"].ne(0).all()


def test_the_mean_of_a_new_group_is_the_intercept(nested):
    assert_allclose(nested.predict(NEW), nested.params["Intercept"])
    unseen = nested.partial_effect("re(school)", [99]).iloc[0]
    assert_allclose([unseen.effect, unseen.se], [0, nested.random_sd.iloc[0]])


def test_uncertainty_adds_the_variance_of_each_group_that_is_new(nested):
    sigma, (school, room) = np.exp(nested.params["scale:Intercept"]), nested.random_sd
    rows = {"school": [99, 1, 1], "room": [1, 9, 1]}
    expected = [np.linalg.norm([sigma, school, room]), np.hypot(sigma, room), sigma]
    ratio = nested.distribution(rows, uncertainty=True).std() / expected
    assert_allclose(ratio, [1, 1.05, 1.08], atol=0.05)  # the estimates add a little of their own


def test_a_new_groups_probability_is_averaged_over_its_effect(pupils):
    results = drift("y > 2 | re(school) ~ logit", pupils).fit()
    sd = np.hypot(results.random_sd.iloc[0], results.bse["Intercept"])
    expected = stats.norm(results.params["Intercept"], sd).expect(special.expit, lb=-30, ub=30)
    assert results.predict(NEW, uncertainty=True)[0] == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(
    "call",
    [
        lambda results: results.distribution(NEW),
        lambda results: results.predict(NEW, "quantile", 0.9),
        lambda results: results.log_score(NEW | {"y": [0]}),
    ],
)
def test_adam_integrates_nothing_and_warns_that_the_spread_is_too_small(by_adam, call):
    with pytest.warns(DataWarning, match=r"re\(school\).*too small.*uncertainty=True") as caught:
        call(by_adam)
    assert [warning.filename for warning in caught] == [__file__]
