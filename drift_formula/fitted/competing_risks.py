"""The fitted model of competing risks, which holds a model of each cause."""

from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any

from torch import Tensor

from drift_formula.data import Dataset, Encoder, Sample
from drift_formula.engine.tape import Tape
from drift_formula.families.distribution import PredictiveDistribution
from drift_formula.families.hazards.competing_risks import CompetingRisks
from drift_formula.fitted import predictive
from drift_formula.fitted.degrees_of_freedom import DegreesOfFreedom
from drift_formula.fitted.lazy import Lazy
from drift_formula.fitted.model import FittedModel, TermTest, of_cause


@dataclass(frozen=True, eq=False, kw_only=True)
class CompetingRisksModel(FittedModel):
    """A cause-specific hazard model for each of the ``causes``, which predict the first event.

    ``covariance`` is that of all their coefficients, one cause after another. The encoder, counts,
    tests and warnings cover all causes too. The other attributes are those of the first cause, and
    serve only for what the causes share, such as the family and the terms. For estimates, loop
    over `parts`.
    """

    causes: dict[str, FittedModel]

    @classmethod
    def of(
        cls,
        encoder: Encoder,
        causes: dict[str, FittedModel],
        covariance: Tensor,
        counts: dict[str, float],
        llf: float | None = None,
    ) -> "CompetingRisksModel":
        """Join the causes' models. Their training rows are left for `with_training` to give."""
        parts = {f"{cause}:": model for cause, model in causes.items()}
        shared = set.intersection(*(set(model.warnings) for model in causes.values()))
        messages = (
            text if text in shared else of_cause(prefix, text)
            for prefix, model in parts.items()
            for text in model.warnings
        )
        first = next(iter(causes.values())).with_training(None)
        joined: dict[str, Any] = {
            "encoder": encoder,
            "covariance": covariance,
            "df": DegreesOfFreedom.joined([(m.df, m.covariance) for m in causes.values()]),
            "counts": counts,
            "llf": llf,
            "tests": Lazy(_joined_tests, parts),
            "warnings": tuple(dict.fromkeys(messages)),
            "interval_warnings": max(model.interval_warnings for model in causes.values()),
        }
        attributes = {each.name: getattr(first, each.name) for each in fields(first)}
        return cls(**attributes | joined, causes=causes)

    @property
    def parts(self) -> dict[str, FittedModel]:
        return {f"{cause}:": model for cause, model in self.causes.items()}

    @property
    def selected_terms(self) -> list[str]:
        return [prefix + x for prefix, part in self.parts.items() for x in part.selected_terms]

    @property
    def total_edf(self) -> float:
        return sum(model.total_edf for model in self.causes.values())

    def distribution(
        self, rows: Dataset, uncertainty: bool = False, quiet: bool = False
    ) -> PredictiveDistribution:
        each = tuple(
            predictive.distribution(model, rows, uncertainty, quiet, stream)
            for stream, model in enumerate(self.causes.values())
        )
        return CompetingRisks.of(each[0], each)

    def recorded_distribution(
        self, rows: Dataset, copies: int = 1, summed: bool = False
    ) -> tuple[PredictiveDistribution, list[Tape]]:
        pairs = (
            predictive.recorded_distribution(m, rows, copies, summed) for m in self.causes.values()
        )
        each, tapes = zip(*pairs, strict=True)
        return CompetingRisks.of(each[0], each), list(tapes)

    def with_training(self, training: Sample | None) -> "CompetingRisksModel":
        causes = {
            cause: model.with_training(training and training.of_cause(cause))
            for cause, model in self.causes.items()
        }
        return replace(self, training=training, partitions=None, causes=causes)

    @cached_property
    def for_prediction(self) -> "CompetingRisksModel":
        causes = {cause: model.for_prediction for cause, model in self.causes.items()}
        return self.of(self.encoder, causes, self.covariance, self.counts)


def _joined_tests(parts: dict[str, FittedModel]) -> dict[str, TermTest]:
    return {
        prefix + label: test
        for prefix, model in parts.items()
        for label, test in model.tests().items()
    }
