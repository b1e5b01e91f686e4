"""The server's side of a simulated fleet: a grid that keeps the clock and withholds late replies.

Theory of operation
-------------------
Every virtual client answers at once, and its reply carries a reading of the CPU and memory that it
used. The grid takes the reading off, and works out when the client's device would have replied:

    latency + bytes down / bandwidth + CPU × slowdown + bytes up / bandwidth

The messages that are pushed together make one exchange, and all start at the same moment. The
exchange lasts as long as its slowest reply or error. If any reply is missing it lasts until the
deadline, since a server cannot tell a device that has left from one that is slow.

The strategy never sees a reply that was late, or whose device left or ran out of memory. Where it
polls for replies, it gets an error in that place, as it does from a SuperLink for a node that is
gone. So it takes its real path for dropouts, and nothing waits on the real clock.

The messages do not show whether a secure sum came out, or what it was for. So the code that runs
one says so, through `fleet_round`. Any other exchange is a round by itself. `fleet_accounts` keeps
the record of the rounds.

A device that leaves has a moment between 0 and 1. The run's rounds share that span equally, and so
do the five stages of a round. In a test of two sums, 0.75 is the second sum's upload. The device is
silent from then on, which costs the server one deadline, and after that it is no longer listed.
"""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import msgspec
from flwr.app import ConfigRecord, Error, Message, MessageType, RecordDict
from flwr.serverapp import Grid
from typing_extensions import override

from fedchi2_flwr.errors import DropoutError, InputError, RefusalError
from fedchi2_flwr.flower.envelope import MESSAGE_TYPE, is_ours, unpack
from fedchi2_flwr.flower.fleet_accounts import Account, Accounts, FleetRound, Loss, Purpose
from fedchi2_flwr.flower.forwarding_grid import ForwardingGrid
from fedchi2_flwr.flower.internals import make_message, message_to_proto
from fedchi2_flwr.results.fleet_report import FleetReport
from fedchi2_flwr.secagg.duties import FewWillingError, FewWillingLeftError
from fedchi2_flwr.simulation.devices import Device
from fedchi2_flwr.simulation.metering import CpuClock
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m

_READING_RECORD = "fedchi2.meter"
# Python with Flower and the client loaded, as the benchmark `phone` measures it, rounded up.
_RESTING_MB = 80
# Flower's `ErrorCode.NODE_UNAVAILABLE`.
_NODE_UNAVAILABLE = 5

# The last stage is all that follows the unmasking: the keepers' steps, or an evaluation.
_STAGE_OF: dict[type, int] = {m.Setup: 0, m.Peers: 1, m.Collect: 2, m.Unmask: 3}
_LAST_STAGE = 4
_STAGES = 5

# A strategy that pauses before each of so many requests for the nodes, for so long in all, and
# sends nothing, is waiting for more. Flower's ask once a second.
_ASKS_OF_A_WAIT = 5
_SECONDS_OF_A_WAIT = 4.0
_SHORTEST_PAUSE_SECONDS = 0.05


class MeterReading(msgspec.Struct, frozen=True):
    """What a virtual client tells the grid along with each reply.

    One of Flower's error replies can hold no records. So an `error`, as its code and its reason,
    travels in here, and the grid turns it back into a reply.
    """

    client: int
    clients: int
    cpu_seconds: float
    peak_bytes: int
    error: tuple[int, str] | None = None

    def added_to(self, content: RecordDict) -> RecordDict:
        """Return a reply's records together with this reading."""
        record = ConfigRecord({"reading": msgspec.msgpack.encode(self)})
        return RecordDict({**content, _READING_RECORD: record})


@dataclass
class _Exchange:
    """Messages that were pushed together.

    Attributes
    ----------
    round
        The round that they belong to. The report never sees that of a `Close`.
    is_plain
        Whether they are the whole round, so that a reply counts as soon as it arrives.
    moment
        The share of the run that is over when they are answered.
    missing
        How many have had neither a reply nor an error in time.
    """

    round: FleetRound
    is_plain: bool
    moment: float
    missing: int
    slowest_seconds: float = 0.0


@dataclass(frozen=True)
class _Sent:
    """A message that awaits its reply."""

    exchange: _Exchange
    node: int
    size: int


