"""Read any response as exact values, censoring bounds and truncation times."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd

from drift_formula.data.columns import (
    TRUTH,
    kind_held,
    level_name,
    narrow_float,
    refuse_rows,
    to_factor,
)
from drift_formula.data.dataset import Factor, Response
from drift_formula.data.model_frame import ModelFrame
from drift_formula.data.rounding import to_decimals, to_whole
from drift_formula.data.table import States, Table, raw_column
from drift_formula.engine.device import real
from drift_formula.exceptions import DataError, FormulaError
from drift_formula.formula.expressions import bare_name
from drift_formula.formula.models import DISCRETE, ModelSpec
from drift_formula.formula.spec import ResponseSpec
from drift_formula.formula.spelling import listing, quoted, suggest

_EVENT_CODES = {**TRUTH, "0": 0.0, "1": 1.0, "2": 2.0}
_ZERO_AMOUNTS = (
    'For amounts with exact zeros use lognormal(zero="hurdle"), drift(zero="hurdle") or tweedie. '
    "For times use cox, or give such rows a small positive time."
)
_SAME_LEVEL = {"0": "False", "1": "True", "False": "0", "True": "1"}


@dataclass(frozen=True)
class ResponseCoding:
    """How the response is coded, as learnt once from the whole training table.

    Attributes
    ----------
    levels : tuple of str
        The levels of an ordinal or binary response, lowest first.
    event : int
        The code of an event in ``Surv``: 1 or 2.
    zero_bound : float, optional
        The time at which an event that is recorded at time 0 is left-censored.
    states : dict
        The states of stateful transforms in the response.
    causes : tuple of str, optional
        The status codes of ``Causes`` that are events.
    negative : bool
        Whether some times are negative, so that an entry time of 0 is not the origin.
    """

    levels: tuple[str, ...] = ()
    event: int = 1
    zero_bound: float | None = None
    states: States = field(default_factory=dict)
    causes: tuple[str, ...] | None = None
    negative: bool = False


@dataclass(frozen=True)
class RawResponse:
    """The response on all rows of a table, before the usable rows are selected.

    An ordinal or binary response has ``levels``. Any other has bounds, which are equal for an exact
    value and NaN where it is ``missing``.
    """

    missing: np.ndarray
    lower: np.ndarray
    upper: np.ndarray
    entry: np.ndarray | None = None
    levels: Factor | None = None
    trials: np.ndarray | None = None
    cause: np.ndarray | None = None


@dataclass(frozen=True)
class ResponseReader:
    """Reads a formula's response from a table."""

    spec: ResponseSpec
    table: Table

    def complete(self, expression: str) -> ModelFrame:
        """Return the model frame of the rows that are complete for an argument of the response."""
        return ModelFrame.complete(self.table, expression)

    def _numbers(self, expression: str, infinite: bool = False) -> np.ndarray:
        data = self.complete(expression)
        return data.on_all_rows(data.numbers(expression, infinite))

    def times(self, expression: str) -> np.ndarray:
        """Return a time on all rows, with float32 rounding error removed."""
        return self.table.cached(("times", expression), lambda: self._read_times(expression))

    def _read_times(self, expression: str) -> np.ndarray:
        """Use the decimal that a float32 prints as in arithmetic, so that 60.7 - 60 is 0.7."""
        frame, decimals = self.table.frame, {}
        for name in () if bare_name(expression) else self.table.reads(expression):
            if narrow := narrow_float(raw_column(frame, name)):
                codes, values = pd.factorize(self.table.series(name))
                printed = np.asarray(values, dtype=narrow).astype(str).astype(float)
                decimals[name] = np.append(printed, np.nan)[codes]
        if not decimals:
            return to_decimals(self._numbers(expression))
        table = replace(self.table, frame=frame.assign(**decimals), cache={})
        return ResponseReader(self.spec, table)._numbers(expression)

    def levels(self) -> Factor:
        """Return a discrete response on all rows, as a factor in which 1 - 1e-16 is the level 1."""
        return self.table.cached(("levels", self.spec.arguments[0]), self._read_levels)

    def _read_levels(self) -> Factor:
        expression = self.spec.arguments[0]
        data = self.complete(expression)
        value, factor = data.value(expression), None
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            whole = to_whole(value)
            if (whole != value).any() and not (whole % 1).any():
                factor = to_factor(whole)
        factor = factor or data.factor(expression)
        return replace(factor, codes=data.on_all_rows(factor.codes, -1))

    def _refuse(self, bad: np.ndarray, problem: str, advice: str = "") -> None:
        refuse_rows(self.table.frame.index, bad, f"{self.spec.label} {problem}", advice)

    def events(self) -> np.ndarray:
        """Return the event indicator on all rows. Its codes are all 0 or 1, or all 1 or 2."""
        return self.table.cached(("events", self.spec.arguments[-1]), self._read_events)

    def _read_events(self) -> np.ndarray:
        *times, expression = self.spec.arguments
        data = self.complete(expression)
        value = data.value(expression)
        if isinstance(value, Factor):
            spelt = [_EVENT_CODES.get(level.casefold(), np.nan) for level in value.levels]
            events = np.array(spelt)[value.codes]
        else:
            events = data.numbers(expression)
        seen = pd.unique(events)
        if set(seen[:3]) <= {0, 1} or set(seen[:3]) <= {1, 2}:
            return data.on_all_rows(events)
        codes = (value if isinstance(value, Factor) else to_factor(seen[:1000])).present()
        example = repr(codes[-1]) if isinstance(value, Factor) else codes[-1]
        competing = ""
        if len(codes) > 2:
            competing = (
                f" For competing risks, write Causes({times[-1]}, {expression}, censored=...)."
            )
        raise DataError(
            f"The event {expression} must be coded 0/1, 1/2 or False/True, but has the values "
            f"{listing(codes)}. Say which is the event, as in "
            f"Surv({', '.join(times)}, {expression} == {example}).{competing}"
        )

    def read(self, model: ModelSpec, coding: ResponseCoding) -> RawResponse:
        """Read and validate the response on all rows of the table."""
        if self.spec.kind == "surv":
            return self._read_surv(model, coding)
        if self.spec.kind == "interval":
            lower, upper = (self._numbers(bound, infinite=True) for bound in self.spec.arguments)
            missing = np.isnan(lower) & np.isnan(upper)
            lower = np.where(np.isnan(lower) & ~missing, -np.inf, lower)
            upper = np.where(np.isnan(upper) & ~missing, np.inf, upper)
            empty = (lower > upper) | (lower == np.inf) | (upper == -np.inf)
            self._refuse(
                empty, "has a lower bound above its upper bound", "Write the lower bound first."
            )
            return RawResponse(missing, lower, upper)
        expression = self.spec.arguments[0]
        if self.spec.trials:
            successes = self._counts(expression, "has successes that are", model)
            trials = self._counts(self.spec.trials, "has trials that are", model)
            advice = "Its second argument is the number of trials, not of failures."
            self._refuse(successes > trials, "has more successes than trials", advice)
            return RawResponse(np.isnan(successes + trials), successes, successes, trials=trials)
        if model.outcome in DISCRETE:
            values = self.levels()
            names = [fitted_name(level, coding.levels) for level in values.levels]
            levels = Factor(values.codes, tuple(names))
            return RawResponse(levels.codes < 0, np.empty(0), np.empty(0), levels=levels)
        data = self.complete(expression)
        if isinstance(value := data.value(expression), Factor):
            raise DataError(
                f"{model.name} needs numbers, but the response {self.spec.label} holds the levels "
                f"{quoted(value.levels, 4)}. Use polr if they are ordered, or else multinomial."
            )
        if model.accepts.any_times:
            numbers = self.times(expression)
        else:
            numbers = data.on_all_rows(data.numbers(expression))
        numbers = to_whole(numbers) if model.outcome == "count" else numbers
        return RawResponse(np.isnan(numbers), numbers, numbers)

    def trials(self, model: ModelSpec) -> np.ndarray | None:
        """Return the trials of ``Binomial`` on all rows, or None if the table has none."""
        if self.spec.trials is None or not self.table.has(self.spec.trials):
            return None
        return self._counts(self.spec.trials, "has trials that are", model)

    def _counts(self, expression: str, subject: str, model: ModelSpec) -> np.ndarray:
        values, problem = (
            to_whole(self._numbers(expression)),
            f"{subject} not counts (0, 1, 2, ...)",
        )
        self._refuse(values < 0, f"{subject} negative" if model.accepts.fractions else problem)
        if not model.accepts.fractions:
            self._refuse(values % 1 > 0, problem, "quasibinomial takes any numbers.")
        return values

    def _read_surv(self, model: ModelSpec, coding: ResponseCoding) -> RawResponse:
        *first, time = map(self.times, self.spec.arguments[:-1])
        cause = None if coding.causes is None else self._read_causes(coding.causes)
        events = self.events() if cause is None else np.sign(cause)
        expression = self.spec.arguments[-1]
        missing = np.isnan(time) | np.isnan(events)
        event, name = coding.event, bare_name(expression)
        if event == 2 and name and kind_held(raw_column(self.table.frame, name)) == "bool":
            event = 1
        self._refuse(
            (events > event) | (events < event - 1),
            f"was fitted with {expression} coded {event - 1}/{event}, but has other codes",
        )
        entry = first[0] if first else None
        if entry is not None:
            missing |= np.isnan(entry)
            from_zero = not (model.accepts.any_times and (coding.negative or (entry < 0).any()))
            if model.outcome == "positive" and from_zero:
                self._refuse(entry < 0, "has a negative entry time", _positive_only(model))
                entry = np.where(entry == 0, -np.inf, entry)
            advice = "Write Surv(entry, time, event), and drop rows that are never at risk."
            self._refuse(entry >= time, "has an entry time that is not before its time", advice)
        time = np.where(missing, np.nan, time)
        upper = np.where((events == event) | missing, time, np.inf)
        return RawResponse(missing, time, upper, entry, cause=cause)

    def _read_causes(self, causes: tuple[str, ...]) -> np.ndarray:
        """Return each row's cause, counted from 1, with 0 if it is censored and NaN if missing."""
        status = self.spec.arguments[-1]
        data = self.complete(status)
        values = data.factor(status)
        censoring = np.array([is_censoring(code, self.spec) for code in values.levels], bool)
        positions = values.positions(causes) + 1
        unknown = (positions == 0) & ~censoring[values.codes]
        for code in values[unknown].present():
            problem = f"{self.spec.label} has a cause that the fit did not see, such as {code!r},"
            data.refuse(unknown, problem, f"The fitted causes are {listing(causes, 20)}.")
        return data.on_all_rows(positions.astype(float))

    def bounds(
        self, outcome: RawResponse, data: ModelFrame, model: ModelSpec, coding: ResponseCoding
    ) -> Response:
        """Return the response of the kept rows, after checking it against the model's support."""

        def refuse(bad: np.ndarray, problem: str, advice: str = "") -> None:
            data.refuse(bad, f"{self.spec.label} {problem}", advice)

        if outcome.levels is not None:
            levels = data.select(outcome.levels)
            value = levels.positions(coding.levels).astype(float)
            for level in levels[value < 0].present():
                problem = f"has a level that the fit did not see, such as {level!r},"
                refuse(value < 0, problem, f"The fitted levels are {listing(coding.levels)}.")
            return _discrete(value, len(coding.levels) - 1)
        lower, upper = data.select(outcome.lower), data.select(outcome.upper)
        if model.outcome == "count" and model.accepts.fractions:
            return Response.uncensored(lower)
        if model.outcome == "count":
            advice = (
                "For a rate, model its count with the term offset(log(exposure)). For other "
                "non-negative numbers use quasipoisson or tweedie."
            )
            if model.accepts.zeros_apart:
                advice += ' For amounts use gamma(zero="hurdle") or drift(zero="hurdle").'
            refuse(lower < 0, "is not a count (0, 1, 2, ...)")
            refuse(lower != np.round(lower), "is not a count (0, 1, 2, ...)", advice)
            if formulas := model.distribution:
                refuse(formulas.support.excludes(real(lower)).numpy(), formulas.range_problem)
            return _discrete(lower, np.inf)
        if model.accepts.zeros_apart:
            refuse(lower < 0, "is negative", "For values of either sign use drift or normal.")
            return replace(Response.uncensored(upper), lower=np.where(lower == 0, -np.inf, lower))
        if model.support:
            low, high = model.support
            censored_below = np.isfinite(lower) & (lower < low) & (upper >= high)
            outside = (upper < low) | (lower > high) | censored_below
            refuse(outside, f"is outside its support, {low:g} to {high:g},")
        elif formulas := model.distribution:
            outside = formulas.support.excludes(real(lower)).numpy()
            refuse(outside, formulas.range_problem, formulas.range_advice)
            # A point mass is the interval that ends at it, so that its residual is randomised.
            below = np.where(
                formulas.support.has_mass(real(lower)).numpy() & (lower <= 0), -np.inf, lower
            )
            return replace(Response.uncensored(upper), lower=below)
        elif model.outcome == "positive" and not model.accepts.any_times:
            negative = (upper < 0) | ((lower < 0) & np.isfinite(lower))
            refuse(negative, "is negative", _positive_only(model))
            if coding.zero_bound is not None:
                upper = np.where(upper == 0, coding.zero_bound, upper)
            else:
                advice = (
                    f"{model.name} takes the log of time. Give such rows a small positive time, "
                    "use Interval(lower, upper), or use cox."
                )
                if not self.spec.censored:
                    refuse(upper == 0, "is zero", _ZERO_AMOUNTS)
                refuse(upper == 0, "has an event at time zero", advice)
            lower = np.where(lower == 0, -np.inf, lower)
        observed = lower == upper
        value = lower if observed.all() else np.where(observed | (upper == np.inf), lower, np.nan)
        entry = None if outcome.entry is None else data.select(outcome.entry)
        if model.support:
            # A value on a bound of the support is censored there. The lower bound of a value at the
            # top is the largest float below it.
            lower = np.where(lower <= low, -np.inf, np.minimum(lower, np.nextafter(high, low)))
            upper = np.where(upper >= high, np.inf, upper)
            entry = None if entry is None else np.where(entry <= low, -np.inf, entry)
        truncated = entry is not None and np.isfinite(entry).any()
        cause = None if outcome.cause is None else data.select(outcome.cause).astype(int)
        response = Response(lower, upper, entry if truncated else None, value, observed, cause)
        if model.cause is None or coding.causes is None:
            return response
        return response.of_cause(coding.causes.index(model.cause) + 1)


