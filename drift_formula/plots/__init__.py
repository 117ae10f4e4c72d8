"""The plots of a fitted model. Importing this package loads matplotlib."""

from drift_formula.plots.diagnostics import plot_diagnostics
from drift_formula.plots.distributions import plot_distribution
from drift_formula.plots.effects import plot_effects
from drift_formula.plots.over_time import plot_forecasts, plot_history

__all__ = [
    "plot_diagnostics",
    "plot_distribution",
    "plot_effects",
    "plot_forecasts",
    "plot_history",
]
