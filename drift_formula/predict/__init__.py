"""Predictions, averages, contrasts and forecasts, with delta-method confidence intervals."""

# The numbers that one chunk of a prediction may hold, which keeps its temporaries near 5 MB each.
CHUNK_VALUES = 600_000
