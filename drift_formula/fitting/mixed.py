"""The marginal likelihood of a model with random terms, and the limits on their size."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
from torch import Tensor

from drift_formula import limits
from drift_formula.engine.design.layout import Layout, Unnamed
from drift_formula.engine.design.matrix import Columns
from drift_formula.engine.device import real, whole
from drift_formula.engine.mixed.frailties import Frailties
from drift_formula.engine.mixed.given_effects import GivenColumns
from drift_formula.engine.mixed.groupings import Groupings
from drift_formula.engine.mixed.linear import linear_mixed
from drift_formula.engine.mixed.marginal import Given, MarginalLikelihood
from drift_formula.engine.mixed.quadrature import ORDERS, Quadrature
from drift_formula.engine.objective import Objective
from drift_formula.engine.row_sum import RowSum
from drift_formula.engine.survival.partial_likelihood import PartialLikelihood
from drift_formula.exceptions import DataError
from drift_formula.families.family import Family
from drift_formula.fitted.group_effects import GroupEffects
from drift_formula.formula.spelling import listing


def marginal_of(
    independent: RowSum,
    objective_of: Callable[[RowSum], Objective],
    groupings: Groupings,
    labels: list[str],
    by_laplace: bool,
) -> MarginalLikelihood:
    """Return the objective that integrates the random effects out.

    ``objective_of`` gives the objective of some rows in the absence of random effects. Quadrature
    is used where it can be, unless ``by_laplace`` is set.
    """
    _check_size(groupings, independent.layout.size, labels)
    if isinstance(rows := objective_of(independent), RowSum):
        if rows.squares and list(groupings.designs) == ["location"]:
            return linear_mixed(rows, rows.squares, groupings)
        alone = len(groupings.each) == 1 and groupings.each[0].size in ORDERS
        return (Quadrature if alone and not by_laplace else MarginalLikelihood).of_rows(
            rows, groupings
        )
    dense = partial(_as_columns, independent, objective_of, groupings, labels)
    if isinstance(rows, PartialLikelihood):
        return Frailties.of(rows, groupings, dense)
    return MarginalLikelihood(independent, groupings, dense())


def _as_columns(
    independent: RowSum,
    objective_of: Callable[[RowSum], Objective],
    groupings: Groupings,
    labels: list[str],
) -> Given:
    """Return the conditional likelihood in which each random effect is a column of the design."""
    if groupings.total > limits.MAX_COEFFICIENTS:
        raise DataError(
            f"{listing(labels)} has {groupings.total:,} effects. Where follow-up is cut into "
            "periods, or each group is compared with only a few others, the limit is "
            f'{limits.MAX_COEFFICIENTS:,}. Use cox or logit, or cov_type="cluster".'
        )
    blocks, order = [], []
    for grouping, span in groupings:
        dummies = Columns.dummies(whole(grouping.codes), grouping.count)
        for c, column in enumerate(grouping.columns.T):
            constant = bool((column == 1).all())
            limits.check_cells(len(column) * (not constant), grouping.count, listing(labels))
            blocks.append(
                dummies if constant else Columns.of(dummies.dense() * real(column)[:, None])
            )
            order.append(np.arange(span.start + c, span.stop, grouping.size))
    layout, location = independent.layout, independent.designs["location"]
    terms = {**layout.terms, "location": [Unnamed(groupings.total), *layout.terms["location"]]}
    on_device = (block.to(independent.weights.device) for block in blocks)
    designs = independent.designs | {
        "location": replace(location, blocks=(*on_device, *location.blocks))
    }
    joint = objective_of(
        replace(independent, designs=designs, layout=Layout(terms, layout.family_params))
    )
    places = np.concatenate(order)
    return lambda theta: partial(GivenColumns, joint, independent, places, theta)


def _check_size(groupings: Groupings, parameters: int, labels: list[str]) -> None:
    named, each = listing(labels), groupings.each
    if groupings.total > limits.MAX_RANDOM_EFFECTS:
        raise DataError(
            f"{named} has {groupings.total:,} random effects, and the limit is "
            f"{limits.MAX_RANDOM_EFFECTS:,}."
        )
    limits.check_cells(
        groupings.total, 8 * parameters, f"The regression of {named} on the other terms"
    )
    # A factor is eliminated by blocks if those before it are nested in it.
    first = 1
    while first < len(each) and all(before.within(each[first].codes) for before in each[:first]):
        first += 1
    if (crossed := sum(g.count * g.size for g in each[first:])) > limits.MAX_CROSSED_EFFECTS:
        raise DataError(
            f"{named} has {crossed:,} effects that are crossed with the largest factor, and the "
            f"limit is {limits.MAX_CROSSED_EFFECTS:,}. Nested factors do not count."
        )


def at_mean_risk(
    rows: RowSum, groupings: Groupings, groups: GroupEffects, theta: Tensor, family: Family
) -> RowSum:
    """Return the rows for a step baseline, given those with the random effects at their modes.

    The baseline needs the posterior mean of exp(b) for a random effect b, which exceeds exp(mode).
    """
    design = groupings.designs["location"] @ groupings.root(theta.cpu().numpy())
    location, half = rows.designs["location"], real(groups.factor.forms(design) / 2)
    offset = location.offset + half.to(theta.device) * family.unit("location")
    return replace(rows, designs=rows.designs | {"location": replace(location, offset=offset)})
