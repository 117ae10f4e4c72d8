"""``deep(...)``: one network of all its inputs, as an ensemble of copies."""

import copy
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design import Columns
from drift_formula.engine.device import REAL, real
from drift_formula.engine.perceptron import Perceptron, affine
from drift_formula.exceptions import FormulaError
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import (
    KNOWN,
    PLAIN,
    TENSOR,
    Derived,
    Each,
    Fields,
    OneOf,
    plain,
    tensors,
)
from drift_formula.terms.embedding import Embedding
from drift_formula.terms.inputs import Inputs
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.saved_terms import INPUTS, PERCEPTRON, PREDICTOR
from drift_formula.terms.term import Block, Setting, Term

# Each member lacks one part in so many of the rows. Ours train side by side, at little more cost
# than one, and copies of the caller's module in turn.
MEMBERS, COPIES = 10, 5
UNITS = (64, 64)
ACTIVATION = "silu"
_GLOBAL_GENERATOR = threading.Lock()


@dataclass(frozen=True)
class Perceptrons:
    """Networks of one architecture, whose tensors have a leading axis of members."""

    hidden: Perceptron
    output: Tensor
    dropout: float
    embedding: Embedding | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (
            self.output,
            *self.hidden.tensors,
            *(self.embedding.tensors if self.embedding else ()),
        )

    def map(self, function: Callable[[Tensor], Tensor]) -> "Perceptrons":
        embedding = self.embedding and self.embedding.map(function)
        return Perceptrons(
            self.hidden.map(function), function(self.output), self.dropout, embedding
        )

    @property
    def members(self) -> int:
        return len(self.output)

    def trainable(self, device: torch.device, members: int | None = None) -> "Perceptrons":
        """A copy of the first members, for training."""
        return self.map(lambda t: t[:members].detach().to(device, copy=True).requires_grad_())

    def __call__(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        last = self.hidden(self.embedding(x) if self.embedding else x, self.dropout, generator)
        return affine(last, self.output[:, 1:], self.output[:, :1])[..., 0].to(REAL)


@dataclass(frozen=True)
class Modules:
    """Copies of the weights of the caller's module, which is itself never changed."""

    name: str
    states: tuple[dict[str, Tensor], ...]
    context: Mapping[str, Any] | None

    @property
    def module(self) -> torch.nn.Module:
        module = (self.context or {}).get(self.name)
        if not isinstance(module, torch.nn.Module):
            raise FormulaError(f"net={self.name} needs context={{{self.name!r}: a torch module}}.")
        return module

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(tensor for state in self.states for tensor in state.values())

    def map(self, function: Callable[[Tensor], Tensor]) -> "Modules":
        states = tuple({name: function(t) for name, t in state.items()} for state in self.states)
        return replace(self, states=states)

    @property
    def members(self) -> int:
        return len(self.states)

    def trainable(self, device: torch.device, members: int | None = None) -> "Modules":
        first = replace(self, states=self.states[:members])
        moved = first.map(lambda t: t.detach().to(device, copy=True))
        for name, parameter in self.module.named_parameters():
            for state in moved.states:
                state[name].requires_grad_(parameter.requires_grad)
        return moved

    def __call__(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        module = copy.deepcopy(self.module).train(generator is not None)
        x = x.to(next((t.dtype for t in self.tensors if t.is_floating_point()), REAL))
        pairs = zip(self.states, x.expand(len(self.states), -1, -1), strict=True)
        try:
            with nullcontext() if generator is None else _seeded(generator, x.device):
                outputs = [
                    torch.func.functional_call(module, state, (own,)) for state, own in pairs
                ]
            return torch.stack(outputs).reshape(len(outputs), x.shape[-2]).to(REAL)
        except (RuntimeError, TypeError) as error:
            raise FormulaError(
                f"net={self.name} must turn each row of {x.shape[-1]} inputs into a number: {error}"
            ) from None


# A call takes rows for all members or for each, and gives (members, rows). It is in training if it
# has a generator to draw from.
Ensemble = Perceptrons | Modules


@contextmanager
def _seeded(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """A module's own dropout can draw only from torch's global generator, so that is borrowed."""
    seed, on_gpu = int(torch.randint(2**31, (), generator=generator)), device.type == "cuda"
    with _GLOBAL_GENERATOR, torch.random.fork_rng([device] * on_gpu):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield


@dataclass(frozen=True)
class Deep(Term):
    """One column: ``gain`` times the ensemble's mean, less its projection on the terms ``beside``.

    ``edf`` is how much better the network fits rows that it has seen than rows that it has not.
    """

    trained: ClassVar[bool] = True
    test: ClassVar[str] = ""
    label: str
    inputs: Inputs
    ensemble: Ensemble
    gain: float = 1.0
    beside: Predictor | None = None
    overlap: Tensor | None = None
    centre: float = 0.0
    edf: float = 0.0

    @property
    def penalties(self) -> Tensor:
        return torch.ones(1, 1, dtype=REAL)

    @property
    def optimism(self) -> float:
        return self.edf

    def features(self, rows: Dataset) -> Tensor:
        """The inputs with about unit variance."""
        return _features(self.inputs, rows)

    def outputs(self, rows: Dataset) -> Tensor:
        """Each member's output, (members, rows)."""
        with torch.no_grad():
            return self.gain * torch.cat(
                [self.ensemble(x) for x in self.features(rows).split(8192)], 1
            )

    def projection(self, rows: Dataset) -> Tensor | float:
        if self.beside is None or self.overlap is None:
            return self.centre
        return self.centre + self.beside.evaluate(rows, self.overlap[:, None])[:, 0]

    def columns(self, rows: Dataset) -> Columns:
        return Columns.of((self.outputs(rows).mean(0) - self.projection(rows))[:, None])


def _features(inputs: Inputs, rows: Dataset) -> Tensor:
    return inputs(rows).sub_(0.5).mul_(4)


def _perceptrons(spec: TermSpec, inputs: Inputs, setting: Setting) -> Perceptrons:
    rows, generator = setting.rows, setting.generator
    centre = real(rows.weights / rows.weights.sum()) @ _features(inputs, rows)
    embedding = Embedding.random(centre, inputs.are_numbers(rows), MEMBERS, generator)
    sizes = (embedding.gates.shape[-1], *(spec.units or UNITS))
    hidden = Perceptron.random(sizes, spec.activation or ACTIVATION, generator, (MEMBERS,))
    # Most dummies are 0, so it is the number of variables that sets the variance of a unit.
    hidden.weights[0].mul_((sizes[0] / (2 * len(spec.arguments))) ** 0.5)
    return Perceptrons(
        hidden, torch.zeros(MEMBERS, sizes[-1] + 1, 1), spec.dropout or 0.0, embedding
    )


def learn(spec: TermSpec, setting: Setting) -> list[Block]:
    """The untrained term, whose column is zero until its network has been trained."""
    rows = setting.rows
    inputs = Inputs.learn(spec.arguments, rows)
    ensemble: Ensemble
    if spec.net is None:
        ensemble = _perceptrons(spec, inputs, setting)
    else:
        module = Modules(spec.net, (), setting.context).module
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        ensemble = Modules(spec.net, (state,) * COPIES, setting.context).map(
            lambda t: t.detach().cpu().clone()
        )
    return [
        Block(Deep(spec.label, inputs, ensemble), Columns.of(torch.zeros(len(rows), 1, dtype=REAL)))
    ]


_EMBEDDING = Fields(
    Embedding, **tensors("centre", "spread", "numbers", "frequencies", "phases", "gates")
)
_NET = Derived(lambda known: known["spec"].net)
SAVED = Fields(
    Deep,
    label=KNOWN,
    inputs=INPUTS,
    ensemble=OneOf(
        perceptrons=Fields(
            Perceptrons, hidden=PERCEPTRON, output=TENSOR, dropout=PLAIN, embedding=_EMBEDDING
        ),
        module=Fields(Modules, name=_NET, states=Each(Each(TENSOR)), context=KNOWN),
    ),
    beside=PREDICTOR,
    overlap=TENSOR,
    **plain("gain", "centre", "edf"),
)
