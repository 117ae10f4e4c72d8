"""Term tests, views and contributions are computed when first asked for, and only once."""

import gc
import pickle
import weakref

import numpy as np
import pytest

from drift_formula import drift, estimation
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.inference import term_evidence


def test_a_lazy_value_is_computed_once_and_then_releases_its_arguments():
    argument, calls = np.arange(4), []
    reference = weakref.ref(argument)
    total = Lazy(lambda values: calls.append(1) or values.sum(), argument)
    del argument
    assert not calls and reference() is not None
    assert (total(), total(), len(calls)) == (6, 6, 1)
    assert reference() is None


def test_a_lazy_value_pickles_as_its_value():
    assert pickle.loads(pickle.dumps(Lazy(lambda: 3)))() == 3


@pytest.mark.parametrize(
    ("function", "method"),
    [
        ("examine_terms", "term_tests"),
        ("likelihood_ratios", "term_tests"),
        ("describe_terms", "summary"),
        ("describe_contributions", "importance"),
    ],
)
def test_a_fit_leaves_its_statistics_until_they_are_needed(
    simulated, monkeypatch, function, method
):
    module = estimation if hasattr(estimation, function) else term_evidence
    calls, original = [], getattr(module, function)
    monkeypatch.setattr(module, function, lambda *given: calls.append(1) or original(*given))
    results = drift("y | s(x) + re(site) ~ normal", simulated).fit()
    assert not calls
    getattr(results, method)()
    getattr(results, method)()
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("formula", "most", "kept"),
    [("y | s(x)", 10**6, True), ("y | s(x)", 1000, False), ("y | x", 10**6, False)],
)
def test_only_a_small_penalised_fit_keeps_its_design(simulated, monkeypatch, formula, most, kept):
    designs, original = [], term_evidence.Lazy

    def lazy(compute, *arguments):
        designs.extend(weakref.ref(each) for each in arguments if isinstance(each, ModelDesign))
        return original(compute, *arguments)

    monkeypatch.setattr(term_evidence, "Lazy", lazy)
    monkeypatch.setattr(term_evidence, "_MOST_KEPT", most)
    results = drift(f"{formula} ~ normal", simulated).fit()
    gc.collect()
    assert (designs[0]() is not None) == kept
    assert len(results.term_tests()) == 1
    gc.collect()
    assert designs[0]() is None
