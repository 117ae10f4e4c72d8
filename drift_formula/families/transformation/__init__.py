"""Transformation models, which map the response to a standard distribution."""
