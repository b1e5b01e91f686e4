"""Public randomness that every site derives alike from a seed, whatever its NumPy version."""

import hashlib

import numpy as np
from numpy.typing import NDArray


def public_bytes(seed: int, label: str, length: int) -> bytes:
    """Return SHAKE-256 of "fedchi2/1/<label>/<seed in decimal>"."""
    return hashlib.shake_256(f"fedchi2/1/{label}/{seed}".encode()).digest(length)


def words(seed: int, label: str, count: int) -> NDArray[np.uint64]:
    return np.frombuffer(public_bytes(seed, label, 8 * count), "<u8")


def signs(seed: int, label: str, count: int) -> NDArray[np.int8]:
    packed = np.frombuffer(public_bytes(seed, label, -(-count // 8)), np.uint8)
    return np.int8(1) - np.int8(2) * np.unpackbits(packed, count=count).view(np.int8)


def normals(seed: int, label: str, count: int) -> NDArray[np.float64]:
    """Return standard normals, by the Box-Muller transform. None exceeds 8.6 in magnitude."""
    pairs = -(-count // 2)
    uniform = ((words(seed, label, 2 * pairs) >> np.uint64(11)) + np.uint64(1)) * 2.0**-53
    radius, angle = np.sqrt(-2 * np.log(uniform[:pairs])), 2 * np.pi * uniform[pairs:]
    return np.concatenate([radius * np.cos(angle), radius * np.sin(angle)])[:count]
