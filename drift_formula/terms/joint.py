"""``joint(x, z)``: networks that give the distribution of what the other terms leave."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.distributions.normal_mixture import NormalMixture
from drift_formula.engine.device import real
from drift_formula.engine.tape import Tape
from drift_formula.formula.models import ModelSpec
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import PLAIN, Fields, plain
from drift_formula.terms.deep import PERCEPTRONS, scaled_inputs
from drift_formula.terms.inputs import ScaledInputs
from drift_formula.terms.networks import Perceptrons

# Each member holds out one fold of the data, and has this many normal components in each row.
MEMBERS, COMPONENTS = 4, 4
UNITS = (32, 32)
# The range of a component's standard deviation, where that of all the normal scores is 1. The lower
# end bounds the likelihood, which a component could otherwise raise by closing in on single rows.
# Above 1 it would make a tail heavier, so only normal tails keep their moments under the upper end.
_NARROWEST, _WIDEST = 0.01, 30.0
LOCATION = "fitted location"  # the key of a further input
_OUTLIERS = 1e-7  # the weight of a fixed component of the greatest width
# The share of the variance that lies between the components at the start. They must differ in
# order to learn different things.
_BETWEEN = 0.5


def components(outputs: Tensor, widest: float) -> NormalMixture:
    """Return the mixtures that the outputs of networks stand for. Zeros give nearly N(0, 1)."""
    centres, log_widths, logits = outputs.chunk(3, -1)
    start = torch.special.ndtri((torch.arange(centres.shape[-1]) + 0.5) / centres.shape[-1])
    start = start * (_BETWEEN / start.square().mean()).sqrt()
    log_widths = log_widths + math.log(1 - _BETWEEN) / 2
    log_widths = log_widths.clamp(math.log(_NARROWEST), math.log(widest))
    return NormalMixture(centres + start.to(centres), log_widths, logits.log_softmax(-1))


@dataclass(frozen=True)
class Joint:
    """The distribution of the normal scores of the rest of the model, given some covariates.

    It is the mean of the mixtures of an ensemble, with the weight ``share``, and otherwise standard
    normal. Its cdf is a monotone flow whose units have centres, widths and weights that depend on
    the covariates, as in Huang and others, "Neural autoregressive flows".

    Attributes
    ----------
    widest : float
        The largest standard deviation of a component.
    gain : float
        What it adds to the mean log-likelihood of held-out rows.
    edf : float
        Its effective degrees of freedom: how much more it adds on the rows that it was trained on.
    """

    label: str
    inputs: ScaledInputs
    ensemble: Perceptrons
    widest: float
    share: float = 0.0
    gain: float = 0.0
    edf: float = 0.0

    @classmethod
    def untrained(
        cls, spec: TermSpec, rows: Dataset, model: ModelSpec, generator: torch.Generator
    ) -> "Joint":
        """Return the term. The fitted location is one of its inputs if the rows have it."""
        names = (*spec.network_inputs, *[LOCATION] * (LOCATION in rows.variables))
        inputs = ScaledInputs.learn(names, rows)
        sizes = {"members": MEMBERS, "outputs": 3 * COMPONENTS, "waves": 0}
        ensemble = Perceptrons.random(
            inputs, rows, generator, units=UNITS, activation="silu", **sizes
        )
        return cls(spec.label, inputs, ensemble, _WIDEST if model.has_normal_tails else 1.0)

    @torch.no_grad()
    def outputs(self, rows: Dataset) -> Tensor:
        """Return each member's outputs, with the shape (members, rows, outputs)."""
        features = self.inputs(rows)
        chunks = features.chunks(torch.arange(len(rows)))
        return torch.cat([self.ensemble(features[some]) for some in chunks], 1)

    def mixture(self, rows: Dataset, tape: Tape | None = None) -> NormalMixture:
        """Return each row's mixture, and record its estimation error on any tape.

        That error is the jackknife's: each member was trained without one fold.
        """
        each, count = components(self.outputs(rows), self.widest), self.ensemble.members
        log_weights = each.log_weights + math.log(self.share / count)
        if tape is not None:
            errors = tape.errors(count)
            tilts = (errors - errors.mean(1, keepdim=True)) * math.sqrt(count * (count - 1))
            log_weights = log_weights + tilts.T[..., None]
        outliers = min(_OUTLIERS, (1 - self.share) / 2)
        fixed = real([[1.0, 1.0], [1.0, self.widest], [1 - self.share - outliers, outliers]]).log()
        parts = zip((each.centres, each.log_widths, log_weights), fixed, strict=True)
        return NormalMixture(*(torch.cat([*a, b.expand(len(rows), -1)], 1) for a, b in parts))


SAVED = Fields(
    Joint,
    **plain("label", "widest", "share", "gain", "edf"),
    inputs=scaled_inputs(PLAIN),
    ensemble=PERCEPTRONS,
)
