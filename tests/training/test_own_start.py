"""A strategy with its own `start()`, against the same strategy in clear."""

import copy
import logging
import pickle
from dataclasses import dataclass

import numpy as np
import pytest
from flwr.app import ConfigRecord, Message, RecordDict
from flwr.serverapp.strategy import FedAdam, FedAvg, Result

from fedchi2_flwr import (
    FedChi2Client,
    FedChi2Strategy,
    InputError,
    LocalGrid,
    SecureAggregation,
    SecureFedAvg,
    with_averaging,
    with_fedchi2,
)
from fedchi2_flwr.wire import messages as m
from tests.support.grids import RecordingGrid
from tests.support.training import CLIENTS, START, Clients, arrays_of, assert_same, record


@dataclass
class Outcome(Result):
    best_round: int = 0


class Checkpoints:
    """A loop as apps write them, with its own arguments, which counts its replies."""

    folder = None

    def save_to(self, folder):
        self.folder = folder

    def send(self, grid, messages):
        return grid.send_and_receive(messages, timeout=60)

    def between_rounds(self, grid):
        pass

    def start(self, grid, initial_arrays, rounds, *, enough=6):
        self.saved, self.counted = [], []
        result, arrays = Outcome(best_round=rounds), initial_arrays
        for number in range(1, rounds + 1):
            replies = self.send(grid, self.configure_train(number, arrays, ConfigRecord(), grid))
            self.counted.append(sorted(r.metadata.src_node_id for r in replies if r.has_content()))
            if len(self.counted[-1]) < enough:
                continue
            arrays, metrics = self.aggregate_train(number, replies)
            result.arrays, result.train_metrics_clientapp[number] = arrays, metrics
            self.saved.append({name: array.numpy() for name, array in arrays.items()})
            replies = self.send(grid, self.configure_evaluate(number, arrays, ConfigRecord(), grid))
            result.evaluate_metrics_clientapp[number] = self.aggregate_evaluate(number, replies)
            self.between_rounds(grid)
        return result


class SavingAvg(Checkpoints, FedAvg):
    pass


class SavingAdam(Checkpoints, FedAdam):
    pass


class Polling(SavingAvg):
    def send(self, grid, messages):
        awaited, replies = set(grid.push_messages(messages)), []
        for reply in grid.pull_messages(list(awaited)):
            awaited.remove(reply.metadata.reply_to_message_id)
            replies.append(reply)
        assert not awaited
        return replies


def leaving(node, number, arrays, metrics):
    if (node, number) in {(1, 2), (5, 2)} or (number == 3 and node > 3):
        raise ConnectionError


@pytest.mark.parametrize("aggregation", ["masked", "clear"])
@pytest.mark.parametrize("kind", [SavingAvg, SavingAdam, Polling])
def test_its_loop_runs_and_saves_the_clear_runs_checkpoints(kind, aggregation):
    clients, ours, theirs = Clients(leaving), kind(), kind()
    strategy = SecureAggregation(ours, aggregation)
    result = clients.secure(strategy, 4, aggregation=aggregation)
    tolerance = 1e-4 if kind is SavingAdam else 2e-6
    assert_same(result, clients.clear(theirs, 4), tolerance)
    assert len(strategy.saved) == 3
    for saved, expected in zip(ours.saved, theirs.saved, strict=True):
        np.testing.assert_allclose(saved["weight"], expected["weight"], atol=tolerance)
    assert ours.counted[1] == theirs.counted[1] == [0, 2, 3, 4, 6, 7]
    assert (type(result), result.best_round) == (Outcome, 4)
    assert result.dropouts[2, "train"] == (1, 5)
    assert list(result.skipped) == ([(3, "train")] if aggregation == "masked" else [])
    assert not any(context.state for context in clients.grid._contexts.values())


