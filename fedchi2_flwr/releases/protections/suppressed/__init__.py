"""Suppression: how a small count is kept hidden, though nobody may see the table to look for one.

With `min_cell` = k, a pooled count from 1 to k - 1 is *small*. Zero is not. Sites cannot hide such
counts themselves, since none knows the pooled table. So it is checked while it is still sealed.

Theory of operation
-------------------
1. **Seal.** Sites upload all their counts as sealed values. Not even a marginal is opened.
2. **Share.** Three sites act as keepers a, b and c. Keepers a and b each get an additive share of
   the pooled counts, which is random on its own. Adding cells up works on shares as on counts.
3. **Ask twice.** A *probe* is a list of yes-or-no questions, such as "is any cell of row 2 small?".
   Keepers a and b turn their shares into keyed tags, and c finds the answers by comparing the tags.
   The answers are the *verdict*. It goes to a and b, and not to the server. `secagg.range_check`
   has that protocol, and this package decides what to ask. The first probe finds the rows that hold
   a small count: primary suppression. The second finds how many more rows must be withheld with
   them, so that subtraction gives nothing away: complementary suppression.
4. **Open.** a and b set their shares of the withheld rows to zero, and add one *merged row* with
   the sum of those rows. The server adds the two shares up, and so gets only what passed.
5. **Square.** For a sealed statistic, step 4 opens only the merged table's marginals, or only its
   total. The keepers then open the statistic of the merged table, as `protections.sealed` explains.

For example, at k = 5::

    pooled, and seen by nobody        opened
    A   20  30                        A         20  30
    B    2   9   has a small count    B         withheld
    C   25  14                        C         25  14
    D   40  11   covers for B         D         withheld
                                      merged    42  20

Withholding B alone would not do, because the merged row, or the column totals, would show it.

Who learns what
---------------
- The server: which rows are withheld, and the opened values. For a large table under a sealed
  statistic, also whether its cells were checked or only its marginals.
- Keepers a and b: both verdicts, so which rows have a small cell, have a small total, or are empty.
  Each rule's module lists its questions.
- Keeper c: both verdicts, and for each question how many of its values were hits, but not which.
- The server with any one keeper: no more than c. With two keepers, it can learn the whole table.

What this does not hide
-----------------------
Each table is protected on its own, against subtraction within it. A small count can still follow
from another table that no site has vetoed, or from a second run on changed data.

Where to read on
----------------
=====================  ===========================================================================
`row_suppression`      The rule for a table of counts, with worked tables.
`cell_suppression`     The rule for a Table 1, which hides single cells and opens the rest of a row.
`site_veto`            How any one site can have a whole table withheld.
`mean_suppression`     The rule for a group's mean and SD.
`table1_suppression`   The rule for the groups of a Table 1.
`total_suppression`    The rule for the number of all records, and so for those left out.
`round_suppression`    What a rule is, and how all the rules of a round share two probes.
`suppressed_sum`       The two protections, and what they need of a summand.
`merged_rows`          How a sealed statistic follows the withheld rows.
=====================  ===========================================================================
"""
