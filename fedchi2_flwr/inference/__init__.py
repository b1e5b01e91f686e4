"""From what a study opened to estimates, p-values and warnings.

All of this runs on the analyst's side after the last round, on totals that are already open. It
asks nothing more of the sites. The formulas that need no knowledge of a study are in `stats`, and
`docs/internals/statistics.md` describes the methods.

An analysis takes three steps:

1. It is handed a `FinishedRun` (`finished_run`), which holds the opened totals.
2. It turns those into a `Measurement` for each table: a statistic, with all that is known of its
   distribution under the null hypothesis.
3. It gets a p-value from the measurement, alone (`pvalues`) or as one of many (`batch`, which
   adjusts for their number, and `batch_pvalues`, which rations the simulation).

==================  ===================  ====================================================
Measurement         Module               Its reference distribution
==================  ===================  ====================================================
`Pearson`           `two_way`            χ², or tables drawn with the same marginals
`Sketched`          `two_way`            χ² with the sketch's size, or sketches of such tables
`PaperEstimate`     `two_way`            χ², as in the paper. It does not hold.
`Merged`            `suppressed_tables`  That of the table before its rows were merged
`Noisy`             `noisy_tables`       A parametric bootstrap that adds the same noise
`StratifiedTable`   `stratified_table`   χ² with the rank of the covariance
==================  ===================  ====================================================

`methods` chooses the release for a two-way table and reads the measurement from it. `cmh` does the
same for a stratified table. `contrasts` adds odds ratios and risks, with their intervals.
`noisy_summary` makes a Table 1 from noisy sums, and `kaplan_meier` a result from opened curves.
`cautions` warns of what a result gives away, and `data_warnings` of faults in the sites' data.
`records_left_out` adds the number of those to a result, or its bounds.
"""
