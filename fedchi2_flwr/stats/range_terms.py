"""A number within a range as three terms, whose noisy sums give a count, a mean and an SD.

Let u be the number's place in its range, from 0 to 1, and w = 1 - u. Its terms are w², 3.5 u w and
u². With the range [0, 100]::

    number      w²      3.5 u w    u²      length
    0           1       0          0       1
    50          0.25    0.875      0.25    0.94
    100         0       0          1       1

Their Euclidean length is at most 1, since

    w⁴ + 3.5² u² w² + u⁴  ≤  w⁴ + 4 u w (u² + w²) + 6 u² w² + u⁴  =  (u + w)⁴  =  1,

by u² + w² ≥ 2 u w and 3.5² ≤ 14. So a number moves the three sums no further than a category moves
its one count, and needs no more noise. A count, a sum and a sum of squares would need √3 times it.

With t = 2u - 1, which runs from -1 to 1, the terms add up to 1, t and t² by `TO_MOMENTS`.
"""

import numpy as np

from fedchi2_flwr.stats.tables import Counts, Reals

_BITS = 20
# The whole number that stands for 1, in a place and in a term.
UNIT = 2**_BITS
# Its rows turn the three terms into 1, t and t².
TO_MOMENTS = np.array([[1, 2 / 3.5, 1], [-1, 0, 1], [1, -2 / 3.5, 1]])


def terms(numbers: Reals, low: float, high: float) -> Counts:
    """Return terms × numbers, in units of 1 / UNIT. A number outside the range is clipped to it.

    >>> (terms(np.array([0.0, 50.0, 300.0]), 0, 100) / UNIT).T.tolist()
    [[1.0, 0.0, 0.0], [0.25, 0.875, 0.25], [0.0, 0.0, 1.0]]
    """
    places = (np.clip(numbers, low, high) - low) / (high - low)
    u = np.rint(places * UNIT).astype(np.int64)
    w = UNIT - u
    # Each term is rounded down, which cannot lengthen the three.
    return np.asarray(np.array([w * w, 7 * u * w // 2, u * u]) >> _BITS)
