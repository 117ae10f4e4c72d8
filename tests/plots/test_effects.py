import io
import itertools

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from drift_formula import drift, load


def pixels(figure):
    picture = io.BytesIO()
    figure.savefig(picture, format="rgba", dpi=40)
    return picture.getvalue()


def test_each_term_has_a_panel_on_the_scale_of_its_effect(fire_fit):
    hour, place, district = fire_fit.plot_effects().axes
    assert [ax.get_title() for ax in (hour, place, district)] == [
        "nb(hour)",
        "nb2(lat, lon)",
        "district",
    ]
    assert hour.get_ylabel() == district.get_xlabel() == "log hazard ratio"
    assert (hour.get_xlabel(), place.get_xlabel(), place.get_ylabel()) == ("hour", "lon", "lat")


@pytest.mark.parametrize("options", [{}, {"alpha": 0.3}, {"simultaneous": True}])
def test_the_curve_and_band_are_the_partial_effect(fire_fit, curves, options):
    (ax,) = fire_fit.plot_effects("nb(hour)", **options).axes
    effect = fire_fit.partial_effect("nb(hour)", **options)
    assert_allclose(curves(ax)[0].get_xydata(), effect[["hour", "effect"]])
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert_allclose([band.min(), band.max()], [effect.lower.min(), effect.upper.max()])


def test_the_map_shows_the_effect_at_the_calls_and_nothing_outside_the_city(fire_fit, fires):
    mesh = fire_fit.plot_effects("nb2(lat,lon)").axes[0].collections[0]
    corners, shown = mesh.get_coordinates(), mesh.get_array()
    rows = np.searchsorted(corners[:, 0, 1], fires.lat) - 1
    columns = np.searchsorted(corners[0, :, 0], fires.lon) - 1
    assert not shown.mask[rows, columns].any()
    assert_allclose(
        shown[rows, columns], fire_fit.partial_effect("nb2(lat, lon)", fires).effect, atol=0.03
    )
    assert shown.mask[[0, 0, -1, -1], [0, -1, 0, -1]].all()


def test_thirty_three_long_names_do_not_overlap(fire_fit, fires):
    figure = fire_fit.plot_effects()
    figure.canvas.draw()
    labels = figure.axes[2].get_yticklabels()
    assert [label.get_text() for label in labels] == sorted(set(fires.district))
    boxes = [label.get_window_extent() for label in labels]
    assert not any(a.overlaps(b) for a, b in itertools.pairwise(boxes))


def test_a_model_saved_without_rows_draws_the_same_picture(fire_fit, tmp_path):
    fire_fit.save(tmp_path / "model")
    assert pixels(load(tmp_path / "model").plot_effects()) == pixels(fire_fit.plot_effects())


def test_the_callers_axes_are_used_and_no_figure_is_made(fire_fit):
    figure, axes = plt.subplots(1, 2)
    assert fire_fit.plot_effects(["district", "hour"], ax=axes) is figure
    assert [ax.get_title() for ax in axes] == ["district", "nb(hour)"]
    assert plt.get_fignums() == [figure.number]
    with pytest.raises(ValueError, match="3 panels"):
        fire_fit.plot_effects(ax=axes)


def test_a_misspelt_term_gets_a_suggestion(fire_fit):
    with pytest.raises(ValueError, match="Did you mean 'district'"):
        fire_fit.plot_effects("distrct")


def test_each_level_has_a_curve_over_its_own_range(data, curves):
    (ax,) = drift("y | s(x, by=g) ~ normal", data).fit().plot_effects("x").axes
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["early", "late"]
    for line, (_, x) in zip(curves(ax), data.groupby("g").x, strict=True):
        drawn = line.get_xdata()[np.isfinite(line.get_ydata())]
        assert_allclose(drawn[[0, -1]], [x.min(), x.max()], atol=0.02)


def test_a_column_of_zeros_and_ones_is_drawn_as_its_coefficient(data):
    results = drift("y | treated ~ normal", data.assign(treated=(data.x > 0.3) * 1)).fit()
    (ax,) = results.plot_effects().axes
    reference, treated = (segment[:, 0] for segment in ax.collections[0].get_segments())
    assert_allclose(reference, 0)
    assert_allclose(treated, results.conf_int().loc["treated"])


def test_dates_many_levels_lags_and_scale_terms_are_drawn(data, curves):
    results = drift("y | s(day) + re(site) + lags(y, 4) | z ~ normal", data).fit()
    day, lags, scale = results.plot_effects().axes
    (site,) = results.plot_effects("re(site)").axes
    assert curves(day)[0].get_xdata()[-1] == data.day.max()
    assert_allclose(curves(site)[0].get_ydata(), np.sort(results.partial_effect("re(site)").effect))
    assert_allclose(curves(lags)[0].get_ydata(), results.partial_effect("lags(y, 4)").effect)
    assert scale.get_title() == "scale:z"
    assert scale.get_ylabel() != day.get_ylabel()


def test_a_product_of_three_numbers_is_sliced_along_each(data, curves):
    axes = drift("y | x:z:visits ~ normal", data).fit().plot_effects().axes
    assert [ax.get_xlabel() for ax in axes] == ["x", "z", "visits"]
    assert all(len(curves(ax)) == 1 for ax in axes)


def test_a_product_is_drawn_with_its_main_effects_as_a_line_per_level(data, curves):
    ax = drift("y | x * g ~ normal", data).fit().plot_effects().axes[-1]
    assert ax.get_title() == "x + g + x:g"
    drawn = [
        np.polyfit(*pd.DataFrame(line.get_xydata()).dropna().values.T, 1) for line in curves(ax)
    ]
    separate = np.array([np.polyfit(rows.x, rows.y, 1) for _, rows in data.groupby("g")])
    assert_allclose(np.transpose(drawn)[0], separate[:, 0])
    assert_allclose(drawn[1] - drawn[0], separate[1] - separate[0])


def test_the_powers_of_a_column_are_drawn_as_one_curve(data, curves):
    (ax,) = drift("y | x + I(x**2) ~ normal", data).fit().plot_effects().axes
    drawn = np.polyfit(*curves(ax)[0].get_xydata().T, 2)
    assert_allclose(drawn[:2], np.polyfit(data.x, data.y, 2)[:2])
