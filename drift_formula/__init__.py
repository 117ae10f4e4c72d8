"""Distributional regression with neural terms, from a formula."""
