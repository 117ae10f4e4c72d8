"""Learn from the training data which model a response implies, and how the response is coded."""

import ast
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from drift_formula import limits
from drift_formula.data.columns import name_rows
from drift_formula.data.dataset import Dataset, Factor
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.response import ResponseCoding, ResponseReader, find_cause, is_censoring
from drift_formula.data.rounding import has_split_ties, to_whole
from drift_formula.data.table import Table
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.expressions import display, factor_source, parse_expression, quote
from drift_formula.formula.models import DISCRETE, MODELS, ModelSpec
from drift_formula.formula.spec import Formula, ResponseSpec
from drift_formula.formula.spelling import listing, quoted

_DEFAULT_MODELS = {"surv": "cox", "interval": "drift", "binomial": "logit"}
# If the time origin lies within follow-up, many times are negative. Fewer than this fraction look
# like mistakes.
_FEW_NEGATIVE = 0.05


def default_model(reader: ResponseReader) -> ModelSpec:
    """Return the model for this type of response, for a formula that names none."""
    if reader.spec.kind != "plain":
        return MODELS[_DEFAULT_MODELS[reader.spec.kind]]
    (expression,) = reader.spec.arguments
    value = reader.complete(expression).value(expression)
    if isinstance(value, Factor):
        return MODELS["polr" if value.ordered or len(value.present()) < 3 else "multinomial"]
    # Tiny measurements all round to 0, so rounding error is allowed only if some round to 1.
    binary = isinstance(value, np.ndarray) and (
        not value.any() or (np.isin(whole := to_whole(value * 1.0), (0, 1)).all() and whole.any())
    )
    return MODELS["logit" if binary else "drift"]


def learn_response(reader: ResponseReader, model: ModelSpec) -> ResponseCoding:
    """Learn the response's levels, event codes and causes, from all rows of the table."""
    spec, coding = reader.spec, ResponseCoding(states=reader.table.states)
    if model.outcome in DISCRETE:
        return replace(coding, levels=_learn_levels(reader, model))
    if spec.competing:
        coding = replace(coding, causes=_learn_causes(reader, model))
    elif spec.kind == "surv" and (reader.events() == 2).any():
        coding = replace(coding, event=2)
    if model.accepts.any_times:
        times = [reader.times(x) for x in spec.arguments[:-1] or spec.arguments]
        _warn_of_times(reader, times)
        coding = replace(coding, negative=any((t < 0).any() for t in times))
    if not model.accepts.time_zero:
        return coding
    outcome = reader.read(model, coding)
    smallest = min(np.min(b, where=b > 0, initial=np.inf) for b in (outcome.lower, outcome.upper))
    if smallest == np.inf and not outcome.missing.all():
        raise DataError(f"{spec.label} has no positive time, which {model.name} needs.")
    return replace(coding, zero_bound=float(smallest) / 2)


def _warn_of_times(reader: ResponseReader, times: list[np.ndarray]) -> None:
    """Warn of times that look like mistakes, since a partial likelihood accepts any times."""
    *entry, time = times
    label, rows = reader.spec.label, np.flatnonzero(time < 0)
    few = len(rows) < _FEW_NEGATIVE * len(time) or len(np.unique(time[rows])) == 1
    if len(rows) and few and not entry:
        warn(
            f"{label} has a negative time in {name_rows(reader.table.frame.index, rows)}, which "
            f"is taken as a time before 0. If it is a mistake or a code for a missing value, set "
            f"it to NaN.",
            DataWarning,
        )
    if any(map(has_split_ties, times)):
        warn(
            f"{label} has times that seem to differ only by float32 rounding, and they are not "
            f"tied. Round them to the unit in which they were recorded, as with "
            f'(t.astype("float64") * 12).round() / 12 for months in years.',
            DataWarning,
        )


def _learn_levels(reader: ResponseReader, model: ModelSpec) -> tuple[str, ...]:
    """Return the levels of a discrete response: the lowest, or the reference class, first."""
    label, expression = reader.spec.label, reader.spec.arguments[0]
    value, factor = reader.complete(expression).value(expression), reader.levels()
    levels = factor.present()
    if model.outcome == "nominal":
        if len(levels) > limits.MAX_CLASSES:
            raise DataError(
                f"{label} has {len(levels):,} classes, and the limit of {model.name} is "
                f"{limits.MAX_CLASSES}. Merge rare ones. If it holds numbers, convert it with "
                "pd.to_numeric and use a model for numbers, such as drift."
            )
        return tuple(sorted(levels, key=lambda level: level != factor.base))
    if isinstance(value, Factor) and not factor.ordered:
        column = f"data[{display(factor_source(expression))!r}]"
        event = (
            f" For an event, write I({expression} == {levels[1]!r})." if len(levels) == 2 else ""
        )
        event = event or " For classes without an order, use multinomial."
        raise DataError(
            f"The response {label} has the levels {quoted(levels)}, whose order is not known. "
            f"List them from lowest to highest: {column} = pd.Categorical({column}, "
            f"categories=[...], ordered=True).{event}"
        )
    if model.outcome == "binary" and len(levels) > 2:
        if isinstance(value, np.ndarray) and _are_proportions(value):
            raise DataError(
                f"{model.name} needs a response with two values, and {label} holds proportions. "
                f"With each row's number of trials in the column n, write "
                f"Binomial(round(({expression}) * n), n), and leave n out of weights=. Without "
                f"trials, use quasibinomial, or beta if no share is 0 or 1."
            )
        raise DataError(
            f"{model.name} needs a response with two values, and {label} has {len(levels):,}: "
            f"{listing(levels)}. Use polr, multinomial, or a condition such as I(y > 0)."
        )
    limits.check_coefficients(len(levels), f"the levels of {label}")
    return levels


