"""The tables that the modules on suppression work through by hand, at k = 5."""

import numpy as np
import pytest

from fedchi2_flwr.releases.protections.suppressed.round_suppression import RoundSuppression
from fedchi2_flwr.releases.protections.suppressed.row_suppression import RowSuppression
from fedchi2_flwr.releases.protections.suppressed.table1_suppression import (
    SmallGroupSuppression,
)
from fedchi2_flwr.secagg.range_check import in_clear
from fedchi2_flwr.study.question import Block

ONE_SMALL_CELL = [[20, 30], [2, 9], [25, 14], [40, 11]]


def opened_under(rule, table):
    suppression = RoundSuppression([rule], 5)
    (block,) = suppression.suppressed(in_clear(suppression, np.array(table, np.uint64).ravel()))
    return np.flatnonzero(block.withheld).tolist(), block.values[0].ravel().tolist()


@pytest.mark.parametrize(
    ("table", "withheld", "merged"),
    [
        (ONE_SMALL_CELL, [1, 3], [42, 20]),
        ([[9, 9], [1, 4], [8, 8], [0, 9], [0, 0], [7, 0]], [1, 3, 5], [8, 13]),
        ([[30], [4], [4], [40]], [1, 2, 3], [48]),
        ([[30], [4], [3], [40]], [1, 2], [7]),
        ([[20, 1], [25, 2]], [0, 1], [0, 0]),
    ],
)
def test_the_withheld_rows_and_their_merged_row(table, withheld, merged):
    rows, values = opened_under(RowSuppression(Block(1, *np.shape(table)), "cells"), table)
    assert (rows, values[-len(merged) :]) == (withheld, merged)


def test_a_sealed_statistic_opens_the_marginals_of_the_merged_table():
    _, values = opened_under(RowSuppression(Block(1, 4, 2), "marginals"), ONE_SMALL_CELL)
    assert values == [50, 0, 39, 0, 62, 87, 64]


def test_one_small_group_withholds_a_table_that_would_pass():
    rule = SmallGroupSuppression(RowSuppression(Block(1, 2, 2), "cells"))
    assert opened_under(rule, [[20, 0], [30, 0], [50, 3]]) == ([0, 1], [0] * 6)
    assert opened_under(rule, [[20, 0], [30, 0], [50, 5]]) == ([], [20, 0, 30, 0, 0, 0])
