"""What one panel of a calibration plot shows."""

from dataclasses import dataclass

import numpy as np
import pandas as pd


@dataclass(frozen=True)
class CalibrationCurve:
    """``groups`` and ``curve`` have the columns ``predicted``, ``observed``, ``lower``, ``upper``.

    ``of`` names the quantity, and ``axes`` the two axes. ``spread`` has the middles of bins of the
    predictions and their weights.
    """

    of: str
    axes: tuple[str, str]
    groups: pd.DataFrame
    curve: pd.DataFrame | None = None
    spread: tuple[np.ndarray, np.ndarray] | None = None
    probability: bool = True
