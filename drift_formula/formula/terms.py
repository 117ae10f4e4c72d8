"""Parse one part of the formula into its linear terms, special terms and random effects.

Special terms are the calls in the table of terms, such as ``s(x, k=10)``. Random effects may also
be written in lme4's syntax, ``(1 + x | g)``, which formulaic cannot read.
"""

import ast
import dataclasses
import re
from collections.abc import Iterator, Sequence
from typing import Any

from drift_formula import limits
from drift_formula.exceptions import FormulaError
from drift_formula.formula.expansion import (
    dots_in_messages,
    expand,
    expand_nesting,
    mark_dots,
    with_dot_columns,
)
from drift_formula.formula.expressions import (
    Context,
    Placeholders,
    as_text,
    bind,
    bracket_depths,
    combined,
    constant,
    function_name,
    is_number,
    layer_sizes,
    one_of,
    parse_expression,
    unquote,
    walk_names,
    whole_number,
)
from drift_formula.formula.functions import check
from drift_formula.formula.spec import SHAPES, Part, TermSpec, term_label
from drift_formula.formula.spelling import shorten
from drift_formula.formula.term_kinds import KINDS, TermKind

_ACTIVATIONS = ("relu", "tanh", "sigmoid", "softplus", "elu", "gelu", "silu")
_CONFLICTS_WITH_SHAPE = {
    "period": "a periodic curve that is monotone, convex or concave must be constant",
    **dict.fromkeys(
        ("units", "activation"),
        "shape constraints need the default network, whose derivatives are known",
    ),
}
_RANDOM = next(name for name, kind in KINDS.items() if kind.random)
_RANDOM_USAGE = "Write (1 | g), (1 + x | g), (1 + x || g) or (1 | a/b)."


@dots_in_messages()
def read_part(masked: str, words: Placeholders, dot: Sequence[str], context: Context) -> Part:
    """Parse the masked text of one part. ``dot`` lists the columns that a dot may stand for."""
    masked = mark_dots(masked)
    text, random = _read_random_effects(masked, words, context)
    terms, intercept = expand(expand_nesting(text), words, dot if "." in masked else ())
    special = {term: spec for term in terms if (spec := _special_term(term, context, random))}
    strata = [term for term, spec in special.items() if spec.traits.stratifies]
    if len(strata) > 1:
        # As in R, each combination of their levels is a stratum.
        factors = dict.fromkeys(x for term in strata for x in special[term].arguments)
        merged = (f"{special[strata[0]].kind}({', '.join(factors)})",)
        terms = list(dict.fromkeys(merged if term in strata else term for term in terms))
        special = {term: spec for term in terms if (spec := _special_term(term, context, random))}
    # A dot excludes the columns that the part already uses as strata or as grouping factors.
    grouping = {
        name
        for spec in special.values()
        if spec.traits.groups or spec.traits.reshapes
        for argument in spec.arguments
        for name in check(argument, context)
    }
    if "." in masked and grouping.intersection(dot):
        return read_part(masked, words, [name for name in dot if name not in grouping], context)
    special = {term: with_dot_columns(spec, masked, words, dot) for term, spec in special.items()}
    labels = tuple(special[term].label if term in special else term_label(term) for term in terms)
    if len(set(labels)) < len(labels):
        twice = next(label for label in labels if labels.count(label) > 1)
        raise FormulaError(f"Two terms would both be called {twice}. Rename the column.")
    linear = tuple(term for term in terms if term not in special)
    return Part(linear, tuple(special.values()), labels, intercept)


def _special_term(
    term: tuple[str, ...], context: Context, random: dict[str, TermSpec]
) -> TermSpec | None:
    """Return a special term's specification, or validate a linear term and return None."""
    for spec in (random[expression] for expression in term if expression in random):
        if len(term) > 1:
            raise FormulaError(f"{spec.label} cannot be part of an interaction. Write (1 + x | g).")
        return spec
    label = shorten(term_label(term))
    if len(term) > limits.MAX_INTERACTION:
        raise FormulaError(f"{label} has more factors than the limit, {limits.MAX_INTERACTION}.")
    for expression in term:
        node = parse_expression(expression)
        if isinstance(node, ast.Call) and function_name(node) in KINDS:
            if len(term) == 1:
                return _read_term(node, context)
            raise FormulaError(
                f"{shorten(expression)} cannot be part of the interaction {label}. For a curve "
                "per level write s(x, by=g) or nb(x, by=g), for a surface te(x, z) or nb2(x, z), "
                "and for a slope per stratum x:g + strata(g)."
            )
        if not check(expression, context):
            raise FormulaError(
                f"{shorten(expression)} reads no column of the data, so it cannot be a term."
            )
    return None


