"""The public scores against R, scipy, scikit-learn and closed forms."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats
from sklearn.metrics import brier_score_loss, roc_auc_score

from drift_formula import scores
from drift_formula.evaluation.scoring.arguments import Observations
from drift_formula.evaluation.scoring.rules import concordant_pairs, concordant_trials
from drift_formula.evaluation.scoring.standard_errors import RowScores, standard_error
from drift_formula.exceptions import DataError

R = json.loads(Path(__file__).with_name("scores.json").read_text())
ROWS = pd.DataFrame(R["rows"])
CURVES = stats.expon(scale=1 / ROWS["rate"].to_numpy())


def test_log_score_is_the_censored_likelihood_given_entry():
    expected = ROWS.event * np.log(ROWS.rate) - ROWS.rate * (ROWS.time - ROWS.entry)
    score = scores.log_score(CURVES, ROWS.time, ROWS.event, entry=ROWS.entry, weights=ROWS.weight)
    assert score == pytest.approx(np.average(expected, weights=ROWS.weight))


def test_log_score_of_counts_survives_the_far_tail():
    counts = stats.poisson([2.0, 2.0, 5000.0])
    assert scores.log_score(counts, [0, 900, 3]) == pytest.approx(counts.logpmf([0, 900, 3]).mean())


def test_class_probabilities_follow_the_order_of_the_categories():
    y = pd.Categorical(["high", "low"], ["low", "mid", "high"], ordered=True)
    table = pd.DataFrame([[0.2, 0.3, 0.5], [0.1, 0.6, 0.3]])
    assert scores.log_score(table, y) == pytest.approx(np.log([0.5, 0.1]).mean())
    assert scores.rps(table, y) == pytest.approx((0.2**2 + 0.5**2 + 0.9**2 + 0.3**2) / 2)


@pytest.mark.parametrize("z", [-40.0, -3.0, 0.0, 0.4, 7.0, 1e6])
def test_crps_matches_the_normal_closed_form(z):
    expected = 3 * (z * (2 * stats.norm.cdf(z) - 1) + 2 * stats.norm.pdf(z) - np.pi**-0.5)
    assert scores.crps(stats.norm(10, 3), [10 + 3 * z]) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("law", [stats.t(3), stats.lognorm(1.0), stats.gamma(0.5), stats.dgamma(4)])
def test_crps_matches_quadrature_of_its_definition(law):
    below = integrate.quad(lambda v: law.cdf(v) ** 2, law.support()[0], 1.3)[0]
    above = integrate.quad(lambda v: law.sf(v) ** 2, 1.3, np.inf)[0]
    assert scores.crps(law, [1.3]) == pytest.approx(below + above, rel=5e-3)


@pytest.mark.parametrize(("largest", "tolerance"), [(20.0, 1e-8), (3000.0, 1e-3)])
def test_rps_of_counts_matches_the_whole_sum(largest, tolerance):
    means, y = np.array([0.1, 3.0, largest, largest]), np.array([0, 9, largest + 7, 1])
    law, k = stats.nbinom(2, 2 / (2 + means)), np.arange(40_000)[:, None]
    expected = ((law.cdf(k) - (y <= k)) ** 2).sum(axis=0)
    for row in np.eye(4):
        assert scores.rps(law, y, weights=row) == pytest.approx(row @ expected, rel=tolerance)


def test_binary_scores_match_scikit_learn():
    rng = np.random.default_rng(0)
    p, w = rng.random(300).round(1), rng.random(300)
    y = rng.random(300) < p
    assert scores.concordance(p, y, weights=w) == pytest.approx(
        roc_auc_score(y, p, sample_weight=w)
    )
    assert scores.rps(np.column_stack([1 - p, p]), y, weights=w) == pytest.approx(
        brier_score_loss(y, p, sample_weight=w)
    )


@pytest.mark.parametrize(
    ("case", "columns"),
    [
        ("uncensored", {}),
        ("censored", {"event": ROWS.event}),
        ("weighted", {"event": ROWS.event, "weights": ROWS.weight}),
        ("delayed", {"event": ROWS.event, "entry": ROWS.entry}),
    ],
)
def test_concordance_and_its_variance_match_r(case, columns):
    expected = R["concordance"][case]
    assert scores.concordance(CURVES, ROWS.time, **columns) == pytest.approx(expected["value"])
    seen = Observations.of(ROWS.time, **columns)
    pairs = concordant_pairs(-ROWS.rate.to_numpy(), seen.response, seen.weights)
    error, size = standard_error(pairs.influence(), seen.weights, ROWS.id), seen.weights.sum()
    assert error**2 * (size - 1) / size == pytest.approx(expected["variance"])


def test_concordance_counts_a_large_sample_as_kendall_does():
    x, noise = np.random.default_rng(1).normal(size=(2, 50_000))
    tau = stats.kendalltau(x, x + noise).statistic
    assert scores.concordance(x, x + noise) == pytest.approx((tau + 1) / 2)


def test_graf_score_matches_ipred():
    ours = scores.brier(CURVES, ROWS.exact, ROWS.event, at=R["at"])
    np.testing.assert_allclose(ours, R["graf"], rtol=1e-8)


@pytest.mark.parametrize("method", ["graf", "reweighted"])
def test_brier_scores_with_ties_and_weights_match_r(method):
    ours = scores.brier(
        CURVES, ROWS.time, ROWS.event, at=R["at"], method=method, weights=ROWS.weight
    )
    np.testing.assert_allclose(ours, R[f"{method}_tied_weighted"], rtol=1e-8)


@pytest.mark.parametrize("method", ["graf", "reweighted"])
@pytest.mark.parametrize("entry", [None, ROWS.entry])
def test_integrated_score_is_the_average_of_the_pointwise_one(method, entry):
    options = {"method": method, "entry": entry, "weights": ROWS.weight}
    pointwise = scores.brier(
        CURVES, ROWS.time, ROWS.event, at=np.arange(0.005, 12, 0.01), **options
    )
    ours = scores.ibs(CURVES, ROWS.time, ROWS.event, at=[5, 12], **options)
    np.testing.assert_allclose(ours, [pointwise[:5.0].mean(), pointwise.mean()], rtol=2e-4)


def test_default_times_are_the_quartiles_of_follow_up():
    expected = np.quantile(ROWS.exact, [0.25, 0.5, 0.75], method="inverted_cdf")
    assert scores.ibs(CURVES, ROWS.exact, ROWS.event).index.tolist() == expected.tolist()


@pytest.fixture(scope="module")
def cohort():
    """Weibull times, seen only if they outlast a random entry, and censored at a steady rate."""
    rng = np.random.default_rng(2)
    scale, entry = np.exp(rng.normal(0, 0.4, 60_000)), rng.uniform(0, 0.8, 60_000)
    truth = scale * rng.weibull(2, len(scale))
    scale, entry, truth = (column[truth > entry] for column in (scale, entry, truth))
    censoring = entry + rng.exponential(1.5, len(scale))
    return stats.weibull_min(2, scale=scale), truth, censoring, entry


@pytest.mark.parametrize("method", ["graf", "reweighted"])
def test_censoring_weights_recover_the_uncensored_score_under_delayed_entry(cohort, method):
    law, truth, censoring, entry = cohort
    time, event = np.minimum(truth, censoring), truth <= censoring
    for t in (0.5, 1.2):
        expected = (((truth > t) - law.sf(t) / law.sf(entry)) ** 2)[entry < t].mean()
        ours = scores.brier(law, time, event, at=t, entry=entry, method=method)
        assert ours == pytest.approx(expected, rel=0.02)


def test_start_stop_rows_cut_at_one_visit_are_scored_within_their_piece():
    truth = np.random.default_rng(3).exponential(size=400)
    late = truth[truth > 1]
    entry = np.append(np.zeros(400), np.ones(len(late)))
    time, event = np.append(np.minimum(truth, 1), late), np.append(truth <= 1, late > 1)
    ours = scores.brier(stats.expon(), time, event, entry=entry, at=[0.5, 1.5])
    expected = [np.mean(((y > t) - np.exp(-0.5)) ** 2) for y, t in ((truth, 0.5), (late, 1.5))]
    np.testing.assert_allclose(ours, expected)


def test_rows_censored_at_the_end_of_the_study_are_alive_then():
    score = scores.brier(stats.uniform(0, 10), [2, 4, 4, 4], [1, 0, 0, 0], at=4)
    assert score == pytest.approx((0.6**2 + 3 * 0.4**2) / 4)


def test_coverage_of_the_true_model_is_nominal_under_censoring_and_entry(cohort):
    law, truth, censoring, entry = cohort
    time, event = np.minimum(truth, censoring), truth <= censoring
    assert scores.coverage(law, time, event, entry=entry, alpha=0.2) == pytest.approx(0.8, abs=0.01)


@pytest.mark.parametrize("name", scores.__all__)
def test_a_weight_is_that_many_copies_of_the_row(name):
    weights = ROWS.weight.to_numpy() - 1
    copies = np.repeat(np.arange(len(ROWS)), weights)
    law = stats.poisson if name == "rps" else lambda mean: stats.expon(scale=mean)
    mean, y = 1 / ROWS.rate.to_numpy(), ROWS.time.to_numpy()
    censored = [] if name in ("crps", "rps", "rmse") else [ROWS.event.to_numpy()]
    weighted = getattr(scores, name)(law(mean), y, *censored, weights=weights)
    copied = getattr(scores, name)(law(mean[copies]), y[copies], *(e[copies] for e in censored))
    np.testing.assert_allclose(weighted, copied, rtol=1e-10)


@pytest.mark.parametrize("name", sorted(set(scores.__all__) - {"rps"}))
def test_a_missing_prediction_is_not_scored_as_a_number(name):
    assert np.isnan(getattr(scores, name)(stats.norm([1.0, np.nan, 2.0]), [1.0, 2.0, 3.0])).all()


def test_standard_error_of_a_mean_is_the_usual_one_and_repeats_add_nothing():
    values = np.random.default_rng(4).normal(size=30)
    twice = RowScores.mean_of(np.tile(values, 2), np.ones(60))
    error = standard_error(twice.influence(), twice.weights, np.tile(np.arange(30), 2))
    assert error == pytest.approx(stats.sem(values))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: scores.crps(stats.norm([0, 1]), [1, 2, 3]), "shape"),
        (lambda: scores.rmse([1, 2], [1, np.nan]), "missing"),
        (lambda: scores.rmse([1, 2], ["a", "b"]), "must hold numbers"),
        (lambda: scores.rmse([1, 2], [1, 2], weights=[1, -1]), "weights"),
        (lambda: scores.log_score([1.0, 2.0], [1, 2]), "needs a distribution"),
        (lambda: scores.log_score(stats.expon(), [1, 2], [1, 2]), "event"),
        (lambda: scores.log_score(stats.expon(), [1, 2], entry=[0, 2]), "entry"),
        (lambda: scores.rps(stats.norm(), [1]), "crps"),
        (lambda: scores.rps([[0.5, 0.5]], [2]), "positions 0 to 1"),
        (lambda: scores.rps([[0.5, 0.9]], [1]), "sum to 1"),
        (lambda: scores.brier(stats.expon(), [1, 2], at=3), "within follow-up"),
        (lambda: scores.coverage(stats.expon(), [0.1, 0.2], [1, 0]), "cannot be estimated"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(DataError, match=message):
        call()


def test_the_concordance_of_grouped_trials_is_the_auc_of_the_single_ones():
    rng = np.random.default_rng(0)
    trials, weights = rng.integers(1, 50, 40), rng.integers(1, 4, 40)
    probability = rng.choice([0.1, 0.3, 0.7], 40)
    successes = rng.binomial(trials, probability)
    grouped = concordant_trials(probability * trials, successes, trials, weights)
    counts = np.r_[successes * weights, (trials - successes) * weights]
    y, scored = np.repeat([1, 0], 40), np.tile(probability, 2)
    assert grouped.value == pytest.approx(roc_auc_score(y, scored, sample_weight=counts))
