"""Zero inflation and hurdles, which give another family's zeros a probability of their own."""
