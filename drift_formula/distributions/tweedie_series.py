"""The sums over the number of gamma amounts that give Tweedie's density and cdf.

Their terms are bell-shaped in that number j. A wide bell is summed at every few values of j, which
is accurate to eight digits while the stride is below its standard deviation. See "Series evaluation
of Tweedie exponential dispersion model densities".
"""

from collections.abc import Iterator

import numpy as np
import torch
from scipy import special
from torch import Tensor

_REACH = 6.5  # standard deviations on each side of the largest term
_MOST = 1e12  # amounts, beyond which the terms have no accurate digits


def _windows(
    peak: Tensor, sd: Tensor, reach: Tensor, wanted: Tensor
) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
    """Yield groups of the ``wanted`` entries, each with its values of j and their stride.

    Entries whose terms start at j = 1 share their values, and are grouped by how many they need.
    """
    peak, reach = peak.nan_to_num(1.0).clamp(max=_MOST), reach.nan_to_num(0.0)
    first, last = (peak - reach).floor(), peak + reach + 5
    groups = torch.where(first > 1, 0, (last / 8).ceil()).where(wanted, -1)
    for group in groups.unique().tolist():
        if group < 0:
            continue
        index = (groups == group).nonzero()[:, 0]
        if group:
            yield index, torch.arange(1, 8 * group + 1).to(peak)[None], peak.new_ones(1)
        else:
            stride = sd[index].floor().clamp(min=1)
            count = int(((last - first)[index] / stride).max()) + 1
            yield index, first[index, None] + stride[:, None] * torch.arange(count).to(sd), stride


def log_series(log_peak: Tensor, shape: Tensor, wanted: Tensor) -> Tensor:
    """Return the log of the sum over j of exp(j z) / (j! gamma(j shape)), where it is ``wanted``.

    z = (1 + shape) log_peak + shape log(shape), so the largest term is near j = exp(log_peak). The
    result has exact first and second derivatives, which are moments of j.
    """
    z = (1 + shape) * log_peak + shape * shape.log()
    with torch.no_grad():
        peak, flat_z, shapes, chosen = (
            each.expand_as(z).flatten() for each in (log_peak.exp(), z, shape, wanted)
        )
        sd = (peak.nan_to_num(1.0).clamp(max=_MOST) / (1 + shapes)).sqrt()
        constant = bool((shapes == shapes[:1]).all())
        found = z.new_zeros(6 if z.requires_grad else 1, len(peak))
        for index, j, stride in _windows(peak, sd, _REACH * sd, chosen):
            total = j * (shapes[:1, None] if constant else shapes[index, None])
            logs = torch.addcmul(-(j + 1).lgamma() - total.lgamma(), j, flat_z[index, None])
            largest = logs.amax(1, keepdim=True)
            terms = logs.sub_(largest).clamp_(min=-100).exp_()
            sums = terms.sum(1, keepdim=True)
            found[0, index] = (largest + sums.log())[:, 0] + stride.log()
            if z.requires_grad:
                found[1:, index] = _derivatives(terms.div_(sums), j, total)
    value, *slopes = found.view(-1, *z.shape)
    if not slopes:
        return value
    (by_z, by_shape, zz, mixed, ss), dz, ds = slopes, z - z.detach(), shape - shape.detach()
    return value + dz * (by_z + zz * dz / 2 + mixed * ds) + ds * (by_shape + ss * ds / 2)


def _derivatives(shares: Tensor, j: Tensor, total: Tensor) -> Tensor:
    """The first and second derivatives of the log sum in z and the shape, from its terms."""
    slope = -j * total.digamma()
    a, b = j - j[:, :1], slope - slope[:, :1]  # shifted, so that their variances keep their digits
    features = torch.broadcast_tensors(a, b, a * a, a * b, b * b - j * j * total.polygamma(1))
    mean_a, mean_b, aa, ab, bb = torch.einsum("ij,kij->ki", shares, torch.stack(features))
    first = mean_a + j[:, 0], mean_b + slope[:, 0]
    return torch.stack([*first, aa - mean_a**2, ab - mean_a * mean_b, bb - mean_b**2])


def summed_tails(
    x: Tensor, rate: Tensor, shape: Tensor, likeliest: Tensor
) -> tuple[np.ndarray, np.ndarray]:
    """Return both tails at x of a sum of Poisson(``rate``) gamma amounts, each of scale 1.

    The tail on the far side of the mean is summed, around the ``likeliest`` number given x.
    """
    size = np.broadcast_shapes(x.shape, shape.shape)
    x, rate, shape, peak = (each.expand(size).flatten() for each in (x, rate, shape, likeliest))
    above, found = peak > rate, torch.zeros_like(x)
    root = peak.nan_to_num(1.0).clamp(max=_MOST).sqrt()
    for function, wanted in (special.gammaincc, above), (special.gammainc, ~above & (x > 0)):
        for index, j, stride in _windows(peak, root / (1 + shape).sqrt(), _REACH * root, wanted):
            mean = rate[index, None]
            masses = (j * mean.log() - mean - (j + 1).lgamma()).exp()
            tails = function((j * shape[index, None]).numpy(), x[index, None].numpy())
            found[index] = (masses * torch.from_numpy(tails)).sum(1) * stride
    lower = torch.where(above, 1 - found, found + (-rate).exp())
    upper = found.where(above, -(-rate).expm1() - found)
    return lower.view(size).numpy(), upper.view(size).numpy()
