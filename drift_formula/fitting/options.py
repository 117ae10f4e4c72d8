"""The arguments of ``fit``, with their checks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

import numpy as np
import torch

from drift_formula.fitted.base import cluster_columns

COVARIANCE_TYPES = ("nonrobust", "HC0", "HC3", "cluster", "HAC")


@dataclass(frozen=True)
class Options:
    """The arguments of ``fit``. ``adam`` holds those of `Schedule` that were given."""

    method: str
    seed: int
    cov_type: str
    groups: str | Sequence[str] | None
    maxlags: int | None
    device: str
    adam: dict[str, Any]
    strata: str | None = None
    reml: bool | None = None
    firth: bool | None = None
    use_correction: bool = True

    def __post_init__(self) -> None:
        for name, known in ("method", ("newton", "adam")), ("cov_type", COVARIANCE_TYPES):
            if getattr(self, name) not in known:
                raise ValueError(f"{name} must be one of {known}, not {getattr(self, name)!r}.")
        for name, value in ("seed", self.seed), ("maxlags", self.maxlags or 0):
            if not (isinstance(value, int | np.integer) and 0 <= value < 2**63):
                raise ValueError(f"{name} must be a whole number from 0 up, not {value!r}.")
        for name in ("reml", "firth", "use_correction"):
            if not isinstance(getattr(self, name), bool | np.bool_ | None):
                raise ValueError(f"{name} must be True or False, not {getattr(self, name)!r}.")
        if (self.cov_type == "cluster") != bool(cluster_columns(self.groups)):
            raise ValueError('cov_type="cluster" and groups="column" go together.')
        if self.maxlags is not None and self.cov_type != "HAC":
            raise ValueError('maxlags can only be given with cov_type="HAC".')
        if self.adam and self.method != "adam":
            raise ValueError(f'{", ".join(self.adam)} can only be given with method="adam".')
        if self.method == "adam" and self.firth:
            raise ValueError('firth=True needs the default method, and not method="adam".')
        if self.method == "adam" and self.device != "cpu":
            raise ValueError('method="adam" runs on the CPU only. The default method takes a GPU.')

    def generator(self) -> torch.Generator:
        """Return a new random number generator that starts from the ``seed``."""
        return torch.Generator().manual_seed(int(self.seed))

    def keywords(self) -> dict[str, Any]:
        """Return the arguments of ``fit`` that give these options again."""
        plain = {
            each.name: getattr(self, each.name)
            for each in fields(self)
            if each.name != "adam" and getattr(self, each.name) is not each.default
        }
        groups = tuple(self.groups) if isinstance(self.groups, list) else self.groups
        return plain | self.adam | {"seed": int(self.seed), "groups": groups}


@dataclass(frozen=True)
class Schedule:
    """The arguments of ``fit`` that control training with ``method="adam"``."""

    epochs: int = 1000
    batch_size: int = 128
    learning_rate: float = 0.001
    validation_split: float = 0.1
    patience: int = 50

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "patience"):
            if not (isinstance(value := getattr(self, name), int) and value > 0):
                raise ValueError(f"{name} must be a positive whole number, not {value!r}.")
        if not 0 < self.learning_rate < math.inf:
            raise ValueError(f"learning_rate must be positive, not {self.learning_rate!r}.")
        if not 0 <= self.validation_split < 1:
            raise ValueError(f"validation_split must lie in [0, 1), not {self.validation_split!r}.")
