"""Parse formula text into a frozen ``Formula``. No other package uses formulaic."""
