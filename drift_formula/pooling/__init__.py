"""Pooling the fits to multiply imputed data by Rubin's rules."""
