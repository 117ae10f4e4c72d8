"""The summary tables of a LoAIR fit."""

from typing import Any

import numpy as np
import pandas as pd

from drift_formula.inference.coefficients import coefficient_table
from drift_formula.loair.fit import LoairFit
from drift_formula.tables.summary_formats import format_number, make_summary


def summarise(fit: LoairFit, alpha: float) -> Any:
    """Return the summary: fit statistics, the OLS table, and the spread of local coefficients."""
    if not 0 < alpha < 1:
        raise ValueError(f"alpha must lie between 0 and 1, not {alpha!r}.")
    regression, settings = fit.regression, fit.settings
    ols, errors = regression.ols, regression.history[:, 1]
    level = regression.network.highest - regression.network.lowest
    facts = [
        ("Formula", fit.encoder.formula.text),
        ("Observations", f"{ols.nobs:,.10g}"),
        ("OLS R-squared", format_number(ols.rsquared)),
        ("OLS residual sd", format_number(ols.sigma)),
        ("Validation RMSE, OLS", format_number(errors[0])),
        ("Validation RMSE, LoAIR", format_number(errors[regression.best_epoch])),
        ("Architecture", settings.architecture),
        ("Hidden units", "-".join(map(str, settings.units))),
        ("Confidence range", f"{100 * level:.6g}%"),
        ("Validation share", f"{100 * settings.validation_split:g}%"),
        ("Epoch kept", f"{regression.best_epoch} of {len(errors) - 1}"),
    ]
    tables = [
        ("Least squares", least_squares_table(fit, alpha)),
        ("Local coefficients, and their lowest and highest possible values", _spreads(fit)),
    ]
    return make_summary("Locally adaptive regression (LoAIR)", facts, tables, _notes(fit))


def least_squares_table(fit: LoairFit, alpha: float) -> pd.DataFrame:
    """Return the OLS coefficient table, with NaN for collinear columns."""
    ols = fit.regression.ols
    table = coefficient_table(
        fit.names, ols.estimates, ols.standard_errors, ols.df_resid, alpha, "t"
    )
    table.loc[~(ols.standard_errors > 0), ["t", "P>|t|"]] = np.nan
    return table.reindex(fit.columns)


def _spreads(fit: LoairFit) -> pd.DataFrame:
    rows = [[spread.mean, spread.sd, *spread.quantiles[[0, -1]]] for spread in fit.spreads]
    values = np.column_stack([rows, *fit.regression.bounds()])
    return pd.DataFrame(values, fit.names, ["mean", "sd", "5%", "95%", "lowest", "highest"])


def _notes(fit: LoairFit) -> list[str]:
    notes = list(fit.encoder.notes)
    if aliased := [name for name in fit.columns if name not in fit.names]:
        notes.append(
            "The design is collinear. These columns follow from earlier ones and were left out: "
            f"{', '.join(aliased)}."
        )
    if fit.regression.best_epoch == 0:
        notes.append("No epoch beat least squares on the validation rows, so this fit is OLS.")
    return [
        *notes,
        "A local coefficient is not a local slope: it moves with x itself, and depends on where "
        "x's zero lies. local_slopes() gives the derivative. Its spread is over the rows where its "
        "column is not zero. The tests belong to least squares alone.",
    ]
