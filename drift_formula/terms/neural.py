"""``nb(x)`` and ``nb2(x, z)``: neural basis functions."""

import math

from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import PLAIN, Fields, OneOf, tensors
from drift_formula.terms.basis import Basis, HiddenLayer, NetworkFeatures, Splines
from drift_formula.terms.radial import Radial
from drift_formula.terms.saved_terms import SMOOTH
from drift_formula.terms.smooth_construction import learn_smooth
from drift_formula.terms.term import Block, TermContext

# The numbers of hidden units at each resolution, by the number of covariates.
UNITS = {1: (3, 6, 12, 27), 2: (2, 4, 8, 16)}
# The largest number of columns, by whether the prior is strong and by the number of covariates.
NETWORK_COLUMNS = {(False, 1): 25, (False, 2): 110, (True, 1): 11, (True, 2): 40}


def learn(spec: TermSpec, setting: TermContext) -> list[Block]:
    dimensions = len(spec.arguments)

    def features(quantile_scale: QuantileScale, _: int) -> Basis:
        if spec.shape:  # no sum of tanh units is exactly flat on an interval
            return Splines.along(quantile_scale, max_columns)
        if spec.units is None and spec.activation is None:
            return HiddenLayer.along(quantile_scale, UNITS[dimensions])
        units, activation = spec.units or (48,), spec.activation or "tanh"
        return NetworkFeatures.along(quantile_scale, units, activation, setting.generator)

    max_columns = NETWORK_COLUMNS[setting.prior.strong, dimensions]
    max_columns = min(max_columns, max(25, int(2.5 * math.sqrt(setting.rows.weights.sum()))))
    curves = [max_columns - 1 if dimensions == 1 else 12] * dimensions
    tensor = spec.tensor or spec.units or spec.activation or any(spec.period or ())
    recast = Radial.of if dimensions == 2 and not tensor else None
    return learn_smooth(spec, setting, features, curves, max_columns, recast)


_RADIAL = tensors("origin", "whitening", "centres", "projection", "precision", "axial")
SAVED = OneOf(
    "basis", products=SMOOTH, radial=Fields(Radial, **SMOOTH.forms, **_RADIAL, aligned=PLAIN)
)
