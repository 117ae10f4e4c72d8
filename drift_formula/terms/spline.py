"""``s(x)`` and ``te(x, z)``: penalised B-splines."""

import math

from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import OneOf
from drift_formula.terms.basis import Splines
from drift_formula.terms.saved_terms import SMOOTH
from drift_formula.terms.smooth_construction import learn_smooth
from drift_formula.terms.term import Block, TermContext

# The default basis size k, by whether the prior is strong and by the number of covariates.
SPLINE_K = {(False, 1): 20, (False, 2): 8, (True, 1): 10, (True, 2): 5}


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    sizes = spec.k or (SPLINE_K[setting.prior.strong, len(spec.arguments)],) * len(spec.arguments)
    return learn_smooth(
        spec,
        setting,
        lambda quantile_scale, j: Splines.along(quantile_scale, sizes[j]),
        sizes,
        math.prod(sizes),
    )


SAVED = OneOf("basis", products=SMOOTH)
