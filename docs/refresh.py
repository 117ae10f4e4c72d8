"""Write the generated parts of the docs: ``api``, ``readme``, or by default both."""

import ast
import contextlib
import inspect
import io
import re
import runpy
import sys
import tempfile
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import drift_formula
import drift_formula.sklearn
from drift_formula.evaluation.comparison import Comparison
from drift_formula.evaluation.validation import Validation
from drift_formula.groups import GroupResults
from drift_formula.model_table.table import ModelTable
from drift_formula.nonparametric import KaplanMeier
from drift_formula.pooling.results import PooledResults
from drift_formula.predict.distribution import Distribution
from drift_formula.predict.prediction import Prediction
from drift_formula.results.forecasts import Forecast

DOCS = Path(__file__).resolve().parent
RETURNED = (Prediction, Distribution, Forecast, Comparison, GroupResults)
RETURNED += (KaplanMeier, ModelTable, PooledResults, Validation)


def api() -> str:
    """The text of api.md."""
    top = [getattr(drift_formula, name) for name in drift_formula.__all__]
    classes = [item for item in top if inspect.isclass(item)]
    errors = [item for item in classes if issubclass(item, Exception)]
    sections = {
        "Functions": ("", filter(inspect.isfunction, top)),
        "Models and results": ("", [item for item in classes if item not in errors]),
        "What methods return": ("", RETURNED),
        "Errors and warnings": ("", errors),
    }
    for module in (*filter(inspect.ismodule, top), drift_formula.sklearn):
        members = [getattr(module, name) for name in module.__all__]
        sections[module.__name__] = markdown(module), members
    parts = ["# API", "Written from the docstrings by `python docs/refresh.py api`."]
    for title, (introduction, items) in sections.items():
        parts += [f"## {title}", introduction]
        parts += [part for item in items for part in describe(item)]
    return "\n\n".join(filter(None, parts)) + "\n"


def describe(item: Any) -> Iterator[str]:
    name = item.__name__
    yield f"### {name}"
    if inspect.isfunction(item):
        yield signature(name, item)
    elif item is drift_formula.sklearn.DriftRegressor:
        yield signature(name, item.__init__)
    yield markdown(item)
    owners = [base for base in getattr(item, "__mro__", ()) if "drift_formula" in base.__module__]
    members = {key: value for base in reversed(owners) for key, value in vars(base).items()}
    for key, member in sorted(members.items()):
        is_property = isinstance(member, property | cached_property)
        # scikit-learn adds methods of its own to a subclass.
        is_method = inspect.isfunction(member) and "drift_formula" in member.__module__
        if not key.startswith("_") and (is_property or is_method):
            yield f"#### {name}.{key}"
            yield signature(key, member) if is_method else ""
            yield markdown(member)


def signature(name: str, function: Any) -> str:
    """As the source has it, less the types, whose printed form varies between versions."""
    arguments = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0].args
    arguments.args = [argument for argument in arguments.args if argument.arg != "self"]
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    call = textwrap.fill(f"{name}({ast.unparse(arguments)})", 96, subsequent_indent="    ")
    return f"```text\n{call}\n```"


def markdown(item: Any) -> str:
    """A numpydoc docstring as Markdown."""
    text = inspect.cleandoc(item.__doc__ or "").replace("``", "`")
    summary, *rest = re.split(r"^(\w[\w ]*)\n-{3,}\n", text, flags=re.M)
    parts = [summary.strip()]
    for title, body in zip(rest[::2], map(str.strip, rest[1::2]), strict=True):
        if title == "Examples":
            body = f"```pycon\n{body}\n```"
        elif title != "Notes":
            body = "\n".join(map(entry, re.split(r"\n+(?=\S)", body)))
        parts += [f"**{title}**", body]
    return "\n\n".join(parts)


def entry(text: str) -> str:
    head, *lines = text.splitlines()
    name, _, kind = head.partition(" : ")
    meaning = " ".join(line.strip() for line in lines)
    return f"- `{name}`" + f" ({kind})" * bool(kind) + f": {meaning}" * bool(meaning)


def write_api() -> None:
    (DOCS / "api.md").write_text(api(), encoding="utf-8")


def write_readme() -> None:
    """Run the first example, and keep its picture and a trimmed table."""
    from PIL import Image

    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with contextlib.redirect_stdout(io.StringIO()):
            results = runpy.run_path(str(DOCS.parent / "examples" / "fire_calls.py"))["res"]
        with Image.open("effects.png") as picture:
            picture.convert("RGB").quantize(256).save(DOCS / "images/effects.png", optimize=True)
    facts, coefficients, terms, *_ = str(results.summary()).split("\n\n")
    table = "\n\n".join([facts, "\n".join([*coefficients.splitlines()[:6], "..."]), terms])
    readme = DOCS.parent / "README.md"
    before, _, rest = readme.read_text(encoding="utf-8").partition("```text\n")
    readme.write_text(f"{before}```text\n{table}\n{rest[rest.index('```') :]}", encoding="utf-8")


if __name__ == "__main__":
    jobs = {"api": write_api, "readme": write_readme}
    for job in sys.argv[1:] or jobs:
        jobs[job]()
