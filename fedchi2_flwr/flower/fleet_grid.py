"""The server's side of a simulated fleet: a grid that keeps the clock and withholds late replies.

Theory of operation
-------------------
Every virtual client answers at once, and its reply carries a reading of the CPU and memory that it
used. The grid takes the reading off, and works out when the client's device would have replied:

    latency + bytes down / bandwidth + CPU × slowdown + bytes up / bandwidth

The messages that are pushed together make one exchange, and all start at the same moment. The
exchange lasts as long as its slowest reply. If any reply is missing it lasts until the deadline,
since a server cannot tell a device that has left from one that is slow.

The strategy never sees a reply that was late, or whose device left or ran out of memory. Where it
polls for replies, it gets an error in that place, as it does from a SuperLink for a node that is
gone. So it takes its real path for dropouts, and nothing waits on the real clock.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from enum import Enum
from statistics import median

import msgspec
from flwr.app import ConfigRecord, Error, Message, RecordDict
from flwr.serverapp import Grid
from typing_extensions import override

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.flower.envelope import is_ours, unpack
from fedchi2_flwr.flower.forwarding_grid import ForwardingGrid
from fedchi2_flwr.flower.internals import make_message, message_to_proto
from fedchi2_flwr.results.fleet_report import FleetReport, KindReport
from fedchi2_flwr.secagg.sealing import MIN_KEEPERS
from fedchi2_flwr.simulation.devices import Device
from fedchi2_flwr.simulation.metering import CpuClock
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire import messages as m

_READING_RECORD = "fedchi2.meter"
# Python with Flower and the client loaded, as the benchmark `phone` measures it, rounded up.
_RESTING_MB = 80
# Flower's `ErrorCode.NODE_UNAVAILABLE`.
_NODE_UNAVAILABLE = 5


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


class _Loss(Enum):
    """Why the server got no answer."""

    LATE = "missed the deadline"
    LEFT = "left"
    OUT_OF_MEMORY = "ran out of memory"
    FAILED = "failed"


@dataclass
class _Account:
    """What one device has used so far, and why its latest answer is missing, if it is."""

    client: int
    device: Device
    bytes_up: int = 0
    bytes_down: int = 0
    cpu_seconds: float = 0.0
    slowest_reply_seconds: float = 0.0
    peak_memory_mb: float = 0.0
    loss: _Loss | None = None


@dataclass
class _Exchange:
    """Messages that were pushed together. `step` is the first, if they belong to a secure sum."""

    step: m.Instruction | None
    asked: list[int] = field(default_factory=list)
    answered: list[int] = field(default_factory=list)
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
    ) -> None:
        super().__init__(grid)
        self._devices_for = devices_for
        self._deadline = deadline
        self._exchanges: list[_Exchange] = []
        self._sent: dict[str, _Sent] = {}
        # By node id. Under `flwr run` those are random, and only a reply says which client it is.
        self._accounts: dict[int, _Account] = {}
        self._devices: Sequence[Device] = ()

        # Whatever this thread computes between two calls of the grid is the server's own work.
        self._server_clock = server_clock
        self._server_seconds = 0.0
        self._server_resumed_at: float | None = None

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
            return [seen for seen, loss in judged if loss not in (_Loss.LATE, _Loss.LEFT)]

    def report(self) -> FleetReport:
        """Return the time to the answer, who finished, and what each kind of device used."""
        with self._server_paused():
            finishers, keepers = self._finishers_and_keepers()
            kinds = sorted({device.kind for device in self._devices})
            exchange_seconds = tuple(map(self._seconds_of, self._exchanges))
            return FleetReport(
                seconds=sum(exchange_seconds) + self._server_seconds,
                server_seconds=self._server_seconds,
                exchange_seconds=exchange_seconds,
                deadline=self._deadline,
                finishers=tuple(sorted(self._accounts[node].client for node in finishers)),
                kinds=tuple(self._kind_report(kind, finishers, keepers) for kind in kinds),
            )

    def explanations(self) -> Iterator[str]:
        """Say what about the fleet may have stopped a run, and which setting changes that."""
        accounts = self._accounts.values()
        losses = Counter(account.loss for account in accounts)
        if causes := [f"{losses[loss]} {loss.value}" for loss in _Loss if losses[loss]]:
            yield f"Of the modelled devices, {', '.join(causes)}"
        if losses[_Loss.LATE]:
            slowest = max(account.slowest_reply_seconds for account in accounts)
            yield (
                f"Raise deadline, which is {self._deadline:g} s: the slowest reply so far took "
                f"{slowest:.3g} s"
            )
        present = [account.device for account in accounts if account.loss is None]
        declining = [device.kind for device in present if not device.profile.keeper]
        if declining and len(present) - len(declining) < MIN_KEEPERS:
            yield f"In a fleet, devices says who is willing, as in '{declining[0]}: keeper=true'"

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
        exchange = _Exchange(_step_of(messages[0]))
        self._exchanges.append(exchange)
        for message in messages:
            node = message.metadata.dst_node_id
            exchange.asked.append(node)
            self._sent[message.metadata.message_id] = _Sent(exchange, node, _size_of(message))

    def _as_seen(self, reply: Message) -> tuple[Message, _Loss | None]:
        """Return what the server gets of a reply, and why that is no answer, if it is none."""
        sent = self._sent.pop(reply.metadata.reply_to_message_id)
        if reply.has_error():
            # This is the simulation's own failure, such as that of a Ray actor.
            if sent.node in self._accounts:
                self._accounts[sent.node].loss = _Loss.FAILED
            return reply, _Loss.FAILED

        reading, bare = _taken_apart(reply)
        account = self._account_of(sent.node, reading)
        account.loss = self._charge(account, sent, reading, _size_of(bare))
        if account.loss is None:
            sent.exchange.answered.append(sent.node)
        if account.loss is None or account.loss is _Loss.FAILED:
            return bare, account.loss
        error = Error(_NODE_UNAVAILABLE, f"the modelled device {account.loss.value}")
        return make_message(reply.metadata, error=error), account.loss

    def _account_of(self, node: int, reading: MeterReading) -> _Account:
        if not self._devices:
            self._devices = self._devices_for(reading.clients)
        if node not in self._accounts:
            self._accounts[node] = _Account(reading.client, self._devices[reading.client])
        return self._accounts[node]

    def _charge(
        self, account: _Account, sent: _Sent, reading: MeterReading, bytes_up: int
    ) -> _Loss | None:
        """Charge a message and its reply to a device. Return why the reply is lost, if it is."""
        device = account.device
        if account.loss is _Loss.LEFT or _leaves_now(device, sent.exchange.step):
            return _Loss.LEFT

        # The measured peak includes the reply, unless that fitted into memory freed earlier.
        memory_mb = _RESTING_MB + (sent.size + max(reading.peak_bytes, bytes_up)) / 1e6
        account.peak_memory_mb = max(account.peak_memory_mb, memory_mb)
        if memory_mb > device.profile.memory_mb:
            return _Loss.OUT_OF_MEMORY

        cpu_seconds = device.cpu_seconds(reading.cpu_seconds)
        seconds = cpu_seconds + device.link_seconds(sent.size, bytes_up)
        account.bytes_down += sent.size
        account.bytes_up += bytes_up
        account.cpu_seconds += cpu_seconds
        account.slowest_reply_seconds = max(account.slowest_reply_seconds, seconds)
        sent.exchange.slowest_seconds = max(sent.exchange.slowest_seconds, seconds)
        if reading.error:
            return _Loss.FAILED
        return _Loss.LATE if seconds > self._deadline else None

    def _seconds_of(self, exchange: _Exchange) -> float:
        is_complete = len(exchange.answered) == len(exchange.asked)
        return exchange.slowest_seconds if is_complete else self._deadline

    def _finishers_and_keepers(self) -> tuple[set[int], set[int]]:
        """Return the nodes of the last secure sum or plain round.

        A secure sum holds the values of exactly those who are asked to unmask it, whether or not
        they then reply.
        """
        for exchange in reversed(self._exchanges):
            if exchange.step is None:
                return set(exchange.answered), set()
            if isinstance(exchange.step, m.Unmask):
                return set(exchange.asked), set(exchange.step.dealers)
        return set(), set()

    def _kind_report(self, kind: str, finishers: set[int], keepers: set[int]) -> KindReport:
        accounts = {node: each for node, each in self._accounts.items() if each.device.kind == kind}
        finished = [each for node, each in accounts.items() if node in finishers]
        losses = Counter(each.loss for node, each in accounts.items() if node not in finishers)
        return KindReport(
            kind=kind,
            devices=sum(device.kind == kind for device in self._devices),
            finished=len(finished),
            late=losses[_Loss.LATE],
            left=losses[_Loss.LEFT],
            out_of_memory=losses[_Loss.OUT_OF_MEMORY],
            failed=losses[_Loss.FAILED],
            keepers=len(keepers & accounts.keys()),
            bytes_up=_median([each.bytes_up for each in finished]),
            bytes_down=_median([each.bytes_down for each in finished]),
            cpu_seconds=_median([each.cpu_seconds for each in finished]),
            slowest_reply_seconds=max(
                (each.slowest_reply_seconds for each in accounts.values()), default=0.0
            ),
            peak_memory_mb=max((each.peak_memory_mb for each in accounts.values()), default=0.0),
        )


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


def _leaves_now(device: Device, step: m.Instruction | None) -> bool:
    """A plain round has only one stage, so a device that leaves at all leaves there."""
    if step is None:
        return device.leaves_at is not None
    return device.leaves_at == type(step).__name__


def _size_of(message: Message) -> int:
    return int(message_to_proto(message).ByteSize())


def _median(values: Sequence[float]) -> float | None:
    return float(median(values)) if values else None
