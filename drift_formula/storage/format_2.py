"""The upgrade of format 2 to format 3. No other module knows format 2."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

Record = dict[str, Any]

# The entries that a kind of term may lack, because they once had only one value.
_IMPLIED: dict[str, Record] = {"re": {"form": "ridge"}}
# What was a `joint` term is a transformation that changes smoothly with covariates.
_KINDS = {"joint": "smooth_strata"}


def upgrade(description: Any) -> Any:
    """Return the description in format 3. Anything but fitted results is left as it is."""
    if not isinstance(description, dict):
        return description
    if "formula" in description:
        description = description | _specification(description["model"], description["formula"])
    if "causes" in description:
        causes = {cause: _fit(fit) for cause, fit in description["causes"].items()}
        return description | {"causes": causes}
    return _fit(description) if "summary" in description else description


def _specification(model: Record, formula: Record) -> Record:
    """Upgrade the model and formula: two fixed parts, and a family for each distribution."""
    parts = {name: formula[name] for name in ("location", "scale")}
    parts["location"] = parts["location"] | {"special": _renamed(parts["location"]["special"])}
    formula = {key: value for key, value in formula.items() if key not in parts}
    if model["family"] in ("poisson", "negative_binomial", "binomial"):
        model = model | {"family": "parametric"}
    return {"model": model, "formula": formula | {"parts": parts}}


def _renamed(terms: tuple[Record, ...]) -> tuple[Record, ...]:
    return tuple(t | {"kind": _KINDS.get(t["kind"], t["kind"])} for t in terms)


def _estimates(estimates: Record) -> Record:
    """Upgrade the estimates, in which only the scale had a range or could reach a boundary."""
    estimates = dict(estimates)
    ranges, limit = {"scale": estimates.pop("scale_range")}, estimates.pop("limit", "")
    # Release 0.1.0 drew no effect for a new level of a random term.
    with np.errstate(divide="ignore"):
        prior_sd = 1 / np.sqrt(estimates["precision"])
    if not estimates.pop("draws_new_groups", True):
        prior_sd = np.zeros_like(prior_sd)
    boundaries = {"scale": limit} if limit else {}
    return estimates | {"ranges": ranges, "boundaries": boundaries, "prior_sd": prior_sd}


def _fit(fit: Record) -> Record:
    """Upgrade one fit. Early files give the number of clusters only in the covariance's name."""
    summary = fit["summary"]
    counts = re.findall(r"([\d,]+) clusters of ", summary["errors"])
    fewest = min((int(count.replace(",", "")) for count in counts), default=None)
    # The estimates stay as they were, so the notes that release 0.2.0 printed beside them stay too.
    notes = [*_beside_networks(fit), *_beside_curves(summary["views"]), *_of_new_levels(fit)]
    if notes:
        notes.append("This model was saved by release 0.2.0 or earlier. Fit it again to mend that.")
    messages = (*summary["cautions"], *notes)
    summary = {"clusters": fewest, **summary, "cautions": messages}
    return fit | {
        "family": _family(fit["family"]),
        "predictors": {part: _predictor(each) for part, each in fit["predictors"].items()},
        "estimates": _estimates(fit["estimates"]),
        "summary": summary,
    }


def _family(family: Record) -> Record:
    """Upgrade the family. Early files have a step baseline at the location 0."""
    if "flow_terms" in family:
        family = family | {"flow_terms": _renamed(family["flow_terms"])}
    if (baseline := family.get("baseline")) is None:
        return family
    return family | {"baseline": {"origins": np.zeros_like(baseline["ends"]), **baseline}}


def _predictor(predictor: Record) -> Record:
    return predictor | {"terms": tuple(map(_term, _renamed(predictor["terms"])))}


def _term(term: Record) -> Record:
    """Upgrade a term. Early files give no form for a random term or a network's inputs."""
    term = _IMPLIED.get(term["kind"], {}) | term
    if "ensemble" not in term:
        return term
    term = term | {"inputs": {"form": "scaled", **term["inputs"]}}
    return term | {"beside": _predictor(term["beside"])} if term.get("beside") else term


def _of_new_levels(fit: Record) -> Iterator[str]:
    """Yield a note for the random terms of release 0.1.0, which draw no effect for a new level."""
    random = [label for label in fit["summary"]["views"] if re.match(r"(scale:)?re\(", label)]
    if random and not fit["estimates"].get("draws_new_groups", True):
        yield (
            f"A new level of {', '.join(random)} is given the effect 0, even with "
            "uncertainty=True, so its predictive distribution is too narrow."
        )


def _columns(view: Record, continuous: bool = False) -> list[str]:
    return [each["name"] for each in view["columns"] if each.get("continuous") or not continuous]


def _beside_networks(fit: Record) -> Iterator[str]:
    """Yield the notes of release 0.2.0 on the terms beside a network."""
    views, networks, unadjusted = fit["summary"]["views"], [], []
    for part, predictor in fit["predictors"].items():
        prefix = "" if part == "location" else f"{part}:"
        labels = [prefix + term["label"] for term in predictor["terms"] if "ensemble" in term]
        others = [v for label, v in views.items() if v["part"] == part and label not in labels]
        read = {name for view in others for name in _columns(view)}
        networks += labels
        unadjusted += [
            x for label in labels for x in _columns(views[label]) if others and x not in read
        ]
    if unadjusted:
        yield (
            f"The other terms are not adjusted for {', '.join(dict.fromkeys(unadjusted))}: they "
            "take over all of the network that they can fit. For an adjusted effect use "
            "contrast(), or give each input a term of its own."
        )
    if networks and fit["estimates"]["method"] != "adam":
        yield (
            "All standard errors, tests and bands are conditional on the network of "
            f"{', '.join(networks)}, which has none of its own."
        )


def _beside_curves(views: Record) -> Iterator[str]:
    """Yield the notes of release 0.2.0 on the main effect of a smooth's ``by`` factor."""
    for label, view in views.items():
        if view["by"] is None or not (along := ", ".join(_columns(view, continuous=True))):
            continue
        for name, other in views.items():
            within = other["part"] == view["part"] and {*_columns(other)} <= {*_columns(view)}
            if within and _columns(other) and not _columns(other, continuous=True):
                yield (
                    f"{name} is not adjusted for {along}: {label} has mean 0 in each level. To "
                    f"compare levels at the same {along}, call partial_effect({label!r}, at, "
                    "reference=) with a row of each."
                )
