"""What a model's coefficients are not adjusted for, although its formula names it."""

from collections.abc import Iterator, Mapping

from drift_formula.data import Encoder
from drift_formula.exceptions import DataWarning, warn
from drift_formula.formula.expressions import display, factor_source
from drift_formula.formula.spelling import listing
from drift_formula.inference.views import TermView, marginal_to

CONDITIONAL = "A main effect holds where what it interacts with is 0 or at its reference level."


def has_conditional_effects(encoder: Encoder) -> bool:
    """Whether a term is part of an interaction, whose other variables it takes at their zero."""
    dummies = all(coding.base is not None for coding in encoder.factors.values())
    parts = ([*map(set, part.linear)] for part in encoder.parts.values())
    return dummies and any(a < b for terms in parts for b in terms if len(b) > 1 for a in terms)


def beside_curves(views: Mapping[str, TermView]) -> Iterator[tuple[str, tuple[str, ...]]]:
    """A curve per level has mean 0 in each, which leaves the levels' own effects unadjusted."""
    for view in views.values():
        others = marginal_to(views, view)
        if view.by is not None and view.continuous and not all(o.continuous for o in others):
            yield display(factor_source(view.by)), tuple(column.name for column in view.continuous)


def only_in_networks(encoder: Encoder, beside_others: bool = False) -> tuple[str, ...]:
    """The columns that in some part only a network reads.

    ``beside_others`` keeps the parts that have other terms. Those take over all of the network
    that they can fit, so they stay confounded with these columns.
    """
    found = list[str]()
    for part in encoder.parts.values():
        networks = [spec for spec in part.terms if spec.traits.view == "profile"]
        others = [spec for spec in part.terms if spec not in networks]
        if not beside_others or any(spec.traits.enters == "columns" for spec in others):
            read = encoder.reads(*(x for spec in others for x in spec.expressions))
            inputs = encoder.reads(*(x for spec in networks for x in spec.expressions))
            found += [name for name in inputs if name not in read]
    return tuple(dict.fromkeys(found))


def warn_of_unadjusted(encoder: Encoder, views: Mapping[str, TermView]) -> None:
    """For a bare table of ratios, which has no notes."""
    if inputs := only_in_networks(encoder, beside_others=True):
        warn(network_caution(listing(inputs, 8)), DataWarning)
    for factor, along in dict(beside_curves(views)).items():
        warn(
            f"The ratios of {factor} are not adjusted for {listing(along)}, as each level's curve "
            f'has mean 0. For adjusted ones use contrast({factor!r}, "location", kind="ratio").',
            DataWarning,
        )


def network_caution(names: str) -> str:
    return (
        f"The other terms are not adjusted for {names}: they take over all of the network that "
        "they can fit. For an adjusted effect use contrast(), or give each input a term of its own."
    )
