"""Which rows of a pooled table are withheld, to hide its counts from 1 to k - 1.

Whole rows are withheld, and their sum is opened as one merged row. Each layer of a stack of tables
is treated on its own. All examples have k = 5.

Primary suppression
-------------------
The first probe asks:

1. For each row: is one of its cells small? If so, the row *fails*.
2. For each row: is its total small? If so, the row is *rare*, and it fails.
3. Is any column's total small? No merging of rows could hide that, so all rows are then withheld,
   and the merged row is left at zero.
4. For each row and each column: is it empty? An empty row covers for nothing.

Complementary suppression
-------------------------
The merged row must not have a small count either. The second probe tests the sum of the failed
rows, then that sum with the last row that passed, then with the last two, and so on. The first sum
that passes is taken. Each sum is a *candidate* for the merged row, and the rows that it adds
*cover* for the failed ones::

                             covers     sum of       cells    small count?
    A    9  9                   0       B            1  4     yes
    B    1  4   fails           1       B F          8  4     yes
    C    8  8                   2       B F D        8 13     no: withhold B, D and F
    D    0  9                   3       B F D C     16 21     no
    E    0  0   empty           4       B F D C A   25 30     no
    F    7  0                   5       the same    25 30     no

The number of candidates follows from the table's shape, because the probe's size must not depend on
the first verdict. Rows are taken from the bottom, and not by their size, because no keeper knows
their sizes. Beyond eight, the number of covers doubles, which keeps a tall table's probe small.

Sums that give their parts away
-------------------------------
An analyst can tell that a withheld row above an open one has failed, and often in which column::

    A   80   4   fails       A and B would open as (175, 8), so each has 4.
    B   95   4   fails       Five such rows that open as (400, 5) would have 1 each.
    C   70  25

So a candidate of w rows does not pass either if one of its counts is *telling*: from 1 to w, or
exactly w (k - 1). Here C covers, and the merged row is (245, 33).

Taking a cover then tells nothing new. Suppose that the analyst knows that all other columns are
large, and sees a count s:

- If w < s < w (k - 1), all w rows may have failed, with any small counts that add up to s. The rule
  would have opened the same, and those counts can be chosen in several ways.
- If s is larger, a row covers. All the others may then be 1, or all k - 1. Either sum is telling,
  so the rule would have taken that cover, and opened the same.
- From k = 4, fewer than k rows that include a cover may total w (k - 1) after all. The others may
  be 1 each, or one of them 2. Either sum is small, so the rule would have taken that cover.

At k = 2 the only small count is 1, so a row that is known to have failed is known to hold it.

Rare rows
---------
Another table may have the same rows, and so the same row totals. The second probe therefore also
asks whether the rare rows' total is small, or the least or the most that it can be. If it is, they
are withheld together with the last row that is not rare. It is always that row, because two tables
might otherwise choose different ones. Each would then open the total of the other's choice, and
subtraction would give the rare rows' sum.

Large tables under a sealed statistic
-------------------------------------
If only the marginals and a statistic are opened, they say little about one cell of a large table,
and nearly every row of a sparse one has a small cell. So with over `SMALL_TABLE_DOF` degrees of
freedom, only rare rows fail, and the sums above are tested by their totals.

The exception is a table in which most rows, or most columns, are *concentrated*: all but fewer than
k of their records lie in one cell. That happens when raters agree, or when one variable is nested
in the other. The statistic then shows the stray counts, so every cell is checked after all. For a
large table, the first probe therefore also asks:

5. For each row and each column: is it concentrated?
"""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from fedchi2_flwr.releases.scope import SuppressedBlock, split_by_lengths
from fedchi2_flwr.secagg.range_check import Bits, Probe
from fedchi2_flwr.secagg.wide import Words
from fedchi2_flwr.stats.tables import Counts
from fedchi2_flwr.study.question import Block

# Up to this many degrees of freedom, the marginals and the statistic may determine the cells.
SMALL_TABLE_DOF = 25
# A target that no count equals, for a question that is asked only to keep the probe's size fixed.
_NEVER = -1
# Covers are added one by one up to this many, and then doubled.
_SINGLE_STEPS = 8

# What is opened of the table, after its withheld rows are emptied and their sum is appended.
Opening = Literal["cells", "marginals", "total"]


class _FirstVerdict(NamedTuple):
    """What the first probe found. The first axis of each array is the layers."""

    # For each row, whether it must be withheld for its own counts.
    failed: Bits
    # For each row, whether its total is small.
    rare: Bits
    # For each row, whether it passed and holds records, so that it can cover for others.
    can_cover: Bits
    # The rows that can cover, from the bottom up, and then the others.
    cover_order: Counts
    # Whether small cells count, and not only small totals.
    checks_cells: Bits
    has_small_column: Bits


