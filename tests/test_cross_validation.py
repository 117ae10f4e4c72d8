"""``cross_validate``: what each fold learns, and which rows it scores."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold, TimeSeriesSplit

from drift_formula import DataError, DataWarning, cross_validate, drift, scores
from drift_formula.data import prepare
from drift_formula.evaluation.held_out import make_folds

LINE = "y | x + g ~ normal"
SERIES = "y | lags(y, 3) ~ normal"


@pytest.fixture
def data():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"x": rng.normal(size=120), "g": rng.choice(["a", "b"], 120)})
    return frame.assign(y=frame.x + rng.normal(size=120), fold=np.arange(120) % 3)


@pytest.fixture
def series(data):
    return data.assign(y=data.y.ewm(alpha=0.3).mean(), day=pd.date_range("2020-01-01", periods=120))


@pytest.mark.parametrize("uncertainty", [False, True])
def test_a_fold_is_a_fit_to_the_other_rows_alone(data, uncertainty):
    formula, data = "y | s(x) + g ~ boxcox", data.assign(w=1 + np.arange(120) % 4)
    table = cross_validate(formula, data, "fold", weights="w", uncertainty=uncertainty)
    train, test = data[data.fold != 1], data[data.fold == 1]
    law = drift(formula, train, weights="w").fit().distribution(test, uncertainty=uncertainty)
    for name in ("log_score", "crps", "rmse", "coverage"):
        expected = getattr(scores, name)(law, test.y, weights=test.w)
        assert table.loc[1, name] == pytest.approx(expected)


def test_every_score_column_has_a_function_of_its_name(data):
    data = data.assign(t=np.exp(data.y), n=np.exp(data.y / 2).round(), e=data.fold > 0)
    for formula in ("Surv(t, e) | x ~ weibull", "n | x ~ count", "Interval(y, t) | x ~ normal"):
        table = cross_validate(formula, data, cv=2).drop(columns=["rows", "left_out"])
        assert set(table) <= set(scores.__all__)
        assert np.isfinite(table.to_numpy()).all()


def test_the_dot_leaves_out_the_fold_column(data):
    dotted = cross_validate("y ~ .", data, cv="fold", family="normal")
    pd.testing.assert_frame_equal(dotted, cross_validate(LINE, data, cv="fold"))


def test_splitters_and_pairs_give_the_same_folds(data):
    pairs = list(KFold(3).split(data))
    pd.testing.assert_frame_equal(
        cross_validate(LINE, data, KFold(3)), cross_validate(LINE, data, pairs)
    )


def test_splitters_get_the_response_and_the_groups(data):
    sample = prepare("high ~ x", data.assign(high=data.y > 1))
    for fold in make_folds(sample, GroupKFold(3), 0, "fold").values():
        assert data.fold[fold.test].nunique() == 1
    for cv in (StratifiedKFold(4), 4):
        highs = [(data.y[fold.test] > 1).sum() for fold in make_folds(sample, cv, 0, None).values()]
        assert np.ptp(highs) <= 1


def test_random_folds_cover_each_row_once_and_keep_groups_whole(data):
    data["id"] = np.arange(120) // 4
    folds = make_folds(prepare(LINE, data), 4, 0, "id").values()
    assert sorted(np.concatenate([fold.test for fold in folds])) == list(range(120))
    assert all(set(data.id[fold.train]).isdisjoint(data.id[fold.test]) for fold in folds)


def test_the_seed_alone_decides_the_folds(data):
    first, again, other = (cross_validate(LINE, data, cv=2, seed=seed) for seed in (1, 1, 2))
    assert first.equals(again)
    assert not first.equals(other)


def test_a_rare_factor_level_is_counted_and_missing_rows_are_not(data):
    data.loc[[0, 3], "g"] = "rare"
    data.loc[1, "x"] = np.nan
    with pytest.warns(DataWarning, match="2 held-out rows"):
        table = cross_validate(LINE, data, cv="fold")
    assert table[["rows", "left_out"]].to_numpy().tolist() == [[38, 2], [39, 0], [40, 0]]


@pytest.mark.parametrize("rare", [-1, 1, 5])
def test_a_rare_response_level_is_counted(data, rare):
    data["grade"] = 2 * np.digitize(data.y, [-0.5, 0.5])
    data.loc[0, "grade"] = rare
    with pytest.warns(DataWarning) as caught:
        table = cross_validate("grade | x ~ polr", data, cv="fold")
    assert "1 held-out row had a level" in str(caught[-1].message)
    assert table["left_out"].tolist() == [1, 0, 0]
    assert (table["log_score"] > -1.5).all()


def test_event_coding_is_learnt_once(data):
    data = data.assign(t=np.exp(data.y), e=np.where(data.fold == 0, 1, 2))
    folds = [(np.arange(60), np.arange(60, 120, 3))]
    as_two = cross_validate("Surv(t, e) | x ~ weibull", data, folds)
    as_one = cross_validate("Surv(t, e == 2) | x ~ weibull", data, folds)
    pd.testing.assert_frame_equal(as_two, as_one)


def test_a_fold_that_fails_is_reported_and_the_others_kept(data):
    data = data.assign(t=np.exp(data.y), e=data.fold == 0)
    with pytest.warns(DataWarning, match="fold 0, which failed"):
        table = cross_validate("Surv(t, e) | x ~ weibull", data, cv="fold")
    assert table["log_score"].isna().tolist() == [True, False, False]


def test_lags_are_scored_forwards_with_their_history(series):
    table = cross_validate(SERIES, series.sample(frac=1, random_state=0), cv=2, time="day")
    assert table["rows"].tolist() == [29, 29]
    for fold, start in enumerate((62, 91)):
        expected = drift(SERIES, series[:start]).fit().loglikeobs(series)[start : start + 29]
        assert table.loc[fold, "log_score"] == pytest.approx(expected.mean())


def test_changing_the_future_leaves_earlier_folds_alone(series):
    changed = series.assign(y=series.y + 9 * (series.index >= 91))
    before, after = (cross_validate(SERIES, frame, cv=2) for frame in (series, changed))
    pd.testing.assert_series_equal(before.loc[0], after.loc[0])
    assert after.loc[1, "log_score"] < before.loc[1, "log_score"]


def test_a_row_with_a_new_level_is_still_history(series):
    series.loc[100, "g"] = "new"
    with pytest.warns(DataWarning, match="1 held-out row"):
        table = cross_validate("y | lags(y, 3) + g ~ normal", series, cv=2, time="day")
    assert table[["rows", "left_out"]].to_numpy().tolist() == [[29, 0], [28, 1]]


def test_lags_accept_only_splits_that_run_forwards(series):
    by_column = cross_validate(SERIES, series.assign(fold=series.index // 40), cv="fold")
    by_splitter = cross_validate(SERIES, series, cv=TimeSeriesSplit(2))
    np.testing.assert_array_equal(by_column, by_splitter)
    with pytest.raises(DataError, match="see its future"):
        cross_validate(SERIES, series, cv=KFold(3))
    with pytest.raises(DataError, match="one stretch of time"):
        cross_validate(SERIES, series, cv="fold")


def test_loair_is_cross_validated_under_either_spelling(data):
    folds = [(np.arange(90), np.arange(90, 120))]
    table = cross_validate("y ~ x", data, folds, family="loair")
    expected = drift("y | x ~ loair", data[:90]).fit().predict(data[90:])
    assert table.loc[0, "rmse"] == pytest.approx(scores.rmse(expected, data.y[90:]))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cv": 1}, DataError, "from 2 to 120"),
        ({"cv": 10**9}, DataError, "from 2 to 120"),
        ({"cv": "fodl"}, DataError, "fodl"),
        ({"cv": 2.5}, TypeError, "number of folds"),
        ({"cv": [([0, 1, 2], [2, 3])]}, DataError, "both trains and tests"),
        ({"cv": KFold(2), "groups": "nobody"}, DataError, "nobody"),
        ({"at": 3}, ValueError, "survival times"),
        ({"epoks": 3}, TypeError, "epoks"),
    ],
)
def test_bad_arguments_are_named(data, options, error, message):
    with pytest.raises(error, match=message):
        cross_validate(LINE, data, **options)
