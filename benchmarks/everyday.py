"""The additive formula on eight everyday tables, against boosted trees.

python benchmarks/everyday.py --data DIR [--only ames ...] [--tag NAME]

The formula is ``y | terms | terms ~ drift``, with ``nb()`` of each number and each factor as it
is. The CRPS is twice the mean pinball loss at 0.05, 0.10, ..., 0.95 on the ``is_test`` rows.
``worst_row`` is the lowest log-score of a test row less the median one. A test row with a level
that training lacks is counted in ``unseen`` and scored at that factor's commonest level, so that
the score is over the same rows as CatBoost's.
"""

from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from common import make_parser, read, report
from held_out import LIMIT, additive_terms, attempt, print_messages, with_seen_levels
from scipy import stats

# The best of four fits: RMSEWithUncertainty and MultiQuantile, of y and of log y, with up to
# 1,000 trees at rate 0.06, stopped early on a fifth of the training rows. Not run here.
CATBOOST = {
    "diamonds": 233.75,
    "ames": 12748,
    "SaratogaHouses": 28047,
    "Computers": 81.105,
    "hotel_rates": 8.696,
    "k401ksubs": 14.336,
    "Wage": 18.337,
    "quakes": 45.039,
}
PROBABILITIES = np.arange(1, 20) / 20
SCORES = ["crps", "worst_row", "coverage"]


def scores(test: pd.DataFrame, results: Any) -> dict[str, float]:
    quantiles = results.predict(test, "quantile", list(PROBABILITIES)).to_numpy()
    errors = test[["y"]].to_numpy() - quantiles
    log_scores = np.asarray(results.loglikeobs(test))
    return {
        "crps": 2 * np.mean(errors * (PROBABILITIES - (errors < 0))),
        "worst_row": log_scores.min() - np.median(log_scores),
        "coverage": np.mean((errors[:, 0] >= 0) & (errors[:, -1] <= 0)),
    }


def split(table: pd.DataFrame) -> tuple[pd.DataFrame, pd.DataFrame]:
    """The training rows and the test rows."""
    rows, held_out = table.drop(columns="is_test"), table["is_test"] == 1
    return rows[~held_out], rows[held_out]


def run(table: pd.DataFrame, limit: float = LIMIT) -> dict[str, Any]:
    train, test = split(table)
    unseen = len(test) - len(with_seen_levels(train, test))
    for name, levels in train.select_dtypes(exclude="number").items():
        test = test.assign(**{name: test[name].where(test[name].isin(levels), levels.mode()[0])})
    terms = additive_terms(train.drop(columns="y"))
    row = attempt(f"y | {terms} | {terms} ~ drift", train, partial(scores, test), limit)
    return dict.fromkeys(SCORES, np.nan) | row | {"unseen": unseen}


def main() -> None:
    parser = make_parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=CATBOOST, default=list(CATBOOST))
    parser.add_argument("--limit", type=float, default=LIMIT, help="seconds for one fit")
    parser.add_argument("--tag", help="added to the name of the results")
    given = parser.parse_args()
    found = {name: run(read(given.data, f"tables/{name}"), given.limit) for name in given.only}
    rows = pd.DataFrame.from_dict(found, orient="index")
    rows["ratio"] = rows["crps"] / pd.Series(CATBOOST)
    print_messages(rows)
    shown = ["ratio", *SCORES, "converged", "warnings", "unseen", "seconds"]
    report(rows[shown], "_".join(filter(None, ["everyday", given.tag])))
    print(f"Geometric mean of the ratios: {stats.gmean(rows['ratio']):.4g}")


if __name__ == "__main__":
    main()
