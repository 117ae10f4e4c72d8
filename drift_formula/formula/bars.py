"""lme4's random effects, such as ``(1 + x | g)``, which formulaic cannot read."""

import ast
import dataclasses
import re
from collections.abc import Iterator

from drift_formula.exceptions import FormulaError
from drift_formula.formula.allowlist import check
from drift_formula.formula.constants import Context
from drift_formula.formula.expansion import expand
from drift_formula.formula.expressions import Placeholders, bracket_depths, parse_expression
from drift_formula.formula.grouping import combined, expand_nesting
from drift_formula.formula.spec import TermSpec, term_label
from drift_formula.formula.special import read_term
from drift_formula.formula.spelling import shorten
from drift_formula.formula.term_kinds import KINDS

_RANDOM = next(name for name, kind in KINDS.items() if kind.random)
_USAGE = "Write (1 | g), (1 + x | g), (1 + x || g) or (1 | a/b)."


def read_bars(
    masked: str, words: Placeholders, context: Context
) -> tuple[str, dict[str, TermSpec]]:
    """The text with a call in place of each random term, and the term that each call stands for."""
    calls: dict[TermSpec, str] = {}
    for start, bar, end in reversed(list(_bracketed(masked))):
        effects, groups = masked[start + 1 : bar], masked[bar + 1 : end]
        shown = shorten(words.show(masked[start : end + 1]))
        found = _terms(effects, groups, shown, words, context)
        names = [calls.setdefault(spec, f"_bar{len(calls)}()") for spec in found]
        masked = f"{masked[:start]}({' + '.join(names)}){masked[end + 1 :]}"
    return masked, {call: spec for spec, call in calls.items()}


def _bracketed(masked: str) -> Iterator[tuple[int, int, int]]:
    """The places of each pair of brackets that is no call's, and of the first bar within it."""
    depths, done = list(bracket_depths(masked)), 0
    for bar in (match.start() for match in re.finditer(r"\|", masked)):
        opened = [j for j in range(bar) if masked[j] in "([{" and min(depths[j:bar]) == depths[j]]
        called = any(masked[j] != "(" or re.search(r"\w\s*$", masked[:j]) for j in opened)
        if opened and not called and bar > done:
            done = depths.index(depths[bar] - 1, bar)
            yield opened[-1], bar, done


def _terms(
    effects: str, groups: str, shown: str, words: Placeholders, context: Context
) -> Iterator[TermSpec]:
    correlated, groups = not groups.startswith("|"), groups.removeprefix("|")
    if not (effects.strip() and groups.strip()) or "|" in groups:
        raise FormulaError(f"{shown} is no random effect. {_USAGE}")
    slopes, intercept = expand(effects, words, ())
    if not (slopes or intercept):
        raise FormulaError(f"{shown} has no effect that could vary between groups. {_USAGE}")
    for expression in (expression for term in slopes for expression in term):
        if not check(expression, context):
            raise FormulaError(f"{shorten(expression)} in {shown} reads no column. {_USAGE}")
    left = " + ".join([str(int(intercept)), *map(term_label, slopes)])
    correlated = correlated or not slopes
    for (call,) in expand(expand_nesting(f"{_RANDOM}({groups})"), words, ())[0]:
        node = parse_expression(call)
        if not isinstance(node, ast.Call) or len(node.args) != 1 or node.keywords:
            raise FormulaError(f"{shown} needs one grouping factor. {_USAGE}")
        spec = read_term(node, context)
        label = f"({left} {'|' if correlated else '||'} {':'.join(combined(*spec.arguments))})"
        own = {"slopes": tuple(slopes), "intercept": intercept, "correlated": correlated}
        yield dataclasses.replace(spec, label=label, **own)  # type: ignore[arg-type]
