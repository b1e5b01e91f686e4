import hashlib
import itertools

import numpy as np
import pytest
from flwr.app import Error, Message
from msgspec.structs import replace
from scipy import stats

from fedchi2_flwr import FedChi2Strategy, chi2_contingency
from fedchi2_flwr.errors import DropoutError, MessageError, RefusalError
from fedchi2_flwr.flower.envelope import pack, unpack
from fedchi2_flwr.secagg import rounding, sealing, squaring, wide
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Envelope
from tests.support.grids import editing, grid_of
from tests.support.tables import random_tables, scipy_test, spread

TABLES = random_tables(7)
EXPECTED = scipy_test(TABLES.sum(axis=0)).statistic
KEEPERS = (0, 1, 2, 3, 4)
TRIO = (0, 1, 2)


def seals():
    """Return three keepers' seals on one sum."""

    def channel(*pair):
        return hashlib.sha256(bytes(sorted(pair))).digest()

    dealt = [
        sealing.deal(me, b"salt", {peer: channel(me, peer) for peer in TRIO if peer != me})
        for me in TRIO
    ]
    accepted = [
        sealing.accept(own, {peer: dealt[peer][1][own.me] for peer in own.channels})
        for own, _ in dealt
    ]
    return [sealing.Seal(secrets, 0, TRIO) for secrets in accepted]


def rounded(values, bits):
    """Seal whole numbers and have them rounded. Return the results, and the judge's reply."""
    a, b, c = seals()
    z = wide.from_integers(values)
    for seal, keeper in ((b, 0), (c, 1), (a, 2)):
        wide.add_to(z, squaring.output_mask(seal, keeper, len(values)))
    boxes = [rounding.cut(seal, m.Cut(TRIO, wide.to_bytes(z)), bits, 0).box for seal in (a, b)]
    reply = rounding.resolve(c, m.Resolve(TRIO, tuple(boxes)), bits, 0)
    return rounding.opened(z, bits, [reply]), reply


def random_values(count):
    words = np.random.default_rng(0).integers(0, 2**64, (2, count), np.uint64)
    return wide.to_integers(words) >> 1


def test_each_value_becomes_the_middle_of_its_step_whatever_the_masks():
    # A value right on a boundary could go either way, which is why `squaring` adds an offset.
    values = np.append(random_values(617), np.array([-1, 2**125 - 1, 2**125 + 2**120], object))
    bits = np.arange(len(values)) % 124 + 1
    first, _ = rounded(values, bits)
    second, _ = rounded(values, bits)
    half_steps = 1 << (bits - 1).astype(object)
    assert ((first - half_steps <= values) & (values < first + half_steps)).all()
    assert list(first) == list(second)


def test_a_coarser_step_follows_from_a_finer_one():
    values = random_values(500)
    fine, _ = rounded(values, np.full(500, 60))
    for bits in (61, 64, 73, 100):
        coarse = np.full(500, bits)
        assert list(rounded(values, coarse)[0]) == list(rounded(fine, coarse)[0])


@pytest.mark.parametrize("point", [0, 61, 123])
def test_zero_is_far_from_every_boundary(point):
    bits = np.arange(10, 125)
    count = len(bits)
    weights = wide.from_signed(np.ones((1, count), np.int64))
    form = squaring.Form(weights, np.arange(count), bits, np.full(count, point))
    reply, *_ = squaring.shares_in_clear([form], wide.zeros(count))
    outputs = wide.to_integers(Vectors.from_bytes(reply.values, Layout(0, count)).sealed)
    (middles,) = squaring.by_form([form], rounded(outputs, bits)[0])
    assert (abs(middles / 2.0**bits) < 0.499).all()


def test_a_judge_sees_only_random_words():
    _, reply = rounded(np.zeros(400, object), np.full(400, 80))
    assert stats.kstest(np.frombuffer(reply.values, "<u8") / 2**64, "uniform").pvalue > 1e-9


def run(mods=(), keepers=KEEPERS):
    grid = grid_of(TABLES, mods)
    return FedChi2Strategy(shape=(4, 5), clients=7, keepers=keepers).start(grid), grid


