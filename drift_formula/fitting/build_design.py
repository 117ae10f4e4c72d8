"""Learning the bases of a formula's terms and of its family from the training rows."""

import math
from collections.abc import Sequence
from dataclasses import replace
from importlib import import_module
from typing import Any

import numpy as np
import torch

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.data.notes import averaged_factors
from drift_formula.data.scaling import AUTOREGRESSION
from drift_formula.families.catalogue import family_of
from drift_formula.families.family import Family, Setup
from drift_formula.fitting.model_design import ModelDesign
from drift_formula.formula.spec import Part, TermSpec
from drift_formula.limits import check_coefficients
from drift_formula.terms.linear import Intercept, Linear
from drift_formula.terms.missing_level import learn_with_missing
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Block, Intercepts, TermContext


def build_design(
    sample: Sample,
    generator: torch.Generator,
    device: torch.device,
    integrates: bool = True,
    reml: bool = True,
    two_stages: bool = False,
) -> ModelDesign:
    """Return the design of the sample's model.

    Unless it ``integrates`` the random terms out, they become penalised columns. With ``reml``, a
    learnt flow allows for the degrees of freedom of the location. With ``two_stages``, the family
    may leave its baseline to be fitted after the effects.
    """
    encoder, rows = sample.encoder, sample.rows
    kind, special = family_of(encoder.model), encoder.formula.location.special
    flow_terms = tuple(_learn(spec, rows) for spec in special if spec.traits.enters == "flow")
    # A term that learns from the residuals needs the whole distribution, and so its baseline.
    two_stages &= not any(spec.traits.enters == "residuals" for spec in special)
    setup = kind.learn_effects(sample, flow_terms) if two_stages else None
    setup, has_intercept = setup or kind.learn(sample, flow_terms), kind.intercepts(encoder)
    family, bare, blocks = setup.family, {}, {}
    for parameter, (part, terms) in zip(family.parameters, encoder.parts.items(), strict=True):
        centred = is_centred(family, encoder, part)
        curved = frozenset(s.arguments[0] for s in terms.special if s.traits.curve and s.by is None)
        straight = frozenset(map(frozenset, terms.linear))
        setting = TermContext(rows, part, straight, curved, encoder.context, generator)
        setting = replace(
            setting, prior=parameter.prior, integrates=integrates, special=terms.special
        )
        if any(spec.traits.varies for spec in terms.special):
            setting = replace(setting, along=family.response_basis(setup, rows))
        if part != "location" and not has_intercept[part]:
            averaged = averaged_factors(encoder, rows, part) | {s.label for s in terms.special}
            setting = replace(setting, averaged=frozenset(averaged))
        intercept = [Intercept().on(rows)] if has_intercept[part] else []
        blocks[part] = (*intercept, *_blocks(terms, setting, centred))
        if has_intercept[part] or (part == "location" and not family.flow_terms):
            blocks[part] += tuple(Intercepts.of(term).on(rows) for term in flow_terms)
        blocks[part] = tuple(sorted(blocks[part], key=lambda block: block.term.varies))
        offsets = tuple(s.arguments[0] for s in terms.special if s.traits.enters == "offset")
        if part == "location" and encoder.scaling and encoder.scaling.terms:
            offsets += (AUTOREGRESSION,)
        means = (np.average(rows.numbers(name), weights=rows.weights) for name in offsets)
        bare[part] = Predictor(
            (), family.unit(part), offsets, float(sum(means)) if centred else 0.0
        )
    bare |= dict.fromkeys(encoder.classes, bare["location"])
    blocks |= by_class(blocks["location"], encoder.classes)
    widths = [(block.term.width, block.term.label) for part in blocks for block in blocks[part]]
    total, widest = sum(width for width, _ in widths), max(widths, default=(0, "the flow"))[1]
    check_coefficients(total + len(setup.start), widest)
    return design_of(rows, setup, bare, blocks, device, reml)


def design_of(
    rows: Dataset,
    setup: Setup,
    bare: dict[str, Predictor],
    blocks: dict[str, tuple[Block, ...]],
    device: torch.device,
    reml: bool = True,
) -> ModelDesign:
    """Return the design of a family and of terms that have been learnt."""
    family = setup.family
    share = _residual_share(family, blocks["location"], rows, reml)
    likelihood = family.likelihood(rows, is_flexible(blocks), share)
    return ModelDesign(rows, setup, likelihood, family.designs(rows), bare, blocks, device)


def _residual_share(family: Family, blocks: tuple[Block, ...], rows: Dataset, reml: bool) -> float:
    """Return (n - p) / n for the p unpenalised columns of the location, or 1 for no correction.

    A flow's constants count among them.
    """
    corrects = reml and family.model.penalised and family.scale_in_flow
    if not (corrects or any(len(block.term.penalties) for block in blocks)):
        return 1.0
    terms = (block.term for block in blocks if not block.term.integrated)
    columns = sum(int((~term.penalties.any(0)).sum()) for term in terms)
    if corrects:
        columns += math.prod(term.count for term in family.flow_terms if not term.smooth)
    count = family.informative(rows, "location").weights.sum()
    return max(1 - columns / count, 0.1 if corrects else 0.5)


def _blocks(terms: Part, setting: TermContext, centred: bool) -> list[Block]:
    """Return the blocks of the linear terms in formulaic's order, then the others as written."""
    rows = setting.rows
    linear = [Linear.learn(block, setting, centred).on(rows) for block in rows.linear[setting.part]]
    special = (_learn(spec, setting) for spec in terms.special if spec.traits.enters == "columns")
    return [*linear, *(block for blocks in special for block in blocks)]


def by_class(blocks: tuple[Block, ...], classes: Sequence[str]) -> dict[str, tuple[Block, ...]]:
    """Return the location's blocks by linear predictor: its own, or that of each class.

    The reference class keeps only the terms with a prior, which must treat all classes alike. With
    two classes it needs none. Nor does it need a network, whose outputs are contrasts.
    """
    if not classes:
        return {"location": blocks}
    plain = (block.term.parametric or block.term.trained or len(classes) < 3 for block in blocks)
    kept = tuple(block for block, dropped in zip(blocks, plain, strict=True) if not dropped)
    return {"location": (), classes[0]: kept} | dict.fromkeys(classes[1:], blocks)


def _learn(spec: TermSpec, where: TermContext | Dataset) -> Any:
    learn = import_module(f"drift_formula.terms.{spec.traits.module}").learn
    if spec.traits.reads == "indicators" and isinstance(where, TermContext):
        return learn_with_missing(learn, spec, where)
    return learn(spec, where)


def is_centred(family: Family, encoder: Encoder, part: str) -> bool:
    """Return whether a part's numeric columns and offsets are centred at their means.

    A location without an intercept is not, because centring would change the model.
    """
    return family.intercepts(encoder)[part] or family.absorbs_intercept or part != "location"


def is_flexible(blocks: dict[str, tuple[Block, ...]]) -> bool:
    """Return whether a parameter other than the location has a penalised or random term."""
    others = (block.term for part in blocks if part != "location" for block in blocks[part])
    return any(len(term.penalties) or term.random for term in others)
