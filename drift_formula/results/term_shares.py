"""The results' methods that compare terms with each other."""

from dataclasses import asdict

import pandas as pd

from drift_formula.data import require_rows
from drift_formula.inference.contributions import by_importance
from drift_formula.results.base import ResultsBase, results_method


class TermShares(ResultsBase):
    @results_method
    def importance(self) -> pd.Series:
        """The standard deviation of each term over the training rows, largest first.

        It is in the units of the term's effect, so it compares the terms of one part. The scale's
        follow the location's. It measures size, where `term_tests` measures evidence.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1] * 2, "g": list("ab" * 4), "y": [0, 5, 1, 8, 1, 6, 2, 9]}
        >>> drift("y | x + g ~ normal", data).fit().importance().round(3).to_dict()
        {'g': 3.0, 'x': 1.0}
        """
        each = [
            by_importance(require_rows(fitted.contributions())).add_prefix(prefix)
            for prefix, fitted in self.fitted_model.parts.items()
        ]
        return pd.concat(each).rename("importance").rename_axis("term")

    @results_method
    def concurvity(self) -> pd.DataFrame:
        """How much of each term the other terms of its part could stand in for, from 0 to 1.

        Returns
        -------
        DataFrame
            ``worst`` and ``observed`` are as in mgcv: the share of the term's variance that the
            others' columns reproduce, for its worst shape and for the fitted one. ``adjusted`` is
            the observed share less what chance explains. ``closest`` names the term that alone
            comes nearest. Networks, random effects and the only term of a part have no row.
        """
        rows = {
            prefix + label: asdict(each.concurvity) | {"closest": prefix + each.concurvity.closest}
            for prefix, fitted in self.fitted_model.parts.items()
            for label, each in require_rows(fitted.contributions()).items()
            if each.concurvity is not None
        }
        columns = ["worst", "observed", "adjusted", "closest"]
        return pd.DataFrame(list(rows.values()), pd.Index(list(rows), name="term"), columns)
