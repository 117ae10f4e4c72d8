"""Wald tests of hypotheses about the coefficients, which may be nonlinear."""

import ast
import operator
import re
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drift_formula.engine.device import real
from drift_formula.exceptions import DataWarning, warn
from drift_formula.formula.spelling import listing
from drift_formula.inference.coefficients import Estimates

_OPERATORS: dict[type, Callable[..., Tensor]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
}
_FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "exp": torch.exp,
    "log": torch.log,
    "log2": torch.log2,
    "log10": torch.log10,
    "sqrt": torch.sqrt,
    "expit": torch.special.expit,
    "logit": torch.special.logit,
}
# A function of the coefficients, its value under the null hypothesis, and its gradient.
Hypothesis = tuple[float, float, np.ndarray]


def _evaluate(node: ast.expr, values: Tensor) -> Tensor:
    """Return the value of an expression in which ``_3`` stands for ``values[3]``."""
    match node:
        case ast.Constant(int(number) | float(number)):
            return real(float(number))
        case ast.Name(name) if re.fullmatch(r"_\d+", name):
            return values[int(name[1:])]
        case ast.UnaryOp(op, operand) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(operand, values))
        case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
            return _OPERATORS[type(op)](_evaluate(left, values), _evaluate(right, values))
        case ast.Call(ast.Name(name), [argument], []) if name in _FUNCTIONS:
            return _FUNCTIONS[name](_evaluate(argument, values))
        case ast.Name(name):
            raise ValueError(f"{name!r} is not a coefficient")
    raise ValueError(
        f"only coefficients, numbers, + - * / ** and {listing(list(_FUNCTIONS), 9)} may be used"
    )


def _equations(text: str, names: list[str]) -> Iterator[tuple[ast.expr, ast.expr]]:
    """Yield the two sides of each equation, with the coefficients' names replaced by positions."""
    places = {name: j for j, name in enumerate(names) if name in text}
    # A name such as log(dose) or C(g)[T.2] is not an expression, so the longest match comes first.
    known = "|".join(map(re.escape, sorted(places, key=len, reverse=True))) or "(?!)"
    pattern = rf"`({known})`|(?<![\w.])({known})(?!\w)|\b_\d+\b"
    code = re.sub(pattern, lambda m: f"_{places.get(m[1] or m[2], m[0])}", text)
    code = re.sub("=+", "==", " ".join(code.split()).replace("^", "**"))
    tree = ast.parse(code, mode="eval").body
    for each in tree.elts if isinstance(tree, ast.Tuple) else [tree]:
        if isinstance(each, ast.Compare) and all(isinstance(op, ast.Eq) for op in each.ops):
            yield from pairwise([each.left, *each.comparators])
        else:
            yield each, ast.Constant(0)


@torch.enable_grad()
def _linearised(left: ast.expr, right: ast.expr, values: np.ndarray) -> Hypothesis:
    """Return the hypothesis that two expressions are equal."""
    at = torch.tensor(values, requires_grad=True)
    value, null = _evaluate(left, at), _evaluate(right, at)
    if null.requires_grad:
        value, null = value - null, real(0.0)
    if not value.requires_grad:
        raise ValueError("one of them has no coefficient")
    (gradient,) = torch.autograd.grad(value, at, create_graph=True)
    if not gradient.requires_grad:  # it is linear, and statsmodels moves its constant to the right
        origin = torch.zeros_like(at)
        value, null = gradient @ at, _evaluate(right, origin) - _evaluate(left, origin)
    return value.item(), null.item(), gradient.detach().numpy()


