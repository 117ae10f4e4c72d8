"""Formula text, in either spelling, to a ``Formula``."""

import ast
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise

from drift_formula import limits
from drift_formula.distributions.parameters import ZERO
from drift_formula.exceptions import FormulaError
from drift_formula.formula.allowlist import RESPONSES, check
from drift_formula.formula.bars import read_bars
from drift_formula.formula.constants import Context, bind, code_name, constant
from drift_formula.formula.dots import dots_in_messages, mark_dots, with_candidates
from drift_formula.formula.expansion import expand
from drift_formula.formula.expressions import (
    Placeholders,
    bracket_depths,
    display,
    function_name,
    parse_expression,
    walk_names,
)
from drift_formula.formula.from_r import model_hint
from drift_formula.formula.grouping import expand_nesting
from drift_formula.formula.models import MODELS, ModelSpec, parameters_of
from drift_formula.formula.spec import Formula, Part, ResponseSpec, TermSpec, term_label
from drift_formula.formula.special import model_name, read_model, read_term
from drift_formula.formula.spelling import shorten, suggest
from drift_formula.formula.term_kinds import KINDS

_NAMED_PART = re.compile(r"\s*([^\W\d]\w*)\s*=(?!=)(.*)", re.DOTALL)
_SPELLINGS = "Write 'response ~ location | scale' or 'response | location | scale ~ model'."


def parse(
    text: str,
    family: str | None = None,
    columns: Sequence[str] = (),
    context: Context | None = None,
) -> Formula:
    """Read and check a formula. ``columns`` are those that a dot may stand for.

    What ``nb(.)`` makes of each of them depends on the data: see ``data/dot_terms.py``.

    >>> formula = parse("Surv(t, e) | nb(hour, period=24) + a*b ~ cox")
    >>> formula.model.name, formula.location.labels
    ('cox', ('nb(hour, period=24)', 'a', 'b', 'a:b'))
    """
    if not isinstance(text, str):
        raise FormulaError(f"The formula must be text, not a {type(text).__name__}. {_SPELLINGS}")
    context, words = context or {}, Placeholders()
    sides = _split(words.hide(text), "~")
    if len(sides) != 2:
        raise FormulaError(f"A formula has exactly one ~. {_SPELLINGS}")
    first, *parts = _split(sides[0], "|")
    model = None if family is None else _family(family, context)
    if parts:
        named = _right_side(sides[1], words, context)
        if model not in (None, named):
            raise FormulaError(f"The formula and family={family!r} name different models.")
        model = named
    else:
        parts = _split(sides[1], "|")
    written = _by_parameter(parts, words, model)
    if not all(part.strip() for part in (first, *written.values())):
        raise FormulaError(f"A part of the formula is empty; 1 means no terms. {_SPELLINGS}")
    response = _response(first.strip(), words, context)
    used = {name for argument in response.arguments for name in check(argument, context)}
    dot = [name for name in columns if name not in used]
    read = {name: _part(terms, words, dot, context) for name, terms in written.items()}
    return Formula(text, response, {"location": Part()} | read, model)


def _by_parameter(parts: list[str], words: Placeholders, model: ModelSpec | None) -> dict[str, str]:
    """The text of each parameter's terms. Unnamed parts are the location and then the scale."""
    parameters, found = parameters_of(model), dict[str, str]()
    owner = f"of {model.name}" if model else "of the default models"
    estimated = [name for name, parameter in parameters.items() if not parameter.fixed]
    known = f"The parameters {owner} are: {', '.join(estimated)}."
    unnamed = iter(("location", "scale"))
    for part in parts:
        if named := _NAMED_PART.fullmatch(part):
            name, terms = words.show(named[1]), named[2]
        elif (name := next(unnamed, "")) == "":
            raise FormulaError(
                f"There are at most two parts without a name, location and scale. {known} Name any "
                f"other part, as in zero = x. {_SPELLINGS}"
            )
        else:
            terms = part
        if name not in parameters:
            raise FormulaError(
                f"The formula has a part for {shorten(name)}, which is no parameter. {known}"
                + _parameter_hint(name, parameters, model)
            )
        if name in found:
            raise FormulaError(
                f"The formula has two parts for the {name}. {known} Parts without a name are the "
                "location and then the scale."
            )
        found[name] = terms
    return {name: found[name] for name in parameters if name in found}


def _parameter_hint(name: str, known: Iterable[str], model: ModelSpec | None) -> str:
    """How to get a parameter that only an option adds, or else the nearest name."""
    rows = [row.name for row in MODELS.values() if name == ZERO.name and name in row.takes]
    if not rows:
        return suggest(name, known)
    chosen = model.name if model and model.name in rows else rows[-1]
    return f' For excess zeros, use the model {chosen}(zero="inflated").'


def _split(masked: str, separator: str) -> list[str]:
    """Split at the separators that are outside all brackets."""
    depths = enumerate(bracket_depths(masked))
    cuts = [at for at, depth in depths if masked[at] == separator and not depth]
    return [masked[start + 1 : end] for start, end in pairwise([-1, *cuts, len(masked)])]


def _family(family: str, context: Context) -> ModelSpec:
    if isinstance(family, str):
        node = parse_expression(family if family.strip() else repr(family))
        name = model_name(node)
    else:  # such as a family of statsmodels, or its class
        node, name = None, getattr(family, "__name__", type(family).__name__)
    if node is None or name not in MODELS:
        raise FormulaError(
            f"family must name a model, and {shorten(name)} is none.{model_hint(name, MODELS)} "
            f"The models are {', '.join(MODELS)}."
        )
    return read_model(node, context)


