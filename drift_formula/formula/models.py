"""The table of named models, with the parameters of each and the data that it accepts."""

from dataclasses import dataclass
from typing import Any

from drift_formula.distributions.beta import Beta
from drift_formula.distributions.beta_binomial import BetaBinomial
from drift_formula.distributions.binomial import Binomial
from drift_formula.distributions.extreme_value import ExtremeValue
from drift_formula.distributions.gamma import Gamma
from drift_formula.distributions.negative_binomial import NegativeBinomial
from drift_formula.distributions.parameters import (
    HURDLE,
    LOCATION,
    LOG,
    SCALE,
    ZERO,
    Parameter,
    fixed_scale,
)
from drift_formula.distributions.parametric import ParametricDistribution
from drift_formula.distributions.poisson import Poisson
from drift_formula.distributions.quasi import QuasiBinomial, QuasiPoisson
from drift_formula.distributions.student import Student
from drift_formula.distributions.tweedie import Tweedie

BASES = ("normal", "logistic", "gumbel_min", "gumbel_max")
LEARNT = ("nn", "bernstein")
FLOWS = (*LEARNT, "linear")
DISCRETE = ("ordinal", "binary", "nominal")
TIES = ("efron", "breslow")
ZEROS = {"inflated": ZERO, "hurdle": HURDLE}


@dataclass(frozen=True)
class Accepts:
    """The data that a model can be fitted to.

    Attributes
    ----------
    censoring : bool
        ``Surv``, ``Interval`` and ``Causes`` responses.
    any_times : bool
        Times that are zero, negative or all equal, because only their order matters.
    time_zero : bool
        Events at time zero, which are read as left-censored.
    zeros_apart : bool
        Zeros that are modelled apart from the positive values, as by a hurdle.
    calendar_times : bool
        Dates as entry and exit times, because the origin of time hardly matters.
    equal_counts : bool
        A response that is the same in every row, from which a rate can still be estimated.
    trials : bool
        A ``Binomial(successes, trials)`` response.
    fractions : bool
        Successes and trials that are not whole numbers.
    one_cause : bool
        The option ``cause=``, which chooses the one cause whose incidence is modelled.
    weight_types : tuple of str
    missing_values : bool
        The option ``missing="keep"``.
    many_strata : bool
        Any number of strata, because they have no coefficients.
    new_strata : bool
        Strata at prediction that the fit did not see, because none has a baseline.
    partitions_refusal : str
        Why it cannot be fitted to a Dask frame, or empty if it can.
    """

    censoring: bool
    any_times: bool
    time_zero: bool
    zeros_apart: bool
    calendar_times: bool
    equal_counts: bool
    trials: bool
    fractions: bool
    one_cause: bool
    weight_types: tuple[str, ...]
    missing_values: bool
    many_strata: bool
    new_strata: bool
    partitions_refusal: str