def _positive_only(model: ModelSpec) -> str:
    return f"{model.name} is a model for positive values. For times before 0, use coxph."


def fitted_name(name: str, levels: tuple[str, ...]) -> str:
    """Return a level as the fit named it: 0/1 and False/True are the same two levels."""
    return _SAME_LEVEL[name] if name not in levels and _SAME_LEVEL.get(name) in levels else name


def _discrete(value: np.ndarray, last: float) -> Response:
    lower, upper = np.where(value == 0, -np.inf, value - 1), np.where(value == last, np.inf, value)
    return Response(lower, upper, None, value, np.ones(len(value), dtype=bool))


def uninformative(outcome: RawResponse, model: ModelSpec) -> np.ndarray:
    """Mark rows that do not affect the likelihood, such as those censored at 0 or of 0 trials."""
    if outcome.levels is not None or model.accepts.any_times or model.accepts.zeros_apart:
        return np.zeros(len(outcome.missing), dtype=bool)
    if outcome.trials is not None:
        return outcome.trials == 0
    low, high = model.support or (0 if model.outcome == "positive" else -np.inf, np.inf)
    open_below = (outcome.lower == low) | (outcome.lower == -np.inf)
    return open_below & (outcome.upper >= high)


def is_censoring(code: str, spec: ResponseSpec) -> bool:
    """Return whether a status code of ``Causes`` means that the observation is censored."""
    return code == spec.censoring or (code, spec.censoring) == ("False", "0")


def find_cause(cause: object, causes: Sequence[str], where: str) -> int:
    """Return the position of the cause that a user names. A sole cause need not be named."""
    if cause is None and len(causes) > 1:
        raise FormulaError(f"{where} must name one of the causes, {listing(causes, 20)}.")
    if (name := causes[0] if cause is None else level_name(cause)) not in causes:
        raise DataError(
            f"There is no cause {name!r}.{suggest(name, causes)} {where} takes "
            f"{listing(causes, 20)}."
        )
    return causes.index(name)
