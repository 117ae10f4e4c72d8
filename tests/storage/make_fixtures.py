"""Write the saved models that every later version must open, with their numbers beside them.

    python tests/storage/make_fixtures.py

A file that exists is never written again: it stands for the files that users hold. Only a version
of the package that writes an old format can add one: commit ce06d67 for format 1, and ed89ab6 for
format 2.

format_1/wide and format_2 hold each fit of their format_*_cases.py without and with its rows, and
its answers to all of questions.py that the model can answer.
"""

import hashlib
import json
import runpy
import tempfile
import warnings
import zipfile
from pathlib import Path
from types import SimpleNamespace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from drift_formula import DataError, drift, load

HERE = Path(__file__).parent
FOLDER = HERE / "format_1"
# By the version of the format, the folder of its files and the fits that they hold.
FOLDERS = {1: FOLDER / "wide", 2: HERE / "format_2"}
CASES = {
    version: SimpleNamespace(**runpy.run_path(str(HERE / f"format_{version}_cases.py")))
    for version in FOLDERS
}
asked = SimpleNamespace(**runpy.run_path(str(HERE / "questions.py")))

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
# What format 1 could not hold.
LATER = {
    "poisson": "visits | s(x, k=5) + g + offset(log(time)) ~ poisson",
    "negbin": "visits | x + re(site) | z ~ negbin",
    "gamma": "time | s(x, k=5) + g | z ~ gamma",
    "tweedie": "I(time * event) | x + g ~ tweedie(power=1.4)",
    "beta": "x | z + g ~ beta",
    "student": "y | x + g | z ~ student",
    "gev": "y | x + g ~ gev",
    "betabinomial": "Binomial(minimum(visits, 9), w + 8) | x ~ betabinomial",
    "quasipoisson": "time | s(x, k=5) + g | z ~ quasipoisson",
    "quasibinomial": "Binomial(w / 2, w + 1) | x + g ~ quasibinomial",
    "inflated": "I(visits * (w - 1)) | x + g | zero = z ~ poisson(zero='inflated')",
    "hurdle": "I(visits * (w - 1)) | x + g | zero = z ~ negbin(zero='hurdle')",
    "two_part": "I(time * event) | x + g | zero = s(z, k=5) ~ drift(zero='hurdle')",
    "binomial": "Binomial(w - 1, w + 1) | x + g ~ probit",
    "support": "maximum(y - 1, 0) | x + g ~ drift(support=(0, None))",
    "tensor": "y | nb2(x, z, tensor=True, units=3) ~ normal",
    "coxph": "Surv(entry, time, event) | varying(x) + strata(g) ~ coxph",
    "clogit": "event | s(x, k=5) + strata(g) ~ clogit",
    "finegray": "Causes(time, event * w) | x ~ finegray(cause=2)",
    "causes": "Causes(time, event * w) | x + g ~ weibull",
    "nominal": "grade | varying(z) + x ~ polr",
    "multinomial": "g | s(x, k=5) + z ~ multinomial",
    "survey": "y | x + g ~ normal",
    "shaped": "y | s(z, k=5, shape='increasing') + s(x, k=5, by=float(w)) ~ normal",
    "mixed": "y | x + (x | site) + (1 | g) ~ normal",
}
# They give no row a likelihood, and a step baseline holds the times of the events.
PARTIAL = {"coxph": ("survival", 2), "clogit": ("location",), "finegray": ("incidence", 2)}
MODEL_OPTIONS = {"lags": {"time": "when"}, "probit": {"weights": "w"}}
MODEL_OPTIONS["survey"] = {"weights": "w", "weight_type": "sampling"}
FIT_OPTIONS = {
    "loair": {"units": (8, 4)},
    "loair_separate": {"units": (8, 4), "architecture": "separate", "level": 0.99},
    "adam": {"method": "adam", "learning_rate": 0.05, "patience": 3},
    "survey": {"strata": "site"},
    "weibull": {"cov_type": "cluster", "groups": "site"},
}


def doubled(values):
    return 2 * values


