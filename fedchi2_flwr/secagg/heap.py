"""Keeping the memory for a large sealed sum at hand, between one copy of it and the next.

On its way through Flower, a message is copied about a dozen times. By default the C library asks
the system for each large copy's memory and gives it back at once, and every fresh page costs a
fault. For a 200×200 table, those faults took longer than all the cryptography.

Once glibc has seen a large block freed, it serves blocks up to that size from its heap and keeps
them there (`M_MMAP_THRESHOLD` in mallopt(3)). So one array that is never written to lets each copy
reuse the pages of an earlier one. With another C library it does nothing, and no result depends on
it.
"""

from functools import cache

import numpy as np

# Smaller messages take few faults.
_SMALLEST_MESSAGE = 2**17
# glibc adapts only to blocks below 32 MiB, and keeps up to twice the block's size in reserve.
_ROOM = 2**23


def make_room(message_bytes: int) -> None:
    """Prepare this process for messages of the given size."""
    if message_bytes >= _SMALLEST_MESSAGE:
        _reserve()


@cache
def _reserve() -> None:
    np.empty(_ROOM, np.uint8)
