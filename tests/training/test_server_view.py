"""What a masked run sends, and what the server can make of it."""

from collections import Counter
from functools import partial
from itertools import pairwise

import numpy as np
import pytest
from flwr.app import Message, RecordDict
from flwr.clientapp.mod import fixedclipping_mod
from flwr.serverapp.strategy import DifferentialPrivacyClientSideFixedClipping, FedAvg

from fedchi2_flwr import InputError, SecureAggregation, SecureFedAvg
from fedchi2_flwr.flower.envelope import unpack
from fedchi2_flwr.secagg.vectors import Layout, Vectors
from fedchi2_flwr.training.averaging import Averaging, Update
from fedchi2_flwr.training.codes import HalfWord, OneWord, TwoWords
from fedchi2_flwr.training.encrypted import EncryptedSums
from fedchi2_flwr.wire import messages as m
from tests.support.grids import RecordingGrid
from tests.support.training import COUNTS, Clients, arrays_of, assert_same

EXAMPLES = COUNTS.sum(axis=1)


def steps_to(grid, node):
    sent = (message for message in grid.sent if message.metadata.dst_node_id == node)
    return [type(m.INSTRUCTIONS.decode(unpack(message.content).step)).__name__ for message in sent]


def opened_weights(monkeypatch):
    weights, check = [], Averaging.check
    monkeypatch.setattr(
        Averaging, "check", lambda plan, head: weights.append(found := check(plan, head)) or found
    )
    return weights


def test_a_sum_takes_two_exchanges_while_the_clients_stay_the_same():
    clients = Clients()
    clients.secure(SecureFedAvg(), 10, RecordingGrid)
    assert steps_to(clients.grid, 0) == ["Setup", "Peers", *["Collect", "Unmask"] * 20, "Close"]


def test_a_long_run_sets_up_keys_again():
    clients = Clients(start={"bias": np.zeros(2, np.float32)})
    result = clients.secure(SecureFedAvg(), 34, RecordingGrid)
    assert (Counter(steps_to(clients.grid, 0))["Setup"], result.skipped) == (2, {})


