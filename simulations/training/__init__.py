"""Comparisons of averaging strategies and of feature selection, with Flower's as the baselines."""
