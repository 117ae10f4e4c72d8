"""Held-out scores and speed of the classical baselines, compared with R.

    python benchmarks/baselines.py scores --data DIR
    python benchmarks/baselines.py speed --data DIR

``speed`` needs Rscript with mgcv, and Linux for the peak memory.
"""

import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

import common
import numpy as np
import pandas as pd

from drift_formula import drift
from drift_formula.data import prepare
from drift_formula.evaluation.baselines.catalogue import choose
from drift_formula.evaluation.scoring.rules import log_likelihood

LONDON = "Surv(time, event) | nb(hour) + nb2(lat, lon) + district ~ cox"
REPEATS = 3


def held_out(name: str, formula: str, frame: pd.DataFrame, splits: list[common.Split]):
    """Yield the baseline's predictive distribution, the response and the rows of each test set."""
    sample = prepare(formula, frame)
    (baseline,), _ = choose([name], sample)
    for train, test in splits:
        training = sample.on(frame.iloc[train])
        rows = training.encoder.encode(frame.iloc[test], response=True)
        yield baseline.fit(training).predict(rows), rows.outcomes, frame.iloc[test]


def mean_log_score(name: str, formula: str, frame: pd.DataFrame, splits: list) -> float:
    folds = held_out(name, formula, frame, splits)
    return np.mean([log_likelihood(law, y, name == "polr").mean() for law, y, _ in folds])


class Curves:
    """A baseline's survival function, under scipy's name ``sf``."""

    def __init__(self, distribution):
        self.sf = lambda times: np.exp(distribution.logsf(times))


def scores(data: Path) -> None:
    wines, splits = common.wine(data)
    formula = f"quality | {' + '.join(f'nb({x})' for x in common.WINE_FEATURES)} ~ polr"
    rows = {"wine, polr, log-score": (mean_log_score("polr", formula, wines, splits), -1.116)}
    fires = common.london(data)
    for name, peer in (("km", 0.1103), ("pam", 0.1016)):
        folds = held_out(name, LONDON, fires, common.folds(fires))
        briers = [common.london_brier(Curves(law), test) for law, _, test in folds]
        rows[f"london, {name}, Brier score"] = np.mean(briers), peer
    for name, peer in (("concrete", -3.16), ("airfoil", -2.94)):
        frame = common.read(data, f"uci/{name}")
        formula = f"y | {' + '.join(f'nb({x})' for x in common.features(frame))} ~ normal"
        score = mean_log_score("gam", formula, frame, common.folds(frame))
        rows[f"{name}, gam, log-score"] = score, peer
    common.report(pd.DataFrame(rows, ["ours", "R"]).T, "baselines")


def speed(data: Path) -> None:
    """Time the first London fold. Our time includes splitting rows and scoring both models."""
    fires = common.london(data)
    train, test = (fires.iloc[rows] for rows in common.folds(fires)[0])
    results = drift(LONDON, train).fit()
    seconds = []
    for _ in range(REPEATS):
        start = time.perf_counter()
        results.compare("pam", test=test)
        seconds.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20

    script = Path(__file__).with_name("baselines.R")
    output = subprocess.run(
        ["Rscript", script, str(REPEATS)],
        input=train.to_csv(index=False),
        stdout=subprocess.PIPE,
        stderr=sys.stderr,
        text=True,
        check=True,
    )
    ours, theirs = statistics.median(seconds), statistics.median(map(float, output.stdout.split()))
    row = {
        "compare (s)": ours,
        "first call (s)": seconds[0],
        "bam (s)": theirs,
        "ratio": ours / theirs,
        "peak of the process (GB)": peak,
    }
    common.report(pd.DataFrame([row], ["london, pam"]), "baselines_speed")


if __name__ == "__main__":
    parser = common.make_parser(__doc__)
    parser.add_argument("what", choices=["scores", "speed"])
    arguments = parser.parse_args()
    {"scores": scores, "speed": speed}[arguments.what](arguments.data)
