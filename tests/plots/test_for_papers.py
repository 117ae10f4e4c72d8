"""The forest plot and the adjusted curves."""

from itertools import pairwise

import matplotlib.pyplot as plt
import numpy as np
import pytest

from drift_formula import drift, table
from drift_formula.plots import averages


def names(ax):
    return [label.get_text().strip() for label in ax.get_yticklabels()]


def fits_its_figure(figure):
    figure.canvas.draw()
    box, (width, height) = figure.get_tightbbox(), figure.get_size_inches()
    return min(box.x0, box.y0) > -0.01 and box.x1 < width + 0.01 and box.y1 < height + 0.01


def test_a_forest_shows_the_ratios_with_reference_levels_and_numbers(simulated):
    results = drift("y > 1 | x + C(g, contr.treatment('b')) + nb(z) ~ logit", simulated).fit()
    figure = results.plot_ratios(labels={"g": "Group"}, levels={"g": {"a": "$5 to $9"}})
    (ax,), ratios = figure.axes, results.ratios().to_numpy()
    assert names(ax) == ["x", "Group", r"\$5 to \$9", "b", "c"]
    assert ax.get_xscale() == "log" and ax.get_xlabel() == "Odds ratio"
    squares = [line.get_xdata()[0] for line in ax.lines if line.get_marker() == "s"]
    assert squares == pytest.approx([*ratios[:2, 0], 1, ratios[2, 0]])
    texts = [text.get_text() for text in ax.texts]
    assert "{:.2f} ({:.2f} to {:.2f})".format(*ratios[2]) in texts
    assert f"{results.pvalues.iloc[3]:.3f}" in texts
    assert {"Reference", "Odds ratio (95% CI)", "Also in the model: nb(z)."} <= set(texts)
    assert fits_its_figure(figure)


def test_a_forest_names_interactions_and_takes_terms_and_a_kind(simulated):
    results = drift("Surv(time, event) | x * g + z ~ weibull", simulated).fit()
    (ax,) = results.plot_ratios("hazard", ["z", "x:g"]).axes
    assert names(ax) == ["z", "x \N{MULTIPLICATION SIGN} g", "(b vs a)", "(c vs a)"]
    assert ax.get_xlabel() == "Hazard ratio"


def test_a_forest_has_every_column_of_a_basis_and_the_words_of_the_table(simulated):
    results = drift("y > 1 | poly(x, 2) + exp(z) ~ logit", simulated).fit()
    (ax,), cells = results.plot_ratios(labels={"z": "Dose"}).axes, table(results).to_frame()
    assert names(ax) == ["poly(x, 2)", "1", "2", "exp(Dose)"]
    squares = [line.get_xdata()[0] for line in ax.lines if line.get_marker() == "s"]
    assert squares == pytest.approx(results.ratios()["odds ratio"].tolist())
    assert set(cells.iloc[1:4].to_numpy().ravel()) <= {text.get_text() for text in ax.texts}


def test_a_ratio_at_infinity_is_not_drawn(simulated):
    rows = simulated.assign(sure=(simulated.y > 3.5) * 1)
    with pytest.warns(UserWarning):
        results = drift("y > 1 | x + sure ~ logit", rows).fit(firth=False)
    (ax,) = results.plot_ratios().axes
    assert "Not estimable" in [text.get_text() for text in ax.texts] and ax.get_xlim()[1] < 200


@pytest.mark.parametrize(
    ("formula", "message"),
    [("y | x ~ normal", "No ratio is constant"), ("y > 1 | nb(x) ~ logit", "use plot_effects")],
)
def test_a_model_without_ratios_has_no_forest(simulated, formula, message):
    with pytest.raises(ValueError, match=message):
        drift(formula, simulated).fit().plot_ratios()


def test_adjusted_survival_curves_are_the_averages(simulated):
    results = drift("Surv(time, event) | x + g ~ weibull", simulated).fit()
    (ax,) = results.plot_average(set={"g": ["a", "c"]}).axes
    times, survival = ax.lines[1].get_data()
    assert (times[0], survival[0]) == (0, 1) and times[-1] == pytest.approx(simulated.time.max())
    expected = results.average("survival", times[::20], set={"g": "c"}).estimate
    assert survival[::20] == pytest.approx(expected.tolist())
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "c"]
    assert len(ax.collections) == 2 and (ax.get_xlabel(), ax.get_ylabel()) == ("time", "survival")


