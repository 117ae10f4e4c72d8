"""The table of terms. No other module tests a term's name."""

from dataclasses import dataclass
from typing import Literal

Counterpart = Literal[
    "smooth", "additive", "random", "ridge", "shift", "factors", "constant", "omitted"
]


@dataclass(frozen=True)
class TermKind:
    """What every layer needs to know of a kind of term, apart from how its columns are made.

    ``module`` is the file of ``terms/`` whose ``learn`` builds it from the training rows. It is
    called with ``count`` arguments (None for any number) and these ``options``, as in ``usage``.
    It ``enters`` its part as columns with coefficients, as an offset, or through the flow.

    It ``reads`` its variables as ``numbers``; as ``indicators``, which are numbers or factors of
    two levels; as ``levels``, whatever they hold; as ``either``; or as a ``series``, of which a row
    sees only the past. Its ``view`` is a ``grid`` across its columns, a ``profile`` along each in
    turn, or a coefficient for each of its ``steps`` back. ``counterpart`` is the method of
    ``compare/counterparts.py`` that stands in for it in a classical model, and ``nature`` is what
    a table of models calls it.

    A ``curve`` is one variable's whole smooth main effect, to which surfaces beside it give way.
    The levels of a ``random`` term are draws from one distribution, so a new one can be predicted.
    A term that ``varies`` is what its variable's linear effect gains or loses along the response.
    A search has no columns of its own, and ``finds`` terms of another kind.
    One that ``sums`` needs of the rows only a sample and sums, so they may lie in partitions.
    One that ``takes_arrays`` also reads columns that hold an array in each row.
    """

    name: str
    module: str = ""
    usage: str = ""
    count: int | None = 1
    options: tuple[str, ...] = ()
    enters: Literal["columns", "offset", "flow"] = "columns"
    reads: Literal["numbers", "indicators", "levels", "either", "series"] = "indicators"
    view: Literal["grid", "profile", "steps"] | None = "grid"
    counterpart: Counterpart = "smooth"
    nature: str = "smooth"
    curve: bool = False
    random: bool = False
    varies: bool = False
    finds: str = ""
    sums: bool = False
    takes_arrays: bool = False

    @property
    def groups(self) -> bool:
        """Whether its arguments are always factors."""
        return self.reads == "levels"

    @property
    def lagged(self) -> bool:
        """Whether it reads earlier rows, and nothing of the row itself."""
        return self.reads == "series"

    @property
    def stratifies(self) -> bool:
        """Whether each combination of its levels has a flow of its own."""
        return self.groups and self.enters == "flow"


# Whatever formulaic encodes. It is written without a call, so it is not among the KINDS.
LINEAR = TermKind("linear", "linear", count=None, reads="either", sums=True)
# Nor is a factor whose levels are shrunk, which only a dot gives.
SHRUNK = TermKind("shrunk", "shrunk", reads="levels", counterpart="random", nature="shrunk levels")

_NEURAL = ("period", "by", "units", "activation")
_SPLINE = ("k", "period", "by")

KINDS = {
    kind.name: kind
    for kind in (
        TermKind(
            "nb",
            "neural",
            "nb(x), or nb2(x, z) for two",
            1,
            (*_NEURAL, "shape"),
            curve=True,
            sums=True,
        ),
        TermKind("nb2", "neural", "nb2(x, z)", 2, (*_NEURAL, "tensor"), sums=True),
        TermKind(
            "s",
            "spline",
            "s(x, k=10), or te(x, z) for two",
            1,
            (*_SPLINE, "shape"),
            curve=True,
            sums=True,
        ),
        TermKind("te", "spline", "te(x, z)", 2, _SPLINE, sums=True),
        TermKind(
            "re",
            "random_effects",
            "re(g)",
            reads="levels",
            counterpart="random",
            nature="random effect",
            random=True,
        ),
        TermKind(
            "pair",
            "pair",
            "pair(a, b)",
            2,
            reads="either",
            counterpart="omitted",
            nature="interaction",
        ),
        TermKind(
            "interactions",
            "interactions",
            "interactions(10)",
            reads="either",
            view=None,
            counterpart="omitted",
            finds="pair",
        ),
        TermKind(
            "deep",
            "deep",
            "deep(x1, x2)",
            None,
            ("units", "activation", "dropout", "net"),
            reads="either",
            view="profile",
            counterpart="additive",
            nature="network",
            takes_arrays=True,
        ),
        TermKind(
            "lags", "lags", "lags(x, 24)", 2, reads="series", view="steps", counterpart="ridge"
        ),
        TermKind(
            "varying",
            "varying",
            "varying(x)",
            reads="either",
            view=None,
            counterpart="constant",
            varies=True,
        ),
        TermKind(
            "offset",
            usage="offset(log(n))",
            enters="offset",
            reads="numbers",
            view=None,
            counterpart="shift",
            sums=True,
        ),
        TermKind(
            "strata",
            "strata",
            "strata(g)",
            None,
            enters="flow",
            reads="levels",
            view=None,
            counterpart="factors",
            sums=True,
        ),
        TermKind(
            "joint",
            "joint",
            "joint(x1, x2)",
            None,
            enters="flow",
            reads="either",
            view=None,
            counterpart="additive",
        ),
    )
}


ALL_KINDS = {LINEAR.name: LINEAR, SHRUNK.name: SHRUNK, **KINDS}


def kind_named(name: str) -> TermKind:
    """The row of a term, linear or not."""
    return ALL_KINDS[name]
