import base64
import re

import matplotlib.pyplot as plt
import pytest

from drift_formula import drift, load
from drift_formula.datasets import simulate_fire_calls


@pytest.fixture(scope="module")
def results():
    fires = simulate_fire_calls(300).rename(columns={"hour": "<script>hour"})
    return drift("Surv(time, event) | `<script>hour` + lat ~ weibull", fires).fit()


def page_of(results, folder):
    results.report(folder / "model.html")
    return (folder / "model.html").read_text(encoding="utf-8")


def test_the_page_holds_everything_and_refers_to_nothing(results, tmp_path):
    open_before = plt.get_fignums()
    page = page_of(results, tmp_path)
    assert results.summary().as_html() in page
    sources = re.findall(r'(?:src|href)="(.*?)"', page)
    pictures = [base64.b64decode(text.removeprefix("data:image/png;base64,")) for text in sources]
    assert [picture[1:4] for picture in pictures] == [b"PNG", b"PNG"]
    assert "<script" not in page
    assert plt.get_fignums() == open_before


def test_a_model_without_rows_has_effects_and_says_why_it_has_no_diagnostics(results, tmp_path):
    results.save(tmp_path / "model")
    page = page_of(load(tmp_path / "model"), tmp_path)
    assert page.count("<img") == 1
    assert "data=True" in page


def test_a_model_without_terms_has_diagnostics_alone(tmp_path):
    page = page_of(drift("time | 1 ~ normal", simulate_fire_calls(100)).fit(), tmp_path)
    assert re.findall("<h2>(.*)</h2>", page) == ["Summary", "Diagnostics"]
