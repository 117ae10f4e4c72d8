"""Expand the shorthand in a part of the formula: ``a*b``, ``(a + b)**2``, ``re(a/b)`` and dots.

The term algebra is formulaic's. What a dot term such as ``nb(.)`` makes of each column
depends on the data, so here it only gets its candidate columns: see ``data/dot_terms.py``.
"""

import ast
import dataclasses
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Term

from drift_formula import limits
from drift_formula.exceptions import FormulaError
from drift_formula.formula.expressions import Placeholders, bracket_depths, quote, too_deep
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.spelling import shorten
from drift_formula.formula.term_kinds import KINDS

# formulaic forms every product before it drops duplicates, so this bounds its running time.
_MAX_PRODUCTS = 10 * limits.MAX_TERMS
_FACTOR = r"\s*[A-Za-z_]\w*(?:\([^()]*\))?\s*"
_GROUPING = "|".join(name for name, kind in KINDS.items() if kind.groups)
_COMBINED = re.compile(rf"\b({_GROUPING})\(({_FACTOR}(?:[:/]{_FACTOR})+)\)")
DOT = "."
# Columns whose names contain "_masked" are masked themselves, so this cannot clash with one.
_MASKED_DOT = "_masked_dot"
_DOT_TERMS = [name for name, kind in KINDS.items() if kind.curve or kind.is_network]


def expand(
    masked: str, words: Placeholders, dot: Sequence[str]
) -> tuple[list[tuple[str, ...]], bool]:
    """Return a part's terms, each as a tuple of expressions, and whether it has an intercept."""
    shown = shorten(words.show(masked).strip())
    try:
        terms = _parsed(masked, tuple(words.hide_name(name) for name in dot))
    except FormulaError:
        raise
    except (RecursionError, MemoryError):
        raise too_deep() from None
    # For some malformed text, formulaic raises exceptions that are not its own.
    except Exception as error:
        reason = str(error).partition("\n")[0] if isinstance(error, FormulaicError) else ""
        reason = shorten(words.show(reason), 200)
        raise FormulaError(
            f"Cannot read the terms {shown!r}. {reason}".strip() + _advice(masked, reason)
        ) from None
    found = [term for term in terms if [factor.expr for factor in term.factors] != ["1"]]
    if len(found) > limits.MAX_TERMS:
        raise _too_many()
    expanded = [tuple(_expression(factor, words) for factor in term.factors) for term in found]
    return sorted(expanded, key=len), len(found) < len(terms)


@lru_cache(maxsize=16)
def _parsed(masked: str, dot: tuple[str, ...]) -> tuple[Term, ...]:
    """Return formulaic's terms. A loop of small fits would spend a tenth of its time on them."""
    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE)
    context = {"__formulaic_variables_available__": [*dot], "__formulaic_variables_used_lhs__": []}
    with warnings.catch_warnings(action="ignore"):
        tree = parser.get_ast(masked, context=context)
        _check_products(tree, len(dot))
        return tuple(parser.get_terms_from_ast(tree, context=context).root)


def _advice(masked: str, reason: str) -> str:
    depths = bracket_depths(masked)
    outside = "".join(each for each, depth in zip(masked, depths, strict=True) if not depth)
    if re.search(r"[=<>]=|!=|[<>]", outside):
        return " A comparison goes in I(...), as in I(x == 1)."
    if "=" in outside:
        return " A named part starts after a |, as in y ~ x | scale = z."
    if "`|`" in reason:
        return " A random effect has its own brackets, as in (1 + x | g)."
    if re.search(r"\w\(\s*\w+\s*:", masked):
        return " Within a call, write a product as I(a * b), and two factors as interaction(a, b)."
    if re.search(r"\bby ?=[^,)]*:", masked):
        return " For each combination of two factors write by=interaction(a, b)."
    return " A column name with spaces or symbols goes in backticks, and arithmetic in I(...)."


def _expression(factor: Factor, words: Placeholders) -> str:
    if factor.eval_method is Factor.EvalMethod.LITERAL:
        raise FormulaError(
            f"The number {shorten(factor.expr)} cannot be part of a term. Arithmetic goes in "
            "I(...), as in I(2 * x)."
        )
    if factor.eval_method is Factor.EvalMethod.LOOKUP and not factor.expr.isidentifier():
        return quote(factor.expr)
    return ast.unparse(words.tree(factor.expr))