class FleetGrid(ForwardingGrid):
    """Passes messages on to another grid, and charges each to the device of its client.

    `Fleet.grid` makes one. Its clock starts with the first message, so use a new one for each run.
    """

    def __init__(
        self,
        grid: Grid,
        devices_for: Callable[[int], Sequence[Device]],
        deadline: float,
        server_clock: CpuClock,
        rounds: int | None,
    ) -> None:
        super().__init__(grid)
        self._devices_for = devices_for
        self._deadline = deadline
        self._exchanges: list[_Exchange] = []
        self._sent: dict[str, _Sent] = {}
        self._accounts = Accounts()
        self._planned_rounds = rounds
        self._open_round: FleetRound | None = None

        # When the strategy last asked for the nodes, and its pauses since it began to wait.
        self._listed_at: float | None = None
        self._pauses: list[float] = []

        # Whatever this thread computes between two calls of the grid is the server's own work.
        self._server_clock = server_clock
        self._server_seconds = 0.0
        self._server_resumed_at: float | None = None

    @override
    def get_node_ids(self) -> list[int]:
        """List no device that has left, as a SuperLink lists no node that is offline."""
        gone = self._accounts.gone()
        nodes = [node for node in self.behind.get_node_ids() if node not in gone]
        if gone and self._is_waiting():
            raise DropoutError(
                f"the strategy waits for more than the {len(nodes)} nodes that are still there. "
                f"{self.departures()}"
            )
        return nodes

    @override
    def get_nodes(self) -> list[Any]:
        listed = set(self.get_node_ids())
        return [node for node in self.behind.get_nodes() if node.node_id in listed]

    @override
    def push_messages(self, messages: Iterable[Message]) -> list[str]:
        messages = list(messages)
        with self._server_paused():
            ids = list(self.behind.push_messages(messages))
            self._begin_exchange(messages)
        return ids

    @override
    def pull_messages(self, message_ids: Iterable[str]) -> Iterator[Message]:
        with self._server_paused():
            replies = iter(self.behind.pull_messages(message_ids))
        while True:
            # A `LocalGrid` runs a client only when its reply is asked for.
            with self._server_paused():
                reply = next(replies, None)
                if reply is None:
                    return
                seen, _ = self._as_seen(reply)
            yield seen

    @override
    def send_and_receive(
        self, messages: Iterable[Message], *, timeout: float | None = None
    ) -> list[Message]:
        """Leave out the replies of silent devices, as Flower does when its timeout passes."""
        messages = list(messages)
        with self._server_paused():
            replies = list(self.behind.send_and_receive(messages, timeout=timeout))
            self._begin_exchange(messages)
            judged = map(self._as_seen, replies)
            return [seen for seen, loss in judged if loss not in (Loss.LATE, Loss.LEFT)]

    def report(self) -> FleetReport:
        """Return the time that the run took, who finished, and what each kind of device used."""
        with self._server_paused():
            accounts = self._accounts
            finishers = [accounts.by_node[node].client for node in accounts.finishers()]
            kinds = sorted({device.kind for device in accounts.devices})
            exchange_seconds = tuple(map(self._seconds_of, self._exchanges))
            outlasted_plan = len(accounts.work) > 1 and self._planned_rounds is None
            return FleetReport(
                seconds=sum(exchange_seconds) + self._server_seconds,
                has_answer=accounts.has_answer(),
                server_seconds=self._server_seconds,
                exchange_seconds=exchange_seconds,
                deadline=self._deadline,
                finishers=tuple(sorted(finishers)),
                kinds=tuple(map(accounts.kind_report, kinds)),
                left_at_once=outlasted_plan and bool(accounts.gone()),
            )

    def departures(self) -> str:
        """Say how many devices have left and what to do about it, or nothing if none has."""
        gone = self._accounts.gone()
        if not gone:
            return ""
        return (
            f"Of the modelled devices, {len(gone)} left. Lower leaving in devices, or simulate "
            "more nodes"
        )

    def caused_all_losses(self) -> bool:
        """Whether the round in hand lost devices to the model alone, and none to their app."""
        losses = self._open_round.all_losses() if self._open_round else {}
        return bool(losses) and Loss.FAILED not in losses.values()

    @contextmanager
    def _round(self, purpose: Purpose, asked: set[int], of: int | None) -> Iterator[set[int]]:
        self._planned_rounds = self._planned_rounds or of
        current = self._accounts.begin(purpose, asked)
        self._open_round = current
        counted: set[int] = set()
        try:
            yield counted
        except (DropoutError, RefusalError) as error:
            # To the protocol, a late device is just one more that went offline.
            advice: list[str] = []
            if isinstance(error, DropoutError):
                advice += self._accounts.advice_on_losses(current, self._deadline)
            if isinstance(error, FewWillingError | FewWillingLeftError):
                advice += self._accounts.advice_on_keepers(current)
            error.args = (". ".join([str(error), *advice]),)
            raise
        finally:
            self._open_round = None
        current.counted = counted

    def _is_waiting(self) -> bool:
        """Flower's strategies wait for nodes without a timeout, and no device comes back."""
        now = time.monotonic()
        pause = 0.0 if self._listed_at is None else now - self._listed_at
        self._listed_at = now
        if pause < _SHORTEST_PAUSE_SECONDS:
            self._pauses.clear()
            return False
        self._pauses.append(pause)
        return len(self._pauses) >= _ASKS_OF_A_WAIT and sum(self._pauses) > _SECONDS_OF_A_WAIT

    @contextmanager
    def _server_paused(self) -> Iterator[None]:
        if self._server_resumed_at is not None:
            self._server_seconds += self._server_clock() - self._server_resumed_at
        try:
            yield
        finally:
            self._server_resumed_at = self._server_clock()

    def _begin_exchange(self, messages: Sequence[Message]) -> None:
        """Note messages that were pushed already, which is when they get their ids."""
        if not messages:
            return
        self._listed_at = None
        nodes = {message.metadata.dst_node_id for message in messages}
        exchange = self._exchange_of(messages, nodes)
        exchange.round.awaited |= nodes
        self._exchanges.append(exchange)
        for message in messages:
            node = message.metadata.dst_node_id
            self._sent[message.metadata.message_id] = _Sent(exchange, node, _size_of(message))

    def _exchange_of(self, messages: Sequence[Message], nodes: set[int]) -> _Exchange:
        """Find the round that the messages belong to, and their moment in the run."""
        step = _step_of(messages[0])
        message_type = messages[0].metadata.message_type
        current = self._open_round
        is_plain = current is None
        if current is None:
            # The types of all our own messages begin alike. Outside a round they only end a run.
            if step is not None or message_type.startswith(MESSAGE_TYPE):
                return _Exchange(FleetRound("other", nodes), False, 0.0, len(messages))
            is_training = message_type.partition(".")[0] == MessageType.TRAIN
            current = self._accounts.begin("train" if is_training else "other", nodes)
        if isinstance(step, m.Unmask):
            current.keepers = set(step.dealers)

        stage = _LAST_STAGE
        if current.purpose != "other":
            stage = _STAGE_OF.get(type(step), _LAST_STAGE)
        rounds_over = len(self._accounts.work) - 1 + (stage + 1) / _STAGES
        moment = rounds_over / (self._planned_rounds or 1)
        return _Exchange(current, is_plain, moment, len(messages))

    def _as_seen(self, reply: Message) -> tuple[Message, Loss | None]:
        """Return what the server gets of a reply, and why that is no answer, if it is none."""
        sent = self._sent.pop(reply.metadata.reply_to_message_id)
        if reply.has_error():
            # This is the simulation's own failure, such as that of a Ray actor.
            self._note(sent, Loss.FAILED)
            return reply, Loss.FAILED

        reading, bare = _taken_apart(reply)
        account = self._account_of(sent.node, reading)
        loss = self._charge(account, sent, reading, _size_of(bare))
        self._note(sent, loss)
        if loss is None or loss is Loss.FAILED:
            return bare, loss
        error = Error(_NODE_UNAVAILABLE, f"the modelled device {loss.value}")
        return make_message(reply.metadata, error=error), loss

    def _note(self, sent: _Sent, loss: Loss | None) -> None:
        exchange = sent.exchange
        exchange.round.awaited.discard(sent.node)
        if loss not in (Loss.LATE, Loss.LEFT):
            exchange.missing -= 1
        if loss is not None:
            exchange.round.losses.setdefault(sent.node, loss)
        elif exchange.is_plain:
            exchange.round.counted.add(sent.node)

    def _account_of(self, node: int, reading: MeterReading) -> Account:
        accounts = self._accounts
        if not accounts.devices:
            accounts.devices = self._devices_for(reading.clients)
        if node not in accounts.by_node:
            accounts.by_node[node] = Account(reading.client, accounts.devices[reading.client])
        return accounts.by_node[node]

    def _charge(
        self, account: Account, sent: _Sent, reading: MeterReading, bytes_up: int
    ) -> Loss | None:
        """Charge a message and its reply to a device. Return why the reply is lost, if it is."""
        device = account.device
        exchange = sent.exchange
        if account.left_in is None and _leaves(device, exchange, reading):
            account.left_in = len(self._accounts.work) - 1
        if account.left_in is not None:
            return Loss.LEFT

        # The measured peak includes the reply, unless that fitted into memory freed earlier.
        memory_mb = _RESTING_MB + (sent.size + max(reading.peak_bytes, bytes_up)) / 1e6
        account.peak_memory_mb = max(account.peak_memory_mb, memory_mb)
        if memory_mb > device.profile.memory_mb:
            # The error comes once the message has arrived.
            seconds = device.link_seconds(sent.size, 0)
            exchange.slowest_seconds = max(exchange.slowest_seconds, seconds)
            return Loss.OUT_OF_MEMORY

        cpu_seconds = device.cpu_seconds(reading.cpu_seconds)
        seconds = cpu_seconds + device.link_seconds(sent.size, bytes_up)
        account.bytes_down += sent.size
        account.bytes_up += bytes_up
        account.cpu_seconds += cpu_seconds
        account.slowest_reply_seconds = max(account.slowest_reply_seconds, seconds)
        exchange.slowest_seconds = max(exchange.slowest_seconds, seconds)
        if seconds > self._deadline:
            return Loss.LATE
        return Loss.FAILED if reading.error else None

    def _seconds_of(self, exchange: _Exchange) -> float:
        if exchange.missing:
            return self._deadline
        return min(exchange.slowest_seconds, self._deadline)


