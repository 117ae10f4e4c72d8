"""Scoring a model beside classical baselines. statsmodels' models load only with a comparison."""

from drift_formula.compare.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
