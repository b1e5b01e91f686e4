"""The cell rule against an analyst who knows it, and tries every column that could be behind."""

from collections import defaultdict
from itertools import product

import numpy as np
import pytest

from fedchi2_flwr.releases.protections.suppressed.cell_suppression import (
    CellSuppression,
    HiddenCells,
)
from fedchi2_flwr.releases.protections.suppressed.round_suppression import RoundSuppression
from fedchi2_flwr.releases.protections.suppressed.site_veto import VetoCount, Vetoes
from fedchi2_flwr.secagg.range_check import in_clear
from fedchi2_flwr.study.question import Block


def opened(rule, table, k):
    suppression = RoundSuppression([rule], k)
    (block,) = suppression.suppressed(in_clear(suppression, table.astype(np.uint64).ravel()))
    columns = table.shape[1]
    return HiddenCells.of(block, columns), block.values.reshape(-1, columns)


def bounds_of(table, k=5, has_missing_row=True):
    table = np.array(table)
    hidden, counts = opened(CellSuppression(Block(1, *table.shape), has_missing_row), table, k)
    return hidden.bounds(counts, table.sum(axis=0), k)


@pytest.mark.parametrize(
    ("column", "bounds"),
    [
        ([0, 60, 30, 5], [[0, 0], [60, 60], [30, 30], [5, 5]]),
        ([0, 60, 30, 2], [[0, 0], [60, 60], [28, 31], [1, 4]]),
        ([0, 60, 6, 2], [[0, 0], [59, 62], [5, 8], [1, 4]]),
        ([2, 60, 30, 0], [[1, 4], [60, 60], [28, 31], [0, 0]]),
        ([0, 60, 4, 4], [[0, 0], [60, 66], [1, 4], [1, 4]]),
        ([0, 5, 1, 0], [[0, 6]] * 4),
        ([0, 4, 4, 0], [[0, 8]] * 4),
        # The missing values are no cover.
        ([90, 5, 1, 0], [[0, 96]] * 4),
    ],
)
def test_worked_columns(column, bounds):
    assert bounds_of(np.transpose([column]))[:, 0].tolist() == bounds


@pytest.mark.parametrize("has_missing_row", [True, False])
@pytest.mark.parametrize(
    ("k", "rows", "largest_total"), [(2, 4, 13), (3, 5, 16), (4, 3, 25), (5, 2, 30), (5, 4, 22)]
)
def test_every_column_that_opens_alike_leaves_each_small_count_all_its_values(
    k, rows, largest_total, has_missing_row
):
    every = np.indices([largest_total + 1] * rows).reshape(rows, -1)
    every = every[:, (k <= every.sum(axis=0)) & (every.sum(axis=0) <= largest_total)]
    rule = CellSuppression(Block(1, *every.shape), has_missing_row)
    hidden, counts = opened(rule, every, k)
    bounds = hidden.bounds(counts, every.sum(axis=0), k)
    assert ((bounds[..., 0] <= every) & (every <= bounds[..., 1])).all()

    alike = defaultdict(list)
    seen = np.vstack([*hidden, counts, every.sum(axis=0)])
    for place, view in enumerate(map(bytes, seen.T.astype(np.uint8))):
        alike[view].append(place)
    small = set(range(1, max(k, 3)))
    for places in alike.values():
        columns = every[:, places]
        for values, (least, most) in zip(columns.tolist(), bounds[:, places[0]], strict=True):
            if small & set(values):
                assert small <= set(values)
            if least:
                assert (min(values), max(values)) == (least, most)


def test_a_long_column_keeps_any_values_of_its_small_counts():
    """Past eight covers, the rule doubles their number."""
    rng = np.random.default_rng(0)
    table = rng.choice([0, 1, 2, 5, 6, 40], (40, 300), p=[0.1, 0.1, 0.1, 0.3, 0.35, 0.05])
    bounds = bounds_of(table)
    assert ((bounds[..., 0] <= table) & (table <= bounds[..., 1])).all()

    is_small = (bounds == (1, 4)).all(axis=2)
    is_cover = (bounds[..., 0] >= 5) & (bounds[..., 0] < bounds[..., 1])
    assert {8, 16} <= set(is_cover.sum(axis=0))
    for value in (1, 4):
        other = np.select([is_small, is_cover], [value, 5], table)
        other[is_cover.argmax(axis=0), np.arange(300)] += (table - other).sum(axis=0)
        assert np.array_equal(bounds_of(other), bounds)


def test_the_size_of_a_probe_tells_nothing():
    suppression = RoundSuppression([CellSuppression(Block(1, 3, 1))], 5)
    sizes = set()
    for column in product([0, 2, 5, 50], repeat=3):
        values = np.array(column, np.uint64)
        first = suppression.probe([], values)
        second = suppression.probe([first.verdict_in_clear()], values)
        sizes.add((first.all_groups.tobytes(), second.all_groups.tobytes()))
    assert len(sizes) == 1


@pytest.mark.parametrize("sites", [1, 7])
@pytest.mark.parametrize(
    ("vetoes", "withheld"),
    [
        (Vetoes(), []),
        (Vetoes(always=[0]), [0]),
        (Vetoes(if_hiding=[0, 1]), [1]),
        (Vetoes(if_hiding=[0], with_others=[2]), []),
        (Vetoes(if_hiding=[1], with_others=[2]), [1, 2]),
    ],
)
def test_any_sites_veto_hides_the_whole_table(vetoes, withheld, sites):
    """Only the second table has a small count."""
    tables = np.array([[[0, 0], [20, 30], [25, count]] for count in (14, 2, 14)])
    rules = [CellSuppression(Block(1, 3, 2))] * 3
    suppression = RoundSuppression([*rules, VetoCount(3)], 5, vetoes=VetoCount(3))
    values = np.append(tables, sites * vetoes.counts(range(3))).astype(np.uint64)
    *blocks, _ = suppression.suppressed(in_clear(suppression, values))
    for place, block in enumerate(blocks):
        assert HiddenCells.of(block, 2).is_unknown.all() == (place in withheld)
        assert block.values.any() != (place in withheld)