def test_every_round_has_its_own_masks():
    def constant(node, number, arrays, metrics):
        arrays["weight"][:] = 0

    clients = Clients(constant)
    clients.secure(SecureFedAvg(fraction_evaluate=0), 4, RecordingGrid)
    uploads = [step.values for node, step in clients.grid.steps(m.Masked) if node == 0]
    words = [Vectors.from_bytes(data, Layout(len(data) // 8)).plain for data in uploads]
    assert len(words) == 4
    assert not any((a == b).any() for a, b in pairwise(words))


def test_the_totals_of_two_rounds_do_not_show_the_weight_of_a_dropout(monkeypatch):
    def leaving(node, number, arrays, metrics):
        if node == 3 and number % 2:
            raise ConnectionError

    opened = opened_weights(monkeypatch)
    result = Clients(leaving).secure(SecureFedAvg(fraction_evaluate=0), 20)
    totals = np.array([weight for weight, _ in opened])
    factors = totals / np.tile([EXAMPLES.sum() - EXAMPLES[3], EXAMPLES.sum()], 10)
    assert ((factors > 1) & (factors < 64)).all()
    # The dropout has an eighth of the weight, and the factors differ by far more.
    assert np.log(factors).std() > 0.25
    assert any("The clients changed" in sentence for sentence in result.disclosure)


def test_a_run_on_the_same_clients_says_what_the_server_learned_and_no_more():
    result = Clients().secure(SecureAggregation(FedAvg(), favour="homogeneous"), 2)
    said = " ".join(result.disclosure)
    assert "weighted means of their models" in said
    assert "pooled class counts" in said
    assert "changed" not in said


def test_with_cohorts_no_combination_of_sums_singles_out_a_client():
    def leaving(node, number, arrays, metrics):
        if (node, number) == (3, 2):
            raise ConnectionError

    clients = Clients(leaving)
    strategy = SecureFedAvg(fraction_train=0.4, fraction_evaluate=0.7, cohort_size=4)
    result = clients.secure(strategy, 12, RecordingGrid)
    sums = {frozenset(step.included) for _, step in clients.grid.steps(m.Unmask)}
    together = Counter(tuple(node in own for own in sums) for node in range(8))
    assert sorted(together.values()) == [4, 4]
    assert set(result.skipped) <= {(2, "train")}
    assert "whole cohorts of at least 4" in result.disclosure[-1]


def test_four_bytes_halve_the_upload_and_keep_their_stated_precision():
    clients = Clients()
    result = clients.secure(SecureFedAvg(weight_bytes=4, fraction_evaluate=0), 10, RecordingGrid)
    first, *later = (len(step.values) for node, step in clients.grid.steps(m.Masked) if node == 0)
    assert {first - size for size in later} == {4 * 60 * 50}
    assert result.precision < 1e-4
    assert_same(result, clients.clear(FedAvg(fraction_evaluate=0), 10), 2 * result.precision + 1e-6)


def test_four_bytes_clip_nothing_and_give_way_to_eight_after_a_jump():
    def jumping(node, number, arrays, metrics):
        arrays["weight"][0, 0] = 1e6 * (number > 1)

    result = Clients(jumping).secure(SecureFedAvg(weight_bytes=4), 3)
    assert list(result.skipped) == [(2, "train")]
    assert "use weight_bytes=8" in result.skipped[2, "train"]
    assert arrays_of(result)["weight"][0, 0] == pytest.approx(1e6)


@pytest.mark.parametrize("code", [OneWord(2.0**30, 7), TwoWords(7), HalfWord(0.001, 7)], ids=repr)
def test_sums_at_the_edge_of_a_code_do_not_wrap(code):
    values = code.bound * np.array([1, -1, -1, 1, 0.3, -1e-9, 1])
    words = np.empty(code.words(7), np.int64)
    code.encode(values, 1.0, words)
    assert code.decode(7 * words, 7) == pytest.approx(7 * values, rel=1e-15, abs=7 * code.unit)


@pytest.mark.parametrize(
    "odd",
    [
        Update(1, {"w": np.ones(3)}, {"a": 0.5}),
        Update(1, {"w": np.full(2, np.nan)}, {"a": 0.5}),
        Update(1, {"w": np.ones(2)}, {}),
    ],
)
def test_a_sum_never_shows_the_others_values_without_the_odd_clients(odd):
    plan = Averaging(shapes={"w": (2,)}, clients=3)
    usual = plan.encode(Update(1, {"w": np.ones(2)}, {"a": 0.5}), 1, {})[0]
    *_, metrics, (body,) = plan._sections(2 * usual + plan.encode(odd, 1, {})[0])
    assert abs(float(metrics[0])) > 2**30
    assert (abs(float(body[0])) > 2**30) == bool(odd.metrics)


@pytest.mark.parametrize("is_inside", [True, False])
def test_under_dp_a_round_that_lacks_a_client_is_never_unmasked(is_inside):
    def leaving(node, number, arrays, metrics):
        if (node, number) == (3, 1):
            raise ConnectionError

    private = partial(
        DifferentialPrivacyClientSideFixedClipping,
        noise_multiplier=0.1,
        clipping_norm=1,
        num_sampled_clients=8,
    )
    inner = (FedAvg if is_inside else SecureFedAvg)(fraction_evaluate=0)
    clients = Clients(leaving, [fixedclipping_mod], start={"bias": np.zeros(2, np.float32)})
    clients.secure(
        SecureAggregation(private(inner)) if is_inside else private(inner), 2, RecordingGrid
    )
    assert {step.clients for _, step in clients.grid.steps(m.Unmask)} == {8}
    assert [dict(context.state) for context in clients.grid._contexts.values()] == [{}] * 8


@pytest.mark.parametrize("shape", [(64,), (8, 8)])
def test_the_grid_of_float32_does_not_show_the_total_weight(shape):
    plan, rng = Averaging(shapes={"w": shape}, clients=3, bound=2.0**20), np.random.default_rng(0)
    replies = [
        Update(w, {"w": rng.uniform(1, 2, shape).astype(np.float32)}, {}) for w in (952, 700, 431)
    ]
    total = sum(plan.encode(reply, 5.3, {})[0] for reply in replies)
    sums = plan._code("w").decode(plan._sections(total).arrays[0], 64) / 5.3
    # Without dither, each sum would be a whole number of steps of 2^-23.
    assert np.abs(sums * 2**23 - np.rint(sums * 2**23)).mean() > 0.15


def test_cohorts_do_not_hand_one_clients_message_to_another():
    class Personal(FedAvg):
        def configure_train(self, server_round, arrays, config, grid):
            return [Message(RecordDict({"arrays": arrays}), node, "train") for node in range(4)]

    with pytest.raises(InputError, match="all must get one message"):
        Clients().secure(SecureAggregation(Personal(), cohort_size=4), 1)


def test_a_paillier_client_checks_one_sum_for_each_upload(monkeypatch):
    monkeypatch.setattr(EncryptedSums, "close", lambda _: None)
    clients = Clients(start={"bias": np.zeros(2, np.float32)})
    clients.secure(
        SecureFedAvg(aggregation="paillier", fraction_evaluate=0), 1, RecordingGrid, "paillier"
    )
    (again,) = clients.grid.send_and_receive([clients.grid.sent[-1]])
    assert "no upload that awaits a check" in again.error.reason


def test_weights_that_add_up_to_one_pass_whatever_the_factor():
    plan = Averaging(shapes={"w": (2, 2)}, clients=57)
    total = 57 * plan.encode(Update(1 / 57, {"w": np.full((2, 2), 1 / 3)}, {}), 1, {})[0]
    mean = plan.decode(total, {})
    assert mean.arrays["w"] == pytest.approx(np.full((2, 2), 1 / 3), abs=mean.error)


def test_a_frozen_layer_adds_exactly_nothing_whatever_the_weight():
    frozen = {"w": np.random.default_rng(0).normal(size=(30, 30)).astype(np.float32)}
    plan = Averaging(shapes={"w": (30, 30)}, clients=3).relative_to({"w": (30, 30)})
    assert not plan._sections(plan.encode(Update(310, frozen, {}), 5.3, frozen)[0]).arrays[0].any()


@pytest.mark.parametrize("four_bytes", [False, True])
def test_an_array_of_several_stretches_has_numpys_mean(four_bytes):
    # The size is odd, so a stretch straddles the two halves of a four-byte code.
    random = np.random.default_rng(0)
    sent = {"w": random.normal(size=(333, 301)).astype(np.float32)}
    models = sent["w"] + random.normal(0, 0.1, (3, 333, 301)).astype(np.float32)
    weights = [10, 30, 60]
    plan = Averaging(shapes={"w": (333, 301)}, clients=3).relative_to({"w": (333, 301)})
    if four_bytes:
        plan = plan.with_half_words(sum(weights))
    updates = [
        Update(weight, {"w": model}, {}) for weight, model in zip(weights, models, strict=True)
    ]
    mean = plan.decode(sum(plan.encode(update, 1, sent)[0] for update in updates), sent)
    expected = np.average(models.astype(np.float64), axis=0, weights=weights)
    # Dither and the float32 result cost a few steps of 2^-23, on values up to 5.
    assert np.abs(mean.arrays["w"] - expected).max() < 2e-6


@pytest.mark.parametrize(
    ("first", "last", "problem"),
    [(0, 1e12, "past the bound"), (1e12, 0, "past the bound"), (1e12, np.nan, "not finite")],
)
def test_a_bad_value_is_found_in_any_stretch(first, last, problem):
    values = np.zeros(100_000)
    values[[0, -1]] = first, last
    plan = Averaging(shapes={"w": values.shape}, clients=3)
    assert plan.encode(Update(1, {"w": values}, {}), 1, {})[1] == f"array 'w' is {problem}"
