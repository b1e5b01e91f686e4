"""The keepers' calculator, against NumPy and exact fractions."""

import math
import operator
import random
from fractions import Fraction

import numpy as np
import pytest
from msgspec.structs import replace

from fedchi2_flwr.errors import Fault, MessageError, RecordsError
from fedchi2_flwr.secagg.calculator import lookup, ring, routines, stage_results
from fedchi2_flwr.secagg.calculator.plain_run import run_in_clear
from fedchi2_flwr.secagg.calculator.program import Part, Stage, Sum
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed, concatenate
from tests.support.calculating import A, B, C, Keepers

ENGINES = {
    "keepers": lambda start, sites: Keepers().run(start, sites),
    "floats": run_in_clear,
    "decimals": lambda start, sites: run_in_clear(start, sites, on_floats=False),
}


@pytest.fixture(params=ENGINES.values(), ids=ENGINES)
def run(request):
    return request.param


def one_stage(values, work, limit=2.0**40):
    """Return a program on the sum of three sites' thirds, and the sites. It ends with `work`'s."""
    values = np.asarray(values, float)

    def start():
        totals = Sum({"x": Part(values.shape, limit, 2.0**-96)}, lambda own: {"x": own})
        yield totals
        stage = Stage()
        asked = work(stage, totals["x"])
        yield stage
        return asked

    return start, [values / 2, values / 4, values / 4]


def test_a_lookup_gives_the_right_word_for_every_pair_of_remainders():
    of_a, of_b = (grid.ravel().astype(np.uint64) for grid in np.mgrid[:16, :16])
    words = np.full(256, 10, object), np.full(256, -(2**100), object)
    offered = lookup.offer(bytes(32), of_a, 4, words)
    chosen = lookup.choice(bytes(32), of_b, 4, np.full(256, 3, object))
    expected = [3 - 2**100 if carries else 13 for carries in of_a + of_b >= 16]
    assert lookup.resolve(offered, chosen, 256, 4).tolist() == expected


def test_the_place_of_the_matching_tag_does_not_depend_on_the_remainders():
    count = 4500
    nothing = np.zeros(count, object)
    for remainder in (0, 255):
        of_a = np.full(count, remainder, np.uint64)
        offered = lookup.offer(bytes(32), of_a, 8, (nothing, nothing))
        chosen = lookup.choice(bytes(32), np.full(count, 77, np.uint64), 8, nothing)
        tags = np.frombuffer(offered, "<u8").reshape(count, 9, 3)[:, :, 0]
        is_match = np.isin(tags, np.frombuffer(chosen, "<u8"))
        assert is_match.sum(axis=0) == pytest.approx(np.full(9, 500), abs=90)


@pytest.mark.parametrize("side", [3, 30])
def test_small_and_large_matrix_products_are_pythons(side):
    draw = random.Random(0)
    x = np.array([draw.getrandbits(384) for _ in range(8 * side)], object).reshape(2, side, 4)
    y = np.full((4, side + 2), 2**384 - 1, object)
    assert ring._is_worth_digits(x, y) == (side == 30)
    assert (ring.product(operator.matmul, x, y) == (x @ y) % 2**384).all()


def test_elements_with_zero_bytes_at_either_end_are_read_as_written():
    elements = np.array([[0, 1], [2**376, 2**384 - 1]], object)
    assert (ring.from_bytes(ring.to_bytes(elements), (2, 2)) == elements).all()
    assert ring.from_bytes(b"", (0, 3)).shape == (0, 3)


@pytest.mark.parametrize("seed", range(3))
def test_arithmetic_is_numpys(run, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(3, 3)) * 10
    public = rng.normal(size=(3, 3))

    def expression(x, join):
        return join([(x @ x.T - 3) * x / 7 + public @ x, (2 - x * public) @ public, -x[:1]])

    def work(stage, x):
        return stage.open_nearest(expression(x, concatenate), 2.0**-20, limit=1e9)

    opened = run(*one_stage(values, work))
    assert opened.values == pytest.approx(expression(values, np.concatenate), abs=2.0**-21 + 1e-9)


