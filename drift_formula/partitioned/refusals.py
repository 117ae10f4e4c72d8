"""What cannot be fitted from sums over partitions, said before any row is read."""

from collections.abc import Iterator

from drift_formula.estimation import Options
from drift_formula.exceptions import FormulaError
from drift_formula.formula.dots import DOT
from drift_formula.formula.spec import Formula
from drift_formula.inference.state import cluster_columns

IN_MEMORY = "Fit rows that fit in memory, such as data.sample(frac=0.01).compute()"


def refuse_model(formula: Formula, time: str | None, weight_type: str, missing: str) -> None:
    for what, why in _obstacles(formula, time, weight_type, missing):
        raise FormulaError(f"{what} cannot be fitted to a Dask frame: {why}. {IN_MEMORY}.")


def _obstacles(
    formula: Formula, time: str | None, weight_type: str, missing: str
) -> Iterator[tuple[str, str]]:
    if (model := formula.model) is not None and not model.sums:
        why = (
            "its likelihood compares rows" if model.partial else "it is trained on batches of rows"
        )
        yield model.name, why + ", unlike that of cox" * model.stepwise
    if formula.response.competing:
        yield formula.response.label, "fit each cause by itself, as Surv(time, status == 1)"
    for spec in formula.special:
        if not spec.traits.sums:
            yield spec.label, "it needs more of the rows than their sums"
        if DOT in spec.arguments:
            yield spec.label, "it chooses terms by reading whole columns, so write each term out"
        if spec.numeric_by:
            yield spec.label, "by= must be a factor there"
    if time is not None:
        yield "time=", "partitions have no order"
    if missing == "keep":
        yield 'missing="keep"', "fill the gaps, and add a column that marks them"
    if weight_type == "sampling":
        yield 'weight_type="sampling"', 'for robust errors, use frequencies and cov_type="HC0"'


def refuse_options(options: Options) -> None:
    given = {
        'method="adam"': options.method == "adam",
        'cov_type="HAC"': options.cov_type == "HAC",
        "groups= of several columns": len(cluster_columns(options.groups)) > 1,
        "strata=": options.strata is not None,
        f"device={options.device!r}": options.device != "cpu",
    }
    for what in (what for what, asked in given.items() if asked):
        raise ValueError(f"{what} cannot be used with a Dask frame. {IN_MEMORY}, or leave it out.")
