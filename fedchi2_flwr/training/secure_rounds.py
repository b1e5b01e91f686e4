"""Puts a secure mean between a strategy's messages and the replies that it expects.

Flower's loop has a strategy make messages (`configure_train`), sends them, and hands it the replies
(`aggregate_train`). A secure mean takes several exchanges, so it does not fit between the two. It
runs where the messages are made, and leaves Flower nothing to send. The strategy then gets the mean
as if one client had replied with it, and the average of one reply is that reply. Evaluation goes
the same way. A strategy with a loop of its own comes here through `own_loop`.

Under Paillier the encrypted sum is itself the next model, and the strategy aggregates nothing. In
clear, Flower sends the messages as usual, and only the weights are changed.

A round that gives no mean is skipped, and the model is kept.
"""

import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from logging import INFO, WARNING, LogRecord, getLogger
from typing import Any

from flwr.app import ArrayRecord, Message, MetricRecord
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg, Strategy
from msgspec import structs

from fedchi2_flwr.errors import InputError, ProtocolError, RefusalError
from fedchi2_flwr.flower import envelope
from fedchi2_flwr.flower.forwarding_grid import innermost
from fedchi2_flwr.flower.internals import KEY_NORM_BIT
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.training import compatibility, in_clear, orders
from fedchi2_flwr.training.averaging import BoundError
from fedchi2_flwr.training.compatibility import ADAPTIVE_CLIPPING, FIXED_CLIPPING
from fedchi2_flwr.training.masked import NobodyAnswersError
from fedchi2_flwr.training.mean_settings import MeanSettings
from fedchi2_flwr.training.orders import Task, Work
from fedchi2_flwr.training.patient_grid import PatientGrid
from fedchi2_flwr.training.result import TrainingResult, completed, take_over, unused_name
from fedchi2_flwr.training.secure_means import Lasting, SecureMeans
from fedchi2_flwr.training.step import RoundStep

# What `aggregate_train` returns: the next model and the round's metrics.
Trained = tuple[ArrayRecord | None, MetricRecord | None]

# As in Flower.
_DEFAULT_TIMEOUT = 3600  # seconds
_DEFAULT_ROUNDS = 3
# These come of the setup, and would strike every round. They end a run that has not trained yet.
_SETUP_ERRORS = (RefusalError, BoundError, NobodyAnswersError, InputError)


@dataclass
class _Run:
    """One run on one grid. `facts` gathers what its result adds to Flower's.

    One that `is_managed` was begun by `run`, which also ends it.
    """

    grid: PatientGrid
    means: SecureMeans
    facts: TrainingResult = field(default_factory=TrainingResult)
    is_managed: bool = False
    has_trained: bool = False
    has_warned_of_config: bool = False


