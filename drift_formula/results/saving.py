"""The description of a fitted model in a model file."""

from dataclasses import replace
from typing import Any

import pandas as pd
import torch

from drift_formula.data import Encoder, Sample
from drift_formula.data.saved_data import SECTIONS, Saved
from drift_formula.engine.mixed.sparse_cholesky import SparseCholesky
from drift_formula.engine.optimise.profile import Profile
from drift_formula.families.catalogue import family_of
from drift_formula.families.family import Family
from drift_formula.fitted.aliasing import Alias
from drift_formula.fitted.bias_reduction import BiasReduction
from drift_formula.fitted.cluster_df import ClusterDegreesOfFreedom
from drift_formula.fitted.competing_risks import CompetingRisksModel
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitted.group_effects import GroupEffects
from drift_formula.fitted.lazy import Lazy, evaluated
from drift_formula.fitted.model import (
    Concurvity,
    Contribution,
    FittedModel,
    TermTest,
)
from drift_formula.fitted.views import ColumnView, TermView
from drift_formula.formula.models import ModelSpec
from drift_formula.inference.contributions import describe_contributions
from drift_formula.storage.forms import (
    KNOWN,
    PLAIN,
    TENSOR,
    UNSAVED,
    AsParts,
    Each,
    Fields,
    Form,
    Known,
    Section,
    plain,
    require_keys,
    tensors,
)
from drift_formula.terms import joint
from drift_formula.terms.saved_terms import PREDICTOR


class FamilyFields(Form):
    """The form of a family, which lists its own saved fields."""

    def form(self, model: ModelSpec) -> Fields:
        family = family_of(model)
        return Fields(family, model=KNOWN, **family.saved)

    def write(self, value: Family, known: Known) -> Any:
        return self.form(known["model"]).write(value, known)

    def read(self, stored: Any, known: Known) -> Family:
        return self.form(known["model"]).read(stored, known)


class Computed(Form):
    """A `Lazy` value, which is stored as its result."""

    def __init__(self, form: Form) -> None:
        self.form = form

    def write(self, value: Lazy[Any], known: Known) -> Any:
        return None if value() is None else self.form.write(value(), known)

    def read(self, stored: Any, known: Known) -> Lazy[Any]:
        return evaluated(self.form.read(stored, known))


class _DegreesOfFreedomForm(Form):
    """Degrees of freedom, which may have matrices for single clusters."""

    _POOLED = plain("most", "wishart", "design", "exact") | tensors("expected", "variation")
    _FORMS = (
        Fields(DegreesOfFreedom, **_POOLED),
        Fields(ClusterDegreesOfFreedom, **_POOLED | tensors("basis", "own", "shared", "remainder")),
    )

    def write(self, value: DegreesOfFreedom, known: Known) -> Any:
        return self._FORMS[isinstance(value, ClusterDegreesOfFreedom)].write(value, known)

    def read(self, stored: Any, known: Known) -> Any:
        return self._FORMS["basis" in stored].read(stored, known)


