"""Predictions, averages, contrasts and forecasts, with delta-method confidence intervals."""
