"""The functions that a formula may use, including formulaic's contrasts and stateful transforms.

Every expression is checked here before it is evaluated, whether it was typed or read from a file.
"""

import ast
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import formulaic
import numpy as np
import pandas as pd
from formulaic.transforms import TRANSFORMS
from formulaic.transforms.contrasts import ContrastsRegistry

from drift_formula import limits
from drift_formula.exceptions import FormulaError
from drift_formula.formula.expressions import (
    ARITHMETIC,
    CONSTANTS,
    Context,
    as_text,
    bind,
    constant,
    function_name,
    is_number,
    one_of,
    parse_expression,
    unquote,
    walk_names,
    whole_number,
)
from drift_formula.formula.models import MODELS
from drift_formula.formula.spelling import function_hint, shorten
from drift_formula.formula.term_kinds import KINDS

_BOUNDS = ("lower_bound", "upper_bound")
# The options of each stateful transform, in formulaic's order.
STATEFUL = {
    "poly": ("degree", "raw"),
    "center": (),
    "scale": ("center", "scale", "ddof"),
    "standardize": ("center", "rescale", "ddof"),
    "bs": ("df", "knots", "degree"),
    "cr": ("df", "knots"),
    "cc": ("df", "knots"),
}
_KEYWORDS = {
    "bs": (*_BOUNDS, "extrapolation"),
    "cr": (*_BOUNDS, "constraints", "extrapolation"),
    "cc": (*_BOUNDS, "constraints", "extrapolation"),
}
CONTRASTS = {
    **{f"contr.{name}": name for name in ("treatment", "SAS", "sum", "helmert", "diff", "poly")},
    **{name: name.lower() for name in ("Treatment", "Sum", "Helmert", "Diff", "Poly")},
}


@dataclass(frozen=True)
class FactorCall:
    """The arguments of ``C(...)``. ``base`` and ``levels`` are as typed: text or numbers."""

    data: ast.expr
    contrast: str
    base: Any
    levels: tuple[Any, ...] | None


def read_factor_call(call: ast.Call, context: Context) -> FactorCall:
    """Validate and return the arguments of ``C(g, contrasts, levels=)``."""
    text = as_text(call)
    bound = bind(call, ("data", "contrasts"), ("levels",))
    if "data" not in bound:
        raise FormulaError(f"{text} needs a column, as in C(g).")
    levels = constant(bound["levels"], context) if "levels" in bound else None
    if not (levels is None or isinstance(levels, tuple)):
        raise FormulaError(f"levels in {text} must be a list, as in levels=['a', 'b'].")
    node = bound.get("contrasts", ast.Name("contr.treatment"))
    name = function_name(node) or ast.unparse(node)
    contrast, base = CONTRASTS[one_of(name, f"The contrast in {text}", list(CONTRASTS))], None
    if isinstance(node, ast.Call):
        takes = {"contr.treatment": ["base"], "contr.SAS": ["base"], "Treatment": ["reference"]}
        for value in bind(node, takes.get(name, [])).values():
            base = constant(value, context)
    return FactorCall(bound["data"], contrast, base, levels)


def contrast_names(name: str, contrast: str, levels: Sequence[str], base: str | None) -> list[str]:
    """Return formulaic's names for a factor's columns in a model with an intercept."""
    options = {"base": base} if contrast == "treatment" else {}
    coder = getattr(ContrastsRegistry, contrast)(**options)
    template = coder.get_factor_format(levels, reduced_rank=True)
    fields = coder.get_coding_column_names(list(levels), reduced_rank=True)
    return [template.format(name=name, field=field) for field in fields]


def contrast_matrix(contrast: str, size: int) -> np.ndarray:
    """Return the contrast matrix, with a row per level. Treatment coding does not use it."""
    if size < 2:
        return np.empty((size, 0))
    coder = getattr(ContrastsRegistry, contrast)()
    return coder.get_coding_matrix(list(range(size))).to_numpy(dtype=float, copy=True)


def full_rank_products(
    terms: Sequence[tuple[str, ...]], factors: set[str], intercept: bool
) -> list[list[list[tuple[str, bool]]]]:
    """Return, for each term, the products of columns that keep the design at full rank.

    A product lists its expressions, each with a flag that says whether a level is dropped. This
    depends only on which expressions are ``factors``, so formulaic is given two dummy rows.
    """
    products = {term: [[(item, item in factors) for item in term]] for term in terms}
    # A purely numeric term matters only if it is marginal to another, as x is to x:g.
    margins = {frozenset(term) - factors for term in terms if factors.intersection(term)}
    involved = [term for term in terms if frozenset(term) - factors in margins]
    if involved and not (intercept and all(len(term) == 1 for term in involved)):
        items = list(dict.fromkeys(item for term in involved for item in term))
        word = {item: f"v{position}" for position, item in enumerate(items)}
        rows = pd.DataFrame(
            {word[i]: pd.Categorical(["a", "b"]) if i in factors else [0.0, 1.0] for i in items}
        )
        written = ["1"] * intercept + [":".join(word[item] for item in term) for term in involved]
        matrix = formulaic.Formula(written, _ordering="none").get_model_matrix(rows, output="numpy")
        for term, found in zip(involved, matrix.model_spec.structure[intercept:], strict=True):
            products[term] = [
                [(items[int(part.factor.expr[1:])], part.reduced) for part in product.factors]
                for product in found.scoped_terms
            ]
    return [products[term] for term in terms]


