"""Whether two columns hold so nearly the same values that answers on them can be subtracted.

Blood group by `died` on four sites, less blood group by `died30` on three, is nearly the fourth
site's own table. So where sums cover different sites, twins count as one column. They are:

=====================================================  ========================================
Two variables                                          are twins if
=====================================================  ========================================
of categories, or of a few numbers such as 0 and 1     a category of one holds nearly the same
                                                       records as some categories of the other
of numbers                                             one is nearly a straight line in the other
=====================================================  ========================================

"Nearly" is a share of the records, and not a number of them: ten late deaths among a thousand do
not hide the absent site's table. A site with few records cannot tell twins from chance.
"""

import math

import numpy as np

from fedchi2_flwr.site.counted_records import Side
from fedchi2_flwr.site.overlaps import Overlap
from fedchi2_flwr.stats.tables import Counts, Reals

# How many records must agree for each one that does not, on the rarer side of the category.
_AGREEING_PER_EXCEPTION = 4
_LEAST_CORRELATION = 0.99
# This is lower, since rounding a copy ties many of its ranks.
_LEAST_RANK_CORRELATION = 0.9
# Fewer numbers than this can lie on a line by chance.
_LEAST_NUMBERS = 10
# The sums of a variable with no more numbers than this say much about the count of each.
_MOST_VALUES = 6
_SAMPLED_ROWS = 1000
# How seldom two unrelated columns may agree so well. Two studies can have hundreds of pairs.
_MOST_CHANCE = 1e-5


def are_twins(first: Side, second: Side, weights: Counts) -> bool:
    """Say whether two variables nearly agree. `weights` has the number of records in each row."""
    rows = np.flatnonzero(first.has_a_level & second.has_a_level & (weights > 0))
    weights = weights[rows]
    one = _categories(first, rows)
    other = _categories(second, rows)
    if one is not None and other is not None:
        return _has_a_match(one, other, weights) or _has_a_match(other, one, weights)
    if first.numbers is None or second.numbers is None:
        return False
    return _lie_on_a_line(first.numbers[rows], second.numbers[rows], weights)


def _categories(side: Side, rows: Counts) -> Counts | None:
    """Return the category of each of these rows, or None if the variable has many numbers."""
    if side.numbers is None:
        levels: Counts = side.levels[rows]
        return levels
    numbers = side.numbers[rows]
    # The first rows spare most columns of numbers a sort of them all.
    for some in (numbers[:_SAMPLED_ROWS], numbers):
        values = np.unique(some)
        if len(values) > _MOST_VALUES:
            return None
    return np.searchsorted(values, numbers)


def _has_a_match(single: Counts, several: Counts, weights: Counts) -> bool:
    """Say whether a category of `single` holds nearly the same records as some of `several`."""
    sizes = np.bincount(several, weights)
    total = int(weights.sum())
    # Each category of `several` may go to either side, which is that many more ways to match.
    log_tries = np.count_nonzero(sizes) * math.log(2)
    for level in np.flatnonzero(np.bincount(single, weights) > 0):
        is_inside = single == level
        inside = np.bincount(several[is_inside], weights[is_inside], len(sizes))
        goes_with_it = 2 * inside > sizes
        shared = int(inside[goes_with_it].sum())
        outside = int((sizes - inside)[~goes_with_it].sum())
        between = total - shared - outside
        agreeing = min(shared, outside)
        if agreeing < max(_AGREEING_PER_EXCEPTION * between, 1):
            continue
        if Overlap(shared, between, outside).log_chance + log_tries < math.log(_MOST_CHANCE):
            return True
    return False


def _lie_on_a_line(first: Reals, second: Reals, weights: Counts) -> bool:
    if len(weights) < _LEAST_NUMBERS:
        return False
    if not _correlate(first, second, weights, _LEAST_CORRELATION):
        return False
    # One record that is extreme in both puts any two columns on a line, but not their ranks.
    return _correlate(_ranks(first), _ranks(second), weights, _LEAST_RANK_CORRELATION)


def _correlate(first: Reals, second: Reals, weights: Counts, least: float) -> bool:
    (one, both), (_, other) = np.cov(first, second, fweights=weights)
    return bool(abs(both) > least * math.sqrt(one) * math.sqrt(other))


def _ranks(numbers: Reals) -> Reals:
    """Return each number's rank, which for equal numbers is the middle one."""
    _, places, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    middles: Reals = np.cumsum(counts) - counts / 2
    return middles[places]
