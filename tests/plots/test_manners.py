import io

import matplotlib
import matplotlib.pyplot as plt
import nbclient
import nbformat
from matplotlib.text import Text

from drift_formula import drift


def test_markup_in_names_is_drawn_as_it_is(data):
    levels = {"early": "_hidden $x^$", "late": r"<b>\alpha 5%"}
    frame = data.assign(g=data.g.map(levels)).rename(columns={"x": "$_x$", "y": "$y^$"})
    results = drift("`$y^$` | s(`$_x$`, by=g) ~ normal", frame).fit()
    for figure in (
        results.plot_effects(),
        results.plot_diagnostics(),
        results.plot_distribution(along="g", which="density"),
    ):
        picture = io.StringIO()
        with matplotlib.rc_context({"svg.fonttype": "none"}):
            figure.savefig(picture, format="svg")
        assert "_hidden $x^$</text>" in picture.getvalue()
        assert levels["late"] in [text.get_text() for text in figure.findobj(Text)]


def test_a_script_can_show_the_figures_and_its_settings_are_left_alone(fire_fit):
    settings = dict(matplotlib.rcParams)
    figures = [fire_fit.plot_effects(), fire_fit.plot_distribution(), fire_fit.plot_diagnostics()]
    assert plt.get_fignums() == [figure.number for figure in figures]
    assert dict(matplotlib.rcParams) == settings


def test_a_notebook_shows_each_figure_once(monkeypatch, tmp_path):
    monkeypatch.delenv("MPLBACKEND", raising=False)
    pictures = {
        "from drift_formula import drift, datasets\n"
        "res = drift('time | hour ~ normal', datasets.simulate_fire_calls(99)).fit()\n"
        "res.plot_effects()": 1,
        "res.plot_effects();": 1,
        "figure = res.plot_effects()\nfigure.savefig('effects.png')": 1,
        "figure": 1,
        "res.plot_effects()\nres.plot_diagnostics()": 2,
        "res.report('model.html')": 0,
        "import matplotlib.pyplot as plt\nres.plot_effects(ax=plt.subplots()[1])": 1,
        "res.plot_effects()\nplt.show()": 1,
    }
    notebook = nbformat.v4.new_notebook(cells=list(map(nbformat.v4.new_code_cell, pictures)))
    nbclient.execute(notebook, cwd=tmp_path)
    shown = {
        cell.source: sum("image/png" in output.get("data", ()) for output in cell.outputs)
        for cell in notebook.cells
    }
    assert shown == pictures
