"""The classical models with which ``compare`` compares a fit."""
