"""Rubin's rules, and the tests D1 and D2 of several parameters.

Arrays have a row for each imputation. ``complete`` is the complete-data degrees of freedom.
"""

import math
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import special

from drift_formula.engine.optimise.profile import Profile
from drift_formula.inference.coefficients import coefficient_table, from_profile

# An F statistic, its numerator and denominator degrees of freedom, and its p-value.
FTest = tuple[float, float, float, float]
Numbers = np.ndarray | float
NO_TEST = (math.nan,) * 4


def barnard_rubin(share: Numbers, count: int, complete: Numbers) -> np.ndarray:
    """Return the Barnard-Rubin degrees of freedom for ``count`` imputations.

    ``share`` is the proportion of the total variance that is due to the missing values.
    """
    observed = (1 - share) * complete / (1 + 2 / (complete + 1))
    with np.errstate(divide="ignore"):
        return 1 / (np.square(share) / (count - 1) + np.divide(1, observed))


@dataclass(frozen=True)
class Pooled:
    """Pooled estimates, which have t distributions. One is NaN if any imputation lacks it.

    ``share`` is the proportion of each one's variance that is due to the missing values.
    ``profiles`` has, by position, any profile that gives the test and interval, with its df.
    """

    names: pd.Index
    values: np.ndarray
    standard_errors: np.ndarray
    df: np.ndarray
    share: np.ndarray
    profiles: dict[int, tuple[Profile, float]] = field(default_factory=dict)

    @classmethod
    def of(
        cls, names: pd.Index, values: np.ndarray, standard_errors: np.ndarray, complete: Numbers
    ) -> "Pooled":
        """Return the result of Rubin's rules for these estimates and standard errors."""
        count = len(values)
        between = (1 + 1 / count) * values.var(0, ddof=1)
        total = np.square(standard_errors).mean(0) + between
        share = between / np.where(total == 0, 1, total)
        df = barnard_rubin(share, count, complete)
        return cls(names, values.mean(0), np.sqrt(total), df, share)

    @property
    def missing_information(self) -> np.ndarray:
        return self.share + (1 - self.share) * 2 / (self.df + 3)

    def table(self, alpha: float = 0.05) -> pd.DataFrame:
        table = coefficient_table(
            self.names, self.values, self.standard_errors, self.df, alpha, "t"
        )
        for row, (profile, df) in self.profiles.items():
            table.iloc[row, 2:] = from_profile(profile, df, alpha)
        return table


def total_covariance(values: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Return the sum of the covariance within the imputations and that between them."""
    between = np.atleast_2d(np.cov(values, rowvar=False))
    return covariances.mean(0) + (1 + 1 / len(values)) * between


def _f_test(statistic: float, k: float, df: float) -> FTest:
    if df == math.inf:
        return statistic, k, df, float(special.chdtrc(k, k * statistic))
    return statistic, k, df, float(special.fdtrc(k, df, statistic))


def joint_wald(values: np.ndarray, covariances: np.ndarray, complete: float) -> FTest:
    """Return the test D1 of Li, Raghunathan and Rubin (1991) that all coefficients are 0."""
    count, k = values.shape
    within = covariances.mean(0)
    if not k or not (np.isfinite(within).all() and within.diagonal().all()):
        return NO_TEST
    sizes = np.sqrt(within.diagonal())
    within, values = within / np.outer(sizes, sizes), values / sizes
    # A cluster-robust covariance is singular if there are too few clusters.
    if np.linalg.eigvalsh(within)[0] < 1e-8:
        return NO_TEST
    mean, between = values.mean(0), np.atleast_2d(np.cov(values, rowvar=False))
    increase = (1 + 1 / count) * float(np.linalg.solve(within, between).trace()) / k
    statistic = float(mean @ np.linalg.solve(within, mean)) / (k * (1 + increase))
    return _f_test(statistic, k, _denominator_df(increase, k, count, complete))


def _denominator_df(increase: float, k: int, count: int, complete: float) -> float:
    """Return the denominator degrees of freedom of D1, given the relative increase in variance.

    They are those of Reiter (2007), or of Marchenko and Reiter (2009) where his are undefined. For
    one coefficient they are Barnard and Rubin's, so that D1 agrees with the coefficient's t test.
    """
    t, most = k * (count - 1), float(barnard_rubin(0.0, count, complete))
    a = increase * t / (t - 2) if t > 4 else math.inf
    if k == 1 or most <= 4 * (1 + a):
        single = float(barnard_rubin(increase / (1 + increase), count, complete))
        return min((k + 1) / 2 * single, most)
    if complete == math.inf:
        return 4 + (t - 4) * (1 + 1 / a) ** 2 if a else math.inf
    two, four = most - 2 * (1 + a), most - 4 * (1 + a)
    terms = (
        two / ((1 + a) ** 2 * four)
        + (8 * two / four + 4) / ((1 + a) * four)
        + 4 / (two * four)
        + (16 * two / four + 8) / four**2
    )
    return 4 + 1 / (1 / four + a**2 * terms / (t - 4))


def from_p_values(pvalues: np.ndarray, k: int) -> FTest:
    """Return the test D2 of Li, Meng, Raghunathan and Rubin (1991).

    Each p-value is first converted to a chi-squared statistic with ``k`` degrees of freedom.
    """
    if np.isnan(pvalues).any():
        return NO_TEST
    count, statistics = len(pvalues), special.chdtri(k, pvalues.clip(1e-300, 1))
    increase = (1 + 1 / count) * float(np.sqrt(statistics).var(ddof=1))
    statistic = (statistics.mean() / k - increase * (count + 1) / (count - 1)) / (1 + increase)
    df = k ** (-3 / count) * (count - 1) * (1 + 1 / increase) ** 2 if increase > 1e-8 else math.inf
    return _f_test(max(float(statistic), 0.0), k, df)
