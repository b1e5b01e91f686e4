"""A run never hangs, and its log and result say what happened."""

import io
import logging
import pickle
import sys
import time

import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAvg

from fedchi2_flwr import (
    FedChi2Strategy,
    HWFedAvg,
    LocalGrid,
    ProtocolError,
    SecureAggregation,
    SecureFedAvg,
    with_averaging,
)
from fedchi2_flwr.flower.envelope import unpack
from fedchi2_flwr.training.addressing import RECORD
from fedchi2_flwr.training.orders import CountClasses, order_in
from fedchi2_flwr.wire import messages as m
from tests.support.grids import RecordingGrid
from tests.support.training import CLIENTS, START, Clients, arrays_of, assert_same, record


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """Sleeping moves the clock on at once. Returns the seconds slept so far."""
    slept = [0.0]
    monotonic = time.monotonic
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + slept[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: slept.__setitem__(0, slept[0] + seconds))
    return slept


class OwnLoop(FedAvg):
    def start(self, *args, **kwargs):
        return super().start(*args, **kwargs)


class OwnSample(FedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        while len(grid.get_node_ids()) < 20:
            time.sleep(1)


def start(strategy, nodes, **options):
    grid = LocalGrid(with_averaging(Clients().app), nodes)
    return strategy.start(grid, record(START), **options)


@pytest.mark.parametrize(
    "strategy",
    [SecureFedAvg, lambda: SecureAggregation(FedAvg()), lambda: SecureAggregation(OwnLoop())],
)
def test_two_simulated_nodes_are_an_error_long_before_the_default_timeout(strategy, clock):
    with pytest.raises(ProtocolError, match=r'only 2 of 3 nodes.*"num-supernodes=3"'):
        start(strategy(), 2)
    assert clock[0] < 10
    assert start(strategy(), 3, num_rounds=1).skipped == {}


def test_the_error_names_the_strategys_own_minimum():
    with pytest.raises(ProtocolError, match=r"=9\".*lower the strategy's min_evaluate_nodes$"):
        start(SecureFedAvg(min_evaluate_nodes=9), 4)
    assert start(SecureFedAvg(min_evaluate_nodes=9, fraction_evaluate=0), 4).skipped == {}


def test_a_test_that_waits_for_more_nodes_names_the_option():
    with pytest.raises(ProtocolError, match=r'only 2 of 5 nodes.*"num-supernodes=5"'):
        FedChi2Strategy(shape=(2, 2), clients=5).start(LocalGrid(Clients().app, 2))


def test_an_apps_own_wait_for_nodes_ends_at_the_timeout(clock):
    with pytest.raises(ProtocolError, match=r"waited 30 s for more than the 4 nodes"):
        start(SecureAggregation(OwnSample()), 4, timeout=30)
    assert clock[0] < 35


@pytest.mark.parametrize("inner", [FedAvg, OwnLoop])
def test_nodes_that_leave_for_good_cost_one_wait_and_not_the_model(inner, clock):
    clients = Clients()

    class Shrinking(LocalGrid):
        def get_node_ids(self):
            has_trained_twice = any(number == 2 for _, number in clients.calls)
            return [0, 1] if has_trained_twice else super().get_node_ids()

    result = clients.secure(SecureAggregation(inner(fraction_evaluate=0)), 6, Shrinking)
    assert list(result.skipped) == [(number, "train") for number in (3, 4, 5, 6)]
    assert "only 2 of 3 nodes" in result.skipped[3, "train"]
    assert result.dropouts[3, "train"] == (2, 3, 4, 5, 6, 7)
    assert clock[0] < 10
    assert_same(result, clients.clear(FedAvg(fraction_evaluate=0), 2))


def crash(node, number, arrays, metrics):
    if node in (2, 4) or (number == 2 and node > 5):
        raise MemoryError


@pytest.mark.parametrize("aggregation", ["masked", "paillier", "clear"])
def test_the_log_and_the_result_say_who_took_part(aggregation, caplog):
    clients = Clients(crash, start={"bias": START["bias"]})
    with caplog.at_level(logging.INFO, "flwr"):
        result = clients.secure(SecureFedAvg(aggregation=aggregation), 2, aggregation=aggregation)
    assert result.participants[1, "train"] == (0, 1, 3, 5, 6, 7)
    assert result.participants[1, "evaluate"] == tuple(range(CLIENTS))
    assert result.participants[2, "train"] == ((0, 1, 3, 5) if aggregation == "clear" else ())
    assert (result.dropouts[1, "train"], result.dropouts[2, "train"]) == ((2, 4), (2, 4, 6, 7))
    line = "Round 1, train: 6 of 8 nodes took part (0, 1, 3, 5, 6, 7), and 2 dropped out (2, 4)."
    assert line in caplog.text
    assert "Received 1 results" not in caplog.text


def diverge(node, number, arrays, metrics):
    arrays["bias"][0] = float("nan")


def other_names(node, number, arrays, metrics):
    metrics[f"loss of {node}"] = 1.0


def said(change, evaluates=False, **options):
    strategy = SecureFedAvg(fraction_evaluate=int(evaluates))
    result = Clients(change).secure(strategy, 2, **options)
    return result, " ".join(result.disclosure)


def test_a_run_whose_rounds_are_all_skipped_returns_the_initial_model_and_claims_no_mean():
    result, sentences = said(diverge)
    assert {name: array.tolist() for name, array in arrays_of(result).items()} == {
        name: array.tolist() for name, array in START.items()
    }
    assert sentences.startswith("No round gave the server a mean.")
    assert "means" not in sentences
    assert "means of their evaluation metrics" in said(diverge, evaluates=True)[1]


def test_a_sum_that_was_unmasked_and_not_used_is_disclosed():
    result, sentences = said(other_names)
    assert len(result.skipped) == 2
    assert "In 2 skipped step(s)" in sentences


def test_the_disclosure_says_what_a_strategy_could_do():
    assert "a learning rate of zero" in said(None)[1]
    assert "messages of its own" not in said(None)[1]
    bound = said(None, same_message=True)[1]
    assert "learning rate" not in bound
    assert "Every mean covered clients that were sent the same model and config" in bound


@pytest.mark.parametrize("aggregation", ["masked", "paillier"])
@pytest.mark.parametrize("has_config", [True, False])
def test_a_config_record_in_a_reply_gets_a_warning(aggregation, has_config, caplog):
    def add_config(message, context, call_next):
        content = RecordDict(dict(call_next(message, context).content))
        if has_config and context.node_id == 3:
            content["notes"] = ConfigRecord({"device": "4711"})
        return Message(content, reply_to=message)

    def many_metrics(node, number, arrays, metrics):
        metrics |= {f"m{i}": 1.0 for i in range(40)}

    clients = Clients(many_metrics, [add_config], start={"bias": START["bias"]})
    with caplog.at_level(logging.WARNING, "flwr"):
        result = clients.secure(SecureFedAvg(aggregation=aggregation), 1, aggregation=aggregation)
    assert result.skipped == {}
    assert caplog.text.count("held a ConfigRecord") == has_config
    assert "4711" not in caplog.text


def test_a_result_prints_to_a_stream_that_lacks_a_metrics_letters(monkeypatch):
    result, _ = said(lambda node, number, arrays, metrics: metrics.update({"χ": 1.0}))
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", stream)
    print(result)
    assert rb"'\u03c7': '1.0000e+00'" in stream.buffer.getvalue()


def failing_to_unmask(nodes, sum_number, gone=()):
    """Return a grid whose `nodes` fail in one sum's unmasking, after which some stay `gone`."""

    class Failing(RecordingGrid):
        unmaskings = 0

        def push_messages(self, messages):
            if not messages:
                return []
            step = m.INSTRUCTIONS.decode(unpack(messages[0].content).step)
            self.is_unmasking = isinstance(step, m.Unmask)
            self.unmaskings += self.is_unmasking
            failing = gone if self.unmaskings >= sum_number else ()
            if self.is_unmasking and self.unmaskings == sum_number:
                failing = nodes
            return super().push_messages(
                [each for each in messages if each.metadata.dst_node_id not in failing]
            )

    return Failing


def test_class_counts_that_may_be_open_are_pooled_again_only_over_the_same_nodes():
    clients = Clients()
    result = clients.secure(HWFedAvg(fraction_evaluate=0), 2, failing_to_unmask((5, 6, 7), 1))
    assert "It learned the pooled class counts, once." in result.disclosure
    assert list(result.skipped) == [(1, "train")]
    with pytest.raises(ProtocolError, match="only with the same nodes"):
        clients.secure(HWFedAvg(fraction_evaluate=0), 2, failing_to_unmask((5, 6, 7), 1, (7,)))
    assert clients.grid.unmaskings == 1


class OwnWrapper:
    def __init__(self, grid):
        self.grid = grid

    def __getattr__(self, name):
        return getattr(self.grid, name)


def test_class_counts_are_pooled_once_whoever_is_online():
    clients = Clients()

    class Shifting(RecordingGrid):
        def get_node_ids(self):
            rounds_done = len({number for _, number in clients.calls})
            return [[0, 1, 2, 3], [4, 5, 6], [0, 1, 2]][min(rounds_done, 2)]

    assert clients.secure(HWFedAvg(fraction_evaluate=0), 3, Shifting).skipped == {}
    ordered = [each.content for each in clients.grid.sent if RECORD in each.content]
    assert sum(isinstance(order_in(content), CountClasses) for content in ordered) == 4


def test_a_second_start_and_a_pickle_keep_the_class_counts_and_the_cohorts():
    app = with_averaging(Clients().app, lambda context: [3, 4])
    strategy = HWFedAvg(fraction_train=0.5, fraction_evaluate=0, cohort_size=4)
    grid = RecordingGrid(app, CLIENTS)
    results = [strategy.start(OwnWrapper(grid), record(START), 2) for _ in range(3)]
    again = RecordingGrid(app, CLIENTS)
    results.append(pickle.loads(pickle.dumps(strategy)).start(again, record(START), 2))
    assert len({nodes for result in results for nodes in result.participants.values()}) <= 2

    def countings(grid):
        ordered = [each.content for each in grid.sent if RECORD in each.content]
        return sum(isinstance(order_in(content), CountClasses) for content in ordered)

    assert (countings(grid), countings(again)) == (CLIENTS, 0)
    other = RecordingGrid(app, CLIENTS)
    strategy.start(other, record(START), 1)
    assert countings(other) == CLIENTS


def test_a_sum_that_fails_in_unmasking_covers_all_who_uploaded():
    grid = failing_to_unmask((5, 6, 7), 2)
    sentences = " ".join(Clients().secure(SecureFedAvg(fraction_evaluate=0), 2, grid).disclosure)
    assert "In 1 skipped step(s)" in sentences
    assert "The clients changed" not in sentences
