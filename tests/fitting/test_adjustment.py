"""A term beside a network is adjusted for the network's inputs. Each truth is simulated."""

import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.special import expit

from drift_formula import DataWarning, drift, load, pool, table


@pytest.fixture(scope="module")
def rows():
    """The confounder c is an interaction and a curve, so no sum of terms could adjust for it."""
    rng, n = np.random.default_rng(0), 900
    u, v, w, idle = rng.normal(size=(4, n))
    c = u * v + np.sin(2 * w)
    treated, coin = rng.binomial(1, expit(c)), rng.binomial(1, 0.5, n)
    dose, noise = 0.7 * c + rng.normal(size=n), rng.normal(size=n)
    frame = pd.DataFrame({"u": u, "v": v, "w": w, "idle": idle, "c": c, "T": treated})
    time = rng.exponential(np.exp(0.5 * treated - 0.8 * c))
    latent = c - 0.7 * treated + rng.logistic(size=n)
    return frame.assign(
        y=treated + 1.5 * c + noise,
        coin=coin,
        trial=coin + 1.5 * c + noise,
        modified=(1 + idle) * treated + 1.5 * c + noise,
        dose=dose,
        response=np.tanh(dose) + c + noise,
        faint=treated + 0.3 * c + noise,
        time=time.clip(max=3),
        event=time < 3,
        grade=pd.Categorical(np.digitize(latent, [-1.5, 0, 1]), ordered=True),
        count=rng.poisson(np.exp(0.4 * treated + 0.4 * c)),
        loud=noise * np.exp(0.3 * treated + 0.4 * c),
    )


NETWORK = "deep(u, v, w, idle)"


@pytest.fixture(scope="module")
def adjusted(rows):
    return drift(f"y | T + {NETWORK} ~ normal", rows).fit()


def check_against_the_true_model(formula, rows, name="T", network=NETWORK):
    """The model that is told c has the same noise, so it is a sharper reference than the truth."""
    found, oracle, naive = (drift(formula.format(x), rows).fit() for x in (network, "c", "1"))
    assert abs(naive.params[name] - oracle.params[name]) > 3 * found.bse[name]
    assert abs(found.params[name] - oracle.params[name]) < 1.5 * found.bse[name]
    assert 0.9 < found.bse[name] / oracle.bse[name] < 1.5
    return found


@pytest.mark.filterwarnings("ignore:The counts are overdispersed")  # if c is left out
@pytest.mark.parametrize(
    "formula",
    [
        "y | T + nb(u) + nb(v) + nb(w) + {} ~ normal",
        "faint | T + {} ~ normal",
        "grade | T + {} ~ polr",
        "count | T + {} ~ poisson",
        "Surv(time, event) | T + {} ~ coxph",
    ],
)
def test_a_confounded_treatment_gets_its_adjusted_effect(rows, formula):
    if "nb(u)" in formula:  # curves cannot adjust for the product
        assert drift(formula.format("1"), rows).fit().params["T"] > 1.6
    check_against_the_true_model(formula, rows)


def test_a_term_of_the_scale_is_adjusted_too(rows):
    check_against_the_true_model("loud | 1 | T + {} ~ normal", rows, "scale:T")


def test_a_treatment_that_the_network_also_reads_gets_its_average_effect(rows):
    results = drift("modified | T + deep(u, v, w, idle, T) ~ normal", rows).fit()
    assert abs(results.params["T"] - 1 - rows["idle"].mean()) < 2 * results.bse["T"] < 0.25
    treated, untreated = (results.predict(rows.assign(T=level)) for level in (1, 0))
    assert (treated - untreated).mean() == pytest.approx(results.params["T"], abs=0.1)
    assert np.corrcoef(treated - untreated, rows["idle"])[0, 1] > 0.8


@pytest.mark.parametrize("network", [NETWORK, "deep(u, v, w, dose)"])
def test_a_confounded_curve_is_adjusted(rows, network):
    results, doses = drift(f"response | nb(dose) + {network} ~ normal", rows).fit(), [-2, -1, 1, 2]
    band = results.partial_effect("nb(dose)", doses, reference=[0])
    assert (np.abs(band["effect"] - np.tanh(doses)) < 3 * band["se"]).all()
    assert band["se"].max() < 0.2


def test_a_network_shortens_the_interval_of_a_randomised_treatment(rows):
    found, oracle, plain = (
        drift(f"trial | coin + {x} ~ normal", rows).fit().bse["coin"] for x in (NETWORK, "c", "1")
    )
    assert found < 1.2 * oracle < 0.7 * plain


def test_a_term_without_effect_is_not_significant_for_being_confounded(rows):
    null = rows.assign(y=rows["y"] - rows["T"])
    assert drift("y | T ~ normal", null).fit().term_tests().pvalue["T"] < 1e-10
    assert drift(f"y | T + {NETWORK} ~ normal", null).fit().term_tests().pvalue["T"] > 0.05


@pytest.mark.parametrize(
    ("random", "options"), [("", {"cov_type": "cluster", "groups": "g"}), (" + (1 | g)", {})]
)
def test_a_treatment_of_whole_groups_is_adjusted_for_their_traits(random, options):
    rng, g = np.random.default_rng(1), np.repeat(np.arange(120), 6)
    trait, shared, other = rng.normal(size=(3, 120))
    treated = rng.binomial(1, expit(2 * np.cos(2 * trait)))
    y = (treated + 2 * np.cos(2 * trait) + shared / 2)[g] + rng.normal(size=len(g))
    rows = {"g": g, "trait": trait[g], "other": other[g], "T": treated[g], "y": y}
    results = drift(f"y | T + deep(trait, other){random} ~ normal", rows).fit(**options)
    assert drift("y | T ~ normal", rows).fit().params["T"] > 2
    assert abs(results.params["T"] - 1) < 2.5 * results.bse["T"]
    assert 0.11 < results.bse["T"] < 0.25