def read_transform_call(call: ast.Call, context: Context) -> tuple[ast.expr, dict[str, Any]]:
    """Return the argument and the validated options of a stateful transform."""
    name, text = str(function_name(call)), as_text(call)
    bound = bind(call, ("x", *STATEFUL[name]), _KEYWORDS.get(name, ()))
    if "x" not in bound:
        raise FormulaError(f"{text} needs a column, as in {name}(x).")
    options = {key: constant(node, context) for key, node in bound.items() if key != "x"}
    for key, value in options.items():
        what = f"{key} in {text}"
        if key in ("degree", "df"):
            most = limits.MAX_DEGREE if key == "degree" else limits.MAX_BASIS
            options[key] = whole_number(value, what, 1, most)
        elif key == "knots":
            if not (isinstance(value, tuple) and all(map(is_number, value))):
                raise FormulaError(f"{what} must be a list of numbers.")
            whole_number(len(value), f"The number of {what}", 1, limits.MAX_BASIS)
            options[key] = sorted(value)
        elif key == "extrapolation":
            one_of(value, what, ("extend", "clip", "zero", "raise"))
        elif key == "constraints":
            one_of(value, what, ("center",))
        elif not (is_number(value) or isinstance(value, bool)):
            raise FormulaError(f"{what} must be a number, True or False.")
    if name == "bs":
        # Held-out rows often lie a little beyond the training range.
        options.setdefault("extrapolation", "extend")
    return bound["x"], options


def transform_width(node: ast.expr, context: Context) -> int:
    """Estimate the number of columns of an expression, without computing them."""
    name = function_name(node)
    if not isinstance(node, ast.Call) or name not in STATEFUL or callable(context.get(name)):
        return 1
    options = read_transform_call(node, context)[1]
    return options.get("df") or len(options.get("knots", ())) + options.get("degree", 1)


def apply_transform(
    name: str, x: np.ndarray, options: Mapping[str, Any], state: Mapping[str, Any]
) -> tuple[np.ndarray, tuple[str, ...], dict[str, Any]]:
    """Return a transform's values, its column suffixes, and its state in a saveable form.

    If ``state`` is empty it is learnt from ``x``. Otherwise it is applied to ``x``.
    """
    learnt = dict(state)
    result = TRANSFORMS[name](x, **options, _state=learnt)
    fields = getattr(getattr(result, "__formulaic_metadata__", None), "column_names", None)
    result = getattr(result, "__wrapped__", result)
    if isinstance(result, dict):
        fields, result = list(result), np.column_stack(list(result.values()))
    elif result.ndim == 2 and not fields:
        fields = range(result.shape[1])
    suffixes = tuple(map(str, fields or ()))
    return result, suffixes, {key: _storable(value) for key, value in learnt.items()}


def _storable(value: Any) -> Any:
    if isinstance(value, dict):
        # poly indexes its recurrence coefficients by 0, 1, 2, ..., so a tuple can replace the dict.
        value = [value[degree] for degree in range(len(value))]
    if isinstance(value, list | tuple):
        return tuple(map(float, value))
    return value.item() if isinstance(value, np.ndarray | np.generic) and not value.ndim else value


# The response functions and their arguments. Surv and Causes also accept an entry time.
RESPONSES = {
    "Surv": ("time", "event"),
    "Causes": ("time", "status"),
    "Interval": ("lower", "upper"),
    "Binomial": ("successes", "trials"),
}
COMPARISONS: dict[type, np.ufunc] = {
    ast.Eq: np.equal,
    ast.NotEq: np.not_equal,
    ast.Lt: np.less,
    ast.LtE: np.less_equal,
    ast.Gt: np.greater,
    ast.GtE: np.greater_equal,
}


def _round(x: Any, digits: float = 0) -> Any:
    return np.round(x, int(digits))