def fleet_behind(grid: Grid) -> FleetGrid | None:
    """Return the fleet through which a grid reaches its nodes, if there is one."""
    while isinstance(grid, ForwardingGrid):
        if isinstance(grid, FleetGrid):
            return grid
        grid = grid.behind
    return None


def fleet_round(
    grid: Grid, purpose: Purpose, asked: Iterable[int], *, of: int | None = None
) -> AbstractContextManager[set[int]]:
    """Tell a fleet that the block's exchanges are one round. On any other grid, do nothing.

    The block adds the nodes whose values counted to the set that it is given. If it raises, none
    did, and the error gains the fleet's reasons. `of` is the number of rounds in the run, where
    that is known.
    """
    fleet = fleet_behind(grid)
    if fleet is None:
        return nullcontext(set())
    return fleet._round(purpose, set(asked), of)


def _taken_apart(reply: Message) -> tuple[MeterReading, Message]:
    """Return a reply's reading, and the reply as the client's own app made it."""
    records = dict(reply.content)
    record = records.pop(_READING_RECORD, None)
    packed = None if record is None else record.get("reading")
    if not isinstance(packed, bytes):
        raise InputError(
            "a fleet needs simulated nodes that run fleet.client_app(app), and a node that replied "
            "is real or runs another app"
        )
    reading = msgspec.msgpack.decode(packed, type=MeterReading)
    if reading.error:
        return reading, make_message(reply.metadata, error=Error(*reading.error))
    return reading, make_message(reply.metadata, RecordDict(records))


def _step_of(message: Message) -> m.Instruction | None:
    if not is_ours(message.content):
        return None
    return codec.decode(m.INSTRUCTIONS, unpack(message.content).step)


def _leaves(device: Device, exchange: _Exchange, reading: MeterReading) -> bool:
    """The settings `dropout` and `flaky` make a client leave too, by a SuperLink's error."""
    if reading.error and reading.error[0] == _NODE_UNAVAILABLE:
        return True
    return device.leaves_at is not None and device.leaves_at < exchange.moment


def _size_of(message: Message) -> int:
    return int(message_to_proto(message).ByteSize())
