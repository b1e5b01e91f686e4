"""The withheld rows and their sum pin no small count, for an analyst who knows the rule."""

import itertools

import numpy as np
import pytest
from scipy import stats

from fedchi2_flwr.releases.protections.suppressed.round_suppression import RoundSuppression
from fedchi2_flwr.releases.protections.suppressed.row_suppression import RowSuppression
from fedchi2_flwr.secagg.range_check import in_clear
from fedchi2_flwr.study.question import Block
from tests.support.federation import levels, records
from tests.support.tables import spread

RULES = "methods = ['exact', 'table']\nmin-cell = 5"


def run(deploy, table, **settings):
    sites = deploy(list(map(records, spread(table))), RULES)
    return sites.run(variables=levels(np.shape(table)), min_cell=5, **settings)


@pytest.mark.parametrize(
    "twins",
    [
        ([[80, 4], [95, 4], [70, 25]], [[80, 1], [95, 1], [70, 31]]),
        ([*[[20, 1]] * 5, [30, 30], [30, 25]], [*[[20, 4]] * 5, [30, 30], [30, 10]]),
    ],
    ids=["two-that-total-8", "five-that-total-5"],
)
def test_pattern_of_rows(deploy, twins):
    first, second = (run(deploy, table, method="table").table for table in twins)
    assert (first.counts, first.merged) == (second.counts, second.merged)


@pytest.mark.parametrize(
    ("other_column", "k", "most"),
    [
        ([50] * 3, 5, 26),
        ([50] * 4, 4, 18),
        ([50] * 5, 3, 13),
        ([0] * 5, 3, 13),
    ],
)
def test_all_tables_that_open_alike_leave_each_small_count_two_values(other_column, k, most):
    """Try every column with a total up to `most`. The total is opened, so no twin is missed."""
    rows = len(other_column)
    bars = np.array(list(itertools.combinations(range(most + rows), rows)))
    columns = np.diff(bars, prepend=-1) - 1
    tables = np.stack([np.broadcast_to(other_column, columns.shape), columns], axis=2)
    suppression = RoundSuppression([RowSuppression(Block(*tables.shape), "cells")], k)
    (opened,) = suppression.suppressed(in_clear(suppression, tables.astype(np.uint64).ravel()))

    _, views = np.unique(np.hstack([opened.withheld, opened.values]), axis=0, return_inverse=True)
    least = np.full((views.max() + 1, rows), most)
    greatest = np.zeros_like(least)
    np.minimum.at(least, views, columns)
    np.maximum.at(greatest, views, columns)
    is_pinned = (columns > 0) & (columns < k) & (least == greatest)[views]
    assert columns[is_pinned.any(axis=1)].tolist() == []


@pytest.mark.parametrize(
    ("table", "merged"),
    [
        ([[80, 3], [95, 4], [70, 25]], [[175, 7], [70, 25]]),
        ([[70, 25], [80, 1], [95, 7]], [[175, 8], [70, 25]]),
    ],
)
def test_rows_whose_sum_tells_nothing_need_no_further_cover(deploy, table, merged):
    result = run(deploy, table)
    expected = stats.chi2_contingency(merged)
    assert result.statistic == pytest.approx(expected.statistic, abs=1e-4)
