"""The server workflow: drives the secure sum's state machine over a Flower grid."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

import msgspec
import numpy as np
from flwr.app import RecordDict
from flwr.serverapp import Grid
from msgspec import Meta
from numpy.typing import NDArray

from fedchi2_flwr.errors import DropoutError, InputError, RefusalError
from fedchi2_flwr.flower import courier
from fedchi2_flwr.flower.envelope import MESSAGE_TYPE, Envelope
from fedchi2_flwr.limits import MIN_CLIENTS
from fedchi2_flwr.protocol.rounds.base import CustomSum, Request, Total
from fedchi2_flwr.protocol.study import parse
from fedchi2_flwr.secagg import fixedpoint, sealing
from fedchi2_flwr.secagg import messages as m
from fedchi2_flwr.secagg.graph import Quorum, Sharing
from fedchi2_flwr.secagg.server import Exchange, Server, TooFewKeepersError
from fedchi2_flwr.text import printable

_ATTEMPTS = 5


class Federation(msgspec.Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """Who takes part, and what the secure sum must withstand."""

    clients: Annotated[int, Meta(ge=1)] | None = None
    min_clients: Annotated[int, Meta(ge=MIN_CLIENTS)] = MIN_CLIENTS
    max_dropout: Annotated[float, Meta(ge=0, lt=0.5)] = 1 / 3
    colluding: Annotated[float, Meta(ge=0, le=1 / 3)] = 0.05
    keepers: tuple[Annotated[int, Meta(ge=0)], ...] = ()
    allow_refusals: bool = False
    timeout: Annotated[float, Meta(gt=0, le=86_400)] = 120.0
    # Replaces the safe graph by (degree, threshold). Only for comparisons with other software.
    unsafe_sharing: tuple[Annotated[int, Meta(ge=2)], Annotated[int, Meta(ge=2)]] | None = None

    def __post_init__(self) -> None:
        count = len(set(self.keepers))
        if self.keepers and not sealing.MIN_KEEPERS <= count <= sealing.MAX_KEEPERS:
            raise InputError("keepers must name three to five different clients")

    def quorum(self, started: int) -> Quorum:
        return Quorum.of(started, self.max_dropout, self.colluding, self.min_clients)


@dataclass(frozen=True)
class Progress:
    exchange: int
    stage: str
    replies: int
    asked: int


@dataclass(frozen=True, eq=False)
class SecureSum:
    """An exact sum, and the ids of the nodes whose values are in it."""

    values: NDArray[np.int64] = field(repr=False)
    clients: tuple[int, ...]


class SecureSumWorkflow:
    """Exact sums of whole numbers, of which the server sees only the total.

    Parameters
    ----------
    progress
        Called with an object that has `exchange`, `stage`, `replies` and `asked`.
    **federation
        `clients` (how many nodes to wait for), `min_clients`, `max_dropout`, `colluding`,
        `keepers`, `allow_refusals` and `timeout` (seconds per exchange).
    """

    def __init__(
        self, *, progress: Callable[[Progress], None] | None = None, **federation: Any
    ) -> None:
        self.federation = parse(Federation, federation)
        self.progress = progress

    def sum(
        self,
        grid: Grid,
        message_type: str,
        *,
        length: int,
        bound: int,
        content: RecordDict | None = None,
        nodes: Sequence[int] | None = None,
    ) -> SecureSum:
        """Add up what each node's handler for `message_type` passes to `contribute`.

        Each node gives `length` whole numbers of magnitude up to `bound`. The handler is sent
        `content`. The sum is exact: a value past the bound is refused, never clipped. All nodes
        take part, unless `nodes` lists some.
        """
        request = parse(CustomSum, {"length": length, "bound": bound})
        nodes = self.wait_for_nodes(grid) if nodes is None else nodes
        fixedpoint.check_integer_bound(request.bound, len(nodes))
        session = Session(self, grid, nodes, sums=1, message_type=message_type)
        total = session.run(request, content)
        return SecureSum(total.plain, tuple(sorted(session.included)))

    def wait_for_nodes(self, grid: Grid) -> list[int]:
        return courier.wait_for_nodes(grid, self.federation.clients, self.federation.timeout)


class Session:
    """Up to `sums` sums over one set of nodes, whose keys are all set up at the start."""

    def __init__(
        self,
        workflow: SecureSumWorkflow,
        grid: Grid,
        nodes: Iterable[int],
        *,
        sums: int,
        message_type: str = MESSAGE_TYPE,
    ) -> None:
        self.federation, self._progress = workflow.federation, workflow.progress
        self._grid, self._message_type, self._sums = grid, message_type, sums
        self.nodes = frozenset(nodes)
        self.quorum = self.federation.quorum(len(self.nodes))
        self.exchanges = self.bytes_up = self.bytes_down = 0
        self.rounds = 0
        self.refusals: dict[int, str] = {}
        self._server: Server | None = None
        self._errors = self._silent = 0

    @property
    def included(self) -> set[int]:
        return self._server.included if self._server else set()

    def latecomers(self) -> int:
        return len(set(self._grid.get_node_ids()) - self.nodes)

    def run(self, request: Request, content: RecordDict | None = None) -> Total:
        """Run one round. It is repeated with fresh keys only while nothing has been unmasked."""
        request.checked_layout()
        self.rounds += 1
        encoded = m.encode(request)
        try:
            server = self._server or self._set_up(self.nodes, self._sums, encoded)
            for _ in range(_ATTEMPTS):
                self._exchange(server.collect(request.layout()), encoded, content)
                try:
                    self._exchange(server.unmask())
                except TooFewKeepersError:
                    server = self._set_up(server.live, server.sums_left + 1, encoded)
                else:
                    return self._open(server, request)
            raise DropoutError(f"too few keepers stayed in each of {_ATTEMPTS} attempts")
        except DropoutError as error:
            raise DropoutError(f"{error}{self._why()}") from None

    def _set_up(self, nodes: Iterable[int], sums: int, request: bytes) -> Server:
        federation = self.federation
        self._server = server = Server(
            nodes,
            self.quorum,
            sums=sums,
            run_id=self._grid.run.run_id,
            keepers=federation.keepers if self._message_type == MESSAGE_TYPE else None,
            sharing=federation.unsafe_sharing and Sharing(*federation.unsafe_sharing),
        )
        self._exchange(server.setup(), request)
        self._exchange(server.share())
        return server

    def _open(self, server: Server, request: Request) -> Total:
        total = server.total()
        plain = total.plain.view(np.int64)
        squares, keepers = np.empty(0, object), 0
        if total.layout.sealed:
            outputs = request.form(plain).outputs
            self._exchange(server.square())
            squares, keepers = server.open(outputs), len(server.keepers)
        return Total(plain, total.sealed, squares, len(server.included), keepers)

    def _exchange(
        self, exchange: Exchange, request: bytes = b"", content: RecordDict | None = None
    ) -> None:
        self.exchanges += 1
        asked, replies = len(exchange.messages), 0
        contents = {
            node: self._pack(step, request, content) for node, step in exchange.messages.items()
        }
        self._report(exchange.name, 0, asked)
        timeout = self.federation.timeout
        for node, message in courier.deliver(self._grid, contents, self._message_type, timeout):
            replies += 1
            if message.has_error():
                self._errors += 1
            else:
                self._receive(exchange, node, Envelope.unpack(message.content))
            self._report(exchange.name, replies, asked)
        self._silent += asked - replies
        if self.refusals and not self.federation.allow_refusals:
            raise RefusalError(self.describe_refusals())

    def _pack(self, step: m.Instruction, request: bytes, content: RecordDict | None) -> RecordDict:
        envelope = Envelope(m.encode(step), request)
        self.bytes_down += len(envelope)
        packed = envelope.pack()
        packed.update(content or {})
        return packed

    def _receive(self, exchange: Exchange, node: int, envelope: Envelope) -> None:
        self.bytes_up += len(envelope)
        reply = m.decode(m.REPLIES, envelope.step)
        if isinstance(reply, m.Refused):
            self.refusals[node] = printable(reply.reason)
        else:
            exchange.receive(node, reply)

    def describe_refusals(self) -> str:
        by_reason: dict[str, list[int]] = {}
        for node, reason in sorted(self.refusals.items()):
            by_reason.setdefault(reason, []).append(node)
        return "; ".join(
            f"{f'node {nodes[0]}' if len(nodes) == 1 else f'{len(nodes)} nodes'} refused: {reason}"
            for reason, nodes in list(by_reason.items())[:3]
        )

    def _why(self) -> str:
        causes = [self.describe_refusals()] if self.refusals else []
        if self._silent:
            causes.append(f"{self._silent} did not reply within {self.federation.timeout:g} s")
        if self._errors:
            hint = "; does the ClientApp have secure_sum_mod?" if self.exchanges == 1 else ""
            causes.append(f"{self._errors} failed or went offline{hint}")
        return f" ({'; '.join(causes)})" if causes else ""

    def _report(self, stage: str, replies: int, asked: int) -> None:
        if self._progress:
            self._progress(Progress(self.exchanges, stage, replies, asked))
