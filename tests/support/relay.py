"""A relay on loopback that stands in for a real network, for the tests and the benchmarks.

Give `federation init` the relay's address, and `federation serve --listen` the target's.
"""

import asyncio
import re
import socket
import ssl
import struct
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Self

_HOST = "127.0.0.1"
_READ_BYTES = 2**16
_REQUEST_LINE = re.compile(rb"POST /v1/(\S+) HTTP/1.1\r\n")
_EMPTY_BODY = b"content-length: 0\r\n"


@dataclass
class Loss:
    """The loss of one HTTP request or of its response, with the connection that carried it.

    `call` is the end of the request's path, such as "fleet/pull-messages". The first `after` such
    calls pass. A `silent` connection is not reset, but carries nothing any more.
    """

    call: str
    part: Literal["request", "response"]
    after: int = 0
    silent: bool = False
    happened: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class _Connection:
    ends: tuple[asyncio.StreamWriter, asyncio.StreamWriter]
    # The call whose response comes next.
    call: str = ""
    is_dead: bool = False

    def reset(self) -> None:
        self.is_dead = True
        for end in self.ends:
            # With no time to linger, closing sends RST.
            with suppress(OSError, AttributeError):
                linger = struct.pack("ii", 1, 0)
                end.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            end.transport.abort()


class Relay:
    """Carries connections to `target_port`, from `with` to its end. Settings apply at once.

    Attributes
    ----------
    delay
        Seconds each way. A new connection also waits one round trip, as for TCP's handshake.
    bytes_per_second
        What each connection carries each way, or None for no limit.
    calls
        How many requests of each kind have come, once the relay can read them.
    """

    def __init__(self, target_port: int, delay: float = 0.0) -> None:
        self.delay = delay
        self.bytes_per_second: float | None = None
        self.calls: Counter[str] = Counter()
        self.bytes_carried = 0
        self.connections_reset = 0
        self._target_port = target_port
        self._listener = socket.create_server((_HOST, 0))
        self.address = f"{_HOST}:{self._listener.getsockname()[1]}"
        self._as_server: ssl.SSLContext | None = None
        self._as_client: ssl.SSLContext | None = None
        self._losses: list[Loss] = []
        self._connections: set[_Connection] = set()
        self._loop = asyncio.new_event_loop()
        self._finished = asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)

    def read_requests(self, hub: Path) -> None:
        """End TLS here, with the test's own coordinator's key. Call this before `with`."""
        self._as_server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._as_server.load_cert_chain(hub / "server.pem", hub / "server.key")
        self._as_client = ssl.create_default_context(cafile=hub / "authority.pem")

    def lose(self, loss: Loss) -> Loss:
        """Arrange a loss. It needs `read_requests`."""
        self._losses.append(loss)
        return loss

    def reset(self, after: float = 0.0) -> None:
        """Reset every connection in so many seconds, with whatever is then on its way."""
        self._loop.call_soon_threadsafe(self._loop.call_later, after, self._reset_all)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._loop.call_soon_threadsafe(self._finished.set)
        self._thread.join()

    def _run(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._listen())

    async def _listen(self) -> None:
        server = await asyncio.start_server(self._connect, sock=self._listener, ssl=self._as_server)
        await self._finished.wait()
        server.close()
        self._reset_all()

    def _reset_all(self) -> None:
        for connection in self._connections:
            connection.reset()
            self.connections_reset += 1

    async def _connect(
        self, from_client: asyncio.StreamReader, to_client: asyncio.StreamWriter
    ) -> None:
        try:
            # Otherwise a response's body would wait 40 ms for its head to be acknowledged.
            to_client.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            await asyncio.sleep(2 * self.delay)
            from_server, to_server = await asyncio.open_connection(
                _HOST, self._target_port, ssl=self._as_client
            )
        except (OSError, asyncio.CancelledError):
            to_client.transport.abort()
            return
        connection = _Connection((to_client, to_server))
        self._connections.add(connection)
        with suppress(asyncio.CancelledError):
            await asyncio.gather(
                self._carry(connection, "request", from_client, to_server),
                self._carry(connection, "response", from_server, to_client),
            )
        self._connections.remove(connection)
        connection.reset()

    async def _carry(
        self,
        connection: _Connection,
        part: str,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
    ) -> None:
        on_the_way: asyncio.Queue[tuple[float, bytes]] = asyncio.Queue()
        arriving = asyncio.create_task(self._hand_over(connection, on_the_way, writer))
        with suppress(OSError):
            while data := await reader.read(self._read_size()):
                self._maybe_lose(connection, part, data)
                self.bytes_carried += len(data)
                if self.bytes_per_second:
                    await asyncio.sleep(len(data) / self.bytes_per_second)
                on_the_way.put_nowait((time.monotonic() + self.delay, data))
        on_the_way.put_nowait((time.monotonic() + self.delay, b""))
        await arriving

    def _read_size(self) -> int:
        """A slow link delivers a little at a time, not a lot now and then."""
        if self.bytes_per_second:
            return min(_READ_BYTES, max(1024, int(self.bytes_per_second / 10)))
        return _READ_BYTES

    async def _hand_over(
        self,
        connection: _Connection,
        on_the_way: asyncio.Queue[tuple[float, bytes]],
        writer: asyncio.StreamWriter,
    ) -> None:
        while True:
            due, data = await on_the_way.get()
            await asyncio.sleep(due - time.monotonic())
            if not data:
                break
            if not connection.is_dead and not writer.is_closing():
                writer.write(data)
        if not connection.is_dead:
            writer.close()

    def _maybe_lose(self, connection: _Connection, part: str, data: bytes) -> None:
        """Look at the start of each request and response. An empty poll is not worth losing."""
        if part == "request":
            line = _REQUEST_LINE.match(data)
            if not line:
                return
            connection.call = line[1].decode()
            self.calls[connection.call] += 1
        else:
            is_empty_poll = connection.call.endswith("pull-messages") and _EMPTY_BODY in data
            if is_empty_poll or not data.startswith(b"HTTP/1.1 "):
                return
        for loss in self._losses:
            if (loss.call, loss.part) != (connection.call, part) or loss.happened.is_set():
                continue
            if loss.after:
                loss.after -= 1
                continue
            loss.happened.set()
            connection.is_dead = True
            if not loss.silent:
                connection.reset()
