"""The report: a self-contained HTML page with a fit's summary, effects and diagnostics."""

import base64
import html
import io
import os
from contextlib import suppress

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from drift_formula.fitted.base import Results
from drift_formula.inference.proportionality import check_proportionality, remedy
from drift_formula.inference.schoenfeld import has_risk_sets
from drift_formula.plots import plot_diagnostics, plot_effects
from drift_formula.storage.archive import replacing
from drift_formula.tables.summary_formats import make_summary

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #1b1b1b; background: white;
  max-width: 72rem; margin: 2rem auto; padding: 0 1.5rem; }
h1 { font-size: 1.6rem; margin-bottom: 0.3rem; }
h2 { font-size: 1.2rem; margin-top: 2.2rem; border-bottom: 1px solid #ddd; break-after: avoid; }
code { overflow-wrap: anywhere; }
section { overflow-x: auto; }
section > p { color: #555; max-width: 60em; }
img { max-width: 100%; height: auto; }
"""
_EFFECTS = (
    "The partial effect of each term over its training range, with pointwise 95% confidence "
    "intervals. Ticks under a curve show where the observations lie, a map is grey where there "
    "are none, and a hollow point is a reference level."
)
_DIAGNOSTICS = (
    "If the model is correct, the quantile residuals are standard normal: the worm plot and the "
    "histogram stay mostly within their grey 95% bands, and against each covariate the mean is "
    "near 0 and the dashed lines are near -1 and 1. The residuals of censored or discrete "
    "observations are drawn at random within their intervals."
)
_PROBABILITIES = (
    "The probability of each class along each term, with the other covariates at typical values, "
    "and pointwise 95% confidence intervals. Ticks under a curve show where the observations lie."
)
_CLASS_RESIDUALS = (
    "If the model is correct, each class is observed as often as it is predicted, so that zero "
    "lies mostly within the 95% bands."
)
_PEARSON = (
    "If the model's mean and variance are correct, the Pearson residuals have a mean near 0 and "
    "the dashed lines are near -1 and 1, along the fitted mean and along each covariate."
)
_ROOTOGRAM = (
    "In the rootogram, the observed frequency of each count hangs from the expected frequency. A "
    "bar that ends below the band was observed too often, and one that ends above it too seldom."
)
_SCHOENFELD = (
    "The Schoenfeld residuals scatter about the coefficient at each time. If the hazards are "
    "proportional, their running mean follows the dashed line."
)
_PROPORTIONALITY = "Score tests that each effect is constant"
_NO_ROWS = (
    "Diagnostics need the training data, and this model was saved without them. "
    "Save it with data=True, or call plot_diagnostics(newdata)."
)


def write_report(results: Results, path: str | os.PathLike[str]) -> None:
    """Write the report to a file, with its figures embedded."""
    fitted = results.fitted_model
    formula = html.escape(fitted.encoder.formula.text)
    sections = {"Summary": results.summary().as_html()}
    if fitted.views():
        words = _PROBABILITIES if fitted.encoder.classes else _EFFECTS
        figure = plot_effects(results, groups=True)
        sections["Effects"] = f"<p>{words}</p>{_image(figure, 'Partial effects')}"
    sections |= (
        {"Diagnostics": f"<p>{_NO_ROWS}</p>"} if fitted.training is None else _checks(results)
    )
    lines = [
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n<meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f"<title>{formula}</title>\n<style>{_STYLE}</style>\n</head>\n<body>",
        f"<h1>Model report</h1>\n<code>{formula}</code>",
        *(f"<section>\n<h2>{title}</h2>\n{body}\n</section>" for title, body in sections.items()),
        "</body>\n</html>\n",
    ]
    with replacing(path) as file:
        file.write("\n".join(lines).encode())


def _checks(results: Results) -> dict[str, str]:
    """Return the HTML of the diagnostic plots and the tests of proportionality, by heading."""
    fitted = results.fitted_model
    encoder, sections, tests, advice = fitted.encoder, {}, {}, []
    for prefix, part in fitted.parts.items():
        if part.family.assumes_proportionality:
            with suppress(ValueError):  # where there is no effect or no threshold to test
                tests[prefix] = check_proportionality(part)
                advice.append(remedy(tests[prefix], part))
    hazards = any(has_risk_sets(p, p.sample.rows) for p in fitted.parts.values())
    if hazards or fitted.family.has_full_distribution() or fitted.family.row_residuals:
        explanations = {
            _DIAGNOSTICS: fitted.family.has_full_distribution(),
            _CLASS_RESIDUALS: encoder.classes,
            _PEARSON: "pearson" in fitted.family.row_residuals and not encoder.classes,
            _SCHOENFELD: hazards,
            _ROOTOGRAM: encoder.model.outcome == "count" and fitted.family.predicts("cdf"),
        }
        words = " ".join(text for text, applies in explanations.items() if applies)
        image = _image(plot_diagnostics(results, tests=tests), "Plots of residuals")
        sections["Diagnostics"] = f"<p>{words}</p>{image}"
    if tests:
        table = pd.concat(found.add_prefix(prefix, axis=0) for prefix, found in tests.items())
        table = table.astype({"df": int}).rename(columns={"pvalue": "p-value"})
        shown = make_summary("", [], [(_PROPORTIONALITY, table)], list(filter(None, advice)))
        sections["Proportionality"] = shown.as_html()
    return sections


def _image(figure: Figure, description: str) -> str:
    """Return an ``img`` element that holds the figure as a PNG."""
    # Closed first, so that neither a notebook nor a later plt.show() displays it.
    plt.close(figure)
    picture = io.BytesIO()
    # Unlike savefig, the canvas does not rehearse the drawing of a figure that has a layout engine.
    figure.set(dpi=160, facecolor="white")
    FigureCanvasAgg(figure).print_png(picture)
    source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
    return f'<img alt="{description}" width="{96 * figure.get_figwidth():.0f}" src="{source}">'
