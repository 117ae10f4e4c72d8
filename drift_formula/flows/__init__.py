"""Monotone transformations of the response, as used by transformation models."""
