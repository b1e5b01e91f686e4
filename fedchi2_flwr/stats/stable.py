"""The stable projection and geometric mean estimator of "Fed-χ²", Algorithms 1 and 2."""

import math
from collections.abc import Iterator
from functools import lru_cache

import numpy as np

from fedchi2_flwr.stats import randomness
from fedchi2_flwr.stats.tables import Counts, Reals, expected_counts

# No entry of P is larger: see `randomness.normals`.
LARGEST_ENTRY = 8.6 * math.sqrt(2)
_BLOCK_ENTRIES = 2**18


def local_vector(table: Counts, rows: Counts, columns: Counts, clients: int) -> Reals:
    """Return u_i = (v_i - expected / n) / sqrt(expected): line 13 of Algorithm 2."""
    expected = expected_counts(rows, columns)
    return ((table - expected / clients) / np.sqrt(expected)).reshape(-1)


def whole_matrix(scale: Reals, size: int, seed: int) -> Iterator[tuple[slice, Counts]]:
    """Yield P's columns a block at a time, each times its `scale` and rounded to whole numbers."""
    for start, block in _blocks(len(scale), size, seed):
        cells = slice(start, start + len(block))
        yield cells, np.rint(block * scale[cells, None]).astype(np.int64)


def encode_integers(vector: Counts, size: int, seed: int, bits: int) -> Counts:
    """Return P u exactly, with P rounded to units of 2^-bits."""
    encoding = np.zeros(size, np.int64)
    for start, block in _blocks(len(vector), size, seed):
        encoding += vector[start : start + len(block)] @ np.rint(block * 2**bits).astype(np.int64)
    return encoding


def matrix(cells: int, size: int, seed: int) -> Reals:
    """Return the paper's P for a seed, with `size` rows and `cells` columns."""
    return np.vstack([block for _, block in _blocks(cells, size, seed)]).T


def _blocks(cells: int, size: int, seed: int) -> Iterator[tuple[int, Reals]]:
    """Yield P's columns. Its entries are 2-stable, which is normal with variance 2."""
    width = max(_BLOCK_ENTRIES // size, 1)
    for start in range(0, cells, width):
        yield start, _block(start, min(width, cells - start), size, seed)


# Virtual clients in one process need the same blocks, and drawing them is most of their work.
@lru_cache(maxsize=8)
def _block(start: int, columns: int, size: int, seed: int) -> Reals:
    return math.sqrt(2) * randomness.normals(seed, f"paper/{start}", columns * size).reshape(
        -1, size
    )


def geometric_mean(encoding: Reals) -> float:
    """Estimate the squared norm of u from P u, without bias: line 5 of Algorithm 1."""
    if not encoding.all():
        return 0.0
    return math.exp(2 * float(np.log(np.abs(encoding)).mean()) - log_normaliser(len(encoding)))


def log_normaliser(size: int) -> float:
    factor = 2 / math.pi * math.gamma(2 / size) * math.gamma(1 - 1 / size)
    return size * math.log(factor * math.sin(math.pi / size))