def test_every_report_has_the_adjusted_estimate_and_none_excuses_it(adjusted):
    assert abs(adjusted.params["T"] - 1) < 2 * adjusted.bse["T"] < 0.2
    with pytest.warns(DataWarning, match="fits are the same"):
        pooled = pool([adjusted] * 2)
    assert_allclose(
        [pooled.params["T"], pooled.bse["T"]], [adjusted.params["T"], adjusted.bse["T"]]
    )
    assert adjusted.term_tests().statistic["T"] == pytest.approx(adjusted.tvalues["T"] ** 2)
    for shown in adjusted.summary(), pooled.summary(), table(adjusted):
        assert "not adjusted" not in (text := " ".join(str(shown).split()))
        assert "conditional on" not in text
    assert "adjusted for its inputs" in " ".join(str(adjusted.summary()).split())


def test_an_adjusted_fit_predicts_as_the_sum_of_its_terms_and_saves(adjusted, rows, tmp_path):
    effect = adjusted.partial_effect(NETWORK, rows)["effect"]
    total = adjusted.params["Intercept"] + adjusted.params["T"] * rows["T"] + effect
    assert_allclose(adjusted.predict(), total, atol=1e-6)
    assert np.std(total - rows["T"] - 1.5 * rows["c"]) < 0.4
    adjusted.save(tmp_path / "model")
    assert load(tmp_path / "model").predict(rows).equals(adjusted.predict(rows))


def test_each_of_two_networks_adjusts_for_its_inputs(rows):
    check_against_the_true_model("y | T + {} ~ normal", rows, network="deep(u, v) + deep(w, idle)")


def test_an_interaction_with_an_input_is_adjusted():
    """The confounder acts in one sex only, which must not pass for effect modification."""
    rng, n = np.random.default_rng(0), 1500
    vectors, sex = rng.normal(size=(n, 60)), rng.integers(0, 2, n)
    c = sex * vectors.sum(1) / 60**0.5
    treated = rng.binomial(1, expit(1.5 * c))
    rows = {"e": vectors, "sex": sex, "c": c, "T": treated}
    rows["y"] = treated + 1.5 * c + rng.normal(size=n)
    check_against_the_true_model("y | T * sex + {} ~ normal", rows, "T:sex", "deep(e, sex)")


@pytest.mark.parametrize("form", ["frequencies", "trials"])
def test_a_table_of_counts_is_adjusted_as_its_people_would_be(form):
    rng, cell = np.random.default_rng(0), np.arange(72) // 2
    effect, treated = rng.normal(size=36)[cell], np.arange(72) % 2
    trials = rng.poisson(1000 * expit((2 * treated - 1) * effect))
    cells = pd.DataFrame({"a": cell // 6, "b": cell % 6, "T": treated, "m": trials})
    cells["k"], response, weights = rng.binomial(trials, expit(effect)), "Binomial(k, m)", None
    if form == "frequencies":
        cells = pd.concat([cells.eval("y = 1\nw = k"), cells.eval("y = 0\nw = m - k")])
        response, weights = "y", "w"
    found, saturated = (
        drift(f"{response} | T + {terms} ~ logit", cells, weights=weights).fit()
        for terms in ("deep(C(a), C(b))", "C(a) * C(b)")
    )
    assert abs(found.params["T"] - saturated.params["T"]) < 1.5 * saturated.bse["T"]
    assert found.bse["T"] == pytest.approx(saturated.bse["T"], rel=0.2)


@pytest.mark.parametrize("term", ["bmi", "treated"])
def test_a_term_that_the_inputs_determine_is_warned_of_and_spoils_no_prediction(term):
    rng, n = np.random.default_rng(0), 1200
    rows = pd.DataFrame({"height": rng.normal(1.7, 0.1, n), "weight": rng.normal(75, 12, n)})
    rows["site"] = rng.choice([*"abcdef"], n)
    rows = rows.assign(bmi=rows.weight / rows.height**2, treated=1 * (rows.site < "d"))
    rows["y"] = rows.bmi / 5 + rows.treated + rng.normal(size=n)
    with pytest.warns(DataWarning, match=f"determine {term} almost exactly"):
        results = drift(f"y | {term} + deep(height, weight, site) ~ normal", rows[:600]).fit()
    for uncertainty in False, True:
        assert results.log_score(rows[600:], uncertainty=uncertainty) > -1.52
    assert drift(f"y | {term} + deep(weight, units=4) ~ normal", rows[:200]).fit().bse[term] < 0.3


def test_the_summary_says_when_a_network_is_left_out(rows):
    frozen = torch.nn.Linear(1, 1).requires_grad_(False)
    frozen.weight.zero_()
    model = drift("y | T + deep(idle, net=frozen) ~ normal", rows, context={"frozen": frozen})
    results = model.fit()
    assert "is left out" in (text := " ".join(str(results.summary()).split()))
    assert "adjusted" not in text
    assert results.params["T"] == pytest.approx(
        drift("y | T ~ normal", rows).fit().params["T"], 1e-3
    )
