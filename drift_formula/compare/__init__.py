"""Scoring a model beside classical baselines. statsmodels' models load only when one is fitted."""

from drift_formula.compare.comparison import Comparison, compare

__all__ = ["Comparison", "compare"]
