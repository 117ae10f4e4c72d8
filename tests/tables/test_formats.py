"""A table of models in each format: names stay text, and LaTeX fits its page."""

import re
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest

from drift_formula import drift, loair, table

MARKUP = [
    "<b>bold</b> &amp; co",
    "cost in $ and $x^2$",
    "_a_ *b* 50% #1",
    "{x}^2 ~~y~~ | z",
    r"C:\new\table \\",
    "[link](to) -- 'q' \"r\" `s` @cite",
    "*größe é ≤ 年齢",
]
NOTES = [*MARKUP, "1. First", "- dash", "# Heading", "(a) one", "> quote"]
LONG = ["systolic_blood_pressure_at_baseline_visit_in_mmHg", "IncomeAfterTaxAndTransfersInDollars"]
LONG += ["W" * 45]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), set()
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.add(data.strip())


@pytest.fixture(scope="module")
def marked(simulated):
    frame = simulated.assign(g=np.resize(MARKUP, len(simulated)))
    results = drift("y | x + g | z ~ normal", frame).fit()
    options = {"labels": {"x": MARKUP[1] + "!"}, "caption": MARKUP[2] + "!", "notes": NOTES}
    return table(results, results, names=MARKUP[:2], **options)


@pytest.fixture(scope="module")
def wordy():
    rng, n = np.random.default_rng(0), 500
    frame = pd.DataFrame(rng.normal(size=(n, 3)) * [1, 1e7, 1e-5], columns=LONG)
    frame["region"] = rng.choice([f"North Western Metropolitan District {i}" for i in range(45)], n)
    return frame.assign(y=1e4 * (frame[LONG[0]] + rng.normal(size=n)), t=rng.weibull(2, n), e=1)


def test_names_stay_text_in_html(marked):
    page = Page(marked._repr_html_())
    assert page.tags == {"div", "table", "caption", "thead", "tbody", "tr", "th", "td", "p"}
    assert {*NOTES, MARKUP[1] + "!", MARKUP[2] + "!", "<0.001"} <= page.texts


def test_columns_line_up_in_text(marked):
    lines = [line for line in str(marked).splitlines() if " to " in line and "年" not in line]
    assert len({len(line) for line in lines}) == 1 and max(map(len, lines)) <= 120


@pytest.mark.skipif(not shutil.which("pandoc"), reason="needs pandoc")
@pytest.mark.parametrize("dialect", ["gfm", "markdown"])
def test_names_stay_text_in_markdown(marked, dialect):
    command = ["pandoc", "-f", dialect, "-t", "html", "--wrap=none"]
    run = subprocess.run(command, input=marked.to_markdown(), capture_output=True, encoding="utf-8")
    page = Page(run.stdout)
    plain = {"table", "colgroup", "col", "thead", "tbody", "tr", "th", "td", "p", "strong"}
    assert "table" in page.tags and page.tags <= plain
    assert {*NOTES, MARKUP[1] + "!", MARKUP[2] + "!", "<0.001"} <= page.texts
    assert all(html_row.count("<td") == 5 for html_row in run.stdout.split("<tr")[2:])


def compiled(body, folder, options="", packages="booktabs,longtable"):
    """LaTeX's labels, from a page on which nothing overruns."""
    preamble = rf"\documentclass[{options}]{{article}}\usepackage{{{packages}}}\begin{{document}}"
    (folder / "a.tex").write_text(f"{preamble}\n{body}\n\\end{{document}}", "utf-8")
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "a.tex"]
    for _ in range(2):  # a longtable learns its widths in the first run
        run = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
        assert run.returncode == 0, run.stdout
    assert not re.findall("Overfull.*|Float too large.*", run.stdout)
    return dict(re.findall(r"newlabel\{(.*?)\}\{\{(\d+)", (folder / "a.aux").read_text()))


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
class TestLatex:
    def test_a_short_table_needs_booktabs_alone_and_fits_a_column(self, simulated, tmp_path):
        results = drift("Surv(time, event) | x + g ~ weibull", simulated).fit()
        body = table(results, results, results).to_latex("tab:a_1", width=229)
        assert compiled(body, tmp_path, "twocolumn", "booktabs") == {"tab:a_1": "1"}

    @pytest.mark.parametrize("size", ["10pt", "12pt"])
    def test_many_models_many_rows_and_long_names_fit(self, marked, wordy, size, tmp_path):
        short = drift(f"Surv(t, e) | {LONG[0]} * {LONG[1]} ~ weibull", wordy).fit()
        long = drift(f"y | {' + '.join(LONG)} + region ~ normal", wordy).fit()
        tables = [marked, table(long, caption=" ".join(LONG))]
        tables += [table([short] * n, pvalues=n % 2, caption="Short") for n in range(1, 7)]
        tables += [table([long, short] * 5, names=[f"{LONG[1]} {n}" for n in range(10)])]
        tables += [table(long, terms=LONG[0])]
        body = "\n".join(each.to_latex(f"t{n}") for n, each in enumerate(tables, 1))
        body += table(long, short).to_latex() + marked.to_latex("t11")
        assert compiled(body, tmp_path, size) == {f"t{n}": str(n) for n in range(1, 12)}

    @pytest.mark.filterwarnings("ignore:LoAIR reached")
    @pytest.mark.parametrize("size", ["10pt", "12pt"])
    def test_summaries_with_long_names_fit(self, wordy, size, tmp_path):
        local = loair(f"y ~ {'*'.join(LONG[:2])} + {LONG[2]} + region", wordy).fit(epochs=2)
        other = drift(f"Surv(t, e) | {'*'.join(LONG[:2])} + s({LONG[2]}) ~ weibull", wordy).fit()
        body = local.summary().as_latex() + other.summary().as_latex()
        compiled(body, tmp_path, size)
        compiled(other.summary().as_latex(), tmp_path, size, "booktabs")
        for name in local.params.index[local.params.index.str.contains("District")]:
            assert f"District {name.split()[-1][:-1]}{{]}}" in body


def test_an_ordinary_summary_stays_in_one_piece(simulated):
    results = drift("Surv(time, event) | x + g ~ weibull", simulated).fit()
    assert "continued" not in results.summary().as_latex()


def test_only_a_long_summary_needs_longtable(wordy):
    short, long = (drift(f"y | {x} ~ normal", wordy).fit().summary() for x in ("t", "region"))
    assert "longtable" not in short.as_latex()
    assert r"% Needs \usepackage{booktabs,longtable}" in long.as_latex()
    assert "longtable" not in long.tables[1].as_latex_tabular(center=False)


def test_a_model_keeps_only_the_sections_that_it_has_when_the_table_is_split(simulated):
    fits = [
        drift(f"w | x | {part} = z ~ negbin(zero='inflated')", simulated).fit()
        for part in ("scale", "zero")
    ]
    first, second = str(table(fits, names=["a" * 70, "b" * 70])).split("b" * 70, 1)
    assert ("Scale:" in first, "Zero:" in first) == (True, False)
    assert ("Scale:" in second, "Zero:" in second) == (False, True)


def test_wrong_latex_options_are_refused(marked):
    with pytest.raises(ValueError, match="in points"):
        marked.to_latex(width=16)
    with pytest.raises(ValueError, match="label"):
        marked.to_latex("50% of {it}")
