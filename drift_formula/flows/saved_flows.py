"""How a model file describes a flow."""

from drift_formula.distributions.support import Bounded, Counts, Levels, Positive, Support
from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.engine.optimise.monotone import Monotone
from drift_formula.flows.flow import Flow
from drift_formula.flows.shapes import Bernstein, Line, MonotoneNetwork, Thresholds
from drift_formula.storage.forms import PLAIN, TENSOR, Each, Fields, OneOf, plain

SPACING = Fields(QuantileScale, **plain("centre", "spread", "period"), marks=TENSOR)
MONOTONE = Fields(Monotone, rotation=TENSOR, positive=TENSOR)

_SUPPORT = OneOf(
    real_line=Fields(Support),
    positive_line=Fields(Positive),
    bounded=Fields(Bounded, **plain("low", "high", "margins", "reach")),
    counts=Fields(Counts, largest=PLAIN),
    levels=Fields(Levels, count=PLAIN),
)
_SHAPE = OneOf(
    line=Fields(Line, ends=PLAIN),
    thresholds=Fields(Thresholds, cuts=PLAIN, ends=PLAIN),
    bernstein=Fields(Bernstein, order=PLAIN, ends=PLAIN, warp=PLAIN),
    monotone_network=Fields(
        MonotoneNetwork, weights=Each(TENSOR), biases=Each(TENSOR), heights=TENSOR, ends=PLAIN
    ),
)
FLOW = Fields(Flow, support=_SUPPORT, spacing=SPACING, shape=_SHAPE)
