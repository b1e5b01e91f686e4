"""Talking to a SuperLink: an HTTP client for it, and the errors that its requests end in."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from http import HTTPStatus
from typing import Any, TypeVar

import httpx

from fedchi2_flwr.errors import ProtocolError
from fedchi2_flwr.federation.roster import Roster, host_and_port
from fedchi2_flwr.flower import internals as flower
from fedchi2_flwr.flower.link import link_clock, route
from fedchi2_flwr.flower.link.obstacles import obstacle_of, obstacle_of_clock
from fedchi2_flwr.flower.link.pieces import LARGEST_PIECE

HEARTBEAT_SECONDS = 10
# What a response may have for each piece, on top of the piece itself.
_FRAMING_BYTES = 2**20
_CHARACTERS_QUOTED = 200
# Among other causes, a SuperLink gives these answers when it does not know a key or a node.
_NOT_RECOGNISED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.PRECONDITION_FAILED)
# A server that is bound to all of a machine's addresses is reached there on loopback.
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}

HttpClient = TypeVar("HttpClient", bound="flower.ProtobufClient")


class LinkError(ProtocolError):
    """The SuperLink cannot be reached, or turned a request down."""


class TurnedDownError(LinkError):
    """The network works, and a key, a password or a certificate was not accepted."""


def client(
    kind: type[HttpClient],
    roster: Roster,
    *interceptors: Any,
    bound: str | None = None,
    pieces: int = 1,
) -> HttpClient:
    """Make one of Flower's HTTP clients, which trusts the federation's authority alone.

    `bound` is the address at which the SuperLink listens. It is for the coordinator, whose own
    machine may not know the SuperLink by the public name in its certificate. A response may be as
    long as `pieces` pieces of a message.

    An interceptor that signs the time is made to sign the SuperLink's.
    """
    tls = roster.tls()
    address = roster.address
    if bound:
        host, port = host_and_port(bound)
        address = f"{_LOOPBACK_FOR[host]}:{port}" if host in _LOOPBACK_FOR else bound
        tls.check_hostname = False
    proxy = None if bound else route.proxy_for(address)
    clock = link_clock.clock_at(roster.address)
    timely = [link_clock.in_superlink_time(interceptor, clock) for interceptor in interceptors]
    http = route.http_client(tls, proxy)
    http.headers["accept-encoding"] = "identity"
    limit_size = partial(_limit_size, pieces * (LARGEST_PIECE + _FRAMING_BYTES))
    http.event_hooks = {"response": [clock.learn, limit_size]}
    return _assembled(kind, f"https://{address}", timely, http)


def beside(other: "flower.ProtobufClient", kind: type[HttpClient]) -> HttpClient:
    """Make a client for another API on the same connections, which saves their handshakes."""
    return _assembled(kind, other._base_url, [], other._client)


def _assembled(
    kind: type[HttpClient], url: str, interceptors: list[Any], http: httpx.Client
) -> HttpClient:
    # Flower 1.42's constructor takes no settings for its connections. It would follow redirects,
    # and quote a malformed proxy variable with its password. So its four fields are set here.
    flower_client = kind.__new__(kind)
    flower_client._base_url = url
    flower_client._interceptors = tuple(interceptors)
    flower_client._retry_invoker = None
    flower_client._client = http
    return flower_client


def superlink_now(roster: Roster) -> float:
    """Return the time by the SuperLink's clock, against which it checks a message's age."""
    return link_clock.clock_at(roster.address).now()


@contextmanager
def talking_to(roster: Roster) -> Iterator[None]:
    """Turn a failed request within the block into a `LinkError` that names the SuperLink."""
    try:
        yield
    except httpx.HTTPStatusError as error:
        status = error.response.status_code
        answer = f"{status} {error.response.text[:_CHARACTERS_QUOTED]}"
        clock = link_clock.clock_at(roster.address)
        if status == HTTPStatus.UNAUTHORIZED and clock.is_too_far_off:
            answer = f"{status}, as {obstacle_of_clock(clock)}"
        elif status in _NOT_RECOGNISED:
            answer += ". It may be restarting, or have a federation file without these keys"
        kind = TurnedDownError if error.response.is_client_error else LinkError
        raise kind(f"the SuperLink at {roster.address} answered {answer}") from None
    except httpx.HTTPError as error:
        obstacle = obstacle_of(error, roster, route.proxy_for(roster.address))
        # A proxy's error begins with its status, and one in the 400s is a refusal.
        proxy_refused = isinstance(error, httpx.ProxyError) and str(error).startswith("4")
        is_lasting = proxy_refused or obstacle.step in ("certificate", "clock")
        kind = TurnedDownError if is_lasting else LinkError
        raise kind(f"cannot reach the SuperLink at {roster.address}: {obstacle}") from None


def _limit_size(most_bytes: int, response: httpx.Response) -> None:
    """Have a response fail as it grows too long, so that no sender can fill the memory."""
    if "content-encoding" in response.headers:
        # A SuperLink compresses nothing, and a few compressed bytes can stand for very many.
        raise httpx.DecodingError("a response is compressed")
    assert isinstance(response.stream, httpx.SyncByteStream)
    response.stream = _LimitedStream(response.stream, most_bytes)


class _LimitedStream(httpx.SyncByteStream):
    def __init__(self, stream: httpx.SyncByteStream, most_bytes: int) -> None:
        self._stream = stream
        self._most_bytes = most_bytes

    def __iter__(self) -> Iterator[bytes]:
        size = 0
        for data in self._stream:
            size += len(data)
            if size > self._most_bytes:
                raise httpx.ReadError("a response is too long")
            yield data

    def close(self) -> None:
        self._stream.close()
