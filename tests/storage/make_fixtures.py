"""Write the saved models that every later version must open, with their numbers beside them.

    python tests/storage/make_fixtures.py

A file that exists is never written again: it stands for the files that users hold.
"""

import hashlib
import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from drift_formula import drift

FOLDER = Path(__file__).parent / "format_1"

# Every model, every kind of term and response, and every transform that learns from the data.
FORMULAS = {
    "drift": "y | nb(x, period=1) + g | nb(z) ~ drift",
    "boxcox": "y | te(x, z, k=4) ~ boxcox",
    "colr": "Interval(lower, upper) | s(x, by=g, k=5) ~ colr",
    "normal": "y | poly(x, 2) + scale(z) * g + offset(z) | x ~ normal",
    "cox": "Surv(entry, time, event) | nb(x) + strata(g) ~ cox",
    "weibull": "Surv(time, event) | x + re(site) ~ weibull",
    "lognormal": "Surv(time, event) | nb2(x, z) ~ lognormal",
    "loglogistic": "Surv(time, event) | when + doubled(x) ~ loglogistic",
    "polr": "grade | s(x, k=5) + C(g, contr.sum) | z ~ polr",
    "logit": "event | x + nb(z, units=(8, 4), activation='relu') ~ logit",
    "probit": "event | x + log(z) ~ probit",
    "count": "visits | x + g ~ count",
    "deep": "y | x + deep(x, z, g, units=(8, 4)) ~ normal",
    "deep_net": "y | deep(x, z, net=network) ~ normal",
    "joint": "y | z + joint(x) ~ drift",
    "lags": "y | lags(y, 2) | lags(y, 2) ~ normal",
    "step": "I(y + 6 * (x > 0.5)) | z + I(2 * z) + nb(x) ~ normal",
    "adam": "y | nb(x, units=(4, 4)) ~ drift",
    "loair": "y | x + log(z) + g ~ loair",
    "loair_separate": "y | x + z ~ loair",
}
MODEL_OPTIONS = {"lags": {"time": "when"}, "probit": {"weights": "w"}}
FIT_OPTIONS = {
    "loair": {"units": (8, 4)},
    "loair_separate": {"units": (8, 4), "architecture": "separate", "level": 0.99},
    "adam": {"method": "adam", "learning_rate": 0.05, "patience": 3},
    "weibull": {"cov_type": "cluster", "groups": "site"},
}


def doubled(values):
    return 2 * values


def make_context():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
    return {"doubled": doubled, "network": torch.nn.Sequential(*layers)}


def simulate(count, seed):
    rng = np.random.default_rng(seed)
    x, z, g = rng.uniform(size=count), rng.uniform(1, 2, count), rng.integers(3, size=count)
    y = np.sin(2 * np.pi * x) + z + g / 2 + rng.normal(0, 0.7, count)
    time, censoring = np.exp(y / 2), rng.exponential(8, count)
    columns = {
        "x": x,
        "z": z,
        "g": np.array(["a", "b", "c"])[g],
        "site": [f"site {number}" for number in rng.integers(12, size=count)],
        "w": rng.integers(1, 3, count),
        "y": y,
        "lower": np.floor(y),
        "upper": np.floor(y) + 1,
        "entry": np.minimum(time, censoring) * rng.uniform(0, 0.3, count),
        "time": np.minimum(time, censoring),
        "event": time < censoring,
        "grade": np.array(["low", "mid", "high"])[np.digitize(y, [1.5, 2.5])],
        "visits": rng.poisson(time),
    }
    return {name: np.asarray(values).tolist() for name, values in columns.items()}


def as_frame(columns):
    frame = pd.DataFrame(columns)
    frame["grade"] = pd.Categorical(frame["grade"], ["low", "mid", "high"], ordered=True)
    return frame.assign(when=pd.date_range("2020-01-01", periods=len(frame)))


def fit(name, frame):
    model = drift(FORMULAS[name], frame, context=make_context(), **MODEL_OPTIONS.get(name, {}))
    return model.fit(**FIT_OPTIONS.get(name, {}))


def numbers(results, frame):
    """What must stay the same in every version, as flat lists."""
    limits = results.get_prediction(frame).summary_frame(0.05)
    values = {
        "params": results.params,
        "bse": results.bse,
        "predictions": results.predict(frame),
        "limits": limits[["lower", "upper"]],
        "loglikeobs": results.loglikeobs(frame),
    }
    return {name: np.ravel(value).tolist() for name, value in values.items()}


def appearance(results, frame):
    """What must be the same to the last bit and pixel within one version, as JSON."""
    figure = results.plot_effects()
    figure.set_dpi(50)
    figure.canvas.draw()
    pixels = hashlib.sha256(figure.canvas.buffer_rgba()).hexdigest()
    plt.close(figure)
    return json.dumps([numbers(results, frame), str(results.summary()), pixels])


def main():
    FOLDER.mkdir(exist_ok=True)
    training, rows = as_frame(simulate(300, 0)), simulate(6, 1)
    for name in FORMULAS:
        if not (path := FOLDER / f"{name}.drift").exists():
            results = fit(name, training)
            expected = {"rows": rows, "numbers": numbers(results, as_frame(rows))}
            path.with_suffix(".json").write_text(json.dumps(expected) + "\n")
            results.save(path)
            print(f"{path.name}: {path.stat().st_size:,} bytes")
    if not (path := FOLDER / "with_data.drift").exists():
        results = fit("probit", training.iloc[:60].set_index("when"))
        path.with_suffix(".json").write_text(json.dumps(results.loglikeobs().tolist()) + "\n")
        results.save(path, data=True)


if __name__ == "__main__":
    main()