class _SecondVerdict(NamedTuple):
    """What the second probe found. The first axis of each array is the layers."""

    # For each candidate, whether it has a count that is small or telling.
    shows_a_count: Bits
    # Whether the rare rows' total would give them away.
    rare_rows_show: Bits


@dataclass(frozen=True)
class RowSuppression:
    """The `SuppressionRule` for a table of counts, or for a stack of them."""

    block: Block
    opening: Opening

    @property
    def may_skip_cells(self) -> bool:
        """Whether the table is so large, and so little is opened, that its totals may suffice."""
        return self.opening == "marginals" and self.block.dof > SMALL_TABLE_DOF

    @property
    def question_counts(self) -> tuple[int, int]:
        """How many questions the first probe asks, and how many the second."""
        layers, rows, columns = self.block
        first = 2 * rows + 1 + (rows + columns)
        if self.may_skip_cells:
            first += rows + columns
        return layers * first, layers * (len(_cover_steps(rows)) + 1)

    @property
    def tested_values(self) -> int:
        """About how many values are in the larger probe."""
        layers, rows, columns = self.block
        first = layers * (rows + 1) * (columns + 1)
        if self.may_skip_cells:
            first *= 3
        # A target takes one tag, where a value is reckoned at four or more.
        targets = layers * len(_cover_steps(rows)) * columns * rows
        return max(first, targets // 4)

    @property
    def flag_count(self) -> int:
        """In each layer, a flag for each row and one for whether the cells were checked."""
        return self.block.layers * (self.block.rows + 1)

    @property
    def value_count(self) -> int:
        """How many values are opened, with those of the merged row."""
        layers, rows, columns = self.block
        per_layer = {"cells": (rows + 1) * columns, "marginals": rows + 1 + columns, "total": 1}
        return layers * per_layer[self.opening]

    def first_probe(self, cells: Words, k: int) -> Probe:
        """Ask the questions that the module's description numbers, in that order."""
        layers, rows, columns = self.block
        row_totals = cells.sum(axis=2)
        column_totals = cells.sum(axis=1)

        # Questions 1 to 3: is any of these values small?
        maybe_small = np.concatenate([cells, row_totals, column_totals], axis=None)
        sizes = np.repeat([columns, 1, columns], [layers * rows, layers * rows, layers])
        small_questions = _numbered(sizes)

        # Question 4: is this value zero?
        maybe_zero = np.append(row_totals, column_totals)
        zero_questions = len(sizes) + np.arange(len(maybe_zero))

        if self.may_skip_cells:
            # Question 5: is the rest of this row or column, without one cell, small or zero?
            rest_of_row = row_totals[:, :, None] - cells
            rest_of_column = column_totals[:, :, None] - cells.swapaxes(1, 2)
            rests = np.append(rest_of_row, rest_of_column)
            rest_sizes = np.repeat([columns, rows], [layers * rows, layers * columns])
            rest_questions = zero_questions[-1] + 1 + _numbered(rest_sizes)
            maybe_small = np.append(maybe_small, rests)
            small_questions = np.append(small_questions, rest_questions)
            maybe_zero = np.append(maybe_zero, rests)
            zero_questions = np.append(zero_questions, rest_questions)

        return Probe(
            values=maybe_small,
            groups=small_questions,
            below=k,
            singles=maybe_zero,
            targets=np.zeros_like(maybe_zero),
            single_groups=zero_questions,
        )

    def second_probe(self, first: Bits, cells: Words, k: int) -> Probe:
        """Ask which candidates would show a count, and whether the rare rows would."""
        layers, _, columns = self.block
        found = self._read_first(first)
        covers = _covers(found)

        # One question for each candidate: is any of its cells small or telling? Where only totals
        # count, its total is tested in their place, with zeros after it to keep the probe's size.
        candidates = _candidates(found, cells, covers)
        padded_totals = np.zeros_like(candidates)
        padded_totals[:, :, 0] = candidates.sum(axis=2)
        tested = np.where(found.checks_cells[:, None, None], candidates, padded_totals)
        candidate_questions = np.repeat(np.arange(covers.size), columns)
        merged_rows = found.failed.sum(axis=1, keepdims=True) + covers
        telling = _telling_counts(merged_rows.ravel(), covers.ravel() > 0, self.block.rows, k)
        targets_each = telling.shape[1]

        # Then one for each layer: is the rare rows' total small, or the least or the most that it
        # can be? All three are one question, so that the keepers cannot tell which holds.
        rare_total = (cells.sum(axis=2) * found.rare).sum(axis=1)
        least, most = _telling_totals(found.rare.sum(axis=1), k)
        rare_questions = covers.size + np.arange(layers)

        singles = np.repeat(tested, targets_each), rare_total, rare_total
        targets = telling[candidate_questions], least, most
        questions = np.repeat(candidate_questions, targets_each), rare_questions, rare_questions
        return Probe(
            values=np.append(tested, rare_total),
            groups=np.append(candidate_questions, rare_questions),
            below=k,
            singles=np.concatenate(singles),
            targets=np.concatenate(targets, axis=None).astype(np.uint64),
            single_groups=np.concatenate(questions),
        )

    def released(self, first: Bits, second: Bits, cells: Words) -> tuple[Bits, Words]:
        """Withhold the rows of the first candidate that is safe, and open their sum."""
        found = self._read_first(first)
        is_safe = _safe_candidates(found, self._read_second(second))
        first_safe = is_safe.argmax(axis=1, keepdims=True)
        covers_needed = np.take_along_axis(_covers(found), first_safe, axis=1)
        turn_to_cover = np.argsort(found.cover_order, axis=1)
        covering = turn_to_cover < covers_needed
        opens_nothing = found.has_small_column | ~is_safe.any(axis=1)
        withheld = found.failed | covering | opens_nothing[:, None]

        kept_rows = cells * ~withheld[:, :, None]
        in_merged_row = withheld & ~opens_nothing[:, None]
        merged_row = (cells * in_merged_row[:, :, None]).sum(axis=1, keepdims=True)
        table = np.concatenate([kept_rows, merged_row], axis=1)

        # Where nothing is opened, the flag must not say more about the table.
        cells_checked = found.checks_cells | opens_nothing
        flags = np.hstack([withheld, cells_checked[:, None]])
        return flags.ravel(), self._opened(table).ravel()

    def suppressed(self, flags: Counts, values: Counts) -> SuppressedBlock:
        """Give the opened flags and values one line for each layer."""
        bits = flags.reshape(self.block.layers, -1) > 0
        return SuppressedBlock(
            withheld=bits[:, :-1],
            cells_checked=bits[:, -1],
            values=values.reshape(self.block.layers, -1),
        )

    def _opened(self, table: Words) -> Words:
        if self.opening == "cells":
            return table
        if self.opening == "marginals":
            return np.hstack([table.sum(axis=2), table.sum(axis=1)])
        return np.asarray(table.sum(axis=(1, 2)))

    def _read_first(self, verdict: Bits) -> _FirstVerdict:
        """Work out from the first verdict which rows fail, and which can cover for them."""
        layers, rows, columns = self.block
        per_layer = [rows, rows, 1, rows, columns]
        if self.may_skip_cells:
            per_layer += [rows, columns]
        pieces = split_by_lengths(verdict, [layers * count for count in per_layer])
        answers = [piece.reshape(layers, -1) for piece in pieces]
        has_small_cell, rare, has_small_column, empty_row, empty_column = answers[:5]

        checks_cells = np.ones(layers, bool)
        if self.may_skip_cells:
            concentrated_row, concentrated_column = answers[5:]
            usable_row = ~empty_row & ~rare
            usable_column = ~empty_column
            # Empty levels must not make a small table pass for a large one.
            dof = (usable_row.sum(axis=1) - 1) * (usable_column.sum(axis=1) - 1)
            checks_cells = (
                (dof <= SMALL_TABLE_DOF)
                | _most_are(concentrated_row, among=usable_row)
                | _most_are(concentrated_column, among=usable_column)
                | ~has_small_cell.any(axis=1)
            )

        failed = rare | (has_small_cell & checks_cells[:, None])
        can_cover = ~failed & ~empty_row
        cover_order = rows - 1 - np.argsort(~can_cover[:, ::-1], axis=1, kind="stable")
        return _FirstVerdict(
            failed, rare, can_cover, cover_order, checks_cells, has_small_column[:, 0]
        )

    def _read_second(self, verdict: Bits) -> _SecondVerdict:
        """Name the answers, which come in the order of `second_probe`'s questions."""
        layers = self.block.layers
        on_candidates = verdict[:-layers].reshape(layers, -1)
        return _SecondVerdict(shows_a_count=on_candidates, rare_rows_show=verdict[-layers:])


def _cover_steps(rows: int) -> list[int]:
    """Return how many covers each candidate asks for. The last asks for all that there can be.

    >>> _cover_steps(3), _cover_steps(40)
    ([0, 1, 2], [0, 1, 2, 3, 4, 5, 6, 7, 8, 16, 32, 39])
    """
    steps = [0]
    while steps[-1] < rows - 1:
        last = steps[-1]
        following = last + 1 if last < _SINGLE_STEPS else 2 * last
        steps.append(min(following, rows - 1))
    return steps


def _covers(found: _FirstVerdict) -> Counts:
    """Return, as layers × candidates, how many covers each candidate gets."""
    available = found.can_cover.sum(axis=1, keepdims=True)
    covers: Counts = np.minimum(_cover_steps(found.failed.shape[1]), available)
    return covers


def _candidates(found: _FirstVerdict, cells: Words, covers: Counts) -> Words:
    """Return layers × candidates × columns: the sum of the failed rows and so many `covers`."""
    failed_sum = (cells * found.failed[:, :, None]).sum(axis=1, keepdims=True)
    in_turn = np.take_along_axis(cells, found.cover_order[:, :, None], axis=1)
    # In the module's first example, these are the sums B, B + F, B + F + D, and so on.
    running_sums = np.concatenate([failed_sum, in_turn], axis=1).cumsum(axis=1)
    return np.take_along_axis(running_sums, covers[:, :, None], axis=1)


def _telling_counts(merged_rows: Counts, has_cover: Bits, most_rows: int, k: int) -> Counts:
    """Return, for each candidate, the telling counts that are not small themselves.

    >>> has_cover = np.array([False, True, True])
    >>> _telling_counts(np.array([2, 2, 6]), has_cover, most_rows=7, k=5).tolist()
    [[-1, -1, -1, 8], [-1, -1, -1, -1], [5, 6, -1, 24]]
    """
    rows = merged_rows[:, None]
    counts = np.arange(k, most_rows + 1)
    up_to_one_each = np.where(counts <= rows, counts, _NEVER)
    # With a cover, 8 in two rows is 1 + 7, 2 + 6 or 3 + 5. At k = 3, a 4 could only be 1 + 3.
    has_other_parts = has_cover[:, None] & (rows < k) & (k > 3)
    most = np.where((rows > 1) & ~has_other_parts, rows * (k - 1), _NEVER)
    return np.hstack([up_to_one_each, most])


def _telling_totals(rare_rows: Counts, k: int) -> tuple[Counts, Counts]:
    """Return the least and the most that so many rare rows can total: 1 each, and k - 1 each.

    A total that is small itself becomes `_NEVER`. The test for small values finds it already, and a
    second hit would tell keeper c which it was. So with k = 5, one rare row has neither target, two
    have only 8, and five have 5 and 20.
    """
    least = np.where(rare_rows >= k, rare_rows, _NEVER)
    most = np.where(rare_rows > 1, rare_rows * (k - 1), _NEVER)
    return least, most


def _safe_candidates(first: _FirstVerdict, second: _SecondVerdict) -> Bits:
    """Say for each layer and candidate whether it may be opened as the merged row."""
    # Rare rows that would show need the last row that is not rare. If it failed, it is in every
    # candidate. Otherwise it is the first to cover, and only a candidate without covers lacks it.
    needs_a_cover = second.rare_rows_show & ~_last_row_not_rare_failed(first)
    lacks_its_cover = needs_a_cover[:, None] & (_covers(first) == 0)
    is_safe: Bits = ~second.shows_a_count & ~lacks_its_cover
    return is_safe


def _last_row_not_rare_failed(found: _FirstVerdict) -> Bits:
    """Say for each layer whether the last row that is neither rare nor empty has failed."""
    layers, rows = found.failed.shape
    failed_not_rare = found.failed & ~found.rare
    not_rare = found.can_cover | failed_not_rare
    # `argmax` finds the first True, so the rows are searched in reverse.
    last_not_rare = rows - 1 - not_rare[:, ::-1].argmax(axis=1)
    has_failed: Bits = failed_not_rare[np.arange(layers), last_not_rare]
    return has_failed


def _numbered(sizes: Counts) -> Counts:
    """Return the question of each value, for questions of these sizes: [2, 1] gives [0, 0, 1]."""
    return np.repeat(np.arange(len(sizes)), sizes)


def _most_are(holds: Bits, among: Bits) -> Bits:
    return np.asarray(2 * (holds & among).sum(axis=1) > among.sum(axis=1))
