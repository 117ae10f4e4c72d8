"""What must hold of any fit: it is a proper distribution, and the same for the same information."""

import dis
import re
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import dataclass, field

import numpy as np

from drift_formula import ConvergenceWarning, DataError, DataWarning

from .cases import QUASI, STEP_BASELINES
from .refusals import expected_refusals

LEVELS = np.array([[0.001], [0.3], [0.5], [0.95]])
# Smoothing stops within 0.03 standard errors, and a probability's is at most a half.
TOLERANCE = 0.015


@dataclass
class Outcome:
    """What happened to a case.

    Attributes
    ----------
    converged : bool or None
        None if the model was not fitted.
    answered : set of str
        The attributes and methods of the results that returned an answer.
    refusals, faults : dict
        For each step, the message of an expected refusal, or a description of what went wrong.
    """

    fits: int = 0
    converged: bool | None = None
    answered: set = field(default_factory=set)
    refusals: dict = field(default_factory=dict)
    faults: dict = field(default_factory=dict)

    @contextmanager
    def step(self, name, case, allowed=()):
        """Run a step, which must be refused if and only if `REFUSALS` says so.

        It may also be refused with an error of an ``allowed`` class. Any other exception is a
        fault, and so is a warning that is not the package's own.
        """
        expected = expected_refusals(name, case)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            try:
                yield
                missed = [each.message for each in expected if each.certain]
                assert not missed, f"it should have been refused with {missed}"
            except Exception as error:
                documented = any(re.search(each.message, str(error)) for each in expected)
                if _is_refusal(error) and (documented or isinstance(error, allowed)):
                    self.refusals[name] = str(error)
                else:
                    place = traceback.extract_tb(error.__traceback__)
                    inside = [each for each in place if "drift_formula" in each.filename] or place
                    where = f"{inside[-1].filename.rpartition('/')[2]}:{inside[-1].name}"
                    self.faults[name] = f"{type(error).__name__} in {where}: {error}"[:400]
        for each in caught:
            if each.category not in (ConvergenceWarning, DataWarning, UserWarning):
                where = f"{each.filename.rpartition('/')[2]}:{each.lineno}"
                self.faults.setdefault(name, f"{each.category.__name__} in {where}: {each.message}")

    def fit(self, case, rows):
        results = case.fit(rows)
        self.fits += 1
        return results


def _is_refusal(error):
    """Whether a ``raise`` of the package's own made it, and not a library that it called."""
    last = error.__traceback__
    while last.tb_next:
        last = last.tb_next
    frame = last.tb_frame
    return (
        isinstance(error, ValueError | AttributeError)
        and frame.f_globals["__name__"].startswith("drift_formula")
        and dis.opname[frame.f_code.co_code[last.tb_lasti]] == "RAISE_VARARGS"
    )


def examine(case, *further, hard=False):
    """Fit a case, check its distribution, and return the `Outcome`.

    If the fit converges, each ``further`` check gets the outcome, the case, its rows and the
    results. ``hard`` data may be refused with a `DataError`, whatever the model.
    """
    outcome, rows, results = Outcome(), case.rows(), None
    with outcome.step("fit", case, allowed=DataError if hard else ()):
        results = outcome.fit(case, rows)
        outcome.converged = converged(results)
    if results is not None:
        with outcome.step("proper", case):
            check_proper(case, rows, results)
    if outcome.converged:
        for check in further:
            check(outcome, case, rows, results)
    return outcome


def is_cheap(results):
    """Whether nothing is smoothed, so that a fit is a few Newton steps. LoAIR has no edf."""
    return hasattr(results, "edf") and results.edf % 1 == 0 and not len(results.random_sd)


def converged(results):
    return getattr(results, "converged", True)


def points(rows):
    """Values of the response at which to ask."""
    for name in ("time", "early", "y", "cost", "amount", "lower", "visits", "claims", "grade"):
        if name in rows:
            return np.unique(np.nanquantile(rows[name], [0.3, 0.7], method="lower")).tolist()
    return [1] if "trials" in rows else [0.5] if "share" in rows else [0]


def chances(case, results, rows, at):
    """A probability for each row, whatever the model can give."""
    if case.name == "clogit":
        odds = results.predict(rows)
        return np.tanh((odds - odds.groupby(rows["matched"]).transform("mean")).to_numpy() / 2) / 2
    if case.name == "finegray":
        return results.predict(rows, "incidence", at).to_numpy().T
    if case.name == "multinomial":
        return results.predict(rows).to_numpy().T
    if case.name in QUASI:
        return np.tanh(results.predict(rows).to_numpy())
    return results.distribution(rows).cdf(np.array(at, dtype=float)[:, None])


