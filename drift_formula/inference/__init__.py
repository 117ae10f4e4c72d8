"""Inference from a fitted model: coefficients, tests, partial effects and diagnostics."""
