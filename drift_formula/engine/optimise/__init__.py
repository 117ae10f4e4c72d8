"""Optimisers: Newton's method, the choice of smoothing parameters, and Adam."""
