"""The contents of one panel of a calibration plot."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class CalibrationCurve:
    """Observed against predicted values.

    Attributes
    ----------
    of : str
        The name of the quantity.
    axes : tuple of str
        The labels of the two axes.
    groups, curve : DataFrame
        The binned points and the optional smooth curve, each with the columns ``predicted``,
        ``observed``, ``lower`` and ``upper``.
    spread : tuple of ndarray, optional
        A histogram of the predictions: the midpoints of its bins, and their weights.
    probability : bool
        Whether the quantity is a probability.
    """

    of: str
    axes: tuple[str, str]
    groups: pd.DataFrame
    curve: pd.DataFrame | None = None
    spread: tuple[np.ndarray, np.ndarray] | None = None
    probability: bool = True
