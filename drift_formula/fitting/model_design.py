"""The terms and the flow of a formula, laid over its training rows."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Encoder, Sample
from drift_formula.data.dataset import Dataset
from drift_formula.engine.binning import EXACT_ROWS
from drift_formula.engine.design import Columns, DesignMatrix
from drift_formula.engine.device import REAL, real
from drift_formula.engine.newton import Estimate, Start
from drift_formula.engine.objective import Problem
from drift_formula.engine.penalty import STIFFEST, Penalties
from drift_formula.families.censored_likelihood import Bounds
from drift_formula.families.flow_choice import LaidReference, learn_reference
from drift_formula.families.transformation import response_bounds, rounding_variance
from drift_formula.fitting.aliasing import Alias, identified
from drift_formula.fitting.fit import PARTS, Fit
from drift_formula.flows.bases import BASES
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.spec import Part, TermSpec
from drift_formula.formula.term_kinds import KINDS
from drift_formula.limits import check_coefficients
from drift_formula.terms.linear import Intercept, Linear
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.term import Block, Setting

# The rate of the exponential prior on the size of each penalised effect. Chance patterns cost
# far more in log sigma than in the location, so the scale is shrunk harder.
RATES = {"location": 0.0, "scale": 1.5}
# The most smoothing of a free flow, which leaves it about six degrees of freedom. The evidence
# often asks for a near-Weibull baseline, whose coefficients stray from the partial likelihood's.
FREE_FLOW = 0.05


@dataclass(frozen=True)
class ModelDesign:
    """``bare`` holds each part's unit and offsets, ``blocks`` its terms, and ``within`` what
    they do within a bin of rows, where that matters.
    """

    model: ModelSpec
    rows: Dataset
    bounds: Bounds
    bare: dict[str, Predictor]
    blocks: dict[str, tuple[Block, ...]]
    laid: LaidReference
    flow_designs: dict[str, DesignMatrix]
    rounding: Tensor | None
    device: torch.device
    within: dict[str, Tensor] = field(default_factory=dict)

    def each(self) -> Iterator[tuple[str, int, Block, slice]]:
        """Each block with its part, its position there, and the span of its coefficients."""
        start = 0
        for part in PARTS:
            for position, block in enumerate(self.blocks[part]):
                yield part, position, block, slice(start, start + block.term.width)
                start += block.term.width

    def with_block(self, part: str, position: int, block: Block) -> "ModelDesign":
        blocks = (*self.blocks[part][:position], block, *self.blocks[part][position + 1 :])
        return replace(self, blocks=self.blocks | {part: blocks})

    def predictor(self, part: str) -> Predictor:
        return replace(self.bare[part], terms=tuple(block.term for block in self.blocks[part]))

    def design(self, blocks: list[Columns], offset: Tensor) -> DesignMatrix:
        return DesignMatrix.of(blocks, offset, expand=len(self.rows) <= EXACT_ROWS)

    @cached_property
    def problem(self) -> Problem:
        designs = {
            part: self.design([b.columns for b in self.blocks[part]], self._offset(part))
            for part in PARTS
            if part == "location" or self.blocks[part] or self.bare[part].offsets
        }
        problem = Problem(
            BASES[self.model.base],
            designs | self.flow_designs,
            self.bounds.kind,
            self.bounds.truncated,
            real(self.rows.weights),
            self.laid.reference.monotone,
            self.rounding,
            torch.tensor(
                [b.term.curved for b in self.blocks["location"] for _ in range(b.term.width)],
                dtype=torch.bool,
            ),
        )
        return problem if self.device.type == "cpu" else problem.to(self.device)

    def _offset(self, part: str) -> Tensor:
        offset = self.bare[part].offset(self.rows)
        return offset + self.within[part] if part in self.within else offset

    def _shapes(self) -> list[Tensor]:
        return [*(block.term.penalties for _, _, block, _ in self.each()), self.laid.penalties]

    @cached_property
    def penalties(self) -> Penalties:
        rates = [RATES[part] for part, _, block, _ in self.each() for _ in block.term.penalties]
        free = self.model.free_flow and not any(g.smooth for g in self.laid.reference.flow_terms)
        flow = [FREE_FLOW if free else STIFFEST] * len(self.laid.penalties)
        ceilings = real([STIFFEST] * len(rates) + flow)
        return Penalties(
            torch.block_diag(*self._shapes()), real(rates + [0.0] * len(flow)), ceilings
        )

    def start(self) -> Start:
        """No effects, and a flow that matches the response."""
        constants = self.laid.reference.constants(self.rows)
        active = [identified(self.blocks[part], constants, self.rows) for part in PARTS]
        theta = torch.cat([torch.zeros(sum(map(len, active)), dtype=REAL), self.laid.start])
        smoothing = torch.full((len(self.penalties),), torch.nan, dtype=REAL)
        return Start(
            theta,
            smoothing,
            torch.cat([*active, torch.ones(len(self.laid.start), dtype=torch.bool)]),
        )

    def resume(self, before: "ModelDesign", estimate: Estimate) -> Start:
        """An earlier estimate as a start, where terms have since gained columns or penalties."""
        old, new = before._shapes(), self._shapes()

        def padded(values: Tensor, spacing: int, fill: float) -> Tensor:
            pieces = values.split([shape.shape[spacing] for shape in old])
            pairs = zip(pieces, new, strict=True)
            pad = torch.nn.functional.pad
            return torch.cat(
                [pad(p, (0, shape.shape[spacing] - len(p)), value=fill) for p, shape in pairs]
            )

        return Start(
            padded(estimate.theta, 1, 0),
            padded(estimate.smoothing, 0, 1),
            padded(estimate.active, 1, True),
        )

    def fitted(self, estimate: Estimate, method: str) -> Fit:
        predictors, reference = {part: self.predictor(part) for part in PARTS}, self.laid.reference
        fit = Fit(self.model, predictors, reference, estimate, method, {})
        aliases = {
            part: Alias.of(self.blocks[part], reference.constants(self.rows), self.rows, active)
            for part in PARTS
            if not (active := estimate.active[fit.span(part)]).all()
        }
        return replace(fit, aliases=aliases)


def is_fixed(encoder: Encoder) -> bool:
    """Whether the flow has no parameters, so that the location and the scale have intercepts."""
    model, special = encoder.model, encoder.formula.location.special
    return (
        model.flow == "linear"
        and model.sign == 1
        and not any(KINDS[s.kind].enters == "flow" for s in special)
    )


def intercepts(encoder: Encoder) -> dict[str, bool]:
    # With two levels the data cannot tell sigma from the size of the effects.
    fixed, binary = is_fixed(encoder), encoder.model.outcome == "binary"
    return {"location": fixed and encoder.formula.location.intercept, "scale": fixed and not binary}


def assemble(sample: Sample, generator: torch.Generator, device: torch.device) -> ModelDesign:
    encoder, rows = sample.encoder, sample.rows
    model, formula, constant = encoder.model, encoder.formula, intercepts(encoder)
    fixed, bounds = is_fixed(encoder), response_bounds(rows)
    centred = {"location": constant["location"] or not fixed, "scale": True}
    flow_terms = tuple(
        _learn(spec, rows) for spec in formula.location.special if KINDS[spec.kind].enters == "flow"
    )
    laid = learn_reference(
        model, rows, bounds, len(encoder.response_levels), flow_terms, fixed, centred["location"]
    )
    units = {
        "location": laid.reference.flow.spacing.spread if fixed else float(model.sign),
        "scale": 1.0,
    }

    bare, blocks = {}, {}
    for part in PARTS:
        terms: Part = getattr(formula, part)
        smooths = [s for s in terms.special if s.kind in ("nb", "s") and s.by is None]
        curved = frozenset(s.arguments[0] for s in smooths)
        setting = Setting(
            rows, part, frozenset(map(frozenset, terms.linear)), curved, encoder.context, generator
        )
        blocks[part] = (Intercept().on(rows),) * constant[part] + _blocks(
            terms, setting, centred[part]
        )
        offsets = tuple(spec.arguments[0] for spec in terms.special if spec.kind == "offset")
        means = (np.average(rows.numbers(name), weights=rows.weights) for name in offsets)
        bare[part] = Predictor((), units[part], offsets, float(sum(means)) * centred[part])
    widths = [(block.term.width, block.term.label) for part in PARTS for block in blocks[part]]
    check_coefficients(
        sum(width for width, _ in widths) + len(laid.start), max(widths, default=(0, "the flow"))[1]
    )
    flexible = any(len(block.term.penalties) for block in blocks["scale"])
    rounding = rounding_variance(laid.reference.flow, bounds, rows) if flexible else None
    designs = laid.reference.designs(bounds, rows)
    return ModelDesign(model, rows, bounds, bare, blocks, laid, designs, rounding, device)


def _blocks(terms: Part, setting: Setting, centred: bool) -> tuple[Block, ...]:
    """The blocks of the linear terms in formulaic's order, then the others as typed."""
    rows = setting.rows
    linear = [Linear.learn(block, setting, centred).on(rows) for block in rows.linear[setting.part]]
    special = [
        b
        for spec in terms.special
        if KINDS[spec.kind].enters == "columns"
        for b in _learn(spec, setting)
    ]
    return (*linear, *special)


def _learn(spec: TermSpec, where: Setting | Dataset) -> Any:
    return import_module(f"drift_formula.terms.{KINDS[spec.kind].module}").learn(spec, where)
