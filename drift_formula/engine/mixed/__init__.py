"""Marginal likelihoods, with the random effects integrated out."""
