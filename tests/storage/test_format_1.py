"""Files that were written in format 1 open, and answer as the fits in them did."""

import json
import re
import runpy
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from drift_formula import DataError, load

made = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "make_fixtures.py")))
ROWS = made.asked.new_rows(json.loads((made.WIDE / "rows.json").read_text()), made.as_frame)
each_case = pytest.mark.parametrize("name", made.cases.CASES)
each_file = pytest.mark.parametrize("data", [False, True], ids=["bare", "data"])

# Some of these fits are separated or extrapolate on purpose.
pytestmark = pytest.mark.filterwarnings(
    "ignore::drift_formula.DataWarning",
    "ignore::drift_formula.ConvergenceWarning",
    "ignore:These limits",
    "ignore:Proportionality is rejected",
)


def opened(name, data=False):
    return load(made.WIDE / f"{name}{'.data' * data}.drift", made.make_context())


def recorded(name):
    return json.loads((made.WIDE / f"{name}.json").read_text())


def assert_same_answer(answer, expected, question):
    assert (answer["length"], answer["index"]) == (expected["length"], expected["index"]), question
    assert list(answer["columns"]) == list(expected["columns"]), question
    for label, values in expected["columns"].items():
        found, message = answer["columns"][label], f"{question}: {label}"
        if any(isinstance(value, str) for value in values):
            assert found == values, message
        else:
            # A value near 0 is a difference of larger ones, and has their rounding error.
            size = np.abs(values)[np.isfinite(values)].max(initial=0)
            np.testing.assert_allclose(found, values, 1e-6, 1e-7 * size + 1e-12, err_msg=message)


@each_case
@each_file
def test_a_file_gives_the_answers_of_its_fit(name, data):
    expected = recorded(name)
    results = opened(name, data)
    calls = made.asked.questions(results, ROWS, **expected["setting"])
    if data and name == "weibull":  # The release's test ignored the clusters.
        unclustered = opened(name, data)
        unclustered._state.options.update(cov_type="nonrobust", groups=None)
        calls["check_proportionality"] = unclustered.check_proportionality
    assert {"params", "predict", "training loglikeobs"} <= set(expected["answers"])
    for question, answer in expected["answers"].items():
        if question in expected["need_rows"] and not data:
            with pytest.raises(DataError, match="data=True"):
                calls[question]()
        else:
            assert_same_answer(made.asked.as_answer(calls[question]()), answer, question)


@each_case
def test_the_summary_keeps_its_facts_and_notes(name):
    def words(text):
        return " ".join(re.findall(r"\w+", text))

    expected, summary = recorded(name), words(str(opened(name).summary()))
    for statement in *map(" ".join, expected["facts"]), *expected["notes"]:
        assert words(statement) in summary


@each_file
@pytest.mark.parametrize(("name", "nested"), made.cases.NESTED.items())
def test_two_files_give_their_likelihood_ratio(name, nested, data):
    test = opened(name, data).compare_lr_test(opened(nested, data))
    np.testing.assert_allclose(list(test), recorded(name)["lr_test"], 1e-6)


@pytest.mark.parametrize("name", ["boxcox", "colr", "weibull", "dates", "lags_zoned", "loair"])
def test_a_file_without_rows_draws_its_effects(name):
    figure = opened(name).plot_effects()
    plt.close(figure)
    drawn = [axes for axes in figure.axes if axes.has_data()]
    assert len(drawn) >= max(1, len(recorded(name)["setting"]["terms"]))


@pytest.mark.parametrize("name", made.FORMULAS)
def test_a_file_of_default_sizes_still_gives_its_numbers(name):
    expected = json.loads((made.FOLDER / f"{name}.json").read_text())
    results = load(made.FOLDER / f"{name}.drift", made.make_context())
    for key, values in made.numbers(results, made.as_frame(expected["rows"])).items():
        np.testing.assert_allclose(values, expected["numbers"][key], 1e-5, 1e-7, err_msg=key)
    assert "Formula" in str(results.summary())


def test_a_file_still_gives_its_rows():
    scores = load(made.FOLDER / "with_data.drift").loglikeobs()
    np.testing.assert_allclose(scores, json.loads((made.FOLDER / "with_data.json").read_text()))
    assert scores.index[-1] == pd.Timestamp("2020-02-29")


def test_every_file_is_of_format_1():
    assert {made.format_of(path) for path in made.FOLDER.rglob("*.drift")} == {1}


def test_a_package_that_writes_a_later_format_adds_no_file(monkeypatch, tmp_path):
    monkeypatch.setitem(made.main.__globals__, "format_of", lambda path: 2)
    monkeypatch.setitem(made.main.__globals__, "WIDE", tmp_path / "wide")
    with pytest.raises(SystemExit, match="writes format 2"):
        made.main()
    assert not (tmp_path / "wide").exists()
