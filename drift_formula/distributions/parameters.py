"""The parameters of a distribution, each of which can have a part of the formula."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Link:
    """``forward`` maps a parameter to its linear predictor, and ``inverse`` maps it back."""

    name: str
    forward: Callable[[Tensor], Tensor]
    inverse: Callable[[Tensor], Tensor]


IDENTITY = Link("identity", torch.clone, torch.clone)
LOG = Link("log", torch.log, torch.exp)
LOGIT = Link("logit", torch.logit, torch.sigmoid)


@dataclass(frozen=True)
class Prior:
    """How strongly the terms of a parameter are regularised.

    ``rate`` is that of the gamma prior on the size of each penalised effect. Under a ``strong``
    prior, smooth terms get smaller bases, their linear parts are penalised too, and they are held
    constant beyond the training range. If the model has any penalty, linear effects then get a
    weak normal prior, and predictions stay near the range of the fitted values.
    """

    rate: float
    strong: bool = False


# Fitting noise costs far more log-likelihood in a scale than in a location, so scale and shape
# parameters are shrunk harder. So is zero inflation, which the data often barely identify: under
# the weak prior, a curve in it can run off to infinity along a few chance zeros.
WEAK = Prior(rate=0.003)
STRONG = Prior(rate=1.5, strong=True)


@dataclass(frozen=True)
class Parameter:
    """One parameter of a distribution. The first is always called ``location``.

    Attributes
    ----------
    name : str
        Its name in a formula, as in ``zero = age``, and the prefix of its coefficients.
    link : Link
    effect : str
        What its coefficients measure, for the labels of tables and plots.
    prior : Prior
    ratio : str
        What an exponentiated coefficient is called, if that is a ratio.
    note : str
        How to read its coefficients, for the summary.
    intercept : bool
        False for a scale that is only identified relative to a reference point.
    fixed : str
        If the model cannot estimate it, the reason and a remedy. Its linear predictor is then 0.
    """

    name: str
    link: Link
    effect: str
    prior: Prior = WEAK
    ratio: str = ""
    note: str = ""
    intercept: bool = True
    fixed: str = ""


LOCATION = Parameter("location", IDENTITY, "latent location")
SCALE = Parameter(
    "scale", LOG, "log sigma", STRONG, note="Coefficients named scale: are effects on log sigma."
)
ZERO = Parameter(
    "zero",
    LOGIT,
    "log odds of an extra zero",
    STRONG,
    note=(
        "Coefficients named zero: are effects on the log odds of an extra zero. The other "
        "coefficients describe the counts that are not extra zeros."
    ),
)


def fixed_scale(reason: str) -> Parameter:
    """A scale that is 1 in every row, as the dispersion of a Poisson GLM is."""
    return Parameter("scale", LOG, "log sigma", STRONG, intercept=False, fixed=reason)
