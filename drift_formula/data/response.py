"""Every response to exact values, censoring bounds and truncation bounds."""

import dataclasses
from dataclasses import dataclass

import numpy as np
import pandas as pd

from drift_formula import limits
from drift_formula.data.causes import learn_causes, read_causes
from drift_formula.data.columns import kind_held, name_rows, narrow_float, refuse_rows, to_factor
from drift_formula.data.dataset import Dataset, Factor, Response
from drift_formula.data.evaluate import ModelFrame
from drift_formula.data.rounding import has_split_ties, to_decimals, to_whole
from drift_formula.data.shares import are_shares
from drift_formula.data.table import States, Table, raw_column
from drift_formula.data.text import TRUTH
from drift_formula.exceptions import DataError, DataWarning, warn
from drift_formula.formula.expressions import bare_name, display, factor_source
from drift_formula.formula.models import DISCRETE, MODELS, ModelSpec
from drift_formula.formula.spec import ResponseSpec
from drift_formula.formula.spelling import listing, quoted

_DEFAULT_MODELS = {"surv": "cox", "interval": "drift", "binomial": "logit"}
_EVENT_CODES = {**TRUTH, "0": 0.0, "1": 1.0, "2": 2.0}
_SAME_LEVEL = {"0": "False", "1": "True", "False": "0", "True": "1"}
# An axis whose zero lies within follow-up has many negative times. Fewer look like mistakes.
_FEW_NEGATIVE = 0.05


@dataclass(frozen=True)
class ResponseCoding:
    """What is learnt about the response once, from the whole frame.

    ``event`` is the code of an event in ``Surv``. ``zero_bound`` is the time before which an event
    recorded at 0 is taken to lie. ``states`` belongs to stateful calls in the response.
    ``causes`` are the codes of ``Causes`` that are events. ``negative`` says that some times lie
    before 0, which is then no origin.
    """

    levels: tuple[str, ...] = ()
    event: int = 1
    zero_bound: float | None = None
    states: States = dataclasses.field(default_factory=dict)
    causes: tuple[str, ...] | None = None
    negative: bool = False


