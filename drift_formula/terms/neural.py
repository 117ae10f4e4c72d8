"""``nb(x)`` and ``nb2(x, z)``: neural basis functions."""

import math

from drift_formula.engine.design.quantile_scale import QuantileScale
from drift_formula.formula.spec import TermSpec
from drift_formula.storage.forms import PLAIN, Fields, OneOf, tensors
from drift_formula.terms.basis import Features, HiddenLayer, NetworkFeatures, Splines
from drift_formula.terms.radial import Radial
from drift_formula.terms.saved_terms import SMOOTH
from drift_formula.terms.smooth import learn_smooth
from drift_formula.terms.term import Block, Setting

# By the number of variables: hidden units of each width.
UNITS = {1: (3, 6, 12, 27), 2: (2, 4, 8, 16)}
# The most columns, by whether the prior is strong and by the number of variables.
NETWORK_COLUMNS = {(False, 1): 25, (False, 2): 110, (True, 1): 11, (True, 2): 40}


def learn(spec: TermSpec, setting: Setting) -> list[Block]:
    dimensions = len(spec.arguments)

    def features(spacing: QuantileScale, _: int) -> Features:
        if spec.shape:  # tanh units overlap everywhere, so no sum of them is flat for a stretch
            return Splines.along(spacing, most)
        if spec.units is None and spec.activation is None:
            return HiddenLayer.along(spacing, UNITS[dimensions])
        units, activation = spec.units or (48,), spec.activation or "tanh"
        return NetworkFeatures.along(spacing, units, activation, setting.generator)

    most = NETWORK_COLUMNS[setting.prior.strong, dimensions]
    most = min(most, max(25, int(2.5 * math.sqrt(setting.rows.weights.sum()))))
    curves = [most - 1 if dimensions == 1 else 12] * dimensions
    tensor = spec.tensor or spec.units or spec.activation or any(spec.period or ())
    recast = Radial.of if dimensions == 2 and not tensor else None
    return learn_smooth(spec, setting, features, curves, most, recast)


_RADIAL = tensors("origin", "whitening", "centres", "projection", "precision", "axial")
SAVED = OneOf(
    "basis", products=SMOOTH, radial=Fields(Radial, **SMOOTH.forms, **_RADIAL, aligned=PLAIN)
)
