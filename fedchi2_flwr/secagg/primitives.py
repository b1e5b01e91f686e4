"""The cryptographic primitives, all from `cryptography`, and the labels of derived keys.

Two parties agree on a secret with X25519. Every key is derived from a secret with HKDF-SHA256,
under a label that names its one use. The salt names the run, except for the keys that outlast
one. A run's key then does one of three things: it locks a single message (ChaCha20-Poly1305),
expands to a mask (AES-192 in counter mode), or tags values for comparison (AES-256).
"""

import os
from enum import Enum
from functools import cache

import numpy as np
from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, CipherContext
from cryptography.hazmat.primitives.ciphers.aead import ChaCha20Poly1305
from cryptography.hazmat.primitives.ciphers.algorithms import AES, ChaCha20
from cryptography.hazmat.primitives.ciphers.modes import CTR, ECB, GCM
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.wire.codec import PROTOCOL_VERSION

KEY_BYTES = 32
# By how much a box is longer than its content: the length of Poly1305's tag.
BOX_OVERHEAD = 16

_HASH = SHA256()
_BOX_NONCE = bytes(12)
_STREAM_NONCE = bytes(16)
_MASK_KEY_BYTES = 24
# GCM keeps the counter 1 for its tag, and starts its stream at 2.
_FIRST_COUNTER = (2).to_bytes(4)


class Use(bytes, Enum):
    """What a derived key is for. No key serves two purposes."""

    # The secure sum.
    NEIGHBOURS = b"neighbours"
    SELF_MASK = b"self-mask"
    COMMITMENT = b"commitment"
    ESCROW = b"escrow"
    # The keepers.
    CHANNEL = b"channel"
    KEEPER_BOX = b"keeper-box"
    SEAL_MASK = b"seal-mask"
    SQUARE_MASK = b"square-mask"
    ZERO_SHARE = b"zero-share"
    CHECK_TAG = b"check-tag"
    CHECK_BOX = b"check-box"
    CHECK_PAD = b"check-pad"
    ROUND_TAG = b"round-tag"
    ROUND_PAD = b"round-pad"
    ROUND_BOX = b"round-box"
    ROUND_COVER = b"round-cover"
    # The calculator. All but the first are derived from a stage's key.
    STAGE = b"stage"
    STAGE_BOX = b"stage-box"
    STAGE_TRIPLE = b"stage-triple"
    STAGE_SCALING = b"stage-scaling"
    STAGE_FLOOR = b"stage-floor"
    STAGE_RESULT = b"stage-result"
    # A federation.
    PAIR_MASK = b"pair-mask"
    TO_SITE = b"to-site"
    TO_ANALYST = b"to-analyst"
    # Training.
    BOUND_DIGEST = b"bound-digest"
    BOUND_PAIR = b"bound-pair"
    COMMON_BOX = b"common-box"
    COMMON_KEY = b"common-key"
    PAILLIER_BOX = b"paillier-box"
    # Keys that outlast a run, in a federation file and in a site's noise. They can never change.
    ACCESS = b"access"
    BLUR = b"blur"
    COINS = b"coins"
    LOTS = b"lots"
    SKETCH_BLUR = b"sketch-blur"


def session_salt(run_id: int, nonce: bytes) -> bytes:
    """Return the HKDF salt that binds a key to the protocol version, the run and the session."""
    return b"fedchi2/%d/%d/" % (PROTOCOL_VERSION, run_id) + nonce


def derive(secret: bytes, salt: bytes, use: Use, *numbers: int) -> bytes:
    """Derive a key for one use, bound to `numbers` such as a sum's index and the parties' ids."""
    return HKDF(_HASH, KEY_BYTES, salt, _info(use, numbers)).derive(secret)


def derive_several(count: int, secret: bytes, salt: bytes, use: Use, *numbers: int) -> list[bytes]:
    """Derive up to 255 independent keys for about the cost of one."""
    keys = HKDF(_HASH, count * KEY_BYTES, salt, _info(use, numbers)).derive(secret)
    return split_keys(keys)


def split_keys(keys: bytes) -> list[bytes]:
    """Cut keys that were joined end to end apart again."""
    return [keys[start : start + KEY_BYTES] for start in range(0, len(keys), KEY_BYTES)]


def _info(use: Use, numbers: tuple[int, ...]) -> bytes:
    """Return HKDF's info string, such as b"self-mask/0/17"."""
    return use + b"".join([b"/%d" % number for number in numbers])


def private_key(secret: bytes) -> X25519PrivateKey:
    """Return the X25519 key that 32 random bytes stand for."""
    return X25519PrivateKey.from_private_bytes(secret)


def fresh_key() -> X25519PrivateKey:
    """Draw an X25519 key from the operating system's randomness."""
    return private_key(os.urandom(KEY_BYTES))


def public_key(key: X25519PrivateKey) -> bytes:
    """Return the 32 bytes that a peer needs to agree on a secret with the key's owner."""
    return key.public_key().public_bytes_raw()


def agree(key: X25519PrivateKey, peer: bytes) -> bytes:
    """Return the X25519 shared secret. A public key of low order is refused."""
    try:
        return key.exchange(X25519PublicKey.from_public_bytes(peer))
    except ValueError:
        raise MessageError("a peer's public key is invalid") from None


def encrypt(key: bytes, plaintext: bytes) -> bytes:
    """Put a message in a box. The key must serve this one message, since the nonce is fixed."""
    return ChaCha20Poly1305(key).encrypt(_BOX_NONCE, plaintext, None)


def decrypt(key: bytes, box: bytes) -> bytes:
    """Open a box, or raise MessageError if it was altered or made under another key."""
    try:
        return ChaCha20Poly1305(key).decrypt(_BOX_NONCE, box, None)
    except InvalidTag:
        raise MessageError("a message from a peer failed authentication") from None


def keystream(key: bytes) -> CipherContext:
    """Return a ChaCha20 stream. A site's lasting noise comes from it, so it must never change."""
    return Cipher(ChaCha20(key, _STREAM_NONCE), None).encryptor()


def mask_stream(key: bytes) -> CipherContext:
    """Return AES-192 in counter mode. Encrypting zeros with it gives the mask for `key`.

    The key's last eight bytes are the nonce, so that no search can attack many masks at once.

    GCM encrypts with the very same stream, for far longer than any message, and its tag is never
    asked for. So each machine uses whichever of the two modes it runs faster.
    """
    nonce = key[_MASK_KEY_BYTES:] + bytes(4)
    mode = GCM(nonce) if _gcm_is_faster() else CTR(nonce + _FIRST_COUNTER)
    return Cipher(AES(key[:_MASK_KEY_BYTES]), mode).encryptor()


@cache
def _gcm_is_faster() -> bool:
    """Return whether the processor has AES instructions that take four blocks at once.

    OpenSSL uses them for GCM and not for CTR. GCM is then nearly twice as fast, and otherwise half
    as fast. They came with Ice Lake's set of AVX-512, which NumPy has already looked for.
    """
    extensions = np.show_config(mode="dicts").get("SIMD Extensions", {})
    return "AVX512_ICL" in extensions.get("found", ())


def permuted(key: bytes, blocks: bytes) -> bytes:
    """Apply AES to each block of 16 bytes, as a pseudorandom function. It encrypts nothing."""
    return Cipher(AES(key), ECB()).encryptor().update(blocks)
