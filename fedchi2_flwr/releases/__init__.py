"""What a site computes and what may be opened. Clients import this, so it has no SciPy."""
