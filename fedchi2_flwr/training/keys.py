"""A client's part in the Paillier key: getting it, using it and forgetting it."""

import os

from flwr.app import ArrayRecord, ConfigRecord, Context

from fedchi2_flwr.errors import MessageError, ProtocolError
from fedchi2_flwr.secagg import key_sharing, primitives
from fedchi2_flwr.secagg.key_sharing import Parcel
from fedchi2_flwr.secagg.paillier import PrivateKey
from fedchi2_flwr.training import orders
from fedchi2_flwr.training.averaging import BoundError

_STATE = "fedchi2.paillier"


def offer(order: orders.OfferKey, context: Context) -> bytes:
    secret = os.urandom(primitives.KEY_BYTES)
    salt = primitives.session_salt(context.run_id, order.nonce)
    context.state[_STATE] = ConfigRecord({"secret": secret, "salt": salt})
    return primitives.public_key(primitives.private_key(secret))


def deal(order: orders.DealKey, context: Context) -> dict[int, Parcel]:
    once, (_, salt) = os.urandom(primitives.KEY_BYTES), _saved(context)
    return key_sharing.deal(context.node_id, once, salt, order.recipients, order.bits)


def unwrapped(parcel: Parcel | None, context: Context) -> PrivateKey:
    if parcel is None:
        raise MessageError("the order holds no Paillier key for this client")
    return key_sharing.unwrap(context.node_id, *_saved(context), parcel)


def verdict(order: orders.Check, context: Context) -> tuple[str, bool]:
    """Return what is wrong with a sum, if anything, and whether a setting would mend it."""
    head = unwrapped(order.parcel, context).decrypt(order.head, order.plan.head_length)
    try:
        order.plan.check(head)
    except ProtocolError as error:
        return str(error), isinstance(error, BoundError)
    return "", False


def decrypted(record: ArrayRecord, key: PrivateKey) -> ArrayRecord:
    ciphertext, plan = orders.ciphertext_of(record)
    return orders.from_numpy(plan.decode(key.decrypt(ciphertext, plan.length), {}).arrays)


def forget(context: Context) -> None:
    context.state.pop(_STATE, None)


def _saved(context: Context) -> tuple[bytes, bytes]:
    record = context.state.config_records.get(_STATE, ConfigRecord())
    secret, salt = record.get("secret"), record.get("salt")
    if not isinstance(secret, bytes) or not isinstance(salt, bytes):
        raise MessageError("this client was not there when the Paillier key was dealt")
    return secret, salt
