"""Answers that rest on the order of values: quantiles, rank tests and survival curves.

Ranks and risk sets follow from a histogram, which stays sealed. Each is a program for
`secagg.calculator`.

==================  =========================================================================
`fine_classes`      The rough facts that are opened to choose the histogram's classes.
`class_edges`       The classes that follow from those facts, and how precise they are.
`median_rows`       A Table 1's medians as a summand, made of the next four.
`value_counts`      How many values each group has.
`quantile_search`   The quartiles, digit by digit.
`rank_statistic`    Wilcoxon's and the Kruskal–Wallis test.
`rank_classes`      That test's classes, and the pairs of values whose order they leave open.
`follow_up`         Survival curves as a plan holds them, and a site's records for them.
`curves_program`    The curves as a summand, made of the next five. It ends in `curve_values`.
`group_sizes`       Each curve's records and events.
`product_limit`     The Kaplan–Meier product, Greenwood's sum and the median.
`shown_times`       Which times a curve skips under `min_cell`.
`curve_openings`    What is opened of a curve, and how finely.
`log_rank`          The log-rank test.
==================  =========================================================================

`docs/internals/calculator.md` says what each opened number reveals.
"""