def check_proper(case, rows, results):
    if case.name in ("clogit", "finegray", "multinomial", *QUASI):
        found = chances(case, results, rows, points(rows))
        assert not (abs(found) > 1).any(), "a probability is out of range"
        assert np.isfinite(found).any(), "no row has a prediction"
        return
    new = rows if "lags" in case.formula else rows.dropna(subset=rows.columns[:1]).head(4)
    law = results.distribution(new)
    discrete = getattr(law, "discrete", False)
    ends = law.cdf(np.array([[-np.inf], [np.inf]]))
    kept = ~np.isnan(ends[0])
    assert kept[-1:].all() or "gaps" in case.hardships or new is rows, "a row has no distribution"
    assert (ends[0, kept] == 0).all(), "the cdf does not start at 0"
    assert case.name in STEP_BASELINES or np.allclose(ends[1, kept], 1), "the cdf does not end at 1"
    quantiles = law.ppf(LEVELS)
    assert (quantiles[1:] >= quantiles[:-1])[:, kept].all(), "the quantiles are not in order"
    # A quantile is a float, which may overflow or be too coarse for a spike.
    finite = np.where(np.isfinite(quantiles), quantiles, 0)
    rounding = 1e-14 * np.nanmax(abs(rows.filter(["y", "lower", "time"]).to_numpy()), initial=0)
    # A value that rounds to the time of a step, even in float32, is read as that time.
    share = 1e-7 if case.name in STEP_BASELINES else 1e-8
    gap, known = share * abs(finite) + rounding + 1e-300, np.isfinite(quantiles) & kept
    below, above = law.cdf(np.stack([finite - gap - discrete / 2, finite + gap]))
    assert (below <= LEVELS + 1e-4)[known].all(), "a quantile is too high for the cdf"
    assert (above >= LEVELS - 1e-4)[known].all(), "a quantile is too low for the cdf"


def _in_other_units(case, rows, rng):
    """Only x moves its zero, and not in a product, where that changes what main effects mean."""
    zero = 100 * ("*" not in case.formula)
    factors = dict(zip("xzu", 10.0 ** rng.integers(-9, 10, 3), strict=True))
    return rows.assign(
        **{c: (rows[c] + zero * (c == "x")) * factors[c] for c in factors if c in rows}
    )


def _answers(case, results, rows, at):
    found = {"predictions": chances(case, results, rows, at)}
    pvalues = results.term_tests()["pvalue"]
    if "poly" in case.formula and "w" in rows:  # beside poly, x means what its basis leaves
        pvalues = pvalues[[label.rpartition(":")[2] != "x" for label in pvalues.index]]
    return found | {"tests": pvalues.to_numpy()}


def _twin(case, rows, changes, rng):
    """The rows changed in ways that hold no information, and the old rows in any new units."""
    other = new = _in_other_units(case, rows, rng) if "units" in changes else rows
    if "weights" in changes and "w" in rows:
        other = new.loc[new.index.repeat(new["w"])].assign(w=1).reset_index(drop=True)
    if "weights" in changes and "p" in rows:
        other = new.assign(p=1000 * new["p"])
    return other.sample(frac=1, random_state=rng) if "order" in changes else other, new


def check_invariance(outcome, case, rows, results, thorough=True):
    """Refit to twins of the data, which hold the same information, and expect the same answers.

    The first twin has all the changes at once. If fits are cheap, a ``thorough`` check also makes
    each change alone, and then all of them twice more with other random numbers.
    """
    with outcome.step("twin", case):
        _check_twins(outcome, case, rows, results, thorough and is_cheap(results))


def _has_joint(results):
    return any(part.joint for part in results.fitted_model.parts.values())


def _check_twins(outcome, case, rows, results, repeat):
    if case.name == "loair" or case.has("deep") or _has_joint(results):
        return  # their validation rows are drawn by position
    changes, at = ["units", "order"], points(rows)
    expected = _answers(case, results, rows, at)
    # A series has one row a time. The weights of a share are trials, and its dispersion is a row's.
    repeatable = "lags" not in case.formula and (case.name, "share" in rows) != ("quasibinomial", 1)
    if "p" in rows or ("w" in rows and repeatable):
        changes.append("weights")
    rng, alone = np.random.default_rng([case.seed, 3]), [[change] for change in changes]
    for some in [changes, *alone, changes, changes] if repeat else [changes]:
        other, new = _twin(case, rows, some, rng)
        twin, name = outcome.fit(case, other), " and ".join(some)
        assert converged(twin), f"{name}: the twin does not converge"
        for what, found in _answers(case, twin, new, at).items():
            assert np.array_equal(np.isnan(found), np.isnan(expected[what])), f"{name}: NaN {what}"
            gap = np.nan_to_num(abs(found - expected[what])).max(initial=0)
            assert gap <= TOLERANCE, f"{name}: the {what} move by {gap:.2g}"
