"""The six experiments of the DRIFT paper, with default settings.

python benchmarks/paper.py --data DIR [EXPERIMENT ...] [--only NAME ...]

Each score is saved in results/ at once, so a run resumes; delete the .jsonl files to start
afresh. covid needs Rscript with mgcv, and arima with forecast. The mixture needs scikit-learn.
"""

from functools import partial
from pathlib import Path

import common
import numpy as np
import pandas as pd

from drift_formula import drift

UCI = ("airfoil", "concrete", "diabetes", "energy", "fish", "ltfsid", "real", "yacht")
MODELS = {"DRIFT": "drift", "DR": "normal", "TM": "boxcox"}
# Outcomes with few values or a point mass, for which a density's log-score would be meaningless.
TIED = {
    "wine": "y | {terms} ~ polr",
    "forest_fire": "Interval(censored, y) | {terms} | {terms} ~ drift",
    "naval": "Interval(y - 0.0005, y + 0.0005) | {terms} ~ drift",
}
PLACE = "nb(hour, period=24) + nb2(lat, lon)"
LONDON = {
    "cox": "Surv(time, event) | nb(hour) + nb2(lat, lon) + district ~ cox",
    "drift": f"Surv(time, event) | {PLACE} + district | {PLACE} ~ drift",
}
ARIMA_CLIENTS = range(5, 126, 20)


def scored(formula: str, frame: pd.DataFrame, split: common.Split) -> dict[str, float]:
    results, test = drift(formula, frame.iloc[split[0]]).fit(progress=False), frame.iloc[split[1]]
    return {"log_score": results.log_score(test, uncertainty=True), "converged": results.converged}


def wine(data: Path, only: list[str]) -> pd.DataFrame:
    frame, splits = common.wine(data)
    formula = f"quality | {' + '.join(f'nb({x})' for x in common.WINE_FEATURES)} ~ polr"

    def run(split: common.Split) -> dict[str, float]:
        results = drift(formula, frame.iloc[split[0]]).fit(progress=False)
        return results.compare("polr", test=frame.iloc[split[1]]).table["log_score"].to_dict()

    rows = common.resume("wine", {(j,): partial(run, s) for j, s in enumerate(splits)}, ["split"])
    return rows[["drift", "polr"]].agg(["mean", "std"]).T


def covid(data: Path, only: list[str]) -> pd.DataFrame:
    """Compare effects with a Gaussian GAM's. ``drift`` treats the 43% of zeros as left-censored."""
    import matplotlib.pyplot as plt

    frame = common.covid(data).assign(lower=lambda d: d.y.where(d.y > 0))
    theirs = pd.DataFrame(common.run_r("paper.R", frame, "covid"))
    some, table = frame[::250].reset_index(drop=True), {}
    figure, axes = plt.subplots(2, 4, figsize=(14, 6), layout="constrained")
    for row, (response, model) in zip(
        axes, (("y", "normal"), ("Interval(lower, y)", "drift")), strict=True
    ):
        results = drift(f"{response} | {common.COVID_TERMS} ~ {model}", frame).fit(progress=False)
        for j, term in enumerate(results.term_tests().index):
            found = results.partial_effect(term, some).assign(mgcv=theirs.iloc[:, j])
            table.setdefault(term, {})[f"correlation, {model}"] = found["effect"].corr(
                found["mgcv"]
            )
            if j < len(row):
                results.plot_effects(term, row[j])
                found = found.sort_values(found.columns[0])
                # mgcv's curve is centred like ours, and stretched to fit the latent scale.
                size = 1 if model == "normal" else found["effect"].std() / found["mgcv"].std()
                curve = size * (found["mgcv"] - found["mgcv"].mean()) + found["effect"].mean()
                row[j].plot(found.iloc[:, 0], curve, "--", color="#D55E00")
    figure.suptitle("normal (above) and drift (below), with mgcv dashed")
    figure.savefig(common.result_path("covid.png"), dpi=110)
    return pd.DataFrame(table).T


def electricity(data: Path, only: list[str]) -> pd.DataFrame:
    split, formula = (np.arange(240), np.arange(192, 264)), "kwh ~ lags(kwh, 48) | lags(kwh, 48)"
    tasks = {
        (client,): partial(scored, formula, rows, split)
        for client, rows in common.electricity(data).groupby("client")
        if client not in common.NEARLY_CONSTANT
    }
    scores = common.resume("electricity", tasks, ["client"]).set_index("client")["log_score"]
    groups = {"all": scores, "ARIMA's clients": scores[list(ARIMA_CLIENTS)]}
    return pd.DataFrame({k: v.agg(["size", "mean", "median", "min"]) for k, v in groups.items()}).T


