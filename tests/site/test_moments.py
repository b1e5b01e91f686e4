"""Exact sums, against Python's decimal arithmetic on the cells' own digits."""

from decimal import Context, Decimal

import numpy as np
import pytest

from fedchi2_flwr.limits import MAX_RECORDS_PER_CLIENT
from fedchi2_flwr.reading.records import Column, Records
from fedchi2_flwr.releases.protections.suppressed.mean_suppression import REMAINDERS
from fedchi2_flwr.site.moments import sums_by_group
from fedchi2_flwr.site.typed_frame import TypedFrame
from fedchi2_flwr.study.question import Question
from fedchi2_flwr.study.variables import Variable

X = Variable("x", numeric=True)
GROUP = Variable("group", levels=(0, 1, 2))
EXACT = Context(prec=60)


def summed(cells, groups, weights, min_cell=0):
    columns = [Column.of("x", cells), Column.of("group", groups)]
    records = Records("site.csv", columns, np.array(weights, np.int64))
    return sums_by_group(TypedFrame(records, Question(variables=(X, GROUP))), X, GROUP, min_cell)


def in_units(cell):
    """Round to six decimals, or six significant digits below 1, in units of 1e-18."""
    value = Decimal(str(cell))
    last_place = max(min(-6, value.adjusted() - 5), -18)
    return int(value.quantize(Decimal(1).scaleb(last_place), context=EXACT).scaleb(18, EXACT))


def random_cells(rng, count):
    """Numbers of every size, with up to 15 digits, of which many end in a tie."""
    cells = []
    for _ in range(count):
        digits = rng.integers(10 ** rng.integers(1, 15)) * 10 + rng.choice([0, 4, 5, 5, 6])
        exponent = rng.integers(-22, 1) if rng.random() < 0.7 else -7
        cells.append(f"{Decimal(int(digits * rng.choice([-1, 1]))).scaleb(int(exponent)):f}")
    return cells


@pytest.mark.parametrize("as_stored", [False, True])
def test_sums_equal_those_of_decimal_arithmetic(as_stored):
    rng = np.random.default_rng(1)
    edges = ["0", "0.1", "0.09999995", "0.9999995", "99999999.9999995", "1e15", "-1e15", "5e-19"]
    cells = [*random_cells(rng, 5000), *edges, "999999999999999.1234565", "123456789.0000015"]
    if as_stored:
        cells = [*map(float, cells), *rng.lognormal(0, 7, 2000).tolist()]
    groups = rng.integers(2, size=len(cells)).tolist()
    weights = rng.integers(0, 1000, len(cells)).tolist()
    for group, (sums, *_) in enumerate(summed(cells, groups, weights)):
        rows = zip(cells, groups, weights, strict=True)
        own = [(in_units(cell), weight) for cell, place, weight in rows if place == group]
        assert sums == tuple(sum(n * value**power for value, n in own) for power in range(3))


def test_the_largest_sums_do_not_overflow():
    cell = "-999999999999999.999999"
    (sums, *_), _, _ = summed([cell], [0], [MAX_RECORDS_PER_CLIENT])
    assert sums == tuple(MAX_RECORDS_PER_CLIENT * in_units(cell) ** power for power in range(3))


def test_the_guards_count_rounded_numbers():
    cells = ["0", "0.0", "7", "1.0000001", "1", "5"]
    found = summed(cells, [0, 0, 0, 1, 1, 1], [30, 10, 1, 3, 2, 0], min_cell=5)
    assert [guards[0] for _, guards, *_ in found] == [0, 0, 0]
    by_remainder = [guards[1 : 1 + REMAINDERS] for _, guards, *_ in found]
    assert [counts[counts > 0].tolist() for counts in by_remainder] == [[40, 1], [5], []]
