"""A proportion with its numbers of trials as weights, which R's glm reads as binomial counts."""

import ast
from dataclasses import replace

import numpy as np

from drift_formula.data.evaluate import ModelFrame
from drift_formula.data.rounding import to_whole
from drift_formula.data.table import Table
from drift_formula.formula.expressions import parse_expression, quote
from drift_formula.formula.spec import Formula, ResponseSpec


def with_trials(formula: Formula, table: Table, weights: str) -> Formula | None:
    """The formula for ``Binomial(share * n, n)``, if the model is binary, the response holds
    proportions, and the weights n make whole numbers of them."""
    model, response = formula.model, formula.response
    if model is None or response.kind != "plain" or not model.accepts.trials:
        return None
    data = ModelFrame.complete(table, response.arguments[0])
    shares = data.value(response.arguments[0])
    if not isinstance(shares, np.ndarray) or not are_shares(shares):
        return None
    trials = data.select(np.asarray(table.column(weights)))
    if (to_whole(np.stack([shares * trials, trials])) % 1 > 0).any():
        return None
    successes = ast.unparse(parse_expression(f"({response.arguments[0]}) * {quote(weights)}"))
    label = f"Binomial({successes}, {quote(weights)})"
    return replace(formula, response=ResponseSpec(label, "binomial", (successes, quote(weights))))


def are_shares(values: np.ndarray) -> bool:
    """Whether all values lie from 0 to 1, and some between the two."""
    values = to_whole(values.astype(float))
    return bool(((values >= 0) & (values <= 1)).all() and (values % 1).any())
