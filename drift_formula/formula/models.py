"""The table of named models: each is a base distribution, a flow and a sign."""

from dataclasses import dataclass
from typing import Any

BASES = ("normal", "logistic", "gumbel_min", "gumbel_max")
LEARNT = ("nn", "bernstein")
FLOWS = (*LEARNT, "linear")
DISCRETE = ("ordinal", "binary")
TIES = ("efron", "breslow")


@dataclass(frozen=True)
class ModelSpec:
    """A row of the table, with the formula's options applied.

    ``outcome`` is ``real``, ``positive`` (the flow acts on the log), ``ordinal``, ``binary`` or
    ``count``. ``sign`` is -1 where effects are reported on the log-hazard scale. ``takes`` lists
    the options that the formula may give. A ``free_flow`` is smoothed only lightly. ``family``
    is the file of ``families/`` with its likelihood. The flow of a partial likelihood is ``steps``,
    or ``none`` where it cannot be estimated. ``cause`` is the event, of those in ``Causes``.
    A model that takes no scale part names its relative ``with_scale``. ``support`` has the bounds
    at which the response is censored, with an infinite one for an open end. ``title`` is its name
    under a table of models.
    """

    name: str
    base: str
    flow: str
    outcome: str
    sign: int = 1
    order: int | None = None
    units: tuple[int, ...] | None = None
    takes: tuple[str, ...] = ("base", "flow", "order", "units", "support")
    free_flow: bool = False
    family: str = "transformation"
    with_scale: str = ""
    support: tuple[float, float] | None = None
    ties: str | None = None
    cause: str | None = None
    title: str = ""

    @property
    def has_intercept(self) -> bool:
        """False where a learnt flow holds the constant."""
        return self.flow in ("", "linear") and self.sign == 1

    @property
    def takes_support(self) -> bool:
        """Whether it learns a flow of a continuous response."""
        return self.outcome in ("real", "positive") and self.flow in LEARNT

    @property
    def takes_scale(self) -> bool:
        return not self.with_scale

    @property
    def takes_precision(self) -> bool:
        """Whether the response, or its log, has a normal error with a variance of its own."""
        normal = (self.base, self.flow) == ("normal", "linear")
        return normal and self.outcome in ("real", "positive") and not self.local

    @property
    def partial(self) -> bool:
        """Whether its likelihood compares rows within sets, and so leaves their baseline out."""
        return self.flow in ("steps", "none")

    @property
    def stepwise(self) -> bool:
        """Whether its hazard is a jump at each time of an event, so that it has no density."""
        return self.flow == "steps"

    @property
    def matched(self) -> bool:
        """Whether it has no baseline at all, so that no row has a distribution of its own."""
        return self.flow == "none"

    @property
    def subdistribution(self) -> bool:
        """Whether it models one cause's incidence, and leaves the others out."""
        return "cause" in self.takes

    @property
    def transforms(self) -> bool:
        """Whether it is a transformation model, with a flow to a base distribution."""
        return self.family == "transformation"

    @property
    def additive_in(self) -> str:
        """What the location's terms add up to, where the scale is constant."""
        if not self.base:
            return "log mean"
        if self.sign < 0:
            return "log hazard"
        if self.base == "logistic" and (self.outcome in DISCRETE or not self.transforms):
            return "log odds"
        plain = (self.base, self.flow, self.outcome) == ("normal", "linear", "real")
        return "mean" if plain else "latent location"

    @property
    def sums(self) -> bool:
        """Whether its fit needs of the rows only sums, so that they may lie in partitions."""
        return not (self.partial or self.local)

    @property
    def local(self) -> bool:
        """Whether it is LoAIR, whose terms are written as linear but are not fitted so."""
        return self.name == "loair"


_STEPS: dict[str, Any] = {"base": "gumbel_min", "flow": "steps", "outcome": "positive", "sign": -1}

MODELS = {
    model.name: model
    for model in (
        ModelSpec("drift", "normal", "nn", "real", title="Transformation model"),
        ModelSpec(
            "boxcox", "normal", "bernstein", "real", title="Box-Cox type transformation model"
        ),
        ModelSpec(
            "colr", "logistic", "bernstein", "real", title="Continuous outcome logistic regression"
        ),
        ModelSpec("normal", "normal", "linear", "real", title="Normal regression"),
        ModelSpec(
            "cox",
            "gumbel_min",
            "bernstein",
            "positive",
            -1,
            takes=("flow", "order", "units", "support"),
            free_flow=True,
            title="Cox regression with a smooth baseline",
        ),
        ModelSpec(
            "coxph",
            **_STEPS,
            takes=("ties",),
            family="proportional_hazards",
            ties="efron",
            title="Cox regression",
        ),
        ModelSpec(
            "finegray",
            **_STEPS,
            takes=("cause",),
            family="fine_gray",
            ties="breslow",
            title="Fine-Gray regression",
        ),
        ModelSpec("weibull", "gumbel_min", "linear", "positive", title="Weibull regression"),
        ModelSpec("lognormal", "normal", "linear", "positive", title="Log-normal regression"),
        ModelSpec("loglogistic", "logistic", "linear", "positive", title="Log-logistic regression"),
        ModelSpec(
            "polr",
            "logistic",
            "thresholds",
            "ordinal",
            takes=("base",),
            title="Ordinal logistic regression",
        ),
        ModelSpec(
            "logit", "logistic", "linear", "binary", takes=("base",), title="Logistic regression"
        ),
        ModelSpec(
            "probit", "normal", "linear", "binary", takes=("base",), title="Probit regression"
        ),
        ModelSpec(
            "clogit",
            "logistic",
            "none",
            "binary",
            takes=(),
            family="matched_sets",
            title="PredictiveDistribution logistic regression",
        ),
        ModelSpec("count", "logistic", "nn", "count", title="Count transformation model"),
        ModelSpec(
            "poisson",
            "",
            "",
            "count",
            takes=(),
            family="poisson",
            with_scale="negbin",
            title="Poisson regression",
        ),
        ModelSpec(
            "negbin",
            "",
            "",
            "count",
            takes=(),
            family="negative_binomial",
            title="Negative binomial regression",
        ),
        ModelSpec(
            "loair", "normal", "linear", "real", takes=(), title="Locally adaptive regression"
        ),
    )
}
