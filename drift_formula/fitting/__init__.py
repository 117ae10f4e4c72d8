"""Prepared rows into a fitted model: terms are assembled, and the engine is run in stages."""
