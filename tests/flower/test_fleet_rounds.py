"""A fleet's report and errors, over several rounds and in runs that fail.

In training, the expected values come from the secure strategy's own record of each round.
"""

import time
from collections import Counter

import numpy as np
import pytest
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp.strategy import FedAvg, strategy_utils

from fedchi2_flwr import (
    FedChi2Client,
    FedChi2Strategy,
    Fleet,
    InputError,
    LocalGrid,
    ProtocolError,
    SecureAggregation,
    with_averaging,
    with_fedchi2,
)
from tests.support.tables import random_tables

NODES = 12
TABLES = random_tables(NODES, (3, 4))
# Training takes a server 1 s and a slow device 10 s. Nothing else takes any time.
DEVICES = (
    "slow: like=server, slowdown=10; restless: like=server, leaving=1; "
    "tiny: like=server, memory-mb=64; far: like=server, latency-ms=20000"
)
OUTCOMES = ("finished", "late", "left", "out_of_memory", "failed", "in_vain", "not_asked")


@pytest.fixture(autouse=True)
def nothing_sleeps(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("slept"))


class Run:
    """An app that trains, evaluates and answers tests, on a fleet with a deadline of 9 s."""

    def __init__(self, mix, aggregation="masked", rounds=None, work=None, devices="", **settings):
        self.seconds = 0.0
        self.aggregation = aggregation
        settings = {"deadline": 9, "cpu_clock": lambda: self.seconds} | settings
        fleet = Fleet(mix, devices=devices or DEVICES, **settings)
        inner = ClientApp()
        if aggregation:
            inner = with_averaging(inner, aggregation=aggregation)
        # The handlers come after the wrapping, as the guide to training has them.
        app = fleet.client_app(inner)

        @app.train()
        def train(message, context):
            self.seconds += 1
            metrics = {"num-examples": 1}
            if work:
                metrics |= work(message.content["config"]["server-round"], context) or {}
            content = {"arrays": ArrayRecord([np.ones(4)]), "metrics": MetricRecord(metrics)}
            return Message(RecordDict(content), reply_to=message)

        @app.evaluate()
        def evaluate(message, context):
            metrics = MetricRecord({"num-examples": 1, "loss": 0.5})
            return Message(RecordDict({"metrics": metrics}), reply_to=message)

        both = with_fedchi2(inner, lambda context: FedChi2Client(lambda: TABLES[context.node_id]))
        self.grid = fleet.grid(LocalGrid(app, NODES), rounds=rounds)
        self.test_grid = fleet.grid(LocalGrid(fleet.client_app(both), NODES))

    def train(self, rounds, **options):
        strategy = FedAvg(**options)
        if self.aggregation:
            strategy = SecureAggregation(strategy, aggregation=self.aggregation, key_bits=2048)
        return strategy.start(self.grid, ArrayRecord([np.zeros(4)]), rounds)

    def test(self, **settings):
        self.grid = self.test_grid
        settings = {"shape": (3, 4), "clients": NODES, "pvalue": "asymptotic"} | settings
        return FedChi2Strategy(**settings).start(self.grid)

    def kinds(self):
        kinds = self.grid.report().kinds
        for each in kinds:
            counts = [getattr(each, outcome) for outcome in OUTCOMES]
            assert min(counts) >= 0
            assert sum(counts) == each.devices
        return {each.kind: each for each in kinds}


def trained(result):
    return [nodes for (_, task), nodes in result.participants.items() if task == "train"]


@pytest.mark.parametrize("aggregation", [None, "clear", "masked", "paillier"])
@pytest.mark.parametrize("fraction_evaluate", [0, 1])
def test_neither_an_evaluation_nor_the_close_erases_a_loss(aggregation, fraction_evaluate):
    run = Run("server=9, slow=3", aggregation)
    result = run.train(2, fraction_evaluate=fraction_evaluate)
    slow, server = run.kinds()["slow"], run.kinds()["server"]
    assert "slow: 0 of 3 finished, 3 late. 0 of 6 updates counted." in str(slow)
    assert (server.finished, server.updates_counted, server.updates_asked) == (9, 18, 18)
    if aggregation:
        assert trained(result) == [run.grid.report().finishers] * 2


