"""Partial and conditional likelihoods, in which observations are compared with each other."""
