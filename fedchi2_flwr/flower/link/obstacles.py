"""Why a connection to the SuperLink failed, and what to change, in an IT desk's words."""

import socket
import ssl
from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from http import HTTPStatus
from typing import NamedTuple

import httpx

from fedchi2_flwr.federation import certificates
from fedchi2_flwr.federation.roster import Roster, host_and_port
from fedchi2_flwr.flower.link import route
from fedchi2_flwr.flower.link.link_clock import LinkClock, error_in_words
from fedchi2_flwr.flower.link.route import NamedProxy
from fedchi2_flwr.text import printable

UNTRUSTED = "the certificate that was shown is not from the federation's authority"
# OpenSSL's X509_V_ERR codes, and its X509_V_FLAG_NO_CHECK_TIME. Python has no names for them.
_NOT_YET_VALID = 9
_EXPIRED = 10
_WRONG_NAME = (62, 64)
_IGNORE_DATES = 0x200000
# A clock that is out by less than this is not the reason why a certificate has expired.
_HARMLESS_SECONDS = 3600
_PROBE_SECONDS = 10
_CHARACTERS_QUOTED = 200


class Obstacle(NamedTuple):
    """What stops a connection: the step that fails, what was seen, and what to change."""

    step: str
    cause: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.cause}. {self.remedy}"


def obstacle_of(error: Exception, roster: Roster, proxy: NamedProxy | None) -> Obstacle:
    """Explain a request that got no answer from the SuperLink."""
    if isinstance(error, httpx.ProxyError) and proxy:
        return _proxy_refusal(str(error), roster, proxy)
    for cause in _causes(error):
        if isinstance(cause, ssl.SSLCertVerificationError):
            return _bad_certificate(cause, roster, proxy)
        if isinstance(cause, socket.gaierror):
            return _unknown_name(roster, proxy)
        if isinstance(cause, ssl.SSLError) and cause.reason == "WRONG_VERSION_NUMBER":
            return _not_tls(roster, proxy)
    return _no_connection(error, roster, proxy)


def obstacle_of_clock(clock: LinkClock) -> Obstacle:
    """Explain that the SuperLink refuses a member whose clock is too far off."""
    cause = f"this machine's clock is {error_in_words(clock.error)} against the SuperLink's"
    return Obstacle("clock", cause, "Set the clock, or tell the coordinator if it is right")


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _proxy_refusal(answer: str, roster: Roster, proxy: NamedProxy) -> Obstacle:
    # Only the status is quoted. The rest is the proxy's own text, which could repeat a password.
    code = answer.partition(" ")[0]
    status = next((status for status in HTTPStatus if str(status.value) == code), None)
    answered = f" ({status.value} {status.phrase})" if status else ""
    if status == HTTPStatus.PROXY_AUTHENTICATION_REQUIRED:
        fault = "refused the user name or password" if proxy.credentials else "wants a password"
        remedy = (
            f"Set {proxy.variable} to {proxy.scheme}://USER:PASSWORD@{proxy.address}, for an "
            "account that may use Basic authentication"
        )
        return Obstacle("proxy", f"{proxy} {fault}{answered}", remedy)
    if status and status >= HTTPStatus.INTERNAL_SERVER_ERROR:
        remedy = (
            "Ask the coordinator whether `fedchi2 federation serve` is running. If it is, the "
            f"proxy must be able to resolve and reach {roster.address}"
        )
        return Obstacle("proxy", f"{proxy} could not connect to it{answered}", remedy)
    remedy = f"Have the proxy allow CONNECT to {roster.address}, or list that host in NO_PROXY"
    return Obstacle("proxy", f"{proxy} refused the connection{answered}", remedy)


def _unknown_name(roster: Roster, proxy: NamedProxy | None) -> Obstacle:
    if proxy:
        cause = f"the name of {proxy} does not resolve"
        return Obstacle("proxy", cause, f"Correct {proxy.variable}")
    host, _ = host_and_port(roster.address)
    remedy = "Have this machine's DNS resolve it, or name your network's proxy in HTTPS_PROXY"
    return Obstacle("name", f"the name {host} does not resolve", remedy)


