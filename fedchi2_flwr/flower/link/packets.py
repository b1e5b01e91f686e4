"""Calls and answers as Flower's messages, each whole in one request.

Flower 1.42 normally announces a message's head, and then uploads and downloads its content as three
objects, with a request for each and one more to confirm. But its SuperLink passes on whatever
content the head has. Ours travels there, so a message costs one request to send and one to fetch,
and cannot be left half sent. The SuperLink registers an object under the message's id, which stays
empty, and which it frees when the run is over.
"""

import secrets
from typing import Any, NamedTuple, TypeVar

import msgspec
from flwr.app import Error, Message, Metadata

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.flower import internals as flower
from fedchi2_flwr.flower.envelope import pack, unpack
from fedchi2_flwr.flower.link.pieces import Call, CallAnswer
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.codec import Envelope

# A node of any version turns away a type that it does not know. Under the type of the versions
# that upload objects, such a node would wait for them.
MESSAGE_TYPE = "query.fedchi2_piece"
EARLIER_MESSAGE_TYPE = "query.fedchi2"
# The error with which a node of any version answers a message that it cannot read. It is Flower's
# `ErrorCode.UNKNOWN`, which the SuperLink does not use for a message or a node that is gone.
TURNED_AWAY_CODE = 0
# In Flower, a ServerApp sends under the SuperLink's node id.
SUPERLINK_NODE = 1
_ID_BYTES = 32

T = TypeVar("T")


class Packet(NamedTuple):
    """A message as `PushMessages` takes it: its head, and the tree of its one object."""

    head: Any
    tree: Any

    @property
    def id(self) -> str:
        """The id under which the reply is fetched."""
        return str(self.tree.object_id)


def calling(call: Call, task: Any, node_id: int, created_at: float, ttl: float) -> Packet:
    """Return the message that carries a call from the analyst's task to a node."""
    metadata = Metadata(
        run_id=task.run_id,
        message_id=secrets.token_hex(_ID_BYTES),
        src_node_id=SUPERLINK_NODE,
        dst_node_id=node_id,
        reply_to_message_id="",
        group_id="",
        created_at=created_at,
        ttl=ttl,
        message_type=MESSAGE_TYPE,
        src_task_id=task.task_id,
    )
    return _carrying(call, metadata)


def answering(answer: CallAnswer, head: Any) -> Packet:
    """Return the reply that carries an answer to the message with this head."""
    return _carrying(answer, _in_reply_to(head))


def turning_away(head: Any) -> tuple[Packet, bytes]:
    """Return the error in reply to a message, and its object, for which any other sender waits."""
    error = Error(TURNED_AWAY_CODE, "this node answers only studies of its own version of fedchi2")
    message = flower.make_message(_in_reply_to(head), error=error)
    # An object's id is its hash. Flower 1.42 has no setter, and its senders also assign it so.
    message.metadata.__dict__["_message_id"] = message.object_id
    return _packet(message), message.deflate()


def content_of(head: Any, decoder: "msgspec.msgpack.Decoder[T]") -> T:
    """Return the call or the answer in a message, or raise MessageError."""
    try:
        content = flower.message_from_proto(head).content
    except Exception:
        # The bytes are a stranger's, and Flower promises no particular exception for them.
        raise MessageError("a message is malformed") from None
    return codec.decode(decoder, unpack(content).step)


def _in_reply_to(head: Any) -> Metadata:
    """The reply takes its times from the message, so that the node's clock plays no part."""
    asked = head.metadata
    return Metadata(
        run_id=asked.run_id,
        message_id=secrets.token_hex(_ID_BYTES),
        src_node_id=asked.dst_node_id,
        dst_node_id=asked.src_node_id,
        reply_to_message_id=asked.message_id,
        group_id=asked.group_id,
        created_at=asked.created_at,
        ttl=asked.ttl,
        message_type=asked.message_type,
        dst_task_id=asked.src_task_id or None,
    )


def _carrying(content: Call | CallAnswer, metadata: Metadata) -> Packet:
    records = pack(Envelope(codec.encode(content)), may_chunk=False)
    return _packet(flower.make_message(metadata, records))


def _packet(message: Message) -> Packet:
    tree = flower.message_pb2.ObjectTree(object_id=message.metadata.message_id)
    return Packet(flower.message_to_proto(message), tree)
