"""Talking to a SuperLink: an HTTP client for it, and messages as its object store holds them.

Flower 1.42 sends a message in two steps. The sender first announces it, with its head (the
metadata) and a tree of the ids of its objects. Then it uploads each object in a request of its own.
Ours have three objects: the message, its content, and the one record in that. The receiver can see
the announcement before the objects are there, and they may never come.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar

import httpx
from flwr.app import ConfigRecord, Message, RecordDict

from fedchi2_flwr.errors import MessageError, ProtocolError
from fedchi2_flwr.federation.roster import Roster, host_and_port
from fedchi2_flwr.flower import internals as flower
from fedchi2_flwr.flower.envelope import RECORD, pack, unpack
from fedchi2_flwr.flower.link import link_clock, route
from fedchi2_flwr.flower.link.obstacles import obstacle_of
from fedchi2_flwr.wire.codec import Envelope

MESSAGE_TYPE = "query.fedchi2"
HEARTBEAT_SECONDS = 10
# The error with which a node of any version answers a message that it cannot read. It is Flower's
# `ErrorCode.UNKNOWN`, which the SuperLink does not use for a node that is gone.
TURNED_AWAY_CODE = 0
_MOST_OBJECTS = 3
_CHARACTERS_QUOTED = 200
# Among other causes, a SuperLink gives these answers when it does not know a key or a node.
_NOT_RECOGNISED = (HTTPStatus.UNAUTHORIZED, HTTPStatus.PRECONDITION_FAILED)
# A server that is bound to all of a machine's addresses is reached there on loopback.
_LOOPBACK_FOR = {"0.0.0.0": "127.0.0.1", "::": "[::1]"}

HttpClient = TypeVar("HttpClient", bound="flower.ProtobufClient")


class LinkError(ProtocolError):
    """The SuperLink cannot be reached, or turned a request down."""


def client(
    kind: type[HttpClient], roster: Roster, *interceptors: Any, bound: str | None = None
) -> HttpClient:
    """Make one of Flower's HTTP clients, which trusts the federation's authority alone.

    `bound` is the address at which the SuperLink listens. It is for the coordinator, whose own
    machine may not know the SuperLink by the public name in its certificate.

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
    # Flower 1.42's constructor takes no settings for its connections. It would follow redirects,
    # and quote a malformed proxy variable with its password. So its four fields are set here.
    flower_client = kind.__new__(kind)
    flower_client._base_url = f"https://{address}"
    flower_client._interceptors = tuple(timely)
    flower_client._retry_invoker = None
    flower_client._client = route.http_client(tls, proxy)
    flower_client._client.event_hooks = {"response": [clock.learn]}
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
        if status in _NOT_RECOGNISED:
            answer += ". It may be restarting, or have a federation file without these keys"
        raise LinkError(f"the SuperLink at {roster.address} answered {answer}") from None
    except httpx.HTTPError as error:
        obstacle = obstacle_of(error, roster, route.proxy_for(roster.address))
        raise LinkError(f"cannot reach the SuperLink at {roster.address}: {obstacle}") from None
    except flower.ObjectPushError as error:
        raise LinkError(f"cannot reach the SuperLink at {roster.address}: {error}") from None


def content_of(data: bytes) -> RecordDict:
    """Wrap bytes as a message's content, in the single record that `IncomingMessage` reads."""
    return pack(Envelope(data), may_chunk=False)


class Announcement(NamedTuple):
    """Messages taken apart for sending: their heads and trees go first, and the objects follow."""

    heads: list[Any]
    trees: list[Any]
    objects: dict[str, Any]


def announced(messages: Sequence[Message]) -> Announcement:
    """Give each message its id, and take the messages apart for sending."""
    announcement = Announcement(heads=[], trees=[], objects={})
    for message in messages:
        # Flower 1.42 has no setter for the id. Its own senders assign it in the same way.
        message.metadata.__dict__["_message_id"] = message.object_id
        announcement.objects.update(flower.get_all_nested_objects(message))
        head = flower.remove_content_from_message(message)
        announcement.heads.append(flower.message_to_proto(head))
        announcement.trees.append(flower.get_object_tree(message))
    return announcement


class IncomingMessage:
    """A message that has been announced. Its sender may never finish the upload.

    Flower 1.42's `pull_messages` would then block for 180 s, so the objects are pulled here.
    """

    def __init__(self, tree: Any, pull: Callable[[str], bytes]) -> None:
        self.id: str = tree.object_id
        self._object_ids = {branch.object_id for branch in flower.iterate_object_tree(tree)}
        leaf = tree
        while leaf.children:
            leaf = leaf.children[0]
        self._record_id: str = leaf.object_id
        self._pull = pull
        self._objects: dict[str, bytes] = {}

    def poll(self) -> bytes | None:
        """Return the payload once all of it is there. This never waits for the sender."""
        if len(self._object_ids) > _MOST_OBJECTS:
            raise MessageError("a message is malformed")
        try:
            for object_id in self._object_ids - self._objects.keys():
                self._objects[object_id] = self._pull(object_id)
        except flower.ObjectUnavailableError:
            return None
        except flower.ObjectPullError:
            raise MessageError("a message was lost on its way") from None
        try:
            # Only the record: an array can name one chunk many times, and so fill the memory.
            content = RecordDict({RECORD: ConfigRecord.inflate(self._objects[self._record_id])})
        except Exception:
            # The bytes are a stranger's, and Flower promises no particular exception for them.
            raise MessageError("a message is malformed") from None
        return unpack(content).step
