"""The table of terms. Other modules read its fields, and never test a term's name."""

from dataclasses import dataclass
from typing import Literal

Counterpart = Literal[
    "smooth",
    "additive",
    "random",
    "ridge",
    "offset",
    "stratum_intercepts",
    "constant_effect",
    "omitted",
]


@dataclass(frozen=True)
class TermKind:
    """The properties of one kind of term. Its basis is built in ``terms/``.

    Attributes
    ----------
    module : str
        The module of ``terms/`` whose ``learn`` builds the term from the training rows.
    usage : str
        An example call, for error messages.
    count : int or None
        The number of arguments, or None for any number.
    options : tuple of str
        The keyword arguments that it accepts.
    enters : str
        How it enters the model: as design ``columns``, as an ``offset``, through the
        transformation of the response (``flow``), or through the distribution of the
        ``residuals`` that the other terms leave.
    reads : str
        What its arguments may be: ``numbers``; ``indicators``, which are numbers or two-level
        factors; ``levels``, which treats any column as a factor; ``either`` numbers or factors; or
        a ``series``, of which each row sees only earlier values.
    view : str or None
        How its partial effect is shown: on a ``grid`` over its columns, as a ``profile`` along each
        column in turn, or as a coefficient per lag (``steps``).
    counterpart : str
        What replaces it in a classical baseline model: see ``evaluation/baselines``.
    nature : str
        What a table of models calls it.
    curve : bool
        Whether it is the smooth main effect of one variable. Surfaces in the same part then exclude
        that main effect.
    random : bool
        Whether its levels are random effects, so that a new level can be predicted.
    varies : bool
        Whether it lets a linear effect vary along the response, as a time-varying effect does.
    finds : str
        For an interaction search, which has no columns itself, the kind of term that it adds.
    sums : bool
        Whether it needs only a subsample and sums over rows, and so works on a Dask frame.
    takes_arrays : bool
        Whether it accepts columns that hold an array in each row.
    """

    name: str
    module: str = ""
    usage: str = ""
    count: int | None = 1
    options: tuple[str, ...] = ()
    enters: Literal["columns", "offset", "flow", "residuals"] = "columns"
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
        """Whether it uses only earlier rows of a time series."""
        return self.reads == "series"

    @property
    def is_network(self) -> bool:
        """Whether it is a network of any number of inputs, which may include a dot and lags."""
        return self.view == "profile" or self.enters == "residuals"

    @property
    def reshapes(self) -> bool:
        """Whether it changes the shape of the distribution, and is in no linear predictor."""
        return self.enters in ("flow", "residuals")

    @property
    def stratifies(self) -> bool:
        """Whether each combination of its levels has its own baseline."""
        return self.groups and self.enters == "flow"


# Three kinds are never written as calls, and so are not in KINDS: the linear terms that formulaic
# encodes, the ridge-penalised factors that a dot term can expand to, and the smoothly changing
# baseline that `joint` can imply.
LINEAR = TermKind("linear", "linear", count=None, reads="either", sums=True)
SHRUNK = TermKind(
    "shrunk", "shrunk", reads="levels", counterpart="random", nature="shrunk levels", sums=True
)
SMOOTH_STRATA = TermKind(
    "smooth_strata",
    "smooth_strata",
    count=None,
    enters="flow",
    reads="either",
    view=None,
    counterpart="additive",
)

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
            "lags",
            "lags",
            "lags(x, 24), or lags(x, [1, 24])",
            2,
            reads="series",
            view="steps",
            counterpart="ridge",
        ),
        TermKind(
            "varying",
            "varying",
            "varying(x)",
            reads="either",
            view=None,
            counterpart="constant_effect",
            varies=True,
        ),
        TermKind(
            "offset",
            usage="offset(log(n))",
            enters="offset",
            reads="numbers",
            view=None,
            counterpart="offset",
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
            counterpart="stratum_intercepts",
            sums=True,
        ),
        TermKind(
            "joint",
            "joint",
            "joint(x1, x2)",
            None,
            enters="residuals",
            reads="either",
            view=None,
            counterpart="additive",
        ),
    )
}


ALL_KINDS = {kind.name: kind for kind in (LINEAR, SHRUNK, SMOOTH_STRATA)} | KINDS


def kind_named(name: str) -> TermKind:
    """Return the row of the table for any kind of term, including linear terms."""
    return ALL_KINDS[name]
