import numpy as np
import pytest

from fedchi2_flwr.releases.protections.blurred.blur import Blur
from fedchi2_flwr.releases.summands.site_strata import two_by_two_terms

SECRET = bytes(32)


@pytest.mark.parametrize(
    "cells", [[[31, 50], [44, 62]], [[6, 9], [14, 21]]], ids=["any", "ad = bc"]
)
def test_the_noise_of_a_two_by_two_table_does_not_cancel_when_its_rows_are_swapped(cells):
    table = np.array(cells)
    first, second = (two_by_two_terms(t, Blur(SECRET, t)) for t in (table, table[::-1]))
    assert second == pytest.approx([-first[0], first[1], first[3], first[2]], rel=1e-12)


def test_the_noise_moves_with_the_cells_and_ignores_empty_levels():
    table = np.random.default_rng(0).poisson(20, (3, 4))
    moved = np.pad(table[[2, 0, 1]][:, ::-1].T, [(0, 1), (0, 0)])
    rows, columns, cells = Blur(SECRET, table).for_table(table)
    of_columns, of_rows, of_cells = Blur(SECRET, moved).for_table(moved)
    assert np.array_equal(of_cells[:-1], cells[[2, 0, 1]][:, ::-1].T)
    assert np.array_equal(of_rows, rows[[2, 0, 1]])
    assert np.array_equal(of_columns[:-1], columns[::-1])


def test_the_noise_follows_rows_that_hold_the_same_counts():
    table = np.array([[10, 20], [20, 10], [9, 14]])
    first, second = (Blur(SECRET, t).for_table(t)[2] for t in (table, table[[1, 0, 2]]))
    assert np.array_equal(second, first[[1, 0, 2]])
