"""The upgrade of format 1 to format 2. No other module knows format 1.

Format 1 is a tree of named records. Most differ from those of format 2 only by fields that are
dropped or renamed. It stored the smoothing parameters, from which the covariance matrix and the
degrees of freedom are computed here as release 0.1.0 did on loading.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from drift_formula.storage.values import KINDS

Record = dict[str, Any]

# The entry that tells a record from others that may stand in its place.
_TAGS = {
    **{name: {"kind": name} for name in ("real_line", "positive_line", "counts", "levels")},
    **{name: {"kind": name} for name in ("line", "thresholds", "bernstein", "monotone_network")},
    **{name: {"kind": name} for name in ("hidden_layer", "splines", "perceptrons")},
    **{name: {"kind": name} for name in ("intercept", "linear")},
    "network_features": {"kind": "perceptron"},
    "modules": {"kind": "module"},
    "learnt_units": {"kind": "units"},
    "surface": {"kind": "networks"},
    "smooth": {"basis": "products"},
}
# Each record's fields that have another key, or None where they are derived.
_CHANGES: dict[str, dict[str, str | None]] = {
    "model": {"takes": None, "free_flow": None},
    "formula": {"model": None},
    "encoder": {"schema": "columns", "coding": "response", "states": "transforms"},
    "response_coding": {"states": "transforms"},
    "flow": {"axis": "spacing"},
    "inputs": {"arguments": None, "axes": "spacings"},
    "margin": {"axis": "spacing"},
    "smooth": {"arguments": None, "by": None},
    "linear": {"part": None},
    "random": {"argument": None, "levels": None},
    "lags": {"argument": None},
    "strata": {"arguments": None},
    "modules": {"name": None},
    "surface": {"width": None},
    "term_view": {"label": None},
}
_TERMS = ("smooth", "random", "lags", "deep", "strata", "joint")
_WIDEST = 400  # a penalty on more coefficients than this added nothing to the covariance


def upgrade(tree: Any, arrays: dict[int, np.ndarray]) -> Record:
    """Return the description, in format 2, of the results in a tree of format 1."""
    terms: list[Record] = []
    saved = _value(tree, arrays, terms)
    fitted = saved["state"] if "state" in saved else saved["fit"]
    data = fitted.pop("encoder")
    model, formula = data.pop("model") | {"family": "transformation"}, data.pop("formula")
    special = (*formula["location"]["special"], *formula["scale"]["special"])
    kinds = {spec["label"]: spec["kind"] for spec in special}
    for term in terms:
        term["kind"] = kinds[term["label"]]
    shared = {"model": model, "formula": formula, "data": data, "rows": saved["frame"]}
    if "state" not in saved:
        return shared | {"loair": fitted}
    fit = fitted.pop("fit")
    reference = fit["reference"]
    family = {"flow": reference["flow"], "flow_terms": reference["gates"]}
    return shared | {
        "family": family | {"monotone": reference["monotone"]},
        "predictors": fit["predictors"],
        "estimates": _estimates(fit),
        "summary": _summary(fitted),
        "llf": saved["llf"],
    }


def _value(node: Any, arrays: dict[int, np.ndarray], terms: list[Record]) -> Any:
    """Return a node with its records as dicts, and collect the ``terms`` that lack a kind."""
    if not isinstance(node, dict | list):
        return node
    ((kind, content),) = dict(node).items()
    if kind == "array":
        return arrays.pop(content)
    if kind == "dict":
        return {key: _value(item, arrays, terms) for key, item in content.items()}
    if kind != "record":
        parts = tuple(_value(part, arrays, terms) for part in content)
        if kind == "tensor":
            return parts[0]
        return parts if kind == "tuple" else KINDS[kind].join(*parts)
    name, fields = content
    record, changes = dict(_TAGS.get(name, {})), _CHANGES.get(name, {})
    for field, item in fields.items():
        if key := changes.get(field, field):
            record[key] = _value(item, arrays, terms)
    if name in _TERMS:
        terms.append(record)
    return record


def _summary(state: Record) -> Record:
    options, clusters = state["options"], state["counts"].pop("Clusters")
    errors = {"nonrobust": "model-based", "HC0": "robust (HC0)"}.get(
        options["cov_type"], f"{clusters:,.0f} clusters of {options['groups']}"
    )
    fingerprints = {"responses or weights": state.pop("fingerprint")}
    return state | {"fingerprints": fingerprints, "errors": errors, "cautions": ()}


def _estimates(fit: Record) -> Record:
    estimate = fit["estimate"]
    theta, plain, active = estimate["theta"], estimate["covariance"], estimate["active"]
    precision = estimate["strengths"] @ estimate["penalties"]["shapes"]
    covariance = plain if fit["robust"] is None else fit["robust"]
    if fit["method"] != "adam" and np.isfinite(covariance).all():
        covariance = covariance + _smoothing_uncertainty(estimate, precision)
    # The mean of a likelihood ratio is the trace of 2F - F^2 over all but the flow's parameters.
    terms = slice(len(theta) - len(fit["reference"]["monotone"]["positive"]))
    shrunk = (plain[terms] ** 2 @ precision) * precision[terms]
    return {
        "aliases": fit["aliases"],
        "scale_range": (-math.inf, math.inf),
        "draws_new_groups": False,
        "coefficients": theta,
        "covariance": covariance,
        "precision": precision,
        "edf": (1 - plain.diagonal() * precision).clip(0, 1) * active,
        "active": active,
        "separated": estimate["escaping"],
        "testing_df": float(((1 - shrunk) * active[terms]).sum()),
        "method": fit["method"],
        "steps": estimate["steps"],
        "failure": estimate["failure"],
    }


def _smoothing_uncertainty(estimate: Record, precision: np.ndarray) -> np.ndarray:
    """Return the covariance added by integrating over each smoothing parameter on a grid."""
    theta, covariance, penalties = estimate["theta"], estimate["covariance"], estimate["penalties"]
    added, factors = np.zeros_like(covariance), np.exp(np.linspace(-20, 6, 105))[:, None]
    each = zip(penalties["shapes"], estimate["strengths"], penalties["rates"], strict=True)
    for shape, smoothing, rate in each:
        if len(penalised := np.flatnonzero(shape)) > _WIDEST:
            continue
        weight = np.sqrt(smoothing * shape[penalised])
        held, axes = np.linalg.eigh(
            weight[:, None] * covariance[np.ix_(penalised, penalised)] * weight
        )
        mode = axes.T @ (weight * theta[penalised]) * (held < 1 - 1e-12)
        held = held.clip(1e-12, 1)
        gain = 1 + (factors - 1) * held
        prior = 1 + (factors - 1) * smoothing * shape[penalised] / precision[penalised]
        evidence = (mode**2 / held * (1 / gain - 1) - np.log(gain) + np.log(prior)).sum(1)
        sd, decay = (smoothing * factors[:, 0]) ** -0.5, rate + 1 / (3 * smoothing**-0.5 + 2)
        posterior = special.softmax(0.5 * evidence + np.log(sd) - decay * sd)
        shifts = mode * (1 / gain - 1)
        spread = (posterior @ (held * (1 / gain - 1))).clip(min=0)
        reach = covariance[:, penalised] @ (weight[:, None] * axes / held)
        added += reach @ (shifts.T @ (posterior[:, None] * shifts) + np.diag(spread)) @ reach.T
    return added
