"""Each family's likelihood, predictive distribution and labels. They know nothing of smoothing."""
