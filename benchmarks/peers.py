"""Time of fits compared with the Python packages that have compiled cores.

python benchmarks/peers.py [CASE ...] [--repeats 7] [--clock cpu]

It needs ``pip install glum survival mixedlm-rs mgcv-rust``. Both sides run in one process with
every core, in turn and after a warm-up, from the data frame to the standard errors. The last column
is the largest difference between the two answers, in our standard errors. Additive models have
different bases, so for them it is the ratio of the errors against the true curves.
"""

import argparse
import statistics
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import common
import numpy as np
import pandas as pd
from timing import add_arguments, alone, fitted, stages_of, survival_times, timed

X = [f"x{j}" for j in range(10)]
LINEAR, CURVES = " + ".join(X), " + ".join(f"s({x})" for x in X[:4])


def table(rows: int) -> pd.DataFrame:
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(rows, 10)), columns=X)
    shift, g = frame.to_numpy() @ np.linspace(-0.5, 0.5, 10), rng.integers(rows // 20, size=rows)
    a, b = rng.integers(50, size=rows), rng.integers(300, size=rows)
    effects = rng.normal(size=rows + 1000)
    curves = np.sin(frame.x0) + frame.x1**2 / 3 + np.tanh(frame.x2)
    return frame.assign(
        g=g,
        a=pd.Categorical(a),
        b=pd.Categorical(b),
        grouped=frame.x0 * (1 + effects[::-1][g] / 2) + effects[g] + rng.normal(size=rows),
        truth=curves,
        curved=curves + rng.normal(size=rows),
        binary=1 * (shift + rng.logistic(size=rows) > 0),
        count=rng.poisson(np.exp(shift / 2 + effects[a] / 4 + effects[::-1][b] / 4)),
        **survival_times(shift, rng),
    )


def mixedlm(frame: pd.DataFrame) -> np.ndarray:
    import mixedlm_rs

    results = mixedlm_rs.mixedlm("grouped ~ x0", frame, groups="g", re_formula="~x0").fit()
    assert np.isfinite(results.bse_fe).all()
    return np.asarray(results.fe_params)[1:]


def mgcv_rust(frame: pd.DataFrame) -> np.ndarray:
    from mgcv_rust import Gam

    model = Gam(family="gaussian").fit(frame[X[:4]], frame["curved"])
    assert np.isfinite(model.get_vcov()).all()
    return model.predict(frame[X[:4]][:500])


def glum(family: str, response: str, factors: list[str], frame: pd.DataFrame) -> np.ndarray:
    from glum import GeneralizedLinearRegressor

    model = GeneralizedLinearRegressor(family=family, alpha=0, drop_first=True, robust=False)
    model.fit(frame[X + factors], frame[response], store_covariance_matrix=True)
    return model.coef_[:10]


def survival(frame: pd.DataFrame) -> np.ndarray:
    from survival.r_api import coef, coxph

    return np.asarray(coef(coxph(f"Surv(time, event) ~ {LINEAR}", data=frame)))


class Case(NamedTuple):
    rows: int
    formula: str
    peer: Callable[[pd.DataFrame], np.ndarray]
    target: float


COXPH = f"Surv(time, event) | {LINEAR} ~ coxph"
CASES = {
    "mixed": Case(200_000, "grouped | x0 + (1 + x0 | g) ~ normal", mixedlm, 1),
    "additive": Case(100_000, f"curved | {CURVES} ~ normal", mgcv_rust, 0.75),
    "logit": Case(
        1_000_000, f"binary | {LINEAR} ~ logit", partial(glum, "binomial", "binary", []), 0.5
    ),
    "coxph": Case(200_000, COXPH, survival, 0.5),
    "poisson": Case(
        1_000_000,
        f"count | {LINEAR} + a + b ~ poisson",
        partial(glum, "poisson", "count", ["a", "b"]),
        0.4,
    ),
    "small-coxph": Case(200, COXPH, survival, 4),
    "small-additive": Case(500, f"curved | {CURVES} ~ normal", mgcv_rust, 5),
}


def difference(results, frame: pd.DataFrame, theirs: np.ndarray) -> float:
    """Compare the slopes, or the fitted means of a model that has none."""
    if names := [name for name in X if name in results.params]:
        return float(((results.params[names] - theirs) / results.bse[names]).abs().max())
    some = frame[: len(theirs)]
    ours, theirs = (np.linalg.norm(x - some["truth"]) for x in (results.predict(some), theirs))
    return float(ours / theirs)


def compare(case: Case, repeats: int, clock: str) -> dict[str, float]:
    frame = table(case.rows)
    sides = partial(fitted, case.formula, frame), partial(case.peer, frame)
    answers = [timed(side, 1, clock)[1] for side in sides]
    calls = 25 if case.rows < 1000 else 1
    turns = [[timed(side, calls, clock)[0] for side in sides] for _ in range(repeats)]
    ours, theirs = map(statistics.median, zip(*turns, strict=True))
    floor = stages_of(case.formula, frame, clock)["floor of products"]
    return {
        "seconds": ours,
        "peer's seconds": theirs,
        "ratio": ours / theirs,
        "target": case.target,
        "floor of the ratio": floor / theirs,
        "difference": difference(answers[0], frame, answers[1]),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_arguments(parser, CASES)
    given = parser.parse_args()
    rows = {name: alone(compare, CASES[name], given.repeats, given.clock) for name in given.cases}
    common.report(pd.DataFrame(rows).T, "peers")


if __name__ == "__main__":
    main()
