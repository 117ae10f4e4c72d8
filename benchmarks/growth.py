"""How the time and the memory of a fit grow with its terms, strata, levels and rows.

python benchmarks/growth.py [CASE ...] [--clock cpu]

All rows are simulated. Each size runs in a process of its own, after a small fit that warms it up.
"""

import argparse
from collections.abc import Callable

import common
import numpy as np
import pandas as pd
from timing import add_arguments, alone, fitted, peak_gb, stages_of, survival_times, timed

from drift_formula import DataError

Problem = tuple[str, pd.DataFrame]


def terms(count: int, rng: np.random.Generator) -> Problem:
    """Smooth terms on 5,000 rows. A third of the terms have no effect."""
    frame = pd.DataFrame(rng.uniform(size=(5_000, count))).add_prefix("x")
    curves = (np.sin((2 + 2 * (j % 5)) * frame[f"x{j}"]) * (j % 3 > 0) for j in range(count))
    formula = f"y | {' + '.join(f'nb({name})' for name in frame)} ~ drift"
    return formula, frame.assign(y=sum(curves) + rng.normal(size=len(frame)))


def strata_of(model: str) -> Callable[[int, np.random.Generator], Problem]:
    def strata(count: int, rng: np.random.Generator) -> Problem:
        """Two linear terms on 20,000 rows."""
        x, z = rng.normal(size=(2, 20_000))
        g = rng.integers(count, size=len(x))
        rows = {"x": x, "z": z, "g": g} | survival_times((x + np.cos(g)) / 2, rng)
        return f"Surv(time, event) | x + z + strata(g) ~ {model}", pd.DataFrame(rows)

    return strata


def levels(count: int, rng: np.random.Generator) -> Problem:
    """A numeric covariate and a factor on 100,000 rows."""
    x, g = rng.normal(size=100_000), rng.integers(count, size=100_000)
    y = np.digitize(x + np.cos(g) / 2 + rng.logistic(size=len(x)), [-1.5, -0.5, 0.5, 1.5])
    return "y | x + C(g) ~ polr", pd.DataFrame({"x": x, "g": g, "y": y})


def rows(count: int, rng: np.random.Generator) -> Problem:
    """Four curves, a surface and 50 levels."""
    frame = pd.DataFrame({name: rng.uniform(size=count) for name in "abcdef"})
    codes = rng.integers(50, size=count)
    frame["g"] = pd.Categorical.from_codes(codes, [f"level {j}" for j in range(50)])
    effect = np.sin(6 * frame.a) / 2 + frame.b**2 - np.sqrt(frame.c) + np.sin(3 * frame.e * frame.f)
    formula = "Surv(time, event) | nb(a) + nb(b) + nb(c) + nb(d) + nb2(e, f) + g ~ cox"
    return formula, frame.assign(**survival_times(effect.to_numpy() + np.cos(codes) / 4, rng))


CASES = {
    "terms": (terms, (5, 50)),
    "coxph-strata": (strata_of("coxph"), (10, 1_000)),
    "cox-strata": (strata_of("cox"), (10, 100, 1_000)),
    "levels": (levels, (4_000,)),
    "rows": (rows, (5_000, 50_000, 500_000, 1_000_000)),
    "most-rows": (rows, (5_000_000,)),
}
LONG = 5.0  # seconds: a fit that takes longer is not repeated


def measure(case: str, size: int, repeats: int, clock: str) -> dict[str, float]:
    formula, frame = CASES[case][0](size, np.random.default_rng(0))
    fitted(*terms(2, np.random.default_rng(0)))
    try:
        seconds = timed(lambda: fitted(formula, frame), 1, clock)[0]
    except DataError as refusal:
        print(f"{case}, {size:,}: {refusal}")
        return {}
    row = {"seconds": seconds, "peak_gb": peak_gb()}
    if seconds < LONG:
        row["seconds"] = timed(lambda: fitted(formula, frame), repeats, clock)[0]
        row |= stages_of(formula, frame, clock)
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, list(CASES)[:-1], ["most-rows"])
    given = parser.parse_args()
    for case in given.cases:
        sizes = CASES[case][1]
        found = pd.DataFrame(
            {n: alone(measure, case, n, given.repeats, given.clock) for n in sizes}
        )
        found.loc["times the first"] = found.loc["seconds"] / found.at["seconds", sizes[0]]
        print(f"\n{case}")
        common.report(found.T, f"growth_{case}")


if __name__ == "__main__":
    main()
