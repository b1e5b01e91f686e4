"""Paillier encryption of many signed 64-bit integers per ciphertext, with g = n + 1.

A plaintext is Σ v_i 2^(64 i) modulo n. While each slot's sum stays within ±2^63, which
`FixedPoint.for_sum` proves, the slots of a sum can be told apart again. Whoever encrypts also holds
the private key, so both directions work modulo p² and q². gmpy2 does the arithmetic, and is
imported on use, being an extra.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from secrets import randbelow
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric import rsa
from numpy.typing import NDArray

from fedchi2_flwr.errors import InputError, MessageError

MIN_KEY_BITS, MAX_KEY_BITS = 2048, 8192
_SLOT_BYTES = 8
_SIGN = np.uint64(2**63)


@dataclass(frozen=True)
class PublicKey:
    n: int = field(repr=False)

    def __post_init__(self) -> None:
        if not MIN_KEY_BITS <= self.n.bit_length() <= MAX_KEY_BITS:
            raise MessageError(f"a Paillier key must have {MIN_KEY_BITS} to {MAX_KEY_BITS} bits")

    @property
    def slots(self) -> int:
        """As many as keep every packed number below n."""
        return (self.n.bit_length() - 1) // (8 * _SLOT_BYTES)

    @property
    def ciphertext_bytes(self) -> int:
        return -(-2 * self.n.bit_length() // 8)

    def encrypted_bytes(self, values: int) -> int:
        return -(-values // self.slots) * self.ciphertext_bytes

    def add(self, first: bytes, second: bytes) -> bytes:
        """Return the encryption of the sum."""
        square = big_integers().mpz(self.n) ** 2
        pairs = zip(self.numbers(first), self.numbers(second), strict=True)
        return self.joined([a * b % square for a, b in pairs])

    def numbers(self, data: bytes) -> Iterator[Any]:
        size, mpz = self.ciphertext_bytes, big_integers().mpz
        return (mpz.from_bytes(data[i : i + size], "big") for i in range(0, len(data), size))

    def joined(self, numbers: Sequence[Any]) -> bytes:
        return b"".join(number.to_bytes(self.ciphertext_bytes, "big") for number in numbers)


@dataclass(frozen=True)
class PrivateKey:
    p: int = field(repr=False)
    q: int = field(repr=False)

    @classmethod
    def generate(cls, bits: int) -> "PrivateKey":
        """Take the primes of an RSA key. Being of one length, they make n coprime to φ(n)."""
        numbers = rsa.generate_private_key(65537, bits).private_numbers()
        return cls(numbers.p, numbers.q)

    @property
    def public(self) -> PublicKey:
        return PublicKey(self.p * self.q)

    def encrypt(self, values: NDArray[np.int64]) -> bytes:
        gmp, public = big_integers(), self.public
        p, q, n = map(gmp.mpz, (self.p, self.q, public.n))
        inverse, bias, ciphertexts = gmp.invert(p * p, q * q), self._bias(), []
        padded = np.append(values, np.zeros(-len(values) % public.slots, np.int64))
        for row in (padded.view(np.uint64) ^ _SIGN).astype("<u8").reshape(-1, public.slots):
            message = (int.from_bytes(row.tobytes(), "little") - bias) % n
            # y^p is uniform among the n-th powers modulo p², at half the exponent's length.
            a, b = (gmp.powmod_sec(1 + randbelow(int(f) - 1), f, f * f) for f in (p, q))
            blind = a + p * p * ((b - a) * inverse % (q * q))
            ciphertexts.append((1 + message * n) * blind % (n * n))
        return public.joined(ciphertexts)

    def decrypt(self, data: bytes, count: int) -> NDArray[np.int64]:
        gmp, public = big_integers(), self.public
        if len(data) != public.encrypted_bytes(count):
            raise MessageError("the encrypted model has the wrong length")
        p, q, n = map(gmp.mpz, (self.p, self.q, public.n))
        factors = (p, gmp.invert(-q, p)), (q, gmp.invert(-p, q))
        inverse, bias, rows = gmp.invert(p, q), self._bias(), []
        for ciphertext in public.numbers(data):
            a, b = (gmp.powmod_sec(ciphertext, f - 1, f * f) // f * h % f for f, h in factors)
            packed = int((a + p * ((b - a) * inverse % q) + bias) % n)
            if packed >> (8 * _SLOT_BYTES * public.slots):
                raise MessageError("the encrypted model is damaged, or is under another key")
            rows.append(packed.to_bytes(_SLOT_BYTES * public.slots, "little"))
        words: NDArray[np.uint64] = np.frombuffer(b"".join(rows), "<u8")[:count] ^ _SIGN
        return words.view(np.int64)

    def _bias(self) -> int:
        """2^63 in every slot, which makes signed slots non-negative."""
        return int.from_bytes(_SIGN.astype("<u8").tobytes() * self.public.slots, "little")


def big_integers() -> Any:
    try:
        import gmpy2
    except ImportError:
        raise InputError("Paillier encryption needs gmpy2: install the extra 'paillier'") from None
    return gmpy2