@dataclass(frozen=True)
class RawResponse:
    """The response on all rows of a table, before it is known which are kept.

    A discrete response has ``levels``. Any other has bounds, which are equal for an exact value
    and NaN where ``missing``.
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
    """Reads one formula's response from one table."""

    spec: ResponseSpec
    table: Table

    def _numbers(self, expression: str, infinite: bool = False) -> np.ndarray:
        data = ModelFrame.complete(self.table, expression)
        return data.with_gaps(data.numbers(expression, infinite))

    def _times(self, expression: str) -> np.ndarray:
        """Arithmetic takes a float32 at the decimal that it prints as: 60.7 less 60 is then 0.7."""
        frame, decimals = self.table.frame, {}
        for name in () if bare_name(expression) else self.table.reads(expression):
            if narrow := narrow_float(raw_column(frame, name)):
                codes, values = pd.factorize(self.table.series(name))
                printed = np.asarray(values, dtype=narrow).astype(str).astype(float)
                decimals[name] = np.append(printed, np.nan)[codes]
        if not decimals:
            return to_decimals(self._numbers(expression))
        table = dataclasses.replace(self.table, frame=frame.assign(**decimals), _cleaned={})
        return ResponseReader(self.spec, table)._numbers(expression)

    def _levels(self, data: ModelFrame, expression: str) -> Factor:
        """The levels of a discrete response, where 1 - 1e-16 is the level 1."""
        value = data.value(expression)
        if isinstance(value, np.ndarray) and value.dtype.kind == "f":
            whole = to_whole(value)
            if (whole != value).any() and not (whole % 1).any():
                return to_factor(whole)
        return data.factor(expression)

    def _refuse(self, bad: np.ndarray, problem: str, advice: str = "") -> None:
        refuse_rows(self.table.frame.index, bad, f"{self.spec.label} {problem}", advice)

    def default_model(self) -> ModelSpec:
        """The model that the response chooses when the formula names none."""
        if self.spec.kind != "plain":
            return MODELS[_DEFAULT_MODELS[self.spec.kind]]
        (expression,) = self.spec.arguments
        value = ModelFrame.complete(self.table, expression).value(expression)
        if isinstance(value, Factor):
            return MODELS["polr"]
        # Tiny measurements all round to 0, so rounding is allowed for only if some round to 1.
        binary = isinstance(value, np.ndarray) and (
            not value.any()
            or (np.isin(whole := to_whole(value * 1.0), (0, 1)).all() and whole.any())
        )
        return MODELS["logit" if binary else "drift"]

    def learn(self, model: ModelSpec) -> ResponseCoding:
        """The coding of levels and events."""
        if model.outcome in DISCRETE:
            return ResponseCoding(self._learn_levels(model), states=self.table.states)
        coding = ResponseCoding(states=self.table.states)
        if self.spec.competing:
            coding = dataclasses.replace(coding, causes=learn_causes(self.spec, self.table, model))
        elif self.spec.kind == "surv" and (self._events() == 2).any():
            coding = dataclasses.replace(coding, event=2)
        if model.accepts.any_times:
            times = [self._times(x) for x in self.spec.arguments[:-1] or self.spec.arguments]
            self._warn_of_times(times)
            coding = dataclasses.replace(coding, negative=any((t < 0).any() for t in times))
        if not model.accepts.time_zero:
            return coding
        outcome = self.read(model, coding)
        smallest = min(
            np.min(b, where=b > 0, initial=np.inf) for b in (outcome.lower, outcome.upper)
        )
        if smallest == np.inf and not outcome.missing.all():
            raise DataError(f"{self.spec.label} has no positive time, which {model.name} needs.")
        return dataclasses.replace(coding, zero_bound=float(smallest) / 2)

    def _warn_of_times(self, times: list[np.ndarray]) -> None:
        """A partial likelihood takes any times that have an order, even ones that look mistaken."""
        *entry, time = times
        rows = np.flatnonzero(time < 0)
        few = len(rows) < _FEW_NEGATIVE * len(time) or len(np.unique(time[rows])) == 1
        if len(rows) and few and not entry:
            warn(
                f"{self.spec.label} has a negative time in "
                f"{name_rows(self.table.frame.index, rows)}, which is taken as a time before 0. "
                "If it is a mistake or a code for a missing value, set it to NaN.",
                DataWarning,
            )
        if any(map(has_split_ties, times)):
            warn(
                f"{self.spec.label} has times that seem to differ only by float32 rounding, and "
                "they are not tied. Round them to the unit in which they were recorded, as with "
                '(t.astype("float64") * 12).round() / 12 for months in years.',
                DataWarning,
            )

    def _learn_levels(self, model: ModelSpec) -> tuple[str, ...]:
        expression = self.spec.arguments[0]
        data = ModelFrame.complete(self.table, expression)
        values = self._levels(data, expression)
        levels = values.present()
        if isinstance(data.value(expression), Factor) and not values.ordered:
            two = f" For an event, write I({expression} == {levels[-1]!r})." * (len(levels) == 2)
            column = f"data[{display(factor_source(expression))!r}]"
            raise DataError(
                f"The response {self.spec.label} has the levels {quoted(levels)}, whose order is "
                f"not known. List them from lowest to highest: {column} = "
                f"pd.Categorical({column}, categories=[...], ordered=True).{two}"
            )
        if model.outcome == "binary" and len(levels) > 2:
            if isinstance(value := data.value(expression), np.ndarray) and are_shares(value):
                raise DataError(
                    f"{model.name} needs a response with two values, and {self.spec.label} holds "
                    "proportions. With each row's number of trials in the column n, write "
                    f"Binomial(round(({expression}) * n), n), and leave n out of weights=."
                )
            raise DataError(
                f"{model.name} needs a response with two values, and {self.spec.label} has "
                f"{len(levels):,}: {listing(levels)}. Use polr, or a condition such as I(y > 0)."
            )
        limits.check_coefficients(len(levels), f"the levels of {self.spec.label}")
        return levels

    def _events(self) -> np.ndarray:
        """The event codes, which are all 0 or 1, or all 1 or 2."""
        *times, expression = self.spec.arguments
        data = ModelFrame.complete(self.table, expression)
        value = data.value(expression)
        if isinstance(value, Factor):
            spelt = [_EVENT_CODES.get(level.casefold(), np.nan) for level in value.levels]
            events = np.array(spelt)[value.codes]
        else:
            events = data.numbers(expression)
        seen = pd.unique(events)
        if set(seen[:3]) <= {0, 1} or set(seen[:3]) <= {1, 2}:
            return data.with_gaps(events)
        codes = (value if isinstance(value, Factor) else to_factor(seen[:1000])).present()
        example = repr(codes[-1]) if isinstance(value, Factor) else codes[-1]
        competing = (
            f" For competing risks, write Causes({times[-1]}, {expression}, censored=...)."
            * (len(codes) > 2)
        )
        raise DataError(
            f"The event {expression} must be coded 0/1, 1/2 or False/True, but has the values "
            f"{listing(codes)}. Say which is the event, as in "
            f"Surv({', '.join(times)}, {expression} == {example}).{competing}"
        )

    def read(self, model: ModelSpec, coding: ResponseCoding) -> RawResponse:
        """The response as the data gives it."""
        if self.spec.kind == "surv":
            return self._read_surv(model, coding)
        if self.spec.kind == "interval":
            lower, upper = (self._numbers(bound, infinite=True) for bound in self.spec.arguments)
            missing = np.isnan(lower) & np.isnan(upper)
            lower = np.where(np.isnan(lower) & ~missing, -np.inf, lower)
            upper = np.where(np.isnan(upper) & ~missing, np.inf, upper)
            empty = (lower > upper) | (lower == np.inf) | (upper == -np.inf)
            self._refuse(empty, "has a lower bound above its upper bound")
            return RawResponse(missing, lower, upper)
        expression = self.spec.arguments[0]
        if self.spec.trials:
            successes = self._counts(expression, "has successes that are")
            trials = self._counts(self.spec.trials, "has trials that are")
            advice = "Its second argument is the number of trials, not of failures."
            self._refuse(successes > trials, "has more successes than trials", advice)
            return RawResponse(np.isnan(successes + trials), successes, successes, trials=trials)
        data = ModelFrame.complete(self.table, expression)
        if model.outcome in DISCRETE:
            values = self._levels(data, expression)
            names = [fitted_name(level, coding.levels) for level in values.levels]
            levels = Factor(data.with_gaps(values.codes, -1), tuple(names))
            return RawResponse(levels.codes < 0, np.empty(0), np.empty(0), levels=levels)
        if isinstance(value := data.value(expression), Factor):
            raise DataError(
                f"{model.name} needs numbers, but the response {self.spec.label} holds the levels "
                f"{quoted(value.levels, 4)}. For ordered levels use polr."
            )
        numbers = self._times(expression) if model.accepts.any_times else self._numbers(expression)
        numbers = to_whole(numbers) if model.outcome == "count" else numbers
        return RawResponse(np.isnan(numbers), numbers, numbers)

    def trials(self) -> np.ndarray | None:
        """The trials of ``Binomial`` on all rows, if the table has their columns."""
        if self.spec.trials is None or not self.table.has(self.spec.trials):
            return None
        return self._counts(self.spec.trials, "has trials that are")

    def _counts(self, expression: str, subject: str) -> np.ndarray:
        values = to_whole(self._numbers(expression))
        self._refuse((values < 0) | (values % 1 > 0), f"{subject} not counts (0, 1, 2, ...)")
        return values

    def _read_surv(self, model: ModelSpec, coding: ResponseCoding) -> RawResponse:
        *first, time = map(self._times, self.spec.arguments[:-1])
        cause = None if coding.causes is None else read_causes(self.spec, self.table, coding.causes)
        events = self._events() if cause is None else np.sign(cause)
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
            self._refuse(entry >= time, "has an entry time that is not before its time")
        time = np.where(missing, np.nan, time)
        upper = np.where((events == event) | missing, time, np.inf)
        return RawResponse(missing, time, upper, entry, cause=cause)

    def bounds(
        self, outcome: RawResponse, data: ModelFrame, model: ModelSpec, coding: ResponseCoding
    ) -> Response:
        """The kept rows as the likelihood takes them."""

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
        if model.outcome == "count":
            rate = "For a rate, model its count with the term offset(log(exposure))."
            refuse(lower < 0, "is not a count (0, 1, 2, ...)")
            refuse(lower != np.round(lower), "is not a count (0, 1, 2, ...)", rate)
            return _discrete(lower, np.inf)
        if model.support:
            low, high = model.support
            censored_below = np.isfinite(lower) & (lower < low) & (upper >= high)
            outside = (upper < low) | (lower > high) | censored_below
            refuse(outside, f"is outside its support, {low:g} to {high:g},")
        elif model.outcome == "positive" and not model.accepts.censoring:
            advice = (
                f"{model.name} is a model for values above 0. For amounts with exact zeros use "
                "drift(support=(0, None)), and for negative values use drift or normal."
            )
            refuse(lower <= 0, "is zero or negative", advice)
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
                refuse(upper == 0, "has an event at time zero", advice)
            lower = np.where(lower == 0, -np.inf, lower)
        observed = lower == upper
        value = lower if observed.all() else np.where(observed | (upper == np.inf), lower, np.nan)
        entry = None if outcome.entry is None else data.select(outcome.entry)
        if model.support:
            # A row that reaches a bound is open beyond it. To be on the top is to exceed all else.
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
    """A level as the fit spelt it: 0/1 and False/True are the same two levels."""
    return _SAME_LEVEL[name] if name not in levels and _SAME_LEVEL.get(name) in levels else name


