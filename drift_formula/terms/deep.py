"""``deep(...)``: an ensemble of neural networks of several covariates."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from drift_formula.data.columns import name_rows
from drift_formula.data.dataset import Arrays, Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import REAL
from drift_formula.exceptions import DataError
from drift_formula.flows.flow import QUANTILE_SCALE
from drift_formula.formula.expressions import display
from drift_formula.formula.spec import TermSpec
from drift_formula.formula.spelling import listing
from drift_formula.limits import MAX_BUILTIN_ARRAY
from drift_formula.storage.forms import (
    KNOWN,
    PLAIN,
    TENSOR,
    UNSAVED,
    Derived,
    Each,
    Fields,
    Form,
    OneOf,
    plain,
    tensors,
)
from drift_formula.terms.inputs import NetworkInputs, RawInputs, ScaledInputs
from drift_formula.terms.networks import Embedding, ModuleMismatchError, Modules, Perceptrons
from drift_formula.terms.predictor import Predictor
from drift_formula.terms.saved_terms import PERCEPTRON, PREDICTOR
from drift_formula.terms.term import Block, Term, TermContext

# The ensemble sizes of the built-in network and of the user's module. Each member holds out one
# fold of the data. Built-in members train together at little more than the cost of one, whereas
# copies of a module train one after another.
MEMBERS, COPIES = 10, 5
UNITS = (48, 48)
ACTIVATION = "silu"

# An ensemble is called with inputs for all members or for each, and returns a tensor of shape
# (members, rows, outputs). It is in training mode if it is given a random generator.
Ensemble = Perceptrons | Modules


@dataclass(frozen=True)
class Controls:
    """Control variates that make the score Neyman-orthogonal, in the form used for new data.

    In the fit they are computed from the training values of the other terms. For new data they are
    replaced by their regression on the network and the other terms: ``loadings`` times the
    network's output, minus ``centres``, minus the other terms with the coefficients ``overlap``.
    """

    loadings: Tensor
    centres: Tensor
    overlap: Tensor


@dataclass(frozen=True)
class CrossFit:
    """What cross-fitting found for each training row, which the correction of averages needs.

    Attributes
    ----------
    folds : Tensor
        The share of each row's weight that each member was trained without, as (rows, members).
    controls, controlled
        The control columns, and the label of the term to which each belongs.
    """

    folds: Tensor
    controls: Tensor
    controlled: tuple[str, ...] = ()


@dataclass(frozen=True)
class Deep(Term):
    """A network term, whose columns are the network's output and then any ``controls``.

    The first column is ``gain`` times the ensemble mean, minus ``centre``, minus the effects that
    are attributed to the terms ``beside`` it, whose coefficients are ``overlap``. ``edf`` is the
    network's effective degrees of freedom, estimated from how much better it fits its training data
    than held-out data.

    Given the positions of the ``training_rows`` in their table, it must be evaluated on those rows,
    and gives each the output of the member that never saw it.
    """

    trained: ClassVar[bool] = True
    test: ClassVar[str] = ""
    label: str
    inputs: NetworkInputs
    ensemble: Ensemble
    gain: float = 1.0
    beside: Predictor | None = None
    overlap: Tensor | None = None
    centre: float = 0.0
    edf: float = 0.0
    controls: Controls | None = None
    cross_fit: CrossFit | None = None
    training_rows: np.ndarray | None = None

    @property
    def penalties(self) -> Tensor:
        """A ridge on the first column only: shrinking the controls would bring back the bias."""
        return torch.eye(1, 1 + (len(self.controls.loadings) if self.controls else 0), dtype=REAL)

    @property
    def optimism(self) -> float:
        return self.edf

    @torch.no_grad()
    def outputs(self, rows: Dataset) -> Tensor:
        """Return each member's output, with the shape (members, rows)."""
        features = self.inputs(rows)
        outputs = torch.empty(self.ensemble.members, len(rows), dtype=REAL)
        # The built-in members are evaluated together, and a module's one after another.
        copies = self.ensemble.members if isinstance(self.ensemble, Perceptrons) else 1
        try:
            for some in features.chunks(torch.arange(len(rows)), copies):
                outputs[:, some] = self.ensemble(features[some])[..., 0]
        except ModuleMismatchError as error:
            raise self._module_error(
                rows, torch.ones(len(rows), dtype=torch.bool), str(error)
            ) from None
        if not (finite := outputs.isfinite().all(0)).all() and isinstance(self.ensemble, Modules):
            raise self._module_error(rows, ~finite, "returned NaN or infinity.")
        return self.gain * outputs

    def without_rows(self) -> "Deep":
        return replace(self, cross_fit=None)

    @torch.no_grad()
    def _output(self, rows: Dataset) -> Tensor:
        if self.training_rows is None or self.cross_fit is None:
            return self.outputs(rows).mean(0)
        folds = self.cross_fit.folds[self.training_rows.searchsorted(rows.kept)].T.to(REAL)
        held_out = (folds == 0).byte().argsort(dim=1, stable=True)[:, : (folds > 0).sum(1).max()]
        features, total = self.inputs(rows), torch.zeros(len(rows), dtype=REAL)
        for some in features.chunks(held_out):
            found = self.ensemble(features[some])[..., 0] * folds.gather(1, some)
            total.index_add_(0, some.flatten(), found.flatten())
        return self.gain * total

    def training_controls(self, rows: Dataset, labels: Collection[str]) -> Tensor:
        """Return the controls of these terms: those of `training_rows`, or else their means."""
        assert self.cross_fit is not None
        chosen = torch.tensor([x in labels for x in self.cross_fit.controlled], dtype=torch.bool)
        controls = self.cross_fit.controls[:, chosen].to(REAL)
        if self.training_rows is None:
            return controls.mean(0).repeat(len(rows), 1)
        return controls[self.training_rows.searchsorted(rows.kept)]

    def _module_error(self, rows: Dataset, marked: Tensor, problem: str) -> DataError:
        names = listing([display(name) for name in self.inputs.arguments], 8)
        where = name_rows(rows.index, rows.kept[marked.numpy()])
        return DataError(f"For {names} in {where}, the module of {self.label} {problem}")

    def columns_given(self, rows: Dataset, beside: Callable[[Predictor, Tensor], Tensor]) -> Tensor:
        """Return the columns, where ``beside(terms, coefficients)`` evaluates the other terms."""
        output = self._output(rows)[:, None]
        values = output - self.centre
        if self.beside is None or self.overlap is None:
            return values
        overlap = self.overlap[:, None]
        if (controls := self.controls) is not None:
            values = torch.cat([values, output * controls.loadings - controls.centres], 1)
            overlap = torch.cat([overlap, controls.overlap], 1)
        return values - beside(self.beside, overlap)

    def columns(self, rows: Dataset) -> Columns:
        return Columns.of(self.columns_given(rows, lambda terms, at: terms.evaluate(rows, at)))