def _read_term(call: ast.Call, context: Context) -> TermSpec:
    """Validate a special term's arguments and options, and return its specification."""
    kind, label = KINDS[str(function_name(call))], ast.unparse(call)
    given = bind(ast.Call(call.func, [], call.keywords), (), kind.options)
    if not call.args or kind.count not in (None, len(call.args)):
        raise FormulaError(
            f"{shorten(label)} has the wrong number of arguments. Write {kind.usage}."
        )
    variables, options, lag_inputs = call.args, dict[str, Any](), tuple[TermSpec, ...]()
    if kind.lagged:
        variables, options = call.args[:1], _lags(constant(call.args[1], context), shorten(label))
    if kind.is_network:
        nested = [
            x for x in variables if (inner := KINDS.get(str(function_name(x)))) and inner.lagged
        ]
        variables = [x for x in variables if x not in nested]
        lag_inputs = tuple(dict.fromkeys(_read_term(x, context) for x in nested))  # type: ignore[arg-type]
    if kind.finds:
        variables, what = [], f"The number of pairs in {shorten(label)}"
        options["most"] = whole_number(constant(call.args[0], context), what, 1, limits.MAX_PAIRS)
    for name, node in given.items():
        options[name] = _option(name, node, kind, shorten(label), context)
    if "net" in options and len(options) > 1:
        raise FormulaError(
            f"{shorten(label)} is given a network with net=, so it takes no other options."
        )
    if "shape" in options and (clash := sorted(options.keys() & _CONFLICTS_WITH_SHAPE)):
        raise FormulaError(
            f"{shorten(label)} cannot have both shape= and {clash[0]}=: "
            f"{_CONFLICTS_WITH_SHAPE[clash[0]]}."
        )
    if isinstance(by := given.get("by"), ast.Call) and function_name(by) == "float":
        if len(by.args) != 1 or by.keywords:
            raise FormulaError(f"float in {shorten(label)} takes one variable, as in by=float(z).")
        options |= {"by": ast.unparse(by.args[0]), "numeric_by": True}
    arguments = tuple(map(ast.unparse, variables))
    spec = TermSpec(label, kind.name, arguments, lag_inputs=lag_inputs, **options)
    if len(set(spec.expressions)) < len(spec.expressions):
        raise FormulaError(f"{shorten(label)} names the same variable twice.")
    for expression in spec.expressions:
        if not check(expression, context):
            raise FormulaError(
                f"{expression} in {shorten(label)} is not a column. Write {kind.usage}."
            )
    for expression in spec.grouping:
        _check_grouping(expression, shorten(label), context)
    if kind.random:
        return dataclasses.replace(
            spec, label=f"{kind.name}({':'.join(combined(*spec.arguments))})"
        )
    return spec


def _lags(value: Any, label: str) -> dict[str, Any]:
    """Return the options of a ``lags`` term, given the number of its lags or a list of them."""
    if not isinstance(value, tuple):
        return {"lags": whole_number(value, f"The number of lags in {label}", 1, limits.MAX_LAGS)}
    steps = sorted({whole_number(x, f"Each lag in {label}", 1, limits.MAX_LAGS) for x in value})
    if not steps:
        raise FormulaError(f"{label} lists no lag. Write lags(x, 24), or lags(x, [1, 24]).")
    return {"lags": steps[-1], "steps": tuple(steps) if len(steps) < steps[-1] else None}


def _option(name: str, node: ast.expr, kind: TermKind, label: str, context: Context) -> Any:
    """Validate one option of a special term, and return its value."""
    what, count = f"{name} in {label}", kind.count or 1
    if name == "by":
        return ast.unparse(node)
    if name == "net":
        key = unquote(node.id) if isinstance(node, ast.Name) else getattr(node, "value", None)
        if not (isinstance(key, str) and callable(context.get(key))):
            raise FormulaError(f"{what} must name a torch module given in context={{...}}.")
        return key
    value = constant(node, context)
    if name == "units":
        return layer_sizes(value, label, deep="net" in kind.options)
    if name == "activation":
        return one_of(value, what, _ACTIVATIONS)
    if name == "shape":
        return one_of(value, what, tuple(SHAPES))
    if name == "tensor":
        if not isinstance(value, bool):
            raise FormulaError(f"{what} must be True or False.")
        return value
    if name == "dropout":
        if not (is_number(value) and 0 <= value < 1):
            raise FormulaError(f"{what} must be at least 0 and below 1.")
        return float(value)
    values = value if isinstance(value, tuple) else (value,) * (count if name == "k" else 1)
    if len(values) != count:
        example = "(8, 5)" if name == "k" else "(24, None)"
        hint = f", as in {name}={example}" if count == 2 else ""
        raise FormulaError(f"{what} needs one value for each variable{hint}.")
    if name == "k":
        return tuple(whole_number(size, what, 3, limits.MAX_BASIS) for size in values)
    if not all(period is None or (is_number(period) and period > 0) for period in values):
        raise FormulaError(f"{what} must be a positive number.")
    return tuple(None if period is None else float(period) for period in values)


