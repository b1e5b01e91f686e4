import itertools
from pathlib import Path

import numpy as np
import pytest
from flwr.app import Message
from msgspec.structs import replace
from scipy import stats

from fedchi2_flwr import FedChi2Strategy, InputError, ProtocolError, chi2_contingency
from fedchi2_flwr.errors import DropoutError, Fault, MessageError, RefusalError
from fedchi2_flwr.flower.envelope import pack, unpack
from fedchi2_flwr.flower.simulated_failures import failures_mod
from fedchi2_flwr.secagg import sealing, squaring, wide
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.simulation.virtual_sites import LAST_UPLOAD
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m
from fedchi2_flwr.wire.codec import Envelope
from tests.support.grids import editing, grid_of, keeping_states
from tests.support.tables import random_tables, scipy_test

TABLES = random_tables(10, (20, 20))
KEEPERS = (0, 1, 2, 3, 4)


def run(mods=(), method="exact", keepers=KEEPERS, tables=TABLES):
    grid = grid_of(tables, [*mods, keeping_states(states := {})])
    grid.states = states
    strategy = FedChi2Strategy(shape=(20, 20), method=method, clients=len(tables), keepers=keepers)
    return grid, strategy


def strip_masks(grid, coalition):
    """Play the server with some keepers: remove from z every part that their seeds give."""
    z = Vectors.from_bytes(
        grid.steps(m.Square)[0][1].total, Layout(len(Fault) + 40, 400)
    ).sealed.copy()
    states = [grid.states[keeper] for keeper in coalition]
    seeds = {dealer: {} for dealer in KEEPERS}
    for state in states:
        for dealer, known in state.keeper.seeds.items():
            seeds[dealer] |= known
    pooled, dealers = replace(states[0].keeper, seeds=seeds), states[0].dealers
    unknown = set()
    for dealer, mask in itertools.product(dealers, KEEPERS):
        if mask in seeds[dealer]:
            wide.subtract_from(z, sealing.Seal(pooled, 0, (dealer,)).mask(mask, 400))
        elif mask != dealer:
            unknown.add(mask)
    return z, unknown


@pytest.mark.parametrize("lost", [(), (1, 3)])
def test_the_server_with_any_one_keeper_lacks_a_mask(lost):
    grid, strategy = run([failures_mod(dict.fromkeys(lost, LAST_UPLOAD))])
    strategy.start(grid)
    present = [keeper for keeper in KEEPERS if keeper not in lost]
    for keeper in present:
        rest, unknown = strip_masks(grid, [keeper])
        assert unknown == {keeper}
        assert stats.kstest(rest.ravel() / 2**64, "uniform").pvalue > 1e-9
    # The same attack succeeds with two keepers, as documented, so it is a real attack.
    rest, unknown = strip_masks(grid, present[:2])
    assert list(wide.to_integers(rest)) == list(np.delete(TABLES, lost, axis=0).sum(axis=0).ravel())


def test_a_keepers_reply_is_hidden_by_a_share_of_zero():
    grid, strategy = run()
    strategy.start(grid)
    keeper = grid.states[0].keeper
    request = grid.steps(m.Square)[0][1]
    bits = np.ones(400, np.int64)
    form = squaring.Form(np.ones((2, 1, 400), np.uint64), np.arange(400), bits, bits)
    seal = sealing.Seal(keeper, 0, KEEPERS)
    reply = squaring.shares(seal, request, wide.zeros(400), [form])
    # Keeper 0 has the same term in all six trios, and the same mask too in the first three.
    shares = Vectors.from_bytes(reply.values, Layout(0, 6 * 400)).sealed
    difference = wide.subtract_from(shares[:, :400].copy(), shares[:, 400:800])
    assert stats.kstest(difference.ravel() / 2**64, "uniform").pvalue > 1e-9


@pytest.mark.parametrize("stage", ["Setup", "Peers", "Collect", "Unmask", "Square"])
@pytest.mark.parametrize("lost", [(0, 1), (1, 3), (3, 4)])
def test_any_three_keepers_finish(stage, lost):
    grid, strategy = run([failures_mod(dict.fromkeys(lost, stage))])
    included = TABLES if stage in ("Unmask", "Square") else np.delete(TABLES, lost, axis=0)
    result = strategy.start(grid)
    assert result.statistic == pytest.approx(scipy_test(included.sum(axis=0)).statistic, abs=1e-4)
    assert result.exchanges == 7


@pytest.mark.parametrize(("method", "exchanges", "sums"), [("exact", 10, 1), ("sketch", 12, 2)])
def test_too_few_keepers_in_the_sum_repeat_it_with_fresh_keys(method, exchanges, sums):
    leaving = {}

    def doom_three_keepers(message, context, call_next):
        step = m.INSTRUCTIONS.decode(unpack(message.content).step)
        if isinstance(step, m.Peers) and step.keepers and not leaving:
            leaving.update(dict.fromkeys(list(step.keepers)[:3], LAST_UPLOAD))
        return call_next(message, context)

    grid, strategy = run([doom_three_keepers, failures_mod(leaving)], method, keepers=())
    result = strategy.start(grid)
    finishers = np.delete(TABLES, list(leaving), axis=0).sum(axis=0)
    assert (result.n, result.exchanges) == (finishers.sum(), exchanges)
    tolerance = 1e-4 if method == "exact" else 5
    assert result.statistic == pytest.approx(scipy_test(finishers).statistic, abs=tolerance)
    assert len({step.clients for _, step in grid.steps(m.Unmask)}) == sums
    assert len({keys.channel for _, keys in grid.steps(m.Keys)}) == 10 + 7


