"""Simulated studies in which a network's inputs confound a treatment T, whose effect is known."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from sklearn.datasets import load_digits
from torch import nn

Rows = pd.DataFrame | dict[str, Any]


@dataclass(frozen=True)
class Study:
    """A simulation design, and the formulas that are fitted to it.

    ``simulate`` returns the rows, with the ``true_effect`` of the covariates as an extra column.
    The ``oracle`` formula uses that column, and so shows what a perfect adjustment would achieve.
    """

    simulate: Callable[[np.random.Generator], Rows]
    formula: str
    oracle: str
    truth: float
    runs: int = 100
    fit: dict[str, Any] = field(default_factory=dict)
    module: Callable[[], nn.Module] | None = None


def linear(x: np.ndarray) -> np.ndarray:
    return x[:, :4].sum(1) / 2


def nonlinear(x: np.ndarray) -> np.ndarray:
    return np.sin(2 * x[:, 0]) + x[:, 1] * x[:, 2] + (x[:, 3] ** 2 - 1) / 2


def kinked(x: np.ndarray) -> np.ndarray:
    return np.abs(x[:, 0] + x[:, 5]) - 1 + np.maximum(x[:, 1], x[:, 9]) - (x[:, 14] > 0.5)


def outcome(rng: np.random.Generator, kind: str, predictor: np.ndarray) -> dict[str, np.ndarray]:
    n = len(predictor)
    if kind == "binary":
        return {"y": rng.binomial(1, expit(predictor))}
    if kind == "count":
        return {"y": rng.poisson(np.exp(predictor))}
    if kind == "time":
        time, end = rng.exponential(np.exp(-predictor)), rng.exponential(3, n)
        return {"y": np.minimum(time, end), "event": time < end}
    return {"y": predictor + rng.normal(size=n)}


def table(
    rng: np.random.Generator,
    confounder: Callable[[np.ndarray], np.ndarray] = nonlinear,
    rows: int = 1000,
    columns: int = 10,
    correlation: float = 0.0,
    kind: str = "normal",
    effect: float = 1.0,
    on_outcome: float = 1.5,
    on_treatment: float = 1.0,
    modifier: float = 0.0,
) -> Rows:
    """Simulate normal covariates, with the given ``correlation`` between adjacent columns."""
    lags = np.abs(np.subtract.outer(np.arange(columns), np.arange(columns)))
    x = rng.normal(size=(rows, columns)) @ np.linalg.cholesky(correlation**lags).T
    c = confounder(x)
    treated, true_effect = rng.binomial(1, expit(on_treatment * c)), on_outcome * (c + x[:, 4] / 3)
    response = outcome(rng, kind, (effect + modifier * x[:, 6]) * treated + true_effect)
    frame = pd.DataFrame(x, columns=[f"x{j + 1}" for j in range(columns)])
    return frame.assign(T=treated, true_effect=true_effect, **response)


def clinics(rng: np.random.Generator) -> Rows:
    """150 clinics of 8 patients. Treatment is by clinic, and depends on two clinic covariates."""
    clinic = np.repeat(np.arange(150), 8)
    size, wealth, shared = rng.normal(size=(3, 150))
    c = np.sin(2 * size) + (wealth**2 - 1) / 2
    age, other = rng.normal(size=(2, len(clinic)))
    treated, true_effect = rng.binomial(1, expit(c))[clinic], c[clinic] + np.tanh(age)
    y = treated + true_effect + shared[clinic] / 2 + rng.normal(size=len(clinic))
    traits = {"size": size[clinic], "wealth": wealth[clinic], "age": age, "other": other}
    return pd.DataFrame(traits).assign(T=treated, true_effect=true_effect, y=y, clinic=clinic)


def embeddings(rng: np.random.Generator, topics: int = 20) -> Rows:
    """2,000 embeddings of 384 dimensions: mixtures of independent topics, plus a little noise."""
    loadings = np.linalg.qr(rng.normal(size=(384, topics)))[0].T
    latent, direction = rng.normal(size=(2000, topics)), rng.normal(size=topics)
    embedding = latent @ loadings + rng.normal(0, 0.1, (2000, 384))
    c = latent @ direction / np.linalg.norm(direction)
    treated = rng.binomial(1, expit(1.5 * c))
    rows = {"embedding": embedding.astype(np.float32), "T": treated, "true_effect": c}
    return rows | outcome(rng, "time", c - 0.5 * treated)


@cache
def digits() -> tuple[np.ndarray, np.ndarray]:
    """scikit-learn's 1,797 images, as (1, 8, 8) arrays from 0 to 1, and the digit in each."""
    found = load_digits()
    return (found.images[:, None] / 16).astype(np.float32), found.target


