"""The arithmetic of the scores, row by row. Users call it through ``drift_formula.scores``."""
