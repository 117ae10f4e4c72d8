"""The likelihood, predictive distribution and labels of each family, apart from any smoothing."""
