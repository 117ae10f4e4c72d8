"""Parse expressions and evaluate the constant options of calls, without ``eval``.

Column names may contain any character, and Python's and formulaic's tokenisers each reject some. So
unusual names and all strings are masked, that is replaced by placeholders, before either reads the
text. A dotted name such as ``np.log`` or ``ph.ecog`` is then a single name, and no syntax tree
contains attribute access.
"""

import ast
import datetime
import functools
import itertools
import keyword
import math
import numbers
import re
import unicodedata
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from drift_formula import limits
from drift_formula.exceptions import FormulaError
from drift_formula.formula.spelling import listing, shorten, suggest

_WORD = r"[^\W\d][\w.]*"
_PIECE = re.compile(
    rf"""`(?:[^`]|``)*`|"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*'|(?<![\w.]){_WORD}|[`"'#\\]""", re.DOTALL
)
_PLACEHOLDER = re.compile(r"_masked\d+")
_SYNTAX_WORDS = {"and", "or", "not", "in", "True", "False", "None"}


def quote(name: str) -> str:
    """Return a column's name as it is written in a formula, in backticks if necessary."""
    if re.fullmatch(_WORD, name) and name not in _SYNTAX_WORDS:
        return name
    return "`" + name.replace("`", "``") + "`"


def unquote(text: str) -> str:
    """Remove the backticks that `quote` added."""
    return text[1:-1].replace("``", "`") if text.startswith("`") else text


class Placeholders:
    """Masks the strings and unusual names in one formula, and restores them afterwards."""

    def __init__(self) -> None:
        self._words: dict[tuple[bool, str], str] = {}
        self._hidden: dict[str, tuple[bool, str]] = {}

    def hide(self, text: str) -> str:
        """Return the masked text: one line, with plain ASCII names and no quotes."""
        if len(text) > limits.MAX_FORMULA_LENGTH:
            raise FormulaError(
                f"The formula has {len(text):,} characters, and the limit is "
                f"{limits.MAX_FORMULA_LENGTH:,}. To use all other columns, write y ~ ."
            )
        masked = " ".join(_PIECE.sub(self._hide_piece, text).split())
        depths = [0, *bracket_depths(masked)]
        if max(depths) > limits.MAX_NESTING:
            raise FormulaError(f"Brackets are nested past the limit of {limits.MAX_NESTING}.")
        if min(depths) < 0 or depths[-1]:
            raise FormulaError(f"The brackets in {shorten(text)!r} do not pair up.")
        return masked

    def hide_name(self, name: str) -> str:
        """Return the placeholder for a name, or the name itself if it needs none."""
        plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
        return name if plain and "_masked" not in name else self._placeholder(False, name)

    def show(self, masked: str) -> str:
        """Return masked text as the user would write it."""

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
        """Parse masked text. Names in the returned tree are spelt as `quote` gives them."""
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
    """Yield the number of open brackets after each character."""
    return itertools.accumulate((each in "([{") - (each in ")]}") for each in masked)


def too_deep() -> FormulaError:
    """Return the error for an expression that chains too many operations."""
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
    """Return the syntax tree of an expression. It is cached, so do not modify it."""
    words = Placeholders()
    return words.tree(words.hide(text))


def as_text(node: ast.expr) -> str:
    """Return a syntax tree as text for a message."""
    return shorten(ast.unparse(node))


def function_name(node: ast.AST) -> str | None:
    """Return the name of the function that a node calls, or None if it is not a call."""
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
        return unquote(node.func.id)
    return None


def bare_name(expression: str) -> str | None:
    """Return the name if the expression is a single name, and otherwise None."""
    tree = parse_expression(expression)
    return unquote(tree.id) if isinstance(tree, ast.Name) else None


def display(expression: str) -> str:
    """Return an expression as formulaic prints it: a single name loses its backticks."""
    return bare_name(expression) or expression


def factor_source(expression: str) -> str:
    """Return ``g`` for ``C(g, ...)``, and any other expression unchanged."""
    tree = parse_expression(expression)
    if isinstance(tree, ast.Call) and function_name(tree) == "C" and tree.args:
        return ast.unparse(tree.args[0])
    return expression


def walk_names(node: ast.AST) -> Iterator[str]:
    """Yield every variable name and function name in a syntax tree."""
    return (unquote(each.id) for each in ast.walk(node) if isinstance(each, ast.Name))


def combined(expression: str) -> list[str]:
    """Return the factors of ``interaction(a, b)``, or a list of any other expression alone."""
    node = parse_expression(expression)
    if isinstance(node, ast.Call) and function_name(node) == "interaction":
        return [ast.unparse(argument) for argument in node.args]
    return [expression]


Context = Mapping[str, Any]
ARITHMETIC: dict[type, np.ufunc] = {
    ast.Add: np.add,
    ast.Sub: np.subtract,
    ast.Mult: np.multiply,
    ast.Div: np.divide,
    ast.FloorDiv: np.floor_divide,
    ast.Mod: np.mod,
    ast.Pow: np.power,
    ast.USub: np.negative,
    ast.UAdd: np.positive,
}
CONSTANTS = {"np.pi": math.pi, "np.e": math.e, "np.inf": math.inf, "np.nan": math.nan}


