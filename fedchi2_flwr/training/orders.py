"""What an averaging strategy asks of a client, beside Flower's own arrays and config.

An order rides in a `ConfigRecord` of its own, which the app's handlers never see. Under masking it
comes with the secure sum's request for an input. `OfferKey`, `DealKey`, `CheckTotal` and `Finish`
serve Paillier alone; `encrypted` says how they follow each other.
"""

from typing import Annotated, Literal

import msgspec
from flwr.app import ConfigRecord, RecordDict
from msgspec import Meta

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg.key_sharing import Parcel
from fedchi2_flwr.secagg.paillier import MAX_KEY_BITS, MIN_KEY_BITS
from fedchi2_flwr.training.addressing import RECORD, Aggregation
from fedchi2_flwr.training.averaging import Averaging
from fedchi2_flwr.wire import codec
from fedchi2_flwr.wire.codec import PROTOCOL_VERSION, Key

Favour = Literal["homogeneous", "heterogeneous"]
Task = Literal["train", "evaluate"]

# The metric in which a client that replies in clear states its weight.
WEIGHT_METRIC = "fedchi2-weight"
REFUSED = 6  # Flower's code for a mod whose precondition failed
MAX_CLASSES = 1024
NONCE_BYTES = 16
KEY_BITS_STEP = 1024
CONFIG_DROPPED = (
    "A client's reply held a ConfigRecord. It has no mean, so it stays on the client and the "
    "strategy does not get it. Put numbers that are to be averaged in the MetricRecord."
)


class _Order(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An order travels as a MessagePack map, whose field "type" holds the order's tag."""


class CountClasses(_Order, frozen=True, tag="count-classes"):
    """Add the client's number of examples in each of `MAX_CLASSES` classes to a secure sum."""


class OfferKey(_Order, frozen=True, tag="offer-key"):
    """Reply with a fresh X25519 public key. The nonce goes into the salt of the parcel's key."""

    nonce: bytes


class DealKey(_Order, frozen=True, tag="deal-key"):
    """Generate a Paillier key, and reply with a parcel for each of these X25519 keys."""

    recipients: dict[int, Key]
    bits: Annotated[int, Meta(ge=MIN_KEY_BITS, le=MAX_KEY_BITS, multiple_of=KEY_BITS_STEP)]


class CheckTotal(_Order, frozen=True, tag="check"):
    """Decrypt the head of a sum, and reply with a `Soundness`."""

    parcel: Parcel
    head: bytes


class Soundness(
    msgspec.Struct, frozen=True, tag="soundness", kw_only=True, forbid_unknown_fields=True
):
    """What has spoiled an encrypted sum, if anything, and whether a setting would mend it."""

    problem: str = ""
    is_about_bound: bool = False


class Finish(_Order, frozen=True, tag="finish"):
    """Keep the last model, if the message has one, and forget the Paillier key."""

    parcel: Parcel


class Work(_Order, frozen=True, tag="work", kw_only=True):
    """Train or evaluate, and give the outcome to a mean.

    Attributes
    ----------
    task, aggregation
        What to do, and how to send it. A client accepts only the aggregation that it is set to.
    weighted_by
        The metric that holds the client's number of examples, which is its weight by default.
    message_type
        The type that the strategy gave its message, and under which the app gets it.
    is_unweighted
        Give every client the weight 1, as a privacy accountant assumes.
    counted
        A metric that is a bit, and is also added up without a weight: whether the client clipped.
    favour, class_shares
        With the pooled shares of the classes, the weight is a homogeneity weight of this kind.
    plan
        The layout of the words, unless the reply goes in clear.
    parcel
        Under Paillier, the key for this client.
    nonce
        An order that repeats the last one's asks for the same update under a wider plan.
    """

    task: Task
    aggregation: Aggregation
    weighted_by: str
    message_type: str = ""
    is_unweighted: bool = False
    counted: str | None = None
    favour: Favour = "homogeneous"
    class_shares: tuple[float, ...] = ()
    plan: Averaging | None = None
    parcel: Parcel | None = None
    nonce: bytes = b""


Order = CountClasses | OfferKey | DealKey | CheckTotal | Work | Finish
_ORDERS: msgspec.msgpack.Decoder[Order] = msgspec.msgpack.Decoder(Order)


def attach(value: object, content: RecordDict | None = None) -> RecordDict:
    """Return a message's content with an order, or the answer to one, beside its own records."""
    record = ConfigRecord({"version": PROTOCOL_VERSION, "data": codec.encode(value)})
    return RecordDict({**(content or {}), RECORD: record})


def attached(content: RecordDict) -> bytes:
    """Return the encoded value that `attach` added, if the peer speaks our version."""
    record = content.config_records.get(RECORD, ConfigRecord())
    data = record.get("data")
    if record.get("version") != PROTOCOL_VERSION or not isinstance(data, bytes):
        raise MessageError("the peer does not speak this version of the averaging protocol")
    return data


def order_in(content: RecordDict) -> Order:
    """Return the order that the server attached to a message."""
    return codec.decode(_ORDERS, attached(content))
