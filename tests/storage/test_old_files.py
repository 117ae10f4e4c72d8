"""Files that were written in formats 1 and 2 open, and answer as the fits in them did."""

import json
import re
import runpy
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from drift_formula import DataError, load

made = SimpleNamespace(**runpy.run_path(str(Path(__file__).parent / "make_fixtures.py")))
ROWS = made.new_rows()
each_case = pytest.mark.parametrize(
    ("version", "name"),
    [(version, name) for version, of in made.CASES.items() for name in of.CASES],
)
# Every fit answers one of these sets. A partial likelihood gives no row a likelihood of its own.
ESSENTIAL = (
    {"params", "predict", "training loglikeobs"},
    {"params", "limits location", "training residuals martingale"},
    {"params", "limits incidence of a cause", "training residuals martingale"},
)
# Phrases in the recorded notes that have since been reworded, as (old text, new text).
REWORDED = (
    (
        "the partial one, and the BIC counts events",
        "partial, and the BIC uses the number of events",
    ),
    ("In Efron's ties a weighted row is", "With Efron's method a weighted row counts as"),
    ("weight 2 is exactly the row twice", "a weight of 2 is the same as repeating the row"),
    ("Censoring is taken to", "Censoring is assumed to"),
    ("compare rows of one stratum", "compare observations within a stratum"),
    ("is the conditional one", "is conditional"),
    (
        "is roughly known, and limits for terms that do not vary within them",
        "is imprecise, and confidence intervals for terms that do not vary within groups",
    ),
    (
        ", and the marginal likelihood by",
        ". The log-likelihood, AIC and BIC are those of the marginal likelihood at the "
        "estimates, by",
    ),
    (" The log-likelihood, AIC and BIC are given the groups' estimated effects.", ""),
    ("their bands do not allow", "their confidence bands do not allow"),
    ("coefficients' limits and p-values", "coefficients' confidence intervals and p-values"),
)
each_file = pytest.mark.parametrize("data", [False, True], ids=["bare", "data"])

# Some of these fits are separated or extrapolate on purpose.
pytestmark = pytest.mark.filterwarnings(
    "ignore::drift_formula.DataWarning",
    "ignore::drift_formula.ConvergenceWarning",
    "ignore:These (limits|confidence intervals)",
    "ignore:Proportionality is rejected",
)


def opened(version, name, data=False):
    return load(made.FOLDERS[version] / f"{name}{'.data' * data}.drift", made.make_context())


def recorded(version, name):
    return json.loads((made.FOLDERS[version] / f"{name}.json").read_text())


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
def test_a_file_gives_the_answers_of_its_fit(version, name, data):
    expected = recorded(version, name)
    results = opened(version, name, data)
    calls = made.asked.questions(results, ROWS, **expected["setting"])
    calls["training refit"] = lambda: results.model.fit(reml=False).params  # as the releases did
    calls["average"] = partial(calls["average"], debias=False)
    if data and (version, name) == (1, "weibull"):  # The release's test ignored the clusters.
        unclustered = opened(version, name, data)
        unclustered.fitted_model.options.update(cov_type="nonrobust", groups=None)
        calls["check_proportionality"] = unclustered.check_proportionality
    assert any(essential <= set(expected["answers"]) for essential in ESSENTIAL)
    for question, answer in expected["answers"].items():
        if question in expected["need_rows"] and not data:
            with pytest.raises(DataError, match="data=True"):
                calls[question]()
        else:
            assert_same_answer(made.asked.as_answer(calls[question]()), answer, question)


@each_case
def test_the_summary_keeps_its_facts_and_notes(version, name):
    def words(text):
        return " ".join(re.findall(r"\w+", text))

    expected, results = recorded(version, name), opened(version, name)
    summary, facts = words(str(results.summary())), dict(expected["facts"])
    if "Marginal log-lik." in facts:  # which has replaced the conditional one
        for label, criterion in ("Log-likelihood", "llf"), ("AIC", "aic"), ("BIC", "bic"):
            assert facts[label] == f"{getattr(results, criterion):.4f}"
            facts[label] = f"{getattr(results, f'marginal_{criterion}'):.4f}"
        assert facts["Log-likelihood"] == facts.pop("Marginal log-lik.")
    for statement in *map(" ".join, facts.items()), *expected["notes"]:
        for old, new in REWORDED:
            statement = statement.replace(old, new)
        assert words(statement) in summary


@each_file
@pytest.mark.parametrize(
    ("version", "name", "nested"),
    [(version, *pair) for version, of in made.CASES.items() for pair in of.NESTED.items()],
)
def test_two_files_give_their_likelihood_ratio(version, name, nested, data):
    test = opened(version, name, data).compare_lr_test(opened(version, nested, data))
    np.testing.assert_allclose(list(test), recorded(version, name)["lr_test"], 1e-6)


@pytest.mark.parametrize(
    ("version", "name"),
    [(1, name) for name in ("boxcox", "colr", "weibull", "dates", "lags_zoned", "loair")]
    + [(2, name) for name in ("shapes", "s_by_number", "pair", "mixed_slopes")],
)
def test_a_file_without_rows_draws_its_effects(version, name):
    terms = recorded(version, name)["setting"]["terms"]
    figure = opened(version, name).plot_effects(terms or None)
    plt.close(figure)
    drawn = [axes for axes in figure.axes if axes.has_data()]
    assert len(drawn) >= max(1, len(terms))


@pytest.mark.parametrize("name", made.FORMULAS)
def test_a_file_of_default_sizes_still_gives_its_numbers(name):
    expected = json.loads((made.FOLDER / f"{name}.json").read_text())
    results = load(made.FOLDER / f"{name}.drift", made.make_context())
    for key, values in made.numbers(results, made.as_frame(expected["rows"])).items():
        np.testing.assert_allclose(values, expected["numbers"][key], 1e-5, 1e-7, err_msg=key)
    assert "Formula" in str(results.summary())


def test_the_number_of_clusters_is_recovered_for_a_file_that_lacks_the_entry():
    fitted = opened(1, "weibull", data=True).fitted_model
    assert fitted.clusters == fitted.sample.frame[fitted.options["groups"]].nunique()


def test_a_file_still_gives_its_rows():
    scores = load(made.FOLDER / "with_data.drift").loglikeobs()
    np.testing.assert_allclose(scores, json.loads((made.FOLDER / "with_data.json").read_text()))
    assert scores.index[-1] == pd.Timestamp("2020-02-29")


@pytest.mark.parametrize("version", made.FOLDERS)
def test_every_file_is_of_its_format(version):
    paths = (made.HERE / f"format_{version}").rglob("*.drift")
    assert {made.format_of(path) for path in paths} == {version}


def test_a_package_that_writes_a_later_format_adds_no_file(monkeypatch, tmp_path):
    monkeypatch.setitem(made.main.__globals__, "format_of", lambda path: 3)
    monkeypatch.setitem(made.main.__globals__, "FOLDERS", dict.fromkeys((1, 2), tmp_path / "old"))
    with pytest.raises(SystemExit, match="writes format 3"):
        made.main()
    assert not (tmp_path / "old").exists()
