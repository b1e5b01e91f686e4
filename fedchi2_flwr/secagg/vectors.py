"""What a client adds to a sum, and how it is masked.

A client's values have two parts. The total of the *plain* part is opened to the server, and its
values are integers modulo 2^64. The total of the *sealed* part is not opened. Its values are
integers modulo 2^128, which leaves the keepers room to square and weight them.

A mask is a key expanded to one uniformly random integer for each value. Whoever knows the key can
take the mask off again, and to anybody else a masked value is uniformly random too.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives.ciphers import CipherContext
from numpy.typing import NDArray

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import heap, wide
from fedchi2_flwr.secagg.primitives import mask_stream
from fedchi2_flwr.secagg.wide import Words

PLAIN_BYTES = 8
SEALED_BYTES = 16
# Masks are made a block at a time, so that the sum stays in the processor's cache. The size is
# part of the protocol: a sealed block takes its low words from the stream, then its high words.
BLOCK = 16_384

_ZEROS = memoryview(bytes(SEALED_BYTES * BLOCK))
# Some versions of `cryptography` want room in their output for one more block of the cipher.
_SPARE_WORDS = 2
_CACHE_LINE_BYTES = 64


@dataclass(frozen=True)
class Layout:
    """How many values a sum has that the server will see, and how many that stay sealed."""

    plain: int
    sealed: int = 0

    @property
    def bytes(self) -> int:
        """The size of one client's upload."""
        return PLAIN_BYTES * self.plain + SEALED_BYTES * self.sealed


@dataclass(frozen=True, eq=False)
class Vectors:
    """One client's values, or the total of several clients'.

    `plain` has one 64-bit word for each value. `sealed` has a row of low words and a row of high.
    """

    plain: Words = field(repr=False)
    sealed: Words = field(repr=False)

    @classmethod
    def zeros(cls, layout: Layout) -> "Vectors":
        """Return the total of no clients."""
        heap.make_room(SEALED_BYTES * layout.sealed)
        return cls(np.zeros(layout.plain, np.uint64), wide.zeros(layout.sealed))

    @classmethod
    def of(cls, plain: NDArray[np.int64], sealed: NDArray[np.int64] | None = None) -> "Vectors":
        """Copy signed integers into the two rings."""
        if sealed is None:
            return cls(plain.astype(np.uint64), wide.zeros(0))
        heap.make_room(SEALED_BYTES * sealed.size)
        return cls(plain.astype(np.uint64), wide.from_signed(sealed))

    @classmethod
    def joined(cls, parts: Sequence["Vectors"]) -> "Vectors":
        """Put the parts' plain values end to end, and likewise their sealed values."""
        plain = np.hstack([part.plain for part in parts])
        sealed = np.hstack([part.sealed for part in parts])
        return cls(plain, sealed)

    @classmethod
    def from_bytes(cls, data: bytes, layout: Layout) -> "Vectors":
        """Read what `to_bytes` wrote, or raise MessageError if its length does not fit."""
        if len(data) != layout.bytes:
            raise MessageError(f"expected {layout.bytes} bytes of values, got {len(data)}")
        words = np.frombuffer(data, "<u8")
        return cls(words[: layout.plain], words[layout.plain :].reshape(2, layout.sealed))

    @property
    def layout(self) -> Layout:
        """How many values of each kind there are."""
        return Layout(len(self.plain), self.sealed.shape[1])

    def to_bytes(self) -> bytes:
        """Return little-endian words: the plain values, all low words, and then all high words."""
        parts = (self.plain, self.sealed.reshape(-1))
        return b"".join(np.ascontiguousarray(part, "<u8").data for part in parts)

    def add(self, other: "Vectors") -> None:
        """Add another client's values to these, in place."""
        np.add(self.plain, other.plain, out=self.plain)
        wide.add_to(self.sealed, other.sealed)


def apply_masks(
    vectors: Vectors,
    add: Iterable[bytes],
    subtract: Iterable[bytes] = (),
    stream_of: Callable[[bytes], CipherContext] = mask_stream,
) -> None:
    """Add or subtract, in place, the mask that each key expands to."""
    added = [stream_of(key) for key in add]
    subtracted = [stream_of(key) for key in subtract]
    words = min(2 * BLOCK, vectors.layout.bytes // PLAIN_BYTES)
    buffer = aligned_zeros(words + _SPARE_WORDS)
    output = buffer.view(np.uint8).data

    def masks_for(block: Words, streams: list[CipherContext]) -> Iterator[Words]:
        zeros = _ZEROS[: block.nbytes]
        mask = buffer[: block.size].reshape(block.shape)
        for stream in streams:
            stream.update_into(zeros, output)
            yield mask

    for start in range(0, len(vectors.plain), BLOCK):
        block = vectors.plain[start : start + BLOCK]
        for mask in masks_for(block, added):
            block += mask
        for mask in masks_for(block, subtracted):
            block -= mask

    for start in range(0, vectors.sealed.shape[1], BLOCK):
        block = vectors.sealed[:, start : start + BLOCK]
        if added:
            wide.accumulate(block, masks_for(block, added))
        if subtracted:
            wide.accumulate(block, masks_for(block, subtracted), subtract=True)


def aligned_zeros(count: int) -> Words:
    """Return words that start on a cache line, so that no wide load or store straddles two."""
    room = np.zeros(count + _CACHE_LINE_BYTES // PLAIN_BYTES, "<u8")
    address: int = room.__array_interface__["data"][0]
    start = -address % _CACHE_LINE_BYTES // PLAIN_BYTES
    return room[start : start + count]


def expand(keys: Sequence[bytes], length: int) -> Words:
    """Return the sum of the keys' masks, as `length` values modulo 2^128."""
    if len(keys) == 1 and length <= BLOCK:
        # Most masks are for a few outputs, where setting up the sum would take longer than AES.
        stream = mask_stream(keys[0]).update(_ZEROS[: SEALED_BYTES * length])
        return np.frombuffer(stream, "<u8").astype(np.uint64).reshape(2, length)
    vectors = Vectors.zeros(Layout(0, length))
    apply_masks(vectors, keys)
    return vectors.sealed
