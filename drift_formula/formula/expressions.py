"""Expression text to syntax trees and back. Nothing here, or anywhere else, calls ``eval``.

Column names may hold any character, and Python's and formulaic's tokenisers each trip on some.
So awkward names and all strings are swapped for placeholders before either reads the text. A
dotted name such as ``np.log`` or ``ph.ecog`` is then one name, and no tree has attribute access.
"""

import ast
import functools
import itertools
import keyword
import re
import warnings
from collections.abc import Iterator

from drift_formula import limits
from drift_formula.exceptions import FormulaError
from drift_formula.formula.spelling import shorten

_WORD = r"[^\W\d][\w.]*"
_PIECE = re.compile(
    rf"""`(?:[^`]|``)*`|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|(?<![\w.]){_WORD}|[`"'#\\]""", re.DOTALL
)
_PLACEHOLDER = re.compile(r"_masked\d+")
_SYNTAX_WORDS = {"and", "or", "not", "in", "True", "False", "None"}


def quote(name: str) -> str:
    """The expression that reads a column: its name, in backticks if it needs them."""
    if re.fullmatch(_WORD, name) and name not in _SYNTAX_WORDS:
        return name
    return "`" + name.replace("`", "``") + "`"


def unquote(text: str) -> str:
    """The inverse of ``quote``."""
    return text[1:-1].replace("``", "`") if text.startswith("`") else text


class Placeholders:
    """The placeholders of one text."""

    def __init__(self) -> None:
        self._words: dict[tuple[bool, str], str] = {}
        self._hidden: dict[str, tuple[bool, str]] = {}

    def hide(self, text: str) -> str:
        """The text on one line, with plain ASCII names and no quotes."""
        if len(text) > limits.MAX_FORMULA_LENGTH:
            raise FormulaError(
                f"The formula has {len(text):,} characters, and the limit is "
                f"{limits.MAX_FORMULA_LENGTH:,}. A dot stands for all other columns: y ~ ."
            )
        masked = " ".join(_PIECE.sub(self._hide_piece, text).split())
        depths = [0, *bracket_depths(masked)]
        if max(depths) > limits.MAX_NESTING:
            raise FormulaError(f"Brackets are nested past the limit of {limits.MAX_NESTING}.")
        if min(depths) < 0 or depths[-1]:
            raise FormulaError(f"The brackets in {shorten(text)!r} do not pair up.")
        return masked

    def hide_name(self, name: str) -> str:
        """The word that stands for a name."""
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return name if plain and "_masked" not in name else self._placeholder(False, name)

    def show(self, masked: str) -> str:
        """Masked text as the user would write it."""

        def original(match: re.Match[str]) -> str:
            is_string, text = self._hidden.get(match[0], (False, match[0]))
            return repr(text) if is_string else quote(text)

        return _PLACEHOLDER.sub(original, masked)

    def _placeholder(self, is_string: bool, text: str) -> str:
        word = self._words.setdefault((is_string, text), f"_masked{len(self._hidden)}")
        self._hidden[word] = (is_string, text)
        return word

    def _hide_piece(self, match: re.Match[str]) -> str:
        piece = match[0]
        if piece in ("#", "\\"):
            raise FormulaError(f"{piece} has no meaning in a formula. Put such names in backticks.")
        if piece in ("`", "'", '"'):
            raise FormulaError(f"A quote ({piece}) is opened and never closed.")
        if piece[0] == "`":
            return f" {self.hide_name(unquote(piece))} "
        if piece[0] in "'\"":
            return f" {self._placeholder(True, ast.literal_eval(_syntax_tree(piece, piece)))} "
        return piece if piece in _SYNTAX_WORDS else self.hide_name(piece)

    def tree(self, masked: str) -> ast.expr:
        """The syntax tree of masked text, whose names are as ``quote`` gives them."""
        hidden = self._hidden

        class Unmask(ast.NodeTransformer):
            def visit_Name(self, node: ast.Name) -> ast.expr:
                is_string, text = hidden.get(node.id, (False, node.id))
                return ast.Constant(text) if is_string else ast.Name(quote(text), ast.Load())

            def visit_keyword(self, node: ast.keyword) -> ast.AST:
                if node.arg in hidden:
                    node.arg = quote(hidden[node.arg][1])
                return self.generic_visit(node)

        tree = _syntax_tree(masked.strip(), self.show(masked))
        level: list[ast.AST] = [tree]
        for _ in range(limits.MAX_DEPTH):
            level = [child for node in level for child in ast.iter_child_nodes(node)]
            if not level:
                return Unmask().visit(tree)
        raise too_deep()


def bracket_depths(masked: str) -> Iterator[int]:
    """How many brackets are open after each character."""
    return itertools.accumulate((each in "([{") - (each in ")]}") for each in masked)


def too_deep() -> FormulaError:
    """The refusal of an expression with too long a chain of operations."""
    return FormulaError(f"An expression chains more operations than the limit, {limits.MAX_DEPTH}.")


def _syntax_tree(code: str, shown: str) -> ast.expr:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(code, mode="eval").body
    except (RecursionError, MemoryError):
        raise too_deep() from None
    except (SyntaxError, ValueError):
        raise FormulaError(
            f"{shorten(shown.strip())!r} is not a valid expression. A column name with spaces or "
            "symbols goes in backticks: `dose mg`."
        ) from None


@functools.lru_cache(maxsize=4096)
def parse_expression(text: str) -> ast.expr:
    """The syntax tree of an expression. It is shared, so it must not be changed."""
    words = Placeholders()
    return words.tree(words.hide(text))


def as_text(node: ast.expr) -> str:
    """A tree as a message shows it."""
    return shorten(ast.unparse(node))


def function_name(node: ast.AST) -> str | None:
    """The name of the function that a node calls, if it is a call."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return unquote(node.func.id)
    return None


def bare_name(expression: str) -> str | None:
    """The name that an expression consists of, if it is nothing more."""
    tree = parse_expression(expression)
    return unquote(tree.id) if isinstance(tree, ast.Name) else None


def display(expression: str) -> str:
    """An expression as formulaic prints it: a lone name loses its backticks."""
    return bare_name(expression) or expression


def factor_source(expression: str) -> str:
    """``g`` for ``C(g, ...)``, and any other expression as it is."""
    tree = parse_expression(expression)
    if isinstance(tree, ast.Call) and function_name(tree) == "C" and tree.args:
        return ast.unparse(tree.args[0])
    return expression


def walk_names(node: ast.AST) -> Iterator[str]:
    """Every name in a tree, of values and of functions."""
    return (unquote(each.id) for each in ast.walk(node) if isinstance(each, ast.Name))
