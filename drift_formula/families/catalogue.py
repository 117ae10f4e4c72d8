"""The class that implements each family in the table of models."""

from drift_formula.families.family import Family
from drift_formula.families.hazards.family import FineGray, MatchedSets, ProportionalHazards
from drift_formula.families.multinomial import Multinomial
from drift_formula.families.parametric.family import Parametric
from drift_formula.families.parametric.from_torch import (
    DensityOnly,
    TorchFamily,
    WithoutCdf,
    WithoutMean,
)
from drift_formula.families.parametric.quasi import QuasiFamily
from drift_formula.families.transformation.cox import SmoothCox
from drift_formula.families.transformation.family import Transformation
from drift_formula.families.zeros.family import (
    InflatedCounts,
    ParametricHurdle,
    TransformationHurdle,
)
from drift_formula.formula.models import ModelSpec
from drift_formula.storage.forms import look_up

FAMILIES: dict[str, type[Family]] = {
    "transformation": Transformation,
    "parametric": Parametric,
    "quasi": QuasiFamily,
    "proportional_hazards": ProportionalHazards,
    "fine_gray": FineGray,
    "matched_sets": MatchedSets,
    "parametric inflated": InflatedCounts,
    "parametric hurdle": ParametricHurdle,
    "transformation hurdle": TransformationHurdle,
    "multinomial": Multinomial,
    "torch": TorchFamily,
    "torch without cdf": WithoutCdf,
    "torch without mean": WithoutMean,
    "torch without cdf without mean": DensityOnly,
}


def family_of(model: ModelSpec) -> type[Family]:
    """Return the class of a model's family, whose class methods work before any fit."""
    if model.free_flow and model.learns_density:
        return SmoothCox
    return look_up(FAMILIES, f"{model.family} {model.zero}" if model.zero else model.family)
