"""A subject's start-stop rows are never on both sides of a split."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, KFold

from drift_formula import DataError, cross_validate, drift
from drift_formula.data import prepare
from drift_formula.evaluation.held_out import make_folds, unit_column

FORMULA = "Surv(start, stop, event) | x ~ coxph"


@pytest.fixture(scope="module")
def visits():
    """Three rows for each of 80 subjects, shuffled."""
    rng, n = np.random.default_rng(5), 80
    x = rng.normal(size=n)
    ends = np.sort(rng.uniform(size=(n, 3)), axis=1) * rng.exponential(np.exp(x / 2))[:, None]
    rows = pd.DataFrame({"id": np.arange(n).repeat(3), "x": x.repeat(3), "stop": ends.ravel()})
    rows["start"] = rows.groupby("id")["stop"].shift(fill_value=0)
    rows["visit"], rows["fold"] = rows.index % 3, rows.id % 2
    return rows.assign(event=(rows.visit == 2) & (rows.id % 5 > 0)).sample(frac=1, random_state=0)


@pytest.mark.parametrize("cv", [2, KFold(2)])
def test_folds_of_rows_are_refused_where_the_subject_is_not_known(visits, cv):
    results = drift(FORMULA, visits).fit()
    for work in (
        lambda: cross_validate(FORMULA, visits, cv),
        lambda: results.validate(cv=cv),
        lambda: results.compare("km", cv=cv),
    ):
        with pytest.raises(DataError, match=r'start-stop rows.*groups="id"'):
            work()


@pytest.mark.filterwarnings("ignore:.*is past follow-up")
def test_each_remedy_works(visits):
    for options in {"cv": 2, "groups": "id"}, {"cv": GroupKFold(2), "groups": "id"}, {"cv": "fold"}:
        assert cross_validate(FORMULA, visits, **options)["rows"].tolist() == [120, 120]
    results = drift(FORMULA, visits).fit(cov_type="cluster", groups="id")
    assert "the clusters of id" in " ".join(repr(results.validate(cv=2)).split())
    assert results.compare("km", cv=2).folds["rows"].eq(120).all()


@pytest.mark.parametrize(("term", "groups"), [("", ["visit", "id"]), (" + (1 | id)", [])])
def test_the_subject_is_found_among_clusters_and_random_terms(visits, term, groups):
    sample = prepare(f"Surv(start, stop, event) | x{term} ~ coxph", visits)
    for fold in make_folds(sample, 4, 0, unit_column(sample, groups)).values():
        assert not {*visits.id.iloc[fold.train]} & {*visits.id.iloc[fold.test]}


def test_folds_that_part_a_known_subject_are_refused(visits):
    with pytest.raises(DataError, match="start-stop rows of the same id"):
        cross_validate(FORMULA, visits, "visit", groups="id")


def test_delayed_entry_with_a_row_for_each_subject_needs_no_groups(visits):
    assert cross_validate(FORMULA, visits[visits.visit == 2], 2)["rows"].sum() == 80


def test_a_known_subject_needs_no_pattern_in_the_times(visits):
    gaps = visits.assign(start=0.9 * visits.start + 0.1 * visits.stop, ward=visits.visit)
    sample = prepare("Surv(start, stop, event) | x + (1 | id) ~ coxph", gaps)
    assert unit_column(sample, []) == "id"
    for cv, groups in ("visit", "id"), (3, "ward"):
        with pytest.raises(DataError, match="start-stop rows of the same id"):
            make_folds(sample, cv, 0, groups)