def _learn_causes(reader: ResponseReader, model: ModelSpec) -> tuple[str, ...]:
    """Return the status codes that are events, in the order of the column's levels."""
    spec, status = reader.spec, reader.spec.arguments[-1]
    values = reader.complete(status).factor(status)
    codes = values.present()
    causes = tuple(code for code in codes if not is_censoring(code, spec))
    if len(causes) > limits.MAX_CAUSES:
        raise DataError(
            f"{display(status)} has {len(causes):,} causes, and the limit is {limits.MAX_CAUSES}. "
            "Merge rare ones, and check that the time comes first in Causes(time, status)."
        )
    if not causes:
        raise DataError(f"{spec.label} has no events: every row is censored.")
    # A categorical may declare the censoring level even if no row has it.
    if not any(is_censoring(level, spec) for level in values.levels):
        problem = f"No row of {display(status)} has the censoring code {spec.censoring}"
        advice = f"Name the right one of {quoted(codes)} with censored=."
        if not (str(spec.censoring).isdigit() and all(map(str.isdigit, codes))):
            raise DataError(
                f"{problem}. {advice} If no row is censored, make the column a pd.Categorical "
                f"whose categories include {spec.censoring!r}."
            )
        warn(f"{problem}, so every row is an event. {advice}", DataWarning)
    if model.accepts.one_cause:
        find_cause(model.cause, causes, f"{model.name}(cause=)")
    return causes


def require_each_cause(causes: Sequence[str], codes: np.ndarray) -> None:
    """Raise if some cause does not occur in the usable rows."""
    if absent := [cause for j, cause in enumerate(causes, 1) if not (codes == j).any()]:
        raise DataError(
            f"No usable row has the cause {quoted(absent)}. Merge it, or drop its rows."
        )


def with_trials(formula: Formula, table: Table, weights: str) -> Formula | None:
    """Rewrite a proportion with its trials as weights, as in R's glm, to ``Binomial(p * n, n)``.

    Return None unless the model is binary, the response holds proportions, and the weights turn
    them into whole numbers or need not.
    """
    model, response = formula.model, formula.response
    if model is None or response.kind != "plain" or not model.accepts.trials:
        return None
    data = ModelFrame.complete(table, response.arguments[0])
    proportions = data.value(response.arguments[0])
    if not isinstance(proportions, np.ndarray) or not _are_proportions(proportions):
        return None
    trials = data.select(np.asarray(table.column(weights)))
    fractions = (to_whole(np.stack([proportions * trials, trials])) % 1 > 0).any()
    if fractions and not model.accepts.fractions:
        return None
    successes = ast.unparse(parse_expression(f"({response.arguments[0]}) * {quote(weights)}"))
    label = f"Binomial({successes}, {quote(weights)})"
    return replace(formula, response=ResponseSpec(label, "binomial", (successes, quote(weights))))


def _are_proportions(values: np.ndarray) -> bool:
    """Return whether all values lie in [0, 1], and some strictly between."""
    values = to_whole(values.astype(float))
    return bool(((values >= 0) & (values <= 1)).all() and (values % 1).any())


def _check_positive_values(values: np.ndarray, model: ModelSpec, label: str) -> None:
    """Raise if a hurdle model's positive values have no distribution to estimate."""
    if not (most := values.max()):
        raise DataError(f"{label} is 0 in each of the {len(values):,} usable row(s).")
    if most == (1 if model.outcome == "count" else values.min(where=values > 0, initial=most)):
        raise DataError(
            f"Every positive value of {label} is {most:g}, so they have no distribution to "
            f"estimate. For the probability of one, use logit with the response I({label} > 0)."
        )


def check_informative(rows: Dataset, model: ModelSpec, label: str) -> None:
    """Raise if the training response has no variation from which to estimate a distribution."""
    response = rows.outcomes
    if model.accepts.zeros_apart:
        _check_positive_values(response.value, model, label)
    if model.accepts.equal_counts:
        # Equal counts still give an estimate of a rate or a probability, unless it is on its
        # boundary.
        for name, bound in (("0", 0), ("all of its trials", rows.trials)):
            if bound is not None and (response.value == bound).all():
                raise DataError(
                    f"{label} counts {name} in each of the {len(rows):,} usable row(s), so the "
                    f"maximum likelihood estimate does not exist."
                )
        return
    if not np.isfinite(response.upper).any() and not response.observed.any():
        raise DataError(
            f"{label} has no events: all {len(response.upper):,} rows are censored. Check how "
            f"events are coded."
        )
    if not np.isfinite(response.lower).any() and not response.observed.any():
        raise DataError(f"{label} has no lower bound in any row: all are left-censored.")
    lower, upper = response.lower, response.upper
    if model.support and np.isin(response.value, model.support).all():
        raise DataError(f"{label} is on a bound in every row. For two values use logit.")
    same_time = lower.min() == lower.max() and (
        response.observed.any() or upper.min() == upper.max()
    )
    if same_time and not model.accepts.any_times:
        one = ": it has one class" * (model.outcome in DISCRETE)
        raise DataError(
            f"The response {label} is constant over the {len(lower):,} usable row(s){one}."
        )
