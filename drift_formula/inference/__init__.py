"""Estimates into tests, predictive distributions, effects, residuals and tables."""
