"""The warnings and notes of a fit to partitions are those of a fit in memory."""

import re

import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from scipy import signal

from drift_formula.partitioned import checks, reading, subsample

from .comparison import fitted

pytestmark = pytest.mark.usefixtures("small_sample")


def said(formula, rows, options=None, **given):
    """The warnings of both fits. The partitions keep the order and the index of the rows."""
    cuts = np.linspace(0, len(rows), 4).astype(int)
    parts = dd.from_map(lambda j: rows.iloc[cuts[j] : cuts[j + 1]], range(3), meta=rows[:0])
    ours, theirs = (fitted(formula, each, options, **given)[1] for each in (parts, rows))
    assert ours == theirs
    return " ".join(ours)


@pytest.mark.parametrize("term", ["level", "number"])
@pytest.mark.parametrize(("marked", "lonely"), [([5], True), ([5, 20_000], False)])
def test_a_level_of_one_row(data, term, marked, lonely):
    rows = data.assign(number=2.5 * data.index.isin(marked), level=data.g)
    rows.loc[marked, "level"] = "rare"
    rows.loc[marked, ["x", "y"]] = 0.0  # two equal rows are still two
    found = said(f"y | x + {term} ~ normal", rows, {"cov_type": "HC0"})
    assert (f"only one row, as in {term}" in found) == lonely


@pytest.mark.parametrize("elsewhere", [False, True])
def test_a_level_of_one_cluster(data, elsewhere):
    """In each partition the level has one cluster, which need not be the same."""
    firm = np.where(elsewhere & (data.index >= 16_000), 8, 7)
    rows = data.assign(g=data.g.mask(data.firm == firm, "own"))
    found = said("y | x + g ~ normal", rows, {"cov_type": "cluster", "groups": "firm"})
    assert ("only one cluster of 'firm'" in found) != elsewhere


def panel(shared, own, days=3000, shops=8):
    """Each shop's days in turn, so that every partition has every date."""
    rng = np.random.default_rng(0)
    noise = signal.lfilter([1], [1, -0.6], rng.normal(size=(shops + 1, days)))
    y = (shared * noise[0] + own * noise[1:]).ravel() + rng.normal(size=shops * days) / 2
    rows = pd.DataFrame({"y": y, "x": rng.normal(size=len(y)), "shop": np.arange(len(y)) // days})
    return rows.set_axis(np.tile(pd.date_range("2000-01-01", periods=days), shops))


@pytest.mark.parametrize(
    ("rows", "advice"),
    [
        (panel(1, 0), 'cov_type="HAC"'),
        (panel(1, 0).to_period("D"), 'cov_type="HAC"'),
        (panel(1, 0).tz_localize("UTC").sort_index(), 'cov_type="HAC"'),
        (panel(1, 0, days=200), 'cov_type="HAC"'),
        (panel(0, 1), 'groups="shop"'),
        (panel(0, 1).assign(shop=lambda d: "s" + d.shop.astype(str)), 'groups="shop"'),
        (panel(0, 0), ""),
        (panel(1, 0).reset_index(drop=True), ""),
        (panel(1, 0).rename(index={pd.Timestamp("2005-01-01"): pd.NaT}), ""),
    ],
)
def test_autocorrelation_along_an_index_of_times(rows, advice):
    found = said("y | x + C(shop) ~ normal", rows)
    assert advice in found and bool(found) == bool(advice)


def test_a_group_that_is_missing_is_not_advised_for_clusters():
    rows = panel(0, 1).assign(shop=lambda d: d.shop.where(d.shop > 0))
    assert "HAC" in said("y | x + C(shop) ~ normal", rows, missing="keep")
    assert not said("y | x ~ normal", panel(0, 1), {"cov_type": "cluster", "groups": "shop"})


def test_autocorrelation_is_judged_at_the_earliest_of_too_many_times(monkeypatch):
    monkeypatch.setattr(checks, "_CELLS", 2000)
    parts = dd.from_pandas(panel(0, 1), 3)
    assert 'groups="shop"' in str(fitted("y | x + C(shop) ~ normal", parts)[1])


@pytest.mark.parametrize("code", [-1.0, 9999.0])
def test_a_code_in_more_rows_than_the_subsample_has_of_a_tail(data, code, monkeypatch):
    monkeypatch.setattr(subsample, "SUBSAMPLE_ROWS", 20)
    monkeypatch.setattr(reading, "EXACT_ROWS", 0)  # so that its rows are not repeated
    central = (data.x.abs() + data.y.abs()).rank() <= 300  # and so in no other tail
    rows = data.assign(v=(6000 * data.v).mask(central, code))
    assert f"v ({code:g})" in said("y | x + v ~ normal", rows)


def test_a_jump_of_the_hazard_is_noted(data):
    rng = np.random.default_rng(0)
    hazard = rng.exponential(size=len(data)) / np.exp(data.x / 2)
    rows = data.assign(time=np.where(hazard < 0.5, hazard, 0.5 + (hazard - 0.5) / 4), event=1)
    results = fitted("Surv(time, event) | x ~ cox", dd.from_pandas(rows, 3))[0]
    note = re.search(r"jump at about ([\d.]+)\.", " ".join(str(results.summary()).split()))
    assert float(note[1]) == pytest.approx(0.5, abs=0.01)
