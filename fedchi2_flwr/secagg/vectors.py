"""What a client adds to a sum, and how it is masked."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from cryptography.hazmat.primitives.ciphers import CipherContext
from numpy.typing import NDArray

from fedchi2_flwr.errors import MessageError
from fedchi2_flwr.secagg import wide
from fedchi2_flwr.secagg.primitives import mask_stream
from fedchi2_flwr.secagg.wide import Words

# Masks are made a block at a time, so that the sum stays in the processor's cache. The size is
# part of the protocol: a sealed block takes its low words from the stream, then its high words.
BLOCK = 16_384
_ZEROS = memoryview(bytes(16 * BLOCK))


@dataclass(frozen=True)
class Layout:
    """How many values a sum has that the server will see, and how many that stay sealed."""

    plain: int
    sealed: int = 0

    @property
    def bytes(self) -> int:
        return 8 * self.plain + 16 * self.sealed


@dataclass(frozen=True, eq=False)
class Vectors:
    """Values modulo 2^64 whose sum is opened, and values modulo 2^128 whose sum stays sealed."""

    plain: Words = field(repr=False)
    sealed: Words = field(repr=False)

    @classmethod
    def zeros(cls, layout: Layout) -> "Vectors":
        return cls(np.zeros(layout.plain, np.uint64), wide.zeros(layout.sealed))

    @classmethod
    def of(cls, plain: NDArray[np.int64], sealed: NDArray[np.int64] | None = None) -> "Vectors":
        """Copy signed integers into the two rings."""
        hidden = wide.zeros(0) if sealed is None else wide.from_signed(sealed)
        return cls(plain.astype(np.uint64), hidden)

    @classmethod
    def joined(cls, parts: Sequence["Vectors"]) -> "Vectors":
        return cls(np.hstack([p.plain for p in parts]), np.hstack([p.sealed for p in parts]))

    @classmethod
    def from_bytes(cls, data: bytes, layout: Layout) -> "Vectors":
        if len(data) != layout.bytes:
            raise MessageError(f"expected {layout.bytes} bytes of values, got {len(data)}")
        words = np.frombuffer(data, "<u8")
        return cls(words[: layout.plain], words[layout.plain :].reshape(2, layout.sealed))

    @property
    def layout(self) -> Layout:
        return Layout(len(self.plain), self.sealed.shape[1])

    def to_bytes(self) -> bytes:
        parts = (self.plain, self.sealed.reshape(-1))
        return b"".join(np.ascontiguousarray(part, "<u8").data for part in parts)

    def add(self, other: "Vectors") -> None:
        np.add(self.plain, other.plain, out=self.plain)
        wide.add_to(self.sealed, other.sealed)


def apply_masks(
    vectors: Vectors,
    add: Iterable[bytes],
    subtract: Iterable[bytes] = (),
    stream_of: Callable[[bytes], CipherContext] = mask_stream,
) -> None:
    """Add or subtract, in place, the mask that each key expands to."""
    streams = [(stream_of(key), True) for key in add]
    streams += [(stream_of(key), False) for key in subtract]
    # Some versions of `cryptography` want room for one more block of the cipher.
    buffer = np.empty(min(2 * BLOCK, vectors.layout.bytes // 8) + 2, "<u8")
    raw = buffer.view(np.uint8).data
    for start in range(0, len(vectors.plain), BLOCK):
        part = vectors.plain[start : start + BLOCK]
        zeros, mask = _ZEROS[: part.nbytes], buffer[: part.size]
        for stream, positive in streams:
            stream.update_into(zeros, raw)
            (np.add if positive else np.subtract)(part, mask, out=part)
    for start in range(0, vectors.sealed.shape[1], BLOCK):
        part = vectors.sealed[:, start : start + BLOCK]
        zeros, mask = _ZEROS[: part.nbytes], buffer[: part.size].reshape(2, -1)
        for stream, positive in streams:
            stream.update_into(zeros, raw)
            (wide.add_to if positive else wide.subtract_from)(part, mask)


def expand(keys: Iterable[bytes], length: int) -> Words:
    """Return the sum of the keys' masks, modulo 2^128."""
    vectors = Vectors.zeros(Layout(0, length))
    apply_masks(vectors, keys)
    return vectors.sealed