def _not_tls(roster: Roster, proxy: NamedProxy | None) -> Obstacle:
    if proxy and proxy.scheme == "https":
        remedy = f"Begin {proxy.variable} with http://. The traffic within is still encrypted"
        return Obstacle("proxy", f"{proxy} does not speak TLS", remedy)
    remedy = f"Ask the coordinator whether another program has taken {roster.address}"
    return Obstacle("port", "what answers there does not speak TLS", remedy)


def _no_connection(error: Exception, roster: Roster, proxy: NamedProxy | None) -> Obstacle:
    if isinstance(error, httpx.TimeoutException):
        seen = "no answer came in time"
    elif any(isinstance(cause, ConnectionRefusedError) for cause in _causes(error)):
        seen = "the connection was refused"
    elif proxy and isinstance(error, httpx.ProtocolError):
        # Its text can quote the proxy's reply, which could repeat a password.
        seen = "the connection broke off, or the reply was not HTTP"
    else:
        seen = f"the connection failed ({printable(str(error)[:_CHARACTERS_QUOTED])})"
    if proxy:
        remedy = f"Check {proxy.variable}, and that the proxy lets TLS through to {roster.address}"
        return Obstacle("proxy", f"{seen}, by way of {proxy}", remedy)
    remedy = (
        "Ask the coordinator whether `fedchi2 federation serve` is running. If it is, allow "
        f"outgoing TCP to {roster.address}, or name your network's proxy in HTTPS_PROXY"
    )
    return Obstacle("port", seen, remedy)


def _bad_certificate(
    error: ssl.SSLCertVerificationError, roster: Roster, proxy: NamedProxy | None
) -> Obstacle:
    host, _ = host_and_port(roster.address)
    if error.verify_code in (_NOT_YET_VALID, _EXPIRED):
        return _wrong_dates(error.verify_code == _EXPIRED, roster, proxy)
    if error.verify_code in _WRONG_NAME:
        remedy = (
            "Join the current federation file. If you have, the coordinator must run "
            f"`fedchi2 federation renew DIR --address {roster.address}`"
        )
        return Obstacle("certificate", f"its certificate is not for the name {host}", remedy)
    remedy = (
        f"If a proxy or firewall inspects TLS, have it exempt {host}. Otherwise the authority has "
        "been renewed: join the current federation file"
    )
    if proxy and proxy.scheme == "https":
        remedy += ". If the proxy's own certificate is at fault, name its issuer in SSL_CERT_FILE"
    return Obstacle("certificate", UNTRUSTED, remedy)


def _wrong_dates(has_expired: bool, roster: Roster, proxy: NamedProxy | None) -> Obstacle:
    """Tell a certificate that is out of date from a clock that makes it look so."""
    error = _clock_error(roster, proxy)
    state = "has expired" if has_expired else "is not yet valid"
    clock_explains_it = error > _HARMLESS_SECONDS if has_expired else error < -_HARMLESS_SECONDS
    if clock_explains_it:
        cause = (
            f"this machine's clock is {error_in_words(error)} against the SuperLink's, and by it "
            f"the certificate {state}"
        )
        return Obstacle("clock", cause, "Set the clock, or tell the coordinator if it is right")
    now = datetime.now(UTC)
    authority_has_expired = certificates.expiry(roster.authority.encode()) < now
    remedy = certificates.renewal_advice(authority_has_expired)
    if not has_expired:
        remedy += ", once the clocks of both machines are right"
    return Obstacle("certificate", f"its certificate {state}", remedy)


def _clock_error(roster: Roster, proxy: NamedProxy | None) -> float:
    """Ask the SuperLink for the time, checking all of its certificate but the dates.

    The request carries no credentials, and the answer is used only to word a message.
    """
    tls = roster.tls()
    tls.verify_flags |= _IGNORE_DATES
    clock = LinkClock()
    with route.http_client(tls, proxy) as client, suppress(httpx.HTTPError):
        clock.learn(client.head(f"https://{roster.address}/", timeout=_PROBE_SECONDS))
    return clock.error
