"""The time at the SuperLink, so that a member's own clock need not be right.

Flower 1.42 accepts a signed request only from a clock that is under 5 s fast and 305 s slow. Every
response has a `Date` header, which TLS shows to come from the SuperLink. So a member notes how far
its own clock is from that, and signs in the SuperLink's time.

The header is in whole seconds, and a second or two old when it arrives. The estimate is therefore a
little behind and never ahead, which is the side on which Flower leaves room.

This time is only for what the SuperLink itself checks. An approval ends by the site's own clock,
since a coordinator must not be able to prolong one. And it is followed only within a day of the
member's own: a node's signature covers nothing but the time, so whoever got one for a later time
could use it then.
"""

import secrets
import ssl
import time
from base64 import b64encode
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime
from functools import cache
from http import HTTPStatus
from typing import Any

import httpx

from fedchi2_flwr.federation.certificates import Lifetime
from fedchi2_flwr.federation.roster import Roster
from fedchi2_flwr.flower import internals as flower

# Two estimates can differ by this much without either clock having changed.
_JITTER_SECONDS = 3
_LARGEST_ERROR_SECONDS = 86400
_NONCE_BYTES = 16
_UNITS = (("days", 86400), ("hours", 3600), ("minutes", 60))


class LinkClock:
    """One SuperLink's clock. Until it has answered, this is the machine's own."""

    def __init__(self) -> None:
        # The seconds by which this machine's clock is fast. They are negative if it is slow.
        self.error = 0.0
        # The certificate that vouched for the time, in DER.
        self.certificate: bytes | None = None

    def now(self) -> float:
        """Return the SuperLink's time in seconds since 1970, unless that is too far off."""
        return time.time() - (0 if self.is_too_far_off else self.error)

    @property
    def is_too_far_off(self) -> bool:
        """Whether the two clocks differ by more than a member makes up for."""
        return abs(self.error) > _LARGEST_ERROR_SECONDS

    def learn(self, response: httpx.Response) -> None:
        """Set this clock by a response of the SuperLink."""
        self.certificate = certificate_of(response) or self.certificate
        try:
            sent = parsedate_to_datetime(response.headers["date"]).timestamp()
        except (KeyError, ValueError, OverflowError):
            return
        self.error = time.time() - sent


@cache
def clock_at(address: str) -> LinkClock:
    """Return the clock that all of this process's connections to an address share."""
    return LinkClock()


def certificate_of(response: httpx.Response) -> bytes | None:
    """Return the certificate of the server that sent a response, in DER."""
    stream = response.extensions.get("network_stream")
    tls = stream.get_extra_info("ssl_object") if stream else None
    certificate: bytes | None = tls.getpeercert(True) if tls else None
    return certificate


def served_lifetime(roster: Roster) -> Lifetime | None:
    """Return how long the SuperLink's certificate lasts, if this process has heard from it."""
    clock = clock_at(roster.address)
    if clock.certificate is None:
        return None
    server = ssl.DER_cert_to_PEM_cert(clock.certificate).encode()
    return Lifetime.of(server, roster.authority.encode(), datetime.fromtimestamp(clock.now(), UTC))


def error_in_words(seconds: float) -> str:
    """Describe a clock's error, as in "10 minutes slow"."""
    direction = "fast" if seconds > 0 else "slow"
    for unit, length in _UNITS:
        if abs(seconds) >= 2 * length:
            return f"{round(abs(seconds) / length)} {unit} {direction}"
    return f"{round(abs(seconds))} seconds {direction}"


class AnalystSigner:
    """Given to `superlink_client.client`, this proves the SuperLink's secret when a task is taken.

    It has the fields of Flower's `SuperExecAuthHttpInterceptor`, whose package imports FastAPI, and
    so would keep each question waiting.
    """

    def __init__(self, secret: bytes) -> None:
        self._auth_secret = flower.derive_auth_secret(secret)
        self._protected_methods = {"/flwr.proto.Runtime/AcquireTask"}


def in_superlink_time(interceptor: Any, clock: LinkClock) -> Any:
    """Replace an interceptor that signs the time by one that signs `clock`'s.

    Flower 1.42's own read the machine's clock, and take no other. Any other interceptor is kept.
    """
    # They are known by their fields, since naming Flower's classes would import FastAPI.
    if hasattr(interceptor, "_auth_secret"):
        return _TimeSigner(interceptor, _analyst_headers, clock)
    if hasattr(interceptor, "_private_key"):
        return _TimeSigner(interceptor, _node_headers, clock)
    return interceptor


class _TimeSigner:
    """Signs each request, and once more if its refusal shows that the time in it was wrong."""

    def __init__(
        self, signer: Any, headers: Callable[[Any, Any, float], dict[str, str]], clock: LinkClock
    ) -> None:
        self._signer = signer
        self._headers = headers
        self._clock = clock

    def intercept(self, context: Any, call_next: Callable[[Any], httpx.Response]) -> httpx.Response:
        assumed_error = self._clock.error
        response = self._send(context, call_next)
        was_wrong = abs(self._clock.error - assumed_error) > _JITTER_SECONDS
        if response.status_code == HTTPStatus.UNAUTHORIZED and was_wrong:
            # The SuperLink did nothing with the refused request, so it is safe to repeat.
            return self._send(context, call_next)
        return response

    def _send(self, context: Any, call_next: Callable[[Any], httpx.Response]) -> httpx.Response:
        context.request.headers.update(self._headers(self._signer, context, self._clock.now()))
        return call_next(context)


def _node_headers(signer: Any, context: Any, now: float) -> dict[str, str]:
    timestamp = datetime.fromtimestamp(now, UTC).isoformat()
    signature = flower.sign_message(signer._private_key, timestamp.encode())
    return {
        flower.FLEET_HTTP_PUBLIC_KEY_HEADER: b64encode(signer._public_key_bytes).decode(),
        flower.TIMESTAMP_HEADER: timestamp,
        flower.FLEET_HTTP_SIGNATURE_HEADER: b64encode(signature).decode(),
    }


def _analyst_headers(signer: Any, context: Any, now: float) -> dict[str, str]:
    if context.rpc_method not in signer._protected_methods:
        return {}
    timestamp = int(now)
    nonce = secrets.token_hex(_NONCE_BYTES)
    body_hash = flower.compute_request_body_sha256(context.message)
    signature = flower.compute_superexec_signature(
        auth_secret=signer._auth_secret,
        method=context.rpc_method,
        timestamp=timestamp,
        nonce=nonce,
        body_sha256=body_hash,
    )
    return {
        flower.SUPEREXEC_AUTH_TIMESTAMP_HEADER: str(timestamp),
        flower.SUPEREXEC_AUTH_NONCE_HEADER: nonce,
        flower.SUPEREXEC_AUTH_BODY_SHA256_HEADER: body_hash,
        flower.SUPEREXEC_AUTH_SIGNATURE_HEADER: signature,
    }
