"""Blanking a held-out row that is only history leaves the other rows as they were."""

import numpy as np
import pandas as pd

from drift_formula.data import prepare
from drift_formula.evaluation.held_out import as_history


def test_large_identifiers_keep_their_digits():
    rows = pd.DataFrame({"y": np.sin(np.arange(12.0)), "id": 2**60 + np.arange(12) % 3})
    encoder = prepare("y | lags(y, 1) + C(id) ~ normal", rows).encoder
    blanked = as_history(encoder, rows, np.arange(12) == 0)
    assert blanked["id"].isna().sum() == 1
    assert blanked["id"][1:].tolist() == rows["id"][1:].tolist()
