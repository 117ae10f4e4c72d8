"""Figures drawn from the public methods of results. Importing this loads matplotlib."""

from drift_formula.plots.diagnostics import plot_diagnostics
from drift_formula.plots.distribution_panels import plot_distribution
from drift_formula.plots.effect_panels import plot_effects
from drift_formula.plots.over_time import plot_forecast, plot_history

__all__ = ["plot_diagnostics", "plot_distribution", "plot_effects", "plot_forecast", "plot_history"]
