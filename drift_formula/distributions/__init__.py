"""Probability distributions as formulas. They know nothing of data or terms."""