def losing_keepers(stage, count):
    """Return mods under which that many of the first keepers, whoever they are, leave."""
    leaving = {}

    def doom(message, context, call_next):
        step = m.INSTRUCTIONS.decode(unpack(message.content).step)
        if isinstance(step, m.Peers) and step.keepers and not leaving:
            leaving.update(dict.fromkeys(list(step.keepers)[:count], stage))
        return call_next(message, context)

    return [doom, failures_mod(leaving)], leaving


@pytest.mark.parametrize("stage", ["Unmask", "Square"])
def test_losing_keepers_after_unmasking_repeats_the_sum_and_says_so(stage):
    mods, leaving = losing_keepers(stage, 3)
    grid, strategy = run(mods, keepers=())
    result, finishers = strategy.start(grid), np.delete(TABLES, list(leaving), axis=0).sum(axis=0)
    assert result.statistic == pytest.approx(scipy_test(finishers).statistic, abs=1e-4)
    assert (result.n, result.clients_finished) == (finishers.sum(), 7)
    assert "sum-repeated" in {notice.code for notice in result.notices}


@pytest.mark.parametrize("settings", [{"min_clients": 4}, {"colluding": 0.2}])
def test_a_sum_is_not_repeated_if_the_difference_would_be_too_small_a_sum(settings):
    grid = grid_of(TABLES, losing_keepers("Square", 3)[0])
    strategy = FedChi2Strategy(shape=(20, 20), clients=10, **settings)
    with pytest.raises(DropoutError, match=r"only 2 keepers.*not repeated: 3 site"):
        strategy.start(grid)
    assert len(grid.steps(m.Unmask)) == 10
    with pytest.raises(ProtocolError, match="already run"):
        strategy.start(grid)


def test_a_sum_is_not_repeated_for_fewer_leavers_than_a_site_demands_of_a_sum():
    Path("policy.toml").write_text("min-clients = 6")
    grid = grid_of(TABLES, losing_keepers("Square", 3)[0], {0: {"policy-path": "policy.toml"}})
    with pytest.raises(DropoutError, match="not repeated: 3 site"):
        FedChi2Strategy(shape=(20, 20), clients=10).start(grid)


def test_a_sum_is_not_repeated_once_checked_counts_may_be_out():
    grid = grid_of(TABLES + 20, losing_keepers("Unseal", 4)[0])
    settings = {"method": "table", "min_cell": 5, "max_dropout": 0.4}
    with pytest.raises(DropoutError, match="small counts by subtraction"):
        FedChi2Strategy(shape=(20, 20), clients=10, **settings).start(grid)
    assert len(grid.steps(m.Setup)) == 10


def test_named_keepers_are_never_replaced_by_strangers():
    grid, strategy = run([failures_mod(dict.fromkeys((0, 1, 2), LAST_UPLOAD))])
    with pytest.raises(DropoutError, match="named keepers"):
        strategy.start(grid)
    assert not grid.steps(m.Unmask)


def test_a_client_does_not_unmask_a_sum_with_too_few_keepers():
    grid, strategy = run([editing(m.Unmask, lambda step: replace(step, dealers=(0, 1)), node=7)])
    with pytest.raises(RefusalError, match="too few keepers"):
        strategy.start(grid)


def test_a_keeper_answers_for_one_z():
    grid, strategy = run()
    strategy.start(grid)
    keeper, step = grid.steps(m.Square)[-1]
    other = pack(Envelope(codec.encode(replace(step, total=bytes(len(step.total))))))
    (reply,) = grid.send_and_receive([Message(other, keeper, "train.fedchi2")])
    assert "out of order" in m.REPLIES.decode(unpack(reply.content).step).reason


def test_keepers_who_are_shown_different_sums_open_nothing():
    def nudge(step):
        return replace(step, total=step.total[:-1] + bytes([step.total[-1] ^ 128]))

    grid, strategy = run([editing(m.Square, nudge)])
    with pytest.raises(MessageError, match="contradict"):
        strategy.start(grid)


def test_a_billion_records_with_keepers_among_the_dropouts():
    shares = np.random.default_rng(0).dirichlet(np.full(15 * 12 * 9, 50))
    tables = np.random.default_rng(1).multinomial(1_250_000_000, shares).reshape(15, 12, 9)
    for dropped in [(), (0, 1, 9)]:
        expected = scipy_test(np.delete(tables, dropped, axis=0).sum(axis=0))
        result = chi2_contingency(tables, method="exact", dropped=dropped, keepers=KEEPERS)
        assert result.statistic == pytest.approx(expected.statistic, abs=1e-4)


def test_more_records_than_the_ring_can_resolve_are_refused():
    tables = random_tables(3, (3, 3), mean=10**10)
    with pytest.raises(InputError, match="coarser resolution"):
        chi2_contingency(tables, method="exact")
    result = chi2_contingency(tables, method="exact", resolution=0.1)
    assert result.statistic == pytest.approx(scipy_test(tables.sum(axis=0)).statistic, abs=0.1)
