"""The parameters of a distribution, each of which can have a part of the formula."""

import math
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

    Attributes
    ----------
    rate : float
        The rate of the gamma prior on the size of each penalised effect.
    strong : bool
        Whether smooth terms get smaller bases, have their linear parts penalised too, and are held
        constant beyond the training range. If the model has any penalty, predictions then stay
        near the range of the fitted values.
    linear_sd : float
        Under a strong prior and in a model with penalties, the prior standard deviation of a
        standardised linear effect.
    """

    rate: float
    strong: bool = False
    linear_sd: float = math.inf


WEAK = Prior(rate=0.003)
# Fitting noise costs far more log-likelihood in a scale than in a location, so it is shrunk harder.
STRONG = Prior(rate=1.5, strong=True, linear_sd=1.0)
# The data often barely identify zero inflation or the weight of a tail. Under the weak prior a
# curve in such a parameter can follow a few rows to infinity. Its linear effects have no prior,
# because integrating them out would favour the boundary, where their information vanishes.
SHAPE = Prior(rate=1.5, strong=True)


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
    stated : bool
        Whether the summary also gives its value, if it is a constant, with the link undone.
    intercept : bool
        False for a scale that is only identified relative to a reference point.
    variance_power : int
        The response's variance is proportional to this power of the parameter, or 0 if to none.
        Precision weights need such a parameter.
    is_share : bool
        Whether it is the probability of a class of rows, so that a population has its mean.
    fixed : str
        If the model cannot estimate it, the reason and a remedy. Its linear predictor is then 0.
    """

    name: str
    link: Link
    effect: str
    prior: Prior = WEAK
    ratio: str = ""
    note: str = ""
    stated: bool = False
    intercept: bool = True
    variance_power: int = 0
    is_share: bool = False
    fixed: str = ""


LOCATION = Parameter("location", IDENTITY, "latent location")
SCALE = Parameter(
    "scale",
    LOG,
    "log sigma",
    STRONG,
    note="Coefficients named scale: are effects on log sigma.",
    variance_power=2,
)
ZERO = Parameter(
    "zero",
    LOGIT,
    "log odds of an extra zero",
    SHAPE,
    note=(
        "Coefficients named zero: are effects on the log odds of an extra zero. The other "
        "coefficients describe the counts that are not extra zeros."
    ),
    is_share=True,
)
HURDLE = Parameter(
    "zero",
    LOGIT,
    "log odds of a zero",
    note=(
        "Coefficients named zero: are effects on the log odds of a zero. The others describe the "
        "positive values alone. For an effect on the mean of all values, see contrast()."
    ),
    is_share=True,
)


def fixed_scale(reason: str) -> Parameter:
    """A scale that is 1 in every row, as the dispersion of a Poisson GLM is."""
    return Parameter("scale", LOG, "log sigma", STRONG, intercept=False, fixed=reason)
