"""How far a file saved without data moves predictions, and what can still be guessed from it.

python benchmarks/saved_files.py
"""

import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd

from drift_formula import drift, load

TERMS = "age + hiv + bmi"
CURVES = {
    "coxph": f"Surv(time, event) | {TERMS} ~ coxph",
    "monthly ties": f"Surv(ceil(12 * time) / 12, event) | {TERMS} ~ coxph",
    "strata of 25": f"Surv(time, event) | {TERMS} + strata(centre) ~ coxph",
    "late entry": f"Surv(entry, time, event) | {TERMS} ~ coxph",
    "varying": "Surv(time, event) | age + varying(hiv) ~ coxph",
    "finegray": f"Causes(time, status) | {TERMS} ~ finegray(cause=1)",
    "Causes": f"Causes(time, status) | {TERMS} ~ coxph",
}
MIXED = {
    "normal": f"y | {TERMS} + (1 | id) ~ normal",
    "logit": f"y > 0 | {TERMS} + (1 | id) ~ logit",
    "coxph": f"Surv(exp(-y), event) | {TERMS} + (1 | id) ~ coxph",
}


def cohort(count, seed):
    rng = np.random.default_rng(seed)
    age, hiv, bmi = rng.integers(30, 90, count), rng.integers(0, 2, count), rng.normal(26, 4, count)
    risk = 0.03 * (age - 60) + 0.5 * hiv + 0.04 * (bmi - 26)
    onset, censoring = rng.exponential(np.exp(-risk)), rng.exponential(2.5, count)
    time, event = np.minimum(onset, censoring), onset < censoring
    rows = pd.DataFrame({"age": age, "hiv": hiv, "bmi": bmi, "time": time, "event": event})
    return rows.assign(
        onset=onset,
        status=event * rng.integers(1, 3, count),
        entry=time * rng.uniform(0, 0.8, count),
        centre=rng.integers(max(2, count // 25), size=count),
        id=range(count),
        own=risk + rng.normal(size=count),
    )


def reloaded(results):
    with tempfile.TemporaryDirectory() as folder:
        results.save(path := Path(folder, "model.drift"))
        return load(path)


def changes(results, *asked, **options):
    """The estimates' changes in standard errors, and the standard errors' relative changes."""
    exact, found = (
        each.get_prediction(*asked, **options).summary_frame()
        for each in (results, reloaded(results))
    )
    before, after = ((frame["upper"] - frame["estimate"]) / 1.96 for frame in (exact, found))
    moved = (found["estimate"] - exact["estimate"]) / before
    return pd.DataFrame({"moved": moved, "se": after / before - 1})[before > 0].abs()


def summary(frames):
    found = pd.concat(frames)
    return f"{found.moved.max():.3f} | {found.se.median():.1%} | {found.se.max():.0%}"


def curves():
    print("Cumulative hazards: most moved, in standard errors | median and most change of those")
    for (name, formula), count in itertools.product(CURVES.items(), (30, 300, 10_000)):
        frames = []
        for seed in range(5 if count < 1000 else 1):
            times = np.unique((rows := cohort(count, seed))["time"])
            times = np.unique(np.r_[times[:30], times[:: 1 + count // 100], times[-30:]])
            options = {"cause": 1} if name == "Causes" else {}
            asked = rows.head(6), "cumhazard", list(times)
            frames.append(changes(drift(formula, rows).fit(), *asked, **options))
        print(f"{name} | {count} | {summary(frames)}")


def mixed():
    print("Locations of known people, with five rows each")
    for (name, formula), count in itertools.product(MIXED.items(), (30, 200)):
        rows = cohort(count, 0).loc[np.repeat(range(count), 5)]
        rows["y"] = rows["own"] + np.random.default_rng(1).normal(size=len(rows))
        print(
            f"{name} | {count} | {summary([changes(drift(formula, rows).fit(), rows, 'location')])}"
        )


def guesses():
    print("Share of rows guessed from the jumps, without censoring: last | last 5 | the others")
    for columns in ["age", "hiv"], ["hiv"]:
        hits = []
        for seed in range(100):
            rows = cohort(200, seed).sort_values("onset").assign(event=1)
            results = reloaded(
                drift(f"Surv(onset, event) | {'+'.join(columns)} ~ coxph", rows).fit()
            )
            at_zero = results.predict(dict.fromkeys(columns, 0), "cumhazard", list(rows["onset"]))
            scores = -np.diff(1 / np.diff(at_zero.to_numpy()[0], prepend=0), append=0)
            candidates = rows[columns].drop_duplicates().to_numpy()
            nearest = np.abs(scores[:, None] - np.exp(candidates @ results.params)).argmin(1)
            hits.append((candidates[nearest] == rows[columns]).all(axis=1))
        share = np.mean(hits, 0)
        print(f"{columns} | {share[-1]:.0%} | {share[-5:].mean():.0%} | {share[:-5].mean():.0%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    curves()
    mixed()
    guesses()
