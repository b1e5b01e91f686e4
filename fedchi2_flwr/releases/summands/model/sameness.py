"""An exact test under seal of whether some records, at any sites, all have the same number.

Each site that has such records takes the eight bytes of its least number as a *sample*. It adds 1,
those bytes, and the sum of their squares. From the totals m, S and Q, the keepers work out
m Q - |S|². That is m² times the variance of the samples, so it is 0 if they are all the same, and
else a whole number above 0. A site whose own numbers differ adds 1 more to Q, to the same effect.

Bytes stand in for the number itself because a comparison under seal has at most 62 bits.
"""

from collections.abc import Sequence

import numpy as np

from fedchi2_flwr.secagg.calculator import routines
from fedchi2_flwr.secagg.calculator.program import Part
from fedchi2_flwr.secagg.calculator.sealed_array import Sealed
from fedchi2_flwr.stats.tables import Reals

_BYTES = 8
_MOST_SQUARES = _BYTES * 255**2 + 1


def part(shape: Sequence[int]) -> Part:
    """Return the part of a sum that holds a sample for each of these sets of records."""
    return Part((*shape, 1 + _BYTES + 1), _MOST_SQUARES)


def sample(least: Reals, most: Reals) -> Reals:
    """Return a site's terms, from the extremes of each set. An empty set has `least` > `most`."""
    # Adding 0 turns -0 into 0, which has other bytes.
    octets = (least[..., None] + 0.0).astype("<f8", order="C").view(np.uint8).astype(float)
    squares = np.square(octets).sum(axis=-1) + (least < most)
    terms = np.concatenate([np.ones((*least.shape, 1)), octets, squares[..., None]], axis=-1)
    return np.asarray(terms * (least <= most)[..., None])


def numbers_differ(totals: Sealed, most_sites: int) -> Sealed:
    """Return a sealed 1 for each set that has two different numbers, and otherwise a sealed 0."""
    sites, octets, squares = totals[..., 0], totals[..., 1:-1], totals[..., -1]
    scatter = sites * squares - (octets * octets).sum(axis=-1)
    return routines.at_least(scatter, 0.5, most_sites**2 * _MOST_SQUARES, 0.25)
