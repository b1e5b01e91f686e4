"""The grid from which a strategy samples its nodes, which never lets it wait for ever.

Flower's strategies ask for the nodes once a second until there are enough, with no timeout. This
grid does that waiting for them, and ends it:

    too few nodes                        the grid
    from the start                       raises an error that says what to change
    later, for the whole timeout         lists the nodes that it last had, and reports a `shortage`
    for a number that only the app knows raises, once the app has kept asking for the whole timeout

A step with a shortage is skipped, so the model that has been trained is not lost. The grid does not
wait a second time unless the nodes have come back in between.
"""

import time
from collections.abc import Callable, Iterable
from itertools import pairwise
from logging import INFO

from flwr.app import Message
from flwr.common import log
from flwr.serverapp import Grid
from flwr.serverapp.strategy import FedAvg
from typing_extensions import override

from fedchi2_flwr.errors import DropoutError
from fedchi2_flwr.flower import node_wait
from fedchi2_flwr.flower.forwarding_grid import ForwardingGrid
from fedchi2_flwr.limits import MIN_CLIENTS

# FedAvg asks twice for each sample. One that asks this often and sends nothing is waiting.
_ASKS_OF_A_LOOP = 5


class PatientGrid(ForwardingGrid):
    """Waits up to `timeout` seconds for as many nodes as `fedavg` is set to need.

    `on_send` is shown all messages that the strategy sends past the secure means.
    """

    def __init__(
        self, behind: Grid, fedavg: FedAvg, timeout: float, on_send: Callable[[list[Message]], None]
    ) -> None:
        super().__init__(behind)
        self.shortage: DropoutError | None = None
        self._fedavg = fedavg
        self._timeout = timeout
        self._on_send = on_send
        self._last_enough: list[int] = []
        self._times_asked: list[float] = []

    @override
    def get_node_ids(self) -> list[int]:
        option, needed = _largest_minimum(self._fedavg)
        nodes = self._wait_for(needed)
        if len(nodes) >= needed:
            self.shortage = None
            self._last_enough = nodes
            self._refuse_endless_asking(len(nodes))
            return list(nodes)
        error = node_wait.too_few(len(nodes), needed, self.behind, self._timeout)
        if needed > MIN_CLIENTS:
            error = DropoutError(f"{error}. Or lower the strategy's {option}")
        if len(self._last_enough) < needed:
            raise error
        self.shortage = error
        self._refuse_endless_asking(len(nodes))
        return list(self._last_enough)

    @override
    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        return super().push_messages(self._noted(messages))

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> Iterable[Message]:
        return super().send_and_receive(self._noted(messages), timeout=timeout)

    def note_progress(self) -> None:
        """Note that the strategy has something to send, and so is no longer waiting."""
        self._times_asked.clear()

    def _noted(self, messages: Iterable[Message]) -> list[Message]:
        messages = list(messages)
        self.note_progress()
        self._on_send(messages)
        return messages

    def _wait_for(self, needed: int) -> list[int]:
        if not self._last_enough and node_wait.is_flowers_simulation(self.behind):
            # Otherwise the first round would take only those that happen to have registered.
            node_wait.settled_nodes(self.behind, self._timeout)
        nodes = list(self.behind.get_node_ids())
        if len(nodes) >= needed or self.shortage:
            return nodes
        log(INFO, "Waiting for nodes: %d of %d are connected.", len(nodes), needed)
        return node_wait.nodes_once_there_are(needed, self.behind, self._timeout)

    def _refuse_endless_asking(self, connected: int) -> None:
        self._times_asked.append(time.monotonic())
        if len(self._times_asked) < _ASKS_OF_A_LOOP:
            return
        pauses = [later - earlier for earlier, later in pairwise(self._times_asked)]
        # One long pause is the app's own work, such as an evaluation at the server.
        if sum(pauses) - max(pauses) > self._timeout:
            raise DropoutError(
                f"the strategy has waited {self._timeout:g} s for more than the {connected} nodes "
                'that are connected. In a simulation, raise "num-supernodes" in '
                "--federation-config; in a deployment, start more SuperNodes or raise the timeout"
            )


def _largest_minimum(fedavg: FedAvg) -> tuple[str, int]:
    """Return the strategy's option that asks for the most nodes, and how many."""
    minimums = {"min_available_nodes": fedavg.min_available_nodes}
    if fedavg.fraction_train:
        minimums["min_train_nodes"] = fedavg.min_train_nodes
    if fedavg.fraction_evaluate:
        minimums["min_evaluate_nodes"] = fedavg.min_evaluate_nodes
    needed = max(minimums.values())
    options = [option for option, minimum in minimums.items() if minimum == needed]
    return " and ".join(options), needed