def test_quantiles_along_a_covariate(simulated):
    results, (_, ax) = drift("y | x + g ~ normal", simulated).fit(), plt.subplots()
    results.plot_average("quantile", [0.1, 0.9], along="x", debias=False, ax=ax)
    (x, low), (_, high) = (line.get_data() for line in ax.lines)
    assert np.diff(low) / np.diff(x) == pytest.approx(results.params["x"]) and (high > low).all()


def test_levels_stand_side_by_side(simulated):
    results = drift("grade | x + g ~ polr", simulated).fit()
    (ax,) = results.plot_average(set={"g": ["a", "b", "c"]}).axes
    assert [label.get_text() for label in ax.get_xticklabels()] == list("dcba")
    assert [line.get_ydata().sum() for line in ax.lines] == pytest.approx([1, 1, 1])
    (ax,) = results.plot_average("cdf", "c", by="g").axes
    assert names(ax) == ["a", "b", "c"] and ax.get_title() == "grade = c"


def test_every_model_has_a_plot_of_its_averages(any_fit, simulated):
    figure = any_fit.plot_average(by="g", newdata=simulated[:30])
    assert fits_its_figure(figure) and figure.axes[0].collections


def test_each_cause_has_a_section_of_the_forest_and_a_panel_of_steps(simulated):
    rows = simulated.assign(status=simulated.event * (1 + (simulated.z > 0)))
    results = drift("Causes(time, status) | x + varying(w) ~ coxph", rows).fit()
    (ax,) = results.plot_ratios(labels={"2": "Death"}).axes
    assert names(ax) == ["Cause 1", "x", "w", "Death", "x", "w"]
    assert ax.texts[-1].get_text() == "The ratio of w varies along time: this is its average."
    squares = [line.get_xdata()[0] for line in ax.lines if line.get_marker() == "s"]
    assert squares == pytest.approx(results.ratios()["hazard ratio"].tolist())
    axes = results.plot_average(newdata=rows[:20]).axes
    assert [ax.get_title() for ax in axes] == ["cause 1", "cause 2"]
    times, incidence = axes[1].lines[0].get_data()
    assert not (np.diff(times) * np.diff(incidence)).any() and incidence[0] == 0 < incidence[-1]


@pytest.mark.parametrize(
    ("terms", "note"),
    [
        ("g * x", "A main effect holds where"),
        ("g + s(x, by=g)", "Also in the model: s(Dose, by=g)."),
        ("g + deep(x, units=4)", "Also in the model: deep(Dose, units=4)."),
    ],
)
def test_a_forest_says_what_its_ratios_are_conditional_on(simulated, terms, note):
    figure = drift(f"y > 1 | {terms} ~ logit", simulated).fit().plot_ratios(labels={"x": "Dose"})
    assert note in " ".join(figure.axes[0].texts[-1].get_text().split())
    assert fits_its_figure(figure)


def test_a_hazard_does_not_start_from_a_false_zero(simulated):
    rows = simulated.assign(time=np.random.default_rng(0).weibull(0.7, len(simulated)))
    (ax,) = drift("Surv(time, event) | x ~ weibull", rows).fit().plot_average("hazard").axes
    assert (np.diff(ax.lines[0].get_ydata()) < 0).all()


def test_the_ticks_of_many_counts_stand_apart(simulated):
    rows = simulated.assign(visits=np.arange(len(simulated)) % 23)
    figure = drift("visits | x ~ negbin", rows).fit().plot_average("density", by="g")
    figure.canvas.draw()
    ticks = figure.axes[0].get_xticklabels()
    assert all(tick.get_text() == str(tick.get_position()[0]) for tick in ticks)
    boxes = [tick.get_window_extent() for tick in ticks]
    assert min(b.x0 - a.x1 for a, b in pairwise(boxes)) > 3


def test_the_steps_of_many_rows_are_drawn_as_a_line_through_few_points(simulated, monkeypatch):
    monkeypatch.setattr(averages, "_MANY_ROWS", 100)
    results = drift("Surv(time, event) | x ~ coxph", simulated).fit()
    times, survival = results.plot_average().axes[0].lines[0].get_data()
    assert len(times) == len(set(times)) <= 50
    assert survival == pytest.approx(results.average("survival", times).estimate.to_numpy())
