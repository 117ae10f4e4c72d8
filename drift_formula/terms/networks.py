"""The ensembles of ``deep``: the built-in perceptrons, or copies of the user's torch module."""

import copy
import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from drift_formula.data.dataset import Dataset
from drift_formula.engine.device import REAL, real
from drift_formula.engine.neural_network import Perceptron, affine
from drift_formula.exceptions import FormulaError
from drift_formula.terms.inputs import InputMatrix, ScaledInputs

WAVES = 4  # Fourier features per numeric input
FREQUENCY = 6.0  # the standard deviation of their initial frequencies: about 4 cycles per range
GATE_RATE = 4.0  # the learning rate of a gate, relative to that of a weight
# The initial gate of a quantile position and its Fourier features. At 1, a small noisy sample is
# overfitted before its trend is found.
INITIAL_GATE = 0.5
ARRAY_VARIANCE = 2.0  # the total variance of an array's elements, so it counts as two inputs


@dataclass(frozen=True)
class Embedding:
    """The input layer: standardisation, learnt Fourier features, and a learnt gate per column.

    A perceptron learns low frequencies long before high ones, which the Fourier features offset,
    and the gates let it ignore inputs. ``numbers`` has the input column of each Fourier feature.
    The trained tensors have the ensemble member on their first axis.
    """

    centre: Tensor
    spread: Tensor
    numbers: Tensor
    frequencies: Tensor
    phases: Tensor
    gates: Tensor

    @classmethod
    def random(
        cls,
        features: InputMatrix,
        roles: list[str],
        moments: tuple[Tensor, Tensor],
        members: int,
        waves: int,
        generator: torch.Generator,
    ) -> "Embedding":
        """Return an untrained layer, given each column's mean and variance in ``moments``.

        A dummy is halved, so that a factor has about the variance of a numeric input. The elements
        of an array share one scale, which preserves the distances between images or embeddings.
        """
        centre, variances = moments
        spreads = [
            math.sqrt(float(block_variances.sum()) / min(ARRAY_VARIANCE, len(block_variances)))
            or 1.0
            if role == "array"
            else 1.0 + (role == "dummies")
            for role, block_variances in zip(roles, variances.split(features.widths), strict=True)
        ]
        positions = features.by_column([role == "position" for role in roles])
        numbers = positions.nonzero()[:, 0].repeat(waves)
        frequencies = FREQUENCY * torch.randn(members, 1, len(numbers), generator=generator)
        phases = math.tau * torch.rand(frequencies.shape, generator=generator)
        damped = torch.cat([positions, torch.ones(len(numbers), dtype=torch.bool)])
        gates = (damped * (INITIAL_GATE - 1) / GATE_RATE).repeat(members, 1, 1)
        spread = features.by_column(spreads)
        return cls(centre.float(), spread.float(), numbers, frequencies, phases, gates)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return self.frequencies, self.phases, self.gates

    @property
    def gate_values(self) -> Tensor:
        """The factor by which each gate multiplies its column."""
        return 1 + GATE_RATE * self.gates

    def map(self, function: Callable[[Tensor], Tensor]) -> "Embedding":
        frequencies, phases, gates = map(function, self.tensors)
        fixed = {x: getattr(self, x).to(gates.device) for x in ("centre", "spread", "numbers")}
        return replace(self, frequencies=frequencies, phases=phases, gates=gates, **fixed)

    def __call__(self, x: Tensor) -> Tensor:
        """Return the standardised columns and their Fourier features, before the gates."""
        x = (x.to(self.centre.dtype) - self.centre) / self.spread
        if not len(self.numbers):
            return x
        waves = torch.addcmul(self.phases, x[..., self.numbers], self.frequencies).cos()
        return torch.cat([x.expand(len(waves), -1, -1), waves], 2)


# The group-lasso weights, relative to that of a linear input or a dummy. A quantile position and
# its Fourier features can fit noise in more ways than a line can, and an array in more still.
FLEXIBLE_COST, ARRAY_COST = 2.0, 4.0
# The norm of an input's weights beyond which the penalty flattens, so that an input that clearly
# matters is hardly shrunk.
PENALTY_KNEE = 0.3


