"""How the protocol's messages travel inside Flower's.

A Flower message carries one record, with the protocol's `version` and an `Envelope`'s `step` and
`request`. The request ends in a checksum of both. A large step travels in a record of its own.
"""

from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from flwr.app import Array, ArrayRecord, ConfigRecord, RecordDict

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.limits import MAX_MESSAGE_BYTES
from fedchi2_flwr.wire.codec import PROTOCOL_VERSION, Envelope

MESSAGE_TYPE = "train.fedchi2"
RECORD = "fedchi2"
_FIELDS = {"version", "step", "request"}
_BULK = "fedchi2.bulk"
# Flower sends arrays in chunks, but each one costs extra requests.
_BULK_FROM_BYTES = 2**21
# What a message may have on top of its values, such as keys and lists of clients.
_FRAMING_BYTES = 2**20
_CHECKSUM_BYTES = 16
# The key is public: the checksum finds damage, and does not stop a forger.
_CHECKSUM_CIPHER = AESGCM(bytes(16))
_CHECKSUM_NONCE = bytes(12)


def pack(envelope: Envelope, may_chunk: bool = True) -> RecordDict:
    """Return the content of the Flower message that carries an envelope."""
    step = envelope.step
    is_bulky = may_chunk and len(step) >= _BULK_FROM_BYTES
    record = ConfigRecord(
        {
            "version": PROTOCOL_VERSION,
            "step": b"" if is_bulky else step,
            "request": envelope.request + _checksum(step, envelope.request),
        }
    )
    content = RecordDict({RECORD: record})
    if is_bulky:
        array = Array(dtype="uint8", shape=(len(step),), stype="raw", data=step)
        content[_BULK] = ArrayRecord({"step": array})
    return content


def unpack(content: RecordDict) -> Envelope:
    """Return the envelope in a message, or raise MessageError if it is not whole and ours."""
    record = content.get(RECORD)
    if not isinstance(record, ConfigRecord):
        raise MessageError("a reply is not part of the secure sum; is the mod installed?")
    _check_version(record.get("version"))

    step = record.get("step")
    request = record.get("request")
    bulk = content.get(_BULK)
    if isinstance(bulk, ArrayRecord) and "step" in bulk:
        step = bulk["step"].data
    if not isinstance(step, bytes) or not isinstance(request, bytes) or set(record) != _FIELDS:
        raise MessageError("a message is malformed")
    if len(step) + len(request) > MAX_MESSAGE_BYTES + _FRAMING_BYTES:
        raise MessageError(f"a message is larger than {MAX_MESSAGE_BYTES // 2**20} MiB")

    checksum = request[-_CHECKSUM_BYTES:]
    request = request[:-_CHECKSUM_BYTES]
    if checksum != _checksum(step, request):
        raise MessageError("a message was damaged on its way")
    return Envelope(step, request)


def is_ours(content: RecordDict) -> bool:
    """Tell a message of the secure sum from any other that a Flower app sends."""
    return RECORD in content


def without_envelope(content: RecordDict) -> RecordDict:
    """Return the records that the server's app sent along for the client's app."""
    return RecordDict({key: value for key, value in content.items() if key not in (RECORD, _BULK)})


def _check_version(version: object) -> None:
    if version != PROTOCOL_VERSION:
        theirs = version if isinstance(version, int) else "unknown"
        raise MessageError(
            f"the peer speaks protocol version {theirs}, and this side {PROTOCOL_VERSION}; "
            "server and clients must run the same code"
        )


def _checksum(step: bytes, request: bytes) -> bytes:
    """Any bytes are a valid masked value, so damage to them would give a wrong sum.

    This is GMAC, the tag of AES-GCM with nothing to encrypt. It misses far less than a CRC-32 does,
    and on most processors it reads a model faster than zlib's.
    """
    # A large step comes without a request, so it is not copied.
    content = step + request if request else step
    return _CHECKSUM_CIPHER.encrypt(_CHECKSUM_NONCE, b"", content)
