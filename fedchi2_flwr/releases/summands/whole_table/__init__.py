"""Tests under `min_cell` that take a table whole or not at all: strata, trend and comparing sites.

Each is a program for `secagg.calculator`. It starts by checking the *crude* table, which is the one
that a plain test would see: pooled over the sites and over the strata. If that has a count from 1
to k - 1, nothing is opened, not even the number of records. A plain test would merge that count's
row with another. A statistic of the unmerged rows, or their totals, would be a further equation in
the counts that it withholds. A large stratified table is the one exception: see `strata_program`.

====================  ==========================================================================
`crude_table`         That check, and how totals and statistics are rounded.
`trend_program`       The linear-by-linear test.
`comparison_program`  Pearson's test of site × class.
`strata_program`      The Cochran–Mantel–Haenszel test: its course, its checks and its rounding.
`strata_sources`      The sums over strata, from each site's own tables or from sealed ones.
`strata_statistic`    From those sums to the statistic, its rank and its reliability.
`strata_odds`         From them to the common odds ratio, its variance and its homogeneity.
====================  ==========================================================================
"""