def test_its_replies_are_masked_and_a_sum_takes_two_exchanges():
    clients = Clients()
    clients.secure(SecureAggregation(SavingAvg()), 3, RecordingGrid)
    assert len(clients.grid.steps(m.Setup)) == CLIENTS
    assert len(clients.grid.steps(m.Masked)) == 6 * CLIENTS
    assert all(list(reply.content) == ["fedchi2"] for reply in clients.grid.received)


def test_under_paillier_the_clients_get_the_clear_runs_model():
    clients, saved = Clients(start={"bias": START["bias"]}), []
    strategy = SecureAggregation(SavingAvg(), "paillier")
    result = clients.secure(
        strategy, 2, aggregation="paillier", save_model=lambda model, _: saved.append(model)
    )
    expected = clients.clear(SavingAvg(), 2)
    assert saved[0]["bias"].numpy() == pytest.approx(arrays_of(expected)["bias"], abs=1e-6)
    sizes = [each.evaluate_metrics_clientapp[2]["size"] for each in (result, expected)]
    assert sizes[0] == pytest.approx(sizes[1], abs=1e-6)
    assert {array.dtype for array in result.arrays.values()} == {"uint8"}


def test_one_that_calls_flowers_loop_gets_its_arguments_and_may_return_anything():
    class Timed(FedAvg):
        def start(self, *args, label, **kwargs):
            return label, super().start(*args, **kwargs)

    clients = Clients()
    grid = LocalGrid(with_averaging(clients.app), CLIENTS)
    label, result = SecureAggregation(Timed()).start(grid, record(START), 2, label="a")
    assert label == "a"
    assert_same(result, clients.clear(FedAvg(), 2))


def test_it_may_run_a_test_and_a_query_between_rounds():
    class Testing(SavingAvg):
        def between_rounds(self, grid):
            self.n = FedChi2Strategy(shape=(2, 2), clients=CLIENTS).start(grid).n
            (self.answer,) = grid.send_and_receive([Message(RecordDict(), 0, "query")])

    clients = Clients()
    clients.app.query()(lambda message, _: Message(RecordDict(), reply_to=message))
    app = with_fedchi2(with_averaging(clients.app), lambda _: FedChi2Client(lambda: np.eye(2) + 5))
    strategy = SecureAggregation(Testing())
    result = strategy.start(LocalGrid(app, CLIENTS), record(START), 2)
    assert (strategy.n, strategy.answer.has_content(), result.skipped) == (22 * CLIENTS, True, {})
    assert "also sent messages of its own" in " ".join(result.disclosure)
    assert_same(result, clients.clear(SavingAvg(), 2))


def test_one_that_asks_the_clients_one_by_one_is_refused():
    class OneByOne(SavingAvg):
        def send(self, grid, messages):
            return [reply for each in messages for reply in grid.send_and_receive([each])]

    clients = Clients()
    with pytest.raises(InputError, match="at least 3 clients"):
        clients.secure(SecureAggregation(OneByOne()), 1)
    assert not clients.calls


def test_its_methods_and_attributes_are_within_reach():
    inner = SavingAvg(fraction_train=0.5)
    strategy = SecureAggregation(inner)
    strategy.save_to("runs")
    strategy.fraction_evaluate = 0.25
    strategy.label = "new"
    assert (inner.folder, inner.fraction_evaluate, inner.label) == ("runs", 0.25, "new")
    assert (strategy.fraction_train, copy.deepcopy(strategy).folder) == (0.5, "runs")
    assert not hasattr(strategy, "nothing")


def test_a_subclass_of_the_wrapper_keeps_its_own_steps(caplog):
    class Watching(SecureAggregation):
        def aggregate_train(self, server_round, replies):
            self.last_round = server_round
            return super().aggregate_train(server_round, replies)

    strategy = Watching(SavingAvg())
    with caplog.at_level(logging.WARNING, "flwr"):
        Clients().secure(strategy, 2)
    assert (strategy.last_round, hasattr(strategy.strategy, "last_round")) == (2, False)
    assert "SavingAvg.start does not run" in caplog.text