def _check_grouping(expression: str, label: str, context: Context) -> None:
    """Reject a sum, product or ratio of two grouping columns, which merges unrelated groups."""
    match parse_expression(expression):
        case ast.BinOp(left, ast.Add() | ast.Mult() | ast.Div(), right) as node:
            if all(set(walk_names(side)) - set(context) for side in (left, right)):
                raise FormulaError(
                    f"{label} would group rows by the number {as_text(node)}. Write re(a) + re(b) "
                    "for crossed groups, re(a/b) for nested ones, strata(a, b) or "
                    "by=interaction(a, b) for each combination, and I(...) for arithmetic."
                )


def _read_random_effects(
    masked: str, words: Placeholders, context: Context
) -> tuple[str, dict[str, TermSpec]]:
    """Replace each lme4-style term by a call. Return the new text, and each call's term."""
    calls: dict[TermSpec, str] = {}
    for start, bar, end in reversed(list(_bracketed(masked))):
        effects, groups = masked[start + 1 : bar], masked[bar + 1 : end]
        shown = shorten(words.show(masked[start : end + 1]))
        found = _random_terms(effects, groups, shown, words, context)
        names = [calls.setdefault(spec, f"_bar{len(calls)}()") for spec in found]
        masked = f"{masked[:start]}({' + '.join(names)}){masked[end + 1 :]}"
    return masked, {call: spec for spec, call in calls.items()}


def _bracketed(masked: str) -> Iterator[tuple[int, int, int]]:
    """Yield the positions of "(", the first "|" and ")" of each lme4-style term."""
    depths, done = list(bracket_depths(masked)), 0
    for bar in (match.start() for match in re.finditer(r"\|", masked)):
        opened = [j for j in range(bar) if masked[j] in "([{" and min(depths[j:bar]) == depths[j]]
        called = any(masked[j] != "(" or re.search(r"\w\s*$", masked[:j]) for j in opened)
        if opened and not called and bar > done:
            done = depths.index(depths[bar] - 1, bar)
            yield opened[-1], bar, done


def _random_terms(
    effects: str, groups: str, shown: str, words: Placeholders, context: Context
) -> Iterator[TermSpec]:
    """Yield the terms of ``(effects | groups)``: one for each level of nesting."""
    correlated, groups = not groups.startswith("|"), groups.removeprefix("|")
    if not (effects.strip() and groups.strip()) or "|" in groups:
        raise FormulaError(f"{shown} is not a valid random effect. {_RANDOM_USAGE}")
    slopes, intercept = expand(effects, words, ())
    if not (slopes or intercept):
        raise FormulaError(f"{shown} has no effect that could vary between groups. {_RANDOM_USAGE}")
    for expression in (expression for term in slopes for expression in term):
        if not check(expression, context):
            raise FormulaError(f"{shorten(expression)} in {shown} reads no column. {_RANDOM_USAGE}")
    left = " + ".join([str(int(intercept)), *map(term_label, slopes)])
    correlated = correlated or not slopes
    for (call,) in expand(expand_nesting(f"{_RANDOM}({groups})"), words, ())[0]:
        node = parse_expression(call)
        if not isinstance(node, ast.Call) or len(node.args) != 1 or node.keywords:
            raise FormulaError(f"{shown} needs one grouping factor. {_RANDOM_USAGE}")
        spec = _read_term(node, context)
        label = f"({left} {'|' if correlated else '||'} {':'.join(combined(*spec.arguments))})"
        fields = {"slopes": tuple(slopes), "intercept": intercept, "correlated": correlated}
        yield dataclasses.replace(spec, label=label, **fields)  # type: ignore[arg-type]
