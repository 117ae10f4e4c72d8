"""Summaries as text, HTML and LaTeX, and the report page."""
