"""The coins that sites toss to hide a count which lies just below one that is open.

Rounding would not do. A multiple of 8 that is 296, beside 297 records, still shows that 1 is left
out. So the sites toss at least 16 coins between them, and move the count by the heads. That gives
true bounds, and the count lies on one of them only if all coins agree: once in over 30,000 studies.

A site's coins follow from its secret and its own count. So repeats, and analyses of the same
records, get the same ones and cannot average them out.

A model's range must not grow with the sites, so `model.hidden_size` tosses its coins another way.
"""

import math
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fedchi2_flwr.secagg.primitives import Use, derive

LEAST_COINS = 16


class Tossed(IntEnum):
    """What coins are tossed for. Equal counts of different kinds get different ones."""

    MODEL_RECORDS = 0
    MODEL_EVENTS = 1
    TEST_TOTAL = 2
    MODEL_WEIGHT = 3


@dataclass(frozen=True)
class Coins:
    """The coins for one count of a study that so many `sites` started."""

    sites: int

    @property
    def of_a_site(self) -> int:
        """How many each site tosses."""
        return math.ceil(LEAST_COINS / self.sites)

    @property
    def most_heads(self) -> int:
        """How many all sites toss together."""
        return self.of_a_site * self.sites

    def heads(self, secret: bytes, tossed: Tossed, count: int) -> int:
        """Toss one site's coins for its own `count`."""
        key = derive(secret, b"", Use.COINS, tossed.value, count)
        return int(np.unpackbits(np.frombuffer(key, np.uint8))[: self.of_a_site].sum())
