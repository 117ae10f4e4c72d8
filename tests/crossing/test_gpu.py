"""Every model and term on a GPU, against the same fit on the CPU."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
import torch

from .cases import CELLS, VARIANTS, crossed
from .checks import chances, converged, points
from .refusals import expected_refusals

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


def disagreement(case):
    """Return how the two fits differ, or None. A network's training amplifies rounding errors."""
    rows = case.rows()
    try:
        on_cpu = case.fit(rows)
    except ValueError:  # the data of a few cases are refused
        return None
    on_gpu = replace(case, options=case.options | {"device": "cuda"}).fit(rows)
    trained = case.name == "loair" or case.has("deep", "joint")
    if not converged(on_cpu):
        return None
    answers = [
        np.concatenate(
            [
                np.ravel(chances(case, fit, rows, points(rows))),
                [] if trained else fit.bse / (1 + fit.bse),
            ]
        )
        for fit in (on_cpu, on_gpu)
    ]
    gap = np.nanmax(np.abs(answers[0] - answers[1]))
    return None if gap < (0.2 if trained else 2e-3) else f"they differ by {gap:.2g}"


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_fit_on_the_gpu_is_that_on_the_cpu(variant):
    cases = (crossed(number) for number, cell in enumerate(CELLS) if cell[0] == variant)
    with warnings.catch_warnings(action="ignore"):
        found = {
            case.formula: disagreement(case) for case in cases if not expected_refusals("fit", case)
        }
    assert not {formula: fault for formula, fault in found.items() if fault}
