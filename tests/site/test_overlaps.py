"""Crossing two variables' levels, against pandas and against a search of all unions."""

from collections import Counter
from itertools import product

import numpy as np
import pandas as pd

from fedchi2_flwr.releases.release import RecordUse
from fedchi2_flwr.site.counted_records import CountedTable, Side
from fedchi2_flwr.site.opened_sets import OpenedSets, Sieve
from fedchi2_flwr.site.overlaps import CrossedLevels


def table_of(levels):
    side = Side("x", frozenset(), levels, None)
    groups = Side("y", frozenset(), np.zeros_like(levels), None)
    sides = (side, groups)
    use = RecordUse("Table 1", (0, 1), opens_cells=True, hides_counts=True)
    return CountedTable(None, use, sides, None, np.ones_like(levels))


def test_a_sample_drops_only_pairs_in_which_a_search_of_all_unions_finds_no_equation():
    random = np.random.default_rng(0)
    verdicts = Counter()
    for _ in range(100):
        first = random.choice([-1, 0, 1, 2], 6000, p=[0.1, 0.6, 0.2995, 0.0005])
        second = random.integers(-1, 2, 4)[first]
        changed = random.choice(6000, random.choice([0, 3, 8, 3000]))
        second[changed] = random.integers(-1, 3, len(changed))
        table = pd.crosstab(first, second).reindex(range(-1, 3), columns=range(-1, 3), fill_value=0)
        counts = table.to_numpy()
        has_equation = False
        for rows, columns in product(product([0, 1], repeat=3), product([0, 1], repeat=4)):
            is_row, is_column = np.array([0, *rows], bool), np.array(columns, bool)
            between = counts[is_row[:, None] != is_column].sum()
            outside = counts[1:][~is_row[1:]][:, ~is_column].sum()
            agreeing = min(counts[is_row][:, is_column].sum(), outside)
            has_equation |= bool(between < 5 and agreeing >= max(1, 4 * between))
        one, other = (OpenedSets(own, own.rows) for own in map(table_of, (first, second)))
        verdicts[has_equation, Sieve([one], [other]).may_match(one, 5).item()] += 1
    assert verdicts[True, False] == 0
    assert min(verdicts[True, True], verdicts[False, False]) > 15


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
