"""A key that all clients of a session have, and the server lacks.

Masked training derives from it the secret factor that blurs a sum's total weight. A server that
knows the key learns that total, and no more.

Theory of operation
-------------------
1. The server draws up to five *dealers*, since any one client may drop out. It sends the dealers
   every client's channel key, and every client the dealers'.
2. Each dealer draws a random key and encrypts it for each client, itself included (`deal`). A
   box's key is derived from the X25519 secret of its two ends, and bound to the session and to the
   direction. It encrypts that one box.
3. The server passes on the boxes of the first dealer that answers, and drops the others.
4. Each client opens the one box that it gets (`accept`), with a key from `box_keys`.

The server is assumed to relay public keys unchanged, and then sees only ciphertexts. It must also
give all clients the same dealer's boxes, or one client would get a weight of its own in the mean.
Only a sum that is bound (`same_message`) enforces that. Every client learns the key, so one who
helps the server can give it away. See "Training" in `docs/internals/protocol.md`.
"""

import os
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import primitives
from fedchi2_flwr.secagg.primitives import Use

DEALERS = 5


def deal(
    me: int, key: X25519PrivateKey, salt: bytes, everyone: Mapping[int, bytes]
) -> dict[int, bytes]:
    """Draw a common key, and return it in a box for each recipient.

    `everyone` has the recipients' public channel keys. It is empty at a client that does not deal.
    """
    common_key = os.urandom(primitives.KEY_BYTES)
    boxes = {}
    for recipient, public_key in everyone.items():
        shared_secret = primitives.agree(key, public_key)
        box_key = primitives.derive(shared_secret, salt, Use.COMMON_BOX, me, recipient)
        boxes[recipient] = primitives.encrypt(box_key, common_key)
    return boxes


def box_keys(
    me: int, key: X25519PrivateKey, salt: bytes, dealers: Mapping[int, bytes]
) -> dict[int, bytes]:
    """Return the key that would open each dealer's box, since any one of the boxes may come."""
    keys = {}
    for dealer, public_key in dealers.items():
        shared_secret = primitives.agree(key, public_key)
        keys[dealer] = primitives.derive(shared_secret, salt, Use.COMMON_BOX, dealer, me)
    return keys


def accept(keys: Mapping[int, bytes], boxes: Mapping[int, bytes]) -> bytes:
    """Return the common key from the one box that the server passed on. Both maps are by dealer."""
    if len(boxes) != 1 or not boxes.keys() <= keys.keys():
        raise MessageError("the common key is missing or comes from a stranger")
    ((dealer, box),) = boxes.items()
    return primitives.decrypt(keys[dealer], box)
