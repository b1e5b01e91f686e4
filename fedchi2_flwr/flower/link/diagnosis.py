"""Trying each step of a member's connection, to find the first that fails.

It only asks. It activates no node, starts no run, takes no message and writes no file, so a node
can go on running beside it. It opens neither the site's data nor its log.
"""

import ssl
from collections.abc import Iterator
from contextlib import closing, suppress
from typing import Any, Literal, NamedTuple

import httpx
from cryptography import x509

from fedchi2_flwr.errors import InputError
from fedchi2_flwr.federation import access, certificates
from fedchi2_flwr.federation.member import CARD, Member
from fedchi2_flwr.federation.member_keys import MemberKeys, node_pem
from fedchi2_flwr.federation.roster import ROSTER, Roster, host_and_port
from fedchi2_flwr.flower import internals as flower
from fedchi2_flwr.flower.link import link_clock, obstacles, route, superlink_client
from fedchi2_flwr.flower.link.obstacles import Obstacle
from fedchi2_flwr.flower.link.route import NamedProxy
from fedchi2_flwr.flower.link.serving_label import ServingLabel

_REQUEST_SECONDS = 10
# The SuperLink's time is known only to a few seconds.
_RIGHT_WITHIN_SECONDS = 5


class StepOutcome(NamedTuple):
    """How one step went. A warning stops nothing yet."""

    step: str
    verdict: Literal["ok", "warning", "FAILED"]
    seen: str
    remedy: str = ""


class _StoppedError(Exception):
    """A step failed, so the later ones cannot be tried."""

    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def diagnose(member: Member) -> Iterator[StepOutcome]:
    """Yield the outcome of each step, up to the first that fails.

    A fault in the member's own folder raises InputError.
    """
    roster = member.roster()
    keys = member.keys(roster)
    try:
        yield from _steps(member, roster, keys)
    except _StoppedError as stopped:
        step, cause, remedy = stopped.obstacle
        yield StepOutcome(step, "FAILED", cause, remedy)


def _steps(member: Member, roster: Roster, keys: MemberKeys) -> Iterator[StepOutcome]:
    proxy = None
    try:
        proxy = route.proxy_for(roster.address)
        with closing(superlink_client.client(flower.ControlHttpClient, roster)) as control:
            nodes = control.ListNodes(flower.control_pb2.ListNodesRequest()).nodes_info
    except InputError as error:
        raise _StoppedError(Obstacle("proxy", "its setting cannot be used", str(error))) from None
    except (httpx.HTTPError, ValueError) as error:
        obstacle = _explained(error, roster, proxy)
        yield from _route_before(obstacle.step, roster, proxy)
        raise _StoppedError(obstacle) from None
    yield from _route_before("certificate", roster, proxy)
    yield _certificate(roster)
    yield _clock(roster)
    labels = (ServingLabel.read(node.name) for node in nodes)
    label = next(filter(None, labels), None)
    if not nodes:
        remedy = "It may be starting. Try again in a minute, and then tell the coordinator"
        raise _StoppedError(Obstacle("registration", "the SuperLink knows no site", remedy))
    yield _version(label, roster)
    yield _registration(member, roster, keys, nodes, label)


def _explained(error: Exception, roster: Roster, proxy: NamedProxy | None) -> Obstacle:
    if isinstance(error, httpx.HTTPStatusError | ValueError):
        cause = "the server has the right certificate, and does not answer as a SuperLink"
        remedy = "The coordinator must run `fedchi2 federation serve`, and read superlink.log"
        return Obstacle("version", cause, remedy)
    obstacle = obstacles.obstacle_of(error, roster, proxy)
    if obstacle.cause == obstacles.UNTRUSTED:
        return _untrusted(roster, proxy) or obstacle
    return obstacle


def _untrusted(roster: Roster, proxy: NamedProxy | None) -> Obstacle | None:
    """Look at who issued a certificate that was refused. The request for it holds nothing."""
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname = False
    tls.verify_mode = ssl.CERT_NONE
    shown = None
    url = f"https://{roster.address}/"
    with (
        route.http_client(tls, proxy) as client,
        suppress(httpx.HTTPError),
        client.stream("HEAD", url, timeout=_REQUEST_SECONDS) as response,
    ):
        shown = link_clock.certificate_of(response)
    if shown is None:
        return None
    issuer = x509.load_der_x509_certificate(shown).issuer.rfc4514_string()
    if issuer == f"CN={certificates.AUTHORITY_NAME}":
        cause = "it is from another authority than the one in your federation file"
        remedy = f"Get the current {ROSTER} from the coordinator, and join it"
        return Obstacle("certificate", cause, remedy)
    host, _ = host_and_port(roster.address)
    cause = f"it was issued by {issuer!r}, and not by the federation's authority"
    remedy = (
        f"If that is your proxy or firewall, have it exempt {host} from TLS inspection. Otherwise "
        "another server has this address: tell the coordinator"
    )
    return Obstacle("certificate", cause, remedy)