def leaving(*departures):
    """Return a mod under which keepers leave, each given by a step and its place in that step."""
    due = list(departures)
    gone = set()

    def mod(message, context, call_next):
        step = m.INSTRUCTIONS.decode(unpack(message.content).step)
        for kind, place in due[:]:
            if isinstance(step, kind) and step.keepers[place] not in gone:
                gone.add(step.keepers[place])
                due.remove((kind, place))
        if context.node_id in gone:
            return Message(Error(5, "gone"), reply_to=message)
        return call_next(message, context)

    mod.gone = gone
    return mod


DEPARTURES = [(m.Square, 0), (m.Cut, 0), (m.Cut, 1), (m.Cut, 3), (m.Resolve, 1), (m.Resolve, 2)]


@pytest.mark.parametrize("departures", list(itertools.combinations(DEPARTURES, 2)))
def test_any_three_keepers_round_alike_and_then_forget(departures):
    mod = leaving(*departures)
    result, grid = run([mod])
    assert len(mod.gone) == 2
    assert result.statistic == chi2_contingency(TABLES, method="exact").statistic
    assert result.statistic == pytest.approx(EXPECTED, abs=5e-5)
    assert {node for node, context in grid._contexts.items() if context.state} <= mod.gone
    # A judge that had been sent z' could take the cover off.
    judges = {node for node, step in grid.steps(m.Resolve) if any(step.lookups)}
    assert not judges & {node for node, _ in grid.steps(m.Cut)}


@pytest.mark.parametrize("departure", [(m.Cut, 1), (m.Resolve, 2)])
def test_two_keepers_round_nothing(departure):
    with pytest.raises(DropoutError, match=r"named keepers|only 2 keepers"):
        run([leaving(departure)], keepers=TRIO)


@pytest.mark.parametrize(("clients", "keepers"), [(3, None), (7, TRIO)])
def test_a_sum_that_cannot_be_repeated_names_the_keepers_who_left(clients, keepers):
    grid = grid_of(TABLES[:clients], [leaving((m.Cut, 1))])
    settings = {"keepers": keepers} if keepers else {}
    with pytest.raises(DropoutError, match=r"^only 2 keepers were left.*not repeated") as raised:
        FedChi2Strategy(shape=(4, 5), clients=clients, **settings).start(grid)
    assert "new stage" not in str(raised.value)


def test_the_server_gets_the_squares_only_under_seal():
    words = []
    for _ in range(2):
        _, grid = run()
        _, step = grid.steps(m.Cut)[0]
        words.append(Vectors.from_bytes(step.z, Layout(0, 1)).sealed[1, 0])
    assert words[0] != words[1]


def test_a_pair_cuts_only_once():
    def again_with_another_z(message, context, call_next):
        reply = call_next(message, context)
        step = m.INSTRUCTIONS.decode(unpack(message.content).step)
        if not isinstance(step, m.Cut):
            return reply
        message.content.update(pack(Envelope(codec.encode(replace(step, z=bytes(16))))))
        return call_next(message, context)

    with pytest.raises(RefusalError, match="Cut is out of order"):
        run([again_with_another_z])


def test_a_pair_that_is_shown_different_values_opens_nothing():
    def shown_to(node):
        return editing(m.Cut, lambda step: replace(step, z=bytes([node]) * 16), node)

    with pytest.raises(RefusalError, match="disagree"):
        run([shown_to(node) for node in KEEPERS])


@pytest.mark.parametrize(("keepers", "error"), [(KEEPERS, "contradict"), (TRIO, "not rounded")])
def test_a_judges_damaged_answer_is_noticed(keepers, error):
    def damaging(node):
        def damage(reply):
            return m.Rounded(bytes([node]) * len(reply.values))

        return editing(m.Rounded, damage, node, outgoing=True)

    with pytest.raises(MessageError, match=error):
        run([damaging(node) for node in keepers], keepers)


@pytest.mark.parametrize("method", ["exact", "sketch"])
@pytest.mark.parametrize("scale", [3, 10**6])
def test_a_statistic_of_zero_is_reported_as_zero(method, scale):
    table = scale * np.outer([1, 2, 4], [3, 5, 7])
    result = chi2_contingency(spread(table), method=method)
    assert (result.statistic, result.pvalue) == (0, 1)
