"""``interactions(k)``: placeholders for the k pairwise interactions that a search selects."""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from drift_formula.data.dataset import Dataset
from drift_formula.engine.design.matrix import Columns
from drift_formula.formula.expressions import factor_source
from drift_formula.formula.spec import TermSpec
from drift_formula.terms.term import Block, Term, TermContext, unpenalised


@dataclass(frozen=True)
class PairPlaceholder(Term):
    """A placeholder with no columns, which the search replaces by a pair or removes.

    ``settled`` has the sets of variables that already share a term.
    """

    test: ClassVar[str] = ""
    label: str
    spec: TermSpec
    settled: tuple[frozenset[str], ...]

    @property
    def penalties(self) -> Tensor:
        return unpenalised(0)

    def columns(self, rows: Dataset) -> Columns:
        return Columns.zeros(len(rows), 0)


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    shown = (other.expressions for other in setting.special if other.traits.view == "grid")
    settled = (frozenset(map(factor_source, x)) for x in (*setting.straight, *shown) if len(x) > 1)
    return [PairPlaceholder(spec.label, spec, tuple(settled)).on(setting.rows)] * (spec.most or 0)
