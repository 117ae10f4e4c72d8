"""The measures of discrimination and calibration for each kind of response."""

from dataclasses import dataclass, field, replace

import numpy as np

from drift_formula.data.dataset import Response
from drift_formula.evaluation import calibration
from drift_formula.evaluation.calibration import hazard_slope, latent_slope
from drift_formula.evaluation.held_out import ModelOf
from drift_formula.evaluation.outcomes import ALPHA, BINARY, NOMINAL, ORDINAL, SUCCESSES, SURVIVAL
from drift_formula.evaluation.scoring.recalibration import (
    EventStatus,
    line,
    linked,
    regress,
    regress_events,
)
from drift_formula.evaluation.scoring.rules import Categorical, concordant_pairs
from drift_formula.evaluation.scoring.standard_errors import (
    Measure,
    RowScores,
    Sampling,
    wald_interval,
)
from drift_formula.evaluation.scoring.survival import FollowUp, weighted_quantiles
from drift_formula.evaluation.validation_predictions import Predictions
from drift_formula.exceptions import DataError
from drift_formula.inference.calibration_curve import CalibrationCurve

MEASURES = (
    "concordance",
    "auc",
    "accuracy",
    "brier",
    "calibration_slope",
    "observed_expected",
    "coverage",
)
_MOST_CUTS = 6  # cut-points of an ordinal response, each of which gets a panel in the plot
_REGRESSIONS = {
    "plain": "linear regression on the",
    "log": "Poisson regression on the log",
    "logit": "logistic regression on the logit of the",
}
_INTERVALS = f"Coverage is that of central {1 - ALPHA:.0%} prediction intervals"


def _tied(values: np.ndarray) -> np.ndarray:
    """Round to 40 bits, so that predictions that differ only by rounding error are tied."""
    mantissa, exponent = np.frexp(values)
    return np.ldexp(np.round(mantissa * 2.0**40), exponent - 40)


