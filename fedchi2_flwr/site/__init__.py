"""A site's own side: its records as counts, its policy, its log, and its answers. No Flower.

From records to counts
----------------------
The `reading` package gives a site's records, with their cells still as the source has them.
`typed_frame` reads them by a question's definitions, and everything else works from that.

=================  ================================================================================
`counting`         Answers a question from the records: tables, labels and sums.
`typed_frame`      Each column as numbers, days or labels (`typed_values`), and who is counted.
`measurements`     Turns cells into numbers, and numbers into classes. `ranges` bounds them.
`calendar_days`    Turns cells into days.
`levels`           Turns a column's values into labels, and labels into a variable's levels.
`misfits`          Refuses what cannot be read in these ways, with advice.
`derived`          Works out formulas.
`subgroup`         Says which records meet a condition.
`inspection`       Checks that the records mean what the question takes them to mean, by
                   `label_checks` and `number_checks`. The latter runs `missing_codes` and
                   `implausible` on a column's `distribution`.
`moments`          Sums a numeric column, for means and SDs.
`first_draft`      Drafts a study file from the records.
=================  ================================================================================

Frozen data
-----------
=================  ================================================================================
`data_releases`    The copies of the allowed columns that a site answers from. `data_log` names
                   them, and `data_file` tells whether the source has changed since.
`round_data`       Gives a round the release's records, and makes the first release, unless
                   `file_dates` shows a change since the answers from before an upgrade.
`data_sets`        Tells another data set under the same log from a change of a frozen one.
`refreshing`       Makes a further release, unless `release_comparison` finds that too few records
                   differ from an earlier one. `record_changes` counts them.
`run_stamps`       What the log says of a federation's runs, so that a restore can be noticed.
=================  ================================================================================

Deciding what to answer
-----------------------
=================  ================================================================================
`gate`             All that a site does before any of its values leave, under either protocol.
`policy`           The operator's rules. `advice` puts them into words.
`judging`          The policy's verdict on a plan, with `formula_rules` and `pins` for formulas.
`past`             The site's log, boiled down. `logged_answer` is what it keeps of each sum.
`history`          What the site refuses because of its earlier answers, with the `row_rule`.
`memberships`      Which sets of sites may follow one another. `first_use` does the like for
                   subgroups and definitions, where no operator is asked, and `first_times` for
                   curves and medians.
`node`             The site's own policy, log and lasting secret.
`participant`      The site's answer to one message of the secure sum, under stock Flower.
=================  ================================================================================

Comparing answers, by the records
---------------------------------
=================  ================================================================================
`counted_records`  Which records each table of a plan counts. `overlaps` crosses two such tables.
`close_records`    Where two answers differ by only a few records. `close_times` does the like
                   for the events of survival curves.
`related_columns`  Where one table would give away what another hides. It goes by the
                   `opened_sets` of each table, and by `related_numbers` for two means.
`audit`            Which hidden sums follow from the exact `equations` among all that is opened.
`distinct_tables`  The tables of all other plans, each once, for an audit at approval.
`same_column`      The like where two answers read one column, which takes no evidence.
`vetoes`           The tables that the site withholds for that, or for their `level_orders`, if no
                   operator is asked.
`own_groups`       Signs that a group is peculiar to this site.
=================  ================================================================================
"""
