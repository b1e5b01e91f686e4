"""The randomness that hides a model's size: coins for its counts, and weights for its scales.

Coins
-----
A close model opens a count plus the heads of 16 coins, however many sites there are. Each site has
a bit for each coin, and the coin is the parity of their sum. So no site knows a coin, and if one
site's count changes, all 16 are tossed anew. A site's bits follow from its secret and its count, so
repeats and models of the same records get the same coins, and cannot average them out.

A parity under seal would cost two exchanges. Instead each site adds a fresh, large, even number to
its bit. The keepers open half of each total, rounded down, which says nothing of the bits. They
also open the count plus all totals. That, less twice the halves, is the count plus the parities.

Weights
-------
A sum over a known mean is a count. So in the sums behind the rough scales, each site weighs its
records by a secret factor of about 1. Half of the factor follows from the site's records, so that
models of the same records cannot average it out. The other half follows from the model's columns
too. Otherwise two models' weights would differ only at the sites that lost records, and at tiny
sites by about their number.
"""

import secrets
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from fedchi2_flwr.releases.summands.coins import LEAST_COINS, Tossed
from fedchi2_flwr.releases.summands.model.design import SiteDesign
from fedchi2_flwr.secagg.calculator.program import Check, Part, Stage
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed
from fedchi2_flwr.secagg.primitives import Use, derive

COINS = LEAST_COINS
_MASK_BITS = 24
COINS_PART = Part((COINS,), 2 ** (_MASK_BITS + 1))
# A site's total weight is a multiple of this. A finer one would have its count as a divisor.
WEIGHT_STEP = 1 / 16
_LEAST_FACTOR = 0.25
_MOST_FACTOR = 1.75


def masked_bits(own: SiteDesign, tossed: Tossed, *counts: int) -> list[int]:
    """Return a site's array for a `COINS_PART`."""
    draws = _draws(own, tossed, *counts)[:COINS]
    return [2 * secrets.randbits(_MASK_BITS) + draw % 2 for draw in draws]


class CountWithHeads:
    """The opening of a count plus the heads of its coins."""

    def __init__(self, stage: Stage, count: Sealed, bits: Sealed, only_if: Sequence[Check]) -> None:
        self._halves = stage.open(bits, 2, limit=None, only_if=only_if)
        self._total = stage.open(count + bits.sum(), 1, limit=None, only_if=only_if)

    @property
    def value(self) -> int:
        """The count plus the heads, once the stage is over."""
        return int(self._total.multiples) - 2 * int(self._halves.multiples.sum())


def weight_of_a_record(own: SiteDesign) -> Fraction:
    """Return the site's factor. It is seldom near either end, which would bound the count."""
    records = int(own.records.weights.sum())
    if not records:
        return Fraction(1)
    of_records = _draws(own, Tossed.MODEL_WEIGHT, records)
    of_columns = _draws(own, Tossed.MODEL_WEIGHT, records, *sorted(own.design.model.places))
    draws = np.frombuffer(of_records[:8] + of_columns[:8], "<u4")
    share = float(draws.mean()) / 2**32
    factor = _LEAST_FACTOR + share * (_MOST_FACTOR - _LEAST_FACTOR)
    return round(factor * records / WEIGHT_STEP) * Fraction(WEIGHT_STEP) / records


def _draws(own: SiteDesign, tossed: Tossed, *counts: int) -> bytes:
    # Without a lasting secret, the records stand in for it, so that a repeat is still the same.
    secret = own.secret or own.records.is_row.tobytes() + own.outcome.tobytes()
    return derive(secret, b"", Use.COINS, tossed.value, *counts)
