"""A parsed formula: what was asked for, before any data is seen."""

from dataclasses import dataclass

from drift_formula.formula.models import ModelSpec
from drift_formula.records import record


@record("response_spec")
@dataclass(frozen=True)
class ResponseSpec:
    """``kind`` is ``plain``, ``surv``, ``interval`` or ``binomial``, of these expressions."""

    label: str
    kind: str
    arguments: tuple[str, ...]

    @property
    def censored(self) -> bool:
        """Whether it is ``Surv`` or ``Interval``."""
        return self.kind in ("surv", "interval")

    @property
    def trials(self) -> str | None:
        """The second argument of ``Binomial``."""
        return self.arguments[1] if self.kind == "binomial" else None

    @property
    def outcomes(self) -> tuple[str, ...]:
        """The arguments that are not known beforehand, as an entry time and the trials are."""
        return self.arguments[:1] if self.trials else self.arguments[-2:]


@record("term_spec")
@dataclass(frozen=True)
class TermSpec:
    """A term that formulaic does not encode.

    ``kind`` is ``nb``, ``nb2``, ``s``, ``te``, ``re``, ``deep``, ``lags``, ``offset``, ``strata``
    or ``joint``. ``label`` is the term as typed, with spacing normalised. ``arguments`` and ``by``
    are expressions, and the keys of their values in ``Dataset.variables``. ``period`` and ``k``
    have one entry per argument. ``net`` is a name in the context.
    """

    label: str
    kind: str
    arguments: tuple[str, ...]
    by: str | None = None
    period: tuple[float | None, ...] | None = None
    k: tuple[int, ...] | None = None
    units: tuple[int, ...] | None = None
    activation: str | None = None
    dropout: float | None = None
    net: str | None = None
    lags: int | None = None
    tensor: bool = False


@record("part")
@dataclass(frozen=True)
class Part:
    """The location or the scale.

    ``linear`` holds each formulaic term as the expressions of its factors, with ``.`` expanded and
    the factor of any ``by=`` added. ``labels`` lists every term, linear or special, as typed.
    """

    linear: tuple[tuple[str, ...], ...] = ()
    special: tuple[TermSpec, ...] = ()
    labels: tuple[str, ...] = ()
    intercept: bool = True


@record("formula")
@dataclass(frozen=True)
class Formula:
    """``model`` is None where the response is left to choose it."""

    text: str
    response: ResponseSpec
    location: Part
    scale: Part
    model: ModelSpec | None