@dataclass(frozen=True)
class ModelSpec:
    """A row of the table of models, with the options of the formula applied.

    Outside ``formula/`` and ``families/``, code reads only the name, the title, the kind of
    response, `parameters`, `accepts` and `additive_in`, and asks the family everything else.

    Attributes
    ----------
    outcome : str
        The kind of response: ``real``, ``positive``, ``count``, ``binary``, ``ordinal``, or
        ``nominal`` for unordered classes.
    family : str
        The key of its class in ``families/catalogue.py``.
    base, flow : str
        The standard distribution and the transformation of a transformation model. The flow of a
        partial likelihood is ``steps``, or ``none`` where no baseline can be estimated.
    sign : int
        -1 where a positive effect raises the hazard, and so lowers the response.
    takes : tuple of str
        The options that the formula may give.
    free_flow : bool
        Whether the transformation is smoothed only lightly.
    support : pair of float, optional
        The bounds at which the response is censored, with an infinite one for an open end.
    cause : str, optional
        The event of interest, among those of ``Causes``.
    power : float, optional
        The power of ``tweedie``, if it is not estimated.
    method : str
        ``drift``, or ``loair`` for the model whose coefficients a network adapts to each row.
    """

    name: str
    title: str
    outcome: str
    family: str = "transformation"
    base: str = ""
    flow: str = ""
    distribution: ParametricDistribution | None = None
    sign: int = 1
    takes: tuple[str, ...] = ()
    free_flow: bool = False
    method: str = "drift"
    order: int | None = None
    units: tuple[int, ...] | None = None
    support: tuple[float, float] | None = None
    ties: str | None = None
    cause: str | None = None
    zero: str | None = None
    power: float | None = None

    @property
    def parameters(self) -> tuple[Parameter, ...]:
        """The parameters of the response's distribution, starting with the location."""
        zero = (ZEROS[self.zero],) if self.zero else ()
        if self.distribution is not None:
            return self.distribution.parameters + zero
        if self.outcome == "nominal":
            return LOCATION, fixed_scale("its classes have no spread. For ordered levels use polr")
        if not self.partial:
            return LOCATION, SCALE, *zero
        reason = f"its baseline cancels only if all rows have one scale. Use {self.full_likelihood}"
        return LOCATION, fixed_scale(reason)

    @property
    def accepts(self) -> Accepts:
        steps, matched, loair = self.flow == "steps", self.flow == "none", self.method == "loair"
        continuous = self.outcome in ("real", "positive")
        normal = continuous and (self.base, self.flow) == ("normal", "linear")
        dispersion = self.distribution is not None and any(
            p.variance_power for p in self.parameters
        )
        weights = ["frequency"] if loair or matched else ["frequency", "sampling"]
        if (normal and not loair) or dispersion:
            weights.append("precision")
        refusal = "its likelihood compares rows" + ", unlike that of cox" * steps
        return Accepts(
            censoring=continuous and self.distribution is None and not self.zero,
            any_times=steps,
            time_zero=self.outcome == "positive"
            and self.learns_density
            and not (self.support or self.zero),
            zeros_apart=self.zero == "hurdle",
            calendar_times=self.flow not in ("", "linear"),
            equal_counts=self.outcome == "count" and self.distribution is not None,
            trials=(self.outcome == "binary" and not matched)
            or (self.distribution is not None and self.distribution.takes_trials),
            fractions=self.distribution is not None and self.distribution.takes_fractions,
            one_cause="cause" in self.takes,
            weight_types=tuple(weights),
            missing_values=not loair,
            many_strata=self.partial,
            new_strata=matched,
            partitions_refusal=(
                "it is trained on batches of rows" if loair else refusal * self.partial
            ),
        )

    @property
    def additive_in(self) -> str:
        """The quantity that the location's terms add up to, where the scale is constant."""
        if self.distribution is not None and not self.base:
            return f"{self.parameters[0].link.name} mean".removeprefix("identity ")
        if self.sign < 0:
            return "log hazard"
        if self.base == "logistic" and (self.outcome in DISCRETE or self.distribution is not None):
            return "log odds"
        if self.outcome == "nominal":
            return "log odds of each class"
        plain = (self.base, self.flow, self.outcome) == ("normal", "linear", "real")
        return "mean" if plain else "latent location"

    @property
    def canonical_link(self) -> bool:
        """Whether its score equations make the residuals of the mean orthogonal to the terms."""
        names = "normal", "logit", "poisson", "quasipoisson", "quasibinomial", "multinomial"
        changed = self.zero or self.support or self.base != MODELS.get(self.name, self).base
        return self.name in names and not changed

    @property
    def full_title(self) -> str:
        """Its name under a table of models, with any option that changes that name."""
        if self.base != MODELS[self.name].base:
            return f"Transformation model with a {self.base} base"
        endings = {None: "", "inflated": " with zero inflation", "hurdle": " with a hurdle at zero"}
        return self.title + endings[self.zero]

    @property
    def penalised(self) -> bool:
        """Whether the model has a smoothing penalty even if none of its terms has."""
        return self.flow in LEARNT

    @property
    def adapts_coefficients(self) -> bool:
        """Whether terms that are written as linear get a coefficient for each row."""
        return self.method == "loair"

    @property
    def has_intercept(self) -> bool:
        """False where a learnt transformation or a baseline hazard absorbs the intercept."""
        return self.flow in ("", "linear") and self.sign == 1

    @property
    def has_baseline_ratios(self) -> bool:
        """Whether its effects are hazard or odds ratios to a baseline that is estimated."""
        return self.base in ("logistic", "gumbel_min") and not self.has_intercept

    @property
    def has_normal_tails(self) -> bool:
        """Whether the response's tails fall as fast as a normal distribution's."""
        return (self.base, self.outcome) == ("normal", "real") and not self.zero

    def scales_series(self, several: bool) -> str:
        """Return how it can measure a series against its recent values, if there are ``several``.

        That is ``linearly``, ``by logs``, or "" for not at all. A parametric model of one series is
        the classical autoregression, and so is any model with an identity link.
        """
        if self.outcome == "real" and self.learns_density and not self.support:
            return "linearly"
        if self.distribution is not None:
            logged = self.parameters[0].link is LOG
        else:
            logged = self.outcome in ("positive", "count") and self.sign > 0
        return "by logs" if logged and (several or self.penalised) else ""

    @property
    def learns_density(self) -> bool:
        """Whether it learns the transformation of a continuous response."""
        return self.outcome in ("real", "positive") and self.flow in LEARNT

    @property
    def partial(self) -> bool:
        """Whether its likelihood compares rows within sets, and so leaves their baseline out."""
        return self.flow in ("steps", "none")

    @property
    def full_likelihood(self) -> str:
        """For a partial likelihood, the name of the closest model that has a full one."""
        return "logit" if self.outcome == "binary" else "cox"


