"""The quick part of benchmarks/random_fits.py."""

import pytest

from drift_formula import DriftResults
from drift_formula.formula.models import MODELS
from drift_formula.formula.term_kinds import KINDS

from .cases import CELLS, RECIPES, TERMS, crossed, drawn
from .checks import examine
from .methods import CHECKS, check_methods

MENDED = [137, 393, 445, 540, 635, 1404, 1766, 2069, 2188, 2887, 3027, 4603, 8811, 12820, 13425]
MENDED += [15529, 16734, 17226, 18760]
ADAMS = {"history", "plot_history"}
# Each model and each way to write a term, at least once.
DIAGONAL = [turn % len(MODELS) * len(TERMS) + turn for turn in range(len(TERMS))]


def test_every_term_and_method_is_crossed():
    assert set(RECIPES) >= set(KINDS)
    checked = {method for _, methods, _ in CHECKS.values() for method in methods}
    assert {name for name in dir(DriftResults) if name[0] != "_"} - checked == ADAMS


@pytest.mark.parametrize("number", DIAGONAL, ids=lambda number: " ".join(CELLS[number]))
def test_a_model_and_a_term_answer_every_method(number):
    assert not examine(crossed(number), check_methods).faults


@pytest.mark.parametrize(
    "case",
    [*map(crossed, (80, 85, 175)), *map(drawn, MENDED)],
    ids=lambda case: case.formula,
)
def test_cases_at_the_edge_of_rounding_and_weights(case):
    assert not examine(case).faults


def test_hard_rows_give_a_proper_invariant_fit_or_a_refusal():
    outcomes = {seed: examine(drawn(seed)) for seed in range(150)}
    assert not {seed: each.faults for seed, each in outcomes.items() if each.faults}
    assert sum(bool(each.converged) for each in outcomes.values()) > 90
