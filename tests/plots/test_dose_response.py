"""The observed proportions under a dose-response curve, and its axis."""

import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import drift

DOSES = [1, 2, 4, 8, 16, 32]
DEAD = {"f": [0, 2, 6, 10, 12, 16], "m": [1, 4, 9, 13, 18, 20]}
BATCHES = pd.DataFrame({"dose": DOSES * 2, "dead": DEAD["f"] + DEAD["m"], "sex": [*"ffffffmmmmmm"]})
BATCHES["n"] = 20
MOTHS = BATCHES.loc[BATCHES.index.repeat(20)]
MOTHS = MOTHS.assign(died=MOTHS.groupby(level=0).cumcount() < MOTHS.dead).reset_index(drop=True)


def points(figure):
    (ax,) = figure.axes
    assert ax.get_xscale() == "log"
    return [each.get_offsets() for each in ax.collections if len(each.get_offsets()) > 1]


@pytest.mark.parametrize(("response", "rows"), [("Binomial(dead, n)", BATCHES), ("died", MOTHS)])
def test_each_curve_has_its_own_observed_proportions(response, rows):
    results = drift(f"{response} | log(dose) + sex ~ logit", rows).fit()
    expected = [[*zip(DOSES, [k / 20 for k in dead], strict=True)] for dead in DEAD.values()]
    assert_allclose(points(results.plot_average(along="dose", by="sex")), expected)
    assert_allclose(points(results.plot_distribution({"sex": ["m"]}, along="dose")), expected[1:])


def test_a_curve_that_is_adjusted_for_another_number_has_none():
    rows = MOTHS.assign(weight=MOTHS.index % 7)
    results = drift("died | log(dose) + weight ~ logit", rows).fit()
    assert not points(results.plot_average(along="dose"))
