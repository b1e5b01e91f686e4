"""Play the server together with each keeper in turn, during the check for small counts."""

from contextlib import suppress

import numpy as np
import pytest
from Crypto.Cipher import AES
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace
from scipy import stats

from fedchi2_flwr import FedChi2Strategy, ProtocolError
from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.flower.envelope import unpack
from fedchi2_flwr.flower.simulated_failures import failures_mod
from fedchi2_flwr.secagg import primitives, range_check, sealing, sum_client
from fedchi2_flwr.secagg.primitives import Use
from fedchi2_flwr.site.participant import round_of
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from tests.support.grids import editing, grid_of, keeping_states
from tests.support.tables import spread

K, SHAPE = 5, (12, 10)


def run(table, mods=()):
    grid = grid_of(spread(table, 5), [*mods, keeping_states(states := {})])
    FedChi2Strategy(shape=table.shape, method="table", min_cell=K, clients=5).start(grid)
    return grid, states


def readable(keeper, box):
    """Return the box's content under any key that this keeper can derive."""
    for channel in keeper.channels.values():
        for step, sender, recipient in np.ndindex(2, 5, 5):
            with suppress(MessageError):
                key = primitives.derive(
                    channel, keeper.salt, Use.CHECK_BOX, 0, step, sender, recipient
                )
                return primitives.decrypt(key, box)
    return None


def is_uniform(words):
    return stats.kstest(np.ravel(words) / 2**64, "uniform").pvalue > 1e-9


@settings(max_examples=12)
@given(st.integers(0, 999), st.sampled_from([6, 12]))
def test_the_server_with_any_one_keeper_learns_only_which_rows_fail(seed, mean):
    table = np.random.default_rng(seed).poisson(mean, SHAPE)
    table[0, 0] = 1
    grid, states = run(table)
    first = next(step for _, step in grid.steps(m.Tag) if step.z)
    (a, b, c), z = first.keepers[:3], np.frombuffer(first.z, "<u8")
    boxes = dict(reversed([(node, tags.box) for node, tags in grid.steps(m.Tags)]))
    for node, state in states.items():
        keeper = state.keeper
        # Stripped of every mask that the keeper knows, the cells are still under one more.
        seal = sealing.Seal(keeper, 0, state.dealers)
        rest = z - sum(seal.mask(j, z.size)[0] for j in keeper.channels)
        assert is_uniform(rest)
        # Only c reads both sets of tags. a and b could test guesses, but read only their own.
        assert [readable(keeper, boxes[sender]) is not None for sender in (a, b)] == [
            node in (a, c),
            node in (b, c),
        ]
    targets, values = (
        np.frombuffer(readable(states[c].keeper, boxes[s]), "<u8").reshape(-1, 2) for s in (a, b)
    )
    assert is_uniform(targets[:, 1])
    assert is_uniform(values[:, 1])
    for channel in states[c].keeper.channels.values():
        key = primitives.derive(channel, states[c].keeper.salt, Use.CHECK_TAG, 0, 0)
        assert is_uniform(
            np.frombuffer(AES.new(key, AES.MODE_ECB).decrypt(values.tobytes()), "<u8")
        )
    # c sees how many cells of each row are small. Their order is that of the tags, not the columns.
    hits = np.isin(values[: table.size, 0], targets[:, 0]).reshape(SHAPE)
    assert hits.sum(axis=1).tolist() == ((table > 0) & (table < K)).sum(axis=1).tolist()
    by_row = values[: table.size, 0].reshape(SHAPE)
    assert (by_row[:, 1:] > by_row[:, :-1]).all()
    # Each share of the opened values is uniform alone, also in the rows that are withheld.
    for _, share in grid.steps(m.Unsealed):
        assert not share.values or is_uniform(np.frombuffer(share.values, "<u8"))


def test_two_keepers_together_can_open_every_cell():
    table = np.random.default_rng(0).poisson(12, SHAPE)
    table[0, 0] = 1
    grid, states = run(table)
    first = next(step for _, step in grid.steps(m.Tag) if step.z)
    z = np.frombuffer(first.z, "<u8")
    a, b = (sealing.Seal(states[n].keeper, 0, states[n].dealers) for n in first.keepers[:2])
    known_to_a = sum(a.mask(other, z.size)[0] for other in a.secrets.channels)
    cells = z - known_to_a - b.mask(a.me, z.size)[0]
    assert np.array_equal(cells[: table.size], table.ravel())


