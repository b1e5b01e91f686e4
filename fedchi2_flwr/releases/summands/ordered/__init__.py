"""Answers that rest on the order of values: quantiles, rank tests and survival curves.

Ranks and risk sets follow from a histogram, which stays sealed. Each is a program for
`secagg.calculator`.

==================  =========================================================================
`fine_classes`      The rough facts that are opened to choose the histogram's classes.
`class_edges`       The classes that follow from those facts, and how precise they are.
`median_rows`       A Table 1's medians as a summand, made of the next three.
`value_counts`      How many values each group has.
`quantile_search`   The quartiles, digit by digit.
`rank_statistic`    Wilcoxon's and the Kruskal–Wallis test.
==================  =========================================================================

`docs/internals/calculator.md` says what each opened number reveals.
"""
