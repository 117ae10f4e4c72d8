"""Summaries and tables of models, as text, HTML, Markdown and LaTeX."""