def test_a_subclass_of_securefedavg_with_its_own_loop_gets_the_same_record():
    class Saving(SecureFedAvg):
        def start(self, grid, initial_arrays, num_rounds):
            arrays = initial_arrays
            for number in range(1, num_rounds + 1):
                messages = self.configure_train(number, arrays, ConfigRecord(), grid)
                arrays, _ = self.aggregate_train(number, grid.send_and_receive(messages))
            return Result(arrays)

    clients = Clients(leaving)
    result = clients.secure(Saving(), 2)
    assert (result.dropouts[2, "train"], len(result.disclosure) > 1) == ((1, 5), True)
    assert not any(context.state for context in clients.grid._contexts.values())
    expected = arrays_of(clients.clear(FedAvg(), 2))["weight"]
    assert arrays_of(result)["weight"] == pytest.approx(expected, abs=1e-6)


def test_a_round_number_that_comes_twice_erases_nothing():
    class InPhases(FedAvg):
        def start(self, grid, initial_arrays, phases):
            for _ in range(phases):
                result = super().start(grid, initial_arrays, num_rounds=1)
            return result

    def fails_once(node, number, arrays, metrics):
        if node == 4 and clients.calls[4, 1] == 1:
            raise ConnectionError

    clients = Clients(fails_once)
    result = clients.secure(SecureAggregation(InPhases(fraction_evaluate=0)), 2)
    assert result.dropouts == {(1, "train"): (4,), (1, "train 2"): ()}


@pytest.mark.parametrize("make", [SecureFedAvg, lambda: SecureAggregation(FedAdam())])
def test_a_strategy_can_be_pickled_in_the_middle_of_a_run_and_resumed(make):
    strategy, saved = make(), []
    grid = LocalGrid(with_averaging(Clients().app), CLIENTS)
    strategy.start(
        grid, record(START), 1, evaluate_fn=lambda *_: saved.append(pickle.dumps(strategy))
    )
    assert pickle.loads(saved[-1]).start(grid, record(START), 1).skipped == {}


@pytest.mark.parametrize(
    "make", [SecureFedAvg, type("Secure", (SecureFedAvg,), {}), lambda: SecureAggregation(FedAvg())]
)
def test_an_option_of_the_wrapper_that_is_set_too_late_is_refused(make):
    strategy = make()
    for option in ("cohort_size", "max_dropout", "aggregation"):
        with pytest.raises(InputError, match=f"{option} cannot be changed; pass it to Secure"):
            setattr(strategy, option, 4)
    strategy.fraction_train, strategy.min_train_nodes = 0.1, 2
    assert len(Clients().secure(strategy, 1).participants[1, "train"]) == 3


def test_a_mixins_loop_that_runs_ours_in_phases_gets_the_record_of_all(caplog):
    class InPhases:
        def start(self, grid, initial_arrays, phases):
            for _ in range(phases):
                initial_arrays = super().start(grid, initial_arrays, 1).arrays
            return Result(initial_arrays)

    class Phased(InPhases, SecureFedAvg):
        pass

    with caplog.at_level(logging.INFO, "flwr"):
        result = Clients().secure(Phased(fraction_evaluate=0), 2)
    assert list(result.participants) == [(1, "train"), (1, "train 2")]
    assert caplog.text.count("the weighted means of their models") == 1
    assert "messages of its own" not in caplog.text


def test_a_query_from_within_an_inner_run_is_disclosed():
    class Asking(SecureFedAvg):
        def start(self, grid, initial_arrays, rounds):
            def ask(number, arrays):
                grid.send_and_receive([Message(RecordDict(), 0, "query")])

            return super().start(grid, initial_arrays, rounds, evaluate_fn=ask)

    assert "messages of its own" in " ".join(Clients().secure(Asking(), 1).disclosure)
