"""The README and the manual: their examples run, their links resolve, and they are current."""

import re
import runpy
from pathlib import Path

import matplotlib.pyplot as plt
import pytest

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
MANUAL = sorted(ROOT.glob("docs/*.md"))
BENCHMARKS = sorted(ROOT.glob("docs/benchmarks/*.md"))
PAGES = [README, *MANUAL, *BENCHMARKS]
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)


def read(path):
    return path.read_text(encoding="utf-8")


def blocks(path, language):
    """Each block, after enough empty lines that a traceback gives its line on the page."""
    text = read(path)
    found = (match for match in FENCE.finditer(text) if match[1] == language)
    return ["\n" * text.count("\n", 0, match.start(2)) + match[2] for match in found]


def anchors(path):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", read(path)), re.M)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def name(path):
    return str(path.relative_to(ROOT))


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")], ids=name)
def test_a_pages_examples_run_from_top_to_bottom(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    try:
        for block in blocks(page, "python"):
            exec(compile(block, str(page), "exec"), namespace)
    finally:
        plt.close("all")


@pytest.mark.parametrize("page", [*PAGES, ROOT / "vignettes" / "README.md"], ids=name)
def test_relative_links_resolve(page):
    prose = re.sub(r"`[^`\n]*`", "", FENCE.sub("", read(page)))
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken


def test_the_readme_lists_every_page():
    assert not [name(page) for page in MANUAL if f"(docs/{page.name})" not in read(README)]


def test_the_benchmark_index_lists_every_subject():
    index = read(ROOT / "docs" / "benchmarks.md")
    assert BENCHMARKS
    assert not [name(page) for page in BENCHMARKS if f"(benchmarks/{page.name})" not in index]


def test_ci_runs_the_readmes_test_command():
    (command,) = (block.strip() for block in blocks(README, "sh") if "pytest" in block)
    assert command in read(ROOT / ".ci" / "run").splitlines()


def test_the_readme_shows_the_model_that_its_first_command_fits():
    shown = blocks(README, "python")[0].strip().partition("\nprint")[0]
    assert shown in read(ROOT / "examples" / "fire_calls.py")


def test_the_api_page_is_current():
    written = runpy.run_path(str(ROOT / "docs" / "refresh.py"))["api"]()
    assert read(ROOT / "docs" / "api.md") == written, "Run: python docs/refresh.py api"