def test_with_sampling_all_who_trained_finished_and_the_rest_were_not_asked():
    run = Run("server")
    result = run.train(2, fraction_train=0.25)
    took_part = set().union(*trained(result))
    server = run.kinds()["server"]
    assert set(run.grid.report().finishers) == took_part
    assert (server.not_asked, server.updates_counted) == (NODES - len(took_part), 6)


def test_a_sum_that_is_repeated_under_a_wider_plan_is_one_round():
    run = Run("server", work=lambda *_: {f"metric {index}": 1.0 for index in range(100)})
    run.train(1, fraction_evaluate=0)
    assert len(run.grid.report().exchange_seconds) > 5
    assert "12 of 12 updates counted" in str(run.kinds()["server"])


def test_a_skipped_round_counts_for_nobody():
    def fail_in_round_two(server_round, context):
        if server_round == 2 and context.node_id < 6:
            raise RuntimeError

    run = Run("server", work=fail_in_round_two)
    assert list(run.train(2).skipped) == [(2, "train")]
    report = str(run.grid.report())
    assert "0 of 12 finished, 6 failed, 6 answered in vain. 12 of 24 updates counted" in report
    assert "to the answer" in report


@pytest.mark.parametrize("seed", range(8))
def test_the_updates_that_counted_are_those_of_the_result_whenever_devices_leave(seed):
    rounds = 1 + seed % 2
    run = Run("server=6, restless=6", rounds=rounds, seed=seed)
    result = run.train(rounds)
    counted = sum(map(len, trained(result)))
    assert sum(each.updates_counted for each in run.kinds().values()) == counted
    assert ("to the answer" in str(run.grid.report())) == bool(counted)
    for nodes in trained(result):
        assert set(run.grid.report().finishers) <= set(nodes)


def test_leaving_is_spread_over_the_rounds_and_costs_each_device_one_deadline():
    asked = Counter()
    run = Run(
        "server=6, restless=6", None, rounds=20, work=lambda number, _: asked.update([number])
    )
    run.train(21, fraction_evaluate=0)
    report = run.grid.report()
    assert asked[1] > asked[10] > asked[21] == 6
    assert sorted(run.grid.get_node_ids()) == list(report.finishers)
    assert [node.node_id for node in run.grid.get_nodes()] == list(report.finishers)
    assert 2 < report.exchange_seconds.count(9) <= 6
    assert "pass rounds" not in str(report)


def test_without_the_number_of_rounds_the_report_says_that_all_left_in_the_first():
    run = Run("server=9, restless=3", None)
    run.train(3, fraction_evaluate=0)
    assert run.grid.report().exchange_seconds.count(9) == 1
    assert "pass rounds to fleet.grid" in str(run.grid.report())
    with pytest.raises(InputError, match="rounds must be a whole number of 1 or more; got 0"):
        Run("server", rounds=0)


def test_training_goes_on_with_those_that_stayed_after_over_a_third_have_left():
    run = Run("server=4, restless=8")
    result = run.train(3)
    assert "as in 'restless: leaving=0'" in result.skipped[1, "train"]
    assert len(result.participants[3, "train"]) == 4


def test_a_test_loses_devices_in_its_second_sum_too():
    waited_out = set()
    for seed in range(4):
        run = Run("server=9, restless=3", seed=seed)
        result = run.test(method="paper")
        report = run.grid.report()
        assert len(report.finishers) == result.clients_finished
        waited_out |= {place for place, each in enumerate(report.exchange_seconds) if each == 9}
    assert min(waited_out) < 4 <= max(waited_out)


def test_masked_training_does_not_wait_for_devices_that_have_left():
    result = Run("restless").train(3)
    assert "Of the modelled devices, 12 left. Lower leaving" in result.skipped[3, "train"]


