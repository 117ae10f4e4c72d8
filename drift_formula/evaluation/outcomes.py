"""The kinds of response, and the scores that apply to each."""

from dataclasses import dataclass, field, replace

from drift_formula.data import Encoder
from drift_formula.families.catalogue import family_of

ALPHA = 0.05  # coverage is that of the central 1 - ALPHA prediction intervals


@dataclass(frozen=True)
class Outcome:
    """A kind of response, with its ``scores``. ``description`` completes "The response is".

    A model that lacks a cdf or a mean has the same kind of response, with fewer scores.
    """

    description: str
    scores: tuple[str, ...] = field(compare=False)
    discrete: bool = False
    censored: bool = False
    has_cdf: bool = field(default=True, compare=False)
    has_mean: bool = field(default=True, compare=False)


CONTINUOUS = Outcome("continuous", ("log_score", "crps", "rmse", "coverage", "concordance"))
COUNT = Outcome("a count", ("log_score", "crps", "rps", "rmse", "coverage", "concordance"), True)
SUCCESSES = Outcome("successes out of trials", COUNT.scores, True)
ORDINAL = Outcome("ordinal", ("log_score", "rps", "concordance"), True)
BINARY = Outcome("binary", ("log_score", "rps", "concordance"), True)
NOMINAL = Outcome("unordered classes", ("log_score", "brier", "accuracy"), True)
SURVIVAL = Outcome("a right-censored time", ("log_score", "ibs", "concordance"), censored=True)
BOUNDED = Outcome("known only by bounds", ("log_score", "concordance"), censored=True)
MEANS = Outcome(
    "modelled by its mean and variance", ("deviance", "rmse", "concordance"), has_cdf=False
)

_DISCRETE = {"count": COUNT, "ordinal": ORDINAL, "binary": BINARY, "nominal": NOMINAL}


def outcome_of(encoder: Encoder) -> Outcome:
    """Return the kind of a model's response."""
    if not (family := family_of(encoder.model)).has_likelihood:
        return MEANS
    if encoder.formula.response.trials:
        return SUCCESSES
    plain = _DISCRETE.get(encoder.model.outcome, CONTINUOUS)
    if encoder.model.accepts.any_times:
        return SURVIVAL
    if plain in (CONTINUOUS, COUNT) and not encoder.censored:
        cdf, mean = map(family.predicts, ("cdf", "mean"))
        known = {"log_score": True, "rmse": mean, "coverage": cdf, "concordance": cdf or mean}
        scores = tuple(name for name in plain.scores if known.get(name, cdf and mean))
        return replace(plain, scores=scores, has_cdf=cdf, has_mean=mean)
    if not encoder.censored:
        return plain
    return SURVIVAL if encoder.formula.response.kind == "surv" and not plain.discrete else BOUNDED
