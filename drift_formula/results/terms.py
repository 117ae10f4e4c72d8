"""x"""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import pandas as pd

from drift_formula.data import require_rows
from drift_formula.exceptions import FormulaError, warn
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.spelling import listing
from drift_formula.inference import effects, proportionality, variance_components
from drift_formula.inference.contributions import by_importance
from drift_formula.results.base import ResultsBase, results_method

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Table = TypeVar("Table", pd.Series, pd.DataFrame)


class TermMethods(ResultsBase):
    @results_method
    def term_tests(self) -> pd.DataFrame:
        """Each term's ``edf``, and the ``statistic``, ``df`` and ``pvalue`` of a test that it is 0.

        A factor is tested jointly. A network trained by gradient steps has no test.
        """
        tests, columns = self.fitted_model.tests(), ["edf", "statistic", "df", "pvalue"]
        index = pd.Index(list(tests), name="term")
        return pd.DataFrame(map(asdict, tests.values()), index, columns, dtype=float)

    @results_method
    def check_proportionality(self) -> pd.DataFrame:
        """Score tests of proportional hazards as in R's ``cox.zph``, or of proportional odds.

        For other models the test is that a term shifts the whole latent distribution equally. A
        rejection at 5% comes with a warning that names the ``varying`` term to add.

        Returns
        -------
        DataFrame
            ``statistic``, ``df`` and ``pvalue`` for each location term, and ``global``.
        """
        return _by_cause(self.fitted_model, _proportionality)

    @results_method
    def partial_effect(
        self,
        term: str,
        at: Any = None,
        alpha: float = 0.05,
        *,
        simultaneous: bool = False,
        reference: Any = None,
        combined: bool = False,
    ) -> pd.DataFrame:
        """One term's contribution to the linear predictor of its parameter.

        Smooth and numeric terms have mean 0 over the training rows, and a factor is 0 at its
        reference level. For ``lags`` without ``at``, it is the coefficient of each lag. For
        ``varying(x)`` it is the whole coefficient of x along the response, and ``at`` holds values
        of the response. With a numeric ``by=z`` it is the coefficient of z, unless ``at`` gives z
        or it is ``combined``.

        Parameters
        ----------
        term : str
            As in `term_tests`: ``"nb(x)"``, ``"district"`` or ``"scale:nb(x)"``.
        at : DataFrame, optional
            Values of the term's variables. By default a grid over their training range.
        alpha : float, default 0.05
        simultaneous : bool, default False
            Whether the band is to hold at all these points at once.
        reference : value, dict or DataFrame of one row, optional
            A point whose effect is subtracted. For ``cox``, the exponentials of the effect and its
            limits are then a hazard-ratio curve. For a term with ``by=``, the result is the whole
            difference between the points, with the main effects of its variables.
        combined : bool, default False
            Whether to add the terms that read only this term's variables: ``x + g`` to ``x:g``.

        Returns
        -------
        DataFrame
            The term's variables, then ``effect``, ``se``, ``lower`` and ``upper``.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | x ~ normal", data).fit().partial_effect("x", [2], reference=0).round(2)
           x  effect   se  lower  upper
        0  2    10.0  2.0   6.08  13.92
        """
        fitted, term = _of_term(self.fitted_model, term)
        asked = term, at, alpha, simultaneous, reference, combined
        return effects.partial_effect(fitted, *asked)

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
        sizes = _by_cause(
            self.fitted_model, lambda fit: by_importance(require_rows(fit.contributions()))
        )
        return sizes.rename("importance").rename_axis("term")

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

    @property
    @results_method
    def random_sd(self) -> pd.Series:
        """The standard deviation of each random effect."""
        return _by_cause(self.fitted_model, variance_components.random_sd)

    @results_method
    def random_cov(self, term: str | None = None) -> pd.DataFrame:
        """The covariance matrix of a random term's effects, in the units of its part.

        ``term`` is as in `term_tests`, or the name of its groups. One alone need not be named.
        """
        fitted, term = _of_term(self.fitted_model, term)
        placed = variance_components.find_random(fitted, term)
        found = variance_components.Components.of(fitted, placed)
        return pd.DataFrame(found.matrix, list(found.names), list(found.names))

    @results_method
    def random_effects(self, term: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Each group's estimated effects, as distances from the mean of all groups.

        Returns
        -------
        DataFrame
            On the groups, with the ``effect``'s name, ``estimate``, ``se``, ``lower`` and
            ``upper``. Its ``plot()`` is a caterpillar plot.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"g": list("aabbcc"), "y": [1.0, 3.0, 1.0, 3.0, 7.0, 9.0]}
        >>> drift("y | (1 | g) ~ normal", data).fit().random_effects()["estimate"].round(2).tolist()
        [-1.75, -1.75, 3.5]
        """
        fitted, term = _of_term(self.fitted_model, term)
        placed = variance_components.find_random(fitted, term)
        table = variance_components.level_effects(fitted, placed, alpha)
        return LevelEffects.of(table, placed.label, fitted.effect_scale(placed.part))


class LevelEffects(pd.DataFrame):
    """A DataFrame whose ``plot()`` is a caterpillar plot. Any derived one is plain."""

    _metadata: ClassVar[list[str]] = ["_label", "_scale"]
    _label: str
    _scale: str

    @classmethod
    def of(cls, table: pd.DataFrame, label: str, scale: str) -> "LevelEffects":
        found = cls(table)
        found._label, found._scale = label, scale
        return found

    def plot(self, ax: Any = None) -> "Figure":  # type: ignore[override]
        """The levels in order of size with their limits, in a panel for each effect."""
        from drift_formula.plots import marks, style
        from drift_formula.plots.caterpillar import caterpillars

        return style.draw(list(caterpillars(self, self._label, marks.Scale(self._scale))), ax)


def _by_cause(fitted: FittedModel, table: Callable[[FittedModel], Table]) -> Table:
    """Return the model's table, or those of its competing causes with their names as prefixes."""
    if not fitted.encoder.by_cause:
        return table(fitted)
    return pd.concat([table(part).add_prefix(p, axis=0) for p, part in fitted.parts.items()])


def _of_term(fitted: FittedModel, term: Any) -> tuple[FittedModel, Any]:
    """Return the model that has this term, and the term's name without the prefix of a cause."""
    for prefix, part in fitted.parts.items():
        if str(term).startswith(prefix):
            return part, term.removeprefix(prefix) if prefix else term
    raise FormulaError(
        f"{term!r} names no cause. The terms are {listing(list(fitted.tests()), 20)}."
    )


def _proportionality(fitted: FittedModel) -> pd.DataFrame:
    tests = proportionality.check_proportionality(fitted)
    if remedy := proportionality.remedy(tests, fitted):
        warn(remedy, UserWarning)
    return tests
