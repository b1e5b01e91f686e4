"""Reading Flower's arrays without a copy."""

import numpy as np
import pytest
from flwr.app import Array

from fedchi2_flwr.training.array_records import view_of

GRID = np.arange(12.0).reshape(3, 4)


@pytest.mark.parametrize(
    "values",
    [GRID, GRID.T, GRID.astype(">f4"), GRID > 5, np.zeros((0, 3)), np.array(7)],
    ids=["rows", "columns", "big-endian", "Boolean", "empty", "scalar"],
)
def test_a_view_is_what_flower_reads_and_cannot_be_written(values):
    array = Array(values)
    view = view_of(array)
    np.testing.assert_array_equal(view, array.numpy(), strict=True)
    assert not view.flags.writeable


def test_an_array_that_is_cut_short_is_refused():
    array = Array(GRID)
    array.data = array.data[:-8]
    with pytest.raises(ValueError, match="smaller than requested"):
        view_of(array)
