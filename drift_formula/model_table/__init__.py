"""A table of several models side by side, as a paper prints it."""
