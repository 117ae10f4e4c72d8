"""Increasing functions of the response, and the base distributions that they map it to."""
