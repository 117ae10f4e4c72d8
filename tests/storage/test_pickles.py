"""A pickle of results holds no more than ``save(data=True)``, and an estimator's holds no rows."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest

from drift_formula import DataError, drift, fit_groups, groups, pool
from drift_formula.parallel import run_all
from drift_formula.sklearn import DriftRegressor

RNG = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {"x": RNG.normal(size=120), "site": np.arange(120) % 40, "arm": ["a", "b"] * 60}
)
ROWS = ROWS.assign(y=ROWS["x"] + RNG.normal(size=120), status=RNG.integers(3, size=120))
ROWS = ROWS.assign(time=np.exp(ROWS["y"]), card=[f"CARD{number}" for number in range(120)])
ROWS.attrs["source"] = "CARD registry"
FITS = {
    "y | x ~ normal": {"cov_type": "cluster", "groups": "site"},
    "Surv(time, status > 0) | x ~ coxph": {},
    "Causes(time, status) | x ~ weibull": {},
    "y | x ~ loair": {"epochs": 2, "units": (2,)},
}
pytestmark = pytest.mark.filterwarnings("ignore:LoAIR reached epochs")
each_model = pytest.mark.parametrize("formula", FITS)


def again(value):
    content = pickle.dumps(value)
    assert b"CARD" not in content
    return pickle.loads(content)


@each_model
def test_pickled_results_keep_their_rows_but_no_unread_column(formula):
    results = drift(formula, ROWS).fit(**FITS[formula])
    summary, asked = str(results.summary()), () if "loair" in formula else (None, "survival", 1)
    twin = again(results)
    assert twin.predict(*asked).equals(results.predict(*asked))
    assert str(twin.summary()) == summary
    assert twin.model.fit(**FITS[formula]).bse.equals(results.bse)


def test_a_pickled_model_keeps_the_columns_that_another_fit_may_name():
    results = drift("y | x ~ normal", ROWS).fit()
    twin = pickle.loads(pickle.dumps(results.model))
    assert "40 clusters" in str(twin.fit(cov_type="cluster", groups="site").summary())
    again(again(results).model)


def test_what_holds_results_keeps_no_unread_column():
    fits = [
        drift("y | x ~ normal", ROWS.assign(x=ROWS["x"] + k * ROWS["status"])).fit()
        for k in (0, 0.1)
    ]
    assert again(pool(fits)).params.equals(pool(fits).params)
    assert again(compared := fits[0].compare("ols", cv=2)).table.equals(compared.table)
    assert list(again(fit_groups("y | x ~ normal", ROWS, by="arm"))) == ["a", "b"]


def test_a_pickle_has_no_label_of_a_row_that_was_sliced_away():
    rows = ROWS.set_index(["arm", "card"]).iloc[:100]
    assert b"CARD117" not in pickle.dumps(drift("y | x ~ normal", rows).fit())


def test_pickled_results_of_a_dask_frame_hold_no_rows():
    dataframe = pytest.importorskip("dask.dataframe")
    results = drift("y | x ~ normal", dataframe.from_pandas(ROWS, npartitions=2)).fit()
    assert again(results).predict(ROWS).equals(results.predict(ROWS))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_keeps_every_column(duplicate):
    assert len(duplicate(drift("y | x ~ normal", ROWS).fit()).average(by="arm")) == 2


def test_groups_fitted_by_other_processes_keep_every_column(monkeypatch):
    monkeypatch.setattr(
        groups, "run_all", lambda *given: pickle.loads(pickle.dumps(run_all(*given)))
    )
    fits = fit_groups("y | x ~ normal", ROWS, by="arm")
    assert len(fits["a"].average(by="status")) == 3


@each_model
def test_a_pickled_estimator_predicts_the_same_and_holds_no_rows(formula):
    estimator = DriftRegressor(formula.replace("weibull", "lognormal"), fit_options=FITS[formula])
    twin = again(estimator.fit(ROWS))
    np.testing.assert_array_equal(twin.predict(ROWS), estimator.predict(ROWS))
    content = pickle.dumps(estimator)
    inner = np.delete(np.sort(ROWS["x"]), [0, 60, -1])  # all but the range and the median
    assert not [value for value in inner if value.tobytes() in content]
    with pytest.raises(DataError, match="training rows"):
        twin.results_.predict()
    assert len(estimator.results_.predict()) == len(copy.deepcopy(estimator).results_.predict())


def test_distributions_and_predictions_can_be_pickled(any_fit, simulated):
    rows = simulated.head(3)
    for uncertainty in False, True:
        law = any_fit.distribution(rows, uncertainty)
        assert np.array_equal(again(law).median(), law.median())
    prediction = any_fit.get_prediction(rows, "median")
    before = again(prediction)
    frame = prediction.summary_frame()
    assert before.summary_frame().equals(frame)
    assert again(prediction).summary_frame().equals(frame)