def _route_before(step: str, roster: Roster, proxy: NamedProxy | None) -> Iterator[StepOutcome]:
    """Yield the steps on the way that must have gone well, for a connection to get to `step`."""
    host, port = host_and_port(roster.address)
    if proxy:
        # The proxy resolves the name and opens the port, and this machine may be unable to.
        passed = {"proxy": f"{proxy} connects to {roster.address}"}
    else:
        passed = {
            "proxy": "none is used: none is set, or the address is loopback or in NO_PROXY",
            "name": f"{host} resolves",
            "port": f"{port} accepts connections",
        }
    for name, seen in passed.items():
        if name == step:
            return
        yield StepOutcome(name, "ok", seen)


def _certificate(roster: Roster) -> StepOutcome:
    lifetime = link_clock.served_lifetime(roster)
    assert lifetime is not None
    if lifetime.is_near_its_end:
        return StepOutcome("certificate", "warning", lifetime.statement, lifetime.remedy)
    return StepOutcome("certificate", "ok", f"trusted, and valid until {lifetime.end:%Y-%m-%d}")


def _clock(roster: Roster) -> StepOutcome:
    clock = link_clock.clock_at(roster.address)
    if clock.is_too_far_off:
        raise _StoppedError(obstacles.obstacle_of_clock(clock))
    error = clock.error
    if abs(error) <= _RIGHT_WITHIN_SECONDS:
        return StepOutcome("clock", "ok", "agrees with the SuperLink's")
    seen = f"about {link_clock.error_in_words(error)} against the SuperLink's"
    remedy = "Studies work even so. Set it, since a site's log and approvals go by its own clock"
    return StepOutcome("clock", "warning", seen, remedy)


def _version(label: ServingLabel | None, roster: Roster) -> StepOutcome:
    own = ServingLabel.own(roster)
    here = f"{own.version} (protocol {own.protocol})"
    there = f"{label.version} (protocol {label.protocol})" if label else "an earlier release"
    if here == there:
        return StepOutcome("version", "ok", f"{here}, as at the coordinator")
    cause = f"this machine runs {here}, and the coordinator {there}"
    remedy = "Agree on one version with the coordinator, install it, and restart"
    if label and label.protocol == own.protocol:
        return StepOutcome("version", "warning", cause, remedy)
    raise _StoppedError(Obstacle("version", cause, remedy))


def _registration(
    member: Member, roster: Roster, keys: MemberKeys, nodes: Any, label: ServingLabel | None
) -> StepOutcome:
    join = (
        f"Get the current {ROSTER} from the coordinator, and run "
        f"`fedchi2 {member.role} join {member.folder} {ROSTER}`"
    )
    if member.role == "site":
        key = node_pem(roster.sites[member.name])
        states = {node.status for node in nodes if node.public_key == key} - {"unregistered"}
        is_known = bool(states)
        node_state = "online" if "online" in states else "not online"
        seen = f"the SuperLink knows {member.name}, whose node is {node_state}"
    else:
        is_known = _accepts_secret(roster, access.unboxed(roster.access[member.name], keys))
        seen = f"the SuperLink admits {member.name}"
    if not is_known:
        remedy = f"{join}. If it does not list you, send the coordinator {member.folder / CARD}"
        cause = f"the SuperLink does not admit {member.name}"
        raise _StoppedError(Obstacle("registration", cause, remedy))
    if label and label.file_digest != roster.digest.hex():
        cause = "the coordinator serves another federation file than the one that you joined"
        raise _StoppedError(Obstacle("registration", cause, join))
    if member.role == "site" and "online" not in states:
        seen += ". Start it, or restart it if it is running"
    return StepOutcome("registration", "ok", seen)


def _accepts_secret(roster: Roster, secret: bytes) -> bool:
    """Ask for a task of no type at all, which proves the secret and takes nobody's run."""
    signer = link_clock.AnalystSigner(secret)
    with closing(superlink_client.client(flower.RuntimeHttpClient, roster, signer)) as runtime:
        try:
            runtime.AcquireTask(flower.runtime_pb2.AcquireTaskRequest())
        except httpx.HTTPError as error:
            if isinstance(error, httpx.HTTPStatusError) and error.response.is_client_error:
                return False
            raise _StoppedError(
                _explained(error, roster, route.proxy_for(roster.address))
            ) from None
    return True
