import copy
import enum
import json
import pickle
import runpy
import subprocess
import sys
import uuid
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

from drift_formula import DataError, FormulaError, drift, load
from drift_formula.formula.models import MODELS
from drift_formula.storage.archive import read_archive, write_archive

HERE = Path(__file__).parent
made = SimpleNamespace(**runpy.run_path(str(HERE / "make_fixtures.py")))
TRAINING, NEW = made.as_frame(made.simulate(300, 0)), made.as_frame(made.simulate(6, 1))
NAMES = [*made.FORMULAS, *made.LATER]
each_kind = pytest.mark.parametrize("name", NAMES)

# The fits are made once, so parallel runs should keep this file's tests on one worker.
pytestmark = [
    pytest.mark.xdist_group("saved_models"),
    pytest.mark.filterwarnings(
        "ignore:These (limits|confidence intervals)", "ignore:The counts are overdispersed"
    ),
    pytest.mark.filterwarnings("ignore:.*has a variance at zero"),
]


@pytest.fixture(scope="module")
def fits():
    return {name: made.fit(name, TRAINING) for name in NAMES}


@pytest.fixture(scope="module")
def folder(fits, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for name, results in fits.items():
        results.save(folder / name)
    return folder


def test_the_fixtures_cover_every_model():
    assert set(MODELS) <= set(NAMES)


# Entries whose own keys are names, and those that hold frames or the states of transforms.
NAMED = {"variables", "references", "columns", "factors", "linear", "predictors", "aliases"}
NAMED |= {"tests", "views", "values", "states", "deviations", "counts", "fingerprints"}
NAMED |= {"contributions", "ranges", "boundaries"}
# The keys of format 2 that its upgrade moves, and where to.
MOVED = {
    "formula.location": "parts.location",
    "formula.scale": "parts.scale",
    "estimates.scale_range": "estimates.ranges",
    "estimates.draws_new_groups": "estimates.prior_sd",
    "estimates.limit": "estimates.boundaries",
}
MOVED |= {
    f"flow_terms(joint).{key}": f"flow_terms(smooth_strata).{key}"
    for key in ("kind", "label", "inputs", "centres", "width")
}
OPAQUE = {"transforms", "rows"}


def keys_of(node, holder="", named=False):
    """Each key as `holder(kind).key`, where the holder is the key above it."""
    if isinstance(node, list):
        return {key for item in node for key in keys_of(item, holder, holder == "states")}
    if not isinstance(node, dict) or holder in OPAQUE or next(iter(node), "").startswith("$"):
        return set()
    if named:
        return {key for item in node.values() for key in keys_of(item, holder)}
    kind = f"({node['kind']})" if "kind" in node and holder not in NAMED else ""
    below = (keys_of(item, key, key in NAMED) for key, item in node.items())
    return {f"{holder}{kind}.{key}" for key in node}.union(*below)


def test_no_key_of_format_2_is_renamed_or_dropped_without_an_upgrade(folder):
    """Keys may be added. See "Changing the format" in docs/file-format.md."""
    written, numbers = set(), np.random.default_rng(0).normal(size=(3, 200))
    gaps = dict(zip("yxz", np.where(numbers > 1.2, np.nan, numbers), strict=True))
    gaps["g"] = list("abcdefghijklmnopqrst") * 10
    drift(
        "y | te(x, z) + s(.) + pair(x, z) + interactions(1) ~ normal", gaps, missing="keep"
    ).fit().save(folder / "gaps")
    load(made.FOLDERS[2] / "survey.drift").save(folder / "old")  # which keeps a key of its own
    drift("y | z + joint(x) ~ colr", gaps).fit().save(folder / "smooth strata")
    for name in (*NAMES, "gaps", "old", "smooth strata"):
        with zipfile.ZipFile(folder / name) as file:
            written |= keys_of(json.loads(file.read("model.json")))
    pinned = json.loads((HERE / "format_2_keys.json").read_text())
    keys = {f"{holder}.{key}" for holder, keys in pinned.items() for key in keys.split()}
    assert {MOVED.get(key, key) for key in keys} - written == set()


# Without its rows, a file rounds step baselines, small groups and LoAIR's errors.
# test_disclosure.py and test_coarse_baseline.py hold how closely.
ROUNDED = "coxph", "finegray", "weibull", "negbin", "mixed", "loair", "loair_separate"
NEW_PROCESS = """
import sys
import make_fixtures as made
from drift_formula import load

rows = made.as_frame(made.simulate(6, 1))
for path in sys.argv[1:]:
    print(made.appearance(load(path, made.make_context()), rows))
"""


def test_a_new_process_gives_identical_predictions_summary_and_effect_plots(fits, folder):
    for name in ROUNDED:
        fits[name].save(folder / f"{name}.data", data=True)
    paths = (folder / f"{name}{'.data' * (name in ROUNDED)}" for name in fits)
    command = [sys.executable, "-c", NEW_PROCESS, *paths]
    lines = subprocess.check_output(command, cwd=HERE, text=True).splitlines()
    for (name, results), line in zip(fits.items(), lines, strict=True):
        assert line == made.appearance(results, NEW), name


def of_own_rows(name, results):
    if name.startswith("quasi"):
        return results.residuals("pearson")
    return results.residuals("martingale") if name in made.PARTIAL else results.loglikeobs()


@each_kind
def test_a_default_file_holds_no_training_rows(name, folder):
    with zipfile.ZipFile(folder / name) as file:
        text = file.read("model.json").decode()
    content = (folder / name).read_bytes()
    assert '"$frame":[' not in text or name == "lags"
    for column in "x", "z", "y", "time", "entry":
        # A lags model keeps the last values of its series, to forecast from, and a step
        # baseline has the times of its jumps.
        kept = (name, column) in [("lags", "y"), ("coxph", "time"), ("finegray", "time")]
        values = TRAINING[column].iloc[: 0 if kept else None]
        found = [v for v in values if np.float64(v).tobytes() in content or repr(v) in text]
        assert set(found) <= {values.min(), values.max()}, column
    with pytest.raises(DataError, match="data=True"):
        of_own_rows(name, load(folder / name, made.make_context()))


@each_kind
def test_a_file_with_data_scores_its_own_rows(name, fits, tmp_path):
    fits[name].save(tmp_path / "full", data=True)
    loaded = load(tmp_path / "full", made.make_context())
    pd.testing.assert_series_equal(
        of_own_rows(name, loaded), of_own_rows(name, fits[name]), rtol=1e-12
    )


@pytest.mark.parametrize(
    "labels",
    [
        [uuid.UUID(int=number) for number in range(3)],
        list(enum.Enum("Arm", "placebo low high")),
        [Path(name) for name in "abc"],
    ],
    ids=["uuid", "enum", "path"],
)
def test_a_file_with_data_holds_labels_of_any_class(labels, tmp_path):
    arm = TRAINING["g"].map(dict(zip("abc", labels, strict=True)))
    results = drift("y | x + arm ~ normal", TRAINING.assign(arm=arm).set_axis(arm.array)).fit()
    results.save(tmp_path / "full", data=True)
    loaded = load(tmp_path / "full").predict()
    assert loaded.tolist() == results.predict().tolist()
    assert list(map(str, loaded.index)) == list(map(str, arm))


@each_kind
def test_pickle_and_deepcopy_predict_the_same(name, fits, monkeypatch):
    # Pickle finds the context's function by the name of its module.
    monkeypatch.setitem(sys.modules, made.doubled.__module__, made)
    for twin in pickle.loads(pickle.dumps(fits[name])), copy.deepcopy(fits[name]):
        asked = NEW, *made.PARTIAL.get(name, ())
        assert twin.predict(*asked).equals(fits[name].predict(*asked))


@pytest.mark.parametrize(("name", "missing"), [("loglogistic", "doubled"), ("deep_net", "network")])
def test_a_missing_context_is_named(folder, name, missing):
    with pytest.raises((FormulaError, DataError), match=missing):
        load(folder / name).predict(NEW)


@pytest.mark.parametrize(
    ("name", "expression"), [("probit", "log(z)"), ("loair", "log(z)"), ("normal", "scale(z)")]
)
def test_code_put_in_a_saved_formula_is_refused_and_not_run(folder, tmp_path, name, expression):
    marker = tmp_path / "marker"
    with (folder / name).open("rb") as file:
        _, tree, arrays = read_archive(folder / name, file)
    code = f"__import__('pathlib').Path({marker.as_posix()!r}).touch()"
    edited = json.loads(json.dumps(tree).replace(expression, code))
    write_archive(tmp_path / "edited", edited, list(arrays.values()))
    with pytest.raises((FormulaError, DataError)):
        load(tmp_path / "edited").predict(NEW)
    assert not marker.exists()