def scans(rng: np.random.Generator) -> Rows:
    """The digit stands for a severity, which makes treatment likelier and the grade worse."""
    images, severity = digits()
    age, true_effect = rng.normal(60, 10, len(images)), 0.6 * (severity - 4.5)
    treated = rng.binomial(1, expit(0.5 * (severity - 4.5)))
    latent = true_effect - 0.7 * treated + 0.03 * (age - 60) + rng.logistic(size=len(images))
    grade = pd.Categorical(np.digitize(latent, [-2, -0.5, 1]), ordered=True)
    return {"image": images, "T": treated, "age": age, "y": grade, "true_effect": true_effect}


def small_cnn() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 8, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(128, 32),
        nn.ReLU(),
        nn.Linear(32, 1),
    )


def pretrained_cnn(images: np.ndarray, values: np.ndarray) -> nn.Module:
    """Return a CNN that was trained to predict the digit, with its weights frozen."""
    cnn, x, y = small_cnn(), torch.from_numpy(images), torch.from_numpy(values).float()
    optimiser = torch.optim.Adam(cnn.parameters(), 0.005)
    for batch in torch.randint(len(x), (3000, 64)):
        optimiser.zero_grad()
        (cnn(x[batch])[:, 0] - y[batch]).square().mean().backward()
        optimiser.step()
    return cnn.requires_grad_(False)


def _tabular(terms: str, model: str = "normal", runs: int = 100, **design: Any) -> Study:
    response = "Surv(y, event)" if design.get("kind") == "time" else "y"
    formula = f"{response} | {terms} - true_effect ~ {model}"
    oracle = f"{response} | T + true_effect ~ {model}"
    return Study(partial(table, **design), formula, oracle, design.get("effect", 1.0), runs)


def _embedded(model: str, topics: int) -> Study:
    formula, oracle = (
        f"Surv(y, event) | T + {terms} ~ {model}" for terms in ("deep(embedding)", "true_effect")
    )
    return Study(partial(embeddings, topics=topics), formula, oracle, -0.5, 12)


def _clustered(random: str = "", **fit: str) -> Study:
    formula, oracle = (
        f"y | T + {terms}{random} ~ normal"
        for terms in ("deep(size, wealth, age, other)", "true_effect")
    )
    return Study(clinics, formula, oracle, 1.0, 20, fit)


ALONE, BOTH = "T + deep(.)", "T + nb(.) + deep(.)"
_SCANS = "y | T + age + deep(image{}) ~ polr", "y | T + age + true_effect ~ polr"
STUDIES = {
    "linear": _tabular(ALONE, confounder=linear),
    "nonlinear": _tabular(ALONE, runs=40),
    "nonlinear_curves": _tabular(BOTH, runs=20),
    "large": _tabular(ALONE, runs=69, rows=10_000),
    "large_curves": _tabular(BOTH, runs=35, rows=10_000),
    "randomised": _tabular(ALONE, runs=10, on_treatment=0),
    "digits": Study(scans, _SCANS[0].format(", net=cnn"), _SCANS[1], -0.7, 10, module=small_cnn),
    "digits_built_in": Study(scans, _SCANS[0].format(""), _SCANS[1], -0.7, 20),
    "embedding": _embedded("cox", 20),
    "embedding_coxph": _embedded("coxph", 20),
    "embedding_dense": _embedded("cox", 384),
    "read_by_both": _tabular("T + deep(., T)", runs=20, modifier=1.0),
    "automatic": _tabular("nb(.) + deep(.)", runs=20),
    "correlated": _tabular(ALONE, runs=20, confounder=kinked, columns=30, correlation=0.6),
    "weak_on_outcome": _tabular(ALONE, runs=20, on_outcome=0.2, on_treatment=2),
    "few_rows": _tabular(ALONE, runs=20, rows=300),
    "binary": _tabular(ALONE, "logit", 20, rows=2000, kind="binary", on_outcome=1),
    "count": _tabular(ALONE, "poisson", 20, kind="count", effect=0.4, on_outcome=0.4),
    "partial_likelihood": _tabular(ALONE, "coxph", 20, kind="time", effect=-0.5, on_outcome=0.7),
    "clusters": _clustered(cov_type="cluster", groups="clinic"),
    "random_effects": _clustered(" + (1 | clinic)"),
}
