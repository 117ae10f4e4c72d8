"""The results' methods for whole terms: their tests, effects, sizes and random effects."""

from collections.abc import Callable
from dataclasses import asdict
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import pandas as pd

from drift_formula.data import require_rows
from drift_formula.exceptions import FormulaError, warn
from drift_formula.fitted.classes import of_class
from drift_formula.fitted.model import FittedModel
from drift_formula.formula.spelling import listing
from drift_formula.inference import effects, proportionality, variance_components
from drift_formula.inference.contributions import by_importance
from drift_formula.inference.term_tests import tests_table
from drift_formula.results.base import ResultsBase, results_method

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Table = TypeVar("Table", pd.Series, pd.DataFrame)


class TermMethods(ResultsBase):
    @results_method
    def term_tests(self) -> pd.DataFrame:
        """Test whether each term is zero.

        The levels of a factor are tested jointly. The tests are of type II, as in R's
        ``car::Anova``: a term is tested as if the interactions that contain it were absent, so no
        test depends on a reference level. A network that was trained by gradient steps has no test.

        Returns
        -------
        DataFrame
            For each term, its effective degrees of freedom ``edf``, and the ``statistic``, ``df``
            and ``pvalue`` of its test. If any test is an F test, there is also ``df_denom``, which
            is infinite for a chi-squared statistic.
        """
        return tests_table(self.fitted_model.tests())

    @results_method
    def check_proportionality(self) -> pd.DataFrame:
        """Test the assumption of proportional hazards or proportional odds, by score tests.

        For hazards, the test is that of R's ``cox.zph``. For other models, the null hypothesis is
        that a term shifts the whole latent distribution by the same amount. A rejection at the 5%
        level also gives a warning that names the ``varying`` term to add.

        Returns
        -------
        DataFrame
            The ``statistic``, ``df`` and ``pvalue`` for each location term, and for all of them
            jointly in the row ``global``.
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
        """Return one term's contribution to its linear predictor, with a confidence band.

        Smooth and numeric terms have mean 0 over the training data, and a factor is 0 at its
        reference level. Three kinds of term give a coefficient instead. For ``lags`` without
        ``at``, it is the coefficient of each lag. For ``varying(x)``, it is the whole coefficient
        of x along the response, and ``at`` holds values of the response. For a smooth with a
        numeric ``by=z``, it is the coefficient of z, unless ``at`` includes z or ``combined`` is
        True.

        Parameters
        ----------
        term : str
            The term's name in `term_tests`, such as ``"nb(x)"``, ``"district"`` or
            ``"scale:nb(x)"``. For ``multinomial`` it follows a class, as in ``"train:nb(x)"``, and
            the effect is on that class's log odds against the reference.
        at : DataFrame, optional
            Values of the term's covariates. By default a grid over their training range.
        alpha : float, default 0.05
            The band has the confidence level ``1 - alpha``.
        simultaneous : bool, default False
            Whether the band holds for all the points at once, instead of pointwise.
        reference : value, dict or DataFrame of one row, optional
            A point whose effect is subtracted. For ``cox``, the exponentials of the effect and its
            bounds are then a hazard ratio curve. For a term with ``by=``, the result is the whole
            difference between the points, including the main effects of its covariates.
        combined : bool, default False
            Whether to add the terms that use only this term's covariates, such as ``x + g`` to
            ``x:g``.

        Returns
        -------
        DataFrame
            The term's covariates, followed by ``effect``, ``se``, ``lower`` and ``upper``.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"x": [0, 0, 1, 1], "y": [-1.0, 1.0, 4.0, 6.0]}
        >>> drift("y | x ~ normal", data).fit().partial_effect("x", [2], reference=0).round(2)
           x  effect    se  lower  upper
        0  2    10.0  2.83  -2.17  22.17
        """
        fitted, term = of_class(*_of_term(self.fitted_model, term))
        asked = term, at, alpha, simultaneous, reference, combined
        return effects.partial_effect(fitted, *asked)

    @results_method
    def importance(self) -> pd.Series:
        """Return the standard deviation of each term's effect over the training data.

        It is in the units of the linear predictor, so it compares the terms of one parameter. It
        measures the size of an effect, whereas `term_tests` measures the evidence for it.

        Returns
        -------
        Series
            The location's terms from the largest down, followed by those of each other parameter.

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
        """Measure how much of each term the other terms of the same parameter can reproduce.

        Concurvity is the nonlinear analogue of collinearity, and ranges from 0 to 1.

        Returns
        -------
        DataFrame
            ``worst`` and ``observed`` are as in mgcv: the share of the term's variance that the
            other terms' columns reproduce, for its worst possible shape and for the fitted one.
            ``adjusted`` is the observed share less what chance would explain. ``closest`` names the
            single term that reproduces most. Networks, random effects and the only term of a
            parameter have no row.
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
        """The estimated standard deviation of each random effect."""
        return _by_cause(self.fitted_model, variance_components.random_sd)

    @results_method
    def random_cov(self, term: str | None = None) -> pd.DataFrame:
        """Return the estimated covariance matrix of a random term's effects.

        It is in the units of the term's linear predictor.

        Parameters
        ----------
        term : str, optional
            The term's name in `term_tests`, or the name of its grouping factor. It can be left out
            if the model has only one random term.
        """
        fitted, term = _of_term(self.fitted_model, term)
        placed = variance_components.find_random(fitted, term)
        found = variance_components.Components.of(fitted, placed)
        return pd.DataFrame(found.matrix, list(found.names), list(found.names))

    @results_method
    def random_effects(self, term: str | None = None, alpha: float = 0.05) -> pd.DataFrame:
        """Return each group's predicted random effects, as deviations from the overall mean.

        Parameters
        ----------
        term : str, optional
            The random term, as in `random_cov`.
        alpha : float, default 0.05
            The intervals have the level ``1 - alpha``.

        Returns
        -------
        DataFrame
            The name of the ``effect``, and its ``estimate``, ``se``, ``lower`` and ``upper``,
            indexed by group. Its ``plot()`` method draws a caterpillar plot.

        Examples
        --------
        >>> from drift_formula import drift
        >>> data = {"g": list("aabbcc"), "y": [1.0, 3.0, 1.0, 3.0, 7.0, 9.0]}
        >>> drift("y | (1 | g) ~ normal", data).fit().random_effects()["estimate"].round(2).tolist()
        [-1.83, -1.83, 3.67]
        """
        fitted, term = _of_term(self.fitted_model, term)
        placed = variance_components.find_random(fitted, term)
        table = variance_components.level_effects(fitted, placed, alpha)
        return LevelEffects.of(table, placed.name, fitted.effect_scale(placed.part))


class LevelEffects(pd.DataFrame):
    """A DataFrame whose ``plot()`` is a caterpillar plot. Frames derived from it are plain."""

    _metadata: ClassVar[list[str]] = ["_label", "_scale"]
    _label: str
    _scale: str

    @classmethod
    def of(cls, table: pd.DataFrame, label: str, scale: str) -> "LevelEffects":
        found = cls(table)
        found._label, found._scale = label, scale
        return found

    def plot(self, ax: Any = None) -> "Figure":  # type: ignore[override]
        """Plot the groups in order of size with their intervals, in a panel for each effect."""
        from drift_formula.plots import marks, style

        return style.draw(list(marks.caterpillars(self, self._label, marks.Scale(self._scale))), ax)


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
