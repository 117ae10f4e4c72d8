"""Formula text to a frozen ``Formula``. The only user of formulaic."""
