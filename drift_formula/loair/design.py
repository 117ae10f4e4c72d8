"""What LoAIR accepts of a formula, and its design matrix."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from drift_formula.data import Encoder, Sample
from drift_formula.data.dataset import Dataset
from drift_formula.exceptions import FormulaError
from drift_formula.formula.spec import Formula

INTERCEPT = "Intercept"
# The central difference's step, relative to the column's size.
STEP = 1e-5


def check_formula(formula: Formula) -> None:
    """Refuse, by name, whatever is more than a linear regression."""
    if formula.response.kind != "plain":
        raise FormulaError(
            f"loair is least squares, so it cannot take the censored response "
            f"{formula.response.label}. Use drift() with a model such as lognormal."
        )
    if scale := formula.part("scale").labels:
        raise FormulaError(
            f"loair has no scale part, so it cannot take {', '.join(scale)} after "
            "the '|'. Use drift() with a model such as normal."
        )
    if formula.location.special:
        labels = ", ".join(term.label for term in formula.location.special)
        raise FormulaError(
            f"loair takes linear terms only, not {labels}. Its network already lets each "
            "coefficient vary, so list the variables themselves. For an offset, subtract it from "
            "the response: I(y - o) ~ x."
        )


def design_columns(encoder: Encoder, rows: Dataset) -> list[tuple[str, str]]:
    """The term and the name of each column."""
    intercept = [(INTERCEPT, INTERCEPT)] * encoder.formula.location.intercept
    blocks = rows.linear["location"]
    return intercept + [(block.label, name) for block in blocks for name in block.names]


def design_matrix(encoder: Encoder, rows: Dataset, chosen: np.ndarray | None = None) -> np.ndarray:
    """The dense design, or its ``chosen`` columns."""
    intercept = [np.ones((len(rows), 1))] * encoder.formula.location.intercept
    design = np.hstack(intercept + [block.dense() for block in rows.linear["location"]])
    return design if chosen is None or chosen.all() else design[:, chosen]


def raw_columns(encoder: Encoder, labels: Sequence[str]) -> list[str]:
    """The data columns that these terms read, each once."""
    names = (name for label in labels for name in encoder.columns("location", label))
    return list(dict.fromkeys(names))


def numeric_spreads(sample: Sample) -> dict[str, float]:
    """The standard deviation of each data column that the prediction has a derivative by."""
    encoder, spreads = sample.encoder, {}
    labels = [block.label for block in sample.rows.linear["location"] if block.numeric]
    for name in raw_columns(encoder, labels):
        values = encoder.column_values(sample.frame, name)
        if isinstance(values, np.ndarray):
            spreads[name] = float(np.nanstd(values[sample.rows.kept])) or 1.0
    return spreads


def chain_rule(
    encoder: Encoder,
    frame: pd.DataFrame,
    name: str,
    spread: float,
    gradients: dict[str, np.ndarray],
) -> np.ndarray | None:
    """The derivative by a data column, given those by each term's design columns.

    formulaic's transforms have no derivatives, so the design alone is differenced. The result is
    None for a number that is also used as a factor, which cannot be moved a little.
    """
    values = np.asarray(encoder.column_values(frame, name))
    if encoder.column_kind(name) == "number":
        # A step in proportion to a small value stays within the domain of log and sqrt.
        step = STEP * np.clip(np.abs(values), STEP * spread, spread)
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
