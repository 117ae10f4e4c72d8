"""Every model, term and method together: the quick part of benchmarks/random_fits.py."""

from functools import partial
from itertools import cycle, islice

import pytest
from matplotlib.figure import Figure

from drift_formula import DriftResults, LoairResults
from drift_formula.formula.term_kinds import KINDS

from .cases import CELLS, LAPS, RECIPES, TERMS, VARIANTS, crossed, drawn, free_parameters, written
from .checks import check_invariance, examine
from .methods import CHECKS, run_checks, run_due_checks
from .refusals import LOCATION_ONLY, REFUSALS, expected_refusals
from .regressions import REGRESSIONS
from .simulation import simulate

check_one_twin = partial(check_invariance, thorough=False)


def accepted(case):
    return not expected_refusals("fit", case)


def cases_of(cell):
    """Yield those cases of a cell that can be fitted, and have no other parts drawn at random."""
    for case in map(crossed, range(CELLS.index(cell), LAPS * len(CELLS), len(CELLS))):
        if accepted(case) and set(case.parts) == {"location", cell[1]}:
            yield case


def location_cells():
    """Yield a cell for each way to write a term, with the next model in turn that accepts it."""
    waiting = list(VARIANTS)
    for term in TERMS:
        variant = next(each for each in waiting if any(cases_of((each, "location", term))))
        waiting.remove(variant)
        waiting.append(variant)
        yield variant, "location", term


def other_cells():
    """Yield a cell for each kind of term that other parts take, with those parts taking turns.

    The models are those whose parameters are not the location and scale of a transformation model.
    """
    models = [each for each in VARIANTS if each == "gamma" or "zero" in free_parameters(each)]
    parts = [(variant, part) for variant in models for part in free_parameters(variant)[1:]]
    terms = [first for first, *_ in RECIPES.values() if not any(t in first for t in LOCATION_ONLY)]
    for (variant, part), term in zip(cycle(parts), terms):
        yield variant, part, term


def test_every_kind_of_term_has_a_recipe():
    assert set(RECIPES) >= set(KINDS)


def test_the_table_of_refusals_names_only_steps_that_exist():
    assert {step for each in REFUSALS for step in each.steps} <= {"fit", *CHECKS}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_model_answers_every_method_that_the_manual_gives_it(variant, monkeypatch):
    # Turning the report's figures into pixels would take as long as all the rest.
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)
    answered, refused = set(), set()
    needs = {"x": CHECKS, "lags(z, 2)": ["forecast", "backtest"], "x + (1 | h)": ["random_terms"]}
    for terms, names in needs.items():
        case = written(variant, {"location": terms})
        outcome = examine(case, partial(run_checks, names=names))
        assert not outcome.faults
        assert outcome.converged or not accepted(case)
        answered |= outcome.answered
        refused |= outcome.refusals.keys() - {"fit"}
    results = LoairResults if variant == "loair" else DriftResults
    public = {name for name in dir(results) if not name.startswith("_")}
    assert public - answered <= {method for step in refused for method in CHECKS[step].methods}


@pytest.mark.parametrize("cell", [*location_cells(), *other_cells()], ids=" ".join)
def test_a_term_gives_a_fit_that_answers_the_methods(cell):
    """Data may be separated by chance, which leaves the methods to the cell's next case."""
    twin = [check_one_twin] if cell[1] == "location" else []  # the benchmark refits the others too
    for case in islice(cases_of(cell), 3):
        outcome = examine(case, *twin, run_due_checks)
        assert not outcome.faults, case
        if outcome.converged:
            break
    assert outcome.converged
    assert {"predict", "summary", "save"} <= outcome.answered


def test_the_fits_that_the_manual_rules_out_are_refused():
    """One case of each model for each row of the table that applies to it."""
    cases = {}
    for case in map(crossed, range(len(CELLS))):
        for refusal in expected_refusals("fit", case):
            cases.setdefault((case.variant, REFUSALS.index(refusal)), case)
    outcomes = {case.formula: examine(case) for case in cases.values()}
    assert not {formula: each.faults for formula, each in outcomes.items() if each.faults}
    assert all("fit" in each.refusals for each in outcomes.values())


@pytest.mark.parametrize("case", REGRESSIONS, ids=lambda case: case.formula)
def test_a_case_that_once_failed_is_fitted_without_a_fault(case):
    assert not examine(case, check_invariance).faults


def test_the_data_of_those_cases_have_not_changed():
    table = simulate(0, 30, ("gaps",))
    assert [table["x"].sum(), table["visits"].sum()] == pytest.approx([-1.35279018, 68])


def test_hard_data_give_a_proper_invariant_fit_or_a_data_error():
    pool = [drawn(seed) for seed in range(400)]
    by_model = ([case for case in pool if case.variant == variant] for variant in VARIANTS)
    cases = [case for each in by_model for case in each[:5]]  # more would take too long
    outcomes = {case.seed: examine(case, check_one_twin, hard=True) for case in cases}
    assert not {seed: each.faults for seed, each in outcomes.items() if each.faults}
    converged = [case.variant for case in cases if outcomes[case.seed].converged]
    assert len(converged) > 0.6 * len(cases)
    assert set(converged) == set(VARIANTS)
