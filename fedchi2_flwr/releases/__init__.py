"""What each site adds to a secure sum, and what may be opened of the total.

A *release* has two halves. Its *summand* says what one site computes from its records, such as the
cells of a table. Its *protection* says what happens to the total before the server sees it::

    OpenSum(CellCounts(tables))                  the pooled tables
    Suppressed(CellCounts(tables), min_cell=5)   the same, without counts from 1 to 4
    NoisyCounts(CellCounts(tables), budget)      the same, with differential privacy

The pair decodes its own total into one typed value for each table, and analyses read only those.

=================  =========================================================================
`summands`         What sites add: one module for each statistic, with the values it decodes.
`protections`      What is done to the total: open, sealed, suppressed, blurred or noisy.
`composition`      What every summand and every protection has in common.
`catalog`          The pairs that a plan can hold. Each is a `Release`, from `release`.
`plan`             All the releases of a study, which a site approves as a whole.
`rounds`           One secure sum, which carries every release that is due.
`scope`            What is known of a release before its sum, and after it.
=================  =========================================================================

Every round also carries `fault_flags`, and the first that counts records carries `data_checks`,
with `coding_check`. `slots` numbers the flags of both. Under `min_cell`, `sealed_total` carries the
number of records, and `repeated_rows` names the tests that a Table 1 can withhold.

Sites import this package for each message, so it does no I/O and never imports SciPy.
"""