def test_the_size_of_no_message_depends_on_what_fails():
    def sizes(table):
        grid, _ = run(table)
        kinds = m.Tag, m.Tags, m.Judge, m.Verdict, m.Unseal, m.Unsealed
        return [sorted(len(codec.encode(step)) for _, step in grid.steps(kind)) for kind in kinds]

    assert sizes(np.full(SHAPE, 9)) == sizes(np.full(SHAPE, 9) - 8 * np.eye(*SHAPE, dtype=int))


def test_the_tags_are_aes_as_another_library_computes_it():
    key, blocks = bytes(range(32)), bytes(range(48))
    assert primitives.permuted(key, blocks) == AES.new(key, AES.MODE_ECB).encrypt(blocks)


@pytest.mark.parametrize("stage", ["Tag", "Judge", "Unseal"])
def test_losing_a_checker_ends_the_run_with_nothing_opened(stage):
    with pytest.raises(ProtocolError, match=r"keeper|dropped out"):
        run(np.full(SHAPE, 9), [failures_mod(dict.fromkeys(range(5), stage))])


@pytest.mark.parametrize(
    ("kind", "edit", "reason"),
    [
        (
            m.Unseal,
            lambda step: replace(step, verdict=step.verdict and bytes(len(step.verdict))),
            "authentication",
        ),
        (m.Judge, lambda step: replace(step, tags=step.tags[::-1]), "authentication"),
        (m.Tag, lambda step: replace(step, verdict=b""), "authentication"),
        (
            m.Tag,
            lambda step: m.Unseal(step.keepers, step.verdict) if step.verdict else step,
            "order",
        ),
        (
            m.Tag,
            lambda step: replace(step, keepers=(*step.keepers[:2], step.keepers[0])),
            "three different",
        ),
        (m.Unseal, lambda step: replace(step, keepers=step.keepers[::-1]), "keepers changed|order"),
        (m.Tag, lambda step: replace(step, keepers=(*step.keepers, 99)), "not in the sum"),
        (m.Tag, lambda step: m.Square(step.keepers, b""), "out of order"),
    ],
)
def test_a_keeper_refuses_a_forged_verdict_or_a_skipped_step(kind, edit, reason):
    with pytest.raises(ProtocolError, match=reason):
        run(np.full(SHAPE, 9), [editing(kind, edit, node) for node in range(5)])


def test_no_key_locks_two_boxes_or_tags_two_passes(monkeypatch):
    box_keys, tag_keys = [], []
    encrypt, permuted = range_check.encrypt, range_check.permuted
    monkeypatch.setattr(range_check, "encrypt", lambda k, x: box_keys.append(k) or encrypt(k, x))
    monkeypatch.setattr(range_check, "permuted", lambda k, x: tag_keys.append(k) or permuted(k, x))
    run(np.full(SHAPE, 9))
    # In each pass, a and b send a box each and c sends two. Keepers a and b tag under one key.
    assert len(set(box_keys)) == len(box_keys) == 2 * 4
    assert len(set(tag_keys)) == 2


def test_the_check_cannot_be_skipped_by_calling_every_keeper_a_spare():
    grid = grid_of(spread(np.full((3, 3), 9), 4), [keeping_states(states := {})])
    FedChi2Strategy(shape=(3, 3), min_cell=K, clients=4).start(grid)
    (_, square), (_, unseal) = grid.steps(m.Square)[0], grid.steps(m.Unseal)[0]
    setup, collect = (unpack(grid.sent[place].content).request for place in (0, 8))
    work, first = round_of(setup, collect), square.keepers[0]

    # The list in `Square` must be the same for all, so only one keeper can come last in it.
    state = replace(states[first], stage=sum_client.ClientStage.UNMASKED, progress=None)
    as_spare = m.Unseal((*unseal.keepers[1:], first), b"")
    state, _ = sum_client.keep(state, as_spare, work)
    with pytest.raises(MessageError, match="keepers changed"):
        sum_client.keep(state, square, work)


def test_a_spare_cannot_take_the_place_of_a_checker():
    def without_b(step):
        return replace(step, keepers=(step.keepers[0], *step.keepers[2:])) if step.verdict else step

    with pytest.raises(ProtocolError, match=r"same three keepers"):
        run(np.full(SHAPE, 9), [editing(m.Tag, without_b, node) for node in range(5)])


def test_a_keeper_forgets_its_shares_and_pair_keys_before_its_own_steps():
    _, states = run(np.full(SHAPE, 9))
    kept = [(state.secrets, state.shares, state.pair_keys) for state in states.values()]
    assert kept == [(b"", {}, ())] * 5
