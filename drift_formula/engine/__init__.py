"""The numerical core: design matrices, log-likelihoods with their derivatives, and optimisers."""
