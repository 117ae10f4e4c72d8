"""The computation of scores and their standard errors, behind ``drift_formula.scores``."""
