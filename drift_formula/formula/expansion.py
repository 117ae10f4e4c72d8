"""formulaic's term algebra (``a*b``, ``(a + b)**2``, ``.``, ``- 1``), within the stated limits."""

import ast
import re
import warnings
from collections.abc import Sequence
from typing import Any

from formulaic.errors import FormulaicError
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor

from drift_formula import limits
from drift_formula.exceptions import FormulaError
from drift_formula.formula.expressions import Placeholders, quote, too_deep
from drift_formula.formula.spelling import shorten

# formulaic forms every product before it drops repeats, so this bounds its work.
_MAX_PRODUCTS = 10 * limits.MAX_TERMS


def expand(
    masked: str, words: Placeholders, dot: Sequence[str]
) -> tuple[list[tuple[str, ...]], bool]:
    """One part's terms, each as its factors' expressions, and whether it keeps its intercept."""
    parser = DefaultFormulaParser(feature_flags=DefaultFormulaParser.FeatureFlags.NONE)
    context = {
        "__formulaic_variables_available__": [words.hide_name(name) for name in dot],
        "__formulaic_variables_used_lhs__": [],
    }
    shown = shorten(words.show(masked).strip())
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = parser.get_ast(masked, context=context)
            _check_products(tree, len(dot))
            terms = list(parser.get_terms_from_ast(tree, context=context).root)
    except FormulaError:
        raise
    except (RecursionError, MemoryError):
        raise too_deep() from None
    except Exception as error:  # formulaic reports some malformed text by whatever breaks first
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


def _advice(masked: str, reason: str) -> str:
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
    """Bound the number of terms at each operator, without forming them."""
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