def cross_fitted(term: Term, rows: Dataset) -> Term:
    """Return the term, in which a training row gets the output of a network that never saw it."""
    return replace(term, training_rows=rows.kept) if isinstance(term, Deep) else term


def array_size(arguments: tuple[str, ...], rows: Dataset) -> int:
    """Return the total number of array elements per row among these arguments."""
    values = (rows.variables[name] for name in arguments)
    return sum(each.size for each in values if isinstance(each, Arrays))


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    """Return the untrained term, whose column is zero until its network has been trained."""
    rows = setting.rows
    if spec.net is not None:
        raw = RawInputs.learn(spec.network_inputs, rows)
        term = Deep(spec.label, raw, Modules.copies(spec.net, setting.context, raw.shape, COPIES))
        term.outputs(rows.take(slice(2)))  # raises for an unsuitable module before any training
    else:
        if (size := array_size(spec.network_inputs, rows)) > MAX_BUILTIN_ARRAY:
            raise DataError(
                f"The arrays of {spec.label} have {size:,} numbers in every row, and the limit of "
                f"the built-in network is {MAX_BUILTIN_ARRAY:,}. Pass a module of your own as "
                "net=, such as a convolutional network for images."
            )
        scaled = ScaledInputs.learn(spec.network_inputs, rows)
        ensemble = Perceptrons.random(
            scaled,
            rows,
            setting.generator,
            members=MEMBERS,
            units=spec.units or UNITS,
            activation=spec.activation or ACTIVATION,
            dropout=spec.dropout or 0.0,
        )
        term = Deep(spec.label, scaled, ensemble)
    return [Block(term, Columns.of(torch.zeros(len(rows), 1, dtype=REAL)))]


def scaled_inputs(arguments: Form) -> Fields:
    """Return the saved form of the inputs of a built-in network, given that of their names."""
    scales = Each(QUANTILE_SCALE).at("quantile_scales")
    others = plain("gaps", "lines", "arrays", "array_gaps")
    return Fields(ScaledInputs, arguments=arguments, spacings=scales, **others)


_NAMES = Derived(lambda known: known["spec"].network_inputs)
_EMBEDDING = Fields(
    Embedding, **tensors("centre", "spread", "numbers", "frequencies", "phases", "gates")
)
PERCEPTRONS = Fields(
    Perceptrons, hidden=PERCEPTRON, output=TENSOR, dropout=PLAIN, embedding=_EMBEDDING
)
_INPUTS = OneOf(
    "form",
    scaled=scaled_inputs(_NAMES),
    raw=Fields(RawInputs, arguments=_NAMES, **plain("means", "gaps", "shape")),
)
_MODULES = Fields(
    Modules,
    name=Derived(lambda known: known["spec"].net),
    states=Each(Each(TENSOR)),
    context=KNOWN,
    shape=PLAIN,
    outputs=Derived(lambda _: 1),
)
SAVED = Fields(
    Deep,
    label=KNOWN,
    inputs=_INPUTS,
    ensemble=OneOf(perceptrons=PERCEPTRONS, module=_MODULES),
    beside=PREDICTOR,
    overlap=TENSOR,
    **plain("gain", "centre", "edf"),
    controls=Fields(Controls, **tensors("loadings", "centres", "overlap")),
    cross_fit=Fields(CrossFit, **tensors("folds", "controls"), controlled=PLAIN),
    training_rows=UNSAVED,
)