_FACTOR = Fields(SparseCholesky, roots=PLAIN, coupling=AsParts(), axes=PLAIN, stretches=PLAIN)
_FACTOR.forms["rest"] = _FACTOR
_ESTIMATES = Section(
    coefficients=TENSOR.at("theta"),
    **tensors("covariance", "precision", "prior_sd", "edf", "active", "separated"),
    **plain("ranges", "testing_df", "method", "steps", "failure", "boundaries"),
    runaway=PLAIN.at("infinite_thresholds"),
    groups=Fields(
        GroupEffects,
        **plain("modes", "slopes", "restricted", "spreads"),
        integration=PLAIN.at("marginal_minus_conditional"),
        nodes=PLAIN,
        shortfall=PLAIN.at("laplace_error"),
        pull=PLAIN.at("gradient_correction"),
        coarse=PLAIN,
        caution=PLAIN.at("warning"),
        factor=_FACTOR,
    ),
    aliases=Each(Fields(Alias, **tensors("coefficients", "constants"), gap=PLAIN)),
)
_COLUMN = Fields(ColumnView, **plain("name", "values", "shares", "continuous", "logarithmic"))
_SEEN = {"label": KNOWN, **plain("part", "kind", "by", "mask"), "columns": Each(_COLUMN)}
_VIEW = Fields(TermView, **_SEEN, coefficient=Fields(TermView, **_SEEN, coefficient=PLAIN))
_CONCURVITY = Fields(Concurvity, **plain("worst", "observed", "adjusted", "closest"))
_CONTRIBUTION = Fields(Contribution, **plain("part", "mean", "sd"), concurvity=_CONCURVITY)
_TEST = Fields(
    TermTest, **plain("edf", "statistic", "df", "pvalue", "df_denom", "effects", "covariance")
)
_SUMMARY = Section(
    tests=Computed(Each(_TEST)),
    views=Computed(Each(_VIEW, name="label")),
    contributions=Computed(Each(_CONTRIBUTION)),
    fingerprints=Computed(PLAIN),
    **plain("counts", "options"),
    errors=PLAIN.at("covariance_label"),
    df=_DegreesOfFreedomForm(),
    **plain("history", "design_df", "clusters"),
    firth=Fields(
        BiasReduction,
        **plain("parts", "separated", "shortfall"),
        profiles=Computed(Each(Fields(Profile, **plain("values", "roots", "slopes")))),
    ),
    cautions=PLAIN.at("warnings"),
    limit_cautions=PLAIN.at("interval_warnings"),
)
_FITTED = Fields(
    FittedModel,
    data=KNOWN.at("encoder"),
    family=FamilyFields(),
    predictors=Each(PREDICTOR, name="part"),
    joint=joint.SAVED,
    estimates=_ESTIMATES,
    summary=_SUMMARY,
    llf=PLAIN,
    **dict.fromkeys(("training", "partitions", "new_groups_at_mean", "llf_shortfall"), UNSAVED),
)
_HEADER = Fields(Saved, **SECTIONS)


def _known(encoder: Encoder, outer: Known) -> Known:
    return {**outer, "model": encoder.model, "formula": encoder.formula, "data": encoder}


def describe(fitted: FittedModel, rows: pd.DataFrame | None) -> dict[str, Any]:
    """Return the description of a model that has its ``llf``, and of any training ``rows``."""
    encoder = fitted.encoder
    header = _HEADER.write(Saved(encoder.model, encoder.formula, encoder, rows), {})
    if not isinstance(fitted, CompetingRisksModel):
        return header | _FITTED.write(fitted, _known(encoder, {}))
    return header | {
        "causes": {c: _FITTED.write(m, _known(m.encoder, {})) for c, m in fitted.causes.items()},
        "covariance": fitted.covariance.numpy(),
        "counts": fitted.counts,
        "llf": fitted.llf,
    }


def restore(
    description: dict[str, Any], context: dict[str, Any], family: ModelSpec | None = None
) -> FittedModel:
    """Return the model that `describe` described."""
    known, rest = {"context": context, "given_family": family}, dict(description)
    keys = ["causes", "covariance", "counts", "llf"] if "causes" in rest else _FITTED.forms
    require_keys(rest, [*SECTIONS, *keys])
    header = _HEADER.read({key: rest.pop(key) for key in SECTIONS if key in rest}, known)
    encoder, sample = header.data, header.sample()
    if "causes" not in rest:
        return _restore_one(rest, _known(encoder, known), sample).with_training(sample)
    causes = {
        c: _restore_one(each, _known(encoder.of_cause(c), known), sample)
        for c, each in rest["causes"].items()
    }
    shared = torch.from_numpy(rest["covariance"]), rest["counts"], rest["llf"]
    return CompetingRisksModel.of(encoder, causes, *shared).with_training(sample)


def _restore_one(stored: dict[str, Any], known: Known, sample: Sample | None) -> FittedModel:
    """Return one fit. The contributions of its terms, if absent, are computed from any rows."""
    fitted = _FITTED.read(stored, known)
    if stored["summary"].get("contributions") is not None:
        return fitted
    if sample is None:
        return replace(fitted, contributions=evaluated(None))
    return replace(fitted, contributions=Lazy(describe_contributions, fitted, sample.rows))
