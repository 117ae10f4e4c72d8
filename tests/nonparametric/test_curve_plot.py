"""What the plot of the curves draws, and where."""

import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from numpy.testing import assert_allclose

from drift_formula import kaplan_meier
from drift_formula.exceptions import DataError

matplotlib.use("agg")


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def rows(simulated):
    status = np.where(simulated.event, np.where(simulated.z > 0, "relapse", "death"), "none")
    return simulated.assign(time=simulated.time.round(1) + 0.1, status=status)


def test_the_steps_marks_and_bands_are_those_of_the_table(rows):
    curves = kaplan_meier("Surv(time, event) ~ g", rows)
    (ax,), first = curves.plot().axes, curves.table.query("g == 'a'")
    marks, steps = ax.lines[:2]
    assert_allclose(steps.get_xydata()[:-1], [[0, 1], *first[["time", "survival"]].to_numpy()])
    assert steps.get_drawstyle() == "steps-post"
    assert_allclose(marks.get_xydata(), first.query("censored > 0")[["time", "survival"]])
    heights = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert np.isin(first[["lower", "upper"]][:-1], heights).all()
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a", "b", "c"]
    assert ax.get_title("right") == "Log-rank p < 0.001"
    (bare,) = curves.plot(
        "incidence", bands=False, censoring=False, at_risk=False, pvalue=False
    ).axes
    assert_allclose(bare.lines[0].get_ydata(), 1 - steps.get_ydata())
    assert len(bare.lines) == 3 and not (bare.collections or bare.texts or bare.get_title("right"))


@pytest.mark.parametrize("own_axes", [False, True])
def test_the_numbers_at_risk_stand_under_their_ticks_and_within_the_figure(rows, own_axes):
    named = rows.assign(g=rows.g.map(lambda level: f"A very long name for the treatment {level}"))
    ax = plt.subplots(layout="constrained")[1] if own_axes else None
    figure = kaplan_meier("Surv(time, event) ~ g", named).plot(at=[0, 1, 2.5], ax=ax)
    figure.canvas.draw()
    (ax,) = figure.axes
    numbers = [text for text in ax.texts if text.get_text().isdigit()]
    wanted = [((rows.g == g) & (rows.time >= t)).sum() for g in "abc" for t in (0, 1, 2.5)]
    assert [int(text.get_text()) for text in numbers] == wanted
    assert len({text.get_text() for text in ax.texts if "…" in text.get_text()}) == 3
    for text, tick in zip(numbers, [0, 1, 2.5] * 3, strict=True):
        box = text.get_window_extent()
        assert (box.x0 + box.x1) / 2 == pytest.approx(ax.transData.transform((tick, 0))[0], abs=1)
    boxes = [text.get_window_extent() for text in (*ax.texts, ax.xaxis.label)]
    assert all(figure.bbox.contains(*box.min) and figure.bbox.contains(*box.max) for box in boxes)
    assert all(box.count_overlaps(boxes) == 1 for box in boxes)


def test_each_cause_has_a_panel_and_an_unknown_one_is_named(rows):
    curves = kaplan_meier("Causes(time, status, censored='none') ~ g", rows)
    assert [ax.get_title("left") for ax in curves.plot().axes] == ["death", "relapse"]
    (ax,) = curves.plot(cause="relapse").axes
    last = curves.table.query("g == 'a' and cause == 'relapse'")["incidence"].iloc[-1]
    assert ax.lines[1].get_ydata()[-1] == last
    assert ax.get_title("right") == f"Gray's test p = {curves.gray.pvalue['relapse']:.3f}"
    with pytest.raises(DataError, match=r"no cause 'relapsed'\. Did you mean 'relapse'"):
        curves.plot(cause="relapsed")
    with pytest.raises(ValueError, match="must be 'incidence'"):
        curves.plot("survival")
    with pytest.raises(ValueError, match="room for 20 curves, and there are 25"):
        kaplan_meier("Surv(time, event) ~ site", rows).plot()


def test_markup_in_names_is_drawn_as_it_is(rows):
    frame = rows.assign(g=rows.g.map({"a": "_hidden $x^$", "b": r"<b>\alpha", "c": "5%"}))
    frame = frame.rename(columns={"g": "$_g$", "time": "$t^$ (days)"})
    curves, picture = kaplan_meier("Surv(`$t^$ (days)`, event) ~ `$_g$`", frame), io.StringIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        curves.plot().savefig(picture, format="svg")
    counts = [
        picture.getvalue().count(f"{text}</text>") for text in ("$x^$", "$_g$", "$t^$ (days)")
    ]
    assert counts == [2, 1, 1] and "<b>" not in curves.summary().as_html()
