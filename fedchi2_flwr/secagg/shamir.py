"""Shamir sharing over GF(65521), one polynomial for each 16-bit word of a secret.

A secret is drawn as 16 field elements, so it fills 32 bytes and has 255.99 bits of entropy. The
small field lets NumPy do the arithmetic exactly: a sum of t products stays below t * 2^32.
"""

import math
import os
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

PRIME = 65521
SECRET_BYTES = 32
MAX_SHARES = 4096


def random_secret() -> bytes:
    return _random_elements(SECRET_BYTES // 2).astype("<u2").tobytes()


def split(secrets: bytes, shares: int, threshold: int) -> list[bytes]:
    """Share one or more concatenated secrets. Share i is the value at the point i + 1."""
    constants = np.frombuffer(secrets, "<u2")
    coefficients = _random_elements(threshold * len(constants)).reshape(threshold, -1)
    coefficients[0] = constants
    values = (_powers(shares, threshold) @ coefficients % PRIME).astype("<u2")
    return [row.tobytes() for row in values]


def combine(points: Sequence[int], shares: Sequence[bytes]) -> bytes:
    """Recover a secret from at least `threshold` shares and the points they were taken at."""
    values = np.frombuffer(b"".join(shares), "<u2").reshape(len(shares), -1)
    secret: NDArray[np.int64] = _lagrange_at_zero(tuple(points)) @ values % PRIME
    return secret.astype("<u2").tobytes()


def _random_elements(count: int) -> NDArray[np.int64]:
    while True:
        words = np.frombuffer(os.urandom(2 * (count + count // 64 + 8)), "<u2")
        accepted = words[words < PRIME]
        if len(accepted) >= count:
            return accepted[:count].astype(np.int64)


@lru_cache(maxsize=8)
def _powers(shares: int, threshold: int) -> NDArray[np.int64]:
    powers = np.ones((shares, threshold), np.int64)
    for degree in range(1, threshold):
        powers[:, degree] = powers[:, degree - 1] * np.arange(1, shares + 1) % PRIME
    return powers


@lru_cache(maxsize=256)
def _lagrange_at_zero(points: tuple[int, ...]) -> NDArray[np.int64]:
    product = math.prod(points) % PRIME
    denominators = (x * math.prod(other - x for other in points if other != x) for x in points)
    return np.array([product * pow(d, -1, PRIME) % PRIME for d in denominators], np.int64)
