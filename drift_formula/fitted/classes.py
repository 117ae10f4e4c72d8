"""One class of an unordered response against the reference class, as a model of its own."""

from dataclasses import replace

import torch
from torch import Tensor

from drift_formula.engine.design.layout import class_name, full_label
from drift_formula.exceptions import FormulaError
from drift_formula.fitted.lazy import evaluated
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.spelling import listing


def against_reference(fit: FittedModel, part: str) -> FittedModel:
    """Return a model whose location is this class's linear predictor less that of the reference.

    It has the terms of both, apart from integrated random terms, and serves for their partial
    effects. It cannot predict.
    """
    signs = {part: 1.0, fit.layout.reference: -1.0}
    terms = [p for name in signs for p in fit.layout if p.part == name and not p.term.integrated]
    places = [(j, signs[p.part]) for p in terms for j in range(p.span.start, p.span.stop)]
    index = torch.tensor([j for j, _ in places], dtype=torch.int64)
    sign = fit.theta.new_tensor([each for _, each in places])

    def contrasted(by_coefficient: Tensor) -> Tensor:
        return by_coefficient[index] * sign[:, None]

    aliases, labels = {}, {placed.label for placed in terms}
    if (alias := fit.aliases.get(part)) is not None:
        null = torch.zeros_like(fit.theta)
        null[fit.layout.span(part)] = alias.coefficients
        aliases["location"] = replace(alias, coefficients=null[index])
    by_coefficient = ("precision", "edf", "prior_sd", "active", "separated")
    return replace(
        fit,
        predictors={"location": replace(fit.predictors[part], terms=tuple(p.term for p in terms))},
        theta=fit.theta[index] * sign,
        covariance=contrasted(contrasted(fit.covariance).T),
        df=fit.df.mapped(contrasted),
        aliases=aliases,
        groups=None,
        views=evaluated({label: view for label, view in fit.views().items() if label in labels}),
        **{name: getattr(fit, name)[index] for name in by_coefficient},
    )


def of_class(fit: FittedModel, term: str) -> tuple[FittedModel, str]:
    """Return the model of the class that prefixes a term's name, and the rest of that name.

    A model without classes is returned as it is.
    """
    if not (classes := fit.layout.classes):
        return fit, term
    for placed in fit.layout:
        names = (name.replace(" ", "") for name in (placed.name, placed.label))
        if placed.term.integrated and str(term).replace(" ", "") in names:
            raise FormulaError(f"For the groups' effects, ask for random_effects({placed.name!r}).")
    for part in sorted(classes[1:], key=len, reverse=True):
        if str(term).startswith(prefix := full_label(part, "")):
            return against_reference(fit, part), term.removeprefix(prefix)
    example = term if term in fit.views() else next(iter(fit.views()), "x")
    raise FormulaError(
        f"Each term has an effect on each of {listing([*map(class_name, classes[1:])], 20)}, "
        f"against {class_name(classes[0])}. Name one before the term, as in "
        f"{full_label(classes[1], example)!r}."
    )
