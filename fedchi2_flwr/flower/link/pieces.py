"""A message and its reply, carried in pieces that may be lost or repeated. There is no I/O here.

Theory of operation
-------------------
The analyst makes a `Call`, and the node gives one `CallAnswer` to each. A call holds the next piece
of the message, and asks for the next piece of the reply. Most messages and replies are one piece:

    the analyst calls                            the node answers
    bytes 0-99 of 100; reply from 0              100 received; bytes 0-49 of 50

Larger ones take turns:

    bytes 0-99 of 150; reply from 0              100 received
    bytes 100-149 of 150; reply from 0           150 received; bytes 0-99 of 120
    nothing more; reply from 100                 150 received; bytes 100-119 of 120

Each call says where it stands, and a message goes by its hash. So any call can be made again, in
any run of any SuperLink, and a loss costs one piece. Only the analyst ever repeats anything.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated

import msgspec
from msgspec import Meta

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.limits import MAX_MESSAGE_BYTES
from fedchi2_flwr.wire.codec import Key, Opaque

SMALLEST_PIECE = 4 * 2**10
LARGEST_PIECE = 4 * 2**20
# A message has keys and signatures on top of its values.
_LARGEST_MESSAGE = MAX_MESSAGE_BYTES + 2**20
# A sender can begin messages and never finish them. These bound what a node holds, and how long.
_MOST_HELD = 1024
_MOST_BYTES_HELD = 2 * _LARGEST_MESSAGE
_SECONDS_HELD = 600

Position = Annotated[int, Meta(ge=0, le=_LARGEST_MESSAGE)]


class Piece(Opaque, frozen=True):
    """The bytes from `offset` on of a message or a reply, which has this hash and size."""

    digest: Key
    size: Position
    offset: Position
    data: Annotated[bytes, Meta(max_length=LARGEST_PIECE)]


class Call(Opaque, frozen=True, tag="call"):
    """A piece of the analyst's message, and a request for a piece of the reply."""

    piece: Piece
    reply_offset: Position
    reply_bytes: Annotated[int, Meta(gt=0, le=LARGEST_PIECE)]


class CallAnswer(Opaque, frozen=True, tag="answer"):
    """How many bytes of the message a node has and, once that is all, a piece of its reply."""

    received: Position
    piece: Piece | None


CALLS = msgspec.msgpack.Decoder(Call)
ANSWERS = msgspec.msgpack.Decoder(CallAnswer)


class _Whole:
    """Bytes from which pieces are cut."""

    def __init__(self, data: bytes) -> None:
        self.size = len(data)
        self._data = data
        self._digest = hashlib.sha256(data).digest()

    def piece(self, offset: int, most_bytes: int) -> Piece:
        return Piece(self._digest, self.size, offset, self._data[offset : offset + most_bytes])


class _Assembly:
    """Bytes that arrive in pieces. Memory is taken as they come, whatever size is claimed."""

    def __init__(self, piece: Piece) -> None:
        self.size = piece.size
        self.data = bytearray()
        self._digest = piece.digest

    def is_for(self, piece: Piece) -> bool:
        return (piece.digest, piece.size) == (self._digest, self.size)

    def add(self, piece: Piece) -> bytes | None:
        """Take a piece if it is the next one. Return the whole once it is there."""
        if piece.offset == len(self.data):
            self.data += piece.data
        if len(self.data) < self.size:
            return None
        if len(self.data) > self.size or hashlib.sha256(self.data).digest() != self._digest:
            raise MessageError("a message was damaged on its way")
        return bytes(self.data)


class Transfer:
    """The analyst's end: one message on its way to a site, and the reply on its way back."""

    def __init__(self, message: bytes) -> None:
        self._message = _Whole(message)
        self._received = 0
        self._reply: _Assembly | None = None

    def call(self, piece_bytes: int) -> Call:
        """Return the call that is due, with at most so many bytes in either direction."""
        reply_offset = len(self._reply.data) if self._reply else 0
        return Call(self._message.piece(self._received, piece_bytes), reply_offset, piece_bytes)

    def take(self, answer: CallAnswer) -> bytes | None:
        """Move on by the answer to the call that was due. Return the reply once it is whole."""
        if answer.received > self._message.size:
            raise MessageError("a message is malformed")
        # This goes back if the node has dropped the message, which is then sent again.
        self._received = answer.received
        if answer.piece is None:
            return None
        if self._reply is None or not self._reply.is_for(answer.piece):
            self._reply = _Assembly(answer.piece)
        return self._reply.add(answer.piece)


@dataclass
class _Held:
    """A message that is arriving, or else the reply to it."""

    content: _Assembly | _Whole
    last_called: float

    @property
    def size(self) -> int:
        if isinstance(self.content, _Whole):
            return self.content.size
        return len(self.content.data)


class Inbox:
    """A node's end: the messages that are arriving, and the replies that may yet be called for.

    `is_for_now` tells a reply that only says to come back later.
    """

    def __init__(self, is_for_now: Callable[[bytes], bool] = lambda _: False) -> None:
        self._is_for_now = is_for_now
        # By the message's hash and size, with the one that was last called at the end.
        self._held: dict[tuple[bytes, int], _Held] = {}

    @property
    def size(self) -> int:
        """How many bytes are held."""
        return sum(held.size for held in self._held.values())

    def answer(self, call: Call, reply_to: Callable[[bytes], bytes], now: float) -> CallAnswer:
        """Return the answer to a call. `reply_to` gets the message when its last piece is here."""
        piece = call.piece
        name = (piece.digest, piece.size)
        # Taken out first, so that a message that proves damaged is dropped.
        held = self._held.pop(name, None)
        content = held.content if held else _Assembly(piece)
        if isinstance(content, _Assembly):
            message = content.add(piece)
            if message is not None:
                reply = reply_to(message)
                content = _Whole(reply)
                if self._is_for_now(reply):
                    # The site will be asked again, and may then reply otherwise. So nothing is
                    # held, and the reply, which is short, goes in one piece.
                    return CallAnswer(piece.size, content.piece(0, content.size))
        if isinstance(content, _Whole) or content.data:
            self._held[name] = _Held(content, now)
        while len(self._held) > _MOST_HELD or self.size > _MOST_BYTES_HELD:
            del self._held[next(iter(self._held))]

        if isinstance(content, _Assembly):
            return CallAnswer(len(content.data), None)
        return CallAnswer(piece.size, content.piece(call.reply_offset, call.reply_bytes))

    def forget_stale(self, now: float) -> None:
        """Drop whatever nobody has called for in a long while."""
        self._held = {
            name: held
            for name, held in self._held.items()
            if now - held.last_called < _SECONDS_HELD
        }
