"""A client's inner loops: sketching a table, and masking a vector."""

import itertools
import os

import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher
from cryptography.hazmat.primitives.ciphers.algorithms import AES
from cryptography.hazmat.primitives.ciphers.modes import CTR, GCM

from fedchi2_flwr.research import add_mask, sketch
from simulations import figures
from simulations.benchmarks.timing import median_seconds
from simulations.common import Numbers, Options

SIDES = (100, 200, 300, 400, 500)
# Every call gets a new seed, so that no projection comes from a cache.
_SEEDS = itertools.count()


def _milliseconds(side: int, size: int, repeats: int) -> dict[str, float]:
    rng = np.random.default_rng(0)
    table = rng.poisson(5, (side, side))
    rows = table.sum(axis=1)
    columns = table.sum(axis=0)
    # The paper multiplies the table's residuals u by a dense random matrix P.
    u = rng.normal(size=table.size)
    matrix = rng.standard_normal((size, table.size))

    def ours() -> object:
        return sketch(table, rows, columns, size, next(_SEEDS))

    def from_a_seed() -> object:
        return np.random.default_rng(next(_SEEDS)).standard_normal((size, table.size)) @ u

    return {
        "sketch": 1e3 * median_seconds(ours, 3 * repeats),
        "paper, P in memory": 1e3 * median_seconds(lambda: matrix @ u, repeats),
        "paper, P from a seed": 1e3 * median_seconds(from_a_seed, 2),
    }


def against_dense(options: Options) -> Numbers:
    """Encode 500×500 at ℓ=200. The dense product is given u ready made, and may use every core."""
    times = _milliseconds(options.size(500, 50), 200, options.size(20, 1))
    ratios = {name: time / times["sketch"] for name, time in times.items() if name != "sketch"}
    return {"ms": times, "times faster than": ratios}


def by_table_size(options: Options) -> Numbers:
    """Draw Figure 2 of the paper, at its ℓ=50."""
    sides = SIDES[: options.size(len(SIDES), 2)]
    times = [_milliseconds(side, 50, options.size(10, 1)) for side in sides]
    curves = {name: [time[name] for time in times] for name in times[0]}
    figures.lines(
        options.output / "encoding.png", {"": curves}, sides, "rows and columns", "ms", yscale="log"
    )
    return {"sides": sides, "ms": curves}


def masking(options: Options) -> Numbers:
    """Compare masking a million values with AES alone.

    The cipher alone gets its best case: the faster of the two modes that give a mask's stream, and
    a block that stays in the cache or else one call.
    """
    values = np.zeros(options.size(10**6, 10**5), np.uint64)
    key = os.urandom(32)

    def cipher_ms(mode: CTR | GCM, block_bytes: int) -> float:
        zeros = memoryview(bytes(block_bytes))
        buffer = bytearray(block_bytes + 16)

        def work() -> None:
            stream = Cipher(AES(key[:24]), mode).encryptor()
            for start in range(0, values.nbytes, block_bytes):
                stream.update_into(zeros[: values.nbytes - start], buffer)

        return 1e3 * median_seconds(work, 100)

    alone = min(
        cipher_ms(mode, block_bytes)
        for mode in (CTR(bytes(16)), GCM(bytes(12)))
        for block_bytes in (2**15, 2**17, values.nbytes)
    )
    ours = 1e3 * median_seconds(lambda: add_mask(values, key, as_in_sum=True), 100)
    return {"ours ms": ours, "cipher ms": alone, "ratio": ours / alone}
