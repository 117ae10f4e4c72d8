"""A term and the training data into a basis or network with its penalty, replayable on new data."""