def _too_many() -> FormulaError:
    return FormulaError(f"The formula expands to more terms than the limit, {limits.MAX_TERMS:,}.")


def _check_products(tree: Any, dot: int) -> None:
    """Raise if the expansion would be too large, by bounding its size at each operator."""
    nodes = [tree]
    for node in nodes:
        nodes.extend(node.args if isinstance(node, ASTNode) else ())
    sizes: dict[int, int] = {}
    work = 0
    for node in reversed(nodes):
        size = 1
        if isinstance(node, ASTNode):
            symbol, parts = node.operator.symbol, [sizes[id(arg)] for arg in node.args]
            if symbol in ("**", "^"):
                size = parts[0] ** _exponent(node, parts[0])
            elif symbol in ("*", ":"):
                size = parts[0] * parts[1] + sum(parts) * (symbol == "*")
            else:
                size = dot if symbol == "." else sum(parts)
            work += size * (symbol not in "+-")
        if work > _MAX_PRODUCTS:
            raise _too_many()
        sizes[id(node)] = size


def _exponent(node: ASTNode, base_size: int) -> int:
    text = str(getattr(node.args[1], "token", ""))
    if base_size == 1:
        # formulaic would read x**2 as x, which nobody means.
        raise FormulaError("A power of one variable goes in I(...), as in I(x**2).")
    if text not in map(str, range(1, limits.MAX_INTERACTION + 1)):
        raise FormulaError(
            f"The power in (a + b)**p must be from 1 to the limit of {limits.MAX_INTERACTION}."
        )
    return int(text)


def expand_nesting(masked: str) -> str:
    """Rewrite nested (``a/b``) and combined (``a:b``) grouping factors in Python's syntax.

    >>> expand_nesting("re(a/b) + strata(c:d)")
    '(re(a) + re(interaction(a,b))) + strata(c,d)'
    """

    def spelt_out(match: re.Match[str]) -> str:
        name, steps = match[1], match[2].replace(":", ",").split("/")
        if KINDS[name].count is None:
            return f"{name}({','.join(steps)})"
        depths = (",".join(steps[: depth + 1]) for depth in range(len(steps)))
        terms = (f"{name}(interaction({g}))" if "," in g else f"{name}({g})" for g in depths)
        return f"({' + '.join(terms)})"

    return _COMBINED.sub(spelt_out, masked)


def mark_dots(masked: str) -> str:
    """Replace each dot that is an argument of a call by a placeholder name."""
    depths = list(bracket_depths(masked))

    def marked(match: re.Match[str]) -> str:
        at = match.start() - 1
        opened = next(j for j in range(at, -1, -1) if j == 0 or depths[j - 1] < depths[at])
        call = re.search(r"(\w+)\s*$", masked[:opened])
        if call and call[1] not in _DOT_TERMS:
            accepted = ", ".join(f"{name}(.)" for name in _DOT_TERMS)
            raise FormulaError(
                f"A dot stands for columns only on its own and in {accepted}. Elsewhere, name the "
                f"columns."
            )
        return _MASKED_DOT if call else match[0]

    return re.sub(r"(?<=[(,])\s*\.\s*(?=[,)])", marked, masked)


@contextmanager
def dots_in_messages() -> Iterator[None]:
    """Show the placeholder of `mark_dots` as a dot in any error message."""
    try:
        yield
    except FormulaError as error:
        error.args = (str(error).replace(_MASKED_DOT, DOT),)
        raise


def with_dot_columns(
    spec: TermSpec, masked: str, words: Placeholders, columns: Sequence[str]
) -> TermSpec:
    """Give a dot term its candidates: the arguments become (written..., `DOT`, candidates...).

    Any column that the part mentions is not a candidate, so ``- x`` excludes x from the part's
    dots.
    """
    if _MASKED_DOT not in spec.arguments:
        return spec
    named = set(re.findall(r"(?<![\w.])[A-Za-z_]\w*\b(?!\s*(?:\(|=(?!=)))", masked))
    free = (quote(name) for name in columns if words.hide_name(name) not in named)
    written = (argument for argument in spec.arguments if argument != _MASKED_DOT)
    label = spec.label.replace(_MASKED_DOT, DOT)
    return dataclasses.replace(spec, label=label, arguments=(*written, DOT, *free))