_UFUNCS = """abs sqrt cbrt square exp exp2 expm1 log log2 log10 log1p sign floor ceil sin cos tan
arcsin arccos arctan sinh cosh tanh arcsinh arctanh deg2rad rad2deg minimum maximum power hypot
arctan2 mod"""
# Each function with the numbers of arguments that it accepts. All are elementwise, so that a
# prediction never depends on which other rows are predicted with it.
_ROWWISE: dict[str, tuple[Callable[..., Any], tuple[int, ...]]] = {
    **{name: (getattr(np, name), (getattr(np, name).nin,)) for name in _UFUNCS.split()},
    "clip": (np.clip, (3,)),
    "where": (np.where, (3,)),
    "round": (_round, (1, 2)),
}
FUNCTIONS = {
    **_ROWWISE,
    **{f"np.{name}": entry for name, entry in _ROWWISE.items()},
    "exp10": (lambda x: np.power(10.0, x), (1,)),
}


def check(expression: str, context: Context) -> tuple[str, ...]:
    """Validate an expression, and return the names in it that may be columns."""
    return tuple(dict.fromkeys(names_read(parse_expression(expression), context)))


def columns_read(columns: Container[str], context: Context, *expressions: str) -> tuple[str, ...]:
    """Return the distinct ``columns`` that the expressions use."""
    names = (name for expression in expressions for name in check(expression, context))
    return tuple(name for name in dict.fromkeys(names) if name in columns)


def names_read(node: ast.expr, context: Context) -> Iterator[str]:
    """Validate a syntax tree, and yield each occurrence of a name that may be a column."""
    operands: list[ast.expr] = []
    match node:
        case ast.Name(name):
            if name not in CONSTANTS:
                yield unquote(name)
        case ast.BinOp(op=ast.BitXor()):
            raise FormulaError(f"Write a power with **, not ^, in {as_text(node)}.")
        case ast.Constant() | ast.BinOp() if not any(walk_names(node)):
            constant(node, context)
        case ast.BinOp(left, op, right) if type(op) in (*ARITHMETIC, ast.BitAnd, ast.BitOr):
            operands = [left, right]
        case ast.UnaryOp(operand=operand):
            operands = [operand]
        case ast.BoolOp(values=values):
            operands = values
        case ast.Compare(left, [ast.In() | ast.NotIn()], [choices]):
            if not isinstance(constant(choices, context), tuple):
                raise FormulaError(f"`in` needs a list, in {as_text(node)}.")
            operands = [left]
        case ast.Compare(left, ops, others) if all(type(op) in COMPARISONS for op in ops):
            operands = [left, *others]
        case ast.Call(func=ast.Name()):
            operands = _arguments(node, context)
        case _:
            raise FormulaError(
                f"{as_text(node)} is not allowed in a formula, which may hold column "
                "names, constants, arithmetic, comparisons and calls of known functions. Compute "
                "it as a column, or pass a function in context={...}."
            )
    for operand in operands:
        yield from names_read(operand, context)


def from_context(name: str | None, context: Context) -> bool:
    """Return whether ``context`` supplies a function. Terms, C and I cannot be overridden."""
    return name not in (*KINDS, "C", "I") and callable(context.get(str(name)))


def _arguments(call: ast.Call, context: Context) -> list[ast.expr]:
    name, text = str(function_name(call)), as_text(call)
    if from_context(name, context) and all(option.arg for option in call.keywords):
        given = [*call.args, *(option.value for option in call.keywords)]
        for node in given:
            if isinstance(node, ast.List | ast.Tuple):
                constant(node, context)
        return [node for node in given if not isinstance(node, ast.List | ast.Tuple)]
    if name == "C":
        return [read_factor_call(call, context).data]
    if name == "interaction":
        if call.keywords or len(call.args) < 2:
            raise FormulaError(f"{text} needs two or more factors, as in interaction(a, b).")
        return call.args
    if name in STATEFUL:
        return [read_transform_call(call, context)[0]]
    if name == "I" or name in FUNCTIONS:
        counts = (1,) if name == "I" else FUNCTIONS[name][1]
        if call.keywords or len(call.args) not in counts:
            wanted = " or ".join(map(str, counts))
            raise FormulaError(f"{name} takes {wanted} unnamed argument(s), unlike in {text}.")
        return call.args
    if name in KINDS:
        raise FormulaError(
            f"{text} is a term of its own, so it cannot be used inside an expression."
        )
    if name in RESPONSES:
        raise FormulaError(f"{text} can only be the whole response, at the start of the formula.")
    if name in MODELS:
        raise FormulaError(
            f"{name} is a model, not a term. Write y | x ~ {text}, with 1 in place of x if there "
            f"are not terms, or pass the model as family=."
        )
    known = [*FUNCTIONS, *STATEFUL, *KINDS, *RESPONSES, "C", "I", "interaction", *context]
    raise FormulaError(
        f"{shorten(name)} in {text} is not a known term or function.{function_hint(name, known)} "
        f"Pass your own functions in context={{...}}, both when fitting and when loading a model."
    )
