"""How much saving without data changes predictions, and what the file still discloses.

python benchmarks/saved_files.py
"""

import itertools
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import stats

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
    "poisson": f"count | {TERMS} + (1 | id) ~ poisson",
    "coxph": f"Surv(exp(-y), event) | {TERMS} + (1 | id) ~ coxph",
    "nested": "sight | visit + (1 | id) + (1 | eye) ~ normal",
    "nested, with covariates": f"sight | {TERMS} + (1 | id) + (1 | eye) ~ normal",
    "crossed": f"I(y + sin(visit)) | {TERMS} + (1 | id) + (1 | visit) ~ normal",
    "slope by visit": "growth | visit + (visit | id) ~ normal",
    "slope by age": "growth | I(age + visit) + (I(age + visit) | id) ~ normal",
}
OUTCOMES = {"normal": "y", "logit": "positive", "poisson": "count"}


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


def medians():
    print("Median times: most moved, in standard errors")
    for count in 30, 300, 10_000:
        cohorts = [cohort(count, seed) for seed in range(5 if count < 1000 else 1)]
        fits = [(drift(CURVES["coxph"], rows).fit(), rows.head(300)) for rows in cohorts]
        moved = max(changes(*each, "median")["moved"].max() for each in fits)
        print(f"coxph | {count} | {moved:.2f}")


def visits(count, each, seed=0):
    rng, rows = (
        np.random.default_rng(seed + 1),
        cohort(count, seed).loc[np.repeat(range(count), each)],
    )
    own, visit = rows["own"], np.arange(len(rows)) % each
    eye, noise = 2 * rows["id"] + visit % 2, rng.normal(size=len(rows))
    return rows.assign(
        visit=visit,
        eye=eye,
        y=own + noise,
        count=rng.poisson(np.exp(0.5 + 0.7 * own)),
        sight=own + rng.normal(size=2 * count)[eye] + 0.1 * noise,
        growth=own + rng.normal(0, 0.3, count)[rows["id"]] * visit + 0.3 * noise,
    ).reset_index(drop=True)


def mixed():
    print("Locations of known people: people | rows of each | as above | whether it warns")
    sizes = [(name, count, 6) for name in MIXED for count in (30, 200)]
    for name, count, each in [*sizes, ("normal", 30, 40)]:
        results = drift(MIXED[name], rows := visits(count, each)).fit()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            found = summary([changes(results, rows, "location")])
        warned = any("without its rows" in str(warning.message) for warning in caught)
        print(f"{name} | {count} | {each} | {found} | {warned}")


def guesses_from_effects():
    """Guess each person's data from the people with the nearest effects, whose data are known."""
    print("Share of 2,000 people guessed from their effects: rows | HIV status | total outcome")
    for (family, outcome), each in itertools.product(OUTCOMES.items(), (1, 2, 6)):
        if each == 1 and family != "poisson":
            continue  # one row does not identify the variance
        rows = visits(2000, each).assign(positive=lambda rows: (rows["y"] > 0).astype(int))
        shares = []
        for terms in "hiv", "age + hiv", TERMS:
            results = reloaded(drift(f"{outcome} | {terms} + (1 | id) ~ {family}", rows).fit())
            order = np.argsort(results.random_effects()["estimate"].to_numpy())
            people = rows.groupby("id").agg({"hiv": "first", outcome: "sum"}).to_numpy()[order]
            near = np.stack([np.roll(people, shift, 0) for shift in range(-8, 9) if shift])
            right = (stats.mode(near).mode == people).mean(0)
            shares.append(f"{terms}: {right[0]:.0%} | {right[1]:.0%}")
        print(f"{family} | {each} | {' | '.join(shares)}")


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


def guesses_with_late_entry():
    hits, sizes = [], []
    for seed in range(100):
        rows = cohort(200, seed).assign(entry=np.linspace(0, 10, 200), event=1)
        rows["time"] = rows["entry"] + rows["onset"]
        results = reloaded(drift("Surv(entry, time, event) | hiv ~ coxph", rows).fit())
        present = rows[rows["entry"] < (first := rows["time"].min())]
        total = 1 / results.predict({"hiv": 0}, "cumhazard", [first]).to_numpy().item()
        positive = np.arange(len(present) + 1)
        totals = len(present) + positive * np.expm1(results.params["hiv"])
        hits.append(np.abs(totals - total).argmin() == present["hiv"].sum())
        sizes.append(len(present))
    print(f"HIV cases counted at the first event: {np.mean(hits):.0%}, of {np.median(sizes)} rows")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    curves()
    medians()
    mixed()
    guesses()
    guesses_with_late_entry()
    guesses_from_effects()
