"""Crossing every two of many variables, in few passes over the records.

Twenty variables make 190 pairs. But three with four levels each can be packed into one with 64, and
the table of two such packs holds the nine tables of their variables. That takes 28 passes.
"""

import math
from collections.abc import Hashable, Mapping

import numpy as np

from fedchi2_flwr.site.overlaps import CrossedLevels
from fedchi2_flwr.site.typed_values import MISSING
from fedchi2_flwr.stats.tables import Counts

_MOST_LEVELS_IN_A_PACK = 64


class PairCounts:
    """`levels` has each row's level or MISSING, for each variable."""

    def __init__(self, levels: Mapping[Hashable, Counts], weights: Counts) -> None:
        self._levels = levels
        self._weights = weights
        self._real_weights = weights.astype(float)
        self._codes: list[Counts] = []
        self._shapes: list[list[int]] = []
        # Each variable's pack, and its axis there. One with many levels is in none.
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._tables: dict[tuple[int, int], Counts] = {}
        for key, own in levels.items():
            size = int(own.max(initial=0)) - MISSING + 1
            if size <= _MOST_LEVELS_IN_A_PACK:
                self._pack(key, own, size)

    def crossed(self, first: Hashable, second: Hashable) -> CrossedLevels:
        """Cross two variables. Which of them the result takes for the first is not defined."""
        if first not in self._places or second not in self._places:
            return CrossedLevels(self._levels[first], self._levels[second], self._weights)
        (pack, axis), (other_pack, other_axis) = sorted([self._places[first], self._places[second]])
        table = self._table(pack, other_pack)
        kept = {axis, len(self._shapes[pack]) + other_axis}
        counts = table.sum(axis=tuple(set(range(table.ndim)) - kept))
        rows, columns = np.indices(counts.shape).reshape(2, -1) + MISSING
        return CrossedLevels(rows, columns, counts.ravel())

    def _pack(self, key: Hashable, levels: Counts, size: int) -> None:
        if not self._shapes or math.prod(self._shapes[-1]) * size > _MOST_LEVELS_IN_A_PACK:
            self._shapes.append([])
            self._codes.append(np.zeros_like(levels))
        self._places[key] = len(self._shapes) - 1, len(self._shapes[-1])
        self._shapes[-1].append(size)
        codes = self._codes[-1]
        codes *= size
        codes += levels
        codes -= MISSING

    def _table(self, first: int, second: int) -> Counts:
        if (first, second) not in self._tables:
            shape = self._shapes[first] + self._shapes[second]
            cells = self._codes[first] * math.prod(self._shapes[second])
            cells += self._codes[second]
            counts = np.bincount(cells, self._real_weights, math.prod(shape))
            self._tables[first, second] = counts.astype(np.int64).reshape(shape)
        return self._tables[first, second]
