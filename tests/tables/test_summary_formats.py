import csv
import io
import pickle
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from statsmodels.iolib.summary import Summary
from statsmodels.iolib.table import SimpleTable

from drift_formula import drift
from drift_formula.tables.summary_formats import format_number, make_summary

NAMES = [
    "<b>bold</b> & co",
    "cost in $ and $x^$",
    "_a_b 50% #1",
    "{x}^2 ~ y | z",
    r"C:\input{secret}\\",
    "[T.first] -- 'q' \"r\" `s`",
    "*größe é ø \N{GREEK SMALL LETTER LAMDA} ≤ 年齢 ą",
]


@pytest.fixture
def summary():
    frame = pd.DataFrame(
        {
            "coef": [1.5, -2.34567e-9, 3.21e12, 0.001234, -12345.678, 0.0, np.nan],
            "z": [1.0, -22.5, 3.0, 0.1, 5.0, 0.0, np.nan],
            "P>|z|": [0.5, 1e-12, 0.003, 0.9, 1e-5, 1.0, np.nan],
            "rows <n>": range(7),
        },
        index=NAMES,
    )
    facts = [("Formula", " + ".join(NAMES)), ("Model", "a_b"), ("[Rows]", "7"), ("AIC", "-1.5")]
    tables = [("Effects of <x> in %", frame), ("Nothing", frame[:0])]
    return make_summary("Fit of $y_1$", facts, tables, NAMES)


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_it_is_a_statsmodels_summary_without_the_empty_tables(summary):
    assert isinstance(summary, Summary)
    assert len(summary.tables) == 2
    assert str(summary) == summary.as_text() == str(pickle.loads(pickle.dumps(summary)))


def test_it_prints_the_tables_and_notes_that_statsmodels_adds(summary):
    summary.tables.append(SimpleTable([["mine"]]))
    summary.add_extra_txt(["My note."])
    for text in summary.as_text(), summary.as_html(), summary.as_latex(), summary.as_csv():
        assert "mine" in text and "My note." in text


def test_names_stay_text_in_html(summary):
    for text in (summary._repr_html_(), summary.tables[1]._repr_html_()):
        page = Page(text)
        assert page.tags <= {"div", "table", "caption", "thead", "tbody", "tr", "th", "td", "p"}
        assert {*NAMES, "P>|z|", "rows <n>", "Effects of <x> in %"} <= set(page.texts)


def test_names_survive_csv(summary):
    assert [row[0] for row in csv.reader(io.StringIO(summary.tables[1].as_csv()))][1:] == NAMES


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
def test_the_latex_compiles_and_fits_the_page(summary, tmp_path):
    preamble = r"\documentclass{article}\usepackage{booktabs}\begin{document}"
    (tmp_path / "a.tex").write_text(f"{preamble}\n{summary.as_latex()}\n\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "a.tex"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace")
    assert run.returncode == 0, run.stdout
    assert "Overfull" not in run.stdout
    assert r"\input" not in summary.as_latex()


def test_decimal_points_line_up_after_long_labels():
    frame = pd.DataFrame({"coef": [1.5, -1234.5, 0.00123]}, index=["x" * 90, "y", "z"])
    lines = make_summary("T", [("a", "b")], [("C", frame)], []).as_text().splitlines()
    assert len({line.index(".") for line in lines if "." in line}) == 1
    assert any(line.startswith("x" * 90) for line in lines)


def test_missing_values_are_blank_and_tiny_p_values_are_not_zero(summary):
    rows = summary.tables[1].data
    assert rows[2][1:] == ["-2.346e-09", "-22.50", "<0.0001", "1"]
    assert rows[-1][1:] == ["", "", "", "6"]


def test_numbers_of_any_size_keep_three_significant_digits():
    values = np.random.default_rng(0).normal(size=600) * 10.0 ** np.repeat(np.arange(-30, 30), 10)
    printed = [format_number(value) for value in values]
    np.testing.assert_allclose([float(text) for text in printed], values, rtol=5e-3)
    assert max(map(len, printed)) <= 11


def test_a_coefficient_is_printed_once_and_the_tables_hold_its_ratios_apart(simulated):
    results = drift("Surv(time, event) | g ~ weibull", simulated).fit()
    summary = pickle.loads(pickle.dumps(results.summary()))
    assert summary.as_text().count("g[T.b]") == summary.as_html().count("g[T.b]") == 1
    (line,) = (line for line in summary.as_text().splitlines() if line.startswith("g[T.b]"))
    ratios = [*results.ratios("time").loc["g[T.b]"], results.ratios("hazard").loc["g[T.b]"].iloc[0]]
    assert line.split()[-4:] == [format_number(value) for value in ratios]
    assert [table.data[0][1:] for table in summary.tables[1:4]] == [
        ["coef", "std err", "t", "P>|t|", "[0.025", "0.975]"],
        ["time ratio", "[0.025", "0.975]"],
        ["hazard ratio", "[0.025", "0.975]"],
    ]
    del summary.tables[2:]
    assert "HR" not in summary.as_text()