@dataclass(frozen=True)
class Perceptrons:
    """An ensemble of networks of one architecture. Each tensor's first axis is the member.

    ``embedding`` is None only in networks from older files, which read their inputs directly.
    """

    hidden: Perceptron
    output: Tensor
    dropout: float
    embedding: Embedding | None = None

    @classmethod
    def random(
        cls,
        inputs: ScaledInputs,
        rows: Dataset,
        generator: torch.Generator,
        *,
        members: int,
        units: tuple[int, ...],
        activation: str,
        dropout: float = 0.0,
        outputs: int = 1,
        waves: int = WAVES,
    ) -> "Perceptrons":
        """Return untrained networks, whose outputs are all zero."""
        features = inputs(rows)
        moments = features.moments(real(rows.weights / rows.weights.sum()))
        embedding = Embedding.random(features, inputs.roles(), moments, members, waves, generator)
        sizes = (embedding.gates.shape[-1], *units)
        hidden = Perceptron.random(sizes, activation, generator, (members,))
        # Most dummies are 0, so it is the number of variables that sets the variance of a unit.
        variables = len(inputs.arguments) + (ARRAY_VARIANCE - 1) * len(inputs.arrays or ())
        hidden.weights[0].mul_((sizes[0] / (2 * variables)) ** 0.5)
        return cls(hidden, torch.zeros(members, sizes[-1] + 1, outputs), dropout, embedding)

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
        """Return a copy of the first ``members`` networks that requires gradients."""
        return self.map(lambda t: t[:members].detach().to(device, copy=True).requires_grad_())

    def widened(self, outputs: int, example: Tensor) -> "Perceptrons":
        """Return the untrained networks with this many outputs."""
        return replace(self, output=self.output.repeat(1, 1, outputs))

    def narrowed(self, wide: "Perceptrons", weights: Tensor) -> "Perceptrons":
        """Return networks like these, whose output is a weighted sum of those of ``wide``."""
        return replace(wide, output=wide.output.detach() @ weights.to(wide.output)[:, None])

    def _first_weights(self) -> Tensor:
        """Return the first layer's weights times the gates: cheaper than gating the inputs."""
        weights = self.hidden.weights[0]
        return weights * self.embedding.gate_values.mT if self.embedding else weights

    def __call__(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        hidden = replace(self.hidden, weights=(self._first_weights(), *self.hidden.weights[1:]))
        last = hidden(self.embedding(x) if self.embedding else x, self.dropout, generator)
        return affine(last, self.output[:, 1:], self.output[:, :1]).to(REAL)

    def input_penalty(self, features: InputMatrix, roles: list[str]) -> Callable[[], Tensor]:
        """Return a function that computes a concave group-lasso penalty, summed over members.

        The penalty removes inputs that do not help. A group is the first-layer weights of one
        column, or of all the elements of an array.
        """
        assert self.embedding is not None
        embedding, weights = self.embedding, self.hidden.weights[0]
        sizes, costs = list[int](), list[float]()
        for role, width in zip(roles, features.widths, strict=True):
            sizes += [width] if role == "array" else [1] * width
            costs += {"array": [ARRAY_COST], "position": [FLEXIBLE_COST]}.get(role, [1.0] * width)
        waves = len(embedding.numbers)
        groups = torch.repeat_interleave(torch.tensor(sizes + [1] * waves)).to(weights.device)
        cost = torch.tensor(costs + [FLEXIBLE_COST] * waves).to(weights.device)

        def penalty() -> Tensor:
            squares = weights.square().sum(2) * embedding.gate_values[:, 0].square()
            totals = squares.new_full((self.members, len(cost)), 1e-12)
            norms = totals.index_add(1, groups, squares).sqrt()
            return PENALTY_KNEE * ((norms / PENALTY_KNEE).log1p() @ cost).sum()

        return penalty


_GLOBAL_GENERATOR = threading.Lock()


class ModuleMismatchError(Exception):
    """The module does not take these inputs, or does not give one number for each row."""


@dataclass(frozen=True)
class Modules:
    """An ensemble whose members are state dicts of one module, which is itself never changed.

    The module gets each row's inputs in this ``shape``, or else as a vector. If ``outputs`` is
    above 1, the states give its last linear layer that many outputs instead of one.
    """

    name: str
    states: tuple[dict[str, Tensor], ...]
    context: Mapping[str, Any] | None
    shape: tuple[int, ...] | None = None
    outputs: int = 1

    @classmethod
    def copies(
        cls, name: str, context: Mapping[str, Any] | None, shape: tuple[int, ...] | None, count: int
    ) -> "Modules":
        module = cls(name, (), context).module
        if any(map(nn.parameter.is_lazy, module.parameters())):
            raise FormulaError(
                f"net={name} has lazy layers, whose sizes are not known yet. Call it once on a "
                "batch of your inputs first."
            )
        state = dict(module.named_parameters()) | dict(module.named_buffers())
        return cls(name, (state,) * count, context, shape).map(lambda t: t.detach().cpu().clone())

    @property
    def module(self) -> nn.Module:
        module = (self.context or {}).get(self.name)
        if not isinstance(module, nn.Module):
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

    @property
    def partly_frozen(self) -> bool:
        return not all(parameter.requires_grad for parameter in self.module.parameters())

    def trainable(self, device: torch.device, members: int | None = None) -> "Modules":
        """Return a copy of the first members for training. Frozen weights stay frozen."""
        first = replace(self, states=self.states[:members])
        moved = first.map(lambda t: t.detach().to(device, copy=True))
        for name, parameter in self.module.named_parameters():
            for state in moved.states:
                state[name].requires_grad_(parameter.requires_grad)
        return moved

    def with_head(self, weights: Callable[[int], Tensor], example: Tensor) -> "Modules | None":
        """Return a copy whose last layer has the weights ``weights(number of its inputs)``.

        Returns None if that layer is not linear, or if the module cannot return several outputs.
        """
        leaves = [each for each in self.module.named_modules() if not [*each[1].children()]]
        path, last = next((e for e in leaves[::-1] if not isinstance(e[1], nn.Flatten)), leaves[0])
        if not (isinstance(last, nn.Linear) and last.out_features == 1):
            return None
        weight, old = weights(last.in_features), dict(last.named_parameters(prefix=path))
        new = weight, weight.new_zeros(len(weight))
        head = {name: t.to(old[name].dtype) for name, t in zip(old, new, strict=False)}
        # The new head is trained even where the user froze the old one.
        module = _copy_sharing_tensors(self.module, unshared=old.values())
        module.get_submodule(path).requires_grad_()
        states = tuple(state | head for state in self.states)
        found = replace(self, states=states, context={self.name: module}, outputs=len(weight))
        try:
            found(example)
        except ModuleMismatchError:
            return None
        return found

    def widened(self, outputs: int, example: Tensor) -> "Modules":
        """Return the modules with this many outputs, which all start at 0."""
        if (found := self.with_head(lambda width: torch.zeros(outputs, width), example)) is None:
            raise FormulaError(
                f"net={self.name} must end with nn.Linear(..., 1), which is given an output for "
                "each class."
            )
        return found

    def narrowed(self, wide: "Modules", weights: Tensor) -> "Modules":
        """Return modules like these, whose output is a weighted sum of those of ``wide``."""
        head = [name for name, t in self.states[0].items() if t.shape != wide.states[0][name].shape]
        states = (
            s | {x: weights.to(s[x])[None] @ s[x].detach() for x in head} for s in wide.states
        )
        return replace(self, states=tuple(states))

    def hidden_units(self, example: Tensor) -> Callable[[Tensor], Tensor]:
        """Return a function that computes the inputs of all members' last layers, by row."""
        opened = self.with_head(torch.eye, example) or self
        return lambda x: opened(x).transpose(0, 1).flatten(1)

    def __call__(self, x: Tensor, generator: torch.Generator | None = None) -> Tensor:
        module, rows = _copy_sharing_tensors(self.module), x.shape[-2]
        _set_mode(module, training=generator is not None)
        x = x.to(self._input_dtype(module)).expand(self.members, -1, -1)
        batches = x if self.shape is None else x.unflatten(2, self.shape)
        try:
            with nullcontext() if generator is None else _seeded(generator, x.device):
                # A module may overwrite its input, as an in-place activation does.
                outputs = [
                    torch.func.functional_call(module, state, (batch.clone(),))
                    for state, batch in zip(self.states, batches, strict=True)
                ]
        except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
            raise ModuleMismatchError(
                f"cannot take a batch of the shape {tuple(batches.shape[1:])}: {error}"
            ) from None
        first = outputs[0]
        if not isinstance(first, Tensor) or first.numel() != rows * self.outputs:
            got = tuple(first.shape) if isinstance(first, Tensor) else f"a {type(first).__name__}"
            raise ModuleMismatchError(
                f"must return one number for each row, but for a batch of the shape "
                f"{tuple(batches.shape[1:])} it returned {got}. End it with nn.Linear(..., 1)."
            )
        return torch.stack(outputs).reshape(self.members, rows, self.outputs).to(REAL)

    def _input_dtype(self, module: nn.Module) -> torch.dtype:
        """Return the dtype of the weights, or int64 if the first layer is a token embedding."""
        first = next((m for m in module.modules() if [*m.parameters(recurse=False)]), None)
        if self.shape is not None and isinstance(first, nn.Embedding | nn.EmbeddingBag):
            return torch.int64
        return next((t.dtype for t in self.tensors if t.is_floating_point()), REAL)


def _copy_sharing_tensors(module: nn.Module, unshared: Iterable[Tensor] = ()) -> nn.Module:
    """Return a deep copy of the module that shares its tensors, except those in ``unshared``."""
    private = set(map(id, unshared))
    plain = (value for part in module.modules() for value in vars(part).values())
    tensors = *module.parameters(), *module.buffers(), *filter(torch.is_tensor, plain)
    return copy.deepcopy(module, {id(t): t for t in tensors if id(t) not in private})


def _set_mode(module: nn.Module, training: bool) -> None:
    """Set training mode. Frozen layers stay in evaluation mode, to keep their batch statistics."""
    module.train(training)
    for part in module.modules() if training else ():
        trained = [parameter.requires_grad for parameter in part.parameters()]
        if trained and not any(trained):
            part.eval()


@contextmanager
def _seeded(generator: torch.Generator, device: torch.device) -> Iterator[None]:
    """Seed torch's global generator, which a module's dropout uses, and restore it afterwards."""
    seed, on_gpu = int(torch.randint(2**31, (), generator=generator)), device.type == "cuda"
    with _GLOBAL_GENERATOR, torch.random.fork_rng([device] if on_gpu else []):
        torch.default_generator.manual_seed(seed)
        if on_gpu:
            torch.cuda.default_generators[device.index].manual_seed(seed)
        yield
