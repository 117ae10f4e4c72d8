"""Student's t distribution, for a response with outliers or heavy tails."""

import math
from dataclasses import replace
from typing import ClassVar

import numpy as np
import torch
from scipy import special
from torch import Tensor

from drift_formula.distributions.location_scale import LocationScale
from drift_formula.distributions.parameters import LOCATION, LOG, SCALE, SHAPE, Parameter
from drift_formula.distributions.special_functions import log_rising_ratio
from drift_formula.engine.row_sum import Pairs, Predictors

_NORMAL_DF = 1000  # beyond which the 97.5% quantile is the normal's to three digits
# For a sample that cannot estimate df. It is the customary choice for robust regression, which
# resists outliers and loses only a tenth of the efficiency if the errors are normal.
_ROBUST_DF = 4
_NOTE = (
    "Coefficients named df: are effects on the log degrees of freedom of the errors. The standard "
    "deviation is sigma sqrt(df / (df - 2))."
)


class Student(LocationScale):
    description = "Student's t, identity link"
    parameters = (
        replace(LOCATION, effect="effect on the mean"),
        SCALE,
        Parameter("df", LOG, "log degrees of freedom", SHAPE, note=_NOTE, stated=True),
    )
    limiting_cases: ClassVar = {"normal": "df"}

    def standard_log_density(self, z: Tensor, eta: Predictors) -> Tensor:
        """Arranged to stay accurate as df grows, where it becomes the normal's."""
        df = eta["df"].exp()
        constant = log_rising_ratio(df / 2, df.new_tensor(0.5)) - math.log(2 * math.pi) / 2
        return constant - (df + 1) / 2 * (z.square() / df).log1p()

    def standard_tails(self, z: Tensor, eta: Predictors) -> tuple[np.ndarray, np.ndarray]:
        smaller = special.stdtr(eta["df"].exp().numpy(), -z.abs().numpy())
        return np.where(z < 0, smaller, 1 - smaller), np.where(z < 0, 1 - smaller, smaller)

    def standard_moments(self, eta: Predictors) -> tuple[Tensor, Tensor]:
        """With df <= 1 there is no mean, and the centre of symmetry stands in for it."""
        share = 1 - 2 * (-eta["df"]).exp()
        return torch.zeros_like(share), (1 / share).where(share > 0, math.inf)

    def standard_information(self, eta: Predictors) -> Pairs:
        df = eta["df"].exp()
        # The information in log df is lost to rounding as df grows, and falls as 1 / df^2.
        low = df.clamp(max=100)
        difference = (low / 2).polygamma(1) - (low / 2 + 0.5).polygamma(1)
        of_df = low * (low * difference / 4 - (low + 5) / (2 * (low + 1) * (low + 3)))
        return {
            ("location", "location"): (df + 1) / (df + 3),
            ("scale", "scale"): 2 * df / (df + 3),
            ("scale", "df"): -2 * df / (df + 1) / (df + 3),
            ("df", "df"): of_df * ((low + 2) / (df + 2)).square(),
        }

    def start(self, mean: float, variance: float) -> dict[str, float]:
        return {"location": 0.0, "df": math.log(5)}

    def replacements(self, eta: Predictors) -> dict[str, float]:
        """With df < p / (n - p), the likelihood is unbounded at a fit through any p rows."""
        return {"df": math.log(_ROBUST_DF)} if eta["df"].min() < 0 else {}

    def boundaries(self, eta: Predictors) -> dict[str, str]:
        if (eta["df"] == math.log(_ROBUST_DF)).all():
            return {
                "df": "These rows cannot estimate df, since the likelihood grows without bound as "
                f"df and sigma fall. So df is fixed at {_ROBUST_DF}."
            }
        if eta["df"].min() < math.log(_NORMAL_DF):
            return {}
        note = "The errors show no heavy tails, so df is infinite and this is the fit of normal."
        return {"df": note}
