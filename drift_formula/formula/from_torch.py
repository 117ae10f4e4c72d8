"""The function `family`, which makes a model from a class of ``torch.distributions``."""

import inspect
import math
from dataclasses import dataclass, replace

import torch
from torch.distributions import Distribution, constraints

from drift_formula.distributions.from_torch import LINKS, TorchDistribution, WholeNumbers, gives
from drift_formula.distributions.support import Positive, Support, UnitInterval
from drift_formula.engine.design.layout import FAMILY_PARAMS
from drift_formula.engine.device import real, torch_defaults
from drift_formula.exceptions import FormulaError
from drift_formula.formula.expressions import is_number
from drift_formula.formula.models import ZEROS, ModelSpec
from drift_formula.formula.spelling import listing

_RESERVED = ("location", "trials", FAMILY_PARAMS, *(each.name for each in ZEROS.values()))
_SUPPORTS = {each.limits: each for each in (Support(), Positive(), UnitInterval())}
_EXAMPLE = 'family(torch.distributions.Gumbel, loc="identity", scale="log")'


@dataclass(frozen=True, repr=False)
class TorchModel(ModelSpec):
    """A model that `family` made. Its repr is that call, by which a model file names it."""

    distribution: TorchDistribution | None = None

    def __repr__(self) -> str:
        given = self.distribution
        assert given is not None
        arguments = (f"{name}={value!r}" for name, value in {**given.links, **given.fixed}.items())
        return f"family({', '.join([given.kind.__name__, *arguments])})"

    @property
    def additive_in(self) -> str:
        return self.parameters[0].effect.removeprefix("effect on ")

    @property
    def full_title(self) -> str:
        return self.title


@torch_defaults
def family(distribution: type[Distribution], /, **arguments: str | float) -> ModelSpec:
    """Make a family from a torch distribution, to pass to `drift` as ``family=``.

    The class needs only ``log_prob`` and ``support``. Probabilities, quantiles and quantile
    residuals also need its ``cdf``, and means need its ``mean``. A model file holds no code, so the
    family must be passed to `load` again.

    Parameters
    ----------
    distribution : type
        A subclass of ``torch.distributions.Distribution``, for one number. Its support is the real
        line, the positive numbers, the unit interval or a range of counts.
    **arguments : {"identity", "log", "logit"} or float
        For each argument of the class, its link, or a number at which it is fixed. The first with
        a link is the location. Each other one can have a part of the formula under its own name.

    Examples
    --------
    >>> import torch
    >>> from drift_formula import drift, family
    >>> exponential = family(torch.distributions.Exponential, rate="log")
    >>> data = {"x": [0, 0, 1, 1], "y": [1.0, 3.0, 2.0, 8.0]}
    >>> drift("y ~ x", data, family=exponential).fit().predict({"x": [0, 1]}).round(3).tolist()
    [2.0, 5.0]
    """
    if not (isinstance(distribution, type) and issubclass(distribution, Distribution)):
        raise FormulaError(f"family takes a class of torch.distributions, as in {_EXAMPLE}.")
    name = distribution.__name__
    links = {key: link for key, link in arguments.items() if isinstance(link, str)}
    fixed = {key: float(value) for key, value in arguments.items() if is_number(value)}
    for key, value in arguments.items():
        if key not in fixed and links.get(key) not in LINKS:
            raise FormulaError(f"{key}={value!r} must be a number or one of {listing([*LINKS])}.")
    if not links:
        raise FormulaError(f"Give a link for each argument to estimate, as in {_EXAMPLE}.")
    if taken := [key for key in list(links)[1:] if key in _RESERVED]:
        raise FormulaError(f"The name {taken[0]} is reserved. Rename that argument of {name}.")
    formulas = TorchDistribution(distribution, links, fixed)
    example = _example(formulas)
    formulas = replace(formulas, values=_support(example))
    _check_ranges(formulas, example)
    inside = real([formulas.values.limits[0] if formulas.values.discrete else 0.5] * 2)
    if not gives(lambda: example.log_prob(inside).nan_to_num()):
        raise FormulaError(f"{name} has no log_prob, so it has no likelihood.")
    asked = {"cdf": lambda: example.cdf(inside), "mean": lambda: example.mean}
    key = " ".join(["torch", *(f"without {what}" for what in asked if not gives(asked[what]))])
    title = f"{name} regression"
    return TorchModel(f"family({name})", title, formulas.outcome, key, distribution=formulas)


def _example(formulas: TorchDistribution) -> Distribution:
    """Return the distribution of two rows, with arguments at which its usual moments exist."""
    kind, given = formulas.kind, {**formulas.links, **formulas.fixed}
    takes = [name for name in inspect.signature(kind).parameters if name != "validate_args"]
    try:
        example = formulas.at({each.name: real([1.0, 2.0]) for each in formulas.parameters})
    except (TypeError, ValueError, RuntimeError, AssertionError) as error:
        raise FormulaError(
            f"{kind.__name__} cannot be built from {listing([*given])}: {error} Its arguments are "
            f"{listing(takes)}."
        ) from error
    if example.batch_shape != (2,) or example.event_shape:
        raise FormulaError(
            f"{kind.__name__} must be a distribution of one number, with one number for each "
            "argument. For unordered classes use multinomial."
        )
    return example


def _support(example: Distribution) -> Support:
    """Return the range of the response, which must be the same in every row."""
    name = type(example).__name__
    try:
        support = example.support
    except NotImplementedError:
        support = None
    if support is None:
        raise FormulaError(f"{name} has no support. Give it one, such as constraints.real.")
    if support is constraints.boolean:
        return WholeNumbers(0.0, 1.0)
    ends = (("lower_bound", -math.inf), ("upper_bound", math.inf))
    lows, highs = (torch.as_tensor(getattr(support, *end)).unique().tolist() for end in ends)
    if len(lows) > 1 or len(highs) > 1:
        raise FormulaError(
            f"The support of {name} moves with an estimated argument, so the usual standard errors "
            "do not hold. Fix that argument at a number."
        )
    limits = float(lows[0]), float(highs[0])
    if support.is_discrete and limits[0] >= 0:
        return WholeNumbers(*limits)
    if support.is_discrete or limits not in _SUPPORTS:
        raise FormulaError(
            f"{name} runs from {limits[0]:g} to {limits[1]:g}. A family must be for all real "
            "numbers, the positive ones, those between 0 and 1, or counts."
        )
    return _SUPPORTS[limits]


def _check_ranges(formulas: TorchDistribution, example: Distribution) -> None:
    """Raise if a link or a fixed value allows an argument that the class does not."""
    reached = {name: link.inverse(real([-5.0, 5.0])) for name, link in LINKS.items()}
    try:
        allowed = example.arg_constraints
    except NotImplementedError:
        return
    for name, value in {**formulas.links, **formulas.fixed}.items():
        if name not in allowed or constraints.is_dependent(allowed[name]):
            continue
        suitable = [link for link in LINKS if allowed[name].check(reached[link]).all()]
        if name in formulas.links:
            fits = value in suitable
        else:
            fits = allowed[name].check(real(formulas.fixed[name]))
        if not fits:
            remedy = f"Use {suitable[0]!r}" if suitable else "Fix it at a number in that range"
            raise FormulaError(
                f"{name}={value!r} leaves the range that {formulas.kind.__name__} allows, which is "
                f"{allowed[name]}. {remedy}."
            )