def test_a_negative_constant_beside_sealed_entries_can_be_scaled(run):
    def work(stage, x):
        return stage.open_nearest(concatenate([x, Sealed.of([-1])]) / 3, 2.0**-20, limit=9)

    assert run(*one_stage([2], work)).values == pytest.approx([2 / 3, -1 / 3], abs=1e-6)


def test_rounding_is_exact_so_repeats_show_nothing_more(run):
    values = [0.3, -0.3, 7.0, -7.0, 0.0, 0.124, 2.0**39 + 0.25]
    for _ in range(5):
        opened = run(*one_stage(values, lambda stage, x: stage.open(x, 1 / 8, limit=2.0**41)))
        assert opened.multiples.tolist() == [math.floor(Fraction(x) * 8) for x in values]


def test_a_value_beyond_its_limit_stays_sealed(run):
    opened = run(*one_stage([3, -11, 11], lambda stage, x: stage.open(x, 1, limit=10)))
    np.testing.assert_equal(opened.values, [3, np.nan, np.nan])


def test_an_overflow_opens_nothing(run):
    def work(stage, x):
        for _ in range(6):
            x = x * x
        return stage.open(x, 2.0**-10, limit=2.0**60)

    opened = run(*one_stage([1.5, *np.linspace(9.1, 9999.3, 200)], work))
    assert opened.values[0] == pytest.approx(1.5**64)
    assert not opened.is_open[1:].any()


def test_a_site_refuses_a_value_beyond_the_limit_of_its_part(run):
    for value in (2001, np.nan, -np.inf):
        with pytest.raises(RecordsError) as refusal:
            run(*one_stage([1, value], lambda stage, x: None, limit=1000))
        assert refusal.value.fault is Fault.BOUND


def test_a_verdict_covers_all_entries_of_its_row(run):
    values = [[5, 6, 900], [5, 4, 900], [5, 6, 1001], [-5, 6, 7]]
    check = run(*one_stage(values, lambda stage, x: stage.check(x, 4.5, 1000, axes=1)))
    assert check.passed.tolist() == [True, False, False, False]


def test_a_value_at_an_end_of_its_range_passes(run):
    values = np.tile([0, 1e-15, 3, -1e-6, 3 + 1e-6], (100, 1))
    check = run(*one_stage(values, lambda stage, x: stage.check(x, 0, 3, axes=2)))
    assert (check.passed == [True, True, True, False, False]).all()


def test_only_small_counts_fail_the_check_for_them(run):
    def work(stage, x):
        return routines.check_not_small(stage, x[:, None], 5, most=10**8, axes=1)

    check = run(*one_stage([0, 1, 4, 5, 6, 10**8], work))
    assert check.passed.tolist() == [True, False, False, True, True, True]


@pytest.mark.parametrize("gate", [3, 30])
def test_what_depends_on_a_failed_check_is_hidden_from_the_keeper_who_judges(monkeypatch, gate):
    unlocked = []
    locks = stage_results._locks
    resolve = lookup.resolve

    def resolved(*arguments):
        unlocked.append(resolve(*arguments))
        return unlocked[-1]

    def taken_off(*arguments):
        pads = locks(*arguments)
        if unlocked:
            unlocked[-1] = (unlocked[-1] - pads) % 2**128
        return pads

    def work(stage, x):
        first = stage.check(x[0], 0, 10)
        second = stage.check(x[1], 0, 1e6, only_if=[first])
        return second, stage.open(x[1:], 1, limit=None, only_if=[second])

    monkeypatch.setattr(lookup, "resolve", resolved)
    monkeypatch.setattr(stage_results, "_locks", taken_off)
    second, opened = Keepers().run(*one_stage([gate, 1234], work))
    assert second.all_passed == opened.is_open.all() == (gate == 3)
    # This is the best that c can do with all its keys.
    (best,) = unlocked[-1]
    assert best == 1234 if gate == 3 else 2**64 < best < 2**128 - 2**64


