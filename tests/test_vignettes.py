"""The notebooks run, and show nothing but their results."""

import re
import runpy
from pathlib import Path

import nbformat
import pytest

RUNNER = runpy.run_path(str(Path(__file__).parents[1] / "vignettes" / "execute.py"))


def check_outputs(notebook):
    for cell in (cell for cell in notebook.cells if cell.cell_type == "code"):
        assert cell.execution_count, cell.source
        pictures = sum("image/png" in output.get("data", ()) for output in cell.outputs)
        assert pictures == len(re.findall(r"\.plot_\w+\(|\w\.plot\(", cell.source)), cell.source
        assert not [output for output in cell.outputs if output.get("name") == "stderr"]


@pytest.fixture(params=RUNNER["NOTEBOOKS"], ids=lambda path: path.stem)
def path(request):
    return request.param


def test_a_notebook_runs_quietly_and_shows_each_figure_once(path):
    check_outputs(RUNNER["execute"](path))


def test_a_notebook_is_kept_with_its_outputs_and_listed(path):
    check_outputs(nbformat.read(path, as_version=4))
    assert f"({path.name})" in path.with_name("README.md").read_text(encoding="utf-8")