def arima(data: Path, only: list[str]) -> pd.DataFrame:
    """Score seasonal ARIMA on the electricity data, for only seven clients because it is slow."""
    series = common.electricity(data).groupby("client")
    tasks = {
        (client,): partial(common.run_r, "speed.R", series.get_group(client), "electricity", 1)
        for client in ARIMA_CLIENTS
    }
    return common.resume("arima", tasks, ["client"])[["accuracy", "seconds"]].agg(
        ["mean", "median", "min"]
    )


def yeast(data: Path, only: list[str]) -> pd.DataFrame:
    from sklearn.mixture import GaussianMixture

    frame = common.read(data, "yeast")
    training, test = (frame[frame["is_test"] == flag] for flag in (0, 1))

    def ours(terms: str) -> dict[str, float]:
        return {
            "log_score": drift(f"expression ~ {terms}", training)
            .fit(progress=False)
            .log_score(test)
        }

    def mixture(components: int) -> dict[str, float]:
        total = 0.0
        for time, rows in training.groupby("time"):
            fit = GaussianMixture(components, tol=1e-6, max_iter=1000, random_state=0).fit(
                rows[["expression"]]
            )
            total += fit.score_samples(test.loc[test["time"] == time, ["expression"]]).sum()
        return {"log_score": total / len(test)}

    tasks = {(terms,): partial(ours, terms) for terms in ("nb(time) | nb(time)", "joint(time)")}
    tasks |= {(f"{k} Gaussian(s) per time",): partial(mixture, k) for k in (1, 2)}
    return common.resume("yeast", tasks, ["model"]).set_index("model")


def london(data: Path, only: list[str]) -> pd.DataFrame:
    """The five given folds, and 25 random splits that hold out a fifth, as in the paper."""
    frame = common.london(data)
    orders = (np.random.default_rng(seed).permutation(len(frame)) for seed in range(25))
    cut = len(frame) // 5
    splits = {
        "5 folds": common.folds(frame),
        "25 splits": [(order[cut:], order[:cut]) for order in orders],
    }

    def run(split: common.Split) -> dict[str, float]:
        training, test, row = frame.iloc[split[0]], frame.iloc[split[1]], {}
        for name, formula in reversed(LONDON.items()):
            results = drift(formula, training).fit(progress=False)
            row[name] = common.london_brier(results.distribution(test), test)
        curves = results.compare("pam", "km", test=test, at=[375]).table["ibs"]
        return row | {
            f"ibs, {name}": score for name, score in curves.rename({"drift": "cox"}).items()
        }

    tasks = {
        (name, j): partial(run, s) for name, each in splits.items() for j, s in enumerate(each)
    }
    rows = common.resume("london", tasks, ["protocol", "split"])
    return rows.drop(columns="split").groupby("protocol").mean().T


def uci(data: Path, only: list[str]) -> pd.DataFrame:
    tasks = {}
    for name in only or (*UCI, *TIED):
        frame = common.read(data, f"uci/{name}")
        features, splits = common.features(frame), common.folds(frame)
        terms, deep = " + ".join(f"nb({x})" for x in features), f"deep({', '.join(features)})"
        predictors = {
            "structured": f"{terms} | {terms}",
            "semi-structured": f"{terms} + {deep} | {terms}",
            "deep": deep,
        }
        formulas = {
            (p, m): f"y | {predictors[p]} ~ {MODELS[m]}" for m in MODELS for p in predictors
        }
        if name in TIED:
            frame = frame.assign(censored=frame["y"].where(frame["y"] > 0))
            # The structured terms separate the wine cultivars, so that table gets a network too.
            kinds = {"structured": terms} | ({"deep": deep} if name == "wine" else {})
            formulas = {(k, "DRIFT"): TIED[name].format(terms=v) for k, v in kinds.items()}
        for key, formula in formulas.items():
            tasks |= {
                (name, *key, j): partial(scored, formula, frame, s) for j, s in enumerate(splits)
            }
    tasks = dict(sorted(tasks.items(), key=lambda task: list(MODELS).index(task[0][2])))
    rows = common.resume("uci", tasks, ["data", "predictor", "model", "fold"])
    groups = rows.groupby(["data", "predictor", "model"], sort=False)
    table = groups["log_score"].agg(["mean", "sem", "min"])
    return table.join(groups[["converged", "cpu_seconds"]].mean())


def main() -> None:
    experiments = {f.__name__: f for f in (wine, covid, electricity, arima, yeast, london, uci)}
    parser = common.make_parser(__doc__)
    parser.add_argument(
        "names",
        nargs="*",
        metavar="EXPERIMENT",
        default=list(experiments),
        help=", ".join(experiments),
    )
    parser.add_argument("--only", nargs="+", default=[], choices=(*UCI, *TIED), help="UCI tables")
    given = parser.parse_args()
    if unknown := set(given.names) - set(experiments):
        parser.error(f"unknown experiments {sorted(unknown)}; choose from {list(experiments)}")
    for name in given.names:
        print(f"\n{name}")
        common.report(experiments[name](given.data, given.only), name)


if __name__ == "__main__":
    main()