def make_context():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        layers = torch.nn.Linear(2, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
    return {"doubled": doubled, "unit": 2.5, "network": torch.nn.Sequential(*layers)}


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
    formula = (FORMULAS | LATER)[name]
    model = drift(formula, frame, context=make_context(), **MODEL_OPTIONS.get(name, {}))
    return model.fit(**FIT_OPTIONS.get(name, {}))


def numbers(results, frame):
    """What must stay the same in every version, as flat lists."""
    asked = next((PARTIAL[name] for name in PARTIAL if f"~ {name}" in repr(results)), ())
    limits = results.get_prediction(frame, *asked).summary_frame(0.05)
    values = {
        "params": results.params,
        "bse": results.bse,
        "predictions": results.predict(frame, *asked),
        "limits": limits[["lower", "upper"]],
    }
    if "~ quasi" not in repr(results):
        values["loglikeobs"] = results.llf if asked else results.loglikeobs(frame)
    return {name: np.ravel(value).tolist() for name, value in values.items()}


def appearance(results, frame):
    """What must be the same to the last bit and pixel within one version, as JSON."""
    figure = results.plot_effects()
    figure.set_dpi(50)
    figure.canvas.draw()
    pixels = hashlib.sha256(figure.canvas.buffer_rgba()).hexdigest()
    plt.close(figure)
    return json.dumps([numbers(results, frame), str(results.summary()), pixels])


def format_of(path):
    with zipfile.ZipFile(path) as file:
        return json.loads(file.read("header.json"))["version"]


def written_format():
    """The version of the format that the imported package writes."""
    with tempfile.TemporaryDirectory() as folder:
        fit("probit", as_frame(simulate(60, 0))).save(path := Path(folder, "probe"))
        return format_of(path)


def training_rows(version, name):
    cases = CASES[version]
    frame = asked.widen(as_frame(simulate(cases.ROW_COUNTS.get(name, 120), 0)))
    frame = frame[cases.COLUMNS[name]] if name in cases.COLUMNS else frame
    return frame.set_index(cases.INDEX[name]) if name in cases.INDEX else frame


def fit_case(version, name):
    formula, model_options, fit_options = CASES[version].CASES[name]
    model = drift(formula, training_rows(version, name), context=make_context(), **model_options)
    return model.fit(**fit_options)


def answered(calls):
    """The answers to the calls that this model has and does not refuse."""
    answers = {}
    for question, call in calls.items():
        try:
            if (value := call()) is not None:
                answers[question] = asked.as_answer(value)
        except (AttributeError, TypeError, ValueError) as error:
            print(f"  no {question}: {error}")
    return answers


def needs_rows(call):
    try:
        call()
    except DataError as error:
        if "data=True" in str(error):
            return True
        raise
    return False


def write_case(version, name, rows):
    """The answers are those of the fit itself, before it was saved."""
    cases, folder = CASES[version], FOLDERS[version]
    results = fit_case(version, name)
    terms = list(results.term_tests().index) if hasattr(results, "term_tests") else []
    setting = {"terms": terms, "at": cases.AT.get(name, [1, 2])}
    calls = asked.questions(results, rows, **setting)
    # A refit is the optimiser's answer and not the file's, so only an exact optimum is compared.
    if version > 1 or name not in cases.NESTED.values():
        del calls["training refit"]
    answers = answered(calls)
    results.save(folder / f"{name}.drift")
    results.save(folder / f"{name}.data.drift", data=True)
    bare = asked.questions(load(folder / f"{name}.drift", make_context()), rows, **setting)
    summary = results.summary()
    expected = {
        "setting": setting,
        "answers": answers,
        "need_rows": [question for question in answers if needs_rows(bare[question])],
        "facts": [[str(cell).strip(" :") for cell in row] for row in summary.tables[0].data],
        "notes": (summary.extra_txt or "").splitlines(),
    }
    if name in cases.NESTED:
        nested = fit_case(version, cases.NESTED[name])
        expected["lr_test"] = list(results.compare_lr_test(nested))
    (folder / f"{name}.json").write_text(json.dumps(expected, separators=(",", ":")) + "\n")


def new_rows():
    """The rows that every case predicts."""
    return asked.new_rows(json.loads((FOLDERS[1] / "rows.json").read_text()), as_frame)


def write_cases(version):
    FOLDERS[version].mkdir(exist_ok=True)
    for name in CASES[version].CASES:
        if not (FOLDERS[version] / f"{name}.drift").exists():
            print(name)
            with warnings.catch_warnings(action="ignore"):
                write_case(version, name, new_rows())


def write_default_sizes():
    """The files of format 1 whose terms have their default sizes."""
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


def main():
    if (version := written_format()) not in FOLDERS:
        raise SystemExit(f"This package writes format {version}, so it cannot add to an old one.")
    write_cases(version)
    if version == 1:
        write_default_sizes()


if __name__ == "__main__":
    main()
