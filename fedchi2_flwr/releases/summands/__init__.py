"""What each site adds to a secure sum, and the typed values that the totals decode into.

=====================  ============================================================================
`cells`                The cells of tables.
`margins`              Their row and column totals.
`table1_sums`          The counts, sums and sums of squares of a Table 1.
`bounded_table1`       The same within each column's range, for noise to be added.
`pearson`              Pearson's statistic of independence. `implied_counts` shortens its upload.
`goodness_of_fit`      Pearson's statistic of a histogram against expected shares.
`sealed_strata`        The Cochran–Mantel–Haenszel statistic, for strata given by columns.
`site_strata`          Its sums, with the sites as strata. `site_odds` adds the odds ratio's.
`site_comparison`      Pearson's statistic of site × class.
`scores`               The sum behind the test of trend.
`orthogonal_sketch`    Method "sketch", with `drift_sums`. `sketching` has what sketches share.
`stable_projection`    Method "paper".
`whole_table`          Programs that test a table under `min_cell`, and keep it sealed.
`model`                Programs that fit a regression, or Cox's model.
`ordered`              Programs for quartiles, rank tests and survival curves.
`discovery`            The labels that occur at any site.
`app_values`           Numbers that another app, or a training run, supplies.
=====================  ============================================================================

A site's counts come as `site.stacks(tables)`: for each table, an array of layers × rows × columns.
A table of two variables has one layer, and a histogram has one layer and one row.

To write a summand, start from the one in docs/contributing.md#1-write-the-summand. That page also
says what differs for a single column.
"""
