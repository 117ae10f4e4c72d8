"""How much of a term the other terms of its part could stand in for."""

import numpy as np
import torch
from torch import Tensor

from drift_formula.data import Dataset
from drift_formula.engine.design.layout import Placed
from drift_formula.engine.device import REAL, real
from drift_formula.fitted.model import FittedModel
from drift_formula.fitted.term_statistics import Concurvity
from drift_formula.terms.term import Term

# They give a share to about 0.01, at the cost of one step of a fit.
MOST_ROWS, MOST_COLUMNS = 4000, 1000
_RIDGE = 1e-9


def concurvities(
    fit: FittedModel, rows: Dataset, effects: dict[str, np.ndarray]
) -> dict[str, Concurvity]:
    """Of rows in random order. Networks and integrated terms have no columns to compare."""
    rows, found = rows.take(slice(MOST_ROWS)), dict[str, Concurvity]()
    for part in fit.predictors:
        terms = {
            label: placed
            for label, placed in fit.by_label().items()
            if placed[0].part == part and label in effects and np.ptp(effects[label][:MOST_ROWS])
            if not (placed[0].term.integrated or fit.is_trained(placed[0].term))
        }
        if len(terms) > 1:
            found |= _of_part(terms, rows, effects)
    return found


def _of_part(
    terms: dict[str, list[Placed[Term]]], rows: Dataset, effects: dict[str, np.ndarray]
) -> dict[str, Concurvity]:
    shares = real(rows.weights / rows.weights.sum())
    count = 1 / float(shares @ shares)
    each = _widest([p.term.width for placed in terms.values() for p in placed], count)
    bases, targets = [], []
    for label, placed in terms.items():
        leading = (p.term.columns(rows).dense()[:, : each - 1] for p in placed)
        columns = torch.cat([real(effects[label][:MOST_ROWS])[:, None], *leading], 1)
        columns = (columns - shares @ columns) * shares.sqrt()[:, None]
        columns = torch.nn.functional.normalize(columns, dim=0, eps=1e-300)
        values, vectors = torch.linalg.eigh(columns.T @ columns)
        bases.append(columns @ (vectors * values.rsqrt())[:, values > 1e-10])
        targets.append(bases[-1].T @ columns[:, 0])
    widths, joined = [basis.shape[1] for basis in bases], torch.cat(bases, 1)
    gram = joined.T @ joined
    values, vectors = torch.linalg.eigh(gram)
    root, rank = vectors * (values.clamp(min=0) + _RIDGE).rsqrt(), int((values > 1e-7).sum())
    found, labels = {}, list(terms)
    for j, (own, cross) in enumerate(zip(root.split(widths), gram.split(widths), strict=True)):
        # The inverse of a diagonal block of the inverse is what the other terms leave of it.
        inverse, shapes = torch.linalg.eigh(own @ own.T)
        left = (1 / inverse).clamp(0, 1)
        unexplained = float((targets[j] @ shapes).square() @ left)
        others = rank - int((left > 1e-7).sum())
        singly = torch.stack([c.square().sum() for c in (targets[j] @ cross).split(widths)])
        singly = _adjusted(1 - singly, torch.tensor(widths, dtype=REAL), count)
        singly[j] = -torch.inf
        adjusted = float(_adjusted(real(unexplained), real(others), count).clamp(min=0))
        closest = labels[int(singly.nan_to_num(-torch.inf).argmax())]
        found[labels[j]] = Concurvity(1 - float(left.min()), 1 - unexplained, adjusted, closest)
    return found


def _widest(widths: list[int], count: float) -> int:
    """How many columns each may keep. With more than half as many as rows, all explain all."""
    sizes = np.arange(1, min(max(widths) + 1, MOST_COLUMNS) + 1)
    totals = np.minimum.outer(sizes, widths).sum(1)
    return int(sizes[totals <= min(count / 2, MOST_COLUMNS)].max(initial=1))


def _adjusted(unexplained: Tensor, columns: Tensor, count: float) -> Tensor:
    spare = count - 1 - columns
    return (1 - unexplained * (count - 1) / spare).masked_fill(spare < 1, torch.nan)
