"""A federation's traffic through a stock SuperLink, with no app bundle fetched or launched."""
