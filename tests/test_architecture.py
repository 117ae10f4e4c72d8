"""The shape of the source: which way imports point, and what a module may know of another."""

import ast
import re
from pathlib import Path

import pytest

from drift_formula.formula.models import MODELS
from drift_formula.formula.term_kinds import KINDS, LINEAR

SOURCE = Path(__file__).parents[1] / "drift_formula"
TREES = {
    path.relative_to(SOURCE): ast.parse(path.read_text(encoding="utf-8"))
    for path in sorted(SOURCE.rglob("*.py"))
}

HELPERS = {"exceptions", "limits", "progress", "parallel"}
# What each package or top-level module may import, with all that those may import in turn.
BELOW = {
    **{name: [] for name in (*HELPERS, "engine", "storage", "datasets")},
    "distributions": ["engine"],
    "formula": ["distributions"],
    "data": ["formula", "storage"],
    "flows": ["distributions", "storage"],
    "terms": ["flows", "data"],
    "families": ["terms"],
    "fitted": ["families"],
    "fitting": ["fitted"],
    "inference": ["fitting"],
    "predict": ["inference"],
    "estimation": ["inference"],
    "plots": ["predict"],
    "tables": ["plots"],
    "evaluation": ["tables"],
    "scores": ["evaluation"],
    "loair": ["evaluation"],
    "results": ["evaluation"],
    "partitioned": ["results", "estimation"],
    "model": ["partitioned", "loair"],
    "pooling": ["model"],
    "model_table": ["pooling"],
    "nonparametric": ["tables"],
    "loading": ["model"],
    "groups": ["model"],
    "cross_validation": ["groups"],
    "sklearn": ["loading"],
}


def nodes(*kinds):
    for path, tree in TREES.items():
        yield from ((path, node) for node in ast.walk(tree) if isinstance(node, kinds))


def imported(node):
    """The dotted name of everything that a statement imports."""
    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
    return [prefix + alias.name for alias in node.names]


def allowed(package):
    reached = [package, *HELPERS]
    for name in reached:
        reached += [other for other in BELOW[name] if other not in reached]
    return reached


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def test_imports_point_one_way():
    wrong = [
        f"{path}:{node.lineno} {name}"
        for path, node in nodes(ast.Import, ast.ImportFrom)
        for name in imported(node)
        if path != Path("__init__.py") and name.startswith("drift_formula.")
        if name.split(".")[1] not in allowed(Path(path.parts[0]).stem)
    ]
    assert not wrong


def test_no_private_name_is_imported():
    wrong = [
        f"{path}:{node.lineno} {name}"
        for path, node in nodes(ast.Import, ast.ImportFrom)
        for name in imported(node)
        if any(map(is_private, name.split(".")))
    ]
    assert not wrong


def own_names(tree):
    """The methods and attributes that a module defines."""
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef):
            yield node.name
        elif isinstance(getattr(node, "ctx", None), ast.Store):
            yield getattr(node, "attr", None) or getattr(node, "id", None)


def test_a_private_attribute_is_read_only_from_self_or_in_its_own_module():
    own = {path: set(own_names(tree)) for path, tree in TREES.items()}
    wrong = [
        f"{path}:{node.lineno} {ast.unparse(node)}"
        for path, node in nodes(ast.Attribute)
        if is_private(node.attr) and node.attr not in own[path]
        if ast.unparse(node.value) not in ("self", "cls")
    ]
    assert not wrong


def texts(node):
    """The text that a node is, or that it lists."""
    items = getattr(node, "elts", None) or getattr(node, "keys", None) or [node]
    return {item.value for item in items if isinstance(item, ast.Constant)}


def compared(node):
    """What a comparison or a match is about, and the texts that it is compared with."""
    if isinstance(node, ast.Match):
        cases = [each for case in node.cases for each in ast.walk(case.pattern)]
        return ast.unparse(node.subject), set().union(*map(texts, cases))
    sides = [node.left, *node.comparators]
    return ast.unparse(node), set().union(*map(texts, sides))


@pytest.mark.parametrize(
    ("table", "names", "field"),
    [
        ("term_kinds.py", {*KINDS}, ""),
        ("term_kinds.py", {LINEAR.name}, "kind"),
        ("models.py", {*MODELS}, "name"),
    ],
)
def test_only_its_table_tests_the_name_of_a_term_or_model(table, names, field):
    """A flow may be "linear" and a base "normal", so those count only beside their field."""
    wrong = [
        f"{path}:{node.lineno} {subject}"
        for path, node in nodes(ast.Compare, ast.Match)
        for subject, others in [compared(node)]
        if path.name != table and field in subject and names & others
        if ".enters" not in subject
    ]
    assert not wrong


# The fields of a model's row that say which family it is, as opposed to what it can do.
FLAGS = {"family", "base", "flow", "sign", "ties", "order", "units", "free_flow", "zero"}
FLAGS |= {"partial", "learns_density", "has_intercept"}


def test_only_the_families_read_a_models_flags():
    wrong = [
        f"{path}:{node.lineno} {ast.unparse(node)}"
        for path, node in nodes(ast.Attribute)
        if path.parts[0] not in ("families", "formula")
        if node.attr in FLAGS and ast.unparse(node.value).split(".")[-1] == "model"
    ]
    assert not wrong


def test_only_the_families_ask_which_of_their_classes_they_have():
    classes = {node.name for path, node in nodes(ast.ClassDef) if path.parts[0] == "families"}
    wrong = [
        f"{path}:{node.lineno} {ast.unparse(node)}"
        for path, node in nodes(ast.Call)
        if path.parts[0] != "families" and ast.unparse(node.func) in ("isinstance", "issubclass")
        if classes & set(re.findall(r"\w+", ast.unparse(node.args[1])))
    ]
    assert not wrong


def test_only_the_families_ask_which_quantity_a_model_is_additive_in():
    """Others may compare it with another quantity, such as a baseline's, but not with a name."""
    wrong = [
        f"{path}:{node.lineno} {subject}"
        for path, node in nodes(ast.Compare, ast.Match)
        for subject, others in [compared(node)]
        if path.parts[0] != "families" and "additive_in" in subject and others
    ]
    assert not wrong


def test_no_module_lists_the_parameters_of_a_family():
    """Only format 2 had exactly two, and only the parser knows the order of unnamed parts."""
    wrong = [
        f"{path}:{node.lineno}"
        for path, node in nodes(ast.Tuple, ast.List, ast.Set, ast.Dict)
        if path.parts[0] not in ("families", "distributions", "storage")
        and path.name != "parser.py"
        if {"location", "scale"} <= texts(node)
    ]
    assert not wrong


def test_only_its_table_lists_the_names_of_terms():
    """Some records of format 1 are named as terms are, and no term will ever join them."""
    wrong = [
        f"{path}:{node.lineno}"
        for path, node in nodes(ast.Tuple, ast.List, ast.Set, ast.Dict)
        if path.name not in ("term_kinds.py", "format_1.py") and len(texts(node) & {*KINDS}) > 1
    ]
    assert not wrong


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_each_row_of_terms_names_a_file_and_a_counterpart(kind):
    assert kind.enters == "offset" or Path("terms", f"{kind.module}.py") in TREES
    assert kind.counterpart in own_names(TREES[Path("evaluation", "baselines", "counterparts.py")])
    assert kind.usage.startswith(f"{kind.name}(")