def test_a_sealed_comparison_can_be_counted_without_being_opened(run):
    values = np.random.default_rng(0).normal(size=200)

    def work(stage, x):
        return stage.open(routines.at_least(x, 0.25, 10, 1e-9).sum(), 1, limit=1000)

    assert run(*one_stage(values, work)).values == (values >= 0.25).sum()


def test_reciprocals_hold_across_nine_orders_of_magnitude(run):
    values = np.geomspace(1, 1e9, 19)

    def work(stage, x):
        return routines.open_significant(stage, routines.reciprocal(x, 1, 1e9), 20, 1e-10, 2)

    assert run(*one_stage(values, work)).values == pytest.approx(1 / values, rel=2.0**-20)


@pytest.mark.parametrize(("least", "is_solved"), [(1e-8, True), (1e-12, False), (-1e-3, False)])
def test_an_inverse_is_right_or_says_that_it_is_not(run, least, is_solved):
    rotation, _ = np.linalg.qr(np.random.default_rng(0).normal(size=(4, 4)))
    matrix = rotation * [least, 1e-3, 0.5, 2] @ rotation.T

    def work(stage, x):
        solved = routines.solve(x, x[:, :1] + 1, 1e-9, 4, 1e-9)
        check = stage.check(solved.error, -1e-6, 1e-6)
        return stage.open(solved.quotient, 2.0**-10, limit=1e15, only_if=[check])

    opened = run(*one_stage(matrix, work))
    assert opened.is_open.tolist() == [[is_solved]] * 4
    if is_solved:
        assert opened.values == pytest.approx(np.linalg.solve(matrix, matrix[:, :1] + 1), rel=1e-6)


def two_sums():
    first = Sum({"x": Part((), 100)}, lambda own: {"x": own})
    yield first
    stage = Stage()
    square = stage.keep("square", first["x"] * first["x"])
    total = stage.open(first["x"], 1, limit=1000)
    yield stage
    second = Sum({"x": Part((), 1e4)}, lambda own: {"x": own * int(total.values)})
    yield second
    stage = Stage()
    answer = stage.open(square * second["x"], 1, limit=1e9)
    yield stage
    return int(answer.values)


def test_a_kept_value_outlasts_its_sum(run):
    assert run(two_sums, [1, 2, 4]) == 7**4


def test_a_stage_takes_two_exchanges_more_than_its_depth():
    keepers = Keepers()
    keepers.run(two_sums, [1, 2, 4])
    assert keepers.exchanges == 2 + 3


def two_stages():
    totals = Sum({"x": Part((), 100)}, lambda own: {"x": own})
    yield totals
    for _ in range(2):
        stage = Stage()
        stage.open(totals["x"], 1, limit=1000)
        yield stage


def _flipped(instruction):
    boxes = {sender: bytes([box[0] ^ 1]) + box[1:] for sender, box in instruction.boxes.items()}
    return replace(instruction, boxes=boxes)


def _with_other_total(instruction):
    (opened,) = instruction.openings
    return replace(instruction, openings=(opened[:-16] + (8).to_bytes(16, "little"),))


@pytest.mark.parametrize(
    ("exchange", "victims", "change", "reason"),
    [
        (1, [B], _flipped, "authentication"),
        (1, [C], lambda sent: replace(sent, boxes={}), "authentication"),
        (1, [A], lambda sent: replace(sent, keepers=(B, A, C)), "same three keepers"),
        (2, [A, B], _with_other_total, "authentication"),
        (2, [A, B, C], _with_other_total, "altered what the keepers opened"),
        (2, [A], lambda sent: replace(sent, openings=()), "altered what the keepers opened"),
        (0, [A], lambda sent: replace(sent, z=sent.z[1:]), "bytes of values"),
    ],
)
def test_a_keeper_refuses_what_the_server_has_changed(exchange, victims, change, reason):
    def alter(number, me, instruction):
        return change(instruction) if number == exchange and me in victims else instruction

    with pytest.raises(MessageError, match=reason):
        Keepers(alter).run(two_stages, [1, 2, 4])
