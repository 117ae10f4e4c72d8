"""Check a LoAIR formula, build its design matrix, and differentiate that by the data columns."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from drift_formula.data import Encoder, Sample
from drift_formula.data.dataset import Dataset
from drift_formula.exceptions import FormulaError
from drift_formula.formula.spec import Formula

INTERCEPT = "Intercept"
# The step of the central difference, relative to the column's size. It is near the cube root of
# float64's precision, which balances truncation and rounding error.
_STEP = 1e-5


def check_formula(formula: Formula) -> None:
    """Raise if the formula is more than a linear regression."""
    if formula.response.kind != "plain":
        raise FormulaError(
            f"loair is least squares, so it cannot take the censored response "
            f"{formula.response.label}. Use drift() with a model such as lognormal."
        )
    for name, part in formula.parts.items():
        if part.labels and part is not formula.location:
            raise FormulaError(
                f"loair has no {name} part, so it cannot take {', '.join(part.labels)} after the "
                f"'|'. Use drift() with a model such as normal."
            )
    if formula.location.special:
        labels = ", ".join(term.label for term in formula.location.special)
        raise FormulaError(
            f"loair takes linear terms only, not {labels}. Its network already lets each "
            "coefficient vary, so list the variables themselves. For an offset, subtract it from "
            "the response: I(y - o) ~ x."
        )


def design_columns(encoder: Encoder, rows: Dataset) -> list[tuple[str, str]]:
    """Return the term and the name of each design column."""
    columns = [(block.label, name) for block in rows.linear["location"] for name in block.names]
    return [(INTERCEPT, INTERCEPT), *columns] if encoder.formula.location.intercept else columns


def design_matrix(encoder: Encoder, rows: Dataset, chosen: np.ndarray | None = None) -> np.ndarray:
    """Return the dense design matrix, or its ``chosen`` columns."""
    intercept = [np.ones((len(rows), 1))] if encoder.formula.location.intercept else []
    design = np.hstack(intercept + [block.dense() for block in rows.linear["location"]])
    return design if chosen is None or chosen.all() else design[:, chosen]


def raw_columns(encoder: Encoder, labels: Sequence[str]) -> list[str]:
    """Return the distinct data columns that these terms use."""
    names = (name for label in labels for name in encoder.columns("location", label))
    return list(dict.fromkeys(names))


def standard_deviations(sample: Sample) -> dict[str, float]:
    """Return the standard deviation of each numeric data column that the terms use."""
    encoder, deviations = sample.encoder, {}
    labels = [block.label for block in sample.rows.linear["location"] if block.numeric]
    for name in raw_columns(encoder, labels):
        values = encoder.column_values(sample.frame, name)
        if isinstance(values, np.ndarray):
            deviations[name] = float(np.nanstd(values[sample.rows.kept])) or 1.0
    return deviations


def chain_rule(
    encoder: Encoder,
    frame: pd.DataFrame,
    name: str,
    deviation: float,
    gradients: dict[str, np.ndarray],
) -> np.ndarray | None:
    """Return the derivative with respect to a data column, from those for each term's columns.

    formulaic's transforms have no derivatives, so the design matrix is differentiated by central
    differences. Return None for a number that is also used as a factor, which has no derivative.
    """
    values = np.asarray(encoder.column_values(frame, name))
    if encoder.column_kind(name) == "number":
        # A step in proportion to a small value stays within the domain of log and sqrt.
        step = _STEP * np.clip(np.abs(values), _STEP * deviation, deviation)
        step = np.maximum(step, 8 * np.spacing(np.abs(values)))
    else:
        step = np.full(len(values), 1.0)
    labels = [label for label in gradients if name in encoder.columns("location", label)]
    sides = []
    for sign in (1, -1):
        moved = frame.copy(deep=False)
        moved[name] = encoder.restore(name, values + sign * step).array
        if encoder.unseen(moved).any():
            return None
        change = np.zeros(len(frame))
        for label in labels:
            rows = encoder.encode_term("location", label, moved)
            (block,) = rows.linear["location"]
            change += (rows.spread(block.dense()) * gradients[label]).sum(axis=1)
        sides.append((change, np.asarray(encoder.column_values(moved, name))))
    (above, high), (below, low) = sides
    return (above - below) / (high - low)
