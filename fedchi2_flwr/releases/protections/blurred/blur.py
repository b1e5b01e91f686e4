"""A stream of noise that is the same whenever a site has the same counts."""

import copy
import math
import os
from enum import IntEnum
from typing import NamedTuple

import numpy as np

from fedchi2_flwr.secagg.primitives import KEY_BYTES, Use, derive, keystream
from fedchi2_flwr.stats.tables import Counts, Reals


class BlurredTerm(IntEnum):
    """The terms that have a stream of their own. A number is never changed, nor used again."""

    DEVIATION = 1
    FINE_ODDS = 2
    ROUGH_ODDS = 3
    COMPARISON = 4


class Blur:
    """The noise that one site adds to the fractions of some `counts`.

    Without a `secret`, as for a virtual site, the noise is fresh.
    """

    def __init__(self, secret: bytes | None = None, counts: Counts | None = None) -> None:
        context = b""
        if counts is not None:
            # Sorted and without zeros, so that reordered or empty levels draw no new noise.
            context = np.sort(counts[counts > 0]).astype("<i8").tobytes()
        self._secret = secret or os.urandom(KEY_BYTES)
        self._context = context
        self._stream = keystream(derive(self._secret, context, Use.BLUR))

    def apart(self, term: BlurredTerm, size: int = 0) -> "Blur":
        """Start an independent stream for the same counts. `size` numbers the term's sizes."""
        other = copy.copy(self)
        other._stream = keystream(derive(self._secret, self._context, Use.BLUR, term, size))
        return other

    def uniform(self, shape: tuple[int, ...]) -> Reals:
        """Draw the stream's next numbers, which are uniform between -1 and 1."""
        words = np.frombuffer(self._stream.update(bytes(8 * math.prod(shape))), "<i8")
        values: Reals = (words * 2.0**-63).reshape(shape)
        return values

    def within(self, values: Reals, most: float) -> Reals:
        """Move each value up or down by at most `most`."""
        return values + most * self.uniform(values.shape)

    def in_proportion(self, values: Reals, most: float) -> Reals:
        """Move each value up or down by at most `most` times itself."""
        return values * (1 + most * self.uniform(values.shape))

    def for_table(self, table: Counts) -> tuple[Reals, Reals, Reals]:
        """Draw a uniform number for each row, column and cell, in an order that the counts decide.

        The analyst chooses the order of the levels, and which variable makes the rows. If the noise
        stayed in its place while the counts moved, two such runs would let it be cancelled. So the
        draws go to the rows and columns sorted by their counts, and empty ones get zero::

            table    sorted counts    draw
            20  10      10, 20        second
             0   0                    none
             9  14       9, 14        first
        """
        rows = _sorted_lines(table)
        columns = _sorted_lines(table.T)
        if [line.counts for line in columns] < [line.counts for line in rows]:
            column_noise, row_noise, cell_noise = self.for_table(table.T)
            return row_noise, column_noise, cell_noise.T
        # Rows that hold the same counts are told apart by the columns in which they hold them.
        row_order = _untied(rows, table[:, [line.place for line in columns]])
        column_order = _untied(columns, table[row_order].T)

        row_noise = np.zeros(table.shape[0])
        row_noise[row_order] = self.uniform((len(row_order),))
        column_noise = np.zeros(table.shape[1])
        column_noise[column_order] = self.uniform((len(column_order),))
        cell_noise = np.zeros(table.shape)
        filled = np.ix_(row_order, column_order)
        cell_noise[filled] = self.uniform((len(row_order), len(column_order)))
        return row_noise, column_noise, cell_noise


class _SortedLine(NamedTuple):
    """A row or a column: its counts above zero in ascending order, and its place in the table."""

    counts: list[int]
    place: int


def _sorted_lines(table: Counts) -> list[_SortedLine]:
    """Sort the rows that hold records by their counts."""
    return sorted(
        _SortedLine(sorted(row[row > 0].tolist()), place)
        for place, row in enumerate(table)
        if row.any()
    )


def _untied(lines: list[_SortedLine], table: Counts) -> list[int]:
    """Return the lines' places, with ties broken by their rows in `table`."""
    ordered = sorted(lines, key=lambda line: (line.counts, table[line.place].tolist()))
    return [line.place for line in ordered]
