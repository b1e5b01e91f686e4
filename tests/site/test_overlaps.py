"""Crossing two variables' levels, against pandas and against a search of all unions."""

from itertools import combinations, product

import numpy as np
import pandas as pd

from fedchi2_flwr.site.overlaps import CrossedLevels
from fedchi2_flwr.site.pair_counts import PairCounts


def test_packed_variables_cross_as_pandas_does():
    random = np.random.default_rng(0)
    levels = {size: random.integers(-1, size, 400) for size in (2, 3, 4, 5, 9, 80)}
    weights = random.integers(1, 4, 400)
    pairs = PairCounts(levels, weights)
    for first, second in combinations(levels, 2):
        table = pd.crosstab(levels[first], levels[second], weights, aggfunc="sum").fillna(0)
        between = np.add.outer(table.sum(axis=1).values, table.sum().values) - 2 * table.values
        expected = between[1:, 1:][table.values[1:, 1:] > 0]
        assert sorted(pairs.crossed(second, first).between_single_levels()) == sorted(expected)


def test_close_cuts_are_found_whenever_a_search_of_all_bounds_finds_them():
    random = np.random.default_rng(1)
    close = 0
    for _ in range(200):
        ages = random.integers(20, 90, 150)
        edges = [np.sort(random.choice(np.arange(30, 81, 2), 3, replace=False)) for _ in range(2)]
        first, second = (np.digitize(ages, own) for own in edges)
        # A band with few records is a small count of its own, and is hidden.
        if min(np.bincount(first).min(), np.bincount(second).min()) < 10:
            continue
        between = [((ages >= one) ^ (ages >= other)).sum() for one, other in product(*edges)]
        if any(0 < records < 5 for records in between):
            close += 1
            crossed = CrossedLevels(first, second, np.ones(150, np.int64))
            found = [*crossed.between_single_levels(), *(own.between for own in crossed.unions(5))]
            assert any(0 < records < 5 for records in found)
    assert close > 10