def _right_side(masked: str, words: Placeholders, context: Context) -> ModelSpec:
    name = masked.partition("(")[0].strip()
    if name in MODELS and model_name(node := words.tree(masked)) == name:
        return read_model(node, context)
    raise FormulaError(
        f"With a | left of ~, the right side names the model, and "
        f"{shorten(words.show(masked).strip())!r} is none.{model_hint(name, MODELS)} The models "
        f"are {', '.join(MODELS)}. For strata, as in tram's y | g ~ x, write y ~ x + strata(g)."
    )


def _response(masked: str, words: Placeholders, context: Context) -> ResponseSpec:
    braced = masked.startswith("{") and masked.endswith("}")
    node = words.tree(masked[1:-1] if braced else masked)
    label, function = ast.unparse(node), function_name(node)
    if isinstance(node, ast.Call) and function == "Causes":
        return _causes(node, context)
    if isinstance(node, ast.Call) and function in RESPONSES:
        names: tuple[str, ...] = RESPONSES[function]
        usage = f"{function}({', '.join(names)})"
        if function == "Surv":
            usage += " or Surv(entry, time, event)"
            if len(node.args) < 3 and any(option.arg == "entry" for option in node.keywords):
                names = (*names, "entry")
            elif len(node.args) + len(node.keywords) > 2:
                names = ("entry", *names)
        bound = bind(node, names)
        if len(bound) < len(names):
            raise FormulaError(f"{shorten(label)} lacks an argument. Write {usage}.")
        order = [name for name in ("entry", *RESPONSES[function]) if name in bound]
        return ResponseSpec(label, function.lower(), tuple(ast.unparse(bound[n]) for n in order))
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add) and not braced:
        raise FormulaError(f"A model has one response. For a sum, write I({shorten(label)}).")
    return ResponseSpec(display(label), "plain", (label,))


def _causes(call: ast.Call, context: Context) -> ResponseSpec:
    label, names = ast.unparse(call), RESPONSES["Causes"]
    usage = "Write Causes(time, status, censored=0), with entry= for rows that enter late."
    bound = bind(call, (*names, "censored"), ("entry",))
    code = bound.get("censored", ast.Constant(0))
    if not bound.keys() >= set(names):
        raise FormulaError(f"{shorten(label)} lacks an argument. {usage}")
    if set(walk_names(code)) - set(context):
        raise FormulaError(f"censored in {shorten(label)} is a code, and no column. {usage}")
    arguments = tuple(ast.unparse(bound[name]) for name in ("entry", *names) if name in bound)
    censoring = code_name(constant(code, context), f"censored in {shorten(label)}")
    return ResponseSpec(label, "surv", arguments, censoring)


@dots_in_messages()
def _part(masked: str, words: Placeholders, dot: Sequence[str], context: Context) -> Part:
    masked = mark_dots(masked)
    text, bars = read_bars(masked, words, context)
    terms, intercept = expand(expand_nesting(text), words, dot if "." in masked else ())
    special = {term: spec for term in terms if (spec := _special(term, context, bars))}
    strata = [term for term, spec in special.items() if spec.traits.stratifies]
    if len(strata) > 1:
        # As in R, each combination of their levels is a stratum.
        factors = dict.fromkeys(x for term in strata for x in special[term].arguments)
        merged = (f"{special[strata[0]].kind}({', '.join(factors)})",)
        terms = list(dict.fromkeys(merged if term in strata else term for term in terms))
        special = {term: spec for term in terms if (spec := _special(term, context, bars))}
    # A dot leaves out what the part already holds as strata or as a random effect.
    grouping = {
        name
        for spec in special.values()
        if spec.traits.groups or spec.traits.enters == "flow"
        for argument in spec.arguments
        for name in check(argument, context)
    }
    if "." in masked and grouping.intersection(dot):
        return _part(masked, words, [name for name in dot if name not in grouping], context)
    special = {term: with_candidates(spec, masked, words, dot) for term, spec in special.items()}
    labels = tuple(special[term].label if term in special else term_label(term) for term in terms)
    if len(set(labels)) < len(labels):
        twice = next(label for label in labels if labels.count(label) > 1)
        raise FormulaError(f"Two terms would both be called {twice}. Rename the column.")
    linear = tuple(term for term in terms if term not in special)
    return Part(linear, tuple(special.values()), labels, intercept)


def _special(term: tuple[str, ...], context: Context, bars: dict[str, TermSpec]) -> TermSpec | None:
    """The term's spec if it is a special one. A linear term is only checked."""
    for spec in (bars[expression] for expression in term if expression in bars):
        if len(term) > 1:
            raise FormulaError(f"{spec.label} cannot be part of an interaction. Write (1 + x | g).")
        return spec
    label = shorten(term_label(term))
    if len(term) > limits.MAX_INTERACTION:
        raise FormulaError(f"{label} has more factors than the limit, {limits.MAX_INTERACTION}.")
    for expression in term:
        node = parse_expression(expression)
        if isinstance(node, ast.Call) and function_name(node) in KINDS:
            if len(term) == 1:
                return read_term(node, context)
            raise FormulaError(
                f"{shorten(expression)} cannot be part of the interaction {label}. For a curve "
                "per level write s(x, by=g) or nb(x, by=g), for a surface te(x, z) or nb2(x, z), "
                "and for a slope per stratum x:g + strata(g)."
            )
        if not check(expression, context):
            raise FormulaError(f"{shorten(expression)} reads no column, so it cannot be a term.")
    return None
