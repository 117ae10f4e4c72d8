"""The stages of a fit: Newton's method or Adam, hidden layers, and the search for interactions."""