@dataclass(frozen=True)
class Measures:
    """The measures of discrimination and calibration, which `gather` computes.

    Attributes
    ----------
    held : Predictions
    sampling : Sampling
    model_of : callable
        Makes the small models that estimate the calibration slopes of censored responses.
    name : str
        The name of the response.
    points : list of str
        A label for each value of ``at``.
    counted : ndarray or None
        With competing risks, the rows that had an event of the cause of interest.
    rows : dict
        Each measure's estimate, standard error and confidence interval, under its name and the
        position of its ``at``, or -1.
    curves : list of CalibrationCurve
    notes : list of str
        The definitions for the summary.
    """

    held: Predictions
    sampling: Sampling
    model_of: ModelOf
    name: str
    points: list[str]
    counted: np.ndarray | None
    rows: dict[tuple[str, int], list[float]] = field(default_factory=dict)
    curves: list[CalibrationCurve] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def gather(self, link: str) -> None:
        """``link`` names the link of the model's location."""
        outcome = self.held.targets.outcome
        if self.counted is not None:
            self._competing(self.counted)
        elif outcome == SURVIVAL:
            self._survival()
        elif outcome.censored:
            self._bounded()
        elif outcome in (BINARY, SUCCESSES):
            self._successes()
        elif not outcome.has_cdf:
            self._without_cdf(link if link in _REGRESSIONS else "plain")
        elif outcome == ORDINAL:
            self._ordinal()
        elif outcome == NOMINAL:
            self._classes()
        else:
            self._numbers()

    def _add(self, name: str, measure: Measure, scale: str = "plain", point: int = -1) -> None:
        self.rows[name, point] = self.sampling.interval(measure, scale)

    def _add_fitted_slope(self, slope: tuple[float, float], note: str) -> None:
        self.rows["calibration_slope", -1] = wald_interval(*slope, self.sampling.critical, "plain")
        self.notes.append(f"The calibration slope is {note}.")

    def _pairs(self, order: np.ndarray, seen: Response, point: int = -1) -> None:
        order, weights = _tied(order), self.held.rows.weights
        pairs = [concordant_pairs(order[at], seen.take(at), weights[at]) for at in self.held.folds]
        self._add("concordance", Measure.of(RowScores.pooled(pairs)), "logit", point)

    def _concordance(self, order: np.ndarray, note: str) -> None:
        self._pairs(order, self.held.rows.outcomes)
        self.notes.append(f"Concordance is Harrell's C of {note}.")

    def _event(self, name: str, event: EventStatus, risk: np.ndarray, point: int = -1) -> None:
        if not (event.cases.any() and event.controls.any()):
            advice = " Choose another at." if point >= 0 else ""
            raise DataError(
                f"{'Every' if event.cases.any() else 'No'} held-out row has the event {name}, so "
                f"its risks cannot be validated.{advice}"
            )
        risk = _tied(risk.clip(0, 1))
        self._add("auc", event.auc(risk, self.held.folds), "logit", point)
        self._add("brier", event.brier(risk), "logit", point)
        self._add("observed_expected", event.observed_expected(risk), "log", point)
        self.curves.append(calibration.of_risk(name, event, risk, self.sampling))

    def _events_up_to_points(self) -> None:
        """Add the measures of the event Y <= at, whose status must be known in every row."""
        seen, held = self.held.rows.outcomes, self.held
        for point, value in enumerate(held.targets.points):
            name, below = f"{self.name} ≤ {self.points[point]}", seen.upper <= value
            if held.targets.outcome.discrete:
                below = seen.value <= value
            elif unknown := np.count_nonzero(~below & (seen.lower < value)):
                raise DataError(
                    f"Whether {name} is not known in {unknown:,} row(s), whose bounds lie on "
                    "either side. Choose an at that no interval spans, or leave it out."
                )
            event = EventStatus.known(below, held.rows.weights)
            self._event(name, event, held.columns["risk"][point], point)
        if len(held.targets.points):
            self.notes.append(f"A measure with an at refers to the event {self.name} ≤ at.")

    def _quantiles(self, shares: calibration.Proportions) -> None:
        """Add the coverage of a censored response, if enough is known about both its tails."""
        if shares[0] and shares[-1]:
            self.rows["coverage", -1] = self.sampling.wilson_interval(shares[-1] - shares[0])
            self.notes.append(f"{_INTERVALS}, allowing for censoring.")
        else:
            self.notes.append("There is no coverage: censoring hides the ends of most intervals.")

    def _survival(self) -> None:
        held, targets = self.held, self.held.targets
        rows = FollowUp.of(held.rows.outcomes, held.rows.weights)
        self._concordance(held.columns["order"], "the risks at the median follow-up")
        slope = hazard_slope(self.model_of, held, self.sampling)
        self._add_fitted_slope(slope, "the Cox regression coefficient of the predicted log hazard")
        for point, time in enumerate(targets.points):
            name = f"{self.name} ≤ {self.points[point]}"
            self._event(name, EventStatus.by(rows, time), held.columns["risk"][point], point)
        self._note_weighting("Concordance and the slope use all follow-up.")
        levels = np.where(rows.event, held.centiles("upper"), held.centiles("lower"))
        self._quantiles(calibration.right_censored_proportions(levels, rows.event, rows.weights))

    def _note_weighting(self, before: str) -> None:
        self.notes.append(
            f"{before} The other measures use inverse probability of censoring weights, so "
            "censoring must not depend on the covariates."
        )
        if self.held.rows.outcomes.entry is not None:
            self.notes.append("Each risk is conditional on entry, with the covariates held fixed.")

    def _competing(self, counted: np.ndarray) -> None:
        held, seen = self.held, self.held.rows.outcomes
        # A model of one cause reads the others as censoring, which here they are not.
        rows = replace(FollowUp.of(seen, held.rows.weights), event=np.asarray(seen.cause) > 0)
        for point, time in enumerate(held.targets.points):
            event, risk = EventStatus.by(rows, time, counted), held.columns["risk"][point]
            self._event(f"cause {held.targets.cause} by {self.points[point]}", event, risk, point)
            slope = regress_events([event], [line(linked(risk, "logit"))]).slope
            self._add("calibration_slope", slope, point=point)
            case = counted & (rows.time <= time)
            ends = np.where(rows.event & ~counted, time, rows.time.clip(max=time))
            self._pairs(
                -risk, Response(ends, np.where(case, ends, np.inf), seen.entry, ends, case), point
            )
        self.notes.append(
            "Risks are cumulative incidences, and a row that ended in another cause is a control. "
            "The calibration slope is from a logistic regression on their log odds."
        )
        self._note_weighting("Concordance is Wolbers' form of Harrell's C, truncated at the time.")

    def _bounded(self) -> None:
        held = self.held
        self._concordance(held.columns["order"], "the pairs whose order is known from their bounds")
        self._latent_slope()
        self._events_up_to_points()
        bounds = held.centiles("lower"), held.centiles("upper")
        shares = calibration.interval_censored_proportions(*bounds, held.rows.weights)
        self._quantiles(shares)
        self.curves.append(calibration.of_quantiles(self.name, shares, self.sampling))

    def _latent_slope(self) -> None:
        slope = latent_slope(self.model_of, self.held, self.sampling)
        self._add_fitted_slope(
            slope, "from a regression of the response on its prediction, as normal scores"
        )

    def _successes(self) -> None:
        rows, levels = self.held.rows, self.held.targets.levels
        event = EventStatus.known(rows.outcomes.value, rows.weights, rows.trials)
        risk = self.held.columns["mean"] / event.size
        name = f"{self.name} = {levels[1]}".removesuffix(" = True") if levels else self.name
        self._event(name, event, risk)
        self.rows["concordance", -1] = self.rows["auc", -1]
        self._add("calibration_slope", regress_events([event], [line(linked(risk, "logit"))]).slope)
        self.notes.append("The calibration slope is from a logistic regression on the log odds.")
        if rows.trials is not None:
            self.notes.append("Each trial counts once, and standard errors are clustered by row.")
        if "covered" in self.held.columns:
            self._coverage()

    def _ordinal(self) -> None:
        held, y, levels = self.held, self.held.rows.outcomes.value, self.held.targets.levels
        weights, below = held.rows.weights, held.columns["below"]
        self._concordance(held.columns["mean"], "the mean predicted position among the levels")
        cuts = np.unique(y)[:-1].astype(int)
        if not len(cuts):
            raise DataError(f"Every held-out row has {self.name} = {levels[int(y[0])]}.")
        if len(cuts) > _MOST_CUTS:
            spaced = weighted_quantiles(y, weights, np.arange(1, _MOST_CUTS + 1) / (_MOST_CUTS + 1))
            cuts = np.unique(spaced.clip(max=cuts[-1])).astype(int)
        events = [EventStatus.known(y <= cut, weights) for cut in cuts]
        designs = [line(linked(below[cut], "logit"), j, len(cuts)) for j, cut in enumerate(cuts)]
        self._add("calibration_slope", regress_events(events, designs).slope)
        self.notes.append("The calibration slope is common to all the cumulative log odds.")
        self._events_up_to_points()
        if len(held.targets.points):
            return
        losses = ((below - (y <= np.arange(len(below))[:, None])) ** 2).sum(0)
        self._add("brier", Measure.of(RowScores.mean_of(losses, weights)), "log")
        self.notes.append("brier is summed over the cut-points: the ranked probability score.")
        for cut, event in zip(cuts, events, strict=True):
            name, risk = f"{self.name} ≤ {levels[cut]}", _tied(below[cut].clip(0, 1))
            self.curves.append(calibration.of_risk(name, event, risk, self.sampling))

    def _classes(self) -> None:
        held, y, levels = self.held, self.held.rows.outcomes.value, self.held.targets.levels
        weights, shares = held.rows.weights, _tied(held.columns["classes"].clip(0, 1))
        events = {k: EventStatus.known(y == k, weights) for k in np.unique(y).astype(int)}
        if len(events) < 2:
            raise DataError(f"Every held-out row has {self.name} = {levels[int(y[0])]}.")
        areas = [event.auc(shares[k], held.folds) for k, event in events.items()]
        influence = np.mean([area.influence for area in areas], 0)
        self._add("auc", Measure(float(np.mean([a.value for a in areas])), influence), "logit")
        table = Categorical(shares.T)
        self._add("accuracy", Measure.of(RowScores.mean_of(table.accuracy(y), weights)), "logit")
        self._add("brier", Measure.of(RowScores.mean_of(table.brier(y), weights)), "log")
        designs = [line(linked(shares[k], "logit"), j, len(events)) for j, k in enumerate(events)]
        self._add("calibration_slope", regress_events([*events.values()], designs).slope)
        self.notes.append(
            "auc is the mean over the classes, each against the rest, and brier is their sum. The "
            "calibration slope is common to all their log odds."
        )
        for point, k in enumerate(held.targets.points.astype(int)):
            event = EventStatus.known(y == k, weights)
            self._event(f"{self.name} = {levels[k]}", event, shares[k], point)
        if len(held.targets.points):
            self.notes.append(f"A measure with an at refers to the event {self.name} = at.")
            return
        for k, event in events.items():
            name = f"{self.name} = {levels[k]}"
            self.curves.append(calibration.of_risk(name, event, shares[k], self.sampling))

    def _without_cdf(self, scale: str) -> None:
        rows = self.held.rows
        binary = scale == "logit" and np.isin(rows.outcomes.value, (0, 1)).all()
        if binary or rows.trials is not None:
            self._successes()
        else:
            self._means(scale)

    def _means(self, scale: str) -> None:
        held, y, weights = self.held, self.held.rows.outcomes.value, self.held.rows.weights
        self._concordance(mean := _tied(held.columns["mean"]), "the predicted means")
        design = line(linked(mean, scale))
        self._add("calibration_slope", regress(design, y, np.ones(len(y)), weights, scale).slope)
        self.notes.append(f"The calibration slope is from a {_REGRESSIONS[scale]} predicted mean.")
        self.curves.append(calibration.of_mean(self.name, y, mean, scale, self.sampling))
        if y.min() >= 0 and mean.min() > 0 and not len(held.targets.points):
            self._add("observed_expected", Measure.of(RowScores(y, mean, weights)), "log")

    def _numbers(self) -> None:
        held, weights = self.held, self.held.rows.weights
        if np.isfinite(held.columns["mean"]).all():
            self._means("log" if held.targets.outcome.discrete else "plain")
        else:
            self._concordance(held.columns["order"], "the probabilities of exceeding the median")
            self._latent_slope()
        self._events_up_to_points()
        self._coverage()
        shares = calibration.uncensored_proportions(
            held.centiles("lower"), held.centiles("upper"), weights
        )
        self.curves.append(calibration.of_quantiles(self.name, shares, self.sampling))

    def _coverage(self) -> None:
        columns, weights = self.held.columns, self.held.rows.weights
        covered = Measure.of(RowScores.mean_of(columns["covered"], weights))
        self.rows["coverage", -1] = self.sampling.wilson_interval(covered)
        nominal = f"{np.average(columns['nominal'], weights=weights):.1%}"
        if nominal == f"{1 - ALPHA:.1%}":
            self.notes.append(f"{_INTERVALS}.")
        else:
            self.notes.append(f"{_INTERVALS}, which include their ends and should hold {nominal}.")