class SecureRounds:
    """The rounds of a secure strategy, with one method for each step of Flower's loop.

    Flower calls `owner`. The strategies in `layers` decide, and the outermost comes first.
    """

    def __init__(self, owner: Strategy, layers: Sequence[Strategy], settings: MeanSettings) -> None:
        fedavg = layers[-1] if layers else None
        if not isinstance(fedavg, FedAvg):
            raise InputError("the strategy must be FedAvg, derive from it, or wrap one that does")
        self._owner = owner
        self._fedavg = fedavg
        self.settings = settings

        # What Flower's wrappers for differential privacy need, if any is among the layers.
        self._clips_adaptively = any(isinstance(layer, ADAPTIVE_CLIPPING) for layer in layers)
        self._clips = any(isinstance(layer, FIXED_CLIPPING | ADAPTIVE_CLIPPING) for layer in layers)
        self._has_accountant = any(getattr(layer, "accountant", None) for layer in layers)
        if self._has_accountant and (settings.favour or settings.cohort_size):
            raise InputError(
                "a privacy accountant needs equal weights and its own sample, so it takes neither "
                "favour nor cohort_size"
            )

        # With `favour`, even a strategy in clear gets only the weighted mean.
        if settings.is_secure or settings.favour:
            compatibility.check_inside(layers, settings.aggregation)
        if settings.is_secure:
            compatibility.check_metrics(fedavg)
        _raise_minimums(fedavg, settings)

        self._lasting = Lasting.new(settings)
        self._last_flower_run: tuple[int, str] | None = None
        self._run: _Run | None = None
        # It waits between the making of its messages and the aggregation of its replies.
        self._step: RoundStep | None = None

    def __getstate__(self) -> dict[str, Any]:
        """An app may pickle its strategy as a checkpoint. The grid and the keys stay behind."""
        return vars(self) | {"_last_flower_run": None, "_run": None, "_step": None}

    def run(self, grid: Grid, arguments: Mapping[str, Any], loop: Callable[[Grid], Any]) -> Any:
        """Run a `loop` of rounds, and then have the nodes forget their keys.

        `arguments` are those of the strategy's `start`, under Flower's names. A subclass's `start`
        may call another, so one run can be inside another.
        """
        if arguments.get("evaluate_fn") and self.settings.aggregation == "paillier":
            raise InputError(
                "under Paillier the server cannot read the model, so it has no evaluate_fn"
            )
        timeout = arguments.get("timeout")
        rounds = arguments.get("num_rounds") or _DEFAULT_ROUNDS
        outer = self._run if self._run and self._run.is_managed else None
        if outer and grid is outer.grid:
            grid = outer.grid.behind
        run = self._begin(grid, _DEFAULT_TIMEOUT if timeout is None else timeout, rounds)
        run.is_managed = True
        try:
            returned = loop(run.grid)
        finally:
            self._run = outer
            self._step = None
            run.means.close()
        facts = run.facts
        facts.precision = max(facts.precision, run.means.precision)
        facts.disclosure = run.means.learned.sentences(
            self.settings, self._clips_adaptively, has_skipped=bool(facts.skipped)
        )
        if outer:
            outer.means.forget_keys()
            take_over(outer.facts, facts)
        else:
            log(INFO, "%s", " ".join(facts.disclosure))
        return completed(returned, facts, arguments.get("initial_arrays"))

    def sampling_grid(self, grid: Grid) -> Grid:
        """Return the grid on which the strategy is to choose its nodes."""
        return self._run_on(grid).grid

    def send(
        self, server_round: int, task: Task, messages: Iterable[Message], grid: Grid
    ) -> list[Message]:
        """Obtain a step's secure mean. Return the messages that Flower still has to send."""
        messages = list(messages)
        run = self._run_on(grid)
        run.grid.note_progress()
        self._step = None
        if not messages:
            return []
        is_secure = self.settings.is_secure
        is_noised_outside = is_secure and compatibility.check_outside(
            self._owner, self.settings.aggregation
        )
        step = RoundStep(server_round, task, {each.metadata.dst_node_id: each for each in messages})
        self._step = step
        try:
            if run.grid.shortage:
                step.dropouts = step.asked.keys() - set(run.means.grid.get_node_ids())
                raise run.grid.shortage
            if not is_secure:
                return self._in_clear(run, task, messages)
            self._obtain_mean(run, step, messages, is_noised_outside)
        except (ProtocolError, InputError) as error:
            if task == "train" and isinstance(error, _SETUP_ERRORS) and not run.has_trained:
                raise
            step.skipped = str(error)
        self._record(run, step)
        return []

    def trained(
        self, replies: Iterable[Message], aggregate: Callable[[list[Message]], Trained]
    ) -> Trained:
        """Return the round's model and metrics. `aggregate` is the inner strategy's own method."""
        step = self._step
        self._step = None
        if not self.settings.is_secure:
            return aggregate(self._received_in_clear(step, replies))
        if self.settings.aggregation == "paillier":
            return (step.encrypted_model if step else None), None

        with _without_flowers_count():
            arrays, metrics = aggregate(self._stand_ins(step, from_all=self._clips))
        if step is None or step.mean is None or self._run is None:
            return arrays, metrics
        if arrays is None:
            step.skipped = "the strategy made no model of the mean"
            self._record_skip(self._run, step)
        if metrics and self._clips_adaptively and KEY_NORM_BIT in step.mean.metrics:
            # The replies had equal weights. Like any metric, this one is to be a weighted mean.
            metrics[KEY_NORM_BIT] = step.mean.metrics[KEY_NORM_BIT]
        return arrays, metrics

    def evaluated(
        self, replies: Iterable[Message], aggregate: Callable[[list[Message]], MetricRecord | None]
    ) -> MetricRecord | None:
        """Return the round's evaluation. `aggregate` is the inner strategy's own method."""
        step = self._step
        self._step = None
        if not self.settings.is_secure:
            return aggregate(self._received_in_clear(step, replies))
        with _without_flowers_count():
            return aggregate(self._stand_ins(step, from_all=False))

    def exchange(
        self,
        server_round: int,
        task: Task,
        messages: Sequence[Message],
        grid: Grid,
        timeout: float | None,
    ) -> list[Message]:
        """Do a whole step for a strategy's own loop, and return a reply for each node."""
        means = self._run_on(grid).means
        if timeout is not None:
            means.use_timeout(timeout)
        unsent = self.send(server_round, task, messages, grid)
        step = self._step
        self._step = None
        if self.settings.is_secure:
            return self._stand_ins(step, from_all=True)
        replies = grid.send_and_receive(unsent, timeout=means.timeout) if unsent else []
        return self._received_in_clear(step, replies)

    def _begin(self, grid: Grid, timeout: float, rounds: int | None) -> _Run:
        # The app may have lowered them since.
        _raise_minimums(self._fedavg, self.settings)
        # Every wrapper of a grid has the same run. Another run has other nodes, or other data.
        flower_run = (grid.run.run_id, grid.run.pending_at)
        if self._last_flower_run not in (None, flower_run):
            self._lasting = Lasting.new(self.settings)
        self._last_flower_run = flower_run
        means = SecureMeans(grid, self.settings, timeout, rounds, self._lasting)

        def on_send(messages: list[Message]) -> None:
            if messages and self.settings.is_secure:
                means.learned.has_other_replies = True
            # A node keeps the keys of one session, so a χ² test between rounds replaces ours.
            if any(envelope.is_ours(message.content) for message in messages):
                means.forget_keys()

        self._run = _Run(PatientGrid(grid, self._fedavg, timeout, on_send), means)
        self._step = None
        return self._run

    def _run_on(self, grid: Grid) -> _Run:
        """Return the run in hand, or a new one: inside another wrapper, `run` is never called."""
        if self._run is None or innermost(self._run.grid) is not innermost(grid):
            return self._begin(grid, _DEFAULT_TIMEOUT, rounds=None)
        return self._run

    def _order(self, run: _Run, task: Task) -> Work:
        run.means.prepare()
        order = run.means.order(task, self._fedavg.weighted_by_key)
        if task == "evaluate":
            return order
        counted = KEY_NORM_BIT if self._clips_adaptively else None
        return structs.replace(order, counted=counted, is_unweighted=self._has_accountant)

    def _obtain_mean(
        self, run: _Run, step: RoundStep, messages: Sequence[Message], is_noised_outside: bool
    ) -> None:
        """Metrics of an evaluation go through a secure sum too, as `num-examples` is a weight."""
        if len(step.asked) < len(messages):
            raise InputError("a mean takes one message for each node, and some node has two")
        means = run.means
        order = self._order(run, step.task)
        step.asked = means.addressed(messages)
        try:
            if step.task == "train" and self.settings.aggregation == "paillier":
                step.encrypted_model, step.participants = means.encrypted(step.asked, order)
            else:
                # Flower's DP would discard a mean that lacks a client, and send the model again.
                # The two means would then differ by that client's update.
                needs_all = step.task == "train" and (self._clips or is_noised_outside)
                step.mean, step.participants = means.masked(step.asked, order, needs_all)
        except ProtocolError:
            step.dropouts = step.asked.keys() - means.present
            raise
        step.dropouts = step.asked.keys() - step.participants
        if step.task == "train":
            run.has_trained = True
        if step.mean and step.mean.had_config and not run.has_warned_of_config:
            run.has_warned_of_config = True
            log(WARNING, "%s", orders.CONFIG_DROPPED)

    def _stand_ins(self, step: RoundStep | None, from_all: bool) -> list[Message]:
        """Return the replies that stand for a step's mean."""
        if step is None:
            return []
        if from_all:
            return step.as_replies_from_all(self._fedavg, self._clips_adaptively)
        return step.as_one_reply(self._fedavg)

    def _record(self, run: _Run, step: RoundStep) -> None:
        step.name = unused_name(step.round, step.task, run.facts.participants)
        run.facts.participants[step.name] = tuple(sorted(step.participants))
        run.facts.dropouts[step.name] = tuple(sorted(step.dropouts))
        log(INFO, "%s", step.attendance())
        if step.skipped:
            self._record_skip(run, step)

    def _record_skip(self, run: _Run, step: RoundStep) -> None:
        run.facts.skipped[step.name] = step.skipped
        outcome = "keeps the model" if step.task == "train" else "has no evaluation"
        log(WARNING, "Round %d %s: %s", step.round, outcome, step.skipped)

    def _in_clear(self, run: _Run, task: Task, messages: list[Message]) -> list[Message]:
        if task == "evaluate":
            return messages
        order = self._order(run, task)
        return [in_clear.with_order(order, message) for message in messages]

    def _received_in_clear(
        self, step: RoundStep | None, replies: Iterable[Message]
    ) -> list[Message]:
        """Note who replied, and return the replies that the strategy is to aggregate."""
        replies = list(replies)
        run = self._run
        if step is None or run is None or step.skipped:
            return replies
        step.participants = {each.metadata.src_node_id for each in replies if not each.has_error()}
        step.dropouts = step.asked.keys() - step.participants
        if step.participants:
            run.means.learned.tasks.add(step.task)
        self._record(run, step)
        if step.task == "evaluate":
            return replies
        run.has_trained = True
        return in_clear.reweighted(replies, self._fedavg, bool(self.settings.favour))


@contextmanager
def _without_flowers_count() -> Iterator[None]:
    """Drop Flower's "Received 1 results and 0 failures", which counts stand-ins and not clients."""
    thread = threading.get_ident()

    def is_true(record: LogRecord) -> bool:
        return record.thread != thread or record.funcName != "_check_and_log_replies"

    logger = getLogger("flwr")
    logger.addFilter(is_true)
    try:
        yield
    finally:
        logger.removeFilter(is_true)


def _raise_minimums(fedavg: FedAvg, settings: MeanSettings) -> None:
    """Have the strategy ask as many nodes as a secure sum needs. A minimum of zero stays zero."""
    fedavg.min_available_nodes = max(fedavg.min_available_nodes, MIN_CLIENTS)
    if settings.is_secure and fedavg.min_train_nodes:
        fedavg.min_train_nodes = max(fedavg.min_train_nodes, MIN_CLIENTS)
    if settings.is_secure and fedavg.min_evaluate_nodes:
        fedavg.min_evaluate_nodes = max(fedavg.min_evaluate_nodes, MIN_CLIENTS)