def _read(given: Any, names: list[str], values: np.ndarray) -> list[Hypothesis]:
    """Return the hypotheses, which may have any of the forms that statsmodels accepts."""
    if isinstance(given, Mapping):
        rows = [names.index(key) if isinstance(key, str) else key for key in given]
        given = np.equal.outer(rows, range(len(names))), list(given.values())
    if isinstance(given, list | tuple) and all(isinstance(each, str) for each in given):
        given = ", ".join(given)
    if isinstance(given, str):
        return [_linearised(*sides, values) for sides in _equations(given, names)]
    matrix, nulls = given if isinstance(given, tuple) else (given, 0.0)
    matrix = np.atleast_2d(np.asarray(matrix, float))
    if matrix.shape[1:] != (len(names),):
        raise ValueError(f"a matrix needs {len(names)} columns")
    nulls = np.broadcast_to(np.ravel(nulls).astype(float), len(matrix))
    return list(zip(matrix @ values, nulls, matrix, strict=True))


def tested(linear: Estimates, given: Any) -> tuple[Estimates, np.ndarray]:
    """Return the functions that are tested, and their values under the null hypothesis."""
    names, unknown = list(linear.names), np.isnan(linear.standard_errors)
    try:
        found = _read(given, names, np.nan_to_num(linear.values))
        values, nulls, gradients = map(np.array, zip(*found, strict=True))
    except (ValueError, TypeError, SyntaxError, RecursionError, OverflowError) as error:
        raise ValueError(
            f"The constraints {given!r} cannot be read: {getattr(error, 'msg', error)}. "
            f"The coefficients are {', '.join(names[:20])}{', ...' * (len(names) > 20)}."
        ) from None
    if gradients[:, unknown].any():
        raise ValueError(
            "The constraints use a coefficient that has no standard error. Those are: "
            f"{', '.join(linear.names[unknown])}."
        )
    if not np.isfinite(np.column_stack([values, nulls, gradients])).all():
        raise ValueError(f"The constraints {given!r} are undefined at the estimates.")
    return linear.functions(range(len(values)), values, gradients), nulls


def t_test(linear: Estimates, given: Any) -> Any:
    """Return statsmodels' ``ContrastResults`` with a t or z test of each hypothesis."""
    found, nulls = tested(linear, given)
    return t_tests(found.values, found.standard_errors, found.df_resid, nulls)


def t_tests(values: np.ndarray, errors: np.ndarray, df: np.ndarray, nulls: np.ndarray) -> Any:
    """Return the ``ContrastResults`` of estimates that have these values under the null."""
    from statsmodels.stats.contrast import ContrastResults  # slow to import

    statistics = (values - nulls) / np.where(errors > 0, errors, np.nan)
    if len(errors) == 1:  # the shapes are those of statsmodels
        errors, statistics = errors[:, None], statistics[:, None]
    shared = {"effect": values, "sd": errors, "df_denom": df if len({*df}) > 1 else df[0]}
    if np.isinf(df).all():
        return ContrastResults(statistic=statistics, distribution="norm", **shared)
    return ContrastResults(t=statistics, **shared)


def wald_test(linear: Estimates, given: Any, scalar: bool) -> Any:
    """Return statsmodels' ``ContrastResults`` with an F or chi-squared test of all hypotheses."""
    from statsmodels.stats.contrast import ContrastResults

    found, nulls = tested(linear, given)
    sizes = np.where(found.standard_errors > 0, found.standard_errors, 1.0)
    values, vectors = np.linalg.eigh(found.covariance / np.outer(sizes, sizes))
    kept = values > 1e-10 * values.max()
    if (rank := int(kept.sum())) < len(kept):
        warn(
            f"The covariance matrix of these {len(kept)} constraints has rank {rank}, so only "
            "that many combinations of them are tested.",
            DataWarning,
        )
    whitening = (vectors[:, kept] / np.sqrt(values[kept])).T / sizes
    wald = np.square(whitening @ (found.values - nulls)).sum() if rank else np.nan
    wald = float(wald) if scalar else np.full((1, 1), wald)
    df, factor = found.df.of_test(real(whitening))
    if df == np.inf:
        return ContrastResults(statistic=wald, df_denom=rank, distribution="chi2")
    return ContrastResults(F=wald * factor / max(rank, 1), df_num=rank, df_denom=df)