def constant(node: ast.expr, context: Context) -> Any:
    """Evaluate a constant: a number, string, bool, None or tuple of these.

    Arithmetic is in floating point, so that ``9**9**9`` and ``'a' * 10**10`` fail at once.
    """
    match node:
        case ast.Constant(value):
            return _plain(value, node)
        case ast.Tuple(items) | ast.List(items):
            return tuple(constant(item, context) for item in items)
        case ast.Name(name) if unquote(name) in context:
            return _plain(context[unquote(name)], node)
        case ast.Name(name) if name in CONSTANTS:
            return CONSTANTS[name]
        case ast.UnaryOp(op, operand) if type(op) in ARITHMETIC:
            return _calculate(node, op, [constant(operand, context)])
        case ast.BinOp(left, op, right) if type(op) in ARITHMETIC:
            return _calculate(node, op, [constant(left, context), constant(right, context)])
    raise FormulaError(
        f"{as_text(node)} must be a constant: a number, text in quotes, a list, or "
        "a name given in context={...}."
    )


def _plain(value: Any, node: ast.expr) -> Any:
    if isinstance(value, datetime.date | np.datetime64):
        return str(value)
    if isinstance(value, np.ndarray | np.generic):
        value = value.tolist()
    if isinstance(value, list | tuple | range):
        return tuple(_plain(item, node) for item in value)
    if isinstance(value, int) and abs(value) > 1e300:
        raise FormulaError("A number in the formula is too large.")
    if value is None or isinstance(value, str | int | float):
        return value
    raise FormulaError(
        f"{as_text(node)} is a {type(value).__name__}, which a formula cannot use as "
        "a value. Values that differ by row belong in a column of the data."
    )


def _calculate(node: ast.expr, op: ast.AST, operands: list[Any]) -> float:
    if not all(isinstance(operand, numbers.Real) for operand in operands):
        raise FormulaError(f"Arithmetic needs numbers, but {as_text(node)} has other values.")
    with np.errstate(all="ignore"):
        value = float(ARITHMETIC[type(op)](*map(float, operands)))
    if not math.isfinite(value) and all(map(math.isfinite, operands)):
        raise FormulaError(f"{as_text(node)} is too large, or is not a number.")
    return value


def bind(
    call: ast.Call, positional: Sequence[str], named: Sequence[str] = ()
) -> dict[str, ast.expr]:
    """Match a call's arguments to their names. Those in ``named`` are keyword-only."""
    function = function_name(call)
    if len(call.args) > len(positional):
        usage = ", ".join([*positional, *(f"{name}=" for name in named)])
        raise FormulaError(f"{as_text(call)} has too many arguments. Write {function}({usage}).")
    bound = dict(zip(positional, call.args, strict=False))
    for option in call.keywords:
        if option.arg in bound:
            raise FormulaError(f"{as_text(call)} is given {option.arg} twice.")
        if option.arg is None or option.arg not in (*positional, *named):
            known = [name for name in (*positional, *named) if name not in bound]
            raise FormulaError(
                f"{function} has no option {option.arg}=.{suggest(option.arg or '', known)} "
                f"It takes {listing(named or known) or 'no others'}."
            )
        bound[option.arg] = option.value
    return bound


def is_number(value: Any) -> bool:
    """Return whether a constant is a finite number. A bool is not."""
    return isinstance(value, int | float) and not isinstance(value, bool) and math.isfinite(value)


def whole_number(value: Any, what: str, least: int, most: int) -> int:
    """Validate an integer option. ``what`` names the option in the error message."""
    if not (is_number(value) and value == int(value) and least <= value <= most):
        raise FormulaError(
            f"{what} must be a whole number from {least} to the limit of {most:,}, "
            f"not {shorten(repr(value).removesuffix('.0'))}."
        )
    return int(value)


def one_of(value: Any, what: str, known: Sequence[str]) -> str:
    """Validate an option that must be one of the ``known`` choices."""
    if value not in known:
        raise FormulaError(
            f"{what} cannot be {shorten(repr(value))}.{suggest(str(value), known)} "
            f"The choices are {', '.join(map(repr, known))}."
        )
    return value


def code_name(value: Any, what: str) -> str:
    """Validate an option that names a value of a column, and return it as a level name."""
    if value is None or isinstance(value, tuple):
        raise FormulaError(f"{what} must be one number, or text in quotes.")
    whole = is_number(value) and value == int(value)
    return unicodedata.normalize("NFC", str(int(value) if whole else value).strip())


def layer_sizes(value: Any, where: str, deep: bool = False) -> tuple[int, ...]:
    """Validate ``units=``, which is one width or a width for each hidden layer."""
    sizes = value if isinstance(value, tuple) else (value,)
    whole_number(len(sizes), f"The number of layers in {where}", 1, limits.MAX_LAYERS)
    widest = limits.MAX_UNITS if deep else limits.MAX_BASIS
    most = limits.MAX_DEEP_WEIGHTS if deep else limits.MAX_BASIS_WEIGHTS
    sizes = tuple(whole_number(size, f"units in {where}", 1, widest) for size in sizes)
    if (weights := sum(a * b for a, b in itertools.pairwise(sizes))) > most:
        raise FormulaError(f"{where} has {weights:,} hidden weights, and the limit is {most:,}.")
    return sizes
