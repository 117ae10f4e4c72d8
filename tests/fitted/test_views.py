import dataclasses

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula.data import prepare
from drift_formula.fitted.views import CURVE_POINTS, MASK_CELLS, describe_terms


@pytest.fixture(scope="module")
def data():
    random, n = np.random.default_rng(0), 400
    x = random.uniform(size=n)
    return pd.DataFrame(
        {
            "y": random.normal(size=n),
            "x": x,
            "z": x + random.uniform(0, 0.2, n),
            "size": random.lognormal(0, 2, n),
            "g": np.where(x < 0.5, "early", "late"),
            "h": np.where(x < 0.25, "a", random.choice(["b", "c"], n)),
            "code": random.choice([10, 20, 70], n),
            "flag": random.integers(2, size=n),
            "day": pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(n), "D"),
            "w": random.integers(1, 4, n),
        }
    )


def view_and_grid(term, data, **options):
    sample = prepare(f"y | {term} ~ normal", data, **options)
    view = describe_terms(sample)[term]
    return view, view.grid(sample.encoder)


def test_each_term_with_an_effect_has_a_view_under_its_label(data):
    sample = prepare("y | nb(x) + offset(z) + strata(g) + lags(y, 2) | h ~ boxcox", data)
    views = describe_terms(sample)
    assert {label: (view.part, view.kind) for label, view in views.items()} == {
        "nb(x)": ("location", "nb"),
        "lags(y, 2)": ("location", "lags"),
        "scale:h": ("scale", "linear"),
    }


@pytest.mark.parametrize("term", ["x", "nb(x)", "poly(x, 2)", "I(x ** 2)"])
def test_a_curve_spans_the_range_of_the_rows_that_were_used(data, term):
    used = data.x < 0.8
    _, grid = view_and_grid(term, data.assign(y=data.y.where(used)))
    assert_allclose(grid["x"], np.linspace(data.x.min(), data.x[used].max(), CURVE_POINTS))


def test_a_logged_column_is_spaced_on_the_log_scale(data):
    _, grid = view_and_grid("nb(log(size))", data)
    assert_allclose(grid["size"], np.geomspace(data["size"].min(), data["size"].max(), 200))


@pytest.mark.parametrize(
    ("term", "column"), [("h", "h"), ("C(code)", "code"), ("re(code)", "code"), ("flag", "flag")]
)
def test_a_factor_has_a_row_per_level(data, term, column):
    levels = view_and_grid(term, data)[1][column].astype(data[column].dtype)
    assert list(levels) == sorted(set(data[column]))


def test_a_number_that_is_also_a_factor_keeps_to_its_values(data):
    sample = prepare("y | code + re(code) ~ normal", data)
    assert list(describe_terms(sample)["re(code)"].grid(sample.encoder)["code"]) == [10, 20, 70]


def test_an_interaction_has_only_the_combinations_that_occurred(data):
    _, grid = view_and_grid("g:h", data)
    assert sorted(zip(grid.g, grid.h, strict=True)) == sorted(set(zip(data.g, data.h, strict=True)))


def test_each_level_of_by_knows_its_own_range(data):
    view, grid = view_and_grid("nb(x, by=g)", data)
    assert list(grid["g"]) == ["early"] * CURVE_POINTS + ["late"] * CURVE_POINTS
    assert not view.mask[MASK_CELLS // 2 + 1 :, 0].any()
    assert not view.mask[: MASK_CELLS // 2 - 1, 1].any()


def test_a_surface_is_masked_away_from_the_rows(data):
    view, grid = view_and_grid("nb2(x, z)", data)
    held = grid[view.mask.T.ravel()]
    assert len(grid) == MASK_CELLS**2
    assert len(held) > 100
    assert (held.z - held.x).between(-0.02, 0.22).all()


def test_a_network_varies_one_input_at_a_time(data):
    _, grid = view_and_grid("deep(x, z, h)", data)
    assert len(grid) == 2 * CURVE_POINTS + 3
    assert_allclose(grid["z"][:CURVE_POINTS], data.z.median(), atol=0.01)


def test_dates_come_back_as_dates(data):
    _, grid = view_and_grid("nb(day)", data)
    assert (grid["day"].iloc[0], grid["day"].iloc[-1]) == (data.day.min(), data.day.max())


def test_a_weight_counts_as_that_many_rows(data):
    weighted, _ = view_and_grid("x", data, weights="w")
    repeated, _ = view_and_grid("x", data.loc[data.index.repeat(data.w)])
    assert_allclose(weighted.columns[0].shares, repeated.columns[0].shares)


def test_moving_rows_within_their_bins_leaves_no_trace(data):
    inner = (data.x > data.x.min()) & (data.x < data.x.max())
    before, _ = view_and_grid("nb2(x, z)", data)
    after, _ = view_and_grid("nb2(x, z)", data.assign(x=data.x + 1e-8 * inner))
    np.testing.assert_equal(dataclasses.asdict(before), dataclasses.asdict(after))
