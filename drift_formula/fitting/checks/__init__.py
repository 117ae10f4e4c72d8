"""Checks of the data and of the fit, which give the warnings of ``fit``."""
