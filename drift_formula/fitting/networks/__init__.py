"""Fitting ``deep`` terms so that the other terms are adjusted for their inputs."""
