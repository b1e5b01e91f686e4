"""A key that all clients of a session have, and the server lacks.

A few clients each deal one, since any of them may drop out. The server passes on one dealer's.
"""

import os
from collections.abc import Mapping

from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import primitives as p

DEALERS = 5


def deal(
    me: int, key: X25519PrivateKey, salt: bytes, everyone: Mapping[int, bytes]
) -> dict[int, bytes]:
    common = os.urandom(p.KEY_BYTES)
    return {
        peer: p.encrypt(p.derive(p.agree(key, public), salt, p.Use.COMMON_BOX, me, peer), common)
        for peer, public in everyone.items()
    }


def box_keys(
    me: int, key: X25519PrivateKey, salt: bytes, dealers: Mapping[int, bytes]
) -> dict[int, bytes]:
    return {
        dealer: p.derive(p.agree(key, public), salt, p.Use.COMMON_BOX, dealer, me)
        for dealer, public in dealers.items()
    }


def accept(keys: Mapping[int, bytes], boxes: Mapping[int, bytes]) -> bytes:
    if len(boxes) != 1 or not boxes.keys() <= keys.keys():
        raise MessageError("the common key is missing or comes from a stranger")
    ((dealer, box),) = boxes.items()
    return p.decrypt(keys[dealer], box)
