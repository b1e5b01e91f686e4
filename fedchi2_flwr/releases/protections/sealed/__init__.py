"""Sealing: the server learns a statistic of the pooled table, and not the table.

A sealed summand has two parts. The total of its plain part, such as the marginals, is opened. The
total v of its sealed part, such as the cells, stays under masks that a few sites hold. These sites
are the *keepers*, and `secagg.sealing` is their protocol.

The keepers can open one kind of number: Σ w v², for public whole weights w. Each derives the
weights for itself from the plain total, so the server cannot choose them. They round the result to
within half of the summand's `resolution`, because further digits would identify the table.

For example, Pearson's statistic is N (Σ v² / (r c) - 1), for row totals r and column totals c::

    cells v, sealed     r, open        weights 1 / (r c)
      10  20              30           1/1200  1/1800
      30  40              70           1/2800  1/4200
      40  60  c, open

The keepers open Σ w v² = 1.0079, and the server works out χ² = 100 × 0.0079 = 0.79.

The answer can still imply the table: here the marginals and χ² leave only two candidates.
"""
