"""The check that fits estimate the same quantities, and so can be pooled."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from drift_formula.exceptions import DataError
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.expressions import display
from drift_formula.formula.spelling import listing, shorten

_SAME_CALL = "Fit each imputed data set with the same call."
_SAME_LEVELS = (
    "Give the column the same categories in each data set, and merge those that are rare."
)
_SAME_BASIS = (
    "That is computed from the data. Fix it in the formula, as in I((x - 50) / 10), "
    "poly(x, 2, raw=True), or a spline's knots=, lower_bound= and upper_bound=."
)


def _features(fitted: FittedModel) -> Iterator[tuple[str, Any, str]]:
    """Yield the name and value of everything that fits must share, with advice if they differ."""
    encoder = fitted.encoder
    yield "response", encoder.formula.response.label, _SAME_CALL
    yield "model", encoder.model.name, _SAME_CALL
    for option, value in vars(encoder.model).items():
        yield f"model's {option}", str(value), _SAME_CALL
    for name, part in encoder.parts.items():
        intercept = ["Intercept"] if part.intercept else []
        yield f"{name} terms", {*part.labels, *intercept}, _SAME_CALL
    yield (
        "pairs found",
        {*fitted.selected_terms},
        "Write those that matter as terms, such as pair(x, z).",
    )
    yield "weights", encoder.weights, _SAME_CALL
    yield "weight_type", encoder.weight_type, _SAME_CALL
    for option in ("method", "cov_type", "groups", "strata", "maxlags"):
        yield option, fitted.options.get(option), _SAME_CALL
    yield "response's levels", [*encoder.response_levels], _SAME_LEVELS
    yield "causes", [*encoder.causes], _SAME_LEVELS
    products = (p for terms in encoder.linear.values() for term in terms for p in term.products)
    for expression, mode in sorted(
        {item for product in products for item in product if item[1] != "missing"}
    ):
        name = display(expression)
        yield f"kind of {name}", "a number" if mode == "number" else "a factor", _SAME_CALL
        if mode != "number":
            coding = encoder.factors[expression]
            yield f"levels of {name}", {*coding.levels}, _SAME_LEVELS
            yield f"reference level of {name}", coding.base, _SAME_LEVELS
            yield f"order of the levels of {name}", [*coding.levels], _SAME_LEVELS
    for call, learnt in sorted((encoder.states | encoder.coding.states).items()):
        for name, value in learnt.items():
            yield f"{name} of {call}", value, _SAME_BASIS


def _same(a: Any, b: Any) -> bool:
    if np.asarray(a).dtype.kind == np.asarray(b).dtype.kind == "f" and np.shape(a) == np.shape(b):
        # The order of the rows changes the last digits of a sum.
        return np.allclose(a, b, rtol=1e-9, atol=1e-12)
    return bool(a == b)


def _shown(value: Any) -> str:
    if isinstance(value, set | list | tuple):
        items = sorted(value) if isinstance(value, set) else value
        return listing([_shown(item) for item in items], 6) or "none"
    if isinstance(value, float):
        return f"{value:,.7g}"
    return "none" if value is None else shorten(str(value))


def require_alike(models: Sequence[FittedModel]) -> None:
    """Raise a `DataError` that names the first difference between a fit and the first fit."""
    first = list(_features(models[0]))
    for number, fitted in enumerate(models[1:], 2):
        for (name, ours, advice), (_, theirs, _) in zip(first, _features(fitted), strict=True):
            if _same(ours, theirs):
                continue
            difference = f"{_shown(ours)} against {_shown(theirs)}"
            if isinstance(ours, set):
                extras = (1, ours - theirs), (number, theirs - ours)
                difference = ", and ".join(f"only fit {n} has {_shown(x)}" for n, x in extras if x)
            raise DataError(
                f"Fits 1 and {number} cannot be pooled, as they differ in the {name}: "
                f"{difference}. {advice}"
            )