def _discrete(value: np.ndarray, last: float) -> Response:
    lower, upper = np.where(value == 0, -np.inf, value - 1), np.where(value == last, np.inf, value)
    return Response(lower, upper, None, value, np.ones(len(value), dtype=bool))


def uninformative(outcome: RawResponse, model: ModelSpec) -> np.ndarray:
    """The rows whose bounds rule nothing out: censored at time 0, say, or without trials."""
    if outcome.levels is not None or model.accepts.any_times:
        return np.zeros(len(outcome.missing), dtype=bool)
    if outcome.trials is not None:
        return outcome.trials == 0
    low, high = model.support or (0 if model.outcome == "positive" else -np.inf, np.inf)
    open_below = (outcome.lower == low) | (outcome.lower == -np.inf)
    return open_below & (outcome.upper >= high)


def check_informative(rows: Dataset, model: ModelSpec, label: str) -> None:
    """Refuse a training response from which no distribution can be learnt."""
    response = rows.outcomes
    if model.accepts.equal_counts:
        # A rate or a probability is estimable from equal counts, unless it lies on its bound.
        for name, bound in (("0", 0), ("all of its trials", rows.trials)):
            if bound is not None and (response.value == bound).all():
                raise DataError(
                    f"{label} counts {name} in each of the {len(rows):,} usable row(s)."
                )
        return
    if not np.isfinite(response.upper).any() and not response.observed.any():
        raise DataError(f"{label} has no events: all {len(response.upper):,} rows are censored.")
    if not np.isfinite(response.lower).any() and not response.observed.any():
        raise DataError(f"{label} has no lower bound in any row: all are left-censored.")
    lower, upper = response.lower, response.upper
    if model.support and np.isin(response.value, model.support).all():
        raise DataError(f"{label} is on a bound in every row. For two values use logit.")
    same_time = lower.min() == lower.max() and (
        response.observed.any() or upper.min() == upper.max()
    )
    if same_time and not model.accepts.any_times:
        raise DataError(f"The response {label} is constant over the {len(lower):,} usable row(s).")
