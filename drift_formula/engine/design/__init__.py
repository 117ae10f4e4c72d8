"""Design matrices, and the positions of each term's coefficients."""
