"""Whatever has a line for each row comes back on the caller's index."""

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drift_formula import drift, loair

INDEXES = {
    "shuffled": pd.Index([3, 0, 5, 1, 4, 2], name="patient"),
    "repeated": pd.Index(list("aabcca")),
    "dates": pd.date_range("2020", periods=6),
    "levels": pd.MultiIndex.from_product([["p", "q"], [2, 1, 0]], names=["ward", "bed"]),
}


@pytest.fixture(scope="module")
def results(simulated):
    return drift("y | s(x) + g ~ normal", simulated).fit()


@pytest.mark.parametrize("index", INDEXES.values(), ids=list(INDEXES))
def test_every_answer_is_on_the_index_of_newdata(results, simulated, index):
    new = simulated[:6].assign(x=simulated.x[:6].mask(np.arange(6) == 2)).set_axis(index)
    answers = [
        results.get_prediction(new).summary_frame(),
        results.get_prediction(new, "cdf", [1]).summary_frame(),
        results.predict(new, "cdf", [0, 1]),
        results.predict(new, "terms"),
        results.loglikeobs(new),
        results.residuals("response", new),
        results.partial_effect("s(x)", new),
        results.partial_effect("s(x)", new["x"]),
    ]
    for answer in answers:
        pd.testing.assert_index_equal(answer.index, index)
    assert answers[0]["estimate"].equals(results.predict(new))
    assert answers[0]["row"].tolist() == index.tolist()


@settings(max_examples=5, deadline=None, derandomize=True)
@given(st.permutations(range(7)), st.lists(st.floats(0.1, 0.9), min_size=1, max_size=3))
def test_intervals_join_the_rows_that_they_describe(results, simulated, order, at):
    new = simulated[["x", "g"]].iloc[order]
    joined = new.join(results.get_prediction(new, "quantile", at).summary_frame())
    assert len(joined) == len(new) * len(at)
    expected = results.predict(new, "quantile", at).to_numpy().ravel()
    np.testing.assert_allclose(joined["estimate"], expected)


@pytest.mark.filterwarnings("ignore:LoAIR reached")
def test_loair_intervals_are_on_the_index_too(simulated):
    rows = simulated.sample(frac=1, random_state=0)
    results = loair("y ~ x", rows).fit(epochs=1)
    assert results.get_prediction().summary_frame()["estimate"].equals(results.predict(rows))
