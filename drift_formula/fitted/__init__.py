"""The fitted model: what a fit estimated, and the distributions that it gives to rows."""
