"""Proportional hazards models fitted by partial likelihood, and conditional logistic regression."""
