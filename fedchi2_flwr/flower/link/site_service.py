"""A site's node: one process that answers with the installed package, and never fetches an app.

It makes a SuperNode's calls to the SuperLink. It hands each message of a study to the `Responder`,
and logs and turns away any other. It only ever connects outwards, and opens no port.

A request that fails is retried for a few seconds. After that the node says that it is offline, and
connects afresh. Its studies live on meanwhile, and the analyst repeats whatever was lost.
"""

import threading
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus
from typing import Any, NoReturn

import httpx
from cryptography.hazmat.primitives.asymmetric import ec
from filelock import FileLock, Timeout

from fedchi2_flwr.errors import FedChi2Error, InputError, MessageError, SiteError
from fedchi2_flwr.federation import storage
from fedchi2_flwr.federation.answering import Responder, is_for_now
from fedchi2_flwr.federation.member_keys import node_pem
from fedchi2_flwr.federation.roster import ROSTER
from fedchi2_flwr.federation.site_folder import Site
from fedchi2_flwr.flower import internals as flower
from fedchi2_flwr.flower.link import pacing, packets, route, superlink_client
from fedchi2_flwr.flower.link.packets import Packet
from fedchi2_flwr.flower.link.pieces import CALLS, Inbox
from fedchi2_flwr.flower.link.superlink_client import LinkError

_LOCK_FILE = ".serve.lock"
# Less than a request's timeout, so a piece that is too large for the link is not sent twice.
_RETRY_SECONDS = 5
# Two requests may time out before the node calls itself offline.
_POLL_RETRY_SECONDS = _RETRY_SECONDS + route.REQUEST_SECONDS
_RECONNECT_SECONDS = 1


def serve(site: Site, tell: Callable[[str], None]) -> NoReturn:
    """Answer for ever. Only a fault in the site's own files at the start ends it."""
    # Each of these raises if a file is at fault, while the operator is still watching.
    site.keys(site.roster())
    site.data()
    node = site.node()
    node.log("started", policy=node.policy.format)
    try:
        if notice := site.notice_of_change():
            tell(notice)
    except SiteError as error:
        # The operator can mend this while the node runs.
        tell(f"Studies will be refused: {error}")
    responder = Responder(site, tell)
    try:
        lock = FileLock(site.folder / _LOCK_FILE).acquire(timeout=0)
    except Timeout:
        raise InputError(f"another process already serves {site.folder}") from None
    with lock:
        _stay_connected(site, responder, tell)


def _stay_connected(site: Site, responder: Responder, tell: Callable[[str], None]) -> NoReturn:
    """Connect again whenever the connection ends. A lasting problem is reported only once."""
    inbox = Inbox(is_for_now)
    last_problem = ""
    while True:
        try:
            with closing(_Connection(site, responder, inbox)) as connection:
                connection.activate()
                tell(f"{site.name} is online at {connection.roster.address}")
                last_problem = ""
                connection.answer_until_roster_changes()
        except Exception as error:
            # A hostile SuperLink can make Flower raise anything, and must not end the node.
            problem = str(error) if isinstance(error, FedChi2Error) else type(error).__name__
            if problem != last_problem:
                advice = f"For details, run `fedchi2 site diagnose {site.folder}`"
                tell(f"Offline, and trying again: {problem}. {advice}")
            last_problem = problem
            responder.forget_stale()
            inbox.forget_stale(time.monotonic())
            time.sleep(_RECONNECT_SECONDS)