def test_flowers_own_wait_for_devices_that_have_left_ends_in_an_error(monkeypatch):
    pauses = []
    monkeypatch.setattr(strategy_utils, "sleep", pauses.append)
    monkeypatch.setattr(time, "monotonic", lambda: float(sum(pauses)))
    with pytest.raises(ProtocolError, match=r"more than the 9 nodes .* 3 left\. Lower leaving"):
        Run("server=9, restless=3", None).train(2, min_available_nodes=NODES)
    assert len(pauses) == 5


@pytest.mark.parametrize("work", ["test", "masked", "paillier"])
@pytest.mark.parametrize(
    ("kind", "advice", "remedy", "outcome"),
    [
        ("far", "12 missed the deadline. Raise deadline", {"deadline": 30}, "12 late"),
        (
            "tiny",
            "12 ran out of memory. Raise memory-mb in devices",
            {"devices": "tiny: like=server, memory-mb=500"},
            "12 out of memory",
        ),
    ],
)
def test_an_error_gives_the_fleets_reason_and_advice_that_works(
    work, kind, advice, remedy, outcome
):
    def start(run):
        return run.test() if work == "test" else run.train(1, fraction_evaluate=0)

    aggregation = None if work == "test" else work
    run = Run(kind, aggregation)
    with pytest.raises(ProtocolError, match=advice) as caught:
        start(run)
    assert "ClientApp" not in str(caught.value)
    assert "s without an answer" in str(run.grid.report())
    assert f"0 of 12 finished, {outcome}." in str(run.kinds()[kind])

    run = Run(kind, aggregation, **remedy)
    start(run)
    assert run.kinds()[kind].finished == NODES


def test_too_few_keepers_is_explained_and_leaves_the_node_config_alone():
    seen = set()
    run = Run(
        "weak-phone",
        None,
        devices="weak-phone: leaving=0",
        deadline=120,
        work=lambda _, context: seen.update(context.node_config),
    )
    run.train(1)
    assert "keeper" not in seen
    with pytest.raises(ProtocolError, match="as in 'weak-phone: keeper=true'"):
        run.test(method="exact")
    assert not run.grid.report().has_answer


def test_an_app_that_is_not_wrapped_gets_the_hint_even_if_the_fleet_loses_some():
    run = Run("server=9, far=3", None)
    run.aggregation = "masked"
    with pytest.raises(ProtocolError, match=r"wrapped in with_averaging\?.* 3 missed the deadline"):
        run.train(1)


def test_there_is_no_hint_once_any_node_has_answered():
    plain = ClientApp()
    wrapped = with_fedchi2(plain, lambda context: FedChi2Client(lambda: TABLES[0]))

    def error_if_only(answering):
        def app(message, context):
            return (wrapped if context.node_id < answering else plain)(message, context)

        with pytest.raises(ProtocolError) as caught:
            FedChi2Strategy(shape=(3, 4), clients=NODES).start(LocalGrid(app, NODES))
        return str(caught.value)

    assert "(12 failed or went offline; does the ClientApp have secure_sum_mod?)" in error_if_only(
        0
    )
    assert "(8 failed or went offline)" in error_if_only(4)


def test_an_error_that_comes_at_once_does_not_cost_the_deadline():
    run = Run("server=10, tiny=2", None, work=lambda _, context: {"x": 1 / (context.node_id - 1)})
    run.train(1, fraction_evaluate=0)
    assert (run.kinds()["server"].failed, run.kinds()["tiny"].out_of_memory) == (1, 2)
    # One second of training, a round trip of 4 ms, and a few hundred bytes.
    assert run.grid.report().exchange_seconds == (pytest.approx(1.005, abs=0.002),)


def test_a_sum_that_is_unmasked_and_gives_no_mean_counts_no_update():
    run = Run("server", work=lambda number, _: {"num-examples": 0} if number == 2 else {})
    assert list(run.train(2).skipped) == [(2, "train")]
    server = run.kinds()["server"]
    assert (server.updates_counted, server.updates_asked) == (NODES, 2 * NODES)
