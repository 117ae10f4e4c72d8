import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

from drift_formula import DataError, drift, load
from drift_formula.datasets import simulate_fire_calls


def share_in_band(worm):
    x, y = worm.lines[-1].get_xydata().T
    band = worm.collections[0].get_paths()[0]
    return band.contains_points(np.column_stack([x, y])[1:-1]).mean()


def test_a_true_model_passes_under_censoring(fire_fit):
    worm, histogram, *others = fire_fit.plot_diagnostics().axes
    assert share_in_band(worm) > 0.9
    assert_allclose([bar.get_height() for bar in histogram.patches], 1, atol=0.4)
    titles = [ax.get_title().split()[0] for ax in others]
    assert titles == ["Residuals"] * 4 + ["Schoenfeld,"] * 3


@pytest.mark.parametrize(("count", "schoenfeld"), [(6, 0), (7, 0), (9, 3)])
def test_schoenfeld_panels_are_drawn_if_the_callers_axes_have_room(fire_fit, count, schoenfeld):
    _, axes = plt.subplots(1, count)
    fire_fit.plot_diagnostics(ax=axes)
    titles = [ax.get_title().partition(" ")[0] for ax in axes]
    assert (titles.count("Residuals"), titles.count("Schoenfeld,")) == (4, schoenfeld)


def test_held_out_rows_from_a_slower_city_fail(fire_fit):
    new = simulate_fire_calls(500, seed=1)
    worm, _, hour = fire_fit.plot_diagnostics(new.assign(time=1.2 * new.time), terms="hour").axes
    assert share_in_band(worm) < 0.2
    assert "500 new rows" in worm.get_title()
    assert hour.get_xlabel() == "hour"


def test_a_table_of_counts_is_checked_as_the_people_in_it(data):
    table = data.groupby(["grade", "g"], observed=True).size().rename("n").reset_index()
    worm = drift("grade | g ~ polr", table, weights="n").fit().plot_diagnostics().axes[0]
    assert len(set(worm.lines[-1].get_ydata())) == len(data)
    assert share_in_band(worm) > 0.9


def test_the_smoothers_show_a_missing_curve_and_a_missing_scale_term(data):
    bent = data.assign(y=data.y + 6 * (data.x - 0.5) ** 2)
    x, z = drift("y | x + z ~ normal", bent).fit().plot_diagnostics().axes[2:]
    mean = x.lines[-3].get_ydata()
    assert min(mean[0], mean[-1]) > 0.3 > -0.3 > mean[len(mean) // 2]
    spread = z.lines[-1].get_ydata() - z.lines[-2].get_ydata()
    assert spread[-1] > 1.3 * spread[0]


def test_a_cycle_longer_than_the_lags_shows_in_the_autocorrelation(data):
    weekly = data.assign(y=data.y + 3 * (data.index % 7 == 0))
    panel = drift("y | lags(y, 2) ~ normal", weekly).fit().plot_diagnostics().axes[2]
    heights = [segment[1, 1] for segment in panel.collections[-1].get_segments()]
    assert (np.argmax(heights) + 1) % 7 == 0


def test_a_model_without_rows_asks_for_them(fire_fit, fires, tmp_path):
    fire_fit.save(tmp_path / "model")
    loaded = load(tmp_path / "model")
    with pytest.raises(DataError):
        loaded.plot_diagnostics()
    again, first = (fit.plot_diagnostics(fires).axes[0].lines[-1] for fit in (loaded, fire_fit))
    assert_allclose(again.get_ydata(), first.get_ydata())