_CONTINUOUS_OPTIONS = ("base", "flow", "order", "units", "support")
_WITH_ZERO = (*_CONTINUOUS_OPTIONS, "zero")


def _transformation(name: str, title: str, *form: str, **options: Any) -> ModelSpec:
    """``form`` is the base, the flow and the kind of response."""
    base, flow, outcome = form
    takes = ("base",) if outcome in DISCRETE else _CONTINUOUS_OPTIONS
    return ModelSpec(name, title, outcome, base=base, flow=flow, **{"takes": takes, **options})


def _parametric(
    name: str, title: str, distribution: ParametricDistribution, *takes: str
) -> ModelSpec:
    outcome = distribution.outcome
    return ModelSpec(name, title, outcome, "parametric", distribution=distribution, takes=takes)


def _quasi(name: str, title: str, distribution: ParametricDistribution) -> ModelSpec:
    return ModelSpec(name, title, distribution.outcome, "quasi", distribution=distribution)


def _hazards(name: str, title: str, family: str, option: str, ties: str) -> ModelSpec:
    form = "positive", family, "gumbel_min", "steps"
    return ModelSpec(name, title, *form, sign=-1, takes=(option,), ties=ties)


_ROWS = (
    _transformation("drift", "Transformation model", "normal", "nn", "real", takes=_WITH_ZERO),
    _transformation("boxcox", "Box-Cox type transformation model", "normal", "bernstein", "real"),
    _transformation(
        "colr", "Continuous outcome logistic regression", "logistic", "bernstein", "real"
    ),
    _transformation("normal", "Normal regression", "normal", "linear", "real"),
    _transformation(
        "cox",
        "Cox regression with a smooth baseline",
        "gumbel_min",
        "bernstein",
        "positive",
        sign=-1,
        takes=("flow", "order", "units", "support"),
        free_flow=True,
    ),
    _hazards("coxph", "Cox regression", "proportional_hazards", "ties", "efron"),
    _hazards("finegray", "Fine-Gray regression", "fine_gray", "cause", "breslow"),
    _transformation("weibull", "Weibull regression", "gumbel_min", "linear", "positive"),
    _transformation(
        "lognormal", "Log-normal regression", "normal", "linear", "positive", takes=_WITH_ZERO
    ),
    _transformation("loglogistic", "Log-logistic regression", "logistic", "linear", "positive"),
    _parametric("gamma", "Gamma regression", Gamma(), "zero"),
    _parametric("tweedie", "Tweedie regression", Tweedie(), "power"),
    _parametric("beta", "Beta regression", Beta()),
    _parametric("student", "Student's t regression", Student()),
    _parametric("gev", "Generalised extreme value regression", ExtremeValue()),
    _transformation("polr", "Ordinal logistic regression", "logistic", "thresholds", "ordinal"),
    ModelSpec("multinomial", "Multinomial logistic regression", "nominal", "multinomial"),
    _transformation("logit", "Logistic regression", "logistic", "linear", "binary"),
    _transformation("probit", "Probit regression", "normal", "linear", "binary"),
    _parametric("betabinomial", "Beta-binomial regression", BetaBinomial()),
    ModelSpec(
        "clogit", "Conditional logistic regression", "binary", "matched_sets", "logistic", "none"
    ),
    _transformation("count", "Count transformation model", "logistic", "nn", "count"),
    _parametric("poisson", "Poisson regression", Poisson(), "zero"),
    _parametric("negbin", "Negative binomial regression", NegativeBinomial(), "zero"),
    _quasi("quasipoisson", "Quasi-Poisson regression", QuasiPoisson()),
    _quasi("quasibinomial", "Quasi-binomial regression", QuasiBinomial()),
    _transformation(
        "loair", "Locally adaptive regression", "normal", "linear", "real", takes=(), method="loair"
    ),
)
MODELS = {model.name: model for model in _ROWS}
ALIASES = {"gaussian": "normal", "binomial": "logit"}  # R's names


def distribution_of(
    name: str, family: str, base: str, power: float | None
) -> ParametricDistribution | None:
    """That of a model's row, or the binomial where a binary model has a ``Binomial`` response."""
    if power:
        return Tweedie(power)
    return MODELS[name].distribution or (Binomial(base) if family == "parametric" else None)


def parameters_of(model: ModelSpec | None) -> dict[str, Parameter]:
    """A model's parameters by name. One that the response chooses has a location and a scale."""
    return {each.name: each for each in (model.parameters if model else (LOCATION, SCALE))}
