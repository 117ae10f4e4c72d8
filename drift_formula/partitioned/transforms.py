"""Learning the state of ``center``, ``scale``, ``poly`` and formulaic's splines from all rows."""

import ast
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from drift_formula.data import Specification
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.table import States
from drift_formula.formula import functions
from drift_formula.formula.expressions import function_name, parse_expression
from drift_formula.formula.functions import from_context
from drift_formula.partitioned.chunks import Chunk
from drift_formula.partitioned.passes import Passes
from drift_formula.partitioned.subsample import usable
from drift_formula.partitioned.tallies import CELLS, Range, Tally

# A call, the expression that holds it, and whether that is an argument of the response.
Calls = dict[str, tuple[ast.Call, str, bool]]


def with_states(spec: Specification, parts: Any, session: Passes) -> Specification:
    """Return the specification with all stateful calls learnt, in a pass per level of nesting."""
    places = [(x, True) for x in spec.formula.response.arguments]
    places += [(x, False) for term in spec.formula.terms for x in term.inputs]
    left: Calls = {}
    for expression, in_response in places:
        for call in _stateful(parse_expression(expression), spec):
            left.setdefault(ast.unparse(call), (call, expression, in_response))
    while left:
        ready = {
            key: found
            for key, found in left.items()
            if not left.keys() & set(map(ast.unparse, _stateful(found[0], spec))) - {key}
        }
        tallies = session.total(parts, partial(_tallies, spec, ready)) or {}
        learnt = {key: _state(ready[key][0], spec, *tallies[key]) for key in tallies}
        spec = given(spec, spec.coding.states | {k: s for k, s in learnt.items() if s is not None})
        left = {key: found for key, found in left.items() if key not in ready}
    return spec


def given(spec: Specification, states: States) -> Specification:
    """Return the specification with these states of its transforms."""
    return replace(spec, coding=replace(spec.coding, states=states))


def _stateful(tree: ast.expr, spec: Specification) -> Iterator[ast.Call]:
    for node in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        name = str(function_name(node))
        if name in functions.STATEFUL and not from_context(name, spec.context):
            yield node


def _tallies(spec: Specification, calls: Calls, chunk: Chunk) -> dict[str, tuple[Tally, Range]]:
    data, found = usable(spec, chunk)[0], {}
    for key, (call, expression, in_response) in calls.items():
        rows = ModelFrame.complete(data.table, expression)
        if not in_response:
            rows = replace(rows, kept=rows.kept[np.isin(rows.kept, data.kept)])
        if len(rows.kept):
            x = rows.numbers(ast.unparse(functions.read_transform_call(call, spec.context)[0]))
            found[key] = Tally.of(x, np.ones(len(x))), Range.of(x)
    return found


def _state(call: ast.Call, spec: Specification, tally: Tally, ends: Range) -> Any:
    """Return a call's state, with knots from order statistics and moments from the tally.

    It is None if there are too few values. The call is then refused when the subsample is read.
    """
    name, options = str(function_name(call)), functions.read_transform_call(call, spec.context)[1]
    x, counts = tally.values, tally.counts
    if len(x) < {"poly": options.get("degree", 1) + 1, "center": 1}.get(name, 2):
        return None
    ranks = np.linspace(0, counts.sum() - 1, int(min(counts.sum(), 8 * CELLS)))
    spaced = x[np.searchsorted(np.cumsum(counts), ranks, side="right")]
    spaced[[0, -1]] = ends.low, ends.high
    try:
        with np.errstate(all="ignore"):
            state = functions.apply_transform(name, spaced, options, {})[2]
    except (ValueError, TypeError, LookupError, ArithmeticError):
        return None
    if "alpha" in state:
        return state | _recurrence(x, counts, len(state["alpha"]))
    if "center" in state and options.get("center", True) is True:
        state["center"] = float(np.average(x, weights=counts))
    if (
        state.get("scale") is not None
        and options.get("scale", options.get("rescale", True)) is True
    ):
        squares = counts @ (x - (state["center"] or 0.0)) ** 2
        state["scale"] = float(np.sqrt(squares / (counts.sum() - state["ddof"])))
    return state


def _recurrence(x: np.ndarray, counts: np.ndarray, degree: int) -> dict[str, tuple[float, ...]]:
    """Return the three-term recurrence of the monic orthogonal polynomials, and their norms."""
    alpha, norms = list[float](), [float(counts.sum())]
    before, now = np.zeros_like(x), np.ones_like(x)
    for j in range(degree):
        alpha.append(float(counts @ (x * now**2) / norms[j]))
        before, now = now, (x - alpha[j]) * now - norms[j] / norms[j - 1] * before
        norms.append(float(counts @ now**2))
    return {"alpha": tuple(alpha), "norms2": tuple(norms)}
