"""Regression on the parameters of any distribution in ``drift_formula.distributions``."""