class _Connection:
    """A node's time online, under one version of the federation file."""

    def __init__(self, site: Site, responder: Responder, inbox: Inbox) -> None:
        self._site = site
        self._responder = responder
        self._inbox = inbox
        self._roster_stamp = storage.stamp(site.folder / ROSTER)
        self.roster = site.roster()
        key = site.keys(self.roster).link
        assert isinstance(key, ec.EllipticCurvePrivateKey)
        self._public_key = node_pem(self.roster.sites[site.name])
        self._fleet = superlink_client.client(
            flower.FleetHttpClient,
            self.roster,
            flower.RuntimeVersionHttpInterceptor(component_name="SuperNode"),
            flower.NodeAuthHttpInterceptor(key, key.public_key()),
        )
        # Without an id until the node is active, and again if the SuperLink has forgotten it.
        self._node = flower.Node()
        self._closed = threading.Event()

    def activate(self) -> None:
        """Go online, and start the heartbeats."""
        pacing.retrying(_RETRY_SECONDS)(self._go_online)
        threading.Thread(target=self._keep_beating, daemon=True).start()

    def answer_until_roster_changes(self) -> None:
        """Poll and answer, until the site joins another federation file."""
        polling = pacing.Polling()
        while storage.stamp(self._site.folder / ROSTER) == self._roster_stamp:
            for head in pacing.retrying(_POLL_RETRY_SECONDS)(self._pull):
                self._reply_to(head)
                polling.note_event()
            self._responder.forget_stale()
            self._inbox.forget_stale(time.monotonic())
            polling.wait()

    def close(self) -> None:
        """Stop the heartbeats, and go offline. If that is lost, their absence does the same."""
        self._closed.set()
        # A signal can leave a request half sent, and then the next one fails in any way. That error
        # would take the place of the signal's exit, and the node would connect again.
        with suppress(Exception), closing(self._fleet):
            if self._node.node_id:
                request = flower.fleet_pb2.DeactivateNodeRequest(node_id=self._node.node_id)
                self._fleet.DeactivateNode(request)

    def _go_online(self) -> None:
        """Learn the node's id, and have the SuperLink count it as online.

        Flower 1.42 will not activate a node that it counts as online already, as after a crash or
        a response that was lost. Then the node looks its id up, and goes on under that.
        """
        request = flower.fleet_pb2.ActivateNodeRequest(
            public_key=self._public_key, heartbeat_interval=superlink_client.HEARTBEAT_SECONDS
        )
        with superlink_client.talking_to(self.roster):
            try:
                self._node = flower.Node(node_id=self._fleet.ActivateNode(request).node_id)
            except httpx.HTTPStatusError as error:
                if error.response.status_code != HTTPStatus.PRECONDITION_FAILED:
                    raise
                self._node = flower.Node(node_id=self._id_while_online())
                if not self._node.node_id:
                    raise
                self._beat()

    def _id_while_online(self) -> int:
        """Return the id under which the SuperLink counts this node as online, or else 0."""
        control = superlink_client.beside(self._fleet, flower.ControlHttpClient)
        for node in control.ListNodes(flower.control_pb2.ListNodesRequest()).nodes_info:
            if node.public_key == self._public_key and node.status == "online":
                return int(node.node_id)
        return 0

    def _pull(self) -> list[Any]:
        """Return the next message, if there is one."""
        if not self._node.node_id:
            self._go_online()
        request = flower.fleet_pb2.PullMessagesRequest(node=self._node)
        with superlink_client.talking_to(self.roster):
            try:
                return list(self._fleet.PullMessages(request).messages_list)
            except httpx.HTTPStatusError as error:
                if error.response.status_code == HTTPStatus.UNAUTHORIZED:
                    # A SuperLink that has restarted knows the node by another id.
                    self._node = flower.Node()
                raise

    def _reply_to(self, head: Any) -> None:
        kind = head.metadata.message_type
        if kind == packets.EARLIER_MESSAGE_TYPE:
            self._turn_away(head, f"{kind}, from an earlier version of fedchi2")
            return
        if kind != packets.MESSAGE_TYPE:
            self._turn_away(head, kind)
            return
        reply_to = partial(self._responder.answer, run_id=head.metadata.run_id)
        try:
            answer = self._inbox.answer(packets.content_of(head, CALLS), reply_to, time.monotonic())
        except MessageError as error:
            self._turn_away(head, str(error))
            return
        self._send(packets.answering(answer, head))

    def _turn_away(self, head: Any, description: str) -> None:
        """Log a message that is no part of a study, and reply with an error."""
        self._responder.note_foreign(description, head.metadata.run_id)
        self._send(*packets.turning_away(head))

    def _send(self, reply: Packet, its_object: bytes | None = None) -> None:
        """Send a reply if that can be done soon. Otherwise the analyst will call again."""
        with suppress(LinkError):
            pacing.retrying(_RETRY_SECONDS)(self._push, reply, its_object)

    def _push(self, reply: Packet, its_object: bytes | None) -> None:
        """The SuperLink keeps one reply to a message, however often it is pushed."""
        request = flower.fleet_pb2.PushMessagesRequest(
            node=self._node, messages_list=[reply.head], message_object_trees=[reply.tree]
        )
        # A run that has ended takes no reply, and a retry would not change that.
        with superlink_client.talking_to(self.roster), suppress(httpx.HTTPStatusError):
            pushed = self._fleet.PushMessages(request)
            if its_object is not None:
                upload = flower.message_pb2.PushObjectRequest(
                    node=self._node,
                    run_id=reply.head.metadata.run_id,
                    session_id=pushed.session_id,
                    object_id=reply.id,
                    object_content=its_object,
                )
                self._fleet.PushObject(upload)

    def _beat(self) -> None:
        request = flower.heartbeat_pb2.SendNodeHeartbeatRequest(
            node=self._node, heartbeat_interval=superlink_client.HEARTBEAT_SECONDS
        )
        # If the SuperLink no longer knows the node, the next poll finds that out.
        with superlink_client.talking_to(self.roster), suppress(httpx.HTTPStatusError):
            self._fleet.SendNodeHeartbeat(request)

    def _keep_beating(self) -> None:
        """Beat in a thread of its own, so that a node that is counting still shows as connected.

        The SuperLink waits two intervals. That leaves time for a beat to time out and be retried.
        """
        while not self._closed.wait(superlink_client.HEARTBEAT_SECONDS / 2):
            # A client that was closed meanwhile raises RuntimeError.
            with suppress(LinkError, RuntimeError):
                pacing.retrying(_POLL_RETRY_SECONDS)(self._beat)
