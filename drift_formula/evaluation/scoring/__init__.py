"""The arithmetic of the scores. Users call it through ``drift_formula.scores``."""
