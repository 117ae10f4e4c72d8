"""Evaluation on held-out data: scores, calibration, and comparison with classical models."""
