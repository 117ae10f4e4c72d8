"""The quick part of benchmarks/random_fits.py."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from drift_formula import DriftResults
from drift_formula.formula.models import MODELS
from drift_formula.formula.term_kinds import KINDS

from .cases import CELLS, RECIPES, TERMS, crossed, drawn
from .checks import examine
from .methods import CHECKS, check_methods

# Each model and each way to write a term, at least once.
DIAGONAL = [turn % len(MODELS) * len(TERMS) + turn for turn in range(len(TERMS))]


def test_every_term_and_method_is_crossed():
    assert set(RECIPES) >= set(KINDS)
    checked = {method for _, methods, _ in CHECKS.values() for method in methods}
    assert {name for name in dir(DriftResults) if name[0] != "_"} - checked == set()


@pytest.mark.parametrize("number", DIAGONAL, ids=lambda number: " ".join(CELLS[number]))
def test_a_model_and_a_term_answer_every_method(number):
    outcome = examine(crossed(number), check_methods)
    assert not outcome.faults
    assert outcome.converged or outcome.refusals


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 10**6))
def test_hard_rows_give_a_proper_invariant_fit_or_a_refusal(seed):
    assert not examine(drawn(seed)).faults, drawn(seed)
